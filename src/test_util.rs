//! A scripted service, for testing code that retries without a network.
//!
//! ```
//! use tower::{Layer, ServiceExt};
//! use tower_safe_retry::test_util::{Mock, Step};
//! use tower_safe_retry::{Outcome, SafeRetryLayer};
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
//! let server = Mock::new([Step::applied_then_lost(), Step::ok()]);
//! let client = SafeRetryLayer::default().layer(server.clone());
//!
//! let payment = http::Request::post("/payments").body(String::from("amount=10")).unwrap();
//! let error = client.oneshot(payment).await.unwrap_err();
//!
//! assert_eq!(error.report().outcome(), Outcome::NotIdempotent);
//! assert!(error.report().may_have_applied());
//! assert_eq!(server.received().len(), 1);
//! # }
//! ```

use std::sync::Arc;

use tower::BoxError;

pub use crate::adapters::mock::{Mock, Received, Step};
use crate::shared::{Fleet, Pacing};

/// Puts `pacing` in a fleet whose store is a function, which runs a Lua script with a key and its arguments.
/// It is for the project's simulation, and may change with any release.
#[doc(hidden)]
pub fn in_fleet<F>(
    pacing: Pacing,
    name: &str,
    eval: impl Fn(&'static str, Arc<str>, Vec<u64>) -> F + Send + Sync + 'static,
) -> Pacing
where
    F: Future<Output = Result<Vec<u64>, BoxError>> + Send + 'static,
{
    pacing.with_fleet(Some(Fleet::new("", name, eval)))
}

//! A user's program, which `run` builds outside the checkout.

use tower::{BoxError, Layer, ServiceExt};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{Report, SafeRetryLayer};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), BoxError> {
    let client = SafeRetryLayer::default().layer(Mock::new([Step::status(503), Step::ok()]));
    let response = client.oneshot(http::Request::new(String::new())).await?;
    assert_eq!(Report::of(&response).map(Report::attempts), Some(2));
    Ok(())
}

//! Retries HTTP and gRPC calls when that is safe, and tells you why when it is not.
//!
//! With reqwest, and the feature `reqwest-0_13`:
//!
//! ```no_run
//! # #[cfg(not(feature = "reqwest-0_13"))] fn main() {}
//! # #[cfg(feature = "reqwest-0_13")]
//! # #[tokio::main] async fn main() -> Result<(), tower::BoxError> {
//! use tower_safe_retry::{Policy, reqwest_0_13::Client};
//!
//! let client = Client::new(Policy::new())?;
//! let response = client.get("https://example.com/orders").send().await?;
//! # Ok(()) }
//! ```
//!
//! With hyper, tonic or any other tower service, add a [`SafeRetryLayer`]:
//!
//! ```no_run
//! use bytes::Bytes;
//! use http_body_util::Full;
//! use hyper_util::{client::legacy::Client, rt::{TokioExecutor, TokioTimer}};
//! use tower::{ServiceBuilder, ServiceExt};
//! use tower_safe_retry::{Report, SafeRetryLayer};
//!
//! # #[tokio::main] async fn main() -> Result<(), tower::BoxError> {
//! let hyper = Client::builder(TokioExecutor::new())
//!     .timer(TokioTimer::new())
//!     .http2_keep_alive_interval(std::time::Duration::from_secs(5)) // finds a dead connection
//!     .build_http();
//! let client = ServiceBuilder::new().layer(SafeRetryLayer::default()).service(hyper);
//!
//! let payment = http::Request::post("http://localhost:8080/payments")
//!     .header("idempotency-key", "order-17") // without a key, a POST is sent once
//!     .body(Full::new(Bytes::from("amount=10")))?;
//!
//! match client.oneshot(payment).await {
//!     Ok(response) => println!("{} {:?}", response.status(), Report::of(&response)),
//!     Err(error) if error.report().may_have_applied() => println!("look it up: {error}"),
//!     Err(error) => println!("not applied: {error}"),
//! }
//! # Ok(()) }
//! ```
//!
//! # Promises
//!
//! 1. **No duplicate.** A request is sent again only if its method is idempotent, it has an
//!    `Idempotency-Key`, the caller [declares](Idempotency) it safe, or it
//!    [provably never arrived](Policy::retry_unsent) or [had no effect](Class::NotApplied).
//! 2. **No wrong bytes.** A retry carries exactly the original request, [streams](ReplayBody)
//!    included. A [resumed](ResumeLayer) download is never joined from two versions.
//! 3. **Never early.** No retry goes out before the time that the server asks for.
//! 4. **Always ends, never storms.** Attempts, waits, memory and [extra load](Budget) all have
//!    finite defaults, which a [`Policy`] changes.
//! 5. **Says why.** A [`Report`] tells why the call stopped, whether it may have been applied, and
//!    when to come back.
//!
//! When the layer stops on a response, it returns that response, unread, with the report in its
//! extensions. Otherwise it returns an [`Error`]. Outside a browser, all time is tokio's. So a call
//! needs a runtime with its timer enabled, and `tokio::time::pause` controls it.
//!
//! The [manual] has six [guides](manual::guides) to start from. For look-up, it has
//! [the cargo features](manual::clients#features), [what is retried](manual::safety) and
//! [the defaults](manual::settings).
//!
//! # reqwest
//!
//! The first promise holds only if the client does not resend by itself. reqwest does: it repeats
//! any method after an HTTP/2 GOAWAY, which can run a POST twice. Our [`Client`](reqwest_0_13::Client)
//! turns that off. Make a client of your own with [`build`](reqwest_0_13::build) or
//! [`configure`](reqwest_0_13::configure), or like this:
//!
//! ```
//! let client = reqwest::Client::builder()
//!     .retry(reqwest::retry::never())
//!     .redirect(reqwest::redirect::Policy::none()) // needed with `Policy::retry_unsent`
//!     .http2_keep_alive_interval(std::time::Duration::from_secs(5))
//!     .build()?;
//! # Ok::<(), reqwest::Error>(())
//! ```

#![warn(missing_docs)]
#![cfg_attr(docsrs, feature(doc_cfg))]
// The engine is the same in a browser, but parts of it serve only clients that are not there.
#![cfg_attr(target_os = "unknown", allow(dead_code, unused_imports))]

#[macro_use]
mod macros;

mod adapters;
mod body;
mod call;
mod classify;
pub mod grpc;
mod layers;
// Its snippets use these features.
#[cfg(any(all(doc, not(doctest)), all(doctest, feature = "full")))]
pub mod manual;
mod message;
mod policy;
mod presets;
mod rt;
mod shared;
mod sync;
mod telemetry;
#[cfg(feature = "test-util")]
pub mod test_util;
#[cfg(test)]
mod testing;
mod types;

pub use crate::adapters::{FixedBody, FixedBodyLayer};
pub use crate::body::{BodySource, BufferedBody, ReplayBody, RetryBody};
pub use crate::classify::{classify_error, classify_response};
pub use crate::layers::{
    Bearer, BearerLayer, BufferResponse, BufferResponseFuture, BufferResponseLayer, DeadlineFuture,
    DeadlineLayer, DeadlineService, Dial, Lookup, PerEndpoint, PerEndpointFuture, Reconcile,
    ReconcileLayer, ResponseFuture, Resume, ResumeFuture, ResumeLayer, ResumedBody, SafeRetry,
    SafeRetryLayer, Target, Token,
};
#[cfg(feature = "serde")]
pub use crate::policy::PolicyConfig;
pub use crate::policy::{Backoff, Jitter, Overrides, Policy};
pub use crate::shared::{Breaker, Budget, Ejection, Endpoints, Pacing, Shutdown};
#[cfg(feature = "redis")]
pub use crate::shared::{Fleet, FleetError};
pub use crate::types::{
    Attempt, AttemptRecord, AttemptResult, BudgetSnapshot, CircuitSnapshot, Class, Deadline,
    EndpointError, EndpointSnapshot, Error, ErrorClass, ErrorKind, Event, EventKind, FleetSnapshot,
    HasReport, Idempotency, NotSent, Outcome, PreviouslySent, Priority, QuotaSnapshot, Report,
    RequestHead, RetryAfter, Snapshot, State, StateChange,
};

/// For reqwest 0.13 and reqwest-middleware 0.5. The manual has [examples](crate::manual::clients#reqwest).
#[cfg(feature = "reqwest-0_13")]
pub mod reqwest_0_13 {
    /// A client for programs without an async runtime.
    #[cfg(all(feature = "blocking", not(target_os = "unknown")))]
    pub mod blocking {
        pub use crate::adapters::reqwest_0_13::blocking::{
            Client, RetryRequest, response::Response,
        };
    }

    pub use crate::adapters::reqwest_0_13::client::{Client, ClientBuilder};
    pub use crate::adapters::reqwest_0_13::error::ErrorExt;
    #[cfg(feature = "test-util")]
    pub use crate::adapters::reqwest_0_13::mock::mock_client;
    pub use crate::adapters::reqwest_0_13::request::RetryRequest;
    #[cfg(not(target_os = "unknown"))]
    pub use crate::adapters::reqwest_0_13::{
        configure::build, configure::configure, per_endpoint::per_endpoint,
        request::RequestBuilderExt, response::ResponseExt,
    };
    #[cfg(all(feature = "reqwest-middleware-0_5", not(target_os = "unknown")))]
    pub use crate::adapters::reqwest_0_13::{resume::ResumeMiddleware, upload::ReplayBodyExt};
}

/// For reqwest 0.12 and reqwest-middleware 0.4. The manual has [examples](crate::manual::clients#reqwest).
#[cfg(feature = "reqwest-0_12")]
pub mod reqwest_0_12 {
    /// A client for programs without an async runtime.
    #[cfg(all(feature = "blocking", not(target_os = "unknown")))]
    pub mod blocking {
        pub use crate::adapters::reqwest_0_12::blocking::{
            Client, RetryRequest, response::Response,
        };
    }

    pub use crate::adapters::reqwest_0_12::client::{Client, ClientBuilder};
    pub use crate::adapters::reqwest_0_12::error::ErrorExt;
    #[cfg(feature = "test-util")]
    pub use crate::adapters::reqwest_0_12::mock::mock_client;
    pub use crate::adapters::reqwest_0_12::request::RetryRequest;
    #[cfg(not(target_os = "unknown"))]
    pub use crate::adapters::reqwest_0_12::{
        configure::build, configure::configure, per_endpoint::per_endpoint,
        request::RequestBuilderExt, response::ResponseExt,
    };
    #[cfg(all(feature = "reqwest-middleware-0_4", not(target_os = "unknown")))]
    pub use crate::adapters::reqwest_0_12::{resume::ResumeMiddleware, upload::ReplayBodyExt};
}

/// For hyper with hyper-rustls 0.27. The manual has [the rules](crate::manual::replicas#one-client-for-each-endpoint).
#[cfg(feature = "hyper-rustls-0_27")]
pub mod hyper_rustls_0_27 {
    pub use crate::adapters::hyper_rustls::per_endpoint;
}

/// For tonic 0.14. The manual has [an example](crate::manual::guides::kubernetes).
#[cfg(feature = "tonic-0_14")]
pub mod tonic_0_14 {
    pub use crate::adapters::tonic::per_endpoint;
}

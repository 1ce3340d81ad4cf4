//! How real clients fail, on real sockets, and what the layer makes of it.

mod connecting;
mod http1;
mod http2;
#[cfg(feature = "native-tls")]
mod native;
mod proxies;
mod stack;
mod wrappers;

use http::{Request, Response};
use tower::{BoxError, Service};
use tower_safe_retry::{ErrorKind, Outcome, ReplayBody};

use crate::support::{end, quick, request, through};

#[derive(Debug, PartialEq)]
pub enum Verdict {
    /// Proven never to have arrived, and so retried.
    Unsent(ErrorKind),
    /// Transient, but it may have been applied.
    Doubtful(ErrorKind),
    Permanent(ErrorKind),
}

/// What becomes of an empty POST without a key, under `retry_unsent`.
pub async fn verdict<S, B>(client: S, url: &str) -> Verdict
where
    S: Service<Request<ReplayBody>, Response = Response<B>, Error: Into<BoxError>> + Clone,
{
    verdict_on(client, request("POST", url, "")).await
}

pub async fn verdict_on<S, B>(client: S, request: Request<ReplayBody>) -> Verdict
where
    S: Service<Request<ReplayBody>, Response = Response<B>, Error: Into<BoxError>> + Clone,
{
    let answer = through(quick().max_attempts(2).retry_unsent(true), client, request).await;
    let (ending, error) = (end(&answer), answer.err().expect("an error"));
    match (
        ending,
        error.report().may_have_applied(),
        error.kind().unwrap(),
    ) {
        ((Outcome::RetryExhausted, 2), false, kind) => Verdict::Unsent(kind),
        ((Outcome::NotIdempotent, 1), true, kind) => Verdict::Doubtful(kind),
        ((Outcome::PermanentFailure, 1), _, kind) => Verdict::Permanent(kind),
        _ => panic!("no verdict fits {error:?}"),
    }
}

//! axum's body, and our error as a proxy's response.

use axum_core::body::Body;
use axum_core::response::{IntoResponse, Response};
use http::header::RETRY_AFTER;
use http::{HeaderMap, StatusCode};

use crate::body::{BodySource, RetryBody};
use crate::classify::grpc::code::STATUS;
use crate::types::{Error, Outcome};

impl RetryBody for Body {
    fn source(&self) -> BodySource<Self> {
        BodySource::streamed(self, Self::new)
    }
}

/// An empty 504 for a timeout, 503 for an open [`Breaker`](crate::Breaker) or a shutdown, and otherwise 502.
///
/// A gRPC call that timed out gets DEADLINE_EXCEEDED instead, since its caller would retry a 504.
///
/// It has the [`Report`](crate::Report) in its extensions, any wait that is left in `Retry-After`,
/// and the header of [`Policy::mark_exhausted`](crate::Policy::mark_exhausted).
impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let mut headers = HeaderMap::new();
        for (name, value) in &self.0.proxy_headers {
            headers.insert(name, value.clone());
        }
        let status = match self.report().outcome() {
            _ if headers.contains_key(STATUS) => StatusCode::OK,
            Outcome::CircuitOpen | Outcome::ShuttingDown => StatusCode::SERVICE_UNAVAILABLE,
            _ if self.is_timeout() => StatusCode::GATEWAY_TIMEOUT,
            _ => StatusCode::BAD_GATEWAY,
        };
        let mut response = status.into_response();
        if let Some(wait) = self.report().retry_after() {
            let seconds = wait
                .as_secs()
                .saturating_add((wait.subsec_nanos() > 0).into());
            response.headers_mut().insert(RETRY_AFTER, seconds.into());
        }
        response.headers_mut().extend(headers);
        response.extensions_mut().insert(self.report().clone());
        response
    }
}

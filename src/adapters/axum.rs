//! axum's body, and our error as a proxy's response.

use axum_core::body::Body;
use axum_core::response::{IntoResponse, Response};
use http::StatusCode;
use http::header::RETRY_AFTER;

use crate::body::{BodySource, RetryBody};
use crate::types::Error;

impl RetryBody for Body {
    fn source(&self) -> BodySource<Self> {
        BodySource::streamed(self, Self::new)
    }
}

/// An empty 504 for a timeout and an empty 502 otherwise, with the [`Report`](crate::Report) in
/// its extensions and the upstream's wait, if any is left, in `Retry-After`.
impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let status = if self.is_timeout() {
            StatusCode::GATEWAY_TIMEOUT
        } else {
            StatusCode::BAD_GATEWAY
        };
        let mut response = status.into_response();
        if let Some(wait) = self.report().retry_after() {
            let seconds = wait
                .as_secs()
                .saturating_add((wait.subsec_nanos() > 0).into());
            response.headers_mut().insert(RETRY_AFTER, seconds.into());
        }
        response.extensions_mut().insert(self.report().clone());
        response
    }
}

//! A request that is being built.

use std::sync::Arc;

use http::Extensions;

use super::super::reqwest::{self, RequestBuilder, Response};
use super::pipeline::Pipeline;
use crate::call::Failure;
use crate::types::{Error, Report};

/// A request that is sent with retries. It has the methods of reqwest's `RequestBuilder`.
///
/// A bad URL, header or body is an error from [`send`](Self::send), with nothing sent.
#[must_use = "a request does nothing until it is sent"]
pub struct RetryRequest {
    builder: RequestBuilder,
    extensions: Extensions,
    pipeline: Arc<Pipeline>,
}

impl RetryRequest {
    portable_request_methods!();

    /// Sends the request.
    ///
    /// # Errors
    ///
    /// If the request cannot be built, or the call ends without a response.
    pub async fn send(self) -> Result<Response, Error> {
        Ok(self.send_with_report().await?.0)
    }

    /// The same, with the call's report, for which the response has no place.
    ///
    /// # Errors
    ///
    /// As for [`send`](Self::send). The error has the report.
    pub async fn send_with_report(self) -> Result<(Response, Report), Error> {
        let mut request =
            (self.builder.build()).map_err(|error| Failure::new(error).before_call())?;
        self.pipeline.defaults.add_to(&mut request);
        self.pipeline.send(request, self.extensions).await
    }

    pub(in super::super) fn new(builder: RequestBuilder, pipeline: Arc<Pipeline>) -> Self {
        Self {
            builder,
            extensions: Extensions::new(),
            pipeline,
        }
    }

    fn with_head(self, change: impl FnOnce(RequestBuilder) -> RequestBuilder) -> Self {
        Self {
            builder: change(self.builder),
            ..self
        }
    }

    fn with_body(self, change: impl FnOnce(RequestBuilder) -> RequestBuilder) -> Self {
        self.with_head(change)
    }

    fn with_extension(mut self, value: impl Clone + Send + Sync + 'static) -> Self {
        self.extensions.insert(value);
        self
    }

    fn with_layer(mut self, change: impl FnOnce(&mut Pipeline)) -> Self {
        change(Arc::make_mut(&mut self.pipeline));
        self
    }

    fn map(self, change: impl FnOnce(Self) -> Self) -> Self {
        change(self)
    }
}

opaque_debug!(RetryRequest);

//! A request that is being built, from a [`Client`](super::client::Client) or from one of reqwest's builders.

use std::path::PathBuf;
use std::sync::Arc;

use http::{Extensions, Method};

use super::extended::ExtendedRequest;
use super::pipeline::{Clients, Pipeline};
use super::redirect::refuse;
use super::reqwest::{self, RequestBuilder, Response};
use crate::body::ReplayBody;
use crate::call::Failure;
use crate::layers::{PerEndpoint, SafeRetryLayer};
use crate::policy::NoRedirects;
use crate::types::{Error, ErrorClass, ErrorKind, Outcome, Report};

/// Sends a request of reqwest's through a [`SafeRetryLayer`]. A [`Client`](super::client::Client) needs none of this.
pub trait RequestBuilderExt: sealed::Sealed {
    /// Use this before `send`. The client must be one from [`build`](super::configure::build) or
    /// [`configure`](super::configure::configure).
    fn with_retry(self, layer: &SafeRetryLayer) -> RetryRequest;
}

mod sealed {
    pub trait Sealed {}
}

impl sealed::Sealed for RequestBuilder {}

impl RequestBuilderExt for RequestBuilder {
    fn with_retry(self, layer: &SafeRetryLayer) -> RetryRequest {
        RetryRequest::new(self, Arc::new(Pipeline::new(layer.clone(), None)))
    }
}

/// A request that is sent with retries. It has the methods of reqwest's `RequestBuilder`.
///
/// A bad URL, header or body is an error from [`send`](Self::send), with nothing sent.
#[must_use = "a request does nothing until it is sent"]
pub struct RetryRequest {
    builder: RequestBuilder,
    extensions: Extensions,
    /// Replaces the builder's body.
    source: Option<Source>,
    pipeline: Arc<Pipeline>,
}

pub(super) enum Source {
    Replay(ReplayBody),
    File(PathBuf),
}

impl RetryRequest {
    request_methods!();

    /// Sends each attempt through the client of its endpoint, in place of the builder's own.
    pub fn via(self, clients: &PerEndpoint<reqwest::Client, reqwest::Error>) -> Self {
        self.with_layer(|pipeline| pipeline.clients = Some(Clients::PerEndpoint(clients.clone())))
    }

    /// Sends the request.
    ///
    /// # Errors
    ///
    /// If the request cannot be built, there are too many redirects, or the call ends without a
    /// response. [`ErrorExt`](super::error::ErrorExt) finds reqwest's own error in it.
    ///
    /// The clients from `build` and `per_endpoint` follow no redirects. So with those it is an error
    /// too if a GET or HEAD gets one, and [`Error::location`] says where it leads.
    pub async fn send(mut self) -> Result<Response, Error> {
        let (client, request) = self.builder.build_split();
        let mut request = request.map_err(|error| Failure::new(error).before_call())?;
        let body = match self.source {
            Some(Source::Replay(body)) => Some(body),
            Some(Source::File(path)) => {
                Some(Box::pin(ReplayBody::file(path)).await.map_err(unreadable)?)
            }
            None => None,
        };
        let mut refuses_redirect = false;
        let request = if let Some(defaults) = &self.pipeline.defaults {
            defaults.add_to(&mut request);
            // A timeout is the only private extension that our builder sets.
            match request.timeout() {
                Some(_) => ExtendedRequest::new(request, self.extensions, body),
                None => ExtendedRequest::without_own_extensions(request, self.extensions, body),
            }
        } else {
            let pipeline = Arc::make_mut(&mut self.pipeline);
            if pipeline.retry.policy().has_own_client() || pipeline.clients.is_some() {
                self.extensions.insert(NoRedirects);
                refuses_redirect = matches!(*request.method(), Method::GET | Method::HEAD);
            }
            pipeline.clients.get_or_insert(Clients::One(client));
            ExtendedRequest::new(request, self.extensions, body)
        };
        let response = self.pipeline.send(request).await?;
        // reqwest's `error_for_status` lets a redirect pass, so its empty body would be taken for the download.
        let is_refused = refuses_redirect && response.status().is_redirection();
        match is_refused.then(|| Report::of(&response)).flatten() {
            Some(report) if report.outcome != Outcome::Success => {
                let remark = "this client follows no redirects (see `Error::location`)";
                Err(refuse(remark, &response, report.clone()))
            }
            _ => Ok(response),
        }
    }

    /// The same, with the call's report beside the response.
    /// In a browser, that is the only way to the report of a response.
    ///
    /// # Errors
    ///
    /// As for [`send`](Self::send). The error has the report.
    pub async fn send_with_report(self) -> Result<(Response, Report), Error> {
        let response = self.send().await?;
        let report = Report::of(&response).cloned();
        Ok((
            response,
            report.unwrap_or_else(|| Report::of_one_attempt(Outcome::Success)),
        ))
    }

    pub(super) fn new(builder: RequestBuilder, pipeline: Arc<Pipeline>) -> Self {
        Self {
            builder,
            extensions: Extensions::new(),
            source: None,
            pipeline,
        }
    }

    pub(super) fn with_head(
        mut self,
        change: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Self {
        self.builder = change(self.builder);
        self
    }

    pub(super) fn with_body(
        mut self,
        change: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Self {
        self.source = None;
        self.with_head(change)
    }

    pub(super) fn with_source(mut self, source: Source) -> Self {
        self.source = Some(source);
        self
    }

    pub(super) fn with_extension(mut self, value: impl Clone + Send + Sync + 'static) -> Self {
        self.extensions.insert(value);
        self
    }

    pub(super) fn with_layer(mut self, change: impl FnOnce(&mut Pipeline)) -> Self {
        change(Arc::make_mut(&mut self.pipeline));
        self
    }

    fn map(self, change: impl FnOnce(Self) -> Self) -> Self {
        change(self)
    }
}

fn unreadable(error: std::io::Error) -> Error {
    let failure = Failure::new(error).classified(ErrorClass::permanent(ErrorKind::RequestBody));
    failure.with_remark("its file cannot be read").before_call()
}

opaque_debug!(RetryRequest);

//! A plain `RequestBuilder` through the layers.

use std::pin::Pin;

use http::header::LOCATION;
use http::{Extensions, Method};
use tower::util::option_layer;
use tower::{BoxError, Layer, Service, ServiceExt, service_fn};

use super::extended::ExtendedRequest;
use super::reqwest::{self, Client, RequestBuilder, Response};
use crate::body::ReplayBody;
use crate::call::Failure;
use crate::layers::{
    BearerLayer, BufferPlan, BufferResponseLayer, PerEndpoint, ReconcileLayer, ResumeLayer,
    SafeRetryLayer,
};
use crate::message::Outgoing;
use crate::policy::{NoRedirects, Overrides};
use crate::types::{Error, Idempotency, Outcome, Report};

type Sending = Pin<Box<dyn Future<Output = Result<Response, Error>> + Send>>;

/// Sends a request of reqwest's through a [`SafeRetryLayer`].
pub trait RequestBuilderExt: sealed::Sealed {
    /// Use this last, before `send`. The client must be one from [`build`](super::client::build) or
    /// [`configure`](super::client::configure).
    fn with_retry(self, layer: &SafeRetryLayer) -> RetryRequest;
}

mod sealed {
    pub trait Sealed {}
}

impl sealed::Sealed for RequestBuilder {}

impl RequestBuilderExt for RequestBuilder {
    fn with_retry(self, layer: &SafeRetryLayer) -> RetryRequest {
        RetryRequest {
            builder: self,
            retry: layer.clone(),
            extensions: Extensions::new(),
            body: None,
            buffer: None,
            resume: None,
            reconcile: None,
            bearer: None,
            clients: None,
        }
    }
}

/// A request that is ready to be sent with retries. See [`RequestBuilderExt`].
#[must_use = "a request does nothing until it is sent"]
pub struct RetryRequest {
    builder: RequestBuilder,
    retry: SafeRetryLayer,
    extensions: Extensions,
    body: Option<ReplayBody>,
    buffer: Option<BufferResponseLayer>,
    resume: Option<ResumeLayer>,
    reconcile: Option<ReconcileLayer<Response>>,
    bearer: Option<BearerLayer>,
    clients: Option<PerEndpoint<Client, reqwest::Error>>,
}

impl RetryRequest {
    /// Changes some settings of the policy for this request.
    pub fn overrides(self, overrides: Overrides) -> Self {
        self.extension(overrides)
    }

    /// Says whether this request may be repeated.
    pub fn idempotency(self, idempotency: Idempotency) -> Self {
        self.extension(idempotency)
    }

    /// Adds any other extension, such as a [`Deadline`](crate::Deadline).
    pub fn extension(mut self, value: impl Clone + Send + Sync + 'static) -> Self {
        self.extensions.insert(value);
        self
    }

    /// Sets a body that each attempt reads afresh, such as [`ReplayBody::file`].
    pub fn replay_body(mut self, body: ReplayBody) -> Self {
        self.body = Some(body);
        self
    }

    /// Makes each attempt wait for the response body.
    pub fn buffer(mut self, layer: BufferResponseLayer) -> Self {
        self.buffer = Some(layer);
        self
    }

    /// Continues the download if its body breaks.
    pub fn resume(mut self, layer: ResumeLayer) -> Self {
        self.resume = Some(layer);
        self
    }

    /// Looks the request up if it fails in doubt.
    pub fn reconcile(mut self, layer: &ReconcileLayer<Response>) -> Self {
        self.reconcile = Some(layer.clone());
        self
    }

    /// Gives each attempt the layer's token.
    pub fn bearer(mut self, layer: &BearerLayer) -> Self {
        self.bearer = Some(layer.clone());
        self
    }

    /// Sends each attempt through the client of its endpoint, in place of the builder's own.
    pub fn via(mut self, clients: &PerEndpoint<Client, reqwest::Error>) -> Self {
        self.clients = Some(clients.clone());
        self
    }

    /// Sends the request.
    ///
    /// # Errors
    ///
    /// If the request cannot be built, or the call ends without a response. [`ErrorExt`](super::error::ErrorExt)
    /// finds reqwest's own error in it.
    ///
    /// The clients from `build` and `per_endpoint` follow no redirects. So with those it is an error
    /// too if a GET or HEAD gets one, and [`Error::location`] says where it leads.
    pub async fn send(self) -> Result<Response, Error> {
        self.start()?.await
    }

    /// Boxed, since the compiler cannot prove these layers to be `Send` inside an `async fn`.
    fn start(mut self) -> Result<Sending, Error> {
        let (client, request) = self.builder.build_split();
        let request = request.map_err(|error| Failure::new(error).before_call())?;
        let follows_no_redirects = self.retry.has_own_client() || self.clients.is_some();
        if follows_no_redirects {
            self.extensions.insert(NoRedirects);
        }
        let is_download =
            follows_no_redirects && matches!(*request.method(), Method::GET | Method::HEAD);
        let request = ExtendedRequest::new(request, self.extensions, self.body);
        let (buffer, bearer, clients) = (self.buffer, self.bearer, self.clients);
        let execute = service_fn(move |request: ExtendedRequest| {
            let (mut request, mut extensions) = request.into_parts();
            let sending = match &clients {
                Some(clients) => (clients.client_for(&mut request, extensions.remove()))
                    .map(|client| client.execute(request)),
                None => Ok(client.execute(request)),
            };
            async move { Ok::<_, BoxError>(sending?.await?) }
        });
        let mut signed = option_layer(bearer).layer(execute);
        let attempt = service_fn(move |mut request: ExtendedRequest| {
            let plan = buffer.map(|layer| BufferPlan::new(layer, &request.head()));
            // A function is always ready, and so is the layer over it.
            let sending = signed.call(request);
            async move {
                let response = sending.await?;
                Ok::<_, BoxError>(plan.iter().fold(response, |it, plan| plan.apply(it)))
            }
        });
        let retry = option_layer(self.reconcile).layer(self.retry.layer(attempt));
        let sending =
            option_layer(self.resume)
                .layer(retry)
                .map_result(move |result| match result {
                    Ok(response) if is_download => refuse_redirect(response),
                    other => other,
                });
        Ok(Box::pin(sending.oneshot(request)))
    }
}

/// reqwest's `error_for_status` lets a redirect pass, so its empty body would be taken for the download.
fn refuse_redirect(response: Response) -> Result<Response, Error> {
    match Report::of(&response) {
        Some(report)
            if response.status().is_redirection() && report.outcome != Outcome::Success =>
        {
            let remark = "this client follows no redirects (see `Error::location`)";
            let mut error = Failure::default()
                .with_remark(remark)
                .into_error(report.clone());
            error.0.location = response.headers().get(LOCATION).cloned();
            Err(error)
        }
        _ => Ok(response),
    }
}

opaque_debug!(RetryRequest);

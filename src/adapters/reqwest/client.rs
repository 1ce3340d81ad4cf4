//! One client that has all the layers, in the right order.

use std::marker::PhantomData;
use std::sync::Arc;

use http::{Extensions, HeaderMap, Method};
use tower::BoxError;

use super::defaults::Defaults;
use super::pipeline::{BeforeAttempt, Boxed, Pipeline};
use super::request::RetryRequest;
use super::reqwest::{self, IntoUrl, Request, Response};
use crate::call::Failure;
use crate::layers::{BearerLayer, SafeRetryLayer};
use crate::policy::Policy;
use crate::rt::{MaybeSend, sendable};
use crate::types::Error;
#[cfg(not(target_os = "unknown"))]
use {
    super::configure::{default_credentials, setting, span},
    super::dial::{Dialer, Settings},
    super::extended::ExtendedRequest,
    super::pipeline::Clients,
    super::redirect::Redirects,
    crate::body::ReplayBody,
    crate::layers::{BufferResponseLayer, ReconcileLayer},
};

/// A reqwest client that retries when that is safe. Make one, and share it: its clones are cheap.
///
/// With no set-up it follows redirects, retries a POST that never connected, retries an answer that breaks
/// or stalls, and resumes a large download. The manual has [the rules](crate::manual::clients#reqwest),
/// and how it differs from reqwest's own.
///
/// - It follows up to 10 redirects. Each hop is retried alone, and the call has one report, total timeout
///   and generated key. An observer sees each hop as a call. After a 301, 302 or 303, a write counts as
///   applied, whatever follows.
/// - An answer with a length of up to 1 MiB is retried if it breaks, and the default timeouts do not run
///   while its bytes arrive. One without a length is retried only within its first second and MiB. If a
///   write cannot go again, you get its 2xx response, whose body fails.
/// - It dials each endpoint by its address, while TLS, `Host` and the proxy rules see the service's name.
///   For cookies across addresses, give reqwest one shared `cookie_provider`.
#[derive(Clone)]
pub struct Client {
    /// Only makes the builders of requests.
    reqwest: reqwest::Client,
    pipeline: Arc<Pipeline>,
}

/// The settings of a [`Client`], or of a blocking one.
#[must_use]
pub struct ClientBuilder<C = Client> {
    policy: Policy,
    settings: Arc<dyn Fn(reqwest::ClientBuilder) -> reqwest::ClientBuilder + Send + Sync>,
    headers: HeaderMap,
    bearer: Option<BearerLayer>,
    #[cfg(not(target_os = "unknown"))]
    reconcile: Option<ReconcileLayer<Response>>,
    before_attempt: Option<Arc<BeforeAttempt>>,
    builds: PhantomData<fn() -> C>,
}

impl Client {
    /// A client that follows `policy`.
    ///
    /// # Errors
    ///
    /// If reqwest cannot build its client, as when TLS cannot be set up.
    pub fn new(policy: Policy) -> Result<Self, Error> {
        Self::builder(policy).build()
    }

    /// A builder for a client that follows `policy`.
    pub fn builder(policy: Policy) -> ClientBuilder {
        ClientBuilder::new(policy)
    }

    method_shortcuts!();

    /// Starts a request with any `method`.
    pub fn request(&self, method: Method, url: impl IntoUrl) -> RetryRequest {
        let builder = self.reqwest.request(method, url);
        RetryRequest::new(builder, self.pipeline.clone())
    }

    /// Sends a request that other code has built.
    ///
    /// # Errors
    ///
    /// As for [`RetryRequest::send`].
    pub async fn execute(&self, request: Request) -> Result<Response, Error> {
        #[cfg(not(target_os = "unknown"))]
        return self.execute_with(request, Extensions::new(), None).await;
        #[cfg(target_os = "unknown")]
        {
            let builder = reqwest::RequestBuilder::from_parts(self.reqwest.clone(), request);
            RetryRequest::new(builder, self.pipeline.clone())
                .send()
                .await
        }
    }

    /// Its retry layer, for a [reload](SafeRetryLayer::reload) or a [snapshot](SafeRetryLayer::snapshot).
    pub fn layer(&self) -> &SafeRetryLayer {
        &self.pipeline.retry
    }

    #[cfg(not(target_os = "unknown"))]
    pub(super) async fn execute_with(
        &self,
        mut request: Request,
        extensions: Extensions,
        body: Option<ReplayBody>,
    ) -> Result<Response, Error> {
        if let Some(defaults) = &self.pipeline.defaults {
            defaults.add_to(&mut request);
        }
        let request = ExtendedRequest::new(request, extensions, body);
        self.pipeline.clone().send(request).await
    }
}

impl<C> ClientBuilder<C> {
    /// Changes reqwest's settings, after any earlier such change. Yours win, except for reqwest's own
    /// retry, which stays off.
    ///
    /// The function runs again whenever a new pool of connections is needed. If it sets a redirect policy,
    /// that one rules, and a connect error no longer proves that a request was not sent.
    pub fn reqwest(
        mut self,
        change: impl Fn(reqwest::ClientBuilder) -> reqwest::ClientBuilder + Send + Sync + 'static,
    ) -> Self {
        let earlier = self.settings;
        self.settings = Arc::new(move |builder| change(earlier(builder)));
        self
    }

    /// Adds headers to each request that lacks them. A credential among them reaches no other origin
    /// through a redirect, and no fallback. In a browser, `fetch` follows redirects unseen, by its own rules.
    pub fn default_headers(mut self, headers: HeaderMap) -> Self {
        self.headers.extend(headers);
        self
    }

    /// Gives each attempt for the layer's origin its token.
    pub fn bearer(mut self, layer: BearerLayer) -> Self {
        self.bearer = Some(layer);
        self
    }

    /// Looks each write up that fails in doubt.
    #[cfg(not(target_os = "unknown"))]
    pub fn reconcile(mut self, layer: ReconcileLayer<Response>) -> Self {
        self.reconcile = Some(layer);
        self
    }

    /// Runs `hook` on each request just before it is sent, after any earlier hook.
    ///
    /// The attempt has its turn, its endpoint and its token by then. So this is the place to sign, to write
    /// a journal, or to give a fallback its own key and body. It does not run for a redirect to another origin.
    ///
    /// If it fails or times out, nothing is sent, and the call tries again. Return
    /// [`NotSent::permanent`](crate::NotSent::permanent) to end it.
    /// The manual has [examples](crate::manual::clients#before-each-attempt).
    pub fn before_attempt<F, Fut, E>(mut self, hook: F) -> Self
    where
        F: Fn(Request) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<Request, E>> + MaybeSend + 'static,
        E: Into<BoxError>,
    {
        let (earlier, hook) = (self.before_attempt.take(), Arc::new(hook));
        self.before_attempt = Some(Arc::new(move |mut request| -> Boxed<Request, BoxError> {
            let (earlier, hook) = (earlier.clone(), hook.clone());
            Box::pin(sendable(async move {
                if let Some(earlier) = earlier {
                    request = earlier(request).await?;
                }
                hook(request).await.map_err(Into::into)
            }))
        }));
        self
    }

    pub(super) fn new(policy: Policy) -> Self {
        Self {
            policy,
            settings: Arc::new(|builder| builder),
            headers: HeaderMap::new(),
            bearer: None,
            #[cfg(not(target_os = "unknown"))]
            reconcile: None,
            before_attempt: None,
            builds: PhantomData,
        }
    }

    #[cfg(target_os = "unknown")]
    fn build_async(self) -> Result<Client, Error> {
        let built = (self.settings)(reqwest::Client::builder()).build();
        let reqwest = built.map_err(|error| unbuilt(error, "reqwest has refused its settings"))?;
        let pipeline = Pipeline {
            defaults: Arc::new(Defaults {
                headers: self.headers,
                timeout: None,
            }),
            retry: SafeRetryLayer::new(self.policy),
            bearer: self.bearer,
            before_attempt: self.before_attempt,
            client: reqwest.clone(),
        };
        Ok(Client {
            reqwest,
            pipeline: Arc::new(pipeline),
        })
    }

    #[cfg(not(target_os = "unknown"))]
    pub(super) fn build_async(self) -> Result<Client, Error> {
        let settings = Settings(self.settings);
        let (builder, follows_redirects) = settings.builder();
        let (sends_referer, timeout) = (
            setting(&builder, "referer").is_some(),
            span(&builder, "timeout"),
        );
        let has_cookies = setting(&builder, "cookie_store").is_some();
        let reqwest = builder
            .build()
            .map_err(|error| unbuilt(error, "reqwest has refused its settings"))?;
        // reqwest adds those to every request, so also to a redirect to another origin.
        if let Some(name) = default_credentials(&reqwest).first() {
            let remark = "reqwest's `default_headers` have a credential, which would reach other origins; \
                give it to our `ClientBuilder::default_headers`";
            return Err(unbuilt(format!("the header `{name}`"), remark));
        }
        let retry = SafeRetryLayer::new(self.policy.for_own_client(Vec::new(), true));
        let dialer = Dialer::new(settings, reqwest.clone(), !has_cookies);
        let pipeline = Pipeline {
            defaults: Some(Arc::new(Defaults {
                headers: self.headers,
                timeout,
            })),
            resumes_downloads: true,
            redirects: follows_redirects.then_some(Redirects { sends_referer }),
            reconcile: self.reconcile,
            buffer: Some(BufferResponseLayer::AUTOMATIC),
            bearer: self.bearer,
            before_attempt: self.before_attempt,
            ..Pipeline::new(retry, Some(Clients::Own(Arc::new(dialer))))
        };
        Ok(Client {
            reqwest,
            pipeline: Arc::new(pipeline),
        })
    }
}

impl ClientBuilder {
    /// Builds the client.
    ///
    /// # Errors
    ///
    /// If reqwest cannot build its client, or has a credential among its own default headers.
    pub fn build(self) -> Result<Client, Error> {
        self.build_async()
    }
}

pub(super) fn unbuilt(cause: impl Into<BoxError>, remark: &'static str) -> Error {
    let mut error = Failure::new(cause).with_remark(remark).before_call();
    error.0.is_of_build = true;
    error
}

opaque_debug!(Client);
opaque_debug!(ClientBuilder<C>);

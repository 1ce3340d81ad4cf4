//! The retry layer and its service.

pub(super) mod future;
pub(super) mod in_flight;
pub(super) mod transport;

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tower::{BoxError, Layer, Service};

use super::ResponseFuture;
use crate::body::RetryBody;
use crate::call::Failure;
use crate::message::{Incoming, Outgoing};
use crate::policy::{CachedPolicy, CurrentPolicy, Policy};
use crate::rt::Instant;
use crate::shared::{Key, ShutdownListener};
use crate::types::{Error, Snapshot};

/// Retries HTTP and gRPC calls when that is safe. See the [crate docs](crate).
///
/// With a feature for reqwest-middleware it is a `reqwest_middleware::Middleware` too. With
/// reqwest, [turn its own retry off](crate#reqwest), or a POST can run twice.
///
/// # In a stack
///
/// ```
/// use std::time::Duration;
/// use hyper_util::client::legacy::Client;
/// use hyper_util::rt::{TokioExecutor, TokioTimer};
/// use tower::{ServiceBuilder, ServiceExt};
/// use tower_http::{decompression::DecompressionLayer, follow_redirect::FollowRedirectLayer, trace::TraceLayer};
/// use tower_safe_retry::{Policy, ResumeLayer, SafeRetryLayer};
///
/// async fn download(request: http::Request<String>) -> Result<http::StatusCode, tower_safe_retry::Error> {
///     let hyper = Client::builder(TokioExecutor::new())
///         .timer(TokioTimer::new())
///         .http2_keep_alive_interval(Duration::from_secs(5))
///         .build_http();
///     let client = ServiceBuilder::new()
///         .layer(TraceLayer::new_for_http())
///         .layer(DecompressionLayer::new())
///         .layer(ResumeLayer::new(Policy::new()))
///         .layer(FollowRedirectLayer::new())
///         .layer(SafeRetryLayer::default())
///         .concurrency_limit(64)
///         .service(hyper);
///     Ok(client.oneshot(request).await?.status())
/// }
///
/// let in_background = |request| tokio::spawn(download(request));
/// ```
///
/// # Several runtimes
///
/// Threads with a runtime each may share a layer. A login, the lookups of a name and a health check run on
/// the runtime that first needed them. If that has run nothing for a second, another one that needs them
/// starts them again. An attempt on an idle runtime keeps its place under `max_in_flight`, and so does a
/// large response whose body is unread.
///
/// # Fixed limits
///
/// Every table and buffer has a limit. These cannot be changed.
///
/// | What | Limit | Beyond it |
/// |---|---|---|
/// | origins in a budget, a gRPC throttle or the limit on log lines | 25,000 each | further ones share one entry until others go idle |
/// | origins with a shared pause | 25,000 | a new pause displaces a shorter one, or holds only its own call |
/// | origins with circuits, or with latencies for hedging | 25,000 each | further ones have none |
/// | keys of the pacing | 25,000 | keys that hold no call back are forgotten; if there is none, a call with a new key is `deferred` |
/// | attempts whose refusals the pacing remembers, for each key | 4,096 | older ones are forgotten |
/// | members of a fleet in its store | those of the last 5 s | older ones are removed |
/// | routes whose bucket the pacing knows; quotas of one key | 25,000; 8 | further ones share the key's quota; are ignored |
/// | the part of an error's body that is searched for a limit | 16 KiB | the rest is not searched |
/// | endpoints in a tier | 4,096 | a list is refused, and further addresses of a name are left out |
/// | calls that wait for the first addresses of a name | 100,000 | further ones end at once |
/// | clients of `PerEndpoint` for one endpoint, by `Host` header; for other origins | 16 each | the oldest is dropped |
/// | origins whose connections a `Client` watches | 25,000 | further ones never get new connections |
/// | changes of state that wait for a call to tell the observers | 1,024 | the oldest are dropped |
/// | a shared pause, or an endpoint's wait | 1 hour | a call goes out and asks again |
/// | waits that a set remembers, by endpoint and route | 25,000 | as for a shared pause |
/// | routes of an origin whose health is known | 128 | the one called longest ago is forgotten |
/// | routes of an origin that hold calls in their own queue | 16 | further ones get no circuit of their own |
/// | shapes of path whose names are folded | 25,000 | further ones are not folded |
/// | endpoints' waits that one call remembers | 64 | a further one holds the call at every endpoint |
/// | endpoints that have turned one call away for good | 8,192 | the oldest may be asked again |
/// | tiers that the calls inside one call write to | 64 | the outer call is not repeated |
/// | `Report::history` | 32 attempts | the oldest are dropped |
/// | authority and path in events | 96 bytes | they are shortened |
/// | origins, and endpoints, with a gauge in the metrics | 100 each | further ones have none |
/// | a body that `FixedBodyLayer` reads into memory | 64 MiB | it is sent once |
/// | causes examined in an error | 64 | ignored |
/// | a gRPC service config; a `FileDescriptorSet` | 1 MiB; 64 MiB | refused |
/// | ids of an event stream that are remembered | the first and the last 1,024 | older ones are forgotten |
/// | any timer, and `Report::retry_after` | 30 years | counts as that |
#[derive(Clone, Debug)]
pub struct SafeRetryLayer {
    policy: Arc<CurrentPolicy>,
}

impl SafeRetryLayer {
    /// A layer that follows `policy`.
    pub fn new(policy: Policy) -> Self {
        Self {
            policy: Arc::new(CurrentPolicy::new(policy)),
        }
    }

    /// Replaces the policy of this layer, of its clones, and of every service made from them.
    ///
    /// Calls in progress keep their rules, but follow the new list of endpoints and the new pacing.
    /// Another layer that shares the old budget, breaker or pacing keeps its settings.
    ///
    /// The new policy takes over the state of the old one's budget, pauses, breaker, pacing and endpoints,
    /// wherever it has an unused one of its own. It keeps the old [`Shutdown`](crate::Shutdown) if
    /// it has none. All else is replaced, hooks included.
    ///
    /// ```
    /// use tower_safe_retry::{Policy, SafeRetryLayer};
    ///
    /// let layer = SafeRetryLayer::default();
    /// layer.reload(Policy::new().max_attempts(2));
    /// ```
    ///
    /// Another layer that shares the old `Pacing` keeps its limits, and from then on counts its attempts apart.
    /// To keep one limit for both, reload each with a clone of the same new `Pacing`.
    ///
    /// gRPC's throttle keeps its state unless its settings change. If the new pacing has no limit, or there is
    /// none, the calls in its queue leave.
    pub fn reload(&self, policy: Policy) {
        self.policy.replace(policy);
    }

    /// The state that the calls of this layer share: its circuits, endpoints, quotas and budgets.
    ///
    /// It looks at each of them, so take one for an operator, not one for each call.
    ///
    /// ```
    /// # let layer = tower_safe_retry::SafeRetryLayer::default();
    /// for endpoint in layer.snapshot().endpoints {
    ///     println!("{}: {} {:?}", endpoint.origin, endpoint.state, endpoint.reason);
    /// }
    /// ```
    pub fn snapshot(&self) -> Snapshot {
        self.policy.get().limits().snapshot(Instant::now())
    }

    #[cfg(any(feature = "reqwest-0_12", feature = "reqwest-0_13"))]
    pub(crate) fn policy(&self) -> Policy {
        self.policy.get()
    }

    /// Makes one call to a `service` that is always ready, for requests that name their origin.
    #[cfg(any(feature = "reqwest-0_12", feature = "reqwest-0_13"))]
    pub(crate) fn call_ready<S, Req>(
        &self,
        service: &mut S,
        request: Req,
    ) -> ResponseFuture<S, Req, Req::Body, S::Future, S::Response>
    where
        S: Service<Req, Response: Incoming, Error: Into<BoxError>> + Clone,
        Req: Outgoing<Body: RetryBody>,
    {
        ResponseFuture::start(service, true, request, self.policy.get(), Key::default())
    }
}

impl Default for SafeRetryLayer {
    fn default() -> Self {
        Self::new(Policy::new())
    }
}

impl<S> Layer<S> for SafeRetryLayer {
    type Service = SafeRetry<S>;

    fn layer(&self, inner: S) -> SafeRetry<S> {
        if self.policy.has_endpoints() {
            warn_of_single_channel::<S>();
        }
        SafeRetry {
            inner,
            policy: self.policy.clone(),
            cached: CachedPolicy::new(&self.policy),
            service_key: Key::unique(),
            is_inner_ready: !self.policy.is_ready_in_call(),
            shutdown: ShutdownListener::default(),
        }
    }
}

/// A tonic `Channel` ignores the URI's origin. Only its name shows one inside any wrapper.
fn warn_of_single_channel<S>() {
    let name = std::any::type_name::<S>();
    if name.contains("tonic::transport::channel::Channel") && !name.contains("PerEndpoint") {
        tracing::warn!(
            target: "tower_safe_retry",
            "one tonic `Channel` sends all calls to its own server, whatever the endpoints are; \
             use `tonic_0_14::per_endpoint`"
        );
    }
}

/// The service of [`SafeRetryLayer`]. It keeps the request and response types of the one it wraps.
///
/// It takes an `http::Request` whose body is a [`RetryBody`], or with a
/// feature for reqwest a `reqwest::Request`.
///
/// The inner service must be `Clone`, because a retry is sent from inside the future. The first
/// attempt goes to the instance that was polled ready; each later one waits for a clone's
/// readiness after its sleep, so that a sleeping call holds no permit.
///
/// # Compiler errors
///
/// If "the method `oneshot` exists, but its trait bounds were not satisfied", write
/// `ServiceExt::oneshot(client, request)`. The compiler then names the type that does not fit, and the fix.
///
/// "`From` is not general enough" comes where a spawned task or an axum handler awaits `oneshot` over a
/// service whose error is `BoxError`. It is a limit of the compiler, and `ready` and `call` avoid it:
///
/// ```
/// use tower::{BoxError, Service, ServiceExt, util::BoxCloneSyncService};
/// use tower_safe_retry::{Error, SafeRetry};
///
/// type Client = SafeRetry<BoxCloneSyncService<http::Request<String>, http::Response<String>, BoxError>>;
///
/// async fn forward(mut client: Client, request: http::Request<String>) -> Result<http::Response<String>, Error> {
///     client.ready().await?.call(request).await
/// }
///
/// let in_background = |client, request| tokio::spawn(forward(client, request));
/// ```
#[derive(Clone, Debug)]
pub struct SafeRetry<S> {
    inner: S,
    policy: Arc<CurrentPolicy>,
    cached: CachedPolicy,
    /// The budget's key for requests that name no origin, as tonic's do not.
    service_key: Key,
    /// As of the last `poll_ready`, so that the call agrees with it even across a reload.
    is_inner_ready: bool,
    shutdown: ShutdownListener,
}

impl<S> SafeRetry<S> {
    /// Wraps `inner`, as [`SafeRetryLayer::new`] would.
    pub fn new(inner: S, policy: Policy) -> Self {
        SafeRetryLayer::new(policy).layer(inner)
    }

    accessors!();
}

/// `Clone`, with advice for a service that lacks it. Public in name only.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not `Clone`, so the retry layer cannot send a second attempt through it",
    note = "put `tower::buffer::Buffer` between the two, or box it as a `BoxCloneSyncService`",
    note = "for the stack of a client such as kube, use `FixedBodyLayer`"
)]
pub trait CloneService: Clone {}

#[diagnostic::do_not_recommend]
impl<S: Clone> CloneService for S {}

impl<S, Req> Service<Req> for SafeRetry<S>
where
    S: Service<Req> + CloneService,
    S::Response: Incoming,
    S::Error: Into<BoxError>,
    Req: Outgoing,
    Req::Body: RetryBody,
{
    type Response = S::Response;
    type Error = Error;
    type Future = ResponseFuture<S, Req, Req::Body, S::Future, S::Response>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        // Made anew, since a reload may have brought another signal.
        self.shutdown = ShutdownListener::default();
        self.is_inner_ready = !self.policy.is_ready_in_call();
        if self.is_inner_ready {
            if let Poll::Ready(ready) = self.inner.poll_ready(cx) {
                let fail = |error: S::Error| Failure::not_ready(error.into()).before_call();
                return Poll::Ready(ready.map_err(fail));
            }
            // At a shutdown the call ends unsent, so it needs no readiness.
            ready!(self.shutdown.poll(&self.policy.get().limits().shutdown, cx));
            self.is_inner_ready = false;
        }
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Req) -> Self::Future {
        let (policy, key) = (self.cached.get(&self.policy), self.service_key);
        ResponseFuture::start(&mut self.inner, self.is_inner_ready, request, policy, key)
    }
}

//! The builders of the settings, and how they resolve to the [`Rules`] of one request.

mod backoff;
#[cfg(feature = "serde")]
mod config;
mod current;
#[cfg_attr(not(feature = "grpc-config"), allow(dead_code))]
mod grpc;
mod overrides;
mod rules;
mod schedule;
mod settings;
mod timeouts;

use std::error::Error as StdError;
use std::hash::Hash;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::{HeaderName, Method, StatusCode, Uri};
use rand::SeedableRng;
use rand::rngs::SmallRng;

pub(crate) use self::backoff::fraction_of;
pub use self::backoff::{Backoff, Jitter};
#[cfg(feature = "serde")]
pub use self::config::PolicyConfig;
pub(crate) use self::current::{CachedPolicy, CurrentPolicy};
#[cfg(feature = "grpc-descriptor")]
pub use self::grpc::DescriptorError;
pub use self::grpc::Methods as GrpcMethods;
#[cfg(feature = "grpc-config")]
pub use self::grpc::{ConfigError, ServiceConfig};
pub(crate) use self::grpc::{GrpcConfig, MethodConfig, MethodKind};
pub use self::overrides::Overrides;
#[cfg(any(feature = "reqwest-0_12", feature = "reqwest-0_13"))]
pub(crate) use self::rules::NoRedirects;
pub(crate) use self::rules::{Replay, Rules};
pub(crate) use self::schedule::{Hedge, Schedule};
use self::settings::{RouteRule, Settings};
pub(crate) use self::timeouts::{
    DEFAULT_ATTEMPT_TIMEOUT, DEFAULT_TOTAL_TIMEOUT, DefaultTimeouts, Timeout, TimeoutSetting,
    Timeouts,
};
use crate::classify::{Methods, Unwrapper};
use crate::presets::{self, Api, Keys};
use crate::rt::{MaybeSend, sendable};
use crate::shared::{
    Breaker, Budget, Endpoints, Installed, Key, Limits, Pacing, ReplayMemory, STAGES, SharedPauses,
    Shutdown,
};
use crate::telemetry::Telemetry;
use crate::types::{AttemptResult, Class, Event, Hook, RequestHead};

/// When, how often and for how long to retry.
///
/// A policy is cheap to clone, and clones share the budget. No setter panics; a duration too long
/// for the clock counts as 30 years.
///
/// To change it for some requests, use [`Overrides`] or a [route](Self::route). A whole `Policy` in a
/// request's extensions replaces the layer's, but cannot repeat a request that the layer's has ruled out. The layer's
/// budget, shared pause, endpoints, breaker, pacing, health check, partition, shutdown, replay memory, spans
/// and metrics still apply then, and its observers unless the request's policy has its own.
///
/// ```
/// use std::time::Duration;
/// use tower_safe_retry::{Backoff, Policy, SafeRetryLayer};
///
/// let policy = Policy::new()
///     .max_attempts(5)
///     .backoff(Backoff::exponential(Duration::from_millis(50), Duration::from_secs(1)))
///     .attempt_timeout(Duration::from_secs(2))
///     .total_timeout(Duration::from_secs(10));
/// let layer = SafeRetryLayer::new(policy);
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Policy(Arc<Settings>);

/// # Start here
///
/// The five settings that most clients need.
impl Policy {
    /// The default policy.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the most attempts of one call, the first included. Default 4; zero counts as 1.
    pub fn max_attempts(self, attempts: u32) -> Self {
        self.with(|settings| settings.schedule.set_max_attempts(Some(attempts.max(1))))
    }

    /// Limits the whole call, sleeps included. `None` turns the limit off.
    ///
    /// A value set here applies to every request as given; with zero, nothing is sent. The default
    /// is 45 s or three attempt timeouts, whichever is longer. It allows for the time of an upload,
    /// and does not apply to gRPC.
    pub fn total_timeout(self, timeout: impl Into<Option<Duration>>) -> Self {
        self.with(|settings| settings.schedule.timeouts.total = TimeoutSetting::Set(timeout.into()))
    }

    /// Limits each attempt, up to its response head. `None` turns the limit off.
    ///
    /// A value set here applies to every request as given; with zero, an attempt times out unless
    /// it is ready at once. The default is a third of the total timeout, and at least 15 s. It only
    /// starts another attempt where that can do no harm: see
    /// [the defaults](crate::manual::settings#timeouts).
    pub fn attempt_timeout(self, timeout: impl Into<Option<Duration>>) -> Self {
        self.with(|settings| {
            settings.schedule.timeouts.attempt = TimeoutSetting::Set(timeout.into())
        })
    }

    /// Sets the sleeps between attempts.
    pub fn backoff(self, backoff: Backoff) -> Self {
        self.with(|settings| settings.schedule.backoff = backoff)
    }

    /// Makes calls wait their turn, so that they stay within a server's rate limit and capacity. Off
    /// by default.
    ///
    /// Time in its queue does not count toward the default total timeout, nor a refusal toward the
    /// default attempts. A total timeout or a number of attempts that you set counts everything.
    ///
    /// ```
    /// use tower_safe_retry::{Pacing, Policy};
    ///
    /// let policy = Policy::new()
    ///     .not_applied_statuses([http::StatusCode::TOO_MANY_REQUESTS]) // to retry a POST too
    ///     .pacing(Pacing::new());
    /// ```
    pub fn pacing(self, pacing: impl Into<Option<Pacing>>) -> Self {
        self.with_stages(|settings| settings.limits.pacing = pacing.into())
    }
}

/// # Presets
///
/// Each preset is a plain policy that you can change further, and your classifiers take precedence over its
/// rules. The manual has [their settings](crate::manual::apis#presets).
///
/// Those for GitHub, OpenAI, Anthropic and S3 read some response bodies. With reqwest they do that by themselves.
/// With another client, add a [`BufferResponseLayer`](crate::BufferResponseLayer).
impl Policy {
    /// For calls inside a service mesh: a short backoff, the breaker and
    /// [`mark_exhausted`](Self::mark_exhausted). What Envoy has shed or limited is not retried.
    pub fn mesh() -> Self {
        Self::new().preset(&presets::ENVOY)
    }

    /// For GitHub's APIs. A rate limit pauses the calls of its token and resource, and any method is
    /// sent again after one.
    pub fn github() -> Self {
        Self::new().preset(&presets::GITHUB)
    }

    /// For Stripe. A POST without a key gets one, and an attempt may take 80 s, as in Stripe's own libraries.
    pub fn stripe() -> Self {
        Self::new().preset(&presets::STRIPE)
    }

    /// For OpenAI. An attempt may take 10 minutes, and a POST is sent again only after a 429.
    pub fn openai() -> Self {
        Self::new().preset(&presets::OPENAI)
    }

    /// For Anthropic. An attempt may take 10 minutes, and a POST is sent again only after a 429 or 529.
    pub fn anthropic() -> Self {
        Self::new().preset(&presets::ANTHROPIC)
    }

    /// For S3. A copy, or the completion of an upload, can fail inside its 200. If that body cannot be
    /// read, the call ends as [`InDoubt`](crate::Outcome::InDoubt).
    pub fn s3() -> Self {
        Self::new().preset(&presets::S3)
    }

    /// For the Kubernetes API. A write is sent again only after a 429 with `Retry-After`.
    pub fn kubernetes() -> Self {
        Self::new().preset(&presets::KUBERNETES)
    }
}

/// # Retrying writes
///
/// A POST or PATCH is sent again only if that is known to be [safe](crate::manual::safety).
impl Policy {
    /// Trusts errors that prove a request never arrived, and then retries it whatever its method.
    ///
    /// You guarantee that no inner layer and no client follows redirects, resends, or reads the
    /// body on its own: a client that follows redirects reports a connect error for a POST that
    /// its first hop has processed. Off by default; gRPC does not need it. For reqwest, see
    /// [the settings that this needs](crate#reqwest).
    ///
    /// An inner service that sends a second request must not pass on that one's connect error, or
    /// the first may be sent twice. Give it an error that has no `source`:
    ///
    /// ```
    /// use tower::{BoxError, ServiceExt, service_fn};
    /// use tower_safe_retry::test_util::{Mock, Step};
    /// use tower_safe_retry::{Policy, SafeRetry};
    ///
    /// #[tokio::main]
    /// async fn main() {
    ///     let (payments, audit) = (Mock::new([Step::ok()]), Mock::new([Step::refused()]));
    ///     let post = || http::Request::post("http://localhost/").body(String::new()).unwrap();
    ///     let charge = service_fn(async |request| {
    ///         let response = payments.clone().oneshot(request).await?;
    ///         let logged = audit.clone().oneshot(post()).await;
    ///         logged.map_err(|error| format!("the audit failed: {error}"))?;
    ///         Ok::<_, BoxError>(response)
    ///     });
    ///     let error = SafeRetry::new(charge, Policy::new().retry_unsent(true)).oneshot(post()).await.unwrap_err();
    ///     assert!(error.report().may_have_applied() && payments.received().len() == 1);
    /// }
    /// ```
    pub fn retry_unsent(self, trusted: bool) -> Self {
        self.with(|settings| settings.retry_unsent = trusted)
    }

    /// Sets the statuses with which, as you guarantee, the server has not applied the request.
    ///
    /// Each is then a [`Class::NotApplied`], so that a POST is retried too. The server can still
    /// forbid that with `x-should-retry: false`.
    ///
    /// ```
    /// # use tower_safe_retry::Policy;
    /// let policy = Policy::new().not_applied_statuses([http::StatusCode::TOO_MANY_REQUESTS]);
    /// ```
    pub fn not_applied_statuses(self, statuses: impl IntoIterator<Item = StatusCode>) -> Self {
        self.with(|settings| settings.not_applied_statuses = statuses.into_iter().collect())
    }

    /// Gives each unsafe request that lacks a key a random UUID, once for all its attempts.
    ///
    /// Off by default, since a key protects nothing unless the server honours it. A request
    /// declared [`NotIdempotent`](crate::Idempotency::NotIdempotent) gets none.
    pub fn generate_keys(self, generate: bool) -> Self {
        self.with(|settings| settings.idempotency.generate_keys = generate)
    }

    /// Puts generated keys in double quotes, as the IETF's draft asks. Off by default, as Stripe asks.
    pub fn quote_keys(self, quote: bool) -> Self {
        self.with(|settings| settings.idempotency.quote_keys = quote)
    }

    /// Sets the headers that hold an idempotency key, in place of `Idempotency-Key`.
    ///
    /// A generated key goes in the first. With none, no key counts and none is generated.
    pub fn key_headers(self, names: impl IntoIterator<Item = HeaderName>) -> Self {
        self.with(|settings| settings.idempotency.key_headers = names.into_iter().collect())
    }

    /// Sets the methods that may be repeated without a key.
    ///
    /// The default is GET, HEAD, OPTIONS, TRACE, QUERY, PUT and DELETE.
    pub fn idempotent_methods(self, methods: impl IntoIterator<Item = Method>) -> Self {
        self.with(|settings| {
            settings.idempotency.methods = Methods::Only(methods.into_iter().collect())
        })
    }

    /// Repeats only GET, HEAD, OPTIONS, TRACE and QUERY without a key.
    pub fn read_only(self) -> Self {
        self.with(|settings| settings.idempotency.methods = Methods::ReadOnly)
    }

    /// Applies `overrides` to the requests that `matches` picks. The first route that matches counts.
    ///
    /// ```
    /// use tower_safe_retry::{Idempotency, Overrides, Policy};
    ///
    /// let search = Overrides::new().idempotency(Idempotency::Idempotent).max_attempts(2);
    /// let policy = Policy::new().route(|head| head.path() == "/search", search);
    /// ```
    pub fn route(
        self,
        matches: impl Fn(&RequestHead<'_>) -> bool + Send + Sync + 'static,
        overrides: Overrides,
    ) -> Self {
        let route = RouteRule::new(Arc::new(matches), overrides, false);
        self.with(|settings| settings.routes.push(route))
    }
}

/// # Getting through an outage
impl Policy {
    /// Lets a call wait this long, from its start, for a server that is down or unavailable. Off
    /// by default.
    ///
    /// It hides a restart at any rate of calls, and needs no [`breaker`](Self::breaker). A call that
    /// has failed waits if it is safe to repeat, and new calls wait unsent. A POST without a key
    /// needs [`retry_unsent`](Self::retry_unsent) to survive a refused connection.
    ///
    /// The wait does not count toward the default attempts and total timeout, but it does toward
    /// those that you set. A call that the outage outlasts ends as
    /// [`CircuitOpen`](crate::Outcome::CircuitOpen). The manual has
    /// [the rules](crate::manual::replicas#waiting-for-a-restart).
    ///
    /// ```
    /// use std::time::Duration;
    /// use tower_safe_retry::Policy;
    ///
    /// let policy = Policy::new().retry_unsent(true).wait_for_ready(Duration::from_secs(30));
    /// ```
    ///
    /// - Once nothing has answered for 100 ms, new calls wait unsent, and probes go as under the breaker. If only
    ///   one call has failed, and it had a connection, that takes as long as an answer usually does.
    /// - Up to 100,000 calls wait, unless `Breaker::max_held` is set.
    /// - If the budget cannot pay for the retry of an attempt that was sent, that retry joins the backlog, so a
    ///   failing server gets no retry storm.
    pub fn wait_for_ready(self, longest: impl Into<Option<Duration>>) -> Self {
        let overrides = Overrides::new().wait_for_ready(longest);
        self.with(|settings| overrides.apply(&mut settings.schedule))
    }

    /// Spreads the attempts over these replicas, and moves retries to another one.
    ///
    /// The whole set shares one budget, one pause for each tier, and one breaker.
    pub fn endpoints(self, endpoints: impl Into<Option<Endpoints>>) -> Self {
        self.with_stages(|settings| settings.limits.endpoints = endpoints.into())
    }

    /// Holds calls while their origin is down. Off by default.
    pub fn breaker(self, breaker: impl Into<Option<Breaker>>) -> Self {
        self.with_stages(|settings| settings.limits.breaker = breaker.into())
    }

    /// Asks `check` whether an origin is back, so that no call has to find out.
    ///
    /// It runs on a task of its own, and only while calls meet an open circuit or a failing endpoint.
    /// No call probes until it has returned true. A check that panics or outlasts its
    /// [timeout](Self::health_check_timeout) has failed. It gets the scheme and the authority, or
    /// `/` for requests that name no origin.
    ///
    /// It runs at the interval of the probes, and stops a minute after the last call that needed it. A pass
    /// ends the outage if the origin was down, or if an earlier check has failed. Otherwise the check may be
    /// blind to the fault, so a pass only lets a real call probe.
    ///
    /// ```
    /// use http::Uri;
    /// use tonic::transport::Endpoint;
    /// use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};
    /// use tower_safe_retry::Policy;
    ///
    /// let client = reqwest::Client::new();
    /// let http = Policy::mesh().health_check(move |origin: Uri| {
    ///     let sending = client.get(format!("{origin}healthz")).send(); // an origin ends in a slash
    ///     async { sending.await.is_ok_and(|response| response.status().is_success()) }
    /// });
    ///
    /// let grpc = Policy::mesh().health_check(|origin: Uri| async {
    ///     let Ok(channel) = Endpoint::from(origin).connect().await else { return false };
    ///     let answer = HealthClient::new(channel).check(HealthCheckRequest::default()).await;
    ///     answer.is_ok_and(|answer| answer.get_ref().status() == ServingStatus::Serving)
    /// });
    /// ```
    ///
    /// Requests over a tonic `Channel` name no origin, so there the check should use that channel.
    pub fn health_check<F>(self, check: impl Fn(Uri) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = bool> + MaybeSend + 'static,
    {
        self.with(|settings| {
            settings
                .limits
                .check
                .set(move |origin| sendable(check(origin)))
        })
    }

    /// Sets how long a [`health_check`](Self::health_check) may take. Default 1 s.
    pub fn health_check_timeout(self, timeout: Duration) -> Self {
        self.with(|settings| settings.limits.check.timeout = timeout)
    }

    /// Ends calls gracefully once `signal` has begun. It covers [`run`](Self::run) and resuming too.
    pub fn shutdown(self, signal: Shutdown) -> Self {
        self.with(|settings| settings.limits.shutdown = Some(signal))
    }
}

/// # Sparing the server
impl Policy {
    /// Sets the longest wait that a server may ask for. Default 30 s, or with pacing its
    /// [`max_wait`](Pacing::max_wait).
    ///
    /// A longer one is never shortened: the call ends as [`Deferred`](crate::Outcome::Deferred).
    /// With zero, every wait does that.
    pub fn max_retry_after(self, longest: Duration) -> Self {
        self.with(|settings| settings.schedule.set_max_retry_after(Some(longest)))
    }

    /// Makes the `Retry-After` of one failure hold every call to that origin. Off by default.
    ///
    /// The held calls leave spread over a further tenth of the wait. One that cannot afford the
    /// wait ends at once as [`Deferred`](crate::Outcome::Deferred), unsent. A pause lasts
    /// an hour at most, and up to 25,000 origins have one of their own.
    pub fn shared_pause(self, enabled: bool) -> Self {
        let pauses = enabled.then(|| Hook(Arc::new(SharedPauses::default())));
        self.with(|settings| settings.limits.pauses = pauses)
    }

    /// Replaces the default [`Budget`]. `None` turns it off.
    pub fn budget(self, budget: impl Into<Option<Budget>>) -> Self {
        self.with(|settings| settings.limits.budget = budget.into())
    }

    /// Chooses which calls share a budget, a pause and their pacing, such as those of one tenant.
    ///
    /// Where `key` gives `None`, the default applies: the set of endpoints, else the URI's origin,
    /// else the `Host` header, else the wrapped service. Only a hash of the key is kept.
    ///
    /// ```
    /// # use tower_safe_retry::Policy;
    /// let policy = Policy::new().partition_by(|request| request.headers().get("x-tenant").cloned());
    /// ```
    pub fn partition_by<K: Hash>(
        self,
        key: impl Fn(&RequestHead<'_>) -> Option<K> + Send + Sync + 'static,
    ) -> Self {
        let hashed = move |head: &RequestHead<'_>| key(head).as_ref().map(Key::portable);
        self.with(|settings| settings.limits.partition = Some(Hook(Arc::new(hashed))))
    }

    /// Tells the callers of a proxy not to retry a call whose attempts or budget it has used up.
    ///
    /// The response, or our [`Error`](crate::Error) as an axum response, then has
    /// `x-should-retry: false`, or for gRPC `grpc-retry-pushback-ms: -1`. This crate obeys both, so
    /// a chain of proxies does not multiply the attempts. Off by default.
    pub fn mark_exhausted(self, mark: bool) -> Self {
        self.with(|settings| settings.mark_exhausted = mark)
    }
}

/// # Latency and deadlines
impl Policy {
    /// Sends a parallel copy of an attempt that has run this long.
    ///
    /// By default, only a read that outlasts the default attempt timeout gets a copy, and only one.
    /// `None` turns that off too.
    ///
    /// The first final answer wins and the others are cancelled. Copies count toward the attempts,
    /// the deadline and the budget; zero sends them all at once. Only GET, HEAD, OPTIONS, QUERY and
    /// requests declared [`Idempotent`](crate::Idempotency::Idempotent) are hedged, because the
    /// losing copy of a write could land after the caller's next write. An upgrade, such as a
    /// WebSocket handshake, is not, since each copy would open a session.
    ///
    /// A streamed body feeds all copies until it outgrows `replay_limit`. Then the copy that is furthest
    /// ahead goes on alone.
    pub fn hedge_after(self, delay: impl Into<Option<Duration>>) -> Self {
        self.with(|settings| settings.schedule.hedge = Some(Hedge::after(delay.into())))
    }

    /// Hedges an attempt that has run longer than this share of its origin's recent successes.
    ///
    /// It replaces [`hedge_after`](Self::hedge_after), and follows the same rules, but a copy gets no copy.
    /// At 0.95, about one call in 20 gets one. There is no hedge until enough latencies are known: 40 at 0.95.
    /// While all attempts are slow, as in a stall or under overload, only the first 8 get a copy.
    /// A value above 1 is read as a percentage, and one that is neither turns hedging off.
    pub fn hedge_at_percentile(self, percentile: f64) -> Self {
        self.with(|settings| settings.schedule.hedge = Some(Hedge::at_percentile(percentile)))
    }

    /// Sets a header that carries the time left from hop to hop, in milliseconds. Off by default.
    ///
    /// A request's value acts as a [`Deadline`](crate::Deadline), and one that cannot be read is
    /// ignored. Each attempt then carries the shortest limit that applies to it. Envoy reads it from
    /// `x-envoy-upstream-rq-timeout-ms`; gRPC has its own header, and needs no setting.
    pub fn deadline_header(self, name: impl Into<Option<HeaderName>>) -> Self {
        self.with(|settings| settings.deadline_header = name.into())
    }

    /// Waits for the inner service's readiness inside the call, so that the deadline covers the wait.
    ///
    /// The layer is then always ready, and passes no backpressure to its caller. Off by default. Only
    /// the layer's own policy can set this, since readiness comes before the request.
    pub fn ready_in_call(self, inside: bool) -> Self {
        self.with(|settings| settings.ready_in_call = inside)
    }
}

/// # Streamed request bodies
impl Policy {
    /// Limits the memory that records one streamed request body. Default 1 MiB.
    ///
    /// A larger body is still sent whole, but not retried. With zero, a stream is retried only
    /// while unread. Bookkeeping beyond the first 8 KiB counts toward the limit.
    pub fn replay_limit(self, bytes: usize) -> Self {
        self.with(|settings| settings.schedule.replay_limit = bytes)
    }

    /// Limits the memory that records all streamed request bodies of one layer. Default 64 MiB.
    ///
    /// A body that finds no room is treated as one above [`replay_limit`](Self::replay_limit).
    pub fn total_replay_limit(self, bytes: usize) -> Self {
        self.with(|settings| settings.limits.memory = ReplayMemory::new(bytes))
    }
}

/// # gRPC
impl Policy {
    /// Says which gRPC methods are idempotent, and which take a single message.
    pub fn grpc_methods(self, methods: GrpcMethods) -> Self {
        self.with(|settings| settings.grpc_methods = Some(Arc::new(methods)))
    }

    /// Follows a gRPC service config for the methods that it covers.
    ///
    /// A service config lists status codes, so each failure of the transport counts as one of them:
    ///
    /// | Failure | Code |
    /// |---|---|
    /// | no connection, a lost one, REFUSED_STREAM | UNAVAILABLE |
    /// | a reset with CANCEL, ENHANCE_YOUR_CALM, INADEQUATE_SECURITY | CANCELLED, RESOURCE_EXHAUSTED, PERMISSION_DENIED |
    /// | any other reset | INTERNAL |
    /// | HTTP 429, 502, 503, 504 | UNAVAILABLE |
    /// | HTTP 400, 401, 403, 404 | INTERNAL, UNAUTHENTICATED, PERMISSION_DENIED, UNIMPLEMENTED |
    /// | any other HTTP status | UNKNOWN |
    ///
    /// For a method that has a policy in the config, `retryThrottling` replaces the retry budget. Failures of
    /// other methods do not drain the throttle, so their retries need both. A server's count is forgotten an
    /// hour after its last failure.
    ///
    /// # Differences from other gRPC clients
    ///
    /// A test runs our client and that of grpcio 1.86 through the same 31 scripts, and they agree on the code,
    /// the attempts and their numbers. It also pins where they differ:
    ///
    /// | Case | Here | grpcio |
    /// |---|---|---|
    /// | a wait that would end past the deadline | the server's status at once, which says more | DEADLINE_EXCEEDED at the deadline |
    /// | a pushback of 0 | a retry at once, as gRFC A6 says | no retry, and DEADLINE_EXCEEDED |
    /// | `hedgingPolicy` | followed | ignored |
    ///
    /// Beyond gRFC A6, these are our own choices:
    ///
    /// - A failed connect is retried without a config, within the policy's attempts, and does not drain the
    ///   throttle. Under a `hedgingPolicy` it is followed by the policy's backoff.
    /// - With `waitForReady`, failed connects count as no attempts. They are repeated 50 ms to 1 s apart until
    ///   the deadline, or for 45 s if there is none. An open breaker holds the call for as long.
    /// - Pushback above `max_retry_after` ends the call as `deferred`.
    /// - `RetryInfo` is followed.
    /// - Response headers count as a success for the throttle, since the layer sees no trailers.
    #[cfg(feature = "grpc-config")]
    pub fn grpc(self, config: ServiceConfig) -> Self {
        let config = config.into_inner();
        self.with(|settings| {
            settings.limits.throttle = config.throttle.clone();
            settings.grpc = Some(config);
        })
    }
}

/// # Reading results your own way
///
/// These functions run inside the call's future, so they should be quick.
impl Policy {
    /// Sets further statuses of 400 or above that are transient. A retry must still be safe.
    ///
    /// The server can forbid it with `x-should-retry: false`.
    pub fn transient_statuses(self, statuses: impl IntoIterator<Item = StatusCode>) -> Self {
        self.with(|settings| settings.transient_statuses = statuses.into_iter().collect())
    }

    /// Sets the only classifier. It sees every response and error first, our own timeouts included.
    ///
    /// `None` leaves the answer to the built-in rules. Only [`Class::NotApplied`] permits a retry of an
    /// unsafe request. A classifier cannot revive a call that an inner layer gave up on, or turn an
    /// error into a response: an error classed as a success counts as permanent.
    ///
    /// ```
    /// use tower_safe_retry::{Class, Policy};
    ///
    /// let policy = Policy::new().classifier(|result| match result.status()?.as_u16() {
    ///     401 => Some(Class::NotApplied),
    ///     404 if result.path().starts_with("/jobs/") => Some(Class::Transient),
    ///     _ => None,
    /// });
    /// ```
    pub fn classifier(
        self,
        classify: impl Fn(&AttemptResult<'_>) -> Option<Class> + Send + Sync + 'static,
    ) -> Self {
        self.with(|settings| settings.classifiers.clear())
            .add_classifier(classify)
    }

    /// Adds a [classifier](Self::classifier), which is asked before those that the policy has.
    pub fn add_classifier(
        self,
        classify: impl Fn(&AttemptResult<'_>) -> Option<Class> + Send + Sync + 'static,
    ) -> Self {
        self.with(|settings| settings.classifiers.push(Hook(Arc::new(classify))))
    }

    /// Adds a way to look inside an error type of yours whose `source` hides its cause.
    ///
    /// A `#[error(transparent)]` variant does that: its `source` skips the error that it wraps.
    ///
    /// ```
    /// #[derive(Debug, thiserror::Error)]
    /// enum ApiError {
    ///     #[error(transparent)]
    ///     Http(reqwest::Error),
    ///     #[error("not signed in")]
    ///     NoToken,
    /// }
    ///
    /// let policy = tower_safe_retry::Policy::new().unwrap_error(|error| match error {
    ///     ApiError::Http(cause) => Some(cause),
    ///     ApiError::NoToken => None,
    /// });
    /// ```
    pub fn unwrap_error<E: StdError + 'static>(
        self,
        unwrap: impl Fn(&E) -> Option<&(dyn StdError + 'static)> + Send + Sync + 'static,
    ) -> Self {
        let unwrapper: Arc<Unwrapper> = Arc::new(move |error| unwrap(error.downcast_ref()?));
        self.with(|settings| settings.unwrappers.push(Hook(unwrapper)))
    }

    /// Adds a way to read the server's wait from a failed response.
    ///
    /// Parsers are asked in the order added, before the built-in ones, and the first answer counts.
    /// A wait alone makes nothing retryable.
    pub fn wait_parser(
        self,
        parse: impl Fn(&AttemptResult<'_>) -> Option<Duration> + Send + Sync + 'static,
    ) -> Self {
        self.with(|settings| settings.wait_parsers.push(Hook(Arc::new(parse))))
    }
}

/// # Observing and testing
///
/// The manual has [the names of the metrics and fields](crate::manual::observing).
impl Policy {
    /// Records metrics through the `metrics` facade, each with the label `client` set to this name.
    #[cfg(feature = "metrics-0_25")]
    pub fn metrics(self, client: &str) -> Self {
        self.with(|settings| {
            settings.telemetry.metrics = Some(crate::telemetry::Metrics::new(client))
        })
    }

    /// Gives each attempt a `tracing` span, with OpenTelemetry's names. Off by default.
    ///
    /// Inner layers run inside it, so one that propagates the trace context sends that of the attempt.
    ///
    /// | For | Fields |
    /// |---|---|
    /// | every attempt | `otel.name`, `otel.kind`, `http.request.method`, `server.address`, `server.port`, `url.scheme`, `url.path`, `http.response.status_code`, and our own `hedge` |
    /// | an endpoint that is an address | `network.peer.address`; `server.address` then has the name of the set |
    /// | a retry | `http.request.resend_count` |
    /// | a failure | `otel.status_code`, and `error.type`: the error's kind, the gRPC code or the HTTP status |
    /// | gRPC | `rpc.system.name`, `rpc.method`, `rpc.response.status_code` and the older `rpc.grpc.status_code` |
    ///
    /// There is no `url.full`, since it would hold the query. A gRPC attempt counts as OK once its response
    /// headers arrive. With `grpc::TrailersLayer`, its span lasts until the trailers, and has their status.
    pub fn attempt_spans(self, enabled: bool) -> Self {
        self.with(|settings| settings.telemetry.has_spans = enabled)
    }

    /// Keeps the whole path out of logs, spans and [`Event`]s.
    /// By default, only segments that could be a token are masked.
    ///
    /// Such a segment is shown as `***`. It has a part of 16 characters or more, between dots, which has a
    /// digit or many capitals, or is longer than any word.
    pub fn hide_paths(self, hide: bool) -> Self {
        self.with(|settings| settings.telemetry.hides_paths = hide)
    }

    /// Sets the only observer. It sees each attempt, each wait and the result of every call.
    ///
    /// ```
    /// use tower_safe_retry::{EventKind, Policy};
    ///
    /// let policy = Policy::new().observer(|event| {
    ///     if let EventKind::Finished(report) = event.kind() {
    ///         println!("{} {}", event.authority(), report.outcome());
    ///     }
    /// });
    /// ```
    pub fn observer(self, observe: impl Fn(&Event<'_>) + Send + Sync + 'static) -> Self {
        self.with(|settings| settings.observers.clear())
            .add_observer(observe)
    }

    /// Adds an [observer](Self::observer) to those that the policy has. Each sees every event.
    pub fn add_observer(self, observe: impl Fn(&Event<'_>) + Send + Sync + 'static) -> Self {
        self.with(|settings| settings.observers.push(Hook(Arc::new(observe))))
    }

    /// Draws jitter from a generator with this seed, so that a test repeats exactly.
    ///
    /// Calls and clones share the generator and so still differ. Generated keys are never seeded.
    pub fn seed(self, seed: u64) -> Self {
        let generator = Mutex::new(SmallRng::seed_from_u64(seed));
        self.with(|settings| settings.seeded = Some(Hook(Arc::new(generator))))
    }
}

impl Policy {
    /// This policy for an outer layer, which leaves the shared state, spans and metrics to the retry layer.
    pub(crate) fn without_limits(self) -> Self {
        self.with(|settings| {
            settings.limits = settings.limits.only_shutdown();
            settings.telemetry = Telemetry {
                hides_paths: settings.telemetry.hides_paths,
                ..Telemetry::default()
            };
        })
    }

    /// This policy for a layer that is built together with a client, which adds these `credentials` by default.
    #[cfg(any(feature = "reqwest-0_12", feature = "reqwest-0_13"))]
    pub(crate) fn for_own_client(
        self,
        credentials: Vec<HeaderName>,
        follows_redirects: bool,
    ) -> Self {
        self.with(|settings| {
            settings.own_client = Some(settings::OwnClient {
                credentials,
                follows_redirects,
            })
        })
    }

    #[cfg(any(feature = "reqwest-0_12", feature = "reqwest-0_13"))]
    pub(crate) fn has_own_client(&self) -> bool {
        self.0.own_client.is_some()
    }

    pub(crate) fn limits(&self) -> &Limits {
        &self.0.limits
    }

    fn preset(self, api: &'static Api) -> Self {
        let mut policy = match api.keys {
            Keys::Unknown => self,
            Keys::Honoured => self.generate_keys(true),
            Keys::Ignored => self.key_headers([]),
        };
        if api.repeats_only_reads {
            policy = policy.read_only();
        }
        if api.pauses_account {
            policy = policy.shared_pause(true);
        }
        if api.is_mesh {
            policy = policy.breaker(Breaker::new()).mark_exhausted(true);
        }
        policy.with(|settings| {
            settings.api = api;
            settings.schedule.adapt_to(api);
        })
    }

    fn with_stages(self, change: impl FnOnce(&mut Settings)) -> Self {
        self.with(|settings| settings.schedule.stages = Installed(Some(&STAGES)))
            .with(change)
    }

    fn with(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        let settings = Arc::make_mut(&mut self.0);
        change(settings);
        for route in &mut settings.routes {
            let schedule = Arc::make_mut(&mut route.schedule.0);
            schedule.clone_from(&settings.schedule);
            route.overrides.apply(schedule);
        }
        self
    }
}

#[cfg(test)]
mod tests;

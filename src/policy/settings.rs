//! What a [`Policy`](crate::Policy) holds.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::{HeaderName, StatusCode};
use rand::rngs::SmallRng;

use super::{GrpcConfig, GrpcMethods, Overrides, Schedule};
use crate::classify::{IdempotencyRules, KeyLines, Methods, Safety, Unwrapper};
use crate::presets::{Api, RequestTraits};
use crate::shared::Limits;
use crate::telemetry::Telemetry;
use crate::types::{AttemptResult, Class, Event, Hook, Idempotency, RequestHead};

type Classifier = dyn Fn(&AttemptResult<'_>) -> Option<Class> + Send + Sync;
type WaitParser = dyn Fn(&AttemptResult<'_>) -> Option<Duration> + Send + Sync;
type Matcher = dyn Fn(&RequestHead<'_>) -> bool + Send + Sync;
pub(super) type Observer = dyn Fn(&Event<'_>) + Send + Sync;

#[derive(Clone, Debug, Default)]
pub(super) struct Settings {
    pub(super) schedule: Schedule,
    pub(super) routes: Vec<RouteRule>,
    pub(super) deadline_header: Option<HeaderName>,
    pub(super) ready_in_call: bool,
    pub(super) retry_unsent: bool,
    pub(super) own_client: Option<OwnClient>,
    pub(super) not_applied_statuses: Vec<StatusCode>,
    pub(super) transient_statuses: Vec<StatusCode>,
    pub(super) api: &'static Api,
    pub(super) unwrappers: Vec<Hook<Unwrapper>>,
    pub(super) grpc_methods: Option<Arc<GrpcMethods>>,
    pub(super) mark_exhausted: bool,
    pub(super) idempotency: IdempotencyRules,
    pub(super) classifiers: Vec<Hook<Classifier>>,
    pub(super) wait_parsers: Vec<Hook<WaitParser>>,
    pub(super) observers: Vec<Hook<Observer>>,
    /// A request's own policy takes these from the layer's.
    pub(super) telemetry: Telemetry,
    /// Shared by clones, so that they draw different numbers from the one seed.
    pub(super) seeded: Option<Hook<Mutex<SmallRng>>>,
    pub(super) grpc: Option<Arc<GrpcConfig>>,
    /// A request's own policy takes these from the layer's.
    pub(super) limits: Limits,
}

/// The client that a layer was built together with. It neither resends nor redirects, so its errors
/// are proof. Those of other clients then are not, whatever `retry_unsent` says.
#[derive(Clone, Debug)]
pub(super) struct OwnClient {
    /// The credentials that it adds to each request by default.
    pub(super) credentials: Vec<HeaderName>,
    /// Whether redirects are followed outside the layer, so that each hop is a call of its own.
    pub(super) follows_redirects: bool,
}

/// The settings for the requests that a route picks.
#[derive(Clone, Debug)]
pub(super) struct RouteRule {
    pub(super) matches: Hook<Matcher>,
    pub(super) overrides: Overrides,
    #[cfg_attr(not(feature = "serde"), expect(dead_code))]
    pub(super) is_from_config: bool,
    /// The policy's schedule with these overrides, which spares each call an allocation.
    pub(super) schedule: Hook<Schedule>,
}

impl RouteRule {
    pub(super) fn new(matches: Arc<Matcher>, overrides: Overrides, is_from_config: bool) -> Self {
        Self {
            matches: Hook(matches),
            overrides,
            is_from_config,
            schedule: Hook(Arc::default()),
        }
    }
}

impl Settings {
    /// The index of the first route that matches.
    pub(super) fn route(&self, head: &RequestHead<'_>) -> Option<usize> {
        self.routes.iter().position(|route| (route.matches)(head))
    }

    /// Whether a request of this `route` may be repeated.
    pub(super) fn safety(
        &self,
        head: &RequestHead<'_>,
        route: Option<usize>,
        traits: RequestTraits,
        key: KeyLines,
    ) -> Safety {
        let declared = (head.extension().copied())
            .or_else(|| head.extension::<Overrides>()?.idempotency)
            .or_else(|| self.routes[route?].overrides.idempotency)
            .or(traits
                .forbids_repeating
                .then_some(Idempotency::NotIdempotent));
        self.idempotency.assess(head.method, key, declared)
    }

    /// The most that a request's own policy may allow under a layer with these settings. What they
    /// have ruled out stays so, but a default rules nothing out.
    pub(super) fn safety_limit(&self, head: &RequestHead<'_>) -> Safety {
        let is_ruled_out = || {
            !self.has_usual_methods() || IdempotencyRules::default().key_lines(head.headers).has_key
        };
        let (traits, key) = (
            (self.api.traits)(head),
            self.idempotency.key_lines(head.headers),
        );
        match self.safety(head, self.route(head), traits, key) {
            Safety::Forbidden => Safety::Forbidden,
            Safety::Unknown if is_ruled_out() => Safety::Unknown,
            _ => Safety::Hedgeable,
        }
    }

    /// Whether the user has left the methods that are safe to repeat as they are.
    pub(super) fn has_usual_methods(&self) -> bool {
        matches!(self.idempotency.methods, Methods::Idempotent)
    }

    /// Takes over the state of the `old` settings, which these replace in a reload.
    pub(super) fn reload(&mut self, old: &Self) {
        self.limits.reload(&old.limits);
        self.own_client.clone_from(&old.own_client);
        // The labels that were used stay counted toward their limit.
        #[cfg(feature = "metrics-0_25")]
        if let (Some(new), Some(old)) = (&mut self.telemetry.metrics, &old.telemetry.metrics)
            && new.client() == old.client()
        {
            new.clone_from(old);
        }
    }

    /// The settings of the `layer`, for a request that has these as its own.
    pub(super) fn under(&self, mut layer: Arc<Self>) -> Arc<Self> {
        // The throttle belongs to the service config, which is the request's own.
        let throttle = |settings: &Self| settings.limits.throttle.as_ref().map(Arc::as_ptr);
        if throttle(self) != throttle(&layer) {
            Arc::make_mut(&mut layer).limits.throttle = self.limits.throttle.clone();
        }
        layer
    }
}

//! All state that calls share, behind one interface: [`Limits`].

mod account;
mod balancer;
mod breaker;
mod budget;
mod endpoints;
mod health;
mod key;
mod latency;
mod memory;
mod pause;
mod route;
mod sharded;
mod shutdown;
mod table;
#[cfg_attr(not(feature = "grpc-config"), allow(dead_code))]
mod throttle;

use std::sync::Arc;
use std::time::Duration;

use self::balancer::Tier;
pub use self::breaker::Breaker;
use self::breaker::BreakerAnswer;
pub use self::budget::Budget;
pub(crate) use self::budget::{Receipt, Token};
pub use self::endpoints::Endpoints;
pub(crate) use self::key::Key;
use self::latency::Latencies;
pub(crate) use self::memory::{MemoryLease, ReplayMemory};
pub(crate) use self::pause::{Pause, SharedPauses};
pub(crate) use self::route::{Permit, Route, TierPin};
pub(crate) use self::sharded::Sharded;
pub use self::shutdown::Shutdown;
pub(crate) use self::shutdown::ShutdownListener;
#[cfg(feature = "grpc-config")]
pub(crate) use self::throttle::TOKEN;
pub(crate) use self::throttle::Throttle;
use crate::time::Instant;
use crate::types::{Hook, RequestHead};

type Partition = dyn Fn(&RequestHead<'_>) -> Option<Key> + Send + Sync;

/// The state that calls share. A call asks it whether an attempt may go, where and when, and tells
/// it how the attempt ended.
///
/// Clones share all state. It answers questions and keeps counts, but never stops a call: the
/// engine decides what an answer means. Where two locks are held, that of the endpoints comes first.
#[derive(Clone, Debug)]
pub(crate) struct Limits {
    pub(crate) budget: Option<Budget>,
    pub(crate) throttle: Option<Arc<Throttle>>,
    pub(crate) pauses: Option<Hook<SharedPauses>>,
    pub(crate) endpoints: Option<Endpoints>,
    pub(crate) breaker: Option<Breaker>,
    pub(crate) partition: Option<Hook<Partition>>,
    pub(crate) memory: Arc<ReplayMemory>,
    pub(crate) latencies: Hook<Latencies>,
    pub(crate) shutdown: Option<Shutdown>,
}

/// The part of the [`Limits`] that applies to one call.
#[derive(Clone, Copy, Default)]
pub(crate) struct Scope {
    /// The key of the health and the latencies: the origin, or the set of endpoints.
    origin: Key,
    /// The key of the budget and the pause.
    partition: Key,
    /// Whether the request is meant for the endpoints.
    pub(crate) is_balanced: bool,
    pub(crate) throttling: Throttling,
}

/// How gRPC's throttle, if there is one, applies to a call.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Throttling {
    #[default]
    None,
    /// No policy of the config covers the method. Its failures do not drain the throttle, so the
    /// budget has to limit its retries too.
    WithBudget,
    Alone,
}

/// An attempt that asks to go.
#[derive(Clone, Copy)]
pub(crate) struct Candidate {
    pub(crate) is_repeatable: bool,
    /// Whether its call has time to be held.
    pub(crate) can_wait: bool,
    /// A uniform number from 0 up to 1.
    pub(crate) draw: f64,
}

pub(crate) enum Admission {
    Go(Permit),
    /// A server has named a wait that holds this call too.
    Paused,
    /// The breaker holds the attempt. Ask again at this time.
    Held(Instant),
    /// The breaker turns the attempt away. Its next probe is due after this long.
    Rejected(Duration),
}

/// What another attempt would meet now.
#[derive(Default)]
pub(crate) struct Outlook {
    /// The wait until any endpoint, or the only origin, may be asked.
    pub(crate) pause: Option<Pause>,
    pub(crate) has_untried_endpoint: bool,
    /// If the breaker turns calls away, the time until its next probe.
    pub(crate) rejection: Option<Duration>,
}

/// What the result of an attempt shows of its origin's health.
#[derive(Clone, Copy)]
pub(crate) struct Feedback {
    /// The policy calls it a transient failure. This counts toward ejection.
    pub(crate) is_transient: bool,
    /// The origin did not answer, or said that it is unavailable. This counts toward the breaker.
    pub(crate) shows_down: bool,
}

impl Limits {
    /// Takes over the state of the `old` limits, which these replace in a reload.
    pub(crate) fn inherit(&mut self, old: &Self) {
        if let Some((new, old)) = self.budget.as_ref().zip(old.budget.as_ref()) {
            new.inherit(old);
        }
        if let Some((new, old)) = self.breaker.as_ref().zip(old.breaker.as_ref()) {
            new.inherit(old);
        }
        if let Some((new, old)) = self.endpoints.as_ref().zip(old.endpoints.as_ref()) {
            // Copied first, since both may be the same set.
            let old = old.lock().clone();
            new.lock().inherit(old);
        }
        if let Some((new, old)) = self.pauses.as_mut().zip(old.pauses.as_ref()) {
            new.clone_from(old);
        }
        if let Some((new, old)) = self.throttle.as_mut().zip(old.throttle.as_ref())
            && new.has_terms_of(old)
        {
            new.clone_from(old);
        }
        self.memory = old.memory.with_limit(self.memory.limit());
        self.latencies = old.latencies.clone();
        self.shutdown = self.shutdown.take().or_else(|| old.shutdown.clone());
    }

    /// `service` is the key for requests that name no origin, as tonic's do not.
    pub(crate) fn scope(&self, head: &RequestHead<'_>, service: Key) -> Scope {
        let set = self
            .endpoints
            .as_ref()
            .and_then(|endpoints| endpoints.key_for(head.uri));
        let origin = match set {
            Some(set) => set,
            None => Key::of_origin(head).unwrap_or(service),
        };
        let chosen = self.partition.as_ref().and_then(|key| key(head));
        Scope {
            origin,
            partition: chosen.unwrap_or(origin),
            is_balanced: set.is_some(),
            throttling: Throttling::None,
        }
    }

    pub(crate) fn is_shutting_down(&self) -> bool {
        self.shutdown.as_ref().is_some_and(Shutdown::has_begun)
    }

    /// Whether anything here can hold or direct an attempt. If not, there is no need to ask.
    pub(crate) fn has_admission(&self, scope: &Scope) -> bool {
        scope.is_balanced || self.breaker.is_some() || self.pauses.is_some()
    }

    /// Whether an attempt may go now, and where. A server's wait comes first, even for a probe.
    pub(crate) fn admit(
        &self,
        scope: &Scope,
        route: &mut Route,
        request: Candidate,
        now: Instant,
    ) -> Admission {
        self.add_shared_pauses(scope, route, now);
        let mut balancer = self.endpoints(scope).map(Endpoints::lock);
        if route
            .constraints(now)
            .pause_in(balancer.as_deref())
            .is_some()
        {
            return Admission::Paused;
        }
        let mut probe = None;
        if let Some(breaker) = &self.breaker {
            if let Some(balancer) = &balancer {
                breaker.set_open(scope.origin, balancer.is_down(now), now);
            }
            probe = match breaker.admit(scope.origin, &mut route.hold, request, now) {
                BreakerAnswer::Go(probe) => probe,
                BreakerAnswer::Hold(until) => return Admission::Held(until),
                BreakerAnswer::Open(next_probe) => return Admission::Rejected(next_probe),
            };
        }
        let Some(balancer) = &mut balancer else {
            return Admission::Go(Permit::new(None, probe));
        };
        let lease = match probe {
            Some(_) => balancer.choose_probe(&route.constraints(now)),
            None => balancer.choose(&route.constraints(now), request),
        };
        // Another thread may have recorded an endpoint's wait since the first look.
        lease.map_or(Admission::Paused, |lease| {
            Admission::Go(Permit::new(Some(lease), probe))
        })
    }

    /// Whether a wait has been named since `permit` was given, which holds its attempt.
    pub(crate) fn is_revoked(
        &self,
        scope: &Scope,
        route: &mut Route,
        permit: &Permit,
        now: Instant,
    ) -> bool {
        self.add_shared_pauses(scope, route, now);
        route.constraints(now).pauses[permit.tier() as usize].is_some()
            || permit
                .lease()
                .is_some_and(|lease| lease.endpoint.pause(now).is_some())
    }

    pub(crate) fn outlook(&self, scope: &Scope, route: &mut Route, now: Instant) -> Outlook {
        self.add_shared_pauses(scope, route, now);
        let (call, balancer) = (
            route.constraints(now),
            self.endpoints(scope).map(Endpoints::lock),
        );
        let balancer = balancer.as_deref();
        let breaker = self.breaker.as_ref();
        let breaker = breaker.filter(|_| balancer.is_none_or(|balancer| balancer.is_down(now)));
        Outlook {
            pause: call.pause_in(balancer),
            has_untried_endpoint: balancer.is_some_and(|balancer| balancer.has_untried(&call)),
            rejection: breaker.and_then(|breaker| breaker.rejection(scope.origin, now)),
        }
    }

    /// Pays for one retry or hedge. `None` if the origin has had too many.
    pub(crate) fn reserve(&self, scope: &Scope, now: Instant) -> Option<Token> {
        if self
            .throttle(scope)
            .is_some_and(|throttle| !throttle.allows(scope.partition))
        {
            return None;
        }
        self.budget(scope).map_or(Some(Token::default()), |budget| {
            budget.withdraw(scope.partition, now)
        })
    }

    /// Returns the payment for an attempt that never left.
    pub(crate) fn refund(&self, scope: &Scope, receipt: Receipt) {
        if let Some(budget) = &self.budget {
            budget.refund(scope.partition, receipt);
        }
    }

    /// Records the success of an attempt, which earns retries.
    pub(crate) fn record_success(&self, scope: &Scope, now: Instant) {
        if let Some(throttle) = self.throttle(scope) {
            throttle.credit(scope.partition);
        }
        if let Some(budget) = self.budget(scope) {
            budget.deposit(scope.partition, now);
        }
    }

    /// Records a failure that counts toward gRPC's throttle.
    pub(crate) fn record_failure(&self, scope: &Scope, now: Instant) {
        if let Some(throttle) = self.throttle(scope) {
            throttle.debit(scope.partition, now);
        }
    }

    pub(crate) fn tracks_health(&self, scope: &Scope) -> bool {
        scope.is_balanced || self.breaker.is_some()
    }

    /// Records what an attempt that `started` then has shown of its origin's health.
    pub(crate) fn record_health(
        &self,
        scope: &Scope,
        permit: &Permit,
        feedback: Feedback,
        started: Instant,
        now: Instant,
    ) {
        match (self.endpoints(scope).zip(permit.lease()), &self.breaker) {
            (Some((endpoints, lease)), _) => endpoints.lock().record(lease, feedback, started, now),
            (None, Some(breaker)) => {
                breaker.record(scope.origin, feedback.shows_down, started, now)
            }
            (None, None) => {}
        }
    }

    /// Records a wait that a server has named.
    ///
    /// That of an endpoint which `is_unavailable` is its own. Any other is a quota, and holds for
    /// the whole tier.
    pub(crate) fn record_wait(
        &self,
        scope: &Scope,
        route: &mut Route,
        permit: &Permit,
        pause: Pause,
        is_unavailable: bool,
    ) {
        if is_unavailable && let Some(lease) = permit.lease() {
            return lease.endpoint.record_wait(pause);
        }
        route.extend_pause(permit.tier(), pause, pause.since);
        if let Some(pauses) = &self.pauses {
            pauses.announce(scope.pause_key(permit.tier()), pause);
        }
    }

    pub(crate) fn record_latency(&self, scope: &Scope, started: Instant, now: Instant) {
        self.latencies.record(scope.origin, now - started, now);
    }

    /// The latency that this `fraction` of recent attempts stayed below, if enough are known.
    pub(crate) fn latency(&self, scope: &Scope, fraction: f64, now: Instant) -> Option<Duration> {
        self.latencies.percentile(scope.origin, fraction, now)
    }

    /// How many retries the budget would allow now.
    #[cfg(feature = "metrics-0_25")]
    pub(crate) fn balance(&self, scope: &Scope, now: Instant) -> Option<u64> {
        Some(self.budget(scope)?.balance(scope.partition, now))
    }

    /// Each endpoint, and whether it is in use rather than ejected.
    #[cfg(feature = "metrics-0_25")]
    pub(crate) fn health(&self) -> Vec<(Arc<crate::types::Origin>, bool)> {
        self.endpoints
            .as_ref()
            .map(|endpoints| endpoints.lock().health())
            .unwrap_or_default()
    }

    /// Adds the shared pauses to the call's own, which it then keeps to even if they are forgotten.
    fn add_shared_pauses(&self, scope: &Scope, route: &mut Route, now: Instant) {
        let Some(pauses) = &self.pauses else {
            return;
        };
        for &tier in &[Tier::Primary, Tier::Fallback][..1 + usize::from(scope.is_balanced)] {
            if let Some(shared) = pauses.current(scope.pause_key(tier), now) {
                route.extend_pause(tier, shared, now);
            }
        }
    }

    fn endpoints(&self, scope: &Scope) -> Option<&Endpoints> {
        self.endpoints.as_ref().filter(|_| scope.is_balanced)
    }

    fn throttle(&self, scope: &Scope) -> Option<&Throttle> {
        self.throttle
            .as_deref()
            .filter(|_| scope.throttling != Throttling::None)
    }

    fn budget(&self, scope: &Scope) -> Option<&Budget> {
        self.budget
            .as_ref()
            .filter(|_| self.throttle.is_none() || scope.throttling != Throttling::Alone)
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            budget: Some(Budget::new()),
            throttle: None,
            pauses: None,
            endpoints: None,
            breaker: None,
            partition: None,
            memory: ReplayMemory::new(64 << 20),
            latencies: Hook(Arc::new(Latencies::new())),
            shutdown: None,
        }
    }
}

impl Scope {
    fn pause_key(&self, tier: Tier) -> Key {
        match tier {
            Tier::Primary => self.partition,
            Tier::Fallback => Key::of(&self.partition),
        }
    }
}

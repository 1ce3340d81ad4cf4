//! The shared state of one policy, and the part of it that applies to one call.

use std::sync::Arc;
use std::time::Duration;

use super::health::route_keys::RouteKeys;
use super::latency::Latencies;
use super::log_limiter::LogLimiter;
use super::reload::{Latest, PolicyVersion, Reloads};
use super::{
    Breaker, Budget, CallInfo, Endpoints, HealthCheck, Installed, Key, LogLine, Pacing, PacingId,
    Permit, Receipt, ReplayMemory, RetryToken, SharedPauses, Shutdown, Throttle,
};
use crate::presets::Api;
use crate::rt::Instant;
use crate::types::{Hook, RequestHead, Tier};

type Partition = dyn Fn(&RequestHead<'_>) -> Option<Key> + Send + Sync;

/// The state that calls share. Clones share all of it.
///
/// A call reaches the endpoints, the breaker, the pacing and the pauses through its [`CallLimits`](super::CallLimits).
#[derive(Clone, Debug)]
pub(crate) struct Limits {
    /// By the setters of the endpoints, the breaker and the pacing.
    pub(crate) stages: Installed,
    pub(crate) budget: Option<Budget>,
    pub(crate) throttle: Option<Arc<Throttle>>,
    pub(crate) pauses: Option<Hook<SharedPauses>>,
    pub(crate) endpoints: Option<Endpoints>,
    /// Of the layer that has these limits.
    pub(crate) reloads: Hook<Reloads>,
    pub(crate) breaker: Option<Breaker>,
    /// Holds the calls that wait for readiness where there is no `breaker`.
    pub(crate) waiting_room: Breaker,
    pub(crate) pacing: Option<Pacing>,
    pub(crate) check: HealthCheck,
    pub(crate) route_keys: Hook<RouteKeys>,
    pub(crate) partition: Option<Hook<Partition>>,
    pub(crate) memory: Arc<ReplayMemory>,
    pub(crate) latencies: Hook<Latencies>,
    pub(crate) log_limiter: Hook<LogLimiter>,
    pub(crate) shutdown: Option<Shutdown>,
}

/// The part of the [`Limits`] that applies to one call.
#[derive(Clone, Copy, Default)]
pub(crate) struct Scope {
    /// The key of the health and the latencies: the origin, or the set of endpoints.
    pub(super) origin: Key,
    /// The key of the budget, of the limits that pacing is given, and as a rule of the pause.
    pub(super) partition: Key,
    /// The key of a learnt quota: the partition, split by credentials unless the user has chosen it.
    pub(super) account: Key,
    pauses_by_account: bool,
    /// Whether the request is meant for the endpoints.
    pub(crate) is_balanced: bool,
    /// Whether those are the addresses of a name.
    pub(crate) follows_name: bool,
    /// The only tier that may see its credentials. `None` if any may.
    credentials_for: Option<Tier>,
    throttling: Throttling,
    /// The same for all calls that pacing holds in the same queues.
    pub(crate) pacing: Option<PacingId>,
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

impl Limits {
    /// Gives a new layer the state that no other layer may share.
    pub(crate) fn detach(&mut self) {
        self.memory = ReplayMemory::new(self.memory.limit());
        self.log_limiter = Hook(Arc::default());
        (self.reloads, self.check.version) = (Hook(Arc::default()), PolicyVersion::of_new_layer());
    }

    /// Takes over the state of the `old` limits, which these replace in a reload.
    pub(crate) fn inherit(&mut self, old: &Self) {
        if let Some((new, old)) = self.budget.as_ref().zip(old.budget.as_ref()) {
            new.inherit(old);
        }
        if let Some((new, old)) = self.breaker.as_ref().zip(old.breaker.as_ref()) {
            new.inherit(old);
        }
        if let Some((new, old)) = self.pacing.as_ref().zip(old.pacing.as_ref()) {
            new.inherit(old, Instant::now());
        }
        self.route_keys = old.route_keys.clone();
        self.waiting_room = old.waiting_room.clone();
        if let Some((new, old)) = self.endpoints.as_ref().zip(old.endpoints.as_ref()) {
            // Copied first, since both may be the same set.
            let copy = old.lock().copy();
            new.lock().inherit(copy);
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
        self.log_limiter = old.log_limiter.clone();
        self.shutdown = self.shutdown.take().or_else(|| old.shutdown.clone());

        let latest = Latest {
            endpoints: self.endpoints.clone(),
            pacing: self.pacing.clone(),
        };
        self.reloads = old.reloads.clone();
        self.check.version = self.reloads.add(old.check.version, latest);
        // The calls that wait catch up with it now, and not only when their turn comes.
        old.pacing.iter().for_each(Pacing::wake_all);
        if let Some(set) = &old.endpoints {
            set.lock().discovery.iter().for_each(|it| it.wake_all());
        }
    }

    /// The part of the limits for a request to this `origin`.
    pub(crate) fn scope(
        &self,
        head: &RequestHead<'_>,
        origin: Key,
        api: &Api,
        throttling: Throttling,
    ) -> Scope {
        let set = self
            .endpoints
            .as_ref()
            .and_then(|set| set.directory().membership(head.uri, origin));
        let origin = set.as_ref().map_or(origin, |it| it.set);
        let chosen = self.partition.as_ref().and_then(|key| key(head));
        let pauses_by_account = api.pauses_account;
        let account = match chosen {
            None if pauses_by_account || self.pacing.is_some() => {
                Key::of_account(origin, head, api)
            }
            _ => chosen.unwrap_or(origin),
        };
        Scope {
            origin,
            account,
            pauses_by_account,
            partition: chosen.unwrap_or(origin),
            is_balanced: set.is_some(),
            follows_name: set.as_ref().is_some_and(|it| it.follows_name),
            credentials_for: set.and_then(|it| it.credentials_for),
            throttling,
            pacing: self
                .pacing
                .as_ref()
                .map(|it| it.id(chosen.unwrap_or(origin))),
        }
    }

    /// The scope of an operation or a download, which has no origin of its own.
    pub(crate) fn scope_without_origin(&self) -> Scope {
        Scope {
            pacing: self.pacing.as_ref().map(|it| it.id(Key::default())),
            ..Scope::default()
        }
    }

    pub(crate) fn is_shutting_down(&self) -> bool {
        self.shutdown.as_ref().is_some_and(Shutdown::has_begun)
    }

    /// Pays for one retry or hedge. `None` if the origin has had too many.
    pub(crate) fn reserve(&self, scope: &Scope, now: Instant) -> Option<RetryToken> {
        if self
            .throttle(scope)
            .is_some_and(|throttle| !throttle.allows(scope.partition))
        {
            return None;
        }
        self.budget(scope)
            .map_or(Some(RetryToken::default()), |budget| {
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

    pub(crate) fn record_latency(&self, scope: &Scope, started: Instant, now: Instant) {
        self.latencies.record(scope.origin, now - started, now);
    }

    /// The latency that this `fraction` of recent attempts stayed below, if enough are known.
    pub(crate) fn latency(&self, scope: &Scope, fraction: f64, now: Instant) -> Option<Duration> {
        self.latencies.percentile(scope.origin, fraction, now)
    }

    /// How many retries the budget would allow now.
    pub(crate) fn balance(&self, scope: &Scope, now: Instant) -> Option<u64> {
        Some(self.budget(scope)?.balance(scope.partition, now))
    }

    /// `None` if a failure's `line` is to be left out of the log. Else how many were since the last one.
    pub(crate) fn may_log(&self, scope: &Scope, call: &dyn CallInfo, line: LogLine) -> Option<u64> {
        (self.log_limiter).may_log(scope.partition, call.name().origin, line, Instant::now())
    }

    /// What holds calls during an outage.
    pub(super) fn holder(&self) -> &Breaker {
        self.breaker.as_ref().unwrap_or(&self.waiting_room)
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
            stages: Installed::default(),
            budget: Some(Budget::new()),
            throttle: None,
            pauses: None,
            endpoints: None,
            reloads: Hook(Arc::default()),
            breaker: None,
            waiting_room: Breaker::new().hold_for(Duration::ZERO),
            pacing: None,
            check: HealthCheck::default(),
            route_keys: Hook(Arc::default()),
            partition: None,
            memory: ReplayMemory::new(64 << 20),
            latencies: Hook(Arc::default()),
            log_limiter: Hook(Arc::default()),
            shutdown: None,
        }
    }
}

impl Scope {
    /// Whether the request's credentials are not meant for the endpoint of this `permit`.
    pub(crate) fn is_foreign(&self, permit: &Permit) -> bool {
        let tiers = self.credentials_for.zip(permit.lease.as_ref());
        tiers.is_some_and(|(own, lease)| own != lease.endpoint.tier)
    }

    pub(super) fn pause_key(&self, tier: Tier) -> Key {
        let key = match self.pauses_by_account {
            true => self.account,
            false => self.partition,
        };
        match tier {
            Tier::Primary => key,
            Tier::Fallback => Key::of(&key),
        }
    }
}

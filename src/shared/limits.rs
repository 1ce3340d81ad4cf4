//! The shared state of one policy, and the part of it that applies to one call.

use std::sync::Arc;
use std::time::Duration;

use super::health::route_keys::RouteKeys;
use super::latency::Latencies;
use super::log_limiter::LogLimiter;
use super::reload::{Latest, Reloads};
use super::{
    Breaker, Budget, CallInfo, Endpoints, HealthCheck, Key, LogLine, Pacing, Receipt, ReplayMemory,
    RetryToken, Scope, SharedPauses, Shutdown, Throttle, Throttling,
};
use crate::presets::Api;
use crate::rt::Instant;
use crate::types::{Hook, RequestHead};

type Partition = dyn Fn(&RequestHead<'_>) -> Option<Key> + Send + Sync;

/// The limits that the user has set. Each handle among them has its own settings and state.
///
/// A call reaches the endpoints, the breaker and the pacing through its [`Stages`](super::Stages).
#[derive(Clone, Debug)]
pub(crate) struct Limits {
    pub(crate) budget: Option<Budget>,
    pub(crate) throttle: Option<Arc<Throttle>>,
    pub(crate) pauses: Option<Hook<SharedPauses>>,
    pub(crate) endpoints: Option<Endpoints>,
    pub(crate) breaker: Option<Breaker>,
    pub(crate) pacing: Option<Pacing>,
    pub(crate) check: HealthCheck,
    pub(crate) partition: Option<Hook<Partition>>,
    pub(crate) memory: Arc<ReplayMemory>,
    pub(crate) shutdown: Option<Shutdown>,
    pub(super) shared: Hook<Shared>,
    pub(super) layer: Hook<LayerState>,
}

/// The state that no setting shapes. Clones of a policy share it, and it outlasts a reload.
pub(super) struct Shared {
    /// Holds the calls that wait for readiness where there is no breaker.
    waiting_room: Breaker,
    pub(super) route_keys: RouteKeys,
    latencies: Latencies,
}

/// The same for the state that each layer has for itself.
#[derive(Default)]
pub(super) struct LayerState {
    pub(super) log_limiter: LogLimiter,
    pub(super) reloads: Reloads,
}

impl Limits {
    /// Makes these the limits of a new layer.
    pub(crate) fn start_layer(&mut self) {
        self.memory = ReplayMemory::new(self.memory.limit());
        self.layer = Hook(Arc::default());
        self.check.version.layer = Key::unique();
    }

    /// Makes these the limits of the layer that had the `old` ones. Each handle that has not been used
    /// starts from the state of the one it replaces.
    pub(crate) fn reload(&mut self, old: &Self) {
        fn both<T>(new: &Option<T>, old: &Option<T>, inherit: fn(&T, &T)) {
            if let (Some(new), Some(old)) = (new, old) {
                inherit(new, old);
            }
        }
        both(&self.budget, &old.budget, Budget::inherit);
        both(&self.breaker, &old.breaker, Breaker::inherit);
        both(&self.pacing, &old.pacing, Pacing::inherit);
        both(&self.endpoints, &old.endpoints, Endpoints::inherit);
        self.pauses = self
            .pauses
            .take()
            .map(|new| old.pauses.clone().unwrap_or(new));
        if let Some((new, old)) = self.throttle.as_mut().zip(old.throttle.as_ref())
            && new.has_terms_of(old)
        {
            new.clone_from(old);
        }
        self.memory = old.memory.with_limit(self.memory.limit());
        self.shutdown = self.shutdown.take().or_else(|| old.shutdown.clone());
        (self.shared, self.layer) = (old.shared.clone(), old.layer.clone());

        let (endpoints, pacing) = (self.endpoints.clone(), self.pacing.clone());
        self.check.version.layer = old.check.version.layer;
        self.check.version.reloads = self.layer.reloads.add(Latest { endpoints, pacing });
        // The calls that wait catch up with it now, and not only when their turn comes.
        old.pacing.iter().for_each(Pacing::wake_all);
        if let Some(set) = &old.endpoints {
            set.lock().discovery.iter().for_each(|it| it.wake_all());
        }
    }

    /// Limits that have nothing of these but the shutdown.
    pub(crate) fn only_shutdown(&self) -> Self {
        Self {
            budget: None,
            shutdown: self.shutdown.clone(),
            ..Self::default()
        }
    }

    /// The part of the limits for a request to this `origin`.
    #[inline(always)] // It is mostly a few stores.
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
        let is_allowed = self
            .throttle(scope)
            .is_none_or(|it| it.allows(scope.partition));
        match self.budget(scope) {
            _ if !is_allowed => None,
            Some(budget) => budget.withdraw(scope.partition, now),
            None => Some(RetryToken::default()),
        }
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
        self.shared.latencies.record(scope.origin, started, now);
    }

    /// Whether an attempt that `started` then, and has outlasted its percentile, gets a copy.
    pub(crate) fn may_hedge(&self, scope: &Scope, started: Instant) -> bool {
        self.shared.latencies.may_hedge(scope.origin, started)
    }

    /// The latency that this `fraction` of recent attempts stayed below, if enough are known.
    pub(crate) fn latency(&self, scope: &Scope, fraction: f64, now: Instant) -> Option<Duration> {
        self.shared
            .latencies
            .percentile(scope.origin, fraction, now)
    }

    /// How many retries the budget would allow now.
    pub(crate) fn balance(&self, scope: &Scope, now: Instant) -> Option<u64> {
        Some(self.budget(scope)?.balance(scope.partition, now))
    }

    /// Whether the budget can pay for an attempt that is only meant to save time.
    pub(crate) fn has_spare_budget(&self, scope: &Scope, now: Instant) -> bool {
        (self.budget(scope)).is_none_or(|it| it.has_spare(scope.partition, now))
    }

    /// `None` if a failure's `line` is to be left out of the log. Else how many were since the last one.
    pub(crate) fn may_log(&self, call: &dyn CallInfo, line: LogLine) -> Option<u64> {
        let (key, name) = (call.scope().partition, || call.name().origin);
        (self.layer.log_limiter).may_log(key, name, line, Instant::now())
    }

    /// What holds calls during an outage.
    pub(super) fn holder(&self) -> &Breaker {
        self.breaker.as_ref().unwrap_or(&self.shared.waiting_room)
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
        let shared = Shared {
            waiting_room: Breaker::new().hold_for(Duration::ZERO),
            route_keys: RouteKeys::default(),
            latencies: Latencies::default(),
        };
        Self {
            budget: Some(Budget::new()),
            throttle: None,
            pauses: None,
            endpoints: None,
            breaker: None,
            pacing: None,
            check: HealthCheck::default(),
            partition: None,
            memory: ReplayMemory::new(64 << 20),
            shutdown: None,
            shared: Hook(Arc::new(shared)),
            layer: Hook(Arc::default()),
        }
    }
}

//! Settings for some requests.

use std::num::NonZeroU32;
use std::time::Duration;

use super::{Backoff, Hedge, Schedule, TimeoutSetting};
use crate::shared::{GivenCost, Installed, STAGES};
use crate::types::{Idempotency, Priority};

/// Changes some settings of a [`Policy`](crate::Policy) for some requests, and leaves all others as they are.
///
/// Put it in a request's extensions, or give it to [`Policy::route`](crate::Policy::route). The later of
/// these wins: the layer's policy, a gRPC service config, the first route that matches, the request's own
/// overrides.
///
/// ```
/// use std::time::Duration;
/// use tower_safe_retry::Overrides;
///
/// let slow = Overrides::new().attempt_timeout(Duration::from_secs(120));
/// let request = http::Request::get("http://localhost/report").extension(slow).body(());
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Overrides {
    max_attempts: Option<u32>,
    backoff: Option<Backoff>,
    attempt_timeout: Option<TimeoutSetting>,
    total_timeout: Option<TimeoutSetting>,
    max_retry_after: Option<Duration>,
    hedge: Option<Hedge>,
    wait_for_ready: Option<Option<Duration>>,
    priority: Option<Priority>,
    cost: GivenCost,
    stages: Installed,
    pub(super) idempotency: Option<Idempotency>,
}

impl Overrides {
    /// Overrides that change nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// As [`Policy::max_attempts`](crate::Policy::max_attempts).
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.max_attempts = Some(attempts.max(1));
        self
    }

    /// As [`Policy::backoff`](crate::Policy::backoff).
    pub fn backoff(mut self, backoff: Backoff) -> Self {
        self.backoff = Some(backoff);
        self
    }

    /// As [`Policy::attempt_timeout`](crate::Policy::attempt_timeout).
    /// A total timeout that the policy has set still applies.
    pub fn attempt_timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        self.attempt_timeout = Some(TimeoutSetting::Set(timeout.into()));
        self
    }

    /// As [`Policy::total_timeout`](crate::Policy::total_timeout).
    pub fn total_timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        self.total_timeout = Some(TimeoutSetting::Set(timeout.into()));
        self
    }

    /// As [`Policy::max_retry_after`](crate::Policy::max_retry_after).
    pub fn max_retry_after(mut self, longest: Duration) -> Self {
        self.max_retry_after = Some(longest);
        self
    }

    /// As [`Policy::hedge_after`](crate::Policy::hedge_after).
    pub fn hedge_after(mut self, delay: impl Into<Option<Duration>>) -> Self {
        self.hedge = Some(Hedge::after(delay.into()));
        self
    }

    /// As [`Policy::hedge_at_percentile`](crate::Policy::hedge_at_percentile).
    pub fn hedge_at_percentile(mut self, percentile: f64) -> Self {
        self.hedge = Some(Hedge::at_percentile(percentile));
        self
    }

    /// As [`Policy::wait_for_ready`](crate::Policy::wait_for_ready).
    pub fn wait_for_ready(mut self, longest: impl Into<Option<Duration>>) -> Self {
        (self.wait_for_ready, self.stages) = (Some(longest.into()), Installed(Some(&STAGES)));
        self
    }

    /// Sets which calls [`Pacing`](crate::Pacing) lets go first. Default [`Priority::Normal`].
    pub fn priority(mut self, priority: Priority) -> Self {
        self.priority = Some(priority);
        self
    }

    /// Sets how many `units` of a quota each attempt uses, such as an LLM's tokens. Default 1. Zero counts as 1.
    ///
    /// It counts toward [`Pacing::cost_at_most`](crate::Pacing::cost_at_most), and toward a quota of
    /// tokens that the server states in its headers.
    pub fn cost(mut self, units: u32) -> Self {
        self.cost = NonZeroU32::new(units.max(1));
        self
    }

    /// Says whether the requests may be repeated. A request's own [`Idempotency`] outranks this.
    pub fn idempotency(mut self, idempotency: Idempotency) -> Self {
        self.idempotency = Some(idempotency);
        self
    }

    pub(super) fn apply(&self, schedule: &mut Schedule) {
        fn set<T: Clone>(setting: &mut T, value: &Option<T>) {
            if let Some(value) = value {
                setting.clone_from(value);
            }
        }
        schedule.set_max_attempts(self.max_attempts);
        set(&mut schedule.wait_for_ready, &self.wait_for_ready);
        schedule.stages.0 = schedule.stages.0.or(self.stages.0);
        set(&mut schedule.backoff, &self.backoff);
        set(&mut schedule.timeouts.attempt, &self.attempt_timeout);
        set(&mut schedule.timeouts.total, &self.total_timeout);
        schedule.set_max_retry_after(self.max_retry_after);
        set(&mut schedule.priority, &self.priority);
        schedule.cost = self.cost.or(schedule.cost);
        schedule.hedge = self.hedge.or(schedule.hedge);
    }
}

//! Pacing: unsent attempts wait until a server's quota or capacity has room for them.
//!
//! Retries alone cannot get a batch through a rate limit, since each call finds the limit for itself and
//! spends its attempts on that. An attempt passes up to two gates, each with a [`queue::PacedQueue`]:
//!
//! 1. What was [`learnt`] of its account: the [`advertised`] quota, a [`rate`], the server's [`places`], and a limit on [`concurrency`] from timeouts or 503s.
//! 2. The limits that the user has [`configured`], if there are any, and the turns of its [`fleet`].

mod advertised;
mod blame;
mod call;
mod ceiling;
mod concurrency;
mod configured;
mod cost;
mod first;
mod fleet;
mod keys;
mod learnt;
mod permit;
mod places;
mod queue;
mod rate;
mod refused_routes;
mod run;
mod started;
mod stated;

use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use self::call::Timing;
pub(super) use self::call::{Later, Paced};
use self::configured::Config;
pub(super) use self::configured::Slot;
pub(super) use self::first::FirstTurn;
#[cfg(any(feature = "redis", feature = "test-util"))]
pub use self::fleet::Fleet;
#[cfg(feature = "redis")]
pub use self::fleet::FleetError;
use self::keys::Keys;
pub(super) use self::permit::PacingPermit;
use self::stated::StatedRate;
pub(crate) use self::stated::Unit;
use super::handle::Handle;
use super::{Key, PacingId};
use crate::rt::Instant;
use crate::types::QuotaSnapshot;

/// Makes calls wait their turn, unsent, so that a batch gets through a rate limit or an overloaded
/// server. Give it to [`Policy::pacing`](crate::Policy::pacing).
///
/// It learns the limit from quota headers, from refusals such as 429, and from timeouts. You can
/// also state a limit that you know. The [manual](crate::manual::pacing#pacing) has the rules.
///
/// Pacing makes no request safe to repeat. To retry a POST that was refused, declare that the
/// server has [not applied](crate::Policy::not_applied_statuses) it.
///
/// Clones share their state. A setter returns pacing with fresh state of its own.
///
/// ```
/// use std::time::Duration;
/// use tower_safe_retry::{Pacing, Policy};
///
/// let learns = Policy::new().pacing(Pacing::new());
/// let knows = Policy::new().pacing(Pacing::new().at_most(100, Duration::from_secs(60)).max_in_flight(8));
/// ```
///
/// # The queue
///
/// Calls of one priority leave in the order of their arrival, except for a few, mostly the newest, which test
/// a limit after refusals or a missed deadline. A retry keeps its place, and so does the copy of a read that hangs. Any other
/// hedge is sent only if it need not wait. A `BearerLayer`'s login, a `ReconcileLayer`'s lookup and a health check
/// go to the front. A call that waits for a login holds no turn.
///
/// Only a call that has no time left may pass a larger one. A call that is made inside a paced attempt,
/// under the same limit, does not queue again.
///
/// All operations under one policy's `run` share one limit.
#[derive(Clone, Debug)]
#[must_use]
pub struct Pacing(Handle<Config, Keys>);

impl Pacing {
    /// Pacing that learns the limits from the server's answers.
    pub fn new() -> Self {
        Self(Handle::new(Config {
            rates: Arc::default(),
            max_in_flight: None,
            max_wait: Duration::from_secs(60 * 60),
            max_queued: 100_000,
            fleet: None,
        }))
    }

    /// Starts at most this many `attempts` in any `period`, for each origin. Zero counts as 1.
    ///
    /// They may all start at once. To space them evenly, give one attempt and a short period.
    ///
    /// Limits for different periods all hold. One for the same period replaces the earlier one.
    pub fn at_most(self, attempts: u32, period: Duration) -> Self {
        self.with_rate(Unit::Attempts, attempts, period)
    }

    /// Starts attempts whose [costs](crate::Overrides::cost) add up to at most this many `units` in
    /// any `period`, for each origin. Zero counts as 1.
    ///
    /// A call that costs more than that by itself ends at once as a
    /// [`PermanentFailure`](crate::Outcome::PermanentFailure), unsent.
    ///
    /// Limits for different periods all hold. One for the same period replaces the earlier one.
    pub fn cost_at_most(self, units: u32, period: Duration) -> Self {
        self.with_rate(Unit::Cost, units, period)
    }

    /// Lets at most this many `attempts` run at once, for each origin. Zero counts as 1.
    ///
    /// With reqwest, [`ResumeLayer`](crate::ResumeLayer) or
    /// [`TrailersLayer`](crate::grpc::TrailersLayer), an attempt runs until its response body has
    /// ended, is dropped, or has not been read for a second. Without those, and for a body whose
    /// stated length is at most 64 KiB, it runs until the response head.
    ///
    /// If all places are taken by reads that outlast the default attempt timeout, although answers have
    /// been quick, one of them is dropped and retried.
    pub fn max_in_flight(self, attempts: usize) -> Self {
        Self(
            self.0
                .with(|config| config.max_in_flight = Some(attempts.max(1))),
        )
    }

    /// Sets how long a call may wait, counted from its start. Default one hour.
    ///
    /// A call that cannot leave in time ends as [`Deferred`](crate::Outcome::Deferred). This
    /// replaces the default of [`max_retry_after`](crate::Policy::max_retry_after).
    pub fn max_wait(self, longest: Duration) -> Self {
        Self(self.0.with(|config| config.max_wait = longest))
    }

    /// Sets how many calls may wait in one queue. Default 100,000.
    ///
    /// A further call ends at once as [`Deferred`](crate::Outcome::Deferred), unsent. Those that
    /// wait with a lower [priority](crate::Priority) than its own do not count.
    pub fn max_queued(self, calls: usize) -> Self {
        Self(self.0.with(|config| config.max_queued = calls))
    }

    /// Shares the quota with the other members of a `fleet`. `None` turns that off.
    ///
    /// [`at_most`](Self::at_most) and [`cost_at_most`](Self::cost_at_most) then hold for all of them
    /// together, and their attempts are evenly spaced. The other settings stay each member's own.
    #[cfg(feature = "redis")]
    pub fn fleet(self, fleet: impl Into<Option<Fleet>>) -> Self {
        self.with_fleet(fleet.into())
    }

    #[cfg(any(feature = "redis", feature = "test-util"))]
    pub(crate) fn with_fleet(self, fleet: Option<Fleet>) -> Self {
        Self(self.0.with(|config| config.fleet = fleet))
    }

    pub(crate) fn with_rate(self, unit: Unit, most: u32, period: Duration) -> Self {
        let mut rates = self.0.config().rates.to_vec();
        rates.retain(|other| (other.unit, other.period) != (unit, period));
        rates.push(StatedRate {
            unit,
            most: most.max(1),
            period,
        });
        rates.sort_by_key(|rate| rate.period);
        Self(self.0.with(|config| config.rates = rates.into()))
    }

    /// This pacing without any rate of this `unit`.
    #[cfg(feature = "serde")]
    pub(crate) fn without_rates(self, unit: Unit) -> Self {
        let rates = self.0.config().rates.iter().filter(|it| it.unit != unit);
        let rates = rates.copied().collect();
        Self(self.0.with(|config| config.rates = rates))
    }

    /// Starts from what `old` has learnt and sent, unless this one has been used already. `old`
    /// keeps its own limits, since another layer may still have it.
    pub(super) fn inherit(&self, old: &Self) {
        self.0
            .adopt(|| Arc::new(old.keys().fork(self.0.config(), Instant::now())));
    }

    /// Makes the calls that wait ask again, since a reload may have given them other pacing.
    pub(super) fn wake_all(&self) {
        self.0.peek().inspect(|keys| keys.wake_all());
    }

    pub(super) fn longest_wait(&self) -> Duration {
        self.0.config().max_wait
    }

    pub(super) fn snapshot(&self, now: Instant) -> Vec<QuotaSnapshot> {
        self.0
            .peek()
            .map(|keys| keys.snapshot(now))
            .unwrap_or_default()
    }

    /// The same for this `partition` in all clones, and after a reload.
    pub(super) fn id(&self, partition: Key) -> PacingId {
        let key = Key::of(&(Arc::as_ptr(&self.keys().learnt).addr(), partition));
        PacingId(NonZeroU64::MIN | u64::from(key))
    }

    fn keys(&self) -> &Keys {
        self.0.state()
    }
}

impl Default for Pacing {
    fn default() -> Self {
        Self::new()
    }
}

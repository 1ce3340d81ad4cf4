//! The circuit breaker. It opens after a run of failures, and closes after a good probe.
//!
//! The usual breaker rejects calls while it is open. This one first holds them, unsent, because most
//! outages are restarts of a few seconds, and a write without a key survives only if it never left.
//! `circuits` picks the circuit of a call, `circuit` is its state machine, `outage` times the probes,
//! `surge` finds loops that rejections speed up, and `slow_start` releases the backlog.

pub(super) mod circuit;
pub(super) mod circuits;
mod outage;
pub(super) mod slow_start;
mod surge;

use std::sync::Arc;
use std::time::Duration;

use self::circuit::BreakerConfig;
use self::circuits::Circuits;
use super::changes::Changes;
use super::handle::Handle;
use super::health::probes::ProbeConfig;
use super::table::Table;
use crate::rt::Instant;
use crate::shared::CallInfo;
use crate::types::CircuitSnapshot;

/// A circuit breaker that holds calls while their origin is down. Off by default.
///
/// A held call is unsent, so even a POST without a key survives a restart of its server.
///
/// - It opens after 20 [failures](Self::failures) in a row that show the origin to be down or unavailable: transport
///   errors, timeouts, 502 to 504, 520 to 524, 529 and gRPC's UNAVAILABLE. Any other answer shows
///   it to be up. With [`Endpoints`](crate::Endpoints), each of them must have failed.
/// - It needs a longer run from a server that sheds most of its load, and so often fails many in a row.
/// - While other routes work, it opens only for the route that fails.
/// - While it is open, one attempt at a time goes as a probe. The others are held, without a
///   permit of the inner service and within their deadlines.
/// - After 3 s it rejects calls at once, as [`CircuitOpen`](crate::Outcome::CircuitOpen). Those that come
///   after a pause or in a surge wait up to 1 s for a probe.
/// - A good probe closes it. New calls go at once. Held ones take the capacity that is left, so
///   that the backlog does not overload the origin again.
///
/// Clones share their state. A setter returns a breaker with fresh state of its own. Up to 25,000
/// origins that are failing or were called in the last minute are tracked, and further ones have no
/// breaker.
///
/// ```
/// use std::time::Duration;
/// use tower_safe_retry::{Breaker, Policy};
///
/// let policy = Policy::new().breaker(Breaker::new().hold_for(Duration::from_secs(10)));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Breaker(Handle<BreakerConfig, Origins>);

#[derive(Default)]
struct Origins {
    table: Table<Arc<Circuits>>,
    changes: Arc<Changes>,
}

impl Breaker {
    /// The default breaker.
    pub fn new() -> Self {
        Self(Handle::new(BreakerConfig {
            failures: 20,
            calls: 16,
            probes: ProbeConfig {
                first_interval: Duration::from_millis(50),
                max_interval: Duration::from_millis(500),
                patience: Duration::from_secs(1),
            },
            hold_for: Duration::from_secs(3),
            max_held: None,
        }))
    }

    /// Sets how many attempts in a row must fail to open it. Zero counts as 1.
    ///
    /// By default 20 must. Unless they got no connection, those must be of at least 16 calls, so
    /// that the retries of a few broken requests do not open it.
    pub fn failures(self, count: u32) -> Self {
        Self(
            self.0
                .with(|config| (config.failures, config.calls) = (count.max(1), 0)),
        )
    }

    /// Sets the time between probes, which doubles from `first` up to `max`. Default 50 to 500 ms.
    ///
    /// Less than 1 ms counts as 1 ms. A probe that has run for twice `max`, and at least 1 s, no
    /// longer keeps the next one waiting.
    pub fn probe_interval(self, first: Duration, max: Duration) -> Self {
        let probes = ProbeConfig::new(first, max, max.max(first).saturating_mul(2));
        Self(self.0.with(|config| config.probes = probes))
    }

    /// Sets how long after opening it holds calls. Default 3 s; with zero it holds none.
    pub fn hold_for(self, span: Duration) -> Self {
        Self(self.0.with(|config| config.hold_for = span))
    }

    /// Sets how many calls each circuit holds. Further ones are rejected.
    ///
    /// Default 10,000, and 100,000 for calls with [`wait_for_ready`](crate::Policy::wait_for_ready).
    pub fn max_held(self, calls: usize) -> Self {
        Self(self.0.with(|config| config.max_held = Some(calls)))
    }

    pub(super) fn config(&self) -> &BreakerConfig {
        self.0.config()
    }

    /// The circuits of an origin. `None` if there is no room for another.
    pub(super) fn circuits_of(&self, call: &dyn CallInfo, now: Instant) -> Option<Arc<Circuits>> {
        let is_idle = |it: &mut Arc<Circuits>| Arc::strong_count(it) == 1 && it.is_idle(now);
        let Origins { table, changes } = &**self.0.state();
        let fresh = || Circuits::new(changes, call.name().origin, now);
        table.entry(call.scope().origin, now, fresh, is_idle, |it| it.clone())
    }

    pub(super) fn snapshot(&self) -> Vec<CircuitSnapshot> {
        let all = self.0.peek().into_iter().flat_map(|it| it.table.to_vec());
        all.flat_map(|(_, circuits)| circuits.snapshot()).collect()
    }

    /// Takes over the circuits of `old`, unless this breaker has been used already.
    pub(super) fn inherit(&self, old: &Self) {
        self.0.adopt(|| old.0.state().clone());
    }
}

impl Default for Breaker {
    fn default() -> Self {
        Self::new()
    }
}

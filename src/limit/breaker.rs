//! The circuit breaker, which holds calls while their origin is down.

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use super::health::{Health, Probe, ProbeConfig};
use super::table::Table;
use super::{Candidate, Key};
use crate::sync::lock;
use crate::time::{Instant, after};

/// Held calls leave at this fraction of the rate at which they came.
const RELEASE_SLOWDOWN: u32 = 5;

/// They all leave within this time. With the half second that a held call may take to notice that
/// the breaker has closed, that makes the documented 5 s.
const RELEASE_WINDOW: Duration = Duration::from_millis(4_500);

/// While a probe runs, a held call looks again after as long as it has run, within these bounds.
const RECHECK: [Duration; 2] = [Duration::from_millis(20), Duration::from_millis(250)];

/// With no call for this long after a probe was due, nothing shows that the origin is still down.
const STALE_AFTER: Duration = Duration::from_secs(10);

/// An origin with no call for this long is forgotten.
const FORGET_AFTER: Duration = Duration::from_secs(60 * 60);

/// A circuit breaker that holds calls while their origin is down. Off by default.
///
/// A held call is unsent, so even a POST without a key survives a restart of its server.
///
/// - It opens after 20 failures in a row that show the origin to be down: transport errors,
///   timeouts, 502, 503, 504, 520 to 524 and gRPC's UNAVAILABLE. Any other answer shows it to be
///   up. With [`Endpoints`](crate::Endpoints), it opens when such failures have ejected them all.
/// - While it is open, one attempt at a time goes as a probe. The others are held, without a
///   permit of the inner service and within their deadlines.
/// - After 3 s it turns calls away at once, as [`CircuitOpen`](crate::Outcome::CircuitOpen).
/// - A good probe closes it. New calls go at once. Held ones leave at a fifth of the rate at which
///   they came, all within 5 s, so that the backlog does not overload the origin again.
///
/// Clones share their state. A setter returns a breaker with fresh state of its own. Up to 25,000
/// failing origins are tracked, and further ones have no breaker.
///
/// ```
/// use std::time::Duration;
/// use tower_safe_retry::{Breaker, Policy};
///
/// let policy = Policy::new().breaker(Breaker::new().hold_for(Duration::from_secs(10)));
/// ```
#[derive(Clone)]
#[must_use]
pub struct Breaker(Arc<BreakerState>);

struct BreakerState {
    config: BreakerConfig,
    /// Made at the first use, so that a breaker from a reload can take over those of the old one.
    circuits: OnceLock<Arc<Mutex<Table<Circuit>>>>,
}

#[derive(Clone, Copy, Debug)]
struct BreakerConfig {
    failures: u32,
    probes: ProbeConfig,
    hold_for: Duration,
    max_held: usize,
}

/// The breaker of one origin. Only an origin that has failed has one.
struct Circuit {
    health: Health,
    opened: Instant,
    last_call: Instant,
    /// Each held call has a clone, so the count is right however a call ends.
    held: Arc<()>,
    next_release: Instant,
    release_spacing: Duration,
}

/// A call's place among the held ones.
pub(super) struct Hold {
    _counted: Arc<()>,
    /// Assigned once the breaker has closed.
    release: Option<Instant>,
}

pub(super) enum BreakerAnswer {
    Go(Option<Probe>),
    /// Ask again at this time.
    Hold(Instant),
    /// The next probe is due after this long.
    Open(Duration),
}

impl Breaker {
    /// The default breaker.
    pub fn new() -> Self {
        Self::with_config(BreakerConfig {
            failures: 20,
            probes: ProbeConfig {
                first_interval: Duration::from_millis(50),
                max_interval: Duration::from_millis(500),
                patience: Duration::from_secs(1),
            },
            hold_for: Duration::from_secs(3),
            max_held: 10_000,
        })
    }

    /// Sets how many failures in a row open it. Default 20; zero counts as 1.
    pub fn failures(self, count: u32) -> Self {
        Self::with_config(BreakerConfig {
            failures: count.max(1),
            ..self.0.config
        })
    }

    /// Sets the time between probes, which doubles from `first` up to `max`. Default 50 to 500 ms.
    ///
    /// Less than 1 ms counts as 1 ms. A probe that has run for twice `max`, and at least 1 s, no
    /// longer keeps the next one waiting.
    pub fn probe_interval(self, first: Duration, max: Duration) -> Self {
        let first_interval = first.max(Duration::from_millis(1));
        let max_interval = max.max(first_interval);
        let patience = max_interval.saturating_mul(2).max(Duration::from_secs(1));
        let probes = ProbeConfig {
            first_interval,
            max_interval,
            patience,
        };
        Self::with_config(BreakerConfig {
            probes,
            ..self.0.config
        })
    }

    /// Sets how long after opening it holds calls. Default 3 s; with zero it holds none.
    pub fn hold_for(self, span: Duration) -> Self {
        Self::with_config(BreakerConfig {
            hold_for: span,
            ..self.0.config
        })
    }

    /// Sets how many calls it holds for each origin. Default 10,000; further ones are turned away.
    pub fn max_held(self, calls: usize) -> Self {
        Self::with_config(BreakerConfig {
            max_held: calls,
            ..self.0.config
        })
    }

    /// Whether an attempt may go now. `hold` is the call's place if it has been held before.
    pub(super) fn admit(
        &self,
        key: Key,
        hold: &mut Option<Hold>,
        request: Candidate,
        now: Instant,
    ) -> BreakerAnswer {
        let answer = match lock(self.circuits()).get(key) {
            Some(circuit) if circuit.health.is_down() => {
                circuit.admit_open(&self.0.config, hold, request, now)
            }
            Some(circuit) => circuit.admit_closed(hold, request, now),
            None => BreakerAnswer::Go(None),
        };
        if !matches!(answer, BreakerAnswer::Hold(_)) {
            *hold = None;
        }
        answer
    }

    /// If it is turning calls away, how long it is until the next probe.
    pub(super) fn rejection(&self, key: Key, now: Instant) -> Option<Duration> {
        let mut circuits = lock(self.circuits());
        let circuit = circuits
            .get(key)
            .filter(|circuit| circuit.holds_until(&self.0.config) <= now)?;
        Some(circuit.health.next_probe(&self.0.config.probes, true)? - now)
    }

    /// Records whether an attempt that `started` then found its origin to be down.
    pub(super) fn record(&self, key: Key, is_down: bool, started: Instant, now: Instant) {
        self.update(key, is_down, now, |health, now| {
            health.record(is_down, started, now);
            health.failures_in_a_row() >= self.0.config.failures
        });
    }

    /// Opens or closes the breaker of a set of endpoints, which keep their own health.
    pub(super) fn set_open(&self, key: Key, is_open: bool, now: Instant) {
        self.update(key, is_open, now, |health, now| {
            if !is_open {
                health.mark_up(now);
            }
            is_open
        });
    }

    /// Takes over the circuits of `old`, unless this breaker has been used already.
    pub(super) fn inherit(&self, old: &Self) {
        let _ = self.0.circuits.set(old.circuits().clone());
    }

    fn circuits(&self) -> &Arc<Mutex<Table<Circuit>>> {
        self.0
            .circuits
            .get_or_init(|| Arc::new(Mutex::new(Table::new())))
    }

    /// Applies `change`, which returns whether the breaker is to be open.
    fn update(
        &self,
        key: Key,
        is_failure: bool,
        now: Instant,
        change: impl FnOnce(&mut Health, Instant) -> bool,
    ) {
        let mut circuits = lock(self.circuits());
        let circuit = if is_failure {
            circuits.own_entry(key, now, || Circuit::new(now), |other| other.is_idle(now))
        } else {
            circuits.get(key)
        };
        let Some(circuit) = circuit else {
            return;
        };
        let was_open = circuit.health.is_down();
        circuit.last_call = now;
        if change(&mut circuit.health, now) && !was_open {
            circuit.open(&self.0.config, now);
        } else if was_open && !circuit.health.is_down() {
            circuit.start_release(now);
        }
    }

    fn with_config(config: BreakerConfig) -> Self {
        Self(Arc::new(BreakerState {
            config,
            circuits: OnceLock::new(),
        }))
    }
}

impl Default for Breaker {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Breaker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Breaker").field(&self.0.config).finish()
    }
}

impl Circuit {
    fn new(now: Instant) -> Self {
        Self {
            health: Health::default(),
            opened: now,
            last_call: now,
            held: Arc::default(),
            next_release: now,
            release_spacing: Duration::ZERO,
        }
    }

    fn open(&mut self, config: &BreakerConfig, now: Instant) {
        // Calls are waiting, so each outage starts with quick probes.
        self.health.reset_interval();
        self.health.mark_down(&config.probes, now);
        self.opened = now;
    }

    /// The held calls came over the time that it was open, which gives their rate.
    fn start_release(&mut self, now: Instant) {
        let window = (now - self.opened)
            .saturating_mul(RELEASE_SLOWDOWN)
            .min(RELEASE_WINDOW);
        self.release_spacing = window / u32::try_from(self.held_count()).unwrap_or(u32::MAX).max(1);
        self.next_release = now;
    }

    fn admit_open(
        &mut self,
        config: &BreakerConfig,
        hold: &mut Option<Hold>,
        request: Candidate,
        now: Instant,
    ) -> BreakerAnswer {
        // Otherwise a client that calls in bursts would lose a whole burst to an old outage.
        if now - self.last_call >= STALE_AFTER.saturating_add(config.probes.max_interval) {
            self.opened = now;
        }
        self.last_call = now;
        if let Some(probe) = self
            .health
            .try_probe(&config.probes, request.is_repeatable, now)
        {
            return BreakerAnswer::Go(Some(probe));
        }

        let next_probe = self
            .health
            .next_probe(&config.probes, request.is_repeatable)
            .unwrap_or(now);
        let has_room = hold.is_some() || self.held_count() < config.max_held;
        if !request.can_wait || !has_room || self.holds_until(config) <= now {
            return BreakerAnswer::Open(next_probe - now);
        }
        *hold = Some(Hold {
            _counted: self.held.clone(),
            release: None,
        });
        let recheck = match self.health.running_probe() {
            Some(started) => (now - started).clamp(RECHECK[0], RECHECK[1]),
            // New endpoints, or a probe that was given up for lost, can close it before the next.
            None => RECHECK[1],
        };
        BreakerAnswer::Hold(
            after(now, recheck)
                .min(next_probe)
                .min(self.holds_until(config)),
        )
    }

    fn admit_closed(
        &mut self,
        hold: &mut Option<Hold>,
        request: Candidate,
        now: Instant,
    ) -> BreakerAnswer {
        // A call that is short of time leaves early rather than fail.
        let Some(hold) = hold.as_mut().filter(|_| request.can_wait) else {
            return BreakerAnswer::Go(None);
        };
        let release = *hold.release.get_or_insert_with(|| {
            let release = self.next_release.max(now);
            self.next_release = after(release, self.release_spacing);
            release
        });
        if release <= now {
            BreakerAnswer::Go(None)
        } else {
            BreakerAnswer::Hold(release)
        }
    }

    fn holds_until(&self, config: &BreakerConfig) -> Instant {
        after(self.opened, config.hold_for)
    }

    fn held_count(&self) -> usize {
        Arc::strong_count(&self.held) - 1
    }

    fn is_idle(&self, now: Instant) -> bool {
        self.held_count() == 0 && (self.health.is_idle(now) || now - self.last_call >= FORGET_AFTER)
    }
}

//! When something that is down may be probed. Both ejection and the breaker are built on it.

use std::sync::{Arc, Weak};
use std::time::Duration;

use crate::rt::{Instant, after};

/// A probe that has run for less than this may be about to fail.
pub(crate) const LEAST_PATIENCE: Duration = Duration::from_secs(1);

/// The probes of one outage. One runs at a time, at an interval that doubles.
#[derive(Clone)]
pub(crate) struct Probes {
    /// When the last probe began, or else the outage.
    last: Instant,
    /// The time between the last probe and the next.
    pub(crate) interval: Duration,
    running: Weak<()>,
    /// A probe that was still running when the last one began, or else that one, and when it began.
    oldest: (Weak<()>, Instant),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ProbeConfig {
    pub(crate) first_interval: Duration,
    pub(crate) max_interval: Duration,
    /// A probe that has run this long no longer keeps the next one from starting.
    pub(crate) patience: Duration,
}

/// The right to probe. The next probe may start once this is dropped.
pub(crate) struct Probe(#[expect(dead_code, reason = "only its count is read")] Arc<()>);

impl Probes {
    pub(crate) fn new(interval: Duration, now: Instant) -> Self {
        Self {
            last: now,
            interval,
            running: Weak::new(),
            oldest: (Weak::new(), now),
        }
    }

    /// When the next probe is due.
    pub(crate) fn next(&self, config: &ProbeConfig) -> Instant {
        match self.running.strong_count() {
            0 => after(self.last, self.interval),
            _ => after(self.last, self.interval.max(config.patience)),
        }
    }

    /// Whether a probe is still running after this `time`.
    pub(crate) fn has_run_for(&self, time: Duration, now: Instant) -> bool {
        self.oldest.0.strong_count() > 0 && now - self.oldest.1 >= time
    }

    /// Makes the next probe due at once, unless one has begun after that which `started` then.
    pub(crate) fn repeat(&mut self, started: Instant) {
        if self.last <= started {
            self.last = started.checked_sub(self.interval).unwrap_or(started);
        }
    }

    /// Starts a probe, due or not.
    pub(crate) fn start(&mut self, config: &ProbeConfig, now: Instant) -> Probe {
        let token = Arc::new(());
        (self.last, self.running) = (now, Arc::downgrade(&token));
        self.interval = config.next_interval(self.interval);
        if self.oldest.0.strong_count() == 0 {
            self.oldest = (self.running.clone(), now);
        }
        Probe(token)
    }
}

impl ProbeConfig {
    /// An interval of less than 1 ms counts as that.
    pub(crate) fn new(first: Duration, max: Duration, patience: Duration) -> Self {
        let first_interval = first.max(Duration::from_millis(1));
        Self {
            first_interval,
            max_interval: max.max(first_interval),
            patience: patience.max(LEAST_PATIENCE),
        }
    }

    pub(crate) fn next_interval(&self, interval: Duration) -> Duration {
        let doubled = interval.saturating_mul(2);
        doubled.clamp(self.first_interval, self.max_interval)
    }

    /// The same for each of this many groups of endpoints, whose probes take turns.
    pub(crate) fn shared_by(&self, groups: u32) -> Self {
        let gap = (self.max_interval / groups.max(1)).max(Duration::from_millis(1));
        Self {
            first_interval: self.first_interval.min(gap),
            max_interval: gap,
            // Among many, a probe that hangs must not delay the turn of the one that is back.
            patience: if groups > 1 { gap } else { self.patience },
        }
    }
}

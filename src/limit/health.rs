//! The health of one origin. Both ejection and the breaker are built on it.

use std::sync::{Arc, Weak};
use std::time::Duration;

use crate::time::{Instant, after};

/// An origin that goes down again within this time resumes its probes at their last interval.
const RELAPSE: Duration = Duration::from_secs(30);

/// Whether an origin is up, and if not, when it may be probed.
///
/// Only attempts that began in the current state count. A slow success from before an outage is no
/// sign of recovery, and timeouts from during an outage are no sign of a new one.
#[derive(Clone, Debug, Default)]
pub(super) struct Health {
    failures_in_a_row: u32,
    /// When it last went down or came back.
    changed: Option<Instant>,
    /// The time between the last probe and the next.
    interval: Duration,
    /// Present while the origin is down.
    probing: Option<Probing>,
}

#[derive(Clone, Debug)]
struct Probing {
    /// When the last probe began, or else when the origin went down.
    last: Instant,
    running: Weak<()>,
    /// Whether a repeatable request has come since the last probe, so that another is likely.
    has_seen_repeatable: bool,
}

/// How often an origin that is down is probed.
#[derive(Clone, Copy, Debug)]
pub(super) struct ProbeConfig {
    pub(super) first_interval: Duration,
    pub(super) max_interval: Duration,
    /// A probe that has run this long no longer keeps the next one from starting.
    pub(super) patience: Duration,
}

/// The right to probe an origin. The next probe may start once this is dropped.
#[derive(Debug)]
pub(super) struct Probe(#[expect(dead_code, reason = "only its count is read")] Arc<()>);

impl Health {
    pub(super) fn is_down(&self) -> bool {
        self.probing.is_some()
    }

    pub(super) fn failures_in_a_row(&self) -> u32 {
        self.failures_in_a_row
    }

    /// Whether an attempt that `started` then began in the current state.
    pub(super) fn is_current(&self, started: Instant) -> bool {
        self.changed.is_none_or(|changed| changed <= started)
    }

    /// Records the result of an attempt that `started` then. Returns whether it counts.
    ///
    /// A success brings an origin that is down back up.
    pub(super) fn record(&mut self, has_failed: bool, started: Instant, now: Instant) -> bool {
        if !self.is_current(started) {
            return false;
        }
        if has_failed {
            self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
        } else {
            self.failures_in_a_row = 0;
            self.mark_up(now);
        }
        true
    }

    pub(super) fn mark_down(&mut self, config: &ProbeConfig, now: Instant) {
        if self.is_down() {
            return;
        }
        if self.changed.is_none_or(|changed| now - changed >= RELAPSE) {
            self.interval = Duration::ZERO;
        }
        self.interval = self.interval.max(config.first_interval);
        self.changed = Some(now);
        self.probing = Some(Probing {
            last: now,
            running: Weak::new(),
            has_seen_repeatable: false,
        });
    }

    pub(super) fn mark_up(&mut self, now: Instant) {
        if self.probing.take().is_some() {
            (self.changed, self.failures_in_a_row) = (Some(now), 0);
        }
    }

    /// Forgets how far the interval has grown. An origin that is down may be probed at once.
    pub(super) fn reset_interval(&mut self) {
        self.interval = Duration::ZERO;
    }

    /// When the last probe began, or else when the origin went down. `None` if it is up.
    pub(super) fn last_probe(&self) -> Option<Instant> {
        Some(self.probing.as_ref()?.last)
    }

    /// When a request of this kind may next be a probe. `None` if the origin is up.
    ///
    /// A failed probe costs a request that cannot be repeated its call. So while repeatable ones
    /// are coming, it leaves them the first fifth of an interval.
    pub(super) fn next_probe(&self, config: &ProbeConfig, is_repeatable: bool) -> Option<Instant> {
        let probing = self.probing.as_ref()?;
        let mut wait = self.interval;
        if probing.running.strong_count() > 0 {
            wait = wait.max(config.patience);
        }
        if !is_repeatable && probing.has_seen_repeatable {
            wait = wait.saturating_add(self.interval / 5);
        }
        Some(after(probing.last, wait))
    }

    /// Starts a probe if one is due.
    pub(super) fn try_probe(
        &mut self,
        config: &ProbeConfig,
        is_repeatable: bool,
        now: Instant,
    ) -> Option<Probe> {
        if self.next_probe(config, is_repeatable)? <= now {
            return self.start_probe(config, now);
        }
        self.note_request(is_repeatable);
        None
    }

    /// Records a request that came while no probe was due.
    pub(super) fn note_request(&mut self, is_repeatable: bool) {
        if let Some(probing) = &mut self.probing {
            probing.has_seen_repeatable |= is_repeatable;
        }
    }

    /// Starts a probe, due or not.
    pub(super) fn start_probe(&mut self, config: &ProbeConfig, now: Instant) -> Option<Probe> {
        let probing = self.probing.as_mut()?;
        let token = Arc::new(());
        *probing = Probing {
            last: now,
            running: Arc::downgrade(&token),
            has_seen_repeatable: false,
        };
        self.interval = self
            .interval
            .saturating_mul(2)
            .min(config.max_interval)
            .max(config.first_interval);
        Some(Probe(token))
    }

    /// Whether it is no different from a new one, for all that still matters.
    pub(super) fn is_idle(&self, now: Instant) -> bool {
        let is_settled = self.changed.is_none_or(|changed| now - changed >= RELAPSE);
        !self.is_down() && self.failures_in_a_row == 0 && is_settled
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::ms;

    #[test]
    fn it_is_idle_only_while_it_remembers_nothing() {
        let config = ProbeConfig {
            first_interval: ms(1),
            max_interval: ms(1),
            patience: ms(1),
        };
        let (mut health, start) = (Health::default(), Instant::now());
        assert!(health.is_idle(start));
        health.record(true, start, start);
        assert!(!health.is_idle(start + RELAPSE));
        health.record(false, start, start);
        health.mark_down(&config, start);
        assert!(!health.is_idle(start + RELAPSE));
        health.mark_up(start);
        assert!(!health.is_idle(start + RELAPSE - ms(1)));
        assert!(health.is_idle(start + RELAPSE));
    }
}

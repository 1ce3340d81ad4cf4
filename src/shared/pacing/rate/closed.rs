//! A gate that a run of refusals has closed. That is a guess, so probes test it.

use std::time::Duration;

use crate::rt::{Instant, after};
use crate::shared::gate::Pick;
use crate::shared::pacing::run::RUN;
use crate::shared::pacing::started::Started;
use crate::shared::{Cause, Feedback, Pause};

/// The shortest and the longest time between probes.
pub(crate) const PROBE_GAP: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(30)];
/// A probe that has not been refused after this long no longer keeps the next one waiting. It is
/// also the longest time between the probes of new or urgent calls.
pub(crate) const PROBE_PATIENCE: Duration = Duration::from_secs(1);
/// While the server's wait runs, this many probes test it, at intervals that double from `PROBE_PATIENCE`,
/// or from less if the wait is short, and so may be mostly rounding. Some services ban a client that keeps asking.
const TESTS: u32 = 3;
/// A wait that is this many times as long as the last has another cause, and so gets tests of its own.
const OTHER_WAIT: u32 = 4;

/// The fractions of its multiples are spread evenly, however few they are.
const GOLDEN_RATIO: f64 = 1.618_034;

/// The time to the next probe of a guess that has stood for this long.
pub(crate) fn probe_gap(age: Duration) -> Duration {
    (age / 4).clamp(PROBE_GAP[0], PROBE_GAP[1])
}

pub(super) struct Closed {
    since: Instant,
    /// Until when a call that had not been refused before would have been. The others may have faults of their own.
    proved_until: Instant,
    /// When the last probe was sent or refused, and the time from then to the next.
    probed: Instant,
    gap: Duration,
    probes: u32,
    /// When a probe that is still unanswered would have been refused by.
    refused_by: Option<Instant>,
    refusal_time: Duration,
    /// How many calls have come for which no probe has gone, up to a run of them.
    new_calls: u32,
    /// The latest wait that the server has asked for, and until when it holds.
    asked: Option<(Pause, Instant)>,
    /// The number of the latest attempt that was refused.
    last_refused: u64,
    /// How many more probes may go while the server's wait runs.
    tests_left: u32,
}

impl Closed {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            since: now,
            proved_until: now,
            probed: now,
            gap: PROBE_GAP[0],
            probes: 0,
            refused_by: None,
            refusal_time: Duration::ZERO,
            new_calls: 0,
            asked: None,
            last_refused: 0,
            tests_left: TESTS,
        }
    }

    /// Each new call earns a probe, since the first of a burst may have a fault of its own.
    pub(super) fn add_new_call(&mut self) {
        self.new_calls = RUN.min(self.new_calls + 1);
    }

    pub(super) fn next_probe(&self, is_urgent: bool) -> Instant {
        let longest = if is_urgent || self.new_calls > 0 {
            PROBE_PATIENCE
        } else {
            self.gap
        };
        let asked = self.asked.map(|(pause, until)| {
            let first = PROBE_PATIENCE.min(pause.length / (1 << TESTS));
            let test = after(self.probed, first * (1 << (TESTS - self.tests_left)));
            if self.tests_left > 0 {
                until.min(test)
            } else {
                until
            }
        });
        after(self.probed, self.gap.min(longest)).max(asked.unwrap_or(self.probed))
    }

    /// The newest calls may be a run of bad ones too. So every other probe is from anywhere in the queue,
    /// unless new calls have come.
    pub(super) fn pick(&self) -> Pick {
        match self.new_calls > 0 || self.probes.is_multiple_of(2) {
            true => Pick::Newest,
            false => Pick::At((f64::from(self.probes / 2 + 1) * GOLDEN_RATIO).fract()),
        }
    }

    /// How long the server's wait holds all calls.
    pub(super) fn least_wait(&self, now: Instant) -> Duration {
        let asked = self
            .asked
            .filter(|(_, until)| self.tests_left == 0 && now < *until);
        asked.map_or(Duration::ZERO, |(pause, _)| pause.left(now))
    }

    pub(super) fn probe(&mut self, now: Instant) {
        self.probes = self.probes.wrapping_add(1);
        let is_test = self.asked.is_some_and(|(_, until)| now < until);
        self.tests_left = self.tests_left.saturating_sub(is_test.into());
        (self.probed, self.gap) = (now, PROBE_PATIENCE);
        self.new_calls = self.new_calls.saturating_sub(1);
        self.refused_by
            .get_or_insert(after(now, PROBE_PATIENCE.max(self.refusal_time * 4)));
    }

    /// How long the server is known to have refused calls, if it has accepted one that `started` then.
    /// One that it `had_refused` shows that the earlier refusals were not the fault of their calls.
    pub(super) fn lasted_until(&self, started: Instant, had_refused: bool) -> Duration {
        match had_refused {
            true => started - self.since,
            false => started.min(self.proved_until) - self.since,
        }
    }

    /// How long the gate was closed, if a probe has run far longer than a refusal takes. Its answer may take minutes.
    pub(super) fn silent_probe(&self, now: Instant) -> Option<Duration> {
        self.refused_by
            .filter(|time| *time <= now)
            .map(|_| self.lasted_until(self.probed, false))
    }

    pub(super) fn refused(&mut self, sent: Started, reply: &Feedback, max_wait: Duration) {
        let (number, now) = (sent.number, reply.ended);
        let asked = reply.wait.map(|length| {
            (
                Pause { since: now, length },
                after(now, length.min(max_wait)),
            )
        });
        // The latest attempt counts, since a wait that it is not asked for is not one for all calls.
        if number >= self.last_refused {
            let earlier = self.asked.map_or(Duration::ZERO, |(it, _)| it.length);
            if reply.wait > Some(earlier.saturating_mul(OTHER_WAIT)) {
                self.tests_left = TESTS;
            }
            (self.asked, self.last_refused) = (asked, number);
        }
        if reply.quotas.as_ref().is_some_and(|it| it.is_global) {
            self.tests_left = 0;
        }
        (self.probed, self.gap) = (now, probe_gap(now - self.since).min(max_wait));
        (self.refused_by, self.refusal_time) = (None, reply.latency);
        if !sent.was_refused {
            let asked = self.asked.map_or(now, |(_, until)| until);
            self.proved_until = after(now, self.gap).max(asked);
        }
    }

    /// If the latest probe has failed for another reason, the next no longer waits for its answer.
    pub(super) fn failed(&mut self, reply: &Feedback) {
        if reply.started >= self.probed {
            self.gap = self.gap.min(probe_gap(reply.ended - self.since));
            self.refused_by = None;
        }
    }

    /// Whether the `reply` to the attempt of this `number`, which was not refused, shows that the quota is back.
    pub(super) fn is_disproved_by(&self, number: u64, is_probe: bool, reply: &Feedback) -> bool {
        // An error may come from before the server's limiter, as that of a broken replica does.
        if reply.cause != Cause::Success && !reply.is_refusal() {
            return number >= self.last_refused + u64::from(RUN / 2);
        }
        // A probe from before the server's latest wait does not disprove that.
        let is_current =
            |(pause, until): (Pause, _)| pause.since <= reply.started || until <= reply.ended;
        // Nor does the slow answer to a probe of an earlier closing.
        let is_probe = is_probe && reply.started >= self.since;
        number > self.last_refused || (is_probe && self.asked.is_none_or(is_current))
    }

    /// Lets the next probe go at once, if the attempt of this `number` is a later one that has shown nothing.
    pub(super) fn unrefused(&mut self, number: u64) {
        if number > self.last_refused {
            (self.gap, self.refused_by) = (Duration::ZERO, None);
        }
    }
}

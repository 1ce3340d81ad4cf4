//! Finds an outage of the whole primary tier, while a fallback could take its calls.
//!
//! Ejection judges each endpoint by itself. In a large tier that takes more calls than the budget can retry,
//! and an endpoint that hangs shows no failure before its first timeouts.

use std::time::Duration;

use super::member::SILENT_ATTEMPTS;
use crate::rt::Instant;

/// So many outages in a row, on any endpoints, are one of the whole tier. As many among the recent results may be.
pub(super) const FAILURES_FOR_ALL: u32 = 20;

/// A shorter silence may be a pause of the server, which is no reason to move calls to the fallback.
const LONGEST_SILENCE: Duration = Duration::from_secs(5);

/// The calls that the tier has got since it last served one, or turned one down.
#[derive(Clone, Copy, Default)]
pub(super) struct Unanswered {
    /// Those since its last result of any kind but a timeout.
    unheard: usize,
    /// When the first of those came, or else that result.
    quiet_since: Option<Instant>,
    /// Those whose route is known to be quick, for how long they have kept coming, and when the last came.
    quick: u32,
    span: Duration,
    last: Option<Instant>,
    /// The longest time after which the answer to one of those is overdue.
    patience: Duration,
    /// How many of its attempts have failed, other than by a timeout.
    failures: u32,
}

impl Unanswered {
    /// Adds a call whose answer is overdue after this `patience`, if that is known.
    pub(super) fn add(&mut self, patience: Option<Duration>, now: Instant) {
        if self.unheard == 0 {
            self.quiet_since = Some(now);
        }
        self.unheard = self.unheard.saturating_add(1);
        if let Some(patience) = patience.filter(|it| *it <= LONGEST_SILENCE) {
            self.patience = self.patience.max(patience);
            // A gap counts for a second at most, since the tier may have come back in it.
            let gap = (self.last.replace(now)).map_or(Duration::ZERO, |last| now - last);
            self.span += gap.min(Duration::from_secs(1));
            self.quick = self.quick.saturating_add(1);
        }
    }

    /// Takes back a call that was never sent.
    pub(super) fn remove(&mut self) {
        (self.unheard, self.quick) = (self.unheard.saturating_sub(1), self.quick.saturating_sub(1));
        if self.quick == 0 {
            (self.span, self.last) = (Duration::ZERO, None);
        }
    }

    /// Notes any result but a timeout.
    pub(super) fn hear(&mut self, is_failure: bool, now: Instant) {
        (self.quiet_since, self.unheard) = (Some(now), 0);
        self.failures = self.failures.saturating_add(u32::from(is_failure));
    }

    /// Notes an answer that is no failure.
    pub(super) fn end(&mut self, now: Instant) {
        *self = Self::default();
        self.hear(false, now);
    }

    /// Whether the tier seems to hang, as one endpoint does. `in_flight` gives the attempts at each of its own.
    pub(super) fn is_silent(
        &self,
        patience: Duration,
        mut in_flight: impl Iterator<Item = usize>,
        now: Instant,
    ) -> bool {
        let mut attempts = 0;
        let is_busy = |more| {
            attempts += more;
            attempts >= SILENT_ATTEMPTS
        };
        self.quiet_since.is_some_and(|it| now - it >= patience)
            && (self.unheard >= SILENT_ATTEMPTS || in_flight.any(is_busy))
    }

    pub(super) fn is_outage(&self) -> bool {
        // A server that pauses gives no failures. Those may come sooner than answers, so it waits for these.
        let enough = match self.failures > FAILURES_FOR_ALL {
            true => self.patience,
            false => LONGEST_SILENCE,
        };
        self.quick > FAILURES_FOR_ALL && self.span >= enough
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUICK: Option<Duration> = Some(Duration::from_millis(100));

    /// So many calls, each a `gap` of milliseconds after the last, and the time of the last.
    fn calls(count: u32, gap: u64, patience: Option<Duration>) -> (Unanswered, Instant) {
        let (mut unanswered, mut now) = (Unanswered::default(), Instant::now());
        for _ in 0..count {
            now += Duration::from_millis(gap);
            unanswered.add(patience, now);
        }
        (unanswered, now)
    }

    #[test]
    fn an_outage_takes_many_quick_calls_over_some_time() {
        assert!(calls(21, 250, QUICK).0.is_outage());
        assert!(!calls(20, 1_000, QUICK).0.is_outage());
        assert!(!calls(1_000, 4, QUICK).0.is_outage());
        assert!(!calls(100, 250, None).0.is_outage());
    }

    #[test]
    fn many_failures_are_an_outage_once_answers_are_overdue() {
        for (gap, failures, is_outage) in [(10, 21, true), (10, 20, false), (1, 21, false)] {
            let (mut unanswered, now) = calls(21, gap, QUICK);
            (0..failures).for_each(|_| unanswered.hear(true, now));
            assert_eq!(unanswered.is_outage(), is_outage, "{gap} {failures}");
        }
    }

    #[test]
    fn a_failure_ends_the_silence_and_only_an_answer_the_outage() {
        let (mut unanswered, now) = calls(21, 250, QUICK);
        let is_silent =
            |it: &Unanswered| it.is_silent(Duration::from_secs(1), [2, 2].into_iter(), now);
        assert!(is_silent(&unanswered));
        unanswered.hear(true, now);
        assert!(!is_silent(&unanswered) && unanswered.is_outage());
        unanswered.end(now);
        assert!(!unanswered.is_outage());
    }
}

//! Tells refusals that are the fault of their calls from those of a limit.
//!
//! Under a limit, a call that was refused gets through at a retry. One with a fault of its own is refused
//! again and again, while others pass.

use std::mem;

use crate::rt::Instant;
use crate::shared::{Cause, Feedback, Refusals};

/// A call may have a fault of its own when it is refused again this often, while others pass.
const OVERTAKEN: u8 = 3;

/// What one call has met at the gates so far.
#[derive(Clone, Copy, Default)]
pub(super) struct EarlierRefusals {
    first: Option<Instant>,
    last: Option<Instant>,
    /// How often it has been refused again, although others had passed in between.
    times_overtaken: u8,
    pub(super) times_shed: u8,
}

/// What has become of the calls at one gate.
#[derive(Default)]
pub(super) struct Blame {
    pub(super) last_success: Option<Instant>,
    /// When a call that had been refused was last accepted, and when a suspect one was.
    pub(super) last_recovered: Option<Instant>,
    last_cleared: Option<Instant>,
    /// How many retries were refused since any was accepted, each after another call's success.
    futile_retries: u8,
    /// Whether such a success has come since the last of them.
    has_other_passed: bool,
    /// When the first of the new calls was sent that are refused in a row, and how many they are.
    in_a_row: Option<(Instant, u8)>,
    /// How often a later call's success has ended such a row.
    broken_rows: u8,
    /// Whether a call has been blamed since the last new one. A worker would have gone on to its next.
    awaits_new_call: bool,
}

impl EarlierRefusals {
    pub(super) fn has_any(self) -> bool {
        self.last.is_some()
    }

    /// Whether they may well be the call's own fault.
    pub(super) fn is_suspect(self) -> bool {
        self.times_overtaken > 1
    }
}

impl Blame {
    /// Records the `reply` to a call with these `earlier` refusals.
    pub(super) fn record(&mut self, earlier: EarlierRefusals, is_probe: bool, reply: &Feedback) {
        let (now, is_retry) = (reply.ended, earlier.has_any());
        self.awaits_new_call &= is_retry;
        // An error may come from before the server's limiter, so only a success counts against the calls
        // that are refused. A probe takes what little a limit has left, so it shows nothing of the next.
        if reply.cause == Cause::Success {
            self.last_success = Some(now);
            self.has_other_passed |= !is_probe;
            let row = self.in_a_row.take_if(|it| it.0 < reply.started);
            self.broken_rows = self.broken_rows.saturating_add(row.is_some().into());
        } else if !is_retry && reply.is_refusal() {
            let (_, count) = self.in_a_row.get_or_insert((reply.started, 0));
            *count = count.saturating_add(1);
        }
        if is_retry && reply.is_accepted() {
            (
                self.last_recovered,
                self.futile_retries,
                self.has_other_passed,
            ) = (Some(now), 0, false);
            self.last_cleared = earlier.is_suspect().then_some(now).or(self.last_cleared);
        } else if is_retry && reply.is_refusal() && mem::take(&mut self.has_other_passed) {
            self.futile_retries = self.futile_retries.saturating_add(1);
        }
    }

    /// Whether no retry gets through, while other calls do. Then a first refusal shows no limit either.
    pub(super) fn are_calls_at_fault(&self) -> bool {
        self.futile_retries >= OVERTAKEN
    }

    /// Whether a new call would pass, as others have right after a refusal, although no retry ever has.
    /// None is made while all of a pool's workers wait for refused calls.
    fn would_others_pass(&self) -> bool {
        let is_short_row = self.in_a_row.is_none_or(|(_, count)| count < OVERTAKEN);
        let is_usual = self.broken_rows >= OVERTAKEN && self.last_recovered.is_none();
        is_short_row && is_usual && !self.awaits_new_call
    }

    /// Adds a refusal at this time to the `earlier` ones of a call, and says what they show together.
    pub(super) fn judge(&mut self, earlier: &mut EarlierRefusals, now: Instant) -> Refusals {
        let last = earlier.last.replace(now);
        let is_overtaken = last.is_some() && (self.last_success > last || self.would_others_pass());
        earlier.times_overtaken = earlier.times_overtaken.saturating_add(is_overtaken.into());
        // Where refusals come by chance, other calls get through at their retry.
        let is_alone = self.last_recovered <= Some(*earlier.first.get_or_insert(now));
        match is_overtaken {
            true if is_alone && earlier.times_overtaken >= OVERTAKEN => {
                self.awaits_new_call = true;
                Refusals::OwnFault
            }
            true => Refusals::OthersPass,
            false => Refusals::Unknown,
        }
    }

    /// Whether the refusal of a call with these `earlier` ones is evidence of a limit, at a gate that last `opened` then.
    ///
    /// A further one shows nothing new, unless calls that were refused as often get through at their
    /// retry, or its earlier ones have all come from a closed gate.
    pub(super) fn is_evidence(&self, earlier: EarlierRefusals, opened: Option<Instant>) -> bool {
        let cleared = match earlier.times_overtaken {
            0 => self.last_recovered.max(opened),
            OVERTAKEN.. => self.last_cleared,
            _ => self.last_recovered,
        };
        earlier.last <= cleared
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::ms;

    struct Bench(Blame, Instant);

    impl Bench {
        fn new() -> Self {
            Self(Blame::default(), Instant::now())
        }

        /// A call that has been refused just now, and so many times after others had passed.
        fn refused(&self, times_overtaken: u8) -> EarlierRefusals {
            EarlierRefusals {
                first: Some(self.1),
                last: Some(self.1),
                times_overtaken,
                times_shed: 0,
            }
        }

        /// An attempt of a call with these `earlier` refusals ends with this `cause`.
        fn end(&mut self, earlier: EarlierRefusals, cause: Cause) {
            self.1 += ms(10);
            (self.0).record(earlier, false, &Feedback::new(cause, self.1, self.1));
        }
    }

    #[test]
    fn the_refusal_of_a_suspect_is_evidence_once_another_suspect_has_passed() {
        for (times_overtaken, is_evidence) in [(1, false), (OVERTAKEN, true)] {
            let mut bench = Bench::new();
            let suspect = bench.refused(OVERTAKEN);
            bench.end(bench.refused(times_overtaken), Cause::Success);
            assert_eq!(bench.0.is_evidence(suspect, None), is_evidence);
        }
    }

    #[test]
    fn a_call_is_blamed_only_when_it_is_overtaken_thrice_and_no_other_recovers() {
        use Refusals::{OthersPass, OwnFault, Unknown};
        for (others_recover, last) in [(false, OwnFault), (true, OthersPass)] {
            let (mut bench, mut earlier) = (Bench::new(), EarlierRefusals::default());
            let judged = [(); 4].map(|()| {
                let other = others_recover.then(|| bench.refused(0));
                bench.end(other.unwrap_or_default(), Cause::Success);
                bench.0.judge(&mut earlier, bench.1)
            });
            assert!(judged == [Unknown, OthersPass, OthersPass, last]);
        }
    }

    #[test]
    fn the_calls_are_at_fault_while_others_pass_and_no_retry_does() {
        for (between, is_at_fault) in [(Cause::Success, true), (Cause::Refused, false)] {
            let mut bench = Bench::new();
            for _ in 0..OVERTAKEN {
                assert!(!bench.0.are_calls_at_fault());
                bench.end(EarlierRefusals::default(), between);
                bench.end(bench.refused(0), Cause::Refused);
            }
            assert_eq!(bench.0.are_calls_at_fault(), is_at_fault);
            bench.end(bench.refused(0), Cause::Success);
            assert!(!bench.0.are_calls_at_fault());
        }
    }
}

//! Refusals that come at any rate, beside those of a limit.
//!
//! No cut removes them, so they would lower the rate ever further. Other clients on the same quota look alike,
//! since they take what we give up. A few attempts at once, right after a refusal, tell the two apart: others
//! leave no room for those. If there is room, the cuts are undone, and that share of refusals is expected.

use super::counts::{Counts, ROUND};
use super::cubic::Cubic;
use crate::rt::{Instant, after};
use crate::shared::Feedback;

/// Cuts are tested when the server accepts only this share of what it did before them. And each new
/// measurement keeps this share of the noise.
const KEPT: f64 = 0.7;
/// The attempts of that test.
pub(super) const TEST: u64 = 4;
/// Cuts have helped if the rate is back after at least so many attempts.
const SETTLED: f64 = 100.0;
/// A larger share of refusals always cuts the rate.
const MOST: f64 = 0.5;

#[derive(Default)]
pub(super) struct Noise {
    /// The share of the attempts that is refused at any rate.
    pub(super) share: f64,
    cuts: Option<Cuts>,
}

/// Some cuts from which the rate has not recovered.
struct Cuts {
    /// The rate before them.
    sent: f64,
    /// What the server accepted of that, or the rate at their last test.
    accepted: f64,
    since: Counts,
    test: Option<Test>,
}

struct Test {
    /// The number of its first attempt.
    first: u64,
    refused: u32,
    /// When its refusals will have come.
    due: Instant,
}

impl Noise {
    pub(super) fn add_round(&mut self, round: Counts, is_cut: bool) {
        if let Some(cuts) = &mut self.cuts {
            cuts.since.add(round);
            let is_back = !is_cut && round.rate() * (1.0 - self.share) >= cuts.accepted;
            self.cuts
                .take_if(|it| is_back && it.since.judged() >= SETTLED);
        } else if is_cut {
            self.meet_limit();
            self.cuts = Some(Cuts {
                sent: round.rate(),
                accepted: round.rate() * (1.0 - round.share()),
                since: Counts::default(),
                test: None,
            });
        }
    }

    /// Starts over from a new measurement. If the noise has ended, the limit's refusals have taken its place
    /// unseen. So less is expected each time, and what remains of it is found again.
    pub(super) fn meet_limit(&mut self) {
        (self.share, self.cuts) = (self.share * KEPT, None);
    }

    pub(super) fn is_testing(&self) -> bool {
        self.cuts.as_ref().is_some_and(|it| it.test.is_some())
    }

    /// Begins a test with the `next` attempt, if the cuts to this `rate` need one. Returns whether it does.
    pub(super) fn begin_test(&mut self, rate: f64, next: u64, refusal: &Feedback) -> bool {
        let is_due = |it: &&mut Cuts| {
            it.test.is_none()
                && it.since.judged() >= 2.0 * ROUND.0
                && rate * (1.0 - it.since.share()) < it.accepted * KEPT
        };
        let Some(cuts) = self.cuts.as_mut().filter(is_due) else {
            return false;
        };
        cuts.test = Some(Test {
            first: next,
            refused: 0,
            due: after(refusal.ended, refusal.latency.saturating_mul(2)),
        });
        true
    }

    /// Records the refusal of the attempt of this `number`.
    pub(super) fn refused(&mut self, number: u64) {
        if let Some(test) = self.cuts.as_mut().and_then(|it| it.test.as_mut()) {
            test.refused += u32::from((test.first..test.first + TEST).contains(&number));
        }
    }

    /// If a test is over before the attempt of this `number`, the limit that follows this `cut` one.
    pub(super) fn end_test(&mut self, cut: Cubic, number: u64, now: Instant) -> Option<Cubic> {
        let cuts = self.cuts.as_mut()?;
        let test = (cuts.test).take_if(|it| it.due <= now && it.first + TEST <= number)?;
        let share = cuts.since.share().min(MOST);
        let by_chance = 1 + u32::from(share * TEST as f64 >= 1.0);
        if test.refused > by_chance {
            (self.share, cuts.accepted, cuts.since) = (0.0, cut.rate(), Counts::default());
            return Some(cut);
        }
        self.share = share;
        self.cuts.take().map(|it| Cubic::new(it.sent))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shared::Cause;
    use crate::testing::{ms, secs};

    /// One second in which this many are `sent`, and this `share` is refused.
    fn round(sent: f64, share: f64) -> Counts {
        Counts {
            sent,
            refused: sent * share,
            evidence: sent * share,
            span: secs(1),
            was_held: false,
        }
    }

    /// After a cut from 100 a second, and a round at 80 with as many refusals.
    fn after_cuts() -> (Noise, Feedback) {
        let (mut noise, now) = (Noise::default(), Instant::now());
        noise.add_round(round(100.0, 0.25), true);
        noise.add_round(round(80.0, 0.25), true);
        (noise, Feedback::new(Cause::Refused, now, now + ms(10)))
    }

    #[test]
    fn cuts_are_undone_if_the_server_has_room_for_a_burst() {
        for (refused, share, good) in [(2, 0.25, 100.0), (3, 0.0, 60.0)] {
            let (mut noise, refusal) = after_cuts();
            assert!(!noise.begin_test(80.0, 7, &refusal));
            assert!(noise.begin_test(60.0, 7, &refusal));
            (5..7 + refused).for_each(|number| noise.refused(number));
            let mut end = |wait| noise.end_test(Cubic::new(60.0), 11, refusal.ended + ms(wait));
            assert!(end(19).is_none());
            assert_eq!(end(20).unwrap().rate(), Cubic::new(good).rate());
            assert_eq!(noise.share, share);
            assert!(!noise.begin_test(60.0, 20, &refusal));
        }
    }

    #[test]
    fn a_quota_that_has_fallen_is_not_tested() {
        let (mut noise, (_, refusal)) = (Noise::default(), after_cuts());
        noise.add_round(round(100.0, 0.8), true);
        noise.add_round(round(20.0, 0.0), false);
        assert!(!noise.begin_test(20.0, 120, &refusal));
    }

    #[test]
    fn less_is_expected_after_each_first_cut() {
        let mut noise = Noise {
            share: 0.25,
            cuts: None,
        };
        noise.add_round(round(200.0, 0.5), true);
        noise.add_round(round(140.0, 0.5), true);
        assert_eq!(noise.share, 0.25 * KEPT);
    }
}

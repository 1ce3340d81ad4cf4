//! A server that works on only so many calls at a time, and refuses any further one.
//!
//! A rate suits such a server badly if its answers are slow, since a lower one helps only once the calls ahead
//! have ended. So if a probe is refused while no answers come, the attempts in flight are taken to have all places.
//! So are those beside a retry that is refused at the [ceiling](super::ceiling).
//! That is a guess, so one more goes now and then. Under a rate limit it gets through, which ends the guess.

use std::time::Duration;

use super::ceiling::Ceiling;
use super::rate::{PROBE_GAP, PROBE_PATIENCE};
use super::started::{ADOPTED, Started};
use crate::rt::{Instant, after};
use crate::shared::Feedback;

#[derive(Default)]
pub(super) struct Places {
    guess: Option<Guess>,
    ceiling: Ceiling,
}

struct Guess {
    places: u32,
    since: Instant,
    /// While a test runs, one more attempt may be in flight.
    is_testing: bool,
    /// When that test has passed, or else when the next one starts.
    until: Instant,
    /// An attempt that has run this long would have been refused.
    patience: Duration,
    /// The time from a refused test to the next. It starts short, since a test may have a fault of its own.
    gap: Duration,
}

impl Places {
    pub(super) fn limit(&self) -> Option<f64> {
        Some(self.guess.as_ref()?.places.into())
    }

    /// `None` if an attempt may start beside so many `in_flight`.
    pub(super) fn next_turn(&self, in_flight: usize) -> Option<Instant> {
        let guess = self.guess.as_ref()?;
        (in_flight >= guess.places as usize + usize::from(guess.is_testing)).then_some(guess.until)
    }

    /// Notes an attempt that starts. Returns whether the guess has been disproved by now.
    pub(super) fn start(&mut self, sent: Started, now: Instant) -> bool {
        let starts_test = |it: &&mut Guess| !it.is_testing && sent.ahead >= it.places;
        if let Some(guess) = self.guess.as_mut().filter(starts_test) {
            (guess.is_testing, guess.until) = (true, after(now, guess.patience));
        }
        self.guess
            .take_if(|it| it.is_testing && it.until <= now)
            .is_some()
    }

    /// Records the `reply` to an attempt, while so many `others` are in flight. Returns whether it is the refusal
    /// of a test, which says nothing of the rate.
    pub(super) fn record(
        &mut self,
        sent: Started,
        reply: &Feedback,
        others: usize,
        last_success: Option<Instant>,
    ) -> bool {
        let (now, had_ceiling) = (reply.ended, self.ceiling.level().is_some());
        self.ceiling.record(sent, reply, others);
        if reply.is_refusal() && self.guess_anew(sent, reply, had_ceiling, last_success) {
            return false;
        }
        let is_test = |it: &&mut Guess| {
            (it.places..ADOPTED).contains(&sent.ahead) && it.since <= reply.started
        };
        let Some(guess) = self.guess.as_mut().filter(is_test) else {
            return false;
        };
        if reply.is_refusal() {
            (guess.is_testing, guess.until) = (false, after(now, guess.gap));
            guess.gap = guess.gap.saturating_mul(2).min(PROBE_GAP[1]);
        } else if reply.is_accepted() {
            (guess.is_testing, guess.until) = (true, now);
        }
        reply.is_refusal()
    }

    /// Returns whether this `refusal` has shown the number of places, or was a probe that could have.
    fn guess_anew(
        &mut self,
        sent: Started,
        refusal: &Feedback,
        had_ceiling: bool,
        last_success: Option<Instant>,
    ) -> bool {
        let ceiling = self.ceiling.level();
        // A refusal below the ceiling disproves that, and so the guess.
        self.guess.take_if(|_| had_ceiling && ceiling.is_none());
        let is_starved = sent.was_refused && !sent.is_route_refused && ceiling == Some(sent.ahead);
        self.guess = if sent.is_probe {
            Guess::new(sent.ahead, refusal, last_success)
        } else if is_starved && self.guess.is_none() {
            // The first test waits, or else the same call would be that.
            Guess::new(sent.ahead, refusal, None).map(|it| Guess {
                until: after(refusal.ended, it.gap),
                ..it
            })
        } else {
            return false;
        };
        true
    }
}

impl Guess {
    /// An answer that is on its way counts as in flight. So the number of `places` is exact only while none come.
    fn new(places: u32, refusal: &Feedback, last_success: Option<Instant>) -> Option<Self> {
        let (now, patience) = (
            refusal.ended,
            PROBE_GAP[0].max(refusal.latency.saturating_mul(4)),
        );
        let is_exact = last_success.is_none_or(|it| now - it >= patience);
        (is_exact && places > 0).then_some(Self {
            places,
            since: now,
            is_testing: false,
            until: now,
            patience,
            gap: PROBE_PATIENCE,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shared::Cause;
    use crate::testing::ms;

    struct Bench(Places, Instant);

    impl Bench {
        /// After a probe has been refused at 0 ms beside so many `others`.
        fn new(others: u32, last_success: Option<Instant>, zero: Instant) -> Self {
            let (mut places, reply) =
                (Places::default(), Feedback::new(Cause::Refused, zero, zero));
            let probe = Started {
                is_probe: true,
                ..beside(others)
            };
            places.record(probe, &reply, 0, last_success);
            Self(places, zero)
        }

        /// An attempt goes beside so many `others` at this time, and ends at once with this `cause`.
        fn send(&mut self, others: u32, at: u64, cause: Cause) -> bool {
            let now = self.1 + ms(at);
            self.0.start(beside(others), now);
            (self.0).record(beside(others), &Feedback::new(cause, now, now), 0, None)
        }
    }

    fn beside(ahead: u32) -> Started {
        Started {
            ahead,
            ..Started::default()
        }
    }

    #[test]
    fn it_guesses_only_while_attempts_run_and_none_is_answered() {
        let answered = Instant::now();
        let guess = |others, quiet| {
            Bench::new(others, Some(answered), answered + ms(quiet))
                .0
                .limit()
        };
        assert_eq!(
            [guess(5, 100), guess(5, 99), guess(0, 100)],
            [Some(5.0), None, None]
        );
    }

    #[test]
    fn tests_that_are_refused_grow_rare_and_explain_no_other_refusal() {
        let mut bench = Bench::new(5, None, Instant::now());
        for (at, next) in [(0, 1_000), (1_000, 3_000), (90_000, 94_000)] {
            assert!(bench.send(5, at, Cause::Refused));
            assert_eq!(bench.0.next_turn(5), Some(bench.1 + ms(next)));
        }
        assert!(!bench.send(4, 90_001, Cause::Refused));
        assert_eq!(bench.0.next_turn(4), None);
    }

    #[test]
    fn a_test_that_is_answered_or_outlasts_a_refusal_ends_the_guess() {
        for (cause, at, is_disproved) in [
            (Cause::Success, 1, true),
            (Cause::Unknown, 99, false),
            (Cause::Unknown, 100, true),
        ] {
            let mut bench = Bench::new(5, None, Instant::now());
            bench.send(5, 0, cause);
            assert_eq!(bench.0.start(beside(5), bench.1 + ms(at)), is_disproved);
        }
    }
}

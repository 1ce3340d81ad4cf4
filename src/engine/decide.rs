//! The rules of retrying. Every kind of call asks here, and nothing here does I/O or reads a clock.

use std::time::Duration;

use crate::types::{Class, Outcome};

/// An attempt with less time than this is not worth sending.
const USEFUL_ATTEMPT: Duration = Duration::from_secs(1);

/// Everything that bears on whether another attempt goes out.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Situation {
    pub(crate) class: Class,
    pub(crate) safe_to_repeat: bool,
    pub(crate) server_wait: Option<Duration>,
    /// Added to the server's wait, so that the clients it names do not all return at once.
    pub(crate) spread: Duration,
    pub(crate) max_retry_after: Duration,
    pub(crate) attempt_left: bool,
    pub(crate) replayable: bool,
    pub(crate) backoff: Duration,
    /// `None` if the call has no deadline.
    pub(crate) time: Option<TimeLeft>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct TimeLeft {
    pub(crate) left: Duration,
    pub(crate) total: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Decision {
    Stop(Outcome),
    RetryAfter(Duration),
}

/// `reserve` takes a token from the budget. It is asked last, so a token is never taken in vain.
pub(crate) fn decide(now: &Situation, reserve: impl FnOnce() -> bool) -> Decision {
    let longest = now.time.map_or(Some(Duration::MAX), TimeLeft::longest_wait);
    let fits = |wait| longest.is_some_and(|longest| wait <= longest);
    let too_long = |wait| wait > now.max_retry_after || !fits(wait);

    Decision::Stop(match now.class {
        Class::Success => Outcome::Success,
        Class::Permanent => Outcome::PermanentFailure,
        _ if !now.safe_to_repeat => Outcome::NotIdempotent,
        _ if now.server_wait.is_some_and(too_long) => Outcome::Deferred,
        _ if !now.attempt_left => Outcome::RetryExhausted,
        _ if !now.replayable => Outcome::BodyNotReplayable,
        _ if !fits(now.backoff) => Outcome::DeadlineExceeded,
        _ if !reserve() => Outcome::BudgetExhausted,
        Class::Transient => {
            let asked = now.server_wait.map(|wait| wait.saturating_add(now.spread));
            let trimmed = asked.min(longest).unwrap_or_default();
            return Decision::RetryAfter(now.backoff.max(trimmed));
        }
    })
}

impl TimeLeft {
    /// The longest wait that leaves the next attempt enough time, or `None` if not even zero does.
    fn longest_wait(self) -> Option<Duration> {
        self.left.checked_sub(USEFUL_ATTEMPT.min(self.total / 10))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::ms;

    const RETRYABLE: Situation = Situation {
        class: Class::Transient,
        safe_to_repeat: true,
        server_wait: None,
        spread: Duration::ZERO,
        max_retry_after: ms(30_000),
        attempt_left: true,
        replayable: true,
        backoff: ms(500),
        time: None,
    };

    fn with_time(left: u64, total: u64) -> Situation {
        let (left, total) = (ms(left), ms(total));
        Situation {
            time: Some(TimeLeft { left, total }),
            ..RETRYABLE
        }
    }

    #[test]
    fn the_first_rule_that_holds_gives_the_outcome() {
        let mut now = Situation {
            class: Class::Success,
            safe_to_repeat: false,
            server_wait: Some(ms(31_000)),
            attempt_left: false,
            replayable: false,
            ..with_time(1_200, 45_000)
        };
        type Lift = fn(&mut Situation);
        let lifts: [(Outcome, Lift); 7] = [
            (Outcome::Success, |now| now.class = Class::Permanent),
            (Outcome::PermanentFailure, |now| {
                now.class = Class::Transient
            }),
            (Outcome::NotIdempotent, |now| now.safe_to_repeat = true),
            (Outcome::Deferred, |now| now.server_wait = None),
            (Outcome::RetryExhausted, |now| now.attempt_left = true),
            (Outcome::BodyNotReplayable, |now| now.replayable = true),
            (Outcome::DeadlineExceeded, |now| now.time = None),
        ];
        for (outcome, lift) in lifts {
            let decision = decide(&now, || panic!("no token is taken for {outcome}"));
            assert_eq!(decision, Decision::Stop(outcome));
            lift(&mut now);
        }
        assert_eq!(
            decide(&now, || false),
            Decision::Stop(Outcome::BudgetExhausted)
        );
        assert_eq!(decide(&now, || true), Decision::RetryAfter(ms(500)));
    }

    #[test]
    fn a_wait_must_leave_a_second_or_a_tenth_of_the_total() {
        let (retry, late) = (
            Decision::RetryAfter(ms(500)),
            Decision::Stop(Outcome::DeadlineExceeded),
        );
        assert_eq!(decide(&with_time(1_500, 45_000), || true), retry);
        assert_eq!(decide(&with_time(1_499, 45_000), || true), late);
        assert_eq!(decide(&with_time(700, 2_000), || true), retry);
        assert_eq!(decide(&with_time(699, 2_000), || true), late);
    }

    #[test]
    fn the_spread_is_trimmed_and_the_servers_wait_is_not() {
        let asked = |wait, left| {
            let server_wait = Some(ms(wait));
            let now = Situation {
                server_wait,
                spread: ms(200),
                ..with_time(left, 45_000)
            };
            decide(&now, || true)
        };
        assert_eq!(asked(2_000, 45_000), Decision::RetryAfter(ms(2_200)));
        assert_eq!(asked(2_000, 3_100), Decision::RetryAfter(ms(2_100)));
        assert_eq!(asked(2_000, 2_999), Decision::Stop(Outcome::Deferred));
        assert_eq!(asked(100, 45_000), Decision::RetryAfter(ms(500)));
        assert_eq!(asked(30_000, 45_000), Decision::RetryAfter(ms(30_200)));
        assert_eq!(asked(30_001, 45_000), Decision::Stop(Outcome::Deferred));
    }
}

//! Whether another attempt goes out, and when. These are pure functions of a [`Situation`].
//!
//! A 409 after an attempt whose answer was lost usually means that the server is still working on that key.
//! The call then keeps asking until its total timeout, without using up the default attempts. The budget
//! still pays for each retry.
//!
//! A retry can fail because the attempt before it succeeded and its answer was lost. A conditional PUT then
//! gets 412, a create 409, and a DELETE 404. So a write ends as `in_doubt` if an attempt that may have been
//! applied is followed by 404, 409, 410 or 412, or without a key by 422. For gRPC, the codes are
//! ALREADY_EXISTS, FAILED_PRECONDITION and ABORTED, and NOT_FOUND from a method that is declared
//! idempotent.

use std::time::Duration;

use crate::policy::{DEFAULT_TOTAL_TIMEOUT, fraction_of};
use crate::rt::{Instant, after};
use crate::shared::Pause;
use crate::types::{Class, Outcome};

/// An attempt with less time than this is not worth sending.
const USEFUL_ATTEMPT: Duration = Duration::from_secs(1);

/// The share of a server's wait that is added, at most, so that clients do not all return at once.
const SPREAD: f64 = 0.1;

/// Ends a call without a deadline whose origin keeps extending the shared pause.
const MAX_HOLDS: u32 = 8;

/// The shortest and the longest time between the connects of a call that waits for its server.
pub(super) const RECONNECT: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(1)];

/// Everything that bears on whether another attempt goes out.
#[derive(Clone, Copy, Debug)]
pub(super) struct Situation {
    pub(super) class: Class,
    /// An end that no rule can change: the deadline has passed, or an inner retry layer gave up.
    pub(super) ends: Option<Outcome>,
    /// Why an earlier result has ruled out further attempts.
    pub(super) halted: Option<Outcome>,
    /// The server refused the attempt unseen, and the protocol grants this call one free retry.
    pub(super) may_retry_transparently: bool,
    pub(super) safe_to_repeat: bool,
    pub(super) server_wait: Option<ServerWait>,
    pub(super) max_retry_after: Duration,
    pub(super) attempt_left: bool,
    pub(super) replayable: bool,
    pub(super) backoff: Duration,
    /// The next attempt can go to an endpoint that this call has not tried.
    pub(super) has_untried_endpoint: bool,
    /// That one is not known to be down either, so it needs no backoff.
    pub(super) has_rested_endpoint: bool,
    /// So many others of its tier have failed that it may well be down too.
    pub(super) may_share_outage: bool,
    /// Each endpoint has turned the call away for good.
    pub(super) is_barred_everywhere: bool,
    pub(super) is_circuit_open: bool,
    pub(super) is_shutting_down: bool,
    /// The next attempt costs no budget, as when none of this call has left yet.
    pub(super) is_free: bool,
    /// An outage would hold the next attempt.
    pub(super) is_held: bool,
    /// If the budget does not pay for the next attempt, it may wait for its turn in the queue.
    pub(super) may_queue: bool,
    pub(super) elapsed: Duration,
    /// `None` if the call has no deadline.
    pub(super) time: Option<TimeLeft>,
}

/// A wait that the server has named.
#[derive(Clone, Copy, Debug)]
pub(super) struct ServerWait {
    pub(super) left: Duration,
    /// Added where there is time for it.
    pub(super) spread: Duration,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct TimeLeft {
    pub(super) left: Duration,
    pub(super) total: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Decision {
    Stop(Outcome),
    RetryAfter(Duration),
    /// gRFC A6's transparent retry: at once, and counted nowhere.
    RetryTransparently,
}

/// Decides on a retry or a hedge. Where several reasons to stop hold, the first one counts.
///
/// `reserve` takes a token from the budget. It is asked last, so a token is never taken in vain.
pub(super) fn decide(now: &Situation, reserve: impl FnOnce() -> bool) -> Decision {
    Decision::Stop(match (now.class, now.ends, now.halted) {
        (Class::Success, ..) => Outcome::Success,
        (_, Some(outcome), _) => outcome,
        _ if now.is_transparent() => return Decision::RetryTransparently,
        (Class::Permanent, ..) => Outcome::PermanentFailure,
        _ if now.is_barred_everywhere => Outcome::PermanentFailure,
        (.., Some(outcome)) => outcome,
        _ if !now.safe_to_repeat => Outcome::NotIdempotent,
        _ if !now.can_afford_server_wait() => Outcome::Deferred,
        _ if !now.attempt_left => Outcome::RetryExhausted,
        _ if !now.replayable => Outcome::BodyNotReplayable,
        _ if now.is_shutting_down => Outcome::ShuttingDown,
        _ if !now.has_time_for(now.backoff) => Outcome::DeadlineExceeded,
        _ if now.is_circuit_open => Outcome::CircuitOpen,
        _ if !now.is_free && !reserve() && !now.may_queue => Outcome::BudgetExhausted,
        _ => return Decision::RetryAfter(now.backoff.max(now.spread_server_wait())),
    })
}

/// Decides how long an attempt that is due waits for a shared pause, which has held the call
/// `holds` times before. The attempt is already paid for.
pub(super) fn decide_hold(now: &Situation, holds: u32) -> Result<Duration, Outcome> {
    let is_endless = now.time.is_none() && holds >= MAX_HOLDS;
    if is_endless || !now.can_afford_server_wait() {
        return Err(Outcome::Deferred);
    }
    Ok(now.spread_server_wait())
}

/// Gives a retry at an untried endpoint its `backoff` after all, if that endpoint may be down too and
/// there is time. Otherwise a short outage of a large set would use up the attempts and the budget at once.
pub(super) fn outlast_outage(now: &mut Situation, backoff: impl FnOnce() -> Duration) {
    let backoff = now.may_share_outage.then(backoff);
    now.backoff = backoff
        .filter(|it| now.has_time_for(*it))
        .unwrap_or_default();
}

/// Adapts the situation after an outage has failed a call that has `wait_for_ready`.
///
/// Once the queue holds it, or it `has_tried_enough`, the queue sets its pace in place of the budget.
/// An attempt that `was_unsent` has cost the server nothing, so the next needs only a short backoff.
pub(super) fn wait_for_ready(now: &mut Situation, has_tried_enough: bool, was_unsent: bool) {
    now.backoff = now.backoff.min(RECONNECT[1] * u32::from(!now.is_held));
    if was_unsent && has_tried_enough && !now.is_held && !now.has_rested_endpoint {
        now.backoff = now.backoff.max(RECONNECT[0]);
    }
    now.is_free |= now.is_held || has_tried_enough || was_unsent;
    now.may_queue = !was_unsent;
}

/// Adapts the situation after a rate limit has refused a call that is paced, and may `still_wait` so long.
///
/// The pacing limits its retries in place of the budget. Once it `has_tried_enough`, they end with that time.
pub(super) fn refused(now: &mut Situation, still_wait: Duration, has_tried_enough: bool) {
    now.is_free = true;
    if has_tried_enough && now.attempt_left && now.backoff >= still_wait {
        now.halted.get_or_insert(Outcome::Deferred);
    }
}

/// Adapts the situation after the server has said that it is still working on an earlier attempt.
///
/// Once the call `has_tried_enough`, it asks less often as it grows older, and a last time before its end.
pub(super) fn await_key(now: &mut Situation, has_tried_enough: bool) {
    if has_tried_enough {
        let (wanted, longest) = (now.backoff.max(now.elapsed / 4), now.longest_wait());
        now.backoff = wanted.min(longest.unwrap_or_default()).max(RECONNECT[0]);
    }
}

/// Adapts the situation after a failed connect of a call that has gRPC's `waitForReady`.
pub(super) fn reconnect(now: &mut Situation) {
    // Without a deadline it must still end.
    now.attempt_left = now.time.is_some() || now.elapsed < DEFAULT_TOTAL_TIMEOUT;
    if !now.has_rested_endpoint {
        let longest = now.longest_wait().unwrap_or_default().min(RECONNECT[1]);
        now.backoff = now.backoff.min(longest).max(RECONNECT[0]);
    }
}

impl Situation {
    /// Not even a transparent retry goes out before the time that the server named to a hedge.
    pub(super) fn is_transparent(&self) -> bool {
        self.may_retry_transparently && self.replayable && self.is_free_to_go()
    }

    pub(super) fn is_free_to_go(&self) -> bool {
        self.ends.or(self.halted).is_none() && self.server_wait.is_none() && !self.is_shutting_down
    }

    fn can_afford_server_wait(&self) -> bool {
        self.server_wait
            .is_none_or(|wait| wait.left <= self.max_retry_after && self.has_time_for(wait.left))
    }

    /// The spread is cut to fit the deadline. The wait itself is known to fit.
    fn spread_server_wait(&self) -> Duration {
        let asked = self
            .server_wait
            .map(|wait| wait.left.saturating_add(wait.spread));
        asked.min(self.longest_wait()).unwrap_or_default()
    }

    fn has_time_for(&self, wait: Duration) -> bool {
        self.longest_wait().is_some_and(|longest| wait <= longest)
    }

    fn longest_wait(&self) -> Option<Duration> {
        self.time
            .map_or(Some(Duration::MAX), TimeLeft::longest_wait)
    }
}

impl TimeLeft {
    /// The longest wait that leaves the next attempt enough time, or `None` if not even zero does.
    pub(super) fn longest_wait(self) -> Option<Duration> {
        self.left.checked_sub(USEFUL_ATTEMPT.min(self.total / 10))
    }

    /// When the longest wait that begins `now` ends.
    pub(super) fn last_start(self, now: Instant) -> Instant {
        after(now, self.longest_wait().unwrap_or_default())
    }
}

impl ServerWait {
    /// `draw` is a uniform number from 0 up to 1.
    pub(super) fn new(pause: Pause, draw: f64, now: Instant) -> Self {
        Self {
            left: pause.left(now),
            spread: fraction_of(pause.length, SPREAD * draw),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::ms;

    const RETRYABLE: Situation = Situation {
        class: Class::Transient,
        safe_to_repeat: true,
        ends: None,
        halted: None,
        may_retry_transparently: false,
        server_wait: None,
        max_retry_after: ms(30_000),
        attempt_left: true,
        replayable: true,
        backoff: ms(500),
        has_untried_endpoint: false,
        has_rested_endpoint: false,
        may_share_outage: false,
        is_barred_everywhere: false,
        is_circuit_open: false,
        is_shutting_down: false,
        is_free: false,
        is_held: false,
        may_queue: false,
        elapsed: ms(0),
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
            server_wait: Some(ServerWait {
                left: ms(31_000),
                spread: ms(0),
            }),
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
    fn a_transparent_retry_outranks_the_limits_but_not_the_server() {
        let refused = Situation {
            may_retry_transparently: true,
            class: Class::Permanent,
            attempt_left: false,
            ..RETRYABLE
        };
        assert_eq!(decide(&refused, || false), Decision::RetryTransparently);
        let server_wait = Some(ServerWait {
            left: ms(1),
            spread: ms(0),
        });
        for now in [
            Situation {
                server_wait,
                ..refused
            },
            Situation {
                replayable: false,
                ..refused
            },
            Situation {
                halted: Some(Outcome::Deferred),
                ..refused
            },
        ] {
            assert_eq!(
                decide(&now, || true),
                Decision::Stop(Outcome::PermanentFailure)
            );
        }
        let late = Situation {
            ends: Some(Outcome::DeadlineExceeded),
            ..refused
        };
        assert_eq!(
            decide(&late, || true),
            Decision::Stop(Outcome::DeadlineExceeded)
        );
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
            let server_wait = Some(ServerWait {
                left: ms(wait),
                spread: ms(200),
            });
            let now = Situation {
                server_wait,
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

    #[test]
    fn a_call_that_waits_for_readiness_is_paced_by_the_queue_or_a_short_backoff() {
        // Whether it is held, has tried enough and was unsent. Then its backoff, and whether it needs no token.
        for (facts, expected) in [
            ((false, false, false), (0, false)),
            ((true, false, false), (0, true)),
            ((false, true, false), (0, true)),
            ((false, false, true), (0, true)),
            ((true, true, true), (0, true)),
            ((false, true, true), (50, true)),
        ] {
            let mut now = Situation {
                is_held: facts.0,
                backoff: ms(0),
                ..RETRYABLE
            };
            wait_for_ready(&mut now, facts.1, facts.2);
            assert_eq!(
                (now.backoff.as_millis(), now.is_free),
                expected,
                "{facts:?}"
            );
        }
    }
}

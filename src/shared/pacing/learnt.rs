//! What the answers to one key have shown of its limits. The tightest of them counts.
//!
//! At first, at most 256 attempts are in flight, or 8 at a fallback until one succeeds. While calls wait
//! behind those, that number doubles each second. After that, pacing does nothing unless it sees a limit in quota headers, in refusals or in
//! overload. A limit that is unused for 10 minutes is forgotten.
//!
//! | The server refuses | What you see |
//! |---|---|
//! | over 4% of the attempts | Calls slow down to about the rate that was accepted, and then speed up again little by little. |
//! | 8 calls in a row | All calls wait until a probe succeeds, or four in a row get another error. The probes are the newest call and, in turn, any other. New calls probe each second. |
//! | the same, with a `Retry-After` | Only three new calls test that wait, after 1, 3 and 7 s, or after as many eighths of a shorter wait. The latest refusal says how long it is. None does with `shared_pause`, if the quota is said to be spent, or after `x-ratelimit-global: true`. |
//! | any call beyond some number in flight, if it is slow or a pool has a few workers too many | That many stay in flight. One more tests that, at least every 30 s. |
//! | at a lower rate too | Calls speed up again, since the rate is not the cause. Beside a limit, up to half may be refused in that way. |
//! | some calls at every retry, while others pass | Calls speed up again, until a retry gets through. |
//! | one route always, and not the others | That route gets a limit of its own for an hour, and the others go on. |
//! | one call again and again, while others pass | It ends as `retry_exhausted` after the default of 4 attempts. If other calls get through at their retry, it has up to 20. |
//!
//! A learnt rate is only a guess. So a call with less than 5 s left until its deadline may go at four times
//! that rate. Until the server shows a limit, a call waits behind the first 256 for at most a sixth of its total timeout.

use std::mem;
use std::time::Duration;

use super::advertised::AdvertisedQuota;
use super::blame::{Blame, EarlierRefusals};
use super::concurrency::ConcurrencyLimit;
use super::concurrency::answer_time::AnswerTime;
use super::places::Places;
use super::queue::{Limit, PacedQueue, WaitBounds};
use super::rate::Rate;
use super::refused_routes::RefusedRoutes;
use super::started::{ADOPTED, InFlight, Started};
use crate::rt::Instant;
use crate::shared::gate::{Pick, Queue};
use crate::shared::precedence::Load;
use crate::shared::{Cause, Feedback, GivenCost};
use crate::types::{QuotaSnapshot, State, Tier};

/// What a key has learnt is forgotten when it has not been used for this long.
const FORGET_AFTER: Duration = Duration::from_secs(10 * 60);

/// Until its first success, a fallback's first wave is this many times smaller. Its calls could have waited.
const FALLBACK_SHARE: u32 = 32;

pub(super) struct Learnt {
    tier: Tier,
    in_flight: usize,
    /// How many attempts have started, and when the last one did.
    started: u64,
    last_start: Instant,
    pub(super) blame: Blame,
    advertised: AdvertisedQuota,
    rate: Rate,
    places: Places,
    pub(super) refused_routes: RefusedRoutes,
    concurrency: ConcurrencyLimit,
}

impl Learnt {
    pub(super) fn new(tier: Tier, now: Instant) -> Self {
        Self {
            tier,
            in_flight: 0,
            started: 0,
            last_start: now,
            blame: Blame::default(),
            advertised: AdvertisedQuota::default(),
            rate: Rate::new(now),
            places: Places::default(),
            refused_routes: RefusedRoutes::default(),
            concurrency: ConcurrencyLimit::default(),
        }
    }

    fn in_flight_limit(&self) -> Option<usize> {
        let limits = [
            self.rate.in_flight_limit(),
            self.concurrency.limit(),
            self.places.limit(),
        ];
        limits.into_iter().flatten().map(|most| most as usize).min()
    }

    /// Whether the next attempt would test a limit on those in flight.
    fn is_full(&self) -> bool {
        self.concurrency.is_full(self.last_start) || self.places.next_turn(self.in_flight).is_some()
    }

    pub(super) fn is_overloaded(&self) -> bool {
        self.concurrency.is_overloaded()
    }

    /// Whether answers have lately come within this `time`.
    pub(super) fn answers_within(&self, time: Duration) -> bool {
        self.concurrency
            .recent_latency()
            .is_some_and(|it| it < time.as_secs_f64())
    }

    pub(super) fn answer_time(&self) -> AnswerTime {
        self.concurrency.answer_time(self.last_start)
    }

    /// How long the server's refusals and its counts hold the next attempt.
    pub(super) fn refusal_wait(&self, now: Instant) -> Duration {
        self.least_wait(Load::of(None), now)
            .max(self.rate.next_turn(0, 1, false) - now)
    }

    /// Begins a slow start, unless it has a limit of its own for the queue that comes from elsewhere.
    pub(super) fn expect_queue(&mut self, own: &Queue, now: Instant) {
        if !self.rate.has_slow_start(own.len() > 0, now) {
            self.rate.release(self.in_flight, now);
        }
    }

    /// Gives up its rate, with the count of attempts that belongs to that, and starts over.
    pub(super) fn take_rate(&mut self, now: Instant) -> (Rate, u64) {
        (mem::replace(&mut self.rate, Rate::new(now)), self.started)
    }

    pub(super) fn give_rate(&mut self, (rate, started): (Rate, u64)) {
        (self.rate, self.started) = (rate, started.max(self.started));
    }

    /// Ends an attempt that was dropped.
    pub(super) fn abandon(&mut self, sent: Started) {
        self.forget(sent);
        self.advertised.spend();
    }

    /// Ends an attempt, and learns nothing from it.
    pub(super) fn forget(&mut self, sent: Started) {
        self.in_flight -= 1;
        if sent.ahead != ADOPTED {
            self.concurrency.end(sent.number);
        }
        self.advertised.end(sent.cost);
    }

    /// Takes on an attempt of which another gate has kept count. It is older than all of our own.
    pub(super) fn adopt(&mut self, cost: GivenCost, had_queue: bool) -> Started {
        self.in_flight += 1;
        self.advertised.start(cost, self.last_start);
        Started {
            cost,
            ahead: ADOPTED,
            had_queue,
            ..Started::default()
        }
    }
}

impl PacedQueue<Learnt> {
    /// Ends an attempt, which had this `timeout` and whose call has this `max_wait`, and learns from its `reply`.
    /// Returns whether it was refused as a test of the server's places, which says nothing of its call.
    pub(super) fn record(
        &mut self,
        mut sent: Started,
        earlier: EarlierRefusals,
        reply: &Feedback,
        timeout: Option<Duration>,
        max_wait: Duration,
        queue: &mut Queue,
    ) -> bool {
        let (now, has_queue) = (reply.ended, queue.len() > 0);
        let learnt = &mut self.limit;
        learnt.forget(sent);
        (sent.was_refused, sent.times_shed) = (earlier.has_any(), earlier.times_shed);

        learnt.blame.record(earlier, sent.is_probe, reply);
        (learnt.rate).follow(&learnt.blame, learnt.in_flight, now);
        let is_spent = (learnt.advertised).record(sent, learnt.started, reply, max_wait);
        let is_full =
            (learnt.places).record(sent, reply, learnt.in_flight, learnt.blame.last_success);
        let held = learnt.rate.in_flight_limit().map_or(0, |_| queue.len());
        let in_flight = InFlight {
            ahead: sent.ahead.into(),
            others: learnt.in_flight as f64,
            older: (learnt.in_flight as u64 + sent.number + 1).saturating_sub(learnt.started)
                as f64,
            held: held as f64,
        };
        (learnt.concurrency).record(sent, reply, timeout, in_flight, has_queue);
        match reply.cause {
            Cause::Refused if !is_spent && !is_full => {
                let is_evidence = learnt.blame.is_evidence(earlier, learnt.rate.opened);
                (learnt.rate).refused(sent, learnt.started, is_evidence, reply, max_wait);
                if !is_evidence {
                    learnt.rate.pass_turn_on(sent, learnt.started, now);
                }
            }
            _ if reply.is_accepted() || reply.is_refusal() => {
                if !has_queue && !sent.had_queue && !learnt.advertised.share.is_joining {
                    learnt.rate.end_slow_start();
                }
                learnt
                    .rate
                    .accepted(sent, learnt.started, learnt.in_flight, reply);
            }
            _ => learnt.rate.failed(reply),
        }
        self.announce(
            if has_queue {
                self.limit.refusal_wait(now)
            } else {
                Duration::ZERO
            },
            queue,
        );
        self.report(now);
        is_full
    }
}

impl Limit for Learnt {
    type Permit = Started;

    const IS_INFERRED: bool = true;

    fn next_turn(&self, is_urgent: bool, cost: GivenCost) -> Option<Instant> {
        let by_load = self.concurrency.next_turn(is_urgent, self.last_start);
        let allowed = self.advertised.next_turn(
            is_urgent,
            cost,
            self.in_flight,
            self.started,
            self.last_start,
        );
        let is_untested = self.tier == Tier::Fallback && self.blame.last_success.is_none();
        let parts = if is_untested { FALLBACK_SHARE } else { 1 };
        let parts = parts.saturating_mul(self.advertised.share.at_once());
        let by_rate = self.rate.next_turn(self.in_flight, parts, is_urgent);
        let by_places = self.places.next_turn(self.in_flight);
        Some(by_rate).max(allowed).max(by_load).max(by_places)
    }

    fn precaution_since(&self) -> Option<Instant> {
        let since = self.rate.first_wave_since()?;
        (self.concurrency.limit().is_none() && self.advertised.remaining().is_none())
            .then_some(since)
    }

    fn least_wait(&self, _: Load, now: Instant) -> Duration {
        self.advertised
            .least_wait(now)
            .max(self.rate.least_wait(now))
    }

    fn pick(&self) -> Pick {
        match self.rate.pick(self.started) {
            // A test of the limit mostly fails, so a call that has failed is spared it.
            Pick::First => Pick::newest_if(self.is_full() || self.answer_time().has_just_run_out),
            other => other,
        }
    }

    fn asked(&mut self, call: &WaitBounds, others: usize, now: Instant) {
        self.advertised.share = call.share;
        self.rate.asked(call.is_new, others, self.in_flight, now);
    }

    fn start(&mut self, cost: GivenCost, now: Instant) -> Started {
        self.advertised.start(cost, now);
        let mut sent = Started {
            cost,
            number: self.started,
            ahead: self.in_flight.try_into().unwrap_or(u32::MAX),
            ..Started::default()
        };
        self.concurrency.start(sent.number, sent.ahead.into(), now);
        if self.places.start(sent, now) {
            self.rate.release(self.in_flight, now);
        }
        self.rate.start(&mut sent, now - self.last_start, now);
        (self.started, self.last_start) = (sent.number + 1, now);
        self.in_flight += 1;
        sent
    }

    fn state(&self, now: Instant) -> (State, &'static str) {
        let (spent, limited) = (State::QuotaSpent, State::QuotaLimited);
        match &self.rate {
            _ if self.advertised.is_spent(now) => (spent, "the server says that nothing remains"),
            rate if rate.is_closed() => (spent, "the server has refused a run of attempts"),
            _ if self.places.limit().is_some() => {
                (limited, "the server has refused more at a time")
            }
            rate if rate.limit().is_some() => (limited, "the server has refused a higher rate"),
            _ if self.is_overloaded() => (limited, "the server is overloaded"),
            _ => (State::QuotaAvailable, "the server accepts all that is sent"),
        }
    }

    fn describe(&self, snapshot: &mut QuotaSnapshot) {
        (snapshot.rate, snapshot.max_in_flight) = (self.rate.limit(), self.in_flight_limit());
        (snapshot.remaining, snapshot.in_flight) = (self.advertised.remaining(), self.in_flight);
    }

    fn is_idle(&self, is_room_needed: bool, now: Instant) -> bool {
        let is_old = now - self.last_start >= FORGET_AFTER;
        (is_old || is_room_needed) && self.next_turn(false, None).is_some_and(|turn| turn <= now)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::shared::changes::Reporter;
    use crate::testing::{ms, secs};

    /// The limits of one key, and a clock.
    struct Bench {
        paced: PacedQueue<Learnt>,
        /// Those of the calls that it sends.
        earlier: EarlierRefusals,
        now: Instant,
    }

    impl Bench {
        fn new() -> Self {
            let (reporter, now) = (
                Reporter::new(&Arc::default(), "a", State::QuotaAvailable),
                Instant::now(),
            );
            Self {
                paced: PacedQueue::new((Learnt::new(Tier::Primary, now), reporter)),
                earlier: EarlierRefusals::default(),
                now,
            }
        }

        /// Starts so many attempts at the next turn. They all end with this `cause`, `after` a time.
        fn send(&mut self, count: usize, cause: Cause, after: Duration) {
            let started = self
                .now
                .max(self.paced.limit.next_turn(false, None).unwrap());
            let attempts: Vec<_> = (0..count)
                .map(|_| self.paced.limit.start(None, started))
                .collect();
            self.now = started + after;
            let reply = Feedback::new(cause, started, self.now);
            attempts.into_iter().for_each(|it| self.end(it, &reply));
        }

        fn end(&mut self, attempt: Started, reply: &Feedback) {
            let (timeout, max_wait, queue) = (Some(secs(1)), secs(60), &mut Queue::default());
            (self.paced).record(attempt, self.earlier, reply, timeout, max_wait, queue);
        }
    }

    #[test]
    fn the_rate_falls_to_about_what_is_accepted_and_grows_again() {
        let mut bench = Bench::new();
        // 100 a second, of which every fourth is refused. The second round confirms the first.
        for number in 0..55 {
            let cause = if number % 4 == 0 {
                Cause::Refused
            } else {
                Cause::Success
            };
            bench.send(1, cause, ms(10));
        }
        let cut = bench.paced.limit.rate.limit().unwrap();
        assert!((60.0..80.0).contains(&cut), "{cut}");
        (0..1_000).for_each(|_| bench.send(1, Cause::Success, ms(1)));
        assert!(bench.paced.limit.rate.limit().unwrap() > 100.0);
    }

    #[test]
    fn cuts_that_only_lower_what_is_accepted_are_undone() {
        let mut bench = Bench::new();
        for number in 0..2_000 {
            let cause = if number % 4 == 0 {
                Cause::Refused
            } else {
                Cause::Success
            };
            bench.send(1, cause, ms(10));
            assert!(
                bench
                    .paced
                    .limit
                    .rate
                    .limit()
                    .is_none_or(|rate| rate > 35.0)
            );
        }
    }

    #[test]
    fn a_run_of_refusals_closes_the_gate_until_a_probe_passes() {
        let mut bench = Bench::new();
        bench.send(7, Cause::Refused, ms(10));
        assert!(!bench.paced.limit.rate.is_closed());
        bench.send(1, Cause::Refused, ms(10));
        assert_eq!(
            bench.paced.limit.next_turn(false, None),
            Some(bench.now + ms(100))
        );
        bench.send(1, Cause::Refused, ms(10));
        assert!(bench.paced.limit.rate.is_closed());
        bench.send(1, Cause::Success, ms(10));
        assert!(!bench.paced.limit.rate.is_closed());
    }

    #[test]
    fn the_probe_of_an_earlier_closing_opens_no_gate() {
        let mut bench = Bench::new();
        bench.send(8, Cause::Refused, ms(10));
        let (started, slow) = (bench.now, bench.paced.limit.start(None, bench.now));
        bench.send(1, Cause::Success, ms(10));
        bench.send(8, Cause::Refused, ms(10));
        bench.end(slow, &Feedback::new(Cause::Success, started, bench.now));
        assert!(bench.paced.limit.rate.is_closed());
    }

    #[test]
    fn errors_open_the_gate_only_four_in_a_row_but_delay_no_probe() {
        let mut bench = Bench::new();
        bench.send(8, Cause::Refused, ms(10));
        for _ in 0..3 {
            bench.send(1, Cause::Error, ms(10));
            assert!(bench.paced.limit.rate.is_closed());
            assert!(bench.paced.limit.next_turn(false, None) <= Some(bench.now));
        }
        bench.send(1, Cause::Rejected, ms(10));
        assert!(!bench.paced.limit.rate.is_closed());
    }

    #[test]
    fn timeouts_limit_the_concurrency_only_in_a_long_run_and_only_while_calls_need_that() {
        let mut bench = Bench::new();
        bench.send(31, Cause::TimedOut, secs(1));
        assert_eq!(bench.paced.limit.concurrency.limit(), None);
        bench.send(21, Cause::TimedOut, secs(1));
        assert_eq!(bench.paced.limit.concurrency.limit(), Some(10.0));
        bench.send(1, Cause::Success, secs(9));
        assert!(bench.paced.limit.is_overloaded());
        bench.send(1, Cause::Success, secs(1));
        assert!(!bench.paced.limit.is_overloaded());
    }

    #[test]
    fn a_quick_error_ends_a_run_of_timeouts_but_shows_no_latency() {
        let mut bench = Bench::new();
        bench.send(31, Cause::TimedOut, secs(1));
        bench.send(1, Cause::Rejected, ms(1));
        bench.send(31, Cause::TimedOut, secs(1));
        let learnt = &bench.paced.limit;
        assert!(!learnt.is_overloaded() && !learnt.answers_within(secs(1)));
    }

    #[test]
    fn shedding_limits_the_concurrency_only_near_the_level_that_was_served() {
        for (in_flight, is_limited) in [(20, true), (5, false)] {
            let mut bench = Bench::new();
            bench.send(20, Cause::Success, ms(10));
            let now = bench.now;
            (0..in_flight).for_each(|_| _ = bench.paced.limit.start(None, now));
            bench.send(3, Cause::Shed, ms(1));
            assert_eq!(bench.paced.limit.is_overloaded(), is_limited);
        }
    }
}

//! An adaptive limit on attempts in flight. It grows with each answer, and overload lowers it (AIMD).
//!
//! Timeouts and 503s have other causes too, such as a route that hangs, and holding calls back would
//! then only lose more of them. So each counts only with further signs of load.
//!
//! | What happens | The limit on attempts in flight |
//! |---|---|
//! | Answers grow slow, and more attempts are in flight or about to go than are answered within their timeout. | is set to half of the latter |
//! | Answers grow slow, and then most attempts time out. Or 32 do that were sent after any that was answered. | is halved, at most once in a round trip; while nothing is answered, one call a second tests it |
//! | 503s, 529s or UNAVAILABLEs show that the server is [full](shedding). | falls to the number that run |
//! | Answers come well within the timeout, are [as slow at any load](plateau), a test is not shed, or no attempt ends for two timeouts. | grows |
//! | No call has waited for it for 10 s. | is lifted |
//!
//! An attempt counts toward it only as long as the timeout that has set it. After 503s, that is four times
//! a quick answer's time, and at least 1 s. So the calls of a slow route do not fill it, unless the server
//! sheds at ever fewer of the others. Then they have its places, and count until one more is served beside them.
//!
//! Under this limit, a queued call needs [more time](answer_time) for its answer. No
//! endpoint is ejected for a timeout or a 503 meanwhile, since its share of the calls would overload the
//! others, unless it sheds with far less than that share. Nor do those 503s open a circuit.

mod ages;
pub(super) mod answer_time;
mod plateau;
mod shedding;
mod throughput;

use std::mem;
use std::time::Duration;

use self::ages::Ages;
use self::answer_time::{AnswerTime, Drops};
use self::plateau::Plateau;
use self::shedding::{CALM, SMALLEST, Shedding, Sign, WEIGHT};
use self::throughput::Throughput;
use super::rate::PROBE_PATIENCE;
use super::started::{InFlight, Started};
use crate::rt::{Instant, after, earlier};
use crate::shared::{Cause, Feedback};

/// A queued call needs this many times the usual latency.
const MARGIN: f64 = 1.25;
/// This running share of timeouts is overload, if the answers have grown slow. 8 in a row reach it.
const TIMEOUT_SHARE: f64 = 0.65;
/// This many in a row are overload in any case.
const SILENT_TIMEOUTS: u32 = 32;

#[derive(Default)]
pub(super) struct ConcurrencyLimit {
    limit: Option<f64>,
    shedding: Shedding,
    ages: Ages,
    /// The timeout that has last lowered it.
    timeout: Duration,
    /// When it was last halved. The timeouts of earlier attempts are of the old limit.
    halved: Option<Instant>,
    /// When it doubles, unless a result shows the load before then.
    doubles: Option<Instant>,
    /// When the limit is lifted, unless a call has to wait for it.
    ends: Option<Instant>,
    /// In seconds.
    latency: Option<LatencyEstimate>,
    throughput: Throughput,
    plateau: Plateau,
    /// How long the last attempt had run that has met its call's deadline.
    ran_out_after: Option<Duration>,
    has_just_run_out: bool,
    drops: Drops,
    /// The latest start of any attempt that was answered, and how many of those since have timed out.
    last_answered: Option<Instant>,
    timeouts_in_a_row: u32,
    timeout_share: f64,
    /// How many attempts were ahead of the last one that was answered.
    last_ahead: f64,
    /// The most attempts that were lately in flight beside one that was answered quickly. After an outage, the limit returns there at once.
    served_quickly: f64,
}

#[derive(Clone, Copy)]
struct LatencyEstimate {
    recent: f64,
    /// The least that `recent` has been, which is the time without a queue at the server.
    unloaded: f64,
    /// How far a single answer lately differs from `recent`.
    deviation: f64,
}

impl LatencyEstimate {
    /// The first answers may have met a queue already. So it is enough to get a third of the way to the `timeout`.
    fn has_grown(self, timeout: Option<Duration>) -> bool {
        self.recent >= 3.0 * self.unloaded
            || self.recent - self.unloaded >= self.spare(timeout) / 3.0
    }

    /// How much longer an answer may take than it does without a queue.
    fn spare(self, timeout: Option<Duration>) -> f64 {
        let spare = timeout.map_or(f64::INFINITY, |it| it.as_secs_f64() - self.unloaded);
        spare.max(f64::MIN_POSITIVE)
    }

    /// The time within which most answers come, if they slow down by this `growth`.
    fn with_margin(self, growth: f64) -> f64 {
        MARGIN * self.recent * growth + 2.0 * self.deviation
    }
}

impl ConcurrencyLimit {
    pub(super) fn limit(&self) -> Option<f64> {
        self.limit
    }

    /// In seconds.
    pub(super) fn recent_latency(&self) -> Option<f64> {
        Some(self.latency?.recent)
    }

    pub(super) fn is_overloaded(&self) -> bool {
        self.limit.is_some() && !self.shedding.is_disproved()
    }

    fn is_from_timeouts(&self) -> bool {
        self.limit.is_some() && self.shedding.next_test().is_none()
    }

    /// An attempt that runs longer than this is of a slow route, and waits in no queue.
    fn lifetime(&self) -> Duration {
        match self.latency {
            _ if self.is_from_timeouts() => self.timeout,
            Some(it) if 4.0 * it.unloaded <= 1.0 => Duration::from_secs(1),
            Some(it) => Duration::from_secs_f64(4.0 * it.unloaded),
            None => Duration::MAX,
        }
    }

    /// Those of so many attempts `in_flight` that are not of a slow route.
    fn young(&self, in_flight: f64, now: Instant) -> f64 {
        in_flight - self.ages.older_than(self.lifetime(), now) as f64
    }

    /// Those that count toward the limit.
    fn counted(&self, in_flight: f64, now: Instant) -> f64 {
        match self.shedding.counts_slow {
            true => in_flight,
            false => self.young(in_flight, now),
        }
    }

    /// Until when the limit is reached, unless an attempt ends.
    fn full_until(&self, is_urgent: bool) -> Option<Instant> {
        self.ages
            .reach_until(self.limit? as usize, self.counts_for(is_urgent))
    }

    /// Whether only a test can follow the attempt that had its `last_start` then, until one ends or grows old.
    pub(super) fn is_full(&self, last_start: Instant) -> bool {
        self.shedding.has_step_at(last_start) || self.full_until(false) > Some(last_start)
    }

    /// `None` if an attempt may start now. If the server has gone silent, one a second finds out that it is back.
    pub(super) fn next_turn(&self, is_urgent: bool, last_start: Instant) -> Option<Instant> {
        let until = self.full_until(is_urgent)?;
        let probe = self.is_silent().then(|| after(last_start, PROBE_PATIENCE));
        earlier(Some(until), self.shedding.next_test().or(probe))
    }

    /// How long an attempt counts toward the limit. The 503s may be those of bad calls, so a call that
    /// `is_urgent` does not wait for slow attempts.
    fn counts_for(&self, is_urgent: bool) -> Duration {
        match self.shedding.counts_slow && !is_urgent {
            true => Duration::MAX,
            false => self.lifetime(),
        }
    }

    /// The attempt of this `number` starts, with so many `others` in flight.
    pub(super) fn start(&mut self, number: u64, others: f64, now: Instant) {
        self.ages.start(number, self.lifetime().min(CALM), now);
        if self.limit.is_some() {
            self.test(others, now);
        }
    }

    /// The attempt of this `number` ends.
    pub(super) fn end(&mut self, number: u64) {
        self.ages.end(number);
    }

    /// Raises a limit that one more attempt fills, if no result has shown the load for a while or a test is due.
    fn test(&mut self, others: f64, now: Instant) {
        let (counted, young) = (self.counted(others, now), self.young(others, now));
        let is_calm = self.doubles.is_some_and(|time| time <= now) && self.is_from_timeouts();
        let Some(limit) = self.limit.as_mut().filter(|it| counted + 2.0 > **it) else {
            return;
        };
        if is_calm {
            (*limit, self.doubles) = (2.0 * *limit, Some(after(now, PROBE_PATIENCE)));
        }
        self.shedding.test(limit, counted, young, now);
    }

    /// Whether nothing has been answered since a long run of timeouts.
    fn is_silent(&self) -> bool {
        self.timeouts_in_a_row >= SILENT_TIMEOUTS
    }

    /// How long an answer takes, with a margin.
    pub(super) fn answer_time(&self, last_start: Instant) -> AnswerTime {
        let known_until = || self.throughput.last.map(|it| after(it, self.lifetime()));
        let seconds = match (self.latency, self.limit, self.ran_out_after) {
            // Unless the server sheds, it grows with the attempts ahead. If no answer has come for long before the `last_start`,
            // it is the time without a queue. With more, no quick call would ever show that the overload is over.
            (Some(it), Some(limit), _) => {
                let most = if self.is_from_timeouts() { 2.0 } else { 1.0 };
                let growth = (limit / (self.last_ahead + 1.0)).clamp(1.0, most);
                match Some(last_start) < known_until() {
                    true => [it.with_margin(growth), 0.0],
                    false => [MARGIN * it.unloaded * growth, 0.0],
                }
            }
            (Some(it), None, Some(_)) => [it.with_margin(1.0); 2],
            (None, _, Some(too_short)) => [2.0, 1.0].map(|it| it * too_short.as_secs_f64()),
            _ => [0.0; 2],
        };
        let [needed, least_total] =
            seconds.map(|it| Duration::try_from_secs_f64(it).unwrap_or_default());
        AnswerTime {
            needed,
            least_total,
            has_just_run_out: self.has_just_run_out || self.drops.are_many(),
        }
    }

    /// Records the `reply` to the attempt that was `sent` with this `timeout`.
    pub(super) fn record(
        &mut self,
        sent: Started,
        reply: &Feedback,
        timeout: Option<Duration>,
        in_flight: InFlight,
        has_queue: bool,
    ) {
        let others = in_flight.others;
        let (now, counted) = (reply.ended, self.counted(others, reply.ended));
        if has_queue && self.limit.is_some_and(|limit| counted + 2.0 > limit) {
            self.ends = Some(after(now, CALM));
        }
        let is_over =
            |_: &mut _| Some(now) >= self.ends || !has_queue && self.shedding.is_disproved();
        if self.limit.take_if(is_over).is_some() {
            self.shedding.end_limit();
        }
        self.has_just_run_out = reply.cause == Cause::DeadlinePassed;
        (self.drops).add(sent.was_mostly_queued && reply.cause == Cause::Cancelled);
        let is_of_slow_route =
            reply.is_accepted() && self.limit.is_some() && reply.latency > self.lifetime();
        // An error may take next to no time, so that any success would seem slow.
        let is_quick_error = reply.is_accepted()
            && reply.cause != Cause::Success
            && (self.latency).is_none_or(|it| reply.latency.as_secs_f64() < it.unloaded);
        match reply.cause {
            // Its time says nothing of the load.
            _ if is_of_slow_route => {}
            _ if is_quick_error => self.timeouts_in_a_row = 0,
            _ if reply.is_accepted() => {
                self.last_ahead = in_flight.ahead;
                self.shedding.answered(in_flight, counted);
                if self.shedding.excuses_slow(in_flight, reply.started) {
                    let slow = others - self.young(others, now);
                    self.limit = self.limit.map(|it| (it - slow).max(SMALLEST));
                }
                self.answered(reply, timeout, counted);
                self.find_plateau(reply, timeout);
                self.foresee_timeouts(reply, timeout, in_flight);
            }
            Cause::Shed => self.shed(sent, in_flight, reply),
            _ if reply.is_late() => self.timed_out(reply, timeout, in_flight),
            _ => {}
        }
        // If only slow calls are left, no result shows that the overload is over.
        if self.is_from_timeouts() && !is_of_slow_route {
            self.doubles = Some(after(now, self.timeout.saturating_mul(2)));
        }
    }

    fn answered(&mut self, reply: &Feedback, timeout: Option<Duration>, others: f64) {
        let took = reply.latency.as_secs_f64();
        let latency = self.latency.get_or_insert(LatencyEstimate {
            recent: took,
            unloaded: took,
            deviation: 0.0,
        });
        latency.deviation += WEIGHT * ((took - latency.recent).abs() - latency.deviation);
        latency.recent += WEIGHT * (took - latency.recent);
        // What is slow with next to nothing in flight is not slow because of us.
        if others < SMALLEST {
            latency.unloaded += WEIGHT * (took - latency.unloaded);
        }
        latency.unloaded = latency.unloaded.min(latency.recent);
        self.last_answered = self.last_answered.max(Some(reply.started));
        let was_silent = mem::take(&mut self.timeouts_in_a_row) >= SILENT_TIMEOUTS;
        self.timeout_share *= 1.0 - WEIGHT;
        if took <= 2.0 * latency.unloaded {
            // While attempts time out, the others may be stuck and not served at all.
            let served =
                (others.min(self.last_ahead) + 1.0) * f64::from(self.timeout_share < WEIGHT);
            self.served_quickly = (self.served_quickly - WEIGHT).max(served);
            if let Some(limit) = self.limit.as_mut().filter(|_| was_silent) {
                *limit = limit.max(self.served_quickly).max(others + SMALLEST);
            }
        }

        // It doubles in a round trip, and grows ever less up to halfway to the timeout.
        let is_used = |limit: &&mut f64| **limit < 2.0 * (others + 2.0);
        let Some(limit) = self.limit.as_mut().filter(is_used) else {
            return;
        };
        let room = 1.0 - 2.0 * (took - latency.unloaded) / latency.spare(timeout);
        *limit += self.shedding.take_growth(reply.ended) * room.clamp(0.0, 1.0);
    }

    /// Takes a latency that the load does not change for the unloaded one. That shows only in attempts which no
    /// limit has held, since other clients take the places that a limit leaves.
    fn find_plateau(&mut self, reply: &Feedback, timeout: Option<Duration>) {
        let took = reply.latency.as_secs_f64();
        if (self.limit.is_none() || Some(reply.started) < self.halved)
            && let Some(load) = self.plateau.add(self.last_ahead + 1.0, took)
            && let Some(latency) = self.latency.as_mut().filter(|it| it.has_grown(timeout))
        {
            latency.unloaded = latency.recent;
            self.limit = self.limit.map(|it| it.max(load));
        }
    }

    /// By Little's law, a new attempt will time out if more are in flight than are answered within its timeout.
    /// Those that slow start has `held` count too, since they are about to go. Without any, one measurement is
    /// enough only if its answers came as those of a queue do. A pause or uneven answers make it too low.
    fn foresee_timeouts(
        &mut self,
        reply: &Feedback,
        timeout: Option<Duration>,
        in_flight: InFlight,
    ) {
        let InFlight { others, held, .. } = in_flight;
        let span = timeout.unwrap_or(Duration::MAX);
        let timeout = span.as_secs_f64();
        self.throughput.has_overtaken |= Some(reply.started) < self.last_answered;
        let Some((rate, is_steady)) = self.throughput.add(reply, timeout) else {
            return;
        };
        // Attempts that this one has overtaken, such as long polls, are no queue.
        let in_time = timeout * rate.max((self.last_ahead + 1.0) / reply.latency.as_secs_f64());
        let is_behind =
            others + held > in_time && self.latency.is_some_and(|it| it.has_grown(Some(span)));
        if (mem::replace(&mut self.throughput.was_behind, is_behind) || is_steady || held > 0.0)
            && is_behind
            && self.limit.is_none()
        {
            (self.halved, self.timeout) = (Some(reply.ended), span);
            self.lower(in_time / 2.0, reply.ended);
        }
    }

    /// A queue at the server shows first in answers that grow slow. A hang does not.
    fn timed_out(&mut self, reply: &Feedback, timeout: Option<Duration>, in_flight: InFlight) {
        let waited = reply.latency.as_secs_f64();
        self.shedding.timed_out();
        self.plateau = Plateau::default();
        if reply.cause == Cause::DeadlinePassed {
            self.ran_out_after = Some(reply.latency);
        }
        // One that has spent much of its time in our queue may have timed out at a good limit.
        let had_its_time = timeout.is_none_or(|timeout| waited >= 0.75 * timeout.as_secs_f64());
        // A deadline that is too short for any answer says nothing of the server.
        if self
            .latency
            .map_or(!had_its_time, |it| waited <= it.unloaded)
        {
            return;
        }
        let is_overtaken = Some(reply.started) < self.last_answered;
        self.timeouts_in_a_row = (self.timeouts_in_a_row).saturating_add((!is_overtaken).into());
        if had_its_time {
            self.timeout_share += WEIGHT * (1.0 - self.timeout_share);
        }
        // Once overloaded, one replica may answer quickly while another times out.
        let is_known = self.is_from_timeouts();
        let has_slowed = (self.latency)
            .is_some_and(|it| (is_known || it.recent >= 0.7 * waited) && it.has_grown(timeout));
        let share = TIMEOUT_SHARE * if is_known { 0.5 } else { 1.0 };
        let is_overload = (has_slowed && self.timeout_share >= share) || self.is_silent();
        if is_overload && Some(reply.started) >= self.halved {
            self.shedding.end_limit();
            self.halved = Some(reply.ended);
            self.timeout = timeout.unwrap_or_default().max(reply.latency);
            // By the first timeouts, far more may be in flight than the server answers in time.
            let first = if has_slowed {
                self.last_ahead
            } else {
                in_flight.others
            };
            let limit = self.limit.unwrap_or(first).min(in_flight.most() + 1.0);
            self.lower(limit / 2.0, reply.ended);
        }
    }

    /// If the server was full with the others, each 503 takes one place away. That reaches their
    /// level in a round trip, where halving would leave the server half idle.
    fn shed(&mut self, sent: Started, mut in_flight: InFlight, reply: &Feedback) {
        let now = reply.ended;
        // Before the first answer, those ahead that have ended were shed too.
        if self.latency.is_none() {
            in_flight.ahead = 0.0;
        }
        let young = self.young(in_flight.most(), now);
        let full_with = match self.shedding.shed(sent, in_flight, young, now) {
            Sign::Noise => return,
            Sign::Down => return self.limit = Some(SMALLEST),
            Sign::Full(young) => young,
        };
        let has_slow = young < in_flight.most() && !self.is_from_timeouts();
        if has_slow && self.shedding.finds_slow(young) {
            self.limit = None;
        }
        let is_new = self.limit.is_none();
        let limit = self.lower(self.counted(in_flight.others, now), now);
        self.shedding.lowered(limit, full_with, is_new, reply);
    }

    fn lower(&mut self, limit: f64, now: Instant) -> f64 {
        let limit = self.limit.unwrap_or(limit).min(limit).max(SMALLEST);
        (self.limit, self.ends) = (Some(limit), Some(after(now, CALM)));
        limit
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;
    use crate::testing::{ms, secs};

    /// Records the `reply` to an attempt with a timeout of 1 s.
    fn record(
        limit: &mut ConcurrencyLimit,
        reply: &Feedback,
        [ahead, others]: [f64; 2],
        has_queue: bool,
    ) {
        let in_flight = InFlight {
            ahead,
            others,
            ..InFlight::default()
        };
        limit.record(
            Started::default(),
            reply,
            Some(secs(1)),
            in_flight,
            has_queue,
        );
    }

    /// A limit whose attempts run beside 99 others.
    struct Bench(ConcurrencyLimit, Instant);

    impl Bench {
        /// After answers that take 50 ms.
        fn new() -> Self {
            let mut bench = Self(ConcurrencyLimit::default(), Instant::now());
            bench.end(8, Cause::Success, 50);
            bench
        }

        /// So many attempts end together with this `cause`, after so many milliseconds. Returns the limit.
        fn end(&mut self, count: u32, cause: Cause, took: u64) -> Option<f64> {
            let reply = Feedback::new(cause, self.1, self.1 + ms(took));
            (0..count).for_each(|_| record(&mut self.0, &reply, [99.0; 2], true));
            self.1 = reply.ended;
            self.0.limit()
        }
    }

    #[test]
    fn timeouts_halve_it_only_after_answers_have_grown_nearly_as_slow() {
        for (took, limit) in [(50, None), (300, None), (900, Some(49.5))] {
            let mut bench = Bench::new();
            bench.end(30, Cause::Success, took);
            assert_eq!(bench.end(10, Cause::TimedOut, 1_000), limit, "{took}");
        }
    }

    #[test]
    fn the_last_timeouts_of_a_burst_halve_the_load_that_they_have_met() {
        let mut bench = Bench::new();
        bench.end(30, Cause::Success, 900);
        let reply = Feedback::new(Cause::TimedOut, bench.1, bench.1 + secs(1));
        for others in (0..9).rev() {
            record(&mut bench.0, &reply, [99.0, others.into()], true);
        }
        assert_eq!(bench.0.limit(), Some(49.5));
    }

    #[test]
    fn timeouts_are_no_silence_if_a_later_attempt_was_answered() {
        let mut bench = Bench::new();
        let hanging = Feedback::new(Cause::TimedOut, bench.1, bench.1 + secs(1));
        (0..2).for_each(|_| _ = bench.end(1, Cause::Success, 50));
        (0..99).for_each(|_| record(&mut bench.0, &hanging, [99.0; 2], true));
        assert_eq!(bench.0.limit(), None);
    }

    #[test]
    fn it_grows_ever_less_as_answers_get_halfway_to_the_timeout() {
        let growth = [50, 288, 525].map(|took| {
            let mut bench = Bench::new();
            let before = bench.end(32, Cause::TimedOut, 1_000).unwrap();
            bench.0.timeouts_in_a_row = 0;
            (10.0 * (bench.end(1, Cause::Success, took).unwrap() - before)).round()
        });
        assert_eq!(growth, [10.0, 5.0, 0.0]);
    }

    /// Attempts start 10 ms apart for 4 s, beside so many `long_polls`, and take as many milliseconds
    /// as their number says. Returns the first limit, and the latency by then.
    fn first_limit(long_polls: f64, took: impl Fn(u64) -> u64) -> Option<(f64, u64)> {
        let (mut limit, zero) = (ConcurrencyLimit::default(), Instant::now());
        let spans: Vec<_> = (0..400).map(|it| 10 * it..10 * it + took(it)).collect();
        let running = |at| {
            let is_running = |it: &&Range<u64>| it.start < at && at < it.end;
            long_polls + spans.iter().filter(is_running).count() as f64
        };
        spans.iter().find_map(|span| {
            let reply = Feedback::new(Cause::Success, zero + ms(span.start), zero + ms(span.end));
            record(
                &mut limit,
                &reply,
                [span.start, span.end].map(running),
                false,
            );
            Some((limit.limit()?, span.end - span.start))
        })
    }

    #[test]
    fn a_queue_at_the_server_sets_it_before_any_timeout() {
        // The server takes 50 a second.
        let (limit, latency) = first_limit(0.0, |number| 20 + 10 * number).unwrap();
        assert!((24.0..27.0).contains(&limit), "{limit}");
        assert!(latency < 750, "{latency}");
    }

    #[test]
    fn it_does_so_too_if_the_first_answers_have_met_a_queue() {
        let (_, latency) = first_limit(0.0, |number| 350 + 6 * number).unwrap();
        assert!(latency < 1_000, "{latency}");
    }

    #[test]
    fn answers_that_become_slow_all_at_once_do_not_set_it() {
        for (long_polls, slow) in [(0.0, 300), (0.0, 900), (500.0, 300)] {
            let took = |number| if number < 100 { 20 } else { slow };
            assert_eq!(first_limit(long_polls, took), None, "{long_polls} {slow}");
        }
    }

    #[test]
    fn the_time_to_answer_is_that_without_a_queue_when_attempts_start_and_none_is_answered() {
        let mut bench = Bench::new();
        bench.end(30, Cause::Success, 900);
        let answered = bench.1;
        bench.end(10, Cause::TimedOut, 1_000);
        assert!(bench.0.answer_time(answered).needed > ms(900));
        assert!((ms(50)..ms(100)).contains(&bench.0.answer_time(answered + secs(1)).needed));
    }

    #[test]
    fn slow_answers_among_quick_ones_do_not_make_every_queued_call_hopeless() {
        let mut bench = Bench::new();
        bench.end(1, Cause::DeadlinePassed, 2_000);
        bench.end(1, Cause::Success, 8_000);
        let time = bench.0.answer_time(bench.1);
        assert_eq!(time.of_call(secs(2)), Duration::ZERO);
        assert!(time.of_call(secs(20)) > secs(2));
    }

    #[test]
    fn it_takes_three_503s_to_set_it() {
        let mut bench = Bench::new();
        assert_eq!(
            [(); 3].map(|()| bench.end(1, Cause::Shed, 1)),
            [None, None, Some(99.0)]
        );
    }

    #[test]
    fn after_an_outage_it_returns_at_once_to_what_was_served_quickly() {
        let mut bench = Bench::new();
        (0..5).for_each(|_| _ = bench.end(32, Cause::TimedOut, 1_000));
        assert!(bench.0.limit() < Some(4.0));
        let reply = Feedback::new(Cause::Success, bench.1, bench.1 + ms(50));
        record(&mut bench.0, &reply, [0.0; 2], true);
        assert!(bench.0.limit() > Some(95.0));
    }

    #[test]
    fn it_is_lifted_when_calls_wait_only_for_something_else() {
        let mut bench = Bench::new();
        bench.end(3, Cause::Shed, 1);
        let reply = Feedback::new(Cause::Success, bench.1 + CALM, bench.1 + CALM);
        record(&mut bench.0, &reply, [0.0; 2], true);
        assert_eq!(bench.0.limit(), None);
    }

    #[test]
    fn a_server_that_has_become_slower_without_any_load_is_not_overloaded() {
        let mut bench = Bench::new();
        let alone = Feedback::new(Cause::Success, bench.1, bench.1 + ms(900));
        (0..30).for_each(|_| record(&mut bench.0, &alone, [0.0; 2], false));
        assert_eq!(bench.end(10, Cause::TimedOut, 1_000), None);
    }
}

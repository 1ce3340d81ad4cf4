//! An adaptive limit on attempts in flight. It grows with each answer, and overload lowers it (AIMD).
//!
//! Timeouts and 503s have other causes too, such as a route that hangs, and holding calls back would
//! then only lose more of them. So each counts only with further signs of load.
//!
//! | What happens | The limit on attempts in flight |
//! |---|---|
//! | Answers grow slow, and more attempts are in flight or about to go than are answered within their timeout. | is set to half of the latter |
//! | Answers grow slow, and then most attempts time out. Or 32 in a row do. | is halved, at most once in a round trip; while nothing is answered, one call a second tests it |
//! | Several 503s, 529s or UNAVAILABLEs come while as many attempts run as the server has ever served. | falls to that number |
//! | Answers come well within the timeout, a second passes without such a 503, or no attempt ends for two timeouts. | grows |
//! | No call has waited for it for 10 s. | is lifted |
//!
//! An attempt counts toward it only as long as the timeout that has set it. After 503s, that is four times
//! a quick answer's time, and at least 1 s. So the calls of a slow route do not fill it, unless the server
//! sheds at ever fewer of the others. Then they have its places, and count until they end.
//!
//! Under this limit, a queued call needs [more time](super::answer_time) for its answer. No
//! endpoint is ejected for a timeout or a 503 meanwhile, since its share of the calls would overload the
//! others.

use std::mem;
use std::time::Duration;

use super::ages::Ages;
use super::answer_time::AnswerTime;
use super::rate::PROBE_PATIENCE;
use crate::rt::{Instant, after};
use crate::shared::{Cause, Feedback};

/// The limit never falls below this.
const SMALLEST: f64 = 2.0;
/// The weight of the latest result in a running mean.
const WEIGHT: f64 = 1.0 / 8.0;
/// A queued call needs this many times the usual latency.
const MARGIN: f64 = 1.25;
/// This running share of timeouts is overload, if the answers have grown slow. 8 in a row reach it.
const TIMEOUT_SHARE: f64 = 0.65;
/// This many in a row are overload in any case.
const SILENT_TIMEOUTS: u32 = 32;
/// A server that sheds at less than this share of what it has served does not do so for our load.
const FULL: f64 = 0.8;
/// 503s count from this running share, which two in quick succession do not reach.
const SHED_SHARE: f64 = 0.25;
/// Near the level at which the server sheds, the limit grows by this much for each answer, and
/// it does so for this many times the limit.
const CAUTIOUS: (f64, f64) = (0.05, 30.0);
/// The limit is lifted when no call has waited for it this long. 503s that have turned out not to
/// depend on the load are ignored for as long.
const CALM: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct ConcurrencyLimit {
    limit: Option<f64>,
    is_from_shedding: bool,
    /// Whether slow attempts count too, since they have turned out to take the server's places.
    counts_slow: bool,
    pub(super) ages: Ages,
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
    /// How long the last attempt had run that has met its call's deadline.
    ran_out_after: Option<Duration>,
    has_just_run_out: bool,
    timeouts_in_a_row: u32,
    timeout_share: f64,
    /// How many attempts were ahead of the last one that was answered.
    last_ahead: f64,
    shed_share: f64,
    /// The limit that its last 503 has left.
    shed_at: f64,
    /// When one more attempt than that began to test it, until an answer has come.
    test: Option<Instant>,
    /// How many more answers raise the limit only a little.
    cautious: f64,
    /// The most attempts that were lately in flight throughout one that was answered, slow ones included.
    served: f64,
    /// The same without the slow ones.
    served_young: f64,
    /// The same for its quickest answers. After an outage, the limit returns there at once.
    served_quickly: f64,
    ignores_shed_until: Option<Instant>,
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
    fn has_grown(self) -> bool {
        self.recent >= 3.0 * self.unloaded
    }

    /// The time within which most answers come, if they slow down by this `growth`.
    fn with_margin(self, growth: f64) -> f64 {
        MARGIN * self.recent * growth + 2.0 * self.deviation
    }
}

/// The latest answers, and the seconds in which they came.
#[derive(Default)]
struct Throughput {
    answers: f64,
    seconds: f64,
    last: Option<Instant>,
    /// Whether the measurement before was too low for the attempts in flight.
    was_behind: bool,
}

impl Throughput {
    /// Counts an answer. A few times within its `timeout`, returns how many come in a second.
    fn add(&mut self, reply: &Feedback, timeout: f64) -> Option<f64> {
        // The server may have been idle before this attempt.
        let last = self.last.replace(reply.ended);
        let waited = (last.filter(|it| *it > reply.started)).map(|it| reply.ended - it);
        self.seconds += waited.unwrap_or(reply.latency).as_secs_f64();
        self.answers += 1.0;
        let is_enough = self.answers * WEIGHT >= 1.0 && self.seconds >= timeout * WEIGHT;
        is_enough.then(|| mem::take(&mut self.answers) / mem::take(&mut self.seconds))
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

    /// Whether one more attempt a second may test the limit. That is cheap if the server sheds, and
    /// the only way to learn that it is back if it has gone silent.
    pub(super) fn may_be_tested(&self) -> bool {
        self.is_from_shedding || self.is_silent()
    }

    /// An attempt that runs longer than this is of a slow route, and waits in no queue.
    fn lifetime(&self) -> Duration {
        match self.latency {
            _ if self.limit.is_some() && !self.is_from_shedding => self.timeout,
            Some(it) if 4.0 * it.unloaded <= 1.0 => Duration::from_secs(1),
            Some(it) => Duration::from_secs_f64(4.0 * it.unloaded),
            None => Duration::MAX,
        }
    }

    /// Those of so many attempts `in_flight` that count toward the limit.
    fn counted(&self, in_flight: f64, now: Instant) -> f64 {
        in_flight - self.ages.older_than(self.counts_for(false), now) as f64
    }

    /// Until when the limit is reached, unless an attempt ends.
    pub(super) fn full_until(&self, is_urgent: bool) -> Option<Instant> {
        self.ages
            .reach_until(self.limit? as usize, self.counts_for(is_urgent))
    }

    /// How long an attempt counts toward the limit. The 503s may be those of bad calls, so a call that
    /// `is_urgent` does not wait for slow attempts.
    fn counts_for(&self, is_urgent: bool) -> Duration {
        match self.counts_slow && !is_urgent {
            true => Duration::MAX,
            false => self.lifetime(),
        }
    }

    /// The attempt of this `number` starts, with so many `others` in flight. If no result has shown the load for
    /// a while, the limit doubles. After 503s, one more attempt has to pass first, since each of those costs a retry.
    pub(super) fn start(&mut self, number: u64, others: f64, now: Instant) {
        let others = self.counted(others, now);
        self.ages.start(number, self.lifetime().min(CALM), now);
        let is_calm = self.doubles.is_some_and(|time| time <= now);
        if let Some(limit) = self
            .limit
            .as_mut()
            .filter(|it| is_calm && others + 2.0 > **it)
        {
            let is_untested = self.is_from_shedding && *limit < self.shed_at + 1.0;
            self.test = is_untested.then_some(now);
            // The server has shed none of the others.
            let step = if is_untested {
                (others - *limit).max(0.0) + 1.0
            } else {
                *limit
            };
            *limit += step;
            self.doubles = Some(after(now, PROBE_PATIENCE));
        }
    }

    /// Whether nothing has been answered since a long run of timeouts.
    fn is_silent(&self) -> bool {
        self.timeouts_in_a_row >= SILENT_TIMEOUTS
    }

    /// How long an answer takes, with a margin.
    pub(super) fn answer_time(&self, last_start: Instant) -> AnswerTime {
        let known_until = || self.throughput.last.map(|it| after(it, self.lifetime()));
        let seconds = match (self.latency, self.limit, self.ran_out_after) {
            // Under overload it grows with the attempts ahead. If no answer has come for long before the `last_start`,
            // it is the time without a queue. With more, no quick call would ever show that the overload is over.
            (Some(it), Some(limit), _) => {
                let growth = (limit / (self.last_ahead + 1.0)).clamp(1.0, 2.0);
                match Some(last_start) < known_until() {
                    true => [it.with_margin(growth), 0.0],
                    false => [MARGIN * it.unloaded * growth, 0.0],
                }
            }
            (Some(it), None, Some(_)) => [it.with_margin(1.0), it.recent],
            (None, _, Some(too_short)) => [2.0, 1.0].map(|it| it * too_short.as_secs_f64()),
            _ => [0.0; 2],
        };
        let [needed, least_total] =
            seconds.map(|it| Duration::try_from_secs_f64(it).unwrap_or_default());
        AnswerTime {
            needed,
            least_total,
            has_just_run_out: self.has_just_run_out,
        }
    }

    /// Records the `reply` to an attempt that had this `timeout`. So many attempts were in flight
    /// `ahead` of it at its start, so many `others` are now, and so many are `held` by slow start.
    pub(super) fn record(
        &mut self,
        reply: &Feedback,
        timeout: Option<Duration>,
        [ahead, others, held]: [f64; 3],
        has_queue: bool,
    ) {
        let (now, counted) = (reply.ended, self.counted(others, reply.ended));
        if has_queue && self.limit.is_some_and(|limit| counted + 2.0 > limit) {
            self.ends = Some(after(now, CALM));
        }
        self.limit.take_if(|_| Some(now) >= self.ends);
        self.counts_slow &= self.limit.is_some() && self.is_from_shedding;
        self.has_just_run_out = reply.cause == Cause::DeadlinePassed;
        let is_of_slow_route =
            reply.is_accepted() && self.limit.is_some() && reply.latency > self.lifetime();
        match reply.cause {
            // Its time says nothing of the load.
            _ if is_of_slow_route => {}
            _ if reply.is_accepted() => {
                self.last_ahead = ahead;
                // An error may come from before the server's limiter.
                let passes =
                    |since: &mut Instant| *since <= reply.started && reply.cause == Cause::Success;
                if self.test.take_if(passes).is_some() {
                    self.doubles = Some(now);
                }
                // Those that have started since may yet be shed.
                let follow =
                    |most: f64, others: f64| (most - WEIGHT * WEIGHT).max(ahead.min(others) + 1.0);
                (self.served, self.served_young) = (
                    follow(self.served, others),
                    follow(self.served_young, counted),
                );
                self.answered(reply.latency.as_secs_f64(), timeout, counted);
                self.foresee_timeouts(reply, timeout, others, held);
            }
            Cause::Shed if self.latency.is_some() => self.shed(ahead, others, now),
            // Before the first answer, a few calls in flight are no measure of the server. And those ahead that have ended were shed too.
            Cause::Shed if has_queue => self.shed(0.0, others, now),
            _ if reply.is_late() => self.timed_out(reply, timeout, others),
            _ => {}
        }
        // If only slow calls are left, no result shows that the overload is over.
        if !self.is_from_shedding && !is_of_slow_route && self.limit.is_some() {
            self.doubles = Some(after(now, self.timeout.saturating_mul(2)));
        }
    }

    fn answered(&mut self, took: f64, timeout: Option<Duration>, others: f64) {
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
        let was_silent = mem::take(&mut self.timeouts_in_a_row) >= SILENT_TIMEOUTS;
        self.shed_share *= 1.0 - WEIGHT;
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
        let spare = timeout.map_or(f64::INFINITY, |it| it.as_secs_f64() - latency.unloaded);
        let room = 1.0 - (took - latency.unloaded) / (spare / 2.0).max(f64::MIN_POSITIVE);
        let step = if self.cautious > 0.0 { CAUTIOUS.0 } else { 1.0 };
        *limit += step * room.clamp(0.0, 1.0);
        self.cautious = (self.cautious - 1.0).max(0.0);
    }

    /// By Little's law, a new attempt will time out if more are in flight than are answered within its timeout.
    /// Those that slow start has `held` count too, since they are about to go. Without any, one measurement is
    /// not enough, since it may include a pause.
    fn foresee_timeouts(
        &mut self,
        reply: &Feedback,
        timeout: Option<Duration>,
        others: f64,
        held: f64,
    ) {
        let span = timeout.unwrap_or(Duration::MAX);
        let timeout = span.as_secs_f64();
        let Some(rate) = self.throughput.add(reply, timeout) else {
            return;
        };
        // Attempts that this one has overtaken, such as long polls, are no queue.
        let in_time = timeout * rate.max((self.last_ahead + 1.0) / reply.latency.as_secs_f64());
        let is_behind =
            others + held > in_time && self.latency.is_some_and(LatencyEstimate::has_grown);
        if (mem::replace(&mut self.throughput.was_behind, is_behind) || held > 0.0)
            && is_behind
            && self.limit.is_none()
        {
            (self.halved, self.is_from_shedding) = (Some(reply.ended), false);
            self.timeout = span;
            self.lower(in_time / 2.0, reply.ended);
        }
    }

    /// A queue at the server shows first in answers that grow slow. A hang does not.
    fn timed_out(&mut self, reply: &Feedback, timeout: Option<Duration>, others: f64) {
        let waited = reply.latency.as_secs_f64();
        // It has counted as in flight beside those that were answered, but was not being served.
        self.served = (self.served - 1.0).max(0.0);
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
        self.timeouts_in_a_row = self.timeouts_in_a_row.saturating_add(1);
        if had_its_time {
            self.timeout_share += WEIGHT * (1.0 - self.timeout_share);
        }
        // Once overloaded, one replica may answer quickly while another times out.
        let is_known = self.limit.is_some() && !self.is_from_shedding;
        let has_slowed = (self.latency)
            .is_some_and(|it| (is_known || it.recent >= 0.7 * waited) && it.has_grown());
        let share = TIMEOUT_SHARE * if is_known { 0.5 } else { 1.0 };
        let is_overload = (has_slowed && self.timeout_share >= share) || self.is_silent();
        if is_overload && Some(reply.started) >= self.halved {
            (self.halved, self.is_from_shedding) = (Some(reply.ended), false);
            self.timeout = timeout.unwrap_or_default().max(reply.latency);
            // By the first timeouts, far more may be in flight than the server answers in time.
            let first = if has_slowed { self.last_ahead } else { others };
            let limit = self.limit.unwrap_or(first).min(others + 1.0);
            self.lower(limit / 2.0, reply.ended);
        }
    }

    /// The server was full with the `others`. So each 503 takes one place away, which reaches that
    /// level in a round trip, where halving would leave the server half idle. Some of those that were `ahead`
    /// may have been answered while the 503 was on its way.
    fn shed(&mut self, ahead: f64, others: f64, now: Instant) {
        self.shed_share += WEIGHT * (1.0 - self.shed_share);
        if ahead.max(others) < (self.served * FULL - 1.0).max(SMALLEST) {
            self.limit.take_if(|_| self.is_from_shedding);
            (self.cautious, self.ignores_shed_until) = (0.0, Some(after(now, CALM)));
        } else if Some(now) >= self.ignores_shed_until
            && (self.shed_share >= SHED_SHARE || self.cautious > 0.0)
        {
            self.is_from_shedding |= self.limit.is_none();
            // It sheds at as many attempts as before, although far fewer of those count.
            if self.is_from_shedding
                && !self.counts_slow
                && self.counted(ahead.max(others), now) < self.served_young * FULL
            {
                (self.counts_slow, self.limit) = (true, None);
            }
            let others = self.counted(others, now);
            self.lower(others, now);
            (self.shed_at, self.test) = (self.limit.unwrap_or(others), None);
            (self.cautious, self.doubles) = (CAUTIOUS.1 * others, Some(after(now, PROBE_PATIENCE)));
        }
    }

    fn lower(&mut self, limit: f64, now: Instant) {
        let limit = self.limit.unwrap_or(limit).min(limit).max(SMALLEST);
        (self.limit, self.ends) = (Some(limit), Some(after(now, CALM)));
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;
    use crate::testing::{ms, secs};

    /// A limit whose attempts have a timeout of 1 s, and run beside 99 others.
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
            (0..count).for_each(|_| {
                self.0
                    .record(&reply, Some(secs(1)), [99.0, 99.0, 0.0], true)
            });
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
            let load = [running(span.start), running(span.end), 0.0];
            limit.record(&reply, Some(secs(1)), load, false);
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
        bench.0.record(&reply, Some(secs(1)), [0.0; 3], true);
        assert!(bench.0.limit() > Some(95.0));
    }

    #[test]
    fn it_is_lifted_when_calls_wait_only_for_something_else() {
        let mut bench = Bench::new();
        bench.end(3, Cause::Shed, 1);
        let reply = Feedback::new(Cause::Success, bench.1 + CALM, bench.1 + CALM);
        bench.0.record(&reply, Some(secs(1)), [0.0; 3], true);
        assert_eq!(bench.0.limit(), None);
    }

    #[test]
    fn a_server_that_has_become_slower_without_any_load_is_not_overloaded() {
        let mut bench = Bench::new();
        let alone = Feedback::new(Cause::Success, bench.1, bench.1 + ms(900));
        (0..30).for_each(|_| bench.0.record(&alone, Some(secs(1)), [0.0; 3], false));
        assert_eq!(bench.end(10, Cause::TimedOut, 1_000), None);
    }
}

//! Tells the 503s of a server that is full from those of bad calls, of chance or of an outage, and tests
//! the limit that they have set.
//!
//! | 503s come | They are taken for |
//! |---|---|
//! | while about as many attempts run as the server has served | load. Each lowers the limit. While slow start holds calls, it takes four in a row to set one. |
//! | while far fewer run, or before a test that gets far beyond them | noise. For 10 s, 503s lower it no more, and a test soon lifts it. |
//! | to 8 calls in a row, while the server works on others | load all the same, since other clients may have taken its places. Beside noise, two in a row then lower it. |
//! | to as many, while it works on none | an outage. Tests go on from the smallest limit, so that a short one costs few calls of a queue. |
//!
//! A test lets one more attempt go. A 503 comes quickly, so it need not wait for the answer. Each step that the
//! server does not shed is followed by one that is twice as large.

use std::mem;
use std::time::Duration;

use crate::rt::{Instant, after};
use crate::shared::Feedback;
use crate::shared::pacing::rate::{PROBE_PATIENCE, probe_gap};
use crate::shared::pacing::run::Run;
use crate::shared::pacing::started::{InFlight, Started};

/// A limit never falls below this, so a server that sheds at fewer attempts is taken to be down.
pub(super) const SMALLEST: f64 = 2.0;
/// The weight of the latest result in a running mean.
pub(super) const WEIGHT: f64 = 1.0 / 8.0;
/// A limit is lifted when no call has waited for it this long. 503s are taken for noise for as long.
pub(super) const CALM: Duration = Duration::from_secs(10);
/// A server that sheds at less than this share of what it has served does not do so for our load.
const FULL: f64 = 0.8;
/// 503s count from this running share, which two in quick succession do not reach.
const SHARE: f64 = 0.25;
/// Near the level at which the server sheds, the limit grows by this much for each answer, and
/// it does so for this many times the limit.
const CAUTIOUS: (f64, f64) = (0.05, 30.0);
/// A step of a test takes four times as long as a 503 has, from this up to `PROBE_PATIENCE`.
const SHORTEST_STEP: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(super) struct Shedding {
    share: f64,
    run: Run,
    /// The number of the last attempt that was shed.
    last: u64,
    /// The most attempts that were lately in flight throughout one that was answered, slow ones included.
    served: f64,
    /// The same without the slow ones.
    served_young: f64,
    /// Whether slow attempts count too, since they have turned out to take the server's places.
    pub(super) counts_slow: bool,
    /// The limit that the last 503 has left, and when that came.
    full_at: Option<(f64, Instant)>,
    /// How many more answers raise the limit only a little.
    cautious: f64,
    /// Until when scattered 503s are taken for noise.
    noisy_until: Option<Instant>,
    /// Present while the limit is one that 503s have set.
    tests: Option<Tests>,
}

/// What a 503 shows of the server.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Sign {
    Noise,
    /// With so many young attempts.
    Full(f64),
    Down,
}

struct Tests {
    /// When the limit was set, or last disproved.
    since: Instant,
    is_disproved: bool,
    /// When the next step is due, and how long one takes.
    due: Instant,
    step_time: Duration,
    /// While a test runs, the limit before its last step.
    running: Option<f64>,
    /// How many young attempts were in flight at the last 503 before that test, or at the most in a row of them.
    shed_at: f64,
}

impl Shedding {
    /// `None` unless 503s have set the limit.
    pub(super) fn next_test(&self) -> Option<Instant> {
        Some(self.tests.as_ref()?.due)
    }

    /// Whether this time is within a step of a test.
    pub(super) fn has_step_at(&self, time: Instant) -> bool {
        self.is_testing() && Some(time) < self.next_test()
    }

    fn is_testing(&self) -> bool {
        self.tests.as_ref().is_some_and(|it| it.running.is_some())
    }

    /// Whether the limit is left only to let a queue out step by step.
    pub(super) fn is_disproved(&self) -> bool {
        self.tests.as_ref().is_some_and(|it| it.is_disproved)
    }

    /// Notes that the limit is gone, or is now one of timeouts.
    pub(super) fn end_limit(&mut self) {
        (self.tests, self.counts_slow) = (None, false);
    }

    /// Takes the next step of a test, if that is due. So many others have `counted` toward the `limit`, and so many are `young`.
    pub(super) fn test(&mut self, limit: &mut f64, counted: f64, young: f64, now: Instant) {
        let Some(tests) = self.tests.as_mut().filter(|it| it.due <= now) else {
            return;
        };
        let reached = limit.max(counted).floor();
        let before = tests.running.replace(reached).unwrap_or(reached);
        tests.due = after(now, tests.step_time);
        *limit = reached + (2.0 * (reached - before)).max(1.0);
        // Young attempts that have only taken the places of slow ones get no further than those did.
        let young = match self.full_at.filter(|_| self.counts_slow) {
            Some((level, _)) => young.min(tests.shed_at + counted - level),
            None => young,
        };
        if is_far_below(tests.shed_at + SMALLEST, young) {
            self.disprove(now);
        }
    }

    /// Records an answer. So many of the `others` have `counted` toward the limit.
    pub(super) fn answered(&mut self, in_flight: InFlight, counted: f64) {
        // Those that have started since may yet be shed.
        let follow = |most: f64, others: f64| {
            (most - WEIGHT * WEIGHT).max(in_flight.ahead.min(others) + 1.0)
        };
        self.served = follow(self.served, in_flight.others);
        self.served_young = follow(self.served_young, counted);
        self.share *= 1.0 - WEIGHT;
    }

    /// Stops counting slow attempts if one that `started` after the last 503 was served beside as many. Returns whether it has.
    pub(super) fn excuses_slow(&mut self, in_flight: InFlight, started: Instant) -> bool {
        let beside = in_flight.ahead.min(in_flight.others);
        (self.full_at).is_some_and(|(level, since)| beside >= level && started >= since)
            && mem::take(&mut self.counts_slow)
    }

    /// By how much an answer may raise a limit that is in use. A test has steps of its own.
    pub(super) fn take_growth(&mut self, now: Instant) -> f64 {
        if self.is_testing() {
            return 0.0;
        }
        // A limit that timeouts have set has no tests, which would end the caution.
        if self.tests.is_none() && self.full_at.is_some_and(|(_, at)| now - at >= CALM) {
            (self.cautious, self.full_at) = (0.0, None);
        }
        let growth = if self.cautious > 0.0 { CAUTIOUS.0 } else { 1.0 };
        self.cautious = (self.cautious - 1.0).max(0.0);
        growth
    }

    /// It has counted as in flight beside those that were answered, but was not being served.
    pub(super) fn timed_out(&mut self) {
        self.served = (self.served - 1.0).max(0.0);
    }

    /// Records the 503 of an attempt, beside which so many were `young`.
    pub(super) fn shed(
        &mut self,
        sent: Started,
        in_flight: InFlight,
        young: f64,
        now: Instant,
    ) -> Sign {
        // A call that is shed again and again may have a fault of its own.
        let is_evidence = sent.times_shed < 2;
        let is_second = mem::replace(&mut self.last, sent.number) + 1 == sent.number;
        // The 503s of a wave come before its answers, so only those in a row add up.
        self.share = match is_second || in_flight.held == 0.0 {
            true => self.share + WEIGHT * (1.0 - self.share),
            false => 0.0,
        };
        // A flooded server goes on shedding below its limit until it has caught up, so the highest level in a row counts.
        let before = self.tests.as_ref().filter(|_| is_second);
        let full = Sign::Full(before.map_or(young, |it| it.shed_at.max(young)));
        let is_run = self.run.add(sent.number, is_evidence);
        if is_run && in_flight.older >= SMALLEST {
            self.served = self.served.min(in_flight.others);
            self.served_young = self.served_young.min(self.served);
            return full;
        }
        let slow = in_flight.most() - young;
        let is_low = in_flight.most() < SMALLEST || is_far_below(young, self.served - slow);
        let counts = match Some(now) < self.noisy_until {
            true => self.cautious > 0.0 && is_evidence && (is_second || self.is_testing()),
            false => is_low || is_run || self.share >= SHARE || self.cautious > 0.0,
        };
        if is_low {
            self.noisy_until = Some(after(now, CALM));
        }
        if is_low && counts {
            self.disprove(now);
            (self.tests.iter_mut()).for_each(|it| (it.due, it.running) = (now, None));
        }
        match &mut self.tests {
            _ if counts && !is_low => full,
            Some(tests) if is_run && tests.is_disproved => {
                tests.running = None;
                Sign::Down
            }
            _ => Sign::Noise,
        }
    }

    /// Makes slow attempts count if the server sheds as before, although only so many others are `young`.
    /// Returns whether they did not.
    pub(super) fn finds_slow(&mut self, young: f64) -> bool {
        young < (self.served_young * FULL).max(SMALLEST)
            && !mem::replace(&mut self.counts_slow, true)
    }

    /// Notes that the `reply` of a server that is full with so many `young` attempts has set or lowered the `limit`.
    pub(super) fn lowered(&mut self, limit: f64, young: f64, is_new: bool, reply: &Feedback) {
        let now = reply.ended;
        let step_time = (reply.latency.saturating_mul(4)).clamp(SHORTEST_STEP, PROBE_PATIENCE);
        (self.cautious, self.full_at) = (CAUTIOUS.1 * limit, Some((limit, now)));
        let tests = match &mut self.tests {
            _ if is_new => self.tests.insert(Tests::new(step_time, now)),
            Some(tests) => tests,
            None => return,
        };
        let is_of_step = tests.due <= after(reply.started, tests.step_time);
        if is_of_step && tests.running.is_some_and(|before| limit < before + 1.0) {
            (tests.running, tests.due) = (None, after(now, probe_gap(now - tests.since)));
        }
        if tests.running.is_none() {
            tests.shed_at = young;
        }
        (tests.step_time, tests.is_disproved) = (step_time, false);
    }

    fn disprove(&mut self, now: Instant) {
        (self.cautious, self.noisy_until) = (0.0, Some(after(now, CALM)));
        if let Some(tests) = &mut self.tests {
            (tests.since, tests.is_disproved) = (now, true);
        }
    }
}

impl Tests {
    fn new(step_time: Duration, now: Instant) -> Self {
        Self {
            since: now,
            is_disproved: false,
            due: after(now, step_time),
            step_time,
            running: None,
            shed_at: 0.0,
        }
    }
}

fn is_far_below(in_flight: f64, served: f64) -> bool {
    in_flight < served * FULL - 1.0
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shared::Cause;
    use crate::testing::{ms, secs};

    /// A server that has served 100 attempts at a time, and sheds within 5 ms.
    struct Bench {
        shedding: Shedding,
        limit: Option<f64>,
        number: u64,
        now: Instant,
    }

    fn beside(others: f64) -> InFlight {
        InFlight {
            ahead: others,
            others,
            older: others,
            held: 0.0,
        }
    }

    impl Bench {
        /// After three scattered 503s have set the limit to 100.
        fn new() -> Self {
            let mut bench = Self {
                shedding: Shedding::default(),
                limit: None,
                number: 0,
                now: Instant::now(),
            };
            bench.shedding.answered(beside(99.0), 99.0);
            assert_eq!([(); 3].map(|()| bench.shed(2, 100.0)), [false, false, true]);
            bench
        }

        /// Sheds the attempt that comes so many after the last one that was. Returns whether that counts.
        fn shed(&mut self, distance: u64, others: f64) -> bool {
            let reply = Feedback::new(Cause::Shed, self.now, self.now + ms(5));
            (self.number, self.now) = (self.number + distance, reply.ended);
            let sent = Started {
                number: self.number,
                ..Started::default()
            };
            let Sign::Full(young) = self.shedding.shed(sent, beside(others), others, self.now)
            else {
                return false;
            };
            let is_new = self.limit.replace(others).is_none();
            self.shedding.lowered(others, young, is_new, &reply);
            true
        }

        /// Waits for the next step of a test, and returns the limit then.
        fn step(&mut self) -> f64 {
            self.now = self.now.max(self.shedding.next_test().unwrap());
            let limit = self.limit.as_mut().unwrap();
            self.shedding.test(limit, *limit, *limit, self.now);
            *limit
        }
    }

    #[test]
    fn a_test_doubles_its_steps_until_the_limit_is_disproved() {
        let mut bench = Bench::new();
        let start = bench.now;
        assert_eq!(
            [(); 5].map(|()| bench.step()),
            [101.0, 103.0, 107.0, 115.0, 131.0]
        );
        assert!(!bench.shedding.is_disproved());
        bench.step();
        assert!(bench.shedding.is_disproved());
        assert_eq!(bench.now - start, ms(120));
    }

    #[test]
    fn a_test_ends_when_its_last_step_is_shed_and_the_next_waits_for_a_quarter_of_the_limits_age() {
        let mut bench = Bench::new();
        bench.now += secs(40);
        assert_eq!([bench.step(), bench.step()], [101.0, 103.0]);
        for (others, goes_on) in [(102.0, true), (101.0, false)] {
            assert!(bench.shed(2, others));
            assert_eq!(bench.shedding.is_testing(), goes_on);
        }
        assert_eq!(
            (bench.shedding.next_test().unwrap() - bench.now).as_secs(),
            10
        );
    }

    #[test]
    fn after_a_503_at_a_low_level_only_a_run_counts_and_then_two_in_a_row() {
        let mut bench = Bench::new();
        assert!(!bench.shed(2, 70.0) && bench.shedding.is_disproved());
        assert!(!bench.shed(2, 100.0));
        assert_eq!((2..=8).position(|_| bench.shed(1, 60.0)), Some(6));
        assert_eq!(
            [2, 2, 1].map(|it| bench.shed(it, 59.0)),
            [false, false, true]
        );
    }

    #[test]
    fn a_test_disproves_nothing_below_the_level_at_which_a_run_began() {
        let mut bench = Bench::new();
        assert!((80..100).rev().all(|others| bench.shed(1, others.into())));
        while bench.step() < 120.0 {}
        assert!(!bench.shedding.is_disproved());
    }

    #[test]
    fn a_run_is_an_outage_if_the_server_works_on_nothing() {
        let mut bench = Bench::new();
        let signs = (10..18).map(|number| {
            let sent = Started {
                number,
                ..Started::default()
            };
            bench.shedding.shed(sent, beside(1.0), 1.0, bench.now)
        });
        assert!(signs.eq([Sign::Noise; 7].into_iter().chain([Sign::Down])));
    }
}

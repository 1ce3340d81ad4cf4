//! Slow start (RFC 5681, section 3.1) for the calls that were held, once their origin is back.
//!
//! New calls go at once, so the backlog may take only the capacity that is left. Like TCP, it finds
//! that with a window of attempts in flight. The window grows with each answer, and shrinks when
//! answers slow down or fail. A window below one leaves a gap between attempts. While no new calls come,
//! it is at least one after each answer, and a failure takes no more than one from it.
//!
//! The backlog leaves in its order, from 20 calls a second. A call that runs out of time in the backlog is
//! sent at once, unless the server has slowed down, or the backlog is failing and the budget cannot pay for the retry.
//! Then it is rejected unsent. So a server with little to spare stays up, but may not get to every held call. While
//! the backlog is moving, the breaker's calls wait up to 30 s longer than `hold_for`. With pacing, a call whose hold is
//! over goes on to pacing's queue, even if the server has slowed down.

use std::mem;
use std::time::Duration;

use crate::rt::{Instant, after};

/// The first attempts leave this far apart, since a small server may take a burst without slowing
/// down, and is then overloaded. The gap has halved after this many, and ends at the timer's tick.
const FIRST_GAP: Duration = Duration::from_millis(50);
const RAMP: u32 = 9;
const TICK: Duration = Duration::from_millis(1);
/// An attempt leaves at least this often, even if all the others hang.
const LONGEST_GAP: Duration = Duration::from_secs(2);

const FIRST_WINDOW: f64 = 2.0;
const SMALLEST_WINDOW: f64 = 0.004;
/// The first window where the last backlog may have caused the outage.
const CAUTIOUS_WINDOW: f64 = 0.25;
/// Slow growth is by one each round trip, and by at most this share each answer.
const GROWTH: f64 = 0.02;
/// This many failures among the last 8 attempts are more than chance.
const FAILURES_TO_HALVE: u32 = 3;

/// At the first of these multiples of the usual latency the window grows slowly, and at the second
/// it shrinks. The usual latency has this allowance for noise.
const BUSY: f64 = 1.2;
const SLOW: f64 = 1.8;
const NOISE: Duration = Duration::from_millis(5);
/// How many answers the recent and the usual latency span.
const RECENT_ANSWERS: u32 = 4;
const USUAL_ANSWERS: u32 = 64;
/// With no new call for this long, the backlog has the origin to itself.
const QUIET: Duration = Duration::from_millis(500);
/// With no attempt for this long, the window is out of date.
const FORGET_AFTER: Duration = Duration::from_secs(10);

pub(crate) struct SlowStart {
    window: f64,
    pub(crate) in_flight: u32,
    /// How many of those take no place in the window.
    hanging: u32,
    starts: u32,
    last_start: Instant,
    /// When a call last went that was not held.
    pub(crate) last_new_call: Option<Instant>,
    /// The last 8 attempts, with a set bit for a failure.
    failures: u8,
    /// When failures last halved the window.
    halved: Option<Instant>,
    /// Whether the origin has shown that it cannot take the backlog any faster.
    pub(crate) is_limited: bool,
    pub(crate) latency: Latencies,
}

/// How long answers take, those to new calls too.
#[derive(Clone, Copy, Default)]
pub(crate) struct Latencies {
    answers: u32,
    latest: [Duration; RECENT_ANSWERS as usize],
    /// The start of the latest of those.
    last_started: Option<Instant>,
    /// A moving average, which stands still while calls are waiting.
    usual: Duration,
    /// The least since the outage. A server that has just started may be slow without any load.
    least: Option<Duration>,
}

impl SlowStart {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            window: FIRST_WINDOW,
            in_flight: 0,
            hanging: 0,
            starts: 0,
            last_start: now,
            last_new_call: None,
            failures: 0,
            halved: None,
            is_limited: false,
            latency: Latencies::default(),
        }
    }

    /// Starts over at the end of an outage, unless the last backlog may have caused that.
    pub(crate) fn restart(&mut self, now: Instant) {
        let has_overloaded = self.latency.is_above(SLOW) && now - self.last_start < FORGET_AFTER;
        let old = mem::replace(self, Self::new(now));
        (self.in_flight, self.latency) = (old.in_flight, old.latency);
        match has_overloaded {
            true => (self.window, self.is_limited) = (CAUTIOUS_WINDOW, true),
            false => self.latency.least = None,
        }
    }

    /// When the next attempt may leave.
    pub(crate) fn next_turn(&self) -> Instant {
        let latency = self.latency.recent().clamp(TICK * 10, LONGEST_GAP);
        let gap = match self.window {
            _ if self.is_full() => LONGEST_GAP,
            1.0.. => Duration::ZERO,
            window => latency.div_f64(window).min(LONGEST_GAP),
        };
        let ramp = Some(FIRST_GAP * RAMP / self.starts.saturating_add(RAMP));
        let ramp = ramp.filter(|ramp| self.starts > 0 && *ramp >= TICK);
        after(self.last_start, gap.max(ramp.unwrap_or_default()))
    }

    fn is_full(&self) -> bool {
        f64::from(self.in_flight.saturating_sub(self.hanging)) + 1.0 > self.window.max(1.0)
    }

    /// Whether its attempts have failed too often.
    pub(crate) fn has_failed(&self) -> bool {
        self.halved.is_some()
    }

    /// Records how long an answer `took`, to a new call or a held one.
    pub(crate) fn record_latency(
        &mut self,
        started: Instant,
        took: Duration,
        are_calls_waiting: bool,
    ) {
        // The first answers are the quickest. So it goes on learning for as long as the backlog adds next to no load.
        let trusted = match self.window <= FIRST_WINDOW {
            true => USUAL_ANSWERS,
            false => 2 * RECENT_ANSWERS,
        };
        let is_usual = !are_calls_waiting || self.latency.answers < trusted;
        self.latency.record(started, took, is_usual);
    }

    pub(crate) fn has_just_failed(&self) -> bool {
        self.failures & 1 == 1
    }

    /// Whether an answer may take this `long` without anything being wrong.
    pub(crate) fn may_take(&self, long: Duration) -> bool {
        self.latency.answers == 0 || self.latency.usual >= long
    }

    /// How long before its deadline a call must leave.
    pub(crate) fn time_to_answer(&self) -> Duration {
        self.latency.usual
    }

    pub(crate) fn start(&mut self, now: Instant) {
        self.hanging = self.hanging.min(self.in_flight);
        // Attempts that have run this long must not keep the window shut, whether they are just slow or hang.
        if self.in_flight > 0
            && self.is_full()
            && !self.is_limited
            && now - self.last_start >= LONGEST_GAP
        {
            match self.may_take(LONGEST_GAP) {
                true => self.window = 4.0 * f64::from(self.in_flight),
                false => self.hanging = self.in_flight,
            }
        }
        if now - self.last_start >= FORGET_AFTER {
            self.restart(now);
        }
        (self.in_flight, self.last_start) = (self.in_flight + 1, now);
        self.starts = self.starts.saturating_add(1);
    }

    /// Records the end of one of its attempts, which `started` then.
    pub(crate) fn record(&mut self, has_failed: bool, started: Instant, now: Instant) {
        // Attempts that left before the window was halved say nothing of the new one.
        if self.halved.is_some_and(|halved| started < halved) {
            return;
        }
        // With no new calls to leave room for, failures cost only the calls that have them.
        let is_alone = (self.last_new_call).is_none_or(|it| it < started && now - it >= QUIET);
        self.failures = self.failures << 1 | u8::from(has_failed);
        let one_less = (self.window - 1.0).max(self.window / 2.0);
        let window = match self.halved {
            _ if self.failures.count_ones() >= FAILURES_TO_HALVE => {
                (self.failures, self.halved) = (0, Some(now));
                if is_alone {
                    one_less
                } else {
                    self.window / 2.0
                }
            }
            _ if self.latency.is_above(SLOW) || (has_failed && is_alone) => one_less,
            _ if has_failed => self.window,
            // It doubles in a round trip, and at least once a second.
            halved if (is_alone || halved.is_none()) && !self.latency.is_above(BUSY) => {
                self.window + self.window.min(1.0) * (now - started).as_secs_f64().max(1.0)
            }
            // The failures of a few broken requests do not end when the window shrinks.
            _ if self.window < 1.0 && !self.is_limited => (2.0 * self.window).min(1.0),
            _ => self.window + (GROWTH * self.window).min(1.0 / self.window),
        };
        // Failures that are not slow may be those of a few broken requests.
        let is_slow = self.latency.is_above(SLOW) || !self.may_take((now - started).div_f64(SLOW));
        self.is_limited |= window < self.window && is_slow;
        // A window that is not used has not been tested.
        let tested = FIRST_WINDOW.max(2.0 * f64::from(self.in_flight) - 1.0);
        let smallest = if is_alone && !has_failed {
            1.0
        } else {
            SMALLEST_WINDOW
        };
        self.window = window.clamp(smallest, tested.max(self.window));
    }
}

impl Latencies {
    /// One that is known to be `usual`.
    pub(crate) fn new(usual: Duration) -> Self {
        Self {
            answers: USUAL_ANSWERS,
            latest: [usual; RECENT_ANSWERS as usize],
            last_started: None,
            usual,
            least: None,
        }
    }

    fn record(&mut self, started: Instant, took: Duration, is_usual: bool) {
        self.answers = self.answers.saturating_add(1);
        if self.answers == 1 {
            self.latest.fill(took);
        }
        // An attempt that a later one has overtaken was slow by itself, and in no queue.
        if self.last_started <= Some(started) {
            self.last_started = Some(started);
            self.latest[0] = took;
            self.latest.rotate_left(1);
        }
        if is_usual {
            let weight = USUAL_ANSWERS.min(self.answers);
            self.usual = self.usual - self.usual / weight + took / weight;
        }
        self.least = Some(self.least.map_or(took, |least| least.min(took)));
    }

    /// The quickest of the latest answers. A queue at the server delays them all, but a slow call only itself.
    fn recent(&self) -> Duration {
        self.latest.into_iter().min().unwrap_or_default()
    }

    fn is_above(&self, factor: f64) -> bool {
        let usual = self.usual.max(self.least.unwrap_or_default());
        self.recent() > (usual + NOISE).mul_f64(factor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::ms;

    /// Sends as many attempts as it may, and ends them all. Returns their number and the end.
    fn round(pace: &mut SlowStart, mut now: Instant, has_failed: bool) -> (u32, Instant) {
        let started = now;
        while pace.in_flight == 0 || pace.next_turn() < now + LONGEST_GAP {
            now = now.max(pace.next_turn());
            pace.start(now);
        }
        let (sent, ended) = (pace.in_flight, now + ms(10));
        (0..sent).for_each(|_| pace.record(has_failed, started, ended));
        pace.in_flight = 0;
        (sent, ended)
    }

    fn sizes<const N: usize>(has_new_calls: bool, failures: [bool; N]) -> [u32; N] {
        let (mut pace, mut now) = (SlowStart::new(Instant::now()), Instant::now());
        failures.map(|has_failed| {
            let sent;
            pace.last_new_call = has_new_calls.then_some(now);
            (sent, now) = round(&mut pace, now, has_failed);
            sent
        })
    }

    #[test]
    fn the_window_about_doubles_in_each_good_round() {
        assert_eq!(sizes(true, [false; 5]), [2, 3, 5, 9, 17]);
    }

    #[test]
    fn a_round_that_fails_halves_it_once_and_it_then_grows_slowly() {
        assert_eq!(
            sizes(true, [false, false, false, false, true, false, false])[4..],
            [17, 8, 9]
        );
    }

    #[test]
    fn with_no_new_calls_failures_shrink_it_little_and_it_then_doubles_again() {
        let sizes = sizes(false, [false, false, false, false, true, false, false]);
        assert_eq!(sizes[4..], [17, 14, 27]);
    }

    #[test]
    fn slow_answers_that_were_overtaken_show_no_load() {
        let (mut latency, start) = (Latencies::new(ms(10)), Instant::now());
        latency.record(start + ms(1), ms(10), false);
        (0..8).for_each(|_| latency.record(start, ms(500), false));
        assert!(!latency.is_above(BUSY));
    }

    #[test]
    fn a_small_window_outlasts_an_attempt_that_is_dropped() {
        let start = Instant::now();
        let mut pace = SlowStart::new(start);
        pace.window = 0.5;
        pace.start(start + LONGEST_GAP);
        pace.in_flight = 0;
        assert_eq!(
            (pace.window, pace.next_turn()),
            (0.5, start + LONGEST_GAP + ms(45))
        );
    }

    #[test]
    fn the_first_attempts_leave_with_a_gap_that_shrinks() {
        let now = Instant::now();
        let mut pace = SlowStart::new(now);
        let gaps = [(); 9].map(|()| {
            pace.start(now);
            pace.in_flight = 0;
            pace.next_turn() - now
        });
        assert_eq!((gaps[0], gaps[8]), (ms(45), ms(25)));
    }

    #[test]
    fn a_few_quick_first_answers_do_not_make_the_later_ones_slow_for_good() {
        let start = Instant::now();
        let mut pace = SlowStart::new(start);
        (0..8).for_each(|_| pace.record_latency(start, ms(10), true));
        (0..20).for_each(|_| pace.record_latency(start, ms(100), true));
        assert!(!pace.latency.is_above(SLOW));
    }

    #[test]
    fn the_usual_latency_follows_answers_only_while_no_call_waits() {
        for are_calls_waiting in [false, true] {
            let start = Instant::now();
            let mut pace = SlowStart::new(start);
            pace.latency = Latencies::new(ms(10));
            pace.record_latency(start, ms(10), are_calls_waiting);
            (0..300).for_each(|_| pace.record_latency(start, ms(100), are_calls_waiting));
            assert_eq!(pace.latency.is_above(SLOW), are_calls_waiting);
        }
    }

    #[test]
    fn slow_answers_show_load_only_four_in_a_row() {
        let (mut latency, start) = (Latencies::new(ms(10)), Instant::now());
        latency.record(start, ms(10), false);
        let is_slow = [(); 4].map(|()| {
            latency.record(start, ms(500), false);
            latency.is_above(SLOW)
        });
        assert_eq!(is_slow, [false, false, false, true]);
    }

    #[test]
    fn a_success_undoes_a_cut_below_one_unless_the_server_has_slowed_down() {
        for (is_limited, window) in [(false, 0.5), (true, 0.255)] {
            let now = Instant::now();
            let mut pace = SlowStart {
                window: 0.25,
                halved: Some(now),
                last_new_call: Some(now),
                is_limited,
                ..SlowStart::new(now)
            };
            pace.record(false, now, now);
            assert_eq!(pace.window, window);
        }
    }
}

//! A rate that is learnt from refusals, for a server that states no quota. It follows TCP: slow start,
//! a multiplicative cut, and growth along a cubic (RFC 9438), which stays near the last good rate for long.
//!
//! Refusals may also come by chance, or be the fault of their calls. One rule tells those from a limit:
//! under a limit, the server accepts about the same rate however much we send. So a rate is adopted only
//! if it is not far below the one that was measured before. Otherwise slow start finds out what it takes.
//! Where both come together, [`noise`] finds the share that is no limit's.

mod closed;
mod counts;
mod cubic;
mod noise;

use std::mem;
use std::time::Duration;

use self::closed::Closed;
pub(super) use self::closed::{PROBE_GAP, PROBE_PATIENCE, probe_gap};
use self::counts::{Counts, ROUND};
use self::cubic::{CUT_TO, Cubic, TOLERATED};
use self::noise::{Noise, TEST};
use super::blame::Blame;
use super::run::{RUN, Run};
use super::started::Started;
use crate::rt::{Instant, after};
use crate::shared::Feedback;
use crate::shared::gate::Pick;

/// A cut keeps this share of the rate that was sent. A measured rate confirms the last from this share
/// of it, or from half of that if the limit is proved, since other clients may take what we give up.
const KEPT: f64 = 2.0 / 3.0;
/// Until a key's first answer, at most this many of its attempts are in flight.
const FIRST_WAVE: f64 = 256.0;
/// A limit that no run has proved is tested when its queue is this many seconds long.
const LONG_QUEUE: f64 = 3.0;
/// Turns that nobody has used are kept for a burst, up to this many.
const BURST: f64 = 256.0;
/// Urgent calls may go this many times faster than the rate or slow start, and so many of them at once.
const URGENT: (u32, f64) = (4, 32.0);

pub(super) struct Rate {
    phase: Phase,
    /// Whether a run of refusals has led to the limit. Scattered ones may be chance.
    is_proved: bool,
    noise: Noise,
    /// Whether refusals are taken for the fault of their calls, since no retry gets through.
    blames_calls: bool,
    /// When the gate last opened.
    pub(super) opened: Option<Instant>,
    /// A measured rate below this one is not believed.
    floor: f64,
    /// However slow the limit, turns are no further apart than this.
    longest_interval: Duration,
    next_turn: Instant,
    next_urgent_turn: Instant,
    /// The refusals of attempts before this one are of an earlier rate.
    first_current: u64,
    /// The attempt that gets the turn which a refusal has left unused.
    spare_turn: Option<u64>,
    round: Counts,
    /// All since the gate last opened.
    cycle: Counts,
    run: Run,
}

enum Phase {
    Free,
    /// Lets a queue out without flooding a quota that has not shown itself yet. It ends with that queue.
    SlowStart(Window),
    Limited(Cubic),
    Closed(Closed),
}

/// How many attempts may be in flight. It grows with the answers, and after a second it at least doubles in each.
struct Window {
    size: f64,
    first_size: f64,
    since: Instant,
}

impl Rate {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            phase: Phase::SlowStart(Window::new(FIRST_WAVE, now)),
            floor: f64::INFINITY,
            is_proved: false,
            noise: Noise::default(),
            blames_calls: false,
            opened: None,
            longest_interval: Duration::MAX,
            next_turn: now,
            next_urgent_turn: now,
            first_current: 0,
            spare_turn: None,
            round: Counts::default(),
            cycle: Counts::default(),
            run: Run::default(),
        }
    }

    /// Attempts a second.
    pub(super) fn limit(&self) -> Option<f64> {
        match &self.phase {
            Phase::Limited(cubic) => Some(cubic.rate()),
            _ => None,
        }
    }

    pub(super) fn in_flight_limit(&self) -> Option<f64> {
        match &self.phase {
            Phase::SlowStart(window) => Some(window.size),
            _ => None,
        }
    }

    /// Whether one is under way. Its window also grows with time, so an old one means nothing unless it `has_queue`.
    pub(super) fn has_slow_start(&self, has_queue: bool, now: Instant) -> bool {
        matches!(&self.phase, Phase::SlowStart(it) if has_queue || now - it.since < PROBE_PATIENCE)
    }

    /// The start of a slow start that no refusal has led to.
    pub(super) fn first_wave_since(&self) -> Option<Instant> {
        match &self.phase {
            Phase::SlowStart(window) if self.floor.is_infinite() => Some(window.since),
            _ => None,
        }
    }

    pub(super) fn is_closed(&self) -> bool {
        self.closed().is_some()
    }

    /// How long the server's wait holds all calls.
    pub(super) fn least_wait(&self, now: Instant) -> Duration {
        self.closed()
            .map_or(Duration::ZERO, |it| it.least_wait(now))
    }

    fn closed(&self) -> Option<&Closed> {
        match &self.phase {
            Phase::Closed(closed) => Some(closed),
            _ => None,
        }
    }

    /// Which waiter makes the attempt of this `number`.
    pub(super) fn pick(&self, number: u64) -> Pick {
        match &self.phase {
            Phase::Free => Pick::First,
            Phase::SlowStart(_) => Pick::newest_if(number % 2 == 1 && self.run.is_recent(number)),
            Phase::Limited(_) => Pick::newest_if(self.spare_turn == Some(number)),
            Phase::Closed(closed) => closed.pick(),
        }
    }

    /// The first wave is divided into so many `parts`, as for the members of a fleet.
    pub(super) fn next_turn(&self, in_flight: usize, parts: u32, is_urgent: bool) -> Instant {
        match &self.phase {
            Phase::SlowStart(window) if self.floor.is_infinite() => match is_urgent {
                true => window.since,
                false => window.next_turn(in_flight.saturating_mul(parts as usize)),
            },
            Phase::SlowStart(window) if is_urgent => {
                let wait = window.next_turn(in_flight) - window.since;
                after(window.since, wait / URGENT.0)
            }
            Phase::SlowStart(window) => window.next_turn(in_flight),
            Phase::Closed(closed) => closed.next_probe(is_urgent),
            _ if is_urgent => self.next_urgent_turn.min(self.next_turn),
            _ => self.next_turn,
        }
    }

    /// Notes that a call asks for a turn, while so many `others` wait.
    pub(super) fn asked(&mut self, is_new: bool, others: usize, in_flight: usize, now: Instant) {
        match &mut self.phase {
            Phase::Closed(closed) if is_new => closed.add_new_call(),
            Phase::Limited(cubic)
                if !self.is_proved
                    && others as f64 >= f64::from(RUN).max(LONG_QUEUE * cubic.rate()) =>
            {
                self.slow_start(in_flight, now)
            }
            _ => {}
        }
    }

    /// Counts an attempt that starts a `gap` after the last.
    pub(super) fn start(&mut self, sent: &mut Started, gap: Duration, now: Instant) {
        if let Some(closed_for) = self
            .closed()
            .and_then(|it| it.silent_probe(now))
            .filter(|_| sent.ahead > 0)
        {
            self.open(closed_for, sent.number, sent.ahead as usize, now);
        }
        sent.is_probe = self.is_closed();
        let mut interval = Duration::ZERO;
        match &mut self.phase {
            Phase::Closed(closed) => return closed.probe(now),
            Phase::SlowStart(window) => {
                // The first calls may have waited for something else, such as a login.
                if sent.number == 0 {
                    window.since = now;
                }
                let in_flight = f64::from(sent.ahead) + 1.0;
                window.size = window.size.max(in_flight);
                self.round.was_held |= in_flight + 1.0 > window.size;
            }
            Phase::Limited(cubic) => {
                interval = Duration::from_secs_f64(1.0 / cubic.rate()).min(self.longest_interval);
                // A call that goes before its turn leaves no debt.
                let next = |turn: Instant, interval: Duration, burst| {
                    let kept_since = now.checked_sub(interval.mul_f64(burst));
                    after(turn.min(now).max(kept_since.unwrap_or(now)), interval)
                };
                self.next_turn = next(self.next_turn, interval, BURST);
                self.next_urgent_turn = next(self.next_urgent_turn, interval / URGENT.0, URGENT.1);
                if cubic.grow() {
                    self.slow_start(sent.ahead as usize, now);
                }
            }
            Phase::Free => {}
        }
        // A longer gap is a lack of calls, and says nothing of the limit.
        let gap = gap.min(PROBE_PATIENCE.max(interval));
        // The first round after an opening does not include the wait for the probe.
        self.round.span += gap * u32::from(self.round.sent > 0.0);
        self.cycle.span += gap;
        if self.noise.is_testing() {
            self.end_test(sent.number, now);
        } else if self.round.is_complete(self.noise.share) {
            self.end_round(*sent, now);
        }
        self.round.sent += 1.0;
        self.cycle.sent += 1.0;
    }

    /// Cuts the rate before the `next` attempt, if too many were refused.
    fn end_round(&mut self, next: Started, now: Instant) {
        let (round, noise) = (mem::take(&mut self.round), self.noise.share);
        let is_cut = !round.was_held && round.share() > noise + TOLERATED;
        self.noise.add_round(round, is_cut);
        if is_cut {
            let accepted = round.rate() * (1.0 - round.share()) / (1.0 - noise);
            let cubic = Cubic::new(accepted.max(round.rate() * KEPT / CUT_TO));
            self.adopt(cubic, accepted, next.ahead as usize, now);
            self.first_current = next.number;
        }
    }

    /// Ends the test of its cuts before the attempt of this `number`, if that is over. The counts start anew,
    /// since those of the burst, and of cuts that are undone, do not measure the limit.
    fn end_test(&mut self, number: u64, now: Instant) {
        if let Phase::Limited(cubic) = &mut self.phase
            && let Some(next) = self.noise.end_test(*cubic, number, now)
        {
            (*cubic, self.first_current) = (next, number);
            (self.round, self.cycle) = Default::default();
        }
    }

    /// Records a refusal, when so many attempts have `started`. It `is_evidence` of a limit unless it may be
    /// the fault of its call.
    pub(super) fn refused(
        &mut self,
        sent: Started,
        started: u64,
        is_evidence: bool,
        reply: &Feedback,
        max_wait: Duration,
    ) {
        self.longest_interval = max_wait.max(PROBE_PATIENCE);
        if !sent.is_probe {
            let is_current = sent.number >= self.first_current;
            self.cycle.refused += 1.0;
            self.noise.refused(sent.number);
            self.round.refused += f64::from(is_current);
            self.round.evidence += f64::from(is_current && is_evidence && !self.blames_calls);
            match &mut self.phase {
                // In a small window, two attempts follow each refusal.
                // Chance ends that chain, and a limit makes it a run.
                Phase::SlowStart(window) if is_evidence && window.size < FIRST_WAVE => {
                    window.size += 1.0
                }
                Phase::Limited(cubic) if is_evidence && !self.blames_calls => {
                    cubic.hesitate(self.noise.share);
                    if self.is_proved
                        && is_current
                        && self.noise.begin_test(cubic.rate(), started, reply)
                    {
                        let saved = Duration::from_secs_f64((TEST - 1) as f64 / cubic.rate());
                        self.next_turn = reply.ended.checked_sub(saved).unwrap_or(reply.ended);
                    }
                }
                _ => {}
            }
            // Between two bursts, only the retries of bad calls are left.
            let may_close = is_evidence || !self.blames_calls;
            if !self.is_closed() && self.run.add(sent.number, is_evidence) && may_close {
                self.phase = Phase::Closed(Closed::new(reply.ended));
            }
        }
        if let Phase::Closed(closed) = &mut self.phase {
            closed.refused(sent, reply, max_wait);
        }
    }

    /// Gives the turn of a call that was refused again to the `next` attempt, which shows whether the
    /// fault is that call's.
    pub(super) fn pass_turn_on(&mut self, sent: Started, next: u64, now: Instant) {
        if self.limit().is_some() && self.spare_turn != Some(sent.number) {
            (self.spare_turn, self.next_turn) = (Some(next), self.next_turn.min(now));
        }
    }

    /// Records an answer that the server's quota has let through, when so many attempts have `started`
    /// and are `in_flight`.
    pub(super) fn accepted(
        &mut self,
        sent: Started,
        started: u64,
        in_flight: usize,
        reply: &Feedback,
    ) {
        match &mut self.phase {
            Phase::SlowStart(window) if window.size < FIRST_WAVE => window.size += 1.0 / 3.0,
            Phase::Closed(closed) if closed.is_disproved_by(sent.number, sent.is_probe, reply) => {
                let closed_for = closed.lasted_until(reply.started, sent.was_refused);
                self.open(closed_for, started, in_flight, reply.ended);
            }
            Phase::Closed(closed) => closed.unrefused(sent.number),
            _ => {}
        }
    }

    /// Records a failure that shows nothing of the quota, such as a broken connection.
    pub(super) fn failed(&mut self, reply: &Feedback) {
        if let Phase::Closed(closed) = &mut self.phase {
            closed.failed(reply);
        }
    }

    /// While the `blame` is on the calls, it sets no limit. It lifts one under which no retry has got through.
    pub(super) fn follow(&mut self, blame: &Blame, in_flight: usize, now: Instant) {
        self.blames_calls = blame.are_calls_at_fault();
        if self.blames_calls {
            self.round.evidence = 0.0;
            if self.limit().is_some() && blame.last_recovered <= self.opened {
                self.slow_start(in_flight, now);
            }
        }
    }

    /// Lets out a queue that another limit has held, unless this one holds it too.
    pub(super) fn release(&mut self, in_flight: usize, now: Instant) {
        if matches!(self.phase, Phase::Free | Phase::SlowStart(_)) {
            self.slow_start(in_flight, now);
        }
    }

    /// Ends any slow start, since no call waits for it.
    pub(super) fn end_slow_start(&mut self) {
        if matches!(self.phase, Phase::SlowStart(_)) {
            self.phase = Phase::Free;
        }
    }

    /// Opens the gate. The quota was spent at the last opening too, so what it has accepted since is what it gives.
    fn open(&mut self, closed_for: Duration, started: u64, in_flight: usize, now: Instant) {
        let cycle = mem::take(&mut self.cycle);
        let accepted = (cycle.sent - cycle.refused).max(0.0) + 1.0;
        let span = (cycle.span + closed_for).max(ROUND.1 / 2);
        let rate = accepted / (1.0 - self.noise.share) / span.as_secs_f64();
        // A bucket that small may have been full for most of the wait.
        let is_rough = accepted < ROUND.0;
        let cubic = if is_rough {
            Cubic::hurried(rate)
        } else {
            Cubic::new(rate)
        };
        self.adopt(cubic, rate, in_flight, now);
        (self.first_current, self.round) = (started, Counts::default());
        self.run.restart_at(started);
        self.noise.meet_limit();
        // The first cycle includes a burst, or a quota that others have spent, so it measures nothing.
        if self.opened.replace(now).is_none() || self.blames_calls {
            self.slow_start(in_flight, now);
            self.floor = 1.0;
        }
    }

    /// Takes on a `limit` for a server that has `accepted` this rate, if that confirms the last measurement.
    fn adopt(&mut self, limit: Cubic, accepted: f64, in_flight: usize, now: Instant) {
        (self.next_turn, self.next_urgent_turn) = (now, self.next_urgent_turn.min(now));
        // A burst of urgent calls would close the gate again at once, as it has done this time.
        let is_soon = self.opened.is_some_and(|it| now - it < PROBE_PATIENCE);
        if self.is_proved && self.is_closed() && is_soon {
            self.next_urgent_turn = now;
        }
        self.is_proved |= self.is_closed();
        let floor = accepted * KEPT / if self.is_proved { 2.0 } else { 1.0 };
        if limit.good() >= self.floor {
            self.phase = Phase::Limited(limit);
            self.floor = self.floor.max(floor);
        } else {
            self.slow_start(in_flight, now);
            self.floor = floor;
        }
    }

    fn slow_start(&mut self, in_flight: usize, now: Instant) {
        self.is_proved = false;
        self.noise.meet_limit();
        self.phase = Phase::SlowStart(Window::new(in_flight as f64 + f64::from(RUN / 2), now));
        self.next_turn = now;
    }
}

impl Window {
    fn new(size: f64, since: Instant) -> Self {
        Self {
            size,
            first_size: size,
            since,
        }
    }

    fn next_turn(&self, in_flight: usize) -> Instant {
        let wanted = in_flight as f64 + 1.0;
        let doublings = 1.0 + (wanted / self.first_size).log2().max(0.0);
        match wanted <= self.size {
            true => self.since,
            false => after(self.since, PROBE_PATIENCE.mul_f64(doublings)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shared::Cause;
    use crate::testing::secs;

    /// One that allows an attempt in 100 s, after an attempt at the returned time.
    fn slow(is_proved: bool) -> (Rate, Instant) {
        let now = Instant::now();
        let mut rate = Rate {
            phase: Phase::Limited(Cubic::new(0.01 / CUT_TO)),
            is_proved,
            ..Rate::new(now)
        };
        send(&mut rate, 0, now);
        (rate, now)
    }

    fn send(rate: &mut Rate, number: u64, now: Instant) -> Started {
        let mut sent = Started {
            number,
            ..Started::default()
        };
        rate.start(&mut sent, Duration::ZERO, now);
        sent
    }

    #[test]
    fn a_turn_is_passed_on_to_the_newest_call_and_only_once() {
        let (mut rate, now) = slow(true);
        rate.pass_turn_on(Started::default(), 1, now);
        assert_eq!(
            (rate.next_turn(0, 1, false), rate.pick(1)),
            (now, Pick::Newest)
        );
        let spare = send(&mut rate, 1, now);
        rate.pass_turn_on(spare, 2, now);
        assert!(rate.next_turn(0, 1, false) > now && rate.pick(2) == Pick::First);
    }

    #[test]
    fn a_long_queue_tests_a_limit_unless_a_run_has_proved_it() {
        for (is_proved, waiting, stays) in [(false, 7, true), (false, 8, false), (true, 99, true)] {
            let (mut rate, now) = slow(is_proved);
            rate.asked(true, waiting, 0, now);
            assert_eq!(rate.limit().is_some(), stays);
        }
    }

    #[test]
    fn a_round_begins_with_its_first_attempt() {
        let (now, mut sent) = (Instant::now(), Started::default());
        let mut rate = Rate::new(now);
        rate.start(&mut sent, secs(1), now);
        rate.start(&mut sent, secs(1), now);
        assert_eq!((rate.round.span, rate.cycle.span), (secs(1), secs(2)));
    }

    #[test]
    fn turns_are_no_further_apart_than_a_call_may_wait() {
        let (mut rate, now) = slow(true);
        let refusal = Feedback::new(Cause::Refused, now, now);
        rate.refused(Started::default(), 1, true, &refusal, secs(30));
        send(&mut rate, 1, now);
        assert_eq!(rate.next_turn(0, 1, false), now + secs(30));
    }
}

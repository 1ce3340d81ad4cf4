//! A rate that is learnt from refusals: a multiplicative cut, and growth along a cubic, after TCP's CUBIC (RFC 9438).
//!
//! It serves where a server states no quota. The cubic stays near the last good rate for long, so few
//! attempts are refused. Attempts are judged in rounds, and too many refusals in one cut the rate. A
//! run of refusals closes the gate until a probe gets through.
//!
//! All of this is a guess. So a call that may be at fault is no evidence, new calls test a server's wait,
//! and cuts that do not lower the share of refusals are undone.

use std::mem;
use std::time::Duration;

use crate::rt::{Instant, after};
use crate::shared::{Feedback, Pause};

/// A round has at least this many attempts, and lasts at least this long.
const ROUND: (f64, Duration) = (12.0, Duration::from_millis(250));
/// The share of a round that may be refused.
const TOLERATED: f64 = 0.04;
/// A cut goes to this share of the accepted rate, but keeps this share of the rate that was sent.
const CUT_TO: f64 = 0.95;
const KEPT: f64 = 2.0 / 3.0;

/// So many attempts in a row are refused before the gate closes.
const RUN: u32 = 8;
/// The shortest and the longest time between probes. Between these it is a quarter of the time closed.
const PROBE_GAP: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(30)];
/// A probe that has not been refused after this long no longer keeps the next one waiting. It is
/// also the longest time between the probes of urgent calls.
pub(super) const PROBE_PATIENCE: Duration = Duration::from_secs(1);

/// While the server's wait runs, this many probes test it, at intervals that double from `PROBE_PATIENCE`.
/// Some services ban a client that keeps asking.
const TESTS: u32 = 3;

/// Turns that nobody has used are kept for a burst, up to this many.
const BURST: f64 = 256.0;
/// Urgent calls may go this many times faster than the rate, and so many of them at once.
const URGENT: (u32, f64) = (4, 32.0);
/// A longer gap between attempts is a lack of calls, and says nothing of the limit.
const IDLE_GAP: Duration = Duration::from_secs(1);
/// The slowest rate, in attempts a second.
const SLOWEST: f64 = 1.0 / 3_600.0;
/// The limit is lifted when the rate has grown this many times above the last good one.
const LIFTED_AT: f64 = 100.0;

/// A share of refusals that our rate does not cause is tolerated for at least so many attempts and
/// this long, and then tested again.
const NOISE_LASTS: (f64, Duration) = (1_000.0, Duration::from_secs(20));
/// Cuts have not helped if attempts are still refused at this share of a rate that was accepted before.
/// Where the gate has been closed, a real limit is likelier, and other clients may take what we give
/// up. So it is then the second share.
const SLOWDOWN: [f64; 2] = [0.7, 0.25];
/// So many attempts are sent at the lower rate to find that out.
const TRIAL_ATTEMPTS: f64 = 48.0;
/// That trial ends when the rate has grown for so long without a cut.
const TRIAL_ENDS_AT: f64 = 3.0;

/// An attempt that is in flight.
#[derive(Clone, Copy, Default)]
pub(super) struct Started {
    /// How many attempts of its key have started before it.
    pub(super) number: u64,
    /// How many were in flight then.
    pub(super) ahead: u32,
    pub(super) is_probe: bool,
    /// Whether it comes from another gate, where calls wait that may follow it.
    pub(super) had_queue: bool,
}

pub(super) struct Rate {
    limit: Option<Cubic>,
    /// However slow the limit, turns are no further apart than this.
    longest_interval: Duration,
    next_turn: Instant,
    next_urgent_turn: Instant,
    closed: Option<Closed>,
    has_closed: bool,
    /// The refusals of attempts before this one are of an earlier rate.
    first_current: u64,
    round: Counts,
    /// All since the gate last opened.
    since_opening: Counts,
    run: Run,
    trial: Option<Trial>,
    noise: Option<Noise>,
}

/// A rate that returns quickly to the last good one, passes it slowly, and then grows ever faster.
#[derive(Clone, Copy)]
struct Cubic {
    good: f64,
    /// The seconds of use since the cut. At low rates they count for less, since a round is long.
    age: f64,
}

#[derive(Clone, Copy, Default)]
struct Counts {
    sent: f64,
    refused: f64,
    /// Those that were sent and refused, but are no evidence.
    ignored: f64,
    span: Duration,
}

struct Closed {
    since: Instant,
    probed: Instant,
    /// The longest wait that the server has asked for, and until when it holds.
    asked: Option<(Pause, Instant)>,
    /// How many more probes may go before that.
    tests_left: u32,
}

/// Which of the latest 64 attempts were refused. Refusals come back sooner than other answers, so
/// their order of arrival would show runs that are none.
#[derive(Default)]
struct Run {
    first: u64,
    latest: u64,
    bits: u64,
    /// Those of them that are evidence of a limit.
    evidence: u64,
}

/// The cuts since the rate was last settled, which are undone if they do not help.
#[derive(Default)]
struct Trial {
    limit_before: Option<Cubic>,
    /// The rounds since the first cut, and the highest rate that was accepted in one.
    fast: Counts,
    accepted: f64,
    /// Those of them that were well below that rate.
    slow: Counts,
}

/// Refusals that our rate does not cause.
struct Noise {
    /// The trial, and all rounds since.
    tested: Counts,
    since: Counts,
    until: Instant,
}

impl Rate {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            limit: None,
            longest_interval: Duration::MAX,
            next_turn: now,
            next_urgent_turn: now,
            closed: None,
            has_closed: false,
            first_current: 0,
            round: Counts::default(),
            since_opening: Counts::default(),
            run: Run::default(),
            trial: None,
            noise: None,
        }
    }

    /// Attempts a second.
    pub(super) fn limit(&self) -> Option<f64> {
        self.limit.map(Cubic::rate)
    }

    pub(super) fn is_closed(&self) -> bool {
        self.closed.is_some()
    }

    pub(super) fn is_limited(&self) -> bool {
        self.limit.is_some()
    }

    pub(super) fn next_turn(&self, is_urgent: bool) -> Instant {
        let urgent_turn = match &self.closed {
            _ if !is_urgent => return self.next_turn,
            None => self.next_urgent_turn,
            Some(Closed { asked: Some(_), .. }) => return self.next_turn,
            Some(closed) => after(closed.probed, PROBE_PATIENCE),
        };
        urgent_turn.min(self.next_turn)
    }

    pub(super) fn least_wait(&self, now: Instant) -> Duration {
        let closed = self.closed.as_ref().filter(|it| it.tests_left == 0);
        let asked = closed.and_then(|closed| closed.asked);
        let asked = asked.filter(|(_, until)| now < *until);
        asked.map_or(Duration::ZERO, |(pause, _)| pause.left(now))
    }

    /// Counts the attempt of this `number`, which starts a `gap` after the last. Returns whether it is a probe.
    pub(super) fn start(&mut self, number: u64, gap: Duration, now: Instant) -> bool {
        let interval = self.limit().map(|rate| Duration::from_secs_f64(1.0 / rate));
        let interval = interval.map(|interval| interval.min(self.longest_interval));
        // A call that goes before its turn leaves no debt.
        let next = |turn: Instant, interval: Duration, burst| {
            let kept_since = now.checked_sub(interval.mul_f64(burst));
            after(turn.min(now).max(kept_since.unwrap_or(now)), interval)
        };
        if let Some(interval) = interval {
            self.next_urgent_turn = next(self.next_urgent_turn, interval / URGENT.0, URGENT.1);
        }
        if let Some(closed) = &mut self.closed {
            let is_test = closed.asked.is_some_and(|(_, until)| now < until);
            closed.tests_left = closed.tests_left.saturating_sub(is_test.into());
            closed.probed = now;
            self.next_turn = closed.next_probe(PROBE_PATIENCE, now);
            return true;
        }
        let gap = gap.min(IDLE_GAP.max(interval.unwrap_or_default()));
        self.round.span += gap;
        self.since_opening.span += gap;
        if self.round.is_complete() {
            self.judge(number, now);
        }
        self.round.sent += 1.0;
        self.since_opening.sent += 1.0;

        if let Some((cubic, interval)) = self.limit.as_mut().zip(interval) {
            cubic.age += cubic.step();
            self.next_turn = next(self.next_turn, interval, BURST);
            self.limit
                .take_if(|cubic| cubic.rate() > cubic.good * LIFTED_AT);
        }
        false
    }

    /// Records a refusal. It `is_evidence` of a limit unless it may be the fault of its call.
    pub(super) fn refused(
        &mut self,
        sent: Started,
        is_evidence: bool,
        reply: &Feedback,
        max_wait: Duration,
    ) {
        let now = reply.ended;
        self.longest_interval = max_wait.max(PROBE_PATIENCE);
        if !sent.is_probe && !is_evidence {
            self.since_opening.sent = (self.since_opening.sent - 1.0).max(0.0);
            self.round.ignored += f64::from(sent.number >= self.first_current);
        } else if !sent.is_probe {
            self.since_opening.refused += 1.0;
            self.round.refused += f64::from(sent.number >= self.first_current);
            let limit = self.limit.as_mut().filter(|_| self.noise.is_none());
            limit.into_iter().for_each(Cubic::hesitate);
        }
        if !sent.is_probe {
            // Among many refusals, short runs come by chance.
            let length = if self.noise.is_some() { 3 * RUN } else { RUN };
            if self.closed.is_none() && self.run.add(sent.number, is_evidence, length) {
                self.closed = Some(Closed {
                    since: now,
                    probed: now,
                    asked: None,
                    tests_left: TESTS,
                });
            }
        }
        let Some(closed) = &mut self.closed else {
            return;
        };
        let asked = reply.wait.map(|length| {
            let pause = Pause { since: now, length };
            (pause, after(now, length.min(max_wait)))
        });
        closed.asked = (closed.asked.into_iter().chain(asked)).max_by_key(|(_, until)| *until);
        let gap = ((now - closed.since) / 4).clamp(PROBE_GAP[0], PROBE_GAP[1]);
        if reply.quotas.as_ref().is_some_and(|it| it.is_global) {
            closed.tests_left = 0;
        }
        self.next_turn = closed.next_probe(gap.min(max_wait), now);
    }

    /// Opens the gate after a good probe, when so many attempts have `started`.
    ///
    /// Returns whether it has opened with only a guess at the rate: the first may include a burst.
    pub(super) fn accepted(&mut self, sent: Started, started: u64, reply: &Feedback) -> bool {
        // A probe from before the server's latest wait does not disprove that.
        let is_newer = |it: &mut Closed| {
            it.asked
                .is_none_or(|(pause, until)| pause.since <= reply.started || until <= reply.ended)
        };
        let Some(closed) = self.closed.take_if(|it| sent.is_probe && is_newer(it)) else {
            return false;
        };
        // The quota was spent at both openings, so what it accepted between them is what it gives.
        let mut cycle = mem::take(&mut self.since_opening);
        cycle.span += reply.started - closed.since;
        // A bucket that small may have been full for most of the wait. Before the first opening, others may have spent it.
        let is_rough = cycle.sent - cycle.refused < ROUND.0;
        if cycle.sent > cycle.refused && (self.has_closed || !is_rough) {
            let cubic = Cubic::new(cycle.accepted_rate());
            self.cut(if is_rough { cubic.hurried() } else { cubic });
        }
        self.since_opening.sent += 1.0;
        self.run = Run::starting_at(started);
        self.begin(started, reply.ended);
        !mem::replace(&mut self.has_closed, true) || self.limit.is_none()
    }

    fn judge(&mut self, number: u64, now: Instant) {
        let round = mem::take(&mut self.round);
        self.noise.take_if(|noise| !noise.explains(round, now));
        let is_refused = self.noise.is_none() && round.share() > TOLERATED;
        let has_settled = self.limit.is_none_or(|cubic| cubic.age > TRIAL_ENDS_AT);
        self.trial.take_if(|_| has_settled);
        let slowdown = SLOWDOWN[usize::from(self.has_closed)];
        if let Some(trial) = self.trial.take_if(|it| it.shows_noise(round, slowdown)) {
            self.limit = trial.limit_before;
            self.noise = Some(Noise {
                tested: trial.slow,
                since: Counts::default(),
                until: after(now, NOISE_LASTS.1),
            });
        } else if is_refused && self.trial.as_ref().is_none_or(|it| it.slow.sent == 0.0) {
            let least = round.rate() * KEPT / CUT_TO;
            self.cut(Cubic::new(round.accepted_rate().max(least)));
            self.begin(number, now);
        }
    }

    /// The round that leads to the first cut is left out of the trial, since the refusals may have begun within it.
    fn cut(&mut self, limit: Cubic) {
        let limit_before = self.limit.replace(limit);
        self.trial.get_or_insert(Trial {
            limit_before,
            ..Trial::default()
        });
    }

    /// Begins a new rate with the attempt of this `number`.
    fn begin(&mut self, number: u64, now: Instant) {
        (self.first_current, self.next_turn, self.round) = (number, now, Counts::default());
    }
}

impl Closed {
    /// When the next probe goes: after this `gap`, and after the server's wait unless it is a test.
    fn next_probe(&self, gap: Duration, now: Instant) -> Instant {
        let test = after(now, PROBE_PATIENCE * (1 << (TESTS - self.tests_left)));
        let asked = self.asked.map_or(now, |(_, until)| until);
        after(now, gap).max(if self.tests_left > 0 {
            asked.min(test)
        } else {
            asked
        })
    }
}

impl Cubic {
    fn new(good: f64) -> Self {
        Self {
            good: good.max(SLOWEST),
            age: 0.0,
        }
    }

    fn rate(self) -> f64 {
        let returned = 1.0 - (1.0 - CUT_TO) * (-self.age).exp();
        self.good * returned * (0.004 * (self.age + self.age.powi(3) / 12.0)).exp()
    }

    /// Starts at the same rate, in the part of the curve that grows fast.
    fn hurried(self) -> Self {
        let aged = Self { age: 10.0, ..self };
        Self {
            good: self.good * self.rate() / aged.rate(),
            ..aged
        }
    }

    /// The age that one attempt adds.
    fn step(self) -> f64 {
        let interval = 1.0 / self.rate();
        interval.min((interval / 5.0).sqrt())
    }

    /// After a refusal. So it stops growing at half of the share that is tolerated. A slow client
    /// gives way less, so that it catches up with others on the same quota.
    fn hesitate(&mut self) {
        self.age = (self.age - (self.step() * 2.0 / TOLERATED).min(2.0)).max(0.0);
    }
}

impl Counts {
    fn add(&mut self, other: Self) {
        self.sent += other.sent;
        self.refused += other.refused;
        self.ignored += other.ignored;
        self.span += other.span;
    }

    /// Whether its share of refusals is above the `other`'s by more than chance.
    fn exceeds(self, other: Self) -> bool {
        let mut both = self;
        both.add(other);
        let weight = 1.0 / self.judged() + 1.0 / other.judged();
        let deviation = (both.share() * (1.0 - both.share()) * weight).sqrt();
        self.share() > other.share() + 3.0 * deviation
    }

    /// One refusal may be chance, so a round with one goes on until it would tolerate that.
    fn is_complete(&self) -> bool {
        let is_open = self.refused == 1.0 && self.judged() * TOLERATED < 1.0;
        self.judged() >= ROUND.0 && self.span >= ROUND.1 && !is_open
    }

    fn judged(&self) -> f64 {
        (self.sent - self.ignored).max(1.0)
    }

    fn rate(&self) -> f64 {
        self.sent / self.span.max(PROBE_GAP[0]).as_secs_f64()
    }

    fn share(&self) -> f64 {
        (self.refused / self.judged()).min(1.0)
    }

    fn accepted_rate(&self) -> f64 {
        self.rate() * (1.0 - self.share())
    }
}

impl Run {
    /// Attempts before this one are left out.
    fn starting_at(number: u64) -> Self {
        let (first, latest) = (number, number);
        Self {
            first,
            latest,
            ..Self::default()
        }
    }

    /// Records that the attempt of this `number` was refused. Returns whether that makes a run of this `length`, and enough calls are refused.
    fn add(&mut self, number: u64, is_evidence: bool, length: u32) -> bool {
        let shifted = |bits: u64, by: u64| bits.unbounded_shl(by.try_into().unwrap_or(u32::MAX));
        if number < self.first {
            return false;
        }
        let latest = self.latest.max(number);
        let (age, bit) = (
            latest - mem::replace(&mut self.latest, latest),
            shifted(1, latest - number),
        );
        self.bits = shifted(self.bits, age) | bit;
        self.evidence = shifted(self.evidence, age) | (bit * u64::from(is_evidence));
        let runs = (0..length).fold(u64::MAX, |run, step| run & (self.bits >> step));
        runs != 0 && self.evidence.count_ones() >= RUN
    }
}

impl Trial {
    /// Adds a `round`. Returns whether as large a share is refused as before the cuts.
    fn shows_noise(&mut self, round: Counts, slowdown: f64) -> bool {
        if round.rate() >= self.accepted * slowdown {
            self.accepted = self.accepted.max(round.accepted_rate());
            self.fast.add(round);
            self.fast.add(mem::take(&mut self.slow));
            return false;
        }
        self.slow.add(round);
        let (fast, slow) = (self.fast, self.slow);
        let is_noise =
            slow.share() >= 0.6 * fast.share() && !slow.exceeds(fast) && !fast.exceeds(slow);
        // If not, further cuts are measured against this rate.
        if slow.judged() >= TRIAL_ATTEMPTS && !is_noise {
            (self.fast, self.accepted) = (mem::take(&mut self.slow), slow.accepted_rate());
        }
        slow.judged() >= TRIAL_ATTEMPTS && is_noise
    }
}

impl Noise {
    /// Whether the share that is refused has stayed the same, now that the rate is up again.
    fn explains(&mut self, round: Counts, now: Instant) -> bool {
        self.since.add(round);
        let is_recent = now < self.until || self.since.sent < NOISE_LASTS.0;
        is_recent && !round.exceeds(self.tested) && !self.since.exceeds(self.tested)
    }
}

//! The state machine of one circuit, for an origin or one of its routes. It is the policy of a gate.
//!
//! It is closed, or has an outage in which only probes go. There is no half-open state that lets a share
//! of calls through, since a failed probe may lose a write.

use std::mem;
use std::time::Duration;

use super::outage::{CheckState, FREE, Outage, UNTRIED};
use super::slow_start::SlowStart;
use crate::rt::{Instant, after};
use crate::shared::GivenCost;
use crate::shared::changes::Reporter;
use crate::shared::gate::{Answer, Pick, Queue, QueuePolicy, WaiterState};
use crate::shared::health::check::Checker;
use crate::shared::health::probes::{LEAST_PATIENCE, Probe, ProbeConfig};
use crate::shared::{Candidate, Feedback, Verdict};
use crate::types::State;

/// After a failure, and no answer for this long, calls that wait for readiness are held.
const SILENCE: Duration = Duration::from_millis(100);
/// The breaker's calls wait this much longer than `hold_for` in a backlog that is moving.
const LONGEST_BACKLOG: Duration = Duration::from_secs(30);

/// A run of failures is chance unless it is this many times the mean of those between so many answers.
const UNUSUAL_RUN: f32 = 10.0;
const RUNS_IN_MEAN: f32 = 16.0;

/// An origin with no call for this long is forgotten.
const FORGET_AFTER: Duration = Duration::from_secs(60 * 60);

/// How many calls it holds by default: for the breaker, and for those that wait for readiness.
const MAX_HELD: [usize; 2] = [10_000, 100_000];

/// It holds calls during an outage, lets one probe go at a time, and then releases the backlog.
///
/// It holds calls with `wait_for_ready` as soon as the origin is silent. Others are held, and then
/// rejected, only once the breaker's run of failures has *opened* it.
pub(crate) struct Circuit {
    last_answer: Option<Instant>,
    /// How many attempts have failed since, and of how many calls.
    failures: u32,
    failed_calls: u32,
    /// The mean of `failures` at an answer. A server that sheds most of its load has long runs, and is up.
    usual_failures: f32,
    /// How many it has let go since that answer, other than probes.
    pub(crate) sent: u32,
    /// When the last of them failed, if nothing else is left to try.
    last_failure: Option<Instant>,
    /// Whether the last of them got no connection.
    is_down: bool,
    /// Whether any of them got one, and so may have failed for a fault of its call.
    has_connected: bool,
    /// Whether it timed out.
    is_late: bool,
    outage: Option<Outage>,
    /// Only attempts that began after this count. A slow success from before an outage is no sign
    /// of recovery, and timeouts from during an outage are no sign of a new one.
    changed: Instant,
    /// When a first attempt last asked to go.
    last_call: Instant,
    pub(crate) slow_start: SlowStart,
    pub(crate) reporter: Reporter,
}

pub(crate) struct CircuitRequest<'a> {
    pub(crate) params: &'a CircuitParams,
    pub(crate) candidate: Candidate<'a>,
    /// When the call was first held.
    pub(crate) held_since: Instant,
    pub(crate) is_untried: bool,
    /// Its route has never been tried.
    pub(crate) is_new: bool,
    /// Its route works, so the origin's outage does not hold it.
    pub(crate) is_spared: bool,
    /// It is a login, a lookup or the like.
    pub(crate) goes_first: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct BreakerConfig {
    pub(crate) failures: u32,
    /// Of how many calls those must be, since a few may have a fault of their own.
    pub(crate) calls: u32,
    pub(crate) probes: ProbeConfig,
    pub(crate) hold_for: Duration,
    pub(crate) max_held: Option<usize>,
}

/// How the circuit treats one call.
pub(crate) struct CircuitParams {
    pub(crate) config: BreakerConfig,
    /// The probes of the whole origin are those of so many groups of endpoints.
    pub(crate) groups: u32,
    pub(crate) has_check: bool,
    /// Without a breaker, an outage holds a call only for as long as that waits for readiness.
    pub(crate) has_breaker: bool,
    pub(crate) waits_for_ready: bool,
    /// Whether pacing can hold it further, once its time in a backlog is over.
    pub(crate) is_paced: bool,
    /// It is held until this time at least, even if the breaker would reject it.
    pub(crate) patient_until: Option<Instant>,
}

/// Why an attempt may go.
pub(crate) enum Turn {
    /// Nothing holds it.
    Free,
    Probe(#[expect(dead_code, reason = "it is only dropped")] Probe),
    /// It `is_overdue` if it leaves out of turn, with time to wait for pacing. All that were held with it may follow at once.
    Backlog {
        is_overdue: bool,
    },
}

impl Circuit {
    pub(crate) fn new(reporter: Reporter, last_answer: Option<Instant>, now: Instant) -> Self {
        Self {
            last_answer,
            failures: 0,
            failed_calls: 0,
            usual_failures: 0.0,
            sent: 0,
            last_failure: None,
            is_down: false,
            has_connected: false,
            is_late: false,
            outage: None,
            changed: now,
            last_call: now,
            slow_start: SlowStart::new(now),
            reporter,
        }
    }

    /// Whether an outage holds calls on these `params`.
    pub(crate) fn holds(&mut self, params: &CircuitParams, now: Instant) -> bool {
        if !params.waits_for_ready {
            return params.has_breaker && self.opened().is_some();
        }
        // One call may have a fault of its own, and slow answers may come in waves.
        let silence = match self.failed_calls > 1 || self.is_down {
            true => SILENCE,
            false => SILENCE.max(self.slow_start.time_to_answer()),
        };
        let is_silent = self.last_answer.is_none_or(|at| now - at >= silence);
        if let Some(since) = self.last_failure.filter(|_| is_silent) {
            self.begin_outage(params, since);
        }
        self.outage.is_some()
    }

    /// If it is rejecting calls on these `params`, how long it is until the next probe.
    pub(crate) fn rejection(&self, params: &CircuitParams, now: Instant) -> Option<Duration> {
        let tested = self.outage.as_ref().filter(|it| !it.is_untested(now))?;
        let end = after(tested.opened?, params.config.hold_for);
        (Some(end).max(params.patient_until) <= Some(now)).then(|| self.time_to_turn(FREE, now))
    }

    /// Records any answer but one that says "unavailable". If it `is_usual`, its time shows the server's load.
    pub(crate) fn record_answer(&mut self, result: &Feedback, is_usual: bool, queue: &mut Queue) {
        self.last_answer = Some(result.ended);
        if is_usual {
            // Only now can the calls that wait know how early they must leave.
            if self.slow_start.time_to_answer().is_zero() && !result.latency.is_zero() {
                queue.offer_all();
            }
            (self.slow_start).record_latency(result.started, result.latency, queue.len() > 0);
        }
        if self.outage.is_none() {
            self.usual_failures += (self.failures as f32 - self.usual_failures) / RUNS_IN_MEAN;
        }
        if self.opened().is_none() || self.changed <= result.started {
            self.changed = self.changed.max(result.started);
            self.close("an attempt was answered", result.ended);
        }
    }

    /// Records a failure. It opens the circuit only if it `is_whole`: no other endpoint is left to
    /// try, and no narrower circuit would do. It `is_repeat` if its call has failed before and may be at fault.
    pub(crate) fn record_failure(
        &mut self,
        params: &CircuitParams,
        result: &Feedback,
        (is_probe, is_repeat, is_whole): (bool, bool, bool),
        queue: &mut Queue,
    ) {
        let now = result.ended;
        if result.started < self.changed {
            return;
        }
        // The probes of calls that wait for readiness change nothing for the others.
        self.failures = self.failures.saturating_add((!is_probe).into());
        self.failed_calls = self
            .failed_calls
            .saturating_add((!is_probe && !is_repeat).into());
        (self.is_down, self.is_late) = (result.verdict() == Verdict::Down, result.is_late());
        self.has_connected |= !self.is_down;
        // Failures come back sooner than answers, so a run of them is none while a quarter of the attempts still run.
        let is_whole = is_whole && (result.is_late() || self.failures >= self.sent / 4 * 3);
        self.last_failure = is_whole.then_some(now);
        if let Some(outage) = &mut self.outage {
            outage.record_failure(is_probe, result.started, queue);
        }
        let BreakerConfig {
            failures, calls, ..
        } = params.config;
        let is_run = self.failures >= failures.max((UNUSUAL_RUN * self.usual_failures) as u32)
            && self.failed_calls >= calls.min(failures);
        if is_whole && is_run && self.opened().is_none() {
            self.changed = now;
            let outage = self.begin_outage(params, now);
            // What is left of an earlier backlog is now held for a limited time again. Its front may be all that fails.
            (outage.opened, outage.retested) = (Some(now), (queue.len() > 0).then_some(now));
            queue.offer_all();
        }
    }

    /// Records a probe that `started` then and had too little time for an answer, as the oldest call often has.
    /// Its connection was not refused, so the next may be the newest call.
    pub(crate) fn record_void_probe(&mut self, started: Instant) {
        self.is_down = false;
        if let Some(outage) = self.outage.as_mut().filter(|it| it.is_turn_of_newest()) {
            outage.probes.repeat(started);
        }
    }

    /// Records the result of an attempt of the backlog.
    pub(crate) fn record_release(&mut self, result: &Feedback, queue: &mut Queue) {
        // A connection that is refused at once has cost the server nothing.
        if result.verdict() == Verdict::Down && self.slow_start.may_take(result.latency) {
            return;
        }
        // A queue at the server would have kept later attempts waiting too.
        if result.is_late() && result.started < self.changed {
            return;
        }
        let had_failed = self.slow_start.has_failed();
        // Pacing sees to the refusals that it knows of.
        let has_failed =
            result.verdict().is_outage() || (result.is_transient && !result.is_refusal());
        self.slow_start
            .record(has_failed, result.started, result.ended);
        if self.slow_start.has_failed() && !had_failed {
            queue.offer_all();
        }
    }

    pub(crate) fn close(&mut self, reason: &'static str, now: Instant) {
        (self.failures, self.failed_calls, self.sent) = (0, 0, 0);
        (self.last_failure, self.is_down, self.has_connected) = (None, false, false);
        if self.outage.take().is_some() {
            self.reporter.set(State::CircuitClosed, reason);
            self.changed = now;
            self.slow_start.restart(now);
        }
    }

    /// The place for the task of a health check that is awaited, and when it is to run.
    pub(crate) fn awaited_check(&mut self) -> Option<(&mut Checker, (Duration, ProbeConfig))> {
        let outage = self.outage.as_mut()?;
        match &mut outage.check {
            CheckState::Awaited(checker) => {
                Some((checker, (outage.probes.interval, outage.config)))
            }
            _ => None,
        }
    }

    /// A check that `has_seen_outage` ends it. One that may be blind to it only lets a call probe.
    pub(crate) fn check_passed(&mut self, has_seen_outage: bool, now: Instant) {
        if has_seen_outage || self.is_down {
            self.close("the health check has passed", now);
        } else if let Some(outage) = &mut self.outage {
            outage.check = CheckState::Passed;
        }
    }

    pub(crate) fn is_idle(&self, now: Instant) -> bool {
        (self.failures == 0 && self.outage.is_none()) || now - self.last_call >= FORGET_AFTER
    }

    fn begin_outage(&mut self, params: &CircuitParams, since: Instant) -> &mut Outage {
        let verdict = if self.is_down {
            Verdict::Down
        } else {
            Verdict::Unavailable
        };
        self.reporter.set(State::CircuitOpen, verdict.reason());
        // A route that fails on all endpoints has one cause, which any of them shows.
        let probes = match self.reporter.part {
            None => params.config.probes.shared_by(params.groups),
            Some(_) => params.config.probes,
        };
        (self.outage).get_or_insert_with(|| Outage::new(probes, params.has_check, since))
    }

    fn opened(&self) -> Option<Instant> {
        self.outage.as_ref()?.opened
    }

    fn time_to_turn(&self, lane: usize, now: Instant) -> Duration {
        let interval = self
            .outage
            .as_ref()
            .map(|outage| outage.config.max_interval);
        let turn = self.next_turn(lane, None).map(|turn| turn - now);
        turn.or(interval).unwrap_or_default()
    }

    /// Where answers take long, a probe that has not failed as quickly as the others did counts as a success.
    fn has_probe_outlasted_failures(&self, now: Instant) -> bool {
        let is_overdue = |it: &Outage| {
            let patience = it.config.patience.max(LEAST_PATIENCE);
            it.probes.has_run_for(patience, now) && self.slow_start.may_take(patience)
        };
        !self.is_late && self.outage.as_ref().is_some_and(is_overdue)
    }

    /// Whether a call that is out of time leaves out of turn.
    ///
    /// It leaves the backlog unless the origin has slowed down, and then too if it `has_time` to be paced.
    /// While the backlog fails, a retry must be paid for.
    /// During an outage only a first attempt leaves, since the outage may be over. One that a failure would
    /// leave in doubt is risked only while nothing has confirmed the outage.
    fn has_last_chance(
        &self,
        request: &CircuitRequest<'_>,
        is_backlog: bool,
        has_time: bool,
    ) -> bool {
        let (params, call) = (request.params, request.candidate);
        if is_backlog {
            let is_storm = self.slow_start.has_failed() && call.is_unpaid;
            return (!self.slow_start.is_limited || params.is_paced && has_time) && !is_storm;
        }
        let is_confirmed = params.has_check || self.outage.iter().any(|it| it.probes_sent > 1);
        let is_rejecting = self.is_down || (params.has_breaker && self.opened().is_some());
        call.id == 0 && !is_rejecting && (call.is_repeatable || !is_confirmed)
    }

    /// Until when the call may wait here.
    fn held_until(&self, request: &CircuitRequest<'_>, is_held: bool, now: Instant) -> Instant {
        let (config, patient_until) = (&request.params.config, request.params.patient_until);
        let own_end = after(request.held_since, config.hold_for);
        let latest = after(own_end, LONGEST_BACKLOG);
        let end = match self.opened().filter(|_| is_held) {
            Some(opened) => own_end.min(after(opened, config.hold_for)),
            None if request.params.waits_for_ready || self.slow_start.has_failed() => own_end,
            // Its wait for readiness is over, and nothing shows that the origin cannot take it.
            None if !request.params.has_breaker && !self.slow_start.is_limited => own_end,
            None => latest,
        };
        let retested = self.outage.as_ref().and_then(|it| it.retested);
        let patience = config.probes.patience.min(config.hold_for);
        let tested_by = retested.map(|since| after(since, patience).min(latest));
        let until = patient_until.max(tested_by);
        let end = until.map_or(end, |until| until.max(end));
        request.candidate.leave_by(end, now)
    }
}

impl QueuePolicy for Circuit {
    type Request<'a> = CircuitRequest<'a>;
    type Permit = Turn;

    fn lane(&self, request: &CircuitRequest<'_>) -> usize {
        let is_free = request.candidate.survives(self.is_down);
        FREE * usize::from(is_free) + UNTRIED * usize::from(request.is_untried && !self.is_down)
    }

    fn priority(&self, lane: usize) -> usize {
        self.outage.as_ref().map_or(0, |_| lane)
    }

    /// The newest for every other probe, for one that calls wait for, and after a failure in the backlog.
    /// The calls at the front may be what fails.
    fn pick(&self) -> Pick {
        let is_due = match &self.outage {
            Some(outage) => outage.is_turn_of_newest() || outage.retested.is_some(),
            None => self.slow_start.has_just_failed(),
        };
        Pick::newest_if(is_due && (self.has_connected || !self.is_down))
    }

    fn next_turn(&self, lane: usize, _: GivenCost) -> Option<Instant> {
        match &self.outage {
            Some(outage) => outage.next_probe(lane),
            None => Some(self.slow_start.next_turn()),
        }
    }

    fn admit(
        &mut self,
        request: &mut CircuitRequest<'_>,
        status: WaiterState,
        queue: &mut Queue,
        now: Instant,
    ) -> Answer<Turn> {
        let (params, call, lane) = (request.params, request.candidate, self.lane(request));
        if self.has_probe_outlasted_failures(now) {
            self.close("a probe has not failed", now);
        }
        let is_held = self.holds(params, now) && !request.is_spared;
        if call.id == 0 {
            let last_call = mem::replace(&mut self.last_call, now);
            let is_rejecting = self.rejection(params, now).is_some();
            if let Some(outage) = self
                .outage
                .as_mut()
                .filter(|_| status == WaiterState::Outside)
            {
                let is_surge = outage.calls.add(now) && self.has_connected;
                outage.note_call(now - last_call, is_surge, is_rejecting, now);
            }
        }
        if let Some(outage) = self.outage.as_mut().filter(|it| it.is_untested(now)) {
            outage.retested = Some(now);
        }
        // A reload may have removed the check.
        if let Some(outage) = self.outage.as_mut().filter(|_| !params.has_check) {
            outage.check = CheckState::Clear;
        }
        let is_backlog =
            self.outage.is_none() && (status != WaiterState::Outside || call.is_unpaid);
        if !is_held && !is_backlog {
            self.sent = self.sent.saturating_add(call.is_ready.into());
            self.slow_start.last_new_call = Some(now);
            return match call.is_ready {
                true => Answer::Go(Turn::Free),
                false => Answer::WhenReady,
            };
        }

        let held_until = self.held_until(request, is_held, now);
        let max_held =
            (params.config.max_held).unwrap_or(MAX_HELD[usize::from(params.waits_for_ready)]);
        let can_wait =
            now < held_until && (status != WaiterState::Outside || queue.len() < max_held);
        let is_next = status == WaiterState::Offered || queue.len() == 0 || !can_wait;
        let has_turn = is_next && self.next_turn(lane, None).is_some_and(|turn| turn <= now);
        // Half of the answers take longer than usual.
        let needed = self.slow_start.time_to_answer() * if is_backlog { 2 } else { 1 };
        let answered_by = after(held_until, needed);
        let has_time = call.wait_until.is_some_and(|until| answered_by < until());
        let hurry_at = (call.leave_by(answered_by, now))
            .checked_sub(needed)
            .filter(|at| can_wait && now < *at);
        let is_hurried = hurry_at.is_none() && self.has_last_chance(request, is_backlog, has_time);

        if !has_turn && !is_hurried {
            if let Some(outage) = &mut self.outage {
                outage.note_waiter(lane, held_until, now);
            }
            return match can_wait {
                true => Answer::Wait(hurry_at.unwrap_or(held_until)),
                false => Answer::Reject(self.time_to_turn(lane, now)),
            };
        }
        Answer::Go(match &mut self.outage {
            _ if !call.is_ready => return Answer::WhenReady,
            Some(_) if !has_turn => Turn::Free,
            Some(outage) => {
                Turn::Probe(outage.start_probe(lane, request.goes_first, request.is_new, now))
            }
            _ => {
                self.slow_start.start(now);
                self.sent = self.sent.saturating_add(1);
                Turn::Backlog {
                    is_overdue: !has_turn && has_time,
                }
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::shared::{Breaker, Cause};
    use crate::testing::ms;

    /// A circuit that three failures open. Its times are milliseconds from the start.
    struct Bench {
        circuit: Circuit,
        params: CircuitParams,
        start: Instant,
    }

    impl Bench {
        fn new() -> Self {
            let (reporter, start) = (
                Reporter::new(&Arc::default(), "a", State::CircuitClosed),
                Instant::now(),
            );
            let params = CircuitParams {
                config: *Breaker::new().failures(3).config(),
                groups: 1,
                has_check: false,
                has_breaker: true,
                waits_for_ready: false,
                is_paced: false,
                patient_until: None,
            };
            Self {
                circuit: Circuit::new(reporter, None, start),
                params,
                start,
            }
        }

        fn record(&mut self, cause: Cause, started: u64, ended: u64) {
            let (started, ended) = (self.start + ms(started), self.start + ms(ended));
            let result = Feedback::new(cause, started, ended);
            let queue = &mut Queue::default();
            match cause {
                Cause::Success => self.circuit.record_answer(&result, true, queue),
                _ => {
                    self.circuit
                        .record_failure(&self.params, &result, (false, false, true), queue)
                }
            }
        }

        fn ask(&mut self, at: u64) -> &'static str {
            let (now, until) = (self.start + ms(at), || self.start + ms(60_000));
            let candidate = Candidate {
                id: 0,
                is_write: false,
                is_repeatable: true,
                trusts_unsent: false,
                is_unpaid: false,
                hangs_since: None,
                is_last: false,
                is_ready: true,
                wait_until: Some(&until),
            };
            let mut request = CircuitRequest {
                params: &self.params,
                candidate,
                held_since: now,
                is_untried: false,
                is_new: false,
                is_spared: false,
                goes_first: false,
            };
            match self.circuit.admit(
                &mut request,
                WaiterState::Outside,
                &mut Queue::default(),
                now,
            ) {
                Answer::Go(Turn::Probe(_)) => "probe",
                Answer::Go(_) => "go",
                Answer::Wait(_) | Answer::WhenReady => "wait",
                Answer::Reject(_) => "reject",
            }
        }
    }

    #[test]
    fn an_answer_ends_a_run_of_failures() {
        let mut bench = Bench::new();
        for cause in [
            Cause::Down,
            Cause::Down,
            Cause::Success,
            Cause::Down,
            Cause::Down,
        ] {
            bench.record(cause, 0, 0);
            assert_eq!(bench.ask(0), "go");
        }
    }

    #[test]
    fn it_holds_calls_between_probes_and_then_rejects_them() {
        let mut bench = Bench::new();
        (0..3).for_each(|_| bench.record(Cause::Down, 0, 0));
        assert_eq!(
            [49, 50, 149, 150, 2_000, 2_399, 2_800, 3_001].map(|at| bench.ask(at)),
            [
                "wait", "probe", "wait", "probe", "probe", "wait", "probe", "reject"
            ]
        );
    }

    #[test]
    fn only_an_answer_to_an_attempt_from_after_the_opening_closes_it() {
        let mut bench = Bench::new();
        (0..3).for_each(|_| bench.record(Cause::Down, 5, 10));
        bench.record(Cause::Success, 5, 20);
        assert_eq!(bench.ask(20), "wait");
        bench.record(Cause::Success, 60, 70);
        assert_eq!(bench.ask(70), "go");
    }

    #[test]
    fn calls_probe_again_once_a_reload_has_removed_the_health_check() {
        let mut bench = Bench::new();
        bench.params.has_check = true;
        (0..3).for_each(|_| bench.record(Cause::Down, 0, 0));
        assert_eq!(bench.ask(500), "wait");
        bench.params.has_check = false;
        assert_eq!(bench.ask(500), "probe");
    }

    #[test]
    fn a_call_that_would_survive_a_failed_probe_is_given_the_first_chance() {
        let mut bench = Bench::new();
        (0..3).for_each(|_| bench.record(Cause::Down, 0, 0));
        assert_eq!(bench.ask(10), "wait");
        let turns = [FREE, 0].map(|lane| bench.circuit.time_to_turn(lane, bench.start));
        assert_eq!(turns, [ms(50), ms(60)]);
    }

    #[test]
    fn transient_errors_slow_the_backlog_down_unless_pacing_sees_to_them() {
        for (cause, slows) in [
            (Cause::Error, true),
            (Cause::Denied, true),
            (Cause::Refused, false),
        ] {
            let Bench {
                mut circuit, start, ..
            } = Bench::new();
            let result = Feedback {
                is_transient: true,
                ..Feedback::new(cause, start, start)
            };
            (0..3).for_each(|_| circuit.record_release(&result, &mut Queue::default()));
            assert_eq!(circuit.slow_start.has_failed(), slows, "{cause:?}");
        }
    }
}

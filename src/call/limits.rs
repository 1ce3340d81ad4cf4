//! One call's dealings with the state that calls share.

use std::task::{Context, Poll};
use std::time::Duration;

use super::attempt::RunningAttempt;
use super::deadlines::Deadlines;
use super::result::{Delivery, cause};
use super::{CallSpec, Classification};
use crate::policy::Hedge;
use crate::rt::{Instant, after};
use crate::shared::{
    Admission, Caller, Candidate, Cause, Entry, Feedback, FirstStage, Forecast, OutageWait, Pause,
    Placement, Refusals, StageParams, StageState, Stages, Waits,
};
use crate::types::{Class, Outcome, Tier, TierPin};

/// Says whether an attempt of one call may go, where and when, and learns how it ended.
#[derive(Default)]
pub(super) struct CallLimits {
    pub(super) waits: Waits,
    /// Absent unless a setter has installed them. Without them, only a server's wait holds the call.
    pub(super) stages: Option<Box<dyn Stages>>,
}

impl CallLimits {
    /// What stands in for the stages of a call that starts `now`, if anything can.
    pub(super) fn first_stage(
        &mut self,
        entry: &Entry,
        spec: &CallSpec,
        now: Instant,
    ) -> Option<Box<dyn FirstStage>> {
        (entry.first_stage)(&self.caller(spec, now), outage_wait(spec, now))
    }

    /// Gives a call that started `now` the stages that apply to it, in place of any `first` one.
    pub(super) fn install(
        &mut self,
        entry: &Entry,
        first: Option<Box<dyn FirstStage>>,
        spec: &CallSpec,
        now: Instant,
    ) {
        let (rules, outage_wait) = (&spec.rules, outage_wait(spec, now));
        let timing = rules
            .is_paced()
            .then(|| Deadlines::new(rules, now).timing());
        let (call, params) = (
            &self.caller(spec, now),
            StageParams {
                outage_wait,
                timing,
            },
        );
        self.stages = match first {
            Some(mut first) => first.grow(call, params),
            None => (entry.stages)(call, params),
        };

        // A write that an earlier process may have sent stays in the primary tier.
        let is_tier_unknown = || rules.resend.as_ref().is_some_and(|it| it.pins.is_empty());
        let was_sent =
            rules.was_previously_sent || (rules.has_inherited_doubt() && is_tier_unknown());
        if was_sent && spec.scope.is_balanced {
            let pin = TierPin {
                set: spec.scope.origin.into(),
                tier: Tier::Primary,
                endpoint: 0,
            };
            self.update(|state| state.pin = Some(pin));
        }
    }

    /// Whether a limit may stop an attempt, even after the call has decided on it.
    pub(super) fn may_reject(&self, spec: &CallSpec) -> bool {
        self.stages.is_some() || spec.limits().pauses.is_some()
    }

    /// Whether an attempt may go now, and where.
    pub(super) fn admit(
        &mut self,
        spec: &CallSpec,
        candidate: Candidate<'_>,
        now: Instant,
    ) -> Admission {
        self.follow_pauses(spec, now);
        if let Some(stages) = &mut self.stages {
            return stages.admit(candidate, &mut caller(spec, &mut self.waits, now));
        }
        match self.pause(spec, now) {
            Some(_) => Admission::Paused,
            None if candidate.is_ready => Admission::Go(None),
            None => Admission::WhenReady,
        }
    }

    /// Waits for the turn, after [`Admission::Queued`].
    pub(super) fn poll_turn(&mut self, spec: &CallSpec, cx: &mut Context<'_>) -> Poll<()> {
        let stages = self.stages.as_mut();
        stages.map_or(Poll::Ready(()), |it| it.poll_turn(spec.limits(), cx))
    }

    /// Records the wait in `result`, unless one as long is already running since its head arrived.
    pub(super) fn record_wait(
        &mut self,
        spec: &CallSpec,
        attempt: &mut RunningAttempt,
        result: &Classification,
        now: Instant,
    ) {
        let pause = |length| Pause { since: now, length };
        self.waits.hold_all(result.inner_wait.map(pause), now);
        let Some(length) = result.wait_length().filter(|it| Some(*it) > attempt.wait) else {
            return;
        };
        attempt.wait = Some(length);
        let (pause, call) = (pause(length), &mut caller(spec, &mut self.waits, now));
        call.waits.set_last(pause);
        let tier = match &mut self.stages {
            Some(stages) => stages.record_wait(attempt.id, pause, result.is_unavailable, call),
            None => Some(Tier::Primary),
        };
        if let Some(tier) = tier {
            self.waits.hold_tier(tier, pause, now);
            if let Some(pauses) = &spec.limits().pauses {
                pauses.announce(spec.scope.pause_key(tier), pause);
            }
        }
    }

    /// Tells the shared limits how an `attempt` has ended. Unless it has succeeded, it then holds nothing.
    pub(super) fn record(
        &mut self,
        spec: &CallSpec,
        attempt: &mut RunningAttempt,
        result: &mut Classification,
        now: Instant,
    ) {
        let is_success = result.class == Class::Success;
        if result.wait.is_some() || result.inner_wait.is_some() {
            self.record_wait(spec, attempt, result, now);
        }
        if let Some(stages) = &mut self.stages {
            let feedback = Feedback {
                is_transient: result.class == Class::Transient,
                is_misdirected: result.is_misdirected,
                quotas: result.quotas.take(),
                wait: result.wait_length(),
                ..Feedback::new(cause::of(result), attempt.started, now)
            };
            let (trailers, call) = (
                spec.head.extension(),
                &mut caller(spec, &mut self.waits, now),
            );
            stages.record(attempt.id, &feedback, trailers.filter(|_| is_success), call);
        }
        if is_success {
            return Self::record_success(spec, attempt, now);
        }
        self.release(attempt.id);
        if result.delivery == Delivery::NotSent {
            spec.limits().refund(&spec.scope, attempt.receipt);
        }
        // Without the slow attempts that lose to their hedges, the percentile would drift down.
        if result.is_cancelled {
            record_latency(spec, attempt, now);
        }
    }

    /// The part of that which concerns a success, and none of the stages.
    pub(super) fn record_success(spec: &CallSpec, attempt: &RunningAttempt, now: Instant) {
        spec.limits().record_success(&spec.scope, now);
        record_latency(spec, attempt, now);
    }

    /// Tells the stages of an `attempt` whose caller has dropped it.
    pub(super) fn record_drop(&mut self, spec: &CallSpec, attempt: &RunningAttempt) {
        if let Some(stages) = &mut self.stages {
            let feedback = Feedback::new(Cause::Cancelled, attempt.started, Instant::now());
            let call = &mut caller(spec, &mut self.waits, feedback.ended);
            stages.record(attempt.id, &feedback, None, call);
        }
    }

    /// Frees what a running `attempt` holds, as if its endpoint were untried.
    /// Unless it `has_sent` a request, its turn counts for nothing.
    pub(super) fn suspend(&mut self, attempt: &RunningAttempt, has_sent: bool) {
        if let Some(stages) = self.stages.as_mut().filter(|_| !has_sent) {
            stages.refund(attempt.id, attempt.started);
        }
        let endpoint = attempt.placement.as_ref().map(Placement::key);
        self.update(|state| state.tried.retain(|it| Some(*it) != endpoint));
        self.release(attempt.id);
    }

    /// Asks whether an unsent `attempt` may go on, now that its account is known.
    pub(super) fn renew(
        &mut self,
        spec: &CallSpec,
        attempt: &RunningAttempt,
        now: Instant,
    ) -> bool {
        self.forecast(spec, now).pause.is_none()
            && self.stages.as_mut().is_none_or(|stages| {
                stages.renew(attempt.id, &mut caller(spec, &mut self.waits, now))
            })
    }

    /// Frees what the attempt of this `id` holds.
    fn release(&mut self, id: u32) {
        if let Some(stages) = &mut self.stages {
            stages.release(id, &mut |_| ());
        }
    }

    pub(super) fn forecast(&mut self, spec: &CallSpec, now: Instant) -> Forecast {
        self.follow_pauses(spec, now);
        match &mut self.stages {
            Some(stages) => stages.forecast(&mut caller(spec, &mut self.waits, now)),
            None => Forecast {
                pause: self.pause(spec, now),
                ..Forecast::default()
            },
        }
    }

    /// When the caller may come back, after a call that ends with this `outcome`.
    pub(super) fn retry_after(
        &mut self,
        spec: &CallSpec,
        outcome: Outcome,
        now: Instant,
    ) -> Option<Duration> {
        if outcome == Outcome::Success && self.waits.is_empty() {
            return None;
        }
        let (forecast, waits) = (self.forecast(spec, now), &self.waits);
        // The report has a wait of zero too.
        let last = waits
            .last()
            .filter(|it| it.length.is_zero() || it.holds(now));
        let wait = match outcome {
            // An outer layer may follow up with another request, which could go to any tier.
            Outcome::Success => Pause::later(forecast.pause, waits.longest(now), now),
            _ => forecast.pause.or(last),
        };
        let rejection = forecast
            .rejection
            .filter(|_| outcome == Outcome::CircuitOpen);
        wait.map(|pause| pause.left(now)).max(rejection)
    }

    /// With pacing, the end of the call's `max_wait`.
    pub(super) fn paced_until(&self) -> Option<Instant> {
        self.read(|it| it.paced_until)
    }

    /// Gives up its place in any queue, and what the attempt of this `id` has been granted.
    pub(super) fn withdraw(&mut self, id: u32) {
        self.release(id);
        self.stages.iter_mut().for_each(|it| it.leave_queue());
    }

    pub(super) fn refusals(&self) -> Refusals {
        (self.stages.as_ref()).map_or(Refusals::Unknown, |it| it.refusals())
    }

    /// A part of the state of its stages, if it has any.
    pub(super) fn read<T>(&self, part: impl FnOnce(&StageState) -> Option<T>) -> Option<T> {
        part(self.stages.as_ref()?.state())
    }

    pub(super) fn update(&mut self, change: impl FnOnce(&mut StageState)) {
        if let Some(stages) = &mut self.stages {
            change(stages.state_mut());
        }
    }

    pub(super) fn caller<'a>(&'a mut self, spec: &'a CallSpec, now: Instant) -> Caller<'a> {
        caller(spec, &mut self.waits, now)
    }

    /// The wait of a call without endpoints, which has one tier.
    fn pause(&self, spec: &CallSpec, now: Instant) -> Option<Pause> {
        self.waits.of(Tier::Primary, spec.scope.origin, now)
    }

    /// Catches up with the pauses that other calls have been asked for.
    fn follow_pauses(&mut self, spec: &CallSpec, now: Instant) {
        let (Some(pauses), scope) = (&spec.limits().pauses, &spec.scope) else {
            return;
        };
        for &tier in &[Tier::Primary, Tier::Fallback][..1 + usize::from(scope.is_balanced)] {
            if let Some(shared) = pauses.current(|| scope.pause_key(tier), now) {
                self.waits.hold_tier(tier, shared, now);
            }
        }
    }
}

/// How a call that starts `now` waits for an origin that is down.
fn outage_wait(spec: &CallSpec, now: Instant) -> OutageWait {
    let rules = &spec.rules;
    match rules.schedule().wait_for_ready {
        Some(span) if !span.is_zero() => OutageWait::ReadyBy(after(now, span)),
        _ if rules.reconnects => {
            OutageWait::HeldUntil(Deadlines::new(rules, now).call_or_default(now))
        }
        _ => OutageWait::Usual,
    }
}

/// Only first attempts are measured, since a hedge that wins is by selection a quick one.
fn record_latency(spec: &CallSpec, attempt: &RunningAttempt, now: Instant) {
    if attempt.number == 1 && matches!(spec.rules.schedule().hedge, Some(Hedge::AtPercentile(_))) {
        (spec.limits()).record_latency(&spec.scope, attempt.started, now);
    }
}

fn caller<'a>(info: &'a CallSpec, waits: &'a mut Waits, now: Instant) -> Caller<'a> {
    let limits = info.limits();
    Caller {
        limits,
        info,
        waits,
        now,
    }
}

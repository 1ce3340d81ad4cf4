//! One call's dealings with the state that calls share.

use std::task::{Context, Poll};
use std::time::Duration;

use super::admission::{StageCode, Stages};
use super::changes::CallInfo;
use super::holds::Holds;
use super::permit::{Admission, Candidate, Ended, Forecast, OutageWait, Permit};
use super::{Limits, Pause, Scope, Timing, Waits};
use crate::rt::Instant;
use crate::types::{Outcome, StateChange, Tier, TierPin};

/// Says whether an attempt of one call may go, where and when, and learns how it ended.
pub(crate) struct CallLimits {
    holds: Holds,
    /// Absent unless a setter has installed them. Without them, only a server's wait holds the call.
    stages: Option<Stages>,
}

impl CallLimits {
    pub(crate) fn new(scope: Scope) -> Self {
        Self {
            holds: Holds::new(scope),
            stages: None,
        }
    }

    /// Gives the call its stages. It has a `timing` if it is paced.
    pub(crate) fn install(
        &mut self,
        code: &StageCode,
        limits: &Limits,
        outage_wait: OutageWait,
        timing: Option<Timing>,
        call: &dyn CallInfo,
        now: Instant,
    ) {
        self.stages = Some((code.new)(
            limits,
            &self.holds.scope,
            outage_wait,
            timing,
            call,
            now,
        ));
    }

    pub(crate) fn has_stages(&self) -> bool {
        self.stages.is_some()
    }

    /// Whether an attempt may go now, and where.
    pub(crate) fn admit(
        &mut self,
        limits: &Limits,
        candidate: Candidate<'_>,
        call: &dyn CallInfo,
        now: Instant,
    ) -> Admission {
        self.refresh(limits, call, now);
        match &mut self.stages {
            Some(stages) => {
                (stages.code.admit)(stages, &mut self.holds, limits, candidate, call, now)
            }
            None if self.holds.pause_of_origin(now).is_some() => Admission::Paused,
            None if candidate.is_ready => Admission::Go(Permit::default()),
            None => Admission::WhenReady,
        }
    }

    /// Waits for the turn, after [`Admission::Queued`].
    pub(crate) fn poll_turn(&mut self, limits: &Limits, cx: &mut Context<'_>) -> Poll<()> {
        let Some(stages) = &mut self.stages else {
            return Poll::Ready(());
        };
        // A reload wakes only those that are in the queue already, so this is asked afterwards.
        match stages.poll_turn(cx).is_ready() || limits.reloads.has_news(stages.reloads) {
            true => Poll::Ready(()),
            false => Poll::Pending,
        }
    }

    pub(crate) fn leave_queue(&mut self) {
        self.stages.iter_mut().for_each(Stages::leave_queue);
    }

    /// Lets the call pass the pacing, because it is made inside an attempt that has passed the same.
    /// It could otherwise wait for the place of that very attempt.
    pub(crate) fn skip_pacing(&mut self) {
        self.stages
            .iter_mut()
            .for_each(|stages| stages.paced = None);
    }

    /// With pacing, the end of the call's `max_wait`.
    pub(crate) fn paced_until(&self) -> Option<Instant> {
        Some(self.stages.as_ref()?.paced.as_ref()?.until)
    }

    /// Whether pacing has seen the server accept other calls between this one's last two attempts.
    pub(crate) fn do_others_pass(&self) -> bool {
        let mut paced = self.stages.iter().flat_map(|stages| &stages.paced);
        paced.any(|paced| paced.do_others_pass)
    }

    /// The limits that pacing has for this call now.
    #[cfg(feature = "metrics-0_25")]
    pub(crate) fn pace(&self, now: Instant) -> Vec<crate::types::QuotaSnapshot> {
        let paced = self.stages.iter().flat_map(|stages| &stages.paced);
        paced.flat_map(|paced| paced.snapshots(now)).collect()
    }

    /// The changes of the state that it shares which no call has told the observers of.
    pub(crate) fn take_changes(&self) -> Vec<StateChange> {
        self.stages
            .as_ref()
            .map(Stages::take_changes)
            .unwrap_or_default()
    }

    /// Records an attempt that starts. One that `is_write` keeps the call in its tier.
    pub(crate) fn visit(&mut self, permit: &Permit, is_write: bool) {
        if let Some((lease, stages)) = permit.lease.as_ref().zip(self.stages.as_mut()) {
            if let Err(position) = stages.tried.binary_search(&lease.endpoint.key) {
                stages.tried.insert(position, lease.endpoint.key);
            }
            stages.pin = is_write.then(|| lease.pin(self.holds.scope.origin));
        }
    }

    /// Lets each stage learn how the attempt has ended that went with this `permit`.
    pub(crate) fn record(
        &mut self,
        limits: &Limits,
        permit: &mut Permit,
        result: &Ended<'_>,
        call: &dyn CallInfo,
    ) {
        if let Some(stages) = &mut self.stages {
            (stages.code.record)(stages, &mut self.holds, limits, permit, result, call);
        }
    }

    /// Records a wait that a server has asked for.
    ///
    /// That of an endpoint which `is_unavailable` is its own. Any other is a quota, and holds for
    /// the whole tier.
    pub(crate) fn record_wait(
        &mut self,
        limits: &Limits,
        permit: &Permit,
        pause: Pause,
        is_unavailable: bool,
        call: &dyn CallInfo,
    ) {
        let (holds, mut tier) = (&mut self.holds, Tier::Primary);
        if let Some(stages) = &mut self.stages {
            (stages.code.follow_reload)(stages, holds, limits, call, pause.since);
        }
        let (scope, waits) = (holds.scope, holds.waits_mut());
        waits.last = Some(pause);
        if let Some((lease, stages)) = permit.lease.as_ref().zip(self.stages.as_ref())
            && let Some(endpoints) = &stages.endpoints
        {
            waits.hold_origin(lease.endpoint.key, pause, pause.since);
            let balancer = endpoints.lock();
            if is_unavailable {
                return balancer
                    .waits
                    .record(lease.endpoint.key, stages.route, pause);
            }
            // A reload may have moved the endpoint while the attempt ran.
            let current = balancer.tier_of(&lease.pin(scope.origin));
            tier = current.unwrap_or(lease.endpoint.tier);
        }
        waits.hold_tier(tier, pause, pause.since);
        if let Some(pauses) = &limits.pauses {
            pauses.announce(scope.pause_key(tier), pause);
        }
    }

    pub(crate) fn forecast(
        &mut self,
        limits: &Limits,
        call: &dyn CallInfo,
        now: Instant,
    ) -> Forecast {
        self.refresh(limits, call, now);
        match &self.stages {
            Some(stages) => (stages.code.forecast)(stages, &self.holds, limits, now),
            None => Forecast {
                pause: self.holds.pause_of_origin(now),
                ..Forecast::default()
            },
        }
    }

    /// When the caller may come back, after a call that ends with this `outcome`.
    pub(crate) fn retry_after(
        &mut self,
        limits: &Limits,
        outcome: Outcome,
        call: &dyn CallInfo,
        now: Instant,
    ) -> Option<Duration> {
        if outcome == Outcome::Success && self.holds.waits.is_none() {
            return None;
        }
        let (forecast, waits) = (self.forecast(limits, call, now), self.waits());
        // The report has a wait of zero too.
        let last = waits
            .last
            .filter(|pause| pause.length.is_zero() || pause.holds(now));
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

    /// Whether a limit may still stop the call after it has decided on a retry.
    pub(crate) fn may_reject(&self, limits: &Limits) -> bool {
        let has_queue = self.stages.as_ref().is_some_and(Stages::has_queue);
        self.holds.scope.is_balanced || has_queue || limits.pauses.is_some()
    }

    /// Starts a new round, in which every endpoint counts as untried.
    pub(crate) fn start_round(&mut self) {
        self.stages
            .iter_mut()
            .for_each(|stages| stages.tried.clear());
    }

    pub(crate) fn pin(&self) -> Option<TierPin> {
        self.stages.as_ref()?.pin
    }

    /// Keeps a write that an earlier process may have sent in the primary tier.
    pub(crate) fn pin_to_primary(&mut self) {
        if let Some(stages) = self.stages.as_mut().filter(|it| it.endpoints.is_some()) {
            stages.pin = Some(TierPin {
                set: self.holds.scope.origin.into(),
                tier: Tier::Primary,
                endpoint: 0,
            });
        }
    }

    /// Lets a write change its tier again, because none of its attempts was applied.
    pub(crate) fn unpin(&mut self) {
        self.stages.iter_mut().for_each(|stages| stages.pin = None);
    }

    /// Keeps a write in the tier where the calls around it have sent one before.
    pub(crate) fn follow(&mut self, pins: Vec<TierPin>) {
        if let Some(stages) = &mut self.stages {
            stages.outer_pins = pins.into();
        }
    }

    pub(crate) fn waits(&self) -> &Waits {
        self.holds.waits()
    }

    pub(crate) fn waits_mut(&mut self) -> &mut Waits {
        self.holds.waits_mut()
    }

    /// Until when the call waits for readiness, if it still does.
    pub(crate) fn ready_by(&self, now: Instant) -> Option<Instant> {
        self.stages.as_ref()?.ready_by(now)
    }

    /// Catches up with a reload, and with the pauses that other calls have been asked for.
    fn refresh(&mut self, limits: &Limits, call: &dyn CallInfo, now: Instant) {
        let (scope, holds) = (self.holds.scope, &mut self.holds);
        if let Some(stages) = &mut self.stages {
            (stages.code.follow_reload)(stages, holds, limits, call, now);
        }
        let Some(pauses) = &limits.pauses else {
            return;
        };
        for &tier in &[Tier::Primary, Tier::Fallback][..1 + usize::from(scope.is_balanced)] {
            if let Some(shared) = pauses.current(|| scope.pause_key(tier), now) {
                holds.waits_mut().hold_tier(tier, shared, now);
            }
        }
    }
}

//! The only count of a call's attempts, and how a failure changes it.

use std::mem;
use std::time::Duration;

use super::attempt::RunningAttempt;
use super::deadlines::Deadlines;
use super::decide::{
    Decision, ServerWait, Situation, await_key, decide, decide_hold, outlast_outage, reconnect,
    refused, wait_for_ready,
};
use super::limits::CallLimits;
use super::nested::notes::Known;
use super::result::{Delivery, cause};
use super::{CallSpec, Classification};
use crate::classify::Wait;
use crate::rt::Instant;
use crate::shared::{CallInfo, Cause, Forecast, Refusals, RetryToken};
use crate::types::{Class, Outcome};

/// With pacing and the default attempts, a call ends after this many refusals.
const MAX_REFUSALS: u8 = 20;

/// A route may reject every token, so a call takes back only this many attempts for that.
const MAX_RETURNS: u8 = 2;

#[derive(Default)]
pub(super) struct Retries {
    /// How many attempts have started. That is also the id of the next.
    pub(super) started: u32,
    /// Those of them that gRPC does not count: one that is retried transparently, and failed connects
    /// under `waitForReady`.
    transparent: u32,
    reconnects: u32,
    /// The further attempts that inner calls made inside those that have ended.
    inner_attempts: u32,
    /// How many of those ended before an inner call had made any.
    empty: u32,
    /// How many attempts were refused under pacing, or met an outage while the call waited for readiness.
    excused: u32,
    /// How many of those were refused.
    refusals: u8,
    /// How many were taken back after their token was rejected.
    returned: u8,
    /// Whether the last attempt has met such an outage.
    is_waiting_for_ready: bool,
    /// Whether the next attempt needs no token, because it goes through the queue.
    pub(super) is_unpaid: bool,
    /// How many attempts provably never left.
    unsent: u32,
    /// Whether a transparent retry has taken the number of the attempt that it replaced.
    has_reused_number: bool,
    /// The number of the attempt that the next one replaces transparently.
    replaced: Option<u32>,
    /// Whether it has failed on every endpoint, so that the fault is likely to be a common one.
    has_tried_all: bool,
    /// How many sleeps the backoff has given.
    backoff_step: u32,
    /// The longest wait that the server has asked for.
    longest_wait: Duration,
    /// How often a shared pause has held the call.
    holds: u32,
    /// Why no further attempt may start, whatever the running ones return.
    pub(super) halted: Option<Outcome>,
    /// Pays for the next attempt, from the decision to send it until it starts.
    token: Option<RetryToken>,
}

impl Retries {
    pub(super) fn next_number(&self) -> u32 {
        (self.started - u32::from(self.has_reused_number)).saturating_add(1)
    }

    /// The call's own attempts, as gRPC counts them.
    pub(super) fn attempts(&self) -> u32 {
        self.started - self.transparent - self.reconnects
    }

    /// The attempts that the report gives.
    pub(super) fn reported(&self) -> u32 {
        let all = self.started.saturating_add(self.inner_attempts);
        all.saturating_sub(self.transparent + self.empty)
    }

    /// The attempts that count toward `max_attempts`. Layers that are stacked share theirs.
    pub(super) fn spent(&self) -> u32 {
        (self.attempts().saturating_sub(self.excused)).saturating_add(self.inner_attempts)
    }

    /// What has come to rule out an attempt since it was planned.
    pub(super) fn obstacle(&self, spec: &CallSpec, others: &Known) -> Option<Outcome> {
        let is_forbidden = others.forbids_repeating && others.may_have_applied;
        (spec.obstacle())
            .or(is_forbidden.then_some(Outcome::NotIdempotent))
            .or((!self.has_attempt_left(spec, others)).then_some(Outcome::RetryExhausted))
    }

    /// Pays for a first attempt that is the retry of an outer layer. False if the budget cannot.
    pub(super) fn pay_for_resend(&mut self, spec: &CallSpec, now: Instant) -> bool {
        let is_retry = spec.rules.resend.as_ref().is_some_and(|it| it.is_retry);
        if !is_retry || self.attempts() > 0 || self.token.is_some() {
            return true;
        }
        self.token = spec.limits().reserve(&spec.scope, now);
        self.token.is_some()
    }

    /// Pays for a retry that was planned unpaid, if the budget now can.
    pub(super) fn pay_late(&mut self, spec: &CallSpec, now: Instant) {
        if self.is_unpaid {
            self.token = spec.limits().reserve(&spec.scope, now);
            self.is_unpaid = self.token.is_none();
        }
    }

    fn has_attempt_left(&self, spec: &CallSpec, others: &Known) -> bool {
        let spent = self.spent().saturating_add(others.attempts);
        let most = spec.rules.schedule().max_attempts;
        self.attempts() == 0 || (spent < most && self.refusals < MAX_REFUSALS)
    }

    /// Counts and pays for an `attempt` that starts. Returns how many the server is told went before it.
    pub(super) fn start(&mut self, attempt: &mut RunningAttempt) -> u32 {
        let previous = self.replaced.take().map(|number| number - 1);
        let previous = previous.unwrap_or(self.attempts());
        attempt.number = self.next_number();
        attempt.longest_wait = self.longest_wait;
        attempt.receipt = self.token.take().map(RetryToken::spend).unwrap_or_default();
        (attempt.id, self.started) = (self.started, self.started.saturating_add(1));
        self.is_unpaid = false;
        previous
    }

    /// Whether an attempt may be taken back and not be counted. If it `has_sent` a request, this counts that.
    pub(super) fn may_return(&mut self, has_sent: bool) -> bool {
        self.returned = self.returned.saturating_add(has_sent.into());
        !has_sent || self.returned <= MAX_RETURNS
    }

    /// Refunds the next attempt, because it will not be sent.
    pub(super) fn cancel_next(&mut self) {
        (self.token, self.replaced) = (None, None);
    }

    /// Counts what an attempt that has ended has shown.
    pub(super) fn count(&mut self, result: &Classification) {
        let further = result.attempts().saturating_sub(1);
        self.inner_attempts = self.inner_attempts.saturating_add(further);
        self.empty += u32::from(result.attempts() == 0);
        self.unsent += u32::from(result.delivery == Delivery::NotSent);
        self.longest_wait = self
            .longest_wait
            .max(result.wait_length().unwrap_or_default());
        let forbidden = (result.wait == Some(Wait::Never)).then_some(Outcome::PermanentFailure);
        self.halted = result.ends.or(forbidden).or(self.halted);
    }

    /// Records whether a failure is an outage that the call waits out, or a refusal under pacing.
    /// Those do not count toward the default number of attempts, and nor does a key that is in use.
    pub(super) fn excuse(
        &mut self,
        is_waited_out: bool,
        is_refusal: bool,
        result: &Classification,
        spec: &CallSpec,
    ) {
        self.is_waiting_for_ready = is_waited_out;
        if spec.rules.schedule().has_default_attempts {
            // Only the total timeout would end such a call.
            let awaits_key = result.is_key_in_use && spec.rules.total_timeout().is_some();
            self.excused += u32::from(is_waited_out || is_refusal || awaits_key);
            self.refusals = self.refusals.saturating_add(is_refusal.into());
        }
    }

    /// Counts its refusals as ordinary attempts after all, since they are the call's own fault.
    pub(super) fn blame_refusals(&mut self) {
        self.excused -= u32::from(mem::take(&mut self.refusals));
    }

    /// The situation of a further attempt before any failure is known, as a hedge meets it.
    pub(super) fn situation(
        &self,
        spec: &CallSpec,
        forecast: &Forecast,
        others: &Known,
        deadlines: &Deadlines,
        now: Instant,
    ) -> Situation {
        let rules = &spec.rules;
        Situation {
            class: Class::Transient,
            ends: None,
            halted: self.halted,
            may_retry_transparently: false,
            safe_to_repeat: !others.forbids_repeating,
            server_wait: forecast
                .pause
                .map(|pause| ServerWait::new(pause, rules.draw(), now)),
            max_retry_after: spec.max_retry_after(forecast.paced_until, now),
            attempt_left: self.has_attempt_left(spec, others),
            replayable: true,
            backoff: Duration::ZERO,
            has_untried_endpoint: forecast.has_untried_endpoint,
            has_rested_endpoint: forecast.has_rested_endpoint,
            may_share_outage: (forecast.may_share_outage || self.has_tried_all)
                && !rules.schedule().skips_backoff,
            is_barred_everywhere: forecast.is_barred_everywhere,
            is_circuit_open: forecast.rejection.is_some(),
            is_shutting_down: rules.limits().is_shutting_down(),
            is_free: self.unsent - self.reconnects == self.attempts(),
            is_held: forecast.is_held,
            may_queue: false,
            elapsed: now - deadlines.started,
            time: deadlines.time_left(now),
        }
    }

    /// Adds to the `situation` that the attempt of this `number` has failed with `result`.
    pub(super) fn add_failure(
        &mut self,
        situation: &mut Situation,
        number: u32,
        result: &Classification,
        spec: &CallSpec,
        limits: &mut CallLimits,
    ) {
        let (rules, protocol) = (&spec.rules, &spec.protocol);
        self.cancel_next();
        (situation.class, situation.ends) = (result.class, result.ends);
        // The other tier gets the call in place of this one, so no tier's load grows.
        situation.is_free |= result.is_misdirected && limits.waits.has_barred_tier();
        situation.safe_to_repeat &= rules.is_repeatable() || result.permitted;
        situation.safe_to_repeat |= !result.may_have_applied();
        situation.may_retry_transparently =
            result.is_unseen && self.transparent == 0 && protocol.has_transparent_retry();
        if situation.is_transparent() {
            // The retry takes the number of the refused attempt, unless a hedge has a later one.
            self.has_reused_number = number + 1 == self.next_number();
            (self.transparent, self.replaced) = (1, Some(number));
            return;
        }

        // gRFC A6: the debit comes before the decision, also for the last attempt.
        let paced_until = limits.paced_until().filter(|_| result.is_refusal);
        if protocol.is_throttled(result) && paced_until.is_none() {
            rules.limits().record_failure(&spec.scope, Instant::now());
        }
        self.plan_backoff(situation, result, spec, limits);
        let has_tried_enough = self.attempts() >= rules.schedule().max_attempts;
        if let Some(until) = paced_until {
            refused(situation, until - Instant::now(), has_tried_enough);
        } else if self.is_waiting_for_ready {
            // The queue sets its pace, and the ordinary attempts after that start afresh.
            self.backoff_step *= u32::from(!situation.is_held);
            wait_for_ready(
                situation,
                has_tried_enough,
                result.delivery == Delivery::NotSent,
            );
        } else if result.is_key_in_use {
            await_key(situation, has_tried_enough);
        } else if rules.reconnects && result.delivery == Delivery::NotSent && result.is_unavailable
        {
            reconnect(situation);
            self.reconnects += 1;
        }
    }

    /// Decides on a retry or a hedge, and pays for it. Returns the wait before it.
    pub(super) fn decide(
        &mut self,
        situation: &Situation,
        spec: &CallSpec,
        now: Instant,
    ) -> Result<Duration, Outcome> {
        let reserve = || {
            self.token = spec.limits().reserve(&spec.scope, now);
            self.token.is_some()
        };
        match decide(situation, reserve) {
            Decision::Stop(outcome) => Err(outcome),
            Decision::RetryAfter(wait) => {
                self.is_unpaid = situation.may_queue && self.token.is_none();
                Ok(wait)
            }
            Decision::RetryTransparently => Ok(Duration::ZERO),
        }
    }

    /// Why a retry would not be allowed. Nothing is paid.
    pub(super) fn obstacle_to_retry(
        situation: &Situation,
        spec: &CallSpec,
        now: Instant,
    ) -> Option<Outcome> {
        let can_pay = || spec.limits().reserve(&spec.scope, now).is_some();
        match decide(situation, can_pay) {
            Decision::Stop(outcome) => Some(outcome),
            _ => None,
        }
    }

    /// Decides how long an attempt that is due waits for a pause. While it `is_paced`, `max_wait` limits those.
    pub(super) fn decide_hold(
        &mut self,
        situation: &Situation,
        is_paced: bool,
    ) -> Result<Duration, Outcome> {
        let earlier = self.holds;
        self.holds = earlier.saturating_add((!is_paced).into());
        decide_hold(situation, earlier)
    }

    /// Sets the backoff after a failure. A retry that can go to a rested endpoint mostly needs none.
    fn plan_backoff(
        &mut self,
        situation: &mut Situation,
        result: &Classification,
        spec: &CallSpec,
        limits: &mut CallLimits,
    ) {
        // The quota is not spent, so a longer backoff would not help.
        if result.is_refusal && limits.refusals() == Refusals::OthersPass {
            self.backoff_step = 0;
        }
        situation.has_rested_endpoint &= match cause::of(result) {
            // The failure is not the last endpoint's. It may be that of a login.
            Cause::Unknown => false,
            // A rate limit is mostly the whole tier's. One retry finds out.
            cause if cause.is_rate_limit() => self.attempts() == 1,
            _ => true,
        };
        let schedule = spec.rules.schedule();
        let delay = |step| schedule.backoff.delay_with(step, spec.rules.draw());
        if situation.has_rested_endpoint {
            // A later backoff is as long as it would be without endpoints.
            self.backoff_step = self.backoff_step.saturating_add(1);
            return outlast_outage(situation, || delay(self.backoff_step));
        }
        if result.class != Class::Transient {
            return;
        }
        if situation.server_wait.is_none() && !situation.has_untried_endpoint {
            limits.update(|it| it.tried.clear());
            self.has_tried_all = true;
        }
        if let Some(Wait::Exactly(_)) = result.wait {
            // gRPC's pushback is waited exactly, and restarts the backoff.
            self.backoff_step = 0;
            if let Some(wait) = &mut situation.server_wait {
                wait.spread = Duration::ZERO;
            }
        } else if !schedule.skips_backoff || result.delivery == Delivery::NotSent {
            self.backoff_step = self.backoff_step.saturating_add(1);
            situation.backoff = delay(self.backoff_step);
        }
    }
}

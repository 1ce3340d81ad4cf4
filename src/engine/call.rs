//! The state machine of one call.

use std::time::Duration;

use http::Method;

use super::classification::Delivery;
use super::classifier::Classifier;
use super::decide::{Decision, ServerWait, Situation, TimeLeft, decide, decide_hold};
use super::nested::note_end;
use super::protocol::Protocol;
use super::recorder::Recorder;
use super::state::{Planned, RetryState};
use super::{AttemptInfo, Classification, Failure, InnerCalls};
use crate::body::UploadHandle;
use crate::classify::Wait;
use crate::limit::{Admission, Candidate, Key, Outlook, Pause, Scope, Token};
use crate::message::{Incoming, Outgoing, SavedHead};
use crate::policy::{Hedge, Policy, Replay, Rules};
use crate::time::{Expiry, Instant, LazyNow, after, earlier};
use crate::types::{Class, Error, Outcome, Report, RequestHead};

/// This much progress of a download renews its attempts.
const RENEWAL_BYTES: u64 = 64 << 10;

/// One call, from its request to its result.
///
/// It does no I/O. The layer's future, [`Policy::run`] and a resumed download tell it what has
/// happened, and carry out the [`Action`] that it returns. These invariants hold:
///
/// - An attempt starts only after [`Action::Send`].
/// - Each [`AttemptInfo`] comes back once, to `end_attempt` or `cancel_attempt`, unless the call is
///   dropped.
/// - Until it stops, the call has an attempt that is running or planned, so it cannot hang.
/// - A budget token is held only while an attempt is planned, and is refunded if that never starts.
pub(crate) struct Call {
    rules: Rules,
    protocol: Protocol,
    scope: Scope,
    head: SavedHead,
    started: Instant,
    /// How many attempts have started, less one that was retried transparently.
    attempts: u32,
    running: u32,
    /// Absent while all goes well, which keeps the future small and saves an allocation.
    state: Option<Box<RetryState>>,
    /// Absent until there is something to report, for the same reasons.
    recorder: Option<Box<Recorder>>,
}

/// What the service must do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub(crate) enum Action {
    /// Send an attempt as soon as the inner service is ready.
    Send,
    /// Wait until a running attempt ends, or until [`Call::wake_at`].
    Wait,
    /// Drop the attempt of this number, whose time is up, and end it as timed out.
    TimeOut(u32),
    /// Cancel what is running, and finish the call.
    Stop(Outcome),
}

impl Call {
    /// The call of a request to the retry layer. It adds an idempotency key if the policy says so.
    #[inline(always)]
    pub(crate) fn for_request(
        request: &mut impl Outgoing,
        policy: &Policy,
        service: Key,
        now: Instant,
    ) -> Self {
        let mut head = request.head();
        let mut rules = Rules::for_request(policy, &head);
        let mut scope = rules.limits().scope(&head, service);
        let protocol = Protocol::detect(&head, &mut rules, &mut scope, now);
        if rules
            .idempotency()
            .needs_preparing(head.headers, rules.safety)
        {
            rules.safety = rules
                .idempotency()
                .prepare_key(request.headers_mut(), rules.safety);
            head = request.head();
        }
        rules.resolve_replay(protocol.has_transparent_retry());
        let head = SavedHead::new(&head, rules.replay);
        Self::new(rules, protocol, scope, head, now)
    }

    /// The call of a download, whose attempts are the requests for its parts.
    pub(crate) fn for_download(head: &RequestHead<'_>, policy: &Policy, now: Instant) -> Self {
        let (mut rules, mut scope) = (Rules::for_request(policy, head), Scope::default());
        let protocol = Protocol::detect(head, &mut rules, &mut scope, now);
        // Two requests for the same bytes would gain nothing.
        rules.schedule_mut().hedge = None;
        if head.method == Method::GET && rules.is_repeatable() {
            rules.replay = Replay::Always;
        }
        let head = SavedHead::new(head, rules.replay);
        let mut call = Self::new(rules, protocol, scope, head, now);
        // The inner retry layer reports the start of each request.
        call.recorder().0.reports_starts = false;
        call
    }

    /// The call of [`Policy::run`].
    pub(crate) fn for_operation(policy: &Policy, now: Instant) -> Self {
        let rules = Rules::for_operation(policy);
        let mut call = Self::new(
            rules,
            Protocol::Http,
            Scope::default(),
            SavedHead::none(),
            now,
        );
        // Its caller gets a report even for a success at the first attempt.
        call.recorder();
        call
    }

    #[inline(always)]
    fn new(rules: Rules, protocol: Protocol, scope: Scope, head: SavedHead, now: Instant) -> Self {
        Self {
            rules,
            protocol,
            scope,
            head,
            started: now,
            attempts: 0,
            running: 0,

            state: None,
            recorder: None,
        }
    }

    /// Decides whether the attempt that is due may go now.
    ///
    /// Ask again just before sending, since another call may have been told to wait meanwhile.
    #[inline(always)]
    pub(crate) fn admit(&mut self, now: Instant) -> Action {
        if self.is_late(now) {
            return self.abandon_next(Outcome::DeadlineExceeded);
        }
        if self.rules.limits().has_admission(&self.scope) {
            self.ask_limits(now)
        } else {
            Action::Send
        }
    }

    /// Counts an attempt that goes out now, completes its `request`, and plans its hedge.
    #[inline(always)]
    pub(crate) fn start_attempt(
        &mut self,
        request: &mut impl Outgoing,
        upload: Option<UploadHandle>,
        now: Instant,
    ) -> AttemptInfo {
        let number = self.next_number();
        let mut previous_attempts = self.attempts;
        (self.attempts, self.running) = (self.attempts.saturating_add(1), self.running + 1);
        let (mut permit, mut receipt) = Default::default();
        if let Some(state) = &mut self.state {
            state.planned = None;
            previous_attempts = state
                .replaced
                .take()
                .map_or(previous_attempts, |number| number - 1);
            permit = state.permit.take().unwrap_or_default();
            receipt = state.token.take().map(Token::spend).unwrap_or_default();
            state.route.visit(&permit, !self.rules.is_read);
        }
        let attempt = AttemptInfo {
            number,
            started: now,
            permit,
            receipt,
            inner: InnerCalls::default(),
            upload,
        };

        if let Some(origin) = attempt.permit.origin() {
            request.set_origin(origin);
        }
        self.protocol
            .write_headers(request.headers_mut(), previous_attempts, || {
                Some(self.deadline()? - now)
            });
        if self.rules.is_observed() {
            let (recorder, rules) = self.recorder();
            recorder.attempt_started(rules, &attempt);
        }
        if let Some(hedge) = self.rules.hedge() {
            self.plan_hedge(hedge, now);
        }
        attempt
    }

    /// Reads the result of `attempt`, for [`end_attempt`](Self::end_attempt).
    #[inline]
    pub(crate) fn classifier<'a>(&'a self, attempt: &'a AttemptInfo) -> Classifier<'a> {
        Classifier {
            rules: &self.rules,
            protocol: &self.protocol,
            head: &self.head,
            attempt,
            other_may_have_applied: self.running > 1 || self.may_have_applied(),
        }
    }

    /// Records how an attempt ended, and decides what follows.
    ///
    /// `replayable` says whether the request's body can be sent again.
    #[inline(always)]
    pub(crate) fn end_attempt(
        &mut self,
        attempt: &AttemptInfo,
        result: Classification,
        replayable: impl FnOnce() -> bool,
        now: &LazyNow,
    ) -> Action {
        self.running -= 1;
        if let Some(feedback) = result.feedback() {
            self.rules.limits().record_health(
                &self.scope,
                &attempt.permit,
                feedback,
                attempt.started,
                now,
            );
        }
        if result.class != Class::Success {
            return self.fail_attempt(attempt, result, replayable(), now.get());
        }
        self.rules
            .limits()
            .record_success(&self.scope, attempt.started, now);
        self.record_latency(attempt, now);
        if self.recorder.is_some() {
            self.record_end(attempt, result, now.get());
        }
        Action::Stop(Outcome::Success)
    }

    /// Records an attempt that was dropped while it ran.
    #[cold]
    pub(crate) fn cancel_attempt(&mut self, attempt: &AttemptInfo, now: Instant) -> Action {
        self.running -= 1;
        // Without the slow attempts that lose to their hedges, the percentile would drift down.
        self.record_latency(attempt, &now.into());
        self.record_end(attempt, Classification::new(Class::Transient), now);
        match self.planned() {
            Some(Planned::Due) => Action::Send,
            // A running call cancels only hedges whose body has overflowed.
            None | Some(Planned::Hedge(_)) => self.abandon_next(Outcome::BodyNotReplayable),
            Some(Planned::Send(_)) => Action::Wait,
        }
    }

    /// When [`timer_fired`](Self::timer_fired) is next needed, given the `running` attempts.
    #[inline(always)]
    pub(crate) fn wake_at<'a>(
        &self,
        running: impl IntoIterator<Item = &'a AttemptInfo>,
    ) -> Option<Instant> {
        let planned = match self.planned() {
            Some(Planned::Hedge(at) | Planned::Send(at)) => Some(at),
            None | Some(Planned::Due) => None,
        };
        let mut wake = self.expiry();
        for attempt in running {
            wake = Expiry::earlier(wake, attempt.expiry(&self.rules));
        }
        earlier(planned, wake.map(Expiry::instant))
    }

    /// Finds what is due now. That may be nothing, if an upload has moved the timeouts.
    #[cold]
    pub(crate) fn timer_fired<'a>(
        &mut self,
        running: impl IntoIterator<Item = &'a AttemptInfo> + Clone,
        replayable: bool,
        now: Instant,
    ) -> Action {
        for attempt in running.clone() {
            self.record_upload_progress(attempt);
        }
        let expiry = |attempt: &AttemptInfo| {
            Some((
                Expiry::earlier(attempt.expiry(&self.rules), self.expiry())?.instant(),
                attempt.number,
            ))
        };
        if let Some((_, number)) = running
            .into_iter()
            .filter_map(expiry)
            .min()
            .filter(|(at, _)| *at <= now)
        {
            return Action::TimeOut(number);
        }
        match self.planned() {
            _ if self.is_late(now) => Action::Stop(Outcome::DeadlineExceeded),
            Some(Planned::Due) => Action::Send,
            Some(Planned::Send(at)) if at <= now => self.plan(Duration::ZERO, now),
            Some(Planned::Hedge(at)) if at <= now => {
                let situation = Situation {
                    replayable,
                    ..self.situation(now)
                };
                self.retry(&situation, now)
                    .unwrap_or_else(|outcome| self.abandon_next(outcome))
            }
            _ => Action::Wait,
        }
    }

    /// Cancels the planned attempt, because it cannot be sent. The call goes on while others run.
    #[cold]
    pub(crate) fn abandon_next(&mut self, outcome: Outcome) -> Action {
        self.state().cancel_planned();
        if self.running == 0 {
            Action::Stop(outcome)
        } else {
            Action::Wait
        }
    }

    /// Cancels the planned attempt and all later ones, because the inner service has failed.
    pub(crate) fn service_failed(&mut self) -> Action {
        self.state().halted = Some(Outcome::PermanentFailure);
        self.abandon_next(Outcome::PermanentFailure)
    }

    /// Records that the running attempt of a download has received `bytes` and stopped.
    ///
    /// The total timeout limits only the time without progress, and enough progress renews the
    /// attempts. The time until the first stop is the caller's own, who may be slow to read.
    pub(crate) fn record_download_progress(
        &mut self,
        attempt: &mut AttemptInfo,
        bytes: u64,
        now: Instant,
    ) {
        if bytes > 0 || self.state.is_none() {
            self.started = now;
        }
        let state = self.state();
        state.downloaded = state.downloaded.saturating_add(bytes);
        if state.downloaded >= RENEWAL_BYTES {
            *state = RetryState::default();
            (self.attempts, attempt.number) = (1, 1);
            self.recorder().0.forget_attempts();
        }
        // Whatever becomes of the later requests, the first was answered.
        self.state().may_have_applied = true;
    }

    /// Ends the call, and returns its report.
    #[cold]
    pub(crate) fn finish(&mut self, outcome: Outcome, now: Instant) -> Report {
        let (outlook, state) = (self.outlook(now), self.state());
        state.cancel_planned();
        let last_wait = state.last_wait(now).filter(|_| outcome != Outcome::Success);
        let wait = outlook.pause.or(last_wait).map(|pause| pause.left(now));
        let summary = Report {
            may_have_applied: state.may_have_applied,
            retry_after: wait.max(
                outlook
                    .rejection
                    .filter(|_| outcome == Outcome::CircuitOpen),
            ),
            elapsed: now - self.started,
            ..Report::unstarted(outcome)
        };
        let (recorder, rules) = self.recorder();
        let report = recorder.finished(rules, summary);
        note_end(&report);
        report
    }

    /// Ends the call, and puts its report on the response or the error.
    #[inline(always)]
    pub(crate) fn finish_with<Res: Incoming>(
        &mut self,
        outcome: Outcome,
        result: Result<Res, Failure>,
        now: &LazyNow,
    ) -> Result<Res, Error> {
        match result {
            Ok(response) if self.recorder.is_none() => Ok(response),
            result => {
                let report = self.finish(outcome, now.get());
                self.protocol.attach_report(result, report, &self.rules)
            }
        }
    }

    /// Whether a limit may still stop the call after it has decided on a retry.
    pub(crate) fn may_be_turned_away(&self) -> bool {
        self.rules.limits().has_admission(&self.scope)
    }

    #[inline]
    pub(crate) fn rules(&self) -> &Rules {
        &self.rules
    }

    #[inline]
    pub(crate) fn head(&self) -> &SavedHead {
        &self.head
    }

    #[inline]
    pub(crate) fn next_number(&self) -> u32 {
        let skipped = self.state.as_ref().map_or(0, |state| state.skipped_numbers);
        self.attempts.saturating_add(skipped + 1)
    }

    /// When the call must end: at its total timeout or at the caller's deadline.
    #[inline]
    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.expiry().map(Expiry::instant)
    }

    #[cold]
    fn fail_attempt(
        &mut self,
        attempt: &AttemptInfo,
        mut result: Classification,
        replayable: bool,
        now: Instant,
    ) -> Action {
        self.record_upload_progress(attempt);
        if self.is_late(now) {
            self.protocol.blame_deadline(&mut result);
        }
        let Classification {
            class,
            wait,
            ends,
            is_misdirected,
            ..
        } = result;
        let is_final = result.is_final();
        let (is_unseen, is_throttled) = (result.is_unseen, self.protocol.is_throttled(&result));
        let safe_to_repeat =
            self.rules.is_repeatable() || !result.may_have_applied() || result.permitted;
        self.record_failure(attempt, result, now);

        let is_first_refusal = is_unseen && !self.state().has_retried_transparently;
        let mut situation = Situation {
            class,
            ends,
            may_retry_transparently: is_first_refusal && self.protocol.has_transparent_retry(),
            safe_to_repeat,
            replayable,
            is_misdirected,
            ..self.situation(now)
        };
        if situation.is_transparent() {
            let is_latest = attempt.number + 1 == self.next_number();
            self.state()
                .replace_transparently(attempt.number, is_latest);
        } else {
            // gRFC A6: the debit comes before the decision, also for the last attempt.
            if is_throttled {
                self.rules.limits().record_failure(&self.scope, now);
            }
            self.state
                .get_or_insert_default()
                .add_backoff(&mut situation, wait, &self.rules);
        }
        match self.retry(&situation, now) {
            Ok(action) => action,
            Err(outcome) if is_final => Action::Stop(outcome),
            Err(outcome) => self.abandon_next(outcome),
        }
    }

    /// Stores what a failed attempt has shown.
    fn record_failure(&mut self, attempt: &AttemptInfo, result: Classification, now: Instant) {
        let (limits, state) = (self.rules.limits(), self.state.get_or_insert_default());
        // The decision that follows replaces any that a parallel attempt's failure led to.
        state.cancel_planned();
        if result.delivery == Delivery::NotSent {
            state.unsent += 1;
            limits.refund(&self.scope, attempt.receipt);
        }
        if !result.may_have_applied() && !state.may_have_applied && self.running == 0 {
            state.route.unpin();
        }
        if let Some(Wait::AtLeast(length) | Wait::Exactly(length)) = result.wait {
            let pause = *state.last_wait.insert(Pause { since: now, length });
            limits.record_wait(
                &self.scope,
                &mut state.route,
                &attempt.permit,
                pause,
                result.is_unavailable,
            );
        }
        let forbidden = (result.wait == Some(Wait::Never)).then_some(Outcome::PermanentFailure);
        state.halted = result.ends.or(forbidden).or(state.halted);
        self.record_end(attempt, result, now);
    }

    /// Asks [`decide`] for a retry or a hedge, and plans it.
    fn retry(&mut self, situation: &Situation, now: Instant) -> Result<Action, Outcome> {
        let mut token = None;
        let reserve = || {
            token = self.rules.limits().reserve(&self.scope, now);
            token.is_some()
        };
        let wait = match decide(situation, reserve) {
            Decision::Stop(outcome) => return Err(outcome),
            Decision::RetryAfter(wait) => wait,
            Decision::RetryTransparently => {
                self.attempts -= 1;
                self.recorder().0.uncount_attempt();
                Duration::ZERO
            }
        };
        self.state().token = token;
        let resend_count = self.attempts;
        let (recorder, rules) = self.recorder();
        recorder.retrying(rules, resend_count, wait);
        Ok(self.plan(wait, now))
    }

    /// Asks the limits for a permit, and decides what their answer means for the call.
    #[inline(never)]
    fn ask_limits(&mut self, now: Instant) -> Action {
        let longest_wait = self
            .time_left(now)
            .map_or(Some(Duration::MAX), TimeLeft::longest_wait)
            .unwrap_or_default();
        let (limits, state) = (self.rules.limits(), self.state.get_or_insert_default());
        // An attempt keeps its permit while it waits for readiness, or it could lose its turn to probe.
        state
            .permit
            .take_if(|permit| limits.is_revoked(&self.scope, &mut state.route, permit, now));
        if state.permit.is_some() {
            return Action::Send;
        }

        let candidate = Candidate {
            is_repeatable: self.rules.is_repeatable(),
            can_wait: !longest_wait.is_zero(),
            draw: if self.scope.is_balanced {
                self.rules.draw()
            } else {
                0.0
            },
        };
        let wait = match limits.admit(&self.scope, &mut state.route, candidate, now) {
            Admission::Go(permit) => {
                state.permit = Some(permit);
                return Action::Send;
            }
            Admission::Paused => {
                let holds = state.holds;
                state.holds = holds.saturating_add(1);
                decide_hold(&self.situation(now), holds)
            }
            Admission::Held(until) => Ok((until - now).min(longest_wait)),
            Admission::Rejected(length) => {
                state.last_wait = Some(Pause { since: now, length });
                Err(Outcome::CircuitOpen)
            }
        };
        match wait {
            Ok(wait) => {
                let (recorder, rules) = self.recorder();
                recorder.waiting(rules, wait);
                // Never `Send`, since the attempt has no permit.
                self.state().planned = Some(Planned::Send(after(now, wait)));
                Action::Wait
            }
            Err(outcome) => self.abandon_next(outcome),
        }
    }

    fn plan_hedge(&mut self, hedge: Hedge, now: Instant) {
        let delay = match hedge {
            Hedge::After(delay) => Some(delay),
            Hedge::AtPercentile(fraction) => {
                self.rules.limits().latency(&self.scope, fraction, now)
            }
        };
        self.state().planned = delay.map(|delay| Planned::Hedge(after(now, delay)));
    }

    fn plan(&mut self, wait: Duration, now: Instant) -> Action {
        let (next, action) = match wait {
            Duration::ZERO => (Planned::Due, Action::Send),
            wait => (Planned::Send(after(now, wait)), Action::Wait),
        };
        self.state().planned = Some(next);
        action
    }

    /// The situation of an attempt that is safe, and that only limits and waits can stop.
    fn situation(&mut self, now: Instant) -> Situation {
        let (outlook, state) = (self.outlook(now), self.state());
        let (halted, unsent, schedule) = (state.halted, state.unsent, self.rules.schedule());
        Situation {
            class: Class::Transient,
            ends: None,
            halted,
            may_retry_transparently: false,
            safe_to_repeat: true,
            server_wait: outlook
                .pause
                .map(|pause| ServerWait::new(pause, self.rules.draw(), now)),
            max_retry_after: schedule.max_retry_after,
            attempt_left: self.attempts < schedule.max_attempts,
            replayable: true,
            backoff: Duration::ZERO,
            has_untried_endpoint: outlook.has_untried_endpoint,
            is_misdirected: false,
            is_circuit_open: outlook.rejection.is_some(),
            is_free: unsent == self.attempts,
            time: self.time_left(now),
        }
    }

    fn outlook(&mut self, now: Instant) -> Outlook {
        let route = &mut self.state.get_or_insert_default().route;
        self.rules.limits().outlook(&self.scope, route, now)
    }

    fn time_left(&self, now: Instant) -> Option<TimeLeft> {
        let (deadline, since) = (
            self.deadline()?,
            self.last_progress().unwrap_or(self.started),
        );
        Some(TimeLeft {
            left: deadline - now,
            total: deadline - since,
        })
    }

    /// Only first attempts are measured. A hedge that wins is by selection a quick one.
    #[inline]
    fn record_latency(&self, attempt: &AttemptInfo, now: &LazyNow) {
        if attempt.number == 1
            && matches!(self.rules.schedule().hedge, Some(Hedge::AtPercentile(_)))
        {
            self.rules
                .limits()
                .record_latency(&self.scope, attempt.started, now.get());
        }
    }

    #[cold]
    fn record_end(&mut self, attempt: &AttemptInfo, result: Classification, now: Instant) {
        self.state().may_have_applied |= result.may_have_applied();
        let (recorder, rules) = self.recorder();
        recorder.attempt_ended(rules, attempt, result, now);
    }

    fn record_upload_progress(&mut self, attempt: &AttemptInfo) {
        if let Some(progress) = attempt.last_progress() {
            let state = self.state();
            state.last_progress = state.last_progress.max(Some(progress));
        }
    }

    #[inline]
    fn is_late(&self, now: Instant) -> bool {
        self.expiry().is_some_and(|expiry| expiry.has_passed(now))
    }

    #[inline(always)]
    fn expiry(&self) -> Option<Expiry> {
        let total = self
            .rules
            .total_timeout()
            .map(|total| total.expiry(self.started, self.last_progress()));
        Expiry::earlier(total, self.rules.deadline().map(Expiry::at))
    }

    #[inline]
    fn planned(&self) -> Option<Planned> {
        self.state.as_ref()?.planned
    }

    #[inline]
    fn may_have_applied(&self) -> bool {
        self.state
            .as_ref()
            .is_some_and(|state| state.may_have_applied)
    }

    #[inline]
    fn last_progress(&self) -> Option<Instant> {
        self.state.as_ref()?.last_progress
    }

    fn state(&mut self) -> &mut RetryState {
        self.state.get_or_insert_default()
    }

    fn recorder(&mut self) -> (&mut Recorder, &Rules) {
        let recorder = self
            .recorder
            .get_or_insert_with(|| Recorder::new(&self.head, &self.rules));
        (recorder, &self.rules)
    }
}

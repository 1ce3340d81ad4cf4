//! The state machine of one call.

use std::task::{Context, Poll, ready};
use std::time::Duration;

use http::Method;
use tracing::Span;

use super::classification::Delivery;
use super::classifier::Classifier;
use super::deadlines::Deadlines;
use super::decide::{
    Decision, ServerWait, Situation, TimeLeft, decide, decide_hold, wait_for_ready,
};
use super::nested::{self, Running};
use super::protocol::Protocol;
use super::recorder::{Recorder, Subject};
use super::state::RetryState;
use super::{AttemptInfo, Classification, Failure, InnerCalls};
use crate::body::Upload;
use crate::classify::{Safety, Wait};
use crate::limit::{Admission, CallLimits, Candidate, Key, Outlook, Pause, Permit, Receipt, Scope};
use crate::message::{Incoming, Outgoing, SavedHead};
use crate::policy::{Hedge, Policy, Replay, Rules, Timeout};
use crate::time::{Instant, after, earlier};
use crate::types::{Class, Error, Outcome, Report, RequestHead};

/// This much progress of a download renews its attempts.
const RENEWAL_BYTES: u64 = 64 << 10;
/// A server may answer with less than was asked for this often, and once more for each of these
/// many bytes that it sends. Further short answers count as failures.
const FREE_SHORT_PARTS: u64 = 8;
const BYTES_PER_SHORT_PART: u64 = 1 << 10;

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
    limits: Box<CallLimits>,
    head: SavedHead,
    started: Instant,
    /// The length of a body in memory, for which the default timeouts allow.
    body_length: u64,
    /// How many attempts have started, less those that gRPC does not count.
    attempts: u32,
    running: u32,
    /// Whether any attempt that has ended may have reached the server's application.
    may_have_applied: bool,
    planned: Option<Planned>,
    /// Whether its timer has ever fired.
    has_woken: bool,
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

/// An attempt that waits for its time.
#[derive(Clone, Copy)]
enum Planned {
    /// A parallel copy, if the rules allow one when the time has come.
    Hedge(Instant),
    /// An attempt that is decided on and paid for.
    Send(Instant),
    /// The same, in a queue until it is offered the turn or until this time.
    Queued(Instant),
    /// The same, when its time has come.
    Due,
}

/// The guard of [`Call::enter`].
pub(crate) struct Entered<'a> {
    _span: Option<tracing::span::Entered<'a>>,
    _shared: Option<nested::Shared>,
}

impl Call {
    /// The call of a request to the retry layer. It adds an idempotency key if the policy says so.
    pub(crate) fn for_request(
        request: &mut impl Outgoing,
        policy: Policy,
        service: Key,
        now: Instant,
    ) -> Self {
        let mut head = request.head();
        let mut scope = Scope::default();
        let (mut rules, protocol) = Rules::for_request(policy, &head, |rules| {
            scope = rules.limits().scope(&head, service);
            Protocol::detect(&head, rules, &mut scope, now)
        });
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
        let mut scope = Scope::default();
        let detect = |rules: &mut Rules| Protocol::detect(head, rules, &mut scope, now);
        let (mut rules, protocol) = Rules::for_request(policy.clone(), head, detect);
        // Two requests for the same bytes would gain nothing.
        rules.schedule_mut().hedge = None;
        if head.method == Method::GET && rules.is_repeatable() {
            rules.replay = Replay::Always;
        }
        let head = SavedHead::new(head, rules.replay);
        let mut call = Self::new(rules, protocol, scope, head, now);
        // The inner retry layer reports the start of each request.
        call.recorder().0.is_open = false;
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

    fn new(rules: Rules, protocol: Protocol, scope: Scope, head: SavedHead, now: Instant) -> Self {
        Self {
            limits: Box::new(CallLimits::new(
                rules.limits(),
                scope,
                rules.is_repeatable(),
                now,
            )),
            rules,
            protocol,
            head,
            started: now,
            body_length: 0,
            attempts: 0,
            running: 0,
            may_have_applied: false,
            planned: Some(Planned::Due),
            has_woken: false,
            state: None,
            recorder: None,
        }
    }

    /// Decides whether the attempt that is due may go now.
    ///
    /// Ask again just before sending, since another call may have been told to wait meanwhile.
    pub(crate) fn admit(&mut self, is_ready: bool, now: Instant) -> Action {
        if self.is_late(now) {
            return self.abandon_next(Outcome::DeadlineExceeded);
        }
        if self.rules.limits().is_shutting_down() {
            return self.abandon_next(Outcome::ShuttingDown);
        }
        // A call that has state may have been named a wait of its own.
        if self.state.is_some() || self.limits.may_reject(self.rules.limits()) {
            self.ask_limits(is_ready, now)
        } else {
            Action::Send
        }
    }

    /// Counts an attempt that goes out now, completes its `request`, and plans its hedge.
    pub(crate) fn start_attempt(
        &mut self,
        request: &mut impl Outgoing,
        upload: Upload,
        now: Instant,
    ) -> AttemptInfo {
        let upload = match upload {
            Upload::Streamed(upload) => Some(upload),
            Upload::InMemory(length) => {
                self.body_length = self.body_length.max(length);
                None
            }
        };
        let number = self.next_number();
        let mut previous_attempts = self.attempts;
        (self.attempts, self.running) = (self.attempts.saturating_add(1), self.running + 1);
        self.planned = None;
        let mut attempt = AttemptInfo {
            number,
            is_hedge: self.running > 1,
            started: now,
            permit: Permit::default(),
            receipt: Receipt::default(),
            inner: InnerCalls::default(),
            upload,
        };
        if let Some(state) = &mut self.state {
            let replaced = state.start_planned(&mut attempt, &self.rules, &mut self.limits);
            previous_attempts = replaced.map_or(previous_attempts, |number| number - 1);
            if let Some(origin) = attempt.permit.origin() {
                request.set_origin(origin);
            }
        }

        let limit = || self.deadlines().limit(&attempt);
        self.protocol
            .write_headers(request.headers_mut(), &self.rules, previous_attempts, limit);
        if self.rules.is_observed() {
            self.record_start(&attempt);
        }
        if let Some(hedge) = self.rules.hedge() {
            self.plan_hedge(hedge, now);
        }
        attempt
    }

    /// Enters the span of `attempt`, and lets calls inside it see the other attempts. Both last until
    /// the guard is dropped.
    pub(crate) fn enter(&self, attempt: &AttemptInfo) -> Option<Entered<'_>> {
        if self.state.is_none() && !self.rules.telemetry().has_spans {
            return None;
        }
        self.enter_with_state(attempt.number)
    }

    /// Runs `poll` for `attempt`, and learns of the retrying calls inside it.
    pub(crate) fn poll_attempt<T>(
        &mut self,
        attempt: &mut AttemptInfo,
        poll: impl FnOnce() -> T,
    ) -> T {
        let entered = self.enter(attempt);
        let polled = attempt.inner.watch(poll);
        drop(entered);
        if attempt.inner.has_notes() {
            self.record_inner(attempt);
        }
        polled
    }

    /// Reads the result of `attempt`, for [`end_attempt`](Self::end_attempt).
    pub(crate) fn classifier<'a>(&'a self, attempt: &'a AttemptInfo) -> Classifier<'a> {
        Classifier {
            rules: &self.rules,
            protocol: &self.protocol,
            head: &self.head,
            attempt,
            other_may_have_applied: self.running > 1 || self.may_have_applied,
        }
    }

    /// Records the wait in the head of a `response` whose body is still to come, or is not wanted.
    ///
    /// It holds from now on, whatever becomes of the attempt.
    pub(crate) fn head_arrived(
        &mut self,
        attempt: &AttemptInfo,
        response: &impl Incoming,
        now: Instant,
    ) {
        let is_new = !self
            .state
            .as_ref()
            .is_some_and(|state| state.has_failing_head(attempt));
        let Some(head) = is_new
            .then(|| self.classifier(attempt).head(response))
            .flatten()
        else {
            return;
        };
        if let Some(wait) = head.wait {
            self.record_wait(attempt, wait, head.is_unavailable, now);
        }
        self.state().failing_heads.push((attempt.number, head.wait));
    }

    /// Records how an attempt ended, and decides what follows.
    ///
    /// `replayable` says whether the request's body can be sent again.
    pub(crate) fn end_attempt(
        &mut self,
        attempt: &AttemptInfo,
        result: Classification,
        replayable: impl FnOnce() -> bool,
        now: Instant,
    ) -> Action {
        self.running -= 1;
        self.record_health(attempt, &result, now);
        if result.class != Class::Success {
            return self.fail_attempt(attempt, result, replayable(), now);
        }
        self.rules.limits().record_success(&self.limits.scope, now);
        self.record_latency(attempt, now);
        if self.recorder.is_some() {
            self.record_success(attempt, result, now);
        }
        Action::Stop(Outcome::Success)
    }

    /// Records an attempt that was dropped while it ran.
    pub(crate) fn cancel_attempt(&mut self, attempt: &AttemptInfo, now: Instant) -> Action {
        self.running -= 1;
        // Without the slow attempts that lose to their hedges, the percentile would drift down.
        self.record_latency(attempt, now);
        // An attempt that has hung and lost to its successor counts as the timeout that it was.
        if attempt.number == 1 && self.state().is_overdue(attempt) {
            self.record_health(attempt, &Classification::timeout(), now);
        }
        let mut result = Classification::new(Class::Transient);
        result.inner = attempt.inner.gave_up_for_good().cloned().map(Box::new);
        self.state().inner_attempts.cancel(&attempt.inner);
        self.record_dropped(attempt, result, now);
        match self.planned {
            Some(Planned::Due) => Action::Send,
            // A running call cancels only hedges whose body has overflowed.
            None | Some(Planned::Hedge(_)) => self.abandon_next(Outcome::BodyNotReplayable),
            Some(Planned::Send(_) | Planned::Queued(_)) => Action::Wait,
        }
    }

    /// Whether `attempt` must give way to the next one, for which the inner service is not ready.
    pub(crate) fn needs_permit_of(&self, attempt: &AttemptInfo) -> bool {
        let is_in_the_way = |state: &RetryState| !state.was_cut && state.is_overdue(attempt);
        self.state.as_deref().is_some_and(is_in_the_way) && attempt.inner.running().is_none()
    }

    /// Records that such an attempt was dropped. The next one stays planned.
    pub(crate) fn displace_attempt(&mut self, attempt: &AttemptInfo, now: Instant) {
        self.running -= 1;
        self.state().was_cut = true;
        self.record_health(attempt, &Classification::timeout(), now);
        self.record_dropped(attempt, Classification::timeout(), now);
    }

    /// Tells an outer call, if one is polling this one, that it goes on with its `running` attempts.
    pub(crate) fn note_pending<'a, I: IntoIterator<Item = &'a AttemptInfo>>(
        &mut self,
        running: impl FnOnce() -> I,
    ) {
        if nested::is_watched() {
            self.note_running(&mut running().into_iter(), Instant::now());
        }
    }

    /// When [`timer_fired`](Self::timer_fired) is next needed, given the `running` attempts.
    pub(crate) fn wake_at<'a, I: IntoIterator<Item = &'a AttemptInfo>>(
        &self,
        running: impl FnOnce() -> I,
    ) -> Option<Instant> {
        let planned = match self.planned {
            Some(Planned::Hedge(at) | Planned::Send(at) | Planned::Queued(at)) => Some(at),
            None | Some(Planned::Due) => None,
        };
        let timeout = match self.has_woken {
            // Most calls end long before any timeout, so a time that is not too late will do.
            false => self.deadlines().earliest(),
            true => self.next_timeout(&mut running().into_iter()),
        };
        earlier(planned, timeout)
    }

    fn next_timeout(&self, running: &mut dyn Iterator<Item = &AttemptInfo>) -> Option<Instant> {
        let deadlines = self.deadlines();
        let mut wake = if self.running == 0 {
            deadlines.call()
        } else {
            None
        };
        for attempt in running {
            wake = earlier(wake, deadlines.next(attempt));
        }
        wake
    }

    /// Finds what is due now. That may be nothing, if an upload has moved the timeouts.
    pub(crate) fn timer_fired<'a>(
        &mut self,
        running: impl IntoIterator<Item = &'a AttemptInfo> + Clone,
        replayable: bool,
        now: Instant,
    ) -> Action {
        self.has_woken = true;
        // The layer cannot measure a body of the user's own type.
        self.body_length = self
            .body_length
            .max(self.head.content_length().unwrap_or_default());
        let mut is_inner_retrying = false;
        for attempt in running.clone() {
            self.record_progress(attempt, now);
            if let Some(inner) = attempt.inner.running() {
                is_inner_retrying |= inner.is_retrying;
                if let Some(wait) = inner.report.retry_after {
                    self.record_wait(attempt, wait, false, now);
                }
            }
        }
        for attempt in running {
            if let Some(action) = self.check_timeouts(attempt, replayable, now) {
                return action;
            }
        }
        match self.planned {
            _ if self.running == 0 && self.is_late(now) => Action::Stop(Outcome::DeadlineExceeded),
            Some(Planned::Due) => Action::Send,
            Some(Planned::Send(at) | Planned::Queued(at)) if at <= now => {
                self.plan(Duration::ZERO, now)
            }
            // Each copy of an upgrade would open a session, and an inner layer's copies are enough.
            Some(Planned::Hedge(at))
                if at <= now && (is_inner_retrying || self.head.is_upgrade()) =>
            {
                self.planned = None;
                Action::Wait
            }
            Some(Planned::Hedge(at)) if at <= now => self.hedge(replayable, now),
            _ => Action::Wait,
        }
    }

    /// Stops a call that is between attempts once a shutdown has begun.
    pub(crate) fn poll_shutdown(&mut self, cx: &mut Context<'_>) -> Poll<Action> {
        if matches!(self.planned, Some(Planned::Queued(_))) && self.limits.poll_turn(cx).is_ready()
        {
            self.planned = Some(Planned::Due);
            return Poll::Ready(Action::Send);
        }
        let shutdown = self.rules.limits().shutdown.as_ref();
        let Some(shutdown) = shutdown.filter(|_| self.is_between_attempts()) else {
            return Poll::Pending;
        };
        let listener = &mut self.state.get_or_insert_default().shutdown_listener;
        ready!(shutdown.poll_begun(listener, cx));
        Poll::Ready(self.abandon_next(Outcome::ShuttingDown))
    }

    /// Cancels the planned attempt, because it cannot be sent. The call goes on while others run.
    pub(crate) fn abandon_next(&mut self, outcome: Outcome) -> Action {
        self.cancel_planned();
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
        if bytes > 0 || !self.may_have_applied {
            self.started = now;
        }
        let state = self.state();
        state.downloaded = state.downloaded.saturating_add(bytes);
        if state.downloaded >= RENEWAL_BYTES {
            state.renew();
            (self.attempts, attempt.number, self.planned) = (1, 1, None);
            self.recorder().0.forget_attempts();
        }
        // Whatever becomes of the later requests, the first was answered.
        self.may_have_applied = true;
    }

    /// Whether a download whose last answer was whole, but short, may ask for more at once.
    pub(crate) fn admit_short_part(&mut self, now: Instant) -> bool {
        let is_held = self.outlook(now).pause.is_some() || self.rules.limits().is_shutting_down();
        let state = self.state();
        state.short_parts += 1;
        !is_held && state.short_parts <= FREE_SHORT_PARTS + state.downloaded / BYTES_PER_SHORT_PART
    }

    /// Ends the call, and returns its report.
    pub(crate) fn finish(&mut self, outcome: Outcome, now: Instant) -> Report {
        self.cancel_planned();
        let mut report = self.summary(outcome, now);
        let (recorder, call) = self.recorder();
        recorder.finished(call, &mut report);
        nested::note_end(&report);
        report
    }

    /// Ends the call, and puts its report on the response or the error.
    pub(crate) fn finish_with<Res: Incoming>(
        &mut self,
        outcome: Outcome,
        result: Result<Res, Failure>,
        now: Instant,
    ) -> Result<Res, Error> {
        match result {
            Ok(response) if self.recorder.is_none() => Ok(response),
            result => self.finish_recorded(outcome, result, now),
        }
    }

    fn finish_recorded<Res: Incoming>(
        &mut self,
        outcome: Outcome,
        result: Result<Res, Failure>,
        now: Instant,
    ) -> Result<Res, Error> {
        let report = self.finish(outcome, now);
        match result {
            // A success at the first attempt carries no report, even if an observer has seen one.
            Ok(response) if outcome == Outcome::Success && report.history.len() == 1 => {
                Ok(response)
            }
            result => self.protocol.attach_report(result, report, &self.rules),
        }
    }

    /// Whether a limit may still stop the call after it has decided on a retry.
    pub(crate) fn may_be_turned_away(&self) -> bool {
        self.limits.may_reject(self.rules.limits())
    }

    pub(crate) fn is_between_attempts(&self) -> bool {
        self.running == 0
    }

    pub(crate) fn rules(&self) -> &Rules {
        &self.rules
    }

    pub(crate) fn head(&self) -> &SavedHead {
        &self.head
    }

    pub(crate) fn next_number(&self) -> u32 {
        let skipped = self.state.as_ref().map_or(0, |state| state.skipped_numbers);
        self.attempts.saturating_add(skipped + 1)
    }

    /// When the call must end: at its total timeout or at the caller's deadline.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.deadlines().call()
    }

    pub(crate) fn is_late(&self, now: Instant) -> bool {
        self.deadlines().is_late(now)
    }

    fn enter_with_state(&self, number: u32) -> Option<Entered<'_>> {
        let recorder = self.recorder.as_ref();
        let span = recorder.and_then(|recorder| recorder.span(number));
        let shared = self.state.as_ref().and_then(|state| {
            nested::note_pin(self.limits.pin());
            state.inner_attempts.share(number, self.running)
        });
        (span.is_some() || shared.is_some()).then(|| Entered {
            _span: span.map(Span::enter),
            _shared: shared,
        })
    }

    fn record_inner(&mut self, attempt: &AttemptInfo) {
        self.state()
            .inner_attempts
            .update(attempt.number, &attempt.inner, Instant::now());
    }

    /// Deals with the timeouts of one running attempt. `None` if they call for nothing.
    fn check_timeouts(
        &mut self,
        attempt: &AttemptInfo,
        replayable: bool,
        now: Instant,
    ) -> Option<Action> {
        let has_passed = |expiry: Option<Instant>| expiry.is_some_and(|expiry| expiry <= now);
        if has_passed(self.deadlines().total(attempt)) {
            return Some(Action::TimeOut(attempt.number));
        }
        if !has_passed(self.deadlines().attempt(attempt)) {
            return None;
        }
        if matches!(self.rules.attempt_timeout(), Some(Timeout::Fixed(_)))
            || self.state().has_failing_head(attempt)
        {
            return Some(Action::TimeOut(attempt.number));
        }

        // The default timeout is only a guess that the connection is dead, so it must not end a call
        // that works. An inner retry layer makes that guess itself.
        self.state().overdue.push(attempt.number);
        if attempt.inner.running().is_some() {
            return None;
        }
        if self.rules.safety == Safety::Hedgeable && !self.head.is_upgrade() {
            let is_planned = matches!(self.planned, Some(Planned::Send(_) | Planned::Due));
            return (!is_planned).then(|| self.hedge(replayable, now));
        }
        // Two copies of this request must not run at once, so it is cut, but only for a retry.
        let situation = Situation {
            replayable,
            ..self.situation(now)
        };
        let can_pay = || {
            self.rules
                .limits()
                .reserve(&self.limits.scope, now)
                .is_some()
        };
        if let Decision::Stop(_) = decide(&situation, can_pay) {
            return None;
        }
        self.state().was_cut = true;
        Some(Action::TimeOut(attempt.number))
    }

    fn hedge(&mut self, replayable: bool, now: Instant) -> Action {
        let situation = Situation {
            replayable,
            ..self.situation(now)
        };
        self.retry(&situation, now)
            .unwrap_or_else(|outcome| self.abandon_next(outcome))
    }

    fn fail_attempt(
        &mut self,
        attempt: &AttemptInfo,
        mut result: Classification,
        replayable: bool,
        now: Instant,
    ) -> Action {
        self.record_progress(attempt, now);
        result.add_cut_call(attempt);
        if self.is_late(now) {
            self.protocol.blame_deadline(&mut result);
        } else if self
            .deadlines()
            .attempt(attempt)
            .is_some_and(|expiry| expiry <= now)
        {
            self.protocol.blame_attempt_timeout(&mut result);
        }
        let is_waiting_for_ready = self.rules.waits_for_ready
            && result.delivery == Delivery::NotSent
            && result.is_unavailable;
        let Classification {
            class,
            wait,
            ends,
            is_misdirected,
            delivery,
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
                self.rules.limits().record_failure(&self.limits.scope, now);
            }
            self.state.get_or_insert_default().add_backoff(
                &mut situation,
                wait,
                delivery,
                &self.rules,
                &mut self.limits,
            );
            if is_waiting_for_ready {
                wait_for_ready(&mut situation, now - self.started);
                let state = self.state();
                (state.unsent, state.skipped_numbers) =
                    (state.unsent - 1, state.skipped_numbers + 1);
                self.attempts -= 1;
            }
        }
        match self.retry(&situation, now) {
            Ok(action) => action,
            Err(outcome) if is_final => Action::Stop(outcome),
            Err(outcome) => self.abandon_next(outcome),
        }
    }

    /// Stores a success that will be reported. Our report replaces that of an inner call, so it takes
    /// over any wait that was named to that one.
    fn record_success(&mut self, attempt: &AttemptInfo, result: Classification, now: Instant) {
        if let Some(length) = result.inner.as_ref().and_then(|inner| inner.retry_after) {
            self.state();
            self.limits
                .waits_mut()
                .hold_all(Pause { since: now, length }, now);
        }
        self.record_end(attempt, result, now);
    }

    /// Stores what a failed attempt has shown.
    fn record_failure(&mut self, attempt: &AttemptInfo, result: Classification, now: Instant) {
        // The decision that follows replaces any that a parallel attempt's failure led to.
        self.cancel_planned();
        let (limits, state) = (self.rules.limits(), self.state.get_or_insert_default());
        if result.delivery == Delivery::NotSent {
            state.unsent += 1;
            limits.refund(&self.limits.scope, attempt.receipt);
        }
        if !result.may_have_applied() && !self.may_have_applied && self.running == 0 {
            self.limits.unpin();
        }
        let forbidden = (result.wait == Some(Wait::Never)).then_some(Outcome::PermanentFailure);
        state.halted = result.ends.or(forbidden).or(state.halted);
        self.record_dropped(attempt, result, now);
    }

    /// Stores what is to be learnt from any attempt that did not succeed.
    fn record_dropped(&mut self, attempt: &AttemptInfo, mut result: Classification, now: Instant) {
        result.add_cut_call(attempt);
        let state = self.state();
        state
            .inner_attempts
            .end(attempt.number, result.inner.as_deref(), now);
        // A wait that was in the head is already running.
        let from_head = state.forget(attempt);
        if let Some(Wait::AtLeast(wait) | Wait::Exactly(wait)) = result.wait
            && from_head < Some(wait)
        {
            self.record_wait(attempt, wait, result.is_unavailable, now);
        }
        self.record_end(attempt, result, now);
    }

    fn record_wait(
        &mut self,
        attempt: &AttemptInfo,
        length: Duration,
        is_unavailable: bool,
        now: Instant,
    ) {
        let state = self.state.get_or_insert_default();
        let pause = *state.last_wait.insert(Pause { since: now, length });
        self.limits
            .record_wait(self.rules.limits(), &attempt.permit, pause, is_unavailable);
    }

    fn record_health(&mut self, attempt: &AttemptInfo, result: &Classification, now: Instant) {
        if let Some(feedback) = result.feedback() {
            let (limits, permit) = (self.rules.limits(), &attempt.permit);
            self.limits
                .record_health(limits, permit, feedback, attempt.started, now);
        }
    }

    /// The parts of the report that the recorder does not know.
    fn summary(&mut self, outcome: Outcome, now: Instant) -> Report {
        Report {
            may_have_applied: self.may_have_applied,
            retry_after: self
                .state
                .is_some()
                .then(|| self.wait_left(outcome, now))
                .flatten(),
            elapsed: now - self.started,
            ..Report::unstarted(outcome)
        }
    }

    /// When the caller may come back.
    fn wait_left(&mut self, outcome: Outcome, now: Instant) -> Option<Duration> {
        let (outlook, longest) = (self.outlook(now), self.limits.waits().longest(now));
        let state = self.state();
        let wait = match outcome {
            // An outer layer may follow up with another request, which could go to any tier.
            Outcome::Success => Pause::later(outlook.pause, longest, now),
            _ => outlook.pause.or(state.last_wait(now)),
        };
        let rejection = outlook
            .rejection
            .filter(|_| outcome == Outcome::CircuitOpen);
        wait.map(|pause| pause.left(now)).max(rejection)
    }

    fn note_running(&mut self, running: &mut dyn Iterator<Item = &AttemptInfo>, now: Instant) {
        let mut is_retrying = self.attempts > 1 || self.planned.is_some();
        let (mut summary, mut attempts) = (self.summary(Outcome::Success, now), self.running);
        for inner in running.filter_map(|attempt| attempt.inner.running()) {
            is_retrying |= inner.is_retrying;
            attempts = attempts.saturating_add(inner.report.attempts.saturating_sub(1));
            summary.retry_after = summary.retry_after.max(inner.report.retry_after);
        }
        let report = self.recorder().0.so_far(attempts, summary);
        nested::note_running(Running {
            report,
            is_retrying,
        });
    }

    /// Asks [`decide`] for a retry or a hedge, and plans it.
    fn retry(&mut self, situation: &Situation, now: Instant) -> Result<Action, Outcome> {
        let mut token = None;
        let reserve = || {
            token = self.rules.limits().reserve(&self.limits.scope, now);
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
        let (recorder, call) = self.recorder();
        recorder.retrying(call, resend_count, wait);
        Ok(self.plan(wait, now))
    }

    /// Asks the limits for a permit, and decides what their answer means for the call.
    fn ask_limits(&mut self, is_ready: bool, now: Instant) -> Action {
        // An inner call may have used the attempt since it was planned.
        if !self.has_attempt_left() {
            return self.abandon_next(Outcome::RetryExhausted);
        }
        let longest_wait = self
            .deadlines()
            .time_left(now)
            .map_or(Some(Duration::MAX), TimeLeft::longest_wait)
            .unwrap_or_default();
        let (limits, state) = (self.rules.limits(), self.state.get_or_insert_default());
        state.follow_others(&self.rules, &mut self.limits, now);
        let candidate = Candidate {
            is_repeatable: self.rules.is_repeatable(),
            is_ready,
            // A hedge never queues.
            wait_until: if self.running == 0 {
                after(now, longest_wait)
            } else {
                now
            },
        };
        let wait = match self
            .limits
            .admit(limits, candidate, || self.rules.draw(), now)
        {
            Admission::Go(permit) => {
                state.permit = Some(permit);
                return Action::Send;
            }
            Admission::WhenReady => return Action::Send,
            Admission::NoEndpoint => Err(Outcome::NotIdempotent),
            Admission::Paused => {
                let holds = state.holds;
                state.holds = holds.saturating_add(1);
                decide_hold(&self.situation(now), holds)
            }
            Admission::Queued(until) => {
                if !std::mem::replace(&mut state.is_queued, true) {
                    let (recorder, call) = self.recorder();
                    recorder.held(call, until - now);
                }
                self.planned = Some(Planned::Queued(until));
                return Action::Wait;
            }
            Admission::Rejected(length) => {
                state.last_wait = Some(Pause { since: now, length });
                Err(Outcome::CircuitOpen)
            }
        };
        match wait {
            Ok(wait) => {
                let (recorder, call) = self.recorder();
                recorder.held(call, wait);
                // Never `Send`, since the attempt has no permit.
                self.planned = Some(Planned::Send(after(now, wait)));
                Action::Wait
            }
            Err(outcome) => self.abandon_next(outcome),
        }
    }

    fn plan_hedge(&mut self, hedge: Hedge, now: Instant) {
        let delay = match hedge {
            Hedge::After(delay) => Some(delay),
            Hedge::AtPercentile(fraction) => {
                self.rules
                    .limits()
                    .latency(&self.limits.scope, fraction, now)
            }
        };
        self.planned = delay.map(|delay| Planned::Hedge(after(now, delay)));
    }

    fn plan(&mut self, wait: Duration, now: Instant) -> Action {
        let (next, action) = match wait {
            Duration::ZERO => (Planned::Due, Action::Send),
            wait => (Planned::Send(after(now, wait)), Action::Wait),
        };
        self.planned = Some(next);
        action
    }

    /// The situation of an attempt that is safe, and that only limits and waits can stop.
    fn situation(&mut self, now: Instant) -> Situation {
        let (outlook, state) = (self.outlook(now), self.state());
        let (halted, unsent) = (state.halted, state.unsent);
        let attempt_left = self.has_attempt_left();
        let schedule = self.rules.schedule();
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
            attempt_left,
            replayable: true,
            backoff: Duration::ZERO,
            has_untried_endpoint: outlook.has_untried_endpoint,
            is_misdirected: false,
            is_circuit_open: outlook.rejection.is_some(),
            is_shutting_down: self.rules.limits().is_shutting_down(),
            is_free: unsent == self.attempts,
            time: self.deadlines().time_left(now),
        }
    }

    /// Layers that are stacked share their attempts.
    fn has_attempt_left(&mut self) -> bool {
        let others = self.state().inner_attempts.others().attempts;
        self.attempts == 0
            || self.attempts.saturating_add(others) < self.rules.schedule().max_attempts
    }

    fn outlook(&mut self, now: Instant) -> Outlook {
        let state = self.state.get_or_insert_default();
        state.follow_others(&self.rules, &mut self.limits, now);
        self.limits.outlook(self.rules.limits(), now)
    }

    /// Only first attempts are measured. A hedge that wins is by selection a quick one.
    fn record_latency(&self, attempt: &AttemptInfo, now: Instant) {
        if attempt.number == 1
            && matches!(self.rules.schedule().hedge, Some(Hedge::AtPercentile(_)))
        {
            self.rules
                .limits()
                .record_latency(&self.limits.scope, attempt.started, now);
        }
    }

    fn record_start(&mut self, attempt: &AttemptInfo) {
        let rpc_system = self.protocol.rpc_system();
        let (recorder, call) = self.recorder();
        recorder.attempt_started(call, attempt, rpc_system);
    }

    fn record_end(&mut self, attempt: &AttemptInfo, result: Classification, now: Instant) {
        self.may_have_applied |= result.may_have_applied();
        let (recorder, call) = self.recorder();
        recorder.attempt_ended(call, attempt, result, now);
    }

    fn record_progress(&mut self, attempt: &AttemptInfo, now: Instant) {
        let progress = self.deadlines().progress(attempt);
        self.state().record_progress(attempt, progress, now);
    }

    fn deadlines(&self) -> Deadlines<'_> {
        Deadlines {
            rules: &self.rules,
            started: self.started,
            body_length: self.body_length,
            state: self.state.as_deref(),
        }
    }

    /// Drops the planned attempt, and frees all that was reserved for it.
    fn cancel_planned(&mut self) {
        self.limits.leave_queue();
        self.planned = None;
        if let Some(state) = &mut self.state {
            state.release_planned();
        }
    }

    fn state(&mut self) -> &mut RetryState {
        self.state.get_or_insert_default()
    }

    fn recorder(&mut self) -> (&mut Recorder, Subject<'_>) {
        let call = Subject {
            rules: &self.rules,
            head: &self.head,
        };
        let recorder = self.recorder.get_or_insert_with(|| {
            #[cfg_attr(not(feature = "metrics-0_25"), expect(unused_mut))]
            let mut recorder = Recorder::new(call);
            #[cfg(feature = "metrics-0_25")]
            if let Some(metrics) = self.rules.telemetry().metrics.clone() {
                let metrics =
                    crate::telemetry::CallMetrics::new(metrics, self.limits.scope, self.started);
                recorder.metrics = Some(Box::new(metrics));
            }
            recorder
        });
        (recorder, call)
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if let Some(recorder) = self.recorder.as_mut().filter(|recorder| recorder.is_open) {
            recorder.dropped(Subject {
                rules: &self.rules,
                head: &self.head,
            });
        }
    }
}

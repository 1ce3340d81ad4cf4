//! The life of one call. The methods come in the order in which a retried call meets them.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http::Extensions;
use smallvec::SmallVec;

use super::attempt::RunningAttempt;
use super::deadlines::{Deadlines, Expired};
use super::decide::{Decision, Situation, decide, decide_hold};
use super::nested::{Known, Nesting, Stage};
use super::recorder::Recorder;
use super::retries::Retries;
use super::tally::Tally;
use super::{Arrived, Classification, Classifier, Failure, Subject, Transport};
use crate::body::{Upload, UploadHandle};
use crate::classify::Safety;
use crate::limit::{Admission, CallLimits, Candidate, Permit, ShutdownListener};
use crate::message::{Incoming, Outgoing};
use crate::time::{Instant, Timer, after, earlier};
use crate::types::{Attempt, Class, Error, Outcome, Report};

/// One call, from its request to its result. It does its I/O through a [`Transport`].
///
/// - Until it stops, it has an attempt that is running or planned, so it cannot hang.
/// - It holds a budget token only while an attempt is planned, and a permit only while one runs.
pub(crate) struct Call {
    pub(crate) subject: Subject,
    next: Next,
    running: SmallVec<[RunningAttempt; 1]>,
    next_id: u32,
    limits: CallLimits,
    deadlines: Deadlines,
    retries: Retries,
    tally: Tally,
    recorder: Recorder,
    nesting: Nesting,
    shutdown: ShutdownListener,
}

/// What comes next, besides the end of a running attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Next {
    Nothing,
    /// A parallel copy, if the rules allow one at this time.
    Hedge(Instant),
    /// An attempt that is decided on and paid for sleeps until this time.
    Backoff(Instant),
    /// It waits in a queue for its turn, or until this time.
    Queue(Instant),
    /// It goes as soon as the inner service is ready.
    Readiness,
    Stop(Outcome),
}

impl Call {
    pub(crate) fn new(subject: Subject, now: Instant) -> Self {
        let rules = &subject.rules;
        let mut nesting = Nesting::default();
        if subject.target.is_some() {
            nesting.join(&subject);
        }
        Self {
            next: Next::Readiness,
            running: SmallVec::new(),
            next_id: 0,
            limits: CallLimits::new(rules.limits(), subject.scope, rules.is_repeatable(), now),
            deadlines: Deadlines::new(now),
            retries: Retries::default(),
            tally: Tally::default(),
            recorder: Recorder::new(&subject),
            nesting,
            shutdown: ShutdownListener::default(),
            subject,
        }
    }

    /// The loop. When it returns an outcome, nothing is running, and the call must be finished.
    pub(crate) fn poll(
        &mut self,
        transport: &mut impl Transport,
        mut timer: Pin<&mut Timer>,
        cx: &mut Context<'_>,
    ) -> Poll<Outcome> {
        self.nesting.join(&self.subject);
        if self.deadlines.is_first_polled_late(&self.subject.rules) {
            self.timer_fired(transport);
        }
        loop {
            debug_assert!(self.next != Next::Nothing || !self.running.is_empty());
            if let Next::Stop(outcome) = self.next {
                while !self.running.is_empty() {
                    self.cancel_attempt(0, transport, Classification::cancelled());
                }
                timer.stop();
                return Poll::Ready(outcome);
            }
            // Results come first, so that an answer which arrives at the deadline is not lost.
            if let Poll::Ready(index) = self.poll_attempts(transport, cx) {
                self.end_attempt(index, transport);
                if self.next == Next::Readiness {
                    // Yield, or a service that fails at once would keep the thread to itself.
                    cx.waker().wake_by_ref();
                    break;
                }
            } else if self.poll_next(transport, cx).is_pending() {
                if timer.as_mut().poll_until(self.wake_at(), cx).is_pending() {
                    break;
                }
                self.timer_fired(transport);
            }
        }
        if self.next != Next::Readiness {
            transport.release_readiness();
        }
        self.publish_progress();
        Poll::Pending
    }

    /// Moves the planned attempt on, and listens for a shutdown.
    fn poll_next(&mut self, transport: &mut impl Transport, cx: &mut Context<'_>) -> Poll<()> {
        let polled = match self.next {
            Next::Queue(_) => self
                .limits
                .poll_turn(cx)
                .map(|()| self.next = Next::Readiness),
            Next::Readiness => self.poll_send(transport, cx),
            _ => Poll::Pending,
        };
        if polled.is_pending() && self.running.is_empty() {
            ready!(self.shutdown.poll(self.subject.rules.limits(), cx));
            self.give_up(Outcome::ShuttingDown);
            return Poll::Ready(());
        }
        polled
    }

    fn poll_send(&mut self, transport: &mut impl Transport, cx: &mut Context<'_>) -> Poll<()> {
        let (readiness, now) = (transport.poll_ready(cx), Instant::now());
        let permit = self.admit(matches!(readiness, Poll::Ready(Ok(()))), now);
        match (permit, readiness) {
            (Some(permit), _) => match transport.request(&self.subject.head, self.extensions()) {
                Some(request) => self.start_attempt(permit, request, now, |id, request| {
                    transport.send(id, request)
                }),
                None => self.give_up(Outcome::BodyNotReplayable),
            },
            _ if self.next != Next::Readiness => {}
            (None, Poll::Ready(Err(error))) => {
                self.retries.halted = Some(Outcome::PermanentFailure);
                self.tally.failure = Some(Failure::not_ready(error));
                self.give_up(Outcome::PermanentFailure);
            }
            (None, _) => return self.make_room(transport),
        }
        Poll::Ready(())
    }

    /// Lets the attempt that is due go, or else says in `next` what it waits for.
    ///
    /// It is asked at the last moment, since another call may have been told to wait meanwhile.
    pub(crate) fn admit(&mut self, is_ready: bool, now: Instant) -> Option<Permit> {
        let (others, rules) = (self.follow_others(now), &self.subject.rules);
        let outcome = if self.deadlines.is_late(rules, now) {
            self.tally.failure = Some(Failure::timeout());
            Outcome::DeadlineExceeded
        } else if rules.limits().is_shutting_down() {
            Outcome::ShuttingDown
        } else if others.forbids_sending() {
            Outcome::NotIdempotent
        } else if !self.retries.has_attempt_left(&self.subject, &others) {
            Outcome::RetryExhausted
        } else {
            // A hedge never queues.
            let wait_until = if self.running.is_empty() {
                self.deadlines.wait_until(rules, now)
            } else {
                now
            };
            let candidate = Candidate {
                is_repeatable: rules.is_repeatable(),
                is_ready,
                wait_until,
            };
            match self
                .limits
                .admit(rules.limits(), candidate, || rules.draw(), now)
            {
                Admission::Go(permit) => return Some(permit),
                Admission::WhenReady => return None,
                Admission::Queued(until) => {
                    if self.tally.join_queue(now) {
                        self.recorder.held(&self.subject, &self.tally, until - now);
                    }
                    self.next = Next::Queue(until);
                    return None;
                }
                Admission::Paused => self.sleep_through_pause(now).err()?,
                Admission::Rejected => Outcome::CircuitOpen,
                Admission::NoEndpoint => Outcome::NotIdempotent,
            }
        };
        self.give_up(outcome);
        None
    }

    fn sleep_through_pause(&mut self, now: Instant) -> Result<(), Outcome> {
        let wait = decide_hold(&self.situation(true, now), self.retries.holds)?;
        self.retries.holds = self.retries.holds.saturating_add(1);
        self.tally.leave_queue(now);
        self.tally.add_wait(wait);
        self.recorder.held(&self.subject, &self.tally, wait);
        self.next = Next::Backoff(after(now, wait));
        Ok(())
    }

    /// The inner service is not ready, perhaps for a permit that this very call holds.
    fn make_room(&mut self, transport: &mut impl Transport) -> Poll<()> {
        transport.drop_response();
        let is_in_the_way = |attempt: &RunningAttempt| {
            attempt.is_overdue && self.nesting.stage_inside(attempt.id) == Stage::Ended
        };
        match self.running.iter().position(is_in_the_way) {
            Some(index) if !self.deadlines.has_timed_out => {
                self.deadlines.has_timed_out = true;
                self.cancel_attempt(index, transport, Classification::timeout());
                return Poll::Ready(());
            }
            None if self.running.is_empty() => {
                self.recorder.awaits_readiness(&self.subject, &self.tally)
            }
            _ => {}
        }
        Poll::Pending
    }

    /// Completes the `request` of an attempt, lets `send` start it, and plans its hedge.
    pub(crate) fn start_attempt<Req: Outgoing, T>(
        &mut self,
        permit: Permit,
        (mut request, upload): (Req, Upload),
        now: Instant,
        send: impl FnOnce(u32, Req) -> T,
    ) -> T {
        let (id, number) = (self.next_id, self.retries.next_number());
        let ((previous, receipt), rules) = (self.retries.start(), &self.subject.rules);
        let (upload, is_hedge) = (self.deadlines.watch(upload), !self.running.is_empty());
        let mut attempt = RunningAttempt::new(id, number, is_hedge, permit, receipt, upload, now);
        if let Some(origin) = attempt.permit.origin() {
            request.set_origin(origin);
        }
        let limit = || self.deadlines.limit(rules, &attempt);
        self.subject
            .protocol
            .write_headers(request.headers_mut(), rules, previous, limit);

        self.limits.visit(&attempt.permit, !rules.is_read);
        self.tally.leave_queue(now);
        self.recorder.attempt_started(&self.subject, &mut attempt);
        self.running.push(attempt);
        self.next_id = id.wrapping_add(1);
        let delay = self.subject.hedge_delay(now);
        self.next = delay.map_or(Next::Nothing, |delay| Next::Hedge(after(now, delay)));
        self.publish_progress();
        self.enter(self.running.len() - 1, |id, _| send(id, request))
    }

    /// Polls each running attempt, and returns the index of the first that has ended.
    fn poll_attempts(
        &mut self,
        transport: &mut impl Transport,
        cx: &mut Context<'_>,
    ) -> Poll<usize> {
        for index in 0..self.running.len() {
            loop {
                let transport = &mut *transport;
                match self.enter(index, |id, subject| transport.poll_attempt(id, subject, cx)) {
                    Poll::Ready(Arrived::End) => return Poll::Ready(index),
                    Poll::Ready(Arrived::Head(response)) => self.head_arrived(index, response),
                    Poll::Pending => break,
                }
            }
        }
        Poll::Pending
    }

    /// The wait in a response's head holds from now on, whatever becomes of its body.
    pub(crate) fn head_arrived(&mut self, index: usize, response: &dyn Incoming) {
        let attempt = &mut self.running[index];
        let head = Classifier::new(&self.subject, attempt).head(response);
        attempt.has_failing_head = self.subject.protocol.is_failing_head(response);
        attempt.record_wait(&head, &self.subject, &mut self.limits, Instant::now());
    }

    /// Classifies an attempt that has ended, and decides what follows.
    fn end_attempt(&mut self, index: usize, transport: &mut impl Transport) {
        let (mut attempt, now) = (self.running.remove(index), Instant::now());
        let upload = attempt.upload.as_ref().map(UploadHandle::hold);
        let mut result = transport.classify(Classifier {
            upload,
            inner: self.nesting.end(attempt.id),
            other_may_have_applied: !self.running.is_empty() || self.tally.may_have_applied,
            ..Classifier::new(&self.subject, &attempt)
        });
        // Hedges that fell behind a body too large to record can never finish.
        while let Some(evicted) = self.running.iter().position(RunningAttempt::is_evicted)
            && !result.is_cancelled
        {
            self.cancel_attempt(evicted, transport, Classification::cancelled());
        }
        if result.class != Class::Success {
            self.deadlines
                .blame(&self.subject, &attempt, &mut result, now);
        }
        let has_response = result.failure.is_none();
        self.record(&mut attempt, &mut result, now);

        if result.class == Class::Success {
            self.next = Next::Stop(Outcome::Success);
        } else if !result.is_cancelled {
            self.retry(attempt.number, &result, transport.is_replayable(), now);
        } else if matches!(self.next, Next::Nothing | Next::Hedge(_)) {
            self.give_up(Outcome::BodyNotReplayable);
        }
        match (self.next, attempt.upload) {
            // A response may come before the upload has ended, as in a duplex stream.
            (Next::Stop(_), Some(upload)) if has_response => upload.release(),
            (Next::Stop(_), _) => {}
            _ => transport.keep_response(self.limits.may_reject(self.subject.rules.limits())),
        }
    }

    fn cancel_attempt(
        &mut self,
        index: usize,
        transport: &mut impl Transport,
        mut result: Classification,
    ) {
        let mut attempt = self.running.remove(index);
        transport.cancel(attempt.id);
        let inner = self.nesting.end(attempt.id);
        Classifier {
            inner,
            ..Classifier::new(&self.subject, &attempt)
        }
        .dropped(&mut result);
        self.record(&mut attempt, &mut result, Instant::now());
    }

    fn record(&mut self, attempt: &mut RunningAttempt, result: &mut Classification, now: Instant) {
        let record = result.describe(attempt.record(now));
        attempt.settle(result, &self.subject, &mut self.limits, now);
        self.retries.count(result);
        self.recorder.attempt_ended(
            &self.subject,
            attempt,
            &record,
            result.class != Class::Success,
        );
        self.tally.add(record, result);
        if !self.tally.may_have_applied && self.running.is_empty() {
            self.limits.unpin();
        }
    }

    /// Decides what follows a failure. This replaces any plan that an earlier one has led to.
    fn retry(&mut self, number: u32, result: &Classification, replayable: bool, now: Instant) {
        self.retries.cancel_next();
        let (mut situation, elapsed) = (
            self.situation(replayable, now),
            now - self.deadlines.started,
        );
        self.retries.add_failure(
            &mut situation,
            (number, result),
            &self.subject,
            &mut self.limits,
            elapsed,
        );
        // An attempt that is retried transparently stays in the history, but is not counted.
        self.tally.attempts = self
            .tally
            .attempts
            .saturating_sub(situation.is_transparent().into());
        match self.plan(&situation, now) {
            Ok(()) => {}
            Err(outcome) if result.is_final() => self.next = Next::Stop(outcome),
            Err(outcome) => self.give_up(outcome),
        }
    }

    fn plan(&mut self, situation: &Situation, now: Instant) -> Result<(), Outcome> {
        let wait = self.retries.decide(situation, &self.subject, now)?;
        self.tally.add_wait(wait);
        self.recorder
            .retrying(&self.subject, &self.tally, self.retries.attempts, wait);
        self.next = match wait {
            Duration::ZERO => Next::Readiness,
            wait => Next::Backoff(after(now, wait)),
        };
        Ok(())
    }

    /// Drops the planned attempt. The call stops, unless another attempt is still running.
    fn give_up(&mut self, outcome: Outcome) {
        self.retries.cancel_next();
        self.limits.leave_queue();
        self.next = if self.running.is_empty() {
            Next::Stop(outcome)
        } else {
            Next::Nothing
        };
    }

    fn wake_at(&self) -> Option<Instant> {
        let planned = match self.next {
            Next::Hedge(at) | Next::Backoff(at) | Next::Queue(at) => Some(at),
            Next::Nothing | Next::Readiness | Next::Stop(_) => None,
        };
        earlier(
            planned,
            self.deadlines.next(&self.subject.rules, &self.running),
        )
    }

    /// Does what is due now. That may be nothing, if an upload has moved the timeouts.
    fn timer_fired(&mut self, transport: &mut impl Transport) {
        let (now, replayable) = (Instant::now(), transport.is_replayable());
        for attempt in &self.running {
            self.deadlines.record_progress(&self.subject, attempt, now);
        }
        for index in 0..self.running.len() {
            match self
                .deadlines
                .expired(&self.subject.rules, &self.running[index], now)
            {
                Some(Expired::Guess) if !self.attempt_overdue(index, replayable, now) => return,
                Some(_) => return transport.time_out(self.running[index].id),
                None => {}
            }
        }
        let is_late = self.running.is_empty() && self.deadlines.is_late(&self.subject.rules, now);
        match self.next {
            Next::Backoff(at) | Next::Queue(at) if at <= now || is_late => {
                self.next = Next::Readiness
            }
            Next::Hedge(at) if at <= now => self.hedge(replayable, now),
            _ => {}
        }
    }

    /// Deals with the default attempt timeout, which must not end a call that works. Returns whether
    /// the attempt times out.
    fn attempt_overdue(&mut self, index: usize, replayable: bool, now: Instant) -> bool {
        self.running[index].is_overdue = true;
        // An inner retry layer makes that guess itself.
        if self.nesting.stage_inside(self.running[index].id) != Stage::Ended {
            return false;
        }
        if self.subject.rules.safety == Safety::Hedgeable && !self.subject.head.is_upgrade() {
            if matches!(self.next, Next::Nothing | Next::Hedge(_)) {
                self.hedge(replayable, now);
            }
            return false;
        }
        // Two copies of this request must not run at once, so it times out, but only for a retry.
        let situation = self.situation(replayable, now);
        let can_pay = || {
            self.subject
                .rules
                .limits()
                .reserve(&self.subject.scope, now)
                .is_some()
        };
        self.deadlines.has_timed_out = !matches!(decide(&situation, can_pay), Decision::Stop(_));
        self.deadlines.has_timed_out
    }

    fn hedge(&mut self, replayable: bool, now: Instant) {
        // Each copy of an upgrade would open a session, and an inner layer's copies are enough.
        let is_retrying =
            |attempt: &RunningAttempt| self.nesting.stage_inside(attempt.id) == Stage::Retrying;
        let is_needless = self.subject.head.is_upgrade() || self.running.iter().any(is_retrying);
        let situation = self.situation(replayable, now);
        if is_needless || self.plan(&situation, now).is_err() {
            self.next = Next::Nothing;
        }
    }

    /// Ends the call, and puts its report on the `response`, or else on the last error.
    pub(crate) fn finish_with<Res: Incoming>(
        &mut self,
        outcome: Outcome,
        response: Option<Res>,
    ) -> Result<Res, Error> {
        // A success at the first attempt carries no report, even if an observer sees one.
        let is_plain = outcome == Outcome::Success && self.tally.history.len() == 1;
        let is_watched = self.recorder.id().is_some() || self.nesting.is_inner();
        let report = (!is_plain || is_watched).then(|| self.finish(outcome, response.is_none()));
        match (response, report.filter(|_| !is_plain)) {
            (Some(response), None) => Ok(response),
            (response, report) => {
                let result = response.ok_or_else(|| self.take_failure());
                let report = report.unwrap_or_else(|| Report::unstarted(outcome));
                self.subject
                    .protocol
                    .attach_report(result, report, &self.subject.rules)
            }
        }
    }

    /// Ends the call, and returns its report.
    pub(crate) fn finish(&mut self, outcome: Outcome, has_error: bool) -> Report {
        let now = Instant::now();
        self.retries.cancel_next();
        self.tally.leave_queue(now);
        let report = self.report(outcome, now);
        self.recorder.finished(&self.subject, &report);
        if self.nesting.is_inner() {
            self.nesting
                .publish(Stage::Ended, report.clone(), has_error, &self.limits);
        }
        report
    }

    pub(crate) fn take_failure(&mut self) -> Failure {
        self.tally.failure.take().unwrap_or_default()
    }

    fn report(&mut self, outcome: Outcome, now: Instant) -> Report {
        self.follow_others(now);
        let retry_after = self
            .limits
            .retry_after(self.subject.rules.limits(), outcome, now);
        let running = self.running.len() as u32 + self.nesting.further_attempts();
        let mut report = self.tally.report(
            &self.subject,
            outcome,
            running,
            retry_after,
            now - self.deadlines.started,
        );
        report.target = report.target.filter(|_| !self.nesting.is_side_call());
        report
    }

    fn situation(&mut self, replayable: bool, now: Instant) -> Situation {
        let (others, rules) = (self.follow_others(now), &self.subject.rules);
        let (outlook, time) = (
            self.limits.outlook(rules.limits(), now),
            self.deadlines.time_left(rules, now),
        );
        self.retries
            .situation(&self.subject, &outlook, &others, time, replayable, now)
    }

    /// Runs `work` in the span of a running attempt, and lets the calls inside it find this one.
    fn enter<T>(&mut self, index: usize, work: impl FnOnce(u32, &Subject) -> T) -> T {
        let (RunningAttempt { id, span, .. }, subject) = (&self.running[index], &self.subject);
        let _entered = span.as_ref().map(|span| span.enter());
        self.nesting
            .enter(subject, *id, self.retries.spent(), || work(*id, subject))
    }

    /// What the layers inside learn of the next attempt.
    fn extensions(&self) -> Extensions {
        let (mut extensions, number) = (Extensions::new(), self.retries.next_number());
        if number > 1 {
            extensions.insert(Attempt(number));
        }
        if let Some(attempt) = self.nesting.extension(self.next_id) {
            extensions.insert(attempt);
        }
        extensions
    }

    fn follow_others(&mut self, now: Instant) -> Known {
        self.nesting
            .follow_others(&mut self.limits, self.subject.rules.is_read, now)
    }

    fn publish_progress(&mut self) {
        if self.nesting.is_inner() {
            let is_first = self.retries.attempts == 1 && self.next == Next::Nothing;
            let stage = if is_first {
                Stage::FirstAttempt
            } else {
                Stage::Retrying
            };
            let report = self.report(Outcome::Success, Instant::now());
            self.nesting.publish(stage, report, false, &self.limits);
        }
    }
}

/// A download is one call, whose running attempt is the response that is being read.
impl Call {
    /// The call of a download, whose first request the layer sends itself.
    pub(crate) fn for_download(subject: Subject, now: Instant) -> Self {
        let mut call = Self::new(subject, now);
        // The inner retry layer reports the start of each request.
        call.recorder.is_open = false;
        let request = (http::Request::new(()), Upload::InMemory(0));
        call.start_attempt(Permit::default(), request, now, |_, _| ());
        call
    }

    /// Lets the total timeout count from now. With `is_renewed`, the attempts start again too.
    pub(crate) fn restart(&mut self, is_renewed: bool) {
        self.deadlines = Deadlines::new(Instant::now());
        if is_renewed {
            (self.retries, self.tally) = (Retries::default(), Tally::default());
            self.running[0].number = self.retries.next_number();
            self.retries.start();
        }
        // Whatever becomes of the later requests, the first was answered.
        self.tally.may_have_applied = true;
    }

    pub(crate) fn classify(&self, response: &dyn Incoming) -> Classification {
        Classifier::new(&self.subject, &self.running[0]).response(response)
    }

    /// Whether the running attempt may make a further request at once, with no wait to keep to.
    pub(crate) fn may_continue(&mut self) -> bool {
        let mut situation = self.situation(true, Instant::now());
        situation.may_retry_transparently = true;
        situation.is_transparent()
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.recorder.dropped(&self.subject, &mut self.running);
    }
}

//! The future of one call. It does the I/O, and its [`Call`] makes the decisions.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tower::{BoxError, Service};

use super::in_flight::InFlightSet;
use super::sender::Sender;
use crate::body::{BufferFiller, Filled, RetryBody, UploadHandle, UploadStatus};
use crate::classify::content_length;
use crate::engine::{Action, AttemptInfo, Call, Failure};
use crate::limit::Key;
use crate::message::{Incoming, Outgoing};
use crate::policy::{Policy, TimeoutSetting};
use crate::time::{Instant, Timer};
use crate::types::{Error, Outcome};

pin_project! {
    /// The future of [`SafeRetry`](crate::SafeRetry). It sleeps and retries in place and spawns
    /// nothing, so dropping it ends the call.
    ///
    /// Name it as `<SafeRetry<S> as Service<Req>>::Future`. Its parameters are spelled out, rather
    /// than projected from `S`, so that a task that holds it is `Send`.
    #[must_use = "futures do nothing unless polled"]
    pub struct ResponseFuture<S, Req, B, F, Res> {
        #[pin]
        attempts: InFlightSet<F, Res>,
        // One timer serves every deadline. It is stopped whenever the call's state changes.
        #[pin]
        timer: Timer,
        call: Call,
        sender: Sender<S, Req, B>,
        // What the caller gets if the planned attempt is never sent.
        last_failure: Option<Box<Result<Res, Failure>>>,
        // Whether the first poll has to check the total timeout, before a lazy client sends anything.
        may_start_late: bool,
        // What the call has last asked for.
        action: Action,
    }
}

impl<S, Req, B, F, Res> ResponseFuture<S, Req, B, F, Res>
where
    S: Service<Req, Response = Res, Future = F, Error: Into<BoxError>> + Clone,
    F: Future<Output = Result<Res, S::Error>>,
    Req: Outgoing<Body = B>,
    B: RetryBody,
    Res: Incoming,
{
    /// Sends the first attempt on `service`, which is ready, unless the call has to wait or stop.
    pub(super) fn start(
        service: &mut S,
        mut request: Req,
        policy: Policy,
        service_key: Key,
        ready_in_call: bool,
    ) -> Self {
        let now = Instant::now();
        let mut call = Call::for_request(&mut request, policy, service_key, now);

        let ((body, source), mut saved) = (request.body(), None);
        let mut upload = source.upload();
        if source.is_converted() {
            request = request
                .map_body(|body| source.convert(body, call.rules(), &mut saved, Some(&mut upload)));
        } else {
            saved = source.save(body, call.rules());
        }

        // A future may be first polled long after it was made. Where the caller has a deadline, the
        // first attempt waits for that poll, so that nothing is sent late.
        let is_deferred = ready_in_call || call.rules().deadline().is_some();
        let action = if is_deferred {
            Action::Send
        } else {
            call.admit(true, now)
        };
        if is_deferred || action != Action::Send {
            return Self::holding(
                call,
                Sender::holding(service, saved, request, upload),
                action,
            );
        }
        let may_start_late = matches!(
            call.rules().schedule().timeouts.total,
            TimeoutSetting::Set(Some(_))
        );
        let info = call.start_attempt(&mut request, upload, now);
        let entered = call.enter(&info);
        let future = service.call(request);
        drop(entered);
        let attempts = InFlightSet::new(Some((future, info)));
        // Cloned after the call, so that the permit stays with the first attempt.
        let sender = Sender::new(saved.is_some().then(|| service.clone()), saved);
        Self {
            attempts,
            timer: Timer::new(),
            call,
            sender,
            last_failure: None,
            may_start_late,
            action: Action::Wait,
        }
    }

    /// A future whose `sender` holds the first attempt.
    fn holding(call: Call, mut sender: Sender<S, Req, B>, action: Action) -> Self {
        if action != Action::Send {
            sender.leave_queue();
        }
        Self {
            attempts: InFlightSet::new(None),
            timer: Timer::new(),
            call,
            sender,
            last_failure: None,
            may_start_late: false,
            action,
        }
    }

    /// Hands an attempt that has ended to the call. Returns the outcome if that stops it.
    fn complete(
        mut self: Pin<&mut Self>,
        info: &mut AttemptInfo,
        result: &mut Result<Res, Failure>,
        now: Instant,
    ) -> Option<Outcome> {
        let upload = info.upload.as_ref().map(UploadHandle::hold);
        if let Some(upload) = &upload
            && !self.as_mut().cancel_evicted(info, result, upload, now)
        {
            return None;
        }
        let this = self.as_mut().project();
        let class = this.call.classifier(info).result(result, upload);
        let action = this
            .call
            .end_attempt(info, class, || this.sender.is_replayable(), now);
        let Action::Stop(outcome) = action else {
            self.set_action(action);
            return None;
        };
        // A response may come before the upload has ended, as in a duplex stream.
        if let (Some(upload), Ok(_)) = (info.upload.take(), result) {
            upload.release();
        }
        Some(outcome)
    }

    /// Cancels each hedge that was evicted from the recorded body. Returns false if the attempt that
    /// has `ended` is one of them: it lacked its body, so its result does not count.
    fn cancel_evicted(
        mut self: Pin<&mut Self>,
        ended: &AttemptInfo,
        result: &Result<Res, Failure>,
        upload: &UploadStatus,
        now: Instant,
    ) -> bool {
        let mut this = self.as_mut().project();
        if upload.is_evicted {
            // A server may name a wait without reading the body.
            if let Ok(response) = result {
                this.call.head_arrived(ended, response, now);
            }
            let action = this.call.cancel_attempt(ended, now);
            self.set_action(action);
            return false;
        }
        while let Some(evicted) = this.attempts.as_mut().cancel_one(AttemptInfo::is_evicted) {
            // The attempt that has ended still counts as running, so the call cannot stop here.
            let _ = this.call.cancel_attempt(&evicted, now);
        }
        true
    }

    /// Keeps a failure through the sleep, unless it would hold a connection for no reason.
    fn keep_failure(self: Pin<&mut Self>, result: Result<Res, Failure>) {
        let this = self.project();
        let is_worth_keeping = match &result {
            Ok(response) => this.call.may_be_turned_away() || is_read_to_end(response),
            Err(_) => true,
        };
        *this.last_failure = is_worth_keeping.then(|| Box::new(result));
    }

    /// Ends a call that stops between attempts. `failure` is the reason, if that has an error.
    fn give_up(
        mut self: Pin<&mut Self>,
        outcome: Outcome,
        failure: Option<Failure>,
    ) -> Result<Res, Error> {
        let last = self
            .as_mut()
            .project()
            .last_failure
            .take()
            .map(|last| *last);
        let result = match (last, failure) {
            (Some(Ok(response)), _) => Ok(response),
            (_, Some(failure)) | (Some(Err(failure)), None) => Err(failure),
            (None, None) => Err(Failure::default()),
        };
        let now = Instant::now();
        self.as_mut().close(now);
        self.project().call.finish_with(outcome, result, now)
    }

    /// Carries out what the call has asked for, and listens for a shutdown. Returns the result if
    /// the call ends, and `None` if it has asked for something else.
    fn poll_action(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Res, Error>>> {
        match self.action {
            Action::Stop(outcome) => {
                return Poll::Ready(Some(
                    self.give_up(outcome, Failure::between_attempts(outcome)),
                ));
            }
            Action::Send => {
                if let Poll::Ready(result) = self.as_mut().poll_send(cx) {
                    return Poll::Ready(result);
                }
            }
            Action::Wait | Action::TimeOut(_) => {}
        }
        let action = ready!(self.as_mut().project().call.poll_shutdown(cx));
        self.set_action(action);
        Poll::Ready(None)
    }

    /// Sends the attempt that is due, once the inner service is ready.
    fn poll_send(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Res, Error>>> {
        let (this, now) = (self.as_mut().project(), Instant::now());
        let ready = this.sender.poll_ready(cx);
        let action = match this.call.admit(matches!(ready, Poll::Ready(Ok(()))), now) {
            Action::Send => match ready {
                Poll::Ready(Ok(())) => match this.sender.send(this.call, now) {
                    Some((future, info)) => {
                        this.attempts.add(future, info);
                        *this.last_failure = None;
                        Action::Wait
                    }
                    None => this.call.abandon_next(Outcome::BodyNotReplayable),
                },
                Poll::Ready(Err(error)) => match this.call.service_failed() {
                    Action::Stop(outcome) => {
                        let failure = Failure::not_ready(error.into());
                        return Poll::Ready(Some(self.give_up(outcome, Some(failure))));
                    }
                    action => action,
                },
                Poll::Pending => {
                    let overdue = this
                        .attempts
                        .cancel_one(|attempt| this.call.needs_permit_of(attempt));
                    let Some(overdue) = overdue else {
                        return Poll::Pending;
                    };
                    this.call.displace_attempt(&overdue, now);
                    *this.last_failure = Some(Box::new(Err(Failure::timeout())));
                    Action::Send
                }
            },
            action => action,
        };
        self.set_action(action);
        Poll::Ready(None)
    }

    fn check_late_start(mut self: Pin<&mut Self>) {
        *self.as_mut().project().may_start_late = false;
        if self.call.is_late(Instant::now()) {
            self.timer_fired();
        }
    }

    fn timer_fired(mut self: Pin<&mut Self>) {
        let this = self.as_mut().project();
        let replayable = this.sender.is_replayable();
        let action = this
            .call
            .timer_fired(this.attempts.infos(), replayable, Instant::now());
        self.set_action(action);
    }

    fn set_action(self: Pin<&mut Self>, action: Action) {
        let this = self.project();
        this.timer.stop();
        if let Action::TimeOut(number) = action {
            return this.attempts.time_out(number);
        }
        // A call that waits holds no permit.
        if *this.action == Action::Send && action != Action::Send {
            this.sender.leave_queue();
        }
        *this.action = action;
    }

    /// Frees what a call that has stopped still holds, even if the caller keeps the future.
    fn close(self: Pin<&mut Self>, now: Instant) {
        let mut this = self.project();
        while let Some(loser) = this.attempts.as_mut().cancel_one(|_| true) {
            let _ = this.call.cancel_attempt(&loser, now);
        }
        this.timer.stop();
        this.sender.close();
        *this.last_failure = None;
    }
}

impl<S, Req, B, F, Res> Future for ResponseFuture<S, Req, B, F, Res>
where
    S: Service<Req, Response = Res, Future = F, Error: Into<BoxError>> + Clone,
    F: Future<Output = Result<Res, S::Error>>,
    Req: Outgoing<Body = B>,
    B: RetryBody,
    Res: Incoming,
{
    type Output = Result<Res, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if self.may_start_late {
            self.as_mut().check_late_start();
        }
        loop {
            // Results come first, so that an answer which arrives at the deadline is not lost.
            let this = self.as_mut().project();
            let mut result = None;
            if let Some(info) = &mut this.attempts.poll_completed(this.call, &mut result, cx)
                && let Some(mut result) = result
            {
                let now = Instant::now();
                if let Some(outcome) = self.as_mut().complete(info, &mut result, now) {
                    self.as_mut().close(now);
                    return Poll::Ready(self.project().call.finish_with(outcome, result, now));
                }
                self.as_mut().keep_failure(result);
                if self.action == Action::Send {
                    // Yield, or a service that fails at once would keep the thread to itself.
                    cx.waker().wake_by_ref();
                    break;
                }
                continue;
            }

            if self.action != Action::Wait || self.call.is_between_attempts() {
                match self.as_mut().poll_action(cx) {
                    Poll::Ready(Some(result)) => return Poll::Ready(result),
                    Poll::Ready(None) => continue,
                    // The timeouts also apply to the wait for readiness.
                    Poll::Pending => {}
                }
            }
            let this = self.as_mut().project();
            if this
                .timer
                .poll_until(|| this.call.wake_at(|| this.attempts.infos()), cx)
                .is_pending()
            {
                break;
            }
            self.as_mut().timer_fired();
        }
        let this = self.project();
        this.call.note_pending(|| this.attempts.infos());
        Poll::Pending
    }
}

impl<S, Req, B, F, Res> fmt::Debug for ResponseFuture<S, Req, B, F, Res> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}

/// Whether nothing is left of the response's body on its connection.
fn is_read_to_end(response: &impl Incoming) -> bool {
    let is_buffered = |buffer: BufferFiller| matches!(buffer.filled(), Filled::Whole(_));
    content_length(response.headers()) == Some(0)
        || BufferFiller::of(response.extensions(), false).is_some_and(is_buffered)
}

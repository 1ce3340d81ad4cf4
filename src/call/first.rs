//! A call starts small, and grows into a [`Call`] only if it needs one.
//!
//! Most calls succeed at once, and have no use for a history, a budget token or a queue. So a
//! [`FirstAttempt`] decides nothing. It asks whether it may start, until when nothing is due, and
//! whether the result is a success, each with the function that `Call` uses. Any other answer is an
//! [`Event`], from which the `Call` goes on.

use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use http::Extensions;
use tower::BoxError;

use super::attempt::RunningAttempt;
use super::deadlines::Deadlines;
use super::ledger::Tally;
use super::nested::{Nesting, OuterAttempt};
use super::recorder::Recorder;
use super::spec::Sender;
use super::{Arrived, Classification, Subject, Transport};
use crate::body::Upload;
use crate::message::Outgoing;
use crate::rt::{Instant, Timer, earlier};
use crate::shared::{Admission, CallLimits, Permit};
use crate::types::{Class, Outcome};

pub(super) struct FirstAttempt {
    pub(super) subject: Subject,
    pub(super) limits: CallLimits,
    pub(super) recorder: Recorder,
    pub(super) nesting: Nesting,
    /// Absent until it is sent.
    pub(super) attempt: Option<RunningAttempt>,
    pub(super) started: Instant,
    pub(super) hedge_at: Option<Instant>,
    /// No timeout expires before this.
    expiry: Option<Instant>,
    pub(super) is_polled: bool,
}

/// What makes a call grow.
pub(super) enum Event {
    /// It has not polled its attempt, because it is late or has met another call.
    Unpolled,
    /// It has not asked the limits, because of this readiness or an obstacle.
    NotSent(Poll<Result<(), BoxError>>),
    /// The limits have not let it go.
    Held(Admission),
    /// Its attempt is still running, and something else is due.
    Pending,
    Ended(Classification),
}

impl FirstAttempt {
    pub(super) fn new(subject: Subject, now: Instant) -> Box<Self> {
        let mut first = Box::new(Self {
            limits: CallLimits::new(subject.scope),
            recorder: Recorder::new(&subject),
            nesting: Nesting::default(),
            attempt: None,
            started: now,
            hedge_at: None,
            expiry: Deadlines::earliest(&subject.rules, now),
            is_polled: false,
            subject,
        });
        first.subject.add_stages(&mut first.limits, now);
        first
    }

    /// Whether neither a timeout nor an obstacle is in the way.
    pub(super) fn may_ask(&self, now: Instant) -> bool {
        self.expiry.is_none_or(|expiry| now < expiry) && self.subject.obstacle().is_none()
    }

    /// What the limits say of an attempt for which the inner service is ready.
    pub(super) fn admit(&mut self, now: Instant) -> Admission {
        let (subject, started) = (&self.subject, self.started);
        if !self.limits.may_reject(subject.limits()) {
            return Admission::Go(Permit::default());
        }
        let sender = Sender {
            is_ready: true,
            is_unpaid: false,
            may_queue: true,
        };
        let deadlines = || Deadlines::new(&subject.rules, started);
        subject.ask_limits(&mut self.limits, &deadlines, sender, now)
    }

    /// Completes the `request`. [`enter`](Self::enter) then sends it.
    pub(super) fn start(
        &mut self,
        permit: Permit,
        request: &mut impl Outgoing,
        upload: Upload,
        now: Instant,
    ) {
        let subject = &self.subject;
        let attempt = &*(self.attempt).insert(RunningAttempt::new(0, false, permit, upload, now));
        subject.complete(request, attempt, 0, || {
            let mut deadlines = Deadlines::new(&subject.rules, self.started);
            deadlines.watch(attempt);
            deadlines
        });
        if subject.scope.is_balanced {
            self.limits.visit(&attempt.permit, !subject.rules.is_read);
        }
        if let Some(attempt) = self
            .attempt
            .as_mut()
            .filter(|_| self.recorder.id().is_some())
        {
            self.recorder.attempt_started(subject, attempt);
        }
        self.hedge_at = subject.hedge_at(now);
    }

    /// Runs `work` as a part of its attempt. `None` if that has not started.
    pub(super) fn enter<T>(&mut self, work: impl FnOnce(u32) -> T) -> Option<T> {
        let attempt = self.attempt.as_ref()?;
        Some(
            self.nesting
                .enter(&self.subject, attempt, 1, || work(attempt.id)),
        )
    }

    /// Waits for the attempt to succeed, or else for the event with which the call must grow.
    pub(super) fn poll(
        &mut self,
        io: &mut impl Transport,
        timer: Pin<&mut Timer>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Event>> {
        let grow = |event| Poll::Ready(Err(event));
        if OuterAttempt::is_running() || self.nesting.has_inner() {
            return grow(Event::Unpolled);
        }
        // Reading the clock is worth it only for a total timeout that the user has set.
        if !self.is_polled && self.subject.rules.has_fixed_total() && !self.may_ask(Instant::now())
        {
            return grow(Event::Unpolled);
        }
        self.is_polled = true;
        if self.attempt.is_none() {
            self.send(io, cx)?;
        }
        let (subject, Some(attempt)) = (&self.subject, &mut self.attempt) else {
            return grow(Event::Unpolled);
        };
        loop {
            let io = &mut *io;
            match (self.nesting).enter(subject, attempt, 1, || io.poll_attempt(0, subject, cx)) {
                Poll::Ready(Arrived::End) => break,
                Poll::Ready(Arrived::Head(head)) => {
                    attempt.head_arrived(head, subject, &mut self.limits)
                }
                Poll::Pending if self.nesting.has_inner() => return grow(Event::Pending),
                Poll::Pending => {
                    ready!(timer.poll_until(earlier(self.hedge_at, self.expiry), cx));
                    return grow(Event::Pending);
                }
            }
        }
        let mut result = attempt.classify(io, subject, &mut self.nesting, false);
        if result.class != Class::Success || self.nesting.has_inner() || result.inner.is_some() {
            return grow(Event::Ended(result));
        }
        timer.stop();
        self.succeed(&mut result);
        if let Some(attempt) = &mut self.attempt {
            attempt.hand_over(io, &self.subject, Outcome::Success);
        }
        Poll::Ready(Ok(()))
    }

    /// Tells the shared limits of the success, and any observer.
    fn succeed(&mut self, result: &mut Classification) {
        let Self {
            subject,
            limits,
            recorder,
            attempt: Some(attempt),
            ..
        } = self
        else {
            return;
        };
        let now = Instant::now();
        attempt.settle(result, subject, limits, now);
        if recorder.id().is_none() {
            recorder.is_open = false;
            return recorder.shared_state(subject, limits);
        }
        recorder.attempt_ended(subject, attempt, result, now);
        recorder.shared_state(subject, limits);
        let mut tally = Tally::new(subject);
        tally.add(attempt.record(result, now), result);
        let wait = limits.retry_after(subject.limits(), Outcome::Success, subject, now);
        let history = mem::take(&mut tally.history);
        recorder.finished(
            subject,
            &tally.report(subject, Outcome::Success, history, wait, now - self.started),
        );
    }

    /// Sends the request that has waited for the first poll.
    fn send(&mut self, io: &mut impl Transport, cx: &mut Context<'_>) -> Result<(), Event> {
        let (readiness, now) = (io.poll_ready(cx), Instant::now());
        let is_ready = matches!(readiness, Poll::Ready(Ok(())));
        if !is_ready || !self.may_ask(now) {
            return Err(Event::NotSent(readiness));
        }
        let permit = match self.admit(now) {
            Admission::Go(permit) => permit,
            admission => return Err(Event::Held(admission)),
        };
        let Some((mut request, upload)) = io.request(&self.subject.head, Extensions::new()) else {
            return Err(Event::Held(Admission::Stop(Outcome::BodyNotReplayable)));
        };
        self.start(permit, &mut request, upload, now);
        self.enter(|id| io.send(id, request));
        Ok(())
    }
}

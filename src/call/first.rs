//! A call starts small, and grows into a [`Call`] only if it needs one.
//!
//! Most calls succeed at once, and have no use for a history, a budget token or a queue. So a
//! [`FirstAttempt`] decides nothing. It asks whether it may start, until when nothing is due, and
//! whether the result is a success, each with the function that `Call` uses. Any other answer is an
//! [`Growth`], from which the `Call` goes on.

use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use http::Extensions;
use tower::BoxError;

use super::attempt::RunningAttempt;
use super::deadlines::Deadlines;
use super::ledger::Ledger;
use super::nested::{Nesting, OuterAttempt};
use super::recorder::Recorder;
use super::spec::Asker;
use super::{Arrived, CallSpec, Classification, Transport};
use crate::body::Upload;
use crate::message::Outgoing;
use crate::rt::{Instant, Timer, earlier};
use crate::shared::{Admission, CallLimits, Permit};
use crate::types::{Class, Outcome};

pub(super) struct FirstAttempt {
    pub(super) spec: CallSpec,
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
pub(super) enum Growth {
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
    pub(super) fn new(spec: CallSpec, now: Instant) -> Box<Self> {
        let mut first = Box::new(Self {
            limits: CallLimits::new(spec.scope),
            recorder: Recorder::new(&spec),
            nesting: Nesting::default(),
            attempt: None,
            started: now,
            hedge_at: None,
            expiry: Deadlines::earliest(&spec.rules, now),
            is_polled: false,
            spec,
        });
        first.spec.add_stages(&mut first.limits, now);
        first
    }

    /// Whether neither a timeout nor an obstacle is in the way.
    pub(super) fn may_ask(&self, now: Instant) -> bool {
        self.expiry.is_none_or(|expiry| now < expiry) && self.spec.obstacle().is_none()
    }

    /// What the limits say of an attempt for which the inner service is ready.
    pub(super) fn admit(&mut self, now: Instant) -> Admission {
        let (spec, started) = (&self.spec, self.started);
        if !self.limits.may_reject(spec.limits()) {
            return Admission::Go(Permit::default());
        }
        let asker = Asker {
            is_ready: true,
            is_unpaid: false,
            may_queue: true,
        };
        let deadlines = || Deadlines::new(&spec.rules, started);
        spec.ask_limits(&mut self.limits, &deadlines, asker, now)
    }

    /// Completes the `request`. [`enter`](Self::enter) then sends it.
    pub(super) fn start(
        &mut self,
        permit: Permit,
        request: &mut impl Outgoing,
        upload: Upload,
        now: Instant,
    ) {
        let spec = &self.spec;
        let attempt = &*(self.attempt).insert(RunningAttempt::new(0, false, permit, upload, now));
        spec.complete(request, attempt, 0, || {
            let mut deadlines = Deadlines::new(&spec.rules, self.started);
            deadlines.watch(attempt);
            deadlines
        });
        if spec.scope.is_balanced {
            self.limits.visit(&attempt.permit, !spec.rules.is_read);
        }
        if let Some(attempt) = self
            .attempt
            .as_mut()
            .filter(|_| self.recorder.id().is_some())
        {
            self.recorder.attempt_started(spec, attempt);
        }
        self.hedge_at = spec.hedge_at(now);
    }

    /// Runs `work` as a part of its attempt. `None` if that has not started.
    pub(super) fn enter<T>(&mut self, work: impl FnOnce(u32) -> T) -> Option<T> {
        let attempt = self.attempt.as_ref()?;
        Some(
            self.nesting
                .enter(&self.spec, attempt, 1, || work(attempt.id)),
        )
    }

    /// Waits for the attempt to succeed, or else for the event with which the call must grow.
    pub(super) fn poll(
        &mut self,
        io: &mut impl Transport,
        timer: Pin<&mut Timer>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Growth>> {
        let grow = |event| Poll::Ready(Err(event));
        if OuterAttempt::is_running() || self.nesting.has_inner() {
            return grow(Growth::Unpolled);
        }
        // Reading the clock is worth it only for a total timeout that the user has set.
        if !self.is_polled && self.spec.rules.has_fixed_total() && !self.may_ask(Instant::now()) {
            return grow(Growth::Unpolled);
        }
        self.is_polled = true;
        if self.attempt.is_none() {
            self.send(io, cx)?;
        }
        let (spec, Some(attempt)) = (&self.spec, &mut self.attempt) else {
            return grow(Growth::Unpolled);
        };
        loop {
            let io = &mut *io;
            match (self.nesting).enter(spec, attempt, 1, || io.poll_attempt(0, spec, cx)) {
                Poll::Ready(Arrived::End) => break,
                Poll::Ready(Arrived::Head(head)) => {
                    attempt.head_arrived(head, spec, &mut self.limits)
                }
                Poll::Pending if self.nesting.has_inner() => return grow(Growth::Pending),
                Poll::Pending => {
                    ready!(timer.poll_until(earlier(self.hedge_at, self.expiry), cx));
                    return grow(Growth::Pending);
                }
            }
        }
        let mut result = attempt.classify(io, spec, &mut self.nesting, false);
        if result.class != Class::Success || self.nesting.has_inner() || result.inner.is_some() {
            return grow(Growth::Ended(result));
        }
        timer.stop();
        self.succeed(&mut result);
        if let Some(attempt) = &mut self.attempt {
            attempt.hand_over(io, &self.spec, Outcome::Success);
        }
        Poll::Ready(Ok(()))
    }

    /// Tells the shared limits of the success, and any observer.
    fn succeed(&mut self, result: &mut Classification) {
        let Self {
            spec,
            limits,
            recorder,
            attempt: Some(attempt),
            ..
        } = self
        else {
            return;
        };
        let now = Instant::now();
        attempt.settle(result, spec, limits, now);
        if recorder.id().is_none() {
            recorder.is_open = false;
            return recorder.shared_state(spec, limits);
        }
        recorder.attempt_ended(spec, attempt, result, now);
        recorder.shared_state(spec, limits);
        let mut ledger = Ledger::new(spec);
        ledger.add(attempt.record(result, now), result);
        let wait = limits.retry_after(spec.limits(), Outcome::Success, spec, now);
        let history = mem::take(&mut ledger.history);
        recorder.finished(
            spec,
            &ledger.report(spec, Outcome::Success, history, wait, now - self.started),
        );
    }

    /// Sends the request that has waited for the first poll.
    fn send(&mut self, io: &mut impl Transport, cx: &mut Context<'_>) -> Result<(), Growth> {
        let (readiness, now) = (io.poll_ready(cx), Instant::now());
        let is_ready = matches!(readiness, Poll::Ready(Ok(())));
        if !is_ready || !self.may_ask(now) {
            return Err(Growth::NotSent(readiness));
        }
        let permit = match self.admit(now) {
            Admission::Go(permit) => permit,
            admission => return Err(Growth::Held(admission)),
        };
        let Some((mut request, upload)) = io.request(&self.spec.head, Extensions::new()) else {
            return Err(Growth::Held(Admission::Stop(Outcome::BodyNotReplayable)));
        };
        self.start(permit, &mut request, upload, now);
        self.enter(|id| io.send(id, request));
        Ok(())
    }
}

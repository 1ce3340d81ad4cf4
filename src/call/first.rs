//! A call starts small, and grows into a [`Call`](super::Call) only if it needs one.
//!
//! Most calls succeed at once, and have no use for a history, a budget token or a queue. So a
//! [`FirstAttempt`] decides nothing. It asks whether it may start, until when nothing is due, and
//! whether the result is a success, each with the function that `Call` uses. Any other answer is a
//! [`Growth`], from which the `Call` goes on.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use http::Extensions;
use tower::BoxError;

use super::attempt::RunningAttempt;
use super::base::Base;
use super::deadlines::Deadlines;
use super::ledger::Ledger;
use super::limits::CallLimits;
use super::nested::{Entered, frame};
use super::{CallSpec, Classification, Transport};
use crate::body::Upload;
use crate::message::Outgoing;
use crate::policy::{Policy, Rules};
use crate::rt::{Instant, Tick, Timer, earlier};
use crate::shared::{Admission, FirstStage, Key, Placement};
use crate::types::{Class, Outcome};

pub(crate) struct FirstAttempt {
    pub(super) base: Base,
    /// Absent until it is sent.
    pub(super) attempt: Option<RunningAttempt>,
    pub(super) started: Instant,
    pub(super) hedge_at: Option<Instant>,
    /// No timeout expires before this.
    expiry: Option<Instant>,
    /// Stands in for the stages, until the call needs them.
    pub(super) first_stage: Option<Box<dyn FirstStage>>,
    tick: Tick,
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
    /// The call for a `request`. `service` is the key of its limits if it names no origin.
    pub(crate) fn new(
        request: &mut impl Outgoing,
        policy: Policy,
        service: Key,
        now: Instant,
    ) -> Box<Self> {
        let mut first = Self::without_request(policy, now);
        first.base.spec.read_request(request, service, now);
        if first.rules().stages().is_some() || first.rules().is_observed() {
            first.first_stage = first.base.install_least(now);
        }
        first.expiry = Deadlines::earliest(first.rules(), now);
        first
    }

    /// It is large, so it is allocated first and then filled in place.
    fn without_request(policy: Policy, started: Instant) -> Box<Self> {
        let place = Box::new_uninit();
        let first = Self {
            base: Base::new(CallSpec::new(Rules::new(policy))),
            attempt: None,
            started,
            hedge_at: None,
            expiry: None,
            first_stage: None,
            tick: Tick::default(),
            is_polled: false,
        };
        Box::write(place, first)
    }

    pub(crate) fn rules(&self) -> &Rules {
        &self.base.spec.rules
    }

    /// Whether neither a timeout nor an obstacle is in the way.
    pub(super) fn may_ask(&self, now: Instant) -> bool {
        self.expiry.is_none_or(|expiry| now < expiry) && self.base.spec.obstacle().is_none()
    }

    /// Whether there is anything that [`admit`](Self::admit) would ask.
    pub(super) fn has_limits(&self) -> bool {
        self.first_stage.is_some() || self.base.limits.may_reject(&self.base.spec)
    }

    /// What the limits say of an attempt for which the inner service is ready.
    pub(super) fn admit(&mut self, now: Instant) -> Admission {
        if let Some(stage) = &mut self.first_stage {
            if stage.admit(&self.base.limits.caller(&self.base.spec, now)) {
                return Admission::Go(None);
            }
            self.base.grow_stages(&mut self.first_stage, self.started);
        }
        let Base { spec, limits, .. } = &mut self.base;
        let ready_by = limits.read(|it| it.ready_by(now));
        let wait_until = || Deadlines::new(&spec.rules, self.started).wait_until(ready_by, now);
        let mut candidate = spec.candidate(0);
        candidate.wait_until = Some(&wait_until);
        limits.admit(spec, candidate, now)
    }

    /// Completes the `request` of its attempt. Send it while the result is held.
    pub(super) fn start(
        &mut self,
        placement: Option<Placement>,
        upload: Upload,
        request: &mut impl Outgoing,
        now: Instant,
    ) -> Entered<'_> {
        let attempt = RunningAttempt::new(placement, upload, now);
        let (base, attempt) = (&mut self.base, self.attempt.insert(attempt));
        let deadlines = |spec: &CallSpec| Deadlines::new(&spec.rules, self.started);
        base.start(attempt, request, 0, deadlines);
        if base.spec.rules.hedge().is_some() {
            self.hedge_at = base.spec.hedge_at(0, now);
        }
        base.nesting.enter(&base.spec, attempt, 1)
    }

    /// Waits for the attempt to succeed, or else for the event with which the call must grow.
    #[inline(always)] // A poll is then one function, which spares the moves of its results.
    pub(super) fn poll(
        &mut self,
        io: &mut impl Transport,
        timer: Pin<&mut Timer>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Growth>> {
        let grow = |event| Poll::Ready(Err(event));
        // Reading the clock is worth it only for a total timeout that the user has set.
        let is_late = !self.is_polled
            && self.base.spec.rules.has_fixed_total()
            && !self.may_ask(Instant::now());
        if is_late || frame::is_running() || self.base.nesting.has_inner() {
            return grow(Growth::Unpolled);
        }
        self.is_polled = true;
        if self.attempt.is_none() {
            self.send(io, cx)?;
        }
        let (base, Some(attempt)) = (&mut self.base, &mut self.attempt) else {
            return grow(Growth::Unpolled);
        };
        if base.poll(attempt, 1, io, cx).is_pending() {
            if !base.nesting.has_inner() {
                let Some(due) = earlier(self.hedge_at, self.expiry) else {
                    return Poll::Pending;
                };
                ready!(self.tick.poll(self.started, due, cx));
                ready!(timer.poll_until(Some(due), cx));
            }
            return grow(Growth::Pending);
        }
        // Only stages and observers ask more of a plain success than that it is one.
        let is_watched = base.limits.stages.is_some() || base.recorder.is_observed();
        let is_plain = !is_watched && base.plain_success(attempt, io).is_some();
        let needs_no_stages = |now: &Instant| {
            let Some((stage, response)) = self.first_stage.as_mut().zip(io.response()) else {
                return true;
            };
            let timing = Deadlines::new(&base.spec.rules, self.started).timing();
            let call = base.limits.caller(&base.spec, *now);
            stage.succeed(response.headers(), attempt.started, timing, &call)
        };
        if let Some(now) = is_plain.then(Instant::now).filter(needs_no_stages) {
            CallLimits::record_success(&base.spec, attempt, now);
        } else {
            base.grow_stages(&mut self.first_stage, self.started);
            let mut result = base.classify(attempt, io, false);
            if result.class != Class::Success
                || base.nesting.has_inner()
                || result.inner.is_some()
                || base.spec.rules.is_hop(result.status)
            {
                return grow(Growth::Ended(result));
            }
            succeed(base, attempt, &mut result, self.started);
        }
        timer.stop();
        base.hand_over(attempt, io);
        Poll::Ready(Ok(()))
    }

    /// Sends the request that has waited for the first poll.
    fn send(&mut self, io: &mut impl Transport, cx: &mut Context<'_>) -> Result<(), Growth> {
        let (readiness, now) = (io.poll_ready(cx), Instant::now());
        if !matches!(readiness, Poll::Ready(Ok(()))) || !self.may_ask(now) {
            return Err(Growth::NotSent(readiness));
        }
        let placement = match self.has_limits().then(|| self.admit(now)) {
            None => None,
            Some(Admission::Go(placement)) => placement,
            Some(admission) => return Err(Growth::Held(admission)),
        };
        let Some((mut request, upload)) = io.request(&self.base.spec.head, Extensions::new())
        else {
            return Err(Growth::Held(Admission::Stop(Outcome::BodyNotReplayable)));
        };
        let _entered = self.start(placement, upload, &mut request, now);
        io.send(0, request);
        Ok(())
    }
}

/// Tells the shared limits of the success of a call that `started` then, and any observer.
fn succeed(
    base: &mut Base,
    attempt: &mut RunningAttempt,
    result: &mut Classification,
    started: Instant,
) {
    let now = Instant::now();
    base.end(attempt, result, now);
    if base.recorder.is_observed() {
        let mut ledger = Ledger::new(&base.spec);
        ledger.add(attempt.record(result, now), result);
        let mut report = ledger.report(&base.spec, Outcome::Success, true);
        report.retry_after = base.limits.retry_after(&base.spec, Outcome::Success, now);
        (report.attempts, report.elapsed) = (1, now - started);
        base.recorder.finished(&base.spec, &report);
    }
}

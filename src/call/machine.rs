//! The life of one call. The methods come in the order in which a retried call meets them.

use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use http::Extensions;
use tower::BoxError;

use super::attempt::RunningAttempt;
use super::base::Base;
use super::deadlines::{Deadlines, Expired};
use super::decide::{RECONNECT, Situation};
use super::first::{FirstAttempt, Growth};
use super::ledger::Ledger;
use super::nested::Entered;
use super::nested::notes::{Known, Need, Stage};
use super::result::{Delivery, cause};
use super::retries::Retries;
use super::spec::Overdue;
use super::{CallSpec, Classification, Classifier, Failure, Transport};
use crate::body::{Upload, UploadHandle};
use crate::message::{Incoming, Outgoing};
use crate::rt::{Instant, Timer, after, earlier};
use crate::shared::{Admission, Pause, Placement, Refusals, ShutdownListener};
use crate::types::{Attempt, Class, Error, Outcome, Report};

/// A call that hangs asks the budget again after its attempt's age, divided by this.
const RESCUE_DIVISOR: u32 = 8;

/// One call, from its request to its result. It does its I/O through a [`Transport`].
///
/// - Until it stops, it has an attempt that is running or planned, so it cannot hang.
/// - It holds a budget token only while an attempt is planned, and a permit only while one runs.
pub(crate) struct Call {
    pub(crate) base: Base,
    next: Next,
    /// One as a rule, more when hedged.
    running: Vec<RunningAttempt>,
    deadlines: Deadlines,
    retries: Retries,
    ledger: Ledger,
    shutdown: ShutdownListener,
}

/// What comes next, besides the end of a running attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Next {
    Nothing,
    /// A parallel copy, if the rules allow one at this time.
    Hedge(Instant),
    /// An attempt seems to hang, and the budget could not pay for another. It is asked again at this time.
    Rescue(Instant),
    /// An attempt that is decided on and paid for sleeps until this time.
    Backoff(Instant),
    /// It waits in a queue for its turn, or until this time.
    Queue(Instant),
    /// It goes as soon as the inner service is ready.
    Readiness,
    Stop(Outcome),
}

impl Next {
    /// Whether the call has decided neither on a further attempt nor to stop.
    fn is_undecided(self) -> bool {
        matches!(self, Self::Nothing | Self::Hedge(_) | Self::Rescue(_))
    }
}

impl Call {
    pub(crate) fn new(spec: CallSpec, now: Instant) -> Self {
        let mut base = Base::new(spec);
        base.install(now);
        Self::unsent(base, now)
    }

    fn unsent(base: Base, started: Instant) -> Self {
        Self {
            next: Next::Readiness,
            running: Vec::new(),
            deadlines: Deadlines::new(&base.spec.rules, started),
            retries: Retries::default(),
            ledger: Ledger::new(&base.spec),
            shutdown: ShutdownListener::default(),
            base,
        }
    }

    /// The call that a `first` attempt grows into.
    pub(super) fn grown(mut first: Box<FirstAttempt>) -> Box<Self> {
        (first.base).grow_stages(&mut first.first_stage, first.started);
        let mut call = Box::write(Box::new_uninit(), Self::unsent(first.base, first.started));
        call.deadlines.is_polled = first.is_polled;
        if let Some(mut attempt) = first.attempt {
            call.deadlines.watch(&attempt);
            call.retries.start(&mut attempt);
            call.add_running(attempt, first.hedge_at);
        }
        call
    }

    /// Goes on from the `event` at which its first attempt has stopped being small.
    pub(super) fn poll_after(
        &mut self,
        event: Growth,
        io: &mut impl Transport,
        timer: Pin<&mut Timer>,
        cx: &mut Context<'_>,
    ) -> Poll<Outcome> {
        match event {
            Growth::Unpolled => {}
            Growth::NotSent(readiness) => _ = self.try_send(readiness, io),
            Growth::Held(admission) => self.hold(admission, Instant::now()),
            Growth::Pending => return self.run(true, io, timer, cx),
            Growth::Ended(result) => {
                let attempt = self.running.remove(0);
                if self.end_attempt(attempt, result, io, cx).is_pending() {
                    return Poll::Pending;
                }
            }
        }
        self.poll(io, timer, cx)
    }

    /// The loop. Once it has returned an outcome, nothing is running, and `finish` comes next.
    pub(crate) fn poll(
        &mut self,
        io: &mut impl Transport,
        timer: Pin<&mut Timer>,
        cx: &mut Context<'_>,
    ) -> Poll<Outcome> {
        self.base.nesting.join(&self.base.spec);
        self.run(false, io, timer, cx)
    }

    /// If its attempt `is_polled` already, and pending, the first round does not poll it again.
    fn run(
        &mut self,
        mut is_polled: bool,
        io: &mut impl Transport,
        mut timer: Pin<&mut Timer>,
        cx: &mut Context<'_>,
    ) -> Poll<Outcome> {
        loop {
            debug_assert!(self.next != Next::Nothing || !self.running.is_empty());
            if let Next::Stop(outcome) = self.next {
                while !self.running.is_empty() {
                    self.cancel_attempt(0, io, Classification::cancelled());
                }
                self.retries.cancel_next();
                timer.stop();
                return Poll::Ready(outcome);
            }
            // A lazy client, or an inner layer that has slept, would send its request late.
            if self.deadlines.is_first_polled_late()
                || (self.is_inner_layer_retrying() && self.deadlines.is_late(Instant::now()))
            {
                self.timer_fired(io);
            }
            // Results come first, so that an answer which arrives at the deadline is not lost.
            let must_poll = !mem::take(&mut is_polled);
            let (base, spent) = (&mut self.base, self.retries.spent());
            let has_ended = |it: &mut _| must_poll && base.poll(it, spent, io, cx).is_ready();
            if let Some(index) = self.running.iter_mut().position(has_ended) {
                let attempt = self.running.remove(index);
                let is_in_doubt = self.ledger.may_have_applied || !self.running.is_empty();
                let result = self.base.classify(&attempt, io, is_in_doubt);
                if self.end_attempt(attempt, result, io, cx).is_pending() {
                    break;
                }
            } else if self.meet_need(io).is_none() && self.poll_next(io, cx).is_pending() {
                self.base.nesting.share_waiting(&mut self.deadlines);
                if timer.as_mut().poll_until(self.wake_at(), cx).is_pending() {
                    break;
                }
                self.timer_fired(io);
            }
        }
        if self.next != Next::Readiness {
            io.release_readiness();
            self.running.shrink_to_fit();
            if self.running.is_empty() {
                self.base.spec.head.shrink();
            }
        }
        self.publish_progress();
        Poll::Pending
    }

    /// Acts on what a [`BearerLayer`](crate::BearerLayer) inside the latest attempt needs, if anything.
    ///
    /// The attempt holds nothing while it waits for a login. If it then has no turn, or none in the
    /// quota of its account, the call takes the request back and asks again.
    fn meet_need(&mut self, io: &mut impl Transport) -> Option<()> {
        let is_only = self.running.len() == 1;
        let (attempt, base) = (self.running.last_mut()?, &mut self.base);
        let (spec, limits, nesting) = (&mut base.spec, &mut base.limits, &mut base.nesting);
        let (need, is_unapplied) = nesting.take_need(attempt.id)?;
        let is_latest = attempt.id + 1 == self.retries.started && self.next.is_undecided();
        let can_return = is_unapplied && is_only && is_latest && io.is_replayable();
        let has_turn = match need {
            Need::Nothing { has_sent } => {
                if can_return && self.retries.may_return(has_sent) {
                    limits.suspend(attempt, has_sent);
                    attempt.is_suspended = true;
                }
                return Some(());
            }
            Need::Turn(account) => {
                let is_new = (spec.scope).change_account(nesting.replace_account(account), account);
                let must_renew = is_new && can_return;
                !attempt.is_suspended
                    && (!must_renew || limits.renew(spec, attempt, Instant::now()))
            }
        };
        if !has_turn && can_return {
            let (mut attempt, now) = (self.running.pop()?, Instant::now());
            io.cancel(attempt.id);
            nesting.end(attempt.id);
            limits.suspend(&attempt, false);
            let cancelled = Classification::cancelled();
            base.recorder
                .attempt_ended(spec, &mut attempt, &cancelled, now);
            (self.retries.started, self.next) = (attempt.id, Next::Readiness);
            self.unpin_unless_in_doubt();
        }
        Some(())
    }

    /// Moves the planned attempt on, and listens for a shutdown.
    fn poll_next(&mut self, io: &mut impl Transport, cx: &mut Context<'_>) -> Poll<()> {
        let polled = match self.next {
            Next::Queue(_) => {
                let turn = self.base.limits.poll_turn(&self.base.spec, cx);
                turn.map(|()| self.next = Next::Readiness)
            }
            Next::Readiness => self.try_send(io.poll_ready(cx), io),
            _ => Poll::Pending,
        };
        if polled.is_ready() || !self.running.is_empty() {
            return polled;
        }
        let shutdown = self.shutdown.poll(&self.base.spec.limits().shutdown, cx);
        shutdown.map(|()| self.give_up(Outcome::ShuttingDown))
    }

    /// Sends the attempt that is due, if the limits and the inner service's `readiness` let it go.
    fn try_send(
        &mut self,
        readiness: Poll<Result<(), BoxError>>,
        io: &mut impl Transport,
    ) -> Poll<()> {
        let now = Instant::now();
        if let Some(placement) = self.admit(matches!(readiness, Poll::Ready(Ok(()))), now) {
            let id = self.retries.started;
            match io.request(&self.base.spec.head, self.extensions()) {
                Some((mut request, upload)) => {
                    let attempt = RunningAttempt::new(placement, upload, now);
                    let _entered = self.start(attempt, &mut request);
                    io.send(id, request);
                }
                None => self.give_up(Outcome::BodyNotReplayable),
            }
        } else if self.next != Next::Readiness {
            // It has to wait for something else, or has stopped.
        } else if let Poll::Ready(Err(error)) = readiness {
            self.retries.halted = Some(Outcome::PermanentFailure);
            self.ledger.failure = Some(Failure::not_ready(error));
            self.give_up(Outcome::PermanentFailure);
        } else {
            // The permit that it waits for may be held by its last response, or by a hung attempt.
            io.drop_response();
            if self.running.is_empty() {
                self.base
                    .recorder
                    .held(&self.base.spec, self.ledger.last_result(), None);
            }
            let Some(index) = self.droppable() else {
                return Poll::Pending;
            };
            self.deadlines.has_timed_out = true;
            self.cancel_attempt(index, io, Classification::timeout());
        }
        Poll::Ready(())
    }

    /// Lets the attempt that is due go, or else says in `next` what it waits for.
    ///
    /// It is asked at the last moment, since another call may have been told to wait meanwhile.
    pub(crate) fn admit(&mut self, is_ready: bool, now: Instant) -> Option<Option<Placement>> {
        let others = self.follow_others(now);
        let (spec, deadlines) = (&self.base.spec, &self.deadlines);
        let admission = if deadlines.is_late(now) {
            self.ledger.failure = Some(Failure::timeout());
            Admission::Stop(Outcome::DeadlineExceeded)
        } else if let Some(outcome) = self.retries.obstacle(spec, &others) {
            Admission::Stop(outcome)
        } else if !self.retries.pay_for_resend(spec, now) {
            Admission::Stop(Outcome::BudgetExhausted)
        } else {
            let ready_by = self.base.limits.read(|it| it.ready_by(now));
            let wait_until = || deadlines.wait_until(ready_by, now);
            let mut candidate =
                spec.candidate(self.retries.spent().saturating_add(others.attempts));
            (candidate.id, candidate.is_ready) = (self.retries.started, is_ready);
            // When its wait for readiness is over, it is an ordinary retry.
            if self.base.limits.read(|it| it.wait_ended(now)).is_some() {
                self.retries.pay_late(spec, now);
            }
            candidate.is_unpaid = self.retries.is_unpaid;
            // A hedge never queues. But the copy of an attempt that hangs is the call's only chance.
            let may_queue = self.running.iter().all(|it| it.is_overdue);
            // So it is no probe of an endpoint either.
            candidate.is_repeatable &= self.running.is_empty() || !may_queue;
            candidate.hangs_since = self.droppable().map(|index| self.running[index].started);
            candidate.wait_until = may_queue.then_some(&wait_until);
            self.base.limits.admit(spec, candidate, now)
        };
        if let Admission::Go(placement) = admission {
            return Some(placement);
        }
        self.hold(admission, now);
        None
    }

    /// Waits or stops, as an `admission` says that has not let the attempt go.
    pub(super) fn hold(&mut self, admission: Admission, now: Instant) {
        match admission {
            Admission::Go(_) => {}
            Admission::WhenReady => self.deadlines.resume(now),
            // The time of the attempt beside it runs on.
            Admission::Queued { until, .. } if !self.running.is_empty() => {
                self.next = Next::Queue(until)
            }
            Admission::Queued { until, suspended } => {
                if self.ledger.join_queue(now) {
                    let (base, last) = (&mut self.base, self.ledger.last_result());
                    base.recorder.shared_state(&base.spec, &base.limits);
                    base.recorder.queued(&base.spec, last, until - now);
                }
                self.deadlines.suspend(suspended);
                self.next = Next::Queue(until);
            }
            Admission::Paused => self.sleep_through_pause(now),
            Admission::Deferred => {
                self.ledger.failure.get_or_insert_with(Failure::no_turn);
                self.give_up(Outcome::Deferred);
            }
            Admission::TooCostly => {
                self.ledger.failure.get_or_insert_with(Failure::too_costly);
                self.give_up(Outcome::PermanentFailure);
            }
            Admission::Unresolved => {
                self.ledger.failure = Some(Failure::unresolved());
                self.give_up(Outcome::DeadlineExceeded);
            }
            Admission::Stop(outcome) => self.give_up(outcome),
        }
    }

    fn sleep_through_pause(&mut self, now: Instant) {
        let paced_until = self.base.limits.paced_until();
        self.deadlines.suspend(paced_until);
        let situation = self.situation(true, now);
        match (self.retries).decide_hold(&situation, Some(now) < paced_until) {
            Ok(wait) => {
                let last = self.ledger.last_result();
                self.base.recorder.held(&self.base.spec, last, Some(wait));
                self.sleep(wait, now);
            }
            Err(outcome) => self.give_up(outcome),
        }
    }

    /// What the layers inside learn of the next attempt.
    fn extensions(&self) -> Extensions {
        let (mut extensions, number) = (Extensions::new(), self.retries.next_number());
        if number > 1 {
            extensions.insert(Attempt(number));
        }
        if let Some(attempt) = self.base.nesting.extension(self.retries.started) {
            extensions.insert(attempt);
        }
        extensions
    }

    /// Counts an `attempt`, completes its `request`, and plans its hedge. Send it while the result is held.
    pub(super) fn start(
        &mut self,
        mut attempt: RunningAttempt,
        request: &mut impl Outgoing,
    ) -> Entered<'_> {
        let (now, index) = (attempt.started, self.running.len());
        attempt.is_hedge = index > 0;
        self.deadlines.watch(&attempt);
        let previous = self.retries.start(&mut attempt);
        self.ledger.leave_queue(now);
        let deadlines = |_: &_| self.deadlines.clone();
        self.base.start(&mut attempt, request, previous, deadlines);
        self.add_running(attempt, self.base.spec.hedge_at(index, now));
        self.publish_progress();
        let (base, attempt) = (&mut self.base, &self.running[index]);
        (base.nesting).enter(&base.spec, attempt, self.retries.spent())
    }

    fn add_running(&mut self, attempt: RunningAttempt, hedge_at: Option<Instant>) {
        self.running.reserve_exact(1);
        self.running.push(attempt);
        self.next = hedge_at.map_or(Next::Nothing, Next::Hedge);
    }

    /// Decides what follows an attempt that has ended. `Pending` if the task is to yield first.
    fn end_attempt(
        &mut self,
        mut attempt: RunningAttempt,
        mut result: Classification,
        io: &mut impl Transport,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        let now = Instant::now();
        // Its copy may have a place in a queue.
        if let Next::Queue(_) | Next::Readiness = self.next {
            self.base.limits.withdraw(self.retries.started);
            self.next = Next::Readiness;
        }
        if attempt.is_overdue {
            self.base.limits.update(|it| it.hold_until(None, now));
        }
        // A hedge that fell behind when the recorded body overflowed can never finish.
        let is_evicted = |it: &RunningAttempt| it.upload.iter().any(UploadHandle::is_evicted);
        while !result.is_cancelled
            && let Some(evicted) = self.running.iter().position(is_evicted)
        {
            self.cancel_attempt(evicted, io, Classification::cancelled());
        }
        self.deadlines
            .blame(&self.base.spec, &attempt, &mut result, now);
        let has_response = result.failure.is_none();
        self.record(&mut attempt, &mut result, now);

        if result.class == Class::Success {
            self.next = Next::Stop(Outcome::Success);
        } else if !result.is_cancelled {
            self.retry(&attempt, &result, io.is_replayable(), now);
        } else if self.next.is_undecided() {
            self.give_up(Outcome::BodyNotReplayable);
        }
        match self.next {
            Next::Stop(_) if has_response => self.base.hand_over(&mut attempt, io),
            Next::Stop(_) => {}
            _ => io.keep_response(self.base.limits.may_reject(&self.base.spec)),
        }
        if self.next != Next::Readiness {
            return Poll::Ready(());
        }
        // Otherwise a service that fails at once would keep the thread to itself.
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    fn cancel_attempt(&mut self, index: usize, io: &mut impl Transport, mut end: Classification) {
        let mut attempt = self.running.remove(index);
        io.cancel(attempt.id);
        let mut classifier = Classifier::new(&self.base.spec, &attempt);
        classifier.inner = self.base.nesting.end(attempt.id);
        classifier.dropped(&mut end);
        self.record(&mut attempt, &mut end, Instant::now());
    }

    fn record(&mut self, attempt: &mut RunningAttempt, result: &mut Classification, now: Instant) {
        self.base.end(attempt, result, now);
        self.retries.count(result);
        self.ledger.add(attempt.record(result, now), result);
        self.unpin_unless_in_doubt();
    }

    /// Lets a write change its tier again, if none of its attempts can have been applied.
    fn unpin_unless_in_doubt(&mut self) {
        let is_in_doubt =
            self.ledger.may_have_applied || self.base.spec.rules.has_inherited_doubt();
        if !is_in_doubt && self.running.is_empty() {
            self.base.limits.update(|it| it.pin = None);
        }
    }

    /// Decides what follows a failure. This replaces any plan that an earlier one has led to.
    fn retry(
        &mut self,
        of: &RunningAttempt,
        result: &Classification,
        replayable: bool,
        now: Instant,
    ) {
        let ready_by = self.base.limits.read(|it| it.ready_by(now));
        // An attempt may also be unsent because its login has met the outage.
        let is_outage =
            result.delivery == Delivery::NotSent || cause::of(result).verdict().is_outage();
        let ready_by = ready_by.filter(|_| is_outage);
        let is_held_back = result.is_refusal || result.wait.is_some();
        let paced_until = self.base.limits.paced_until().filter(|_| is_held_back);
        self.deadlines.suspend(ready_by.max(paced_until));
        let is_refusal = result.is_refusal && paced_until.is_some();
        (self.retries).excuse(ready_by.is_some(), is_refusal, result, &self.base.spec);
        if self.base.limits.refusals() == Refusals::OwnFault {
            self.retries.blame_refusals();
        }
        let (mut situation, spec) = (self.situation(replayable, now), &self.base.spec);
        let limits = &mut self.base.limits;
        (self.retries).add_failure(&mut situation, of.number, result, spec, limits);
        match self.plan(&situation, now) {
            Ok(()) => {}
            Err(outcome) if result.is_final() => self.next = Next::Stop(outcome),
            // The outage has outlasted its wait for readiness, and then its ordinary attempts.
            Err(Outcome::RetryExhausted | Outcome::BudgetExhausted | Outcome::DeadlineExceeded)
                if is_outage && self.base.limits.read(|it| it.wait_ended(now)).is_some() =>
            {
                let (since, length) = (now, RECONNECT[1]);
                self.base.limits.waits.set_last(Pause { since, length });
                self.give_up(Outcome::CircuitOpen);
            }
            Err(outcome) => self.give_up(outcome),
        }
    }

    fn situation(&mut self, replayable: bool, now: Instant) -> Situation {
        let (others, spec) = (self.follow_others(now), &self.base.spec);
        let forecast = self.base.limits.forecast(spec, now);
        let mut situation =
            (self.retries).situation(spec, &forecast, &others, &self.deadlines, now);
        situation.replayable = replayable;
        situation
    }

    fn follow_others(&mut self, now: Instant) -> Known {
        let base = &mut self.base;
        (base.nesting).follow_others(&base.spec, &mut base.limits, now)
    }

    /// Asks `decide` for a retry or a hedge, and plans it.
    fn plan(&mut self, situation: &Situation, now: Instant) -> Result<(), Outcome> {
        let wait = self.retries.decide(situation, &self.base.spec, now)?;
        let (last, count) = (self.ledger.last_result(), self.retries.attempts());
        self.base
            .recorder
            .retrying(&self.base.spec, last, count, wait);
        self.sleep(wait, now);
        Ok(())
    }

    fn sleep(&mut self, wait: Duration, now: Instant) {
        self.ledger.leave_queue(now);
        self.ledger.add_wait(wait);
        self.next = match wait {
            Duration::ZERO => Next::Readiness,
            wait => Next::Backoff(after(now, wait)),
        };
    }

    /// Drops the planned attempt. The call stops, unless another attempt is still running.
    fn give_up(&mut self, outcome: Outcome) {
        self.retries.cancel_next();
        self.base.limits.withdraw(self.retries.started);
        self.deadlines.resume(Instant::now());
        self.next = match self.running.is_empty() {
            true => Next::Stop(outcome),
            false => Next::Nothing,
        };
    }

    fn wake_at(&self) -> Option<Instant> {
        let planned = match self.next {
            Next::Hedge(at) | Next::Rescue(at) | Next::Backoff(at) | Next::Queue(at) => Some(at),
            Next::Nothing | Next::Readiness | Next::Stop(_) => None,
        };
        earlier(planned, self.deadlines.next(&self.running))
    }

    /// Does what is due now. That may be nothing, if an upload has moved the timeouts.
    fn timer_fired(&mut self, io: &mut impl Transport) {
        let now = Instant::now();
        let expired = (self.deadlines).expired(&self.base.spec, &mut self.running, now);
        match (expired, self.next) {
            (Some((index, Expired::Guess)), _) => self.rescue(index, io, now),
            (Some((index, Expired::Limit)), _) => io.time_out(self.running[index].id),
            // It is judged anew, since its upload or its answer may have moved meanwhile.
            (None, Next::Rescue(at)) if at <= now => {
                self.next = Next::Nothing;
                self.running.iter_mut().for_each(|it| it.is_overdue = false);
                self.base.limits.update(|it| it.hold_until(None, now));
            }
            (None, Next::Hedge(at)) if at <= now => {
                self.next = Next::Nothing;
                let latest = self.running.last().map(|it| it.started);
                if latest.is_some_and(|started| self.base.spec.may_hedge(started, now)) {
                    self.hedge(io.is_replayable(), now);
                }
            }
            (None, Next::Backoff(at) | Next::Queue(at))
                if at <= now || self.deadlines.is_late(now) =>
            {
                self.next = Next::Readiness;
            }
            (None, _) => {}
        }
    }

    /// Replaces or copies the attempt at `index`, which has outlasted the default attempt timeout.
    ///
    /// That timeout is only a guess, which must not end a call that works. So without a successor, the attempt goes on.
    fn rescue(&mut self, index: usize, io: &mut impl Transport, now: Instant) {
        if !self.is_hanging(&self.running[index]) {
            return;
        }
        let obstacle = match self.base.spec.when_overdue() {
            Overdue::TimeOut => {
                let situation = self.situation(io.is_replayable(), now);
                let obstacle = Retries::obstacle_to_retry(&situation, &self.base.spec, now);
                if obstacle.is_none() {
                    self.deadlines.has_timed_out = true;
                    io.time_out(self.running[index].id);
                }
                obstacle
            }
            Overdue::Hedge if self.next.is_undecided() && self.lacks_copy() => {
                // Its caller waits anyway, so an open circuit holds the copy, which may be its probe.
                let end = self.deadlines.call_or_default(now);
                self.base.limits.update(|it| it.hold_until(Some(end), now));
                let obstacle = self.hedge(io.is_replayable(), now);
                self.deadlines.has_hedged = obstacle != Some(Outcome::BudgetExhausted);
                obstacle
            }
            Overdue::Hedge | Overdue::Wait => None,
        };
        // The successes of those that the budget could pay for may earn enough for this one.
        if obstacle == Some(Outcome::BudgetExhausted) && self.next.is_undecided() {
            let age = now - self.running[index].started;
            self.next = Next::Rescue(after(now, age / RESCUE_DIVISOR));
        }
    }

    /// A read gets one copy. One in the other tier does not count, since that may hang for a cause of its own.
    fn lacks_copy(&self) -> bool {
        let tier = |it: &RunningAttempt| it.placement.as_ref().map(Placement::tier);
        !self.deadlines.has_hedged || matches!(&self.running[..], [a, b] if tier(a) != tier(b))
    }

    /// Whether an attempt seems to hang. If an inner retry layer is running, that one judges it.
    fn is_hanging(&self, attempt: &RunningAttempt) -> bool {
        attempt.is_overdue && self.base.nesting.stage_inside(attempt.id) == Stage::Ended
    }

    /// The running attempt that may be dropped if it holds what its copy waits for. A call does that once.
    fn droppable(&self) -> Option<usize> {
        let hanging = self.running.iter().position(|it| self.is_hanging(it));
        hanging.filter(|_| !self.deadlines.has_timed_out)
    }

    fn is_inner_layer_retrying(&self) -> bool {
        let stage = |attempt: &RunningAttempt| self.base.nesting.stage_inside(attempt.id);
        self.base.nesting.has_inner() && self.running.iter().any(|it| stage(it) == Stage::Retrying)
    }

    /// Plans a parallel copy. Returns what has stopped that, if a limit has.
    fn hedge(&mut self, replayable: bool, now: Instant) -> Option<Outcome> {
        self.next = Next::Nothing;
        // Each copy of an upgrade would open a session, and an inner layer's copies are enough.
        if self.base.spec.head.is_upgrade() || self.is_inner_layer_retrying() {
            return None;
        }
        let situation = self.situation(replayable, now);
        self.plan(&situation, now).err()
    }

    /// Ends a call of the retry layer, with its report on the result.
    pub(crate) fn respond<Res: Incoming>(
        &mut self,
        outcome: Outcome,
        response: Option<Res>,
    ) -> Result<Res, Error> {
        // A success at the first attempt carries no report, unless it has waited for its turn.
        let was_paced = self.ledger.has_queued() && self.base.spec.rules.is_paced();
        let is_plain = outcome == Outcome::Success
            && self.ledger.history.len() == 1
            && !was_paced
            && !self
                .base
                .spec
                .rules
                .is_hop(response.as_ref().map(Res::status));
        let is_watched = self.base.recorder.is_observed() || self.base.nesting.is_inner();
        match response {
            // A report that nobody reads would be a tenth of the work of such a call.
            Some(response) if is_plain && !is_watched => Ok(response),
            response => match self.finish(outcome, response) {
                (Ok(response), _) if is_plain => Ok(response),
                (result, report) => {
                    (self.base.spec.protocol).attach_report(result, report, &self.base.spec.rules)
                }
            },
        }
    }

    /// Ends the call. Without a `value`, such as a response, its result is the last error.
    pub(crate) fn finish<T>(
        &mut self,
        outcome: Outcome,
        value: Option<T>,
    ) -> (Result<T, Failure>, Report) {
        let now = Instant::now();
        self.ledger.leave_queue(now);
        let report = self.report(outcome, true, now);
        self.base.recorder.finished(&self.base.spec, &report);
        (self.base.nesting).publish(Stage::Ended, &report, value.is_none(), &self.base.limits);
        let result = value.ok_or_else(|| self.ledger.failure.take().unwrap_or_default());
        (result, report)
    }

    fn report(&mut self, outcome: Outcome, is_final: bool, now: Instant) -> Report {
        self.follow_others(now);
        let (spec, limits, nesting) = (&self.base.spec, &mut self.base.limits, &self.base.nesting);
        let mut report = self.ledger.report(spec, outcome, is_final);
        report.retry_after = limits.retry_after(spec, outcome, now);
        report.elapsed = now - self.deadlines.started;
        report.time_left = self.deadlines.time_left(now).map(|it| it.left);
        // The attempts that are still running count too.
        let inside = nesting.inside();
        report.attempts = self.retries.reported().saturating_add(inside.attempts);
        report.may_have_applied |= !self.running.is_empty();
        report.request.take_if(|_| nesting.is_side_call());
        let is_write = spec.head.method().is_some() && !spec.rules.is_read;
        if outcome == Outcome::PermanentFailure
            && is_write
            && report.conflicts_with_earlier_attempt()
        {
            report.outcome = Outcome::InDoubt;
        }
        if outcome != Outcome::Success {
            report.pins = nesting.pins(limits);
            let own = limits.waits.left_anywhere(now);
            report.longest_wait = own.max(inside.waits.left_anywhere(now));
        }
        report
    }

    /// Tells the call around this one, if there is one, how far it has come.
    fn publish_progress(&mut self) {
        if self.base.nesting.is_inner() {
            let stage = match (self.retries.attempts(), self.next) {
                (1, Next::Nothing | Next::Rescue(_))
                    if !self.running.iter().any(|it| it.is_suspended) =>
                {
                    Stage::FirstAttempt
                }
                _ => Stage::Retrying,
            };
            let report = self.report(Outcome::Success, false, Instant::now());
            self.base
                .nesting
                .publish(stage, &report, false, &self.base.limits);
        }
    }

    /// The call of a download. Its running attempt is the response that is being read.
    pub(crate) fn for_download(spec: CallSpec, now: Instant) -> Self {
        let mut call = Self::new(spec, now);
        let attempt = RunningAttempt::new(None, Upload::InMemory(0), now);
        call.start(attempt, &mut http::Request::new(()));
        call
    }

    /// Keeps to any wait in a response of a download, and returns the means to classify it.
    pub(crate) fn download_answered(&mut self, response: &dyn Incoming) -> Classifier<'_> {
        let attempt = &mut self.running[0];
        self.base.head_arrived(attempt, response);
        Classifier::new(&self.base.spec, attempt)
    }

    /// Lets a download's total timeout count from now. If it `is_renewed`, so do its attempts.
    pub(crate) fn download_progressed(&mut self, is_renewed: bool) {
        self.deadlines = Deadlines::new(&self.base.spec.rules, Instant::now());
        if is_renewed {
            (self.retries, self.ledger) = (Retries::default(), Ledger::default());
            self.retries.start(&mut self.running[0]);
        }
        // Whatever becomes of the later requests, the first was answered.
        self.ledger.may_have_applied = true;
    }

    /// Whether a download may make a further request at once, within its running attempt.
    pub(crate) fn download_may_continue(&mut self) -> bool {
        self.situation(true, Instant::now()).is_free_to_go()
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.base.dropped(&mut self.running);
    }
}

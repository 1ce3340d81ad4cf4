//! The loop of a call. It does the I/O, and the call's `Call` makes the decisions.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::task::unconstrained;
use tokio::time::{Instant, sleep_until};
use tower::{BoxError, Service};

use super::{Next, ResponseFuture};
use crate::body::RetryBody;
#[allow(unused)]
use crate::call::Failure;
#[allow(unused)]
use crate::call::flight::{AttemptInfo, Completed, InFlight};
#[allow(unused)]
use crate::call::judge::judge;
use crate::engine::Decision;
use crate::message::{Incoming, Outgoing};
use crate::time::{after, earlier};
use crate::types::{Class, Error, Outcome};

enum Step<T> {
    Done(Result<T, Error>),
    Again,
    Pending,
}

impl<S, Req, B, F, Res> ResponseFuture<S, Req, B, F, Res>
where
    S: Service<Req, Response = Res, Future = F, Error: Into<BoxError>> + Clone,
    F: Future<Output = Result<Res, S::Error>>,
    Req: Outgoing<Body = B>,
    B: RetryBody,
    Res: Incoming,
{
    #[cold]
    pub(super) fn run(
        mut self: Pin<&mut Self>,
        mut landed: Option<Completed<Res>>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Res, Error>> {
        loop {
            match self.as_mut().step(landed, cx) {
                Step::Done(result) => return Poll::Ready(result),
                Step::Pending => return Poll::Pending,
                Step::Again => landed = self.as_mut().project().flights.poll_landing(cx),
            }
        }
    }

    /// Does the next thing that is due, given an attempt that has just `landed`.
    fn step(
        mut self: Pin<&mut Self>,
        landed: Option<Completed<Res>>,
        cx: &mut Context<'_>,
    ) -> Step<Res> {
        let mut this = self.as_mut().project();
        let now = Instant::now();
        this.course.note_progress(this.flights.moved());
        if let Some(landing) = landed {
            return self.land(landing, now, cx);
        }

        let deadline = this.course.deadline();
        let expiry = |ticket: &AttemptInfo| earlier(this.course.attempt_deadline(ticket), deadline);
        let first_expiry = this.flights.tickets().filter_map(expiry).min();
        if first_expiry.is_some_and(|expiry| expiry <= now)
            && let Some(landing) = this
                .flights
                .as_mut()
                .cut(|ticket| expiry(ticket) <= first_expiry)
        {
            return self.land(landing, now, cx);
        }
        if deadline.is_some_and(|deadline| deadline <= now) {
            return self.conclude(Outcome::DeadlineExceeded, Err(Failure::timeout()), now);
        }

        let wake = earlier(first_expiry, deadline);
        let wake = match *this.next {
            Next::Nothing if this.flights.is_empty() => {
                return self.conclude(Outcome::BodyNotReplayable, Err(Failure::default()), now);
            }
            Next::Nothing => wake,
            Next::Hedge(at) | Next::Send(at) if at > now => earlier(wake, Some(at)),
            Next::Hedge(_) => return self.hedge(now),
            Next::Send(_) => match self.as_mut().send(now, cx) {
                Step::Pending => wake,
                step => return step,
            },
        };
        if self.poll_timer(wake, cx).is_ready() {
            Step::Again
        } else {
            Step::Pending
        }
    }

    /// Deals with an attempt that has ended.
    fn land(
        mut self: Pin<&mut Self>,
        landing: Completed<Res>,
        now: Instant,
        cx: &Context<'_>,
    ) -> Step<Res> {
        let mut this = self.as_mut().project();
        let Completed { ticket, ending } = landing;
        let upload = ticket
            .cursor
            .as_ref()
            .map(|cursor| cursor.hold())
            .unwrap_or_default();
        if ticket.is_evicted() {
            this.course.cancel(ticket.number, now - ticket.started);
            return Step::Again;
        }
        this.course.note_progress(upload.moved);
        this.flights
            .as_mut()
            .cancel(AttemptInfo::is_evicted, this.course, now);

        let is_last = this.flights.is_empty();
        let kept = &this.sender.kept;
        let (verdict, result) = judge(this.course, kept, &ticket, upload, ending, is_last, now);
        if verdict.class != Class::Success {
            this.course.introduce(kept);
        }
        let is_answer = verdict.is_answer();
        match this.course.settle(verdict, kept.is_replayable(), now) {
            Decision::Stop(outcome) if is_answer || is_last => {
                if let (Some(cursor), Ok(_)) = (ticket.cursor, &result) {
                    cursor.release();
                }
                self.conclude(outcome, result, now)
            }
            Decision::Stop(_) => self.plan(Next::Nothing),
            Decision::RetryAfter(Duration::ZERO) => {
                self.plan(Next::Send(now));
                // Yield, or a service that fails at once would keep the thread to itself.
                cx.waker().wake_by_ref();
                Step::Pending
            }
            Decision::RetryAfter(wait) => self.plan(Next::Send(after(now, wait))),
        }
    }

    fn hedge(mut self: Pin<&mut Self>, now: Instant) -> Step<Res> {
        let this = self.as_mut().project();
        this.course.introduce(&this.sender.kept);
        match this.course.hedge(this.sender.kept.is_replayable(), now) {
            Decision::Stop(_) => self.plan(Next::Nothing),
            Decision::RetryAfter(wait) => self.plan(Next::Send(after(now, wait))),
        }
    }

    /// Sends the attempt that is due, once the service is ready.
    fn send(mut self: Pin<&mut Self>, now: Instant, cx: &mut Context<'_>) -> Step<Res> {
        let this = self.as_mut().project();
        match this.course.clear(now) {
            Decision::RetryAfter(Duration::ZERO) => {}
            Decision::RetryAfter(wait) => return self.plan(Next::Send(after(now, wait))),
            Decision::Stop(outcome) => return self.abandon(outcome, Failure::default(), now),
        }
        match this.sender.poll_ready(cx) {
            Poll::Pending => return Step::Pending,
            Poll::Ready(Ok(())) => {}
            Poll::Ready(Err(error)) => {
                this.course.halt(Outcome::PermanentFailure);
                return self.abandon(
                    Outcome::PermanentFailure,
                    Failure::not_ready(error.into()),
                    now,
                );
            }
        }
        let number = this.course.next_number();
        let begin = |request: &mut Req| this.course.begin(request.headers_mut(), now);
        let Some((future, cursor)) = this.sender.send(number, begin) else {
            return self.abandon(Outcome::BodyNotReplayable, Failure::default(), now);
        };
        this.flights.add(InFlight::new(
            future,
            AttemptInfo {
                number,
                started: now,
                cursor,
            },
        ));
        *this.next = this
            .course
            .hedge_time(now)
            .map_or(Next::Nothing, Next::Hedge);
        Step::Again
    }

    /// Gives up the attempt that was due, and the call too unless another attempt is running.
    fn abandon(self: Pin<&mut Self>, outcome: Outcome, fault: Failure, now: Instant) -> Step<Res> {
        if self.flights.is_empty() {
            self.conclude(outcome, Err(fault), now)
        } else {
            self.plan(Next::Nothing)
        }
    }

    fn plan(self: Pin<&mut Self>, next: Next) -> Step<Res> {
        let this = self.project();
        if matches!(this.next, Next::Send(_)) {
            this.sender.leave_queue();
        }
        if matches!(next, Next::Nothing) {
            this.course.refund();
        }
        *this.next = next;
        Step::Again
    }

    #[inline]
    pub(super) fn poll_timer(
        self: Pin<&mut Self>,
        wake: Option<Instant>,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        let Some(wake) = wake else {
            return Poll::Pending;
        };
        let mut timer = self.project().timer;
        match timer.as_mut().as_pin_mut() {
            Some(timer) if timer.deadline() == wake => {}
            Some(timer) => timer.reset(wake),
            None => timer.set(Some(sleep_until(wake))),
        }
        // A service that uses up the task's share of work in each poll must not starve the timer.
        timer.as_pin_mut().map_or(Poll::Pending, |timer| {
            Pin::new(&mut unconstrained(timer)).poll(cx)
        })
    }

    /// Ends the call, and lets go of everything even if the caller keeps the future.
    fn conclude(
        self: Pin<&mut Self>,
        outcome: Outcome,
        result: Result<Res, Failure>,
        now: Instant,
    ) -> Step<Res> {
        let mut this = self.project();
        this.flights.cancel(|_| true, this.course, now);
        this.timer.set(None);
        *this.next = Next::Nothing;
        let kept = this.sender.close();
        Step::Done(this.course.conclude(&kept, outcome, result, now))
    }
}

//! The future that drives one call. It does the I/O, and its [`Course`] makes the decisions.
//!
//! ```text
//! start -> send -> flight -> judge -> settle -+-> conclude
//!           ^                                 |
//!           +------- ready <---- sleep <------+
//! ```

mod conclusion;
mod course;
mod flight;
mod journal;
mod judge;
mod original;
mod run;
mod snapshot;
mod target;

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use pin_project_lite::pin_project;
use tokio::time::{Instant, Sleep, sleep_until};
use tower::{BoxError, Service};

pub(crate) use self::conclusion::Fault;
pub(crate) use self::course::{Course, Verdict, Wait};
use self::flight::{Flight, Flights, Landing, Ticket};
use self::judge::judge;
pub(crate) use self::original::Original;
use self::original::Sender;
pub(crate) use self::run::pause;
pub(crate) use self::target::Target;
use crate::error::Error;
use crate::message::{Incoming, Outgoing};
use crate::policy::{Decision, Key, Policy};
use crate::report::Outcome;
use crate::util::{after, earlier};

pin_project! {
    /// The future of [`SafeRetry`](crate::SafeRetry). It sleeps and retries in place and spawns
    /// nothing, so dropping it ends the call.
    ///
    /// Name it as `<SafeRetry<S> as Service<Req>>::Future`. Its parameters are spelled out, rather
    /// than projected from `S`, so that a task that holds it is `Send`.
    #[must_use = "futures do nothing unless polled"]
    pub struct ResponseFuture<S, Req, B, F, Res> {
        #[pin]
        flights: Flights<F, Res>,
        // One timer serves every deadline. A call that never has to wait never arms it.
        #[pin]
        timer: Option<Sleep>,
        next: Next,
        course: Course,
        sender: Option<Sender<S, Req, B>>,
    }
}

/// The attempt that is to go out next.
#[derive(Clone, Copy)]
enum Next {
    Nothing,
    /// A parallel copy, if the rules allow one when the time has come.
    Hedge(Instant),
    /// An attempt that is decided on.
    Send(Instant),
}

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
    Res: Incoming,
{
    /// Sends the first attempt on `service`, which is ready, unless the call has to wait or end.
    #[inline]
    pub(crate) fn start(service: &mut S, request: Req, policy: &Policy, own_key: Key) -> Self {
        let now = Instant::now();
        let (mut course, mut request, cursor, original) =
            original::prepare(request, policy, own_key, now);
        if course.is_held(now) {
            // The caller's permit goes with the instance that holds it.
            *service = service.clone();
            let sender = Some(Sender::holding(service.clone(), original, request, cursor));
            return Self {
                flights: Flights::new(None),
                timer: None,
                next: Next::Send(now),
                course,
                sender,
            };
        }
        let number = course.begin(request.headers_mut(), now);
        let flight = Flight::new(service.call(request), Ticket { number, started: now, cursor });
        let sender = original.map(|original| Sender::new(service.clone(), original));
        let next = course.hedge_time(now).map_or(Next::Nothing, Next::Hedge);
        Self { flights: Flights::new(Some(flight)), timer: None, next, course, sender }
    }

    #[inline]
    fn step(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Step<Res> {
        let mut this = self.as_mut().project();
        let landed = this.flights.as_mut().poll_landing(cx);
        let now = Instant::now();
        this.course.note_progress(this.flights.moved());
        if let Some(landing) = landed {
            return self.land(landing, now, cx);
        }

        let deadline = this.course.deadline();
        let expiry = |ticket: &Ticket| earlier(this.course.attempt_deadline(ticket), deadline);
        let first_expiry = this.flights.tickets().filter_map(expiry).min();
        if first_expiry.is_some_and(|expiry| expiry <= now)
            && let Some(landing) =
                this.flights.as_mut().cut(|ticket| expiry(ticket) <= first_expiry)
        {
            return self.land(landing, now, cx);
        }
        if deadline.is_some_and(|deadline| deadline <= now) {
            return self.conclude(Outcome::DeadlineExceeded, Err(Fault::timeout()), now);
        }

        let wake = earlier(first_expiry, deadline);
        let wake = match *this.next {
            Next::Nothing if this.flights.is_empty() => {
                return self.conclude(Outcome::BodyNotReplayable, Err(Fault::default()), now);
            }
            Next::Nothing => wake,
            Next::Hedge(at) | Next::Send(at) if at > now => earlier(wake, Some(at)),
            Next::Hedge(_) => return self.hedge(now),
            Next::Send(_) => match self.as_mut().send(now, cx) {
                Step::Pending => wake,
                step => return step,
            },
        };
        self.sleep_until(wake, cx)
    }

    /// Deals with an attempt that has ended.
    #[inline]
    fn land(
        mut self: Pin<&mut Self>,
        landing: Landing<Res>,
        now: Instant,
        cx: &Context<'_>,
    ) -> Step<Res> {
        let mut this = self.as_mut().project();
        let Landing { ticket, ending } = landing;
        let upload = ticket.cursor.as_ref().map(|cursor| cursor.hold()).unwrap_or_default();
        if ticket.is_evicted() {
            this.course.cancel(ticket.number, now - ticket.started);
            return Step::Again;
        }
        this.course.note_progress(upload.moved);
        this.flights.as_mut().cancel(Ticket::is_evicted, this.course, now);

        let is_last = this.flights.is_empty();
        let original = this.sender.as_ref().and_then(Sender::original);
        let (verdict, result) = judge(this.course, original, &ticket, upload, ending, is_last, now);
        let is_answer = verdict.is_answer();
        let replayable = || original.is_some_and(Original::is_replayable);
        match this.course.settle(verdict, replayable, now) {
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
        let original = this.sender.as_ref().and_then(Sender::original);
        match this.course.hedge(original.is_some_and(Original::is_replayable), now) {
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
            Decision::Stop(outcome) => return self.abandon(outcome, Fault::default(), now),
        }
        let Some(sender) = this.sender else {
            return self.abandon(Outcome::BodyNotReplayable, Fault::default(), now);
        };
        match sender.service.poll_ready(cx) {
            Poll::Pending => return Step::Pending,
            Poll::Ready(Ok(())) => {}
            Poll::Ready(Err(error)) => {
                this.course.halt(Outcome::PermanentFailure);
                return self.abandon(
                    Outcome::PermanentFailure,
                    Fault::not_ready(error.into()),
                    now,
                );
            }
        }
        let Some((mut request, cursor)) = sender.request(this.course.next_number()) else {
            return self.abandon(Outcome::BodyNotReplayable, Fault::default(), now);
        };
        let number = this.course.begin(request.headers_mut(), now);
        let future = sender.service.call(request);
        this.flights.add(Flight::new(future, Ticket { number, started: now, cursor }));
        *this.next = this.course.hedge_time(now).map_or(Next::Nothing, Next::Hedge);
        Step::Again
    }

    /// Gives up the attempt that was due, and the call too unless another attempt is running.
    fn abandon(self: Pin<&mut Self>, outcome: Outcome, fault: Fault, now: Instant) -> Step<Res> {
        if self.flights.is_empty() {
            self.conclude(outcome, Err(fault), now)
        } else {
            self.plan(Next::Nothing)
        }
    }

    fn plan(self: Pin<&mut Self>, next: Next) -> Step<Res> {
        let this = self.project();
        if let (Next::Send(_), Some(sender)) = (*this.next, this.sender) {
            // It may have joined the queue for a permit, which it must not hold while it waits.
            sender.service = sender.service.clone();
        }
        if matches!(next, Next::Nothing) {
            this.course.refund();
        }
        *this.next = next;
        Step::Again
    }

    #[inline]
    fn sleep_until(self: Pin<&mut Self>, wake: Option<Instant>, cx: &mut Context<'_>) -> Step<Res> {
        let Some(wake) = wake else {
            return Step::Pending;
        };
        let mut timer = self.project().timer;
        match timer.as_mut().as_pin_mut() {
            Some(timer) if timer.deadline() == wake => {}
            Some(timer) => timer.reset(wake),
            None => timer.set(Some(sleep_until(wake))),
        }
        match timer.as_pin_mut().map(|timer| timer.poll(cx)) {
            Some(Poll::Ready(())) => Step::Again,
            _ => Step::Pending,
        }
    }

    /// Ends the call, and lets go of everything even if the caller keeps the future.
    #[inline]
    fn conclude(
        self: Pin<&mut Self>,
        outcome: Outcome,
        result: Result<Res, Fault>,
        now: Instant,
    ) -> Step<Res> {
        let mut this = self.project();
        this.flights.cancel(|_| true, this.course, now);
        this.timer.set(None);
        *this.next = Next::Nothing;
        let sender = this.sender.take();
        let original = sender.as_ref().and_then(Sender::original);
        Step::Done(this.course.conclude(original, outcome, result, now))
    }
}

impl<S, Req, B, F, Res> Future for ResponseFuture<S, Req, B, F, Res>
where
    S: Service<Req, Response = Res, Future = F, Error: Into<BoxError>> + Clone,
    F: Future<Output = Result<Res, S::Error>>,
    Req: Outgoing<Body = B>,
    Res: Incoming,
{
    type Output = Result<Res, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        loop {
            match self.as_mut().step(cx) {
                Step::Done(result) => return Poll::Ready(result),
                Step::Pending => return Poll::Pending,
                Step::Again => {}
            }
        }
    }
}

impl<S, Req, B, F, Res> fmt::Debug for ResponseFuture<S, Req, B, F, Res> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}

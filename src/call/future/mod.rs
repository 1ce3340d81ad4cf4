//! The future of one call: how it starts, and how it ends if the first attempt succeeds.

mod steps;

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tokio::time::{Instant, Sleep};
use tower::{BoxError, Service};

use super::Call;
use super::flight::{AttemptInfo, InFlight, InFlightSet};
use super::judge::is_plain_success;
use super::sender::Sender;
use crate::body::RetryBody;
use crate::limit::Key;
use crate::message::{Incoming, Outgoing};
use crate::policy::Policy;
use crate::types::Error;

pin_project! {
    /// The future of [`SafeRetry`](crate::SafeRetry). It sleeps and retries in place and spawns
    /// nothing, so dropping it ends the call.
    ///
    /// Name it as `<SafeRetry<S> as Service<Req>>::Future`. Its parameters are spelled out, rather
    /// than projected from `S`, so that a task that holds it is `Send`.
    #[must_use = "futures do nothing unless polled"]
    pub struct ResponseFuture<S, Req, B, F, Res> {
        #[pin]
        flights: InFlightSet<F, Res>,
        // One timer serves every deadline. A call that never has to wait never arms it.
        #[pin]
        timer: Option<Sleep>,
        next: Next,
        course: Call,
        sender: Sender<S, Req, B>,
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

impl<S, Req, B, F, Res> ResponseFuture<S, Req, B, F, Res>
where
    S: Service<Req, Response = Res, Future = F, Error: Into<BoxError>> + Clone,
    F: Future<Output = Result<Res, S::Error>>,
    Req: Outgoing<Body = B>,
    B: RetryBody,
    Res: Incoming,
{
    /// Sends the first attempt on `service`, which is ready, unless the call has to wait or end.
    #[inline(never)] // Inlined, it copies the request and the future once more.
    pub(crate) fn start(service: &mut S, mut request: Req, policy: &Policy, own_key: Key) -> Self {
        let now = Instant::now();
        let mut head = request.head();
        let mut course = Call::of_request(&head, policy, own_key, now);
        if course.wants_key() {
            course.generate_key(request.headers_mut());
            head = request.head();
        }
        let mut sender = Sender::new(&head, &course);
        drop(head);
        if course.settings().observer.is_some() {
            course.introduce(&sender.kept);
        }

        let ((body, source), mut cursor) = (request.body(), None);
        if source.is_converted() {
            let watch = Some((&mut cursor, course.settings()));
            request = request.map_body(|body| source.convert(body, sender.kept.spare(), watch));
        } else if let Some(spare) = sender.kept.spare() {
            *spare = source.saved(body);
        }

        if course.is_held(now) {
            course.introduce(&sender.kept);
            sender.hold(service, request, cursor);
            return Self {
                flights: InFlightSet::new(None),
                timer: None,
                next: Next::Send(now),
                course,
                sender,
            };
        }
        let ticket = AttemptInfo {
            number: course.begin(request.headers_mut(), now),
            started: now,
            cursor,
        };
        let flights = InFlightSet::new(Some(InFlight::new(service.call(request), ticket)));
        sender.follow(service);
        let next = course.hedge_time(now).map_or(Next::Nothing, Next::Hedge);
        Self {
            flights,
            timer: None,
            next,
            course,
            sender,
        }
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

    /// Almost every call is one attempt that is pending once and then succeeds. For that, this does
    /// what `run` would in a fraction of the time, and it leaves all else to `run`.
    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.as_mut().project();
        let is_routine = this.course.is_routine() && matches!(this.next, Next::Nothing);
        let landed = match this.flights.as_mut().unwatched().filter(|_| is_routine) {
            None => this.flights.poll_landing(cx),
            Some(future) => match future.poll(cx) {
                Poll::Ready(Ok(response)) if is_plain_success(&response) => {
                    this.course.earn();
                    this.flights.clear();
                    this.timer.set(None);
                    return Poll::Ready(Ok(response));
                }
                Poll::Ready(result) => this.flights.land_first(result, cx),
                Poll::Pending => {
                    let armed = this
                        .timer
                        .as_ref()
                        .as_pin_ref()
                        .map(|timer| timer.deadline());
                    let expiry = armed.or_else(|| this.course.first_expiry());
                    ready!(self.as_mut().poll_timer(expiry, cx));
                    None
                }
            },
        };
        self.run(landed, cx)
    }
}

impl<S, Req, B, F, Res> fmt::Debug for ResponseFuture<S, Req, B, F, Res> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}

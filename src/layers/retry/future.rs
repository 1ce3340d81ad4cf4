//! The future of one call. It sends the first attempt, and then lets its [`LazyCall`] run.

use std::pin::Pin;
use std::task::{Context, Poll};

use pin_project_lite::pin_project;
use tower::{BoxError, Service};

use super::in_flight::InFlightSet;
use super::transport::{Sender, ServiceTransport};
use crate::body::RetryBody;
use crate::call::{FirstAttempt, LazyCall};
use crate::message::{Incoming, Outgoing};
use crate::policy::Policy;
use crate::rt::{Instant, Timer};
use crate::shared::Key;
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
        attempts: InFlightSet<F, Res>,
        // It is set for the nearest deadline.
        #[pin]
        timer: Timer,
        call: LazyCall,
        sender: Sender<S, Req, B, Res>,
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
    /// Sends the first attempt on `service`, unless the call has to wait or stop.
    pub(super) fn start(
        service: &mut S,
        is_ready: bool,
        mut request: Req,
        policy: Policy,
        service_key: Key,
    ) -> Self {
        let now = Instant::now();
        let first = FirstAttempt::new(&mut request, policy, service_key, now);
        let (rules, (body, source)) = (first.rules(), request.body());
        let (mut saved, mut upload) = (source.save(body, rules), source.upload());
        // A request is large, so it is moved only if it must be.
        if source.is_converted() {
            request =
                request.map_body(|it| source.convert(it, rules, &mut saved, Some(&mut upload)));
        }

        // A future may be first polled long after it was made. Where the caller has a deadline, the
        // first attempt waits for that poll, so that nothing is sent late.
        let is_due = is_ready && rules.deadline().is_none();
        let mut call = LazyCall::new(first);
        let (first, sender) = match is_due.then(|| call.admit(now)).flatten() {
            Some(placement) => {
                let entered = call.start(placement, upload, &mut request, now);
                let first = Some(service.call(request));
                drop(entered);
                // Cloned after the call, so that the permit stays with the first attempt.
                let service = saved.is_some().then(|| service.clone());
                (first, Sender::new(service, saved))
            }
            None => {
                let mut sender = Sender::holding(service, saved, (request, upload));
                if is_due {
                    sender.release_readiness();
                }
                (None, sender)
            }
        };
        Self {
            attempts: InFlightSet::new(first),
            timer: Timer::new(),
            call,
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

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let mut transport = ServiceTransport::new(this.sender, this.attempts);
        (this.call).poll(&mut transport, this.timer, ServiceTransport::close, cx)
    }
}

opaque_debug!(ResponseFuture<S, Req, B, F, Res>);

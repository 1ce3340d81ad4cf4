//! Sends the attempts that do not go out at once.

use std::mem;
use std::task::{Context, Poll};

use tower::Service;

use crate::body::{RetryBody, SavedBody, Upload};
use crate::engine::{AttemptInfo, Call};
use crate::message::Outgoing;
use crate::time::Instant;
use crate::types::Attempt;

/// The inner service and the request's body, kept for as long as another attempt may follow.
pub(super) struct Sender<S, Req, B> {
    service: Option<S>,
    body: Option<SavedBody<B>>,
    /// A first attempt that has to wait.
    held: Option<Box<(Req, Upload)>>,
}

impl<S, Req, B> Sender<S, Req, B>
where
    S: Service<Req> + Clone,
    Req: Outgoing<Body = B>,
    B: RetryBody,
{
    pub(super) fn new(service: Option<S>, body: Option<SavedBody<B>>) -> Self {
        Self {
            service,
            body,
            held: None,
        }
    }

    /// Keeps the first attempt for later, and takes `service` with any permit that it holds.
    pub(super) fn holding(
        service: &mut S,
        body: Option<SavedBody<B>>,
        first: Req,
        upload: Upload,
    ) -> Self {
        let ready = mem::replace(service, service.clone());
        Self {
            service: Some(ready),
            body,
            held: Some(Box::new((first, upload))),
        }
    }

    pub(super) fn close(&mut self) {
        self.service = None;
        self.body = None;
        if self.held.is_some() {
            self.held = None;
        }
    }

    pub(super) fn is_replayable(&self) -> bool {
        self.body.as_ref().is_some_and(SavedBody::is_replayable)
    }

    pub(super) fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.service
            .as_mut()
            .map_or(Poll::Ready(Ok(())), |service| service.poll_ready(cx))
    }

    /// Releases any permit, or place in the queue for one, that `poll_ready` has taken.
    pub(super) fn leave_queue(&mut self) {
        self.service = self.service.clone();
    }

    /// Sends the next attempt of `call`. `None` if its request cannot be built.
    pub(super) fn send(
        &mut self,
        call: &mut Call,
        now: Instant,
    ) -> Option<(S::Future, AttemptInfo)> {
        let service = self.service.as_mut()?;
        let (mut request, upload) = match self.held.take() {
            Some(first) => *first,
            None => {
                let (body, upload) = self.body.as_ref()?.body()?;
                let attempt = Some(call.next_number())
                    .filter(|number| *number > 1)
                    .map(Attempt);
                (
                    call.head().request::<Req>(body, attempt)?,
                    upload.map_or(Upload::InMemory(0), Upload::Streamed),
                )
            }
        };
        let info = call.start_attempt(&mut request, upload, now);
        let _entered = call.enter(&info);
        Some((service.call(request), info))
    }
}

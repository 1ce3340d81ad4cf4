//! The retry layer's transport: the inner service, and what is kept to call it again.
//!
//! A failing response whose body is unread is dropped before the backoff, to free its connection. If the
//! retry then cannot be sent, the caller gets an `Error` whose history has the status. A shared pause, a breaker,
//! pacing and endpoints often stop a retry, so with those the response is kept. It is dropped only if the
//! inner service is not ready, since that may be waiting for the response's permit.

use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use http::Extensions;
use tower::{BoxError, Service};

use super::in_flight::InFlightSet;
use crate::body::{BufferFiller, BufferHandle, RetryBody, SavedBody, Upload};
use crate::call::{Arrived, CallSpec, Classification, Classifier, Failure, Transport};
use crate::classify::content_length;
use crate::layers::ready::take_ready;
use crate::message::{Incoming, Outgoing, SavedHead};
use crate::shared::OpenResponse;

/// A body of up to this length fits in the connection's buffers, so its server is done with it.
const SMALL_BODY: u64 = 64 << 10;

/// What the future keeps for as long as another attempt may follow.
pub(super) struct Sender<S, Req, B, Res> {
    service: Option<S>,
    /// Whether `service` may hold a permit, or a place in the queue for one.
    is_polled: bool,
    body: Option<SavedBody<B>>,
    /// A first attempt that has to wait.
    held: Option<Box<(Req, Upload)>>,
    /// What the caller gets if the planned attempt is never sent.
    kept: Option<Box<Res>>,
}

/// The transport during one poll. A response is large, so it stays out of the future if it can.
pub(super) struct ServiceTransport<'a, S, Req, B, F, Res> {
    sender: &'a mut Sender<S, Req, B, Res>,
    attempts: Pin<&'a mut InFlightSet<F, Res>>,
    ended: Option<Result<Res, Failure>>,
}

impl<S: Clone, Req, B, Res> Sender<S, Req, B, Res> {
    pub(super) fn new(service: Option<S>, body: Option<SavedBody<B>>) -> Self {
        Self {
            service,
            is_polled: false,
            body,
            held: None,
            kept: None,
        }
    }

    /// Keeps the `first` attempt for later, and takes `service` with any permit that it holds.
    pub(super) fn holding(
        service: &mut S,
        body: Option<SavedBody<B>>,
        first: (Req, Upload),
    ) -> Self {
        Self {
            is_polled: true,
            held: Some(Box::new(first)),
            ..Self::new(Some(take_ready(service)), body)
        }
    }

    pub(super) fn release_readiness(&mut self) {
        if mem::take(&mut self.is_polled) {
            self.service = self.service.clone();
        }
    }
}

impl<'a, S: Clone, Req, B, F, Res> ServiceTransport<'a, S, Req, B, F, Res> {
    pub(super) fn new(
        sender: &'a mut Sender<S, Req, B, Res>,
        attempts: Pin<&'a mut InFlightSet<F, Res>>,
    ) -> Self {
        Self {
            sender,
            attempts,
            ended: None,
        }
    }

    /// The last response of a call that has stopped. All else is freed, even if the future is kept.
    pub(super) fn close(&mut self, spec: &CallSpec) -> Option<Res>
    where
        Res: Incoming,
    {
        let kept = self.sender.kept.take();
        (self.sender.service, self.sender.body, self.sender.held) = (None, None, None);
        let response = match self.ended.take() {
            Some(Ok(response)) => response,
            _ => *kept?,
        };
        Some(response.with_stall_timeout(|response| {
            (!is_read_to_end(response)).then(|| spec.body_timeout(response))?
        }))
    }
}

impl<S, Req, B, F, Res> Transport for ServiceTransport<'_, S, Req, B, F, Res>
where
    S: Service<Req, Response = Res, Future = F, Error: Into<BoxError>> + Clone,
    F: Future<Output = Result<Res, S::Error>>,
    Req: Outgoing<Body = B>,
    B: RetryBody,
    Res: Incoming,
{
    type Request = Req;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.sender.is_polled = true;
        let service = self.sender.service.as_mut();
        service.map_or(Poll::Ready(Ok(())), |service| {
            service.poll_ready(cx).map_err(Into::into)
        })
    }

    fn release_readiness(&mut self) {
        self.sender.release_readiness();
    }

    fn is_replayable(&self) -> bool {
        self.sender
            .body
            .as_ref()
            .is_some_and(SavedBody::is_replayable)
    }

    fn request(&mut self, head: &SavedHead, extensions: Extensions) -> Option<(Req, Upload)> {
        if let Some(first) = self.sender.held.take() {
            return Some(*first);
        }
        let (body, upload) = self.sender.body.as_ref()?.body()?;
        let upload = upload.map_or(Upload::InMemory(0), Upload::Streamed);
        Some((head.request(body, extensions)?, upload))
    }

    fn send(&mut self, id: u32, request: Req) {
        (self.sender.is_polled, self.sender.kept) = (false, None);
        // There is a service whenever there is a held request or a saved body.
        if let Some(service) = &mut self.sender.service {
            self.attempts.as_mut().add(id, service.call(request));
        }
    }

    #[inline(always)] // As for `InFlightSet::poll`.
    fn poll_attempt(
        &mut self,
        id: u32,
        spec: &CallSpec,
        cx: &mut Context<'_>,
    ) -> Poll<Arrived<'_>> {
        self.ended = ready!(self.attempts.as_mut().poll(id, spec, cx));
        let head = self
            .ended
            .is_none()
            .then(|| self.attempts.head(id))
            .flatten();
        Poll::Ready(head.map_or(Arrived::End, |head| Arrived::Head(head)))
    }

    fn response(&self) -> Option<&dyn Incoming> {
        Some(self.ended.as_ref()?.as_ref().ok()?)
    }

    fn classify(&mut self, classifier: Classifier<'_>) -> Classification {
        self.sender.kept = None;
        let (found, response) =
            classifier.result(self.ended.take().unwrap_or_else(|| Err(Failure::timeout())));
        self.ended = response.map(Ok);
        found
    }

    fn time_out(&mut self, id: u32) {
        self.attempts.as_mut().time_out(id);
    }

    fn cancel(&mut self, id: u32) {
        self.attempts.as_mut().cancel(id);
    }

    fn keep_response(&mut self, may_need_it: bool) {
        let response = self.ended.take().and_then(Result::ok);
        self.sender.kept = response
            .filter(|response| may_need_it || is_read_to_end(response))
            .map(Box::new);
    }

    fn drop_response(&mut self) {
        self.sender.kept = None;
    }

    fn hold_response(&mut self, open: impl FnOnce() -> OpenResponse, spec: &CallSpec) {
        let is_large =
            |response: &Res| content_length(response.headers()).is_none_or(|it| it > SMALL_BODY);
        let can_hold =
            self.response().is_some_and(Incoming::can_hold) || spec.rules.is_body_followed;
        let is_open = |ended: &mut Result<Res, _>| {
            can_hold
                && ended
                    .as_ref()
                    .is_ok_and(|it| is_large(it) && !is_read_to_end(it))
        };
        if let Some(ended) = self.ended.take_if(is_open) {
            self.ended = Some(ended.map(|response| response.hold(open())));
        }
    }
}

/// Whether nothing is left of the response's body on its connection.
pub(crate) fn is_read_to_end(response: &impl Incoming) -> bool {
    BufferHandle::has_arrived(response.extensions())
        || BufferFiller::of(response.extensions(), false).is_some_and(|it| it.is_whole())
        || content_length(response.headers()) == Some(0)
}

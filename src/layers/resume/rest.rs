//! The transport of a download: the requests for the rest of its body.

use std::mem;
use std::pin::Pin;
use std::sync::Mutex;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http::{Extensions, Request, Response, StatusCode};
use tower::{BoxError, Service};

use super::cursor::Headers;
use crate::body::{DynBody, SavedBody, Upload};
use crate::call::{Arrived, CallSpec, Classification, Classifier, Failure, Transport};
use crate::layers::ready::call_when_ready;
use crate::message::{Outgoing, Rebody, SavedHead};
use crate::sync::lock;
use crate::types::{Class, ErrorClass, ErrorKind};

type SendFn = dyn Fn(&SavedHead, Headers) -> Option<Fetching> + Send;
type Fetching = Pin<Box<dyn Future<Output = Result<Response<DynBody>, BoxError>> + Send>>;

/// Sends the original request with some headers replaced.
pub(super) struct Fetch {
    // Only for `Sync`, so that the service need not be.
    send: Mutex<Box<SendFn>>,
}

/// An attempt is a request for the rest, and then the reading of its body. So it is still running
/// when its response has arrived.
pub(super) struct Rest<'a> {
    /// The means to ask for the rest, or why there is none.
    pub(super) request: Result<(&'a Fetch, Headers), &'static str>,
    pub(super) is_repeatable: bool,
    /// How long the server wants each request to wait.
    pub(super) wait: Option<Duration>,
    pub(super) stage: Stage,
}

#[derive(Default)]
pub(super) enum Stage {
    #[default]
    Idle,
    Fetching(Fetching),
    Answered(Box<Response<DynBody>>),
    Failed(Failure),
    /// The body of a response with this status has broken.
    Broke(Option<StatusCode>, BoxError),
    /// The response is of no use.
    Judged(Classification),
}

impl Fetch {
    pub(super) fn new<S, Req>(service: S, body: SavedBody<Req::Body>) -> Self
    where
        S: Service<Req, Response: Rebody, Error: Into<BoxError>, Future: Send>
            + Clone
            + Send
            + 'static,
        Req: Outgoing<Body: Send> + Send + 'static,
    {
        let send = move |head: &SavedHead, headers: Headers| -> Option<Fetching> {
            let mut request = head.request::<Req>(body.body()?.0, Extensions::new())?;
            for (name, value) in headers {
                request.headers_mut().try_insert(name, value).ok()?;
            }
            let mut service = service.clone();
            Some(Box::pin(async move {
                let response = call_when_ready(&mut service, false, request).await;
                response.map(Rebody::open)
            }))
        };
        Self {
            send: Mutex::new(Box::new(send)),
        }
    }
}

impl Stage {
    /// The end of an attempt whose response has this `status`, and is faulty for this `reason`.
    pub(super) fn faulty(class: Class, status: Option<StatusCode>, reason: &'static str) -> Self {
        let failure = Failure::new(reason).classified(ErrorClass::permanent(ErrorKind::Protocol));
        let mut found = Classification::new(class);
        (found.status, found.failure) = (status, Some(failure.with_remark(reason)));
        Self::Judged(found)
    }
}

impl Rest<'_> {
    pub(super) fn fetch(&mut self, head: &SavedHead) {
        let send = |(fetch, headers): &(&Fetch, Headers)| lock(&fetch.send)(head, headers.clone());
        let reason = "the request for the rest could not be made";
        let fetching = self
            .request
            .as_ref()
            .ok()
            .and_then(send)
            .map(Stage::Fetching);
        self.stage = fetching.unwrap_or_else(|| Stage::faulty(Class::Permanent, None, reason));
    }

    pub(super) fn take_response(&mut self) -> Option<Response<DynBody>> {
        match mem::take(&mut self.stage) {
            Stage::Answered(response) => return Some(*response),
            other => self.stage = other,
        }
        None
    }
}

impl Transport for Rest<'_> {
    type Request = Request<()>;

    fn request(&mut self, head: &SavedHead, _: Extensions) -> Option<(Request<()>, Upload)> {
        // It does nothing until it is polled.
        self.fetch(head);
        Some((Request::new(()), Upload::InMemory(0)))
    }

    fn send(&mut self, _: u32, _: Request<()>) {}

    fn poll_attempt(&mut self, _: u32, _: &CallSpec, cx: &mut Context<'_>) -> Poll<Arrived<'_>> {
        if let Stage::Fetching(fetching) = &mut self.stage {
            self.stage = match ready!(fetching.as_mut().poll(cx)) {
                Ok(response) => Stage::Answered(Box::new(response)),
                Err(error) => Stage::Failed(Failure::new(error)),
            };
        }
        match self.stage {
            Stage::Answered(_) => Poll::Pending,
            _ => Poll::Ready(Arrived::End),
        }
    }

    fn classify(&mut self, classifier: Classifier<'_>) -> Classification {
        let mut found = match mem::take(&mut self.stage) {
            Stage::Judged(found) => return found.waiting_at_least(self.wait),
            Stage::Broke(status, error) => classifier.broken_body(status, error),
            Stage::Failed(failure) => classifier.failure(failure),
            _ => classifier.failure(Failure::timeout()),
        };
        if let (true, Err(remark)) = (self.is_repeatable, &self.request) {
            found.class = Class::Permanent;
            found.failure = found.failure.map(|failure| failure.with_remark(remark));
        }
        found.waiting_at_least(self.wait)
    }

    fn time_out(&mut self, _: u32) {
        if let Stage::Fetching(_) | Stage::Answered(_) = self.stage {
            self.stage = Stage::Idle;
        }
    }
}

//! One download: how far it has come, and how it gets the rest after a break.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Mutex;
use std::time::Duration;

use http::header::CONTENT_LENGTH;
use http::{HeaderName, HeaderValue, StatusCode};
use tower::{BoxError, Service};

use super::position::Position;
use crate::body::{DynBody, SavedBody, Upload};
use crate::classify::{ObjectVersion, Part, content_length};
use crate::engine::{AttemptInfo, Call, Classification, Failure};
use crate::message::{Outgoing, Rebody, SavedHead};
use crate::policy::TimeoutSetting;
use crate::service::wait_to_send;
use crate::sync::lock;
use crate::time::{Instant, run_until};
use crate::types::{Class, Error, ErrorClass, ErrorKind, Outcome};

/// The state of one download. Each request for a part of it is an attempt of its [`Call`].
pub(super) struct Download {
    call: Call,
    /// Absent if the request cannot be sent again.
    fetch: Option<Fetch>,
    /// Absent if the response does not identify its version.
    version: Option<ObjectVersion>,
    stall_timeout: TimeoutSetting,
    wants_identity: bool,
    /// Whether the first response had no length.
    is_chunked: bool,
    pub(super) position: Position,
    /// How many bytes had been received when the current response began.
    part_start: u64,
    attempt: AttemptInfo,
    status: Option<StatusCode>,
}

type RangeHeaders = [(HeaderName, HeaderValue); 2];
type SendFn = dyn Fn(&SavedHead, RangeHeaders) -> Option<Fetching> + Send;
type Fetching = Pin<Box<dyn Future<Output = Result<http::Response<DynBody>, BoxError>> + Send>>;
type Failed = (Classification, Failure);

/// Sends the original request with some headers replaced.
pub(super) struct Fetch {
    // Only for `Sync`, so that the service need not be.
    send: Mutex<Box<SendFn>>,
    may_decode: bool,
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
        let send = move |head: &SavedHead, range: RangeHeaders| -> Option<Fetching> {
            let mut request = head.request::<Req>(body.body()?.0, None)?;
            for (name, value) in range {
                request.headers_mut().try_insert(name, value).ok()?;
            }
            let mut service = service.clone();
            Some(Box::pin(async move {
                poll_fn(|cx| service.poll_ready(cx).map_err(Into::into)).await?;
                service
                    .call(request)
                    .await
                    .map(Rebody::open)
                    .map_err(Into::into)
            }))
        };
        Self {
            send: Mutex::new(Box::new(send)),
            may_decode: S::Response::MAY_DECODE,
        }
    }
}

impl Download {
    pub(super) fn new(
        mut call: Call,
        fetch: Option<Fetch>,
        stall_timeout: TimeoutSetting,
        wants_identity: bool,
    ) -> Self {
        let attempt = call.start_attempt(
            &mut http::Request::new(()),
            Upload::InMemory(0),
            Instant::now(),
        );
        Self {
            call,
            fetch,
            version: None,
            stall_timeout,
            wants_identity,
            is_chunked: false,
            position: Position::default(),
            part_start: 0,
            attempt,
            status: None,
        }
    }

    /// Reads the head of the first response.
    pub(super) fn begin<B>(&mut self, response: &http::Response<B>) {
        let (status, headers) = (response.status(), response.headers());
        let has_body = status.as_u16() >= 200 && !matches!(status.as_u16(), 204 | 304);
        let length = content_length(headers).filter(|_| has_body);
        let whole = Part {
            end: length,
            ..Part::default()
        };
        self.position.begin_part(whole, length);
        (self.status, self.is_chunked) = (Some(status), length.is_none());
        self.version = ObjectVersion::of(status, headers, self.wants_identity);
        self.call
            .head_arrived(&self.attempt, response, Instant::now());
    }

    pub(super) fn stall_timeout(&self) -> Option<Duration> {
        let is_finite = self.position.length.is_some() || self.version.is_some();
        self.call
            .rules()
            .schedule()
            .timeouts
            .stall(self.stall_timeout, is_finite)
    }

    /// The next part of the body. `broke` is `None` if the last part was whole, only short.
    pub(super) async fn resume(&mut self, broke: Option<BoxError>) -> Result<DynBody, Error> {
        let bytes = self.position.received - self.part_start;
        self.call
            .record_download_progress(&mut self.attempt, bytes, Instant::now());
        let mut failed = match broke {
            Some(error) => Some(
                self.call
                    .classifier(&self.attempt)
                    .broken_body(self.status, error),
            ),
            None if self.call.admit_short_part(Instant::now()) => None,
            None => Some(self.fail(
                Class::Transient,
                "the server has sent only a part of the rest",
            )),
        };
        loop {
            if let Some((class, failure)) = failed {
                self.retry(class, failure).await?;
            }
            failed = match self.request_rest().await {
                Ok(body) => return Ok(body),
                Err(failed) => Some(failed),
            };
        }
    }

    /// Ends a download whose current response has shown itself to be wrong.
    pub(super) fn abort(&mut self, reason: &'static str) -> Error {
        let (class, failure) = self.reject(reason);
        let _ = self
            .call
            .end_attempt(&self.attempt, class, || false, Instant::now());
        self.give_up(Outcome::PermanentFailure, failure)
    }

    /// Ends the current attempt, and starts the next when its time has come.
    async fn retry(
        &mut self,
        mut class: Classification,
        mut failure: Failure,
    ) -> Result<(), Error> {
        if self.call.rules().is_repeatable() && (self.fetch.is_none() || self.version.is_none()) {
            class.class = Class::Permanent;
            failure = failure.with_remark(
                "only a GET whose response has a strong validator can be resumed, and only with a \
 length or `Accept-Encoding: identity`",
            );
        }
        let action = self
            .call
            .end_attempt(&self.attempt, class, || true, Instant::now());
        if let Err(outcome) = wait_to_send(&mut self.call, action).await {
            return Err(self.give_up(outcome, failure));
        }
        self.attempt = self.call.start_attempt(
            &mut http::Request::new(()),
            Upload::InMemory(0),
            Instant::now(),
        );
        Ok(())
    }

    async fn request_rest(&mut self) -> Result<DynBody, Failed> {
        (self.part_start, self.status) = (self.position.received, None);
        let Some(fetching) = self.send() else {
            return Err(self.reject("the request for the rest could not be made"));
        };
        // The inner retry layer applies the attempt timeout.
        let mut failure = match run_until(self.call.deadline(), fetching).await {
            Some(Ok(response)) => return self.accept(response),
            Some(Err(error)) => Failure::new(error),
            None => Failure::timeout(),
        };
        Err((
            self.call
                .classifier(&self.attempt)
                .failure(&mut failure, None),
            failure,
        ))
    }

    fn send(&self) -> Option<Fetching> {
        let from = self.position.received - self.overlap();
        let range = self.version.as_ref()?.range_headers(from)?;
        lock(&self.fetch.as_ref()?.send)(self.call.head(), range)
    }

    /// How many bytes the next answer must repeat.
    ///
    /// A client may have decompressed a chunked response, leaving no sign. The repeated bytes then
    /// show whether its offsets are the server's.
    fn overlap(&self) -> u64 {
        if self.may_decode() && self.is_chunked {
            self.position.checkable()
        } else {
            0
        }
    }

    fn may_decode(&self) -> bool {
        self.fetch.as_ref().is_some_and(|fetch| fetch.may_decode)
    }

    /// The body of `response`, if it continues the download.
    fn accept(&mut self, response: http::Response<DynBody>) -> Result<DynBody, Failed> {
        let (status, headers) = (response.status(), response.headers());
        self.status = Some(status);
        let mut class = self.call.classifier(&self.attempt).response(&response);
        if class.class == Class::Transient {
            return Err((class, Failure::default()));
        }
        if !matches!(status, StatusCode::OK | StatusCode::PARTIAL_CONTENT) {
            class.class = Class::Permanent;
            let remark = "the server did not send the rest";
            return Err((class, Failure::default().with_remark(remark)));
        }
        if self.may_decode() && !headers.contains_key(CONTENT_LENGTH) {
            return Err(
                self.reject("the rest has no length, so the client may have decompressed it")
            );
        }
        let (overlap, received) = (self.overlap(), self.position.received);
        let accept = |version: &mut ObjectVersion| {
            let part = version.accept(received, status, headers)?;
            Ok((part, version.length()))
        };
        match self.version.as_mut().map_or(Err(""), accept) {
            Ok((part, _)) if part.skip < overlap => {
                Err(self.reject("the server sent another range than was asked for"))
            }
            Ok((part, length)) => {
                self.position.begin_part(part, length);
                self.call
                    .head_arrived(&self.attempt, &response, Instant::now());
                Ok(response.into_body())
            }
            Err(reason) => Err(self.reject(reason)),
        }
    }

    fn reject(&self, reason: &'static str) -> Failed {
        self.fail(Class::Permanent, reason)
    }

    fn fail(&self, class: Class, reason: &'static str) -> Failed {
        let mut class = Classification::new(class);
        class.status = self.status;
        let failure = Failure::new(reason).classified(ErrorClass::permanent(ErrorKind::Protocol));
        (class, failure.with_remark(reason))
    }

    fn give_up(&mut self, outcome: Outcome, failure: Failure) -> Error {
        let report = self.call.finish(outcome, Instant::now());
        failure
            .into_error(report)
            .with_bytes_received(self.position.received)
    }
}

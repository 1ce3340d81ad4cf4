//! One download: how far it has come, and how it gets the rest after a break.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Mutex;
use std::time::Duration;

use http::header::CONTENT_LENGTH;
use http::{HeaderName, HeaderValue, StatusCode};
use tower::{BoxError, Service};

use crate::body::{DynBody, SavedBody, Upload};
use crate::classify::{ObjectVersion, content_length};
use crate::engine::{AttemptInfo, Call, Classification, Failure};
use crate::message::{Outgoing, Rebody, SavedHead};
use crate::policy::TimeoutSetting;
use crate::service::wait_to_send;
use crate::sync::lock;
use crate::time::{Instant, LazyNow, run_until};
use crate::types::{Class, Error, ErrorClass, ErrorKind, Outcome};

/// The state of one download. Each request for a part of it is an attempt of its [`Call`].
///
/// `received` never passes `part_end`, and `part_end` never passes `length`.
pub(super) struct Download {
    call: Call,
    /// Absent if the request cannot be sent again.
    fetch: Option<Fetch>,
    /// Absent if the response does not identify its version.
    version: Option<ObjectVersion>,
    stall_timeout: TimeoutSetting,
    pub(super) length: Option<u64>,
    pub(super) received: u64,
    /// The value of `received` at which the current response ends.
    pub(super) part_end: Option<u64>,
    /// The value of `received` at which it began.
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
    pub(super) fn new(mut call: Call, fetch: Option<Fetch>, stall_timeout: TimeoutSetting) -> Self {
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
            length: None,
            received: 0,
            part_end: None,
            part_start: 0,
            attempt,
            status: None,
        }
    }

    /// Reads the head of the first response.
    pub(super) fn begin<B>(&mut self, response: &http::Response<B>) {
        let (status, headers) = (response.status(), response.headers());
        let has_body = status.as_u16() >= 200 && !matches!(status.as_u16(), 204 | 304);
        self.length = content_length(headers).filter(|_| has_body);
        self.part_end = self.length;
        self.status = Some(status);
        self.version = ObjectVersion::of(status, headers);
        self.call
            .head_arrived(&self.attempt, response, Instant::now());
    }

    pub(super) fn stall_timeout(&self) -> Option<Duration> {
        self.call
            .rules()
            .schedule()
            .timeouts
            .stall(self.stall_timeout, self.length.is_some())
    }

    /// The next part of the body. `broke` is `None` if the last part was whole, only short.
    pub(super) async fn resume(&mut self, broke: Option<BoxError>) -> Result<DynBody, Error> {
        let bytes = self.received - self.part_start;
        self.call
            .record_download_progress(&mut self.attempt, bytes, Instant::now());
        let mut failed = broke.map(|error| {
            self.call
                .classifier(&self.attempt)
                .broken_body(self.status, error)
        });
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

    /// Ends a download whose server has sent more than it stated.
    pub(super) fn overrun(&mut self) -> Error {
        let (class, failure) = self.reject("the server sent more bytes than it stated");
        let _ = self
            .call
            .end_attempt(&self.attempt, class, || false, &LazyNow::default());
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
                "only a GET whose response has a length and a strong validator can be resumed",
            );
        }
        let action = self
            .call
            .end_attempt(&self.attempt, class, || true, &LazyNow::default());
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
        (self.part_start, self.status) = (self.received, None);
        let left = self.length.unwrap_or_default() - self.received;
        let Some(fetching) = self.send(left) else {
            return Err(self.reject("the request for the rest could not be made"));
        };
        // The inner retry layer applies the attempt timeout.
        let mut failure = match run_until(self.call.deadline(), fetching).await {
            Some(Ok(response)) => return self.accept(response, left),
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

    fn send(&self, left: u64) -> Option<Fetching> {
        let range = self.version.as_ref()?.range_headers(left)?;
        lock(&self.fetch.as_ref()?.send)(self.call.head(), range)
    }

    /// The body of `response`, if it continues the download.
    fn accept(&mut self, response: http::Response<DynBody>, left: u64) -> Result<DynBody, Failed> {
        let (status, headers) = (response.status(), response.headers());
        self.status = Some(status);
        let class = self.call.classifier(&self.attempt).response(&response);
        if class.class == Class::Transient {
            return Err((class, Failure::default()));
        }
        if self.fetch.as_ref().is_some_and(|fetch| fetch.may_decode)
            && !headers.contains_key(CONTENT_LENGTH)
        {
            return Err(
                self.reject("the rest has no length, so the client may have decompressed it")
            );
        }
        match self
            .version
            .as_ref()
            .map_or(Err(""), |version| version.check(left, status, headers))
        {
            Ok(length) => {
                self.part_end = Some(self.received + length);
                self.call
                    .head_arrived(&self.attempt, &response, Instant::now());
                Ok(response.into_body())
            }
            Err(reason) => Err(self.reject(reason)),
        }
    }

    fn reject(&self, reason: &'static str) -> Failed {
        let mut class = Classification::new(Class::Permanent);
        class.status = self.status;
        let failure = Failure::new(reason).classified(ErrorClass::permanent(ErrorKind::Protocol));
        (class, failure.with_remark(reason))
    }

    fn give_up(&mut self, outcome: Outcome, failure: Failure) -> Error {
        let report = self.call.finish(outcome, Instant::now());
        failure
            .into_error(report)
            .with_bytes_received(self.received)
    }
}

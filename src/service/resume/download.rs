//! One download: how far it has come, and how it gets the rest after a break.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Mutex;
use std::time::Duration;

use http::header::CONTENT_LENGTH;
use http::{HeaderName, HeaderValue, StatusCode};
use tokio::time::{Instant, timeout_at};
use tower::{BoxError, Service};

use crate::body::DynBody;
use crate::call::{Call, Classification, Failure, Original, pause};
use crate::classify::{ObjectVersion, classify_error, content_length};
use crate::engine::Decision;
use crate::message::{Outgoing, Rebody};
use crate::policy::{DefaultTimeouts, Timeout, TimeoutSetting, Timeouts};
use crate::sync::lock;
use crate::types::{AttemptRecord, Class, Error, ErrorKind, Outcome};

/// This much progress renews the attempts.
const RENEWAL: u64 = 64 << 10;

pub(super) struct Download {
    course: Call,
    fetch: Option<Fetch>,
    version: Option<ObjectVersion>,
    stall_timeout: TimeoutSetting,
    pub(super) length: Option<u64>,
    pub(super) received: u64,
    /// The value of `received` at which the current response ends.
    pub(super) part_end: Option<u64>,
    part: Part,
    renewed_at: u64,
    has_broken: bool,
}

/// The request whose response is being read.
struct Part {
    number: u32,
    started: Instant,
    offset: u64,
    status: Option<StatusCode>,
}

type Fields = [(HeaderName, HeaderValue); 2];
type Sending = dyn Fn(Fields) -> Option<Fetching> + Send;
type Fetching = Pin<Box<dyn Future<Output = Result<http::Response<DynBody>, BoxError>> + Send>>;

/// Sends the original request with some headers replaced.
pub(super) struct Fetch {
    // Only for `Sync`, so that the service need not be.
    send: Mutex<Box<Sending>>,
    may_decode: bool,
}

impl Fetch {
    pub(super) fn new<S, Req>(service: S, original: Original<Req::Body>) -> Self
    where
        S: Service<Req, Response: Rebody, Error: Into<BoxError>, Future: Send>
            + Clone
            + Send
            + 'static,
        Req: Outgoing<Body: Send> + Send + 'static,
    {
        let send = move |fields: Fields| -> Option<Fetching> {
            let (mut request, _) = original.request::<Req>(None)?;
            for (name, value) in fields {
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
        mut course: Call,
        fetch: Option<Fetch>,
        stall_timeout: TimeoutSetting,
    ) -> Self {
        let part = Part {
            number: course.count(),
            started: Instant::now(),
            offset: 0,
            status: None,
        };
        let (version, length, part_end) = (None, None, None);
        Self {
            course,
            fetch,
            version,
            stall_timeout,
            length,
            received: 0,
            part_end,
            part,
            renewed_at: 0,
            has_broken: false,
        }
    }

    pub(super) fn begin<B>(&mut self, response: &http::Response<B>) {
        let (status, headers) = (response.status(), response.headers());
        let has_body = status.as_u16() >= 200 && !matches!(status.as_u16(), 204 | 304);
        self.length = content_length(headers).filter(|_| has_body);
        self.part_end = self.length;
        self.part.status = Some(status);
        self.version = ObjectVersion::of(status, headers);
    }

    pub(super) fn stall_timeout(&self) -> Option<Duration> {
        let mut timeouts: Timeouts = self.course.settings().timeouts;
        if let TimeoutSetting::Set(_) = self.stall_timeout {
            timeouts.attempt = self.stall_timeout;
        }
        let defaults = if self.length.is_some() {
            DefaultTimeouts::Both
        } else {
            DefaultTimeouts::Neither
        };
        timeouts.attempt(defaults).map(Timeout::span)
    }

    /// The next part of the body. `broke` is `None` if the last part was whole, only short.
    pub(super) async fn resume(&mut self, broke: Option<BoxError>) -> Result<DynBody, Error> {
        let now = self.note_progress();
        let mut failure =
            broke.map(|error| self.course.judge_broken_body(self.record(now), error, now));
        loop {
            if let Some((verdict, fault)) = failure {
                let wait = self.settle(verdict, fault)?;
                pause(wait).await;
                self.part.number = self.course.count();
            }
            failure = match self.ask().await {
                Ok(body) => return Ok(body),
                Err(failure) => Some(failure),
            };
        }
    }

    /// Ends a download whose server has sent more than it promised.
    pub(super) fn overrun(&mut self) -> Error {
        let (verdict, fault) = self.refusal("the server sent more bytes than it stated");
        self.course.settle(verdict, false, Instant::now());
        self.give_up(Outcome::PermanentFailure, fault)
    }

    fn note_progress(&mut self) -> Instant {
        let now = Instant::now();
        // The time that the caller takes to start reading is not ours to count either.
        if self.received > self.part.offset || !self.has_broken {
            self.course.restart_clock(now);
        }
        if self.received - self.renewed_at >= RENEWAL {
            self.course.renew();
            self.part.number = 1;
            self.renewed_at = self.received;
        }
        self.has_broken = true;
        now
    }

    fn settle(
        &mut self,
        mut verdict: Classification,
        mut fault: Failure,
    ) -> Result<Duration, Error> {
        if self.course.is_repeatable() && (self.fetch.is_none() || self.version.is_none()) {
            verdict.class = Class::Permanent;
            fault.remark = Some(
                "only a GET whose response has a length and a strong validator can be resumed",
            );
        }
        match self.course.settle(verdict, true, Instant::now()) {
            Decision::RetryAfter(wait) => Ok(wait),
            Decision::Stop(outcome) => Err(self.give_up(outcome, fault)),
        }
    }

    async fn ask(&mut self) -> Result<DynBody, (Classification, Failure)> {
        self.part = Part {
            started: Instant::now(),
            offset: self.received,
            status: None,
            ..self.part
        };
        let left = self.length.unwrap_or_default() - self.received;
        let Some(fetching) = self.send(left) else {
            return Err(self.refusal("the request for the rest could not be made"));
        };
        let answer = match self.course.deadline() {
            Some(deadline) => timeout_at(deadline, fetching).await.ok(),
            None => Some(fetching.await),
        };
        let now = Instant::now();
        match answer {
            Some(Ok(response)) => self.accept(response, left, now),
            Some(Err(error)) => {
                let class = classify_error(&*error);
                Err(self.course.judge_error(self.record(now), error, class, now))
            }
            None => Err(self.course.judge_timeout(self.record(now), now)),
        }
    }

    fn send(&self, left: u64) -> Option<Fetching> {
        lock(&self.fetch.as_ref()?.send)(self.version.as_ref()?.ask(left)?)
    }

    #[allow(
        clippy::result_large_err,
        reason = "a response is as large, and this is rare"
    )]
    fn accept(
        &mut self,
        response: http::Response<DynBody>,
        left: u64,
        now: Instant,
    ) -> Result<DynBody, (Classification, Failure)> {
        let (status, headers) = (response.status(), response.headers());
        self.part.status = Some(status);
        let verdict = self
            .course
            .judge_response(self.record(now), &response, None, false, now);
        if verdict.class == Class::Transient {
            return Err((verdict, Failure::default()));
        }
        if self.fetch.as_ref().is_some_and(|fetch| fetch.may_decode)
            && !headers.contains_key(CONTENT_LENGTH)
        {
            return Err(
                self.refusal("the rest has no length, so the client may have decompressed it")
            );
        }
        match self
            .version
            .as_ref()
            .map_or(Err(""), |version| version.check(left, status, headers))
        {
            Ok(length) => {
                self.part_end = Some(self.received + length);
                Ok(response.into_body())
            }
            Err(reason) => Err(self.refusal(reason)),
        }
    }

    fn refusal(&self, reason: &'static str) -> (Classification, Failure) {
        let fault = Failure::new(ErrorKind::Protocol, reason.into());
        (
            Classification::new(Class::Permanent, self.record(Instant::now())),
            Failure {
                remark: Some(reason),
                ..fault
            },
        )
    }

    fn record(&self, now: Instant) -> AttemptRecord {
        let Part {
            number,
            started,
            status,
            ..
        } = self.part;
        AttemptRecord {
            number,
            status,
            elapsed: now - started,
            ..AttemptRecord::default()
        }
    }

    fn give_up(&mut self, outcome: Outcome, fault: Failure) -> Error {
        let mut report = self.course.finish(outcome, Instant::now());
        // Whatever became of the later requests, the first was answered.
        report.may_have_applied = true;
        fault.into_error(report).with_bytes_received(self.received)
    }
}

//! One download: how far it has come, and how it gets the rest after a break.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use http::header::CONTENT_LENGTH;
use http::{Response, StatusCode};
use tower::BoxError;

use super::position::Position;
use super::rest::{Fetch, Rest, Stage};
use crate::body::DynBody;
use crate::classify::{ObjectVersion, Part, content_length};
use crate::engine::{Call, Failure, Subject};
use crate::policy::{TimeoutSetting, Timeouts};
use crate::time::{Instant, Timer};
use crate::types::{Class, Error};

/// This much progress renews the attempts.
const RENEWAL_BYTES: u64 = 64 << 10;
/// A server may answer with less than was asked for this often, and once more for each of these
/// many bytes that it sends. Further short answers count as failures.
const FREE_SHORT_PARTS: u64 = 8;
const BYTES_PER_SHORT_PART: u64 = 1 << 10;

/// The state of one download. Each request for a part of it is an attempt of its [`Call`].
pub(super) struct Download {
    call: Call,
    /// Absent if the request cannot be sent again.
    fetch: Option<Fetch>,
    /// Absent if the response does not identify its version.
    version: Option<ObjectVersion>,
    /// The policy's, from which that of a stall follows.
    timeouts: Timeouts,
    stall_timeout: TimeoutSetting,
    wants_identity: bool,
    /// Whether the first response had no length.
    is_chunked: bool,
    pub(super) position: Position,
    /// The status of the current response.
    status: Option<StatusCode>,
    /// How many bytes had been received when the body last stopped, if it has.
    stopped_at: Option<u64>,
    /// The same for when the attempts were last renewed, and the short answers since then.
    renewed_at: u64,
    short_parts: u64,
}

/// Why a response has no more to give.
pub(super) enum Stop {
    /// It was whole, but held less than the rest.
    Short,
    Broke(BoxError),
    /// It must not be trusted, for this reason.
    Wrong(&'static str),
}

impl Download {
    pub(super) fn new(
        mut subject: Subject,
        fetch: Option<Fetch>,
        stall_timeout: TimeoutSetting,
        wants_identity: bool,
    ) -> Self {
        let timeouts = subject.rules.schedule().timeouts;
        subject.rules.leave_attempts_to_inner_layer();
        Self {
            call: Call::for_download(subject, Instant::now()),
            fetch,
            version: None,
            timeouts,
            stall_timeout,
            wants_identity,
            is_chunked: false,
            position: Position::default(),
            status: None,
            stopped_at: None,
            renewed_at: 0,
            short_parts: 0,
        }
    }

    /// Reads the head of the first response.
    pub(super) fn begin<B>(&mut self, response: &Response<B>) {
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
        self.call.download_answered(response);
    }

    pub(super) fn stall_timeout(&self) -> Option<Duration> {
        let is_finite = self.position.length.is_some() || self.version.is_some();
        self.timeouts.stall(self.stall_timeout, is_finite)
    }

    /// The next part of the body.
    pub(super) async fn resume(&mut self, stop: Stop) -> Result<DynBody, Error> {
        self.record_progress();
        let mut stage = match stop {
            Stop::Broke(error) => Stage::Broke(self.status, error),
            Stop::Wrong(reason) => Stage::faulty(Class::Permanent, self.status, reason),
            Stop::Short if self.may_follow_short_part() => Stage::Idle,
            Stop::Short => {
                let reason = "the server has sent only a part of the rest";
                Stage::faulty(Class::Transient, self.status, reason)
            }
        };
        loop {
            let response = self.request_rest(stage).await?;
            stage = match self.accept(&response) {
                None => return Ok(response.into_body()),
                Some(end) => end,
            };
        }
    }

    /// The total timeout limits only the time without progress, and enough progress renews the
    /// attempts. The time until the first stop is the caller's own, who may be slow to read.
    fn record_progress(&mut self) {
        let received = self.position.received;
        let is_renewed = received - self.renewed_at >= RENEWAL_BYTES;
        if self.stopped_at.replace(received) != Some(received) {
            self.call.download_progressed(is_renewed);
        }
        if is_renewed {
            (self.renewed_at, self.short_parts) = (received, 0);
        }
    }

    fn may_follow_short_part(&mut self) -> bool {
        let earned = (self.position.received - self.renewed_at) / BYTES_PER_SHORT_PART;
        self.short_parts += 1;
        self.short_parts <= FREE_SHORT_PARTS + earned && self.call.download_may_continue()
    }

    /// Runs the call from this `stage` of its attempt, until a response arrives or the call stops.
    async fn request_rest(&mut self, stage: Stage) -> Result<Response<DynBody>, Error> {
        let from = self.position.received - self.overlap();
        let range = self
            .version
            .as_ref()
            .and_then(|version| version.range_headers(from));
        let (call, mut timer) = (&mut self.call, pin!(Timer::new()));
        let mut rest = Rest {
            request: self.fetch.as_ref().zip(range),
            is_repeatable: call.subject.rules.is_repeatable(),
            stage,
        };
        if let Stage::Idle = rest.stage {
            rest.fetch(&call.subject.head);
        }
        let response = poll_fn(|cx| match call.poll(&mut rest, timer.as_mut(), cx) {
            Poll::Ready(outcome) => Poll::Ready(Err(outcome)),
            Poll::Pending => rest
                .take_response()
                .map_or(Poll::Pending, |response| Poll::Ready(Ok(response))),
        });
        response.await.map_err(|outcome| {
            let (result, report) = call.finish::<Infallible>(outcome, None);
            let Err(failure) = result;
            let mut error = failure.into_error(report);
            error.0.bytes_received = Some(self.position.received);
            error
        })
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

    /// Goes on with `response` if it continues the download. Otherwise returns how its attempt ends.
    fn accept(&mut self, response: &Response<DynBody>) -> Option<Stage> {
        let (status, headers) = (response.status(), response.headers());
        self.status = Some(status);
        let mut found = self.call.download_answered(response).response(response);
        if found.class == Class::Transient {
            return Some(Stage::Judged(found));
        }
        if !matches!(status, StatusCode::OK | StatusCode::PARTIAL_CONTENT) {
            let failure = Failure::default().with_remark("the server did not send the rest");
            (found.class, found.failure) = (Class::Permanent, Some(failure));
            return Some(Stage::Judged(found));
        }
        let reject = |reason| Some(Stage::faulty(Class::Permanent, Some(status), reason));
        if self.may_decode() && !headers.contains_key(CONTENT_LENGTH) {
            return reject("the rest has no length, so the client may have decompressed it");
        }
        let (overlap, received) = (self.overlap(), self.position.received);
        let accept = |version: &mut ObjectVersion| {
            let part = version.accept(received, status, headers)?;
            Ok((part, version.length()))
        };
        match self.version.as_mut().map_or(Err(""), accept) {
            Ok((part, _)) if part.skip < overlap => {
                reject("the server sent another range than was asked for")
            }
            Ok((part, length)) => {
                self.position.begin_part(part, length);
                None
            }
            Err(reason) => reject(reason),
        }
    }
}

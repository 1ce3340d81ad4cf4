//! The one error of every layer in this crate.

use std::error::Error as StdError;
use std::{fmt, io};

use bytes::Bytes;
use http::{HeaderName, HeaderValue};
use tower::BoxError;

use super::redact::{redact_url, redact_urls};
use super::{ErrorKind, FindReport, Outcome, Report};

/// A call that ended without a response to return.
///
/// [`source`](StdError::source) is the last attempt's error; a timeout of ours is an
/// [`io::Error`] of the kind `TimedOut`. The message leaves that error's text out, and the URL in an
/// error of reqwest's has no query, no user info and no token.
/// The wording of the message is not stable: match on [`report`](Self::report).
pub struct Error(pub(crate) Box<Inner>);

pub(crate) struct Inner {
    pub(crate) report: Report,
    kind: Option<ErrorKind>,
    source: Option<BoxError>,
    pub(crate) partial_body: Option<Bytes>,
    pub(crate) bytes_received: Option<u64>,
    pub(crate) location: Option<HeaderValue>,
    /// Replaces the outcome's general explanation with a more exact one.
    pub(crate) remark: Option<&'static str>,
    /// It is about making a client, so there is no call to describe.
    pub(crate) is_of_build: bool,
    /// What a proxy tells its own caller: not to retry, or the status of a gRPC call.
    pub(crate) proxy_headers: Vec<(HeaderName, HeaderValue)>,
}

impl Error {
    /// Why the call stopped, and whether it may have been applied.
    pub fn report(&self) -> &Report {
        &self.0.report
    }

    /// What the last attempt met. `None` if no attempt was running, or it ended in a status.
    pub fn kind(&self) -> Option<ErrorKind> {
        self.0.kind
    }

    /// Whether the last attempt timed out or the call ran out of time.
    pub fn is_timeout(&self) -> bool {
        self.0.kind == Some(ErrorKind::Timeout)
            || self.0.report.outcome == Outcome::DeadlineExceeded
    }

    /// What [`BufferResponseLayer`](crate::BufferResponseLayer) had of the last body when it broke.
    pub fn partial_body(&self) -> Option<&Bytes> {
        self.0.partial_body.as_ref()
    }

    /// How many bytes of a response body had arrived, if that body is what failed.
    pub fn bytes_received(&self) -> Option<u64> {
        self.0.bytes_received
    }

    /// The `Location` of the redirect that has ended the call, if one has. The status is in the
    /// report's [history](Report::history).
    pub fn location(&self) -> Option<&HeaderValue> {
        self.0.location.as_ref()
    }

    /// Consumes the error and returns its source, so that you can downcast it by value.
    pub fn into_source(self) -> Option<BoxError> {
        self.0.source
    }

    pub(crate) fn new(report: Report, kind: Option<ErrorKind>, source: Option<BoxError>) -> Self {
        Self(Box::new(Inner {
            report,
            kind,
            source,
            partial_body: None,
            bytes_received: None,
            location: None,
            remark: None,
            is_of_build: false,
            proxy_headers: Vec::new(),
        }))
    }

    /// A signed link has its secret in the query.
    fn shown_location(&self) -> Option<String> {
        Some(redact_url(&String::from_utf8_lossy(
            self.location()?.as_bytes(),
        )))
    }

    /// What `unwrap` makes of the source. If it gives that back, the error stays whole.
    #[cfg(any(feature = "reqwest-0_12", feature = "reqwest-0_13"))]
    pub(crate) fn try_unwrap_source<T>(
        mut self,
        unwrap: fn(BoxError) -> Result<T, BoxError>,
    ) -> Result<T, Self> {
        match self.0.source.take().map(unwrap) {
            Some(Ok(unwrapped)) => return Ok(unwrapped),
            Some(Err(source)) => self.0.source = Some(source),
            None => {}
        }
        Err(self)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Inner { report, kind, .. } = &*self.0;
        if self.0.is_of_build {
            return write!(
                f,
                "the client cannot be built: {}",
                self.0.remark.unwrap_or_default()
            );
        }
        match report.attempts {
            0 => f.write_str("gave up before the first attempt")?,
            1 => f.write_str("gave up after 1 attempt")?,
            count => write!(f, "gave up after {count} attempts")?,
        }
        let last = report.last_result();
        let status = last.and_then(|attempt| attempt.status);
        match (kind, last.and_then(|attempt| attempt.grpc_code), status) {
            (Some(kind), _, _) => write!(f, " (error: {kind})")?,
            (None, Some(code), _) => write!(f, " (gRPC status {code})")?,
            (None, None, Some(status)) => write!(f, " (HTTP {})", status.as_u16())?,
            (None, None, None) => {}
        }
        if let Some(location) = self.shown_location() {
            write!(f, " with a redirect to {location:?}")?;
        }
        if let Some(count) = self.0.bytes_received {
            write!(f, " with {count} bytes of the response body")?;
        }
        write!(f, ": {}", self.0.remark.unwrap_or(explain(report.outcome)))?;
        let verb = ["was not", "may have been"][usize::from(report.may_have_applied())];
        write!(f, "; the request {verb} applied")
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // An error of the user's own type may wrap a URL that could not be cleaned.
        let source = redact_urls(&format!("{:?}", self.0.source));
        f.debug_struct("Error")
            .field("report", &self.0.report)
            .field("kind", &self.0.kind)
            .field("remark", &self.0.remark)
            .field("location", &self.shown_location())
            .field("bytes_received", &self.0.bytes_received)
            .field("source", &format_args!("{source}"))
            .finish_non_exhaustive()
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(self.0.source.as_deref()?)
    }
}

/// The error that stands for an attempt that our own timer ended.
pub(crate) fn timed_out() -> BoxError {
    io::Error::from(io::ErrorKind::TimedOut).into()
}

fn explain(outcome: Outcome) -> &'static str {
    match outcome {
        Outcome::Success | Outcome::PermanentFailure => {
            "the failure is permanent (see `Policy::classifier`)"
        }
        Outcome::InDoubt => "the write may have succeeded, so read the resource to find out",
        Outcome::NotIdempotent => {
            "repeating the request is not known to be safe \
             (see `Idempotency-Key`, `Idempotency`, `Policy::retry_unsent`, \
             `Policy::not_applied_statuses` and `ReconcileLayer`)"
        }
        Outcome::Deferred => {
            "the server asked for too long a wait \
             (see `Policy::max_retry_after` and `Policy::total_timeout`)"
        }
        Outcome::RetryExhausted => "no attempt is left (see `Policy::max_attempts`)",
        Outcome::BodyNotReplayable => {
            "the request body cannot be sent again \
             (see `Policy::replay_limit` and `ReplayBody::reopen`)"
        }
        Outcome::DeadlineExceeded => {
            "no time is left (see the request's own deadline, and `Policy::total_timeout`, \
             whose default holds whatever the client's timeout is)"
        }
        Outcome::BudgetExhausted => "the retry budget is spent (see `Policy::budget`)",
        Outcome::CircuitOpen => {
            "the origin or the route is down (see `Policy::breaker` and `Policy::wait_for_ready`)"
        }
        Outcome::ShuttingDown => "a shutdown has begun",
    }
}

impl FindReport for Error {
    fn find_report(&self) -> Option<&Report> {
        Some(self.report())
    }
}

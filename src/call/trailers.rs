//! The part of a gRPC call that comes after its response headers.

use http::{Extensions, HeaderMap, HeaderName, HeaderValue, StatusCode};
use tower::BoxError;

use super::CallSpec;
use super::deadlines::Deadlines;
use super::protocol::Framing;
use super::recorder::Recorder;
use super::result::cause;
use crate::classify::grpc::code;
use crate::classify::{Evidence, classify_with};
use crate::policy::Policy;
use crate::rt::Instant;
use crate::shared::{Cause, FollowsBody, TrailingVerdict};
use crate::telemetry::TrailingSpan;
use crate::types::{RequestHead, timed_out};

const EXPIRED: &str = "the deadline passed during the response";

/// The deadline of a gRPC response, and the means to report its status. It reports at most once.
pub(crate) struct TrailersWatch {
    spec: CallSpec,
    /// Absent once the status is known.
    recorder: Option<Recorder>,
    verdict: TrailingVerdict,
    span: TrailingSpan,
    framing: Framing,
    deadline: Option<Instant>,
}

impl TrailersWatch {
    /// `None` if the request is not gRPC.
    pub(crate) fn new(head: &RequestHead<'_>, policy: &Policy, now: Instant) -> Option<Self> {
        let framing = Framing::of(head.headers)?;
        let spec = CallSpec::of_response(head, policy, now);
        let deadline = Deadlines::new(&spec.rules, now).call();
        Some(Self {
            recorder: Some(Recorder::new(&spec)),
            span: TrailingSpan::default(),
            spec,
            verdict: TrailingVerdict::default(),
            framing,
            deadline,
        })
    }

    /// Asks the retry layer to give its events this call's id, and to leave the endpoint's verdict
    /// and the span's status to the trailers.
    pub(crate) fn announce(&self, extensions: &mut Extensions) {
        if let Some(id) = self.recorder.as_ref().and_then(Recorder::id) {
            extensions.insert(id);
        }
        extensions.insert(self.span.clone());
        extensions.insert(self.verdict.clone());
        extensions.insert(FollowsBody);
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// Whether the status is still to come after this response head. If not, it is reported.
    pub(crate) fn is_open_after(&mut self, status: StatusCode, headers: &HeaderMap) -> bool {
        let is_open = status == StatusCode::OK && code::stated(headers).is_none();
        if !is_open {
            self.report(code::of_response(status, headers));
        }
        is_open
    }

    /// Reports the status in the `trailers` with which the body has ended.
    pub(crate) fn ended(&mut self, trailers: Option<&HeaderMap>) {
        match (trailers.and_then(code::stated), self.framing) {
            (Some(code), _) => self.report(code),
            (None, Framing::Native) => self.report(code::UNKNOWN),
            // The status is inside the body, which is not read here.
            (None, Framing::Web) => {
                self.verdict.report(Cause::Success);
                self.recorder = None;
            }
        }
    }

    /// Reports the status that the caller will make of `error`.
    pub(crate) fn failed(&mut self, error: &(dyn std::error::Error + 'static)) {
        #[cfg(feature = "tonic-0_14")]
        if let Some(code) = super::protocol::tonic::code_in(error) {
            return self.report(code);
        }
        let class = classify_with(error, Evidence::default(), self.spec.rules.unwrappers());
        self.report(code::of_error(class).unwrap_or(code::UNKNOWN));
    }

    pub(crate) fn dropped(&mut self) {
        self.report(code::CANCELLED);
    }

    /// Returns the trailers or the error with which the body ends at its deadline.
    pub(crate) fn expired(&mut self) -> Result<HeaderMap, BoxError> {
        // A stream that is open at its deadline is no fault of the server.
        self.verdict.report(Cause::Success);
        self.report(code::DEADLINE_EXCEEDED);
        // In the middle of a message, tonic ignores trailers and reports a broken stream.
        #[cfg(feature = "tonic-0_14")]
        if self.spec.protocol.is_from_tonic() {
            return Err(tonic::Status::deadline_exceeded(EXPIRED).into());
        }
        match self.framing {
            Framing::Native => {
                let status = (code::STATUS, u16::from(code::DEADLINE_EXCEEDED).into());
                let name = HeaderName::from_static("grpc-message");
                Ok([status, (name, HeaderValue::from_static(EXPIRED))]
                    .into_iter()
                    .collect())
            }
            Framing::Web => Err(timed_out()),
        }
    }

    fn report(&mut self, code: u8) {
        self.verdict.report(cause::of_code(code));
        self.span.end(code);
        if let Some(mut recorder) = self.recorder.take() {
            recorder.grpc_status(&self.spec, code);
        }
    }
}

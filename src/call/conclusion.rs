//! From the last attempt and the outcome to what the caller gets.

use bytes::Bytes;
use tower::BoxError;

use super::Call;
use super::original::SavedRequest;
use crate::classify::classify_error;
use crate::message::Incoming;
use crate::time::Instant;
use crate::types::{Error, ErrorKind, Outcome, Report, timed_out};

/// An [`Error`] that has yet to get its report. The default one has no cause.
#[derive(Default)]
pub(crate) struct Failure {
    pub(crate) kind: Option<ErrorKind>,
    pub(crate) source: Option<BoxError>,
    pub(crate) partial_body: Option<Bytes>,
    /// A more exact explanation than the outcome's.
    pub(crate) remark: Option<&'static str>,
}

impl Call {
    pub(super) fn conclude<B, Res: Incoming>(
        &mut self,
        kept: &SavedRequest<B>,
        outcome: Outcome,
        result: Result<Res, Failure>,
        now: Instant,
    ) -> Result<Res, Error> {
        let result = match result {
            Ok(response) if self.is_uneventful() => return Ok(response),
            result => result,
        };
        self.introduce(kept);
        let report = self.finish(outcome, now);
        #[cfg(feature = "tonic-0_14")]
        let result = match &self.grpc {
            Some(grpc) if outcome != Outcome::Success => grpc.with_status(result, &report),
            _ => result,
        };
        match result {
            Ok(response) if outcome == Outcome::Success && report.history.len() == 1 => {
                Ok(response)
            }
            Ok(mut response) => {
                response.extensions_mut().insert(report);
                Ok(response)
            }
            Err(fault) => Err(fault.into_error(report)),
        }
    }

    /// Makes ready to tell of this call.
    #[cold]
    pub(super) fn introduce<B>(&mut self, kept: &SavedRequest<B>) {
        if self.journal.is_none()
            && let Some((target, key)) = kept.summary(&self.settings().idempotency)
        {
            self.open_journal(target, key);
        }
    }
}

impl Failure {
    pub(crate) fn new(kind: ErrorKind, error: BoxError) -> Self {
        Self {
            kind: Some(kind),
            source: Some(error),
            ..Self::default()
        }
    }

    pub(crate) fn timeout() -> Self {
        Self::new(ErrorKind::Timeout, timed_out())
    }

    pub(crate) fn not_ready(error: BoxError) -> Self {
        let remark = Some("the service beneath failed when asked for its readiness");
        Self {
            remark,
            ..Self::new(classify_error(&*error).kind, error)
        }
    }

    /// Whether a retry layer beneath gave up with this. A request body's error is another call's.
    pub(crate) fn is_from_beneath(&self) -> bool {
        self.kind != Some(ErrorKind::RequestBody)
            && self
                .source
                .as_ref()
                .is_some_and(|source| source.is::<Error>())
    }

    pub(crate) fn into_error(self, report: Report) -> Error {
        let is_from_beneath = self.is_from_beneath();
        let mut error = match self.source.map(|source| source.downcast::<Error>()) {
            // Its report is part of ours, so it is not nested.
            Some(Ok(beneath)) if is_from_beneath => beneath.with_report(report),
            Some(Ok(other)) => Error::new(report, self.kind, Some(other)),
            source => Error::new(report, self.kind, source.and_then(Result::err)),
        };
        if let Some(body) = self.partial_body {
            error = error.with_partial_body(body);
        }
        self.remark.into_iter().fold(error, Error::with_remark)
    }
}

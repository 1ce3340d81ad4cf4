//! The only place where HTTP and gRPC differ.

mod grpc;
#[cfg(feature = "tonic-0_14")]
pub(super) mod tonic;

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

pub(super) use self::grpc::Framing;
use self::grpc::Grpc;
use super::result::Delivery;
use super::{Classification, Failure};
use crate::classify::{Wait, classify_response, time_left};
use crate::message::Incoming;
use crate::policy::Rules;
use crate::rt::{Instant, after};
use crate::shared::Throttling;
use crate::types::{Class, Error, ErrorClass, Outcome, Report, RequestHead, set_header};

const HTTP_NO_RETRY: (HeaderName, HeaderValue) = (
    HeaderName::from_static("x-should-retry"),
    HeaderValue::from_static("false"),
);

/// The protocol of a call. The rest of the engine calls these methods, and never asks which it is.
///
/// The default is HTTP.
#[derive(Default)]
pub(super) struct Protocol(Option<Grpc>);

impl Protocol {
    /// Finds the protocol of a request, and adds what it prescribes to the `rules`.
    pub(super) fn detect(&mut self, head: &RequestHead<'_>, rules: &mut Rules, now: Instant) {
        let name = rules.deadline_header();
        if let Some(left) = name.and_then(|name| time_left(head.headers, name)) {
            rules.add_deadline(after(now, left));
        }
        if let Some(framing) = Framing::of(head.headers) {
            self.0 = Some(Grpc::new(framing, head, rules, now));
        }
    }

    pub(super) fn throttling(&self) -> Throttling {
        match &self.0 {
            None => Throttling::None,
            Some(grpc) if grpc.has_policy() => Throttling::Alone,
            Some(_) => Throttling::WithBudget,
        }
    }

    /// Whether the head alone shows a failure, whatever the body is.
    pub(super) fn is_failing_head(&self, response: &dyn Incoming) -> bool {
        let (status, headers) = (response.status(), response.headers());
        status.as_u16() >= 400 || self.failure_code(status, headers).is_some()
    }

    /// Whether an attempt that the server refused unseen is repeated once, whatever the policy.
    pub(super) fn has_transparent_retry(&self) -> bool {
        self.0.is_some()
    }

    /// Whether a failure counts toward gRPC's throttle: its code is one that the config lists, or the
    /// server has forbidden a retry (gRFC A6).
    pub(super) fn is_throttled(&self, failure: &Classification) -> bool {
        let is_listed = self
            .0
            .as_ref()
            .and_then(|it| it.is_listed(failure.grpc_code?));
        let is_listed = is_listed == Some(true);
        (is_listed && failure.delivery != Delivery::NotSent) || failure.wait == Some(Wait::Never)
    }

    /// Whether any header differs from attempt to attempt.
    pub(super) fn writes_headers(&self, rules: &Rules) -> bool {
        self.0.is_some() || rules.deadline_header().is_some()
    }

    /// Writes the headers that differ from attempt to attempt. `limit` is the time that it has.
    pub(super) fn write_headers(
        &self,
        headers: &mut HeaderMap,
        rules: &Rules,
        previous_attempts: u32,
        limit: Option<Duration>,
    ) {
        if let Some(name) = rules.deadline_header()
            && let Some(limit) = limit
        {
            // Rounded up, so that the server's timer never fires before ours. To Envoy, 0 would mean no limit.
            let millis = u64::try_from(limit.as_nanos().div_ceil(1_000_000)).unwrap_or(u64::MAX);
            set_header(headers, name, millis.max(1).into());
        }
        if let Some(grpc) = &self.0 {
            grpc.write_headers(headers, previous_attempts, limit);
        }
    }

    /// Whether the request comes from one of tonic's generated clients.
    #[cfg(feature = "tonic-0_14")]
    pub(super) fn is_from_tonic(&self) -> bool {
        self.0.as_ref().is_some_and(|it| it.is_from_tonic)
    }

    /// OpenTelemetry's name for it, unless it is plain HTTP.
    pub(super) fn rpc_system(&self) -> Option<&'static str> {
        self.0.is_some().then_some("grpc")
    }

    /// Where the status of a response comes, if that is after its headers.
    pub(super) fn framing(&self) -> Option<Framing> {
        Some(self.0.as_ref()?.framing)
    }

    /// `http_wait` reads a wait from the headers of HTTP.
    pub(super) fn classify_response(
        &self,
        status: StatusCode,
        headers: &HeaderMap,
        http_wait: impl FnOnce() -> Option<Duration>,
    ) -> Classification {
        let mut found = match &self.0 {
            None => Classification::new(classify_response(status, headers)),
            Some(grpc) => grpc.classify_response(status, headers, http_wait),
        };
        found.status = Some(status);
        found.is_unavailable |= status == StatusCode::SERVICE_UNAVAILABLE;
        found
    }

    /// The gRPC code of a response that is a failure.
    pub(super) fn failure_code(&self, status: StatusCode, headers: &HeaderMap) -> Option<u8> {
        self.0
            .as_ref()
            .and_then(|_| grpc::failure_code(status, headers))
    }

    /// Marks an error as unsent if the handler needs a body that `is_unread`.
    pub(super) fn prove_unread(&self, class: ErrorClass, is_unread: bool) -> ErrorClass {
        match &self.0 {
            Some(grpc) if grpc.takes_single_message && is_unread && !class.unsent => {
                class.unsent_if(true)
            }
            // An HTTP handler may act on the head alone, and that may have left.
            _ => class,
        }
    }

    pub(super) fn classify_error(&self, class: ErrorClass) -> Classification {
        match &self.0 {
            None => Classification::new(Class::failure(class.transient)),
            Some(grpc) => grpc.classify_error(class),
        }
    }

    /// Makes a timeout of a failure that comes at the attempt timeout, if the server has only
    /// enforced the limit that it was told.
    pub(super) fn blame_attempt_timeout(&self, failure: &mut Classification) {
        if let Some(grpc) = &self.0
            && failure.error.is_none()
            && grpc::blame_deadline(failure)
        {
            let timeout = grpc.classify_error(ErrorClass::EXPIRED);
            (failure.class, failure.permitted, failure.expired) =
                (timeout.class, timeout.permitted, true);
        }
    }

    /// Marks a failure that comes at or after the deadline, if the deadline is what caused it.
    pub(super) fn blame_deadline(&self, failure: &mut Classification) {
        let is_caused = self.0.is_some() && grpc::blame_deadline(failure);
        if is_caused || (failure.expired && failure.ends.is_none()) {
            failure.ends = Some(Outcome::DeadlineExceeded);
        }
    }

    /// The result of the call in the form that its caller expects, with the `report` on it.
    pub(super) fn attach_report<Res: Incoming>(
        &self,
        mut result: Result<Res, Failure>,
        report: Report,
        rules: &Rules,
    ) -> Result<Res, Error> {
        let exhausted = [Outcome::RetryExhausted, Outcome::BudgetExhausted];
        let is_marked = exhausted.contains(&report.outcome) && rules.marks_exhausted();
        let no_retry = is_marked.then(|| self.0.as_ref().map_or(HTTP_NO_RETRY, |_| grpc::NO_RETRY));
        if let (Ok(response), Some((name, value))) = (&mut result, no_retry.clone()) {
            set_header(response.headers_mut(), &name, value);
        }
        let result = match &self.0 {
            #[cfg(feature = "tonic-0_14")]
            Some(grpc) if report.outcome != Outcome::Success => {
                tonic::with_status(result, &report, grpc.is_from_tonic, no_retry.clone())
            }
            _ => result,
        };
        match result {
            Ok(mut response) => {
                response.extensions_mut().insert(report);
                Ok(response)
            }
            Err(failure) => {
                let mut error = failure.into_error(report);
                let framing = self.framing();
                let status = framing.and_then(|framing| grpc::timeout_status(framing, &error));
                error.0.proxy_headers = status.unwrap_or_default();
                error.0.proxy_headers.extend(no_retry);
                Err(error)
            }
        }
    }
}

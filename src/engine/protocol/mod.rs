//! The only place where HTTP and gRPC differ.

mod grpc;
#[cfg(feature = "tonic-0_14")]
mod tonic;

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

use self::grpc::Grpc;
use super::classification::Delivery;
use crate::classify::{Wait, classify_response};
use crate::engine::{Classification, Failure};
use crate::limit::Scope;
use crate::message::Incoming;
use crate::policy::Rules;
use crate::time::Instant;
use crate::types::{Class, Error, ErrorClass, Outcome, Report, RequestHead};

const HTTP_NO_RETRY: (HeaderName, HeaderValue) = (
    HeaderName::from_static("x-should-retry"),
    HeaderValue::from_static("false"),
);

/// The protocol of a call. The rest of the engine calls these methods, and never asks which it is.
pub(super) enum Protocol {
    Http,
    Grpc(Grpc),
}

impl Protocol {
    /// Finds the protocol of a request, and adds what it prescribes to the `rules` and the `scope`.
    #[inline]
    pub(super) fn detect(
        head: &RequestHead<'_>,
        rules: &mut Rules,
        scope: &mut Scope,
        now: Instant,
    ) -> Self {
        if grpc::is_grpc(head.headers) {
            Self::Grpc(Grpc::new(head, rules, scope, now))
        } else {
            Self::Http
        }
    }

    /// Whether an attempt that the server refused unseen is repeated once, whatever the policy.
    #[inline]
    pub(super) fn has_transparent_retry(&self) -> bool {
        matches!(self, Self::Grpc(_))
    }

    /// Whether a failure counts toward gRPC's throttle: its code is one that the config lists, or the
    /// server has forbidden a retry (gRFC A6).
    pub(super) fn is_throttled(&self, failure: &Classification) -> bool {
        let is_listed = match self {
            Self::Http => false,
            Self::Grpc(grpc) => failure
                .grpc_code
                .is_some_and(|code| grpc.is_listed(code) == Some(true)),
        };
        (is_listed && failure.delivery != Delivery::NotSent) || failure.wait == Some(Wait::Never)
    }

    /// Writes the headers that differ from attempt to attempt.
    #[inline]
    pub(super) fn write_headers(
        &self,
        headers: &mut HeaderMap,
        previous_attempts: u32,
        time_left: impl FnOnce() -> Option<Duration>,
    ) {
        match self {
            Self::Http => {}
            Self::Grpc(grpc) => grpc.write_headers(headers, previous_attempts, time_left()),
        }
    }

    /// `http_wait` reads a wait from the headers of HTTP.
    #[inline]
    pub(super) fn classify_response(
        &self,
        status: StatusCode,
        headers: &HeaderMap,
        http_wait: impl FnOnce() -> Option<Duration>,
    ) -> Classification {
        match self {
            Self::Http => Classification::new(classify_response(status, headers)),
            Self::Grpc(grpc) => grpc.classify_response(status, headers, http_wait),
        }
    }

    /// The gRPC code of a response that is a failure.
    pub(super) fn failure_code(&self, status: StatusCode, headers: &HeaderMap) -> Option<u8> {
        match self {
            Self::Http => None,
            Self::Grpc(_) => grpc::failure_code(status, headers),
        }
    }

    /// Marks an error as unsent if the handler needs a body that `is_unread`.
    pub(super) fn prove_unread(&self, class: ErrorClass, is_unread: bool) -> ErrorClass {
        match self {
            Self::Grpc(grpc) if grpc.takes_single_message && is_unread && !class.unsent => {
                class.unsent_if(true)
            }
            // An HTTP handler may act on the head alone, and that may have left.
            _ => class,
        }
    }

    pub(super) fn classify_error(&self, class: ErrorClass) -> Classification {
        match self {
            Self::Http => Classification::new(Class::failure(class.transient)),
            Self::Grpc(grpc) => grpc.classify_error(class),
        }
    }

    /// Marks a failure that comes at or after the deadline, if the deadline is what caused it.
    pub(super) fn blame_deadline(&self, failure: &mut Classification) {
        let is_caused = match self {
            Self::Http => false,
            Self::Grpc(_) => grpc::blame_deadline(failure),
        };
        if is_caused || (failure.expired && failure.ends.is_none()) {
            failure.ends = Some(Outcome::DeadlineExceeded);
        }
    }

    /// The result of the call in the form that its caller expects, with the `report` on it.
    #[cold]
    pub(super) fn attach_report<Res: Incoming>(
        &self,
        mut result: Result<Res, Failure>,
        report: Report,
        rules: &Rules,
    ) -> Result<Res, Error> {
        let is_success = report.outcome == Outcome::Success;
        let is_exhausted = matches!(
            report.outcome,
            Outcome::RetryExhausted | Outcome::BudgetExhausted
        );
        let no_retry = (is_exhausted && rules.marks_exhausted()).then(|| match self {
            Self::Http => HTTP_NO_RETRY,
            Self::Grpc(_) => grpc::NO_RETRY,
        });
        if let (Ok(response), Some((name, value))) = (&mut result, no_retry.clone()) {
            // A full map is no reason to lose the response.
            let _ = response.headers_mut().try_insert(name, value);
        }
        let result = match self {
            #[cfg(feature = "tonic-0_14")]
            Self::Grpc(grpc) if !is_success => {
                tonic::with_status(result, &report, grpc.is_from_tonic, no_retry.clone())
            }
            _ => result,
        };
        match result {
            Ok(response) if is_success && report.history.len() == 1 => Ok(response),
            Ok(mut response) => {
                response.extensions_mut().insert(report);
                Ok(response)
            }
            Err(failure) => Err(no_retry
                .into_iter()
                .fold(failure.into_error(report), Error::with_no_retry_header)),
        }
    }
}

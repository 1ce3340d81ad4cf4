//! From the result of an attempt to a [`Classification`].

use std::time::Duration;
use std::time::SystemTime;

use http::{HeaderMap, StatusCode};
use tower::BoxError;

use super::Failure;
use super::protocol::Protocol;
use crate::body::{BufferFiller, Filled, UploadStatus};
use crate::classify::{Evidence, Wait, classify_error, server_wait, transient_unless_refused};
use crate::limit::Feedback;
use crate::message::{Incoming, SavedHead};
use crate::policy::Rules;
use crate::types::{AttemptResult, Class, ErrorClass, ErrorKind, Outcome, Report};

/// What the result of an attempt means for the call.
pub(crate) struct Classification {
    pub(crate) class: Class,
    pub(crate) status: Option<StatusCode>,
    pub(super) grpc_code: Option<u8>,
    pub(super) error: Option<ErrorKind>,
    /// What ran out was the time given to the request, not that of a connection.
    pub(super) expired: bool,
    pub(super) delivery: Delivery,
    /// The transport failed, or the server said that it is unavailable.
    pub(super) is_unavailable: bool,
    /// Only another endpoint can answer the request.
    pub(super) is_misdirected: bool,
    /// A gRPC service config allows a retry of this failure.
    pub(super) permitted: bool,
    pub(super) wait: Option<Wait>,
    /// An end that no rule can change: the deadline has passed, or an inner retry layer gave up.
    pub(super) ends: Option<Outcome>,
    /// The report of an inner retry layer.
    pub(super) inner: Option<Box<Report>>,
}

/// What is proven of a failed attempt.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Delivery {
    /// It may have been applied.
    Unknown,
    /// It reached the server, which did not act on it.
    NotApplied,
    /// It never left, so it put no load on anyone.
    NotSent,
}

impl Classification {
    #[inline]
    pub(crate) fn new(class: Class) -> Self {
        Self {
            class,
            status: None,
            grpc_code: None,
            error: None,
            expired: false,
            delivery: Delivery::Unknown,
            is_unavailable: false,
            is_misdirected: false,
            permitted: false,
            wait: None,
            ends: None,
            inner: None,
        }
    }

    pub(super) fn may_have_applied(&self) -> bool {
        self.delivery == Delivery::Unknown
    }

    /// What this shows of the origin's health. `None` for an error that is not the origin's.
    #[inline]
    pub(super) fn feedback(&self) -> Option<Feedback> {
        // A hung gRPC server shows only in timeouts, which its config may not list as retryable.
        let is_transient = self.class == Class::Transient || self.expired;
        let is_gateway_error = self
            .status
            .is_some_and(|status| matches!(status.as_u16(), 502..=504 | 520..=524));
        let shows_down = self.class != Class::Success && (self.is_unavailable || is_gateway_error);
        (self.error.is_none() || is_transient || shows_down).then_some(Feedback {
            is_transient,
            shows_down,
        })
    }

    /// Whether this result ends the call even while a hedge runs. A copy that the local stack
    /// turned away says nothing about the others.
    pub(super) fn is_final(&self) -> bool {
        let is_local = matches!(
            self.error,
            Some(ErrorKind::Overloaded | ErrorKind::ServiceClosed)
        );
        self.class != Class::Transient && !is_local
    }
}

/// Classifies the result of one attempt: first by the protocol's rules, then by the user's
/// classifier, and last by the report of an inner retry layer. Each outranks the one before.
pub(crate) struct Classifier<'a> {
    pub(super) rules: &'a Rules,
    pub(super) protocol: &'a Protocol,
    pub(super) head: &'a SavedHead,
    pub(super) number: u32,
    pub(super) has_endpoint: bool,
    /// Whether another attempt of the call is running, or may have been applied.
    pub(super) other_may_have_applied: bool,
}

impl Classifier<'_> {
    /// Classifies what the inner service returned.
    ///
    /// `result` becomes a failure if the request's body or the buffered response body failed.
    #[inline(always)]
    pub(crate) fn result<Res: Incoming>(
        &self,
        result: &mut Result<Res, Failure>,
        upload: UploadStatus,
    ) -> Classification {
        if let Some(error) = upload.failure {
            // The transport's error is only a consequence, and HTTP/2 loses the cause.
            let failure = Failure::new(error);
            *result = Err(failure.classified(ErrorClass::permanent(ErrorKind::RequestBody)));
        }
        match result {
            Ok(response) => match BufferFiller::of(response.extensions()) {
                None => self.response(response, None),
                Some(buffer) => {
                    self.buffered(response, &buffer)
                        .unwrap_or_else(|(class, failure)| {
                            *result = Err(failure);
                            class
                        })
                }
            },
            Err(failure) => self.failure(failure, upload.polled),
        }
    }

    #[inline(always)]
    pub(crate) fn response(&self, response: &impl Incoming, body: Option<&[u8]>) -> Classification {
        let (status, headers) = (response.status(), response.headers());
        let result = AttemptResult {
            number: self.number,
            head: Some((status, headers)),
            body,
            error: None,
        };
        let named_wait = || self.named_wait(&result);
        let mut found =
            self.protocol
                .classify_response(status, headers, || self.may_conflict(), named_wait);
        found.status = Some(status);
        found.is_unavailable |= status == StatusCode::SERVICE_UNAVAILABLE;
        if self.has_endpoint && status == StatusCode::MISDIRECTED_REQUEST {
            self.misdirected(&mut found, headers);
        }
        found.class = self.rules.classify(&result).unwrap_or(found.class);
        if found.class != Class::Success && found.wait.is_none() {
            found.wait = named_wait().map(Wait::AtLeast);
        }
        if let Some(report) = response.extensions().get() {
            self.adopt(&mut found, report);
        }
        found
    }

    /// `body_polled` says whether the transport has read from this attempt's streamed body.
    #[cold]
    pub(crate) fn failure(&self, failure: &mut Failure, body_polled: bool) -> Classification {
        let evidence = Evidence {
            body_polled,
            foreign_scheme: self.head.labels().is_foreign(),
        };
        let class = failure.classify(evidence);
        let mut found = self.protocol.classify_error(class);
        (found.error, found.expired) = (Some(class.kind), class.expired);
        found.is_unavailable = class.transient;
        found.delivery = match class.kind {
            _ if !(class.unsent && self.rules.trusts_unsent) => Delivery::Unknown,
            ErrorKind::Refused => Delivery::NotApplied,
            _ => Delivery::NotSent,
        };
        let error = failure.source().map(|error| (class.kind, error));
        let result = AttemptResult {
            number: self.number,
            head: None,
            body: None,
            error,
        };
        if let Some(class) = self.rules.classify(&result) {
            // There is no response to return, so an error cannot be a success.
            found.class = Class::failure(class == Class::Transient);
        }
        // The report on a failed request body is that of some other call, such as a download.
        if let Some(report) = failure
            .report()
            .filter(|_| class.kind != ErrorKind::RequestBody)
        {
            self.adopt(&mut found, report);
        }
        found
    }

    /// Classifies the error of a response body.
    pub(crate) fn broken_body(
        &self,
        status: Option<StatusCode>,
        error: BoxError,
    ) -> (Classification, Failure) {
        // The server has answered, so nothing was unsent, and what broke is most likely the network.
        let class = match classify_error(&*error) {
            class if class.transient => class.unsent_if(false),
            _ => ErrorClass::transient(ErrorKind::ConnectionLost),
        };
        let mut failure = Failure::new(error).classified(class);
        (
            Classification {
                status,
                is_unavailable: false,
                ..self.failure(&mut failure, false)
            },
            failure,
        )
    }

    /// Classifies a failure of [`Policy::run`](crate::Policy::run), whose user gives the `class`.
    pub(crate) fn operation(&self, failure: &mut Failure, class: Class) -> Classification {
        let mut found = Classification::new(class);
        let error = failure.classify(Evidence::default());
        (found.error, found.expired) = (Some(error.kind), error.expired);
        found.is_unavailable = error.transient;
        if let Some(report) = failure.report() {
            self.adopt(&mut found, report);
        }
        found
    }

    #[cold]
    fn buffered(
        &self,
        response: &impl Incoming,
        buffer: &BufferFiller,
    ) -> Result<Classification, (Classification, Failure)> {
        let partial_body = match buffer.filled() {
            Filled::Whole(body) => return Ok(self.response(response, Some(&body))),
            Filled::AboveLimit => return Ok(self.response(response, None)),
            Filled::Broken(partial_body) => partial_body,
        };
        // A failing status and its wait still decide, although the body is broken.
        if response.status().as_u16() >= 400 {
            let found = self.response(response, None);
            if found.class != Class::Success {
                return Ok(found);
            }
        }
        let (mut found, failure) = self.broken_body(Some(response.status()), buffer.take_error());
        // Our timer ends the buffering with a plain timeout error.
        found.expired |= found.error == Some(ErrorKind::Timeout);
        Err((found, failure.with_partial_body(partial_body)))
    }

    /// Where an inner retry layer has given up, this one does too, so that retries do not multiply.
    #[cold]
    fn adopt(&self, found: &mut Classification, inner: &Report) {
        if inner.outcome != Outcome::Success && found.class != Class::Success {
            found.class = Class::failure(inner.outcome != Outcome::PermanentFailure);
            found.ends = Some(inner.outcome);
            let is_proven = !inner.may_have_applied && self.rules.trusts_unsent;
            found.delivery = if is_proven {
                Delivery::NotApplied
            } else {
                Delivery::Unknown
            };
            found.wait = inner.retry_after.map(Wait::AtLeast);
        }
        found.inner = Some(Box::new(inner.clone()));
    }

    /// RFC 9110, section 15.5.20, allows any method to be retried on another connection after a
    /// 421. But a client that follows redirects may have got it from a later hop.
    #[cold]
    fn misdirected(&self, found: &mut Classification, headers: &HeaderMap) {
        found.class = transient_unless_refused(headers);
        found.is_misdirected = true;
        if self.rules.trusts_unsent {
            found.delivery = Delivery::NotApplied;
        }
    }

    /// Whether a 409 may mean that the server is still working on another attempt with our key.
    #[cold]
    fn may_conflict(&self) -> bool {
        self.other_may_have_applied
            && self
                .head
                .idempotency_key(self.rules.idempotency())
                .is_some()
    }

    #[cold]
    fn named_wait(&self, result: &AttemptResult<'_>) -> Option<Duration> {
        let (status, headers) = result.head?;
        self.rules
            .parse_wait(result)
            .or_else(|| server_wait(status, headers, SystemTime::now()))
    }
}

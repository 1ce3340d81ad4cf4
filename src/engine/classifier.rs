//! From the result of an attempt to a [`Classification`].

use std::cell::LazyCell;
use std::time::{Duration, SystemTime};

use http::{Extensions, HeaderMap, StatusCode};
use tower::BoxError;

use super::classification::Delivery;
use super::protocol::Protocol;
use super::{AttemptInfo, Classification, Failure};
use crate::body::{BufferFiller, Filled, UploadStatus};
use crate::classify::{
    Evidence, Wait, classify_with, has_failed_late, has_retry_after, server_wait,
    transient_unless_refused,
};
use crate::limit::Key;
use crate::message::{Incoming, SavedHead};
use crate::policy::Rules;
use crate::types::{
    AttemptResult, Class, Error, ErrorClass, ErrorKind, Outcome, Report, RetryAfter,
};

/// Classifies the result of one attempt: first by the protocol's rules, then by the user's
/// settings, and last by the report of an inner call. Each outranks the one before.
pub(crate) struct Classifier<'a> {
    pub(super) rules: &'a Rules,
    pub(super) protocol: &'a Protocol,
    pub(super) head: &'a SavedHead,
    pub(super) attempt: &'a AttemptInfo,
    /// Whether another attempt of the call is running, or may have been applied.
    pub(super) other_may_have_applied: bool,
}

/// The head of a response that is a failure, whatever its body will be.
pub(super) struct FailingHead {
    pub(super) wait: Option<Duration>,
    pub(super) is_unavailable: bool,
}

impl Classifier<'_> {
    /// Classifies what the inner service returned. `upload` is present if the body is a stream.
    ///
    /// `result` becomes a failure if the request's body or the buffered response body failed.
    pub(crate) fn result<Res: Incoming>(
        &self,
        result: &mut Result<Res, Failure>,
        upload: Option<UploadStatus>,
    ) -> Classification {
        let body_polled = upload.as_ref().map(|upload| upload.polled);
        if let Some(error) = upload.and_then(|upload| upload.failure) {
            return self.failed_upload(result, error);
        }
        match result {
            Ok(response) => match self.buffer(response) {
                None => self.response(response),
                Some(buffer) => {
                    self.buffered(response, buffer)
                        .unwrap_or_else(|(class, failure)| {
                            *result = Err(failure);
                            class
                        })
                }
            },
            Err(failure) => self.failure(failure, body_polled),
        }
    }

    /// The buffer of `response`, if the attempt lasts until that is filled.
    pub(crate) fn buffer(&self, response: &impl Incoming) -> Option<BufferFiller> {
        BufferFiller::of(response.extensions(), self.may_fail_late(response))
    }

    fn may_fail_late(&self, response: &impl Incoming) -> bool {
        self.rules.may_fail_late && response.status() == StatusCode::OK
    }

    pub(crate) fn response(&self, response: &impl Incoming) -> Classification {
        self.response_with(response, None, false)
    }

    /// `is_error_event` says that `body` is a stream that opens with an error.
    fn response_with(
        &self,
        response: &impl Incoming,
        body: Option<&[u8]>,
        is_error_event: bool,
    ) -> Classification {
        let (status, headers) = (response.status(), response.headers());
        let mut found = self
            .protocol
            .classify_response(status, headers, || self.named_wait(status, headers, body));
        if is_error_event {
            found.class = transient_unless_refused(headers);
        }
        if found.class != Class::Success || self.rules.may_overrule_success() {
            self.review_response(&mut found, response, body);
        }
        if !response.extensions().is_empty() || self.attempt.inner.has_notes() {
            self.adopt_from_response(&mut found, response.extensions());
        }
        found
    }

    /// `body_polled` says whether the transport has read from this attempt's body, if it is a stream.
    pub(crate) fn failure(
        &self,
        failure: &mut Failure,
        body_polled: Option<bool>,
    ) -> Classification {
        let evidence = Evidence {
            body_polled: body_polled == Some(true),
            foreign_scheme: self.head.uri().is_foreign(),
        };
        let class = failure.classify(evidence, self.rules);
        let class = self
            .protocol
            .prove_unread(class, body_polled == Some(false));
        let mut found = self.protocol.classify_error(class);
        self.describe_error(&mut found, failure, class);
        if class.unsent && self.rules.trusts_unsent && !class.guaranteed {
            // With these two there was a connection, so the server can take the call at once.
            found.is_unseen = matches!(class.kind, ErrorKind::Refused | ErrorKind::ConnectionLost);
            found.delivery = match class.kind {
                ErrorKind::Refused => Delivery::NotApplied,
                _ => Delivery::NotSent,
            };
        }

        let error = failure.source().map(|error| (class.kind, error));
        let result = AttemptResult {
            error,
            ..self.attempt_result(found.grpc_code)
        };
        match self.rules.classify(&result) {
            Some(Class::NotApplied) => {
                found.class = Class::Transient;
                found.delivery = found.delivery.max(Delivery::NotApplied);
            }
            // There is no response to return, so an error cannot be a success.
            Some(class) => found.class = Class::failure(class == Class::Transient),
            None => {}
        }
        // The report on a failed request body is that of some other call, such as a download.
        if class.kind != ErrorKind::RequestBody {
            self.adopt_from_error(&mut found, failure, !class.guaranteed);
        }
        found
    }

    /// What the head of a `response` shows before its body has arrived. `None` if it is no failure and
    /// names no wait.
    pub(super) fn head(&self, response: &impl Incoming) -> Option<FailingHead> {
        let (status, headers) = (response.status(), response.headers());
        let inner = response.extensions().get().and_then(Report::retry_after);
        if inner.is_none() && !self.is_failing_head(response) {
            return None;
        }
        let named = LazyCell::new(|| self.named_wait(status, headers, None));
        let found = self.protocol.classify_response(status, headers, || *named);
        let wait = inner.or_else(|| match found.wait {
            Some(Wait::AtLeast(wait) | Wait::Exactly(wait)) => Some(wait),
            _ => *named,
        });
        Some(FailingHead {
            wait,
            is_unavailable: found.is_unavailable,
        })
    }

    /// Whether the head alone shows a failure, whatever the body is.
    fn is_failing_head(&self, response: &impl Incoming) -> bool {
        let (status, headers) = (response.status(), response.headers());
        status.as_u16() >= 400 || self.protocol.failure_code(status, headers).is_some()
    }

    /// Classifies the error of a response body.
    pub(crate) fn broken_body(
        &self,
        status: Option<StatusCode>,
        error: BoxError,
    ) -> (Classification, Failure) {
        // The server has answered, so nothing was unsent, and what broke is most likely the network.
        let class = match classify_with(&*error, Evidence::default(), self.rules.unwrappers()) {
            class if class.transient => class.unsent_if(false),
            _ => ErrorClass::transient(ErrorKind::ConnectionLost),
        };
        let mut failure = Failure::new(error).classified(class);
        let found = self.failure(&mut failure, None);
        (
            Classification {
                status,
                is_unavailable: false,
                ..found
            },
            failure,
        )
    }

    /// Classifies a failure of [`Policy::run`](crate::Policy::run), whose user gives the `class`.
    pub(crate) fn operation(&self, failure: &mut Failure, class: Class) -> Classification {
        let (mut found, error) = (
            Classification::new(class),
            failure.classify(Evidence::default(), self.rules),
        );
        self.describe_error(&mut found, failure, error);
        // The operation may have done anything before the inner call, so that one proves nothing.
        self.adopt_from_error(&mut found, failure, false);
        found
    }

    /// Applies the rules that depend on the call, and then the user's.
    fn review_response(
        &self,
        found: &mut Classification,
        response: &impl Incoming,
        body: Option<&[u8]>,
    ) {
        let (status, headers) = (response.status(), response.headers());
        found.is_misdirected =
            status == StatusCode::MISDIRECTED_REQUEST && self.attempt.permit.origin().is_some();
        let is_listed = self.rules.is_not_applied(status);
        let is_transient = is_listed || found.is_misdirected || self.rules.is_transient(status);
        if is_transient || self.is_key_in_use(found, headers) {
            found.class = transient_unless_refused(headers);
        }
        // RFC 9110, section 15.5.20, allows any method to be retried on another connection after a
        // 421. Like an error of the client, that is proof only if nothing follows redirects.
        let mut is_proven = is_listed || (found.is_misdirected && self.rules.trusts_unsent);

        if self.rules.has_classifier() {
            let result = AttemptResult {
                head: Some((status, headers)),
                body,
                ..self.attempt_result(found.grpc_code)
            };
            match self.rules.classify(&result) {
                Some(Class::NotApplied) => (found.class, is_proven) = (Class::Transient, true),
                Some(class) => found.class = class,
                None => {}
            }
        }
        if found.class == Class::Success {
            return;
        }
        // After a redirect, the proof is about the last hop, and the first may have been applied.
        if is_proven && !self.was_redirected(response) {
            found.delivery = Delivery::NotApplied;
        }
        if found.wait.is_none() {
            found.wait = self.named_wait(status, headers, body).map(Wait::AtLeast);
        }
    }

    /// Whether this is a 409 with which the server says that it is still working on our key: for
    /// another attempt of this call, or if it names a wait, for an earlier call.
    fn is_key_in_use(&self, found: &Classification, headers: &HeaderMap) -> bool {
        (found.status, found.grpc_code) == (Some(StatusCode::CONFLICT), None)
            && (self.other_may_have_applied || has_retry_after(headers))
            && self
                .head
                .idempotency_key(self.rules.idempotency())
                .is_some()
    }

    fn was_redirected(&self, response: &impl Incoming) -> bool {
        let Some(answered) = response.final_uri() else {
            return false;
        };
        let asked = self.head.uri();
        let origin = self
            .attempt
            .permit
            .origin()
            .map_or(asked, |origin| origin.uri());
        // Where the request names no origin, an inner layer has chosen it.
        let is_same_origin =
            origin.authority.is_empty() || Key::of_uri(origin) == Key::of_uri(answered);
        !is_same_origin || asked.target() != answered.target()
    }

    /// Adds what an error says of itself, whoever has classified it.
    fn describe_error(&self, found: &mut Classification, failure: &Failure, class: ErrorClass) {
        (found.error, found.expired) = (Some(class.kind), class.expired);
        found.is_unavailable =
            class.transient && !class.guaranteed && class.kind != ErrorKind::Status;
        found.wait = failure
            .find(self.rules)
            .map(|error: &RetryAfter| Wait::AtLeast(error.wait));
        if class.guaranteed {
            found.delivery = Delivery::NotSent;
        }
    }

    /// The transport's error is only a consequence of the body's, and HTTP/2 loses the cause.
    fn failed_upload<Res: Incoming>(
        &self,
        result: &mut Result<Res, Failure>,
        error: BoxError,
    ) -> Classification {
        let inner = match result {
            Ok(response) => response.extensions().get(),
            Err(failure) => failure.find(self.rules).map(Error::report),
        };
        let inner = inner.cloned().map(Box::new);
        let mut failure =
            Failure::new(error).classified(ErrorClass::permanent(ErrorKind::RequestBody));
        let found = self.failure(&mut failure, None);
        *result = Err(failure);
        Classification { inner, ..found }
    }

    fn buffered(
        &self,
        response: &impl Incoming,
        buffer: BufferFiller,
    ) -> Result<Classification, (Classification, Failure)> {
        let partial_body = match buffer.filled() {
            Filled::Whole(body) | Filled::Start(body) => {
                let has_failed = (response.status().is_success() && buffer.opens_with_error(&body))
                    || (self.may_fail_late(response) && has_failed_late(&body, true));
                return Ok(self.response_with(response, Some(&body), has_failed));
            }
            Filled::AboveLimit => {
                let has_failed =
                    self.may_fail_late(response) && has_failed_late(&buffer.start(), false);
                return Ok(self.response_with(response, None, has_failed));
            }
            Filled::Broken(partial_body) => partial_body,
        };
        // A failing status and its wait still decide, although the body is broken.
        if self.is_failing_head(response) {
            let found = self.response(response);
            if found.class != Class::Success {
                return Ok(found);
            }
        }
        let (mut found, failure) = self.broken_body(Some(response.status()), buffer.take_error());
        // Our timer ends the buffering with a plain timeout error.
        found.expired |= found.error == Some(ErrorKind::Timeout);
        Err((found, failure.with_partial_body(partial_body)))
    }

    /// Adopts the report on a response, or else one that was lost on its way out.
    fn adopt_from_response(&self, found: &mut Classification, extensions: &Extensions) {
        match (extensions.get(), self.attempt.inner.gave_up()) {
            (Some(report), _) => self.adopt(found, report, true),
            (None, Some(report)) if found.class != Class::Success => {
                self.adopt(found, report, false)
            }
            _ => {}
        }
    }

    /// Adopts the report among the causes of `failure`, or else one that was lost on its way out.
    fn adopt_from_error(
        &self,
        found: &mut Classification,
        failure: &Failure,
        is_our_request: bool,
    ) {
        match (
            failure.find::<Error>(self.rules),
            self.attempt.inner.gave_up(),
        ) {
            (Some(error), _) => self.adopt(found, error.report(), is_our_request),
            (None, Some(report)) => self.adopt(found, report, false),
            (None, None) => {}
        }
    }

    /// Where an inner call has given up, this one does too, so that retries do not multiply.
    ///
    /// Only if the inner call `is_our_request` does it know whether that was applied.
    fn adopt(&self, found: &mut Classification, inner: &Report, is_our_request: bool) {
        if inner.outcome != Outcome::Success && found.class != Class::Success {
            found.class = Class::failure(inner.outcome != Outcome::PermanentFailure);
            found.ends = Some(inner.outcome);
        }
        // Even a success has a wait, if the server named one to a hedge that lost.
        found.wait = inner.retry_after.map(Wait::AtLeast).or(found.wait);
        // Our own proof is about the inner call's last attempt, and an earlier one may have arrived.
        if is_our_request && !inner.may_have_applied && self.rules.trusts_unsent {
            found.delivery = Delivery::NotApplied;
        } else if inner.attempts > 1 && inner.may_have_applied && !found.is_local() {
            found.delivery = Delivery::Unknown;
        }
        found.inner = Some(Box::new(inner.clone()));
    }

    fn named_wait(
        &self,
        status: StatusCode,
        headers: &HeaderMap,
        body: Option<&[u8]>,
    ) -> Option<Duration> {
        let grpc_code = self.protocol.failure_code(status, headers);
        let result = AttemptResult {
            head: Some((status, headers)),
            body,
            ..self.attempt_result(grpc_code)
        };
        self.rules
            .parse_wait(&result)
            .or_else(|| server_wait(status, headers, SystemTime::now()))
    }

    /// What the user's functions see of the request.
    fn attempt_result(&self, grpc_code: Option<u8>) -> AttemptResult<'_> {
        let labels = self.head.labels();
        AttemptResult {
            number: self.attempt.number,
            method: labels.method,
            path: labels.rest,
            grpc_code,
            head: None,
            body: None,
            error: None,
        }
    }
}

//! From the result of an attempt to a [`Classification`].

use std::cell::LazyCell;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::{HeaderMap, StatusCode};
use tower::BoxError;

use super::Delivery;
use super::inner::InnerCalls;
use crate::body::{Filled, UploadStatus};
use crate::call::attempt::RunningAttempt;
use crate::call::nested::notes::Notes;
use crate::call::{CallSpec, Classification, Failure, SendState};
use crate::classify::grpc::code;
use crate::classify::{
    Evidence, Wait, classify_with, forbids_retry, has_retry_after, is_hopeless_limit,
    is_unauthenticated, named_uri, retry_delay, server_wait, transient_unless_refused,
    without_credentials,
};
use crate::message::Incoming;
use crate::rt::wall_clock;
use crate::shared::Key;
use crate::telemetry::Mistake;
use crate::types::{
    AttemptResult, Class, Erased, Error, ErrorClass, ErrorKind, NotSent, Outcome, Report,
    RetryAfter, UriText,
};

/// Classifies the result of one attempt: first by the protocol's rules, then by the user's
/// settings, and last by what inner calls have done. Each outranks the one before.
pub(crate) struct Classifier<'a> {
    pub(crate) spec: &'a CallSpec,
    pub(crate) attempt: &'a RunningAttempt,
    /// Present if the request's body is a stream.
    pub(crate) upload: Option<UploadStatus>,
    /// Present if the attempt has made calls through this crate.
    pub(crate) inner: Option<Erased<Box<Notes>>>,
    /// Whether another attempt of the call is running, or may have been applied.
    pub(crate) other_may_have_applied: bool,
}

/// What is known of a response's body.
#[derive(Clone, Copy, Default)]
struct Body<'a> {
    bytes: Option<&'a [u8]>,
    /// It shows a failure, whatever the status says.
    has_failed: bool,
    /// It cannot be read, and the status was sent before the work was done.
    hides_result: bool,
}

impl<'a> Classifier<'a> {
    pub(crate) fn new(spec: &'a CallSpec, attempt: &'a RunningAttempt) -> Self {
        Self {
            spec,
            attempt,
            upload: None,
            inner: None,
            other_may_have_applied: false,
        }
    }

    /// Classifies what the inner service returned. The response comes back, unless the request's
    /// body or the buffered response body has failed.
    pub(crate) fn result<Res: Incoming>(
        mut self,
        result: Result<Res, Failure>,
    ) -> (Classification, Option<Res>) {
        let body_error = self
            .upload
            .as_mut()
            .and_then(|upload| upload.failure.take());
        let (found, response) = match (result, body_error) {
            // The transport's error is only a consequence of the body's, and HTTP/2 loses the cause.
            (_, Some(error)) => {
                let class = ErrorClass::permanent(ErrorKind::RequestBody);
                (self.failure(Failure::new(error).classified(class)), None)
            }
            (Ok(response), None) => {
                let mut found = self.buffered(&response);
                found.permitted |= self.spec.rules.repeats_after_failure();
                let response = found.failure.is_none().then_some(response);
                (found, response)
            }
            (Err(failure), None) => (self.failure(failure), None),
        };
        if !self.upload.as_ref().is_some_and(|upload| upload.is_evicted) {
            return (found, response);
        }
        // It lacked its body. But a server may ask for a wait without reading that.
        let mut cancelled = Classification::cancelled();
        (cancelled.wait, cancelled.is_unavailable) = (found.wait, found.is_unavailable);
        cancelled.failure = found.failure;
        self.dropped(&mut cancelled);
        (cancelled, response)
    }

    pub(crate) fn response(&self, response: &dyn Incoming) -> Classification {
        self.response_with(response, Body::default())
    }

    /// The waits that the head of a `response` shows, before its body has arrived.
    pub(crate) fn head(&self, response: &dyn Incoming) -> Classification {
        let mut found = self.by_protocol(response, None, |_| self.attempt.has_failing_head);
        found.inner_wait = response.extensions().get().and_then(Report::retry_after);
        found
    }

    pub(crate) fn failure(&self, mut failure: Failure) -> Classification {
        let (rules, protocol) = (&self.spec.rules, &self.spec.protocol);
        let body_polled = self.upload.as_ref().map(|upload| upload.polled);
        let evidence = Evidence {
            body_polled: body_polled == Some(true) && !self.is(SendState::SentAgain),
            foreign_scheme: self.spec.head.uri().is_foreign(),
        };
        let mut class = failure.classify(evidence, rules);
        if self.is(SendState::Held) {
            (class.unsent, class.guaranteed) = (true, true);
        }
        let is_own = !self.may_be_of_other_request(&failure);
        class.unsent &= class.guaranteed || is_own;
        let own_error = is_own.then_some(class);
        // An error of the body says nothing of whether the server has read it.
        let is_unread = body_polled == Some(false) && class.kind != ErrorKind::RequestBody;
        let class = protocol.prove_unread(class, is_unread);
        let mut found = protocol.classify_error(class);
        self.describe_error(&mut found, &failure, class);
        found.own_error = own_error;
        // One replica's certificate may have expired, and another's not.
        if class.kind == ErrorKind::Tls && !class.transient && self.may_move_on() {
            (found.class, found.is_misdirected) = (Class::Transient, true);
        }
        let is_own_client = self.inner.as_ref().is_some_and(|it| it.has_own_client);
        let is_trusted = rules.trusts_unsent && (is_own_client || !rules.needs_own_client);
        if class.unsent && is_trusted && !class.guaranteed {
            // With these two there was a connection, so the server can take the call at once.
            found.is_unseen = matches!(class.kind, ErrorKind::Refused | ErrorKind::ConnectionLost);
            found.delivery = match class.kind {
                ErrorKind::Refused => Delivery::NotApplied,
                _ => Delivery::NotSent,
            };
        }

        let result = &AttemptResult {
            error: failure.source().map(|error| (class.kind, error)),
            ..self.attempt_result(found.grpc_code)
        };
        let not_sent = failure
            .find::<NotSent>(rules)
            .filter(|_| class.guaranteed)
            .map(|it| &it.is_permanent);
        if not_sent.is_some_and(|it| it.load(Relaxed)) {
            found.class = Class::Permanent;
        }
        match rules.classify(result) {
            Some(Class::NotApplied) => {
                found.class = Class::Transient;
                found.delivery = found.delivery.max(Delivery::NotApplied);
            }
            // There is no response to return, so an error cannot be a success.
            Some(class) => found.class = Class::failure(class == Class::Transient),
            None => {}
        }
        if let Some(is_permanent) = not_sent.filter(|_| found.class == Class::Permanent) {
            is_permanent.store(true, Relaxed);
            failure = failure.with_remark(
                "its login, or another step before the send, has failed for good (see `source`)",
            );
        }
        self.with_failure(found, failure, class)
    }

    /// Classifies the error of a response body.
    pub(crate) fn broken_body(
        &self,
        status: Option<StatusCode>,
        error: BoxError,
    ) -> Classification {
        // The server has answered, so nothing was unsent, and what broke is most likely the network.
        let unwrappers = self.spec.rules.unwrappers();
        let class = match classify_with(&*error, Evidence::default(), unwrappers) {
            class if class.transient => class.unsent_if(false),
            _ => ErrorClass::transient(ErrorKind::ConnectionLost),
        };
        let answered = Self {
            upload: None,
            inner: None,
            ..*self
        };
        let mut found = answered.failure(Failure::new(error).classified(class));
        (found.status, found.is_unavailable) = (status, false);
        if found.inner.is_none() {
            self.inner_calls(None).add_attempts(&mut found);
        }
        found
    }

    /// Classifies a failure of [`Policy::run`](crate::Policy::run), whose user gives the `class`.
    pub(crate) fn operation(&self, mut failure: Failure, class: Class) -> Classification {
        let mut found = Classification::new(class);
        let error = failure.classify(Evidence::default(), &self.spec.rules);
        self.describe_error(&mut found, &failure, error);
        found.own_error = Some(error);
        let mut found = self.with_failure(found, failure, error);
        // An operation has no server of its own, so a shared pause is that of its inner calls.
        found.wait = found.inner_wait.map(Wait::AtLeast).or(found.wait);
        found
    }

    /// Completes the `result` of an attempt that was dropped while it ran.
    pub(crate) fn dropped(&self, result: &mut Classification) {
        if self.is(SendState::Held) {
            (result.delivery, result.own_error) = (Delivery::NotSent, None);
        } else if self.attempt.is_overdue && self.attempt.number == 1 {
            // An attempt that has hung and lost to its successor counts as the timeout that it was.
            (result.expired, result.is_unavailable) = (true, true);
        }
        let inner = self.inner_calls(None);
        inner.add_attempts(result);
        inner.keep_doubt(result);
    }

    /// Classifies a response by as much of its body as has been buffered.
    fn buffered(&self, response: &dyn Incoming) -> Classification {
        let (rules, may_fail_late) = (&self.spec.rules, self.spec.may_fail_late(response));
        let mut body = Body::default();
        let Some(buffer) = self.spec.buffer(response) else {
            if self.spec.lacks_body(response) {
                rules.telemetry().warnings.log_once(Mistake::NoBuffer);
                body.hides_result = may_fail_late && rules.traits.is_slow;
            }
            return self.response_with(response, body);
        };
        let has_failed_late = |bytes: &[u8], is_whole| {
            may_fail_late && (rules.api().has_failed_late)(bytes, is_whole)
        };
        let partial_body = match buffer.filled() {
            Filled::Whole(bytes) | Filled::Start(bytes) => {
                let is_error = response.status().is_success() && buffer.opens_with_error(&bytes);
                body.has_failed = is_error || has_failed_late(&bytes, true);
                body.bytes = Some(&bytes);
                return self.response_with(response, body);
            }
            Filled::AboveLimit => {
                body.has_failed = has_failed_late(&buffer.start(), false);
                return self.response_with(response, body);
            }
            Filled::Broken(partial_body) => partial_body,
        };
        // A write has been applied. If it cannot go again, its caller learns more from the head than from an error.
        if buffer.is_automatic
            && response.status().is_success()
            && !rules.is_repeatable()
            && !may_fail_late
        {
            return self.response(response);
        }
        // A failing status and its wait still decide, although the body is broken.
        if self.spec.protocol.is_failing_head(response) {
            let found = self.response(response);
            if found.class != Class::Success {
                return found;
            }
        }
        let mut found = self.broken_body(Some(response.status()), buffer.take_error());
        if forbids_retry(response.headers()) {
            (found.class, found.forbids_retry) = (Class::Permanent, true);
        }
        // Our timer ends the buffering with a plain timeout error.
        found.expired |= found.error == Some(ErrorKind::Timeout);
        found.failure = found
            .failure
            .map(|failure| failure.with_partial_body(partial_body));
        found
    }

    fn response_with(&self, response: &dyn Incoming, body: Body<'_>) -> Classification {
        let mut found = self.by_protocol(response, body.bytes, |found| {
            self.review(found, response, body);
            found.class != Class::Success
        });
        let carried = response.extensions().get();
        if self.inner.is_some() || carried.is_some() {
            self.inner_calls(carried).overrule(&mut found, None);
        }
        found
    }

    /// Applies the protocol's rules and then `review`, which says whether the response is a failure.
    /// Only a failure has a wait.
    fn by_protocol(
        &self,
        response: &dyn Incoming,
        body: Option<&[u8]>,
        review: impl FnOnce(&mut Classification) -> bool,
    ) -> Classification {
        let (status, headers) = (response.status(), response.headers());
        let wait = LazyCell::new(|| self.server_wait(status, headers, body));
        let mut found = self
            .spec
            .protocol
            .classify_response(status, headers, || *wait);
        found.wait = match review(&mut found) {
            true => found.wait.or_else(|| wait.map(Wait::AtLeast)),
            false => None,
        };
        found
    }

    /// Applies the rules that depend on the call, and then the user's.
    fn review(&self, found: &mut Classification, response: &dyn Incoming, body: Body<'_>) {
        let (rules, status, headers) = (&self.spec.rules, response.status(), response.headers());
        found.is_misdirected =
            status == StatusCode::MISDIRECTED_REQUEST && self.attempt.placement.is_some();
        let is_listed = rules.is_not_applied(status);
        let is_transient = is_listed || found.is_misdirected || rules.is_transient(status);
        found.is_key_in_use = self.is_key_in_use(found, headers);
        if is_transient || body.has_failed || found.is_key_in_use {
            found.class = transient_unless_refused(headers);
        }
        if (self.spec.head.method()).is_some_and(|it| rules.is_failing_redirect(it, status)) {
            found.class = Class::Permanent;
        }
        // RFC 9110, section 15.5.20, allows any method to be retried on another connection after a
        // 421. Like an error of the client, that is proof only if nothing follows redirects.
        let mut is_proven = is_listed || (found.is_misdirected && rules.trusts_unsent);
        if self.inner.is_some() && is_unauthenticated(status, headers) {
            is_proven |= self.is(SendState::Rejected) || self.is(SendState::Stale);
            if self.is(SendState::Stale) {
                found.class = Class::Transient;
            }
        }

        let grpc_code = found.grpc_code;
        let result = &AttemptResult {
            head: Some((status, headers)),
            body: body.bytes,
            ..self.attempt_result(grpc_code)
        };
        let by_user = rules.classify(result);
        match by_user.or_else(|| (rules.api().classify)(result, status, headers)) {
            Some(Class::NotApplied) => (found.class, is_proven) = (Class::Transient, true),
            Some(class) => found.class = class,
            None if body.hides_result => {
                (found.class, found.ends) = (Class::Permanent, Some(Outcome::InDoubt))
            }
            None => {}
        }
        let is_hopeless = by_user.is_none()
            && found.class == Class::Transient
            && is_hopeless_limit(
                result,
                rules.schedule().cost.map_or(1, u32::from),
                wall_clock,
            );
        if is_hopeless {
            // A fallback has a quota of its own.
            found.is_misdirected =
                self.attempt.placement.is_some() && (is_proven || self.may_move_on());
            found.class = Class::failure(found.is_misdirected);
        }
        found.forbids_retry = found.class != Class::Success && forbids_retry(headers);
        // After a redirect, the proof is about the last hop, and the first may have been applied.
        let is_own = |uri| self.has_new_url() || self.is_own(uri) && self.is_own_query(uri.query());
        if found.class != Class::Success && is_proven && response.final_uri().is_none_or(is_own) {
            found.delivery = Delivery::NotApplied;
        }
        if rules.is_paced() && found.class != Class::Success && !is_hopeless {
            let has_wait = || self.server_wait(status, headers, body.bytes).is_some();
            found.is_refusal =
                self.is_refusal(found, result) || by_user == Some(Class::NotApplied) && has_wait();
        }
    }

    /// Whether a failed response comes from a rate limit. No pace gets past one that is permanent.
    fn is_refusal(&self, found: &Classification, result: &AttemptResult<'_>) -> bool {
        let rules = &self.spec.rules;
        let is_limit = match found.status {
            Some(StatusCode::TOO_MANY_REQUESTS) => true,
            Some(status @ StatusCode::SERVICE_UNAVAILABLE) => rules.is_not_applied(status),
            _ => found.grpc_code == Some(code::RESOURCE_EXHAUSTED),
        };
        let by_preset = (rules.api().is_rate_limit)(result);
        by_preset.unwrap_or(is_limit && found.class == Class::Transient)
    }

    /// Whether this is a 409 with which the server says that it is still working on our key: for
    /// another attempt of this call, or if it asks for a wait, for an earlier call.
    fn is_key_in_use(&self, found: &Classification, headers: &HeaderMap) -> bool {
        let CallSpec { rules, head, .. } = self.spec;
        (found.status, found.grpc_code) == (Some(StatusCode::CONFLICT), None)
            && (self.other_may_have_applied || has_retry_after(headers))
            && head.idempotency_key(rules.idempotency()).is_some()
    }

    /// Whether a layer inside the attempt has left this note on its request.
    fn is(&self, send_state: SendState) -> bool {
        (self.inner.as_ref()).is_some_and(|notes| notes.send_state == Some(send_state))
    }

    fn has_new_url(&self) -> bool {
        self.inner.as_ref().is_some_and(|notes| notes.has_new_url)
    }

    /// Whether the request could be sent to another endpoint, whatever became of this attempt.
    fn may_move_on(&self) -> bool {
        self.attempt.placement.is_some() && self.spec.rules.is_repeatable()
    }

    /// Whether an error may come from some other request that the inner service has made.
    fn may_be_of_other_request(&self, failure: &Failure) -> bool {
        let unwrappers = self.spec.rules.unwrappers();
        match failure.source().and_then(|it| named_uri(it, unwrappers)) {
            // An inner layer may add to the query, as one that signs does.
            Some(uri) => !self.is_own(uri) && !self.has_new_url(),
            None => {
                (self.inner.as_ref()).is_some_and(|notes| notes.has_side_error)
                    || !self.inner_calls(None).is_certain
            }
        }
    }

    /// Whether `uri` has this attempt's origin, which is its endpoint or the logical one, and its path.
    fn is_own(&self, uri: UriText<'_>) -> bool {
        let asked = self.spec.head.uri();
        let endpoint = self.attempt.placement.as_ref();
        let is_at = |own: UriText<'_>| Key::of_uri(own) == Key::of_uri(uri);
        // Where the request names no origin, an inner layer has chosen it.
        let is_chosen_inside = endpoint.is_none() && asked.authority.is_empty();
        let is_at_endpoint =
            endpoint.is_some_and(|it| is_at(it.address().uri()) || is_at(it.logical().uri()));
        let [own_path, path] = [asked, uri].map(|it| it.path().trim_start_matches('/'));
        (is_chosen_inside || is_at(asked) || is_at_endpoint) && own_path == path
    }

    /// Whether this attempt was sent with this `query`.
    fn is_own_query(&self, query: &str) -> bool {
        let asked = self.spec.head.uri().query();
        let mut placement = self.attempt.placement.iter();
        let is_foreign = placement.any(|it| self.spec.scope.is_foreign(it.tier()));
        let sent = is_foreign.then(|| without_credentials(asked)).flatten();
        sent.as_deref().unwrap_or(asked) == query
    }

    /// Adds what an error says of itself, whoever has classified it.
    fn describe_error(&self, found: &mut Classification, failure: &Failure, class: ErrorClass) {
        (found.error, found.expired) = (Some(class.kind), class.expired);
        found.is_unavailable =
            class.transient && !class.guaranteed && class.kind != ErrorKind::Status;
        let asked = failure.find::<RetryAfter>(&self.spec.rules);
        found.wait = asked.map(|it| Wait::AtLeast(it.wait));
        if class.guaranteed {
            found.delivery = Delivery::NotSent;
        }
    }

    fn with_failure(
        &self,
        mut found: Classification,
        failure: Failure,
        class: ErrorClass,
    ) -> Classification {
        found.is_refusal = self.spec.rules.is_paced()
            && found.class == Class::Transient
            && (class.limited || found.wait.is_some());
        if class.kind == ErrorKind::RequestBody {
            // The report on a failed request body is that of some other call, such as a download.
            self.inner_calls(None).add_attempts(&mut found);
        } else {
            let carried = failure.find(&self.spec.rules).map(Error::report);
            self.inner_calls(carried).overrule(&mut found, Some(class));
        }
        found.failure = Some(failure);
        found
    }

    fn inner_calls<'r>(&'r self, carried: Option<&'r Report>) -> InnerCalls<'r> {
        let notes = self.inner.as_deref().map(Box::as_ref);
        InnerCalls::new(self.spec, notes, carried)
    }

    fn server_wait(
        &self,
        status: StatusCode,
        headers: &HeaderMap,
        body: Option<&[u8]>,
    ) -> Option<Duration> {
        let result = AttemptResult {
            head: Some((status, headers)),
            body,
            ..self.attempt_result(self.spec.protocol.failure_code(status, headers))
        };
        let parsed = self
            .spec
            .rules
            .parse_wait(&result, self.attempt.longest_wait);
        parsed
            .or_else(|| server_wait(status, headers, wall_clock()))
            .or_else(|| retry_delay(body.filter(|_| !status.is_success())?))
    }

    /// What the user's functions see of the request.
    fn attempt_result(&self, grpc_code: Option<u8>) -> AttemptResult<'_> {
        let head = &self.spec.head;
        let result =
            AttemptResult::of_request(self.attempt.number, head.method(), head.uri().path());
        AttemptResult {
            grpc_code,
            ..result
        }
    }
}

//! Where a gRPC call differs from an HTTP one.

use std::sync::Arc;
use std::time::Duration;

use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, StatusCode};

use crate::call::Classification;
use crate::classify::Wait;
#[allow(unused)]
use crate::classify::grpc::{code, retry_info, timeout};
use crate::policy::{MethodConfig, MethodPolicy, Settings};
use crate::types::{Class, ErrorClass, ErrorKind, Outcome, RequestHead};

const PREVIOUS_ATTEMPTS: HeaderName = HeaderName::from_static("grpc-previous-rpc-attempts");

pub(crate) struct GrpcCall {
    rule: Option<Arc<MethodConfig>>,
    has_timeout: bool,
    #[cfg(feature = "tonic-0_14")]
    pub(super) is_from_tonic: bool,
}

impl GrpcCall {
    /// The call and its timeout, if the request is gRPC. gRPC-Web, whose status is in the body, is not.
    #[inline]
    pub(crate) fn of(
        head: &RequestHead<'_>,
        settings: &Settings,
    ) -> Option<(Self, Option<Duration>)> {
        let (name, rest) = head
            .headers
            .get(CONTENT_TYPE)?
            .as_bytes()
            .split_at_checked(16)?;
        let is_grpc = name.eq_ignore_ascii_case(b"application/grpc")
            && matches!(rest, [] | [b'+' | b';' | b' ', ..]);
        is_grpc.then(|| Self::new(head, settings))
    }

    #[cold]
    fn new(head: &RequestHead<'_>, settings: &Settings) -> (Self, Option<Duration>) {
        let rule = settings
            .grpc
            .as_ref()
            .and_then(|rules| rules.for_path(head.path()));
        let configured = rule.as_ref().and_then(|rule| rule.timeout);
        let timeout = timeout::read(head.headers)
            .into_iter()
            .chain(configured)
            .min();
        let call = Self {
            rule,
            has_timeout: timeout.is_some(),
            #[cfg(feature = "tonic-0_14")]
            is_from_tonic: super::status::is_caller(head),
        };
        (call, timeout)
    }

    pub(crate) fn plan(&self) -> Option<&MethodPolicy> {
        self.rule.as_ref()?.plan.as_ref()
    }

    /// Writes the headers that differ from attempt to attempt.
    pub(crate) fn stamp(&self, headers: &mut HeaderMap, number: u32, left: Option<Duration>) {
        if let Some(left) = left.filter(|_| self.has_timeout) {
            timeout::write(headers, left);
        }
        if number > 1 {
            // A full map is no reason to fail the call.
            let _ = headers.try_insert(PREVIOUS_ATTEMPTS, (number - 1).into());
        }
    }

    pub(crate) fn judge_response(
        &self,
        verdict: &mut Classification,
        status: StatusCode,
        headers: &HeaderMap,
        http_wait: impl FnOnce() -> Option<Duration>,
    ) {
        let code = code::of_response(status, headers);
        if code == code::OK {
            return;
        }
        verdict.wait = retry_info::wait(headers).or_else(|| http_wait().map(Wait::AtLeast));
        // Without a wait, RESOURCE_EXHAUSTED may as well mean that the message is too large.
        let may_pass = code == code::UNAVAILABLE
            || (code == code::RESOURCE_EXHAUSTED && verdict.wait.is_some());
        self.judge(verdict, code, may_pass);
    }

    pub(crate) fn judge_error(&self, verdict: &mut Classification, class: ErrorClass) {
        let Some(code) = code::of_error(class) else {
            return;
        };
        verdict.record.grpc_code = Some(code);
        // No config makes a bad certificate worth a retry, or a failed connect not worth one.
        let never_connected = class.unsent && class.kind != ErrorKind::Refused;
        if class.transient && !never_connected {
            let is_transport = [
                code::UNAVAILABLE,
                code::DEADLINE_EXCEEDED,
                code::CANCELLED,
                code::INTERNAL,
            ];
            self.judge(verdict, code, is_transport.contains(&code));
        }
    }

    /// A config's list of codes replaces our own opinion, and is its owner's permission too.
    fn judge(&self, verdict: &mut Classification, code: u8, may_pass: bool) {
        let is_listed = self.plan().map(|plan| plan.codes.contains(&code));
        verdict.record.grpc_code = Some(code);
        verdict.class = Class::failure(is_listed.unwrap_or(may_pass));
        verdict.permitted = is_listed == Some(true);
    }
}

/// At the deadline, a server cancels and a channel times out. Whoever is first, time has run out.
pub(crate) fn blame_deadline(verdict: &mut Classification) {
    let is_cut = matches!(
        verdict.record.grpc_code,
        Some(code::CANCELLED | code::DEADLINE_EXCEEDED)
    );
    if verdict.class != Class::Success && (is_cut || verdict.record.error.is_some()) {
        verdict.record.grpc_code = Some(code::DEADLINE_EXCEEDED);
        verdict.ends = Some(Outcome::DeadlineExceeded);
    }
}

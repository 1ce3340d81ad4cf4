//! The rules of gRFC A6.
//!
//! Retries carry `grpc-previous-rpc-attempts`. If the server sends `grpc-retry-pushback-ms`, the layer
//! waits exactly that long and restarts the backoff. If that header is negative, unreadable or repeated,
//! there is no retry. Without it, `google.rpc.RetryInfo` acts as `Retry-After` does.
//!
//! A `grpc-timeout` that is less than a millisecond too long is left as it is.

use std::time::Duration;

use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

use crate::call::Classification;
use crate::classify::grpc::{code, retry_info, timeout};
use crate::classify::{Safety, Wait};
use crate::policy::{Hedge, Rules};
use crate::rt::{Instant, after, earlier};
use crate::types::{Class, Error, ErrorClass, ErrorKind, Outcome, RequestHead, set_header};

static PREVIOUS_ATTEMPTS: HeaderName = HeaderName::from_static("grpc-previous-rpc-attempts");

/// What a gRPC call needs beyond its rules.
pub(crate) struct Grpc {
    /// The codes that the service config lists, if it has a policy for this method.
    listed: Option<code::CodeSet>,
    /// Whether the config's list permits a retry. The caller's `NotIdempotent` outranks it.
    is_list_permission: bool,
    is_paced: bool,
    /// The request's own `grpc-timeout`.
    stated: Option<timeout::Stated>,
    pub(super) framing: Framing,
    pub(super) takes_single_message: bool,
    #[cfg(feature = "tonic-0_14")]
    pub(super) is_from_tonic: bool,
}

/// How the status of a response with messages is sent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Framing {
    /// In HTTP trailers.
    Native,
    /// In the body, as gRPC-Web does. A status in the headers is the same in both.
    Web,
}

impl Framing {
    /// `None` if the request is not gRPC.
    pub(crate) fn of(headers: &HeaderMap) -> Option<Self> {
        // Comparing the names of a usual request costs less than hashing one.
        let content_type = headers.get(headers.keys().find(|it| *it == CONTENT_TYPE)?)?;
        let (name, rest) = content_type.as_bytes().split_at_checked(16)?;
        if !name.eq_ignore_ascii_case(b"application/grpc") {
            return None;
        }
        let suffix = rest.split(|byte| b"+; ".contains(byte)).next()?;
        match &*suffix.to_ascii_lowercase() {
            b"" => Some(Self::Native),
            b"-web" | b"-web-text" => Some(Self::Web),
            _ => None,
        }
    }
}

/// A negative pushback means "do not retry".
pub(super) const NO_RETRY: (HeaderName, HeaderValue) =
    (retry_info::PUSHBACK, HeaderValue::from_static("-1"));

impl Grpc {
    pub(super) fn new(
        framing: Framing,
        head: &RequestHead<'_>,
        rules: &mut Rules,
        now: Instant,
    ) -> Self {
        // gRPC has no redirects, so the error of the last hop is the error of the only one. But
        // gRPC-Web goes over any HTTP client.
        if framing == Framing::Native {
            (rules.trusts_unsent, rules.needs_own_client) = (true, false);
        }
        // A stream may rightly wait long for its headers.
        rules.has_default_timeouts = false;

        let kind = rules.grpc_method_kind(head);
        if rules.safety != Safety::Forbidden {
            if kind.has_no_side_effects {
                (rules.safety, rules.is_read) = (Safety::Hedgeable, true);
            } else if kind.is_idempotent {
                rules.safety = rules.safety.max(Safety::Repeatable);
            }
        }

        let config = rules.grpc_method(head);
        let policy = config.as_ref().and_then(|config| config.policy.as_ref());
        let is_list_permission = rules.safety != Safety::Forbidden;
        if let Some(policy) = policy {
            let schedule = rules.schedule_mut();
            schedule.set_max_attempts(policy.max_attempts);
            if let Some(backoff) = &policy.backoff {
                schedule.backoff = backoff.clone();
            }
            // In a hedging policy, a non-fatal code sends the next copy at once.
            schedule.skips_backoff = policy.backoff.is_none();
            schedule.hedge = policy.hedging_delay.map(Hedge::After);
            rules.is_hedging_permitted = is_list_permission && policy.hedging_delay.is_some();
        }
        rules.reconnects = config.as_ref().is_some_and(|config| config.wait_for_ready);
        let configured = config.as_ref().and_then(|config| config.timeout);
        let stated = timeout::Stated::of(head.headers);
        if let Some(timeout) = earlier(stated.map(timeout::Stated::span), configured) {
            rules.add_deadline(after(now, timeout));
        }
        Self {
            listed: policy.map(|policy| policy.codes),
            is_list_permission,
            is_paced: rules.is_paced(),
            stated,
            framing,
            takes_single_message: kind.takes_single_message,
            #[cfg(feature = "tonic-0_14")]
            is_from_tonic: super::tonic::is_caller(head),
        }
    }

    pub(super) fn classify_response(
        &self,
        status: StatusCode,
        headers: &HeaderMap,
        http_wait: impl FnOnce() -> Option<Duration>,
    ) -> Classification {
        let Some(code) = failure_code(status, headers) else {
            return Classification::new(Class::Success);
        };
        let wait = retry_info::wait(headers).or_else(|| http_wait().map(Wait::AtLeast));
        // Without a wait, RESOURCE_EXHAUSTED may as well mean that the message is too large.
        // With pacing, the user expects a quota.
        let is_quota = code == code::RESOURCE_EXHAUSTED && (wait.is_some() || self.is_paced);
        let is_transient = code == code::UNAVAILABLE || is_quota;
        // An HTTP 429 maps to UNAVAILABLE too, but it comes from a server that is up.
        let is_unavailable = code == code::UNAVAILABLE && status != StatusCode::TOO_MANY_REQUESTS;
        Classification {
            wait,
            is_unavailable,
            ..self.classify_code(code, is_transient)
        }
    }

    pub(super) fn classify_error(&self, class: ErrorClass) -> Classification {
        let grpc_code = code::of_error(class);
        let never_left = class.guaranteed || (class.unsent && class.kind != ErrorKind::Refused);
        match grpc_code {
            Some(code) if class.transient && !never_left => {
                use code::{CANCELLED, DEADLINE_EXCEEDED, INTERNAL, UNAVAILABLE};
                let is_transport = [UNAVAILABLE, DEADLINE_EXCEEDED, CANCELLED, INTERNAL];
                self.classify_code(code, is_transport.contains(&code))
            }
            // No config makes a bad certificate worth a retry, or a failed connect not worth one.
            _ => Classification {
                grpc_code,
                ..Classification::new(Class::failure(class.transient))
            },
        }
    }

    pub(super) fn write_headers(
        &self,
        headers: &mut HeaderMap,
        previous_attempts: u32,
        limit: Option<Duration>,
    ) {
        if let Some(limit) = limit {
            timeout::write(headers, self.stated, limit);
        }
        if previous_attempts > 0 {
            set_header(headers, &PREVIOUS_ATTEMPTS, previous_attempts.into());
        }
    }

    pub(super) fn has_policy(&self) -> bool {
        self.listed.is_some()
    }

    /// `None` if no policy of the service config covers the method.
    pub(super) fn is_listed(&self, code: u8) -> Option<bool> {
        self.listed.map(|codes| codes.contains(code))
    }

    /// A config's list of codes replaces our own opinion, and is its owner's permission too.
    fn classify_code(&self, code: u8, is_transient: bool) -> Classification {
        let is_listed = self.is_listed(code);
        Classification {
            grpc_code: Some(code),
            permitted: is_listed == Some(true) && self.is_list_permission,
            ..Classification::new(Class::failure(is_listed.unwrap_or(is_transient)))
        }
    }
}

/// The headers with which a proxy answers a call that has timed out. A 504 would mean UNAVAILABLE.
pub(super) fn timeout_status(
    framing: Framing,
    error: &Error,
) -> Option<Vec<(HeaderName, HeaderValue)>> {
    let last_code = error.report().last_result().and_then(|last| last.grpc_code);
    let is_late = error.kind() == Some(ErrorKind::Timeout)
        && error.report().outcome == Outcome::DeadlineExceeded;
    let content_type = match framing {
        Framing::Native => "application/grpc",
        Framing::Web => "application/grpc-web",
    };
    (is_late || last_code == Some(code::DEADLINE_EXCEEDED)).then(|| {
        vec![
            (CONTENT_TYPE, HeaderValue::from_static(content_type)),
            (code::STATUS, u16::from(code::DEADLINE_EXCEEDED).into()),
        ]
    })
}

pub(super) fn failure_code(status: StatusCode, headers: &HeaderMap) -> Option<u8> {
    Some(code::of_response(status, headers)).filter(|code| *code != code::OK)
}

/// At the deadline, a server cancels and a channel times out. Whoever is first, time has run out.
///
/// Returns whether `failure` is one of those, and then corrects its code.
pub(super) fn blame_deadline(failure: &mut Classification) -> bool {
    let is_caused = match failure.grpc_code {
        Some(code::CANCELLED | code::DEADLINE_EXCEEDED) => true,
        code => code.is_some() && failure.error.is_some(),
    };
    if is_caused {
        failure.grpc_code = Some(code::DEADLINE_EXCEEDED);
    }
    is_caused
}

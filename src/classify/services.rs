//! What the answers of some well-known services mean, beyond their status.
//!
//! The manual's page on presets names the source of each rule.

use std::time::{Duration, SystemTime};

use http::header::UPGRADE;
use http::{HeaderMap, Method, StatusCode};

use super::{has_retry_after, s3, server_wait, transient_unless_refused};
use crate::types::{AttemptResult, Class, RequestHead};

/// The error codes of S3 that are transient whatever the status, besides those of throttling.
const S3_TRANSIENT: [&str; 4] = [
    "InternalError",
    "PriorRequestNotComplete",
    "RequestTimeout",
    "ServiceUnavailable",
];
/// An error document is short, so no more of a body than this is searched.
const SEARCHED: usize = 16 << 10;

/// A service with rules of its own. None of them makes a request safe to repeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum KnownService {
    Envoy,
    GitHub,
    Stripe,
    /// Anthropic's rules are the same.
    OpenAi,
    S3,
    Kubernetes,
}

impl KnownService {
    /// Whether the request must not be repeated, whatever its method and its key.
    pub(crate) fn forbids_repeating(self, head: &RequestHead<'_>) -> bool {
        let mut segments = head.path().split('/').filter(|segment| !segment.is_empty());
        match self {
            // OAuth takes no key, and a second use of a code revokes the connection.
            Self::Stripe => head.method == Method::POST && segments.any(|name| name == "oauth"),
            // These are GETs, but they run a command or open a session in the pod.
            Self::Kubernetes => {
                let [action, _, kind] = [(); 3].map(|()| segments.next_back());
                let is_session = matches!(action, Some("exec" | "attach" | "portforward"));
                (kind == Some("pods") && is_session) || head.headers.contains_key(UPGRADE)
            }
            _ => false,
        }
    }

    /// Whether only its body shows if a 200 to this request is a success.
    pub(crate) fn may_fail_late(self, head: &RequestHead<'_>) -> bool {
        self == Self::S3 && s3::may_fail_late(head)
    }

    /// The class of a response. `None` leaves it to the general rules.
    pub(crate) fn classify(self, result: &AttemptResult<'_>) -> Option<Class> {
        let (status, headers) = result.head?;
        let transient_if = |holds: bool| holds.then(|| transient_unless_refused(headers));
        let is_conflict_or_fault = status == StatusCode::CONFLICT || status.is_server_error();
        match self {
            Self::Envoy => {
                let has_failed = status.as_u16() >= 400 || result.grpc_code.is_some();
                let is_shed = ["x-envoy-overloaded", "x-envoy-ratelimited"]
                    .iter()
                    .any(|name| headers.contains_key(*name));
                (has_failed && is_shed).then_some(Class::Permanent)
            }
            Self::GitHub => transient_if(is_github_limit(result)),
            // Each retry would get the same saved answer.
            Self::Stripe
                if status.is_server_error() && is(headers, "idempotent-replayed", "true") =>
            {
                (!is(headers, "stripe-should-retry", "true")).then_some(Class::Permanent)
            }
            Self::OpenAi
                if status == StatusCode::TOO_MANY_REQUESTS
                    && mentions(result, "insufficient_quota") =>
            {
                (!is(headers, "x-should-retry", "true")).then_some(Class::Permanent)
            }
            Self::Stripe | Self::OpenAi => transient_if(is_conflict_or_fault),
            Self::S3 => match s3_error_code(result)? {
                code if S3_TRANSIENT.contains(&code) || is_s3_throttling(code) => {
                    transient_if(true)
                }
                _ => status.is_success().then_some(Class::Permanent),
            },
            Self::Kubernetes => transient_if(status.is_server_error() && has_retry_after(headers)),
        }
    }

    /// Whether a response is the refusal of a rate limit. `None` leaves it to the general rules.
    pub(crate) fn is_rate_limit(self, result: &AttemptResult<'_>) -> Option<bool> {
        match self {
            Self::Envoy => result
                .head?
                .1
                .contains_key("x-envoy-ratelimited")
                .then_some(true),
            Self::GitHub => is_github_limit(result).then_some(true),
            // Another request has the object, which no pace would change.
            Self::Stripe => mentions(result, "lock_timeout").then_some(false),
            Self::S3 => s3_error_code(result).map(is_s3_throttling),
            Self::OpenAi | Self::Kubernetes => None,
        }
    }

    /// What picks the quota of a request, besides its credentials.
    pub(crate) fn quota_of<'a>(self, head: &RequestHead<'a>) -> [Option<&'a [u8]>; 2] {
        let header = |name| Some(head.headers.get(name)?.as_bytes());
        match self {
            Self::GitHub => [Some(github_resource(head.path()).as_bytes()), None],
            Self::OpenAi => ["openai-organization", "openai-project"].map(header),
            Self::Stripe => ["stripe-account", "stripe-context"].map(header),
            _ => [None; 2],
        }
    }

    /// The wait after a failure. `None` leaves it to the general rules.
    pub(crate) fn wait(self, result: &AttemptResult<'_>, now: SystemTime) -> Option<Duration> {
        let (status, headers) = result.head?;
        if self != Self::GitHub || !is_github_limit(result) {
            return None;
        }
        let is_named = has_retry_after(headers) || is(headers, "x-ratelimit-remaining", "0");
        // A secondary limit without a wait needs a minute, and more each time.
        let unnamed = Duration::from_secs(60 << result.number.saturating_sub(1).min(10));
        server_wait(status, headers, now)
            .filter(|_| is_named)
            .or(Some(unnamed))
    }
}

fn is_github_limit(result: &AttemptResult<'_>) -> bool {
    match result.head {
        Some((StatusCode::FORBIDDEN, headers)) => {
            has_retry_after(headers)
                || is(headers, "x-ratelimit-remaining", "0")
                || mentions(result, "secondary rate limit")
                || mentions(result, "abuse detection")
        }
        _ => result.status() == Some(StatusCode::TOO_MANY_REQUESTS),
    }
}

/// GitHub's name for the quota of a path. Enterprise Server has its API under `/api/v3`.
fn github_resource(path: &str) -> &'static str {
    let segments = path.split('/');
    let mut segments = segments.skip_while(|name| matches!(*name, "" | "api" | "v3"));
    match (segments.next(), segments.next()) {
        (Some("search"), Some("code")) => "code_search",
        (Some("search"), _) => "search",
        (Some("graphql"), _) => "graphql",
        _ => "core",
    }
}

fn is_s3_throttling(code: &str) -> bool {
    code == "SlowDown" || code.starts_with("Throttl")
}

/// The code in an error document.
fn s3_error_code<'a>(result: &AttemptResult<'a>) -> Option<&'a str> {
    let may_be_error = result.status()?.as_u16() >= 400 || s3::is_write(result.method?);
    s3::error_code(result.body.filter(|_| may_be_error)?)
}

fn is(headers: &HeaderMap, name: &str, value: &str) -> bool {
    headers.get(name).is_some_and(|found| {
        found
            .as_bytes()
            .trim_ascii()
            .eq_ignore_ascii_case(value.as_bytes())
    })
}

fn mentions(result: &AttemptResult<'_>, words: &str) -> bool {
    searched(result.body.unwrap_or_default())
        .to_ascii_lowercase()
        .contains(words)
}

fn searched(body: &[u8]) -> &str {
    let mut chunks = body[..body.len().min(SEARCHED)].utf8_chunks();
    chunks.next().map_or("", |chunk| chunk.valid())
}

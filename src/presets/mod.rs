//! What the answers of some well-known services mean, beyond their status.
//!
//! The manual's page on presets names the source of each rule.

mod github;
mod s3;

use std::time::{Duration, SystemTime};

use http::header::UPGRADE;
use http::{HeaderMap, Method, StatusCode};

use crate::classify::{
    Count, forbids_retry, has_retry_after, quotas, server_wait, transient_unless_refused,
};
use crate::types::{AttemptResult, Class, RequestHead};

/// The error codes of S3 that are transient whatever the status, besides those of throttling.
const S3_TRANSIENT: [&str; 5] = [
    "ConditionalRequestConflict",
    "InternalError",
    "PriorRequestNotComplete",
    "RequestTimeout",
    "ServiceUnavailable",
];
/// An error document is short, so no more of a body than this is searched.
const SEARCHED: usize = 16 << 10;

/// A service with rules of its own.
///
/// A response counts as not applied only if it is a refusal before any work, and the service's own
/// SDK sends the request again after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum KnownService {
    Envoy,
    GitHub,
    Stripe,
    OpenAi,
    Anthropic,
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
        match self {
            Self::GitHub => github::is_graphql(Some(head.method), head.path()),
            Self::S3 => s3::may_fail_late(head),
            _ => false,
        }
    }

    /// Whether the `body` of such a 200 is no result. Unless it `is_whole`, it is only the start.
    pub(crate) fn has_failed_late(self, body: &[u8], is_whole: bool) -> bool {
        self == Self::S3 && s3::has_failed_late(body, is_whole)
    }

    /// Whether only its body shows what a failure with this `status` means.
    pub(crate) fn reads_failure(self, status: StatusCode) -> bool {
        match self {
            Self::GitHub => status == StatusCode::FORBIDDEN,
            Self::OpenAi => status == StatusCode::TOO_MANY_REQUESTS,
            Self::S3 => matches!(status, StatusCode::BAD_REQUEST | StatusCode::CONFLICT),
            _ => false,
        }
    }

    /// Whether the server may rightly work on this request for minutes.
    pub(crate) fn is_slow(self, head: &RequestHead<'_>) -> bool {
        self == Self::S3 && s3::is_slow(head)
    }

    /// Whether the request takes a key although its method is idempotent.
    pub(crate) fn wants_key(self, head: &RequestHead<'_>) -> bool {
        self == Self::Stripe && head.method == Method::DELETE && head.path().starts_with("/v2/")
    }

    /// Whether some of its responses prove that a request was not applied.
    pub(crate) fn has_refusals(self) -> bool {
        self == Self::GitHub || self.is_llm()
    }

    pub(crate) fn is_llm(self) -> bool {
        matches!(self, Self::OpenAi | Self::Anthropic)
    }

    /// Whether any of its rules is about a 2xx that is not a gRPC failure.
    pub(crate) fn reviews_successes(self) -> bool {
        matches!(self, Self::GitHub | Self::S3)
    }

    /// The class of a response. `None` leaves it to the general rules.
    pub(crate) fn classify(self, result: &AttemptResult<'_>) -> Option<Class> {
        let (status, headers) = result.head?;
        let transient_if = |holds: bool| holds.then(|| transient_unless_refused(headers));
        let refusal = || match forbids_retry(headers) {
            true => Class::Permanent,
            false => Class::NotApplied,
        };
        let is_conflict_or_fault = status == StatusCode::CONFLICT || status.is_server_error();
        match self {
            Self::Envoy => {
                let has_failed = status.as_u16() >= 400 || result.grpc_code.is_some();
                let is_shed = ["x-envoy-overloaded", "x-envoy-ratelimited"]
                    .iter()
                    .any(|name| headers.contains_key(*name));
                (has_failed && is_shed).then_some(Class::Permanent)
            }
            Self::GitHub => github::is_limit(result).then(refusal),
            // Each retry would get the same saved answer.
            Self::Stripe
                if status.is_server_error() && is(headers, "idempotent-replayed", "true") =>
            {
                (!is(headers, "stripe-should-retry", "true")).then_some(Class::Permanent)
            }
            Self::OpenAi | Self::Anthropic
                if status == StatusCode::TOO_MANY_REQUESTS
                    && mentions(result, "insufficient_quota") =>
            {
                (!is(headers, "x-should-retry", "true")).then_some(Class::Permanent)
            }
            Self::OpenAi | Self::Anthropic if status == StatusCode::TOO_MANY_REQUESTS => {
                Some(refusal())
            }
            Self::Anthropic if status.as_u16() == 529 => Some(refusal()),
            Self::Stripe | Self::OpenAi | Self::Anthropic => transient_if(is_conflict_or_fault),
            // The bucket is in another region, and the signature is not valid there.
            Self::S3 if matches!(status.as_u16(), 301 | 307 | 308) => Some(Class::Permanent),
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
            Self::GitHub => github::is_limit(result).then_some(true),
            // Another request has the object, which no pace would change.
            Self::Stripe => mentions(result, "lock_timeout").then_some(false),
            Self::S3 => s3_error_code(result).map(is_s3_throttling),
            Self::OpenAi | Self::Anthropic | Self::Kubernetes => None,
        }
    }

    /// What picks the quota of a request, besides its credentials.
    pub(crate) fn quota_of<'a>(self, head: &RequestHead<'a>) -> [Option<&'a [u8]>; 2] {
        let header = |name| Some(head.headers.get(name)?.as_bytes());
        match self {
            Self::GitHub => [Some(github::resource(head.path()).as_bytes()), None],
            Self::OpenAi => ["openai-organization", "openai-project"].map(header),
            Self::Stripe => ["stripe-account", "stripe-context"].map(header),
            _ => [None; 2],
        }
    }

    /// The wait after a failure, in a call whose `longest_wait` so far was this. `None` leaves it to
    /// the general rules.
    pub(crate) fn wait(
        self,
        result: &AttemptResult<'_>,
        longest_wait: Duration,
        now: SystemTime,
    ) -> Option<Duration> {
        let (status, headers) = result.head?;
        match self {
            Self::GitHub => github::wait(result, longest_wait, now),
            Self::OpenAi | Self::Anthropic if status == StatusCode::TOO_MANY_REQUESTS => {
                server_wait(status, headers, now).or_else(|| bucket_wait(headers, now))
            }
            _ => None,
        }
    }
}

/// The wait after a 429 of an LLM API. If requests remain, the call has needed more tokens than remain.
fn bucket_wait(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let counts = quotas(headers, || now)?.counts;
    let longest = |picks: fn(&Count) -> bool| {
        counts
            .iter()
            .filter(|it| picks(it))
            .filter_map(|it| it.reset)
            .max()
    };
    longest(|count| count.remaining == 0).or_else(|| longest(|count| count.is_of_tokens))
}

fn is_s3_throttling(code: &str) -> bool {
    code == "SlowDown" || code.starts_with("Throttl")
}

/// The code in an error document.
fn s3_error_code<'a>(result: &AttemptResult<'a>) -> Option<&'a str> {
    let may_be_error = result.status()?.as_u16() >= 400 || s3::is_write(result.method?);
    s3::error_code(result.body.filter(|_| may_be_error)?)
}

pub(super) fn is(headers: &HeaderMap, name: &str, value: &str) -> bool {
    headers.get(name).is_some_and(|found| {
        found
            .as_bytes()
            .trim_ascii()
            .eq_ignore_ascii_case(value.as_bytes())
    })
}

pub(super) fn mentions(result: &AttemptResult<'_>, words: &str) -> bool {
    searched(result.body.unwrap_or_default())
        .to_ascii_lowercase()
        .contains(words)
}

fn searched(body: &[u8]) -> &str {
    let mut chunks = body[..body.len().min(SEARCHED)].utf8_chunks();
    chunks.next().map_or("", |chunk| chunk.valid())
}

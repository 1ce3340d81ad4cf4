//! The wait that a server names in its headers. A value that cannot be read whole counts as absent.
//!
//! The first of these sources that can be read counts:
//!
//! | Source | Read as |
//! |---|---|
//! | `Policy::wait_parser` | your own functions, in order |
//! | `retry-after-ms`, `x-ms-retry-after-ms`, `x-amz-retry-after` | milliseconds |
//! | `Retry-After` | see below |
//! | `RateLimit` | the IETF's structured field, with `r` and `t` or with `a` and `w` |
//! | `RateLimit-Reset`, `X-RateLimit-Reset-After`, `X-RateLimit-Reset`, `X-Rate-Limit-Reset` | seconds, Unix seconds or Unix milliseconds |
//! | `x-ratelimit-reset-{requests,tokens,project-tokens}`, `x-rate-limit-reset-tokens` | a duration; the longest of them |
//! | Google's `RetryInfo` in a JSON body that is buffered | its `retryDelay` |
//!
//! The three rows before the last tell when a quota is restored. They count as a wait only if the quota is
//! spent, or on a 429 that does not say what remains.

mod date;
mod header;
mod number;
mod quota;
mod rate_limit;

use std::time::{Duration, SystemTime};

use http::header::RETRY_AFTER;
use http::{HeaderMap, HeaderName, StatusCode};

use self::header::{Clock, members, name};
pub(crate) use self::number::{MILLISECOND, SECOND, decimal};
pub(crate) use self::quota::{Count, MAX_QUOTAS, Quotas, quotas};
use self::quota::{OPENAI, Spelling, WINDOWS, may_state_limit};

/// When the server wants the next attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wait {
    AtLeast(Duration),
    /// gRPC's pushback, which replaces the backoff and restarts it.
    Exactly(Duration),
    Never,
}

/// These name a wait in milliseconds: OpenAI's and Azure's, Azure's, and that of AWS.
static MILLISECOND_HEADERS: [HeaderName; 3] = [
    name("retry-after-ms"),
    name("x-ms-retry-after-ms"),
    name("x-amz-retry-after"),
];

/// The wait in a failed response, from the header of highest rank that has one.
pub(crate) fn server_wait(
    status: StatusCode,
    headers: &HeaderMap,
    local: SystemTime,
) -> Option<Duration> {
    if !may_state_limit(headers) {
        return None;
    }
    let clock = Clock::new(headers, local);
    let is_limited = status == StatusCode::TOO_MANY_REQUESTS;
    let quota = |spelling: &Spelling| {
        let resets =
            members(headers, spelling.reset(headers)).filter_map(|value| clock.reset(value));
        let counts = members(headers, &spelling.remaining).filter_map(is_spent);
        Quota {
            reset: resets.max(),
            is_spent: counts.max(),
        }
    };
    let from_resets = |group: &[_]| Quota::wait(group.iter().map(quota), is_limited);
    let structured = rate_limit::items(headers).map(|item| Quota {
        reset: item.reset,
        is_spent: item.remaining.map(|count| count <= 0),
    });
    retry_after(headers, clock)
        .or_else(|| Quota::wait(structured, is_limited))
        .or_else(|| WINDOWS.chunks(1).find_map(from_resets))
        .or_else(|| from_resets(&OPENAI))
}

/// Whether the response has a `Retry-After` that can be read, or one of its variants.
pub(crate) fn has_retry_after(headers: &HeaderMap) -> bool {
    retry_after(headers, Clock::EPOCH).is_some()
}

/// The time that a caller has left, by a header that holds milliseconds.
pub(crate) fn time_left(headers: &HeaderMap, name: &HeaderName) -> Option<Duration> {
    // Envoy writes 0 for a route without a timeout.
    let is_limit = |left: &Duration| !(left.is_zero() && name.as_str().starts_with("x-envoy-"));
    milliseconds(headers, name).filter(is_limit).min()
}

/// The values of a header that holds milliseconds.
fn milliseconds<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = Duration> + use<'a> {
    members(headers, name).filter_map(|value| decimal(value, MILLISECOND))
}

fn retry_after(headers: &HeaderMap, clock: Clock) -> Option<Duration> {
    let millis = |name| milliseconds(headers, name).max();
    let standard = members(headers, &RETRY_AFTER).filter_map(|value| clock.retry_after(value));
    (MILLISECOND_HEADERS.iter().find_map(millis)).or_else(|| standard.max())
}

/// Whether less than one request remains. Some servers count on below zero.
fn is_spent(remaining: &str) -> Option<bool> {
    let count = decimal(remaining.strip_prefix('-').unwrap_or(remaining), SECOND)?;
    Some(remaining.starts_with('-') || count.as_secs() == 0)
}

/// What a response says of one quota.
#[derive(Clone, Copy)]
struct Quota {
    reset: Option<Duration>,
    is_spent: Option<bool>,
}

impl Quota {
    /// A reset is a wait only if its quota is spent, or on a 429 that does not say what remains.
    fn wait(quotas: impl Iterator<Item = Self>, is_limited: bool) -> Option<Duration> {
        let (mut spent, mut any, mut says_what_remains) = (None, None, false);
        for Self { reset, is_spent } in quotas {
            spent = spent.max(reset.filter(|_| is_spent == Some(true)));
            any = any.max(reset);
            says_what_remains |= is_spent.is_some();
        }
        if is_limited && !says_what_remains {
            any
        } else {
            spent
        }
    }
}

#[cfg(test)]
mod tests;

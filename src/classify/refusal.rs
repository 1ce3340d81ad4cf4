//! What a 429 shows besides a wait in its headers: that no wait cures it, or a wait in its body.
//!
//! Each service has its own shape of JSON, and gateways wrap one in another, so a body is searched as text.
//!
//! | The body says | For example |
//! |---|---|
//! | that the request is larger than the whole quota | OpenAI's "Request too large" |
//! | that there is no credit left | OpenAI's `insufficient_quota`, Anthropic's spend limit |
//! | that a daily or monthly cap is reached, and no header says until when | "daily limit", "per month", Google's `PerDay` quotas |
//!
//! A text that names a short period too, such as "5 per minute and 500 per day", is an ordinary rate limit.
//! No body is needed if the call's cost is above a quota of tokens that is full, and there is no
//! `Retry-After`. A classifier or `x-should-retry: true` overrules all this.

use std::time::{Duration, SystemTime};

use http::StatusCode;

use super::response::should_retry;
use super::wait::{Count, SECOND, decimal, has_retry_after, quotas, server_wait};
use crate::types::AttemptResult;

/// An error document is short, so no more of a body than this is searched.
const SEARCHED: usize = 16 << 10;

/// No wait helps after these, even if the response names one.
const HOPELESS: [&str; 4] = [
    // OpenAI: there is no credit left, or the request needs more than the whole quota.
    "insufficient_quota",
    "request too large",
    // Anthropic's spend limit.
    "enforced_spend_limit_reached",
    "you will regain access on",
];

/// Part of Google's name for a daily quota. The delay that comes with it does not reach the reset.
const GOOGLE_DAILY: &str = "perday";

const LONG_PERIODS: [&str; 12] = [
    "per day",
    "per 1 day",
    "per-day",
    "daily limit",
    "daily quota",
    "daily rate limit",
    "per month",
    "per-month",
    "monthly limit",
    "monthly quota",
    "monthly api usage",
    "monthly usage limit",
];

/// A text that has one of these too may list all limits, and not just the one that was reached.
const SHORT_PERIODS: [&str; 5] = ["second", "minute", "per sec", "per min", "hour"];

/// The start of an error's `body`, in lower case.
pub(crate) fn searchable(body: &[u8]) -> String {
    String::from_utf8_lossy(&body[..body.len().min(SEARCHED)]).to_ascii_lowercase()
}

/// Whether a response is a 429 which shows that it is of no use to ask again soon, for a request of this `cost`.
pub(crate) fn is_hopeless_limit(
    result: &AttemptResult<'_>,
    cost: u32,
    now: fn() -> SystemTime,
) -> bool {
    let Some((status @ StatusCode::TOO_MANY_REQUESTS, headers)) = result.head else {
        return false;
    };
    let has_wait = || server_wait(status, headers, now()).is_some();
    let by_counts = || quotas(headers, now).is_some_and(|it| is_above_quota(&it.counts, cost));
    should_retry(headers) != Some(true)
        && (result.body.is_some_and(|body| is_hopeless(body, has_wait))
            || !has_retry_after(headers) && by_counts())
}

/// Whether each quota that has too little for this `cost` is full, so that there is nothing to wait for.
fn is_above_quota(counts: &[Count], cost: u32) -> bool {
    let is_short = |it: &&Count| it.remaining < if it.is_of_tokens { cost.into() } else { 1 };
    let mut short = counts.iter().filter(is_short).peekable();
    short.peek().is_some() && short.all(|it| it.size == Some(it.remaining))
}

/// A daily or monthly cap that `has_wait` is not hopeless, since the wait says when it ends.
fn is_hopeless(body: &[u8], has_wait: impl FnOnce() -> bool) -> bool {
    let text = searchable(body);
    let has_any = |phrases: &[&str]| phrases.iter().any(|it| text.contains(it));
    let is_cap = text.contains(GOOGLE_DAILY) || has_any(&LONG_PERIODS) && !has_any(&SHORT_PERIODS);
    has_any(&HOPELESS) || is_cap && !has_wait()
}

/// The delay of a `google.rpc.RetryInfo` in JSON, such as `"retryDelay": "36s"`.
pub(crate) fn retry_delay(body: &[u8]) -> Option<Duration> {
    let text = Some(searchable(body)).filter(|it| it.contains("google.rpc.retryinfo"))?;
    let (_, rest) = text.split_once("\"retrydelay")?;
    let is_syntax = |it: char| it.is_ascii_whitespace() || matches!(it, '"' | '\\' | ':');
    let value = rest.trim_start_matches(is_syntax).split(is_syntax).next()?;
    decimal(value.strip_suffix('s')?, SECOND)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cap_is_hopeless_unless_it_names_its_end_and_a_rate_limit_never_is() {
        for (body, without_wait, with_wait) in [
            (
                "Request too large for gpt-4o on tokens per min (TPM): Limit 30000, Requested 41000",
                true,
                true,
            ),
            (
                r#"{"error_code":"enforced_spend_limit_reached"}"#,
                true,
                true,
            ),
            (
                "You will regain access on 2027-01-01 at 00:00 UTC.",
                true,
                true,
            ),
            (
                r#""quotaId": "GenerateRequestsPerDayPerProjectPerModel", "retry in 9 seconds""#,
                true,
                false,
            ),
            ("Rate limit exceeded: free-models-per-day", true, false),
            (
                "You have exceeded the MONTHLY quota for your plan",
                true,
                false,
            ),
            (
                "Our limit is 5 calls per minute and 500 calls per day",
                false,
                false,
            ),
            (
                "Rate limit reached on tokens per min (TPM): Limit 30000, Used 29000",
                false,
                false,
            ),
            ("Slow down, or see our monthly plans", false, false),
            ("", false, false),
        ] {
            let found = [false, true].map(|has_wait| is_hopeless(body.as_bytes(), || has_wait));
            assert_eq!(found, [without_wait, with_wait], "{body}");
        }
    }

    #[test]
    fn a_retry_delay_is_read_only_from_a_retry_info_and_only_whole() {
        let millis = |rest: &str| {
            let body = format!(r#"{{"@type":"type.googleapis.com/google.rpc.RetryInfo",{rest}"#);
            retry_delay(body.as_bytes()).map(|wait| wait.as_millis())
        };
        assert_eq!(millis(r#""retryDelay":"36s"}"#), Some(36_000));
        assert_eq!(millis("\n \"retryDelay\" : \"1.5s\"\n}"), Some(1_500));
        assert_eq!(millis(r#"\"retryDelay\": \"2s\"}"#), Some(2_000));
        for bad in [
            r#""retryDelay":"-1s"}"#,
            r#""retryDelay":"3"#,
            r#""retryDelay":{}"#,
            r#""retryDelay"#,
        ] {
            assert_eq!(millis(bad), None, "{bad}");
        }
        assert_eq!(retry_delay(br#"{"retryDelay":"36s"}"#), None);
    }
}

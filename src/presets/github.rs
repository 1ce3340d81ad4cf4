//! GitHub's APIs, and their rate limits.
//!
//! A 403 that is a rate limit is transient, and so is GraphQL's `RATE_LIMITED` inside a 200 without data.
//! The wait is `retry-after`, else the reset if nothing remains, else 60 s, doubling.
//!
//! With pacing, each credential has a quota for each resource: `core`, `search`, `code_search` or
//! `graphql`. A POST is resent after a rate limit, as `@octokit/plugin-throttling` 11.0 does.
//!
//! Checked against: [Rate limits for the REST
//! API](https://docs.github.com/rest/using-the-rest-api/rate-limits-for-the-rest-api).

use std::time::{Duration, SystemTime};

use http::{Method, StatusCode};

use super::api::{Api, Keys, RequestTraits, is, mentions, refusal};
use crate::classify::{has_retry_after, server_wait};
use crate::types::AttemptResult;

/// What GitHub asks for after a secondary limit that names no wait.
const SECONDARY_WAIT: Duration = Duration::from_secs(60);
/// A GraphQL answer without data is shorter than this.
const MAX_ERROR_LENGTH: usize = 16 << 10;

pub(crate) const GITHUB: Api = Api {
    name: "github",
    total_timeout: Some(Duration::from_secs(300)),
    max_retry_after: Some(Duration::from_secs(120)),
    keys: Keys::Ignored,
    pauses_account: true,
    has_refusals: true,
    reads_failures: &[403],
    traits: |head| RequestTraits {
        may_fail_late: is_graphql(Some(head.method), head.path()),
        ..RequestTraits::default()
    },
    quota_of: |head| [Some(resource(head.path()).as_bytes()), None],
    classify: |result, _, headers| is_limit(result).then(|| refusal(headers)),
    is_rate_limit: |result| is_limit(result).then_some(true),
    wait,
    ..Api::ANY
};

/// GitHub's name for the quota of a path. Enterprise Server has its API under `/api/v3`.
fn resource(path: &str) -> &'static str {
    let segments = path.split('/');
    let mut segments = segments.skip_while(|name| matches!(*name, "" | "api" | "v3"));
    match (segments.next(), segments.next()) {
        (Some("search"), Some("code")) => "code_search",
        (Some("search"), _) => "search",
        (Some("graphql"), _) => "graphql",
        _ => "core",
    }
}

fn is_graphql(method: Option<&Method>, path: &str) -> bool {
    method == Some(&Method::POST) && resource(path) == "graphql"
}

fn is_limit(result: &AttemptResult<'_>) -> bool {
    let is_secondary =
        || mentions(result, "secondary rate limit") || mentions(result, "abuse detection");
    match result.head {
        Some((StatusCode::FORBIDDEN, headers)) => {
            has_retry_after(headers) || is(headers, "x-ratelimit-remaining", "0") || is_secondary()
        }
        // With data, a part of the request has run, and the text may be a user's.
        Some((StatusCode::OK, _)) if is_graphql(result.method, result.path) => {
            let body = result.body.filter(|body| body.len() <= MAX_ERROR_LENGTH);
            let mut json = String::from_utf8_lossy(body.unwrap_or_default()).into_owned();
            json.retain(|c| !c.is_whitespace());
            !json.contains(r#""data":{"#)
                && (json.contains(r#""type":"RATE_LIMIT"#) || is_secondary())
        }
        _ => result.status() == Some(StatusCode::TOO_MANY_REQUESTS),
    }
}

/// The wait after a limit, in a call whose `longest_wait` so far was this.
fn wait(result: &AttemptResult<'_>, longest_wait: Duration, now: SystemTime) -> Option<Duration> {
    let headers = result.headers().filter(|_| is_limit(result))?;
    let is_named = has_retry_after(headers) || is(headers, "x-ratelimit-remaining", "0");
    let named = server_wait(StatusCode::TOO_MANY_REQUESTS, headers, now).filter(|_| is_named);
    // It doubles with each secondary limit that follows another.
    let doubled = longest_wait.saturating_mul(2);
    let is_first = longest_wait < SECONDARY_WAIT;
    named.or(Some(if is_first { SECONDARY_WAIT } else { doubled }))
}

//! The APIs of OpenAI and Anthropic, which differ in little.
//!
//! 409 and any 5xx are transient. The body of a 429 is read, to tell whether a wait cures it. After a 429
//! without `retry-after`, the wait is the reset of the spent quota, or else of the tokens.
//!
//! With pacing, each credential has a quota for each `openai-organization` and `openai-project`.
//!
//! Checked against: the Python libraries `openai` 3.76 and `anthropic` 2.25.

use std::time::{Duration, SystemTime};

use http::{HeaderMap, StatusCode};

use super::api::{Api, Keys, conflict_or_fault, header, refusal};
use crate::classify::{Count, quotas, server_wait};
use crate::types::{AttemptResult, Class};

pub(crate) const OPENAI: Api = Api {
    name: "openai",
    max_retry_after: Some(Duration::from_secs(120)),
    quota_of: |head| ["openai-organization", "openai-project"].map(|it| header(head.headers, it)),
    ..LLM
};

pub(crate) const ANTHROPIC: Api = Api {
    name: "anthropic",
    max_retry_after: Some(Duration::from_secs(60)),
    classify: |result, status, headers| match status.as_u16() {
        529 => Some(refusal(headers)),
        _ => classify(result, status, headers),
    },
    ..LLM
};

const LLM: Api = Api {
    backoff: Some([Duration::from_millis(500), Duration::from_secs(8)]),
    attempt_timeout: Some(Duration::from_secs(600)),
    keys: Keys::Ignored,
    is_llm: true,
    has_refusals: true,
    reads_failures: &[429],
    classify,
    wait,
    ..Api::ANY
};

fn classify(_: &AttemptResult<'_>, status: StatusCode, headers: &HeaderMap) -> Option<Class> {
    match status.as_u16() {
        429 => Some(refusal(headers)),
        _ => conflict_or_fault(status, headers),
    }
}

/// After a 429 without a wait: if requests remain, the call has needed more tokens than remain.
fn wait(result: &AttemptResult<'_>, _: Duration, now: SystemTime) -> Option<Duration> {
    let (status, headers) = result.head.filter(|(status, _)| *status == 429)?;
    let longest = |picks: fn(&Count) -> bool| {
        let counts = quotas(headers, || now)?.counts.into_iter();
        counts.filter(picks).filter_map(|it| it.reset).max()
    };
    server_wait(status, headers, now)
        .or_else(|| longest(|count| count.remaining == 0))
        .or_else(|| longest(|count| count.is_of_tokens))
}

//! A 429 that no wait cures, or that has its wait in its body.

use tower::Layer;
use tower_safe_retry::Outcome::{Deferred, PermanentFailure, Success};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{
    BufferResponseLayer, Class, Endpoints, Overrides, Pacing, Policy, ReplayBody,
};

use super::learning;
use crate::support::{
    Answer, RequestExt, end, get, hosts, ms, report, request, steady, through, times,
};

const TOO_LARGE: &str = r#"{"error":{"message":"Request too large for gpt-4o on tokens per min (TPM): Limit 30000, Requested 41000.","code":"rate_limit_exceeded"}}"#;
const SPEND_LIMIT: &str = r#"{"type":"error","error":{"type":"rate_limit_error","details":{"error_code":"enforced_spend_limit_reached"}}}"#;

fn refused(body: &str) -> Step {
    Step::status(429).body(body.to_owned())
}

fn google(quota: &str) -> Step {
    refused(&format!(
        r#"{{"error":{{"status":"RESOURCE_EXHAUSTED","details":[
            {{"@type":"type.googleapis.com/google.rpc.QuotaFailure","violations":[{{"quotaId":"{quota}"}}]}},
            {{"@type":"type.googleapis.com/google.rpc.RetryInfo","retryDelay":"16s"}}]}}}}"#
    ))
}

/// Makes a call whose second answer would be a success.
async fn call(
    policy: Policy,
    first: Step,
    request: http::Request<ReplayBody>,
) -> (Answer<tower_safe_retry::BufferedBody>, Mock<ReplayBody>) {
    let mock = Mock::new([first, Step::ok()]);
    let buffered = BufferResponseLayer::new(1 << 20).layer(mock.clone());
    (through(policy, buffered, request).await, mock)
}

#[tokio::test(start_paused = true)]
async fn a_429_that_no_wait_cures_ends_its_call_at_once() {
    let daily = || refused("Daily limit reached");
    for (first, outcome) in [
        (refused(TOO_LARGE), PermanentFailure),
        (refused(SPEND_LIMIT), PermanentFailure),
        (
            refused(SPEND_LIMIT).header("retry-after", "5"),
            PermanentFailure,
        ),
        (
            google("GenerateRequestsPerDayPerProjectPerModel"),
            PermanentFailure,
        ),
        (daily(), PermanentFailure),
        (daily().header("retry-after", "40000"), Deferred),
    ] {
        for policy in [
            steady(),
            learning(),
            Policy::anthropic().pacing(Pacing::new()),
        ] {
            let (answer, _) = call(policy, first.clone(), get()).await;
            assert_eq!(
                (end(&answer), report(&answer).elapsed()),
                ((outcome, 1), ms(0))
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_classifier_or_the_server_can_say_that_it_is_worth_a_retry() {
    let transient = steady().classifier(|it| {
        it.status()
            .filter(|it| *it == 429)
            .and(Some(Class::Transient))
    });
    for (policy, first) in [
        (transient, refused(TOO_LARGE)),
        (
            steady(),
            refused(TOO_LARGE).header("x-should-retry", "true"),
        ),
        (
            steady(),
            refused("Daily limit reached").header("retry-after", "5"),
        ),
    ] {
        assert_eq!(end(&call(policy, first, get()).await.0), (Success, 2));
    }
}

#[tokio::test(start_paused = true)]
async fn it_goes_on_to_a_fallback_only_if_that_is_safe() {
    let post = || request("POST", "http://a/", "");
    let tiers = || {
        Endpoints::new(["http://a"])
            .unwrap()
            .fallback(["http://b"])
            .unwrap()
    };
    let (answer, mock) = call(
        Policy::anthropic().endpoints(tiers()),
        refused(SPEND_LIMIT),
        post(),
    )
    .await;
    assert_eq!(
        (end(&answer).0, hosts(&mock)),
        (Success, vec!["a".into(), "b".into()])
    );
    let (answer, _) = call(steady().endpoints(tiers()), refused(SPEND_LIMIT), post()).await;
    assert_eq!(end(&answer), (PermanentFailure, 1));
}

#[tokio::test(start_paused = true)]
async fn googles_retry_info_is_a_wait() {
    let (_, mock) = call(
        steady(),
        google("GenerateRequestsPerMinutePerProjectPerModel"),
        get(),
    )
    .await;
    assert!((16_000..=17_600).contains(&times(&mock)[1]));
}

#[tokio::test(start_paused = true)]
async fn a_cost_above_a_quota_that_is_full_needs_no_body_to_be_hopeless() {
    let counts = |tokens: u32, requests: u32| {
        refused("")
            .header("x-ratelimit-limit-tokens", "1000")
            .header("x-ratelimit-remaining-tokens", tokens)
            .header("x-ratelimit-limit-requests", "10")
            .header("x-ratelimit-remaining-requests", requests)
    };
    for (cost, first, outcome) in [
        (1_001, counts(1_000, 9), PermanentFailure),
        (1_000, counts(1_000, 9), Success),
        (1_001, counts(999, 9), Success),
        (1_001, counts(1_000, 0), Success),
        (1_001, counts(1_000, 9).header("retry-after", "1"), Success),
    ] {
        let request = get().extension(Overrides::new().cost(cost));
        assert_eq!(end(&call(learning(), first, request).await.0).0, outcome);
    }
}

#[tokio::test(start_paused = true)]
async fn a_post_without_proof_tries_no_other_endpoint_and_is_permanent() {
    let endpoints = Endpoints::new(["http://a", "http://b"]).unwrap();
    let (answer, _) = call(
        steady().endpoints(endpoints),
        refused(TOO_LARGE),
        request("POST", "/", ""),
    )
    .await;
    assert_eq!(end(&answer), (PermanentFailure, 1));
}

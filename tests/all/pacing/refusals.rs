//! What a refusal is, and what it does to its call and to the others.

use std::iter::repeat_n;

use http::StatusCode;
use tokio::time::sleep;
use tower_safe_retry::test_util::Step;
use tower_safe_retry::{Breaker, Budget, Idempotency, Outcome, Pacing, Policy, RetryAfter};

use super::{Client, learning, paced};
use crate::support::{RequestExt, busy, end, failures, get, ms, play, post, report};

fn six_times(refusal: Step) -> impl Iterator<Item = Step> {
    repeat_n(refusal, 6).chain([Step::ok().header("grpc-status", "0")])
}

#[tokio::test(start_paused = true)]
async fn a_refusal_costs_no_budget_and_none_of_the_default_attempts() {
    let no_retries = || Budget::new().reserve(0).ratio(0, 1);
    let secondary_limit = Step::status(403).header("retry-after", "1");
    for (policy, refusal) in [
        (Policy::new(), Step::status(429)),
        (
            Policy::new().not_applied_statuses([StatusCode::SERVICE_UNAVAILABLE]),
            Step::status(503),
        ),
        (Policy::github(), secondary_limit),
        (
            Policy::stripe(),
            Step::status(429).header("stripe-rate-limited-reason", "global-rate"),
        ),
    ] {
        let policy = policy
            .budget(no_retries())
            .breaker(Breaker::new().failures(1));
        let (answer, _) = play(policy.pacing(Pacing::new()), six_times(refusal), get()).await;
        assert_eq!(end(&answer), (Outcome::Success, 7));
    }
}

#[tokio::test(start_paused = true)]
async fn resource_exhausted_is_a_refusal() {
    let call = || post().header("content-type", "application/grpc");
    let exhausted = || Step::ok().header("grpc-status", "8");
    let safe = || call().extension(Idempotency::Idempotent);
    let (answer, _) = play(learning(), six_times(exhausted()), safe()).await;
    assert_eq!(end(&answer), (Outcome::Success, 7));
    let (answer, _) = play(learning(), six_times(exhausted()), call()).await;
    assert_eq!(end(&answer), (Outcome::NotIdempotent, 1));

    // A `RetryInfo` of 90 s, which is above the default of `max_retry_after`.
    let details = "CAgaMAoodHlwZS5nb29nbGVhcGlzLmNvbS9nb29nbGUucnBjLlJldHJ5SW5mbxIECgIIWg";
    let script = six_times(exhausted().header("grpc-status-details-bin", details)).skip(5);
    let (answer, _) = play(learning(), script, safe()).await;
    assert!(end(&answer) == (Outcome::Success, 2) && report(&answer).elapsed() >= ms(90_000));
}

#[tokio::test(start_paused = true)]
async fn an_operation_is_refused_by_an_error_with_a_wait() {
    let mut errors = 0..6;
    let operation = || {
        let error = errors
            .next()
            .map(|_| RetryAfter::new(ms(40_000), "limited"));
        async { error.map_or(Ok(()), Err) }
    };
    let (_, report) = learning().run(operation, |_| true).await.unwrap();
    assert_eq!(report.attempts(), 7);
}

#[tokio::test(start_paused = true)]
async fn pacing_makes_no_post_safe_to_repeat() {
    let (answer, _) = play(learning(), [busy("1")], post()).await;
    assert_eq!(end(&answer), (Outcome::NotIdempotent, 1));
}

#[tokio::test(start_paused = true)]
async fn a_call_ends_after_20_refusals_or_at_the_users_own_limits() {
    let ends = async |policy, step| end(&play(policy, [step], get()).await.0);
    assert_eq!(
        ends(learning(), busy("1")).await,
        (Outcome::RetryExhausted, 20)
    );
    assert_eq!(
        ends(learning(), Step::status(500)).await,
        (Outcome::RetryExhausted, 4)
    );
    assert_eq!(
        ends(learning().max_attempts(3), busy("1")).await,
        (Outcome::RetryExhausted, 3)
    );
    assert_eq!(
        ends(learning().max_retry_after(ms(5_000)), busy("6")).await,
        (Outcome::Deferred, 1)
    );
    let short = || paced(Pacing::new().max_wait(ms(250_000)));
    assert_eq!(ends(short(), busy("100")).await, (Outcome::Deferred, 3));
    assert_eq!(
        ends(paced(Pacing::new().max_wait(ms(0))), Step::status(429)).await,
        (Outcome::Deferred, 4)
    );
}

#[tokio::test(start_paused = true)]
async fn one_refusal_holds_only_its_own_call() {
    let client = Client::new(learning(), [busy("10"), Step::ok()]);
    tokio::join!(client.get(), async {
        sleep(ms(10)).await;
        client.burst(2).await
    })
    .0
    .unwrap();
    assert_eq!(client.times()[..3], [0, 10, 10]);
}

#[tokio::test(start_paused = true)]
async fn a_run_of_refusals_holds_every_call_until_one_probe_gets_through() {
    let script = repeat_n(busy("10"), 12).chain([Step::ok().after(ms(100))]);
    let client = Client::new(learning(), script);
    let (refused, later) = tokio::join!(client.burst(8), async {
        sleep(ms(10)).await;
        client.burst(4).await
    });
    assert_eq!(failures(&refused) + failures(&later), 0);
    assert_eq!(
        client.times()[7..14],
        [0, 1_000, 3_000, 7_000, 17_000, 27_000, 27_100]
    );
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_only_one_probe_is_asked_for_holds_no_other_call() {
    let refusals = repeat_n(Step::status(429), 8).chain([busy("3000")]);
    let script = refusals.chain(repeat_n(Step::status(429), 5));
    let client = Client::new(learning(), script.chain([Step::ok()]));
    assert_eq!(failures(&client.burst(8).await), 0);
    let times = client.times();
    assert_eq!(
        times.iter().filter(|at| **at > 60_000).count(),
        1,
        "{times:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_quota_that_is_spent_for_good_fails_each_call_at_once() {
    let client = Client::new(
        learning(),
        [Step::status(429).header("x-should-retry", "false")],
    );
    for _ in 0..30 {
        assert_eq!(end(&client.get().await), (Outcome::PermanentFailure, 1));
    }
    assert_eq!(client.times(), [0; 30]);
}

#[tokio::test(start_paused = true)]
async fn a_spent_search_limit_at_github_pauses_no_other_token_or_resource() {
    let client = Client::new(Policy::github().max_attempts(1), [busy("60"), Step::ok()]);
    for (path, token) in [
        ("search/issues", "1"),
        ("user", "1"),
        ("search/issues", "2"),
        ("search/users", "1"),
    ] {
        let request = crate::support::request("GET", &format!("http://api/{path}"), "");
        client
            .send(request.header("authorization", token))
            .await
            .unwrap();
    }
    assert!(client.times()[..3] == [0; 3] && client.times()[3] >= 60_000);
}

#[tokio::test(start_paused = true)]
async fn a_rate_that_is_learnt_from_a_long_closure_leaves_a_turn_within_max_wait() {
    let script = [Step::ok()]
        .into_iter()
        .chain(repeat_n(Step::status(429), 150));
    let client = Client::new(
        paced(Pacing::new().max_wait(ms(60_000))),
        script.chain([Step::ok()]),
    );
    for _ in 0..155 {
        client.send(post()).await.unwrap();
    }
    assert!(client.times()[151] > 120_000);
}

#[tokio::test(start_paused = true)]
async fn what_a_classifier_calls_not_applied_is_a_refusal_if_it_has_a_wait() {
    let is_throttled = |it: &tower_safe_retry::AttemptResult<'_>| {
        it.headers().is_some_and(|it| it.contains_key("throttled"))
    };
    let throttled = || Step::ok().header("throttled", "1");
    for (step, outcome) in [
        (
            throttled().header("retry-after", "1"),
            (Outcome::Success, 7),
        ),
        (throttled(), (Outcome::RetryExhausted, 4)),
    ] {
        let policy = learning()
            .classifier(move |it| is_throttled(it).then_some(tower_safe_retry::Class::NotApplied));
        let client = Client::new(policy, vec![step; 6].into_iter().chain([Step::ok()]));
        assert_eq!(end(&client.send(post()).await), outcome);
    }
}

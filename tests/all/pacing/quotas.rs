//! What the server says remains.

use futures_util::future::join_all;
use tokio::time::sleep;
use tower_safe_retry::test_util::Step;
use tower_safe_retry::{Outcome, Pacing, Policy};

use super::{Client, learning, paced, remaining};
use crate::support::{RequestExt, end, failures, get, logged, ms, report, request};

#[tokio::test(start_paused = true)]
async fn a_spent_quota_holds_calls_until_its_reset_and_then_one_asks() {
    let client = Client::new(
        learning(),
        [remaining(0, 90), remaining(50, 60).after(ms(10))],
    );
    client.get().await.unwrap();
    assert_eq!(failures(&client.burst(3).await), 0);
    assert_eq!(client.times(), [0, 90_000, 90_010, 90_010]);
}

#[tokio::test(start_paused = true)]
async fn at_most_a_quarter_of_what_remains_is_in_flight() {
    let client = Client::new(
        learning(),
        [remaining(12, 60), remaining(9, 60).after(ms(10))],
    );
    client.get().await.unwrap();
    client.burst(5).await;
    assert_eq!(client.times(), [0, 0, 0, 0, 10, 10]);
}

#[tokio::test(start_paused = true)]
async fn more_is_in_flight_where_an_answer_takes_a_larger_part_of_the_window() {
    for (latency, expected) in [(1_000, 3), (5_000, 6), (11_000, 20)] {
        let client = Client::new(learning(), [remaining(12, 10).after(ms(latency))]);
        client.get().await.unwrap();
        client.burst(20).await;
        let is_at_once = |time: &&u128| **time == u128::from(latency);
        assert_eq!(client.times().iter().filter(is_at_once).count(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn probes_of_a_spent_quota_follow_ever_sooner_while_none_is_answered() {
    let script = [remaining(0, 90), remaining(50, 60).after(ms(5_000))];
    let client = Client::new(learning(), script);
    client.get().await.unwrap();
    client.burst(3).await;
    assert_eq!(client.times(), [0, 90_000, 91_000, 91_500]);
}

#[tokio::test(start_paused = true)]
async fn calls_near_their_deadline_do_not_wait_for_a_probe_that_is_slow() {
    let script = [
        remaining(0, 1).after(ms(50)),
        remaining(50, 1).after(ms(1_400)),
        remaining(49, 1),
    ];
    let client = Client::new(learning().total_timeout(ms(2_000)), script);
    client.get().await.unwrap();
    client.burst(3).await;
    assert_eq!(client.times(), [0, 1_050, 1_250, 1_250]);
}

#[tokio::test(start_paused = true)]
async fn only_256_calls_go_before_the_first_answer_and_any_number_after_it() {
    let client = Client::new(learning(), [Step::ok().after(ms(10))]);
    client.burst(300).await;
    client.burst(1_000).await;
    let count = |at| client.times().iter().filter(|time| **time == at).count();
    assert_eq!([0, 10, 20].map(count), [256, 44, 1_000]);
}

#[tokio::test(start_paused = true)]
async fn a_count_without_a_reset_holds_for_a_second() {
    let spent = Step::ok().header("x-shopify-shop-api-call-limit", "40/40");
    let client = Client::new(learning(), [spent]);
    client.get().await.unwrap();
    client.burst(2).await;
    assert_eq!(client.times(), [0, 1_000, 2_000]);
}

#[tokio::test(start_paused = true)]
async fn an_older_count_does_not_replace_a_newer_one() {
    // The higher count of the same window arrives last.
    let client = Client::new(
        learning(),
        [remaining(1, 30).after(ms(20)), remaining(0, 30), Step::ok()],
    );
    client.burst(2).await;
    client.get().await.unwrap();
    assert_eq!(client.times()[2], 30_000);

    // So does the last count of the window before.
    let script = [
        remaining(0, 30).after(ms(5_000)),
        remaining(0, 1),
        remaining(99, 60),
    ];
    let client = Client::new(learning(), script);
    tokio::join!(client.burst(2), async {
        sleep(ms(10)).await;
        client.get().await.unwrap();
    });
    client.get().await.unwrap();
    assert_eq!(client.times(), [0, 0, 1_000, 5_000]);
}

#[tokio::test(start_paused = true)]
async fn the_cost_of_a_call_is_learnt_from_how_the_tokens_fall() {
    let tokens = |count: u32| {
        let step = Step::ok().header("x-ratelimit-remaining-requests", "900");
        step.header("x-ratelimit-remaining-tokens", count)
            .header("x-ratelimit-reset-tokens", "20s")
    };
    let client = Client::new(learning(), [2_400, 1_400, 400, 9_000].map(tokens));
    for _ in 0..4 {
        client.get().await.unwrap();
    }
    assert_eq!(client.times(), [0, 0, 0, 20_000]);
}

#[tokio::test(start_paused = true)]
async fn a_reset_beyond_max_wait_defers_at_once_but_not_for_longer_than_max_wait() {
    let client = Client::new(
        paced(Pacing::new().max_wait(ms(60_000))),
        [remaining(0, 86_400), Step::ok()],
    );
    client.get().await.unwrap();
    let answer = client.get().await;
    assert_eq!(end(&answer), (Outcome::Deferred, 0));
    assert_eq!(report(&answer).retry_after(), Some(ms(86_400_000)));
    sleep(ms(60_000)).await;
    client.get().await.unwrap();
    assert_eq!(failures(&client.burst(9).await), 0);
    assert_eq!(client.times()[1..], [60_000; 10]);
}

#[tokio::test(start_paused = true)]
async fn calls_that_wait_end_as_soon_as_the_reset_is_known_to_be_too_late() {
    let client = Client::new(
        learning(),
        [remaining(1, 86_400), remaining(0, 86_400).after(ms(10))],
    );
    client.get().await.unwrap();
    let answers = client.burst(3).await;
    assert_eq!(end(&answers[2]), (Outcome::Deferred, 0));
    assert_eq!(report(&answers[2]).elapsed(), ms(10));
}

#[tokio::test(start_paused = true)]
async fn a_retry_after_on_a_success_and_a_count_that_is_unknown_hold_nobody() {
    let flask = remaining(50, 60).header("retry-after", "60");
    let azure = Step::ok()
        .header("x-ratelimit-remaining-tokens", "-1")
        .header("x-ratelimit-reset-tokens", "60");
    for step in [flask, azure] {
        let client = Client::new(learning(), [step]);
        client.get().await.unwrap();
        client.burst(3).await;
        assert_eq!(client.times(), [0; 4]);
    }
}

/// Spends the quota of the first request. Returns whether that holds the second.
async fn shares_a_quota(policy: Policy, requests: [(&str, &'static str, &str); 2]) -> bool {
    let client = Client::new(policy.pacing(Pacing::new()), [remaining(0, 10)]);
    for (url, name, value) in requests {
        client
            .send(request("GET", url, "").header(name, value))
            .await
            .unwrap();
    }
    client.times()[1] > 0
}

#[tokio::test(start_paused = true)]
async fn each_origin_and_credential_has_a_quota_of_its_own() {
    let shares = |name, first, second| {
        shares_a_quota(
            Policy::new(),
            [("http://a/", name, first), ("http://a/b", name, second)],
        )
    };
    assert!(shares("authorization", "Bearer 1", "Bearer 1").await);
    assert!(shares("cookie", "1", "2").await);
    assert!(
        shares(
            "authorization",
            "AWS4 Credential=1, Signature=1",
            "AWS4 Credential=1, Signature=2"
        )
        .await
    );
    assert!(!shares("authorization", "Bearer 1", "Bearer 2").await);
    assert!(!shares("x-api-key", "1", "2").await);
    assert!(
        !shares_a_quota(
            Policy::new(),
            [("http://a/", "a", ""), ("http://b/", "a", "")]
        )
        .await
    );
}

#[tokio::test(start_paused = true)]
async fn the_presets_know_what_else_picks_a_quota() {
    for (policy, name) in [
        (Policy::openai(), "openai-project"),
        (Policy::anthropic(), "x-api-key"),
        (Policy::stripe(), "stripe-account"),
    ] {
        assert!(
            !shares_a_quota(policy, [("http://a/", name, "1"), ("http://a/", name, "2")]).await
        );
    }
    let github =
        |first, second| shares_a_quota(Policy::github(), [(first, "a", ""), (second, "a", "")]);
    assert!(github("http://a/repos/a/b", "http://a/user").await);
    assert!(!github("http://a/search/issues", "http://a/user").await);
    assert!(
        !github(
            "http://a/api/v3/search/issues",
            "http://a/api/v3/search/code"
        )
        .await
    );
}

#[tokio::test(start_paused = true)]
async fn a_bucket_that_the_server_names_holds_only_its_routes() {
    let of = |bucket: &str, count| remaining(count, 30).header("x-ratelimit-bucket", bucket);
    let client = Client::new(learning(), [of("a", 5), of("a", 0), of("b", 99)]);
    let call = |path| client.send(request("GET", &format!("http://api/{path}"), ""));
    call("issues/1").await.unwrap();
    call("pulls").await.unwrap();
    join_all(["issues/2", "users", "users"].map(call)).await;
    assert_eq!(client.times(), [0, 0, 0, 0, 30_000]);
    assert_eq!(client.mock.received()[4].head().uri.path(), "/issues/2");
}

#[tokio::test(start_paused = true)]
async fn what_was_learnt_outlives_a_reload() {
    let client = Client::new(learning(), [remaining(0, 10)]);
    client.get().await.unwrap();
    client.layer.reload(learning());
    client.get().await.unwrap();
    assert_eq!(client.times(), [0, 10_000]);
}

#[test]
fn no_credential_is_shown() {
    let log = logged(|| {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime
            .enable_time()
            .start_paused(true)
            .build()
            .unwrap()
            .block_on(async {
                let client = Client::new(learning(), [remaining(0, 86_400)]);
                let call = || client.send(get().header("authorization", "Bearer s3cret"));
                call().await.unwrap();
                assert!(!format!("{:?} {:?}", call().await, client.layer).contains("s3cret"));
            });
    });
    assert!(log.contains("deferred") && !log.contains("s3cret"), "{log}");
}

//! Calls that use more than one unit of a quota.

use futures_util::future::join_all;
use proptest::collection::vec;
use tokio::time::sleep;
use tower_safe_retry::test_util::Step;
use tower_safe_retry::{Deadline, Outcome, Overrides, Pacing, Priority};

use super::{Client, learning, paced};
use crate::support::{RequestExt, check, end, failures, get, ms, report};

fn costing(units: u32) -> Overrides {
    Overrides::new().cost(units)
}

fn hundred_a_second() -> Pacing {
    Pacing::new().cost_at_most(100, ms(1_000))
}

fn tokens(remaining: u32, reset: &str) -> Step {
    Step::ok()
        .header("x-ratelimit-limit-tokens", "10000")
        .header("x-ratelimit-remaining-tokens", remaining)
        .header("x-ratelimit-reset-tokens", reset)
}

#[test]
fn no_period_has_more_than_its_cost_or_its_attempts_and_each_priority_keeps_its_order() {
    check(
        32,
        vec((1..=100_u32, 0..3_usize, 0..3_000_u64), 1..40),
        async |mut calls| {
            calls.sort_by_key(|call| call.2);
            let client = Client::new(paced(hundred_a_second().at_most(5, ms(1_000))), []);
            let call = async |(index, &(cost, priority, start)): (usize, &(u32, usize, u64))| {
                sleep(ms(start + index as u64)).await;
                let priority = [Priority::High, Priority::Normal, Priority::Low][priority];
                client
                    .named(
                        char::from(b'0' + index as u8),
                        costing(cost).priority(priority),
                    )
                    .await
            };
            assert_eq!(
                failures(&join_all(calls.iter().enumerate().map(call)).await),
                0
            );

            let order: Vec<_> = client
                .order()
                .bytes()
                .map(|name| usize::from(name - b'0'))
                .collect();
            let times = client.times();
            for (position, time) in times.iter().enumerate() {
                let period = &order[position..times.partition_point(|it| *it < time + 1_000)];
                assert!(
                    period.len() <= 5 && period.iter().map(|it| calls[*it].0).sum::<u32>() <= 100
                );
            }
            for priority in 0..3 {
                assert!(
                    order
                        .iter()
                        .filter(|it| calls[**it].1 == priority)
                        .is_sorted()
                );
            }
        },
    );
}

#[tokio::test(start_paused = true)]
async fn small_calls_wait_behind_a_large_one() {
    let client = Client::new(paced(hundred_a_second()), []);
    let calls = [('a', 30), ('b', 90), ('c', 10), ('d', 10)];
    join_all(calls.map(|(name, cost)| client.named(name, costing(cost)))).await;
    assert_eq!(
        (client.order(), client.times()),
        ("abcd".into(), vec![0, 1_000, 1_000, 2_000])
    );
}

#[tokio::test(start_paused = true)]
async fn a_cost_above_the_whole_limit_fails_unsent_and_holds_no_other() {
    let client = Client::new(paced(hundred_a_second()), []);
    let answers = join_all([101, 100].map(|cost| client.named('a', costing(cost)))).await;
    assert_eq!(end(&answers[0]), (Outcome::PermanentFailure, 0));
    assert!(!report(&answers[0]).may_have_applied());
    assert!(
        answers[0]
            .as_ref()
            .is_err_and(|it| it.to_string().contains("cost_at_most"))
    );
    assert_eq!(client.times(), [0]);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_cannot_wait_for_the_costs_ahead_of_it_is_deferred_at_once() {
    let client = Client::new(paced(hundred_a_second()), []);
    let hurried = client.send(get().extension(Deadline::after(ms(2_500))));
    let (_, answer) = tokio::join!(biased; join_all([100; 3].map(|cost| client.named('a', costing(cost)))), hurried);
    assert_eq!(
        (end(&answer), report(&answer).elapsed()),
        ((Outcome::Deferred, 0), ms(0))
    );
    assert_eq!(report(&answer).retry_after(), Some(ms(3_000)));
}

#[tokio::test(start_paused = true)]
async fn a_reload_keeps_what_was_spent_and_ends_a_waiting_call_that_no_longer_fits() {
    let client = Client::new(paced(hundred_a_second()), []);
    let calls = join_all([60, 90, 20].map(|cost| client.named('a', costing(cost))));
    let reload = async {
        sleep(ms(100)).await;
        client
            .layer
            .reload(paced(Pacing::new().cost_at_most(70, ms(1_000))));
    };
    let (answers, ()) = tokio::join!(calls, reload);
    assert_eq!(end(&answers[1]), (Outcome::PermanentFailure, 0));
    assert_eq!(client.times(), [0, 1_000]);
}

#[tokio::test(start_paused = true)]
async fn a_given_cost_is_held_against_the_tokens_that_the_server_says_remain() {
    for (cost, sent_at) in [(400, 0), (600, 20_000)] {
        let client = Client::new(learning(), [9_500, 500].map(|it| tokens(it, "20s")));
        for _ in 0..2 {
            client.named('a', costing(9_000)).await.unwrap();
        }
        client.named('b', costing(cost)).await.unwrap();
        assert_eq!(client.times()[2], sent_at);
    }
}

#[tokio::test(start_paused = true)]
async fn given_costs_in_flight_stay_within_a_quarter_of_the_tokens_that_remain() {
    let client = Client::new(
        learning(),
        [tokens(8_000, "20s"), tokens(8_000, "20s").after(ms(10))],
    );
    client.get().await.unwrap();
    join_all([900; 3].map(|cost| client.named('a', costing(cost)))).await;
    assert_eq!(client.times(), [0, 0, 0, 10]);
}

#[tokio::test(start_paused = true)]
async fn a_large_call_waits_only_until_a_bucket_has_refilled_enough() {
    // It regains 100 a second.
    let client = Client::new(learning(), [tokens(5_000, "50s"), tokens(1_000, "90s")]);
    for cost in [4_000, 4_000, 3_000] {
        client.named('a', costing(cost)).await.unwrap();
    }
    assert_eq!(client.times(), [0, 0, 20_000]);
}

#[cfg(feature = "serde")]
#[tokio::test(start_paused = true)]
async fn a_config_file_has_the_costs_and_priorities_of_its_routes() {
    use crate::support::request;

    let text = r#"
        priority = "Low"
        pacing = { at_most = "9/s", cost_at_most = "100/s" }
        routes = [{ path_prefix = "/chat", priority = "high", cost = 100 }]
    "#;
    let config: tower_safe_retry::PolicyConfig = toml::from_str(text).unwrap();
    let client = Client::new(crate::support::steady().with_config(&config), []);
    let to = |(name, path)| {
        client.send(request("GET", &format!("http://a/{path}"), "").header("name", name))
    };
    join_all([("a", "chat"), ("c", "other"), ("b", "chat")].map(to)).await;
    assert_eq!(
        (client.order(), client.times()),
        ("abc".into(), vec![0, 1_000, 2_000])
    );

    for bad in [
        r#"priority = "urgent""#,
        "cost = 0",
        r#"pacing = { cost_at_most = "many" }"#,
    ] {
        let error = toml::from_str::<tower_safe_retry::PolicyConfig>(bad)
            .unwrap_err()
            .to_string();
        assert!(error.contains("must be"), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_estimate_above_the_servers_whole_quota_goes_while_that_is_full() {
    let full = Step::ok()
        .header("x-ratelimit-limit-tokens", "1000")
        .header("x-ratelimit-remaining-tokens", "1000");
    let client = Client::new(
        super::learning(),
        [full.header("x-ratelimit-reset-tokens", "60s")],
    );
    client.get().await.unwrap();
    client
        .named('a', Overrides::new().cost(5_000))
        .await
        .unwrap();
    assert_eq!(client.times(), [0, 0]);
}

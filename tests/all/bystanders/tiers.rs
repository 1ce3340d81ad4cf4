//! A fallback serves what the primary tier does not, and costs no call that this would have served.

use std::collections::HashSet;
use std::sync::Mutex;

use http::StatusCode;
use tokio::time::Instant;
use tower::Layer;
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{BufferResponseLayer, Ejection, Outcome, Pacing, Policy, SafeRetry};

use super::{
    Call, anywhere, client, failed, last_request, load, number_of, order, paced, served, server,
    with_places,
};
use crate::support::fleet::set;
use crate::support::{busy, end, hosts, ms, request, steady, through};

fn no_credit() -> Step {
    Step::status(429).body(r#"{"error": {"code": "insufficient_quota"}}"#)
}

#[tokio::test(start_paused = true)]
async fn a_refusal_moves_calls_to_the_fallback_and_a_stated_limit_does_not() {
    let endpoints = || {
        set("a")
            .named("api.test")
            .unwrap()
            .fallback(["http://z"])
            .unwrap()
    };
    for (gap, refusal) in [
        (0, busy("3000")),
        (10, Step::status(429)),
        (10, busy("3000").header("x-ratelimit-remaining", "0")),
    ] {
        let step = move |request: &Call, _| {
            if request.uri().host() == Some("a") {
                refusal.clone()
            } else {
                served()
            }
        };
        let (client, log) = client(paced().endpoints(endpoints()), step);
        assert_eq!(failed(&load(&client, gap, 1_000, order).await), [0; 0]);
        assert!(
            last_request(&log) < gap * 1_000 + 1_000,
            "{}",
            last_request(&log)
        );
    }
    let limited = Policy::new().pacing(Pacing::new().at_most(5, ms(1_000)));
    let (client, log) = client(limited.endpoints(endpoints()), |_, _| served());
    load(&client, 0, 50, order).await;
    assert!(
        log.lock()
            .unwrap()
            .iter()
            .all(|(_, uri)| uri.starts_with("http://a"))
    );
}

/// The lost writes of a batch beside such a `fallback`. The primary tier takes a few, and then refuses all for `seconds`.
async fn lost_beside(fallback: Step, seconds: u64) -> usize {
    let step = move |request: &Call, now| match request.uri().host() {
        Some("z") => fallback.clone(),
        _ if number_of(request) < 5 => served(),
        _ if now < seconds * 1_000 => Step::status(429).after(ms(5)),
        _ => served(),
    };
    let endpoints = set("a").fallback(["http://z"]).unwrap();
    let policy = paced().not_applied_statuses([StatusCode::TOO_MANY_REQUESTS]);
    let (client, _) = client(policy.endpoints(endpoints), step);
    failed(
        &load(&client, 0, 1_000, |number| {
            request("POST", &format!("/orders/{number}"), "")
        })
        .await,
    )
    .len()
}

#[tokio::test(start_paused = true)]
async fn a_few_calls_test_a_fallback_before_the_queue_goes_there() {
    let lost = lost_beside(Step::status(500).after(ms(50)), 1).await;
    assert!(lost <= 20, "{lost}");
}

#[tokio::test(start_paused = true)]
async fn the_queue_leaves_a_fallback_that_hangs_but_not_one_that_is_slow() {
    let lost = lost_beside(Step::hang(), 1).await;
    assert!(lost <= 20, "{lost}");
    let start = Instant::now();
    assert_eq!(lost_beside(Step::ok().after(ms(10_000)), 3_000).await, 0);
    assert!(start.elapsed() < ms(30_000), "{:?}", start.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_fallback_that_has_seen_only_bad_calls_still_serves_when_the_primary_hangs() {
    let is_bad = |number: u64| number < 100 && number.is_multiple_of(5);
    for pacing in [None, Some(Pacing::new())] {
        let step = move |request: &Call, now| match request.uri().host() {
            _ if is_bad(number_of(request)) => Step::status(429).header("retry-after", "20"),
            Some("a") if now >= 50_000 => Step::hang(),
            _ => served(),
        };
        let endpoints = set("a").fallback(["http://z"]).unwrap();
        let (client, _) = client(Policy::new().pacing(pacing).endpoints(endpoints), step);
        let call = |number| request("GET", &format!("/orders/{number}"), "");
        let mut lost = failed(&load(&client, 500, 200, call).await);
        lost.retain(|number| !is_bad(*number));
        assert_eq!(lost, [0; 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_one_endpoint_turns_away_for_good_keeps_to_the_other() {
    let failures = [
        busy("1"),
        Step::status(429),
        Step::status(500),
        Step::refused(),
    ];
    for (first, failure) in [no_credit(), Step::status(421)]
        .iter()
        .flat_map(|first| failures.iter().map(move |it| (first, it)))
    {
        for pacing in [None, Some(Pacing::new())] {
            let mock = Mock::new([first, failure, failure, &Step::ok()].map(Step::clone));
            let endpoints = set("a").fallback(["http://z"]).unwrap();
            let policy = Policy::new().pacing(pacing).endpoints(endpoints);
            let buffered = BufferResponseLayer::new(1 << 10).layer(mock.clone());
            let answer = through(policy, buffered, request("GET", "/", "")).await;
            assert_eq!(
                (end(&answer).0, hosts(&mock).concat()),
                (Outcome::Success, "azzz".into())
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_fallback_serves_every_call_while_the_primary_tier_has_no_credit() {
    for (primary, pacing) in [("a", None), ("abcde", None), ("ab", Some(Pacing::new()))] {
        let (server, log) = server(|request, _| match request.uri().host() {
            Some("z") => served(),
            _ => no_credit(),
        });
        let endpoints = set(primary).fallback(["http://z"]).unwrap();
        let policy = Policy::new().pacing(pacing).endpoints(endpoints);
        let client = SafeRetry::new(BufferResponseLayer::new(1 << 10).layer(server), policy);
        let answers = load(&client, 10, 2_000, anywhere).await;
        assert_eq!(failed(&answers).len(), 0);
        assert_eq!(log.lock().unwrap().len(), 4_000);
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_finds_the_one_provider_of_a_tier_that_has_credit() {
    let tiers = |primary, fallback: &[&str]| set(primary).fallback(fallback).unwrap();
    for endpoints in [
        set("abz"),
        tiers("a", &["http://y", "http://z"]),
        tiers("az", &["http://y"]),
    ] {
        let (server, _) = server(|request, _| match request.uri().host() {
            Some("z") => served(),
            _ => no_credit(),
        });
        let buffered = BufferResponseLayer::new(1 << 10).layer(server);
        let client = SafeRetry::new(buffered, Policy::new().seed(1).endpoints(endpoints));
        assert_eq!(failed(&load(&client, 10, 100, anywhere).await), [0; 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_sits_out_a_short_wait_rather_than_go_to_a_tier_that_is_down() {
    for (down, fault) in [("a", Step::refused()), ("z", Step::status(500))] {
        for policy in [
            steady(),
            steady().pacing(Pacing::new()),
            steady().shared_pause(true),
        ] {
            let (fault, asked) = (fault.clone(), Mutex::new(HashSet::new()));
            let step = move |request: &Call, _| match number_of(request) {
                _ if request.uri().host() == Some(down) => fault.clone(),
                number if number % 20 == 0 && asked.lock().unwrap().insert(number) => busy("5"),
                _ => served(),
            };
            let endpoints = set("a").fallback(["http://z"]).unwrap();
            let (client, _) = client(policy.endpoints(endpoints), step);
            let call = |number| request("GET", &format!("/orders/{number}"), "");
            let mut lost = failed(&load(&client, 500, 400, call).await);
            // The first ones find out that it is down.
            lost.retain(|number| *number > 20);
            assert_eq!(lost, [0; 0], "{down}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_that_has_no_time_for_a_wait_tries_the_tier_that_was_down() {
    for (wait, timeout) in [("3000", None), ("5", Some(ms(3_000)))] {
        let step = move |request: &Call, now| match request.uri().host() {
            Some("a") if now < 1_050 => Step::refused(),
            Some("z") if now >= 1_000 => busy(wait),
            _ => served(),
        };
        let endpoints = set("a").fallback(["http://z"]).unwrap();
        let policy = steady().pacing(Pacing::new()).total_timeout(timeout);
        let (client, log) = client(policy.endpoints(endpoints), step);
        assert_eq!(failed(&load(&client, 100, 11, anywhere).await), [0; 0]);
        assert!(last_request(&log) < 2_000, "{wait}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_copies_of_reads_go_to_the_fallback_when_all_primary_endpoints_hang() {
    for primary in ["a", "ab", "abcde"] {
        let step = |request: &Call, _| match request.uri().host() {
            Some("z") => served(),
            _ => Step::hang(),
        };
        let endpoints = set(primary).fallback(["http://z"]).unwrap();
        let (client, _) = client(Policy::new().endpoints(endpoints), step);
        let lost = failed(&load(&client, 100, 100, anywhere).await);
        assert_eq!(lost, [0; 0], "{primary}");
    }
}

/// The primary tier says that its quota is spent for so many `seconds`, or only refuses.
fn spent(seconds: u64, is_stated: bool, now: u64) -> Step {
    let left = seconds.saturating_sub(now / 1_000);
    match (left, is_stated) {
        (0, _) => served(),
        (_, true) => busy(&left.to_string()).header("x-ratelimit-remaining", "0"),
        (_, false) => Step::status(429),
    }
}

pub(super) fn paced_tiers() -> Policy {
    let endpoints = set("a").named("api.test").unwrap();
    (paced().not_applied_statuses([StatusCode::TOO_MANY_REQUESTS]))
        .endpoints(endpoints.fallback(["http://z"]).unwrap())
}

#[tokio::test(start_paused = true)]
async fn calls_go_back_to_a_fallback_that_has_been_down() {
    for fault in [Step::refused(), Step::status(503), Step::hang()] {
        // The second quota outlasts `max_wait`.
        for (seconds, is_stated) in [(600, true), (5_000, true), (5_000, false)] {
            let fault = fault.clone();
            let step = move |request: &Call, now| match request.uri().host() {
                Some("a") => spent(seconds, is_stated, now),
                _ if (5_000..9_000).contains(&now) => fault.clone(),
                _ => served(),
            };
            let (client, log) = client(paced_tiers(), step);
            let lost = failed(&load(&client, 50, 160, order).await);
            assert_eq!(lost, [0; 0], "{seconds} {is_stated}");
            assert!(last_request(&log) < 40_000, "{}", last_request(&log));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn calls_go_back_to_a_primary_tier_that_has_been_down_while_the_fallback_is_spent() {
    let step = |request: &Call, now| match request.uri().host() {
        Some("z") if now >= 1_000 => spent(5_000, true, now),
        Some("a") if now < 4_000 => Step::refused(),
        _ => served(),
    };
    let (client, log) = client(paced_tiers(), step);
    assert_eq!(failed(&load(&client, 20, 150, order).await), [0; 0]);
    assert!(last_request(&log) < 7_000, "{}", last_request(&log));
}

#[tokio::test(start_paused = true)]
async fn a_batch_waits_for_its_quota_rather_than_be_lost_at_a_fallback_that_stays_down() {
    for (method, ejection, most_lost) in [
        ("GET", Some(Ejection::new()), 0),
        ("GET", None, 0),
        ("POST", Some(Ejection::new()), 20),
    ] {
        let step = |request: &Call, now| match request.uri().host() {
            Some("a") => spent(600, true, now),
            _ => Step::status(500).after(ms(5)),
        };
        let endpoints = set("a").fallback(["http://z"]).unwrap().ejection(ejection);
        // With no timeout, only `max_wait` ends the pauses between the trials.
        let policy = paced_tiers().endpoints(endpoints).total_timeout(None);
        let (client, log) = client(policy, step);
        let answers = load(&client, 0, 500, |_| request(method, "/orders", "")).await;
        assert!(failed(&answers).len() <= most_lost, "{method} {ejection:?}");
        let log = log.lock().unwrap();
        let trials = log.iter().filter(|it| it.1.starts_with("http://z"));
        assert!(trials.count() < 50, "{method} {ejection:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn no_call_tests_a_tier_while_its_health_check_fails() {
    let step = |request: &Call, now| match request.uri().host() {
        Some("a") => spent(600, true, now),
        _ if now < 20_000 => Step::status(503),
        _ => served(),
    };
    let back = Instant::now() + ms(20_000);
    let policy = paced_tiers().health_check(move |_| async move { Instant::now() >= back });
    let (client, log) = client(policy, step);
    load(&client, 10, 50, |_| request("POST", "/orders", "")).await;
    assert!((20_000..30_000).contains(&last_request(&log)));
    assert!(!(log.lock().unwrap().iter()).any(|it| (1_000..20_000).contains(&it.0)));
}

#[tokio::test(start_paused = true)]
async fn a_call_that_neither_tier_can_take_ends_after_half_a_minute() {
    let step = |request: &Call, now| match request.uri().host() {
        Some("a") => spent(5_000, true, now),
        _ => Step::refused(),
    };
    let (client, _) = client(paced_tiers(), step);
    let start = Instant::now();
    let answers = load(&client, 10, 300, order).await;
    assert_eq!(end(&answers[299]), (Outcome::Deferred, 0));
    assert!(
        (ms(30_000)..ms(45_000)).contains(&start.elapsed()),
        "{:?}",
        start.elapsed()
    );
}

#[tokio::test(start_paused = true)]
async fn a_short_outage_of_the_primary_tier_does_not_leave_calls_to_a_fallback_that_refuses_all() {
    let step = |request: &Call, now| match request.uri().host() {
        Some("z") => Step::status(429),
        _ if now < 150 => Step::status(503),
        _ => served(),
    };
    let endpoints = set("ab").fallback(["http://z"]).unwrap();
    let (client, _) = client(Policy::new().endpoints(endpoints), step);
    assert_eq!(failed(&load(&client, 2, 1_000, anywhere).await), [0; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_fallback_that_has_failed_with_the_primary_tier_is_used_when_it_alone_is_back() {
    for (method, fault) in [("POST", Step::status(503)), ("GET", Step::refused())] {
        let step = move |request: &Call, now| match request.uri().host() {
            Some("z") if now < 4_000 => fault.clone(),
            Some("z") => served(),
            _ => Step::status(503),
        };
        let endpoints = set("ab").fallback(["http://z"]).unwrap();
        let (client, _) = client(Policy::new().endpoints(endpoints), step);
        let answers = load(&client, 100, 200, |_| request(method, "/orders", "")).await;
        let late = failed(&answers).into_iter().filter(|it| *it > 90);
        assert!(late.count() <= 5, "{method}");
    }
}

#[tokio::test(start_paused = true)]
async fn without_ejection_retries_go_back_to_a_fallback_that_was_down() {
    let step = |request: &Call, now| match request.uri().host() {
        Some("z") if now < 1_000 => Step::refused(),
        Some("z") => served(),
        _ => Step::status(503),
    };
    let endpoints = set("a").fallback(["http://z"]).unwrap().ejection(None);
    let (client, _) = client(Policy::new().endpoints(endpoints), step);
    let lost = failed(&load(&client, 500, 40, anywhere).await);
    assert!(lost.iter().all(|it| *it < 10), "{lost:?}");
}

#[tokio::test(start_paused = true)]
async fn retries_find_out_that_the_fallback_is_back_while_the_primary_tier_is_not_ejected() {
    let many = "abcdefghijklmnopqrst";
    for (primary, failure, fault) in [
        ("a", Step::status(429), Step::status(503)),
        ("abc", Step::status(429), Step::status(503)),
        (many, Step::status(500), Step::status(503)),
        (many, Step::status(500), Step::status(429)),
    ] {
        let step = move |request: &Call, now| match request.uri().host() {
            Some("z") if now < 15_000 => fault.clone(),
            Some("z") => served(),
            _ => failure.clone(),
        };
        let endpoints = set(primary).fallback(["http://z"]).unwrap();
        let (client, _) = client(Policy::new().endpoints(endpoints), step);
        let lost = failed(&load(&client, 2_000, 20, anywhere).await);
        assert!(lost.last() < Some(&11), "{primary} {lost:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_busy_primary_tier_that_hangs_gets_no_calls_after_five_seconds_until_it_is_back() {
    for (method, most_lost) in [("GET", 0), ("POST", 280)] {
        let step = |request: &Call, now| match request.uri().host() {
            Some("a" | "b") if (1_000..30_000).contains(&now) => Step::hang(),
            _ => served(),
        };
        let endpoints = set("ab").fallback(["http://z"]).unwrap();
        let (client, log) = client(Policy::new().endpoints(endpoints), step);
        let lost = failed(&load(&client, 20, 2_500, |_| request(method, "/orders", "")).await);
        assert!(lost.len() <= most_lost, "{method}: {}", lost.len());
        let log = log.lock().unwrap();
        let mut last = log.iter().filter(|it| it.0 >= 48_000);
        assert!(last.all(|it| !it.1.starts_with("http://z")), "{method}");
    }
}

#[tokio::test(start_paused = true)]
async fn neither_a_pause_nor_the_first_calls_of_a_slow_route_move_calls_to_the_fallback() {
    let step = |request: &Call, now: u64| match request.uri().path() {
        "/export" => Step::ok().after(ms(12_000)),
        _ if (1_000..5_000).contains(&now) => Step::ok().after(ms(5_000 - now)),
        _ => served(),
    };
    let endpoints = set("a").fallback(["http://z"]).unwrap();
    let (client, log) = client(Policy::new().endpoints(endpoints), step);
    let call = |number| match number {
        120..300 => request("GET", "/export", ""),
        _ => anywhere(number),
    };
    assert_eq!(failed(&load(&client, 50, 320, call).await), [0; 0]);
    assert!((log.lock().unwrap().iter()).all(|it| it.1.starts_with("http://a")));
}

#[tokio::test(start_paused = true)]
async fn the_attempts_that_a_short_stall_has_left_hanging_eject_nothing_later() {
    let step = |_: &Call, now| match now {
        1_000..2_000 => Step::hang(),
        _ => served(),
    };
    let endpoints = set("a").fallback(["http://z"]).unwrap();
    let (client, log) = client(Policy::new().endpoints(endpoints), step);
    let write = |_| request("POST", "/orders", "");
    let later = async {
        tokio::time::sleep(ms(10_000)).await;
        load(&client, 0, 50, write).await
    };
    let (_, later) = tokio::join!(load(&client, 20, 100, write), later);
    assert_eq!(failed(&later), [0; 0]);
    assert!((log.lock().unwrap().iter()).all(|it| it.1.starts_with("http://a")));
}

#[tokio::test(start_paused = true)]
async fn the_queue_does_not_flood_a_fallback_that_is_back() {
    let fallback = with_places(10, 503, |_| 50);
    let step = move |request: &Call, now| match request.uri().host() {
        Some("a") => spent(3_000, true, now),
        _ if (2_000..6_000).contains(&now) => Step::refused(),
        _ => fallback(request, now),
    };
    let (client, _) = client(paced_tiers(), step);
    assert_eq!(failed(&load(&client, 10, 800, order).await).len(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_copy_returns_to_an_endpoint_that_was_down_rather_than_hang_beside_its_attempt() {
    let step = |request: &Call, now| match request.uri().host() {
        Some("z") => Step::hang(),
        _ if now < 50 => Step::refused().after(ms(1)),
        _ => served(),
    };
    let endpoints = set("a").fallback(["http://z"]).unwrap();
    let (client, log) = client(Policy::new().endpoints(endpoints), step);
    assert_eq!(failed(&load(&client, 0, 10, anywhere).await), [0; 0]);
    assert!(last_request(&log) < 16_000, "{}", last_request(&log));
}

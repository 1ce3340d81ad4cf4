//! The balancer does no worse than chance.

use std::future::ready;
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use tokio::time::sleep;
use tower::Layer;
use tower_safe_retry::test_util::Step;
use tower_safe_retry::{
    Backoff, Breaker, Deadline, Endpoints, Pacing, PerEndpoint, Policy, SafeRetry, SafeRetryLayer,
    State, Target,
};

use super::{
    Call, anywhere, client, failed, last_request, load, number_of, order, paced, served, server,
};
use crate::support::fleet::{Fleet, set};
use crate::support::{ms, request, steady};

/// The replica `a` answers with this `status` at once, and the others take 100 ms.
fn with_one(status: u16) -> impl Fn(&Call, u64) -> Step {
    move |request, _| match request.uri().host() {
        Some("a") => Step::status(status),
        _ => Step::ok().after(ms(100)),
    }
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_refuses_quickly_attracts_no_calls() {
    for status in [404, 429] {
        let (client, _) = client(
            Policy::new().max_attempts(1).endpoints(set("ab")),
            with_one(status),
        );
        let lost = failed(&load(&client, 5, 2_000, anywhere).await).len();
        assert!(lost < 130, "{lost}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_only_attempt_of_a_call_is_rarely_a_probe() {
    for gap in [10, 5_000] {
        let (client, _) = client(
            Policy::new().max_attempts(1).endpoints(set("abc")),
            with_one(503),
        );
        let lost = failed(&load(&client, gap, 600, anywhere).await).len();
        assert!(lost < 60, "{lost}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_fallback_serves_while_the_name_has_never_resolved() {
    for is_absent in [false, true] {
        let look_up = move |_| {
            ready(
                is_absent
                    .then(Vec::<IpAddr>::new)
                    .ok_or(io::Error::other("no answer")),
            )
        };
        let endpoints = Endpoints::resolve_with("http://api.test", look_up).unwrap();
        let (client, log) = client(
            Policy::new().endpoints(endpoints.fallback(["http://z"]).unwrap()),
            |_, _| served(),
        );
        assert_eq!(
            (
                failed(&load(&client, 0, 10, order).await),
                last_request(&log)
            ),
            (vec![], 0)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn addresses_that_come_in_turn_keep_their_clients() {
    let (turn, clients) = (AtomicU32::new(0), Arc::new(AtomicU32::new(0)));
    let look_up = move |_| {
        let first = turn.fetch_add(8, SeqCst);
        let address = |index| IpAddr::from(Ipv4Addr::from_bits((10 << 24) + index % 20));
        ready(Ok::<_, io::Error>(
            (first..first + 8).map(address).collect::<Vec<_>>(),
        ))
    };
    let (count, server) = (clients.clone(), server(|_, _| served()).0);
    let per_endpoint = PerEndpoint::new(move |_: &Target| {
        count.fetch_add(1, SeqCst);
        server.clone()
    });
    let endpoints = Endpoints::resolve_with("http://api.test", look_up).unwrap();
    load(
        &SafeRetry::new(per_endpoint, Policy::new().endpoints(endpoints)),
        200,
        1_500,
        order,
    )
    .await;
    assert_eq!(clients.load(SeqCst), 20);
}

#[tokio::test(start_paused = true)]
async fn the_wait_for_one_broken_object_does_not_close_every_replica() {
    let step = |request: &Call, _| match request.uri().path() {
        "/orders/3" => Step::status(503).header("retry-after", "3000"),
        _ => served(),
    };
    let (client, _) = client(
        Policy::new().endpoints(set("ab").named("api.test").unwrap()),
        step,
    );
    assert_eq!(failed(&load(&client, 100, 50, order).await), [3]);
}

#[tokio::test(start_paused = true)]
async fn the_wait_for_one_broken_object_leaves_no_call_to_a_replica_that_refuses_all() {
    for latency in [10, 8_000] {
        let step = move |request: &Call, _| match (request.uri().host(), number_of(request)) {
            (Some("b"), _) => Step::status(429).after(ms(5)),
            (_, number) if number % 10 == 3 => Step::status(503).header("retry-after", 60),
            _ => Step::ok().after(ms(latency)),
        };
        let (client, _) = client(Policy::new().endpoints(set("ab")), step);
        let anywhere = |number| request("GET", &format!("/orders/{number}"), "");
        let lost = failed(&load(&client, 0, 100, anywhere).await);
        assert!(lost.iter().all(|it| it % 10 == 3), "{latency}: {lost:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_short_outage_of_many_replicas_does_not_use_up_the_attempts() {
    let step = |_: &Call, now| match now {
        0..100 => Step::refused().after(ms(1)),
        _ => served(),
    };
    let (client, _) = client(Policy::new().endpoints(set("abcdefgh")), step);
    let lost = failed(&load(&client, 0, 200, anywhere).await).len();
    assert!(lost < 10, "{lost}");
}

#[tokio::test(start_paused = true)]
async fn one_request_that_is_told_to_wait_holds_no_route_whose_answers_are_slow() {
    let step = |request: &Call, _| match number_of(request) {
        5 | 6 => Step::status(503).header("retry-after", 60),
        _ => Step::ok().after(ms(4_000)),
    };
    let (client, _) = client(Policy::new().endpoints(set("ab")), step);
    let anywhere = |number| request("GET", &format!("/orders/{number}"), "");
    assert_eq!(failed(&load(&client, 50, 100, anywhere).await), [5, 6]);
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_fails_now_and_then_is_not_given_up_for_one_that_refuses_all() {
    for status in [404, 429] {
        let step = move |request: &Call, _| match request.uri().host() {
            Some("a") => Step::status(status),
            _ if number_of(request).is_multiple_of(5) => Step::applied_then_lost(),
            _ => served(),
        };
        let (client, _) = client(Policy::new().endpoints(set("ab")), step);
        let write = |number| request("POST", &format!("/orders/{number}"), "");
        // Chance would lose 60%.
        let lost = failed(&load(&client, 100, 1_000, write).await).len();
        assert!(lost < 650, "{lost}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_name_is_looked_up_again_when_all_its_addresses_answer_with_errors() {
    for status in [503, 429] {
        let lookups = AtomicU32::new(0);
        let look_up = move |_| {
            let last = lookups.fetch_add(1, SeqCst).min(1) as u8;
            ready(Ok::<_, io::Error>(vec![IpAddr::from([10, 0, 0, last])]))
        };
        let endpoints = Endpoints::resolve_with("http://api.test", look_up).unwrap();
        let policy = Policy::new().backoff(Backoff::constant(ms(300)));
        let step = move |request: &Call, _| match request.uri().host() {
            Some("10.0.0.0") => Step::status(status),
            _ => served(),
        };
        let (client, _) = client(policy.endpoints(endpoints), step);
        assert_eq!(failed(&load(&client, 20, 50, order).await), [0; 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_name_that_gives_its_addresses_in_turn_is_looked_up_before_the_retries_go() {
    // If all are broken, the lookups go back to twice a second.
    for (broken, lost, most_lookups) in [(1..4, 0, 6), (0..9, 400, 24)] {
        let lookups = Arc::new(AtomicU32::new(0));
        let turn = lookups.clone();
        let look_up = move |_| {
            let last = (turn.fetch_add(1, SeqCst) % 9) as u8;
            ready(Ok::<_, io::Error>(vec![IpAddr::from([10, 0, 0, last])]))
        };
        let endpoints = Endpoints::resolve_with("http://api.test", look_up).unwrap();
        let step = move |request: &Call, _| {
            let address: Ipv4Addr = request.uri().host().unwrap().parse().unwrap();
            match broken.contains(&address.octets()[3]) {
                true => Step::status(500).after(ms(1)),
                false => served(),
            }
        };
        let (client, _) = client(steady().endpoints(endpoints), step);
        assert_eq!(failed(&load(&client, 24, 400, order).await).len(), lost);
        assert!(lookups.load(SeqCst) <= most_lookups, "{lookups:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_is_down_is_ejected_although_the_other_refuses_all() {
    let step = |request: &Call, now| match request.uri().host() {
        Some("a") => Step::status(404),
        _ if now < 2_000 => Step::ok(),
        _ => Step::refused(),
    };
    let (client, _) = client(Policy::new().endpoints(set("ab")), step);
    let answers = load(&client, 10, 500, |_| request("POST", "/orders", "")).await;
    let lost = answers.iter().filter(|it| it.is_err()).count();
    assert!(lost < 15, "{lost}");
}

#[tokio::test(start_paused = true)]
async fn the_breaker_opens_long_before_each_of_many_replicas_has_lost_a_write() {
    let origins = (0..200).map(|it| format!("http://10.0.0.{it}"));
    let policy = Policy::new().breaker(Breaker::new());
    let (client, _) = client(
        policy.endpoints(Endpoints::new(origins).unwrap()),
        |_, now| match now {
            0..500 => Step::status(503),
            _ => served(),
        },
    );
    let answers = load(&client, 1, 500, |_| request("POST", "/orders", "")).await;
    let lost = failed(&answers).len();
    assert!(lost < 60, "{lost}");
}

#[tokio::test(start_paused = true)]
async fn a_retry_is_no_probe_while_a_replica_is_well() {
    let fleet = Fleet::new(steady().endpoints(set("abc")));
    fleet.set("ab", Step::status(503)).load("GET", 50).await;
    sleep(ms(10_000)).await;
    fleet.take();
    fleet.get().await.unwrap();
    assert!(matches!(&*fleet.take().0, "ac" | "bc"));
}

#[tokio::test(start_paused = true)]
async fn a_call_that_all_replicas_refuse_backs_off() {
    for pacing in [None, Some(Pacing::new())] {
        let policy = steady().pacing(pacing).endpoints(set("abcdefgh"));
        let (client, log) = client(policy, |_, now| match now {
            0..50 => Step::status(429),
            _ => served(),
        });
        let answers = load(&client, 0, 1, |_| request("GET", "/orders", "")).await;
        assert_eq!(failed(&answers), [0; 0]);
        assert_eq!(log.lock().unwrap().len(), 3);
    }
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_has_long_hung_ties_up_one_call_at_a_time_and_is_still_taken_back() {
    let (client, log) = client(Policy::new().endpoints(set("ab")), |request, now| {
        match (request.uri().host(), now) {
            (Some("a"), ..600_000) => Step::ok().after(ms(600_000)),
            _ => served(),
        }
    });
    let answers = load(&client, 1_000, 700, |_| request("GET", "/orders", "")).await;
    assert_eq!(failed(&answers), [0; 0]);
    let sent_to_a = |times: std::ops::Range<u64>| {
        let is_counted = |(at, uri): &&(u64, String)| times.contains(at) && uri.contains("//a:");
        log.lock().unwrap().iter().filter(is_counted).count()
    };
    // A read that hangs gets its copy after 15 s.
    let (hanging, back) = (sent_to_a(300_000..600_000), sent_to_a(650_000..700_000));
    assert!(hanging <= 20 && back >= 10, "{hanging} and {back}");
}

#[tokio::test(start_paused = true)]
async fn a_call_that_has_failed_on_all_replicas_backs_off_before_each_further_retry() {
    for endpoints in [set("ab"), set("a").fallback(["http://z"]).unwrap()] {
        let (client, log) = client(steady().endpoints(endpoints), |_, _| Step::status(503));
        load(&client, 0, 1, anywhere).await;
        let times: Vec<_> = log.lock().unwrap().iter().map(|it| it.0).collect();
        assert_eq!(times, [0, 0, 100, 200]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_replica_whose_answers_are_still_to_come_is_not_given_up_for_one_that_refuses_all() {
    let step = |request: &Call, now| match request.uri().host() {
        Some("a") => Step::status(429).after(ms(4)),
        _ if now == 0 && number_of(request).is_multiple_of(5) => Step::status(503).after(ms(5)),
        _ => Step::ok().after(ms(10_000)),
    };
    let (client, _) = client(Policy::new().endpoints(set("ab")), step);
    let call = |number| request("GET", &format!("/orders/{number}"), "");
    assert_eq!(failed(&load(&client, 0, 100, call).await), [0; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_busy_replica_that_hangs_is_ejected_although_the_other_refuses_all() {
    let policy = Policy::new().attempt_timeout(ms(5_000)).max_attempts(1);
    let layer = SafeRetryLayer::new(policy.endpoints(set("ab")));
    let (server, _) = server(|request, _| match request.uri().host() {
        Some("a") => Step::status(404),
        _ => Step::hang(),
    });
    let (client, watch) = (layer.layer(server), async {
        sleep(ms(6_000)).await;
        layer.snapshot().endpoints[1].state
    });
    let (_, state) = tokio::join!(load(&client, 2, 3_000, anywhere), watch);
    assert_eq!(state, State::EndpointEjected);
}

#[tokio::test(start_paused = true)]
async fn the_probes_of_a_spent_quota_do_not_go_to_replicas_that_are_down() {
    let step = |request: &Call, now| match request.uri().host() {
        Some(host) if host < "i" => Step::status(503),
        _ if (10_000..30_000).contains(&now) => Step::status(429),
        _ => served(),
    };
    let endpoints = set("abcdefghijklmnopqrstuvwxyz");
    let (client, log) = client(paced().endpoints(endpoints), step);
    assert_eq!(failed(&load(&client, 50, 400, anywhere).await), [0; 0]);
    assert!(last_request(&log) < 35_000, "{}", last_request(&log));
}

#[tokio::test(start_paused = true)]
async fn a_call_whose_deadline_leaves_no_time_for_a_retry_is_no_free_probe() {
    let step = |request: &Call, _| match request.uri().host() {
        Some("a") => Step::ok().after(ms(1_600)),
        _ => Step::hang(),
    };
    let (client, _) = client(Policy::new().endpoints(set("abc")), step);
    let every_other_is_short = |number| {
        let total = ms(if number % 2 == 0 { 3_700 } else { 45_000 });
        let mut request = anywhere(number);
        (request.extensions_mut()).insert(Deadline::after(ms(16_000 * number) + total));
        request
    };
    let lost = failed(&load(&client, 16_000, 150, every_other_is_short).await).len();
    assert!(lost <= 10, "{lost}");
}

#[tokio::test(start_paused = true)]
async fn a_retry_does_not_test_a_replica_that_has_failed() {
    let step = |request: &Call, _| match request.uri().host() < Some("l") {
        true => Step::status(500).after(ms(5)),
        false => served(),
    };
    let replicas = set("abcdefghijklmnopqrst");
    let (client, _) = client(Policy::new().endpoints(replicas), step);
    let routes = ["/orders", "/users", "/files", "/search", "/tags"];
    let by_route = |number| request("GET", routes[number as usize % 5], "");
    let lost = failed(&load(&client, 45_000, 300, by_route).await).len();
    assert!(lost <= 6, "{lost}");
}

#[tokio::test(start_paused = true)]
async fn rare_calls_seldom_wait_for_a_replica_that_hangs_and_still_find_it_back() {
    let (gap, back) = (20_000, 20_000 * 200);
    let step = move |request: &Call, now| match request.uri().host() {
        Some("a") if now < back => Step::hang(),
        _ => served(),
    };
    let (client, log) = client(Policy::new().endpoints(set("abc")), step);
    assert_eq!(failed(&load(&client, gap, 260, anywhere).await), [0; 0]);
    let log = log.lock().unwrap();
    let to_a = log.iter().filter(|it| it.1.starts_with("http://a"));
    let (hung, served): (Vec<_>, Vec<_>) = to_a.partition(|it| it.0 < back);
    assert!(hung.len() <= 20 && served.len() >= 8, "{hung:?} {served:?}");
}

#[tokio::test(start_paused = true)]
async fn the_probes_of_a_route_do_not_all_go_to_a_broken_replica() {
    let step = |request: &Call, now| match (request.uri().host(), request.uri().path(), now) {
        (Some("a"), ..) | (_, "/reports", 5_000..10_000) => Step::status(503).after(ms(4)),
        _ => served(),
    };
    let policy = Policy::new().breaker(Breaker::new()).endpoints(set("ab"));
    let (client, _) = client(policy, step);
    let by_route = |number| request("POST", ["/orders", "/reports"][number as usize % 2], "");
    let mut lost = failed(&load(&client, 20, 1_500, by_route).await);
    lost.retain(|number| number % 2 == 1 && 20 * number > 11_000);
    assert!(lost.len() <= 25, "{}", lost.len());
}

#[tokio::test(start_paused = true)]
async fn rare_calls_probe_each_ejected_replica_and_not_only_the_first() {
    let step = |request: &Call, now| match (request.uri().host(), now) {
        (Some("a"), _) | (Some("b"), ..5_000) => Step::status(503).after(ms(4)),
        _ => served(),
    };
    let (client, log) = client(Policy::new().endpoints(set("abc")), step);
    load(&client, 10, 300, anywhere).await;
    sleep(ms(10_000)).await;
    load(&client, 10_000, 100, anywhere).await;
    let is_back = |it: &&(u64, String)| it.0 >= 5_000 && it.1.starts_with("http://b");
    let served = log.lock().unwrap().iter().filter(is_back).count();
    assert!(served >= 10, "{served}");
}

#[tokio::test(start_paused = true)]
async fn replicas_that_have_begun_to_refuse_get_no_more_calls_than_by_chance() {
    let step = |request: &Call, now| match (request.uri().host(), now) {
        (Some("a" | "b"), 5_000..) => Step::status(429).after(ms(4)),
        (Some("a" | "b"), _) => served(),
        _ => Step::ok().after(ms(30)),
    };
    let policy = Policy::new().max_attempts(1);
    let (client, _) = client(policy.endpoints(set("abc").ejection(None)), step);
    let lost = failed(&load(&client, 80, 1_500, anywhere).await).len();
    assert!(lost <= 1_000, "{lost}");
}

#[tokio::test(start_paused = true)]
async fn a_replica_comes_back_even_if_no_call_has_the_time_to_be_a_free_probe() {
    let step = |request: &Call, now| match (request.uri().host(), now) {
        (Some("a"), ..10_000) => Step::status(503).after(ms(950)),
        _ => served(),
    };
    let policy = Policy::new().total_timeout(ms(1_000));
    let (client, log) = client(policy.endpoints(set("ab")), step);
    load(&client, 10, 3_000, anywhere).await;
    let is_back = |it: &&(u64, String)| it.0 >= 20_000 && it.1.starts_with("http://a");
    let served = log.lock().unwrap().iter().filter(is_back).count();
    assert!(served >= 100, "{served}");
}

#[tokio::test(start_paused = true)]
async fn a_quick_replica_that_begins_to_hang_looks_quick_no_longer_although_deadlines_are_tight() {
    let step = |request: &Call, now| match (request.uri().host(), now) {
        (Some("a"), ..2_000) => served(),
        (Some("a"), _) => Step::hang(),
        _ => Step::ok().after(ms(200)),
    };
    let policy = Policy::new().total_timeout(ms(400));
    let (client, _) = client(policy.endpoints(set("ab")), step);
    let lost = failed(&load(&client, 500, 400, anywhere).await).len();
    assert!(lost <= 220, "{lost}");
}

#[tokio::test(start_paused = true)]
async fn a_quick_replica_that_begins_to_hang_loses_its_calls_before_the_first_times_out() {
    let step = |request: &Call, now| match (request.uri().host(), now) {
        (Some("a"), ..5_000) => Step::ok().after(ms(2)),
        (Some("a"), _) => Step::hang(),
        _ => Step::ok().after(ms(300)),
    };
    let policy = Policy::new().total_timeout(ms(10_000));
    let (client, _) = client(policy.endpoints(set("ab")), step);
    let lost = failed(&load(&client, 100, 150, anywhere).await).len();
    assert!(lost <= 15, "{lost}");
}

#[tokio::test(start_paused = true)]
async fn writes_that_fail_on_all_other_replicas_return_to_one_on_which_they_failed_long_ago() {
    let step = |request: &Call, now| match (request.method().as_str(), request.uri().host(), now) {
        ("GET", ..) | (_, Some("a"), 30_000..) | (_, Some("b" | "c"), ..30_000) => served(),
        _ => Step::status(500).after(ms(4)),
    };
    let (client, _) = client(Policy::new().endpoints(set("abc")), step);
    let call = |number: u64| match number % 4 {
        0 => request("GET", "/stock", ""),
        _ => request("POST", "/orders", ""),
    };
    let lost = failed(&load(&client, 500, 400, call).await).len();
    assert!(lost <= 60, "{lost}");
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_refuses_all_is_not_preferred_for_good_to_those_that_have_once_hung() {
    let step = |request: &Call, now| match (request.uri().host(), now) {
        (Some("a"), 100_000..) => Step::status(429).after(ms(4)),
        (Some("b" | "c"), 100_000..150_000) => Step::hang(),
        _ => served(),
    };
    let policy = paced().max_attempts(1).total_timeout(ms(500));
    let (client, _) = client(policy.endpoints(set("abc")), step);
    let mut lost = Vec::new();
    for size in [30, 6, 10, 10, 10, 10, 10, 10] {
        lost.push(failed(&load(&client, 0, size, anywhere).await).len());
        sleep(ms(100_000)).await;
    }
    assert!(lost[4..].iter().sum::<usize>() <= 10, "{lost:?}");
}

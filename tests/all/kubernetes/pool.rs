//! The choice among many endpoints, and by their load.

use std::collections::HashSet;
use std::future::ready;

use http::{Request, Response};
use tower::{Layer, ServiceExt, service_fn};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{Endpoints, Outcome, Policy, ReplayBody, ResumeLayer, SafeRetry};

use crate::support::fleet::{Fleet, set};
use crate::support::{blob, chunked, end, failures, hosts, ms, play, request, steady};

fn many(count: u32) -> Endpoints {
    Endpoints::new((0..count).map(|index| format!("http://{index}.pod"))).unwrap()
}

fn share(fleet: &Fleet, host: char) -> usize {
    fleet.take_times(host).len()
}

#[tokio::test(start_paused = true)]
async fn a_small_difference_in_latency_starves_nobody_and_a_large_one_does() {
    let fleet = Fleet::new(steady().endpoints(set("abc")));
    fleet
        .set("ab", Step::ok().after(ms(4)))
        .set("c", Step::ok().after(ms(6)));
    fleet.load("GET", 300).await;
    assert!(share(&fleet, 'c') > 70);
    fleet
        .set("c", Step::ok().after(ms(80)))
        .load("GET", 300)
        .await;
    assert!(share(&fleet, 'c') <= 3);
}

#[tokio::test(start_paused = true)]
async fn a_fast_failure_attracts_no_calls() {
    let fleet = Fleet::new(steady().endpoints(set("abc").ejection(None)));
    fleet
        .set("ab", Step::ok().after(ms(10)))
        .set("c", Step::status(500));
    assert!(failures(&fleet.every(5, 600, || request("POST", "/", "")).await) < 150);
}

#[tokio::test(start_paused = true)]
async fn open_streams_count_as_load() {
    let server = service_fn(|request: Request<ReplayBody>| {
        let response = Response::builder().header("pod", request.uri().host().unwrap());
        ready(response.body(chunked(&blob(10, 1), 5)))
    });
    let client = ResumeLayer::new(Policy::new())
        .layer(SafeRetry::new(server, steady().endpoints(set("ab"))));
    let call = async || {
        client
            .clone()
            .oneshot(request("GET", "/", ""))
            .await
            .unwrap()
    };
    let stream = call().await;
    for _ in 0..20 {
        assert_ne!(call().await.headers()["pod"], stream.headers()["pod"]);
    }
}

#[tokio::test(start_paused = true)]
async fn one_call_tries_each_of_many_endpoints_once_and_then_the_fallback() {
    let endpoints = many(300).fallback(["http://dr"]).unwrap();
    let policy = steady()
        .retry_unsent(true)
        .max_attempts(301)
        .endpoints(endpoints);
    let (answer, mock) = play(policy, [Step::refused()], request("POST", "/", "")).await;
    assert_eq!(end(&answer), (Outcome::RetryExhausted, 301));
    assert_eq!(
        (
            hosts(&mock).iter().collect::<HashSet<_>>().len(),
            &*hosts(&mock)[300]
        ),
        (301, "dr")
    );
}

#[tokio::test(start_paused = true)]
async fn of_many_endpoints_those_that_fail_are_ejected_and_found_again() {
    let pods = |letter| (0..30).map(move |index| format!("http://{letter}{index}"));
    let fleet = Fleet::new(steady().endpoints(Endpoints::new(pods('a').chain(pods('b'))).unwrap()));
    fleet.set("a", Step::status(503)).load("GET", 1_000).await;
    fleet.take();
    assert_eq!(failures(&fleet.load("GET", 400).await), 0);
    assert!(share(&fleet, 'a') <= 40);
    fleet.set("a", Step::ok()).load("GET", 500).await;
    fleet.take();
    fleet.load("GET", 400).await;
    let share = share(&fleet, 'a');
    assert!((160..240).contains(&share), "{share}");
}

#[tokio::test(start_paused = true)]
async fn each_of_many_endpoints_gets_its_share() {
    let mock = Mock::new([]);
    let client = SafeRetry::new(mock.clone(), steady().seed(1).endpoints(many(100)));
    for _ in 0..2_000 {
        client
            .clone()
            .oneshot(request("GET", "/", ""))
            .await
            .unwrap();
    }
    let hosts = hosts(&mock);
    assert_eq!(hosts.iter().collect::<HashSet<_>>().len(), 100);
    let number = |host: &&String| host.trim_end_matches(".pod").parse::<u32>().unwrap();
    let first_half = hosts.iter().filter(|host| number(host) < 50).count();
    assert!((900..1_100).contains(&first_half), "{first_half}");
}

//! `SafeRetryLayer::reload`.

use std::future::ready;
use std::sync::{Arc, Mutex};

use http::{Request, Response};
use tokio::time::sleep;
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_safe_retry::Outcome::{
    BudgetExhausted, CircuitOpen, Deferred, RetryExhausted, ShuttingDown, Success,
};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{Breaker, Budget, Endpoints, Policy, ReplayBody, SafeRetryLayer, Shutdown};

use crate::support::{busy, end, get, hosts, ms, request, steady, times};

#[tokio::test(start_paused = true)]
async fn new_calls_get_the_new_rules_on_any_thread_and_running_ones_keep_theirs() {
    let layer = SafeRetryLayer::new(steady().max_attempts(5));
    let client = layer.layer(Mock::new([Step::status(503)]));
    let running = tokio::spawn(client.clone().oneshot(get()));
    sleep(ms(150)).await;
    let other = layer.clone();
    std::thread::spawn(move || other.reload(steady().max_attempts(2)))
        .join()
        .unwrap();
    assert_eq!(end(&client.oneshot(get()).await), (RetryExhausted, 2));
    assert_eq!(end(&running.await.unwrap()), (RetryExhausted, 5));
}

#[tokio::test(start_paused = true)]
async fn a_spent_budget_a_pause_and_an_open_breaker_outlive_a_reload() {
    let policies: [(fn() -> Policy, _, _); 3] = [
        (
            || steady().budget(Budget::new().reserve(2)),
            Step::status(503),
            (BudgetExhausted, 1),
        ),
        (|| steady().shared_pause(true), busy("600"), (Deferred, 0)),
        (
            || steady().breaker(Breaker::new().failures(1).hold_for(ms(0))),
            Step::status(503),
            (CircuitOpen, 0),
        ),
    ];
    for (policy, step, expected) in policies {
        for with_endpoints in [false, true] {
            if with_endpoints && expected.0 == CircuitOpen {
                continue;
            }
            let policy = || {
                policy()
                    .endpoints(with_endpoints.then(|| Endpoints::new(["http://api.test"]).unwrap()))
            };
            let layer = SafeRetryLayer::new(policy());
            let client = layer.layer(Mock::new([step.clone()]));
            client.clone().oneshot(get()).await.unwrap();
            layer.reload(policy());
            assert_eq!(end(&client.oneshot(get()).await), expected);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn earned_retries_stay_as_many_under_another_ratio() {
    let budget =
        |retries, successes| steady().budget(Budget::new().reserve(0).ratio(retries, successes));
    let layer = SafeRetryLayer::new(budget(100, 500).max_attempts(1));
    let script = (0..11).map(|number| Step::status(if number < 10 { 200 } else { 503 }));
    let client = layer.layer(Mock::new(script));
    for _ in 0..11 {
        client.clone().oneshot(get()).await.unwrap();
    }
    layer.reload(budget(1, 5).max_attempts(50));
    assert_eq!(end(&client.oneshot(get()).await), (BudgetExhausted, 3));
}

#[tokio::test(start_paused = true)]
async fn an_ejected_endpoint_stays_ejected_and_the_new_list_can_be_replaced() {
    let hosts = Arc::new(Mutex::new(Vec::new()));
    let server = service_fn(|request: Request<ReplayBody>| {
        let host = request.uri().host().unwrap().to_owned();
        let status = if host == "dead" { 503 } else { 200 };
        hosts.lock().unwrap().push(host);
        ready(Response::builder().status(status).body(()))
    });
    let set = |other| Endpoints::new(["http://dead", other]).unwrap();
    let layer = SafeRetryLayer::new(steady().seed(1).endpoints(set("http://a")));
    let mut client = layer.layer(server);
    let mut visited = async || {
        for _ in 0..50 {
            assert_eq!(end(&client.call(request("GET", "/", "")).await).0, Success);
        }
        let mut hosts = std::mem::take(&mut *hosts.lock().unwrap());
        hosts.sort();
        hosts.dedup();
        hosts
    };
    assert_eq!(visited().await, ["a", "dead"]);
    let newer = set("http://b");
    layer.reload(steady().endpoints(newer.clone()));
    assert_eq!(visited().await, ["b"]);
    newer.replace(["http://c"]).unwrap();
    assert_eq!(visited().await, ["c"]);
}

#[tokio::test(start_paused = true)]
async fn the_shutdown_signal_outlives_a_reload() {
    let shutdown = Shutdown::new();
    let layer = SafeRetryLayer::new(steady().shutdown(shutdown.clone()));
    layer.reload(steady());
    shutdown.begin();
    assert_eq!(
        end(&layer.layer(Mock::new([])).oneshot(get()).await),
        (ShuttingDown, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn a_wait_named_to_a_call_from_before_the_reload_holds_later_calls() {
    let policy = || {
        steady()
            .max_attempts(1)
            .endpoints(Endpoints::new(["http://api.test"]).unwrap())
    };
    let layer = SafeRetryLayer::new(policy());
    let mut client = layer.layer(Mock::new([Step::status(503)
        .header("retry-after", "600")
        .after(ms(10))]));
    let running = client.call(get());
    layer.reload(policy());
    running.await.unwrap();
    assert_eq!(end(&client.oneshot(get()).await), (Deferred, 0));
}

#[tokio::test(start_paused = true)]
async fn a_call_keeps_its_wait_when_the_list_changes_under_it() {
    let set = |primary, fallback| {
        let endpoints = Endpoints::new([primary]).unwrap().named("api.test");
        endpoints.unwrap().fallback([fallback]).unwrap()
    };
    for status in [429, 503] {
        for change in ["replace", "reload", "swap the tiers"] {
            let endpoints = set("http://a", "http://b");
            let layer = SafeRetryLayer::new(steady().endpoints(endpoints.clone()));
            let wait = |seconds| Step::status(status).header("retry-after", seconds);
            let mock = Mock::new([wait("5"), wait("1"), Step::ok()]);
            let call = tokio::spawn(layer.layer(mock.clone()).oneshot(get()));
            sleep(ms(500)).await;
            match change {
                "replace" => {
                    endpoints.replace(["http://c"]).unwrap();
                    endpoints.replace(["http://a"]).unwrap();
                }
                "reload" => layer.reload(steady().endpoints(set("http://a", "http://b"))),
                _ => layer.reload(steady().endpoints(set("http://b", "http://a"))),
            }
            assert_eq!(end(&call.await.unwrap()), (Success, 3));
            let earliest = if hosts(&mock)[2] == "a" { 5_000 } else { 1_000 };
            assert!(times(&mock)[2] >= earliest, "{status}, {change}");
        }
    }
}

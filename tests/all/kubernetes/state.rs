//! What an operator sees of the shared state.

use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use serde_json::json;
use tokio::time::sleep;
use tower::{Layer, ServiceExt};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{Breaker, Endpoints, EventKind, Pacing, Policy, SafeRetryLayer};

use crate::support::fleet::{Fleet, set};
use crate::support::{RequestExt, failures, get, logged, ms, request, steady};

/// Runs `test` with `policy` and an observer. Returns the changes that it saw, and the log.
fn changes(policy: Policy, test: impl AsyncFnOnce(Fleet)) -> (Vec<String>, String) {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let record = seen.clone();
    let policy = policy.observer(move |event| {
        if let EventKind::StateChanged(change) = event.kind() {
            let part = change.part.as_deref().unwrap_or("-");
            let line = format!(
                "{} {} {part}: {}",
                change.state, change.origin, change.reason
            );
            record.lock().unwrap().push(line);
        }
    });
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    let log = logged(|| runtime.block_on(async { test(Fleet::new(policy)).await }));
    (std::mem::take(&mut seen.lock().unwrap()), log)
}

#[test]
fn each_change_of_an_endpoint_gives_one_event_and_one_line() {
    let endpoints = set("ab");
    let (seen, log) = changes(steady().endpoints(endpoints.clone()), async |fleet| {
        fleet.set("a", Step::refused()).load("GET", 50).await;
        fleet.set("a", Step::ok()).load("GET", 200).await;
        endpoints.replace(["http://a:80", "http://c"]).unwrap();
        fleet.get().await.unwrap();
    });
    assert_eq!(
        seen,
        [
            "endpoint_ejected http://a:80 -: no connection can be made",
            "endpoint_ready http://a:80 -: an attempt has succeeded",
            "endpoint_ready http://c -: it has joined the list",
            "endpoint_removed http://b:80 -: it has left the list",
        ]
    );
    assert_eq!(log.matches(": endpoint ").count(), 4, "{log}");
    assert!(log.contains("no connection can be made"));
}

#[test]
fn an_outage_of_a_thousand_calls_logs_a_handful_of_lines() {
    for (policy, states) in [(Policy::mesh(), 2), (Policy::new(), 0)] {
        let (seen, log) = changes(policy, async |fleet| {
            assert!(
                failures(
                    &fleet
                        .set("a", Step::status(503))
                        .every(10, 1_000, get)
                        .await
                ) > 900
            );
            fleet.set("a", Step::ok()).every(500, 80, get).await;
            fleet.set("a", Step::status(500)).send(get()).await.unwrap();
        });
        let expected = [
            "circuit_open api.test -: it is unavailable or does not answer",
            "circuit_closed api.test -: an attempt was answered",
        ];
        assert_eq!(seen, expected[..states]);
        assert!(
            log.lines().count() <= 16 && log.contains("suppressed"),
            "{log}"
        );
    }
}

#[test]
fn the_circuit_of_a_route_is_named_unless_paths_are_hidden() {
    for (hides, route) in [(false, "GET /search"), (true, "GET")] {
        let (seen, _) = changes(Policy::mesh().hide_paths(hides), async |fleet| {
            fleet
                .set_path("a", "/search", Step::status(503))
                .send(get())
                .await
                .unwrap();
            fleet
                .every(1, 30, || {
                    request("GET", "http://api.test/search?q=s3cret", "")
                })
                .await;
        });
        assert_eq!(
            seen,
            [format!(
                "circuit_open api.test {route}: it is unavailable or does not answer"
            )]
        );
    }
}

#[test]
fn a_quota_that_is_spent_and_renewed_gives_two_events() {
    let (seen, _) = changes(steady().pacing(Pacing::new()), async |fleet| {
        let says = |count| {
            let step = Step::ok()
                .header("x-ratelimit-resource", "core")
                .header("x-ratelimit-reset", "5");
            step.header("x-ratelimit-remaining", count)
        };
        fleet.set("a", says("0")).send(get()).await.unwrap();
        fleet.set("a", says("500")).every(1, 100, get).await;
    });
    assert_eq!(
        seen,
        [
            "quota_spent api.test core: the server says that nothing remains",
            "quota_available api.test core: the server accepts all that is sent",
        ]
    );
}

/// Stored snapshots must stay readable, so fields may be added here, and none changed.
#[tokio::test(start_paused = true)]
async fn a_snapshot_has_each_part_and_no_secret() {
    let policy = (steady().retry_unsent(true).max_attempts(1))
        .endpoints(
            Endpoints::new(["http://a"])
                .unwrap()
                .ejection(tower_safe_retry::Ejection::new().failures(1)),
        )
        .breaker(Breaker::new())
        .pacing(Pacing::new().at_most(10, ms(2_000)));
    let (layer, mock) = (SafeRetryLayer::new(policy), Mock::new([Step::refused()]));
    let call = || {
        let request = request("GET", "/orders?s3cret", "").header("authorization", "s3cret");
        layer.layer(mock.clone()).oneshot(request)
    };
    call().await.unwrap_err();
    let (_, snapshot) = tokio::join!(join_all([call(), call()]), async {
        sleep(ms(1)).await;
        layer.snapshot()
    });
    let (down, name) = ("no connection can be made", "endpoints");
    let quota = |rate: Option<f64>, max_in_flight: Option<u32>| {
        json!({"origin": name, "bucket": null, "state": "quota_available", "reason": null, "rate": rate,
            "max_in_flight": max_in_flight, "remaining": null, "in_flight": 0, "waiting": 0})
    };
    assert_eq!(
        json!(snapshot),
        json!({
            "circuits": [{"origin": name, "route": null, "state": "circuit_open", "reason": down, "waiting": 2}],
            "endpoints": [{"origin": "http://a", "is_fallback": false, "state": "endpoint_ejected", "reason": down,
                "in_flight": 0, "latency_seconds": 0.001}],
            "quotas": [quota(None, Some(256)), quota(Some(5.0), None)],
            "budgets": [{"origin": name, "balance": 250}],
        })
    );
}

#[tokio::test(start_paused = true)]
async fn the_circuit_of_an_origin_that_is_no_longer_called_is_forgotten() {
    let layer = SafeRetryLayer::new(Policy::mesh());
    for host in ["http://a/", "http://b/"] {
        layer
            .layer(Mock::new([]))
            .oneshot(request("GET", host, ""))
            .await
            .unwrap();
        sleep(ms(61_000)).await;
    }
    let origins: Vec<_> = layer
        .snapshot()
        .circuits
        .into_iter()
        .map(|it| it.origin)
        .collect();
    assert_eq!(origins, ["b"]);
}

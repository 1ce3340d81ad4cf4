//! The metrics, as a Prometheus exporter renders them.

use std::future::ready;

use http::{Request, Response};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tokio::time::{sleep, timeout};
use tower::limit::ConcurrencyLimit;
use tower::{Layer, ServiceExt, service_fn};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{Breaker, Budget, Endpoints, ReplayBody, SafeRetryLayer};

use crate::support::{busy, get, ms, play, post, request, steady};

/// Runs `test` on paused time, with a recorder of its own.
fn recorded(test: impl AsyncFnOnce(PrometheusHandle)) {
    let recorder = PrometheusBuilder::new().build_recorder();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build();
    metrics::with_local_recorder(&recorder, || {
        runtime.unwrap().block_on(test(recorder.handle()))
    });
}

#[track_caller]
fn assert_has(handle: &PrometheusHandle, lines: &[&str]) {
    let text = handle.render().replace('"', "'");
    for line in lines {
        assert!(
            text.lines()
                .any(|other| other.strip_prefix("safe_retry_") == Some(line)),
            "{line} is not in\n{text}"
        );
    }
}

#[test]
fn calls_attempts_durations_and_the_budget_are_counted() {
    recorded(async |handle| {
        let policy = steady()
            .metrics("shop")
            .budget(Budget::new().reserve(10).refill_every(ms(60_000)));
        let script = [
            Step::status(503).after(ms(400)),
            Step::refused(),
            Step::ok(),
        ];
        play(policy.clone(), script, get()).await.0.unwrap();
        play(policy.clone(), [Step::status(429)], post())
            .await
            .0
            .unwrap();
        play(
            policy.hedge_after(ms(200)),
            [Step::hang(), Step::ok()],
            get(),
        )
        .await
        .0
        .unwrap();
        assert_has(
            &handle,
            &[
                "calls_total{client='shop',outcome='success'} 2",
                "calls_total{client='shop',outcome='not_idempotent'} 1",
                "attempts_total{client='shop',result='2xx'} 2",
                "attempts_total{client='shop',result='5xx'} 1",
                "attempts_total{client='shop',result='429'} 1",
                "attempts_total{client='shop',result='connect'} 1",
                "attempts_total{client='shop',result='none'} 1",
                "retries_total{client='shop'} 2",
                "hedges_total{client='shop'} 1",
                "call_duration_seconds_sum{client='shop'} 0.8",
                "attempt_duration_seconds_count{client='shop'} 6",
                "wait_seconds_sum{client='shop'} 0.2",
                "calls_in_flight{client='shop'} 0",
                "budget_balance{client='shop',origin='api.test'} 7",
            ],
        );
    });
}

#[test]
fn the_gauges_of_running_and_held_calls_come_back_when_those_are_dropped() {
    recorded(async |handle| {
        let layer = SafeRetryLayer::new(steady().metrics("shop").shared_pause(true));
        let client = layer.layer(Mock::new([Step::hang(), busy("20")]));
        let call = |delay| {
            let client = client.clone();
            async move {
                sleep(ms(delay)).await;
                assert!(timeout(ms(1_000), client.oneshot(get())).await.is_err());
            }
        };
        let midway = async {
            sleep(ms(500)).await;
            assert_has(
                &handle,
                &[
                    "calls_in_flight{client='shop'} 3",
                    "calls_held{client='shop'} 1",
                ],
            );
        };
        tokio::join!(call(0), call(1), call(2), midway);
        assert_has(
            &handle,
            &[
                "calls_in_flight{client='shop'} 0",
                "calls_held{client='shop'} 0",
                "calls_total{client='shop',outcome='dropped'} 3",
            ],
        );
    });
}

#[test]
fn each_endpoint_shows_its_health() {
    recorded(async |handle| {
        let endpoints = Endpoints::new(["http://dead", "http://a"])
            .unwrap()
            .fallback(["http://dr"])
            .unwrap();
        let server = service_fn(|request: Request<ReplayBody>| {
            let status = if request.uri().host() == Some("dead") {
                503
            } else {
                200
            };
            ready(Response::builder().status(status).body(()))
        });
        let client = SafeRetryLayer::new(
            steady()
                .seed(1)
                .metrics("shop")
                .endpoints(endpoints.clone()),
        )
        .layer(server);
        for _ in 0..50 {
            client
                .clone()
                .oneshot(request("GET", "/", ""))
                .await
                .unwrap();
        }
        let up =
            |host, value| format!("endpoint_up{{client='shop',endpoint='http://{host}'}} {value}");
        assert_has(&handle, &[&up("dead", 0), &up("a", 1), &up("dr", 1)]);

        endpoints.replace(["http://b"]).unwrap();
        sleep(ms(1_000)).await;
        client.oneshot(request("GET", "/", "")).await.unwrap();
        assert_has(&handle, &[&up("a", 0), &up("b", 1)]);
    });
}

#[test]
fn neither_traffic_nor_discovery_nor_reloads_add_series_without_bound() {
    recorded(async |handle| {
        let endpoints = Endpoints::new(["http://a"]).unwrap();
        let policy = || {
            steady()
                .metrics("shop")
                .max_attempts(1)
                .endpoints(endpoints.clone())
        };
        let layer = SafeRetryLayer::new(policy());
        let mut series = Vec::new();
        for number in 0..1_000 {
            layer.reload(policy());
            endpoints.replace([format!("http://pod{number}")]).unwrap();
            let client = layer.layer(Mock::new([Step::status(500 + number % 400)]));
            for url in [format!("http://host{number}/{number}"), "/".into()] {
                client
                    .clone()
                    .oneshot(request(&format!("M{number}"), &url, ""))
                    .await
                    .unwrap();
            }
            if number % 500 == 499 {
                series.push(handle.render().lines().count());
            }
        }
        assert!(series[0] == series[1] && series[0] < 300, "{series:?}");
    });
}

#[test]
fn calls_that_wait_for_the_breaker_or_for_readiness_show_as_held() {
    recorded(async |handle| {
        let breaker = Breaker::new()
            .failures(1)
            .probe_interval(ms(2_000), ms(2_000));
        let policy = steady()
            .metrics("shop")
            .ready_in_call(true)
            .breaker(breaker);
        let server = Mock::new([Step::status(503), Step::ok().after(ms(1_000))]);
        let client = SafeRetryLayer::new(policy).layer(ConcurrencyLimit::new(server, 1));
        client.clone().oneshot(post()).await.unwrap();
        let other = || {
            client
                .clone()
                .oneshot(request("GET", "http://other.test/", ""))
        };
        let midway = async {
            sleep(ms(500)).await;
            assert_has(&handle, &["calls_held{client='shop'} 2"]);
        };
        let _ = tokio::join!(client.clone().oneshot(post()), other(), other(), midway);
        assert_has(&handle, &["calls_held{client='shop'} 0"]);
    });
}

#[test]
fn the_queue_and_the_limits_of_pacing_are_shown() {
    recorded(async |handle| {
        let pacing = tower_safe_retry::Pacing::new()
            .at_most(2, ms(4_000))
            .max_in_flight(8);
        let client = SafeRetryLayer::new(steady().metrics("shop").pacing(pacing))
            .layer(Mock::new([Step::ok().header("ratelimit-remaining", "70")]));
        let calls = futures_util::future::join_all([(); 5].map(|()| client.clone().oneshot(get())));
        tokio::join!(calls, async {
            sleep(ms(1)).await;
            assert_has(
                &handle,
                &[
                    "calls_queued{client='shop'} 3",
                    "pacing_rate{client='shop',origin='api.test'} 0.5",
                    "pacing_in_flight_limit{client='shop',origin='api.test'} 8",
                    "pacing_remaining{client='shop',origin='api.test'} 70",
                ],
            );
        });
        assert_has(&handle, &["calls_queued{client='shop'} 0"]);
    });
}

#[test]
fn a_fleet_shows_its_members_and_whether_its_store_answers() {
    recorded(async |handle| {
        // The store answers twice, that the fleet has 3 members.
        let replies = std::sync::Mutex::new(vec![vec![0, 0, 0, 0, 3, 0, 0, 0]; 2]);
        let store = move |_, _, _| ready(replies.lock().unwrap().pop().ok_or("gone".into()));
        let pacing =
            tower_safe_retry::test_util::in_fleet(tower_safe_retry::Pacing::new(), "a", store);
        let client = SafeRetryLayer::new(steady().metrics("shop").pacing(pacing))
            .layer(Mock::new([Step::ok().after(ms(200))]));
        for (calls, is_connected) in [(1, 1), (5, 0)] {
            for _ in 0..calls {
                client.clone().oneshot(get()).await.unwrap();
            }
            let connected =
                format!("fleet_connected{{client='shop',origin='api.test'}} {is_connected}");
            assert_has(
                &handle,
                &[
                    "fleet_members{client='shop',origin='api.test'} 3",
                    &connected,
                ],
            );
        }
    });
}

#[test]
fn after_many_deploys_the_endpoints_that_exist_have_a_gauge() {
    recorded(async |handle| {
        let pods = |deploy| (0..30).map(move |pod| format!("http://pod{deploy}-{pod}"));
        let endpoints = Endpoints::new(pods(0)).unwrap();
        let client = SafeRetryLayer::new(steady().metrics("shop").endpoints(endpoints.clone()))
            .layer(Mock::new([]));
        for deploy in 1..=11 {
            endpoints.replace(pods(deploy)).unwrap();
            client
                .clone()
                .oneshot(request("GET", "/", ""))
                .await
                .unwrap();
            sleep(ms(5_000)).await;
        }
        let text = handle.render();
        let gauges = || {
            text.lines()
                .filter(|line| line.starts_with("safe_retry_endpoint_up"))
        };
        assert_eq!(
            gauges()
                .filter(|line| line.contains("pod11-") && line.ends_with(" 1"))
                .count(),
            30
        );
        assert_eq!(gauges().filter(|line| !line.ends_with(" 0")).count(), 30);
    });
}

#[test]
fn each_metric_has_a_description() {
    recorded(async |handle| {
        let policy = steady()
            .metrics("shop")
            .hedge_after(ms(10))
            .pacing(tower_safe_retry::Pacing::new());
        let policy = policy.endpoints(Endpoints::new(["http://api.test"]).unwrap());
        play(policy, [Step::hang(), busy("1"), Step::ok()], get())
            .await
            .0
            .unwrap();
        let text = handle.render();
        let names: Vec<_> = text
            .lines()
            .filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next())
            .collect();
        assert!(names.len() >= 12, "{text}");
        for name in names {
            assert!(text.contains(&format!("# HELP {name} ")), "{name}");
        }
    });
}

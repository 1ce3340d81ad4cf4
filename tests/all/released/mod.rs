//! What users have stored under a release means the same in every later one. Never edit these tests.

mod pacing_config;
mod serialized;

use http::{HeaderName, Method, StatusCode};
use tower_safe_retry::Outcome::{DeadlineExceeded, Deferred, NotIdempotent, RetryExhausted};
use tower_safe_retry::test_util::Step;
use tower_safe_retry::{
    Backoff, Breaker, Budget, Endpoints, Jitter, Policy, PolicyConfig, grpc::Methods,
};

use crate::support::{busy, end, ms, play, request, times};

fn version_1() -> Policy {
    let config: PolicyConfig = toml::from_str(include_str!("policy-config-1.toml")).unwrap();
    Policy::new().with_config(&config)
}

#[test]
fn each_key_of_a_version_1_config_does_what_its_setter_does() {
    let endpoints = Endpoints::new(["http://a:80", "http://b:80"]).unwrap();
    let endpoints = endpoints.fallback(["https://dr.example.test"]).unwrap();
    let backoff = Backoff::exponential(ms(25), ms(250)).factor(3.0);
    let budget = Budget::new().ratio(1, 10).window(ms(20_000)).reserve(50);
    let breaker = Breaker::new().failures(70).probe_interval(ms(10), ms(100));
    let methods = Methods::new()
        .no_side_effects(["shop.Orders/Get"])
        .idempotent(["shop.Orders/Set"])
        .single_message(["shop.Orders"]);
    let service_config =
        r#"{"methodConfig": [{"name": [{"service": "shop.Orders"}], "timeout": "2s"}]}"#;
    let expected = Policy::stripe()
        .max_attempts(3)
        .attempt_timeout(ms(2_000))
        .total_timeout(ms(90_000))
        .max_retry_after(ms(20_000))
        .hedge_at_percentile(0.95)
        .retry_unsent(true)
        .not_applied_statuses([StatusCode::TOO_MANY_REQUESTS])
        .transient_statuses([StatusCode::LOCKED])
        .idempotent_methods([Method::GET, Method::HEAD])
        .key_headers([HeaderName::from_static("x-request-key")])
        .generate_keys(false)
        .quote_keys(true)
        .replay_limit(512 << 10)
        .total_replay_limit(16_000_000)
        .shared_pause(true)
        .mark_exhausted(true)
        .deadline_header(HeaderName::from_static("x-time-left"))
        .ready_in_call(true)
        .seed(1)
        .attempt_spans(true)
        .hide_paths(true)
        .metrics("shop")
        .grpc(service_config.parse().unwrap())
        .backoff(backoff.jitter(Jitter::None))
        .budget(budget.refill_every(ms(2_000)))
        .breaker(breaker.hold_for(ms(1_500)).max_held(9))
        .endpoints(endpoints.named("orders").unwrap())
        .grpc_methods(methods);
    let without_routes = version_1().with_config(&toml::from_str("routes = []").unwrap());
    // Sorted, since a map shows its entries in any order.
    let lines = |policy: Policy| {
        let mut lines: Vec<_> = format!("{policy:#?}").lines().map(str::to_owned).collect();
        lines.sort();
        lines
    };
    assert_eq!(lines(without_routes), lines(expected));
}

#[tokio::test(start_paused = true)]
async fn each_route_of_a_version_1_config_applies() {
    let (search, slow, send) = (("POST", "/search"), ("GET", "/slow"), ("GET", "/send/a"));
    let failing = || Step::status(503);
    for ((method, path), step, outcome, sent) in [
        (search, failing(), RetryExhausted, &[0, 10, 30, 70, 110][..]),
        (search, Step::hang(), DeadlineExceeded, &[0, 310, 630]),
        (search, busy("1"), Deferred, &[0]),
        (slow, Step::hang(), RetryExhausted, &[0, 70, 140]),
        (send, failing(), NotIdempotent, &[0]),
    ] {
        let request = request(method, &format!("http://other.test{path}"), "");
        let (answer, mock) = play(version_1(), [step], request).await;
        assert_eq!((end(&answer).0, &times(&mock)[..]), (outcome, sent));
    }
}

#[tokio::test(start_paused = true)]
async fn the_endpoints_of_a_version_1_config_have_their_name() {
    let (_, mock) = play(version_1(), [], request("GET", "http://orders/", "")).await;
    assert!(matches!(
        mock.received()[0].head().uri.host(),
        Some("a" | "b")
    ));
}

//! The keys for pacing and discovery in version 1 of the policy config. Never edit these tests.

use tower_safe_retry::Outcome::{CircuitOpen, RetryExhausted};
use tower_safe_retry::test_util::Step;
use tower_safe_retry::{Ejection, Endpoints, Pacing, Policy};

use crate::support::{end, ms, play, request, steady};

const WITH_PACING: &str = include_str!("policy-config-1-pacing.toml");

fn with(policy: Policy, config: &str) -> Policy {
    policy.with_config(&toml::from_str(config).unwrap())
}

#[test]
fn each_further_key_does_what_its_setter_does() {
    let ejection = Ejection::new()
        .failures(7)
        .probe_interval(ms(2_000), ms(9_000));
    let ejection = ejection
        .outlier_failures(12)
        .outlier_factor(4.0)
        .outlier_margin(0.25);
    let endpoints = Endpoints::new(["http://a:80", "http://b:80"]).unwrap();
    let endpoints = endpoints.fallback(["https://dr.example.test"]).unwrap();
    let pacing = Pacing::new().at_most(100, ms(60_000)).max_in_flight(8);
    let expected = with(Policy::new(), include_str!("policy-config-1.toml"))
        .wait_for_ready(ms(25_000))
        .health_check_timeout(ms(700))
        .pacing(pacing.max_wait(ms(600_000)).max_queued(5_000))
        .endpoints(endpoints.named("orders").unwrap().ejection(ejection));
    // Sorted, since a map shows its entries in any order.
    let lines = |policy| {
        let text = format!("{:#?}", with(policy, "routes = []"));
        let mut lines: Vec<_> = text.lines().map(str::to_owned).collect();
        lines.sort();
        lines
    };
    assert_eq!(lines(with(Policy::new(), WITH_PACING)), lines(expected));
}

#[test]
fn its_rate_replaces_the_one_that_the_policy_has() {
    let limited = |pacing| {
        format!(
            "{:?}",
            with(Policy::new().pacing(pacing), "pacing.at_most = '100/60s'")
        )
    };
    assert_eq!(
        limited(Pacing::new().at_most(1, ms(1_000))),
        limited(Pacing::new())
    );
}

#[tokio::test(start_paused = true)]
async fn a_route_can_turn_the_wait_for_readiness_off() {
    let outcome = async |path: &str| {
        let policy = with(
            with(steady(), WITH_PACING),
            "breaker = false\nmax_attempts = 1000",
        );
        let request = request("GET", &format!("http://other.test{path}"), "");
        let policy = match path {
            "/impatient" => policy.max_attempts(20),
            _ => policy,
        };
        end(&play(policy, [Step::refused()], request).await.0).0
    };
    assert_eq!(outcome("/").await, CircuitOpen);
    assert_eq!(outcome("/impatient").await, RetryExhausted);
}

#[cfg(feature = "dns")]
#[tokio::test]
async fn its_endpoints_follow_their_name() {
    use tower::{Layer, ServiceExt};
    use tower_safe_retry::{SafeRetryLayer, test_util::Mock};

    use crate::support::hosts;

    let policy = with(
        Policy::new(),
        include_str!("policy-config-1-discovery.toml"),
    );
    let (layer, mock) = (SafeRetryLayer::new(policy), Mock::new([]));
    let request = request("GET", "http://localhost:8080/", "");
    layer.layer(mock.clone()).oneshot(request).await.unwrap();
    assert!(["127.0.0.1", "[::1]"].contains(&&*hosts(&mock)[0]));
    assert!(layer.snapshot().endpoints.last().unwrap().is_fallback);
}

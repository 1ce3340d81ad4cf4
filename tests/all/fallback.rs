//! Credentials stay in the tier that they are meant for.

use http::{HeaderValue, Request};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{Endpoints, Policy, ReplayBody};

use crate::support::{RequestExt, hosts, play, request, steady};

const QUERY: &str =
    "?access_token=s3cret&page_token=7&API%5FKEY=s3cret&key=color&token=s3cret-4f9a27c1e6b8";

fn tiers() -> Endpoints {
    Endpoints::new(["http://a"])
        .unwrap()
        .fallback(["http://b"])
        .unwrap()
}

fn signed(host: &str) -> Request<ReplayBody> {
    let mut request = request(
        "POST",
        &format!("http://me:s3cret@{host}/orders{QUERY}"),
        "",
    )
    .header("accept", "text/plain");
    for name in ["authorization", "cookie", "x-api-key", "private-token"] {
        request = request.header(name, "s3cret");
    }
    for (name, value) in [("x-own", "s3cret"), ("idempotency-key", "order-17")] {
        let mut value = HeaderValue::from_static(value);
        value.set_sensitive(true);
        request.headers_mut().insert(name, value);
    }
    request
}

/// Sends `request` to the primary, to the fallback, and to the primary again.
async fn both_tiers(policy: Policy, request: Request<ReplayBody>) -> Mock<ReplayBody> {
    let script = [Step::refused(), Step::refused(), Step::ok()];
    let (_, mock) = play(policy.retry_unsent(true), script, request).await;
    assert_eq!(hosts(&mock), ["a", "b", "a"]);
    mock
}

/// How many headers of each request have the secret.
fn secrets(mock: &Mock<ReplayBody>) -> Vec<usize> {
    let count = |it: &http::HeaderMap| it.values().filter(|value| *value == "s3cret").count();
    mock.received()
        .iter()
        .map(|it| count(&it.head().headers))
        .collect()
}

#[tokio::test(start_paused = true)]
async fn a_request_loses_its_credentials_at_the_fallback_and_keeps_all_else() {
    let mock = both_tiers(steady().endpoints(tiers()), signed("a")).await;
    assert_eq!(secrets(&mock), [5, 0, 5]);
    let [_, fallback, primary] = [0, 1, 2].map(|it| mock.received()[it].head().clone());
    assert_eq!(fallback.uri, "http://b/orders?page_token=7&key=color");
    assert_eq!(
        (&fallback.headers["idempotency-key"], fallback.headers.len()),
        (&HeaderValue::from_static("order-17"), 2)
    );
    assert_eq!(primary.uri.to_string(), format!("http://a/orders{QUERY}"));
}

#[tokio::test(start_paused = true)]
async fn those_of_a_request_that_names_the_fallback_do_not_reach_the_primary() {
    let mock = both_tiers(steady().endpoints(tiers()), signed("b")).await;
    assert_eq!(secrets(&mock), [0, 5, 0]);
}

#[tokio::test(start_paused = true)]
async fn the_tiers_can_share_them() {
    let policies = [
        steady().endpoints(tiers().share_credentials(true)),
        #[cfg(feature = "serde")]
        steady().with_config(&toml::from_str("[endpoints]\nprimary = 'http://a'\nfallback = 'http://b'\nshare_credentials = true").unwrap()),
    ];
    for policy in policies {
        let mock = both_tiers(policy, signed("a")).await;
        assert_eq!(secrets(&mock), [5; 3]);
        assert_eq!(
            mock.received()[1].head().uri.to_string(),
            format!("http://b/orders{QUERY}")
        );
    }
}

#[cfg(feature = "reqwest-0_13")]
#[tokio::test]
async fn with_reqwest_the_default_headers_stay_away_too_and_a_refusal_is_still_proof() {
    use tower_safe_retry::reqwest_0_13::{RequestBuilderExt, build};

    use crate::support::quick;
    use crate::support::server::{closed_port, scripted};

    let ((primary, _socket), (fallback, record)) = (closed_port(), scripted(&[429, 200]).await);
    let endpoints = Endpoints::new([&primary])
        .unwrap()
        .fallback([fallback])
        .unwrap();
    let policy = quick()
        .endpoints(endpoints)
        .not_applied_statuses([http::StatusCode::TOO_MANY_REQUESTS]);
    let mut defaults = signed("a").into_parts().0.headers;
    defaults.remove("idempotency-key");
    let (client, retry) = build(
        reqwest::Client::builder()
            .no_proxy()
            .default_headers(defaults),
        policy,
    )
    .unwrap();

    let request = client
        .post(format!("{primary}orders{QUERY}"))
        .basic_auth("me", Some("s3cret"));
    assert_eq!(
        request.with_retry(&retry).send().await.unwrap().status(),
        200
    );
    for seen in record.all() {
        assert!(
            seen.headers.values().all(|value| value != "s3cret"),
            "{:?}",
            seen.headers
        );
        assert_eq!(
            [&seen.headers["authorization"], &seen.headers["accept"]],
            ["", "text/plain"]
        );
    }
}

//! Endpoints that follow a name.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};
use tower::{BoxError, Layer, ServiceExt};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{Endpoints, Outcome, Policy, PolicyConfig, ReplayBody, SafeRetryLayer};

use crate::support::server::{Protocol, client, scripted};
use crate::support::{Answer, end, failures, hosts, ms, report, request, steady, through, times};

/// The answer to each lookup, as a list of addresses or a word for a fault, and when each was made.
#[derive(Clone)]
struct Dns(Arc<Mutex<(&'static str, Vec<u128>)>>);

impl Dns {
    /// Each lookup takes 10 ms.
    fn start(answer: &'static str) -> (Self, Endpoints) {
        let (dns, started) = (
            Self(Arc::new(Mutex::new((answer, Vec::new())))),
            Instant::now(),
        );
        let state = dns.0.clone();
        let lookup = move |host: String| {
            let (answer, times) = &mut *state.lock().unwrap();
            times.push(started.elapsed().as_millis());
            let answer = *answer;
            async move {
                sleep(if answer == "hang" {
                    ms(u64::MAX)
                } else {
                    ms(10)
                })
                .await;
                assert!(host == "orders.shop" && answer != "panic");
                if let Some(message) = answer.strip_prefix("error: ") {
                    return Err(std::io::Error::other(message).into());
                }
                let addresses = answer.split_whitespace().map(str::parse::<IpAddr>);
                addresses
                    .collect::<Result<Vec<_>, _>>()
                    .map_err(BoxError::from)
            }
        };
        (
            dns,
            Endpoints::resolve_with("http://orders.shop:8080", lookup).unwrap(),
        )
    }

    fn set(&self, answer: &'static str) {
        self.0.lock().unwrap().0 = answer;
    }

    fn times(&self) -> Vec<u128> {
        self.0.lock().unwrap().1.clone()
    }
}

async fn get(layer: &SafeRetryLayer, mock: &Mock<ReplayBody>) -> Answer {
    layer
        .layer(mock.clone())
        .oneshot(request("GET", "http://orders.shop:8080/", ""))
        .await
}

fn listed(layer: &SafeRetryLayer) -> Vec<String> {
    layer
        .snapshot()
        .endpoints
        .into_iter()
        .map(|it| it.origin)
        .collect()
}

#[tokio::test(start_paused = true)]
async fn calls_wait_for_the_first_answer_and_then_use_each_address() {
    let (_, endpoints) = Dns::start("10.0.0.1 fd00::1 10.0.0.1");
    let (layer, mock) = (
        SafeRetryLayer::new(steady().endpoints(endpoints)),
        Mock::new([Step::ok().after(ms(1))]),
    );
    assert_eq!(
        failures(&join_all([(); 2].map(|()| get(&layer, &mock))).await),
        0
    );
    assert_eq!(times(&mock), [10, 10]);
    assert_eq!(
        listed(&layer),
        ["http://10.0.0.1:8080", "http://[fd00::1]:8080"]
    );
    assert_ne!(hosts(&mock)[0], hosts(&mock)[1]);

    let other_port = request("GET", "http://orders.shop:9090/", "");
    layer.layer(mock.clone()).oneshot(other_port).await.unwrap();
    assert_eq!(hosts(&mock)[2], "orders.shop");
}

#[tokio::test(start_paused = true)]
async fn an_address_that_leaves_gets_no_new_attempt_and_finishes_those_it_has() {
    let (dns, endpoints) = Dns::start("10.0.0.1");
    let layer = SafeRetryLayer::new(steady().endpoints(endpoints));
    let mock = Mock::new([Step::ok().after(ms(9_000)), Step::ok()]);
    let (slow, _) = tokio::join!(get(&layer, &mock), async {
        sleep(ms(100)).await;
        dns.set("10.0.0.2");
        sleep(ms(5_000)).await;
        get(&layer, &mock).await
    });
    assert_eq!(end(&slow), (Outcome::Success, 1));
    assert_eq!(
        (hosts(&mock), dns.times()),
        (vec!["10.0.0.1".into(), "10.0.0.2".into()], vec![0, 5_010])
    );
}

#[tokio::test(start_paused = true)]
async fn a_lookup_that_fails_in_any_way_keeps_the_last_list() {
    let (dns, endpoints) = Dns::start("10.0.0.1");
    let layer = SafeRetryLayer::new(steady().endpoints(endpoints));
    sleep(ms(100)).await;
    for answer in ["", "error", "panic", "hang", "10.0.0.2"] {
        assert_eq!(listed(&layer), ["http://10.0.0.1:8080"]);
        dns.set(answer);
        sleep(ms(20_000)).await;
    }
    assert_eq!(listed(&layer), ["http://10.0.0.2:8080"]);
}

#[tokio::test(start_paused = true)]
async fn an_endpoint_that_is_down_brings_a_lookup_soon_but_no_storm_of_them() {
    let (dns, endpoints) = Dns::start("10.0.0.1");
    let policy = steady()
        .max_attempts(12)
        .retry_unsent(true)
        .endpoints(endpoints);
    get(&SafeRetryLayer::new(policy), &Mock::new([Step::refused()]))
        .await
        .unwrap_err();
    assert_eq!(dns.times(), [0, 510, 1_020]);
}

#[tokio::test(start_paused = true)]
async fn a_name_without_addresses_ends_each_call_in_time_and_unsent() {
    let layer = SafeRetryLayer::new(
        Policy::mesh()
            .total_timeout(None)
            .endpoints(Dns::start("").1),
    );
    let answer = get(&layer, &Mock::new([])).await;
    assert_eq!(end(&answer), (Outcome::DeadlineExceeded, 0));
    assert!(report(&answer).elapsed() == ms(45_000) && !report(&answer).may_have_applied());
    assert!(
        answer
            .unwrap_err()
            .to_string()
            .contains("no lookup has found an address")
    );
}

#[tokio::test(start_paused = true)]
async fn the_lookups_end_with_the_last_clone() {
    let (dns, endpoints) = Dns::start("10.0.0.1");
    let layer = SafeRetryLayer::new(steady().endpoints(endpoints));
    get(&layer, &Mock::new([])).await.unwrap();
    drop(layer);
    sleep(ms(1)).await;
    assert_eq!((Arc::strong_count(&dns.0), dns.times()), (1, vec![0]));
}

#[tokio::test(start_paused = true)]
async fn a_reload_strands_no_call_and_keeps_the_addresses_until_its_own_lookup() {
    let policy = |answer| steady().endpoints(Dns::start(answer).1);
    let (layer, mock) = (SafeRetryLayer::new(policy("hang")), Mock::new([]));
    tokio::join!(get(&layer, &mock), async {
        sleep(ms(100)).await;
        layer.reload(policy("10.0.0.1"));
    })
    .0
    .unwrap();
    layer.reload(policy("hang"));
    get(&layer, &mock).await.unwrap();
    assert_eq!(times(&mock), [110, 110]);
}

#[test]
fn a_set_that_is_made_outside_a_runtime_starts_with_its_first_call() {
    let endpoints = Endpoints::resolve("http://localhost:1").unwrap();
    assert!(Endpoints::resolve("localhost").is_err());
    for _ in 0..2 {
        let (runtime, mock) = (tokio::runtime::Runtime::new().unwrap(), Mock::new([]));
        let policy = steady().endpoints(endpoints.clone());
        runtime
            .block_on(through(policy, mock.clone(), request("GET", "/", "")))
            .unwrap();
        assert!(["127.0.0.1", "[::1]"].contains(&hosts(&mock)[0].as_str()));
    }
}

#[tokio::test]
async fn a_config_names_what_the_system_resolves() {
    let (url, _) = scripted(&[200]).await;
    let text = format!(
        "endpoints.resolve = '{}'",
        url.replace("127.0.0.1", "localhost")
    );
    let config: PolicyConfig = toml::from_str(&text).unwrap();
    let answer = through(
        Policy::new().with_config(&config),
        client(Protocol::Http1),
        request("GET", "/", ""),
    )
    .await;
    assert_eq!(answer.unwrap().status(), 200);
    assert!(
        toml::from_str::<PolicyConfig>(&format!("{text}\nendpoints.primary = ['http://a']"))
            .is_err()
    );
}

#[test]
fn an_invalid_endpoint_is_named_without_its_password() {
    for text in [
        "http://me:s3?cret@a",
        "http://me:s3#cret@a:1/",
        "me:s3://cret@a",
        "http://a/?s3@cret",
    ] {
        let message = Endpoints::new([text]).unwrap_err().to_string();
        assert!(
            !message.contains("s3") && !message.contains("cret"),
            "{message}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_name_without_an_address_loses_its_list_after_a_minute_and_a_failed_lookup_does_not() {
    for (answer, is_lost) in [
        ("", true),
        (
            "error: failed to lookup address information: Name or service not known",
            true,
        ),
        (
            "error: failed to lookup address information: Temporary failure in name resolution",
            false,
        ),
        ("hang", false),
    ] {
        let (dns, endpoints) = Dns::start("10.0.0.1");
        let (layer, mock) = (
            SafeRetryLayer::new(steady().endpoints(endpoints)),
            Mock::new([]),
        );
        get(&layer, &mock).await.unwrap();
        dns.set(answer);
        sleep(ms(60_000)).await;
        assert_eq!(listed(&layer).len(), 1);
        sleep(ms(15_000)).await;
        assert_eq!(listed(&layer).is_empty(), is_lost, "{answer}");
        assert_eq!(get(&layer, &mock).await.is_err(), is_lost);
        assert_eq!(mock.received().len(), 2 - usize::from(is_lost));

        dns.set("10.0.0.2");
        get(&layer, &mock).await.unwrap();
        assert_eq!(hosts(&mock).last().unwrap() == "10.0.0.2", is_lost);
    }
}

#[tokio::test(start_paused = true)]
async fn reloads_do_not_keep_a_lost_name_alive_and_its_calls_go_to_the_fallback() {
    let policy = |answer| steady().endpoints(Dns::start(answer).1.fallback(["http://dr"]).unwrap());
    let (layer, mock) = (SafeRetryLayer::new(policy("10.0.0.1")), Mock::new([]));
    get(&layer, &mock).await.unwrap();
    for _ in 0..4 {
        layer.reload(policy(""));
        sleep(ms(20_000)).await;
    }
    get(&layer, &mock).await.unwrap();
    assert_eq!(hosts(&mock), ["10.0.0.1", "dr"]);
}

#[tokio::test]
async fn the_server_sees_the_name_in_host_and_not_the_address() {
    let (url, record) = scripted(&[200]).await;
    let name = url.replace("127.0.0.1", "orders.shop");
    let lookup = |_| async { Ok::<_, BoxError>([IpAddr::from([127, 0, 0, 1])]) };
    let policy = steady().endpoints(Endpoints::resolve_with(&name, lookup).unwrap());
    let own = crate::support::RequestExt::header(request("GET", "/", ""), "host", "shop.test");
    for request in [request("GET", &name, ""), request("GET", "/", ""), own] {
        through(policy.clone(), client(Protocol::Http1), request)
            .await
            .unwrap();
    }
    let hosts: Vec<_> = record
        .all()
        .iter()
        .map(|it| it.headers["host"].clone())
        .collect();
    let authority = name.trim_start_matches("http://").trim_end_matches('/');
    assert_eq!(hosts, [authority, authority, "shop.test"]);
}

#[tokio::test(start_paused = true)]
async fn the_minute_without_an_address_starts_again_after_one_is_found() {
    let (dns, endpoints) = Dns::start("10.0.0.1");
    let layer = SafeRetryLayer::new(steady().endpoints(endpoints));
    get(&layer, &Mock::new([])).await.unwrap();
    for answer in ["", "10.0.0.1", ""] {
        dns.set(answer);
        sleep(ms(40_000)).await;
        assert_eq!(listed(&layer).len(), 1);
    }
}

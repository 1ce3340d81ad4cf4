//! `Endpoints`.

use std::sync::{Arc, Mutex};

use futures_util::future::join;
use http::Request;
use tokio::time::{sleep, timeout};
use tower_safe_retry::Outcome::{
    BudgetExhausted, CircuitOpen, Deferred, NotIdempotent, PermanentFailure, RetryExhausted,
    Success,
};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{Breaker, Budget, Endpoints, EventKind, Policy, ReplayBody};

use crate::support::fleet::{Fleet, set, with_fallback};
use crate::support::server::Protocol::Http1;
use crate::support::server::{client, closed_port, scripted};
use crate::support::{RequestExt, busy, end, ms, quick, report, request, steady, through};

fn sorted(hosts: &str) -> String {
    let mut hosts: Vec<_> = hosts.chars().collect();
    hosts.sort();
    hosts.into_iter().collect()
}

fn post() -> Request<ReplayBody> {
    request("POST", "/", "")
}

#[test]
fn a_bad_list_is_refused_with_the_entry_and_the_rule() {
    let error = |origin: &str| {
        Endpoints::new(["http://a", origin])
            .unwrap_err()
            .to_string()
    };
    for (origin, rule) in [
        ("", "must start with http"),
        ("b:80", "must start with http"),
        ("ftp://b", "must start with http"),
        ("http://", "must have a host"),
        ("http://b c", "must have a host"),
        ("http://b,c", "must have a host"),
        ("http://::1", "must have a host"),
        ("http://b\nc", "must have a host"),
        ("http://b:", "must have a port"),
        ("http://b:0", "must have a port"),
        ("http://b:65536", "must have a port"),
        ("http://b:eighty", "must have a port"),
        ("http://b/v1", "must not have a path"),
    ] {
        assert!(
            error(origin).contains(&format!("{origin:?} {rule}")),
            "{}",
            error(origin)
        );
    }
    assert_eq!(
        error("http://me:s3cret@b"),
        r#"invalid endpoints: "http://b" must not have user info"#
    );
    assert!(!error("http://b?token=s3cret").contains("s3cret"));
    let none: [&str; 0] = [];
    assert!(
        Endpoints::new(none)
            .unwrap_err()
            .to_string()
            .ends_with("primary endpoints is empty")
    );
    assert!(
        set("a")
            .fallback(none)
            .unwrap_err()
            .to_string()
            .ends_with("fallback endpoints is empty")
    );
    assert!(
        Endpoints::new(std::iter::repeat("http://a"))
            .unwrap_err()
            .to_string()
            .contains("4,096")
    );
    assert!(set("a").named("a/b").is_err());

    let lenient = Endpoints::new([" HTTP://A:80/\n", "http://a", "https://[::1]:8443"]).unwrap();
    assert!(lenient.replace(["http://c", "c"]).is_err());
    assert_eq!(
        format!("{lenient:?}"),
        r#"Endpoints { primary: ["http://a:80", "https://[::1]:8443"], fallback: [], .. }"#
    );
}

#[tokio::test(start_paused = true)]
async fn only_requests_for_the_set_are_directed_and_a_host_header_is_kept() {
    let endpoints = Endpoints::new(["https://a:8443"])
        .unwrap()
        .fallback(["http://z"])
        .unwrap();
    let policy = steady().endpoints(endpoints.named("Orders").unwrap());
    for (uri, expected) in [
        ("/p?q=1", "https://a:8443/p?q=1"),
        ("//other.test/p", "https://a:8443//other.test/p"),
        ("http://orders/p", "https://a:8443/p"),
        ("https://ORDERS:443", "https://a:8443/"),
        ("http://Z:80/p", "https://a:8443/p"),
        ("http://other.test/p", "http://other.test/p"),
        ("http://a:8443/p", "http://a:8443/p"),
        ("https://a/p", "https://a/p"),
        ("http://orders:81/p", "https://a:8443/p"),
        ("http://z@other.test/p", "http://z@other.test/p"),
        ("ws://z/p", "ws://z/p"),
        ("z:80", "z:80"),
    ] {
        let mock = Mock::new([]);
        through(
            policy.clone(),
            mock.clone(),
            request("GET", uri, "").header("host", "z"),
        )
        .await
        .unwrap();
        let head = mock.received()[0].head().clone();
        assert_eq!(
            (
                head.uri.to_string().as_str(),
                head.headers["host"].as_bytes()
            ),
            (expected, &b"z"[..])
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_moves_on_at_once_and_backs_off_only_when_it_has_tried_all() {
    let fleet = Fleet::new(with_fallback("abc").max_attempts(6));
    let answer = fleet.set("abcz", Step::status(503)).get().await;
    let (hosts, times) = fleet.take();
    assert_eq!(
        (end(&answer), times),
        ((RetryExhausted, 6), vec![0, 0, 0, 0, 100, 200])
    );
    assert_eq!((sorted(&hosts[..3]).as_str(), &hosts[3..4]), ("abc", "z"));
    assert!(!hosts[4..].contains('z') && hosts[4..5] != hosts[5..]);
}

#[tokio::test(start_paused = true)]
async fn events_and_the_report_name_the_endpoint_of_each_attempt() {
    let lines = Arc::<Mutex<Vec<_>>>::default();
    let seen = lines.clone();
    let fleet = Fleet::new(with_fallback("a").observer(move |event| {
        if matches!(
            event.kind(),
            EventKind::AttemptStarted(_) | EventKind::AttemptEnded(_) | EventKind::Finished(_)
        ) {
            seen.lock().unwrap().push(format!(
                "{} {}",
                event.endpoint().unwrap(),
                event.authority()
            ));
        }
    }));
    let answer = fleet.set("a", Step::status(503)).get().await;
    let named: Vec<_> = report(&answer)
        .history()
        .iter()
        .map(|attempt| attempt.endpoint())
        .collect();
    assert_eq!(named, [Some("http://a:80"), Some("https://z")]);
    let (a, z) = ("http://a:80 a:80", "https://z z");
    assert_eq!(*lines.lock().unwrap(), [a, a, z, z, z]);
}

#[tokio::test(start_paused = true)]
async fn the_attempt_of_a_dropped_call_ends_with_its_endpoint() {
    let ended = Arc::<Mutex<Vec<_>>>::default();
    let seen = ended.clone();
    let fleet = Fleet::new(with_fallback("a").observer(move |event| {
        if let EventKind::AttemptEnded(attempt) = event.kind() {
            seen.lock()
                .unwrap()
                .extend(attempt.endpoint().map(str::to_owned));
        }
    }));
    assert!(
        timeout(ms(10), fleet.set("a", Step::hang()).get())
            .await
            .is_err()
    );
    assert_eq!(*ended.lock().unwrap(), ["http://a:80"]);
}

#[tokio::test(start_paused = true)]
async fn the_less_busy_endpoint_gets_the_request_and_a_fallback_gets_none() {
    let fleet = Fleet::new(with_fallback("abc"));
    fleet.load("GET", 300).await;
    let hosts = fleet.take().0;
    assert!(
        "abc"
            .chars()
            .all(|host| (75..=125).contains(&hosts.matches(host).count())),
        "{hosts}"
    );

    fleet
        .set("a", Step::ok().after(ms(5_000)))
        .load("GET", 300)
        .await;
    assert_eq!(fleet.take().0.replace(['b', 'c'], ""), "a");
}

#[tokio::test(start_paused = true)]
async fn five_failures_eject_an_endpoint_and_single_probes_bring_it_back() {
    let fleet = Fleet::new(with_fallback("a"));
    fleet.set("a", Step::status(500)).load("GET", 1_200).await;
    assert_eq!(
        fleet.take_times('a'),
        [0, 10, 20, 30, 40, 1_040, 3_040, 7_040, 11_040]
    );
    fleet.set("a", Step::ok()).load("GET", 400).await;
    assert_eq!(
        fleet.take_times('a'),
        (15_040..=15_980).step_by(10).collect::<Vec<_>>()
    );
}

#[tokio::test(start_paused = true)]
async fn an_endpoint_that_fails_far_more_than_its_peer_is_ejected() {
    // `a` fails every second request, so it never has five failures in a row.
    for (peer_period, is_ejected) in [(usize::MAX, true), (20, true), (5, false)] {
        let fleet = Fleet::new(steady().max_attempts(1).endpoints(set("ab")));
        let mut hosts = String::new();
        for _ in 0..400 {
            for (host, period) in [("a", 2), ("b", peer_period)] {
                let fails = (hosts.matches(host).count() + 1) % period == 0;
                fleet.set(host, Step::status(if fails { 500 } else { 200 }));
            }
            fleet.get().await.unwrap();
            hosts += &fleet.take().0;
        }
        assert_eq!(!hosts[200..].contains('a'), is_ejected, "{hosts}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_permanent_failure_a_lost_hedge_and_a_dropped_call_do_not_eject() {
    let fleet = Fleet::new(with_fallback("a"));
    fleet.set("a", Step::status(404)).load("GET", 10).await;
    fleet
        .set("a", Step::error(|| "unknown"))
        .load("GET", 10)
        .await;
    fleet.set("a", Step::hang());
    for _ in 0..10 {
        assert!(timeout(ms(10), fleet.get()).await.is_err());
    }
    assert_eq!(fleet.take().0, "a".repeat(30));

    let hedged = Fleet::new(with_fallback("a").hedge_after(ms(1)));
    hedged.set("a", Step::hang()).load("GET", 10).await;
    assert_eq!(hedged.take().0, "az".repeat(10));
}

#[tokio::test(start_paused = true)]
async fn a_repeatable_request_is_preferred_as_a_probe() {
    let fleet = Fleet::new(with_fallback("a"));
    fleet.set("a", Step::status(503)).load("GET", 6).await;
    let rare_gets = async {
        for _ in 0..200 {
            sleep(ms(95)).await;
            fleet.get().await.unwrap();
        }
    };
    let posts = join(fleet.load("POST", 1_800), rare_gets).await.0;
    assert!(posts.iter().all(|answer| end(answer) == (Success, 1)));
    assert!(fleet.take_times('a').len() >= 5 + 5);
}

#[tokio::test(start_paused = true)]
async fn a_post_avoids_an_endpoint_that_has_just_failed_while_gets_can_test_it() {
    let fleet = Fleet::new(steady().endpoints(set("ab")));
    fleet.set("a", Step::status(503));
    while !fleet.take().0.contains('a') {
        fleet.get().await.unwrap();
    }
    fleet.set("a", Step::ok()).load("POST", 200).await;
    let hosts = fleet.take().0;
    assert!(!hosts[..100].contains('a') && hosts[100..].contains('a'));
}

#[tokio::test(start_paused = true)]
async fn a_probe_that_hangs_does_not_keep_an_endpoint_out() {
    let fleet = Fleet::new(with_fallback("a"));
    fleet.set("a", Step::status(503)).load("GET", 5).await;
    sleep(ms(1_000)).await;
    fleet.set("a", Step::hang()).take();
    let recovery = async {
        sleep(ms(10)).await;
        fleet.set("a", Step::ok()).load("GET", 400).await
    };
    assert_eq!(end(&join(fleet.get(), recovery).await.0), (Success, 2));
    assert_eq!(fleet.take_times('a'), [1_040, 5_040]);
}

#[tokio::test(start_paused = true)]
async fn with_all_ejected_all_are_used_unless_a_breaker_holds_the_calls() {
    let outage = async |policy: Policy, step| {
        let fleet = Fleet::new(policy.endpoints(set("ab")));
        let answers = fleet.set("ab", step).load("POST", 1_000).await;
        (end(answers.last().unwrap()), fleet.take().0.len(), fleet)
    };
    let (last, requests, _) = outage(steady(), Step::status(503)).await;
    assert_eq!((last, requests), ((NotIdempotent, 1), 1_000));
    // A 500 ejects, but it shows that the servers are up.
    assert_eq!(
        outage(steady().breaker(Breaker::new()), Step::status(500))
            .await
            .1,
        1_000
    );

    let (last, requests, fleet) = outage(steady().breaker(Breaker::new()), Step::status(503)).await;
    assert!(
        last == (CircuitOpen, 0) && requests < 50,
        "{last:?} {requests}"
    );
    // The first good probe closes the breaker, and the other endpoint follows at once.
    let answers = fleet.set("ab", Step::ok()).load("POST", 100).await;
    assert!(
        answers[50..]
            .iter()
            .all(|answer| end(answer) == (Success, 1))
    );
    assert!(["ab", "ba"].contains(&&fleet.take().0[..2]));
}

#[tokio::test(start_paused = true)]
async fn the_wait_on_a_503_is_one_endpoints_and_holds_every_call_of_its_route() {
    let unavailable = |seconds| Step::status(503).header("retry-after", seconds);
    let fleet = Fleet::new(steady().endpoints(set("ab")));
    let answers = fleet.set("a", unavailable("5")).load("GET", 600).await;
    assert!(answers.iter().all(|answer| end(answer).0 == Success));
    let asked = fleet.take_times('a');
    assert!(
        asked.len() == 2 && asked[1] - asked[0] >= 5_000,
        "{asked:?}"
    );

    // With none left, a call waits for the first to return, or is deferred.
    let fleet = Fleet::new(steady().endpoints(set("ab")).max_attempts(3));
    fleet
        .set("a", unavailable("2"))
        .set("b", unavailable("60"))
        .get()
        .await
        .unwrap();
    let (hosts, times) = fleet.take();
    assert!(hosts.ends_with('a') && (2_000..=2_200).contains(&times[2]));
    assert_eq!(
        end(&fleet.set("a", unavailable("40")).get().await),
        (Deferred, 1)
    );
    let unsent = fleet.get().await;
    assert_eq!(
        (end(&unsent), report(&unsent).retry_after()),
        ((Deferred, 0), Some(ms(40_000)))
    );
}

#[tokio::test(start_paused = true)]
async fn a_failed_call_reports_an_endpoints_wait_only_while_it_lasts() {
    for (took, left) in [(10, Some(ms(4_990))), (6_000, None)] {
        let fleet = Fleet::new(with_fallback("a").max_attempts(2));
        fleet
            .set("a", Step::status(503).header("retry-after", "5"))
            .set("z", Step::status(500).after(ms(took)));
        let answer = fleet.get().await;
        assert_eq!(
            (end(&answer), report(&answer).retry_after()),
            ((RetryExhausted, 2), left)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_wait_on_a_429_holds_for_its_whole_tier() {
    let fleet = Fleet::new(steady().endpoints(set("ab")).max_attempts(2));
    fleet.set("ab", busy("2")).get().await.unwrap();
    let (hosts, times) = fleet.take();
    assert!(sorted(&hosts) == "ab" && (2_000..=2_200).contains(&times[1]));

    for (is_shared, expected) in [(false, 4), (true, 3)] {
        let fleet = Fleet::new(with_fallback("ab").shared_pause(is_shared));
        assert_eq!(end(&fleet.set("ab", busy("60")).get().await), (Success, 2));
        fleet.get().await.unwrap();
        let (hosts, times) = fleet.take();
        assert_eq!((hosts.matches('z').count(), times), (2, vec![0; expected]));
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_in_doubt_stays_in_its_tier() {
    let hosts = async |primary: Step, request| {
        let fleet = Fleet::new(with_fallback("a").retry_unsent(true));
        let _ = fleet
            .set("a", primary)
            .set("z", Step::status(503))
            .send(request)
            .await;
        fleet.take().0
    };
    assert_eq!(
        hosts(Step::applied_then_lost(), request("GET", "/", "")).await,
        "azaz"
    );
    assert_eq!(
        hosts(Step::applied_then_lost(), post().keyed()).await,
        "aaaa"
    );
    assert_eq!(
        hosts(Step::status(503), request("PUT", "/", "")).await,
        "aaaa"
    );
    assert_eq!(hosts(busy("1"), post().keyed()).await, "aaaa");
    // It may move while it is unsent, and then stays in the fallback.
    assert_eq!(hosts(Step::refused(), post().keyed()).await, "azzz");

    let hedged = Fleet::new(with_fallback("a").hedge_after(ms(1)));
    let declared = post().extension(tower_safe_retry::Idempotency::Idempotent);
    hedged
        .set("a", Step::ok().after(ms(9)))
        .send(declared)
        .await
        .unwrap();
    assert_eq!(hedged.take().0, "aaaa");
}

#[tokio::test(start_paused = true)]
async fn a_421_moves_to_another_endpoint() {
    let run = async |policy, hosts, request| {
        end(&Fleet::new(policy)
            .set(hosts, Step::status(421))
            .send(request)
            .await)
    };
    let get = || request("GET", "http://a/", "");
    assert_eq!(run(with_fallback("a"), "a", get()).await, (Success, 2));
    assert_eq!(
        run(with_fallback("a"), "az", get()).await,
        (PermanentFailure, 2)
    );
    assert_eq!(run(steady(), "a", get()).await, (PermanentFailure, 1));
    assert_eq!(
        run(steady().endpoints(set("ab")), "ab", post()).await,
        (NotIdempotent, 1)
    );
    assert_eq!(
        run(with_fallback("a").retry_unsent(true), "a", post()).await,
        (Success, 2)
    );
}

#[tokio::test(start_paused = true)]
async fn replacing_keeps_the_health_of_the_endpoints_that_stay() {
    let endpoints = set("ab");
    let fleet = Fleet::new(steady().endpoints(endpoints.clone()));
    fleet.set("a", Step::status(503)).load("GET", 30).await;
    fleet.take();
    endpoints.replace(["http://a", "http://c"]).unwrap();
    fleet.load("GET", 20).await;
    assert_eq!(fleet.take().0, "c".repeat(20));
}

#[tokio::test(start_paused = true)]
async fn the_set_has_one_budget_whatever_the_host_header() {
    let budget = Budget::new().reserve(2);
    let fleet = Fleet::new(steady().endpoints(set("ab")).budget(budget));
    fleet.set("ab", Step::status(503));
    for (uri, host, attempts) in [("/", "one", 3), ("/", "two", 1), ("http://b/", "three", 1)] {
        assert_eq!(
            end(&fleet
                .send(request("GET", uri, "").header("host", host))
                .await),
            (BudgetExhausted, attempts)
        );
    }
}

/// A set whose primary endpoint refuses connections.
async fn dead_and_live() -> (
    Policy,
    crate::support::server::Record,
    tokio::net::TcpSocket,
) {
    let ((dead, socket), (live, record)) = (closed_port(), scripted(&[200]).await);
    let endpoints = Endpoints::new([dead])
        .unwrap()
        .fallback([live])
        .unwrap()
        .named("orders");
    (
        quick().endpoints(endpoints.unwrap()).retry_unsent(true),
        record,
        socket,
    )
}

#[tokio::test]
async fn a_post_moves_past_a_dead_replica_over_hyper() {
    let (policy, record, _socket) = dead_and_live().await;
    assert_eq!(
        end(&through(policy, client(Http1), request("POST", "/pay", "10")).await),
        (Success, 2)
    );
    assert_eq!(
        (record.all()[0].path.as_str(), record.bodies()),
        ("/pay", vec!["10".into()])
    );
}

#[cfg(feature = "reqwest-middleware-0_5")]
#[tokio::test]
async fn a_post_moves_past_a_dead_replica_over_reqwest() {
    use tower::ServiceExt;
    use tower_safe_retry::{Report, SafeRetry, SafeRetryLayer};

    let ((policy, record, _socket), reqwest) =
        (dead_and_live().await, crate::support::server::reqwest());
    let url = "http://orders/pay?a=b";
    let service = SafeRetry::new(reqwest.clone(), policy.clone());
    let plain = service
        .oneshot(reqwest.post(url).body("10").build().unwrap())
        .await
        .unwrap();
    let client = reqwest_middleware::ClientBuilder::new(reqwest)
        .with(SafeRetryLayer::new(policy))
        .build();
    for response in [plain, client.post(url).body("10").send().await.unwrap()] {
        let last = Report::of(&response).unwrap().history()[1]
            .endpoint()
            .unwrap();
        assert_eq!(response.url().as_str(), format!("{last}/pay?a=b"));
    }
    assert_eq!(record.bodies(), ["10"; 2]);
}

//! Ejection and circuits are as narrow as the failure, and their probes cost no calls.

use futures_util::future::{join, join_all};
use http::Request;
use tokio::time::sleep;
use tower::buffer::Buffer;
use tower::limit::ConcurrencyLimit;
use tower::{Layer, ServiceExt};
use tower_safe_retry::Outcome::{CircuitOpen, Deferred, Success};
use tower_safe_retry::grpc::TrailersLayer;
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{
    Breaker, Class, Deadline, Ejection, Overrides, Policy, ReplayBody, SafeRetry,
};

use crate::support::fleet::{Fleet, set, with_fallback};
use crate::support::{
    RequestExt, by_host, drain, end, failures, hosts, ms, report, request, steady, streamed,
};

fn at(method: &str, path: &str) -> Request<ReplayBody> {
    request(method, &format!("http://a{path}"), "")
}

fn pay() -> Request<ReplayBody> {
    at("POST", "/pay")
}

fn grpc() -> Request<ReplayBody> {
    at("POST", "/shop.Orders/Create").header("content-type", "application/grpc")
}

/// `Policy::mesh` on the origin `a`, and on three endpoints.
fn meshes() -> [Policy; 2] {
    [None, Some(set("abc"))].map(|endpoints| Policy::mesh().endpoints(endpoints))
}

/// Whether `a` gets no more of 60 GETs, once it has failed like this for 60 others.
async fn is_ejected_by(policy: Policy, step: Step, request: fn() -> Request<ReplayBody>) -> bool {
    let fleet = Fleet::new(policy);
    fleet.set("a", step).every(5, 200, request).await;
    fleet.set("a", Step::ok()).take();
    fleet.every(0, 30, || at("GET", "/")).await;
    !fleet.take().0.contains('a')
}

#[tokio::test(start_paused = true)]
async fn a_route_that_fails_everywhere_is_held_and_costs_the_others_nothing() {
    for fault in [Step::status(503), Step::hang(), Step::applied_then_lost()] {
        for policy in meshes() {
            let fleet = Fleet::new(policy.attempt_timeout(ms(200)));
            fleet
                .set_path("abc", "/search", fault.clone())
                .send(pay())
                .await
                .unwrap();
            let (payments, searches) = join(
                fleet.every(300, 20, pay),
                fleet.every(10, 600, || at("GET", "/search")),
            )
            .await;
            assert!(
                payments
                    .iter()
                    .all(|answer| answer.as_ref().is_ok_and(|it| it.extensions().is_empty()))
            );
            let rejected = searches
                .iter()
                .filter(|answer| end(answer) == (CircuitOpen, 0));
            assert!(rejected.count() > 500, "{fault:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_route_that_fails_everywhere_ejects_nobody_and_ids_do_not_hide_it() {
    let fleet = Fleet::new(with_fallback("abc").breaker(Breaker::new().hold_for(ms(0))));
    fleet.send(pay()).await.unwrap();
    let mut last = None;
    for id in 0..20 {
        let path = format!("/users/{id}");
        last = Some(
            fleet
                .set_path("abcz", &path, Step::status(503))
                .send(at("GET", &path))
                .await,
        );
    }
    assert_eq!(end(&last.unwrap()), (CircuitOpen, 0));
    fleet.take();
    assert_eq!(failures(&fleet.every(0, 90, pay).await), 0);
    let hosts = fleet.take().0;
    assert!(
        "abc".chars().all(|host| hosts.matches(host).count() > 15),
        "{hosts}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_route_that_is_first_called_during_an_outage_is_not_crowded_out() {
    let fleet = Fleet::new(Policy::mesh());
    fleet.set_path("a", "/search", Step::status(503));
    let payments = async {
        sleep(ms(5_000)).await;
        fleet.every(200, 20, pay).await
    };
    let (payments, _) = join(payments, fleet.every(2, 5_000, || at("GET", "/search"))).await;
    assert!(failures(&payments[..4]) > 0 && failures(&payments[4..]) == 0);
}

#[tokio::test(start_paused = true)]
async fn an_outage_of_many_routes_opens_the_origins_circuit() {
    let fleet = Fleet::new(Policy::mesh().max_attempts(1));
    let letter = |number: u64| char::from(b'a' + (number % 26) as u8);
    let named = |number| {
        at(
            "GET",
            &format!("/{}{}", letter(number / 26), letter(number)),
        )
    };
    for number in 0..100 {
        fleet.send(named(number)).await.unwrap();
    }
    fleet.set("a", Step::status(503)).take();
    let calls = (0..400).map(|number| {
        let (fleet, request) = (&fleet, named(number));
        async move {
            sleep(ms(number)).await;
            fleet.send(request).await
        }
    });
    join_all(calls).await;
    assert!(fleet.take().0.len() < 40);
}

#[tokio::test(start_paused = true)]
async fn an_endpoint_that_fails_one_route_which_the_others_serve_is_ejected() {
    let fleet = Fleet::new(steady().endpoints(set("abc")));
    fleet.set_path("a", "/rare", Step::status(500));
    join(
        fleet.every(1, 900, pay),
        fleet.every(20, 45, || at("GET", "/rare")),
    )
    .await;
    assert!(fleet.take_times('a').last() < Some(&800));
}

#[tokio::test(start_paused = true)]
async fn a_timeout_that_is_too_tight_for_one_route_or_one_caller_costs_the_others_nothing() {
    let tight = Overrides::new().attempt_timeout(ms(5));
    let hurried: [fn() -> _; 3] = [
        || at("GET", "/tight"),
        || pay().extension(Deadline::after(ms(5))),
        || grpc().header("grpc-timeout", "5m"),
    ];
    for hurried in hurried {
        for policy in meshes() {
            let fleet = Fleet::new(policy.route(|head| head.path() == "/tight", tight.clone()));
            fleet
                .set("abc", Step::ok().after(ms(10)))
                .send(pay())
                .await
                .unwrap();
            let (payments, _) =
                join(fleet.every(500, 10, pay), fleet.every(5, 1_000, hurried)).await;
            assert!(
                payments
                    .iter()
                    .all(|answer| answer.as_ref().is_ok_and(|it| it.extensions().is_empty()))
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_deadline_that_is_long_enough_shows_that_an_endpoint_hangs() {
    let fleet = Fleet::new(with_fallback("a"));
    let call = || grpc().header("grpc-timeout", "200m");
    fleet
        .set("a", Step::ok().after(ms(10)))
        .send(call())
        .await
        .unwrap();
    assert_eq!(
        failures(&fleet.set("a", Step::hang()).every(200, 9, call).await),
        5
    );
}

#[tokio::test(start_paused = true)]
async fn timeouts_in_a_local_queue_eject_nobody() {
    let server = Mock::new([Step::ok().after(ms(10))]);
    let queue = Buffer::new(ConcurrencyLimit::new(server.clone(), 1), 1_000);
    let client = SafeRetry::new(
        queue,
        with_fallback("ab")
            .attempt_timeout(ms(100))
            .breaker(Breaker::new()),
    );
    let answers = join_all((0..200).map(|_| client.clone().oneshot(pay()))).await;
    assert!(failures(&answers) > 150);

    let before = server.received().len();
    for _ in 0..20 {
        client.clone().oneshot(pay()).await.unwrap();
    }
    let hosts = hosts(&server)[before..].concat();
    assert!(
        hosts.contains('a') && hosts.contains('b') && !hosts.contains('z'),
        "{hosts}"
    );
}

#[tokio::test(start_paused = true)]
async fn what_ejects_does_not_depend_on_what_is_retried() {
    let (get, primary) = (|| at("GET", "/"), || with_fallback("a"));
    let retrying =
        || primary().classifier(|result| (result.status()? != 200).then_some(Class::Transient));
    for status in [401, 404, 421, 429] {
        assert!(
            !is_ejected_by(retrying(), Step::status(status), get).await,
            "{status}"
        );
    }
    let overloaded = Step::status(503).header("x-envoy-overloaded", "true");
    let mesh = Policy::mesh().endpoints(set("a").fallback(["http://z"]).unwrap());
    assert!(is_ejected_by(mesh, overloaded, get).await);
    assert!(is_ejected_by(primary(), Step::status(501), get).await);
    for (code, is_ejected) in [
        (2, true),
        (4, true),
        (13, true),
        (15, true),
        (5, false),
        (8, false),
    ] {
        let step = Step::ok().header("grpc-status", code);
        assert_eq!(
            is_ejected_by(primary(), step, grpc).await,
            is_ejected,
            "{code}"
        );
    }
}

#[cfg(feature = "rustls")]
#[tokio::test(start_paused = true)]
async fn a_bad_certificate_ejects_and_a_repeatable_call_moves_on() {
    let expired =
        || Step::error(|| rustls::Error::InvalidCertificate(rustls::CertificateError::Expired));
    assert!(is_ejected_by(with_fallback("a"), expired(), pay).await);
    let fleet = Fleet::new(with_fallback("a"));
    assert_eq!(end(&fleet.set("a", expired()).get().await), (Success, 2));
    assert_eq!(
        end(&fleet.set("z", expired()).get().await),
        (tower_safe_retry::Outcome::PermanentFailure, 2)
    );
}

#[tokio::test(start_paused = true)]
async fn a_failure_in_the_trailers_counts_through_the_trailers_layer() {
    let servers = by_host([("a", Mock::new([])), ("b", Mock::new([]))]);
    let servers = tower::service_fn(move |request: Request<ReplayBody>| {
        let code = if request.uri().host() == Some("a") {
            13
        } else {
            0
        };
        let trailers = http::HeaderMap::from_iter([("grpc-status".parse().unwrap(), code.into())]);
        let frames = [
            Ok(http_body::Frame::data(vec![code as u8].into())),
            Ok(http_body::Frame::trailers(trailers)),
        ];
        let answer = servers.clone().oneshot(request);
        async move {
            answer
                .await
                .map(|response| response.map(|_| streamed(futures_util::stream::iter(frames))))
        }
    });
    let policy = steady().seed(1).endpoints(set("ab"));
    let client = TrailersLayer::new(policy.clone()).layer(SafeRetry::new(servers, policy));
    let mut failed = 0;
    for _ in 0..1_000 {
        let response = client.clone().oneshot(grpc()).await.unwrap();
        failed += usize::from(drain(response.into_body()).await.0 == [13]);
        sleep(ms(50)).await;
    }
    assert!((1..10).contains(&failed), "{failed}");
}

#[tokio::test(start_paused = true)]
async fn the_wait_on_a_503_holds_only_its_route_and_others_go_elsewhere_if_they_can() {
    let fleet = Fleet::new(steady().endpoints(set("ab")));
    fleet.set_path("a", "/", Step::status(503).header("retry-after", "600"));
    assert_eq!(failures(&fleet.load("GET", 20).await), 0);
    fleet.take();
    fleet.every(10, 100, pay).await;
    assert_eq!(fleet.take().0, "b".repeat(100));

    fleet.set_path("b", "/", Step::status(503).header("retry-after", "600"));
    assert_eq!(end(&fleet.get().await), (Deferred, 1));
    assert_eq!(failures(&fleet.every(10, 100, pay).await), 0);
    // The route has worked at the last endpoint, so each call asks for itself there.
    fleet.take();
    assert_eq!(
        (end(&fleet.get().await), fleet.take().0),
        ((Deferred, 1), "b".into())
    );
}

#[tokio::test(start_paused = true)]
async fn at_most_one_call_in_twenty_is_risked_on_a_probe() {
    for (hosts, bad) in [("ab", "a"), ("abcdef", "abcde")] {
        let fleet = Fleet::new(steady().endpoints(set(hosts)));
        fleet.set(bad, Step::status(503)).load("GET", 100).await;
        sleep(ms(10_000)).await;
        let lost = failures(&fleet.every(10_000, 100, pay).await);
        assert!((1..=5).contains(&lost), "{lost}");

        fleet.set(bad, Step::ok()).every(10_000, 200, pay).await;
        let seen = fleet.take().0;
        assert!(
            hosts
                .chars()
                .all(|host| seen[seen.len() - 60..].contains(host)),
            "{seen}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_post_that_is_retried_if_unsent_is_a_free_probe() {
    let fleet = Fleet::new(steady().retry_unsent(true).endpoints(set("ab")));
    assert_eq!(
        failures(&fleet.set("a", Step::refused()).every(10_000, 30, pay).await),
        0
    );
    fleet.set("a", Step::ok()).take();
    fleet.every(10_000, 2, pay).await;
    assert!(fleet.take().0.contains('a'));
}

#[tokio::test(start_paused = true)]
async fn a_second_outage_holds_calls_as_the_first_did() {
    for policy in meshes() {
        let fleet = Fleet::new(policy.retry_unsent(true));
        for _ in 0..2 {
            let restart = async {
                sleep(ms(2_000)).await;
                fleet.set("abc", Step::ok());
            };
            let (answers, ()) = join(
                fleet.set("abc", Step::refused()).every(10, 3_000, pay),
                restart,
            )
            .await;
            assert_eq!(failures(&answers[20..]), 0);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_crash_loop_holds_a_call_for_little_more_than_hold_for() {
    let fleet = Fleet::new(Policy::mesh().total_timeout(None));
    let crash_loop = async {
        for _ in 0..20 {
            fleet.set("a", Step::status(503));
            sleep(ms(1_500)).await;
            fleet.set("a", Step::ok());
            sleep(ms(300)).await;
        }
    };
    let (answers, ()) = join(fleet.every(2, 10_000, pay), crash_loop).await;
    let rejected = answers.iter().filter(|answer| end(answer).0 == CircuitOpen);
    let longest = rejected.map(|answer| report(answer).elapsed()).max();
    assert!(
        (ms(3_000)..=ms(3_400)).contains(&longest.unwrap()),
        "{longest:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn one_of_64_endpoints_that_returns_is_found_within_five_seconds() {
    let hosts: String = ('0'..='9').chain('a'..='z').collect();
    let origins =
        (0..64).map(|index| format!("http://{}{index}", if index == 40 { 'x' } else { 'a' }));
    let endpoints = || tower_safe_retry::Endpoints::new(origins.clone()).unwrap();
    for (breaker, fault, outage) in [
        (None, Step::refused(), 1_000),
        (Some(Breaker::new()), Step::refused(), 1_000),
        (Some(Breaker::new()), Step::hang(), 800),
        (Some(Breaker::new()), Step::hang(), 1_000),
        (Some(Breaker::new()), Step::hang(), 1_200),
    ] {
        let fleet = Fleet::new(
            steady()
                .endpoints(endpoints())
                .breaker(breaker)
                .attempt_timeout(ms(1_000)),
        );
        fleet.set(&hosts, fault).load("GET", outage).await;
        let answers = fleet.set("x", Step::ok()).load("GET", 600).await;
        assert_eq!(failures(&answers[500..]), 0, "after {outage} calls");
    }
}

#[tokio::test(start_paused = true)]
async fn a_dead_fallback_leaves_the_attempts_to_the_primaries() {
    let endpoints = set("a")
        .fallback(["http://x", "http://y", "http://z"])
        .unwrap();
    let fleet = Fleet::new(steady().endpoints(endpoints));
    fleet.set("xyz", Step::refused());
    for _ in 0..10 {
        let blip = async {
            sleep(ms(50)).await;
            fleet.set("a", Step::ok());
        };
        let (answer, ()) = join(fleet.set("a", Step::status(503)).get(), blip).await;
        assert!(matches!(end(&answer), (Success, 2 | 3)));
    }
    assert!(fleet.take().0.ends_with("aaaa"));
}

#[tokio::test(start_paused = true)]
async fn a_run_of_529_opens_the_breaker() {
    let fleet = Fleet::new(Policy::anthropic().breaker(Breaker::new().hold_for(ms(0))));
    let answers = fleet.set("a", Step::status(529)).every(0, 21, pay).await;
    assert_eq!(end(&answers[20]), (CircuitOpen, 0));
}

#[tokio::test(start_paused = true)]
async fn ejection_has_settings_and_can_be_turned_off() {
    let primary = |ejection: Option<Ejection>| {
        Fleet::new(steady().endpoints(set("a").fallback(["http://z"]).unwrap().ejection(ejection)))
    };
    let fleet = primary(Some(
        Ejection::new().failures(2).probe_interval(ms(100), ms(200)),
    ));
    fleet.set("a", Step::status(500)).load("GET", 60).await;
    assert_eq!(fleet.take_times('a'), [0, 10, 110, 310, 510]);

    let fleet = primary(None);
    fleet.set("a", Step::status(500)).load("GET", 60).await;
    assert_eq!(fleet.take().0, "az".repeat(60));

    // The breaker then counts the failures of the whole set.
    let fleet = Fleet::new(Policy::mesh().endpoints(set("ab").ejection(None)));
    assert!(failures(&fleet.set("a", Step::status(503)).every(1, 100, pay).await) > 0);
    let answers = fleet.set("b", Step::status(503)).every(100, 60, pay).await;
    assert!(
        answers[20..]
            .iter()
            .any(|answer| end(answer) == (CircuitOpen, 0))
    );
}

#[tokio::test(start_paused = true)]
async fn the_figures_of_an_outlier_are_settings() {
    let usual = Ejection::new();
    for (ejection, is_ejected) in [
        (usual, true),
        (usual.outlier_failures(65), false),
        (usual.outlier_margin(0.6), false),
        (usual.outlier_factor(20.0), false),
    ] {
        let fleet = Fleet::new(
            steady()
                .max_attempts(1)
                .endpoints(set("ab").ejection(ejection)),
        );
        let mut hosts = String::new();
        for _ in 0..400 {
            for (host, period) in [("a", 2), ("b", 12)] {
                let fails = hosts.matches(host).count() % period == 0;
                fleet.set(host, Step::status(if fails { 500 } else { 200 }));
            }
            fleet.get().await.unwrap();
            hosts += &fleet.take().0;
        }
        assert_eq!(!hosts[300..].contains('a'), is_ejected, "{ejection:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn no_post_is_risked_on_an_endpoint_that_seems_to_hang() {
    let fleet = Fleet::new(steady().endpoints(set("abc")).attempt_timeout(ms(5_000)));
    fleet
        .set("abc", Step::ok().after(ms(50)))
        .every(1, 100, pay)
        .await;
    fleet.set("a", Step::hang()).take();
    let started = async {
        sleep(ms(300)).await;
        fleet.take();
    };
    join(fleet.every(1, 2_000, pay), started).await;
    assert!(!fleet.take().0.contains('a'));
}

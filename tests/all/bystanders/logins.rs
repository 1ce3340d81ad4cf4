//! Logins and lookups do not wait behind the calls that wait for them.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use futures_util::TryFutureExt;
use tower::{BoxError, Layer, ServiceExt};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{
    BearerLayer, Endpoints, Lookup, Outcome, Overrides, Pacing, Policy, ReconcileLayer, Report,
    RequestHead, SafeRetryLayer, Token,
};

use super::{
    Call, Log, Server, client, failed, get_of, last_request, load, number_of, order, served, server,
};
use crate::support::fleet::set;
use crate::support::{RequestExt, busy, end, ms, request};

const ORIGIN: &str = "http://api.test";

/// Its logins go to `/token/0` through this `client`, and their tokens are numbered from `first`.
fn bearer<S>(client: S, first: u32) -> BearerLayer
where
    S: tower::Service<
            Call,
            Response = <Server as tower::Service<Call>>::Response,
            Error: Into<BoxError>,
            Future: Send,
        >,
    S: Clone + Send + Sync + 'static,
{
    let next = Arc::new(AtomicU32::new(first));
    BearerLayer::new(ORIGIN, move || {
        let (client, next) = (client.clone(), next.clone());
        async move {
            let answer = client
                .oneshot(get_of("/token/0"))
                .await
                .map_err(Into::into)?;
            let token = || Token::new(next.fetch_add(1, SeqCst).to_string());
            answer
                .status()
                .is_success()
                .then(token)
                .ok_or(BoxError::from("no token"))
        }
    })
}

fn named_with_fallback(hosts: &str) -> Endpoints {
    let primary = set(hosts).named("api.test").unwrap();
    primary.fallback(["http://z"]).unwrap()
}

fn is_login(request: &Call) -> bool {
    request.uri().path().starts_with("/token")
}

fn has_token(request: &Call, number: u32) -> bool {
    request
        .headers()
        .get("authorization")
        .is_some_and(|it| *it == format!("Bearer {number}"))
}

/// The most requests in any span of so many milliseconds.
fn most_within(span: u64, log: &Log) -> usize {
    let times: Vec<_> = log.lock().unwrap().iter().map(|it| it.0).collect();
    let from = |index: usize| times[index..].partition_point(|at| *at < times[index] + span);
    (0..times.len()).map(from).max().unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_login_through_the_same_layer_gets_a_turn_and_the_limits_still_hold() {
    let (in_flight, rate) = (
        Pacing::new().max_in_flight(20),
        Pacing::new().at_most(20, ms(1_000)),
    );
    for (pacing, span, attempts) in [
        (in_flight.clone(), 100, 4),
        (in_flight.max_wait(ms(60_000)), 100, 1),
        (rate, 1_000, 4),
    ] {
        // The first token is revoked on the way.
        let (server, log) = server(|request, now| match has_token(request, 1) && now > 500 {
            true => Step::status(401).after(ms(100)),
            false => Step::ok().after(ms(100)),
        });
        let layer = SafeRetryLayer::new(Policy::new().max_attempts(attempts).pacing(pacing));
        let client = layer.layer(bearer(layer.layer(server.clone()), 1).layer(server));
        let answers = load(&client, 0, 300, |it| {
            request("POST", &format!("{ORIGIN}/orders/{it}"), "x")
        })
        .await;
        assert!(answers.iter().all(|it| end(it) == (Outcome::Success, 1)));
        assert_eq!(most_within(span, &log), 20);
        // 300 calls, two logins, and at most 20 rejections.
        assert!(log.lock().unwrap().len() <= 322 && last_request(&log) <= 18 * span);
    }
}

#[tokio::test(start_paused = true)]
async fn each_bearer_layer_has_its_own_quota_and_pause() {
    for policy in [Policy::new().pacing(Pacing::new()), Policy::github()] {
        let (server, log) = server(|request, _| match has_token(request, 1) {
            true => busy("7200").header("x-ratelimit-remaining", "0"),
            false => served(),
        });
        let layer = SafeRetryLayer::new(policy);
        let [spent, other] =
            [1, 100].map(|first| layer.layer(bearer(server.clone(), first).layer(server.clone())));
        for attempts in [1, 0] {
            assert_eq!(
                end(&spent.clone().oneshot(order(0)).await),
                (Outcome::Deferred, attempts)
            );
        }
        assert_eq!(failed(&load(&other, 0, 50, order).await), [0; 0]);
        assert!(last_request(&log) < 100 && log.lock().unwrap().len() == 53);
    }
}

#[tokio::test(start_paused = true)]
async fn a_lookup_goes_before_the_batch() {
    let step = |request: &Call, _| match request.method() == "POST"
        && number_of(request).is_multiple_of(10)
    {
        true => Step::applied_then_lost(),
        false => served(),
    };
    let (client, _) = client(
        Policy::new().pacing(Pacing::new().at_most(2, ms(1_000))),
        step,
    );
    let (client, asker) = (
        Server::new(client.clone().map_err(BoxError::from)),
        Server::new(client.map_err(BoxError::from)),
    );
    let look_up = move |head: &RequestHead<'_>, _: &Report| {
        asker
            .clone()
            .oneshot(get_of(head.path()))
            .map_ok(Lookup::Applied)
    };
    let client = ReconcileLayer::new(Policy::new(), look_up).layer(client);
    let answers = load(&client, 0, 1_000, |it| {
        request("POST", &format!("{ORIGIN}/orders/{it}"), "x")
    })
    .await;
    assert_eq!(failed(&answers), [0; 0]);
}

#[tokio::test(start_paused = true)]
async fn calls_wait_for_a_login_at_the_server_that_restarts() {
    for is_through_layer in [false, true] {
        let (server, _) = server(|_, now| {
            if now < 20_000 {
                Step::refused()
            } else {
                served()
            }
        });
        let layer = SafeRetryLayer::new(
            Policy::new()
                .seed(1)
                .retry_unsent(true)
                .wait_for_ready(ms(30_000)),
        );
        let tokens = match is_through_layer {
            true => bearer(layer.layer(server.clone()), 1),
            false => bearer(server.clone(), 1),
        };
        let answers = load(&layer.layer(tokens.layer(server)), 100, 300, order).await;
        assert_eq!(failed(&answers), [0; 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_token_that_one_route_rejects_serves_the_others_while_logins_fail() {
    for hangs in [false, true] {
        let (server, _) = server(|request, now| match request.uri().path() {
            _ if is_login(request) && now > 0 => Step::status(503),
            "/admin" => Step::status(401),
            _ => served(),
        });
        let logins = server.clone().then(move |answer| async move {
            if hangs && answer.as_ref().is_ok_and(|it| it.status() == 503) {
                pending::<()>().await;
            }
            answer
        });
        let client = SafeRetryLayer::default().layer(bearer(logins, 1).layer(server));
        let call = |it| {
            if it == 5 {
                get_of("/admin")
            } else {
                order(it).extension(Overrides::new().total_timeout(ms(2_000)))
            }
        };
        assert_eq!(failed(&load(&client, 100, 200, call).await), [5]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_has_waited_for_a_login_has_tried_no_endpoint() {
    for (method, is_spent, host) in [("GET", false, "http://a"), ("POST", true, "http://z")] {
        let (server, log) = server(move |request, _| match request.uri().host() {
            Some("a") if is_spent => {
                served().header("ratelimit", "limit=1, remaining=0, reset=600")
            }
            _ => served(),
        });
        let endpoints = set("a")
            .named("api.test")
            .unwrap()
            .fallback(["http://z"])
            .unwrap();
        let layer = SafeRetryLayer::new(Policy::new().pacing(Pacing::new()).endpoints(endpoints));
        let client = layer.layer(bearer(server.clone(), 1).layer(server));
        for _ in 0..2 {
            client
                .clone()
                .oneshot(request(method, ORIGIN, ""))
                .await
                .unwrap();
        }
        let log = log.lock().unwrap();
        assert!(
            log[1].1.starts_with("http://a:") && log[2].1.starts_with(host),
            "{log:?}"
        );
        assert!(log[2].0 < 100);
    }
}

#[tokio::test(start_paused = true)]
async fn an_attempt_that_has_written_does_not_start_again_after_its_login() {
    let (written, api) = (Mock::new([Step::ok()]), Mock::new([Step::ok()]));
    let bearer = BearerLayer::new(ORIGIN, || async {
        tokio::time::sleep(ms(100)).await;
        Ok::<_, BoxError>(Token::new("1"))
    });
    let post = || request("POST", "http://api.test/orders", "");
    let writes_first = tower::service_fn(async |request| {
        crate::support::through(Policy::new(), written.clone(), post()).await?;
        bearer.layer(api.clone()).oneshot(request).await
    });
    let client = SafeRetryLayer::new(Policy::new().pacing(Pacing::new().at_most(1, ms(1_000))))
        .layer(writes_first);
    let answers = tokio::join!(client.clone().oneshot(post()), client.oneshot(post()));
    assert!(answers.0.is_ok() && answers.1.is_ok());
    assert_eq!((written.received().len(), api.received().len()), (2, 2));
}

#[tokio::test(start_paused = true)]
async fn calls_that_queue_before_their_account_is_known_leave_with_time_for_the_answer() {
    let (wire, _) = server(|_, _| Step::ok().after(ms(300)));
    let policy = Policy::new().pacing(Pacing::new().at_most(5, ms(1_000)));
    let layer = SafeRetryLayer::new(policy.total_timeout(ms(2_000)));
    let client = layer.layer(bearer(wire.clone(), 0).layer(wire));
    // Twice as many come as the limit allows.
    let lost = failed(&load(&client, 100, 300, order).await).len();
    assert!(lost < 170, "{lost}");
}

#[tokio::test(start_paused = true)]
async fn calls_that_wait_for_a_login_leave_it_the_probes_of_an_ejected_endpoint() {
    let (wire, _) = server(|request, now| match request.uri().host() {
        Some("z") => Step::status(404),
        _ if now < 10_000 => Step::status(500).after(ms(4)),
        _ => served(),
    });
    let layer = SafeRetryLayer::new(Policy::new().seed(1).endpoints(named_with_fallback("a")));
    let client = layer.layer(bearer(layer.layer(wire.clone()), 0).layer(wire));
    let last_lost = failed(&load(&client, 200, 500, order).await).pop().unwrap();
    assert!(200 * last_lost < 20_000, "{last_lost}");
}

#[tokio::test(start_paused = true)]
async fn calls_that_wait_for_a_slow_login_do_not_eject_their_tier() {
    let (wire, log) = server(|_, _| served());
    let bearer = BearerLayer::new(ORIGIN, || async {
        tokio::time::sleep(ms(8_000)).await;
        Ok::<_, BoxError>(Token::new("1").expires_in(ms(10_000)))
    });
    let layer = SafeRetryLayer::new(Policy::new().seed(1).endpoints(named_with_fallback("ab")));
    let client = layer.layer(bearer.layer(wire));
    assert_eq!(failed(&load(&client, 50, 800, order).await), [0; 0]);
    let log = log.lock().unwrap();
    assert!(!log.iter().any(|it| it.1.starts_with("http://z")));
}

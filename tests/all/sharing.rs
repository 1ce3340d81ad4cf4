//! Objects that several layers, policies or runtimes share.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU8};

use futures_util::future::join_all;
use tokio::runtime::{Builder, Runtime};
use tokio::task::{JoinHandle, yield_now};
use tokio::time::{sleep, timeout};
use tower::{BoxError, Layer, ServiceExt};
use tower_safe_retry::Outcome::{BodyNotReplayable, Success};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{Endpoints, Pacing, Policy, ReplayBody, SafeRetry, SafeRetryLayer, State};

use crate::bearer::{logging_in, numbered, tokens};
use crate::support::fleet::set;
use crate::support::{
    Answer, URL, blob, by_host, chunked, get, hosts, ms, report, request, steady, through, times,
};

fn paced(pacing: impl Into<Option<Pacing>>) -> Policy {
    steady().pacing(pacing)
}

fn one_a_second() -> Pacing {
    Pacing::new().at_most(1, ms(1_000))
}

fn start(
    layer: &SafeRetryLayer,
    server: &Mock<ReplayBody>,
    calls: usize,
) -> Vec<JoinHandle<Answer>> {
    (0..calls)
        .map(|_| tokio::spawn(layer.layer(server.clone()).oneshot(get())))
        .collect()
}

#[tokio::test(start_paused = true)]
async fn a_reload_leaves_the_limit_of_another_layer_with_the_same_pacing() {
    for new in [
        None,
        Some(Pacing::new()),
        Some(Pacing::new().at_most(100, ms(1_000))),
    ] {
        let shared = one_a_second();
        let [reloaded, other] = [(); 2].map(|()| SafeRetryLayer::new(paced(shared.clone())));
        let (server, busy) = (Mock::new([]), Mock::new([]));
        let mut calls = start(&other, &server, 3);
        sleep(ms(100)).await;
        reloaded.reload(paced(new));
        calls.extend(start(&reloaded, &busy, 50));
        calls.extend(start(&SafeRetryLayer::new(paced(shared)), &server, 1));
        join_all(calls).await;
        assert_eq!(times(&server), [0, 1_000, 2_000, 3_000]);
        assert_eq!(times(&busy), [100; 50]);
    }
}

#[tokio::test(start_paused = true)]
async fn waiting_calls_obey_the_first_limit_that_a_reload_brings() {
    let spent = Step::ok()
        .header("ratelimit-remaining", "0")
        .header("ratelimit-reset", "5");
    let (layer, server) = (
        SafeRetryLayer::new(paced(Pacing::new())),
        Mock::new([spent, Step::ok()]),
    );
    join_all(start(&layer, &server, 1)).await;
    let calls = start(&layer, &server, 4);
    sleep(ms(100)).await;
    layer.reload(paced(one_a_second()));
    join_all(calls).await;
    let times = times(&server);
    assert!(
        times[1] >= 5_000 && times.windows(2).all(|pair| pair[1] - pair[0] >= 1_000),
        "{times:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn waiting_calls_leave_when_a_reload_lifts_the_limit() {
    for new in [None, Some(Pacing::new())] {
        let (layer, server) = (SafeRetryLayer::new(paced(one_a_second())), Mock::new([]));
        let mut calls = start(&layer, &server, 3);
        sleep(ms(100)).await;
        // This one has a place in the queue, but has not been polled.
        let unpolled =
            tower::Service::call(layer.layer(server.clone()).ready().await.unwrap(), get());
        layer.reload(paced(new));
        calls.push(tokio::spawn(unpolled));
        join_all(calls).await;
        assert_eq!(times(&server), [0, 100, 100, 100]);
    }
}

#[tokio::test(start_paused = true)]
async fn what_was_sent_and_what_is_in_flight_count_after_any_number_of_reloads() {
    let limits: [(fn() -> Pacing, _); 2] = [
        (one_a_second, [0, 1_000, 2_000]),
        (|| Pacing::new().max_in_flight(1), [0, 700, 1_400]),
    ];
    for (pacing, expected) in limits {
        let (layer, server) = (
            SafeRetryLayer::new(paced(pacing())),
            Mock::new([Step::ok().after(ms(700))]),
        );
        let calls = start(&layer, &server, 3);
        for _ in 0..20 {
            sleep(ms(30)).await;
            layer.reload(paced(pacing()));
        }
        join_all(calls).await;
        assert_eq!(times(&server), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn an_endpoint_comes_back_although_the_policies_that_share_it_check_it_differently() {
    for has_other_check in [true, false] {
        let (endpoints, is_up) = (set("ab"), Arc::new(AtomicBool::new(false)));
        let checking = || {
            let is_up = is_up.clone();
            let check = move |_| {
                let is_up = is_up.clone();
                async move {
                    sleep(ms(100)).await;
                    is_up.load(SeqCst)
                }
            };
            steady().endpoints(endpoints.clone()).health_check(check)
        };
        let other = match has_other_check {
            true => checking(),
            false => steady().endpoints(endpoints.clone()),
        };
        let layers = [checking(), other].map(SafeRetryLayer::new);
        let servers = by_host([("a", Mock::new([Step::refused()])), ("b", Mock::new([]))]);
        let load = async |calls| {
            for layer in layers.iter().cycle().take(calls) {
                layer
                    .layer(servers.clone())
                    .oneshot(request("GET", "/", ""))
                    .await
                    .unwrap();
                sleep(ms(10)).await;
                if is_up.load(SeqCst) && layer.snapshot().endpoints[0].state == State::EndpointReady
                {
                    return true;
                }
            }
            false
        };
        load(100).await;
        assert_eq!(
            layers[0].snapshot().endpoints[0].state,
            State::EndpointEjected
        );
        is_up.store(true, SeqCst);
        assert!(load(3_000).await);
    }
}

/// Two runtimes. One runs only inside `block_on`, and is idle otherwise.
fn runtimes() -> [Runtime; 2] {
    [(); 2].map(|()| Builder::new_current_thread().enable_time().build().unwrap())
}

/// Leaves a call waiting on a runtime that then goes idle, and makes another on a second runtime.
fn beside_an_idle_runtime<F: Future<Output = Answer> + Send + 'static>(call: impl Fn() -> F) {
    let [idle, running] = runtimes();
    idle.block_on(async {
        tokio::spawn(call());
        for _ in 0..10 {
            yield_now().await;
        }
    });
    let answer = running.block_on(async { timeout(ms(20_000), call()).await });
    assert_eq!(answer.expect("it has stalled").unwrap().status(), 200);
}

#[test]
fn a_queue_moves_while_the_runtime_of_its_first_waiter_is_idle() {
    let (policy, server) = (paced(one_a_second()), Mock::new([]));
    let call = || through(policy.clone(), server.clone(), get());
    runtimes()[0].block_on(call()).unwrap();
    beside_an_idle_runtime(call);
}

#[test]
fn a_login_is_made_again_while_the_runtime_that_began_it_is_idle() {
    let ((bearer, logins), server) = (logging_in("http://api.test", numbered), Mock::new([]));
    beside_an_idle_runtime(|| {
        through(
            Policy::new().hedge_after(None),
            bearer.layer(server.clone()),
            get(),
        )
    });
    assert_eq!(tokens(&server), [logins.load(SeqCst)]);
}

#[test]
fn lookups_go_on_while_the_runtime_that_began_them_is_idle() {
    let (lookups, server) = (AtomicU8::new(0), Mock::new([]));
    let resolver = move |_| {
        let address = IpAddr::from([10, 0, 0, lookups.fetch_add(1, SeqCst)]);
        async move {
            sleep(ms(500)).await;
            Ok::<_, BoxError>([address])
        }
    };
    let policy = steady().endpoints(Endpoints::resolve_with("http://api.test", resolver).unwrap());
    beside_an_idle_runtime(|| through(policy.clone(), server.clone(), get()));
    assert_eq!(hosts(&server), ["10.0.0.1"]);
}

#[test]
fn two_running_runtimes_share_one_login() {
    let slow = async |number| {
        sleep(ms(1_500)).await;
        numbered(number).await
    };
    let ((bearer, logins), server) = (logging_in("http://api.test", slow), Mock::new([]));
    std::thread::scope(|scope| {
        for runtime in runtimes() {
            let call = through(Policy::new(), bearer.layer(server.clone()), get());
            scope.spawn(move || runtime.block_on(call).unwrap());
        }
    });
    assert_eq!((logins.load(SeqCst), tokens(&server)), (1, vec![1, 1]));
}

#[tokio::test(start_paused = true)]
async fn the_replay_limits_of_the_policy_cover_the_copies_of_a_bearer_layer() {
    for (policy, size, expected) in [
        (steady().replay_limit(1_000), 5_000, BodyNotReplayable),
        (steady().total_replay_limit(1_000), 5_000, BodyNotReplayable),
        (steady().replay_limit(4 << 20), 2 << 20, Success),
    ] {
        let (bearer, _) = logging_in("http://api.test", numbered);
        let server = Mock::new([Step::status(401), Step::ok()]);
        let upload = request("POST", URL, chunked(&blob(size, 1), size / 4));
        let answer = SafeRetry::new(bearer.layer(server.clone()), policy)
            .oneshot(upload)
            .await;
        match expected {
            Success => assert_eq!(answer.unwrap().status(), 200),
            outcome => assert_eq!(
                (report(&answer).outcome(), tokens(&server)),
                (outcome, vec![1])
            ),
        }
    }
}

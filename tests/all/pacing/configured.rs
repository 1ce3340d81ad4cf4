//! The limits that the user states, and the bounds of the queue.

use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};
use tower::{Layer, ServiceExt};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{
    Breaker, Deadline, EventKind, Outcome, Pacing, Policy, SafeRetryLayer, Shutdown,
};

use super::{Client, learning, paced};
use crate::support::{RequestExt, end, failures, get, ms, post, report, request, through, times};

fn two_a_second() -> Pacing {
    Pacing::new().at_most(2, ms(1_000))
}

#[tokio::test(start_paused = true)]
async fn no_period_has_more_attempts_than_at_most_and_calls_leave_in_order() {
    let client = Client::new(paced(two_a_second()), []);
    client.get().await.unwrap();
    sleep(ms(400)).await;
    let call = |number: u32| client.send(get().header("number", &number.to_string()));
    let answers = join_all((0..4).map(call)).await;
    assert_eq!(client.times(), [0, 400, 1_000, 1_400, 2_000]);
    let received = client.mock.received();
    let order: Vec<_> = received[1..]
        .iter()
        .map(|it| &it.head().headers["number"])
        .collect();
    assert_eq!(order, ["0", "1", "2", "3"]);
    assert_eq!(report(&answers[3]).queued(), ms(1_600));
}

#[tokio::test(start_paused = true)]
async fn a_retry_takes_a_turn_and_keeps_its_place() {
    let client = Client::new(paced(two_a_second()), [Step::status(500), Step::ok()]);
    let answers = client.burst(6).await;
    assert_eq!(client.times(), [0, 0, 1_000, 1_000, 2_000, 2_000, 3_000]);
    assert_eq!(report(&answers[0]).elapsed(), ms(1_000));
}

#[tokio::test(start_paused = true)]
async fn max_in_flight_holds_for_each_origin_whatever_the_credentials() {
    let client = Client::new(
        paced(Pacing::new().max_in_flight(2)),
        [Step::ok().after(ms(50))],
    );
    let call = |(host, token)| client.send(request("GET", host, "").header("authorization", token));
    let (a, b) = ("http://a/", "http://b/");
    join_all([(a, "1"), (a, "2"), (a, "3"), (b, "1")].map(call)).await;
    assert_eq!(client.times(), [0, 0, 0, 50]);
}

#[tokio::test(start_paused = true)]
#[ignore = "takes over five seconds"]
async fn each_of_10_000_hosts_has_its_own_limit_and_one_that_hangs_delays_no_other() {
    let script = [Step::hang(), Step::ok().after(ms(50))];
    let client = Client::new(paced(Pacing::new().max_in_flight(1)), script);
    let call = |host: u32| client.send(request("POST", &format!("http://h{host}/"), ""));
    let answers = join_all((0..10_000).chain(0..10_000).map(call)).await;

    assert_eq!(failures(&answers), 1);
    let expected = [vec![0; 10_000], vec![50; 9_999], vec![45_000]];
    assert!(client.times() == expected.concat());
}

#[tokio::test(start_paused = true)]
async fn a_partition_is_the_key_where_there_is_one() {
    let policy = paced(Pacing::new().at_most(1, ms(1_000)));
    let client = Client::new(
        policy.partition_by(|head| head.headers().get("tenant").cloned()),
        [],
    );
    let call = |(host, tenant)| client.send(request("GET", host, "").header("tenant", tenant));
    join_all([("http://a/", "1"), ("http://a/", "2"), ("http://b/", "1")].map(call)).await;
    assert_eq!(client.times(), [0, 0, 1_000]);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_cannot_leave_in_time_ends_at_once_and_says_when_to_come_back() {
    // More than go before the first answer.
    let pacing = Pacing::new().at_most(300, ms(1_000)).max_wait(ms(1_500));
    let answers = Client::new(paced(pacing), [Step::ok().after(ms(10))])
        .burst(601)
        .await;
    assert_eq!(failures(&answers[..600]), 0);
    let report = report(&answers[600]);
    assert_eq!(end(&answers[600]), (Outcome::Deferred, 0));
    assert_eq!(
        (report.elapsed(), report.retry_after()),
        (ms(0), Some(ms(2_000)))
    );
    assert!(!report.may_have_applied());
}

#[tokio::test(start_paused = true)]
async fn a_full_queue_rejects_at_once_and_names_the_setting() {
    let answers = Client::new(paced(two_a_second().max_queued(3)), [])
        .burst(6)
        .await;
    assert_eq!(failures(&answers[..5]), 0);
    assert_eq!(end(&answers[5]), (Outcome::Deferred, 0));
    assert_eq!(report(&answers[5]).elapsed(), ms(0));
    assert!(
        answers[5]
            .as_ref()
            .unwrap_err()
            .to_string()
            .contains("max_queued")
    );
}

#[tokio::test(start_paused = true)]
#[ignore = "takes over five seconds"]
async fn a_full_table_rejects_a_new_origin_until_others_are_idle() {
    let client = Client::new(paced(two_a_second()), []);
    let call = |host: u32| client.send(request("GET", &format!("http://h{host}/"), ""));
    for host in 0..25_000 {
        call(host).await.unwrap();
    }
    assert_eq!(end(&call(25_000).await), (Outcome::Deferred, 0));
    call(0).await.unwrap();
    sleep(ms(1_000)).await;
    call(25_000).await.unwrap();
}

#[tokio::test(start_paused = true)]
#[ignore = "takes over five seconds"]
async fn credentials_that_are_used_once_never_fill_the_table() {
    let client = Client::new(learning(), [super::remaining(4_999, 3_600)]);
    for token in 0..26_000 {
        client
            .send(get().header("authorization", &token.to_string()))
            .await
            .unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn the_queue_counts_toward_the_users_timeouts_but_not_the_default() {
    let policy = || paced(Pacing::new().max_in_flight(1));
    let slow = || [Step::ok().after(ms(40_000))];
    let client = Client::new(policy(), slow());
    assert_eq!(
        failures(&join_all([(); 3].map(|()| client.send(post()))).await),
        0
    );

    let client = Client::new(policy().total_timeout(ms(60_000)), slow());
    let hurried = post().extension(Deadline::after(ms(10_000)));
    let answers = join_all([post(), post(), post(), hurried].map(|it| client.send(it))).await;
    let ends: Vec<_> = answers
        .iter()
        .map(|it| (end(it), it.is_err().then(|| report(it).elapsed())))
        .collect();
    assert_eq!(
        ends[1..],
        [
            ((Outcome::DeadlineExceeded, 1), Some(ms(60_000))),
            ((Outcome::Deferred, 0), Some(ms(59_000))),
            ((Outcome::Deferred, 0), Some(ms(9_000))),
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn max_wait_ends_a_grpc_call_behind_one_that_hangs() {
    let client = Client::new(paced(Pacing::new().max_in_flight(1)), [Step::hang()]);
    let call = || client.send(post().header("content-type", "application/grpc"));
    let answer =
        tokio::select! { biased; _ = call() => panic!("it hangs"), answer = call() => answer };
    assert_eq!(end(&answer), (Outcome::Deferred, 0));
    assert_eq!(report(&answer).queued(), ms(3_600_000));
}

#[tokio::test(start_paused = true)]
async fn a_dropped_call_frees_its_place_and_its_turn() {
    let client = Client::new(
        paced(Pacing::new().max_in_flight(1)),
        [Step::hang(), Step::ok()],
    );
    let dropped = |after| timeout(ms(after), client.get());
    let (.., last) = tokio::join!(biased; dropped(20), dropped(10), client.get());
    assert_eq!(
        (end(&last), client.times()),
        ((Outcome::Success, 1), vec![0, 20])
    );
}

#[tokio::test(start_paused = true)]
async fn a_hedge_never_queues() {
    let policy = paced(Pacing::new().max_in_flight(1)).hedge_after(ms(10));
    let client = Client::new(policy, [Step::ok().after(ms(50))]);
    assert_eq!(failures(&client.burst(2).await), 0);
    assert_eq!(client.times(), [0, 50]);
}

#[tokio::test(start_paused = true)]
async fn a_stay_gives_one_event_and_a_shutdown_ends_it() {
    let (events, shutdown) = (Arc::new(Mutex::new(0)), Shutdown::new());
    let seen = events.clone();
    let policy = paced(two_a_second())
        .shutdown(shutdown.clone())
        .observer(move |event| {
            *seen.lock().unwrap() += u32::from(matches!(event.kind(), EventKind::Waiting(_)));
        });
    let client = Client::new(policy, []);
    let (answers, ()) = tokio::join!(client.burst(5), async {
        sleep(ms(1_500)).await;
        shutdown.begin();
    });
    assert_eq!(end(&answers[4]), (Outcome::ShuttingDown, 0));
    assert_eq!(*events.lock().unwrap(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_reload_keeps_the_count_and_gives_waiting_calls_the_new_limit() {
    let client = Client::new(paced(two_a_second()), []);
    tokio::join!(client.burst(6), async {
        sleep(ms(300)).await;
        client
            .layer
            .reload(paced(Pacing::new().at_most(3, ms(1_000))));
    });
    assert_eq!(client.times(), [0, 0, 300, 1_000, 1_000, 1_300]);
}

#[tokio::test(start_paused = true)]
async fn calls_that_a_breaker_holds_leave_at_the_pace_too() {
    let policy = paced(two_a_second()).breaker(Breaker::new().failures(1).hold_for(ms(20_000)));
    let client = Client::new(
        policy,
        [
            Step::status(502),
            Step::status(502),
            Step::status(502),
            Step::ok(),
        ],
    );
    assert_eq!(failures(&client.burst(8).await), 0);
    assert!(
        client
            .times()
            .windows(3)
            .all(|three| three[2] - three[0] >= 1_000)
    );
}

#[tokio::test(start_paused = true)]
async fn operations_are_paced() {
    let (policy, start) = (paced(two_a_second()), Instant::now());
    let operation = || async { Ok::<_, std::io::Error>(start.elapsed().as_millis()) };
    let results = join_all([(); 3].map(|()| policy.run(operation, |_| true))).await;
    let times: Vec<_> = results
        .into_iter()
        .map(|result| result.unwrap().0)
        .collect();
    assert_eq!(times, [0, 0, 1_000]);
}

#[tokio::test(start_paused = true)]
async fn a_call_never_waits_for_the_attempt_that_makes_it() {
    let (policy, mock) = (paced(Pacing::new().max_in_flight(1)), Mock::new([]));
    let layer = SafeRetryLayer::new(policy.clone());
    layer
        .layer(layer.layer(mock.clone()))
        .oneshot(get())
        .await
        .unwrap();
    let inner = || policy.run(|| async { Ok::<_, std::io::Error>(()) }, |_| true);
    let (_, report) = policy.run(inner, |_| true).await.unwrap();
    assert_eq!((times(&mock), report.elapsed()), (vec![0], ms(0)));
}

#[tokio::test(start_paused = true)]
async fn the_queue_of_an_inner_call_does_not_count_toward_the_outer_default() {
    let client = Client::new(paced(Pacing::new().at_most(1, ms(100_000))), []);
    let outer = crate::support::steady();
    let results = join_all([(); 2].map(|()| outer.run(|| client.get(), |_| true))).await;
    assert!(results.iter().all(Result::is_ok));
    assert_eq!(client.times(), [0, 100_000]);
}

#[tokio::test(start_paused = true)]
async fn limits_for_two_periods_both_hold_and_the_same_period_replaces() {
    let (short, long) = (ms(1_000), ms(10_000));
    let policies = [
        paced(Pacing::new().at_most(2, short).at_most(5, long)),
        paced(
            Pacing::new()
                .at_most(1, long)
                .at_most(2, short)
                .at_most(5, long),
        ),
        #[cfg(feature = "serde")]
        crate::support::steady()
            .with_config(&toml::from_str("pacing.at_most = ['2/s', '5 per 10s']").unwrap()),
        #[cfg(feature = "serde")]
        crate::support::steady()
            .with_config(&toml::from_str("pacing.at_most = '2/s, 5/10s'").unwrap()),
    ];
    for policy in policies {
        let client = Client::new(policy, []);
        join_all((0..8).map(|_| client.get())).await;
        assert_eq!(
            times(&client.mock),
            [0, 0, 1_000, 1_000, 2_000, 10_000, 10_000, 11_000]
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_reload_keeps_the_count_of_each_period() {
    let limits = || paced(Pacing::new().at_most(2, ms(1_000)).at_most(4, ms(60_000)));
    let client = Client::new(limits(), [Step::ok()]);
    client.burst(4).await;
    client.layer.reload(limits());
    client.get().await.unwrap();
    assert_eq!(client.times(), [0, 0, 1_000, 1_000, 60_000]);
}

/// Three places are taken by reads that take this `step`, after one answer that has taken so many milliseconds.
async fn times_after_a_stall(first: u64, step: Step) -> Vec<u128> {
    let script = [Step::ok().after(ms(first))]
        .into_iter()
        .chain(vec![step; 3]);
    let client = Client::new(
        paced(Pacing::new().max_in_flight(3)),
        script.chain([Step::ok().after(ms(10))]),
    );
    client.get().await.unwrap();
    assert_eq!(failures(&client.burst(3).await), 0);
    client.times().split_off(4)
}

#[tokio::test(start_paused = true)]
async fn if_reads_that_hang_have_all_places_one_gives_way_and_all_are_answered() {
    assert_eq!(
        times_after_a_stall(10, Step::hang()).await,
        [15_010, 15_020, 15_030]
    );
}

#[tokio::test(start_paused = true)]
async fn no_read_gives_way_where_answers_are_slow() {
    let slow = Step::ok().after(ms(40_000));
    assert_eq!(times_after_a_stall(10_000, slow).await, [0; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_dropped_call_gives_up_its_place_even_if_an_observer_panics() {
    let policy = Policy::new()
        .pacing(Pacing::new().max_in_flight(1))
        .observer(|event| assert!(!matches!(event.kind(), EventKind::Dropped)));
    let hung = through(policy.clone(), Mock::new([Step::hang()]), get());
    let dropped = tokio::spawn(timeout(ms(10), hung)).await;
    assert!(dropped.unwrap_err().is_panic());
    let answer = through(policy, Mock::new([Step::ok()]), get()).await;
    assert_eq!(answer.unwrap().status(), 200);
}

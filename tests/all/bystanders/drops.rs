//! Callers that drop a call when their own timeout is over, of which the layer is not told.

use tokio::time::timeout;

use super::*;
use crate::support::fleet::set;

/// Makes a call every `gap` milliseconds, drops it after `patience`, and counts those that fail.
async fn lost(client: &SafeRetry<Server>, gap: u64, calls: u64, patience: u64) -> usize {
    let call = async |number| {
        sleep(ms(gap * number)).await;
        let answer = timeout(ms(patience), client.clone().oneshot(order(number))).await;
        answer.is_ok_and(|it| it.is_ok_and(|it| it.status() == 200))
    };
    let results = join_all((0..calls).map(call)).await;
    results.into_iter().filter(|it| !it).count()
}

fn with_hanging(request: &Call, _: u64) -> Step {
    match request.uri().host() {
        Some("a") => Step::hang(),
        _ => served(),
    }
}

fn replicas(hosts: &str) -> Policy {
    Policy::new().endpoints(set(hosts).named("api.test").unwrap())
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_hangs_until_its_calls_are_dropped_gets_few() {
    for (hosts, gap, patience) in [("ab", 500, 300), ("abc", 2_000, 1_000), ("abc", 100, 100)] {
        let (client, _) = client(replicas(hosts), with_hanging);
        let lost = lost(&client, gap, 600, patience).await;
        assert!(lost <= 40, "{hosts} {gap}: {lost}");
    }
}

#[tokio::test(start_paused = true)]
async fn so_does_one_that_hangs_until_a_copy_is_answered() {
    let (client, log) = client(replicas("abc").hedge_after(ms(100)), with_hanging);
    assert_eq!(lost(&client, 200, 300, 1_000).await, 0);
    let copies = log.lock().unwrap().len() - 300;
    assert!(copies <= 30, "{copies}");
}

#[tokio::test(start_paused = true)]
async fn a_long_queue_does_not_give_each_turn_to_a_call_that_is_about_to_be_dropped() {
    let stated = Policy::new().pacing(Pacing::new().at_most(50, ms(1_000)));
    // The server has 10 places, so it too can take 50 a second. Twice as many come, for 30 s.
    for (policy, places) in [(stated, 1_000), (paced(), 10)] {
        let (client, _) = client(policy, with_places(places, 503, |_| 200));
        let served = 3_000 - lost(&client, 10, 3_000, 2_000).await;
        assert!(served >= 1_250, "{places}: {served}");
    }
}

#[tokio::test(start_paused = true)]
async fn two_calls_that_are_dropped_after_their_turn_leave_the_queue_in_order() {
    let policy = Policy::new().pacing(Pacing::new().max_in_flight(1));
    let (client, log) = client(policy, |_, _| Step::ok().after(ms(100)));
    let patience = [1_000, 110, 120, 1_000, 1_000, 1_000];
    let call = |(number, patience)| timeout(ms(patience), client.clone().oneshot(order(number)));
    join_all((0..).zip(patience).map(call)).await;
    let log = log.lock().unwrap();
    assert!(
        log.len() == 6 && log.is_sorted_by_key(|it| &it.1),
        "{log:?}"
    );
}

//! Workers that take the next call from a list as soon as their last has ended.

use std::cell::Cell;
use std::sync::OnceLock;

use tower_safe_retry::Breaker;
use tower_safe_retry::Outcome::CircuitOpen;

use super::*;
use crate::support::fleet::set;
use crate::support::{end, report};

/// The answers to so many `calls`, in their order.
async fn work_off(client: &SafeRetry<Server>, workers: usize, calls: u64) -> Vec<Answer> {
    let next = Cell::new(0);
    let work = async |_| {
        let mut answers = Vec::new();
        while next.get() < calls {
            let number = next.replace(next.get() + 1);
            answers.push((number, client.clone().oneshot(order(number)).await));
        }
        answers
    };
    let mut answers = Vec::from_iter(join_all((0..workers).map(work)).await.into_iter().flatten());
    answers.sort_by_key(|(number, _)| *number);
    answers.into_iter().map(|(_, answer)| answer).collect()
}

fn is_rejected_at_once(answer: &Answer) -> bool {
    end(answer).0 == CircuitOpen && report(answer).elapsed().is_zero()
}

fn breaking() -> Policy {
    Policy::new().breaker(Breaker::new())
}

#[tokio::test(start_paused = true)]
async fn a_run_of_broken_objects_does_not_cost_the_rest_of_the_list() {
    let replicas = || breaking().endpoints(set("abc").named("api.test").unwrap());
    let checked = || breaking().health_check(|_| async { true });
    let paced = || breaking().pacing(Pacing::new());
    let policies: [&dyn Fn() -> Policy; 4] = [&breaking, &replicas, &checked, &paced];
    for (index, policy) in policies.into_iter().enumerate() {
        for (workers, broken) in [(1, 25), (8, 60), (64, 400)] {
            let step = move |request: &Call, _| match number_of(request) {
                number if (100..100 + broken).contains(&number) => Step::status(503).after(ms(4)),
                _ => served(),
            };
            let answers = work_off(&client(policy(), step).0, workers, 1_000).await;
            let lost = failed(&answers).len() as u64 - broken;
            assert!(lost <= 16.max(broken / 4), "{index}, {workers}: {lost}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_still_ends_the_list_soon_and_only_probes_are_sent() {
    let (client, log) = client(breaking(), |_, _| Step::status(503));
    assert_eq!(failed(&work_off(&client, 8, 5_000).await).len(), 5_000);
    assert!(last_request(&log) <= 20_000);
    let log = log.lock().unwrap();
    let probes = Vec::from_iter(log.iter().map(|it| it.0).filter(|at| *at >= 5_000));
    assert!(probes.len() > 1 && probes.windows(2).all(|it| it[1] - it[0] >= 500));
}

#[tokio::test(start_paused = true)]
async fn while_connections_are_refused_the_rest_of_the_list_fails_at_once() {
    let (client, _) = client(breaking(), |_, _| Step::refused());
    let answers = work_off(&client, 8, 5_000).await;
    assert!(answers[100..].iter().all(is_rejected_at_once));
}

#[tokio::test(start_paused = true)]
async fn calls_that_come_at_a_steady_rate_are_still_rejected_at_once() {
    for policy in [breaking(), breaking().health_check(|_| async { false })] {
        let (client, _) = client(policy, |_, _| Step::status(503));
        let answers = load(&client, 2, 3_000, order).await;
        assert!(answers[2_000..].iter().all(is_rejected_at_once));
    }
}

/// A server with so many `places`, whose answers take from `latency` to a tenth more.
fn refusing_beyond(places: u64, latency: u64) -> impl Fn(&Call, u64) -> Step {
    with_places(places, 429, move |it| latency + it * 7 % 10 * latency / 100)
}

#[tokio::test(start_paused = true)]
async fn workers_beyond_the_places_of_a_server_lose_no_call() {
    for latency in [100, 1_000, 5_000] {
        for (places, workers) in [(1, 2), (6, 8), (4, 8), (20, 24)] {
            let (client, log) = client(paced(), refusing_beyond(places, latency));
            let answers = work_off(&client, workers, 400).await;
            assert_eq!(failed(&answers).len(), 0, "{latency}, {places}");
            assert!(log.lock().unwrap().len() <= 500, "{latency}, {places}");
            let ideal = 400 * latency / places;
            assert!(last_request(&log) <= ideal * 5 / 4, "{latency}, {places}");
        }
    }
}

/// Refuses each call whose number is `is_bad`.
fn refusing(is_bad: impl Fn(u64) -> bool) -> impl Fn(&Call, u64) -> Step {
    move |request, _| match is_bad(number_of(request)) {
        true => Step::status(429).after(ms(4)),
        false => Step::ok().after(ms(100)),
    }
}

#[tokio::test(start_paused = true)]
async fn calls_that_are_always_refused_do_not_take_up_the_workers() {
    for (workers, every) in [(1, 20), (2, 50), (2, 5), (8, 5), (32, 10)] {
        let time = async |policy| {
            let (client, log) = client(policy, refusing(move |it| it % every == 1));
            let answers = work_off(&client, workers, 4_000).await;
            assert_eq!(failed(&answers).len() as u64, 4_000 / every);
            let log = log.lock().unwrap();
            log.iter().find(|it| it.1.ends_with("/3999")).unwrap().0
        };
        let with = time(paced()).await;
        let without = time(Policy::new().budget(None)).await;
        assert!(with <= without * 2, "{workers}, {every}: {with}, {without}");
    }
}

#[tokio::test(start_paused = true)]
async fn workers_still_wait_for_a_spent_quota_after_calls_that_were_always_refused() {
    for (workers, most) in [(1, 2), (8, 0)] {
        let is_bad = |call| call < 100 && call % 10 == 1;
        let (step, spent) = (refusing(is_bad), OnceLock::new());
        let (client, _) = client(paced(), move |request: &Call, at| {
            let is_spent = number_of(request) >= 200 && at < spent.get_or_init(|| at) + 60_000;
            match is_spent {
                true => Step::status(429).after(ms(4)),
                false => step(request, at),
            }
        });
        let mut lost = failed(&work_off(&client, workers, 300).await);
        lost.retain(|it| !is_bad(*it));
        assert!(lost.len() <= most, "{workers}: {lost:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_last_calls_of_a_batch_wait_for_a_quota_that_is_spent_for_them_alone() {
    let step = |request: &Call, at| match number_of(request) % 3 == 1 && at < 10_000 {
        true => Step::status(429).after(ms(4)),
        false => Step::ok().after(ms(10)),
    };
    let (client, _) = client(paced(), step);
    let lost = failed(&load(&client, 2, 60, order).await);
    assert!(lost.len() <= 1, "{lost:?}");
}

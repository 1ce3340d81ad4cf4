//! `Policy::health_check`.

use std::collections::HashSet;
use std::future::{pending, ready};
use std::sync::{Arc, Mutex};

use futures_util::future::join;
use http::{Request, Uri};
use tokio::time::{Instant, sleep};
use tower_safe_retry::Outcome::{NotIdempotent, Success};
use tower_safe_retry::test_util::Step;
use tower_safe_retry::{Policy, ReplayBody};

use crate::support::fleet::{Fleet, set};
use crate::support::{end, failures, ms, play, report, request, steady};

/// A check that passes for the hosts that are up.
#[derive(Clone, Default)]
struct Checks {
    down: Arc<Mutex<&'static str>>,
    asked: Arc<Mutex<Vec<String>>>,
}

impl Checks {
    fn on(&self, policy: Policy) -> Policy {
        let checks = self.clone();
        policy.health_check(move |origin: Uri| {
            checks.asked.lock().unwrap().push(origin.to_string());
            ready(
                !checks
                    .down
                    .lock()
                    .unwrap()
                    .contains(origin.host().unwrap_or("?")),
            )
        })
    }

    /// Makes these hosts answer 503 and fail their checks, and mends the others.
    fn set_down(&self, fleet: &Fleet, hosts: &'static str) {
        *self.down.lock().unwrap() = hosts;
        fleet.set("abc", Step::ok()).set(hosts, Step::status(503));
    }

    fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.asked.lock().unwrap())
    }
}

fn pay() -> Request<ReplayBody> {
    request("POST", "http://me:secret@a/pay", "")
}

#[tokio::test(start_paused = true)]
async fn no_call_is_risked_on_an_endpoint_and_it_is_back_within_five_seconds() {
    let checks = Checks::default();
    let fleet = Fleet::new(checks.on(steady().endpoints(set("ab"))));
    fleet.every(100, 100, pay).await;
    assert_eq!(checks.take(), [""; 0]);

    checks.set_down(&fleet, "a");
    assert_eq!(failures(&fleet.every(100, 2_000, pay).await), 1);
    assert!(checks.take().iter().all(|origin| origin == "http://a:80/"));

    checks.set_down(&fleet, "");
    sleep(ms(5_000)).await;
    assert_eq!(checks.take().len(), 1);
    fleet.take();
    fleet.every(1_000, 10, pay).await;
    assert!(fleet.take().0.contains('a') && checks.take().is_empty());
}

#[tokio::test(start_paused = true)]
async fn no_call_is_risked_on_a_circuit_and_the_check_closes_it() {
    for (endpoints, lost, returns) in [(None, 1, ""), (Some(set("abc")), 3, "ac")] {
        let checks = Checks::default();
        let fleet = Fleet::new(checks.on(steady().endpoints(endpoints).wait_for_ready(ms(30_000))));
        checks.set_down(&fleet, "abc");
        let restart = async {
            sleep(ms(20_000)).await;
            checks.set_down(&fleet, returns);
        };
        let (answers, ()) = join(fleet.every(500, 60, pay), restart).await;
        assert_eq!(
            (failures(&answers[..lost]), failures(&answers[lost..])),
            (lost, 0)
        );
        assert!(
            checks
                .take()
                .iter()
                .all(|origin| !origin.contains("secret"))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_check_that_hangs_or_panics_has_failed() {
    let started = Instant::now();
    let check = move |_| {
        let seconds = started.elapsed().as_secs();
        assert!(seconds >= 2, "the check panics when it is called");
        async move {
            assert!(seconds >= 4, "its future panics");
            seconds >= 8 || pending().await
        }
    };
    let policy = steady()
        .wait_for_ready(ms(30_000))
        .health_check(check)
        .health_check_timeout(ms(300));
    let (answer, _) = play(
        policy,
        [Step::status(503), Step::ok()],
        request("GET", "/", ""),
    )
    .await;
    assert_eq!(end(&answer), (Success, 2));
    assert!((ms(8_000)..=ms(8_800)).contains(&report(&answer).elapsed()));
}

#[tokio::test(start_paused = true)]
async fn a_check_that_is_blind_to_the_outage_does_not_release_the_backlog() {
    let fleet = Fleet::new(
        steady()
            .wait_for_ready(ms(5_000))
            .health_check(|_| ready(true)),
    );
    let answers = fleet.set("a", Step::status(503)).every(0, 1_000, pay).await;
    // When its wait runs out, each has its ordinary attempt.
    let sent = answers
        .iter()
        .filter(|answer| end(answer).0 == NotIdempotent && report(answer).elapsed() < ms(5_000));
    assert!((2..15).contains(&sent.count()));
}

#[tokio::test(start_paused = true)]
async fn the_checks_end_with_the_last_clone_of_the_policy() {
    let checks = Checks::default();
    let fleet = Fleet::new(checks.on(Policy::mesh().endpoints(set("ab"))));
    checks.set_down(&fleet, "ab");
    fleet.every(10, 50, pay).await;
    assert!(!checks.take().is_empty());
    drop(fleet);
    sleep(ms(60_000)).await;
    assert_eq!(
        (checks.take().len(), Arc::strong_count(&checks.asked)),
        (0, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn each_of_many_endpoints_that_fail_is_checked() {
    let (checks, many) = (Checks::default(), "bcdefghijklm");
    let fleet = Fleet::new(checks.on(steady().endpoints(set(&format!("a{many}")))));
    checks.set_down(&fleet, many);
    fleet.load("GET", 100).await;
    checks.take();
    fleet.load("GET", 1_000).await;
    assert_eq!(HashSet::<_>::from_iter(checks.take()).len(), many.len());
}

//! `Policy::wait_for_ready`.

use std::time::Duration;

use futures_util::future::{join, join_all};
use tokio::time::sleep;
use tower_safe_retry::Outcome::{
    CircuitOpen, NotIdempotent, PermanentFailure, RetryExhausted, Success,
};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{Backoff, Breaker, Budget, Deadline, Overrides, Policy};

use crate::support::fleet::{Fleet, set};
use crate::support::{
    RequestExt, end, failures, get, ms, play, post, report, request, steady, through, times,
};

fn waiting() -> Policy {
    Policy::new()
        .seed(1)
        .retry_unsent(true)
        .wait_for_ready(ms(30_000))
}

/// `count` times this step, and then the others.
fn script(count: usize, step: Step, then: impl IntoIterator<Item = Step>) -> Vec<Step> {
    vec![step; count].into_iter().chain(then).collect()
}

#[tokio::test(start_paused = true)]
async fn the_only_call_of_the_hour_outlasts_a_restart() {
    for (method, fault) in [("POST", Step::refused()), ("GET", Step::status(503))] {
        for endpoints in [None, Some(set("abc"))] {
            let spent = Budget::new().reserve(0).ratio(0, 1);
            let fleet = Fleet::new(waiting().budget(spent).endpoints(endpoints));
            for _ in 0..3 {
                let restart = async {
                    sleep(ms(25_000)).await;
                    fleet.set("abc", Step::ok());
                };
                let call = fleet
                    .set("abc", fault.clone())
                    .send(request(method, "http://a/", ""));
                let (answer, ()) = join(call, restart).await;
                assert_eq!(end(&answer).0, Success);
                assert!(report(&answer).elapsed() <= ms(25_500) && fleet.take().0.len() < 60);
                sleep(ms(3_600_000)).await;
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn it_makes_nothing_safe_and_nothing_transient() {
    let unsure = waiting().retry_unsent(false);
    for (policy, step, request, expected) in [
        (unsure, Step::refused(), post(), (NotIdempotent, 1)),
        (waiting(), Step::status(503), post(), (NotIdempotent, 1)),
        (
            waiting(),
            Step::applied_then_lost(),
            post(),
            (NotIdempotent, 1),
        ),
        (waiting(), Step::status(500), get(), (RetryExhausted, 4)),
        (
            waiting(),
            Step::status(503).header("x-should-retry", "false"),
            get(),
            (PermanentFailure, 1),
        ),
    ] {
        assert_eq!(end(&play(policy, [step], request).await.0), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn new_calls_wait_unsent_while_a_repeatable_one_probes() {
    let (policy, server) = (
        waiting(),
        Mock::new(script(10, Step::status(503), [Step::ok()])),
    );
    let posts = async {
        sleep(ms(10)).await;
        join_all((0..50).map(|_| through(policy.clone(), server.clone(), post()))).await
    };
    let (probe, posts) = join(through(policy.clone(), server.clone(), get()), posts).await;
    assert_eq!((end(&probe), failures(&posts)), ((Success, 11), 0));
}

#[tokio::test(start_paused = true)]
async fn the_default_attempts_and_total_timeout_are_left_for_afterwards() {
    let patient = || waiting().wait_for_ready(ms(120_000));
    let (answer, _) = play(
        patient(),
        script(200, Step::refused(), [Step::status(500)]),
        get(),
    )
    .await;
    assert_eq!(end(&answer), (RetryExhausted, 204));

    let (answer, server) = play(
        patient(),
        script(200, Step::refused(), [Step::hang()]),
        post(),
    )
    .await;
    assert_eq!(
        report(&answer).elapsed().as_millis(),
        times(&server)[200] + 45_000
    );

    let asking = Step::status(503).header("retry-after", "20");
    let (answer, server) = play(patient(), script(4, asking, [Step::ok()]), get()).await;
    assert_eq!(end(&answer), (Success, 5));
    assert!(
        times(&server)
            .windows(2)
            .all(|pair| pair[1] - pair[0] >= 20_000)
    );
}

#[tokio::test(start_paused = true)]
async fn limits_that_the_user_has_set_count_everything_and_every_call_ends() {
    let grpc = || post().header("content-type", "application/grpc");
    let waiting = || waiting().backoff(Backoff::constant(ms(100)));
    // After its wait, a call has its four ordinary attempts.
    for (policy, request, outcome, elapsed) in [
        (waiting(), post(), CircuitOpen, 30_300),
        (waiting(), grpc(), CircuitOpen, 30_300),
        (waiting().total_timeout(None), post(), CircuitOpen, 30_300),
        (
            waiting().total_timeout(ms(5_000)),
            post(),
            CircuitOpen,
            4_500,
        ),
        (
            waiting(),
            post().extension(Deadline::after(ms(3_600_000))),
            CircuitOpen,
            30_300,
        ),
        (
            waiting(),
            grpc().header("grpc-timeout", "2S"),
            CircuitOpen,
            1_800,
        ),
        (waiting().max_attempts(4), post(), RetryExhausted, 350),
    ] {
        let (answer, _) = play(policy, [Step::refused()], request).await;
        let report = report(&answer);
        assert_eq!((report.outcome(), report.elapsed()), (outcome, ms(elapsed)));
        assert!(!report.may_have_applied());
    }
    let (answer, _) = play(
        waiting().wait_for_ready(Duration::MAX),
        script(3, Step::refused(), [Step::ok()]),
        post(),
    )
    .await;
    assert_eq!(end(&answer), (Success, 4));
}

#[tokio::test(start_paused = true)]
async fn it_changes_nothing_for_calls_without_it() {
    for breaker in [None, Some(Breaker::new())] {
        let policy = steady().breaker(breaker);
        let patient = get().extension(Overrides::new().wait_for_ready(ms(30_000)));
        let other = async {
            sleep(ms(20_000)).await;
            play(policy.clone(), [Step::status(503)], get()).await
        };
        let ((answer, _), (other, server)) =
            join(play(policy.clone(), [Step::status(503)], patient), other).await;
        assert_eq!(
            (end(&answer).0, answer.unwrap().status().as_u16()),
            (CircuitOpen, 503)
        );
        assert_eq!(
            (end(&other), times(&server)),
            ((RetryExhausted, 4), vec![0, 100, 200, 300])
        );
    }
    let off = get().extension(Overrides::new().wait_for_ready(None));
    assert_eq!(
        end(&play(waiting(), [Step::status(503)], off).await.0),
        (RetryExhausted, 4)
    );
}

#[tokio::test(start_paused = true)]
async fn more_calls_wait_than_a_breaker_holds_unless_max_held_is_set() {
    for (breaker, rejected) in [(Breaker::new(), 0), (Breaker::new().max_held(10_000), 500)] {
        let (policy, server) = (
            waiting().breaker(breaker),
            Mock::new([Step::refused(), Step::ok()]),
        );
        let calls =
            (0..10_500).map(|_| tokio::spawn(through(policy.clone(), server.clone(), post())));
        let answers: Vec<_> = join_all(calls).await.into_iter().flatten().collect();
        assert_eq!(failures(&answers), rejected);
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "takes over five seconds"]
async fn a_server_that_fails_most_calls_gets_no_storm() {
    let mostly_failing =
        (0..30_000).map(|index| Step::status(if index % 10 == 0 { 200 } else { 503 }));
    let (policy, server) = (waiting(), Mock::new(mostly_failing));
    let call = async |index: u64| {
        sleep(ms(2 * index)).await;
        through(policy.clone(), server.clone(), get()).await
    };
    join_all((0..5_000).map(call)).await;
    assert!(
        server.received().len() < 6_500,
        "{}",
        server.received().len()
    );
}

#[cfg(feature = "grpc-config")]
#[tokio::test(start_paused = true)]
async fn a_breaker_holds_a_call_with_grpcs_own_wait_for_ready_until_its_deadline() {
    let config = r#"{"methodConfig": [{"name": [{}], "waitForReady": true, "timeout": "20s"}]}"#;
    let fleet = Fleet::new(Policy::mesh().grpc(config.parse().unwrap()));
    let call = || {
        request("POST", "http://a/shop.Orders/Create", "")
            .header("content-type", "application/grpc")
    };
    let restart = async {
        sleep(ms(12_000)).await;
        fleet.set("a", Step::ok());
    };
    let (answers, ()) = join(
        fleet.set("a", Step::refused()).every(250, 47, call),
        restart,
    )
    .await;
    assert_eq!(failures(&answers), 0);

    let answers = fleet.set("a", Step::refused()).every(250, 47, call).await;
    assert!(
        answers
            .iter()
            .all(|answer| (ms(19_000)..=ms(20_000)).contains(&report(answer).elapsed()))
    );
}

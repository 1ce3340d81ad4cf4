//! `Breaker`.

use std::time::Duration;

use futures_util::future::{join, join_all};
use tokio::time::{Instant, sleep, timeout};
use tower::limit::ConcurrencyLimit;
use tower::{Layer, ServiceExt};
use tower_safe_retry::Outcome::{CircuitOpen, NotIdempotent, Success};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{Breaker, Deadline, Policy, ReplayBody, SafeRetryLayer};

use crate::support::{
    Answer, RequestExt, end, get, ms, play, post, report, request, steady, through, times,
};

/// A policy whose breaker has just opened.
async fn opened(breaker: Breaker) -> Policy {
    let policy = steady().breaker(breaker.failures(1));
    play(policy.clone(), [Step::status(503)], post())
        .await
        .0
        .unwrap();
    policy
}

async fn at_once(count: usize, policy: &Policy, mock: &Mock<ReplayBody>) -> Vec<Answer> {
    join_all((0..count).map(|_| through(policy.clone(), mock.clone(), post()))).await
}

#[tokio::test(start_paused = true)]
async fn twenty_failures_in_a_row_that_show_the_origin_down_open_it() {
    let is_open_after = async |script: Vec<Step>| {
        let policy = steady()
            .breaker(Breaker::new().hold_for(ms(0)))
            .attempt_timeout(ms(1));
        for step in script {
            let _ = play(policy.clone(), [step], post()).await;
        }
        let other = play(
            policy.clone(),
            [],
            request("POST", "http://other.test/", ""),
        )
        .await
        .0;
        assert_eq!(end(&other), (Success, 1));
        end(&play(policy, [], post()).await.0) == (CircuitOpen, 0)
    };
    let statuses = [502, 503, 504, 520, 524].map(Step::status);
    for down in
        statuses
            .into_iter()
            .chain([Step::refused(), Step::applied_then_lost(), Step::hang()])
    {
        assert!(is_open_after(vec![down.clone(); 20]).await, "{down:?}");
        assert!(!is_open_after(vec![down; 19]).await);
    }
    let nineteen = || vec![Step::status(503); 19];
    for up in [200, 404, 429, 500, 525].map(Step::status) {
        assert!(!is_open_after([nineteen(), vec![up], nineteen()].concat()).await);
    }
    // An error that is not the origin's neither counts nor interrupts the run.
    assert!(!is_open_after([nineteen(), vec![Step::error(|| "local")]].concat()).await);
    assert!(
        is_open_after([nineteen(), vec![Step::error(|| "local"), Step::status(503)]].concat())
            .await
    );
}

#[tokio::test(start_paused = true)]
async fn a_hung_read_that_gives_up_its_permit_shows_the_origin_down() {
    let policy = steady().breaker(Breaker::new().failures(1).hold_for(ms(0)));
    let limited = ConcurrencyLimit::new(Mock::new([Step::hang()]), 1);
    let post_at = async |at| {
        sleep(ms(at)).await;
        end(&play(policy.clone(), [], post()).await.0)
    };
    let read = through(policy.clone(), limited, get());
    let (_, after) = join(read, post_at(15_010)).await;
    assert_eq!(after, (CircuitOpen, 0));
}

#[tokio::test(start_paused = true)]
async fn single_probes_go_ever_slower_and_after_three_seconds_the_rest_is_turned_away() {
    let (policy, mock) = (
        opened(Breaker::new()).await,
        Mock::new([Step::status(503).after(ms(5))]),
    );
    let answers = at_once(100, &policy, &mock).await;
    assert_eq!(
        times(&mock),
        [50, 150, 350, 750, 1_250, 1_750, 2_250, 2_750]
    );
    let turned_away: Vec<_> = answers
        .iter()
        .filter(|answer| end(answer) != (NotIdempotent, 1))
        .collect();
    assert_eq!(turned_away.len(), 92);
    for report in turned_away.into_iter().map(report) {
        assert_eq!(
            (
                report.outcome(),
                report.attempts(),
                report.may_have_applied()
            ),
            (CircuitOpen, 0, false)
        );
        assert_eq!(
            (report.elapsed(), report.retry_after()),
            (ms(3_000), Some(ms(250)))
        );
    }

    let answer = through(policy.clone(), mock.clone(), get()).await;
    assert_eq!(
        (end(&answer), report(&answer).elapsed()),
        ((CircuitOpen, 0), ms(0))
    );
    assert!(
        answer
            .unwrap_err()
            .to_string()
            .contains("`Policy::breaker`")
    );
    // A probe that fails is not retried, and its caller gets the response.
    sleep(ms(250)).await;
    let answer = through(policy, mock, get()).await;
    assert_eq!(
        (end(&answer), answer.unwrap().status().as_u16()),
        ((CircuitOpen, 1), 503)
    );
}

#[tokio::test(start_paused = true)]
async fn held_calls_leave_ever_faster_and_new_ones_at_once() {
    for (failing_probes, outage) in [(2, 350), (6, 2_250)] {
        let policy = opened(Breaker::new()).await;
        let failures = vec![Step::status(503); failing_probes];
        let mock = Mock::new(failures.into_iter().chain([Step::ok()]));
        let newcomer = async {
            sleep(ms(outage + 100)).await;
            play(policy.clone(), [], post()).await.1
        };
        let (answers, newcomer) = join(at_once(100, &policy, &mock), newcomer).await;
        let successes = answers.iter().filter(|answer| end(answer) == (Success, 1));
        assert_eq!(successes.count(), 100 - failing_probes);
        assert_eq!(times(&newcomer), [0]);

        let released = &times(&mock)[failing_probes..];
        let within = |span| released.partition_point(|at| *at <= u128::from(outage + span));
        assert_eq!(released[0], outage.into());
        assert!(
            within(100) <= 5 && within(1_500) == released.len(),
            "{released:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_held_call_keeps_to_its_deadline() {
    let hurried = || post().extension(Deadline::after(ms(1_000)));
    let policy = opened(Breaker::new().probe_interval(ms(2_000), ms(2_000))).await;
    let (answer, _) = play(policy, [], hurried()).await;
    assert_eq!(
        (end(&answer), report(&answer).elapsed()),
        ((CircuitOpen, 0), ms(900))
    );

    // Once the breaker has closed, it does not wait for a turn that would come too late.
    let (policy, mock) = (
        opened(Breaker::new().probe_interval(ms(800), ms(800))).await,
        Mock::new([]),
    );
    let answers = join_all((0..20).map(|_| through(policy.clone(), mock.clone(), hurried()))).await;
    assert!(answers.iter().all(|answer| end(answer) == (Success, 1)));
    assert_eq!(times(&mock).last(), Some(&900));
}

#[tokio::test(start_paused = true)]
async fn it_holds_only_so_many_calls_and_none_of_them_holds_a_permit() {
    let (policy, mock) = (opened(Breaker::new().max_held(3)).await, Mock::new([]));
    let client = SafeRetryLayer::new(policy).layer(ConcurrencyLimit::new(mock.clone(), 1));
    // A call that is dropped frees its place.
    assert!(
        timeout(ms(1), client.clone().oneshot(post()))
            .await
            .is_err()
    );
    let other = client
        .clone()
        .oneshot(request("GET", "http://other.test/", ""));
    let answers = join(
        join_all((0..5).map(|_| client.clone().oneshot(post()))),
        other,
    )
    .await
    .0;
    let outcomes: Vec<_> = answers.iter().map(|answer| end(answer).0).collect();
    assert_eq!(
        outcomes,
        [Success, Success, Success, CircuitOpen, CircuitOpen]
    );
    assert_eq!(times(&mock)[..2], [1, 50]);
}

#[tokio::test(start_paused = true)]
async fn a_probe_that_hangs_or_is_dropped_does_not_keep_it_open() {
    for (dropped_at, next_probe) in [(60, 150), (60_000, 1_050)] {
        let (policy, mock) = (
            opened(Breaker::new()).await,
            Mock::new([Step::hang(), Step::ok()]),
        );
        let probe = timeout(
            ms(dropped_at),
            through(policy.clone(), mock.clone(), post()),
        );
        let held = async {
            sleep(ms(55)).await;
            through(policy.clone(), mock.clone(), post()).await
        };
        assert_eq!(end(&join(probe, held).await.1), (Success, 1));
        assert_eq!(times(&mock), [50, next_probe]);
    }
}

#[tokio::test(start_paused = true)]
async fn attempts_from_before_a_change_do_not_undo_it() {
    let policy = steady().breaker(Breaker::new().failures(1));
    let slow = |step: Step, delay| play(policy.clone(), [step.after(ms(delay))], post());
    let later = async |delay, step| {
        sleep(ms(delay)).await;
        times(&play(policy.clone(), [step], post()).await.1)
    };
    // It opens at 10 ms. An old success at 20 ms leaves it open, and an old failure at 100 ms closed.
    let (.., probe, after) = tokio::join!(
        slow(Step::ok(), 20),
        slow(Step::status(503), 100),
        later(10, Step::status(503)),
        later(30, Step::ok()),
        later(110, Step::ok())
    );
    assert_eq!((probe, after), (vec![30], vec![0]));
}

#[tokio::test(start_paused = true)]
async fn a_burst_long_after_an_outage_is_held_and_not_turned_away() {
    let policy = opened(Breaker::new()).await;
    sleep(ms(60_000)).await;
    let answers = at_once(10, &policy, &Mock::new([Step::ok().after(ms(10))])).await;
    assert!(answers.iter().all(|answer| end(answer) == (Success, 1)));
}

#[tokio::test(start_paused = true)]
async fn a_burst_after_a_pause_waits_for_its_own_probe_and_no_longer() {
    for (status, good) in [(200, 10), (503, 0)] {
        let policy = opened(Breaker::new()).await;
        sleep(ms(4_000)).await;
        let (mock, start) = (
            Mock::new([Step::status(status).after(ms(10))]),
            Instant::now(),
        );
        let answers = at_once(10, &policy, &mock).await;
        let successes = answers.iter().filter(|it| end(it).0 == Success);
        assert_eq!(successes.count(), good);
        assert!(good > 0 || start.elapsed() == ms(10));
    }
}

#[tokio::test(start_paused = true)]
async fn extreme_settings_neither_overflow_nor_hang() {
    for span in [Duration::ZERO, Duration::MAX] {
        let breaker = Breaker::new()
            .probe_interval(span, span)
            .hold_for(span)
            .max_held(usize::MAX);
        assert_eq!(
            end(&play(opened(breaker).await, [], post()).await.0),
            (CircuitOpen, 0)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_that_is_turned_away_says_when_the_next_probe_is_due() {
    let breaker = Breaker::new().failures(1).hold_for(Duration::ZERO);
    let (answer, _) = play(steady().breaker(breaker), [Step::status(503)], get()).await;
    assert_eq!(
        (end(&answer), report(&answer).retry_after()),
        ((CircuitOpen, 1), Some(ms(50)))
    );
}

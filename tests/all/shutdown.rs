//! Graceful shutdown.

use std::future::ready;

use tokio::time::sleep;
use tower::{Layer, ServiceBuilder, ServiceExt};
use tower_safe_retry::Outcome::{NotIdempotent, ShuttingDown, Success};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{Backoff, Breaker, Policy, ResumeLayer, SafeRetryLayer, Shutdown};

use crate::support::{RequestExt, busy, drain, end, get, ms, play, post, report, steady, times};

/// A policy that sleeps for 10 s, and whose shutdown begins after 1 s.
fn shutting_down() -> Policy {
    let shutdown = Shutdown::new();
    let policy = steady()
        .backoff(Backoff::constant(ms(10_000)))
        .shutdown(shutdown.clone());
    tokio::spawn(async move {
        sleep(ms(1_000)).await;
        shutdown.begin();
    });
    policy
}

#[tokio::test(start_paused = true)]
async fn a_sleeping_payment_ends_at_once_and_its_doubt_is_reported() {
    for (step, is_in_doubt) in [(Step::applied_then_lost(), true), (Step::refused(), false)] {
        let (answer, mock) = play(shutting_down().retry_unsent(true), [step], post().keyed()).await;
        let report = report(&answer);
        assert_eq!(
            (report.outcome(), report.elapsed(), times(&mock)),
            (ShuttingDown, ms(1_000), vec![0])
        );
        assert_eq!(report.may_have_applied(), is_in_doubt);
        assert_eq!(report.idempotency_key().unwrap(), "order-17");
    }
    let (answer, _) = play(shutting_down(), [busy("20")], get().extension(steady())).await;
    assert_eq!(
        (end(&answer), report(&answer).retry_after()),
        ((ShuttingDown, 1), Some(ms(19_000)))
    );
}

#[tokio::test(start_paused = true)]
async fn a_running_attempt_may_finish_but_gets_no_retry_or_hedge() {
    for (step, request, outcome) in [
        (Step::ok(), get(), Success),
        (Step::ok(), post().keyed(), Success),
        (Step::status(503), get(), ShuttingDown),
        (Step::status(503), post(), NotIdempotent),
    ] {
        let policy = shutting_down().hedge_after(ms(2_000));
        let (answer, mock) = play(policy, [step.after(ms(20_000))], request).await;
        assert_eq!((end(&answer), times(&mock)), ((outcome, 1), vec![0]));
    }
}

#[tokio::test(start_paused = true)]
async fn calls_that_are_held_queued_or_new_end_unsent() {
    let slow_probes = Breaker::new()
        .failures(1)
        .probe_interval(ms(5_000), ms(5_000));
    for (policy, first) in [
        (steady().breaker(slow_probes), Step::status(503)),
        (steady().shared_pause(true), busy("20")),
        (steady().ready_in_call(true), Step::hang()),
    ] {
        let (mock, shutdown) = (Mock::new([first]), Shutdown::new());
        let client = ServiceBuilder::new()
            .layer(SafeRetryLayer::new(policy.shutdown(shutdown.clone())))
            .concurrency_limit(1)
            .service(mock.clone());
        let first = tokio::spawn(client.clone().oneshot(post()));
        sleep(ms(1)).await;
        let held = tokio::spawn(client.clone().oneshot(post()));
        sleep(ms(1_010)).await;
        shutdown.begin();
        for (answer, elapsed) in [
            (held.await.unwrap(), 1_010),
            (client.oneshot(post()).await, 0),
        ] {
            assert_eq!(
                (end(&answer), report(&answer).elapsed()),
                ((ShuttingDown, 0), ms(elapsed))
            );
            assert!(!report(&answer).may_have_applied());
        }
        assert_eq!(mock.received().len(), 1);
        first.abort();
    }
}

#[tokio::test(start_paused = true)]
async fn an_operation_and_a_download_end_too() {
    let failing = || ready(Err::<(), _>("down"));
    let error = shutting_down().run(failing, |_| true).await.unwrap_err();
    assert_eq!(
        (error.report().outcome(), error.report().elapsed()),
        (ShuttingDown, ms(1_000))
    );

    let cut = Step::ok()
        .header("etag", "\"1\"")
        .header("content-length", "9")
        .body("half");
    let mock = Mock::new([cut]);
    let response = ResumeLayer::new(shutting_down())
        .layer(mock.clone())
        .oneshot(get())
        .await;
    let error = drain(response.unwrap()).await.1.unwrap();
    assert_eq!(
        (error.report().outcome(), mock.received().len()),
        (ShuttingDown, 1)
    );
}

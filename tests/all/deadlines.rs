//! A deadline covers the whole call, and the next hop learns of it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use http::HeaderName;
use tokio::time::{Instant, sleep};
use tower::limit::ConcurrencyLimit;
use tower::{Service, ServiceExt};
use tower_safe_retry::Outcome::{DeadlineExceeded, RetryExhausted, Success};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{Backoff, Deadline, Policy, SafeRetry};

use crate::support::{RequestExt, end, get, ms, play, post, report, steady, through, times};

#[tokio::test(start_paused = true)]
async fn a_call_that_is_first_polled_too_late_sends_nothing() {
    let grpc = post()
        .header("content-type", "application/grpc")
        .header("grpc-timeout", "100m");
    for (policy, request) in [
        (steady(), post().extension(Deadline::after(ms(100)))),
        (steady(), grpc),
        (steady().total_timeout(ms(100)), post()),
    ] {
        let mock = Mock::new([]);
        // As real clients do, it sends nothing until it is polled.
        let lazy = tower::service_fn(|request| mock.clone().oneshot(request));
        let mut client = SafeRetry::new(lazy, policy);
        let future = client.ready().await.unwrap().call(request);
        sleep(ms(100)).await;
        let answer = future.await;
        assert_eq!(
            (end(&answer).0, mock.received().len()),
            (DeadlineExceeded, 0)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_wait_for_readiness_can_be_inside_the_deadline() {
    for (deadline, expected, took) in [
        (300, (DeadlineExceeded, 0), 300),
        (4_000, (Success, 1), 3_800),
    ] {
        let mock = Mock::new([Step::ok().after(ms(3_800)), Step::ok()]);
        let mut limited = ConcurrencyLimit::new(mock.clone(), 1);
        tokio::spawn(limited.ready().await.unwrap().call(get()));
        let request = post()
            .header("content-type", "application/grpc")
            .header("grpc-timeout", &format!("{deadline}m"));
        let started = Instant::now();
        let answer = through(steady().ready_in_call(true), limited, request).await;
        assert_eq!((end(&answer), started.elapsed()), (expected, ms(took)));
        assert_eq!(mock.received().len(), 1 + expected.1 as usize);
        assert!(answer.is_ok() || !report(&answer).may_have_applied());
    }
}

#[tokio::test(start_paused = true)]
async fn a_header_carries_the_time_left_to_each_attempt() {
    const NAME: &str = "x-time-left-ms";
    let told = async |policy: Policy, request| {
        let (_, mock) = play(
            policy.max_attempts(2),
            [Step::status(503).after(ms(200))],
            request,
        )
        .await;
        let values = mock.received().into_iter().map(|seen| {
            let values = seen.head().headers.get_all(NAME).iter();
            values
                .map(|value| value.to_str().unwrap())
                .collect::<String>()
        });
        values.collect::<Vec<_>>()
    };
    let on = || steady().deadline_header(HeaderName::from_static(NAME));
    let with = |value| get().header(NAME, value);
    assert_eq!(told(steady(), with("2000")).await, ["2000", "2000"]);
    assert_eq!(told(on(), with("2000")).await, ["2000", "1700"]);
    assert_eq!(
        told(on(), with("9000").header(NAME, "2000")).await,
        ["2000", "1700"]
    );
    assert_eq!(
        told(on().total_timeout(ms(1_000)), with("2000")).await,
        ["1000", "700"]
    );
    assert_eq!(
        told(on().attempt_timeout(ms(500)), with("2000")).await,
        ["500", "500"]
    );
    assert_eq!(
        told(on(), get().extension(Deadline::after(ms(900)))).await,
        ["900", "600"]
    );
    for unreadable in ["soon", "-5", ""] {
        assert_eq!(told(on(), with(unreadable)).await, ["45000", "44700"]);
    }

    let (answer, _) = play(on(), [Step::hang()], with("2000")).await;
    assert_eq!(
        (end(&answer), report(&answer).elapsed()),
        ((DeadlineExceeded, 1), ms(2_000))
    );
}

#[tokio::test(start_paused = true)]
async fn an_error_is_a_timeout_if_the_time_ran_out() {
    let lost = || [Step::applied_then_lost()];
    let (answer, mock) = play(steady().total_timeout(ms(105)), lost(), get()).await;
    assert_eq!(
        (end(&answer), times(&mock)),
        ((DeadlineExceeded, 1), vec![0])
    );
    assert!(answer.unwrap_err().is_timeout());
    assert!(
        !play(steady(), lost(), get())
            .await
            .0
            .unwrap_err()
            .is_timeout()
    );
}

#[tokio::test]
async fn other_tasks_run_between_attempts_that_fail_at_once() {
    for backoff in [Duration::ZERO, Duration::from_nanos(1)] {
        let has_run = Arc::new(AtomicBool::new(false));
        let other = has_run.clone();
        tokio::spawn(async move { other.store(true, SeqCst) });
        let policy = Policy::new()
            .max_attempts(200)
            .budget(None)
            .backoff(Backoff::constant(backoff));
        assert_eq!(
            end(&play(policy, [Step::status(503)], get()).await.0),
            (RetryExhausted, 200)
        );
        assert!(has_run.load(SeqCst));
    }
}

#[tokio::test(start_paused = true)]
async fn a_first_attempt_may_wait_for_readiness_past_the_attempt_timeout() {
    for policy in [steady(), steady().attempt_timeout(ms(1_000))] {
        let mock = Mock::new([Step::ok().after(ms(20_000)), Step::ok()]);
        let mut limited = ConcurrencyLimit::new(mock.clone(), 1);
        tokio::spawn(limited.ready().await.unwrap().call(get()));
        let answer = through(policy.ready_in_call(true), limited, get()).await;
        assert_eq!(
            (end(&answer), times(&mock)),
            ((Success, 1), vec![0, 20_000])
        );
    }
}

#[tokio::test(start_paused = true)]
async fn zero_means_no_limit_in_envoys_headers_alone_and_is_never_written() {
    const ENVOY: &str = "x-envoy-upstream-rq-timeout-ms";
    let policy = |name| steady().deadline_header(HeaderName::from_static(name));
    let (answer, mock) = play(policy(ENVOY), [], get().header(ENVOY, "0")).await;
    assert_eq!(end(&answer), (Success, 1));
    assert_eq!(mock.received()[0].head().headers[ENVOY], "45000");

    let (answer, _) = play(policy("x-time-left"), [], get().header("x-time-left", "0")).await;
    assert_eq!(end(&answer), (DeadlineExceeded, 0));

    let grpc = post().header("content-type", "application/grpc");
    let (_, mock) = play(policy(ENVOY).attempt_timeout(ms(0)), [], grpc).await;
    let sent = mock.received()[0].head().headers.clone();
    assert_eq!([&sent[ENVOY], &sent["grpc-timeout"]], ["1", "1n"]);
}

#[tokio::test(start_paused = true)]
async fn a_server_takes_no_deadline_from_envoys_zero() {
    const ENVOY: &str = "x-envoy-expected-rq-timeout-ms";
    let layer = tower_safe_retry::DeadlineLayer::new().header(HeaderName::from_static(ENVOY));
    let handler = tower::Layer::layer(&layer, SafeRetry::new(Mock::new([]), steady()));
    assert_eq!(
        end(&handler.oneshot(get().header(ENVOY, "0")).await),
        (Success, 1)
    );
}

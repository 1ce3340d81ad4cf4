//! The shared pause.

use std::collections::HashSet;

use futures_util::future::{join, join_all};
use http::{Request, Response};
use http_body_util::Full;
use tokio::time::sleep;
use tower::limit::ConcurrencyLimit;
use tower::{Layer, ServiceExt, service_fn};
use tower_safe_retry::Outcome::{Deferred, Success};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{Attempt, Deadline, ErrorKind, Idempotency, ReplayBody, SafeRetryLayer};

use crate::support::{
    RequestExt, URL, blob, busy, chunked, end, get, ms, play, post, report, request, steady, times,
};

#[tokio::test(start_paused = true)]
async fn none_of_200_calls_comes_back_early_and_they_leave_spread_out() {
    for is_shared in [true, false] {
        // The last answer names the longest wait, while the others are asleep already.
        let script = (1..200)
            .map(|_| busy("2").after(ms(10)))
            .chain([busy("5").after(ms(500)), Step::ok()]);
        let mock = Mock::new(script);
        let client = SafeRetryLayer::new(steady().shared_pause(is_shared)).layer(mock.clone());
        let newcomer = async {
            sleep(ms(1_000)).await;
            client.clone().oneshot(post()).await
        };
        let (answers, newcomer) = join(
            join_all((0..200).map(|_| client.clone().oneshot(get()))),
            newcomer,
        )
        .await;
        assert!(
            answers.iter().all(|answer| end(answer) == (Success, 2))
                && end(&newcomer) == (Success, 1)
        );

        let returns = &times(&mock)[200..];
        assert_eq!(
            returns
                .iter()
                .filter(|at| !(5_500..=6_000).contains(*at))
                .count(),
            if is_shared { 0 } else { 200 }
        );
        assert!(returns.iter().collect::<HashSet<_>>().len() > 100);
    }
}

#[tokio::test(start_paused = true)]
async fn a_pause_that_keeps_growing_ends_only_a_call_without_a_deadline() {
    for (total, answers, expected) in [
        (None, 3, (Success, 1)),
        (None, 25, (Deferred, 0)),
        (Some(ms(60_000)), 25, (Success, 1)),
    ] {
        let policy = steady().shared_pause(true).total_timeout(total);
        let extend = |turn: u64| play(policy.clone(), [busy("2").after(ms(1_500 * turn))], post());
        let held = async {
            sleep(ms(1_600)).await;
            play(policy.clone(), [], post()).await.0
        };
        let (_, held) = join(join_all((1..=answers).map(extend)), held).await;
        assert_eq!(end(&held), expected, "{total:?}, {answers}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_cannot_afford_the_pause_is_deferred_unsent() {
    let policy = steady().shared_pause(true);
    play(policy.clone(), [busy("20")], post()).await.0.unwrap();
    for hurried in [
        post().extension(Deadline::after(ms(20_500))),
        post().extension(steady().max_retry_after(ms(19_000))),
    ] {
        let (answer, mock) = play(policy.clone(), [Step::ok()], hurried).await;
        let report = report(&answer);
        assert_eq!(
            (
                end(&answer),
                report.may_have_applied(),
                report.retry_after()
            ),
            ((Deferred, 0), false, Some(ms(20_000)))
        );
        assert!(mock.received().is_empty() && report.elapsed().is_zero());
    }
    assert_eq!(
        times(
            &play(
                policy,
                [Step::ok()],
                request("GET", "http://other.test/", "")
            )
            .await
            .1
        ),
        [0]
    );
}

#[tokio::test(start_paused = true)]
async fn a_held_call_holds_no_permit() {
    let mock = Mock::new([busy("20"), Step::ok()]);
    let mut client = SafeRetryLayer::new(steady().shared_pause(true))
        .layer(ConcurrencyLimit::new(mock.clone(), 1));
    client.clone().oneshot(post()).await.unwrap();
    let other = client
        .clone()
        .oneshot(request("GET", "http://other.test/", ""));
    let held = tower::Service::call(client.ready().await.unwrap(), post());
    assert!(join(held, other).await.0.is_ok());
    assert_eq!(times(&mock)[..2], [0, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_pause_that_keeps_growing_holds_a_call_only_so_long() {
    for (total, expected) in [(Some(ms(45_000)), (Success, 1)), (None, (Deferred, 0))] {
        // Answers to calls that were in flight before the pause began.
        let late = (0..40).map(|number| busy("1").after(ms(500 * number)));
        let policy = steady()
            .shared_pause(true)
            .max_attempts(1)
            .total_timeout(total);
        let client = SafeRetryLayer::new(policy).layer(Mock::new(late.chain([Step::ok()])));
        let in_flight = (0..40).map(|_| tower::Service::call(&mut client.clone(), post()));
        let held = async {
            sleep(ms(10)).await;
            client.clone().oneshot(post()).await
        };
        assert_eq!(end(&join(join_all(in_flight), held).await.1), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_a_pause_stops_in_its_backoff_returns_its_last_failure() {
    for first in [Step::status(503).body("down"), Step::applied_then_lost()] {
        let policy = steady().shared_pause(true);
        let other = play(policy.clone(), [busy("60").after(ms(50))], post());
        let answer = join(play(policy, [first], get()), other).await.0.0;
        assert_eq!(
            (end(&answer), report(&answer).retry_after()),
            ((Deferred, 1), Some(ms(59_950)))
        );
        match answer {
            Ok(response) => assert_eq!(crate::support::drain(response).await.0, b"down"),
            Err(error) => assert!(
                error.kind() == Some(ErrorKind::ConnectionLost) && error.into_source().is_some()
            ),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_counts_even_from_a_hedge_that_has_lost_its_body() {
    // The first attempt reads nothing, so it is evicted when the second passes the replay limit.
    let mock = Mock::new([Step::ok().after(ms(100))]);
    let server = service_fn(|request: Request<ReplayBody>| {
        let mock = mock.clone();
        async move {
            if request.method() == "GET" || request.extensions().get::<Attempt>().is_some() {
                return mock.oneshot(request).await;
            }
            sleep(ms(50)).await;
            let busy = Response::builder().status(429).header("retry-after", "4");
            Ok(busy.body(Full::default())?)
        }
    });
    let policy = steady().shared_pause(true).hedge_after(ms(10));
    let client = SafeRetryLayer::new(policy.max_attempts(2).replay_limit(100)).layer(server);

    let search = request("POST", URL, chunked(&blob(9_000, 1), 1_000));
    let search = client
        .clone()
        .oneshot(search.extension(Idempotency::Idempotent));
    assert_eq!(end(&search.await), (Success, 2));
    assert_eq!(end(&client.oneshot(get()).await).0, Success);
    assert!(times(&mock)[1] >= 4_050, "{:?}", times(&mock));
}

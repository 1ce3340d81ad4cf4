//! Hedging.

use http::Request;
use tower::{ServiceBuilder, ServiceExt, service_fn};
use tower_safe_retry::Outcome::{
    BodyNotReplayable, DeadlineExceeded, PermanentFailure, RetryExhausted, Success,
};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{Attempt, Budget, EventKind, Idempotency, Policy, ReplayBody};

use crate::support::{
    RequestExt, URL, blob, busy, chunked, drain, end, get, ms, paced, pieces, play, report,
    request, steady, streamed, through, times,
};

fn hedged() -> Policy {
    steady().hedge_after(ms(30))
}

fn slow() -> Step {
    Step::ok().body("slow").after(ms(1_000))
}

#[tokio::test(start_paused = true)]
async fn the_first_final_answer_wins_and_the_rest_are_cancelled() {
    let (answer, mock) = play(
        hedged(),
        [slow(), slow(), Step::ok().body("quick").after(ms(10))],
        get(),
    )
    .await;
    assert_eq!(
        (times(&mock), end(&answer), report(&answer).elapsed()),
        (vec![0, 30, 60], (Success, 3), ms(70))
    );
    assert_eq!(
        mock.received()[2]
            .head()
            .extensions
            .get::<Attempt>()
            .unwrap()
            .number(),
        3
    );
    assert_eq!(drain(answer.unwrap()).await.0, b"quick");

    assert_eq!(
        end(&play(hedged(), [slow(), Step::status(404)], get()).await.0),
        (PermanentFailure, 2)
    );
    assert_eq!(
        times(&play(hedged(), [Step::ok().after(ms(29))], get()).await.1),
        [0]
    );
}

#[tokio::test(start_paused = true)]
async fn only_reads_and_declared_requests_are_hedged() {
    let copies = async |request| play(hedged(), [slow()], request).await.1.received().len();
    for method in ["GET", "HEAD", "OPTIONS", "QUERY"] {
        assert_eq!(copies(request(method, URL, "")).await, 4);
    }
    for method in ["PUT", "DELETE", "POST", "TRACE"] {
        assert_eq!(copies(request(method, URL, "").keyed()).await, 1);
        assert_eq!(
            copies(request(method, URL, "").extension(Idempotency::Idempotent)).await,
            4
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_copy_that_fails_does_not_end_the_call_and_its_wait_holds() {
    let (answer, mock) = play(hedged(), [slow(), Step::status(503)], get()).await;
    assert_eq!(
        (times(&mock), end(&answer)),
        (vec![0, 30, 130, 230], (Success, 4))
    );

    let (answer, mock) = play(
        hedged(),
        [Step::status(503).after(ms(50)), busy("2"), Step::ok()],
        get(),
    )
    .await;
    assert!((2_030..=2_250).contains(&times(&mock)[2]) && end(&answer) == (Success, 3));

    let (answer, mock) = play(hedged(), [slow(), busy("60")], get()).await;
    assert_eq!((times(&mock), end(&answer)), (vec![0, 30], (Success, 2)));
    assert_eq!(
        end(&play(hedged(), [Step::status(503).after(ms(500))], get())
            .await
            .0),
        (RetryExhausted, 4)
    );
}

#[tokio::test(start_paused = true)]
async fn copies_stay_within_the_budget_and_the_deadline() {
    assert_eq!(
        times(
            &play(hedged().budget(Budget::new().reserve(1)), [slow()], get())
                .await
                .1
        ),
        [0, 30]
    );
    let (answer, mock) = play(hedged().total_timeout(ms(65)), [slow()], get()).await;
    assert_eq!(
        (times(&mock), end(&answer), report(&answer).elapsed()),
        (vec![0, 30], (DeadlineExceeded, 2), ms(65))
    );
}

#[tokio::test(start_paused = true)]
async fn copies_leave_half_of_the_reserve_to_retries() {
    let policy = hedged().budget(Budget::new().reserve(4));
    let (_, slow) = play(policy.clone().max_attempts(9), [slow()], get()).await;
    assert_eq!(times(&slow), [0, 30, 60]);
    let script = [Step::status(503), Step::status(503), Step::ok()];
    assert_eq!(end(&play(policy, script, get()).await.0), (Success, 3));
}

#[tokio::test(start_paused = true)]
async fn a_copy_that_gets_no_permit_does_not_hinder_the_first() {
    let limited = || {
        ServiceBuilder::new()
            .concurrency_limit(1)
            .service(Mock::new([slow()]))
    };
    assert_eq!(
        end(&through(hedged(), limited(), get()).await),
        (Success, 1)
    );
    assert_eq!(
        end(&through(
            hedged(),
            ServiceBuilder::new().load_shed().service(limited()),
            get()
        )
        .await)
        .0,
        Success
    );
}

#[tokio::test(start_paused = true)]
async fn a_stream_feeds_both_copies_or_the_one_that_is_ahead() {
    let data = blob(10_000, 1);
    let query = || request("QUERY", URL, streamed(paced(pieces(&data, 1_000), ms(10))));
    let (answer, mock) = play(
        hedged().max_attempts(2),
        [Step::hang(), Step::ok()],
        query(),
    )
    .await;
    assert_eq!(end(&answer), (Success, 2));
    assert!(
        mock.received()
            .iter()
            .all(|seen| seen.body() == Some(&data))
    );

    let (answer, mock) = play(hedged().replay_limit(5_000), [Step::ok()], query()).await;
    assert_eq!(end(&answer), (Success, 2));
    assert_eq!(
        mock.received()
            .iter()
            .filter_map(|seen| seen.body())
            .collect::<Vec<_>>(),
        [&data]
    );
}

#[tokio::test(start_paused = true)]
async fn no_hedge_is_planned_for_a_body_that_cannot_be_sent_again() {
    let policy = hedged().replay_limit(500).observer(|event| {
        assert!(!matches!(event.kind(), EventKind::Waiting(_)));
    });
    let query = request("QUERY", URL, chunked(&blob(1_000, 1), 100));
    let (answer, mock) = play(policy, [slow()], query).await;
    assert_eq!((times(&mock), end(&answer)), (vec![0], (Success, 1)));
}

#[tokio::test(start_paused = true)]
async fn a_call_ends_when_the_only_copy_that_kept_its_body_fails() {
    let frames = paced(pieces(&blob(10_000, 1), 1_000), ms(10));
    let query = request("QUERY", URL, streamed(frames));
    let (answer, _) = play(hedged().replay_limit(5_000), [Step::status(503)], query).await;
    assert_eq!(
        (end(&answer), report(&answer).elapsed()),
        ((BodyNotReplayable, 2), ms(100))
    );
}

#[tokio::test(start_paused = true)]
async fn a_call_does_not_wait_for_a_copy_that_has_lost_its_body() {
    // The first attempt reads nothing and never ends.
    let mock = Mock::new([Step::status(503)]);
    let server = service_fn(move |request: Request<ReplayBody>| {
        let mock = mock.clone();
        async move {
            if request.extensions().get::<Attempt>().is_none() {
                return std::future::pending().await;
            }
            mock.oneshot(request).await
        }
    });
    let frames = paced(pieces(&blob(10_000, 1), 1_000), ms(1));
    let query = request("QUERY", URL, streamed(frames));
    let answer = through(hedged().replay_limit(5_000), server, query).await;
    assert_eq!(
        (end(&answer), report(&answer).elapsed()),
        ((BodyNotReplayable, 2), ms(40))
    );
}

#[tokio::test(start_paused = true)]
async fn a_timeout_that_an_upload_has_moved_does_not_bring_the_hedge_forward() {
    // This body moves the default attempt timeout from 15 s to 25 s.
    let query = request("QUERY", URL, blob(640 * 1024, 1));
    let policy = steady().hedge_after(ms(20_000));
    let (answer, mock) = play(policy, [Step::hang(), Step::ok()], query).await;
    assert_eq!(
        (times(&mock), end(&answer)),
        (vec![0, 20_000], (Success, 2))
    );
}

#[tokio::test(start_paused = true)]
async fn a_percentile_needs_enough_latencies_of_the_same_origin() {
    for (percentile, expected) in [(0.95, 2), (95.0, 2), (f64::NAN, 1), (0.0, 1), (101.0, 1)] {
        let policy = steady().hedge_at_percentile(percentile);
        let copies = async |url| {
            times(
                &play(
                    policy.clone(),
                    [slow(), Step::ok()],
                    request("GET", url, ""),
                )
                .await
                .1,
            )
        };
        assert_eq!(copies(URL).await, [0]);
        for _ in 0..39 {
            play(policy.clone(), [Step::ok().after(ms(20))], get())
                .await
                .0
                .unwrap();
        }
        assert_eq!(copies(URL).await, [0, 22][..expected], "{percentile}");
        assert_eq!(copies("http://other.test/").await, [0]);
    }
}

#[tokio::test(start_paused = true)]
async fn an_upgrade_is_never_hedged() {
    let handshake = || {
        get()
            .header("connection", "keep-alive, Upgrade")
            .header("upgrade", "websocket")
    };
    let slow = [Step::status(101).after(ms(140))];
    assert_eq!(
        times(
            &play(steady().hedge_after(ms(50)), slow, handshake())
                .await
                .1
        ),
        [0]
    );
    // It is still retried, one attempt after the other.
    assert_eq!(
        times(&play(steady(), [Step::hang()], handshake()).await.1),
        [0, 15_100]
    );
}

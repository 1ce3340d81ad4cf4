//! The default timeouts end a silent call, and spare one that works.

use std::iter::repeat_n;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use tokio::time::{Instant, sleep};
use tower::limit::ConcurrencyLimit;
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_safe_retry::Outcome::{DeadlineExceeded, RetryExhausted, Success};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{
    ErrorKind, Idempotency, Outcome, Overrides, Policy, ReplayBody, SafeRetryLayer,
};

use crate::support::{
    RequestExt, URL, blob, chunked, end, get, ms, paced, pieces, play, post, report, request,
    steady, streamed, through, times,
};

fn slow(millis: u64) -> [Step; 1] {
    [Step::ok().after(ms(millis))]
}

/// The outcome, when the requests arrived, and how long the call took.
async fn schedule(
    policy: Policy,
    script: impl IntoIterator<Item = Step>,
    request: Request<ReplayBody>,
) -> (Outcome, Vec<u128>, u128) {
    let started = Instant::now();
    let (answer, mock) = play(policy, script, request).await;
    (end(&answer).0, times(&mock), started.elapsed().as_millis())
}

#[tokio::test(start_paused = true)]
async fn a_slow_read_keeps_running_beside_its_successors() {
    assert_eq!(
        schedule(steady(), slow(20_000), get()).await,
        (Success, vec![0, 15_000], 20_000)
    );
    assert_eq!(
        schedule(steady(), slow(44_900), get()).await,
        (Success, vec![0, 15_000], 44_900)
    );
    assert_eq!(
        schedule(steady(), [Step::hang(), Step::ok()], get()).await,
        (Success, vec![0, 15_000], 15_000)
    );

    // Nor does it end because its successors fail, or because there can be none.
    let script = [Step::ok().after(ms(40_000)), Step::status(503)];
    assert_eq!(
        schedule(steady(), script, get()).await,
        (Success, vec![0, 15_000, 15_100, 15_200], 40_000)
    );
    assert_eq!(
        schedule(steady().max_attempts(1), slow(40_000), get()).await,
        (Success, vec![0], 40_000)
    );
}

#[tokio::test(start_paused = true)]
async fn a_slow_read_gives_up_its_permit_once() {
    for (permits, took) in [(1, 35_000), (2, 20_000)] {
        let mock = Mock::new(slow(20_000));
        let answer = through(
            steady(),
            ConcurrencyLimit::new(mock.clone(), permits),
            get(),
        )
        .await;
        assert_eq!(
            (end(&answer), report(&answer).elapsed()),
            ((Success, 2), ms(took))
        );
        assert_eq!(times(&mock), [0, 15_000]);
        let history = report(&answer).history().iter();
        let timeouts = history.filter(|attempt| attempt.error() == Some(ErrorKind::Timeout));
        assert_eq!(timeouts.count(), usize::from(permits == 1));
        // An attempt that takes the place of another runs alone.
        let history = report(&answer).history().iter();
        let hedges = history.filter(|attempt| attempt.is_hedge());
        assert_eq!(hedges.count(), usize::from(permits == 2));
    }
}

#[tokio::test(start_paused = true)]
async fn a_repeatable_write_is_cut_once_and_only_for_a_retry() {
    for write in [
        || request("PUT", URL, "a").header("if-match", "\"1\""),
        || request("PUT", URL, "a").header("if-none-match", "*"),
        || post().keyed(),
        || post().keyed().extension(Idempotency::Idempotent),
    ] {
        assert_eq!(
            schedule(steady(), slow(29_000), write()).await,
            (Success, vec![0, 15_100], 44_100)
        );
        assert_eq!(
            schedule(steady(), [Step::hang()], write()).await,
            (DeadlineExceeded, vec![0, 15_100], 45_000)
        );
        assert_eq!(
            schedule(steady().max_attempts(1), slow(40_000), write()).await,
            (Success, vec![0], 40_000)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn calls_that_hang_while_the_budget_is_empty_are_sent_again_once_it_can_pay() {
    let keyed = || post().header("idempotency-key", "1");
    for request in [get, keyed] {
        // More than the budget's reserve of 250.
        let mock = Mock::new(repeat_n(Step::hang(), 300).chain(slow(10)));
        let client = SafeRetryLayer::new(steady()).layer(mock.clone());
        let answers = join_all((0..300).map(|_| client.clone().oneshot(request()))).await;
        assert!(answers.iter().all(|it| end(it) == (Success, 2)));
        let at_once = times(&mock).into_iter().filter(|at| *at < 16_000);
        assert_eq!(at_once.count(), 300 + 250);
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_that_could_land_late_or_be_billed_twice_keeps_the_whole_time() {
    let put = || request("PUT", URL, "a");
    for write in [
        put(),
        put().header("if-match", "*"),
        request("DELETE", URL, ""),
        post().extension(Idempotency::Idempotent),
    ] {
        assert_eq!(
            schedule(steady(), slow(44_000), write).await,
            (Success, vec![0], 44_000)
        );
    }
    assert_eq!(
        schedule(steady(), [Step::hang()], put()).await,
        (DeadlineExceeded, vec![0], 45_000)
    );
}

#[tokio::test(start_paused = true)]
async fn a_read_gets_no_copy_once_hedging_is_turned_off() {
    for (policy, request) in [
        (steady().hedge_after(None), get()),
        (
            steady(),
            get().extension(Overrides::new().hedge_after(None)),
        ),
    ] {
        assert_eq!(
            schedule(policy, slow(40_000), request).await,
            (Success, vec![0], 40_000)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_default_attempt_timeout_is_a_third_of_the_total_and_at_least_15_seconds() {
    for (total, second_at) in [
        (Some(600_000), 200_000),
        (Some(30_000), 15_000),
        (None, 15_000),
    ] {
        let policy = || steady().total_timeout(total.map(ms));
        let script = || [Step::hang(), Step::ok()];
        assert_eq!(schedule(policy(), script(), get()).await.1, [0, second_at]);
        assert_eq!(
            schedule(policy(), script(), post().keyed()).await.1,
            [0, second_at + 100]
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_whose_body_cannot_be_sent_again_is_not_cut() {
    let upload = request("PUT", URL, chunked(&blob(1_000, 1), 100)).keyed();
    assert_eq!(
        schedule(steady().replay_limit(500), slow(29_000), upload).await,
        (Success, vec![0], 29_000)
    );
}

#[tokio::test(start_paused = true)]
async fn an_attempt_timeout_that_the_user_set_cuts_every_attempt() {
    let policy = steady().attempt_timeout(ms(15_000)).total_timeout(None);
    assert_eq!(
        schedule(policy, slow(20_000), get()).await,
        (RetryExhausted, vec![0, 15_100, 30_200, 45_300], 60_300)
    );
}

#[tokio::test(start_paused = true)]
async fn an_upload_at_64_kib_a_second_is_never_cut() {
    const SIZE: usize = 16 << 20;
    let data = Bytes::from(vec![7; SIZE]);
    let bodies: [&dyn Fn() -> ReplayBody; 4] = [
        &|| data.clone().into(),
        &|| ReplayBody::new(Full::new(data.clone())),
        &|| chunked(&data, SIZE),
        &|| chunked(&data, 16 << 10),
    ];
    for (body, rate) in bodies
        .into_iter()
        .flat_map(|body| [(body, 64 << 10), (body, 640 << 10)])
    {
        for method in ["PUT", "POST"] {
            let count = AtomicUsize::new(0);
            // As a transport does, it takes a frame whole, and then needs time to write it.
            let link = service_fn(|mut request: Request<ReplayBody>| {
                count.fetch_add(1, SeqCst);
                async move {
                    let (started, mut sent) = (Instant::now(), 0);
                    while let Some(frame) = request.frame().await {
                        sent += frame?.into_data().unwrap().len() as u64;
                        tokio::time::sleep_until(started + ms(sent * 1_000 / rate)).await;
                    }
                    Ok::<_, BoxError>(Response::new(sent))
                }
            });
            let answer = through(steady(), link, request(method, URL, body())).await;
            assert_eq!(
                (answer.unwrap().into_body(), count.into_inner()),
                (SIZE as u64, 1)
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_silent_server_ends_a_large_upload_after_the_time_for_its_bytes() {
    let upload = request("POST", URL, Bytes::from(vec![7; 4 << 20]));
    assert_eq!(
        schedule(steady(), [Step::hang()], upload).await,
        (DeadlineExceeded, vec![0], 64_000 + 45_000)
    );
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_moves_just_in_time_starts_the_total_timeout_again() {
    for (read_after, ends_at) in [(44_700, 44_700 + 3 * 120 + 45_000), (44_900, 45_000)] {
        let server = service_fn(|request: Request<ReplayBody>| async move {
            sleep(ms(read_after)).await;
            request.collect().await?;
            std::future::pending::<Result<Response<()>, BoxError>>().await
        });
        let body = streamed(paced(pieces(&"abc".into(), 1), ms(120)));
        let answer = through(steady(), server, request("POST", URL, body)).await;
        assert_eq!(
            (end(&answer), report(&answer).elapsed()),
            ((DeadlineExceeded, 1), ms(ends_at))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn bytes_that_are_sent_again_do_not_prolong_a_call() {
    let server = service_fn(|mut request: Request<ReplayBody>| async move {
        while request.frame().await.is_some() {
            sleep(ms(100)).await;
        }
        Response::builder().status(503).body(())
    });
    let body = streamed(paced(pieces(&"ab".into(), 1), Duration::ZERO));
    let policy = steady().max_attempts(u32::MAX).budget(None);
    let answer = through(policy, server, request("PUT", URL, body)).await;
    assert_eq!(end(&answer).0, DeadlineExceeded);
    assert!(
        (ms(43_000)..=ms(45_200)).contains(&report(&answer).elapsed()),
        "{:?}",
        report(&answer).elapsed()
    );
}

#[cfg(feature = "reqwest-0_13")]
#[tokio::test(start_paused = true)]
async fn the_timeout_of_a_reqwest_request_displaces_the_defaults() {
    use tower::ServiceExt;

    for method in [http::Method::POST, http::Method::PUT, http::Method::GET] {
        let count = AtomicUsize::new(0);
        let client = service_fn(|_: reqwest::Request| async {
            count.fetch_add(1, SeqCst);
            sleep(ms(50_000)).await;
            Ok::<_, BoxError>(reqwest::Response::from(Response::new("")))
        });
        let mut request = reqwest::Request::new(method, URL.parse().unwrap());
        *request.timeout_mut() = Some(ms(120_000));
        let response = tower_safe_retry::SafeRetry::new(client, steady())
            .oneshot(request)
            .await;
        assert_eq!(
            (response.unwrap().status().as_u16(), count.into_inner()),
            (200, 1)
        );
    }
}

//! One deadline for all attempts.

use std::pin::pin;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tokio::time::Instant;
use tonic::Code::{DeadlineExceeded, Ok as Done, Unavailable};
use tonic::client::Grpc;
use tower::{ServiceExt, service_fn};
use tower_safe_retry::grpc::Trailers;
use tower_safe_retry::test_util::Step;
use tower_safe_retry::{
    AttemptRecord, Deadline, EventKind, Idempotency, Outcome, Report, SafeRetry,
};

use super::fixture::*;
use crate::support::{self, RequestExt, ms, post, steady, streamed};

#[tokio::test(start_paused = true)]
async fn each_attempt_is_told_what_is_left_of_the_earlier_timeout() {
    let timed = || configured(&format!(r#"{RETRY}, "timeout": "5s""#), "");
    for (policy, request, expected) in [
        (
            configured(RETRY, ""),
            within(ms(2_000), hello()),
            ["2000000u", "1500000u"],
        ),
        (
            timed(),
            within(ms(2_000), hello()),
            ["2000000u", "1500000u"],
        ),
        (
            timed(),
            within(ms(9_000), hello()),
            ["5000000u", "4500000u"],
        ),
        (timed(), hello(), ["5000000u", "4500000u"]),
        (configured(RETRY, ""), hello(), ["", ""]),
    ] {
        let arrivals = play(policy, "sleep=200 push=300 14, ok", request)
            .await
            .1
            .arrivals();
        assert_eq!(
            arrivals
                .into_iter()
                .map(|arrival| arrival.timeout.unwrap_or_default())
                .collect::<Vec<_>>(),
            expected
        );
    }
}

#[tokio::test(start_paused = true)]
async fn running_out_is_deadline_exceeded_whoever_set_the_limit() {
    for (policy, request) in [
        (configured(RETRY, ""), within(ms(1_000), hello())),
        (
            configured(&format!(r#"{RETRY}, "timeout": "1s""#), ""),
            hello(),
        ),
        (configured(RETRY, "").total_timeout(ms(1_000)), hello()),
    ] {
        let started = Instant::now();
        let (answer, _) = play(policy, "14, sleep=9000 ok", request).await;
        assert_eq!(
            (code(&answer), end(&answer), started.elapsed()),
            (DeadlineExceeded, (Outcome::DeadlineExceeded, 2), ms(1_000))
        );
    }
    assert_eq!(
        result(steady(), "ok", within(ms(0), hello())).await,
        (DeadlineExceeded, 0)
    );
}

#[tokio::test]
async fn running_out_is_deadline_exceeded_whichever_timer_fires_first() {
    let channel = Fixture::new("sleep=60000 ok").on_loopback();
    for millis in 1..30 {
        assert_eq!(
            code(&say(steady(), channel.clone(), within(ms(millis), hello())).await),
            DeadlineExceeded
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_backoff_that_does_not_fit_keeps_the_servers_status() {
    let (answer, _) = play(configured(RETRY, ""), "14", within(ms(70), hello())).await;
    assert_eq!(
        (code(&answer), end(&answer)),
        (Unavailable, (Outcome::DeadlineExceeded, 1))
    );
}

#[tokio::test(start_paused = true)]
async fn our_default_timeouts_do_not_apply_but_the_users_do() {
    let declared = || marked(hello(), Idempotency::Idempotent);
    assert_eq!(
        result(steady(), "sleep=3600000 ok", declared()).await,
        (Done, 1)
    );
    assert_eq!(
        result(
            steady().attempt_timeout(ms(50)),
            "sleep=99 ok, ok",
            declared()
        )
        .await,
        (Done, 2)
    );
    assert_eq!(
        result(steady().attempt_timeout(ms(50)), "sleep=99 ok, ok", hello()).await,
        (DeadlineExceeded, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn the_server_is_told_the_shortest_limit() {
    for (policy, request, expected) in [
        (
            steady().attempt_timeout(ms(100)),
            within(ms(5_000), hello()),
            "100000u",
        ),
        (
            steady().total_timeout(ms(700)),
            within(ms(5_000), hello()),
            "700000u",
        ),
        (
            steady().attempt_timeout(ms(900)),
            within(ms(500), hello()),
            "500000u",
        ),
        (
            steady(),
            marked(hello(), Deadline::after(ms(300))),
            "300000u",
        ),
    ] {
        let arrivals = play(policy, "ok", request).await.1.arrivals();
        assert_eq!(arrivals[0].timeout.as_deref(), Some(expected));
    }
}

#[tokio::test(start_paused = true)]
async fn the_deadline_holds_until_the_trailers_and_observers_learn_the_status() {
    for (script, expected, took) in [
        ("stall", DeadlineExceeded, 500),
        ("sleep=100 14, stall", DeadlineExceeded, 500),
        ("headers 14", Unavailable, 0),
        ("5", tonic::Code::NotFound, 0),
        ("sleep=900 ok", DeadlineExceeded, 500),
        ("ok", Done, 0),
    ] {
        let seen = Arc::new(Mutex::new(Vec::new()));
        let statuses = seen.clone();
        let policy = configured(RETRY, "").observer(move |event| {
            if let EventKind::GrpcStatus(code) = event.kind() {
                statuses.lock().unwrap().push(code);
            }
        });
        let retrying = SafeRetry::new(Fixture::new(script).in_memory(), policy.clone());
        let mut client = Grpc::new(Trailers::new(retrying, policy));
        client.ready().await.unwrap();
        let started = Instant::now();
        let answer = client
            .unary(within(ms(500), hello()), PATH, Codec::default())
            .await;
        assert_eq!((code(&answer), started.elapsed()), (expected, ms(took)));
        assert_eq!(*seen.lock().unwrap(), [expected as u8]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_deadline_in_the_middle_of_a_message_is_deadline_exceeded_too() {
    let server = service_fn(|_: http::Request<tonic::body::Body>| async {
        let half = Ok(Frame::data(Bytes::from_static(b"\0\0\0\0\x09half")));
        http::Response::builder()
            .header("content-type", "application/grpc")
            .body(streamed(stream::iter([half]).chain(stream::pending())))
    });
    let mut client = Grpc::new(Trailers::new(server, steady()));
    let answer = client
        .unary(within(ms(500), hello()), PATH, Codec::default())
        .await;
    assert_eq!(code(&answer), DeadlineExceeded);
}

#[tokio::test(start_paused = true)]
async fn a_body_that_repeats_its_error_ends_after_the_first() {
    let server = service_fn(|_| async {
        http::Response::builder().body(StreamBody::new(stream::repeat_with(|| {
            Err::<Frame<Bytes>, _>(std::io::Error::other("reset"))
        })))
    });
    let request = post().header("content-type", "application/grpc");
    let response = Trailers::new(server, steady()).oneshot(request).await;
    let mut body = pin!(response.unwrap().into_body());
    assert_eq!(
        body.frame().await.unwrap().unwrap_err().to_string(),
        "reset"
    );
    assert!(body.frame().await.is_none());
}

#[tokio::test(start_paused = true)]
async fn grpc_web_has_the_deadline_of_grpc() {
    let request = post()
        .header("content-type", "application/grpc-web+proto")
        .header("grpc-timeout", "300S");
    let (answer, _) = support::play(steady(), [Step::hang()], request).await;
    assert_eq!(support::report(&answer).elapsed(), ms(300_000));
}

#[cfg(feature = "axum-0_8")]
#[tokio::test(start_paused = true)]
async fn a_proxy_answers_its_own_timeout_with_a_grpc_status() {
    use axum::response::IntoResponse;

    for (content_type, expected) in [
        ("application/grpc", (200, Some("4"))),
        ("text/plain", (504, None)),
    ] {
        let request = post().header("content-type", content_type);
        let (answer, _) =
            support::play(steady().total_timeout(ms(300)), [Step::hang()], request).await;
        let response = answer.unwrap_err().into_response();
        let status = response
            .headers()
            .get("grpc-status")
            .map(|value| value.to_str().unwrap());
        assert_eq!((response.status().as_u16(), status), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn wait_for_ready_tries_until_the_deadline() {
    for (up_at, expected) in [(4_500, Done), (9_000, Unavailable)] {
        let fixture = Fixture::new("ok");
        let policy = configured(r#""waitForReady": true, "timeout": "7s""#, "");
        let started = Instant::now();
        let answer = say(policy, fixture.in_memory_after(ms(up_at)), hello()).await;
        assert_eq!(
            (code(&answer), fixture.arrivals().len()),
            (expected, usize::from(expected == Done))
        );
        if let Err(status) = &answer {
            // Each try has a number of its own, though none counts against `maxAttempts`.
            let report = Report::of(status).unwrap();
            let numbers: Vec<_> = report.history().iter().map(AttemptRecord::number).collect();
            let last = report.attempts();
            assert_eq!(numbers, Vec::from_iter(last - 31..=last));
        }
        let window = if expected == Done {
            ms(4_500)..=ms(5_500)
        } else {
            ms(5_000)..=ms(7_000)
        };
        assert!(
            window.contains(&started.elapsed()),
            "{:?}",
            started.elapsed()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_hedging_policy_backs_off_after_a_refused_connect() {
    let hedging = r#""hedgingPolicy": {"maxAttempts": 4, "hedgingDelay": "1s", "nonFatalStatusCodes": ["UNAVAILABLE"]}"#;
    let fixture = Fixture::new("ok");
    let answer = say(
        configured(hedging, ""),
        fixture.in_memory_after(ms(250)),
        hello(),
    )
    .await;
    assert_eq!(
        (end(&answer), fixture.times()),
        ((Outcome::Success, 4), vec![300])
    );
}

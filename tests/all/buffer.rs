//! `BufferResponseLayer`.

use std::future::ready;
use std::io;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use futures_util::{StreamExt, stream};
use http::{Request, Response, StatusCode};
use http_body::Frame;
use http_body_util::BodyExt;
use tower::{Layer, ServiceBuilder, ServiceExt, service_fn};
use tower_safe_retry::Outcome::{
    DeadlineExceeded, Deferred, NotIdempotent, PermanentFailure, RetryExhausted, Success,
};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{
    Breaker, BufferResponseLayer, BufferedBody, Class, Idempotency, Policy, ReplayBody,
    SafeRetryLayer,
};

use crate::support::server::{PROTOCOLS, client, respond, serve};
use crate::support::{
    Answer, RequestExt, URL, blob, busy, chunked, drain, end, get, ms, paced, pieces, post, quick,
    report, request, steady, streamed, through, times, trailers,
};

const LIMIT: usize = 100;

fn broken() -> ReplayBody {
    streamed(paced(
        vec![
            Ok(Frame::data("half".into())),
            Err(io::Error::from(io::ErrorKind::ConnectionReset).into()),
        ],
        ms(5),
    ))
}

fn stalled() -> ReplayBody {
    streamed(stream::iter([Ok(Frame::data("half".into()))]).chain(stream::pending()))
}

/// Answers request N with `head` and `body(N)`.
async fn buffered(
    policy: Policy,
    request: Request<ReplayBody>,
    head: (u16, &str, &str),
    body: impl Fn(usize) -> ReplayBody,
) -> Answer<BufferedBody> {
    under(BufferResponseLayer::new(LIMIT), policy, request, head, body).await
}

async fn under(
    layer: BufferResponseLayer,
    policy: Policy,
    request: Request<ReplayBody>,
    head: (u16, &str, &str),
    body: impl Fn(usize) -> ReplayBody,
) -> Answer<BufferedBody> {
    let count = AtomicUsize::new(0);
    let server = service_fn(|_| {
        ready(
            Response::builder()
                .status(head.0)
                .header(head.1, head.2)
                .body(body(count.fetch_add(1, SeqCst))),
        )
    });
    through(policy, layer.layer(server), request).await
}

const OK: (u16, &str, &str) = (200, "content-type", "text/plain");

#[tokio::test(start_paused = true)]
async fn a_broken_body_keeps_its_status_and_does_not_open_the_breaker() {
    let policy = steady().breaker(Breaker::new().failures(1).hold_for(ms(0)));
    let answer = buffered(policy, get(), OK, |_| broken()).await;
    assert_eq!(end(&answer), (RetryExhausted, 4));
    assert_eq!(report(&answer).history()[0].status(), Some(StatusCode::OK));
}

#[tokio::test(start_paused = true)]
async fn a_broken_or_stalled_body_is_a_failed_attempt_under_the_usual_gate() {
    for bad in [broken, stalled] {
        let policy = steady().attempt_timeout(ms(1_000)).retry_unsent(true);
        let answer = buffered(policy.clone(), get(), OK, |number| {
            if number == 0 { bad() } else { "whole".into() }
        })
        .await;
        assert_eq!(end(&answer), (Success, 2));
        assert_eq!(drain(answer.unwrap()).await.0, b"whole");

        for (request, expected) in [(get(), (RetryExhausted, 4)), (post(), (NotIdempotent, 1))] {
            let answer = buffered(policy.clone(), request, OK, |_| bad()).await;
            assert_eq!(
                (end(&answer), report(&answer).may_have_applied()),
                (expected, true)
            );
            assert_eq!(answer.unwrap_err().partial_body().unwrap(), "half");
        }
    }
    let answer = buffered(steady(), post(), OK, |_| stalled()).await;
    assert_eq!(
        (end(&answer), report(&answer).elapsed()),
        ((DeadlineExceeded, 1), ms(45_000))
    );
}

#[tokio::test(start_paused = true)]
async fn a_failing_status_decides_although_its_body_breaks_or_stalls() {
    for bad in [broken, stalled] {
        assert_eq!(
            end(&buffered(steady(), get(), (404, "x", ""), |_| bad()).await),
            (PermanentFailure, 1)
        );
        let answer = buffered(steady(), get(), (429, "retry-after", "60"), |_| bad()).await;
        // The wait has run since the head arrived.
        let left = ms(60_000) - report(&answer).elapsed();
        assert_eq!(
            (end(&answer), report(&answer).retry_after()),
            ((Deferred, 1), Some(left))
        );
        assert!(left >= ms(45_000));
        let (bytes, error) = drain(answer.unwrap()).await;
        assert!(bytes == b"half" && error.is_some());
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_is_lost_below_at_or_above_the_limit() {
    for (size, is_buffered) in [
        (0, true),
        (LIMIT, true),
        (LIMIT + 1, false),
        (10 * LIMIT, false),
    ] {
        let policy = steady().classifier(move |result| {
            assert_eq!(result.body().map(<[u8]>::len), is_buffered.then_some(size));
            None
        });
        let frames = || {
            stream::iter(pieces(&blob(size, 1), 30))
                .chain(stream::iter([Ok(Frame::trailers(trailers()))]))
        };
        let body = buffered(policy, get(), OK, |_| streamed(frames()))
            .await
            .unwrap()
            .collect()
            .await
            .unwrap();
        assert_eq!(body.trailers(), Some(&trailers()));
        assert_eq!(body.to_bytes(), blob(size, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn streams_and_answers_without_a_body_pass_straight_through() {
    let typed = |content_type| (200, "content-type", content_type);
    for (method, head) in [
        ("HEAD", OK),
        ("CONNECT", OK),
        ("GET", (101, "upgrade", "websocket")),
        ("GET", (204, "x", "")),
        ("GET", (304, "x", "")),
        ("POST", typed("application/grpc+proto")),
        ("GET", typed("Text/Event-Stream; charset=utf-8")),
    ] {
        assert_eq!(
            end(&buffered(steady(), request(method, URL, ""), head, |_| stalled()).await),
            (Success, 1),
            "{method} {head:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_classifier_reads_the_body() {
    let policy = steady().classifier(|result| match result.body()? {
        b"try again" => Some(Class::Transient),
        b"quota is gone" => Some(Class::Permanent),
        _ => None,
    });
    let bodies = |number: usize| chunked(&["try again", "done"][number].into(), 2);
    assert_eq!(
        end(&buffered(policy.clone(), get(), OK, bodies).await),
        (Success, 2)
    );
    assert_eq!(
        end(&buffered(policy, get(), (429, "x", ""), |_| "quota is gone".into()).await),
        (PermanentFailure, 1)
    );
}

#[tokio::test]
async fn a_cut_body_is_fetched_again_by_hyper_and_by_reqwest() {
    let url = serve(|number, _| {
        ready(respond(
            200,
            if number % 2 == 0 {
                broken()
            } else {
                "whole".into()
            },
        ))
    })
    .await;
    let layers = ServiceBuilder::new()
        .layer(SafeRetryLayer::new(quick()))
        .layer(BufferResponseLayer::new(LIMIT));
    for protocol in PROTOCOLS {
        let answer = layers
            .service(client(protocol))
            .oneshot(request("GET", &url, ""))
            .await;
        assert_eq!(end(&answer), (Success, 2));
        assert_eq!(drain(answer.unwrap()).await.0, b"whole");
    }
    #[cfg(feature = "reqwest-0_13")]
    {
        let reqwest = crate::support::server::reqwest;
        let response = layers
            .service(reqwest())
            .oneshot(reqwest().get(&url).build().unwrap())
            .await
            .unwrap();
        assert_eq!(
            (
                tower_safe_retry::Report::of(&response).unwrap().attempts(),
                response.url().as_str(),
                response.content_length()
            ),
            (2, &*url, Some(5))
        );
        assert_eq!(response.text().await.unwrap(), "whole");
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_counts_from_the_head_while_the_body_is_still_to_come() {
    for policy in [steady(), steady().hedge_after(ms(50))] {
        let mock = Mock::new([busy("10"), Step::ok()]);
        let slow_body = mock.clone().map_response(|response: Response<_>| {
            let delay = if response.status() == 429 { 2_000 } else { 0 };
            response.map(|_| streamed(paced(pieces(&"wait".into(), 4), ms(delay))))
        });
        let answer = through(
            policy,
            BufferResponseLayer::new(LIMIT).layer(slow_body),
            get(),
        )
        .await;
        assert_eq!(end(&answer), (Success, 2));
        assert!(
            (10_000..=11_000).contains(&times(&mock)[1]),
            "{:?}",
            times(&mock)
        );
    }
}

const EVENTS: (u16, &str, &str) = (200, "content-type", "text/event-stream");

/// These frames 5 ms apart, and then silence.
fn live(frames: &[&'static str]) -> ReplayBody {
    let frames = frames.iter().map(|text| Ok(Frame::data((*text).into())));
    streamed(paced(frames.collect(), ms(5)).chain(stream::pending()))
}

#[tokio::test(start_paused = true)]
async fn a_live_stream_flows_at_once() {
    let json = ("content-type", "application/json");
    let typed = |name| ("/", ("content-type", name), true);
    for (target, (name, value), flows) in [
        typed("application/x-ndjson"),
        typed("Application/NDJSON ; charset=utf-8"),
        typed("application/jsonl"),
        typed("application/x-jsonlines"),
        typed("application/json-seq"),
        typed("application/stream+json"),
        typed("application/json;stream=watch"),
        typed("application/vnd.kubernetes.protobuf; stream=watch"),
        typed("application/vnd.amazon.eventstream"),
        typed("application/connect+proto"),
        typed("multipart/x-mixed-replace; boundary=frame"),
        ("/", ("x-accel-buffering", "No"), true),
        ("/api/v1/pods?limit=5&watch=true", json, true),
        ("/api/v1/pods?watch=1", json, true),
        ("/api/v1/watch/pods", json, true),
        ("/api/v1/namespaces/a/pods/b/log?follow=true", json, true),
        ("/api/v1/pods?watch=false", json, false),
        ("/shop?stopwatch=1", json, false),
        ("/?watch=true", ("content-length", "50"), false),
    ] {
        let request = request("GET", target, "");
        let answer = buffered(steady(), request, (200, name, value), |_| stalled()).await;
        assert_eq!(end(&answer) == (Success, 1), flows, "{target} {value}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_mode_chooses_the_responses_whose_body_the_classifier_sees() {
    let layer = BufferResponseLayer::new(LIMIT);
    let orders = layer.when(|result| result.path() == "/orders" && result.attempt() == 1);
    let others = layer.when(|result| result.path() != "/orders");
    for (layer, head, seen) in [
        (layer.failures_only(), OK, None),
        (layer.failures_only(), (404, "x", ""), Some("ab")),
        (orders, EVENTS, Some("ab")),
        (others, OK, None),
        (layer.first_frame(), OK, Some("a")),
        (layer.first_frame(), (404, "x", ""), Some("ab")),
        (orders.first_frame(), OK, Some("ab")),
        (others.first_frame(), OK, Some("a")),
    ] {
        let policy = steady().classifier(move |result| {
            assert_eq!(result.body(), seen.map(str::as_bytes), "{head:?}");
            None
        });
        let answer = under(layer, policy, get(), head, |_| chunked(&"ab".into(), 1)).await;
        assert_eq!(drain(answer.unwrap()).await.0, b"ab");
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_fails_before_its_first_event_is_retried_if_that_is_safe() {
    let layer = BufferResponseLayer::new(LIMIT).first_frame();
    let policy = steady().attempt_timeout(ms(1_000));
    let bad_starts: [fn() -> ReplayBody; 5] = [
        || live(&[]),
        || live(&["", ": thinking\n\n", "data: ha"]),
        broken,
        || live(&["event: err", "or\ndata: {}\n", "\n"]),
        || "data: {\"error\":{\"code\":\"overloaded\"}}\n\n".into(),
    ];
    for bad in bad_starts {
        let bodies = |number| match number {
            0 => bad(),
            _ => live(&["data: 1\n", "\n", "data: 2\n\n"]),
        };
        let answer = under(layer, policy.clone(), post().keyed(), EVENTS, bodies).await;
        assert_eq!(end(&answer), (Success, 2));
        let mut body = answer.unwrap().into_body();
        for event in ["data: 1\n\n", "data: 2\n\n"] {
            let frame = body.frame().await.unwrap().unwrap();
            assert_eq!(frame.into_data().unwrap(), event);
        }
        let answer = under(layer, policy.clone(), post(), EVENTS, bodies).await;
        assert_eq!(end(&answer), (NotIdempotent, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn the_last_error_event_reaches_the_caller_and_a_classifier_outranks_it() {
    let (layer, event) = (
        BufferResponseLayer::new(LIMIT).first_frame(),
        "event: error\n\n",
    );
    let strict = steady().classifier(|_| Some(Class::Permanent));
    for (policy, expected) in [
        (steady(), (RetryExhausted, 4)),
        (strict, (PermanentFailure, 1)),
    ] {
        let answer = under(layer, policy, get(), EVENTS, |_| event.into()).await;
        assert_eq!(end(&answer), expected);
        assert_eq!(drain(answer.unwrap()).await.0, event.as_bytes());
    }
    let watch = request("GET", "/api/v1/pods?watch=true", "");
    let answer = under(layer, steady(), watch, OK, |_| live(&[])).await;
    assert_eq!(end(&answer), (Success, 1));
}

#[tokio::test(start_paused = true)]
async fn a_body_that_fails_after_the_call_gives_one_error_and_ends() {
    let failing = |_| streamed(stream::repeat_with(|| Err("broken".into())));
    let mut body = buffered(steady(), get(), EVENTS, failing).await.unwrap();
    assert!(body.frame().await.unwrap().is_err() && body.frame().await.is_none());
}

#[tokio::test(start_paused = true)]
async fn a_grpc_pushback_counts_although_the_body_breaks_or_stalls() {
    for (bad, status) in [(broken as fn() -> ReplayBody, 200), (stalled, 429)] {
        let failure = Step::status(status)
            .header("grpc-status", "14")
            .header("grpc-retry-pushback-ms", "5000");
        let mock = Mock::new([failure]);
        let server = mock
            .clone()
            .map_response(|response: Response<_>| response.map(|_| bad()));
        let request = post()
            .extension(Idempotency::Idempotent)
            .header("content-type", "application/grpc");
        let policy = steady()
            .max_attempts(2)
            .hedge_after(ms(50))
            .attempt_timeout(ms(1_000));
        drop(
            through(
                policy,
                BufferResponseLayer::new(LIMIT).layer(server),
                request,
            )
            .await,
        );
        assert!(times(&mock)[1] >= 5_000, "{:?}", times(&mock));
    }
}

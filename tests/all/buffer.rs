//! `BufferResponseLayer`.

use std::future::ready;
use std::io;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::BodyExt;
use tower::{Layer, ServiceBuilder, ServiceExt, service_fn};
use tower_safe_retry::Outcome::{
    DeadlineExceeded, Deferred, NotIdempotent, PermanentFailure, RetryExhausted, Success,
};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{
    BufferResponseLayer, BufferedBody, Class, Policy, ReplayBody, SafeRetryLayer,
};

use crate::support::server::{PROTOCOLS, client, respond, serve};
use crate::support::{
    Answer, URL, blob, busy, chunked, drain, end, get, ms, paced, pieces, post, quick, report,
    request, steady, streamed, through, times, trailers,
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
    let count = AtomicUsize::new(0);
    let server = service_fn(|_| {
        ready(
            Response::builder()
                .status(head.0)
                .header(head.1, head.2)
                .body(body(count.fetch_add(1, SeqCst))),
        )
    });
    through(
        policy,
        BufferResponseLayer::new(LIMIT).layer(server),
        request,
    )
    .await
}

const OK: (u16, &str, &str) = (200, "content-type", "text/plain");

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

//! The layer among those of tower and tower-http.

use std::future::ready;
use std::io::Write;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http::{HeaderName, Request, Response};
use http_body_util::Full;
use http_body_util::combinators::BoxBody;
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use tokio::io::AsyncWriteExt;
use tower::balance::p2c::Balance;
use tower::discover::ServiceList;
use tower::load::{CompleteOnResponse, PendingRequests};
use tower::util::BoxCloneSyncService;
use tower::{Layer, Service, ServiceBuilder, ServiceExt};
use tower_http::decompression::DecompressionLayer;
use tower_http::follow_redirect::FollowRedirectLayer;
use tower_http::set_header::SetRequestHeaderLayer;
use tower_http::trace::TraceLayer;
use tower_safe_retry::Outcome::{InDoubt, RetryExhausted, Success};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{BufferResponseLayer, Class, Report, ResumeLayer, SafeRetryLayer};

use crate::resume::{Act, Origin, cut};
use crate::support::frames::{self, Peer};
use crate::support::server::Protocol::Http1;
use crate::support::server::{client, raw, respond, scripted, serve};
use crate::support::{
    RequestExt, URL, blob, chunked, drain, end, get, ms, play, quick, report, request, steady,
    through,
};

pub fn gzip(data: &[u8]) -> Bytes {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(data).unwrap();
    encoder.finish().unwrap().into()
}

#[tokio::test]
async fn redirects_go_above_and_signing_and_tracing_beneath() {
    static SIGNED: AtomicU32 = AtomicU32::new(0);
    static TRACED: AtomicU32 = AtomicU32::new(0);
    let (url, record) = scripted(&[503, 307, 503, 200]).await;
    let sign = |_: &Request<Full<Bytes>>| Some(SIGNED.fetch_add(1, SeqCst).into());
    let stack = ServiceBuilder::new()
        .layer(TraceLayer::new_for_http())
        .layer(FollowRedirectLayer::with_policy(
            tower_http::follow_redirect::policy::clone_body_fn(|body: &Full<Bytes>| {
                Some(body.clone())
            }),
        ))
        .layer(SafeRetryLayer::new(quick()))
        .layer(SetRequestHeaderLayer::appending(
            HeaderName::from_static("signature"),
            sign,
        ))
        .layer(
            TraceLayer::new_for_http()
                .on_request(|_: &Request<_>, _: &tracing::Span| _ = TRACED.fetch_add(1, SeqCst)),
        )
        .service(client(Http1));

    let response = tokio::spawn(stack.oneshot(Request::put(url).body(Full::from("a")).unwrap()))
        .await
        .unwrap()
        .unwrap();
    assert_eq!(
        (
            Report::of(&response).unwrap().attempts(),
            TRACED.load(SeqCst)
        ),
        (2, 4)
    );
    let seen = record.all().into_iter().map(|seen| {
        format!(
            "{} {:?}",
            seen.path,
            seen.headers.get_all("signature").iter().collect::<Vec<_>>()
        )
    });
    assert_eq!(
        seen.collect::<Vec<_>>(),
        [
            r#"/ ["0"]"#,
            r#"/ ["1"]"#,
            r#"/moved ["2"]"#,
            r#"/moved ["3"]"#
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn decompression_works_on_either_side() {
    let mock = || {
        Mock::new([
            Step::status(503),
            Step::ok()
                .header("content-encoding", "gzip")
                .body(gzip(b"plain")),
        ])
    };
    let (retry, decompress) = (SafeRetryLayer::new(steady()), DecompressionLayer::new());
    let above = decompress
        .layer(retry.layer(mock()))
        .oneshot(crate::support::get())
        .await
        .unwrap();
    let beneath = retry
        .layer(decompress.layer(mock()))
        .oneshot(crate::support::get())
        .await
        .unwrap();
    assert_eq!(
        [drain(above).await.0, drain(beneath).await.0],
        [b"plain"; 2]
    );
}

#[tokio::test(start_paused = true)]
async fn a_retry_goes_through_the_balancer_again() {
    let (down, up) = (
        Mock::new([Step::status(503)]),
        Mock::new([Step::ok().after(ms(1))]),
    );
    let endpoints = [down.clone(), up.clone()]
        .map(|mock| PendingRequests::new(mock, CompleteOnResponse::default()));
    let balanced = ServiceBuilder::new()
        .layer(SafeRetryLayer::new(steady().max_attempts(100)))
        .buffer(8);
    let client =
        BoxCloneSyncService::new(balanced.service(Balance::new(ServiceList::new(endpoints))));
    for _ in 0..40 {
        let upload = request("PUT", "/blob", chunked(&blob(100, 1), 7));
        assert_eq!(
            end(&tokio::spawn(client.clone().oneshot(upload)).await.unwrap()).0,
            Success
        );
    }
    assert!(!down.received().is_empty());
    assert_eq!(
        up.received()
            .iter()
            .filter(|seen| seen.body() == Some(&blob(100, 1)))
            .count(),
        40
    );
}

/// The compiler forgets that a `BoxError` is `'static` in a task, which breaks futures with bounds.
#[tokio::test]
async fn a_task_can_hold_all_three_layers_with_a_boxed_body() {
    let (url, _) = scripted(&[503, 200]).await;
    let mut stack = ServiceBuilder::new()
        .layer(ResumeLayer::new(quick()))
        .layer(SafeRetryLayer::new(quick()))
        .layer(BufferResponseLayer::new(100))
        .service(client::<BoxBody<Bytes, tower::BoxError>>(Http1));
    let task = tokio::spawn(async move {
        let upload = request("PUT", &url, chunked(&blob(100, 1), 7)).map(BoxBody::new);
        let response = stack.ready().await.unwrap().call(upload).await.unwrap();
        drain(response).await.0
    });
    assert_eq!(task.await.unwrap(), b"answer");
}

/// `/file` redirects to a link that is good for one request, and the first download is cut.
#[tokio::test]
async fn the_recommended_order_resumes_through_a_signed_link_that_expires() {
    let (plain, links) = (blob(300_000, 1), Arc::new(Mutex::new((0, None))));
    let zipped = Act {
        header: Some(("content-encoding", "gzip")),
        ..cut(200_000)
    };
    let origin = Origin::new(gzip(&plain), &[zipped]);
    let store = origin.clone();
    let url = serve(move |number, request| {
        let (issued, valid) = &mut *links.lock().unwrap();
        ready(match request.uri().query() {
            _ if number == 0 => respond(503, ""),
            None => {
                *issued += 1;
                let link = format!("/blob?{}", valid.insert(issued.to_string()));
                let redirect = Response::builder().status(302).header("location", link);
                redirect.body("".into()).map_err(Into::into)
            }
            query if query == valid.take().as_deref() => store.answer(request.headers()),
            Some(_) => respond(403, ""),
        })
    });
    let stack = ServiceBuilder::new()
        .layer(TraceLayer::new_for_http())
        .layer(DecompressionLayer::new())
        .layer(ResumeLayer::new(quick()))
        .layer(FollowRedirectLayer::new())
        .layer(SafeRetryLayer::new(quick().retry_unsent(true)))
        .layer(BufferResponseLayer::new(1 << 20).failures_only())
        .concurrency_limit(1)
        .service(client(Http1));

    let call = stack.oneshot(request("GET", &(url.await + "file"), ""));
    let (bytes, error) = drain(Box::pin(tokio::spawn(call).await.unwrap().unwrap())).await;
    assert!(error.is_none() && bytes == plain && origin.asked() == ["", "200000-"]);
}

#[tokio::test(start_paused = true)]
async fn a_classifier_reads_the_plain_body_where_decompression_is_inside() {
    let zipped = |text: &str| {
        Step::ok()
            .header("content-encoding", "gzip")
            .body(gzip(text.as_bytes()))
    };
    let policy =
        steady().classifier(|result| (result.body()? == b"busy").then_some(Class::Transient));
    let stack = ServiceBuilder::new()
        .layer(SafeRetryLayer::new(policy))
        .layer(BufferResponseLayer::new(1 << 20))
        .layer(DecompressionLayer::new())
        .service(Mock::new([zipped("busy"), zipped("done")]));
    assert_eq!(drain(stack.oneshot(get()).await.unwrap()).await.0, b"done");
}

#[tokio::test]
async fn only_pings_get_a_retry_off_a_connection_that_has_died_silently() {
    for (interval, outcome) in [(None, RetryExhausted), (Some(ms(100)), Success)] {
        let url = raw(|number, stream| async move {
            let mut peer = Peer::accept(stream).await?;
            loop {
                let stream = peer.request().await?;
                if number > 0 {
                    peer.0.write_all(&frames::ok(stream, &[])).await?;
                    tokio::time::sleep(ms(1_000)).await;
                    return std::io::Result::Ok(());
                }
            }
        });
        let hyper = Client::builder(TokioExecutor::new())
            .http2_only(true)
            .timer(TokioTimer::new())
            .http2_keep_alive_interval(interval)
            .http2_keep_alive_timeout(ms(300))
            .build_http();
        let policy = quick().attempt_timeout(ms(600));
        let answer = through(policy, hyper, request("GET", &url.await, "")).await;
        assert_eq!(end(&answer).0, outcome);
    }
}

#[tokio::test(start_paused = true)]
async fn the_report_shows_that_a_412_may_be_the_echo_of_our_own_write() {
    let put = request("PUT", URL, "new").header("if-match", "\"v1\"");
    let (answer, _) = play(
        steady(),
        [Step::applied_then_lost(), Step::status(412)],
        put,
    )
    .await;
    assert_eq!(
        (end(&answer), report(&answer).may_have_applied()),
        ((InDoubt, 2), true)
    );
}

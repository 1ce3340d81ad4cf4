//! How long a response counts as in flight.

use std::future::ready;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use http::{Request, Response};
use http_body::{Body, Frame};
use http_body_util::BodyExt;
use tokio::time::{Instant, timeout};
use tower::{BoxError, Layer, Service, ServiceExt, service_fn};
use tower_safe_retry::grpc::TrailersLayer;
use tower_safe_retry::{Pacing, Policy, ReplayBody, ResumeLayer, SafeRetry};

use super::paced;
use crate::support::{RequestExt, blob, chunked, drain, get, ms, pieces, streamed};

fn one_at_a_time() -> Policy {
    paced(Pacing::new().max_in_flight(1))
}

/// Whether an unread response blocks the next call. One that has ended or is dropped must not.
async fn blocks<S, B>(client: S) -> bool
where
    S: Service<Request<ReplayBody>, Response = Response<B>, Error: std::fmt::Debug> + Clone,
    B: Body<Data = bytes::Bytes> + Unpin,
{
    let request = || get().header("content-type", "application/grpc");
    let call = async || {
        timeout(ms(900), client.clone().oneshot(request()))
            .await
            .ok()
            .map(Result::unwrap)
    };
    let mut unread = call().await.unwrap();
    let is_blocked = call().await.is_none();
    drain(unread.body_mut()).await;
    drop(call().await.expect("the first body has ended"));
    call().await.expect("the second was dropped");
    is_blocked
}

#[tokio::test(start_paused = true)]
async fn a_response_is_in_flight_until_it_ends_under_the_layers_that_see_its_body() {
    let server = service_fn(|_| ready(Response::builder().body(chunked(&blob(100, 1), 10))));
    let retry = || SafeRetry::new(server, one_at_a_time());
    assert!(!blocks(retry()).await);
    assert!(blocks(ResumeLayer::new(Policy::new()).layer(retry())).await);
    assert!(blocks(TrailersLayer::new(Policy::new()).layer(retry())).await);
}

#[tokio::test(start_paused = true)]
async fn the_rest_of_a_download_takes_its_turn_however_long_that_is() {
    static REQUESTS: AtomicU32 = AtomicU32::new(0);
    let server = service_fn(|_| {
        let response = Response::builder().header("etag", "\"1\"");
        let broken = [Ok(Frame::data("ab".into())), Err(BoxError::from("cut"))];
        ready(match REQUESTS.fetch_add(1, Relaxed) {
            0 => response
                .header("content-length", 4)
                .body(streamed(futures_util::stream::iter(broken))),
            _ => response
                .status(206)
                .header("content-range", "bytes 2-3/4")
                .body("cd".into()),
        })
    });
    let pacing = Pacing::new().max_in_flight(1).at_most(1, ms(100_000));
    let client = ResumeLayer::new(Policy::new()).layer(SafeRetry::new(server, paced(pacing)));
    let started = Instant::now();
    let (bytes, error) = drain(client.oneshot(get()).await.unwrap().into_body()).await;
    assert!(bytes == b"abcd" && error.is_none(), "{error:?}");
    assert_eq!(started.elapsed(), ms(100_000));
}

/// When the second of two calls is answered, while `use_first` has the first one's body.
async fn second_call_at<S, B>(client: S, use_first: impl AsyncFnOnce(&mut B)) -> u128
where
    S: Service<Request<ReplayBody>, Response = Response<B>, Error: std::fmt::Debug> + Clone,
{
    let call = || {
        client
            .clone()
            .oneshot(get().header("content-type", "application/grpc"))
    };
    let (mut first, started) = (call().await.unwrap().into_body(), Instant::now());
    let second = async { call().await.map(|_| started.elapsed().as_millis()) };
    tokio::join!(use_first(&mut first), second).1.unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_body_keeps_its_place_only_while_it_is_being_read() {
    async fn check<S, B>(client: S)
    where
        S: Service<Request<ReplayBody>, Response = Response<B>, Error: std::fmt::Debug> + Clone,
        B: Body<Data = bytes::Bytes> + Unpin,
    {
        assert_eq!(second_call_at(client.clone(), async |_| ()).await, 1_000);
        let read_all = async |body: &mut B| drop(drain(body).await);
        assert_eq!(second_call_at(client.clone(), read_all).await, 20_000);
        let read_one = async |body: &mut B| drop(body.frame().await);
        assert_eq!(second_call_at(client.clone(), read_one).await, 11_000);
        let give_up = async |body: &mut B| drop(timeout(ms(2_500), body.frame()).await);
        assert!((3_500..=4_500).contains(&second_call_at(client, give_up).await));
    }

    let slow = || streamed(crate::support::paced(pieces(&"ab".into(), 1), ms(10_000)));
    let retry = || {
        SafeRetry::new(
            service_fn(move |_| ready(Response::builder().body(slow()))),
            one_at_a_time(),
        )
    };
    check(ResumeLayer::new(Policy::new()).layer(retry())).await;
    check(TrailersLayer::new(Policy::new()).layer(retry())).await;
}

#[cfg(feature = "reqwest-0_13")]
#[tokio::test(start_paused = true)]
async fn a_batch_that_reads_its_answers_only_at_the_end_gets_through() {
    for (length, seconds) in [(Some(2), 0), (Some(1 << 20), 14), (None, 14)] {
        let server = service_fn(|_: reqwest::Request| {
            let response = (length.iter()).fold(Response::builder(), |it, length| {
                it.header("content-length", *length)
            });
            ready(response.body("ok").map(reqwest::Response::from))
        });
        let client = SafeRetry::new(server, paced(Pacing::new().max_in_flight(20)));
        let request =
            || reqwest::Request::new(http::Method::GET, crate::support::URL.parse().unwrap());
        let (calls, started) = (
            (0..300).map(|_| client.clone().oneshot(request())),
            Instant::now(),
        );
        let answers = futures_util::future::try_join_all(calls).await.unwrap();
        assert_eq!(started.elapsed().as_secs(), seconds);
        for answer in answers {
            assert_eq!(answer.text().await.unwrap(), "ok");
        }
    }
}

#[cfg(feature = "reqwest-middleware-0_5")]
#[tokio::test]
async fn a_large_response_of_reqwest_is_in_flight_until_it_ends() {
    use tower_safe_retry::SafeRetryLayer;
    use tower_safe_retry::reqwest_0_13::RequestBuilderExt;

    use crate::support::server::{reqwest, respond, serve};

    let url = serve(|_, _| ready(respond(200, blob(100_000, 1)))).await;
    let layer = SafeRetryLayer::new(one_at_a_time());
    let middleware = reqwest_middleware::ClientBuilder::new(reqwest())
        .with(layer.clone())
        .build();
    let in_flight = || {
        layer
            .snapshot()
            .quotas
            .iter()
            .map(|it| it.in_flight)
            .sum::<usize>()
    };

    let first = middleware.get(&url).send().await.unwrap();
    assert_eq!(
        (first.url().as_str(), first.content_length(), in_flight()),
        (url.as_str(), Some(100_000), 1)
    );
    assert_eq!(
        (first.bytes().await.unwrap(), in_flight()),
        (blob(100_000, 1), 0)
    );
    let second = reqwest().get(&url).with_retry(&layer).send().await.unwrap();
    assert_eq!(in_flight(), 1);
    drop(second);
    assert_eq!(in_flight(), 0);
}

//! How long a response counts as in flight.

use std::future::ready;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use http::{Request, Response};
use http_body::{Body, Frame};
use tokio::time::{Instant, timeout};
use tower::{BoxError, Layer, Service, ServiceExt, service_fn};
use tower_safe_retry::grpc::TrailersLayer;
use tower_safe_retry::{Pacing, Policy, ReplayBody, ResumeLayer, SafeRetry};

use super::paced;
use crate::support::{RequestExt, blob, chunked, drain, get, ms, streamed};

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
        timeout(ms(1_000), client.clone().oneshot(request()))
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

#[cfg(feature = "reqwest-middleware-0_5")]
#[tokio::test]
async fn a_response_of_reqwest_is_in_flight_until_it_ends() {
    use tower_safe_retry::SafeRetryLayer;
    use tower_safe_retry::reqwest_0_13::RequestBuilderExt;

    use crate::support::server::{replying, reqwest};

    let url = replying("HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: 2\r\n\r\nok").await;
    let layer = SafeRetryLayer::new(one_at_a_time());
    let middleware = reqwest_middleware::ClientBuilder::new(reqwest())
        .with(layer.clone())
        .build();

    let first = middleware.get(&url).send().await.unwrap();
    assert_eq!(
        (first.url().as_str(), first.content_length()),
        (url.as_str(), Some(2))
    );
    let mut second = Box::pin(reqwest().get(&url).with_retry(&layer).send());
    assert!(timeout(ms(100), &mut second).await.is_err());
    assert_eq!(first.text().await.unwrap(), "ok");
    let second = second.await.unwrap();
    assert!(timeout(ms(100), middleware.get(&url).send()).await.is_err());
    drop(second);
    middleware.get(&url).send().await.unwrap();
}

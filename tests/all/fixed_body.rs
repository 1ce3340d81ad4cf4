//! `FixedBodyLayer`. The crate in `tools/interop` runs it under kube and octocrab themselves.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::stream;
use http::{Request, Response};
use http_body::{Body, SizeHint};
use tower::{BoxError, Layer, ServiceBuilder, ServiceExt};
use tower_safe_retry::Outcome::{BodyNotReplayable, NotIdempotent, PermanentFailure, Success};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{
    BufferedBody, Class, ErrorKind, FixedBodyLayer, ReplayBody, SafeRetryLayer,
};

use crate::support::{Answer, Piece, URL, blob, chunked, end, ms, request, steady, streamed};

/// A client's own body: a stream, with or without a stated length.
struct Own(ReplayBody, Option<u64>);

impl From<Bytes> for Own {
    fn from(bytes: Bytes) -> Self {
        Self(chunked(&bytes, 999), Some(bytes.len() as u64))
    }
}

impl Body for Own {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Piece>> {
        Pin::new(&mut self.0).poll_frame(cx)
    }

    fn size_hint(&self) -> SizeHint {
        self.1.map(SizeHint::with_exact).unwrap_or_default()
    }
}

fn own(method: &str, body: Own) -> Request<Own> {
    request(method, URL, "").map(|_| body)
}

/// One call through a service that is not `Clone`, to a server whose first answer only its body shows to be transient.
async fn call(request: Request<Own>) -> (Answer<BufferedBody>, Vec<Bytes>) {
    let mock = Mock::new([Step::status(403).body("busy"), Step::ok()]);
    let policy =
        steady().classifier(|result| (result.body()? == b"busy").then_some(Class::Transient));
    let client = FixedBodyLayer::new(SafeRetryLayer::new(policy)).layer(mock.clone().boxed());
    let answer = tokio::spawn(client.oneshot(request)).await.unwrap();
    (
        answer,
        mock.received()
            .iter()
            .map(|sent| sent.body().unwrap().clone())
            .collect(),
    )
}

#[tokio::test(start_paused = true)]
async fn a_body_of_known_length_is_sent_again_and_any_other_once() {
    let data = blob(2 << 20, 1);
    for (request, expected) in [
        (own("PUT", data.clone().into()), (Success, 2)),
        (own("POST", data.clone().into()), (NotIdempotent, 1)),
        (
            own("PUT", Own(chunked(&data, 999), None)),
            (BodyNotReplayable, 1),
        ),
    ] {
        let (answer, bodies) = call(request).await;
        assert!(end(&answer) == expected && bodies == vec![data.clone(); expected.1 as usize]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_body_that_fails_or_stalls_ends_the_call_unsent() {
    for body in [
        streamed(stream::iter([Err("broken".into())])),
        streamed(stream::pending()),
    ] {
        let (answer, bodies) = call(own("PUT", Own(body, Some(5)))).await;
        assert_eq!((end(&answer), bodies.len()), ((PermanentFailure, 0), 0));
        assert_eq!(answer.unwrap_err().kind(), Some(ErrorKind::RequestBody));
    }
}

#[tokio::test(start_paused = true)]
async fn calls_run_side_by_side_as_far_as_the_inner_service_is_ready() {
    let slow = tower::service_fn(|_: Request<Own>| async {
        tokio::time::sleep(ms(100)).await;
        Ok::<_, BoxError>(Response::new(String::new()))
    });
    let layer = FixedBodyLayer::new(SafeRetryLayer::new(steady()));
    let client = ServiceBuilder::new()
        .layer(layer)
        .concurrency_limit(2)
        .service(slow);
    let started = tokio::time::Instant::now();
    let calls = (0..4).map(|_| client.clone().oneshot(own("GET", Bytes::new().into())));
    futures_util::future::try_join_all(calls).await.unwrap();
    assert_eq!(started.elapsed(), ms(200));
}

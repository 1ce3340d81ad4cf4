//! The exact costs of a call that succeeds at once. Times are in the benchmarks.

use std::future::poll_fn;
use std::task::Poll;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Empty, Full};
use tower::{BoxError, Layer, Service, ServiceExt, service_fn};
use tower_safe_retry::test_util::Mock;
use tower_safe_retry::{Policy, ReplayBody, RetryBody, SafeRetry, SafeRetryLayer};

use crate::support::{RequestExt, URL};

/// The allocations of one call to a service that is pending once and allocates nothing itself.
fn allocations<B: RetryBody>(policy: Policy, request: impl Fn() -> Request<B>) -> u64 {
    let service = service_fn(|_| {
        let mut is_ready = false;
        poll_fn(move |cx| {
            cx.waker().wake_by_ref();
            if std::mem::replace(&mut is_ready, true) {
                Poll::Ready(Ok::<_, BoxError>(Response::new(())))
            } else {
                Poll::Pending
            }
        })
    });
    let client = SafeRetryLayer::new(policy).layer(service);
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    // The first call opens the origin's account.
    let counts = [request(), request()].map(|request| {
        allocation_counter::measure(|| {
            drop(runtime.block_on(client.clone().oneshot(request)).unwrap())
        })
    });
    counts[1].count_total
}

fn fresh<B>(method: &str, body: B) -> Request<B> {
    let request = Request::builder()
        .method(method)
        .uri(URL)
        .body(body)
        .unwrap();
    request
        .header("authorization", "Bearer token")
        .header("x-request-id", "17")
}

#[test]
fn a_first_try_costs_one_allocation_or_none() {
    let shared = || Full::new(Bytes::from_static(b"amount=10"));
    assert_eq!(
        allocations(Policy::new(), || fresh("GET", Empty::<Bytes>::new())),
        1
    );
    #[cfg(feature = "axum-0_8")]
    assert_eq!(
        allocations(Policy::new(), || fresh("GET", axum::body::Body::empty())),
        1
    );
    assert_eq!(
        allocations(Policy::new(), || fresh(
            "GET",
            ReplayBody::default().boxed_unsync()
        )),
        1
    );
    assert_eq!(
        allocations(Policy::new(), || fresh(
            "PUT",
            ReplayBody::from("amount=10")
        )),
        1
    );
    assert_eq!(
        allocations(Policy::new(), || fresh("POST", shared()).keyed()),
        1
    );
    assert_eq!(allocations(Policy::new(), || fresh("POST", shared())), 0);
    assert_eq!(
        allocations(Policy::new(), || fresh("POST", String::from("amount=10"))),
        0
    );
    assert_eq!(
        allocations(Policy::new(), || fresh(
            "POST",
            ReplayBody::from(String::from("amount=10"))
        )),
        0
    );
    assert_eq!(
        allocations(Policy::new().max_attempts(1), || fresh("GET", shared())),
        0
    );
}

#[test]
fn the_future_adds_at_most_512_bytes() {
    fn added<S: Service<Req>, Req>() -> usize
    where
        SafeRetry<S>: Service<Req>,
    {
        size_of::<<SafeRetry<S> as Service<Req>>::Future>()
            - size_of::<S>()
            - size_of::<S::Future>()
    }
    let sizes = [
        added::<Mock<Full<Bytes>>, Request<Full<Bytes>>>(),
        added::<Mock<ReplayBody>, Request<ReplayBody>>(),
        #[cfg(feature = "tonic-0_14")]
        added::<tonic::transport::Channel, Request<tonic::body::Body>>(),
        #[cfg(feature = "reqwest-0_13")]
        added::<reqwest::Client, reqwest::Request>(),
    ];
    println!("{sizes:?}");
    assert!(sizes.iter().all(|size| *size <= 512), "{sizes:?}");
}

//! Bounds on the allocations and sizes of calls. Times are in the benchmarks.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::Poll;

use bytes::Bytes;
use futures_util::stream;
use http::{Request, Response, StatusCode};
use http_body::{Body, Frame};
use http_body_util::{BodyExt, Empty, Full, StreamBody};
use tower::{BoxError, Layer, Service, ServiceExt, service_fn};
use tower_safe_retry::test_util::Mock;
use tower_safe_retry::{
    Attempt, Breaker, Deadline, Endpoints, Overrides, Policy, ReplayBody, RetryBody, SafeRetry,
    SafeRetryLayer,
};

use crate::support::{RequestExt, URL, ms, steady};

/// The allocations of one call to a service that reads the body, is pending once and allocates
/// nothing itself.
fn allocations<B>(policy: Policy, request: impl Fn() -> Request<B>) -> u64
where
    B: RetryBody + Body + Unpin,
{
    allocations_after(1, StatusCode::OK, policy, request)
}

/// The same after so many `earlier` calls, where each first attempt gets this `status`.
fn allocations_after<B>(
    earlier: usize,
    status: StatusCode,
    policy: Policy,
    request: impl Fn() -> Request<B>,
) -> u64
where
    B: RetryBody + Body + Unpin,
{
    let service = service_fn(|mut request: Request<B>| {
        let mut is_ready = false;
        poll_fn(move |cx| {
            while let Poll::Ready(Some(_)) = Pin::new(request.body_mut()).poll_frame(cx) {}
            cx.waker().wake_by_ref();
            if !std::mem::replace(&mut is_ready, true) {
                return Poll::Pending;
            }
            let mut response = Response::new(());
            if request.extensions().get::<Attempt>().is_none() {
                *response.status_mut() = status;
            }
            Poll::Ready(Ok::<_, BoxError>(response))
        })
    });
    let client = SafeRetryLayer::new(policy).layer(service);
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    let measure = |request| {
        allocation_counter::measure(|| {
            drop(runtime.block_on(client.clone().oneshot(request)).unwrap())
        })
    };
    // The first call to an origin opens its account.
    let requests: Vec<_> = (0..=earlier).map(|_| request()).collect();
    let counts: Vec<_> = requests.into_iter().map(measure).collect();
    counts[earlier].count_total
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

#[track_caller]
fn assert_at_most(most: u64, allocations: u64) {
    assert!(allocations <= most, "{allocations} allocations");
}

#[test]
fn a_first_try_costs_at_most_three_allocations() {
    fn cost<B: RetryBody + Body + Unpin>(method: &str, body: impl Fn() -> B) -> u64 {
        allocations(Policy::new(), || fresh(method, body()))
    }
    let shared = || Full::new(Bytes::from_static(b"amount=10"));
    assert_at_most(2, cost("GET", Empty::<Bytes>::new));
    #[cfg(feature = "axum-0_8")]
    assert_at_most(2, cost("GET", axum::body::Body::empty));
    assert_at_most(2, cost("GET", || ReplayBody::default().boxed_unsync()));
    assert_at_most(2, cost("PUT", || ReplayBody::from("amount=10")));
    assert_at_most(2, cost("POST", shared));
    assert_at_most(3, cost("POST", || String::from("amount=10")));
    assert_at_most(
        3,
        cost("POST", || ReplayBody::from(String::from("amount=10"))),
    );
    assert_at_most(
        3,
        allocations(Policy::new(), || fresh("POST", shared()).keyed()),
    );
    assert_at_most(
        2,
        allocations(Policy::new().max_attempts(1), || fresh("GET", shared())),
    );
}

#[test]
fn each_feature_costs_at_most_its_stated_allocations() {
    let get = || fresh("GET", Empty::<Bytes>::new());
    let under = |policy| allocations(policy, get);
    assert_at_most(3, under(Policy::new().observer(|_| {})));
    assert_at_most(2, under(Policy::new().classifier(|_| None)));
    assert_at_most(2, under(Policy::new().hedge_after(ms(1_000))));

    let (own_policy, overrides) = (
        Policy::new().max_attempts(3),
        Overrides::new().max_attempts(3),
    );
    let deadline = Deadline::after(ms(3_600_000));
    assert_at_most(3, allocations(Policy::new(), || get().extension(deadline)));
    assert_at_most(
        2,
        allocations(Policy::new(), || get().extension(own_policy.clone())),
    );
    assert_at_most(
        4,
        allocations(Policy::new(), || get().extension(overrides.clone())),
    );

    let replicas = Endpoints::new(["http://api.test", "http://b.test", "http://c.test"]).unwrap();
    let mesh = Policy::new().endpoints(replicas).breaker(Breaker::new());
    // The first request to each endpoint makes its name shareable.
    let mesh = mesh.route(|_| true, overrides).seed(1);
    assert_at_most(5, allocations_after(16, StatusCode::OK, mesh, get));
}

#[test]
fn a_call_to_one_of_16_origins_costs_no_more() {
    let turns = RefCell::new((0..16).cycle());
    let request = || {
        let uri = format!("http://orders{}.test/", turns.borrow_mut().next().unwrap());
        Request::get(uri).body(Empty::<Bytes>::new()).unwrap()
    };
    assert_at_most(
        2,
        allocations_after(16, StatusCode::OK, Policy::new(), request),
    );
}

#[test]
fn a_stream_of_one_frame_costs_at_most_six_allocations_and_eight_as_grpc() {
    let body = || {
        let frame = Ok::<_, BoxError>(Frame::data(Bytes::from_static(&[0; 256])));
        StreamBody::new(stream::iter([frame])).boxed_unsync()
    };
    assert_at_most(6, allocations(Policy::new(), || fresh("PUT", body())));
    let grpc = || {
        let request = fresh("POST", body()).keyed();
        request
            .header("content-type", "application/grpc")
            .header("grpc-timeout", "5S")
    };
    assert_at_most(8, allocations(Policy::new(), grpc));
}

#[test]
fn a_retry_costs_at_most_its_stated_allocations() {
    let get = || fresh("GET", Empty::<Bytes>::new());
    // One more for each header whose name is not a standard one.
    assert_at_most(
        16,
        allocations_after(1, StatusCode::SERVICE_UNAVAILABLE, steady(), get),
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

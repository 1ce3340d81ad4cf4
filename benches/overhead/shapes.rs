//! The requests, and the service that answers them.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream;
use http::{
    Extensions, HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode, Uri,
};
use http_body::{Body, Frame};
use http_body_util::{BodyExt, Full, StreamBody};
use tower::{BoxError, Service};
use tower_safe_retry::{
    Backoff, Breaker, Budget, Class, Deadline, Endpoints, EventKind, Overrides, Pacing, Policy,
};

use super::peers::{Contender, Stream, balancing, cloning, streaming};

pub struct Shape {
    pub name: &'static str,
    pub threads: usize,
    pub contenders: Vec<Contender>,
}

const HEADERS: [(&str, &str); 8] = [
    ("accept", "application/json"),
    ("accept-encoding", "gzip, br"),
    ("authorization", "Bearer 0123456789abcdef0123456789abcdef"),
    ("user-agent", "orders-client/4.2"),
    (
        "traceparent",
        "00-0123456789abcdef0123456789abcdef-0123456789abcdef-01",
    ),
    ("x-request-id", "01234567-89ab-cdef-0123-456789abcdef"),
    ("x-tenant", "tenant-17"),
    ("x-api-version", "2026-01-01"),
];

static KIB: Bytes = Bytes::from_static(&[b'x'; 1024]);

pub fn all() -> Vec<Shape> {
    let shape = |name, threads, contenders| Shape {
        name,
        threads,
        contenders,
    };
    let (uri, shared) = (fresh_uri(), fresh_headers());
    let with = move |method: Method, headers: HeaderMap, body: &Bytes| {
        request(method, uri.clone(), headers, Full::new(body.clone()))
    };
    let get = |headers: HeaderMap| {
        let with = with.clone();
        move || with(Method::GET, headers.clone(), &Bytes::new())
    };
    let post = |headers: HeaderMap| {
        let with = with.clone();
        move || with(Method::POST, headers.clone(), &KIB)
    };
    let fresh = || request(Method::GET, fresh_uri(), fresh_headers(), Full::default());
    let mut keyed = shared.clone();
    keyed.insert("idempotency-key", HeaderValue::from_static("order-17"));
    // Each thread has its own bytes, so that the policy is all that the two share.
    thread_local!(static OWN: (Uri, HeaderMap) = (fresh_uri(), fresh_headers()));
    let own = || {
        OWN.with(|(uri, headers)| {
            request(Method::GET, uri.clone(), headers.clone(), Full::default())
        })
    };

    let plain = |request| cloning(request, Policy::new(), false);
    let under = |policy| cloning(get(shared.clone()), policy, false);
    // The bare service, ours, and in the place of tower's stack ours with another policy.
    let against = |policy, other| {
        let mut contenders = under(policy);
        contenders.truncate(2);
        contenders.push(under(other).swap_remove(1));
        contenders
    };
    let carrying = |extend: Arc<dyn Fn(&mut Extensions) + Send + Sync>| {
        let get = get(shared.clone());
        let request = move || {
            let mut request = get();
            extend(request.extensions_mut());
            request
        };
        cloning(request, Policy::new(), false)
    };
    let (minute, own_policy) = (Duration::from_secs(60), Policy::new().max_attempts(3));
    let (deadline, overrides) = (
        Deadline::after(60 * minute),
        Overrides::new().max_attempts(3),
    );

    static CALLS: AtomicUsize = AtomicUsize::new(0);
    let counting = Policy::new().observer(|event| {
        if let EventKind::Finished(_) = event.kind() {
            CALLS.fetch_add(1, Relaxed);
        }
    });
    let classifying =
        Policy::new().classifier(|result| (result.status()? == 404).then_some(Class::Transient));
    let replicas =
        Endpoints::new(["http://orders.test", "http://b.test", "http://c.test"]).unwrap();
    let mesh = Policy::new()
        .endpoints(replicas)
        .breaker(Breaker::new())
        .route(|head| head.path() == "/v1/orders", overrides.clone());
    let pool = |count: usize| {
        let origins =
            (0..count).map(|index| format!("http://10.0.{}.{}", index / 256, index % 256));
        Policy::new().endpoints(
            Endpoints::new(origins)
                .unwrap()
                .named("orders.test")
                .unwrap(),
        )
    };
    let sleepless = Policy::new()
        .backoff(Backoff::constant(Duration::ZERO))
        .budget(Budget::new().ratio(2, 1));
    let mut grpc = shared.clone();
    grpc.insert("content-type", HeaderValue::from_static("application/grpc"));
    grpc.insert("grpc-timeout", HeaderValue::from_static("5S"));
    grpc.insert("idempotency-key", HeaderValue::from_static("order-17"));

    vec![
        shape("GET, no headers", 1, plain(get(HeaderMap::new()))),
        shape("GET, 8 shared headers", 1, plain(get(shared.clone()))),
        shape(
            "GET, 8 fresh headers",
            1,
            cloning(fresh, Policy::new(), false),
        ),
        shape(
            "POST, no key",
            1,
            cloning(post(shared.clone()), Policy::new(), false),
        ),
        shape(
            "POST, keyed, 1 KiB",
            1,
            cloning(post(keyed), Policy::new(), false),
        ),
        shape("an observer", 1, under(counting)),
        shape("a classifier", 1, under(classifying)),
        shape("a preset", 1, under(Policy::stripe())),
        shape("pacing", 1, under(Policy::new().pacing(Pacing::new()))),
        shape(
            "hedging on",
            1,
            under(Policy::new().hedge_after(Duration::from_secs(1))),
        ),
        shape(
            "a Deadline",
            1,
            carrying(Arc::new(move |all| _ = all.insert(deadline))),
        ),
        shape(
            "its own Policy",
            1,
            carrying(Arc::new(move |all| _ = all.insert(own_policy.clone()))),
        ),
        shape(
            "its own Overrides",
            1,
            carrying(Arc::new(move |all| _ = all.insert(overrides.clone()))),
        ),
        shape(
            "16 origins in turn",
            1,
            cloning(in_turn(shared.clone()), Policy::new(), false),
        ),
        shape(
            "endpoints, breaker, route",
            1,
            balancing(get(shared.clone()), mesh, 3),
        ),
        shape(
            "PUT, streamed, 256 bytes",
            1,
            streaming(streamed(Method::PUT, shared.clone())),
        ),
        shape(
            "the same as gRPC",
            1,
            streaming(streamed(Method::POST, grpc)),
        ),
        shape(
            "GET, one retry",
            1,
            cloning(get(shared.clone()), sleepless, true),
        ),
        shape(
            "two threads, 8 shared",
            2,
            cloning(own, Policy::new(), false),
        ),
        shape(
            "1,024 endpoints, against ours with 4",
            1,
            against(pool(1_024), pool(4)),
        ),
    ]
}

fn request<B>(method: Method, uri: Uri, headers: HeaderMap, body: B) -> Request<B> {
    let mut request = Request::new(body);
    (
        *request.method_mut(),
        *request.uri_mut(),
        *request.headers_mut(),
    ) = (method, uri, headers);
    request
}

fn fresh_uri() -> Uri {
    "http://orders.test/v1/orders?page=2".parse().unwrap()
}

fn fresh_headers() -> HeaderMap {
    let fresh =
        |(name, value): (&str, &str)| (name.parse::<HeaderName>().unwrap(), value.parse().unwrap());
    HEADERS.into_iter().map(fresh).collect()
}

fn in_turn(headers: HeaderMap) -> impl Fn() -> Request<Full<Bytes>> + Clone {
    let uri = |number| {
        format!("http://orders{number}.test/v1/orders?page=2")
            .parse()
            .unwrap()
    };
    let uris: [Uri; 16] = std::array::from_fn(uri);
    move || {
        static TURN: AtomicUsize = AtomicUsize::new(0);
        let uri = uris[TURN.fetch_add(1, Relaxed) % 16].clone();
        request(Method::GET, uri, headers.clone(), Full::default())
    }
}

fn streamed(method: Method, headers: HeaderMap) -> impl Fn() -> Request<Stream> + Clone {
    let uri = fresh_uri();
    move || {
        let frames = stream::iter([Ok(Frame::data(KIB.slice(..256)))]);
        request(
            method.clone(),
            uri.clone(),
            headers.clone(),
            StreamBody::new(frames).boxed_unsync(),
        )
    }
}

/// Reads the body, is pending once, and answers. A flaky one answers 503 every other time.
#[derive(Clone, Copy)]
pub struct Upstream {
    pub is_flaky: bool,
}

pub struct Answer(StatusCode, bool);

impl<B: Body + Unpin> Service<Request<B>> for Upstream {
    type Response = Response<()>;
    type Error = BoxError;
    type Future = Answer;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<B>) -> Answer {
        static HAS_FAILED: AtomicBool = AtomicBool::new(false);
        let mut cx = Context::from_waker(std::task::Waker::noop());
        while let Poll::Ready(Some(_)) = Pin::new(request.body_mut()).poll_frame(&mut cx) {}
        std::hint::black_box(&request);
        let fails = self.is_flaky && !HAS_FAILED.fetch_not(Relaxed);
        Answer(
            if fails {
                StatusCode::SERVICE_UNAVAILABLE
            } else {
                StatusCode::OK
            },
            false,
        )
    }
}

impl Future for Answer {
    type Output = Result<Response<()>, BoxError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if !std::mem::replace(&mut self.1, true) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let mut response = Response::new(());
        *response.status_mut() = self.0;
        Poll::Ready(Ok(response))
    }
}

//! The requests, and the service that answers them.

use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::stream;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode, Uri};
use http_body::{Body, Frame};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use tower::{BoxError, Service};

use crate::peers::{Contender, cloning, streaming};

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

    vec![
        shape("GET, no headers", 1, cloning(get(HeaderMap::new()), false)),
        shape(
            "GET, 8 shared headers",
            1,
            cloning(get(shared.clone()), false),
        ),
        shape("GET, 8 fresh headers", 1, cloning(fresh, false)),
        shape("POST, no key", 1, cloning(post(shared.clone()), false)),
        shape("POST, keyed, 1 KiB", 1, cloning(post(keyed), false)),
        shape("PUT, streamed, 4 KiB", 1, streaming(streamed)),
        shape("GET, one retry", 1, cloning(get(shared), true)),
        shape("two threads, 8 shared", 2, cloning(own, false)),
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

fn streamed() -> Request<UnsyncBoxBody<Bytes, BoxError>> {
    let frames = stream::iter([(); 4].map(|()| Ok(Frame::data(KIB.clone()))));
    let uri = Uri::from_static("http://orders.test/v1/blob");
    request(
        Method::PUT,
        uri,
        HeaderMap::new(),
        StreamBody::new(frames).boxed_unsync(),
    )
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

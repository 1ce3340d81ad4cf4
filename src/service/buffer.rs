//! Makes an attempt last until its response body has arrived.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use http::header::CONTENT_TYPE;
use http::{Method, StatusCode};
use pin_project_lite::pin_project;
use tower::{Layer, Service};

use crate::body::BufferedBody;
use crate::message::{Incoming, Outgoing, Rebody};

/// Lets an outer [`SafeRetryLayer`](crate::SafeRetryLayer) wait for the response body.
///
/// Both timeouts then cover the body, a body that breaks is a failed attempt like any other, and
/// the [classifier](crate::Policy::classifier) can read it. Where the body of a failing status
/// breaks, the status still decides.
///
/// A body above the limit flows on as a stream, with nothing lost. Answers to HEAD, 204, 304,
/// upgrades, gRPC and `text/event-stream` pass straight through, as does everything if there is no
/// outer retry layer.
///
/// ```
/// use tower::ServiceBuilder;
/// use tower_safe_retry::{BufferResponseLayer, SafeRetryLayer};
///
/// let layers = ServiceBuilder::new()
///     .layer(SafeRetryLayer::default())
///     .layer(BufferResponseLayer::new(8 << 20));
/// ```
#[derive(Clone, Copy, Debug)]
pub struct BufferResponseLayer {
    limit: usize,
}

impl BufferResponseLayer {
    /// Buffers up to `limit` bytes of each response.
    pub fn new(limit: usize) -> Self {
        Self { limit }
    }
}

impl<S> Layer<S> for BufferResponseLayer {
    type Service = BufferResponse<S>;

    fn layer(&self, inner: S) -> BufferResponse<S> {
        BufferResponse {
            inner,
            limit: self.limit,
        }
    }
}

/// The service of [`BufferResponseLayer`].
///
/// An `http::Response` gets a [`BufferedBody`]; a `reqwest::Response` keeps its type.
#[derive(Clone, Debug)]
pub struct BufferResponse<S> {
    inner: S,
    limit: usize,
}

impl<S> BufferResponse<S> {
    /// Wraps `inner`, as [`BufferResponseLayer::new`] would.
    pub fn new(inner: S, limit: usize) -> Self {
        BufferResponseLayer::new(limit).layer(inner)
    }

    accessors!();
}

impl<S, Req> Service<Req> for BufferResponse<S>
where
    S: Service<Req, Response: Rebody>,
    Req: Outgoing,
{
    type Response = <S::Response as Rebody>::With<BufferedBody>;
    type Error = S::Error;
    type Future = BufferResponseFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Req) -> Self::Future {
        let has_body = !matches!(*request.method(), Method::HEAD | Method::CONNECT);
        let limit = has_body.then_some(self.limit);
        BufferResponseFuture {
            future: self.inner.call(request),
            limit,
        }
    }
}

pin_project! {
    /// The future of [`BufferResponse`].
    #[must_use = "futures do nothing unless polled"]
    pub struct BufferResponseFuture<F> {
        #[pin]
        future: F,
        limit: Option<usize>,
    }
}

impl<F, Res, E> Future for BufferResponseFuture<F>
where
    F: Future<Output = Result<Res, E>>,
    Res: Rebody,
{
    type Output = Result<Res::With<BufferedBody>, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let response = ready!(this.future.poll(cx))?;
        let limit = this.limit.filter(|_| has_finite_body(&response));
        let (mut head, body) = response.open().into_parts();
        let body = BufferedBody::new(body);
        // The retry layer does the waiting, so that it still has the head when its timer fires.
        if let Some(handle) = limit.and_then(|limit| body.handle(limit)) {
            head.extensions.insert(handle);
        }
        Poll::Ready(Ok(Res::close(http::Response::from_parts(head, body))))
    }
}

impl<F> fmt::Debug for BufferResponseFuture<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BufferResponseFuture")
            .finish_non_exhaustive()
    }
}

fn has_finite_body(response: &impl Incoming) -> bool {
    let (status, headers) = (response.status(), response.headers());
    let content_type = headers
        .get(CONTENT_TYPE)
        .map_or(&[][..], |value| value.as_bytes());
    let is_stream = [&b"application/grpc"[..], b"text/event-stream"]
        .iter()
        .any(|stream| {
            content_type
                .get(..stream.len())
                .is_some_and(|start| start.eq_ignore_ascii_case(stream))
        });
    !is_stream
        && !status.is_informational()
        && !matches!(status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED)
}

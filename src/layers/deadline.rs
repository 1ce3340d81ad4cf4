//! Takes a caller's deadline into a server.

use std::pin::Pin;
use std::task::{Context, Poll};

use http::{HeaderName, Request};
use pin_project_lite::pin_project;
use tower::{Layer, Service};

use crate::classify::grpc::timeout;
use crate::classify::time_left;
use crate::types::Deadline;

/// For a server: makes the calls of a handler end when its own caller stops waiting.
///
/// It reads `grpc-timeout`, and any [header](Self::header) that you name, into a [`Deadline`] in the
/// request's extensions. Each call that the handler makes through this crate inherits that deadline,
/// which can only shorten its time. A header that cannot be read is ignored.
///
/// It does not cancel the handler. A task that the handler spawns inherits nothing, so give the
/// requests of that task the `Deadline` yourself.
///
/// ```
/// use http::HeaderName;
/// use tower_safe_retry::DeadlineLayer;
///
/// let deadlines = DeadlineLayer::new().header(HeaderName::from_static("x-envoy-expected-rq-timeout-ms"));
/// let app: axum::Router = axum::Router::new().layer(deadlines);
/// let grpc = tonic::transport::Server::builder().layer(DeadlineLayer::new());
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DeadlineLayer {
    header: Option<HeaderName>,
}

impl DeadlineLayer {
    /// A layer that reads `grpc-timeout`.
    pub fn new() -> Self {
        Self::default()
    }

    /// Also reads this header, which holds the time left in milliseconds.
    ///
    /// [`Policy::deadline_header`](crate::Policy::deadline_header) writes such a header for the next hop.
    pub fn header(self, name: HeaderName) -> Self {
        Self { header: Some(name) }
    }
}

impl<S> Layer<S> for DeadlineLayer {
    type Service = DeadlineService<S>;

    fn layer(&self, inner: S) -> DeadlineService<S> {
        DeadlineService {
            inner,
            header: self.header.clone(),
        }
    }
}

/// The service of [`DeadlineLayer`].
#[derive(Clone, Debug)]
pub struct DeadlineService<S> {
    inner: S,
    header: Option<HeaderName>,
}

impl<S> DeadlineService<S> {
    accessors!();
}

impl<S: Service<Request<B>>, B> Service<Request<B>> for DeadlineService<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = DeadlineFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let headers = request.headers();
        let named = self.header.iter().flat_map(|name| time_left(headers, name));
        let stated = named.chain(timeout::read(headers)).map(Deadline::after);
        let known = [request.extensions().get().copied(), Deadline::inherited()];
        let deadline = stated.chain(known.into_iter().flatten()).min();
        if let Some(deadline) = deadline {
            request.extensions_mut().insert(deadline);
        }
        DeadlineFuture {
            future: Deadline::pass_on(deadline, || self.inner.call(request)),
            deadline,
        }
    }
}

pin_project! {
    /// The future of [`DeadlineService`].
    #[must_use = "futures do nothing unless polled"]
    pub struct DeadlineFuture<F> {
        #[pin]
        future: F,
        deadline: Option<Deadline>,
    }
}

impl<F: Future> Future for DeadlineFuture<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        Deadline::pass_on(*this.deadline, || this.future.poll(cx))
    }
}

opaque_debug!(DeadlineFuture<F>);

//! Makes an attempt last until its response body has arrived.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use http::header::CONTENT_ENCODING;
use http::{HeaderMap, Method, Response, StatusCode};
use pin_project_lite::pin_project;
use tower::{Layer, Service};

use crate::body::{BufferedBody, DynBody, Extent, OuterBuffer};
use crate::call::OuterAttempt;
use crate::classify::{Stream, asks_for_stream, content_length, is_watch};
use crate::message::{Incoming, Outgoing, Rebody};
use crate::types::{Attempt, AttemptResult, RequestHead};

/// Lets an outer [`SafeRetryLayer`](crate::SafeRetryLayer) wait for the response body.
///
/// Both timeouts then cover the body, a body that breaks is a failed attempt like any other, and
/// the [classifier](crate::Policy::classifier) can read it. Where the body of a failing status
/// breaks, the status still decides.
///
/// A body above the limit flows on as a stream, with nothing lost. By default,
/// [live streams](#live-streams) pass straight through. So, in every mode, do
/// gRPC, upgrades, answers without a body, and everything if there is no outer retry layer.
///
/// ```
/// use tower::ServiceBuilder;
/// use tower_safe_retry::{BufferResponseLayer, SafeRetryLayer};
///
/// let layers = ServiceBuilder::new()
///     .layer(SafeRetryLayer::default())
///     .layer(BufferResponseLayer::new(8 << 20));
/// ```
///
/// # Live streams
///
/// A **live stream** is a body that may go on without end: server-sent events, JSON lines or sequences, a
/// stream of AWS, Connect or Docker, `multipart/x-mixed-replace`, a content type with `stream=`, or any
/// response with `X-Accel-Buffering: no`. So is a success without a length if the request's query has
/// `watch` or `follow`, as for Kubernetes.
#[derive(Clone, Copy, Debug)]
pub struct BufferResponseLayer {
    limit: usize,
    predicate: Option<fn(&AttemptResult<'_>) -> bool>,
    waits_for_first_frame: bool,
    is_automatic: bool,
}

impl BufferResponseLayer {
    /// That of a client with no set-up. It waits only briefly for a failure or a body without a length.
    #[cfg(any(feature = "reqwest-0_12", feature = "reqwest-0_13"))]
    pub(crate) const AUTOMATIC: Self = Self {
        limit: 1 << 20,
        predicate: None,
        waits_for_first_frame: false,
        is_automatic: true,
    };

    /// Buffers up to `limit` bytes of each response.
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            predicate: None,
            waits_for_first_frame: false,
            is_automatic: false,
        }
    }

    /// Buffers only a status of 400 or above, so that a classifier can read error bodies while
    /// successes flow at once.
    #[must_use]
    pub fn failures_only(self) -> Self {
        self.when(|result| result.status().is_some_and(is_failure))
    }

    /// Buffers the responses that `predicate` picks, and no others. It can pick a stream too.
    ///
    /// It sees the request's method and path, and the response's status and headers.
    ///
    /// ```
    /// # use tower_safe_retry::BufferResponseLayer;
    /// let layer = BufferResponseLayer::new(8 << 20).when(|result| result.path() != "/events");
    /// ```
    #[must_use]
    pub fn when(self, predicate: fn(&AttemptResult<'_>) -> bool) -> Self {
        Self {
            predicate: Some(predicate),
            ..self
        }
    }

    /// Holds a success only until its first frame, so that a stream that stalls or breaks at its
    /// start is retried while the caller has seen nothing.
    ///
    /// Server-sent events and JSON lines are held until their first whole event. One named `error`,
    /// or of the form `{"error": ...}`, is a transient failure. The classifier sees what has arrived.
    ///
    /// Failures are still buffered whole, or else the responses that [`when`](Self::when) picks. A
    /// Kubernetes watch is not held, since it may rightly be silent.
    ///
    /// The first event may have up to 16 KiB. Comments and blocks without data do not count. Under the `openai`
    /// and `anthropic` presets it waits for the first event with content, so an error after `message_start` or
    /// a ping is retried too.
    #[must_use]
    pub fn first_frame(self) -> Self {
        Self {
            waits_for_first_frame: true,
            ..self
        }
    }
}

impl<S> Layer<S> for BufferResponseLayer {
    type Service = BufferResponse<S>;

    fn layer(&self, inner: S) -> BufferResponse<S> {
        BufferResponse {
            inner,
            layer: *self,
        }
    }
}

/// The service of [`BufferResponseLayer`].
///
/// An `http::Response` gets a [`BufferedBody`]; a `reqwest::Response` keeps its type.
#[derive(Clone, Debug)]
pub struct BufferResponse<S> {
    inner: S,
    layer: BufferResponseLayer,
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

    fn call(&mut self, mut request: Req) -> Self::Future {
        let plan = BufferPlan::new(self.layer, &request.head());
        if !OuterAttempt::is_running() {
            request.insert_extension(OuterBuffer);
        }
        BufferResponseFuture {
            future: self.inner.call(request),
            plan,
        }
    }
}

pin_project! {
    /// The future of [`BufferResponse`].
    #[must_use = "futures do nothing unless polled"]
    pub struct BufferResponseFuture<F> {
        #[pin]
        future: F,
        plan: BufferPlan,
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
        Poll::Ready(Ok(this.plan.apply(response)))
    }
}

opaque_debug!(BufferResponseFuture<F>);

/// The layer's settings, and what they need to know of one request.
pub(crate) struct BufferPlan {
    layer: BufferResponseLayer,
    method: Method,
    /// Empty unless there is a predicate.
    path: String,
    number: u32,
    asks_for_stream: bool,
}

impl BufferPlan {
    pub(crate) fn new(layer: BufferResponseLayer, head: &RequestHead<'_>) -> Self {
        let path = layer.predicate.map(|_| head.path().to_owned());
        Self {
            layer,
            method: head.method.clone(),
            path: path.unwrap_or_default(),
            number: head.extension().copied().map_or(1, Attempt::number),
            asks_for_stream: asks_for_stream(head.path(), head.uri.query()),
        }
    }

    pub(crate) fn apply<Res: Rebody>(&self, response: Res) -> Res::With<BufferedBody> {
        let extent = self.extent(response.status(), response.headers());
        self.buffer::<Res>(extent, response.open())
    }

    /// The same for a `response` that has been opened, and whose `extent` is known.
    pub(crate) fn buffer<Res: Rebody>(
        &self,
        extent: Option<Extent>,
        response: Response<DynBody>,
    ) -> Res::With<BufferedBody> {
        let response = response.map(BufferedBody::new);
        // The retry layer does the waiting, so that it still has the head when its timer fires.
        // Some services report a failed write in the body of a 200.
        let may_be_needed = response.status() == StatusCode::OK
            && matches!(self.method, Method::PUT | Method::POST);
        let handle = response
            .body()
            .handle(extent, self.layer.limit, may_be_needed);
        let mut response = Res::close(response);
        if let Some(mut handle) = handle {
            handle.is_automatic = self.layer.is_automatic;
            response.extensions_mut().insert(handle);
        }
        response
    }

    #[cfg(any(feature = "reqwest-0_12", feature = "reqwest-0_13"))]
    pub(crate) fn is_automatic(&self) -> bool {
        self.layer.is_automatic
    }

    /// How much of the body the attempt waits for. `None` if it ends at the head.
    pub(crate) fn extent(&self, status: StatusCode, headers: &HeaderMap) -> Option<Extent> {
        let stream = Stream::of(headers);
        let has_no_body = matches!(self.method, Method::HEAD | Method::CONNECT)
            || status.is_informational()
            || matches!(status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED);
        if has_no_body || stream == Some(Stream::Grpc) {
            return None;
        }
        let is_watch = is_watch(self.asks_for_stream, status, headers);
        let is_whole = match self.layer.predicate {
            Some(predicate) => {
                let mut result =
                    AttemptResult::of_request(self.number, Some(&self.method), &self.path);
                result.head = Some((status, headers));
                predicate(&result)
            }
            None if self.layer.waits_for_first_frame => is_failure(status),
            None => stream.is_none() && !is_watch,
        };
        if is_whole && self.layer.is_automatic {
            return match content_length(headers) {
                // A redirect that is followed must not fail for its body.
                _ if status.is_redirection() => None,
                Some(length) if length == 0 || length > self.layer.limit as u64 => None,
                Some(_) if status.is_success() => Some(Extent::Whole),
                _ => Some(Extent::Brief),
            };
        }
        if is_whole {
            return Some(Extent::Whole);
        }
        // Events cannot be told apart in compressed bytes.
        let stream = stream.filter(|_| !headers.contains_key(CONTENT_ENCODING));
        (self.layer.waits_for_first_frame && !is_watch)
            .then(|| Extent::FirstEvent(stream.unwrap_or(Stream::Other)))
    }
}

fn is_failure(status: StatusCode) -> bool {
    status.as_u16() >= 400
}

#[cfg(any(feature = "reqwest-0_12", feature = "reqwest-0_13"))]
#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::AtomicU32;
    use std::sync::atomic::Ordering::SeqCst;

    use bytes::Bytes;
    use futures_util::{StreamExt, stream};
    use http::{Request, Response};
    use http_body::Frame;
    use http_body_util::{BodyExt, StreamBody};
    use tower::{BoxError, ServiceExt, service_fn};

    use super::*;
    use crate::rt::{Instant, sleep};
    use crate::testing::secs;
    use crate::{Policy, SafeRetry};

    /// The first answer gives so many `bytes`, one each 10 s, and then breaks or stalls. A later one is whole.
    /// Returns the seconds until the response, the requests, and whether the body is whole.
    async fn call(
        method: &str,
        status: u16,
        length: Option<u32>,
        bytes: usize,
        stalls: bool,
    ) -> (u64, u32, bool) {
        let (requests, started) = (Arc::new(AtomicU32::new(0)), Instant::now());
        let count = requests.clone();
        let server = service_fn(move |_: Request<()>| {
            let is_first = count.fetch_add(1, SeqCst) == 0;
            let byte = |()| Ok::<_, BoxError>(Frame::data(Bytes::from("x")));
            let trickle = stream::repeat(())
                .take(bytes)
                .then(|()| sleep(secs(10)))
                .map(byte);
            let frames = match (is_first, stalls) {
                (false, _) => stream::iter([byte(())]).boxed(),
                (true, true) => trickle.chain(stream::pending()).boxed(),
                (true, false) => trickle.chain(stream::iter([Err("reset".into())])).boxed(),
            };
            let response = Response::builder().status(if is_first { status } else { 200 });
            let with_length = |it: http::response::Builder, length| {
                it.header("content-length", if is_first { length } else { 1 })
            };
            std::future::ready(
                length
                    .into_iter()
                    .fold(response, with_length)
                    .body(StreamBody::new(frames)),
            )
        });
        let policy = Policy::new().backoff(crate::Backoff::constant(secs(0)));
        let client = SafeRetry::new(BufferResponseLayer::AUTOMATIC.layer(server), policy);
        let response = client
            .oneshot(Request::builder().method(method).body(()).unwrap())
            .await
            .unwrap();
        let (took, body) = (
            started.elapsed().as_secs(),
            crate::rt::timeout(secs(1), response.collect()).await,
        );
        (took, requests.load(SeqCst), matches!(body, Some(Ok(_))))
    }

    #[tokio::test(start_paused = true)]
    async fn the_default_timeouts_do_not_run_while_bytes_arrive() {
        assert_eq!(call("GET", 200, Some(100), 20, false).await, (200, 2, true));
        assert_eq!(call("GET", 200, Some(100), 20, true).await, (215, 2, true));
    }

    #[tokio::test(start_paused = true)]
    async fn a_body_without_a_length_or_of_a_failure_is_awaited_for_a_second() {
        assert_eq!(call("GET", 200, None, 0, false).await, (0, 2, true));
        assert_eq!(call("GET", 200, None, 0, true).await, (1, 1, false));
        assert_eq!(call("GET", 503, Some(100), 0, true).await, (1, 2, true));
    }

    #[tokio::test(start_paused = true)]
    async fn a_write_that_cannot_go_again_gets_its_head() {
        assert_eq!(call("POST", 201, Some(100), 1, false).await, (10, 1, false));
        assert_eq!(call("POST", 201, Some(100), 1, true).await, (55, 1, false));
        assert_eq!(call("PUT", 201, Some(100), 1, false).await, (10, 2, true));
    }
}

//! Continues a download whose body breaks.

mod body;
mod cursor;
mod download;
mod events;
mod plan;
mod position;
mod range;
mod rest;

use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http::Method;
use pin_project_lite::pin_project;
use tower::{BoxError, Layer, Service};

pub use self::body::ResumedBody;
use self::plan::{Planned, ResumePlan};
use self::rest::Fetch;
use crate::body::RetryBody;
use crate::call::{Call, CallSpec};
use crate::classify::wants_identity;
use crate::message::{Outgoing, Rebody};
use crate::policy::{Policy, Replay, TimeoutSetting};
use crate::rt::Instant;
use crate::shared::FollowsBody;

const DEFAULT_EVENT_LIMIT: usize = 4 << 20;

/// Continues a GET whose body breaks or stalls, so that the caller sees one unbroken stream.
///
/// Place it outside [`SafeRetryLayer`](crate::SafeRetryLayer) and any redirects, and inside any
/// decompression. It asks for the rest only if the response has a strong validator, and appends only
/// an answer that shows the same version (RFC 9110).
/// Otherwise the body ends in an [`Error`](crate::Error).
///
/// The policy's attempts and backoff limit the breaks, and 64 KiB of progress renews them. Its
/// total timeout limits the time without progress. Its observer sees each break as the end of an
/// attempt, each wait, and the end of a download that fails.
///
/// ```
/// use std::time::Duration;
/// use tower::ServiceBuilder;
/// use tower_safe_retry::{Policy, ResumeLayer, SafeRetryLayer};
///
/// let layers = ServiceBuilder::new()
///     .layer(ResumeLayer::new(Policy::new()).stall_timeout(Duration::from_secs(30)))
///     .layer(SafeRetryLayer::default());
/// ```
///
/// # Rules
///
/// - The first response needs a strong `ETag`, or else a `Last-Modified` at least 60 s before its `Date`
///   and no weak `ETag`. It also needs a `Content-Length`, unless it has a strong `ETag` and you asked for
///   `Accept-Encoding: identity`. A single `Range` of your own keeps working.
/// - The rest is asked for with `If-Range`. The answer must have the same validator, total length and
///   encoding, and the same `ETag` if that lacks its quotes. A 206 with a strong `ETag` may omit the
///   encoding.
/// - The answer may start early, or be a 200 with the whole object. What you already have is skipped, and
///   its last 256 bytes are compared. The answer may also end early.
/// - A body that reqwest has decompressed is not resumed, since its offsets are not the server's.
///
/// A slow reader does not count as a stall. An answer may end early 8 times, and once more for each KiB,
/// before that counts as a break.
///
/// If the layer cannot resume, the body gives one `Error`, with the cause and `bytes_received()`, and then
/// ends:
///
/// | Outcome | When |
/// |---|---|
/// | `retry_exhausted` | breaks without progress |
/// | `permanent_failure` | the object changed, the server refused the rest, or there is no validator or length |
/// | `not_idempotent` | the request was not safe to repeat |
/// | that of the inner retry layer | it gave up on the request for the rest, unless you have set the resume policy's `max_attempts` and some are left |
#[derive(Clone, Debug)]
#[must_use]
pub struct ResumeLayer {
    policy: Policy,
    stall_timeout: TimeoutSetting,
    resumes_events: bool,
    event_limit: usize,
}

impl ResumeLayer {
    /// A layer that follows `policy`. The budget and the shared pause are left to the inner retry layer.
    pub fn new(policy: Policy) -> Self {
        Self {
            policy: policy.without_limits(),
            stall_timeout: TimeoutSetting::Default,
            resumes_events: false,
            event_limit: DEFAULT_EVENT_LIMIT,
        }
    }

    /// Sets how long a read of any response body may wait for data. `None` turns the limit off.
    ///
    /// The default is the policy's attempt timeout. If that is not set either, it is 15 s for a body
    /// that has a length or can be resumed, no limit for a live stream such as one of events, and 5 minutes
    /// or a total timeout that you set for any other.
    /// A slow reader is no stall.
    pub fn stall_timeout(self, timeout: impl Into<Option<Duration>>) -> Self {
        Self {
            stall_timeout: TimeoutSetting::Set(timeout.into()),
            ..self
        }
    }

    /// Resumes server-sent events too, with `Last-Event-ID`. The caller reads only whole events.
    ///
    /// A GET connects again after a break, and like a browser after a clean end, if its events have
    /// ids. A 204 ends the stream. Each event with a new id renews the attempts.
    ///
    /// - **What is resumed?** A GET whose answer is an uncompressed `text/event-stream`, if its events have ids
    ///   or none has come yet.
    /// - **And an event without an id?** As in a browser, the last id stays in force. So the server may send
    ///   such an event again.
    /// - **When?** After a break or a stall, and as in a browser, after a clean end too. Set `stall_timeout`
    ///   above the server's heartbeat; by default a silent stream stays open.
    /// - **After how long?** After the backoff, or the stream's `retry:` field if that is longer, up to an
    ///   hour.
    /// - **How often?** As the policy's attempts allow. Each event with a new id renews them, and so does a
    ///   connection that has lasted 10 s, or that the server ends cleanly after a `retry:`. To go on for ever,
    ///   set `max_attempts(u32::MAX)` and `total_timeout(None)`.
    /// - **What ends the stream?** A 204 ends it cleanly. Any other answer but a 200 with events ends it in an
    ///   error.
    /// - **What if the server starts over?** The last event is skipped if it comes again unchanged. Any other
    ///   with the first id or one of the last 1,024 ends the body in an error.
    /// - **And a stream that is not resumed?** If it ends cleanly, you get all its bytes, also a last event
    ///   without its blank line.
    /// - **How large may an event be?** 4 MiB, or what you give to `event_limit`. A larger one ends the body in
    ///   an error.
    pub fn event_streams(self) -> Self {
        Self {
            resumes_events: true,
            ..self
        }
    }

    /// Sets how many bytes an event may have under [`event_streams`](Self::event_streams). A larger one
    /// ends the body in an error. The default is 4 MiB.
    pub fn event_limit(self, bytes: usize) -> Self {
        Self {
            event_limit: bytes,
            ..self
        }
    }

    /// Saves what is needed to ask `service` for the rest of the answer to `request`.
    pub(crate) fn plan<S, Req>(&self, mut request: Req, service: &S) -> (Req, ResumePlan)
    where
        S: Service<Req, Response: Rebody, Error: Into<BoxError>, Future: Send>
            + Clone
            + Send
            + 'static,
        Req: Outgoing<Body: RetryBody + Send> + Send + 'static,
    {
        if request.method() == Method::HEAD {
            return (request, ResumePlan(None));
        }
        request.insert_extension(FollowsBody);
        let head = request.head();
        let mut spec = CallSpec::of_response(&head, &self.policy, Instant::now());
        let wants_identity = wants_identity(head.headers);
        let mut fetch = None;
        if spec.rules.replay == Replay::Always {
            // A stream is not recorded, so a GET with a streamed body is not resumed.
            let (body, source) = request.body();
            let mut saved = source.save(body, &spec.rules);
            request = request.map_body(|body| source.convert(body, &spec.rules, &mut saved, None));
            fetch = saved.map(|body| Fetch::new::<S, Req>(service.clone(), body));
        }
        let timeouts = spec.rules.schedule().timeouts;
        spec.rules.leave_attempts_to_inner_layer();
        let planned = Planned {
            call: Call::for_download(spec, Instant::now()),
            fetch,
            timeouts,
            stall_timeout: self.stall_timeout,
            wants_identity,
            event_limit: self.resumes_events.then_some(self.event_limit),
        };
        (request, ResumePlan(Some(Box::new(planned))))
    }
}

impl<S> Layer<S> for ResumeLayer {
    type Service = Resume<S>;

    fn layer(&self, inner: S) -> Resume<S> {
        Resume {
            inner,
            layer: self.clone(),
        }
    }
}

/// The service of [`ResumeLayer`].
///
/// An `http::Response` gets a [`ResumedBody`]; a `reqwest::Response` keeps its type. That body
/// makes the further requests, which is why the inner service must be `Clone + Send + 'static`.
#[derive(Clone, Debug)]
pub struct Resume<S> {
    inner: S,
    layer: ResumeLayer,
}

impl<S> Resume<S> {
    /// Wraps `inner`, as [`ResumeLayer::new`] would.
    pub fn new(inner: S, policy: Policy) -> Self {
        ResumeLayer::new(policy).layer(inner)
    }

    accessors!();
}

impl<S, Req> Service<Req> for Resume<S>
where
    S: Service<Req> + Clone + Send + 'static,
    S::Response: Rebody,
    S::Error: Into<BoxError>,
    S::Future: Send,
    Req: Outgoing<Body: RetryBody + Send> + Send + 'static,
{
    type Response = <S::Response as Rebody>::With<ResumedBody>;
    type Error = S::Error;
    type Future = ResumeFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Req) -> Self::Future {
        let (request, plan) = self.layer.plan(request, &self.inner);
        ResumeFuture {
            future: self.inner.call(request),
            plan,
        }
    }
}

pin_project! {
    /// The future of [`Resume`].
    #[must_use = "futures do nothing unless polled"]
    pub struct ResumeFuture<F> {
        #[pin]
        future: F,
        plan: ResumePlan,
    }
}

impl<F, Res, E> Future for ResumeFuture<F>
where
    F: Future<Output = Result<Res, E>>,
    Res: Rebody,
{
    type Output = Result<Res::With<ResumedBody>, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let response = ready!(this.future.poll(cx))?;
        Poll::Ready(Ok(mem::take(this.plan).apply(response)))
    }
}

opaque_debug!(ResumeFuture<F>);

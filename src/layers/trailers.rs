//! Follows a gRPC response to its trailers.

use std::any::Any;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use http::{Request, Response};
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;
use tower::{BoxError, Layer, Service};

use crate::body::Polled;
use crate::call::TrailersWatch;
use crate::message::Outgoing;
use crate::policy::Policy;
use crate::rt::{Instant, Timer};
use crate::shared::OpenResponse;
use crate::types::Error;

/// Keeps the deadline of a gRPC call until its trailers, and tells the observers its final status.
///
/// The retry layer's work ends at the response headers, and tonic's server does not enforce a
/// deadline after those. Place this layer outside the retry layer, with the same policy. At the
/// deadline, the response ends with DEADLINE_EXCEEDED; one of gRPC-Web ends in an error. Requests that
/// are not gRPC pass through.
///
/// With [`Endpoints`](crate::Endpoints), a failure in the trailers counts toward ejection.
///
/// ```
/// use tower::ServiceBuilder;
/// use tower_safe_retry::{Policy, SafeRetryLayer, grpc::TrailersLayer};
///
/// let policy = Policy::new();
/// let layers = ServiceBuilder::new().layer(TrailersLayer::new(policy.clone())).layer(SafeRetryLayer::new(policy));
/// ```
#[derive(Clone, Debug)]
pub struct TrailersLayer {
    policy: Policy,
}

impl TrailersLayer {
    /// A layer that takes its deadlines and its observers from `policy`.
    pub fn new(policy: Policy) -> Self {
        Self {
            policy: policy.without_limits(),
        }
    }
}

impl<S> Layer<S> for TrailersLayer {
    type Service = Trailers<S>;

    fn layer(&self, inner: S) -> Trailers<S> {
        Trailers {
            inner,
            policy: self.policy.clone(),
        }
    }
}

/// The service of [`TrailersLayer`].
#[derive(Clone, Debug)]
pub struct Trailers<S> {
    inner: S,
    policy: Policy,
}

impl<S> Trailers<S> {
    /// Wraps `inner`, as [`TrailersLayer::new`] would.
    pub fn new(inner: S, policy: Policy) -> Self {
        TrailersLayer::new(policy).layer(inner)
    }

    accessors!();
}

impl<S, ReqBody, ResBody> Service<Request<ReqBody>> for Trailers<S>
where
    S: Service<Request<ReqBody>, Response = Response<ResBody>, Error: 'static>,
{
    type Response = Response<TrailersBody<ResBody>>;
    type Error = S::Error;
    type Future = TrailersFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request<ReqBody>) -> Self::Future {
        let watch = TrailersWatch::new(&request.head(), &self.policy, Instant::now());
        if let Some(watch) = &watch {
            watch.announce(request.extensions_mut());
        }
        TrailersFuture {
            future: self.inner.call(request),
            watch,
        }
    }
}

pin_project! {
    /// The future of [`Trailers`].
    #[must_use = "futures do nothing unless polled"]
    pub struct TrailersFuture<F> {
        #[pin]
        future: F,
        watch: Option<TrailersWatch>,
    }
}

impl<F, B, E> Future for TrailersFuture<F>
where
    F: Future<Output = Result<Response<B>, E>>,
    E: 'static,
{
    type Output = Result<Response<TrailersBody<B>>, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let mut response = ready!(this.future.poll(cx)).inspect_err(|error| {
            if let (Some(mut watch), Some(error)) = (this.watch.take(), as_error(error)) {
                watch.failed(error);
            }
        })?;
        let in_flight = this
            .watch
            .as_ref()
            .and_then(|_| response.extensions_mut().remove());
        let watch = this
            .watch
            .take_if(|watch| watch.is_open_after(response.status(), response.headers()));
        let open = watch.map(|watch| Open {
            watch,
            timer: Box::pin(Timer::new()),
            in_flight,
        });
        Poll::Ready(Ok(response.map(|body| TrailersBody {
            body: Some(body),
            open,
        })))
    }
}

/// The error of the retry layer, as it is or boxed by a layer in between.
fn as_error(error: &dyn Any) -> Option<&(dyn std::error::Error + 'static)> {
    match error.downcast_ref::<Error>() {
        Some(error) => Some(error),
        None => Some(&**error.downcast_ref::<BoxError>()?),
    }
}

opaque_debug!(TrailersFuture<F>);

pin_project! {
    /// The body of a response from [`Trailers`].
    pub struct TrailersBody<B> {
        // Dropped at the deadline, which cancels the stream.
        #[pin]
        body: Option<B>,
        open: Option<Open>,
    }
}

/// A response whose status is still to come.
struct Open {
    watch: TrailersWatch,
    timer: Pin<Box<Timer>>,
    in_flight: Option<OpenResponse>,
}

impl Drop for Open {
    fn drop(&mut self) {
        self.watch.dropped();
    }
}

impl<B: Body<Error: Into<BoxError>>> Body for TrailersBody<B> {
    type Data = B::Data;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled<B::Data> {
        let mut this = self.project();
        let Some(body) = this.body.as_mut().as_pin_mut() else {
            return Poll::Ready(None);
        };
        let polled = body.poll_frame(cx).map_err(Into::into);
        // Some bodies repeat their error for ever.
        if let Poll::Ready(Some(Err(_))) = polled {
            this.body.set(None);
        }
        let Some(Open {
            watch,
            timer,
            in_flight,
        }) = this.open
        else {
            return polled;
        };
        if let Some(in_flight) = in_flight {
            in_flight.record_read(polled.is_pending().then_some(cx.waker()));
        }
        let is_late = || watch.deadline().is_some_and(|end| end <= Instant::now());
        let has_expired = match &polled {
            Poll::Pending => timer.as_mut().poll_until(watch.deadline(), cx).is_ready(),
            // A status that has arrived is the truth, even if the caller reads it late.
            Poll::Ready(Some(Ok(frame))) => frame.is_data() && is_late(),
            // At the deadline, a server resets the stream.
            Poll::Ready(Some(Err(_))) => is_late(),
            Poll::Ready(None) => false,
        };
        if has_expired {
            let trailers = watch.expired();
            this.body.set(None);
            *this.open = None;
            return Poll::Ready(Some(trailers.map(Frame::trailers)));
        }
        match &polled {
            Poll::Ready(Some(Ok(frame))) if frame.is_trailers() => {
                watch.ended(frame.trailers_ref())
            }
            Poll::Ready(Some(Err(error))) => watch.failed(&**error),
            Poll::Ready(None) => watch.ended(None),
            _ => return polled,
        }
        *this.open = None;
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body
            .as_ref()
            .map_or(SizeHint::with_exact(0), Body::size_hint)
    }
}

/// An empty body.
impl<B> Default for TrailersBody<B> {
    fn default() -> Self {
        Self {
            body: None,
            open: None,
        }
    }
}

opaque_debug!(TrailersBody<B>);

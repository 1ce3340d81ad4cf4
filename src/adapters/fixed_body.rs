//! The layers for a client whose body type is its own, and whose service is not `Clone`.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::{Request, Response};
use http_body::Body;
use http_body_util::BodyExt;
use tokio::sync::Mutex;
use tower::{BoxError, Layer, Service};

use crate::body::{BodySource, BufferedBody, RetryBody, box_body};
use crate::call::Failure;
use crate::layers::{BufferPlan, BufferResponseLayer, SafeRetry, SafeRetryLayer, until_ready};
use crate::message::{Outgoing, Rebody};
use crate::policy::DEFAULT_TOTAL_TIMEOUT;
use crate::rt::timeout;
use crate::types::{Error, ErrorClass, ErrorKind};

const MAX_BODY: u64 = 64 << 20;

type BoxFuture<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// A [`SafeRetryLayer`] for the stack of a client such as kube or octocrab.
///
/// The request's body may be of any type that can be made from `Bytes`, and the inner service need
/// not be `Clone`. A body of known length up to 64 MiB is read into memory first, within 45 s. Any
/// other is sent as it is, and not retried. The manual has [examples](crate::manual::clients#kube-and-octocrab).
#[derive(Clone, Debug)]
#[must_use]
pub struct FixedBodyLayer {
    retry: SafeRetryLayer,
    buffer: BufferResponseLayer,
}

impl FixedBodyLayer {
    /// Retries as `retry` does, and buffers up to 1 MiB of a failure's body for its classifier.
    pub fn new(retry: SafeRetryLayer) -> Self {
        Self {
            retry,
            buffer: BufferResponseLayer::new(1 << 20).failures_only(),
        }
    }

    /// Buffers as `layer` does instead.
    pub fn buffer(self, layer: BufferResponseLayer) -> Self {
        Self {
            buffer: layer,
            ..self
        }
    }
}

impl<S> Layer<S> for FixedBodyLayer {
    type Service = FixedBody<S>;

    fn layer(&self, inner: S) -> FixedBody<S> {
        FixedBody(self.retry.layer(Shared {
            service: Arc::new(Mutex::new(inner)),
            buffer: self.buffer,
        }))
    }
}

/// The service of [`FixedBodyLayer`]. It is always ready, and each attempt waits for the inner service.
pub struct FixedBody<S>(SafeRetry<Shared<S>>);

/// The inner service, which attempts take turns to call.
struct Shared<S> {
    service: Arc<Mutex<S>>,
    buffer: BufferResponseLayer,
}

enum SavedOrNot<B> {
    Saved(Bytes),
    Not(B),
}

impl<S, B, ResBody> Service<Request<B>> for FixedBody<S>
where
    S: Service<Request<B>, Response = Response<ResBody>, Error: Into<BoxError>, Future: Send>
        + Send
        + 'static,
    B: Body<Error: Into<BoxError>> + From<Bytes> + Send + 'static,
    ResBody: Body<Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<BufferedBody>;
    type Error = Error;
    type Future = Pin<Box<dyn Future<Output = Result<Response<BufferedBody>, Error>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (mut retry, (head, body)) = (self.0.clone(), request.into_parts());
        Box::pin(async move {
            let body = match body.size_hint().exact() {
                Some(..=MAX_BODY) => SavedOrNot::Saved(read(body).await?),
                _ => SavedOrNot::Not(body),
            };
            // `Shared` is always ready.
            retry.call(Request::from_parts(head, body)).await
        })
    }
}

impl<S, B> Service<Request<SavedOrNot<B>>> for Shared<S>
where
    S: Service<Request<B>, Response: Rebody, Error: Into<BoxError>, Future: Send> + Send + 'static,
    B: From<Bytes> + Send + 'static,
{
    type Response = <S::Response as Rebody>::With<BufferedBody>;
    type Error = BoxError;
    type Future = BoxFuture<Result<Self::Response, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<SavedOrNot<B>>) -> Self::Future {
        let shared = self.service.clone();
        let plan = BufferPlan::new(self.buffer, &request.head());
        let request = request.map(|body| match body {
            SavedOrNot::Saved(bytes) => bytes.into(),
            SavedOrNot::Not(body) => body,
        });
        Box::pin(async move {
            let mut service = shared.lock().await;
            until_ready(&mut *service).await?;
            let sending = service.call(request);
            drop(service);
            Ok(plan.apply(sending.await.map_err(Into::into)?))
        })
    }
}

impl<B> RetryBody for SavedOrNot<B> {
    fn source(&self) -> BodySource<Self> {
        let source = BodySource::copied(|body| match body {
            Self::Saved(bytes) => Some(Self::Saved(bytes.clone())),
            Self::Not(_) => None,
        });
        match self {
            Self::Saved(bytes) => source.with_length(bytes.len()),
            Self::Not(_) => source,
        }
    }
}

impl<S> Clone for Shared<S> {
    fn clone(&self) -> Self {
        Self {
            service: self.service.clone(),
            buffer: self.buffer,
        }
    }
}

impl<S> Clone for FixedBody<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

opaque_debug!(FixedBody<S>);

async fn read(body: impl Body<Error: Into<BoxError>> + Send + 'static) -> Result<Bytes, Error> {
    let failure = match timeout(DEFAULT_TOTAL_TIMEOUT, box_body(body).collect()).await {
        Some(Ok(body)) if body.trailers().is_none() => return Ok(body.to_bytes()),
        Some(Ok(_)) => Failure::new("the client's body type cannot be given trailers again"),
        Some(Err(error)) => Failure::new(error),
        None => Failure::timeout(),
    };
    Err(failure
        .classified(ErrorClass::permanent(ErrorKind::RequestBody))
        .before_call())
}

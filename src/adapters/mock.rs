//! A scripted service, exported as `test_util`.

use std::marker::PhantomData;
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;
use std::{fmt, future, io};

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode};
use http_body::Body;
use http_body_util::{BodyExt, Full};
use tower::{BoxError, Service};

use crate::body::box_body;
use crate::classify::MockRefused;
use crate::rt::{Instant, sleep};
use crate::sync::lock;

/// A service that answers request N with step N, and repeats the last step.
///
/// Clones share the script and the record. The record keeps every request, with its body, until
/// the last clone is dropped. `B` is the request body, and is usually inferred.
///
/// For reqwest, it is a middleware too, and `reqwest_0_13::mock_client` makes a plain client of it.
pub struct Mock<B> {
    script: Arc<[Step]>,
    received: Arc<Mutex<Vec<Received>>>,
    created: Instant,
    body: PhantomData<fn(B)>,
}

/// What a [`Mock`] does with one request.
#[derive(Clone)]
#[must_use]
pub struct Step {
    action: Action,
    delay: Duration,
}

#[derive(Clone)]
enum Action {
    Respond(Response<Bytes>),
    Fail(Arc<dyn Fn() -> BoxError + Send + Sync>),
    Refuse,
    Hang,
}

/// One request that a [`Mock`] was called with.
#[derive(Clone, Debug)]
pub struct Received {
    head: Parts,
    at: Duration,
    body: Option<Bytes>,
    trailers: Option<HeaderMap>,
}

impl<B> Mock<B> {
    /// A mock that plays `script`. An empty one answers 200.
    pub fn new(script: impl IntoIterator<Item = Step>) -> Self {
        Self {
            script: script.into_iter().collect(),
            received: Arc::default(),
            created: Instant::now(),
            body: PhantomData,
        }
    }

    /// The requests so far, refused ones included.
    pub fn received(&self) -> Vec<Received> {
        lock(&self.received).clone()
    }

    /// Plays the next step if that is a refusal, for a client that has not shown its request yet.
    #[cfg(any(feature = "reqwest-0_12", feature = "reqwest-0_13"))]
    pub(crate) fn refuse_if_due(&self) -> Result<(), BoxError> {
        let mut received = lock(&self.received);
        if !matches!(self.step(received.len()).action, Action::Refuse) {
            return Ok(());
        }
        received.push(self.record(Request::new(()).into_parts().0));
        Err(refused())
    }

    fn step(&self, index: usize) -> Step {
        let step = self.script.get(index).or(self.script.last());
        step.cloned().unwrap_or_else(Step::ok)
    }

    fn record(&self, head: Parts) -> Received {
        Received {
            head,
            at: self.created.elapsed(),
            body: None,
            trailers: None,
        }
    }
}

impl<B> Service<Request<B>> for Mock<B>
where
    B: Body + Send + 'static,
    B::Error: Into<BoxError>,
{
    type Response = Response<Full<Bytes>>;
    type Error = BoxError;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, BoxError>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (head, body) = request.map(box_body).into_parts();
        let mut received = lock(&self.received);
        let index = received.len();
        received.push(self.record(head));

        let (Step { action, delay }, received) = (self.step(index), self.received.clone());
        Box::pin(async move {
            if !matches!(action, Action::Refuse) {
                let collected = pin!(body).collect().await?;
                let request = &mut lock(&received)[index];
                request.trailers = collected.trailers().cloned();
                request.body = Some(collected.to_bytes());
            }
            if !delay.is_zero() {
                sleep(delay).await;
            }
            match action {
                Action::Respond(response) => Ok(response.map(Full::new)),
                Action::Fail(error) => Err(error()),
                Action::Refuse => Err(refused()),
                Action::Hang => future::pending().await,
            }
        })
    }
}

fn refused() -> BoxError {
    MockRefused(io::ErrorKind::ConnectionRefused.into()).into()
}

impl Step {
    /// Answers 200.
    pub fn ok() -> Self {
        Self::status(200)
    }

    /// Answers with this status. An invalid one makes the step fail with an error that says so.
    pub fn status(status: u16) -> Self {
        let mut response = Response::default();
        match StatusCode::from_u16(status) {
            Ok(status) => *response.status_mut() = status,
            Err(_) => return Self::error(|| "the script has an invalid status"),
        }
        Self::doing(Action::Respond(response))
    }

    /// Reads the request, and then fails with this error.
    pub fn error<E: Into<BoxError>>(error: impl Fn() -> E + Send + Sync + 'static) -> Self {
        Self::doing(Action::Fail(Arc::new(move || error().into())))
    }

    /// Reads the request, and then loses the connection.
    pub fn applied_then_lost() -> Self {
        Self::error(|| io::Error::from(io::ErrorKind::ConnectionReset))
    }

    /// Fails to connect, which proves that the request never arrived.
    pub fn refused() -> Self {
        Self::doing(Action::Refuse)
    }

    /// Reads the request, and never answers.
    pub fn hang() -> Self {
        Self::doing(Action::Hang)
    }

    /// Adds a header to the response. An invalid one makes the step fail with an error that says so.
    pub fn header(
        mut self,
        name: impl TryInto<HeaderName>,
        value: impl TryInto<HeaderValue>,
    ) -> Self {
        if let Action::Respond(response) = &mut self.action {
            let field = name.try_into().ok().zip(value.try_into().ok());
            if field
                .is_none_or(|(name, value)| response.headers_mut().try_append(name, value).is_err())
            {
                return Self::error(|| "the script has an invalid header");
            }
        }
        self
    }

    /// Sets the body of the response.
    pub fn body(mut self, body: impl Into<Bytes>) -> Self {
        if let Action::Respond(response) = &mut self.action {
            *response.body_mut() = body.into();
        }
        self
    }

    /// Waits this long before it answers or fails.
    pub fn after(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    fn doing(action: Action) -> Self {
        Self {
            action,
            delay: Duration::ZERO,
        }
    }
}

impl Received {
    /// The method, URI, version, headers and extensions.
    pub fn head(&self) -> &Parts {
        &self.head
    }

    /// When it came, in tokio's time since the mock was made.
    pub fn at(&self) -> Duration {
        self.at
    }

    /// The body, if it was read to its end: a real server could have applied the request.
    pub fn body(&self) -> Option<&Bytes> {
        self.body.as_ref()
    }

    /// The trailers.
    pub fn trailers(&self) -> Option<&HeaderMap> {
        self.trailers.as_ref()
    }
}

impl<B> Clone for Mock<B> {
    fn clone(&self) -> Self {
        Self {
            script: self.script.clone(),
            received: self.received.clone(),
            ..*self
        }
    }
}

impl<B> fmt::Debug for Mock<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mock")
            .field("script", &self.script)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let action = match &self.action {
            Action::Respond(response) => &response.status() as &dyn fmt::Debug,
            Action::Fail(_) => &"error",
            Action::Refuse => &"refused",
            Action::Hang => &"hang",
        };
        f.debug_tuple("Step")
            .field(action)
            .field(&self.delay)
            .finish()
    }
}

//! Scripts, requests and servers that the topics share.

pub mod fleet;
pub mod frames;
pub mod program;
pub mod relay;
pub mod server;
pub mod tls;

use std::collections::HashMap;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http::{Request, Response};
use http_body::{Body, Frame};
use http_body_util::{BodyExt, Full, StreamBody};
use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tower::util::BoxCloneSyncService;
use tower::{BoxError, Layer, Service, ServiceExt, service_fn};
use tower_safe_retry::test_util::{Mock, Received, Step};
use tower_safe_retry::{Backoff, Error, Outcome, Policy, ReplayBody, Report, SafeRetryLayer};

pub const URL: &str = "http://api.test/orders";

pub type Answer<B = Full<Bytes>> = Result<Response<B>, Error>;

pub const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// A policy that sleeps exactly 100 ms, for paused time.
pub fn steady() -> Policy {
    Policy::new().backoff(Backoff::constant(ms(100)))
}

/// A policy that hardly sleeps, for real sockets.
pub fn quick() -> Policy {
    Policy::new().backoff(Backoff::constant(ms(1)))
}

pub fn request(method: &str, url: &str, body: impl Into<ReplayBody>) -> Request<ReplayBody> {
    Request::builder()
        .method(method)
        .uri(url)
        .body(body.into())
        .unwrap()
}

pub fn get() -> Request<ReplayBody> {
    request("GET", URL, "")
}

pub fn post() -> Request<ReplayBody> {
    request("POST", URL, "amount=10")
}

pub trait RequestExt: Sized {
    fn header(self, name: &'static str, value: &str) -> Self;
    fn extension(self, value: impl Clone + Send + Sync + 'static) -> Self;

    fn keyed(self) -> Self {
        self.header("idempotency-key", "order-17")
    }
}

impl<B> RequestExt for Request<B> {
    fn header(mut self, name: &'static str, value: &str) -> Self {
        self.headers_mut().append(name, value.parse().unwrap());
        self
    }

    fn extension(mut self, value: impl Clone + Send + Sync + 'static) -> Self {
        self.extensions_mut().insert(value);
        self
    }
}

pub fn busy(seconds: &str) -> Step {
    Step::status(429).header("retry-after", seconds)
}

/// One call through the layer to `service`.
pub async fn through<S, B>(policy: Policy, service: S, request: Request<ReplayBody>) -> Answer<B>
where
    S: Service<Request<ReplayBody>, Response = Response<B>, Error: Into<BoxError>> + Clone,
{
    SafeRetryLayer::new(policy)
        .layer(service)
        .oneshot(request)
        .await
}

/// One call to a mock that plays `script`.
pub async fn play(
    policy: Policy,
    script: impl IntoIterator<Item = Step>,
    request: Request<ReplayBody>,
) -> (Answer, Mock<ReplayBody>) {
    let mock = Mock::new(script);
    (through(policy, mock.clone(), request).await, mock)
}

/// When each request arrived, in milliseconds.
pub fn times<B>(mock: &Mock<B>) -> Vec<u128> {
    mock.received()
        .iter()
        .map(|request| request.at().as_millis())
        .collect()
}

/// The host of each request.
pub fn hosts<B>(mock: &Mock<B>) -> Vec<String> {
    let host = |sent: &Received| sent.head().uri.host().unwrap().to_owned();
    mock.received().iter().map(host).collect()
}

/// Passes each request to the server of its host.
pub fn by_host<const N: usize>(
    servers: [(&'static str, Mock<ReplayBody>); N],
) -> BoxCloneSyncService<Request<ReplayBody>, Response<Full<Bytes>>, BoxError> {
    let servers = HashMap::from(servers);
    BoxCloneSyncService::new(service_fn(move |request: Request<ReplayBody>| {
        servers[request.uri().host().unwrap()].clone().call(request)
    }))
}

pub fn report<B>(answer: &Answer<B>) -> &Report {
    Report::of(answer).expect("a report")
}

/// The outcome and the number of attempts. Only a status below 400 may lack a report.
pub fn end<B>(answer: &Answer<B>) -> (Outcome, u32) {
    match answer {
        Ok(response) if Report::of(response).is_none() => {
            assert!(
                response.status().as_u16() < 400,
                "{} has no report",
                response.status()
            );
            (Outcome::Success, 1)
        }
        _ => (report(answer).outcome(), report(answer).attempts()),
    }
}

/// How many of the calls have failed.
pub fn failures(answers: &[Answer]) -> usize {
    let has_failed = |answer: &&Answer| end(answer).0 != Outcome::Success;
    answers.iter().filter(has_failed).count()
}

pub fn blob(size: usize, seed: u64) -> Bytes {
    let mut bytes = vec![0; size];
    SmallRng::seed_from_u64(seed).fill(&mut bytes[..]);
    bytes.into()
}

pub type Piece = Result<Frame<Bytes>, BoxError>;

pub fn pieces(data: &Bytes, size: usize) -> Vec<Piece> {
    data.chunks(size)
        .map(|chunk| Ok(Frame::data(data.slice_ref(chunk))))
        .collect()
}

pub fn trailers() -> http::HeaderMap {
    http::HeaderMap::from_iter([("x-sum".parse().unwrap(), "17".parse().unwrap())])
}

pub fn streamed(frames: impl Stream<Item = Piece> + Send + 'static) -> ReplayBody {
    ReplayBody::new(StreamBody::new(frames))
}

/// A stream of unknown length.
pub fn chunked(data: &Bytes, size: usize) -> ReplayBody {
    streamed(stream::iter(pieces(data, size)))
}

/// The same frames, each after a sleep.
pub fn paced(frames: Vec<Piece>, pause: Duration) -> impl Stream<Item = Piece> + Send + 'static {
    stream::iter(frames).then(move |frame| async move {
        tokio::time::sleep(pause).await;
        frame
    })
}

/// What a body yields, and its error if it does not end cleanly.
pub async fn drain<B: Body<Data = Bytes> + Unpin>(mut body: B) -> (Vec<u8>, Option<B::Error>) {
    let mut bytes = Vec::new();
    loop {
        match body.frame().await {
            Some(Ok(frame)) => bytes.extend(frame.into_data().unwrap_or_default()),
            Some(Err(error)) => return (bytes, Some(error)),
            None => return (bytes, None),
        }
    }
}

/// Runs `test` on paused time with the same generated inputs every time.
pub fn check<S: Strategy>(cases: u32, inputs: S, test: impl AsyncFn(S::Value)) {
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let case = |input| {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build();
        runtime.unwrap().block_on(test(input));
        Ok(())
    };
    TestRunner::new(config).run(&inputs, case).unwrap();
}

/// What is logged on this thread while `run` runs.
pub fn logged(run: impl FnOnce()) -> String {
    // With two subscribers alive, tracing asks each thread's own, whatever other tests have cached.
    let _other = tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new());
    let file = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt().with_writer(file.reopen().unwrap());
    tracing::subscriber::with_default(subscriber.finish(), run);
    std::fs::read_to_string(file).unwrap()
}

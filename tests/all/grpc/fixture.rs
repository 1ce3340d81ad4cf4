//! A tonic server that plays a script, and a client for it.
//!
//! A script has a step for each attempt, the last one repeating. A step is words in order: `ok` echoes
//! the request, a number fails with that code, and `sleep=MS`, `push=TEXT`, `info=MS`, `http=STATUS`
//! and `headers` come before either. `stall` sends the headers and then nothing.

use std::convert::Infallible;
use std::future::ready;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use hyper_util::rt::TokioIo;
use tokio::time::{Instant, sleep};
use tonic::client::Grpc;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Endpoint, Server};
use tonic::{Code, GrpcMethod, Request, Response, Status, Streaming};
use tonic_prost::ProstCodec;
use tonic_types::{ErrorDetails, StatusExt};
use tower::util::BoxCloneSyncService;
use tower::{Layer, service_fn};
use tower_safe_retry::grpc::ServiceConfig;
use tower_safe_retry::{Outcome, Policy, Report, SafeRetry, SafeRetryLayer};

use crate::support::{ms, steady};

pub type Codec = ProstCodec<String, String>;
pub type Answer = Result<Response<String>, Status>;
pub const PATH: http::uri::PathAndQuery = http::uri::PathAndQuery::from_static("/test.Echo/Say");

#[derive(Clone, Debug)]
pub struct Arrival {
    pub at: u128,
    pub previous_attempts: Option<String>,
    pub timeout: Option<String>,
    pub messages: Vec<String>,
}

#[derive(Clone)]
pub struct Fixture {
    script: Vec<String>,
    started: Instant,
    arrivals: Arc<Mutex<Vec<Arrival>>>,
}

type Handler = BoxCloneSyncService<
    http::Request<tonic::body::Body>,
    http::Response<tonic::body::Body>,
    Infallible,
>;

impl Fixture {
    pub fn new(script: &str) -> Self {
        Self {
            script: script.split(',').map(str::to_owned).collect(),
            started: Instant::now(),
            arrivals: Arc::default(),
        }
    }

    /// HTTP/2 over a pipe in memory, where paused time is exact.
    pub fn in_memory(&self) -> Channel {
        self.in_memory_after(Duration::ZERO)
    }

    /// The same, but connections are refused until the fixture is as old as `down`.
    pub fn in_memory_after(&self, down: Duration) -> Channel {
        let (handler, started) = (self.handler(), self.started);
        let connect = service_fn(move |_| {
            if started.elapsed() < down {
                return ready(Err(io::Error::from(io::ErrorKind::ConnectionRefused)));
            }
            let (near, far) = tokio::io::duplex(1 << 20);
            let incoming = stream::iter([Ok::<_, Infallible>(far)]).chain(stream::pending());
            tokio::spawn(Server::builder().serve_with_incoming(handler.clone(), incoming));
            ready(Ok(TokioIo::new(near)))
        });
        Endpoint::from_static("http://api.test").connect_with_connector_lazy(connect)
    }

    pub fn on_loopback(&self) -> Channel {
        channel(self.listen())
    }

    /// Returns the URL.
    pub fn listen(&self) -> String {
        let incoming = TcpIncoming::bind("127.0.0.1:0".parse().unwrap())
            .unwrap()
            .with_nodelay(Some(true));
        let url = format!("http://{}", incoming.local_addr().unwrap());
        tokio::spawn(Server::builder().serve_with_incoming(self.handler(), incoming));
        url
    }

    pub fn arrivals(&self) -> Vec<Arrival> {
        self.arrivals.lock().unwrap().clone()
    }

    pub fn times(&self) -> Vec<u128> {
        self.arrivals().iter().map(|arrival| arrival.at).collect()
    }

    pub fn handler(&self) -> Handler {
        let fixture = self.clone();
        BoxCloneSyncService::new(service_fn(
            move |request: http::Request<tonic::body::Body>| {
                let (fixture, (index, step)) = (fixture.clone(), fixture.arrive(request.headers()));
                async move {
                    if let Some(status) = step.trim().strip_prefix("http=") {
                        return Ok(http::Response::builder()
                            .status(status)
                            .body(Default::default())
                            .unwrap());
                    }
                    let play =
                        service_fn(|request| fixture.clone().play(index, step.clone(), request));
                    Ok(tonic::server::Grpc::new(Codec::default())
                        .streaming(play, request)
                        .await)
                }
            },
        ))
    }

    fn arrive(&self, headers: &http::HeaderMap) -> (usize, String) {
        let text = |name| {
            headers
                .get(name)
                .map(|value| value.to_str().unwrap().to_owned())
        };
        let mut arrivals = self.arrivals.lock().unwrap();
        let (at, index) = (self.started.elapsed().as_millis(), arrivals.len());
        arrivals.push(Arrival {
            at,
            previous_attempts: text("grpc-previous-rpc-attempts"),
            timeout: text("grpc-timeout"),
            messages: Vec::new(),
        });
        (index, self.script[index.min(self.script.len() - 1)].clone())
    }

    async fn play(
        self,
        index: usize,
        step: String,
        request: Request<Streaming<String>>,
    ) -> Result<Response<BoxStream<'static, Result<String, Status>>>, Status> {
        if step.trim() == "duplex" {
            return Ok(Response::new(request.into_inner().boxed()));
        }
        let messages: Vec<_> = request.into_inner().try_collect().await?;
        self.arrivals.lock().unwrap()[index].messages = messages.clone();
        let (mut details, mut pushback, mut is_committed) =
            (ErrorDetails::new(), Vec::new(), false);
        for word in step.split_whitespace() {
            match word.split_once('=') {
                Some(("sleep", millis)) => sleep(ms(millis.parse().unwrap())).await,
                Some(("info", millis)) => {
                    details = ErrorDetails::with_retry_info(Some(ms(millis.parse().unwrap())))
                }
                Some((_, text)) => pushback.push(text),
                None if word == "headers" => is_committed = true,
                None if word == "ok" => break,
                None if word == "stall" => return Ok(Response::new(stream::pending().boxed())),
                None => {
                    let mut status = Status::with_error_details(
                        Code::from_i32(word.parse().unwrap()),
                        "as scripted, 100%",
                        details,
                    );
                    for text in pushback {
                        status
                            .metadata_mut()
                            .append("grpc-retry-pushback-ms", text.parse().unwrap());
                    }
                    return if is_committed {
                        Ok(Response::new(stream::iter([Err(status)]).boxed()))
                    } else {
                        Err(status)
                    };
                }
            }
        }
        Ok(Response::new(stream::iter([Ok(messages.concat())]).boxed()))
    }
}

pub fn channel(url: String) -> Channel {
    Endpoint::from_shared(url).unwrap().connect_lazy()
}

pub async fn client(policy: Policy, channel: Channel) -> Grpc<SafeRetry<Channel>> {
    let mut client = Grpc::new(SafeRetryLayer::new(policy).layer(channel));
    client.ready().await.unwrap();
    client
}

/// A request as a generated client makes it.
pub fn generated<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    request
        .extensions_mut()
        .insert(GrpcMethod::new("test.Echo", "Say"));
    request
}

pub fn hello() -> Request<String> {
    generated("hello".to_owned())
}

pub fn marked(
    mut request: Request<String>,
    value: impl Clone + Send + Sync + 'static,
) -> Request<String> {
    request.extensions_mut().insert(value);
    request
}

pub fn within(timeout: Duration, mut request: Request<String>) -> Request<String> {
    request.set_timeout(timeout);
    request
}

pub async fn say(policy: Policy, channel: Channel, request: Request<String>) -> Answer {
    client(policy, channel)
        .await
        .unary(request, PATH, Codec::default())
        .await
}

/// One unary call on paused time.
pub async fn play(policy: Policy, script: &str, request: Request<String>) -> (Answer, Fixture) {
    let fixture = Fixture::new(script);
    (say(policy, fixture.in_memory(), request).await, fixture)
}

/// The code, and the number of attempts that the server saw.
pub async fn result(policy: Policy, script: &str, request: Request<String>) -> (Code, usize) {
    let (answer, fixture) = play(policy, script, request).await;
    (code(&answer), fixture.arrivals().len())
}

pub fn code(answer: &Answer) -> Code {
    answer.as_ref().map_or_else(Status::code, |_| Code::Ok)
}

pub fn end(answer: &Answer) -> (Outcome, u32) {
    let report = Report::of(answer).expect("a report");
    (report.outcome(), report.attempts())
}

/// Four attempts for UNAVAILABLE and ABORTED, after about 100, 200 and 300 ms.
pub const RETRY: &str = r#""retryPolicy": {"maxAttempts": 4, "initialBackoff": "0.1s", "maxBackoff": "0.3s",
    "backoffMultiplier": 2, "retryableStatusCodes": ["UNAVAILABLE", "ABORTED"]}"#;

/// A config whose one method config has `members`, and which has `more` beside it.
pub fn json(members: &str, more: &str) -> String {
    format!(r#"{{"methodConfig": [{{"name": [{{"service": "test.Echo"}}], {members}}}]{more}}}"#)
}

pub fn configured(members: &str, more: &str) -> Policy {
    steady().grpc(ServiceConfig::from_json(&json(members, more)).unwrap())
}

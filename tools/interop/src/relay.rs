//! An HTTP relay that resets, stalls, and answers 429 and 503.

use std::collections::HashMap;
use std::future::pending;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use reqwest::Body;
use tokio::net::TcpListener;
use tower::BoxError;

use crate::process::trusting_client;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fault {
    /// A 429, without passing the request on.
    Limit,
    /// A 503, without passing it on.
    Unavailable,
    /// A reset, without passing it on.
    Reset,
    /// The server has answered, and then the client gets a 503.
    LateUnavailable,
    LateReset,
    LateStall,
    /// The client gets the head and half of the body, and then a reset.
    CutBody,
}

const FAULTS: [Fault; 7] = [
    Fault::CutBody,
    Fault::Limit,
    Fault::LateReset,
    Fault::Unavailable,
    Fault::LateStall,
    Fault::Reset,
    Fault::LateUnavailable,
];

#[derive(Clone)]
pub struct Relay {
    pub url: String,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// The requests of each method so far.
    counts: HashMap<http::Method, usize>,
    targets: Vec<String>,
    faults: Vec<Fault>,
}

impl Relay {
    /// Of the requests of each method, one in every `period` meets the next kind of fault.
    pub async fn start(upstream: &str, period: usize) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let relay = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            state: Arc::default(),
        };
        let shared = Arc::new((relay.clone(), upstream.to_owned(), trusting_client()));
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                stream.set_nodelay(true).unwrap();
                stream.set_zero_linger().unwrap();
                let shared = shared.clone();
                let service = hyper::service::service_fn(move |request| {
                    let shared = shared.clone();
                    async move {
                        let (relay, upstream, client) = &*shared;
                        let fault = relay.next_fault(&request, period);
                        forward(client, upstream, request, fault).await
                    }
                });
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
            }
        });
        relay
    }

    /// The path and the query of each request.
    pub fn targets(&self) -> Vec<String> {
        self.state.lock().unwrap().targets.clone()
    }

    /// How many faults there were. It panics unless each kind was among them.
    pub fn faults_of_every_kind(&self) -> usize {
        let faults = self.state.lock().unwrap().faults.clone();
        assert!(
            FAULTS.iter().all(|kind| faults.contains(kind)),
            "{faults:?}"
        );
        faults.len()
    }

    fn next_fault(&self, request: &Request<Incoming>, period: usize) -> Option<Fault> {
        let state = &mut *self.state.lock().unwrap();
        state.targets.push(request.uri().to_string());
        let count = state.counts.entry(request.method().clone()).or_default();
        let fault = count
            .is_multiple_of(period)
            .then(|| FAULTS[*count / period % FAULTS.len()]);
        *count += 1;
        state.faults.extend(fault);
        fault
    }
}

async fn forward(
    client: &reqwest::Client,
    upstream: &str,
    mut request: Request<Incoming>,
    fault: Option<Fault>,
) -> Result<Response<Body>, BoxError> {
    let status = |status| {
        Ok(Response::builder()
            .status(status)
            .header("retry-after", "0.05")
            .body("".into())?)
    };
    if let Some(refusal @ (Fault::Limit | Fault::Unavailable)) = fault {
        // Read first, or the client would see only a reset of its upload.
        request.into_body().collect().await?;
        return status(if refusal == Fault::Limit { 429 } else { 503 });
    }
    if fault == Some(Fault::Reset) {
        return Err("reset".into());
    }
    *request.uri_mut() = format!("{upstream}{}", request.uri()).parse()?;
    let response = client.execute(request.map(Body::wrap).try_into()?).await?;
    match fault {
        Some(Fault::LateUnavailable) => status(503),
        Some(Fault::LateReset) => Err("reset".into()),
        Some(Fault::LateStall) => pending().await,
        Some(Fault::CutBody) => {
            let half = response.content_length().unwrap_or_default() / 2;
            Ok(Response::from(response).map(|body| cut(body, half as usize)))
        }
        _ => Ok(response.into()),
    }
}

fn cut(body: Body, length: usize) -> Body {
    let start = BodyStream::new(body).scan(length, |left, frame| {
        let data = frame
            .ok()
            .and_then(|frame| frame.into_data().ok())
            .filter(|_| *left > 0);
        let data = data.map(|mut data| data.split_to(data.len().min(*left)));
        *left -= data.as_ref().map_or(0, bytes::Bytes::len);
        std::future::ready(data.map(|data| Ok(http_body::Frame::data(data))))
    });
    let reset = stream::once(async {
        tokio::time::sleep(Duration::from_millis(20)).await;
        Err(BoxError::from("reset"))
    });
    Body::wrap(StreamBody::new(start.chain(reset)))
}

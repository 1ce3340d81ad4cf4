//! A payment service that honours keys, charges an order once, can cancel by reference, and fails in several ways.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use http::{HeaderValue, Request, Response};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tower::BoxError;
use tower_safe_retry::{Shutdown, Token};

/// Only the token of this generation is valid.
static GENERATION: AtomicU32 = AtomicU32::new(0);

pub struct Replica {
    pub origin: String,
    /// Dropping it closes the port and every connection.
    pub server: JoinSet<()>,
}

/// What the replicas share.
#[derive(Default)]
pub struct Books {
    /// The path of each payment that was made.
    pub charges: Vec<String>,
    /// While this is set, it makes each payment but answers everything with 503 and a long wait.
    /// The client's shutdown begins just before the first such answer.
    pub stuck: Option<Shutdown>,
    /// A payment that is too far along to be cancelled. It commits just after the next try.
    pub committing: Option<String>,
    keys: HashSet<HeaderValue>,
    /// For each payment, the number below which a send is refused.
    cancelled: HashMap<String, u64>,
    requests: u32,
}

pub async fn log_in() -> Result<Token, BoxError> {
    Ok(Token::new(GENERATION.load(SeqCst).to_string()))
}

impl Replica {
    pub async fn start(books: Arc<Mutex<Books>>) -> Result<Self, BoxError> {
        let (listener, mut server) = (TcpListener::bind("127.0.0.1:0").await?, JoinSet::new());
        let origin = format!("http://{}", listener.local_addr()?);
        server.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                let books = books.clone();
                let answer = hyper::service::service_fn(move |request| {
                    std::future::ready(books.lock().unwrap().answer(&request))
                });
                // Without keep-alive, a replica that is down shows as a refused connection.
                let mut http = http1::Builder::new();
                connections.spawn(
                    http.keep_alive(false)
                        .serve_connection(TokioIo::new(stream), answer),
                );
            }
        });
        Ok(Self { origin, server })
    }
}

impl Books {
    fn answer(&mut self, request: &Request<Incoming>) -> Result<Response<String>, BoxError> {
        self.requests += 1;
        if self.requests == 7 {
            GENERATION.fetch_add(1, SeqCst);
        }
        let (path, headers) = (request.uri().path(), request.headers());
        let number = headers["send-number"].to_str()?.parse()?;
        let status = match path.strip_suffix("/cancel") {
            _ if headers["authorization"] != format!("Bearer {}", GENERATION.load(SeqCst)) => 401,
            Some(payment) => self.cancel(payment, number),
            None if self.requests == 3 => 501,
            None => self.charge(path, number, &headers["idempotency-key"]),
        };
        self.stuck.iter().for_each(Shutdown::begin);
        let response = match status {
            _ if self.stuck.is_some() => Response::builder().status(503).header("retry-after", 8),
            201 if self.requests.is_multiple_of(5) => return Err("the connection breaks".into()),
            201 if self.requests.is_multiple_of(8) => Response::builder().status(501),
            status => Response::builder().status(status),
        };
        Ok(response.body(format!("request {}", self.requests))?)
    }

    fn charge(&mut self, payment: &str, number: u64, key: &HeaderValue) -> u16 {
        if self.cancelled.get(payment) > Some(&number) {
            return 410;
        }
        if !self.keys.contains(key) {
            if self.is_charged(payment) {
                return 409;
            }
            self.keys.insert(key.clone());
            self.charges.push(payment.to_owned());
        }
        201
    }

    fn is_charged(&self, payment: &str) -> bool {
        self.charges.iter().any(|charged| charged == payment)
    }

    fn cancel(&mut self, payment: &str, number: u64) -> u16 {
        if self.is_charged(payment) {
            return 200;
        }
        if let Some(late) = self.committing.take_if(|late| late == payment) {
            self.charges.push(late);
            return 404;
        }
        let lowest = self.cancelled.entry(payment.to_owned()).or_default();
        *lowest = number.max(*lowest);
        410
    }
}

//! One region of a payment service that honours keys, and fails in several ways.

use std::collections::HashSet;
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

/// Only the token of this generation is valid.
static GENERATION: AtomicU32 = AtomicU32::new(0);

pub struct Region {
    pub origin: String,
    pub books: Arc<Mutex<Books>>,
    /// Dropping it closes the port and every connection.
    pub server: JoinSet<()>,
}

#[derive(Default)]
pub struct Books {
    /// The keys of the payments made. Another region does not know them.
    pub paid: HashSet<HeaderValue>,
    /// Whether it makes each payment, but answers 503 with a long wait.
    pub is_stuck: bool,
    requests: u32,
}

pub async fn log_in() -> Result<HeaderValue, BoxError> {
    Ok(format!("Bearer {}", GENERATION.load(SeqCst)).try_into()?)
}

impl Region {
    pub async fn start() -> Result<Self, BoxError> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let (books, mut server) = (Arc::<Mutex<Books>>::default(), JoinSet::new());
        let (origin, shared) = (format!("http://{}", listener.local_addr()?), books.clone());
        server.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                let books = shared.clone();
                let answer = hyper::service::service_fn(move |request| {
                    std::future::ready(books.lock().unwrap().answer(&request))
                });
                // Without keep-alive, a region that is down shows as a refused connection.
                let mut http = http1::Builder::new();
                connections.spawn(
                    http.keep_alive(false)
                        .serve_connection(TokioIo::new(stream), answer),
                );
            }
        });
        Ok(Self {
            origin,
            books,
            server,
        })
    }
}

impl Books {
    fn answer(&mut self, request: &Request<Incoming>) -> Result<Response<String>, BoxError> {
        self.requests += 1;
        if self.requests.is_multiple_of(7) {
            GENERATION.fetch_add(1, SeqCst);
        }
        let token = format!("Bearer {}", GENERATION.load(SeqCst));
        let response = if request.headers()["authorization"] != token {
            Response::builder().status(401)
        } else {
            self.paid
                .insert(request.headers()["idempotency-key"].clone());
            match self.requests % 5 {
                _ if self.is_stuck => Response::builder().status(503).header("retry-after", 8),
                0 => return Err("the connection breaks after the payment is made".into()),
                _ => Response::builder().status(201),
            }
        };
        Ok(response.body(String::new())?)
    }
}

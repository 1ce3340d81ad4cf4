//! Replicas that share a ledger, and can be made to fail.

use std::collections::HashMap;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::{Method, Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};

const LATENCY: Duration = Duration::from_millis(10);

/// How often the write to each path was applied. Like a real server, it honours a key.
#[derive(Clone, Default)]
pub struct Ledger(Arc<Mutex<HashMap<String, u32>>>);

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Healthy,
    /// It answers 503 at once.
    Unavailable,
    Hanging,
    /// It finishes the requests that it has, and closes.
    Draining,
    /// It closes every connection at once, as a process that is killed does.
    Killed,
}

pub struct Replica {
    pub address: SocketAddr,
    mode: watch::Sender<Mode>,
    task: JoinHandle<()>,
}

impl Ledger {
    /// How many writes were applied.
    pub fn applied(&self) -> usize {
        self.0.lock().unwrap().len()
    }

    pub fn applied_twice(&self) -> usize {
        self.0
            .lock()
            .unwrap()
            .values()
            .filter(|count| **count > 1)
            .count()
    }

    fn apply(&self, request: &Request<Incoming>) {
        let mut writes = self.0.lock().unwrap();
        let count = writes.entry(request.uri().path().to_owned()).or_default();
        if *count == 0 || !request.headers().contains_key("idempotency-key") {
            *count += 1;
        }
    }
}

impl Replica {
    pub async fn start(address: SocketAddr, ledger: Ledger) -> std::io::Result<Self> {
        let listener = TcpListener::bind(address).await?;
        let (mode, watched) = watch::channel(Mode::Healthy);
        Ok(Self {
            address: listener.local_addr()?,
            mode,
            task: tokio::spawn(listen(listener, watched, ledger)),
        })
    }

    /// Returns once a replica that is to stop has stopped.
    pub async fn set(&mut self, mode: Mode) {
        self.mode.send_replace(mode);
        if matches!(mode, Mode::Draining | Mode::Killed) {
            let _ = (&mut self.task).await;
        }
    }
}

async fn listen(listener: TcpListener, mut mode: watch::Receiver<Mode>, ledger: Ledger) {
    let (mut connections, shared) = (JoinSet::new(), mode.clone());
    loop {
        tokio::select! {
            Ok((stream, _)) = listener.accept() => {
                connections.spawn(serve(stream, shared.clone(), ledger.clone()));
            }
            _ = mode.wait_for(|mode| matches!(mode, Mode::Draining | Mode::Killed)) => break,
        }
    }
    drop(listener);
    if *shared.borrow() == Mode::Draining {
        connections.join_all().await;
    }
}

async fn serve(stream: TcpStream, mut mode: watch::Receiver<Mode>, ledger: Ledger) {
    let _ = stream.set_nodelay(true);
    let current = mode.clone();
    let service = service_fn(move |request| answer(request, *current.borrow(), ledger.clone()));
    let mut connection =
        pin!(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    tokio::select! {
        _ = &mut connection => return,
        _ = mode.wait_for(|mode| *mode == Mode::Draining) => connection.as_mut().graceful_shutdown(),
    }
    let _ = connection.await;
}

/// A write is applied before any fault shows, so that resending one would be noticed.
async fn answer(
    request: Request<Incoming>,
    mode: Mode,
    ledger: Ledger,
) -> Result<Response<String>, Infallible> {
    if request.method() == Method::POST {
        ledger.apply(&request);
    }
    let mut response = Response::default();
    match mode {
        Mode::Unavailable => *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE,
        Mode::Hanging => std::future::pending().await,
        _ => tokio::time::sleep(LATENCY).await,
    }
    Ok(response)
}

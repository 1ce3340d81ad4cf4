//! Servers on loopback addresses that share a port, with a certificate for the service's name.

use std::collections::HashMap;
use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::sync::{Arc, Mutex};

use http::{HeaderMap, Request, Response};
use http_body::Frame;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};
use tokio_rustls::TlsAcceptor;
use tower_safe_retry::ReplayBody;

use crate::support::{ms, streamed};

/// How often each write was applied, by its header `write`.
pub type Ledger = Arc<Mutex<HashMap<String, u32>>>;

pub struct Pod {
    pub address: SocketAddr,
    drain: watch::Sender<bool>,
    task: JoinHandle<()>,
}

pub fn pod_ip(number: u8) -> IpAddr {
    [127, 0, 0, 2 + number].into()
}

impl Pod {
    pub async fn start(address: SocketAddr, tls: TlsAcceptor, ledger: Ledger) -> Self {
        let listener = TcpListener::bind(address).await.unwrap();
        let (address, (drain, mut draining)) =
            (listener.local_addr().unwrap(), watch::channel(false));
        let shared = draining.clone();
        let serve = move |stream: tokio::net::TcpStream| {
            let (tls, ledger, mut draining) = (tls.clone(), ledger.clone(), shared.clone());
            async move {
                let _ = stream.set_nodelay(true);
                let Ok(stream) = tls.accept(stream).await else {
                    return;
                };
                let service =
                    hyper::service::service_fn(|request| answer(request, address, ledger.clone()));
                let builder = auto::Builder::new(TokioExecutor::new());
                let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
                tokio::select! {
                    _ = &mut connection => return,
                    _ = draining.wait_for(|it| *it) => connection.as_mut().graceful_shutdown(),
                }
                let _ = connection.await;
            }
        };
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                tokio::select! {
                    Ok((stream, _)) = listener.accept() => drop(connections.spawn(serve(stream))),
                    _ = draining.wait_for(|it| *it) => break,
                }
            }
            drop(listener);
            connections.join_all().await;
        });
        Self {
            address,
            drain,
            task,
        }
    }

    /// It either finishes the requests that it has, or closes every connection at once.
    pub async fn stop(self, is_graceful: bool) {
        match is_graceful {
            true => _ = self.drain.send(true),
            false => self.task.abort(),
        }
        let _ = self.task.await;
    }
}

/// An empty gRPC message, which is a good answer over HTTP too. Its headers say who was asked for what.
async fn answer(
    request: Request<Incoming>,
    pod: SocketAddr,
    ledger: Ledger,
) -> Result<Response<ReplayBody>, Infallible> {
    let (head, body) = request.into_parts();
    let header = |name| head.headers.get(name).map(|value| value.to_str().unwrap());
    if let (Ok(_), Some(write)) = (body.collect().await, header("write")) {
        let mut ledger = ledger.lock().unwrap();
        let count = ledger.entry(write.to_owned()).or_default();
        *count += u32::from(*count == 0 || header("idempotency-key").is_none());
    }
    tokio::time::sleep(ms(5)).await;
    let status = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
    let frames = [
        Ok(Frame::data(vec![0; 5].into())),
        Ok(Frame::trailers(status)),
    ];
    let response = Response::builder()
        .header("content-type", "application/grpc")
        .header("pod", pod.ip().to_string())
        .header(
            "authority",
            head.uri
                .authority()
                .map(|it| it.as_str())
                .or(header("host"))
                .unwrap_or("-"),
        );
    Ok(response
        .body(streamed(futures_util::stream::iter(frames)))
        .unwrap())
}

//! Servers on loopback, and a client for them.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body::Body;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tower::BoxError;
use tower_safe_retry::ReplayBody;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Http1,
    Http2,
}

pub const PROTOCOLS: [Protocol; 2] = [Protocol::Http1, Protocol::Http2];

pub fn client<B: Body<Data: Send> + Send>(protocol: Protocol) -> Client<HttpConnector, B> {
    let mut tcp = HttpConnector::new();
    tcp.set_nodelay(true);
    Client::builder(TokioExecutor::new())
        .http2_only(protocol == Protocol::Http2)
        .build(tcp)
}

#[cfg(feature = "reqwest-0_13")]
pub fn reqwest() -> reqwest::Client {
    reqwest::Client::builder()
        .retry(reqwest::retry::never())
        .no_proxy()
        .build()
        .unwrap()
}

/// Gives each connection, with its number from 0, to `handle`. Returns the URL.
pub async fn raw<F>(handle: impl Fn(usize, TcpStream) -> F + Send + 'static) -> String
where
    F: Future<Output: Send> + Send + 'static,
{
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    tokio::spawn(async move {
        for number in 0.. {
            let (stream, _) = listener.accept().await.unwrap();
            stream.set_nodelay(true).unwrap();
            tokio::spawn(handle(number, stream));
        }
    });
    url
}

/// An HTTP/1 server that reads a head, writes `bytes` and closes.
pub async fn replying(bytes: &'static str) -> String {
    raw(move |_, mut stream| async move {
        read_head(&mut stream).await;
        stream.write_all(bytes.as_bytes()).await
    })
    .await
}

pub async fn read_head(stream: &mut (impl AsyncRead + Unpin)) -> String {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n")
        && let Ok(byte) = stream.read_u8().await
    {
        head.push(byte.into());
    }
    head
}

/// Gives each request over HTTP/1 or HTTP/2, with its number from 0, to `handle`. Returns the URL.
pub async fn serve<F>(
    handle: impl Fn(usize, Request<Incoming>) -> F + Send + Sync + 'static,
) -> String
where
    F: Future<Output = Result<Response<ReplayBody>, BoxError>> + Send + 'static,
{
    let shared = Arc::new((handle, AtomicUsize::new(0)));
    raw(move |_, stream| {
        let shared = shared.clone();
        let service = hyper::service::service_fn(move |request| {
            shared.0(shared.1.fetch_add(1, SeqCst), request)
        });
        async {
            auto::Builder::new(TokioExecutor::new())
                .serve_connection(TokioIo::new(stream), service)
                .await
        }
    })
    .await
}

pub fn respond(status: u16, body: impl Into<ReplayBody>) -> Result<Response<ReplayBody>, BoxError> {
    Ok(Response::builder().status(status).body(body.into())?)
}

/// A request that arrived whole.
#[derive(Clone, Debug)]
pub struct Seen {
    pub path: String,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub trailers: Option<HeaderMap>,
}

#[derive(Clone, Default)]
pub struct Record(Arc<Mutex<Vec<Seen>>>);

impl Record {
    pub async fn read(&self, request: Request<Incoming>) -> Result<(), BoxError> {
        let (head, body) = request.into_parts();
        let body = body.collect().await?;
        let (path, trailers) = (head.uri.path().to_owned(), body.trailers().cloned());
        self.0.lock().unwrap().push(Seen {
            path,
            headers: head.headers,
            trailers,
            body: body.to_bytes(),
        });
        Ok(())
    }

    pub fn all(&self) -> Vec<Seen> {
        self.0.lock().unwrap().clone()
    }

    pub fn bodies(&self) -> Vec<Bytes> {
        self.all().into_iter().map(|seen| seen.body).collect()
    }
}

/// Reads request N and answers it with status N, the last one repeating. A 3xx leads to `/moved`.
pub async fn scripted(statuses: &'static [u16]) -> (String, Record) {
    let record = Record::default();
    let seen = record.clone();
    let url = serve(move |number, request| {
        let seen = seen.clone();
        async move {
            seen.read(request).await?;
            let mut response = respond(statuses[number.min(statuses.len() - 1)], "answer")?;
            response.headers_mut().insert("location", "/moved".parse()?);
            Ok(response)
        }
    });
    (url.await, record)
}

/// A URL that refuses connections for as long as the socket lives.
pub fn closed_port() -> (String, TcpSocket) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    (format!("http://{}/", socket.local_addr().unwrap()), socket)
}

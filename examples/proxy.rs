//! An axum reverse proxy that retries streamed uploads, before an upstream that fails once.
//!
//! ```sh
//! cargo run --features axum-0_8 --example proxy
//! ```

mod hop_headers;

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::{Request, State};
use axum::response::Response;
use http::header::HOST;
use http::{StatusCode, Uri};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use tokio::net::{TcpListener, TcpSocket};
use tower::{BoxError, Layer, ServiceExt};
use tower_safe_retry::{Error, SafeRetry, SafeRetryLayer};

use self::hop_headers::remove_hop_headers;

#[derive(Clone)]
struct Upstream {
    client: SafeRetry<Client<HttpConnector, Body>>,
    address: SocketAddr,
}

fn proxy(address: SocketAddr) -> Router {
    let client = SafeRetryLayer::default().layer(
        Client::builder(TokioExecutor::new())
            .timer(TokioTimer::new())
            .http2_keep_alive_interval(Duration::from_secs(5))
            .http2_keep_alive_timeout(Duration::from_secs(5))
            .build_http(),
    );
    Router::new()
        .fallback(forward)
        .with_state(Upstream { client, address })
}

/// `Error` is a response too: 504 for a timeout, and otherwise 502.
async fn forward(
    State(upstream): State<Upstream>,
    mut request: Request,
) -> Result<Response, Error> {
    let path = request
        .uri()
        .path_and_query()
        .map_or("/", |path| path.as_str());
    let uri = Uri::builder()
        .scheme("http")
        .authority(upstream.address.to_string())
        .path_and_query(path);
    // The client refuses the default URI, which has no host.
    *request.uri_mut() = uri.build().unwrap_or_default();
    request.headers_mut().remove(HOST);
    remove_hop_headers(request.headers_mut());

    let mut response = upstream.client.oneshot(request).await?;
    remove_hop_headers(response.headers_mut());
    Ok(response.map(Body::new))
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let upstream = start(Router::new().fallback(count_bytes)).await?;
    // Bound but not listening, so connections are refused.
    let closed = TcpSocket::new_v4()?;
    closed.bind("127.0.0.1:0".parse()?)?;

    let user = Client::builder(TokioExecutor::new()).build_http();
    for (story, method, upstream) in [
        ("PUT to an upstream that fails once", "PUT", upstream),
        (
            "POST to an upstream that is down",
            "POST",
            closed.local_addr()?,
        ),
    ] {
        let chunks = futures_util::stream::iter(["one ", "two ", "three"].map(Ok::<_, BoxError>));
        let uri = format!("http://{}/notes", start(proxy(upstream)).await?);
        let response = user
            .request(
                Request::builder()
                    .method(method)
                    .uri(uri)
                    .body(Body::from_stream(chunks))?,
            )
            .await?;
        println!(
            "{story}: {} {:?}",
            response.status(),
            to_bytes(Body::new(response.into_body()), 1024).await?
        );
    }
    Ok(())
}

async fn count_bytes(body: String) -> (StatusCode, String) {
    static HAS_FAILED: AtomicBool = AtomicBool::new(false);
    let is_up = HAS_FAILED.swap(true, Ordering::Relaxed);
    (
        if is_up {
            StatusCode::OK
        } else {
            StatusCode::SERVICE_UNAVAILABLE
        },
        format!("stored {} bytes", body.len()),
    )
}

async fn start(app: Router) -> std::io::Result<SocketAddr> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr();
    tokio::spawn(axum::serve(listener, app).into_future());
    address
}

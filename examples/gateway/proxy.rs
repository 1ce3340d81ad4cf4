//! The gateway itself.

#[path = "../hop_headers/mod.rs"]
mod hop_headers;

use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::response::Response;
use http::Uri;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use tokio::net::TcpListener;
use tower::ServiceExt;
use tower_safe_retry::{Error, Policy, SafeRetry};

use self::hop_headers::remove_hop_headers;

type Upstream = SafeRetry<Client<HttpConnector, Body>>;

/// Starts a gateway on a free port. `policy` has its endpoints, and `own` the paths that it serves itself.
pub async fn start(policy: Policy, own: Router) -> std::io::Result<SocketAddr> {
    let policy = policy
        .attempt_timeout(Duration::from_secs(1))
        .retry_unsent(true); // hyper follows no redirects
    let mut connector = HttpConnector::new();
    // Shorter than the attempt timeout, because only this one proves that nothing was sent.
    connector.set_connect_timeout(Some(Duration::from_millis(500)));
    connector.set_nodelay(true);
    let upstream = SafeRetry::new(
        Client::builder(TokioExecutor::new())
            .timer(TokioTimer::new())
            .http2_keep_alive_interval(Duration::from_secs(5))
            .http2_keep_alive_timeout(Duration::from_secs(5))
            .build(connector),
        policy,
    );

    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr();
    let app = Router::new()
        .fallback(forward)
        .with_state(upstream)
        .merge(own);
    tokio::spawn(axum::serve(listener, app).into_future());
    address
}

async fn forward(
    State(upstream): State<Upstream>,
    mut request: Request,
) -> Result<Response, Error> {
    // A URI with a host would go to that host, and the caller must not be the one to choose it.
    *request.uri_mut() = request
        .uri()
        .path_and_query()
        .cloned()
        .map_or_else(Uri::default, Uri::from);
    *request.version_mut() = http::Version::HTTP_11;
    remove_hop_headers(request.headers_mut());

    let mut response = upstream.oneshot(request).await?;
    remove_hop_headers(response.headers_mut());
    Ok(response.map(Body::new))
}

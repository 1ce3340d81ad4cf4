//! The gateway itself.

use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::response::Response;
use http::{HeaderName, Uri};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::{self, Client};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use tokio::net::TcpListener;
use tower::{Layer, ServiceExt};
use tower_safe_retry::{
    DeadlineLayer, Dial, Error, PerEndpoint, Policy, SafeRetry, SafeRetryLayer,
};

use crate::hop_headers::remove_hop_headers;

type Upstream = SafeRetry<PerEndpoint<Client<Dial<HttpConnector>, Body>, legacy::Error>>;

/// The milliseconds that the caller will still wait. The replicas are told what is left of them.
const TIME_LEFT: HeaderName = HeaderName::from_static("x-time-left-ms");

/// Starts a gateway on a free port. `policy` has its endpoints, and `own` the paths that it serves itself.
pub async fn start(policy: Policy, own: Router) -> std::io::Result<SocketAddr> {
    let policy = policy
        .attempt_timeout(Duration::from_secs(1))
        .deadline_header(TIME_LEFT)
        .retry_unsent(true); // hyper follows no redirects
    let mut connector = HttpConnector::new();
    // Shorter than the attempt timeout, because only this one proves that nothing was sent.
    connector.set_connect_timeout(Some(Duration::from_millis(500)));
    connector.set_nodelay(true);
    let layer = SafeRetryLayer::new(policy);
    let upstream = layer.layer(PerEndpoint::new(move |target| {
        let mut client = Client::builder(TokioExecutor::new());
        client
            .timer(TokioTimer::new())
            .build(target.dial(connector.clone()))
    }));
    #[cfg(feature = "serde")]
    let own = own.route(
        "/snapshot",
        axum::routing::get(async move || {
            let json = serde_json::json!(layer.snapshot()).to_string();
            ([("content-type", "application/json")], json)
        }),
    );

    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr();
    let app = Router::new()
        .fallback(forward)
        .with_state(upstream)
        .merge(own)
        .layer(DeadlineLayer::new().header(TIME_LEFT));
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

//! Four calls to a flaky server that this program starts on loopback.
//!
//! ```sh
//! cargo run --example quickstart
//! ```

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::extract::{Request as Incoming, State};
use axum::response::{IntoResponse, Response};
use http::{Request, StatusCode};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use tokio::net::TcpListener;
use tower::{BoxError, ServiceBuilder, ServiceExt};
use tower_safe_retry::{Report, SafeRetryLayer};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let shop = Arc::new(Mutex::new(Shop::default()));
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let base = format!("http://{}", listener.local_addr()?);
    let app = axum::Router::new().fallback(serve).with_state(shop.clone());
    tokio::spawn(axum::serve(listener, app).into_future());

    // A connect timeout lets a dead address fail long before the attempt timeout, and pings do the
    // same for a dead HTTP/2 connection.
    let mut connector = HttpConnector::new();
    connector.set_connect_timeout(Some(Duration::from_secs(5)));
    let hyper = Client::builder(TokioExecutor::new())
        .timer(TokioTimer::new())
        .http2_keep_alive_interval(Duration::from_secs(5))
        .http2_keep_alive_timeout(Duration::from_secs(5))
        .build(connector);
    let client = ServiceBuilder::new()
        .layer(SafeRetryLayer::default())
        .service(hyper);

    let keyed = Request::post(format!("{base}/pay/keyed")).header("idempotency-key", "order-17");
    for (story, request) in [
        ("A GET recovers", Request::get(format!("{base}/flaky"))),
        (
            "Retry-After is honoured",
            Request::get(format!("{base}/busy")),
        ),
        (
            "A POST is left alone",
            Request::post(format!("{base}/pay/plain")),
        ),
        ("A POST with a key is retried", keyed),
    ] {
        println!("{story}");
        let response = client.clone().oneshot(request.body(String::new())?).await?;
        let report = Report::of(&response).ok_or("the server should have failed at first")?;
        for attempt in report.history() {
            let status = attempt.status().ok_or("the server should have answered")?;
            let wait = attempt
                .wait()
                .map(|wait| format!(", then a wait of {wait:.1?}"));
            println!(
                "  attempt {}: {status}{}",
                attempt.number(),
                wait.unwrap_or_default()
            );
        }
        println!("  {}", report.outcome());
    }
    println!("Payments applied: {:?}", shop.lock().unwrap().payments);
    Ok(())
}

#[derive(Default)]
struct Shop {
    visits: HashMap<String, u32>,
    keys: HashSet<http::HeaderValue>,
    payments: Vec<String>,
}

/// Fails the first request to each path. A payment is applied even so, as when a gateway loses the answer.
async fn serve(State(shop): State<Arc<Mutex<Shop>>>, request: Incoming) -> Response {
    let (mut shop, path) = (shop.lock().unwrap(), request.uri().path());
    let key = request.headers().get("idempotency-key");
    if path.starts_with("/pay") && key.is_none_or(|key| shop.keys.insert(key.clone())) {
        shop.payments.push(path.to_owned());
    }
    let visits = shop.visits.entry(path.to_owned()).or_default();
    *visits += 1;
    match (path, *visits) {
        ("/busy", 1) => (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "1")]).into_response(),
        (_, 1) => StatusCode::BAD_GATEWAY.into_response(),
        _ => StatusCode::OK.into_response(),
    }
}

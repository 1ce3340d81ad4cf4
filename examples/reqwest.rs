//! The layer with plain reqwest, with reqwest as a tower service, and with reqwest-middleware.
//!
//! ```sh
//! cargo run --features reqwest-middleware-0_5 --example reqwest
//! ```

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use http::StatusCode;
use reqwest::multipart::Form;
use tower::{BoxError, ServiceBuilder, ServiceExt};
use tower_safe_retry::reqwest_0_13::{RequestBuilderExt, configure};
use tower_safe_retry::{Idempotency, Report, SafeRetryLayer};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/search", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(every_other)).into_future());

    let builder = reqwest::Client::builder()
        .http2_keep_alive_interval(Duration::from_secs(5))
        .http2_keep_alive_timeout(Duration::from_secs(5));
    let reqwest = configure(builder.no_proxy()).build()?;

    let plain = reqwest.get(&url).with_retry(&SafeRetryLayer::default());
    show("plain reqwest, a GET", &plain.send().await?);

    let service = ServiceBuilder::new()
        .layer(SafeRetryLayer::default())
        .service(reqwest.clone());
    let upload = reqwest
        .put(&url)
        .multipart(Form::new().text("note", "a streamed part"))
        .build()?;
    show("tower, a multipart PUT", &service.oneshot(upload).await?);

    let client = reqwest_middleware::ClientBuilder::new(reqwest)
        .with(SafeRetryLayer::default())
        .build();
    let search = client
        .post(&url)
        .body("q=tower")
        .with_extension(Idempotency::Idempotent);
    show(
        "middleware, a POST declared idempotent",
        &search.send().await?,
    );
    show(
        "middleware, a plain POST",
        &client.post(&url).body("amount=10").send().await?,
    );
    Ok(())
}

fn show(story: &str, response: &reqwest::Response) {
    let report = Report::of(response).map(|report| (report.outcome(), report.attempts()));
    println!(
        "{story}: {} from {}, {report:?}",
        response.status(),
        response.url().path()
    );
}

async fn every_other(_body: axum::body::Bytes) -> StatusCode {
    static REQUESTS: AtomicU32 = AtomicU32::new(0);
    [StatusCode::SERVICE_UNAVAILABLE, StatusCode::OK]
        [REQUESTS.fetch_add(1, Ordering::Relaxed) as usize % 2]
}

//! A payment client against its own flaky ledger. `client.rs` and `retry.toml` are the part to copy.
//!
//! ```sh
//! cargo run --features serde,metrics-0_25 --example payments
//! ```

mod client;
mod ledger;

use std::time::Duration;

use metrics_exporter_prometheus::PrometheusBuilder;
use tower::BoxError;
use tower_safe_retry::Shutdown;

use self::client::{connect, pay};
use self::ledger::Region;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let spans = tracing_subscriber::fmt::format::FmtSpan::CLOSE;
    tracing_subscriber::fmt()
        .with_span_events(spans)
        .with_writer(std::io::stderr)
        .init();
    let metrics = PrometheusBuilder::new().install_recorder()?;

    let (mut primary, fallback) = (Region::start().await?, Region::start().await?);
    let config = include_str!("retry.toml")
        .replace("http://primary.example.test", &primary.origin)
        .replace("http://fallback.example.test", &fallback.origin);
    let shutdown = Shutdown::new();
    let payments = connect(&config, shutdown.clone())?;

    let mut paid = 0;
    for order in 0..20 {
        if order == 10 {
            println!("The primary region goes down");
            primary.server.shutdown().await;
        }
        paid += u32::from(pay(payments.clone(), order).await? == "paid");
    }
    let count = |region: &Region| region.books.lock().unwrap().paid.len();
    println!(
        "{paid} of 20 paid, in {} charges",
        count(&primary) + count(&fallback)
    );

    fallback.books.lock().unwrap().is_stuck = true;
    let before = count(&fallback);
    let waiting = tokio::spawn(pay(payments.clone(), 20));
    while count(&fallback) == before && !waiting.is_finished() {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    shutdown.begin();
    println!(
        "At the shutdown: {}; after it: {}",
        waiting.await??,
        pay(payments, 21).await?
    );

    for line in metrics
        .render()
        .lines()
        .filter(|line| line.starts_with("safe_retry_calls_total"))
    {
        println!("{line}");
    }
    Ok(())
}

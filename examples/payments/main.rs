//! A payment client against its own flaky ledger. All but this file and `ledger.rs` is for you to copy.
//!
//! ```sh
//! cargo run --features serde,metrics-0_25 --example payments
//! ```

mod client;
mod journal;
mod ledger;

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use metrics_exporter_prometheus::PrometheusBuilder;
use tower::BoxError;
use tower_safe_retry::{Policy, PolicyConfig, Shutdown};

use self::client::{Payments, connect, pay};
use self::journal::Journal;
use self::ledger::{Books, Replica};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let spans = tracing_subscriber::fmt::format::FmtSpan::CLOSE;
    tracing_subscriber::fmt()
        .with_span_events(spans)
        .with_writer(std::io::stderr)
        .init();
    let metrics = PrometheusBuilder::new().install_recorder()?;

    let books = Arc::<Mutex<Books>>::default();
    let charges = || books.lock().unwrap().charges.len();
    let mut first = Replica::start(books.clone()).await?;
    let second = Replica::start(books.clone()).await?;
    let config = include_str!("retry.toml")
        .replace("http://a.example.test", &first.origin)
        .replace("http://b.example.test", &second.origin);
    let (config, file) = (toml::from_str(&config)?, tempfile::NamedTempFile::new()?);
    let (payments, journal, shutdown) = start(&config, file.path())?;

    let mut paid = 0;
    for order in 0..20 {
        if order == 10 {
            println!("One replica goes down");
            first.server.shutdown().await;
        }
        paid += u32::from(pay(payments.clone(), &journal, order).await? == "paid");
    }
    println!("{paid} of 20 paid, in {} charges", charges());

    books.lock().unwrap().stuck = Some(shutdown);
    let at_shutdown = pay(payments.clone(), &journal, 20).await?;
    let after = pay(payments, &journal, 21).await?;
    println!("At the shutdown: {at_shutdown}; after it: {after}");

    println!("The client dies after it has sent order 22, which commits late, and starts again");
    journal.begin(22)?;
    books.lock().unwrap().committing = Some("/payments/22".into());
    books.lock().unwrap().stuck = None;
    let (payments, journal, _) = start(&config, file.path())?;
    for order in journal.unfinished() {
        println!(
            "Order {order}: {}",
            pay(payments.clone(), &journal, order).await?
        );
    }
    println!("{} charges in all", charges());

    for line in metrics.render().lines() {
        if line.starts_with("safe_retry_calls_total") {
            println!("{line}");
        }
    }
    Ok(())
}

/// What the client does when its process starts.
fn start(
    config: &PolicyConfig,
    journal: &Path,
) -> Result<(Payments, Arc<Journal>, Shutdown), BoxError> {
    let (journal, shutdown) = (Arc::new(Journal::open(journal)?), Shutdown::new());
    let policy = Policy::new().with_config(config).shutdown(shutdown.clone());
    // A lookup still goes out during a shutdown. It tries each replica, but the reconciling layer does the waiting.
    let for_lookups = Policy::new()
        .with_config(config)
        .metrics("lookups")
        .max_retry_after(Duration::ZERO);
    Ok((
        connect(policy, for_lookups, journal.clone()),
        journal,
        shutdown,
    ))
}

//! A reverse proxy over three replicas. One is killed under load, and no call fails. It serves
//! its metrics at `/metrics`, and with the feature `serde` its state at `/snapshot`.
//!
//! ```sh
//! cargo run --features axum-0_8,metrics-0_25,serde --example gateway
//! ```
//!
//! The calls are GETs and POSTs with a key. A POST without one fails if the replica dies while it
//! has the request, since no proxy can know whether it was applied.

mod gateway {
    #[allow(dead_code, reason = "the tests use the rest")]
    pub mod callers;
    pub mod proxy;
    #[allow(dead_code, reason = "the tests use the rest")]
    pub mod replica;
    #[cfg(test)]
    mod tests;
}
mod hop_headers;

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use metrics_exporter_prometheus::PrometheusBuilder;
use tower::BoxError;
use tower_safe_retry::{Endpoints, Policy};

use self::gateway::callers::{Kind, failed_calls};
use self::gateway::proxy;
use self::gateway::replica::{Ledger, Mode, Replica};

const CALLS: usize = 400;

/// Linux has all of 127.0.0.0/8 on loopback. Elsewhere, add these as aliases.
const PODS: [IpAddr; 3] = [
    IpAddr::V4(Ipv4Addr::new(127, 0, 0, 2)),
    IpAddr::V4(Ipv4Addr::new(127, 0, 0, 3)),
    IpAddr::V4(Ipv4Addr::new(127, 0, 0, 4)),
];

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let (ledger, mut replicas) = (Ledger::default(), Vec::new());
    let mut port = 0;
    for pod in PODS {
        replicas.push(Replica::start((pod, port).into(), ledger.clone()).await?);
        port = replicas[0].address.port();
    }
    // In a cluster, `Endpoints::resolve` asks its DNS.
    let lookup = |_| async { Ok::<_, BoxError>(PODS) };
    let endpoints = Endpoints::resolve_with(&format!("http://orders.shop.svc:{port}"), lookup)?;
    let policy = Policy::mesh().endpoints(endpoints).metrics("gateway");
    let metrics = PrometheusBuilder::new().install_recorder()?;
    let own = Router::new().route("/metrics", get(async move || metrics.render()));
    let gateway = proxy::start(policy, own).await?;

    let kill = async {
        tokio::time::sleep(Duration::from_millis(700)).await;
        replicas[0].set(Mode::Killed).await;
        println!("Killed {}", replicas[0].address);
    };
    // The second half starts after the kill, however slow the machine is.
    let calls = |numbers| failed_calls(gateway, numbers, &[Kind::Get, Kind::KeyedPost]);
    let (mut failed, ()) = tokio::join!(calls(0..CALLS / 2), kill);
    failed.extend(calls(CALLS / 2..CALLS).await);
    println!(
        "{CALLS} calls, {} failed, {} writes applied twice",
        failed.len(),
        ledger.applied_twice()
    );

    println!("{} writes applied", ledger.applied());

    let client = reqwest::Client::builder().no_proxy().build()?;
    let fetch = async |path| {
        client
            .get(format!("http://{gateway}{path}"))
            .send()
            .await?
            .text()
            .await
    };
    if cfg!(feature = "serde") {
        println!("{}", fetch("/snapshot").await?);
    }
    let page = fetch("/metrics").await?;
    let shown = ["safe_retry_calls_total", "safe_retry_endpoint_up"];
    for line in page
        .lines()
        .filter(|line| shown.iter().any(|name| line.starts_with(name)))
    {
        println!("{line}");
    }
    Ok(())
}

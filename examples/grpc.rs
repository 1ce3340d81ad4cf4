//! A generated tonic client over the layer, against a server that is unavailable two times in three.
//!
//! ```sh
//! cargo run --features tonic-0_14,grpc-config --example grpc
//! ```

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use tonic::service::InterceptorLayer;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Endpoint, Server};
use tonic::{Request, Status};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tower::{BoxError, ServiceBuilder};
use tower_safe_retry::grpc::ServiceConfig;
use tower_safe_retry::{Policy, Report, SafeRetryLayer};

const CONFIG: &str = r#"{"methodConfig": [{
    "name": [{"service": "grpc.health.v1.Health", "method": "Check"}],
    "timeout": "5s",
    "retryPolicy": {
        "maxAttempts": 4,
        "initialBackoff": "0.1s",
        "maxBackoff": "1s",
        "backoffMultiplier": 2,
        "retryableStatusCodes": ["UNAVAILABLE"]
    }
}]}"#;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse()?)?;
    let endpoint = Endpoint::from_shared(format!("http://{}", incoming.local_addr()?))?
        .http2_keep_alive_interval(Duration::from_secs(10))
        .keep_alive_timeout(Duration::from_secs(5));
    let (_reporter, health) = tonic_health::server::health_reporter();
    let server = Server::builder()
        .layer(InterceptorLayer::new(mostly_down))
        .add_service(health);
    tokio::spawn(server.serve_with_incoming(incoming));

    for (story, policy) in [
        (
            "With a service config",
            Policy::new().grpc(ServiceConfig::from_json(CONFIG)?),
        ),
        // UNAVAILABLE does not prove that nothing ran.
        ("Without one", Policy::new()),
    ] {
        let channel = ServiceBuilder::new()
            .layer(SafeRetryLayer::new(policy))
            .service(endpoint.connect_lazy());
        let answer = HealthClient::new(channel)
            .check(HealthCheckRequest::default())
            .await;
        let (text, report) = match &answer {
            Ok(response) => (
                format!("{:?}", response.get_ref().status()),
                Report::of(response),
            ),
            Err(status) => (
                format!("{:?} {:?}", status.code(), status.message()),
                Report::of(status),
            ),
        };
        println!(
            "{story}: {text}, {:?}",
            report.map(|report| (report.outcome(), report.attempts()))
        );
    }
    Ok(())
}

fn mostly_down(request: Request<()>) -> Result<Request<()>, Status> {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    match CALLS.fetch_add(1, Ordering::Relaxed) % 3 {
        2 => Ok(request),
        _ => Err(Status::unavailable("restarting")),
    }
}

//! A batch against rate limiters that we did not write, with no limit configured.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use http::StatusCode;
use tokio::process::Command;
use tower::ServiceExt;
use tower_safe_retry::{EventKind, Pacing, Policy, SafeRetry};

use crate::support::program::{Program, free_address};
use crate::support::server::{Protocol, client};
use crate::support::{drain, request};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/all/pacing");

/// Sends POSTs from 50 workers, which must all succeed. Returns the percentage of requests refused.
async fn refused_of(calls: u32, url: String, refusal: StatusCode) -> f64 {
    let requests = Arc::new(AtomicU32::new(0));
    let counted = requests.clone();
    let policy = Policy::new()
        .not_applied_statuses([refusal])
        .observer(move |event| {
            if let EventKind::AttemptStarted(_) = event.kind() {
                counted.fetch_add(1, Relaxed);
            }
        });
    let client = SafeRetry::new(client(Protocol::Http1), policy.pacing(Pacing::new()));
    let call = async |_| {
        let response = client
            .clone()
            .oneshot(request("POST", &url, ""))
            .await
            .unwrap();
        assert!(response.status().is_success(), "{response:?}");
        drain(response.into_body()).await;
    };
    stream::iter(0..calls).for_each_concurrent(50, call).await;
    let percentage = 100.0 - 100.0 * f64::from(calls) / f64::from(requests.load(Relaxed));
    println!("{url}: {percentage:.1}% refused");
    percentage
}

#[tokio::test]
#[ignore = "needs Node.js, with express and express-rate-limit in NODE_PATH"]
async fn express_rate_limit_refuses_at_most_one_in_a_hundred() {
    let (address, mut node) = (free_address(), Command::new("node"));
    node.arg(format!("{FOLDER}/express.js"))
        .arg(address.port().to_string());
    let _server = Program::start(&mut node, address).await;
    let batch = |path| {
        refused_of(
            900,
            format!("http://{address}/{path}"),
            StatusCode::TOO_MANY_REQUESTS,
        )
    };
    let refused = join_all(["legacy", "draft-6", "draft-7", "draft-8"].map(batch)).await;
    assert!(refused.iter().all(|percentage| *percentage <= 1.0));
}

#[tokio::test]
#[ignore = "needs Python with Flask-Limiter, named by FLASK_PYTHON"]
async fn flask_limiter_refuses_at_most_one_in_a_hundred() {
    let batch = async |strategy: &str| {
        let address = free_address();
        let mut python = Command::new(std::env::var_os("FLASK_PYTHON").unwrap_or("python3".into()));
        python.args([
            &format!("{FOLDER}/flask_limiter_app.py"),
            strategy,
            &address.port().to_string(),
        ]);
        let _server = Program::start(&mut python, address).await;
        refused_of(
            900,
            format!("http://{address}/"),
            StatusCode::TOO_MANY_REQUESTS,
        )
        .await
    };
    let refused = join_all(["fixed-window", "moving-window"].map(batch)).await;
    assert!(refused.iter().all(|percentage| *percentage <= 1.0));
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn nginx_which_says_nothing_refuses_at_most_one_in_ten() {
    let (folder, address) = (tempfile::tempdir().unwrap(), free_address());
    // `return` comes before the limit, so it is reached through `try_files`.
    let config = format!(
        "limit_req_zone $server_port zone=all:1m rate=150r/s; limit_req_log_level info;
         server {{ listen {address};
             location / {{ limit_req zone=all burst=20 nodelay; try_files /none @ok; }}
             location @ok {{ return 200; }} }}"
    );
    let _server = Program::nginx(folder.path(), &config, address).await;
    let refused = refused_of(
        3_000,
        format!("http://{address}/"),
        StatusCode::SERVICE_UNAVAILABLE,
    )
    .await;
    assert!(refused > 0.0 && refused <= 10.0);
}

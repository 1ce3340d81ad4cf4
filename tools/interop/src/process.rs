//! Servers that are other programs.

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::Path;
use std::time::Duration;

use tokio::process::{Child, Command};

pub fn free_address() -> String {
    TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .to_string()
}

/// A client that trusts any certificate, since the API server makes its own.
pub fn trusting_client() -> reqwest::Client {
    let builder = tower_safe_retry::reqwest_0_13::configure(reqwest::Client::builder());
    builder
        .no_proxy()
        .danger_accept_invalid_certs(true)
        .build()
        .unwrap()
}

/// Runs `line` in `folder` until the child is dropped, and waits until `probe` gets a success.
pub async fn start(folder: &Path, line: &str, probe: reqwest::RequestBuilder) -> Child {
    let mut words = line.split_whitespace();
    let program = words.next().unwrap();
    let log = folder.join(format!("{program}.log"));
    let output = File::create(&log).unwrap();
    let mut child = Command::new(program)
        .args(words)
        .current_dir(folder)
        .env("MINIO_UPDATE", "off")
        .stdout(output.try_clone().unwrap())
        .stderr(output)
        .kill_on_drop(true)
        .spawn()
        .unwrap_or_else(|error| panic!("{program}: {error}"));
    for _ in 0..600 {
        let answer = probe
            .try_clone()
            .unwrap()
            .timeout(Duration::from_secs(2))
            .send()
            .await;
        if answer.is_ok_and(|response| response.status().is_success()) {
            return child;
        }
        if child.try_wait().unwrap().is_some() {
            break;
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    panic!(
        "{program} did not start:\n{}",
        fs::read_to_string(log).unwrap()
    );
}

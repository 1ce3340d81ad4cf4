//! Our client beside grpcio's, against a grpcio server.

use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};
use tower_safe_retry::Policy;
use tower_safe_retry::grpc::ServiceConfig;

use super::fixture::*;
use crate::support::ms;

struct Python(Child, Lines<BufReader<ChildStdout>>);

impl Python {
    fn start() -> Self {
        let mut command =
            Command::new(std::env::var_os("GRPCIO_PYTHON").unwrap_or("python3".into()));
        command.arg(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/tests/all/grpc/peer.py"
        ));
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        Self(child, lines)
    }

    async fn line(&mut self) -> String {
        tokio::time::timeout(ms(60_000), self.1.next_line())
            .await
            .unwrap()
            .unwrap()
            .expect("a Python with grpcio")
    }

    async fn ask(&mut self, line: String) -> String {
        self.0
            .stdin
            .as_mut()
            .unwrap()
            .write_all((line.replace('\n', " ") + "\n").as_bytes())
            .await
            .unwrap();
        self.line().await
    }
}

#[tokio::test]
#[ignore = "needs Python with grpcio, named by GRPCIO_PYTHON"]
async fn both_clients_agree_on_the_code_the_attempts_and_their_numbers() {
    let plain = json(RETRY, "");
    let throttled = |tokens| {
        json(
            RETRY,
            &format!(r#", "retryThrottling": {{"maxTokens": {tokens}, "tokenRatio": 0.1}}"#),
        )
    };
    let scripts = [
        "ok",
        "14, ok",
        "14, 10, ok",
        "14, 14, 14, ok",
        "14",
        "5",
        "14, 5",
        "13, ok",
        "8, ok",
        "4, ok",
        "1, ok",
        "headers 14, ok",
        "14, headers 14, ok",
        "push=50 14, ok",
        "push=1 14",
        "push=-1 14, ok",
        "push=soon 14, ok",
        "14, push=-5 14, ok",
        "push=50 5, ok",
        "push=50 8, ok",
        "14, 14, 14, push=1 14, ok",
    ];
    let mut cases = scripts.map(|script| (plain.clone(), script, 20)).to_vec();
    cases.extend([
        (plain.clone(), "sleep=4000 ok", 2),
        (plain.clone(), "14, sleep=4000 ok", 2),
        // grpcio can end a config's timeout more than a second early, so this one is long.
        (
            json(&format!(r#"{RETRY}, "timeout": "6s""#), ""),
            "14, sleep=9000 ok",
            20,
        ),
        (plain.replace(": 4", ": 9"), "14", 20),
        (plain.replace(": 4", ": 2"), "10", 20),
        (plain.replace("test.Echo", "test.Other"), "14, ok", 20),
        (
            plain.replace(r#"{"service": "test.Echo"}"#, "{}"),
            "14, ok",
            20,
        ),
        (throttled(2), "14", 20),
        (throttled(4), "14", 20),
        (throttled(5), "14", 20),
    ]);

    let mut python = Python::start();
    let channel = channel(format!("http://127.0.0.1:{}", python.line().await));
    let mut run = async |number: usize, config: &str, script: &str, seconds: u64| {
        let mut request = within(ms(seconds * 1_000), hello());
        request
            .metadata_mut()
            .insert("x-name", format!("ours{number}").parse().unwrap());
        request
            .metadata_mut()
            .insert("x-script", script.parse().unwrap());
        let ours = say(
            Policy::new().grpc(ServiceConfig::from_json(config).unwrap()),
            channel.clone(),
            request,
        )
        .await;
        let theirs = python
            .ask(format!(
                "call theirs{number}\t{script}\t{seconds}\t{config}"
            ))
            .await;
        let ours = format!(
            "{}: {}",
            code(&ours) as i32,
            python.ask(format!("seen ours{number}")).await
        );
        (
            ours,
            format!(
                "{theirs}: {}",
                python.ask(format!("seen theirs{number}")).await
            ),
        )
    };
    for (number, (config, script, seconds)) in cases.iter().enumerate() {
        let (ours, theirs) = run(number, config, script, *seconds).await;
        println!("{script:30} {ours}");
        assert_eq!(ours, theirs, "{script} under {config}");
    }

    // The differences that the docs state.
    assert_eq!(
        run(100, &plain, "push=0 14", 2).await,
        ("14: - 1 2 3".into(), "4: -".into())
    );
    assert_eq!(
        run(101, &plain, "push=5000 14", 1).await,
        ("14: -".into(), "4: -".into())
    );
    let hedging = json(
        r#""hedgingPolicy": {"maxAttempts": 2, "nonFatalStatusCodes": [14], "hedgingDelay": "5s"}"#,
        "",
    );
    assert_eq!(
        run(102, &hedging, "14, ok", 20).await,
        ("0: - 1".into(), "14: -".into())
    );
}

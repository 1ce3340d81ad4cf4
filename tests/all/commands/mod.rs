//! The examples, run as programs.

mod batch;
mod fetch;
#[cfg(target_os = "linux")]
mod retry_command;
#[cfg(target_os = "linux")]
mod scripts;

use std::env::consts::EXE_EXTENSION;
use std::path::PathBuf;
use std::process::Stdio;

use tokio::process::Command;

use crate::support::ms;

struct Ran {
    status: i32,
    output: String,
    log: String,
}

/// The folder of the built examples.
fn examples() -> PathBuf {
    let tests = std::env::current_exe().unwrap();
    let folder = tests.ancestors().nth(2).unwrap().join("examples");
    let is_built = folder.join("fetch").with_extension(EXE_EXTENSION).exists();
    assert!(
        is_built,
        "`cargo test` builds the examples, but not with `--test`: run it without that"
    );
    folder
}

fn example(name: &str) -> Command {
    let mut command = Command::new(examples().join(name));
    command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true);
    command
}

async fn finish(child: tokio::process::Child) -> Ran {
    let ended = tokio::time::timeout(ms(120_000), child.wait_with_output())
        .await
        .unwrap()
        .unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Ran {
        status: ended.status.code().unwrap(),
        output: text(&ended.stdout),
        log: text(&ended.stderr),
    }
}

async fn run(command: &mut Command) -> Ran {
    finish(command.spawn().unwrap()).await
}

#[tokio::test]
async fn each_story_ends_as_it_says() {
    for (name, ending) in [
        (
            "quickstart",
            r#"Payments applied: ["/pay/plain", "/pay/keyed"]"#,
        ),
        (
            "proxy",
            "200 OK b\"stored 13 bytes\"\nPOST to an upstream that is down: 502",
        ),
        ("gateway", "400 calls, 0 failed, 0 writes applied twice"),
        (
            "gateway",
            r#"safe_retry_calls_total{client="gateway",outcome="success"} 400"#,
        ),
        (
            "gateway",
            r#""reason":"no connection can be made","state":"endpoint_ejected""#,
        ),
        (
            "reqwest",
            "Some((Success, 2))\nmiddleware, a plain POST: 503",
        ),
        (
            "grpc",
            "Serving, Some((Success, 3))\nWithout one: Unavailable",
        ),
    ] {
        let Ran {
            status,
            output,
            log,
        } = run(&mut example(name)).await;
        assert!(
            status == 0 && output.contains(ending),
            "{name}: {output}{log}"
        );
    }
}

#[tokio::test]
async fn the_payments_client_is_short_and_charges_each_order_once() {
    assert!(
        include_str!("../../../examples/payments/client.rs")
            .lines()
            .count()
            <= 60
    );
    let Ran {
        status,
        output,
        log,
    } = run(&mut example("payments")).await;
    for line in [
        "20 of 20 paid, in 20 charges",
        "At the shutdown: in doubt; after it: not sent",
        "Order 20: paid\nOrder 22: paid\n22 charges in all",
        r#"safe_retry_calls_total{client="payments",outcome="shutting_down"} 2"#,
    ] {
        assert!(status == 0 && output.contains(line), "{output}{log}");
    }
    assert!(
        log.contains("attempt{") && log.contains("status_code=401"),
        "{log}"
    );
}

#[tokio::test]
async fn a_short_simulation_finds_no_breach_and_repeats_exactly() {
    let simulate = async |options: &[&str]| run(example("torture").args(options)).await;
    let (first, again) = (
        simulate(&["--seeds=60"]).await,
        simulate(&["--seeds=60", "--threads=3"]).await,
    );
    assert!(
        first.status == 0 && first.output == again.output,
        "{}{}",
        first.output,
        first.log
    );
    for what in [
        "resumed: ",
        "lookups: ",
        "rejected tokens: ",
        "dropped: ",
        "late commits: ",
        "redirects: ",
        "unread: ",
        "unpolled: ",
        "side calls: ",
        "circuit_open: ",
        "shutting_down: ",
        "body_not_replayable: ",
    ] {
        assert!(first.output.contains(what), "{what}");
    }
}

#[tokio::test]
async fn the_simulation_catches_a_breach_of_each_promise() {
    for (sabotage, breach) in [
        ("duplicate", "AppliedTwice"),
        ("wrong-bytes", "AlteredRequest"),
        ("early", "EarlyRetry"),
        ("endless", "EndedLate"),
        ("endless", "TooManyAttempts"),
        ("false-report", "AppliedButDenied"),
    ] {
        let ran = run(example("torture").args(["--seeds=20", "--sabotage", sabotage])).await;
        assert!(
            ran.status == 1 && ran.output.contains(&format!("breach {breach}: ")),
            "{sabotage}: {}",
            ran.output
        );
    }
}

#[tokio::test]
async fn a_short_chaos_run_finds_no_breach() {
    let Ran {
        status,
        output,
        log,
    } = run(example("chaos").args(["--calls", "5000"])).await;
    assert!(
        status == 0
            && output.contains("outcome success")
            && output.contains("fault no token")
            && output.contains("gRPC calls")
            && output.contains("lookups")
            && output.contains("queued calls")
            && output.contains("story unread")
            && output.contains("fault 504, and the commit later")
            && output.contains("fault reset after the commit"),
        "{output}{log}"
    );
}

#[tokio::test]
async fn the_chaos_run_catches_a_policy_that_retries_everything() {
    let Ran { status, output, .. } =
        run(example("chaos").args(["--calls", "2000", "--retry-everything"])).await;
    assert!(
        status == 1 && output.contains("breach AppliedTwice: "),
        "{output}"
    );
}

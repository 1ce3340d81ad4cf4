//! Both commands among the redirections, pipes and signals of a shell script.

use std::future::ready;
use std::process::Stdio;

use futures_util::stream;
use http::Response;
use http_body::Frame;
use tokio::process::Command;

use super::{Ran, examples, run};
use crate::support::server::{respond, scripted, serve};
use crate::support::{blob, streamed};

/// Runs `script` in an empty folder, with the commands on the path and `url` as `$URL`.
async fn bash(script: &str, url: &str) -> Ran {
    let folder = tempfile::tempdir().unwrap();
    let path = format!(
        "{}:{}",
        examples().display(),
        std::env::var("PATH").unwrap()
    );
    // The test runner may itself have been started with signals ignored.
    run(Command::new("env")
        .args(["--default-signal", "bash", "-c", script])
        .envs([("PATH", &*path), ("URL", url)])
        .current_dir(&folder)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true))
    .await
}

async fn endless(content_type: &'static str) -> String {
    serve(move |_, _| {
        let data = blob(64 << 10, 1);
        let frames = stream::repeat_with(move || Ok(Frame::data(data.clone())));
        let response = Response::builder().header("content-type", content_type);
        ready(response.body(streamed(frames)).map_err(Into::into))
    })
    .await
}

#[tokio::test]
async fn the_time_limit_ends_a_body_that_never_does() {
    for content_type in ["text/plain", "application/x-ndjson"] {
        for output in [">/dev/null", "> >(exec sleep 20 >&- 2>&-)"] {
            let script = format!("timeout 15 fetch --attempts 1 --max-time 1 $URL {output}");
            let ran = bash(&script, &endless(content_type).await).await;
            assert!(
                ran.status == 75 && ran.log.contains("error=timeout"),
                "{script}: {}",
                ran.log
            );
        }
    }
}

#[tokio::test]
async fn a_slow_reader_gets_all_of_a_body_that_has_arrived() {
    let url = serve(|_, _| ready(respond(200, blob(1 << 20, 1)))).await;
    let ran = bash(
        "set -o pipefail; fetch --max-time 1 $URL | (sleep 1.5; wc -c)",
        &url,
    )
    .await;
    assert_eq!((ran.status, ran.output.trim()), (0, "1048576"));
}

#[tokio::test]
async fn a_file_that_is_open_as_a_stream_is_appended_to() {
    let url = scripted(&[200]).await.0;
    for (command, text) in [
        ("fetch -D /dev/stderr $URL 2>>log", "200 OK"),
        ("fetch -D /dev/fd/2 $URL 2>>log", "200 OK"),
        ("fetch -D log $URL 2>>log", "200 OK"),
        ("fetch -o /proc/self/fd/1 $URL >>log", "answer"),
        ("fetch -o /dev/fd/3 $URL 3>>log", "answer"),
        ("ln -s /dev/fd/3 link; fetch -o link $URL 3>>log", "answer"),
    ] {
        let ran = bash(
            &format!("echo old >log; {{ {command}; }} >/dev/null && cat log"),
            &url,
        )
        .await;
        assert!(
            ran.output.starts_with("old\n") && ran.output.contains(text),
            "{command}: {}",
            ran.output
        );
    }
    let ran = bash(
        "ln -s new link; fetch -o link $URL && test -L link && cat new",
        &url,
    )
    .await;
    assert_eq!(ran.output, "answer");
}

#[tokio::test]
async fn nothing_is_sent_if_the_answer_could_not_be_kept() {
    let (url, record) = scripted(&[200]).await;
    for (before, options) in [
        ("", &*format!("-o {}", "x".repeat(300))),
        ("", &format!("-o {}", "x".repeat(252))),
        ("", &format!("-D {}", "x".repeat(300))),
        ("", "-o new/."),
        ("", "-o /dev/fd/77"),
        ("mkdir x.failed", "-o x"),
        ("ln -s x x", "-o x"),
        ("ln -s missing/x x", "-o x"),
        ("", "-o x -D x"),
        ("", "-o x -D ./x.failed"),
        ("ln -s x y", "-o x -D y"),
        ("ln -s . here", "-o x -D here/x"),
    ] {
        let script = format!("{before}\nfetch -d x=1 {options} $URL; echo $?; ls -A | grep fetch");
        assert_eq!(bash(&script, &url).await.output, "2\n", "{options}");
    }
    assert!(record.all().is_empty());
}

#[tokio::test]
#[ignore = "takes over five seconds"]
async fn a_signal_ends_a_command_that_is_stuck_on_a_pipe() {
    let url = endless("application/x-ndjson").await;
    let full = "exec 3<>pipe; timeout 0.2 cat /dev/zero >&3";
    for (before, command) in [
        (full, "fetch -D head $URL >&3"),
        (full, "fetch -o pipe $URL"),
        (full, "fetch $URL 2>&3"),
        ("", "fetch -o out -D pipe $URL"),
        ("", "fetch -H @pipe $URL"),
        (full, "retry-command true 2>&3"),
    ] {
        let script = format!(
            "mkfifo pipe\n{before}\ntimeout --preserve-status -k 10 0.7 {command}; echo $?; ls -A"
        );
        assert_eq!(bash(&script, &url).await.output, "143\npipe\n", "{command}");
    }
}

#[tokio::test]
async fn a_signal_that_the_parent_ignores_stays_ignored() {
    let url = serve(|_, _| async {
        tokio::time::sleep(crate::support::ms(1_000)).await;
        respond(200, "done")
    });
    let url = url.await;
    for command in [
        "fetch $URL",
        "retry-command -- sh -c 'kill -HUP $$; sleep 1; printf done'",
    ] {
        let script = format!(
            "set -m; trap '' INT; nohup {command} & sleep 0.5; kill -HUP $!; kill -INT $!; wait $!"
        );
        let ran = bash(&script, &url).await;
        assert_eq!((ran.status, &*ran.output), (0, "done"), "{command}");
    }
}

#[tokio::test]
async fn retry_command_spares_what_it_did_not_start() {
    for (script, output) in [
        (
            "(exec retry-command echo logged > >(sleep 0.5; cat))",
            "logged\n",
        ),
        (
            "(sleep 0.5; echo helper) & exec retry-command true",
            "helper\n",
        ),
        // This orphan appears while the command runs.
        (
            "(sleep 0.2; (sleep 1; echo orphan) &) & exec retry-command sleep 0.5",
            "orphan\n",
        ),
        (
            "(sleep 1 & exec retry-command --attempts 1 -- sh -c 'exit 7'); echo $?",
            "7\n",
        ),
        // The command's own processes still end, or they would keep the output open.
        (
            "(sleep 1 & exec retry-command -- sh -c 'sleep 500 & wait') & sleep 0.5; kill $!; wait $!; echo $?",
            "143\n",
        ),
    ] {
        assert_eq!(bash(script, "").await.output, output, "{script}");
    }
}

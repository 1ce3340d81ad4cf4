//! `retry-command`.

use std::path::Path;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, BufReader};

use super::{example, finish, run};

fn shell(options: &str, script: &str) -> tokio::process::Command {
    let mut command = example("retry-command");
    command
        .args(["--base-delay", "0.001"])
        .args(options.split_whitespace())
        .args(["--", "sh", "-c", script]);
    command
}

/// Prints the ids of a child that ignores SIGTERM and of one that leaves the process group.
const SPAWNS: &str = "(trap '' TERM; exec sleep 100) & a=$!; setsid sleep 100 & echo $a $!";

fn are_gone(pids: &str) -> bool {
    pids.split_whitespace().count() == 2
        && pids
            .split_whitespace()
            .all(|pid| !Path::new("/proc").join(pid).exists())
}

#[tokio::test]
async fn it_retries_the_chosen_codes_and_exits_with_the_commands_own() {
    for (options, script, status, attempts) in [
        ("", "true", 0, 1),
        ("--attempts 3", "exit 7", 7, 3),
        ("", "exit 126", 126, 1),
        ("", "no-such-command", 127, 1),
        ("--retry-on 1,75", "exit 7", 7, 1),
        ("--retry-on 1,75", "exit 75", 75, 4),
        ("--attempts 2", "kill -9 $$", 137, 2),
        ("--attempts 2 --max-time 0.1", "sleep 100", 124, 2),
        ("--retry-max-time 0.1", "sleep 100", 124, 1),
    ] {
        let ran = run(&mut shell(options, script)).await;
        assert_eq!(
            (
                ran.status,
                ran.log
                    .lines()
                    .filter(|line| line.starts_with("time=2"))
                    .count()
            ),
            (status, attempts),
            "{script}"
        );
    }
    assert_eq!(
        run(example("retry-command").args(["--", "no-such-command"]))
            .await
            .status,
        127
    );
}

#[tokio::test]
async fn the_command_gets_no_input() {
    let mut child = shell("", "cat; echo done")
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    let _still_open = child.stdin.take();
    assert_eq!(finish(child).await.output, "done\n");
}

#[tokio::test]
async fn no_process_outlives_a_success_or_a_timeout_and_the_output_is_kept() {
    for (ending, status) in [("true", 0), ("wait", 124)] {
        let ran = run(&mut shell(
            "--attempts 1 --max-time 2",
            &format!("{SPAWNS}; {ending}"),
        ))
        .await;
        assert!(
            ran.status == status && are_gone(&ran.output),
            "{}",
            ran.output
        );
    }
}

#[tokio::test]
async fn no_process_outlives_an_interrupt() {
    let mut child = shell("", &format!("{SPAWNS}; wait")).spawn().unwrap();
    let pids = BufReader::new(child.stdout.take().unwrap())
        .lines()
        .next_line()
        .await
        .unwrap()
        .unwrap();
    kill_process(
        Pid::from_raw(child.id().unwrap() as i32).unwrap(),
        Signal::INT,
    )
    .unwrap();
    assert!(finish(child).await.status == 130 && are_gone(&pids));
}

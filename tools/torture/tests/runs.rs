//! Short runs of the program.

use std::process::Command;

/// Returns the exit status and the output.
fn run(options: &[&str]) -> (Option<i32>, String) {
    let ran = Command::new(env!("CARGO_BIN_EXE_torture"))
        .args(options)
        .output()
        .unwrap();
    eprint!("{}", String::from_utf8_lossy(&ran.stderr));
    (ran.status.code(), String::from_utf8(ran.stdout).unwrap())
}

#[test]
fn a_short_simulation_finds_no_breach_and_repeats_exactly() {
    let (status, output) = run(&["--seeds=200"]);
    assert_eq!(status, Some(0), "{output}");
    assert_eq!(run(&["--seeds=200", "--threads=3"]).1, output);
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
        assert!(output.contains(what), "{what}");
    }
}

#[test]
fn the_simulation_catches_a_breach_of_each_promise() {
    for (sabotage, breach) in [
        ("duplicate", "AppliedTwice"),
        ("wrong-bytes", "AlteredRequest"),
        ("early", "EarlyRetry"),
        ("endless", "EndedLate"),
        ("endless", "TooManyAttempts"),
        ("false-report", "AppliedButDenied"),
    ] {
        let (status, output) = run(&["--seeds=20", "--sabotage", sabotage]);
        let is_found = output.contains(&format!("breach {breach}: "));
        assert!(status == Some(1) && is_found, "{sabotage}: {output}");
    }
}

/// A resend after a lookup keeps the last endpoint's wait, and an attempt that a login has held keeps an
/// outer deadline.
#[test]
fn rare_worlds_have_no_breach() {
    for seed in ["--first=393", "--first=1232"] {
        let (status, output) = run(&[seed, "--seeds=1"]);
        assert_eq!(status, Some(0), "{output}");
    }
}

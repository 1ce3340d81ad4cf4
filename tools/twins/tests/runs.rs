//! A short search, and the shrinking of a finding.

use std::process::Command;

/// The seeds among the first 300 in which a check still fails. `docs/testing.md` has their kinds.
const OPEN: &[u64] = &[240, 276, 284];

fn twins(arguments: &[&str]) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_twins"))
        .args(arguments)
        .output()
        .unwrap();
    assert!(
        output.stderr.is_empty(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn a_short_search_finds_only_what_is_known() {
    let printed = twins(&["--seeds", "300", "--no-shrinking"]);
    let seed = |line| serde_json::from_str::<serde_json::Value>(line).ok()?["seed"].as_u64();
    assert_eq!(
        Vec::from_iter(printed.lines().filter_map(seed)),
        OPEN,
        "{printed}"
    );
}

#[test]
fn a_finding_shrinks_to_a_world_that_fails_again() {
    let printed = twins(&["--seeds", "1", "--first", &OPEN[0].to_string()]);
    let world = printed.lines().nth(1).unwrap();
    assert_eq!(twins(&["--no-shrinking", "--world", world]), printed);
}

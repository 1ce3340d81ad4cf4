//! Counts instructions with valgrind's callgrind. Unlike times, they do not vary with the machine.

use std::process::Command;

use super::shapes::Shape;

/// Two runs of these lengths differ only by calls, so the start of the program cancels out.
const CALLS: [usize; 2] = [500, 1_500];

/// Prints the instructions that ours and tower's stack add to one call of each shape.
pub fn print_table(shapes: impl Iterator<Item = Shape>) {
    println!("| Shape | Ours | tower, equal features | Ratio |\n|---|---|---|---|");
    for Shape { name, .. } in shapes.filter(|shape| shape.threads == 1) {
        let [bare, ours, tower] = [0, 1, 2].map(|column| of_one_call(name, column));
        let (ours, tower) = (ours - bare, tower - bare);
        println!("| {name} | {ours:.0} | {tower:.0} | {:.2} |", ours / tower);
    }
}

fn of_one_call(shape: &str, column: usize) -> f64 {
    let [short, long] = CALLS.map(|calls| of_run(shape, column, calls));
    (long - short) / (CALLS[1] - CALLS[0]) as f64
}

fn of_run(shape: &str, column: usize, calls: usize) -> f64 {
    let profile = tempfile::NamedTempFile::new().unwrap();
    let status = Command::new("valgrind")
        .args(["--tool=callgrind", "--quiet"])
        .arg(format!("--callgrind-out-file={}", profile.path().display()))
        .arg(std::env::current_exe().unwrap())
        .args([shape, "--only", &column.to_string()])
        .env("CALLS", calls.to_string())
        .status();
    assert!(status.expect("valgrind is not installed").success());
    let profile = std::fs::read_to_string(profile).unwrap();
    let total = profile
        .lines()
        .find_map(|line| line.strip_prefix("totals: "));
    total.unwrap().parse().unwrap()
}

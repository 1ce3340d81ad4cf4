//! Helpers for the unit tests.

use std::time::Duration;

use http::{HeaderMap, HeaderName};
use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngSeed, TestRunner};

pub(crate) const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub(crate) const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Reads `name: value` lines.
pub(crate) fn headers(lines: &str) -> HeaderMap {
    let field = |line: &str| {
        let (name, value) = line.split_once(':').unwrap();
        let value = value.strip_prefix(' ').unwrap_or(value);
        (name.parse::<HeaderName>().unwrap(), value.parse().unwrap())
    };
    lines.lines().map(field).collect()
}

/// Runs `test` on the same 256 generated inputs every time.
pub(crate) fn check<S: Strategy>(inputs: S, test: impl Fn(S::Value)) {
    let config = Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let case = |input| {
        test(input);
        Ok(())
    };
    TestRunner::new(config).run(&inputs, case).unwrap();
}

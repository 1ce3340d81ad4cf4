//! What the two commands share: the retry options, the log's form, and signals.

pub mod signals;

use std::fmt::Display;
use std::io::{self, Write};
use std::time::{Duration, SystemTime};

use tower_safe_retry::{Backoff, Jitter, Policy};

#[derive(clap::Args)]
pub struct Limits {
    /// The most attempts, the first included
    #[arg(long, value_name = "N", default_value = "4", value_parser = clap::value_parser!(u32).range(1..))]
    pub attempts: u32,

    /// The first backoff; it doubles, and up to one base delay of jitter is added
    #[arg(long, value_name = "SECONDS", default_value = "2", value_parser = seconds)]
    base_delay: Duration,

    /// The cap of the backoff, and the longest wait that a server may ask for
    #[arg(long, value_name = "SECONDS", default_value = "16", value_parser = seconds)]
    max_delay: Duration,

    /// The time for one attempt; 0 is no limit
    #[arg(long, value_name = "SECONDS", default_value = "15", value_parser = time_limit)]
    pub max_time: Duration,

    /// The time for all attempts and the waits between them; 0 is no limit
    #[arg(long, value_name = "SECONDS", default_value = "45", value_parser = time_limit)]
    pub retry_max_time: Duration,
}

impl Limits {
    /// One call needs no budget.
    pub fn policy(&self) -> Policy {
        let backoff = Backoff::exponential(self.base_delay, self.max_delay);
        Policy::new()
            .max_attempts(self.attempts)
            .backoff(backoff.jitter(Jitter::Added(self.base_delay)))
            .max_retry_after(self.max_delay)
            .attempt_timeout(self.max_time)
            .total_timeout(self.retry_max_time)
            .budget(None)
    }

    /// How an attempt's line starts.
    pub fn stamp(attempt: u32, of: u32) -> String {
        format!(
            "time={} attempt={attempt}/{of}",
            humantime::format_rfc3339_seconds(SystemTime::now())
        )
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let number = text
        .parse::<f64>()
        .ok()
        .filter(|number| number.is_finite() && *number >= 0.0);
    let number = number.ok_or("expected a number of seconds, such as 2 or 0.5")?;
    Ok(Duration::try_from_secs_f64(number).unwrap_or(Duration::MAX))
}

/// Zero is no limit, as it is for curl and timeout(1).
pub fn time_limit(text: &str) -> Result<Duration, &'static str> {
    seconds(text).map(|limit| {
        if limit.is_zero() {
            Duration::MAX
        } else {
            limit
        }
    })
}

/// Unlike `eprintln!`, this does not panic if standard error is closed.
pub fn log(line: impl Display) {
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

pub fn log_wait(wait: Duration) {
    log(format_args!(
        "result=retry_wait seconds={:.1}",
        wait.as_secs_f64()
    ));
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

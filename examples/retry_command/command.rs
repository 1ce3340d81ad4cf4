//! The options, the attempts and the exit status.

use std::ffi::OsString;
use std::sync::{Arc, Mutex};
use std::{fmt, io};

use tower_safe_retry::EventKind;

use super::job;
use crate::cli::{Limits, log, log_wait, or_dash};

const TIMED_OUT: u8 = 124;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

/// Runs a command until it succeeds. Use it only for commands that are safe to repeat.
///
/// The command gets no standard input, and whatever it starts ends with it. The exit status is its
/// own, or 124 if it timed out.
#[derive(clap::Parser)]
#[command(name = "retry-command")]
pub struct Options {
    #[command(flatten)]
    limits: Limits,

    /// The exit codes to retry, such as 1,75 [default: all but 126 and 127]
    #[arg(long, value_name = "CODES", value_delimiter = ',')]
    retry_on: Option<Vec<u8>>,

    #[arg(long, hide = true)]
    pub delegated: bool,

    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(Debug)]
struct Failed(u8);

impl fmt::Display for Failed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "exit status {}", self.0)
    }
}

impl std::error::Error for Failed {}

pub async fn run(options: Options) -> u8 {
    // The status of the latest attempt, which has none if it timed out.
    let latest = Arc::new(Mutex::new(None));
    let (seen, limit) = (latest.clone(), options.limits.attempts);
    let policy = options
        .limits
        .policy()
        .observer(move |event| match event.kind() {
            EventKind::AttemptEnded(attempt) => {
                let exit = *seen.lock().unwrap();
                log(format_args!(
                    "{} exit={} error={} elapsed={:.1}",
                    Limits::stamp(attempt.number(), limit),
                    or_dash(exit),
                    or_dash(exit.is_none().then_some("timeout")),
                    attempt.elapsed().as_secs_f64(),
                ));
            }
            EventKind::Waiting(wait) => log_wait(wait),
            EventKind::Finished(report) => log(format_args!(
                "result={} attempts={}",
                report.outcome(),
                report.attempts()
            )),
            _ => {}
        });

    let attempt = || async {
        *latest.lock().unwrap() = None;
        let status = job::run(&options.command)
            .await
            .unwrap_or_else(cannot_start);
        *latest.lock().unwrap() = Some(status);
        if status == 0 {
            Ok(())
        } else {
            Err(Failed(status))
        }
    };
    let is_transient = |Failed(status): &Failed| match &options.retry_on {
        Some(codes) => codes.contains(status),
        None => !matches!(*status, CANNOT_RUN | NOT_FOUND),
    };
    match policy.run(attempt, is_transient).await {
        Ok(_) => 0,
        Err(_) => latest.lock().unwrap().unwrap_or(TIMED_OUT),
    }
}

fn cannot_start(error: io::Error) -> u8 {
    log(format_args!(
        "retry-command: cannot run the command: {error}"
    ));
    if error.kind() == io::ErrorKind::NotFound {
        NOT_FOUND
    } else {
        CANNOT_RUN
    }
}

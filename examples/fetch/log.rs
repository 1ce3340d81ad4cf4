//! Standard error: `key=value` lines, and a progress bar on a terminal.
//!
//! The query, user info, headers, keys and bodies never appear here.

use std::fmt::Display;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::{HeaderValue, Response, StatusCode, Uri};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use tower_safe_retry::{ErrorKind, Event, EventKind, Outcome, Policy, Report};

use super::options::Options;
use crate::cli::{self, Limits, or_dash};

#[derive(Clone)]
pub struct Log(Arc<Shared>);

struct Shared {
    url: String,
    max_attempts: u32,
    shows_progress: bool,
    bar: ProgressBar,
    first_call: Mutex<Option<Report>>,
    last_head: Mutex<Option<Vec<u8>>>,
    attempts: Mutex<u64>,
    is_buffered: Mutex<bool>,
}

/// What the last line says.
pub struct Ending {
    pub outcome: Outcome,
    pub status: Option<StatusCode>,
    pub error: Option<ErrorKind>,
    pub retry_after: Option<Duration>,
    pub may_have_applied: bool,
    pub key: Option<HeaderValue>,
    /// The time that the last attempt has had so far.
    pub elapsed: Duration,
    /// The body broke where no layer could see it.
    pub is_cut: bool,
}

impl Log {
    pub fn new(uri: &Uri, options: &Options) -> Self {
        Self(Arc::new(Shared {
            url: format!(
                "{}://{}{}",
                or_dash(uri.scheme()),
                or_dash(uri.authority()),
                uri.path()
            ),
            max_attempts: options.limits.attempts,
            shows_progress: options.resume,
            bar: ProgressBar::hidden(),
            first_call: Mutex::default(),
            last_head: Mutex::default(),
            attempts: Mutex::default(),
            is_buffered: Mutex::default(),
        }))
    }

    pub fn watch_calls(&self, policy: Policy) -> Policy {
        let log = self.clone();
        let policy = policy.add_classifier(move |result| {
            *log.0.is_buffered.lock().unwrap() = result.body().is_some();
            None
        });
        let log = self.clone();
        policy.observer(move |event| match event.kind() {
            EventKind::AttemptStarted(_) => *log.0.attempts.lock().unwrap() += 1,
            EventKind::Finished(report) => {
                log.0
                    .first_call
                    .lock()
                    .unwrap()
                    .get_or_insert_with(|| report.clone());
            }
            _ => log.step(event),
        })
    }

    pub fn watch_breaks(&self, policy: Policy) -> Policy {
        let log = self.clone();
        policy.observer(move |event| log.step(event))
    }

    pub fn note_head<B>(&self, response: Response<B>) -> Response<B> {
        let mut head = format!("{:?} {}\r\n", response.version(), response.status()).into_bytes();
        for (name, value) in response.headers() {
            head.extend([name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
        }
        head.extend(b"\r\n");
        *self.0.last_head.lock().unwrap() = Some(head);
        response
    }

    /// Whether all of the last response's body is in memory.
    pub fn is_buffered(&self) -> bool {
        *self.0.is_buffered.lock().unwrap()
    }

    pub fn last_head(&self) -> Option<Vec<u8>> {
        self.0.last_head.lock().unwrap().take()
    }

    /// How the call ended, up to its response head.
    pub fn ending(&self) -> Ending {
        let report = self.0.first_call.lock().unwrap().clone();
        let report = report.as_ref();
        let last = report
            .and_then(|report| report.history().last())
            .cloned()
            .unwrap_or_default();
        Ending {
            outcome: report.map_or(Outcome::PermanentFailure, Report::outcome),
            status: last.status(),
            error: last.error(),
            retry_after: report.and_then(Report::retry_after),
            may_have_applied: report.is_some_and(Report::may_have_applied),
            key: report.and_then(Report::idempotency_key).cloned(),
            elapsed: last.elapsed(),
            is_cut: false,
        }
    }

    /// indicatif draws nothing unless standard error is a terminal.
    pub fn begin_download(&self, length: Option<u64>) {
        let template = match length {
            Some(_) => "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}",
            None => "{spinner} {bytes} {bytes_per_sec}",
        };
        if let (true, Ok(style)) = (
            self.0.shows_progress,
            ProgressStyle::with_template(template),
        ) {
            self.0.bar.set_style(style);
            self.0.bar.set_length(length.unwrap_or_default());
            self.0.bar.set_draw_target(ProgressDrawTarget::stderr());
        }
    }

    pub fn advance(&self, bytes: usize) {
        self.0.bar.inc(bytes as u64);
    }

    pub fn line(&self, line: impl Display) {
        self.0.bar.suspend(|| cli::log(line));
    }

    pub fn result(&self, ending: &Ending) {
        self.0.bar.finish_and_clear();
        let whole_seconds = |wait: Duration| wait.as_nanos().div_ceil(1_000_000_000);
        cli::log(format_args!(
            "result={} attempts={} {} retry_after={} may_have_applied={}",
            ending.outcome,
            self.0.attempts.lock().unwrap(),
            answer(ending.status, ending.error),
            or_dash(ending.retry_after.map(whole_seconds)),
            ending.may_have_applied,
        ));
    }

    fn step(&self, event: &Event<'_>) {
        match event.kind() {
            EventKind::AttemptEnded(attempt) => self.line(format_args!(
                "{} url={} {} elapsed={:.1}",
                Limits::stamp(attempt.number(), self.0.max_attempts),
                self.0.url,
                answer(attempt.status(), attempt.error()),
                attempt.elapsed().as_secs_f64(),
            )),
            EventKind::Waiting(wait) => self.0.bar.suspend(|| cli::log_wait(wait)),
            _ => {}
        }
    }
}

fn answer(status: Option<StatusCode>, error: Option<ErrorKind>) -> String {
    format!(
        "http={} error={}",
        or_dash(status.map(|status| status.as_u16())),
        or_dash(error)
    )
}

//! Tells what happens in a call: to the observer, to `tracing`, and in the report.

use std::time::Duration;

use http::HeaderValue;
use tracing::Level;

use crate::policy::Settings;
use crate::types::{AttemptRecord, Event, EventKind, Outcome, Report, RequestLabels};

const MAX_HISTORY: usize = 32;

pub(super) struct Recorder {
    pub(super) target: RequestLabels,
    pub(super) report: Report,
}

/// An event about the last attempt. The names are OpenTelemetry's, where it has one.
macro_rules! trace {
    ($level:expr, $target:expr, $last:expr, $($more:tt)+) => {
        tracing::event!(
            target: "tower_safe_retry",
            $level,
            http.request.method = $target.method().map(http::Method::as_str),
            server.address = Some($target.host_and_port().0).filter(|host| !host.is_empty()),
            server.port = $target.host_and_port().1,
            url.path = Some($target.path()).filter(|path| !path.is_empty()),
            http.response.status_code = $last.and_then(|last| last.status).map(|status| status.as_u16()),
            rpc.grpc.status_code = $last.and_then(|last| last.grpc_code),
            "error.type" = $last.and_then(|last| last.error).map(|kind| kind.as_str()),
            $($more)+
        )
    };
}

impl Recorder {
    pub(super) fn new(target: RequestLabels, key: Option<HeaderValue>) -> Self {
        Self {
            target,
            report: Report {
                key,
                ..Report::unstarted(Outcome::Success)
            },
        }
    }

    pub(super) fn started(&self, settings: &Settings, number: u32) {
        self.tell(settings, EventKind::AttemptStarted(number));
    }

    /// Where a retry layer `beneath` has made attempts of its own, the report lists those.
    pub(super) fn ended(
        &mut self,
        settings: &Settings,
        record: AttemptRecord,
        unsent: bool,
        beneath: Option<Box<Report>>,
    ) {
        self.tell(settings, EventKind::AttemptEnded(&record));
        let report = &mut self.report;
        report.may_have_applied |= !unsent;
        report.attempts = report
            .attempts
            .saturating_add(beneath.as_ref().map_or(1, |inner| inner.attempts));
        match beneath {
            Some(inner) => {
                report.history.extend(inner.history);
                report.key = report.key.take().or(inner.key);
            }
            None => report.history.push(record),
        }
        report
            .history
            .drain(..report.history.len().saturating_sub(MAX_HISTORY));
    }

    /// A gRPC call that was refused unseen stays in the history, but is not counted.
    pub(super) fn uncount(&mut self) {
        self.report.attempts = self.report.attempts.saturating_sub(1);
    }

    pub(super) fn retrying(&mut self, settings: &Settings, resend_count: u32, wait: Duration) {
        let wait_ms = u64::try_from(wait.as_millis()).unwrap_or(u64::MAX);
        trace!(
            Level::INFO,
            self.target,
            self.report.last_result(),
            http.request.resend_count = resend_count,
            wait_ms,
            "retrying"
        );
        self.waiting(settings, wait);
    }

    pub(super) fn waiting(&mut self, settings: &Settings, wait: Duration) {
        if let Some(last) = self.report.history.last_mut() {
            last.wait = Some(wait.saturating_add(last.wait.unwrap_or_default()));
        }
        self.tell(settings, EventKind::Waiting(wait));
    }

    pub(super) fn finished(
        mut self,
        settings: &Settings,
        outcome: Outcome,
        retry_after: Option<Duration>,
        elapsed: Duration,
    ) -> Report {
        let report = &mut self.report;
        (report.outcome, report.retry_after, report.elapsed) = (outcome, retry_after, elapsed);
        macro_rules! gave_up {
            ($level:expr) => {
                trace!(
                    $level,
                    self.target,
                    report.last_result(),
                    http.request.resend_count = report.attempts.saturating_sub(1),
                    outcome = outcome.as_str(),
                    may_have_applied = report.may_have_applied,
                    "giving up"
                )
            };
        }
        match outcome {
            Outcome::Success => {}
            // A 404 is everyday traffic, and the caller's business.
            Outcome::PermanentFailure if report.attempts == 1 => gave_up!(Level::DEBUG),
            _ => gave_up!(Level::WARN),
        }
        self.tell(settings, EventKind::Finished(&self.report));
        self.report
    }

    fn tell(&self, settings: &Settings, kind: EventKind<'_>) {
        if let Some(observer) = &settings.observer {
            observer(&Event {
                kind,
                target: &self.target,
                key: self.report.key.as_ref(),
            });
        }
    }
}

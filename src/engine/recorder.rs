//! Tells the observer, `tracing` and the report what happens in a call.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderValue;
use tracing::Level;

use super::{AttemptInfo, Classification};
use crate::message::SavedHead;
use crate::policy::Rules;
use crate::time::Instant;
use crate::types::{AttemptRecord, Event, EventKind, Origin, Outcome, Report, RequestLabels};

const MAX_HISTORY: usize = 32;

/// The log of one call. The engine only writes to it: no decision depends on what it holds.
pub(super) struct Recorder {
    labels: RequestLabels,
    key: Option<HeaderValue>,
    /// Those of an inner retry layer included.
    attempts: u32,
    history: Vec<AttemptRecord>,
    pub(super) reports_starts: bool,
}

/// Logs an event about the `$last` attempt. The names are OpenTelemetry's, where it has one.
macro_rules! trace {
    ($level:expr, $event:expr, $last:expr, $($more:tt)+) => {
        tracing::event!(
            target: "tower_safe_retry",
            $level,
            http.request.method = $event.method().map(http::Method::as_str),
            server.address = Some($event.host_and_port().0).filter(|host| !host.is_empty()),
            server.port = $event.host_and_port().1,
            url.path = Some($event.path()).filter(|path| !path.is_empty()),
            http.response.status_code = $last.and_then(|last| last.status).map(|status| status.as_u16()),
            rpc.grpc.status_code = $last.and_then(|last| last.grpc_code),
            "error.type" = $last.and_then(|last| last.error).map(|kind| kind.as_str()),
            $($more)+
        )
    };
}

impl Recorder {
    #[cold]
    pub(super) fn new(head: &SavedHead, rules: &Rules) -> Box<Self> {
        Box::new(Self {
            labels: head.labels(),
            key: head.idempotency_key(rules.idempotency()),
            attempts: 0,
            history: Vec::new(),
            reports_starts: true,
        })
    }

    pub(super) fn attempt_started(&self, rules: &Rules, attempt: &AttemptInfo) {
        if self.reports_starts {
            rules.notify(&self.event(
                EventKind::AttemptStarted(attempt.number),
                attempt.permit.origin(),
            ));
        }
    }

    /// Where an inner retry layer has made attempts of its own, the report lists those.
    pub(super) fn attempt_ended(
        &mut self,
        rules: &Rules,
        attempt: &AttemptInfo,
        result: Classification,
        now: Instant,
    ) {
        let record = AttemptRecord {
            number: attempt.number,
            endpoint: attempt.permit.origin().cloned(),
            status: result.status,
            grpc_code: result.grpc_code,
            error: result.error,
            elapsed: now - attempt.started,
            wait: None,
        };
        rules.notify(&self.event(EventKind::AttemptEnded(&record), record.endpoint.as_ref()));
        let count = result
            .inner
            .as_ref()
            .map_or(1, |inner| inner.attempts.max(result.is_inner_cut.into()));
        self.attempts = self.attempts.saturating_add(count);
        match result.inner {
            Some(inner) => {
                self.history.extend(inner.history);
                self.history.extend(result.is_inner_cut.then_some(record));
                self.key = self.key.take().or(inner.key);
            }
            None => self.history.push(record),
        }
        self.history
            .drain(..self.history.len().saturating_sub(MAX_HISTORY));
    }

    /// An attempt that is retried transparently stays in the history, but is not counted.
    pub(super) fn uncount_attempt(&mut self) {
        self.attempts = self.attempts.saturating_sub(1);
    }

    pub(super) fn forget_attempts(&mut self) {
        self.attempts = 0;
        self.history.clear();
    }

    pub(super) fn retrying(&mut self, rules: &Rules, resend_count: u32, wait: Duration) {
        let wait_ms = u64::try_from(wait.as_millis()).unwrap_or(u64::MAX);
        let last = AttemptRecord::last_result(&self.history);
        trace!(
            Level::INFO,
            self.event_after(EventKind::Waiting(wait), last),
            last,
            http.request.resend_count = resend_count,
            wait_ms,
            "retrying"
        );
        self.waiting(rules, wait);
    }

    pub(super) fn waiting(&mut self, rules: &Rules, wait: Duration) {
        if let Some(last) = self.history.last_mut() {
            last.wait = Some(wait.saturating_add(last.wait.unwrap_or_default()));
        }
        rules.notify(&self.event_after(
            EventKind::Waiting(wait),
            AttemptRecord::last_result(&self.history),
        ));
    }

    /// The report so far, with the attempts that are still `running`.
    pub(super) fn so_far(&self, running: u32, summary: Report) -> Report {
        Report {
            attempts: self.attempts.saturating_add(running),
            history: self.history.clone(),
            key: self.key.clone(),
            ..summary
        }
    }

    pub(super) fn grpc_status(&self, rules: &Rules, code: u8) {
        rules.notify(&self.event(EventKind::GrpcStatus(code), None));
    }

    /// Adds the attempts and the key to `summary`, which has the rest.
    pub(super) fn finished(&mut self, rules: &Rules, summary: Report) -> Report {
        let report = Report {
            attempts: self.attempts,
            history: mem::take(&mut self.history),
            key: self.key.clone(),
            ..summary
        };
        let event = self.event_after(EventKind::Finished(&report), report.last_result());
        macro_rules! gave_up {
            ($level:expr) => {
                trace!(
                    $level,
                    event,
                    report.last_result(),
                    http.request.resend_count = report.attempts.saturating_sub(1),
                    outcome = report.outcome.as_str(),
                    may_have_applied = report.may_have_applied,
                    "giving up"
                )
            };
        }
        match report.outcome {
            Outcome::Success => {}
            // A 404 is everyday traffic, and the caller's business.
            Outcome::PermanentFailure if report.attempts == 1 => gave_up!(Level::DEBUG),
            _ => gave_up!(Level::WARN),
        }
        rules.notify(&event);
        report
    }

    fn event_after<'a>(
        &'a self,
        kind: EventKind<'a>,
        last: Option<&'a AttemptRecord>,
    ) -> Event<'a> {
        self.event(kind, last.and_then(|last| last.endpoint.as_ref()))
    }

    fn event<'a>(&'a self, kind: EventKind<'a>, endpoint: Option<&'a Arc<Origin>>) -> Event<'a> {
        Event {
            kind,
            labels: &self.labels,
            endpoint: endpoint.map(Arc::as_ref),
            key: self.key.as_ref(),
        }
    }
}

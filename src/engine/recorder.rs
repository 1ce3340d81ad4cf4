//! Tells the observers, the telemetry and the report what happens in a call.

use std::sync::Arc;
use std::time::Duration;
use std::{mem, thread};

use http::HeaderValue;
use smallvec::SmallVec;
use tracing::Span;

use super::{AttemptInfo, Classification};
use crate::message::SavedHead;
use crate::policy::Rules;
#[cfg(feature = "metrics-0_25")]
use crate::telemetry::CallMetrics;
use crate::telemetry::{end_span, log_giving_up, log_retry, start_span};
use crate::time::Instant;
use crate::types::{
    AttemptRecord, CallId, Class, Event, EventKind, History, Origin, Outcome, Report,
};

const MAX_HISTORY: usize = 32;

/// The log of one call. The engine only writes to it: no decision depends on what it holds.
pub(super) struct Recorder {
    id: CallId,
    key: Option<HeaderValue>,
    /// Those of an inner retry layer included.
    attempts: u32,
    history: History,
    /// The attempts whose start was reported and whose end was not.
    open: SmallVec<[OpenAttempt; 1]>,
    /// False once the call has ended, and for a download, which reports only its breaks.
    pub(super) is_open: bool,
    #[cfg(feature = "metrics-0_25")]
    pub(super) metrics: Option<Box<CallMetrics>>,
}

/// The call that is recorded.
#[derive(Clone, Copy)]
pub(super) struct Subject<'a> {
    pub(super) rules: &'a Rules,
    pub(super) head: &'a SavedHead,
}

struct OpenAttempt {
    number: u32,
    is_hedge: bool,
    started: Instant,
    endpoint: Option<Arc<Origin>>,
    /// Boxed, since it is large and rare.
    span: Option<Box<Span>>,
}

impl Recorder {
    pub(super) fn new(call: Subject<'_>) -> Box<Self> {
        Box::new(Self {
            id: call
                .head
                .call_id()
                .unwrap_or_else(|| CallId(rand::random())),
            key: call.head.idempotency_key(call.rules.idempotency()),
            attempts: 0,
            history: History::new(),
            open: SmallVec::new(),
            is_open: true,
            #[cfg(feature = "metrics-0_25")]
            metrics: None,
        })
    }

    pub(super) fn id(&self) -> CallId {
        self.id
    }

    pub(super) fn attempt_started(
        &mut self,
        call: Subject<'_>,
        attempt: &AttemptInfo,
        rpc_system: Option<&'static str>,
    ) {
        if !self.is_open {
            return;
        }
        let (kind, endpoint) = (
            EventKind::AttemptStarted(attempt.number),
            attempt.permit.origin(),
        );
        let span = || {
            start_span(
                &self.event(call, kind, endpoint, attempt.is_hedge),
                attempt.number,
                rpc_system,
            )
        };
        let open = OpenAttempt {
            number: attempt.number,
            is_hedge: attempt.is_hedge,
            started: attempt.started,
            endpoint: endpoint.cloned(),
            span: call.rules.telemetry().has_spans.then(|| Box::new(span())),
        };
        self.open.push(open);
        self.notify(call, kind, endpoint, attempt.is_hedge);
    }

    /// The span of a running attempt.
    pub(super) fn span(&self, number: u32) -> Option<&Span> {
        let mut open = self.open.iter();
        open.find(|open| open.number == number)?.span.as_deref()
    }

    /// Where an inner retry layer has made attempts of its own, the report lists those.
    pub(super) fn attempt_ended(
        &mut self,
        call: Subject<'_>,
        attempt: &AttemptInfo,
        mut result: Classification,
        now: Instant,
    ) {
        let record = AttemptRecord {
            number: attempt.number,
            is_hedge: attempt.is_hedge,
            endpoint: attempt.permit.origin().cloned(),
            status: result.status,
            grpc_code: result.grpc_code,
            error: result.error,
            elapsed: now - attempt.started,
            wait: None,
        };
        if let Some(span) = self.close(attempt.number).and_then(|open| open.span) {
            end_span(*span, &record, result.class != Class::Success);
        }
        self.notify_end(call, &record);

        let count = result
            .inner
            .as_ref()
            .map_or(1, |inner| inner.attempts.max(result.is_inner_cut.into()));
        self.attempts = self.attempts.saturating_add(count);
        match result.inner.take() {
            Some(inner) => {
                self.history.extend(inner.history);
                self.history.extend(result.is_inner_cut.then_some(record));
                self.key = self.key.take().or(inner.key);
            }
            None => self.history.push(record),
        }
        if self.history.len() > MAX_HISTORY {
            self.history.drain(..self.history.len() - MAX_HISTORY);
        }
    }

    /// An attempt that is retried transparently stays in the history, but is not counted.
    pub(super) fn uncount_attempt(&mut self) {
        self.attempts = self.attempts.saturating_sub(1);
    }

    pub(super) fn forget_attempts(&mut self) {
        self.attempts = 0;
        self.history.clear();
    }

    pub(super) fn retrying(&mut self, call: Subject<'_>, resend_count: u32, wait: Duration) {
        let last = AttemptRecord::last_result(&self.history);
        let event = self.event(call, EventKind::Waiting(wait), endpoint_of(last), false);
        log_retry(&event, last, resend_count, wait);
        self.waiting(call, wait);
    }

    /// Records a wait that a pause or the breaker has put before an attempt.
    pub(super) fn held(&mut self, call: Subject<'_>, wait: Duration) {
        #[cfg(feature = "metrics-0_25")]
        if let Some(metrics) = &mut self.metrics {
            metrics.hold();
        }
        self.waiting(call, wait);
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

    pub(super) fn grpc_status(&mut self, call: Subject<'_>, code: u8) {
        self.notify(call, EventKind::GrpcStatus(code), None, false);
    }

    /// Adds the attempts and the key to `report`, which has the rest.
    pub(super) fn finished(&mut self, call: Subject<'_>, report: &mut Report) {
        mem::swap(&mut report.history, &mut self.history);
        (report.attempts, report.key) = (self.attempts, self.key.clone());
        let (kind, endpoint) = (
            EventKind::Finished(report),
            endpoint_of(report.last_result()),
        );
        if report.outcome != Outcome::Success {
            log_giving_up(&self.event(call, kind, endpoint, false), report);
        }
        self.is_open = false;
        self.notify(call, kind, endpoint, false);
        #[cfg(feature = "metrics-0_25")]
        drop(self.metrics.take());
    }

    /// Reports the end of a call that has not finished, and of its attempts.
    pub(super) fn dropped(&mut self, call: Subject<'_>) {
        // The panic may be an observer's, and a second one would abort the process.
        if thread::panicking() {
            return;
        }
        while let Some(open) = self.open.pop() {
            let record = AttemptRecord {
                number: open.number,
                is_hedge: open.is_hedge,
                endpoint: open.endpoint,
                elapsed: open.started.elapsed(),
                ..AttemptRecord::default()
            };
            self.notify_end(call, &record);
        }
        self.notify(call, EventKind::Dropped, None, false);
    }

    fn waiting(&mut self, call: Subject<'_>, wait: Duration) {
        if let Some(last) = self.history.last_mut() {
            last.wait = Some(wait.saturating_add(last.wait.unwrap_or_default()));
        }
        let endpoint = endpoint_of(AttemptRecord::last_result(&self.history)).cloned();
        self.notify(call, EventKind::Waiting(wait), endpoint.as_ref(), false);
    }

    fn close(&mut self, number: u32) -> Option<OpenAttempt> {
        let index = self.open.iter().position(|open| open.number == number)?;
        Some(self.open.swap_remove(index))
    }

    fn notify_end(&mut self, call: Subject<'_>, record: &AttemptRecord) {
        self.notify(
            call,
            EventKind::AttemptEnded(record),
            record.endpoint.as_ref(),
            record.is_hedge,
        );
    }

    fn notify(
        &mut self,
        call: Subject<'_>,
        kind: EventKind<'_>,
        endpoint: Option<&Arc<Origin>>,
        is_hedge: bool,
    ) {
        #[cfg(feature = "metrics-0_25")]
        if let Some(mut metrics) = self.metrics.take() {
            metrics.record(
                &self.event(call, kind, endpoint, is_hedge),
                call.rules.limits(),
            );
            self.metrics = Some(metrics);
        }
        call.rules
            .notify(&self.event(call, kind, endpoint, is_hedge));
    }

    fn event<'a>(
        &'a self,
        call: Subject<'a>,
        kind: EventKind<'a>,
        endpoint: Option<&'a Arc<Origin>>,
        is_hedge: bool,
    ) -> Event<'a> {
        let mut labels = call.head.labels();
        if call.rules.telemetry().hides_paths {
            labels.rest = &[];
        }
        Event {
            kind,
            call_id: self.id.0,
            is_hedge,
            labels,
            endpoint: endpoint.map(Arc::as_ref),
            key: self.key.as_ref(),
        }
    }
}

fn endpoint_of(attempt: Option<&AttemptRecord>) -> Option<&Arc<Origin>> {
    attempt?.endpoint.as_ref()
}

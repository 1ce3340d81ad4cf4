//! Tells the observers and the telemetry what happens in a call. No decision depends on it.

use std::sync::Arc;
use std::time::Duration;
use std::{mem, thread};

use http::HeaderValue;

use super::Subject;
use super::attempt::RunningAttempt;
use super::tally::Tally;
#[cfg(feature = "metrics-0_25")]
use crate::telemetry::CallMetrics;
use crate::telemetry::{end_span, log_giving_up, log_retry, start_span};
use crate::time::Instant;
use crate::types::{AttemptRecord, CallId, Event, EventKind, Origin, Outcome, Report};

pub(super) struct Recorder {
    /// Absent if only the log listens.
    observed: Option<Box<Observed>>,
    /// False once the call has ended, and for a download, which reports only its breaks.
    pub(super) is_open: bool,
    /// Whether a wait has been reported since the last attempt started.
    is_waiting: bool,
}

struct Observed {
    id: CallId,
    key: Option<HeaderValue>,
    #[cfg(feature = "metrics-0_25")]
    metrics: Option<CallMetrics>,
}

impl Recorder {
    pub(super) fn new(subject: &Subject) -> Self {
        let Subject { rules, head, .. } = subject;
        let observed = || Observed {
            id: head
                .extension()
                .copied()
                .unwrap_or_else(|| CallId(rand::random())),
            key: head.idempotency_key(rules.idempotency()),
            #[cfg(feature = "metrics-0_25")]
            metrics: (rules.telemetry().metrics.clone())
                .map(|metrics| CallMetrics::new(metrics, subject.scope)),
        };
        Self {
            observed: rules.is_observed().then(|| Box::new(observed())),
            is_open: true,
            is_waiting: false,
        }
    }

    /// `None` if nobody observes the call.
    pub(super) fn id(&self) -> Option<CallId> {
        Some(self.observed.as_ref()?.id)
    }

    pub(super) fn attempt_started(&mut self, subject: &Subject, attempt: &mut RunningAttempt) {
        self.is_waiting = false;
        if !self.is_open {
            return;
        }
        let (kind, endpoint) = (
            EventKind::AttemptStarted(attempt.number),
            attempt.permit.origin(),
        );
        if subject.rules.telemetry().has_spans {
            let event = event(subject, kind, endpoint, attempt.is_hedge);
            let span = start_span(&event, attempt.number, subject.protocol.rpc_system());
            attempt.span = Some(Box::new(span));
        }
        self.notify(subject, kind, endpoint, attempt.is_hedge);
    }

    pub(super) fn attempt_ended(
        &mut self,
        subject: &Subject,
        attempt: &mut RunningAttempt,
        record: &AttemptRecord,
        has_failed: bool,
    ) {
        if let Some(span) = attempt.span.take() {
            end_span(*span, record, has_failed);
        }
        let kind = EventKind::AttemptEnded(record);
        self.notify(subject, kind, record.endpoint.as_ref(), record.is_hedge);
    }

    pub(super) fn retrying(
        &mut self,
        subject: &Subject,
        tally: &Tally,
        resend_count: u32,
        wait: Duration,
    ) {
        let last = AttemptRecord::last_result(&tally.history);
        let event = event(subject, EventKind::Waiting(wait), endpoint_of(last), false);
        log_retry(&event, last, resend_count, wait);
        self.waiting(subject, tally, wait);
    }

    /// Records that a pause or a queue holds the next attempt, for this long at most.
    pub(super) fn held(&mut self, subject: &Subject, tally: &Tally, wait: Duration) {
        self.count_as_held();
        self.waiting(subject, tally, wait);
    }

    /// Records a wait for the inner service, whose length nobody knows.
    pub(super) fn awaits_readiness(&mut self, subject: &Subject, tally: &Tally) {
        self.count_as_held();
        if !self.is_waiting {
            self.waiting(subject, tally, Duration::ZERO);
        }
    }

    pub(super) fn grpc_status(&mut self, subject: &Subject, code: u8) {
        self.notify(subject, EventKind::GrpcStatus(code), None, false);
    }

    pub(super) fn finished(&mut self, subject: &Subject, report: &Report) {
        let (kind, endpoint) = (
            EventKind::Finished(report),
            endpoint_of(report.last_result()),
        );
        if report.outcome != Outcome::Success {
            log_giving_up(&event(subject, kind, endpoint, false), report);
        }
        if let Some(observed) = &mut self.observed {
            observed.key.clone_from(&report.key);
        }
        self.is_open = false;
        self.notify(subject, kind, endpoint, false);
        self.observed = None;
    }

    /// Reports the end of a call that has not finished, and of its `running` attempts.
    pub(super) fn dropped(&mut self, subject: &Subject, running: &mut [RunningAttempt]) {
        // The panic may be an observer's, and a second one would abort the process.
        if !mem::take(&mut self.is_open) || self.observed.is_none() || thread::panicking() {
            return;
        }
        for attempt in running.iter_mut().rev() {
            let record = attempt.record(Instant::now());
            self.attempt_ended(subject, attempt, &record, false);
        }
        self.notify(subject, EventKind::Dropped, None, false);
    }

    fn count_as_held(&mut self) {
        #[cfg(feature = "metrics-0_25")]
        if let Some(metrics) = self
            .observed
            .as_mut()
            .and_then(|call| call.metrics.as_mut())
        {
            metrics.hold();
        }
    }

    fn waiting(&mut self, subject: &Subject, tally: &Tally, wait: Duration) {
        self.is_waiting = true;
        let endpoint = endpoint_of(AttemptRecord::last_result(&tally.history));
        self.notify(subject, EventKind::Waiting(wait), endpoint, false);
    }

    fn notify(
        &mut self,
        subject: &Subject,
        kind: EventKind<'_>,
        endpoint: Option<&Arc<Origin>>,
        is_hedge: bool,
    ) {
        let Some(observed) = self.observed.as_deref_mut() else {
            return;
        };
        let event = Event {
            call_id: observed.id.0,
            key: observed.key.as_ref(),
            ..event(subject, kind, endpoint, is_hedge)
        };
        #[cfg(feature = "metrics-0_25")]
        if let Some(metrics) = &mut observed.metrics {
            metrics.record(&event, subject.rules.limits());
        }
        subject.rules.notify(&event);
    }
}

/// An event without what only observers see.
fn event<'a>(
    subject: &'a Subject,
    kind: EventKind<'a>,
    endpoint: Option<&'a Arc<Origin>>,
    is_hedge: bool,
) -> Event<'a> {
    let mut labels = subject.head.labels();
    if subject.rules.telemetry().hides_paths {
        labels.rest = &[];
    }
    Event {
        kind,
        call_id: 0,
        is_hedge,
        labels,
        endpoint: endpoint.map(Arc::as_ref),
        key: None,
    }
}

fn endpoint_of(attempt: Option<&AttemptRecord>) -> Option<&Arc<Origin>> {
    attempt?.endpoint.as_ref()
}

//! Tells the observers and the telemetry what happens in a call. No decision depends on it.

use std::cell::LazyCell;
use std::time::Duration;
use std::{mem, thread};

use http::HeaderValue;

use super::attempt::RunningAttempt;
use super::limits::CallLimits;
use super::shown::ShownPath;
use super::{CallSpec, Classification};
use crate::rt::Instant;
use crate::shared::LogLine;
#[cfg(feature = "metrics-0_25")]
use crate::telemetry::CallMetrics;
use crate::telemetry::{TrailingSpan, end_span, log_giving_up, log_retry, start_span};
use crate::types::{AttemptRecord, CallId, Class, Event, EventKind, Outcome, Report, UriText};

#[derive(Default)]
pub(super) struct Recorder {
    /// Absent if only the log listens, and once the call has ended.
    observed: Option<Box<Observed>>,
}

struct Observed {
    id: CallId,
    key: Option<HeaderValue>,
    path: ShownPath,
    /// Whether a wait has been reported since the last attempt started.
    is_waiting: bool,
    #[cfg(feature = "metrics-0_25")]
    metrics: Option<CallMetrics>,
}

impl Observed {
    fn new(spec: &CallSpec) -> Box<Self> {
        let CallSpec { rules, head, .. } = spec;
        Box::new(Self {
            id: (head.extension().copied()).unwrap_or_else(|| CallId(rand::random())),
            key: head.idempotency_key(rules.idempotency()),
            path: ShownPath::of(spec),
            is_waiting: false,
            #[cfg(feature = "metrics-0_25")]
            metrics: (rules.telemetry().metrics.clone())
                .map(|metrics| CallMetrics::new(metrics, spec.scope)),
        })
    }
}

impl Recorder {
    pub(super) fn new(spec: &CallSpec) -> Self {
        let observed = spec.rules.is_observed().then(|| Observed::new(spec));
        Self { observed }
    }

    pub(super) fn is_observed(&self) -> bool {
        self.observed.is_some()
    }

    /// `None` if nobody observes the call.
    pub(super) fn id(&self) -> Option<CallId> {
        Some(self.observed.as_ref()?.id)
    }

    /// A download reports only its breaks, since the inner retry layer reports its requests.
    pub(super) fn attempt_started(&mut self, spec: &CallSpec, attempt: &mut RunningAttempt) {
        self.set_waiting(false);
        if spec.is_download() {
            return;
        }
        let placement = attempt.placement.as_ref();
        let event = || Event {
            is_hedge: attempt.is_hedge,
            endpoint: placement.map(|it| &**it.address()),
            ..event(spec, EventKind::AttemptStarted(attempt.number), None)
        };
        if let Some(observed) = self
            .observed
            .as_ref()
            .filter(|_| spec.rules.telemetry().has_spans)
        {
            let event = Event {
                uri: observed.path.uri(spec),
                endpoint: placement.map(|it| &**it.logical()),
                ..event()
            };
            let peer = placement.and_then(|it| it.address().ip());
            attempt.span = Some(Box::new(start_span(&event, peer, attempt.number)));
        }
        self.notify(spec, event());
    }

    pub(super) fn attempt_ended(
        &mut self,
        spec: &CallSpec,
        attempt: &mut RunningAttempt,
        result: &Classification,
        now: Instant,
    ) {
        if self.observed.is_none() {
            return;
        }
        let record = &attempt.record(result, now);
        if let Some(span) = attempt.span.take() {
            let has_failed = result.class != Class::Success;
            end_span(&span, record, has_failed);
            if !has_failed && spec.protocol.rpc_system().is_some() {
                TrailingSpan::commit(*span, spec.head.extension());
            }
        }
        let mut event = event(spec, EventKind::AttemptEnded(record), Some(record));
        event.is_hedge = record.is_hedge;
        self.notify(spec, event);
    }

    /// Records the wait before a retry or a hedge, which is resend number `count`.
    pub(super) fn retrying(
        &mut self,
        spec: &CallSpec,
        last: Option<&AttemptRecord>,
        count: u32,
        wait: Duration,
    ) {
        let event = || event(spec, EventKind::Waiting(wait), last);
        let left_out = spec.limits().may_log(spec, LogLine::Retrying);
        let path = LazyCell::new(|| ShownPath::of(spec));
        let logged = || Event {
            uri: path.uri(spec),
            ..event()
        };
        log_retry(logged, last, count, wait, left_out);
        self.set_waiting(true);
        self.notify(spec, event());
    }

    /// Records that the call has joined a queue, for this `wait` at most.
    pub(super) fn queued(&mut self, spec: &CallSpec, last: Option<&AttemptRecord>, wait: Duration) {
        #[cfg(feature = "metrics-0_25")]
        if let Some(metrics) = self.observed.as_mut().and_then(|it| it.metrics.as_mut()) {
            metrics.queue();
        }
        self.held(spec, last, Some(wait));
    }

    /// Records that a pause or a queue holds the next attempt, for this `wait` at most. With none,
    /// it waits for the inner service, and nobody knows for how long.
    pub(super) fn held(
        &mut self,
        spec: &CallSpec,
        last: Option<&AttemptRecord>,
        wait: Option<Duration>,
    ) {
        #[cfg(feature = "metrics-0_25")]
        if let Some(metrics) = self.observed.as_mut().and_then(|it| it.metrics.as_mut()) {
            metrics.hold();
        }
        if !self.set_waiting(true) || wait.is_some() {
            let kind = EventKind::Waiting(wait.unwrap_or_default());
            self.notify(spec, event(spec, kind, last));
        }
    }

    /// Tells of the changes in the state that the call shares.
    pub(super) fn shared_state(&mut self, spec: &CallSpec, limits: &CallLimits) {
        let Some(stages) = &limits.stages else {
            return;
        };
        let changes = stages.take_changes();
        #[cfg(feature = "metrics-0_25")]
        if let Some(metrics) = self.observed.as_ref().and_then(|it| it.metrics.as_ref()) {
            metrics.set_pace(spec.head.uri().authority(), &stages.quotas(Instant::now()));
            metrics.set_endpoints(spec.limits(), !changes.is_empty());
        }
        for change in &changes {
            self.notify(spec, event(spec, EventKind::StateChanged(change), None));
        }
    }

    pub(super) fn grpc_status(&mut self, spec: &CallSpec, code: u8) {
        self.notify(spec, event(spec, EventKind::GrpcStatus(code), None));
    }

    pub(super) fn finished(&mut self, spec: &CallSpec, report: &Report) {
        let event = || event(spec, EventKind::Finished(report), report.last_result());
        if report.outcome != Outcome::Success {
            let may_log = || spec.limits().may_log(spec, LogLine::GivingUp);
            let path = LazyCell::new(|| ShownPath::of(spec));
            let logged = || Event {
                uri: path.uri(spec),
                ..event()
            };
            log_giving_up(logged, report, may_log);
        }
        if let Some(observed) = &mut self.observed {
            observed.key.clone_from(&report.key);
            self.notify(spec, event());
        }
        self.observed = None;
    }

    /// Reports the end of a call that has not finished, and of its `running` attempts.
    pub(super) fn dropped(&mut self, spec: &CallSpec, running: &mut [RunningAttempt]) {
        // The panic may be an observer's, and a second one would abort the process.
        if self.is_observed() && !spec.is_download() && !thread::panicking() {
            let (result, now) = (Classification::cancelled(), Instant::now());
            for attempt in running.iter_mut().rev() {
                self.attempt_ended(spec, attempt, &result, now);
            }
            self.notify(spec, event(spec, EventKind::Dropped, None));
        }
    }

    /// Returns what was set before.
    fn set_waiting(&mut self, is_waiting: bool) -> bool {
        (self.observed.as_mut()).is_some_and(|it| mem::replace(&mut it.is_waiting, is_waiting))
    }

    fn notify<'a>(&'a mut self, spec: &'a CallSpec, mut event: Event<'a>) {
        let Some(observed) = self.observed.as_deref_mut() else {
            return;
        };
        (event.call_id, event.key) = (observed.id.0, observed.key.as_ref());
        event.uri = observed.path.uri(spec);
        #[cfg(feature = "metrics-0_25")]
        if let Some(metrics) = &mut observed.metrics {
            metrics.record(&event, spec.limits());
        }
        spec.rules.notify(&event);
    }
}

/// An event at the endpoint of `attempt`, so far without its URI and what only observers see.
fn event<'a>(
    spec: &'a CallSpec,
    kind: EventKind<'a>,
    attempt: Option<&'a AttemptRecord>,
) -> Event<'a> {
    Event {
        kind,
        call_id: 0,
        is_hedge: false,
        method: spec.head.method(),
        uri: UriText::default(),
        rpc_system: spec.protocol.rpc_system(),
        endpoint: attempt.and_then(|attempt| attempt.endpoint.as_deref()),
        key: None,
    }
}

//! One running attempt, and what the shared limits learn from it.

use std::time::Duration;

use tracing::Span;

use super::classification::Delivery;
use super::{Classification, Classifier, Subject, verdict};
use crate::body::UploadHandle;
use crate::classify::Wait;
use crate::limit::{CallLimits, Pause, Permit, Receipt};
use crate::message::Incoming;
use crate::policy::Hedge;
use crate::time::Instant;
use crate::types::{AttemptRecord, Class};

/// What the call knows of a running attempt. The transport has its future.
pub(super) struct RunningAttempt {
    /// Unlike the number, it is never used twice in a call.
    pub(super) id: u32,
    pub(super) number: u32,
    /// Whether another attempt was running when it started.
    pub(super) is_hedge: bool,
    pub(super) started: Instant,
    pub(super) permit: Permit,
    pub(super) receipt: Receipt,
    /// Present if the request's body is a stream.
    pub(super) upload: Option<UploadHandle>,
    /// Boxed, since it is large and rare.
    pub(super) span: Option<Box<Span>>,
    /// It has passed the default attempt timeout, and was left to run.
    pub(super) is_overdue: bool,
    /// The head of its response is a failure, and the body is still being buffered.
    pub(super) has_failing_head: bool,
    /// The longest wait that the server has asked of the call before it.
    pub(super) longest_wait: Duration,
    /// The wait that has been recorded for it.
    wait: Option<Duration>,
}

impl RunningAttempt {
    /// It gets its number and its receipt when it is counted.
    pub(super) fn new(
        id: u32,
        is_hedge: bool,
        permit: Permit,
        upload: Option<UploadHandle>,
        started: Instant,
    ) -> Self {
        Self {
            id,
            number: 0,
            is_hedge,
            started,
            permit,
            receipt: Receipt::default(),
            upload,
            span: None,
            is_overdue: false,
            has_failing_head: false,
            longest_wait: Duration::ZERO,
            wait: None,
        }
    }

    /// The wait in the head of its `response` holds from now on, whatever becomes of the body.
    pub(super) fn head_arrived(
        &mut self,
        response: &dyn Incoming,
        subject: &Subject,
        limits: &mut CallLimits,
    ) {
        self.has_failing_head = subject.protocol.is_failing_head(response);
        let head = Classifier::new(subject, self).head(response);
        self.record_wait(&head, subject, limits, Instant::now());
    }

    /// Records the wait in `result`, unless one as long is already running since its head arrived.
    fn record_wait(
        &mut self,
        result: &Classification,
        subject: &Subject,
        limits: &mut CallLimits,
        now: Instant,
    ) {
        let pause = |length| Pause { since: now, length };
        if let Some(length) = result.inner_wait {
            limits.waits_mut().hold_all(Some(pause(length)), now);
        }
        if let Some(length) = result
            .wait_length()
            .filter(|length| Some(*length) > self.wait)
        {
            self.wait = Some(length);
            let shared = subject.limits();
            limits.record_wait(shared, &self.permit, pause(length), result.is_unavailable);
        }
    }

    /// Tells the shared limits how it has ended.
    pub(super) fn settle(
        &mut self,
        result: &Classification,
        subject: &Subject,
        limits: &mut CallLimits,
        now: Instant,
    ) {
        let (shared, scope) = (subject.limits(), &subject.scope);
        self.record_wait(result, subject, limits, now);
        let reply = || verdict::reply(result, self.started, now);
        limits.record_reply(shared, &mut self.permit, reply, subject);
        if let Some(feedback) = verdict::feedback(result, self.started, now) {
            let is_returned = result.class == Class::Success;
            let trailers = || subject.head.extension().filter(|_| is_returned).cloned();
            limits.record_health(shared, &self.permit, &feedback, trailers, subject);
            limits.run_checks(shared, || subject.head.uri(), now);
        }
        if result.class == Class::Success {
            shared.record_success(scope, now);
        } else if result.delivery == Delivery::NotSent {
            shared.refund(scope, self.receipt);
        }
        // Only first attempts are measured, since a hedge that wins is by selection a quick one.
        // Without the slow attempts that lose to their hedges, the percentile would drift down.
        let is_measured = result.class == Class::Success || result.is_cancelled;
        let hedge = subject.rules.schedule().hedge;
        if is_measured && self.number == 1 && matches!(hedge, Some(Hedge::AtPercentile(_))) {
            shared.record_latency(scope, self.started, now);
        }
    }

    /// Its line in the history.
    pub(super) fn record(&self, result: &Classification, now: Instant) -> AttemptRecord {
        AttemptRecord {
            number: self.number,
            is_hedge: self.is_hedge,
            endpoint: self.permit.origin().cloned(),
            elapsed: now - self.started,
            status: result.status,
            grpc_code: result.grpc_code,
            error: result.error,
            wait: None,
            forbids_retry: result.forbids_retry || result.wait == Some(Wait::Never),
        }
    }
}

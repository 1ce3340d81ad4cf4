//! One running attempt, and what the shared limits learn from it.

use std::time::Duration;

use tracing::Span;

use super::nested::Nesting;
use super::result::{Delivery, verdict};
use super::{CallSpec, Classification, Classifier, Transport};
use crate::body::{Upload, UploadHandle};
use crate::classify::Wait;
use crate::message::Incoming;
use crate::policy::Hedge;
use crate::rt::Instant;
use crate::shared::{CallLimits, Ended, Pause, Permit, Receipt};
use crate::types::{AttemptRecord, Class, Outcome};

/// What the call knows of a running attempt. The transport has its future.
pub(crate) struct RunningAttempt {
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
    /// The length of a body in memory.
    pub(super) body_length: u64,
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
    /// A first attempt. A later one gets its number and its receipt when it is counted.
    pub(super) fn new(
        id: u32,
        is_hedge: bool,
        permit: Permit,
        upload: Upload,
        started: Instant,
    ) -> Self {
        let (upload, body_length) = match upload {
            Upload::Streamed(handle) => (Some(handle), 0),
            Upload::InMemory(length) => (None, length),
        };
        Self {
            id,
            number: 1,
            is_hedge,
            started,
            permit,
            receipt: Receipt::default(),
            upload,
            body_length,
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
        spec: &CallSpec,
        limits: &mut CallLimits,
    ) {
        self.has_failing_head = spec.protocol.is_failing_head(response);
        let head = Classifier::new(spec, self).head(response);
        self.record_wait(&head, spec, limits, Instant::now());
    }

    /// Classifies its result. `is_in_doubt` is about the other attempts of the call.
    pub(super) fn classify(
        &self,
        transport: &mut impl Transport,
        spec: &CallSpec,
        nesting: &mut Nesting,
        is_in_doubt: bool,
    ) -> Classification {
        let upload = self.upload.as_ref().map(UploadHandle::hold);
        let is_sound = upload
            .as_ref()
            .is_none_or(|it| it.failure.is_none() && !it.is_evicted);
        if let Some(response) = transport
            .response()
            .filter(|_| is_sound && !nesting.has_inner())
            && let Some(status) = spec.plain_success(response)
        {
            return Classification::success(status);
        }
        transport.classify(Classifier {
            spec,
            attempt: self,
            upload,
            inner: nesting.has_inner().then(|| nesting.end(self.id)).flatten(),
            other_may_have_applied: is_in_doubt,
        })
    }

    /// Leaves to the response, with which the call stops, what must last as long as its body.
    pub(super) fn hand_over(
        &mut self,
        transport: &mut impl Transport,
        spec: &CallSpec,
        outcome: Outcome,
    ) {
        if outcome == Outcome::Success && self.permit.counts_in_flight() {
            transport.hold_response(|| self.permit.take_open(), spec);
        }
        // A response may come before the upload has ended, as in a duplex stream.
        if let Some(upload) = self.upload.take() {
            upload.release();
        }
    }

    /// Records the wait in `result`, unless one as long is already running since its head arrived.
    fn record_wait(
        &mut self,
        result: &Classification,
        spec: &CallSpec,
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
            let shared = spec.limits();
            limits.record_wait(
                shared,
                &self.permit,
                pause(length),
                result.is_unavailable,
                spec,
            );
        }
    }

    /// Tells the shared limits how it has ended.
    pub(super) fn settle(
        &mut self,
        result: &Classification,
        spec: &CallSpec,
        limits: &mut CallLimits,
        now: Instant,
    ) {
        let (shared, scope) = (spec.limits(), &spec.scope);
        if result.wait.is_some() || result.inner_wait.is_some() {
            self.record_wait(result, spec, limits, now);
        }
        if limits.has_stages() {
            let reply = spec
                .rules
                .is_paced()
                .then(|| verdict::reply(result, self.started, now));
            let feedback = verdict::feedback(result, self.started, now);
            let trailers = spec
                .head
                .extension()
                .filter(|_| result.class == Class::Success);
            let result = Ended {
                reply,
                feedback,
                trailers,
            };
            limits.record(shared, &mut self.permit, &result, spec);
        }
        if result.class == Class::Success {
            shared.record_success(scope, now);
        } else if result.delivery == Delivery::NotSent {
            shared.refund(scope, self.receipt);
        }
        // Only first attempts are measured, since a hedge that wins is by selection a quick one.
        // Without the slow attempts that lose to their hedges, the percentile would drift down.
        let is_measured = result.class == Class::Success || result.is_cancelled;
        let hedge = spec.rules.schedule().hedge;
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

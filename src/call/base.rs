//! What a call has from its start, and the steps of an attempt. Both sizes of a call take these.

use std::task::{Context, Poll, ready};

use http::StatusCode;

use super::attempt::RunningAttempt;
use super::deadlines::Deadlines;
use super::limits::CallLimits;
use super::nested::Nesting;
use super::nested::identity::Mark;
use super::recorder::Recorder;
use super::{Arrived, CallSpec, Classification, Classifier, Transport};
use crate::body::UploadHandle;
use crate::message::{Incoming, Outgoing};
use crate::rt::Instant;
use crate::shared::FirstStage;
use crate::types::Class;

pub(crate) struct Base {
    pub(crate) spec: CallSpec,
    pub(super) limits: CallLimits,
    pub(super) recorder: Recorder,
    pub(super) nesting: Nesting,
}

impl Base {
    pub(super) fn new(spec: CallSpec) -> Self {
        Self {
            limits: CallLimits::default(),
            recorder: Recorder::default(),
            nesting: Nesting::default(),
            spec,
        }
    }

    /// Gives a call that starts `now` the observers and the stages that its rules ask for.
    pub(super) fn install(&mut self, now: Instant) {
        // Most calls have no observer, and the benchmark shows the cost of making them a recorder.
        if self.spec.rules.is_observed() {
            self.recorder = Recorder::new(&self.spec);
        }
        if let Some(stages) = self.spec.rules.stages() {
            self.limits.install(stages, None, &self.spec, now);
        }
    }

    /// The same, unless it returns a first stage, which is all that the call needs so far.
    pub(super) fn install_least(&mut self, now: Instant) -> Option<Box<dyn FirstStage>> {
        let rules = &self.spec.rules;
        let entry = (rules.stages()).filter(|_| rules.is_paced() && !rules.is_observed());
        let first = entry.and_then(|it| self.limits.first_stage(it, &self.spec, now));
        if first.is_none() {
            self.install(now);
        }
        first
    }

    /// Replaces any `first` stage of a call that `started` then with the whole of them.
    pub(super) fn grow_stages(
        &mut self,
        first: &mut Option<Box<dyn FirstStage>>,
        started: Instant,
    ) {
        if let Some(entry) = first.as_ref().and(self.spec.rules.stages()) {
            self.limits
                .install(entry, first.take(), &self.spec, started);
        }
    }

    /// Gives the `request` of an `attempt` its endpoint, and the headers that differ between attempts.
    /// The server is told that so many were `previous`.
    #[inline(always)] // It is mostly a few tests.
    pub(super) fn start(
        &mut self,
        attempt: &mut RunningAttempt,
        request: &mut impl Outgoing,
        previous: u32,
        deadlines: impl FnOnce(&CallSpec) -> Deadlines,
    ) {
        let spec = &self.spec;
        if spec.identity.is_marked {
            request.insert_extension(Mark);
        }
        if let Some(placement) = &attempt.placement {
            spec.place(request, placement.clone());
        }
        if spec.protocol.writes_headers(&spec.rules) {
            let limit = deadlines(spec).watch(attempt).limit(&spec.rules, attempt);
            (spec.protocol).write_headers(request.headers_mut(), &spec.rules, previous, limit);
        }
        if self.recorder.is_observed() {
            self.recorder.attempt_started(spec, attempt);
        }
    }

    /// Waits for the end of an `attempt`. Its call has `spent` so many, that one included.
    #[inline(always)] // As for `FirstAttempt::poll`.
    pub(super) fn poll(
        &mut self,
        attempt: &mut RunningAttempt,
        spent: u32,
        io: &mut impl Transport,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        loop {
            let inside = self.nesting.enter(&self.spec, attempt, spent);
            let Arrived::Head(head) = ready!(io.poll_attempt(attempt.id, &self.spec, cx)) else {
                return Poll::Ready(());
            };
            drop(inside);
            self.head_arrived(attempt, head);
        }
    }

    /// The wait in the head of a `response` holds from now on, whatever becomes of the body.
    pub(super) fn head_arrived(&mut self, attempt: &mut RunningAttempt, response: &dyn Incoming) {
        attempt.has_failing_head = self.spec.protocol.is_failing_head(response);
        let head = Classifier::new(&self.spec, attempt).head(response);
        let (buffer, now) = (self.spec.buffer(response), Instant::now());
        attempt.received = buffer.is_some_and(|it| it.is_automatic).then_some(now);
        (self.limits).record_wait(&self.spec, attempt, &head, now);
    }

    /// The status with which an `attempt` has ended, if that is a success to which no further rule can apply.
    pub(super) fn plain_success(
        &self,
        attempt: &RunningAttempt,
        io: &impl Transport,
    ) -> Option<StatusCode> {
        let response = io.response().filter(|_| !self.nesting.has_inner())?;
        let status = self.spec.plain_success(response);
        status.filter(|_| attempt.upload.iter().all(UploadHandle::is_sound))
    }

    /// Classifies the result of an `attempt`. `is_in_doubt` is about the others of the call.
    pub(super) fn classify(
        &mut self,
        attempt: &RunningAttempt,
        io: &mut impl Transport,
        is_in_doubt: bool,
    ) -> Classification {
        let mut result = match self.plain_success(attempt, io) {
            Some(status) => Classification {
                status: Some(status),
                ..Classification::new(Class::Success)
            },
            None => io.classify(Classifier {
                spec: &self.spec,
                attempt,
                upload: attempt.upload.as_ref().map(UploadHandle::hold),
                inner: self.nesting.end(attempt.id),
                other_may_have_applied: is_in_doubt,
            }),
        };
        if let Some((stages, response)) = self.limits.stages.as_ref().zip(io.response()) {
            result.quotas = stages.read_quotas(response.headers());
        }
        result
    }

    /// Tells the shared limits and the observers how an `attempt` has ended.
    pub(super) fn end(
        &mut self,
        attempt: &mut RunningAttempt,
        result: &mut Classification,
        now: Instant,
    ) {
        self.limits.record(&self.spec, attempt, result, now);
        if self.recorder.is_observed() {
            self.recorder
                .attempt_ended(&self.spec, attempt, result, now);
        }
        if self.limits.stages.is_some() {
            self.recorder.shared_state(&self.spec, &self.limits);
        }
    }

    /// Tells them that the caller has dropped the call, with these `running` attempts.
    pub(super) fn dropped(&mut self, running: &mut [RunningAttempt]) {
        for attempt in running.iter() {
            self.limits.record_drop(&self.spec, attempt);
        }
        self.recorder.dropped(&self.spec, running);
    }

    /// Leaves to the response, with which the call stops, what must last as long as its body.
    pub(super) fn hand_over(&mut self, attempt: &mut RunningAttempt, io: &mut impl Transport) {
        if let Some(stages) = &mut self.limits.stages {
            stages.release(attempt.id, &mut |open| io.hold_response(open, &self.spec));
        }
        // A response may come before the upload has ended, as in a duplex stream.
        if let Some(upload) = attempt.upload.take() {
            upload.release();
        }
    }
}

//! The attempts of a call that are running: one as a rule, more when hedged.

use std::task::{Context, Poll};

use http::Extensions;
use smallvec::SmallVec;

use super::attempt::RunningAttempt;
use super::nested::{Nesting, Stage};
use super::{Arrived, CallSpec, Classification, Classifier, Transport};
use crate::body::UploadHandle;
use crate::shared::CallLimits;
use crate::types::Attempt;

#[derive(Default)]
pub(super) struct Running {
    pub(super) attempts: SmallVec<[RunningAttempt; 1]>,
    pub(super) next_id: u32,
    /// How many attempts the call has spent, which an inner layer counts toward its own.
    pub(super) spent: u32,
    pub(super) nesting: Nesting,
}

impl Running {
    pub(super) fn is_empty(&self) -> bool {
        self.attempts.is_empty()
    }

    /// What the layers inside learn of the next attempt, which has this `number`.
    pub(super) fn extensions(&self, number: u32) -> Extensions {
        let mut extensions = Extensions::new();
        if number > 1 {
            extensions.insert(Attempt(number));
        }
        if let Some(attempt) = self.nesting.extension(self.next_id) {
            extensions.insert(attempt);
        }
        extensions
    }

    pub(super) fn push(&mut self, attempt: RunningAttempt) {
        self.next_id = attempt.id.wrapping_add(1);
        self.attempts.push(attempt);
    }

    /// Runs `work` in the span of an attempt, and lets the calls inside it find this one.
    pub(super) fn enter<T>(
        &mut self,
        index: usize,
        spec: &CallSpec,
        work: impl FnOnce(u32) -> T,
    ) -> T {
        let attempt = &self.attempts[index];
        (self.nesting).enter(spec, attempt, self.spent, || work(attempt.id))
    }

    /// Polls each attempt, and returns the index of the first that has ended.
    pub(super) fn poll(
        &mut self,
        transport: &mut impl Transport,
        spec: &CallSpec,
        limits: &mut CallLimits,
        cx: &mut Context<'_>,
    ) -> Option<usize> {
        let mut index = 0;
        while index < self.attempts.len() {
            let transport = &mut *transport;
            match self.enter(index, spec, |id| transport.poll_attempt(id, spec, cx)) {
                Poll::Ready(Arrived::End) => return Some(index),
                Poll::Ready(Arrived::Head(head)) => {
                    self.attempts[index].head_arrived(head, spec, limits)
                }
                Poll::Pending => index += 1,
            }
        }
        None
    }

    /// Takes out an attempt that has ended, and classifies it. `is_in_doubt` is about earlier ones.
    pub(super) fn end(
        &mut self,
        index: usize,
        transport: &mut impl Transport,
        spec: &CallSpec,
        is_in_doubt: bool,
    ) -> (RunningAttempt, Classification) {
        let attempt = self.attempts.remove(index);
        let is_in_doubt = is_in_doubt || !self.is_empty();
        let result = attempt.classify(transport, spec, &mut self.nesting, is_in_doubt);
        (attempt, result)
    }

    /// Drops an attempt, and completes the `result` that it is given.
    pub(super) fn cancel(
        &mut self,
        index: usize,
        transport: &mut impl Transport,
        spec: &CallSpec,
        result: &mut Classification,
    ) -> RunningAttempt {
        let attempt = self.attempts.remove(index);
        transport.cancel(attempt.id);
        let mut classifier = Classifier::new(spec, &attempt);
        classifier.inner = self.nesting.end(attempt.id);
        classifier.dropped(result);
        attempt
    }

    /// A hedge that fell behind when the recorded body overflowed, and so can never finish.
    pub(super) fn evicted(&self) -> Option<usize> {
        let is_evicted = |attempt: &RunningAttempt| {
            attempt
                .upload
                .as_ref()
                .is_some_and(UploadHandle::is_evicted)
        };
        self.attempts.iter().position(is_evicted)
    }

    /// Whether an attempt seems to hang. If an inner retry layer is running, that one judges it.
    pub(super) fn is_hanging(&self, attempt: &RunningAttempt) -> bool {
        attempt.is_overdue && self.nesting.stage_inside(attempt.id) == Stage::Ended
    }

    pub(super) fn hanging(&self) -> Option<usize> {
        self.attempts
            .iter()
            .position(|attempt| self.is_hanging(attempt))
    }

    pub(super) fn is_inner_layer_retrying(&self) -> bool {
        let stage = |attempt: &RunningAttempt| self.nesting.stage_inside(attempt.id);
        self.nesting.has_inner() && self.attempts.iter().any(|it| stage(it) == Stage::Retrying)
    }
}

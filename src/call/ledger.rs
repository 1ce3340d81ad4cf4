//! What has happened in a call so far. The report is made from it.

use std::mem;
use std::time::Duration;

use http::HeaderValue;

use super::{CallSpec, Classification, Failure};
use crate::rt::Instant;
use crate::types::{AttemptRecord, Outcome, Report};

#[derive(Default)]
pub(super) struct Ledger {
    pub(super) history: Vec<AttemptRecord>,
    /// Whether any of them may have reached the server's application.
    pub(super) may_have_applied: bool,
    /// The same for all but the last.
    had_earlier_doubt: bool,
    /// The caller gets this error if the call stops now and the transport has no response.
    pub(super) failure: Option<Failure>,
    /// The key that an inner layer has given the request.
    inner_key: Option<Box<HeaderValue>>,
    /// When the call joined a queue, while it has not yet sent anything since.
    queued_since: Option<Instant>,
    /// How long its earlier stays have lasted.
    queued: Duration,
}

impl Ledger {
    pub(super) fn new(spec: &CallSpec) -> Self {
        Self {
            may_have_applied: spec.rules.was_previously_sent,
            ..Self::default()
        }
    }

    /// Adds an attempt that has ended. Where an inner call has made attempts for it, those count.
    pub(super) fn add(&mut self, record: AttemptRecord, result: &mut Classification) {
        // Most calls that have a history make two attempts.
        self.history
            .reserve_exact(2 * usize::from(self.history.is_empty()));
        self.had_earlier_doubt = self.may_have_applied;
        self.may_have_applied |= result.may_have_applied();
        if !result.is_cancelled || result.failure.is_some() {
            self.failure = result.failure.take();
        }

        if let Some(inner) = result.inner.take() {
            self.had_earlier_doubt |=
                inner.had_earlier_doubt || (result.follows_inner && inner.may_have_applied);
            self.queued += inner.queued;
            self.history.extend(inner.history);
            self.history.extend(result.follows_inner.then_some(record));
        } else {
            self.history.push(record);
        }
        AttemptRecord::trim(&mut self.history);
        self.inner_key = self.inner_key.take().or(result.inner_key.take());
    }

    /// Returns whether this begins a stay in a queue.
    pub(super) fn join_queue(&mut self, now: Instant) -> bool {
        let is_new = self.queued_since.is_none();
        self.queued_since.get_or_insert(now);
        is_new
    }

    /// Ends any stay in a queue, whose length is known only now.
    pub(super) fn leave_queue(&mut self, now: Instant) {
        if let Some(since) = self.queued_since.take() {
            self.queued += now - since;
            self.add_wait(now - since);
        }
    }

    pub(super) fn has_queued(&self) -> bool {
        !self.queued.is_zero()
    }

    pub(super) fn add_wait(&mut self, wait: Duration) {
        if let Some(last) = self.history.last_mut() {
            last.wait = Some(wait.saturating_add(last.wait.unwrap_or_default()));
        }
    }

    /// Its part of a report. The last one, which `is_final`, needs no copy of the history.
    pub(super) fn report(&mut self, spec: &CallSpec, outcome: Outcome, is_final: bool) -> Report {
        let own_key = spec.head.idempotency_key(spec.rules.idempotency());
        Report {
            may_have_applied: self.may_have_applied,
            had_earlier_doubt: self.had_earlier_doubt,
            has_inherited_doubt: spec.rules.has_inherited_doubt(),
            queued: self.queued,
            history: match is_final {
                true => mem::take(&mut self.history),
                false => self.history.clone(),
            },
            key: own_key.or_else(|| self.inner_key.as_deref().cloned()),
            idempotency: spec.rules.idempotency_of_request(),
            request: spec.identity.request,
            ..Report::unstarted(outcome)
        }
    }

    pub(super) fn last_result(&self) -> Option<&AttemptRecord> {
        AttemptRecord::last_result(&self.history)
    }
}

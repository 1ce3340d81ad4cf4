//! When the time of a call, or of one of its attempts, is up.

use std::time::Duration;

use super::AttemptInfo;
use super::decide::TimeLeft;
use super::state::RetryState;
use crate::body::Progress;
use crate::policy::{DEFAULT_ATTEMPT_TIMEOUT, Rules, Timeout, TimeoutSetting};
use crate::time::{Instant, after, earlier};

/// A view of a call's timeouts.
///
/// The user's timeouts are fixed. The defaults move with an upload: each attempt has time to send its
/// body, but only bytes that no earlier attempt has sent give the call more time for new attempts.
/// Otherwise a body that is replayed for ever would keep its call alive for ever.
#[derive(Clone, Copy)]
pub(super) struct Deadlines<'a> {
    pub(super) rules: &'a Rules,
    pub(super) started: Instant,
    /// The length of a body in memory.
    pub(super) body_length: u64,
    pub(super) state: Option<&'a RetryState>,
}

impl Deadlines<'_> {
    /// From when no attempt may start: the total timeout or the caller's deadline.
    pub(super) fn call(self) -> Option<Instant> {
        self.total_with(None)
    }

    pub(super) fn is_late(self, now: Instant) -> bool {
        self.call().is_some_and(|expiry| expiry <= now)
    }

    pub(super) fn time_left(self, now: Instant) -> Option<TimeLeft> {
        let deadline = self.call()?;
        Some(TimeLeft {
            left: deadline - now,
            total: deadline - self.last_progress(),
        })
    }

    /// No timeout expires before this.
    pub(super) fn earliest(self) -> Option<Instant> {
        let span = match (self.rules.attempt_timeout(), self.rules.total_timeout()) {
            (Some(attempt), Some(total)) => Some(attempt.span().min(total.span())),
            (attempt, total) => attempt.or(total).map(Timeout::span),
        };
        earlier(
            span.map(|span| after(self.started, span)),
            self.rules.deadline(),
        )
    }

    /// When the call's time is up for a running `attempt`.
    pub(super) fn total(self, attempt: &AttemptInfo) -> Option<Instant> {
        self.total_with(self.progress(attempt).sent_by())
    }

    /// When the attempt timeout of `attempt` expires, unless that has been dealt with.
    pub(super) fn attempt(self, attempt: &AttemptInfo) -> Option<Instant> {
        self.attempt_with(attempt, self.progress(attempt).latest())
    }

    /// The earlier of [`total`](Self::total) and [`attempt`](Self::attempt).
    pub(super) fn next(self, attempt: &AttemptInfo) -> Option<Instant> {
        let progress = self.progress(attempt);
        earlier(
            self.total_with(progress.sent_by()),
            self.attempt_with(attempt, progress.latest()),
        )
    }

    /// The shortest limit that is sure to end an `attempt` that starts now, to tell the server.
    pub(super) fn limit(self, attempt: &AttemptInfo) -> Option<Duration> {
        let may_move = attempt.upload.is_some()
            && matches!(self.rules.total_timeout(), Some(Timeout::Idle(_)));
        let total = if may_move {
            self.rules.deadline()
        } else {
            self.total(attempt)
        };
        let total = total.map(|total| total - attempt.started);
        match self.rules.schedule().timeouts.attempt {
            TimeoutSetting::Set(Some(span)) | TimeoutSetting::Client(span) => {
                Some(total.map_or(span, |total| total.min(span)))
            }
            _ => total,
        }
    }

    pub(super) fn progress(self, attempt: &AttemptInfo) -> Progress {
        match &attempt.upload {
            Some(upload) => upload.progress(),
            None => Progress::in_memory(self.body_length, attempt.started),
        }
    }

    fn total_with(self, sent_by: Option<Instant>) -> Option<Instant> {
        let total = self.rules.total_timeout().map(|total| match total {
            Timeout::Fixed(span) => after(self.started, span),
            Timeout::Idle(span) => {
                let idle = after(self.last_progress(), span);
                sent_by.map_or(idle, |sent_by| {
                    idle.max(after(sent_by, DEFAULT_ATTEMPT_TIMEOUT))
                })
            }
        });
        earlier(total, self.rules.deadline())
    }

    fn attempt_with(self, attempt: &AttemptInfo, progress: Option<Instant>) -> Option<Instant> {
        match self.rules.attempt_timeout()? {
            Timeout::Fixed(span) => Some(after(attempt.started, span)),
            // The server may just be slow, so after one cut the next attempt gets all the time.
            Timeout::Idle(_)
                if self
                    .state
                    .is_some_and(|state| state.was_cut || state.is_overdue(attempt)) =>
            {
                None
            }
            Timeout::Idle(span) => Some(after(progress.unwrap_or(attempt.started), span)),
        }
    }

    fn last_progress(self) -> Instant {
        self.state
            .and_then(|state| state.last_progress)
            .unwrap_or(self.started)
    }
}

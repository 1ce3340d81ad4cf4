//! When the time of a call, or of one of its attempts, is up.

use std::mem;
use std::time::Duration;

use super::attempt::RunningAttempt;
use super::decide::TimeLeft;
use super::{Classification, Subject};
use crate::body::{Progress, Upload, UploadHandle};
use crate::policy::{DEFAULT_ATTEMPT_TIMEOUT, Rules, Timeout, TimeoutSetting};
use crate::time::{Instant, after, earlier};

/// The clock of one call.
///
/// The user's timeouts are fixed. The defaults move with an upload: each attempt has time to send its
/// body, but only bytes that no earlier attempt has sent give the call more time for new attempts.
/// Otherwise a body that is replayed for ever would keep its call alive for ever.
pub(super) struct Deadlines {
    pub(super) started: Instant,
    /// The length of a body in memory.
    body_length: u64,
    /// When an upload last sent bytes that no attempt had sent before, or else the start.
    last_progress: Instant,
    /// The id of the attempt that has sent the most, and its bytes.
    furthest_upload: (u32, u64),
    /// Whether the default attempt timeout has ended an attempt.
    pub(super) has_timed_out: bool,
    is_polled: bool,
}

/// Which of an attempt's timeouts has passed.
pub(super) enum Expired {
    /// One that always ends the attempt.
    Limit,
    /// The default attempt timeout, which is only a guess that the connection is dead.
    Guess,
}

impl Deadlines {
    pub(super) fn new(started: Instant) -> Self {
        Self {
            started,
            body_length: 0,
            last_progress: started,
            furthest_upload: (0, 0),
            has_timed_out: false,
            is_polled: false,
        }
    }

    /// From when no attempt may start: the total timeout or the caller's deadline.
    pub(super) fn call(&self, rules: &Rules) -> Option<Instant> {
        self.total_with(rules, None)
    }

    pub(super) fn is_late(&self, rules: &Rules, now: Instant) -> bool {
        self.call(rules).is_some_and(|deadline| deadline <= now)
    }

    /// Whether this is the call's first poll, and a total timeout that the user set has passed. A
    /// lazy client must not be polled then, or it would send the request late.
    pub(super) fn is_first_polled_late(&mut self, rules: &Rules) -> bool {
        !mem::replace(&mut self.is_polled, true)
            && matches!(rules.total_timeout(), Some(Timeout::Fixed(_)))
            && self.is_late(rules, Instant::now())
    }

    pub(super) fn time_left(&self, rules: &Rules, now: Instant) -> Option<TimeLeft> {
        let deadline = self.call(rules)?;
        Some(TimeLeft {
            left: deadline - now,
            total: deadline - self.last_progress,
        })
    }

    /// Until when the call can wait, and still have time for an attempt.
    pub(super) fn wait_until(&self, rules: &Rules, now: Instant) -> Instant {
        let time = self.time_left(rules, now);
        after(
            now,
            time.map_or(Duration::MAX, |time| {
                time.longest_wait().unwrap_or_default()
            }),
        )
    }

    /// When the first timeout of a call with these `running` attempts expires.
    pub(super) fn next(&self, rules: &Rules, running: &[RunningAttempt]) -> Option<Instant> {
        if running.is_empty() {
            return self.call(rules);
        }
        let timeouts = |attempt| [self.total(rules, attempt), self.attempt(rules, attempt)];
        running.iter().flat_map(timeouts).flatten().min()
    }

    pub(super) fn expired(
        &self,
        rules: &Rules,
        attempt: &RunningAttempt,
        now: Instant,
    ) -> Option<Expired> {
        if self.total(rules, attempt).is_some_and(|total| total <= now) {
            return Some(Expired::Limit);
        }
        let is_fixed = matches!(rules.attempt_timeout(), Some(Timeout::Fixed(_)));
        let expired = match is_fixed || attempt.has_failing_head {
            true => Expired::Limit,
            false => Expired::Guess,
        };
        self.is_attempt_late(rules, attempt, now).then_some(expired)
    }

    fn is_attempt_late(&self, rules: &Rules, attempt: &RunningAttempt, now: Instant) -> bool {
        self.attempt(rules, attempt)
            .is_some_and(|timeout| timeout <= now)
    }

    /// The shortest limit that is sure to end an `attempt` that starts now, to tell the server.
    pub(super) fn limit(&self, rules: &Rules, attempt: &RunningAttempt) -> Option<Duration> {
        let total = match rules.total_timeout() {
            Some(Timeout::Idle(_)) if attempt.upload.is_some() => rules.deadline(),
            _ => self.total(rules, attempt),
        };
        let total = total.map(|total| total - attempt.started);
        match rules.schedule().timeouts.attempt {
            TimeoutSetting::Set(Some(span)) | TimeoutSetting::Client(span) => {
                Some(total.map_or(span, |total| total.min(span)))
            }
            _ => total,
        }
    }

    /// Allows for the body of an attempt that starts. Returns the handle of a stream.
    pub(super) fn watch(&mut self, upload: Upload) -> Option<UploadHandle> {
        match upload {
            Upload::Streamed(handle) => return Some(handle),
            Upload::InMemory(length) => self.body_length = self.body_length.max(length),
        }
        None
    }

    /// Corrects the `failure` of an `attempt` that has only run into one of our own limits.
    pub(super) fn blame(
        &mut self,
        subject: &Subject,
        attempt: &RunningAttempt,
        failure: &mut Classification,
        now: Instant,
    ) {
        self.record_progress(subject, attempt, now);
        if self.is_late(&subject.rules, now) {
            subject.protocol.blame_deadline(failure);
        } else if self.is_attempt_late(&subject.rules, attempt, now) {
            subject.protocol.blame_attempt_timeout(failure);
        }
    }

    /// Moves the default timeouts for what `attempt` has uploaded.
    pub(super) fn record_progress(
        &mut self,
        subject: &Subject,
        attempt: &RunningAttempt,
        now: Instant,
    ) {
        // The layer cannot measure a body of the user's own type.
        let stated = subject.head.content_length().unwrap_or_default();
        self.body_length = self.body_length.max(stated);
        let (progress, (id, bytes)) = (self.progress(attempt), self.furthest_upload);
        if progress.bytes > bytes || attempt.id == id {
            self.furthest_upload = (attempt.id, progress.bytes);
            if let Some(latest) = progress.latest() {
                self.last_progress = self.last_progress.max(latest.min(now));
            }
        }
    }

    /// When the call's time is up for a running `attempt`.
    fn total(&self, rules: &Rules, attempt: &RunningAttempt) -> Option<Instant> {
        self.total_with(rules, self.progress(attempt).sent_by())
    }

    fn total_with(&self, rules: &Rules, sent_by: Option<Instant>) -> Option<Instant> {
        let total = rules.total_timeout().map(|total| match total {
            Timeout::Fixed(span) => after(self.started, span),
            Timeout::Idle(span) => {
                let idle = after(self.last_progress, span);
                sent_by.map_or(idle, |sent_by| {
                    idle.max(after(sent_by, DEFAULT_ATTEMPT_TIMEOUT))
                })
            }
        });
        earlier(total, rules.deadline())
    }

    /// When the attempt timeout of `attempt` expires, unless that has been dealt with.
    fn attempt(&self, rules: &Rules, attempt: &RunningAttempt) -> Option<Instant> {
        match rules.attempt_timeout()? {
            Timeout::Fixed(span) => Some(after(attempt.started, span)),
            // The server may just be slow, so after one timeout the next attempt gets all the time.
            Timeout::Idle(_) if self.has_timed_out || attempt.is_overdue => None,
            Timeout::Idle(span) => Some(after(
                self.progress(attempt).latest().unwrap_or(attempt.started),
                span,
            )),
        }
    }

    fn progress(&self, attempt: &RunningAttempt) -> Progress {
        match &attempt.upload {
            Some(upload) => upload.progress(),
            None => Progress::in_memory(self.body_length, attempt.started),
        }
    }
}

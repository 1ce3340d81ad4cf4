//! When the time of a call, or of one of its attempts, is up.
//!
//! A precondition is `If-Match` with a tag, `If-None-Match: *` or `If-Unmodified-Since`.
//!
//! - An upload that moves at 64 KiB/s or more does not meet the default timeouts. They start when its bytes
//!   would have been sent at that rate. If a retry sends the same bytes again, that attempt gets the time
//!   for them, but the call gets no more time for further attempts.
//! - For a slower stream, they start again each time the client takes more of it. Set `total_timeout` for a
//!   fixed end.
//!
//! The layer sleeps before a retry only if that retry would still have 1 s, or a tenth of the total timeout
//! if that is less. Otherwise it returns the last result at once.

use std::mem;
use std::time::Duration;

use super::attempt::RunningAttempt;
use super::decide::TimeLeft;
use super::{CallSpec, Classification};
use crate::body::Progress;
use crate::classify::grpc::code;
use crate::policy::{
    DEFAULT_ATTEMPT_TIMEOUT, DEFAULT_TOTAL_TIMEOUT, Rules, Timeout, TimeoutSetting,
};
use crate::rt::{Instant, after, earlier};
use crate::shared::Timing;
use crate::types::Class;

/// The clock of one call.
///
/// The user's timeouts are fixed. The defaults move with an upload: each attempt has time to send its
/// body, but only bytes that no earlier attempt has sent give the call more time for new attempts.
/// Otherwise a body that is replayed for ever would keep its call alive for ever.
#[derive(Clone)]
pub(super) struct Deadlines {
    attempt: Option<Timeout>,
    total: Option<Timeout>,
    /// The caller's own.
    deadline: Option<Instant>,
    pub(super) started: Instant,
    /// The length of a body in memory.
    body_length: u64,
    /// Whether that allows for the `Content-Length` of the request.
    has_read_length: bool,
    /// When an upload last sent bytes that no attempt had sent before, or else the start.
    last_progress: Instant,
    /// The default total timeout counts from the end of a wait that is not counted toward it.
    waited_until: Instant,
    /// The id of the attempt that has sent the most, and its bytes.
    furthest_id: u32,
    furthest_bytes: u64,
    /// Whether the default attempt timeout has ended an attempt.
    pub(super) has_timed_out: bool,
    /// Whether it has given one a parallel copy.
    pub(super) has_hedged: bool,
    pub(super) is_polled: bool,
}

/// Which of an attempt's timeouts has passed.
pub(super) enum Expired {
    /// One that always ends the attempt.
    Limit,
    /// The default attempt timeout, which is only a guess that the connection is dead.
    Guess,
}

impl Deadlines {
    pub(super) fn new(rules: &Rules, started: Instant) -> Self {
        Self {
            attempt: rules.attempt_timeout(),
            total: rules.total_timeout(),
            deadline: rules.deadline(),
            started,
            body_length: 0,
            has_read_length: false,
            last_progress: started,
            waited_until: started,
            furthest_id: 0,
            furthest_bytes: 0,
            has_timed_out: false,
            has_hedged: false,
            is_polled: false,
        }
    }

    /// No timeout of a call with these `rules` expires before this, whatever happens in it.
    pub(super) fn earliest(rules: &Rules, started: Instant) -> Option<Instant> {
        let timeout = rules.least_timeout().map(|span| after(started, span));
        earlier(timeout, rules.deadline())
    }

    /// From when no attempt may start: the total timeout or the caller's deadline.
    pub(super) fn call(&self) -> Option<Instant> {
        self.total_with(|| None)
    }

    /// The same, or else the end of a default total timeout that starts `now`.
    pub(super) fn call_or_default(&self, now: Instant) -> Instant {
        self.call().unwrap_or(after(now, DEFAULT_TOTAL_TIMEOUT))
    }

    pub(super) fn is_late(&self, now: Instant) -> bool {
        self.call().is_some_and(|deadline| deadline <= now)
    }

    /// Whether this is the call's first poll, and a total timeout that the user set has passed.
    pub(super) fn is_first_polled_late(&mut self) -> bool {
        !mem::replace(&mut self.is_polled, true)
            && matches!(self.total, Some(Timeout::Fixed(_)))
            && self.is_late(Instant::now())
    }

    pub(super) fn time_left(&self, now: Instant) -> Option<TimeLeft> {
        let deadline = self.call()?;
        Some(TimeLeft {
            left: deadline - now,
            total: deadline - self.last_progress,
        })
    }

    /// Until when the call can wait, and still have time for an attempt. The default total timeout
    /// would not run before it is `ready_by`.
    pub(super) fn wait_until(&self, ready_by: Option<Instant>, now: Instant) -> Instant {
        let mut waiting = self.clone();
        waiting.suspend(ready_by);
        let time = waiting.time_left(now);
        time.map_or(after(now, Duration::MAX), |time| time.last_start(now))
    }

    /// Stops the default total timeout until the next attempt starts, or at most until this time.
    pub(super) fn suspend(&mut self, until: Option<Instant>) {
        self.waited_until = until.unwrap_or(self.waited_until);
    }

    /// Lets the default total timeout run again, if it is suspended.
    pub(super) fn resume(&mut self, now: Instant) {
        self.waited_until = self.waited_until.min(now);
    }

    /// Until when the default total timeout is or was suspended, if it ever was.
    pub(super) fn waited_until(&self) -> Option<Instant> {
        Some(self.waited_until).filter(|until| *until > self.started)
    }

    /// What is left of the timeouts while the default total timeout is suspended.
    pub(super) fn timing(&self) -> Timing {
        let deadline = match self.total {
            Some(Timeout::Fixed(_)) => self.call(),
            _ => self.deadline,
        };
        let total = deadline.map(|end| end - self.started);
        Timing {
            last_start: total.map(|total| TimeLeft { left: total, total }.last_start(self.started)),
            deadline,
            timeout: earlier(self.attempt.or(self.total).map(Timeout::span), total),
        }
    }

    /// When the first timeout of a call with these `running` attempts expires.
    pub(super) fn next(&self, running: &[RunningAttempt]) -> Option<Instant> {
        if running.is_empty() {
            return self.call();
        }
        let timeouts = |attempt| [self.total(attempt), self.attempt(attempt)];
        running.iter().flat_map(timeouts).flatten().min()
    }

    /// The first of the `running` attempts whose time is up. After a guess, it is marked as overdue.
    pub(super) fn expired(
        &mut self,
        spec: &CallSpec,
        running: &mut [RunningAttempt],
        now: Instant,
    ) -> Option<(usize, Expired)> {
        for attempt in &*running {
            self.record_progress(spec, attempt, now);
        }
        let is_over = |it: &RunningAttempt| self.total(it).is_some_and(|total| total <= now);
        let index = running
            .iter()
            .position(|it| is_over(it) || self.is_attempt_late(it, now))?;
        let attempt = &mut running[index];
        let is_default = matches!(self.attempt, Some(Timeout::Idle(_)));
        if is_over(attempt) || !is_default || attempt.has_failing_head {
            return Some((index, Expired::Limit));
        }
        attempt.is_overdue = true;
        Some((index, Expired::Guess))
    }

    fn is_attempt_late(&self, attempt: &RunningAttempt, now: Instant) -> bool {
        self.attempt(attempt).is_some_and(|timeout| timeout <= now)
    }

    /// The shortest limit that is sure to end an `attempt` that starts now, to tell the server.
    pub(super) fn limit(&self, rules: &Rules, attempt: &RunningAttempt) -> Option<Duration> {
        let total = match self.total {
            Some(Timeout::Idle(_)) if attempt.upload.is_some() => self.deadline,
            _ => self.total(attempt),
        };
        let total = total.map(|total| total - attempt.started);
        match rules.schedule().timeouts.attempt {
            TimeoutSetting::Set(Some(span)) | TimeoutSetting::Client(span) => {
                Some(total.map_or(span, |total| total.min(span)))
            }
            _ => total,
        }
    }

    /// Allows for an `attempt` that has started.
    pub(super) fn watch(&mut self, attempt: &RunningAttempt) -> &Self {
        self.resume(attempt.started);
        self.body_length = self.body_length.max(attempt.body_length);
        self
    }

    /// Corrects the `failure` of an `attempt` that has only run into one of our own limits.
    pub(super) fn blame(
        &mut self,
        spec: &CallSpec,
        attempt: &RunningAttempt,
        failure: &mut Classification,
        now: Instant,
    ) {
        self.record_progress(spec, attempt, now);
        if failure.class == Class::Success {
            return;
        }
        if self.is_late(now) {
            spec.protocol.blame_deadline(failure);
        } else if self.is_attempt_late(attempt, now) {
            return spec.protocol.blame_attempt_timeout(failure);
        }
        // A gRPC server that was told the deadline may give up a little before it.
        let is_near = |end: Instant| end - now <= now - attempt.started;
        let is_exceeded = failure.grpc_code == Some(code::DEADLINE_EXCEEDED);
        failure.is_callers_timeout =
            failure.expired || (is_exceeded && self.call().is_some_and(is_near));
    }

    /// Moves the default timeouts for what `attempt` has uploaded and received.
    fn record_progress(&mut self, spec: &CallSpec, attempt: &RunningAttempt, now: Instant) {
        self.waited_until = self
            .waited_until
            .max(attempt.received.unwrap_or(self.started));
        // The layer cannot measure a body of the user's own type.
        if !mem::replace(&mut self.has_read_length, true) {
            let stated = spec.head.content_length().unwrap_or_default();
            self.body_length = self.body_length.max(stated);
        }
        let progress = self.progress(attempt);
        if progress.bytes > self.furthest_bytes || attempt.id == self.furthest_id {
            (self.furthest_id, self.furthest_bytes) = (attempt.id, progress.bytes);
            if let Some(latest) = progress.latest() {
                self.last_progress = self.last_progress.max(latest.min(now));
            }
        }
    }

    /// When the call's time is up for a running `attempt`.
    fn total(&self, attempt: &RunningAttempt) -> Option<Instant> {
        self.total_with(|| self.progress(attempt).sent_by())
    }

    fn total_with(&self, sent_by: impl FnOnce() -> Option<Instant>) -> Option<Instant> {
        let total = self.total.map(|total| match total {
            Timeout::Fixed(span) => after(self.started, span),
            Timeout::Idle(span) => {
                let idle = after(self.last_progress.max(self.waited_until), span);
                sent_by().map_or(idle, |sent_by| {
                    idle.max(after(sent_by, DEFAULT_ATTEMPT_TIMEOUT))
                })
            }
        });
        earlier(total, self.deadline)
    }

    /// When the attempt timeout of `attempt` expires, unless that has been dealt with.
    fn attempt(&self, attempt: &RunningAttempt) -> Option<Instant> {
        match self.attempt? {
            Timeout::Fixed(span) => Some(after(attempt.started, span)),
            // The server may just be slow, so after one timeout the next attempt gets all the time.
            Timeout::Idle(_) if self.has_timed_out || attempt.is_overdue => None,
            Timeout::Idle(span) => {
                let moved = self.progress(attempt).latest().max(attempt.received);
                Some(after(moved.unwrap_or(attempt.started), span))
            }
        }
    }

    fn progress(&self, attempt: &RunningAttempt) -> Progress {
        match &attempt.upload {
            Some(upload) => upload.progress(),
            None => Progress::in_memory(self.body_length, attempt.started),
        }
    }
}

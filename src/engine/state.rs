//! What a call has to remember once something has gone wrong.

use std::time::Duration;

use super::AttemptInfo;
use super::classification::Delivery;
use super::decide::Situation;
use super::nested::InnerAttempts;
use crate::body::Progress;
use crate::classify::Wait;
use crate::limit::{CallLimits, Pause, Permit, ShutdownListener, Token};
use crate::policy::Rules;
use crate::time::Instant;
use crate::types::{Class, Outcome};

/// The part of a call's state that a success at the first attempt never needs.
#[derive(Default)]
pub(super) struct RetryState {
    /// Why no further attempt may start, whatever the running ones return.
    pub(super) halted: Option<Outcome>,
    /// Pays for the next attempt, from the decision to send it until it starts.
    pub(super) token: Option<Token>,
    /// Lets the next attempt go, from its admission until it starts.
    pub(super) permit: Option<Permit>,
    /// Whether this stay in a queue has been reported.
    pub(super) is_queued: bool,
    pub(super) shutdown_listener: ShutdownListener,
    /// How many attempts provably never left.
    pub(super) unsent: u32,
    /// The wait that the report gives if no other applies: the last one named, or the breaker's.
    pub(super) last_wait: Option<Pause>,
    /// How often a shared pause has held the call.
    pub(super) holds: u32,
    pub(super) has_retried_transparently: bool,
    /// The number of the attempt that the planned one replaces transparently.
    pub(super) replaced: Option<u32>,
    /// By how much the attempts' numbers are ahead of their count.
    pub(super) skipped_numbers: u32,
    /// When an upload last sent bytes that no attempt had sent before.
    pub(super) last_progress: Option<Instant>,
    /// The number of the attempt that has sent the most, and its bytes.
    furthest_upload: (u32, u64),
    /// The running attempts that have passed the default attempt timeout and were left to run.
    pub(super) overdue: Vec<u32>,
    /// Whether the default attempt timeout has ended an attempt.
    pub(super) was_cut: bool,
    /// The attempts that are buffering a response whose head is a failure, with the wait that it names.
    pub(super) failing_heads: Vec<(u32, Option<Duration>)>,
    pub(super) inner_attempts: InnerAttempts,
    /// The bytes that a download has received since its attempts were last renewed.
    pub(super) downloaded: u64,
    /// How many of its answers since then held less than was asked for.
    pub(super) short_parts: u64,
    /// How many sleeps the backoff has given.
    backoff_step: u32,
}

impl RetryState {
    /// Forgets all attempts, but not the waits that they were named.
    pub(super) fn renew(&mut self) {
        *self = Self::default();
    }

    /// Hands all that was reserved to the `attempt` that starts. Returns the number of the attempt that
    /// it replaces transparently.
    pub(super) fn start_planned(
        &mut self,
        attempt: &mut AttemptInfo,
        rules: &Rules,
        limits: &mut CallLimits,
    ) -> Option<u32> {
        attempt.permit = self.permit.take().unwrap_or_default();
        attempt.receipt = self.token.take().map(Token::spend).unwrap_or_default();
        self.is_queued = false;
        limits.visit(&attempt.permit, !rules.is_read);
        self.replaced.take()
    }

    /// Frees all that was reserved for the planned attempt.
    pub(super) fn release_planned(&mut self) {
        (self.token, self.permit) = (None, None);
        self.replaced = None;
    }

    /// Plans a transparent retry. It takes the number of the refused attempt, unless a hedge has
    /// taken a later one.
    pub(super) fn replace_transparently(&mut self, number: u32, is_latest: bool) {
        (self.has_retried_transparently, self.replaced) = (true, Some(number));
        self.skipped_numbers += u32::from(!is_latest);
    }

    pub(super) fn is_overdue(&self, attempt: &AttemptInfo) -> bool {
        self.overdue.contains(&attempt.number)
    }

    pub(super) fn has_failing_head(&self, attempt: &AttemptInfo) -> bool {
        self.failing_heads
            .iter()
            .any(|(number, _)| *number == attempt.number)
    }

    pub(super) fn record_progress(
        &mut self,
        attempt: &AttemptInfo,
        progress: Progress,
        now: Instant,
    ) {
        let (number, bytes) = self.furthest_upload;
        if progress.bytes > bytes || attempt.number == number {
            self.furthest_upload = (attempt.number, progress.bytes);
            self.last_progress = self
                .last_progress
                .max(progress.latest().map(|latest| latest.min(now)));
        }
    }

    /// Forgets an attempt that has ended. Returns the wait that its head had named.
    pub(super) fn forget(&mut self, attempt: &AttemptInfo) -> Option<Duration> {
        self.overdue.retain(|number| *number != attempt.number);
        let named = self
            .failing_heads
            .extract_if(.., |(number, _)| *number == attempt.number);
        named.last()?.1
    }

    /// Takes on the waits of the other calls of the stack, and for a write their tier.
    pub(super) fn follow_others(&mut self, rules: &Rules, limits: &mut CallLimits, now: Instant) {
        let others = self.inner_attempts.others();
        if let Some(wait) = others.wait {
            limits.waits_mut().hold_all(wait, now);
        }
        if let Some(pin) = others.pin.filter(|_| !rules.is_read) {
            limits.follow(vec![pin]);
        }
    }

    /// A wait of zero still counts at the moment when it is named, so that the report has it.
    pub(super) fn last_wait(&self, now: Instant) -> Option<Pause> {
        self.last_wait
            .filter(|pause| pause.since == now || !pause.left(now).is_zero())
    }

    /// Adds the backoff to the `situation` after a failure, which may have named a `wait`.
    pub(super) fn add_backoff(
        &mut self,
        situation: &mut Situation,
        wait: Option<Wait>,
        delivery: Delivery,
        rules: &Rules,
        limits: &mut CallLimits,
    ) {
        // Another endpoint has no need of a rest.
        if situation.class != Class::Transient || situation.has_untried_endpoint {
            return;
        }
        if situation.server_wait.is_none() {
            limits.start_round();
        }
        if let Some(Wait::Exactly(_)) = wait {
            // gRPC's pushback is waited exactly, and restarts the backoff.
            self.backoff_step = 0;
            situation
                .server_wait
                .iter_mut()
                .for_each(|wait| wait.spread = Duration::ZERO);
        } else if !rules.schedule().skips_backoff || delivery == Delivery::NotSent {
            self.backoff_step = self.backoff_step.saturating_add(1);
            situation.backoff = rules
                .schedule()
                .backoff
                .delay(self.backoff_step, rules.draw());
        }
    }
}

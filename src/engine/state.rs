//! What a call has to remember once something has gone wrong.

use std::time::Duration;

use crate::limit::{Pause, Token};
use crate::policy::Rules;
use crate::time::Instant;
use crate::types::Outcome;

/// The part of a call's state that a success at the first attempt never needs.
#[derive(Default)]
pub(super) struct RetryState {
    pub(super) planned: Option<Planned>,
    /// Whether any attempt that has ended may have reached the server's application.
    pub(super) may_have_applied: bool,
    /// Why no further attempt may start, whatever the running ones return.
    pub(super) halted: Option<Outcome>,
    /// Pays for the next attempt, from the decision to send it until it starts.
    pub(super) token: Option<Token>,
    /// How often a shared pause has held the call.
    pub(super) holds: u32,
    pub(super) has_retried_transparently: bool,
    /// When an upload last made progress.
    pub(super) last_progress: Option<Instant>,
    /// The bytes that a download has received since its attempts were last renewed.
    pub(super) downloaded: u64,
    /// How many sleeps the backoff has given.
    backoff_step: u32,
    /// Of all waits that apply to this call, the one that ends last.
    pause: Option<Pause>,
}

/// An attempt that waits for its time.
#[derive(Clone, Copy)]
pub(super) enum Planned {
    /// A parallel copy, if the rules allow one when the time has come.
    Hedge(Instant),
    /// An attempt that is decided on and paid for.
    Send(Instant),
    /// The same, when its time has come.
    Due,
}

impl RetryState {
    /// Keeps `pause`, unless the call already has to wait longer.
    pub(super) fn extend_pause(&mut self, pause: Pause, now: Instant) {
        self.pause = Some(pause.or_later(self.pause, now));
    }

    /// A wait of zero still counts at the moment when it is named, so that the report has it.
    pub(super) fn pause(&self, now: Instant) -> Option<Pause> {
        self.pause
            .filter(|pause| pause.since == now || !pause.left(now).is_zero())
    }

    pub(super) fn next_backoff(&mut self, rules: &Rules) -> Duration {
        self.backoff_step = self.backoff_step.saturating_add(1);
        rules
            .schedule()
            .backoff
            .delay(self.backoff_step, rules.draw())
    }

    pub(super) fn restart_backoff(&mut self) {
        self.backoff_step = 0;
    }
}

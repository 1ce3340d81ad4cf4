//! When an attempt or the call must end, and when the next attempt may start.

use super::{Call, RetryState};
#[allow(unused)]
use crate::call::flight::AttemptInfo;
use crate::classify::Safety;
use crate::limit::Pause;
use crate::policy::{DefaultTimeouts, Timeout};
use crate::time::{Instant, after, earlier};
use crate::types::{Outcome, Report};

impl Call {
    #[inline]
    pub(crate) fn deadline(&self) -> Option<Instant> {
        let (moved, inherited) = self
            .past
            .as_ref()
            .map_or((None, None), |past| (past.moved, past.inherited));
        let total = self.settings().timeouts.total(self.defaults());
        earlier(
            total.map(|total| total.expiry(self.started, moved)),
            inherited,
        )
    }

    /// When the time of a [routine](Self::is_routine) attempt is up.
    #[inline]
    pub(in crate::call) fn first_expiry(&self) -> Option<Instant> {
        let (timeouts, defaults) = (&self.settings().timeouts, self.defaults());
        let spans = [timeouts.attempt(defaults), timeouts.total(defaults)];
        spans
            .into_iter()
            .flatten()
            .map(Timeout::span)
            .min()
            .map(|span| after(self.started, span))
    }

    #[inline]
    pub(in crate::call) fn attempt_deadline(&self, ticket: &AttemptInfo) -> Option<Instant> {
        let timeout = self.settings().timeouts.attempt(self.defaults())?;
        Some(timeout.expiry(ticket.started, ticket.moved()))
    }

    pub(crate) fn is_late(&self, now: Instant) -> bool {
        self.deadline().is_some_and(|deadline| deadline <= now)
    }

    #[inline]
    pub(in crate::call) fn note_progress(&mut self, moved: Option<Instant>) {
        if moved.is_some() {
            let past = self.past();
            past.moved = past.moved.max(moved);
        }
    }

    /// Starts the total timeout afresh, for a download that has moved.
    pub(crate) fn restart_clock(&mut self, now: Instant) {
        self.started = now;
    }

    /// Forgets all attempts but the running one, for a download that has moved far.
    pub(crate) fn renew(&mut self) {
        self.journal().0.report = Report::unstarted(Outcome::Success);
        let inherited = self.past().inherited;
        *self.past() = RetryState {
            inherited,
            ..RetryState::default()
        };
        self.attempts = 1;
    }

    /// When an attempt that starts `now` is to get a parallel copy.
    #[inline]
    pub(in crate::call) fn hedge_time(&self, now: Instant) -> Option<Instant> {
        let delay = match self.plan() {
            Some(plan) => plan
                .hedging_delay
                .filter(|_| self.safety != Safety::Forbidden),
            None => self
                .settings()
                .hedge_after
                .filter(|_| self.safety == Safety::Hedgeable),
        };
        delay.map(|delay| after(now, delay))
    }

    #[inline]
    pub(super) fn defaults(&self) -> DefaultTimeouts {
        match self.grpc {
            Some(_) => DefaultTimeouts::Neither,
            None if self.is_repeatable() => DefaultTimeouts::Both,
            None => DefaultTimeouts::TotalOnly,
        }
    }

    #[inline]
    pub(super) fn shared_pause(&self, now: Instant) -> Option<Pause> {
        self.settings()
            .shared
            .pauses
            .as_ref()?
            .current(self.partition, now)
    }

    pub(super) fn own_pause(&self, now: Instant) -> Option<Pause> {
        let pause = self.past.as_ref()?.pause?;
        (pause.since == now || !pause.left(now).is_zero()).then_some(pause)
    }
}

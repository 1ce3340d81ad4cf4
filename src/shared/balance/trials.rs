//! When a tier that is down gets a call, although that could wait for the other tier or be retried there.
//!
//! A call that could wait for its turn must not be lost. But if all wait, none shows that the tier is back.
//! So one goes there now and then, as a *trial*.

use std::time::Duration;

use crate::rt::Instant;

/// A call is risked on a trial only to end a wait of this length, and at most this often.
pub(crate) const TRIAL_GAP: Duration = Duration::from_secs(1);

/// After this long without an attempt, a tier that fails again has a new outage, unless the old one was longer.
const FORGET_AFTER: Duration = Duration::from_secs(10 * 60);

/// The first and the last attempt that a tier has had since it served one.
#[derive(Clone, Copy)]
pub(crate) struct Unserved {
    pub(crate) since: Instant,
    last: Instant,
}

/// What a call loses if it is a trial that fails.
#[derive(Clone, Copy)]
pub(crate) enum Stake {
    /// It would end unsent otherwise.
    Nothing,
    Attempt,
    Call,
}

impl Unserved {
    /// The `earlier` attempts, and one more.
    pub(crate) fn add(earlier: Option<Self>, now: Instant) -> Self {
        let recent = earlier
            .filter(|it| now - it.last <= FORGET_AFTER.max(it.gap(Stake::Call).saturating_mul(2)));
        Self {
            since: recent.map_or(now, |it| it.since),
            last: now,
        }
    }

    pub(crate) fn is_trial_due(self, stake: Stake, now: Instant) -> bool {
        now - self.last >= self.gap(stake)
    }

    /// The time between trials. It grows with the outage, so that one of an hour costs about 12 calls, or 45 attempts.
    pub(crate) fn gap(self, stake: Stake) -> Duration {
        let down_for = self.last - self.since;
        match stake {
            Stake::Nothing => TRIAL_GAP,
            Stake::Attempt => (TRIAL_GAP / 10).max(down_for / 4),
            Stake::Call => TRIAL_GAP.max(down_for),
        }
    }
}

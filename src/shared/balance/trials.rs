//! When a tier that is down gets a call, although pacing could hold that for the other tier.
//!
//! A call that could wait for its turn must not be lost. But if all wait, none shows that the tier is back.
//! So one goes there now and then, as a *trial*.

use std::time::Duration;

use crate::rt::Instant;

/// A call is risked on a trial only to end a wait of this length, and at most this often.
pub(crate) const TRIAL_GAP: Duration = Duration::from_secs(1);

/// The first and the last attempt that a tier has had since it answered one.
#[derive(Clone, Copy)]
pub(crate) struct Unanswered {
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

impl Unanswered {
    /// The `earlier` attempts, and one more. After a long time with none, the tier may have been well meanwhile.
    pub(crate) fn add(earlier: Option<Self>, now: Instant) -> Self {
        let recent = earlier.filter(|it| (now - it.last) / 4 <= it.gap(Stake::Call));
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

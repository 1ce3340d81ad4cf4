//! How much time a call must have left when it leaves a queue.
//!
//! A queue that stays long gives each turn to the call that has waited longest. If the calls have deadlines, that one
//! has next to no time left, so all fail although the server works at its limit. Such calls end unsent instead.
//! A timeout around the layer is unknown here. It shows only in calls that are dropped soon after their turn.

use std::time::Duration;

/// For each call that is dropped so, this many of the newest go first. Two drops may be chance.
const TURNS_FOR_A_DROP: u32 = 16;
const CHANCE_DROPS: u32 = 2;

/// The default needs no time. It holds until a call has met its deadline, or the server is overloaded.
#[derive(Clone, Copy, Default)]
pub(crate) struct AnswerTime {
    pub(super) needed: Duration,
    /// A call whose total timeout is less than this would be too late even without a wait.
    /// So it must be of a quicker kind, of which nothing is known.
    pub(super) least_total: Duration,
    /// Whether the last attempt has run out of time all the same. The newest call then gets the next turn.
    pub(crate) has_just_run_out: bool,
}

impl AnswerTime {
    /// For a call with this `total` timeout.
    pub(crate) fn of_call(self, total: Duration) -> Duration {
        self.needed * u32::from(total >= self.least_total)
    }
}

/// The calls that were lately dropped soon after their turn, as a leaky bucket.
#[derive(Default)]
pub(super) struct Drops(u32);

impl Drops {
    /// Counts an attempt that has ended.
    pub(super) fn add(&mut self, is_dropped: bool) {
        self.0 = match is_dropped {
            true => self.0.min(CHANCE_DROPS * TURNS_FOR_A_DROP) + TURNS_FOR_A_DROP,
            false => self.0.saturating_sub(1),
        };
    }

    pub(super) fn are_many(&self) -> bool {
        self.0 > CHANCE_DROPS * TURNS_FOR_A_DROP
    }
}

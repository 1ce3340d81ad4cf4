//! How much time a call must have left when it leaves a queue.
//!
//! A queue that stays long gives each turn to the call that has waited longest. If the calls have deadlines, that one
//! has next to no time left, so all fail although the server works at its limit. Such calls end unsent instead.

use std::time::Duration;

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

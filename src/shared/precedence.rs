//! Where a call stands in a queue, and how much of a quota it needs.
//!
//! Logins, lookups and health checks go first, so that they never wait behind the calls that wait for them.

use std::num::NonZeroU32;
use std::ops::{Add, Sub};

use crate::types::Priority;

/// One for the calls that go first, and one for each priority.
pub(super) const RANKS: usize = 4;

pub(super) const HIGH_RANK: usize = 1;

/// The units that a call uses of a quota, if its caller has said so.
pub(crate) type GivenCost = Option<NonZeroU32>;

/// Some calls, and their costs together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Load {
    pub(super) calls: u64,
    pub(super) cost: u64,
}

impl Load {
    /// That of one call.
    pub(super) fn of(cost: GivenCost) -> Self {
        Self {
            calls: 1,
            cost: cost.map_or(1, |it| it.get().into()),
        }
    }
}

impl Add for Load {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            calls: self.calls + other.calls,
            cost: self.cost + other.cost,
        }
    }
}

impl Sub for Load {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            calls: self.calls - other.calls,
            cost: self.cost - other.cost,
        }
    }
}

tokio::task_local! {
    static GOES_FIRST: ();
}

/// Runs some `work`, whose calls go to the front of any queue.
pub(crate) async fn going_first<F: Future>(work: impl FnOnce() -> F) -> F::Output {
    GOES_FIRST.scope((), async { work().await }).await
}

/// The rank of a call that is made now. The lowest is served first, and 0 is that of such work.
pub(super) fn rank(priority: Priority) -> usize {
    match priority {
        _ if GOES_FIRST.try_get().is_ok() => 0,
        Priority::High => HIGH_RANK,
        Priority::Normal => 2,
        Priority::Low => 3,
    }
}

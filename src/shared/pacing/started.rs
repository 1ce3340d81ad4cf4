//! What a learnt gate knows of an attempt that is in flight.

use crate::shared::GivenCost;

/// Marks an attempt that has started at another gate.
pub(super) const ADOPTED: u32 = u32::MAX;

#[derive(Clone, Copy, Default)]
pub(super) struct Started {
    /// How many attempts of its key have started before it.
    pub(super) number: u64,
    /// How many were in flight then, or else [`ADOPTED`].
    pub(super) ahead: u32,
    pub(super) cost: GivenCost,
    pub(super) is_probe: bool,
    /// Whether an earlier attempt of its call was refused, and how many were shed. These are set when this one ends.
    pub(super) was_refused: bool,
    pub(super) times_shed: u8,
    /// Whether its call has waited for longer than it has run. That is set then too.
    pub(super) was_mostly_queued: bool,
    /// Whether it is refused, and its route has had no success since an earlier refusal. So is that.
    pub(super) is_route_refused: bool,
    /// Whether it comes from another gate, where calls wait that may follow it.
    pub(super) had_queue: bool,
}

/// The attempts that are in flight beside one that has ended.
#[derive(Clone, Copy, Default)]
pub(super) struct InFlight {
    /// At its start.
    pub(super) ahead: f64,
    /// Now, and at least so many of those have started before it.
    pub(super) others: f64,
    pub(super) older: f64,
    /// Those that slow start holds, which are about to go.
    pub(super) held: f64,
}

impl InFlight {
    /// Some of those that were ahead may have been answered while its own answer was on its way.
    pub(super) fn most(self) -> f64 {
        self.ahead.max(self.others)
    }
}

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
    /// Whether an earlier attempt of its call was refused. It is set when this one ends.
    pub(super) was_refused: bool,
    /// Whether it comes from another gate, where calls wait that may follow it.
    pub(super) had_queue: bool,
}

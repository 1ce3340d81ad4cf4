//! A rate that the user has stated.

use std::time::Duration;

use crate::shared::precedence::Load;

/// The `most` that may start in any `period`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StatedRate {
    pub(super) unit: Unit,
    pub(super) most: u32,
    pub(super) period: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unit {
    Attempts,
    Cost,
}

impl Unit {
    pub(super) fn of(self, load: Load) -> u64 {
        match self {
            Self::Attempts => load.calls,
            Self::Cost => load.cost,
        }
    }
}

//! The two tiers of a set of endpoints, and what keeps a write in one of them.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tier {
    Primary,
    Fallback,
}

impl Tier {
    pub(crate) fn other(self) -> Self {
        match self {
            Self::Primary => Self::Fallback,
            Self::Fallback => Self::Primary,
        }
    }
}

/// Where a write may have been applied.
#[derive(Clone, Copy)]
pub(crate) struct TierPin {
    /// The hashes that stand for the set and for the endpoint.
    pub(crate) set: u64,
    pub(crate) endpoint: u64,
    pub(crate) tier: Tier,
}

impl TierPin {
    pub(crate) fn is_same_tier(&self, other: &Self) -> bool {
        (self.set, self.tier) == (other.set, other.tier)
    }
}

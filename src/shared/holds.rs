//! What holds a call whatever its stages: the waits that servers have asked for.

use super::{Pause, Scope, Waits};
use crate::rt::Instant;
use crate::types::Tier;

pub(super) struct Holds {
    pub(super) scope: Scope,
    /// Its own copy of each wait that applies to it, so that no reload or eviction makes it early.
    pub(super) waits: Option<Box<Waits>>,
}

impl Holds {
    pub(super) fn new(scope: Scope) -> Self {
        Self { scope, waits: None }
    }

    pub(super) fn waits(&self) -> &Waits {
        self.waits.as_deref().unwrap_or(Waits::NONE)
    }

    pub(super) fn waits_mut(&mut self) -> &mut Waits {
        self.waits.get_or_insert_default()
    }

    /// The wait of a call without endpoints, which has one tier.
    pub(super) fn pause_of_origin(&self, now: Instant) -> Option<Pause> {
        self.waits
            .as_ref()?
            .of(Tier::Primary, self.scope.origin, now)
    }
}

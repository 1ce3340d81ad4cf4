//! The waits that hold one call.

use crate::rt::Instant;
use crate::shared::{Key, Pause};
use crate::types::Tier;

/// The wait of a further endpoint holds the call everywhere.
const MAX_ORIGINS: usize = 64;

/// The longest wait for each tier, and for each endpoint that has asked for one.
#[derive(Clone, Default)]
pub(crate) struct Waits {
    tiers: [Option<Pause>; 2],
    origins: Vec<(Key, Pause)>,
    /// What the report gives if no other applies: the last one asked for, or the breaker's.
    pub(crate) last: Option<Pause>,
}

impl Waits {
    pub(crate) const NONE: &Self = &Self {
        tiers: [None; 2],
        origins: Vec::new(),
        last: None,
    };

    pub(crate) fn is_empty(&self) -> bool {
        self.tiers == [None; 2] && self.origins.is_empty()
    }

    /// The longest wait that still holds for a whole tier.
    pub(crate) fn longest(&self, now: Instant) -> Option<Pause> {
        let longest = Pause::later(self.tiers[0], self.tiers[1], now);
        longest.filter(|pause| pause.holds(now))
    }

    /// The wait that still holds for this `origin` in this `tier`.
    pub(crate) fn of(&self, tier: Tier, origin: Key, now: Instant) -> Option<Pause> {
        let own = self.origins.iter().find(|(key, _)| *key == origin);
        let longest = Pause::later(self.tiers[tier as usize], own.map(|(_, pause)| *pause), now);
        longest.filter(|pause| pause.holds(now))
    }

    /// Takes on the waits of another call of the same request, whose tiers may be other ones.
    pub(crate) fn merge(&mut self, other: &Self, now: Instant) {
        self.hold_all(other.longest(now), now);
        for &(origin, pause) in &other.origins {
            self.hold_origin(origin, pause, now);
        }
    }

    pub(crate) fn hold_all(&mut self, pause: Option<Pause>, now: Instant) {
        self.tiers = self.tiers.map(|own| Pause::later(own, pause, now));
    }

    pub(crate) fn hold_tier(&mut self, tier: Tier, pause: Pause, now: Instant) {
        let own = &mut self.tiers[tier as usize];
        *own = Pause::later(*own, Some(pause), now);
    }

    pub(crate) fn hold_origin(&mut self, origin: Key, pause: Pause, now: Instant) {
        self.origins.retain(|(_, pause)| pause.holds(now));
        let has_room = self.origins.len() < MAX_ORIGINS;
        match self.origins.iter_mut().find(|(key, _)| *key == origin) {
            Some((_, own)) if own.left(now) > pause.left(now) => {}
            Some((_, own)) => *own = pause,
            None if has_room => self.origins.push((origin, pause)),
            None => self.hold_all(Some(pause), now),
        }
    }
}

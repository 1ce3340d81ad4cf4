//! The waits that hold one call, and the places that have turned it away for good.

use std::time::Duration;

use crate::rt::Instant;
use crate::shared::balance::discovery::MAX_ENDPOINTS;
use crate::shared::{Key, Pause};
use crate::types::Tier;

/// The wait of a further endpoint holds the call everywhere.
const MAX_ORIGINS: usize = 64;
/// Both tiers can have this many endpoints. A further one displaces the oldest, which may well have left its list.
const MAX_BARRED: usize = 2 * MAX_ENDPOINTS;

/// A call's own copy of each wait that applies to it, so that no reload or eviction makes it early.
///
/// Boxed, since most calls have none.
#[derive(Clone, Default)]
pub(crate) struct Waits(Option<Box<Known>>);

/// The longest wait for each tier, and for each endpoint that has asked for one.
#[derive(Clone, Default)]
struct Known {
    tiers: [Option<Pause>; 2],
    origins: Vec<(Key, Pause)>,
    /// What the report gives if no other applies: the last one asked for, or the breaker's.
    last: Option<Pause>,
    /// The endpoints that it does not ask again.
    barred: Vec<Key>,
    /// The tier that it keeps away from, until the other has turned it away too.
    barred_tier: Option<Tier>,
}

impl Waits {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub(crate) fn last(&self) -> Option<Pause> {
        self.0.as_ref()?.last
    }

    pub(crate) fn set_last(&mut self, pause: Pause) {
        self.0.get_or_insert_default().last = Some(pause);
    }

    /// The longest wait that still holds for a whole tier.
    pub(crate) fn longest(&self, now: Instant) -> Option<Pause> {
        let [primary, fallback] = self.0.as_ref()?.tiers;
        Pause::later(primary, fallback, now).filter(|pause| pause.holds(now))
    }

    /// How long until no tier and no endpoint holds the call.
    pub(crate) fn left_anywhere(&self, now: Instant) -> Duration {
        let origins = self.0.iter().flat_map(|it| &it.origins);
        let all = origins.map(|(_, pause)| *pause).chain(self.longest(now));
        all.map(|it| it.left(now)).max().unwrap_or_default()
    }

    /// The wait that still holds for this `origin` in this `tier`.
    pub(crate) fn of(&self, tier: Tier, origin: Key, now: Instant) -> Option<Pause> {
        let Known { tiers, origins, .. } = &**self.0.as_ref()?;
        let own = origins.iter().find(|(key, _)| *key == origin);
        let longest = Pause::later(tiers[tier as usize], own.map(|(_, pause)| *pause), now);
        longest.filter(|pause| pause.holds(now))
    }

    pub(crate) fn is_barred(&self, tier: Tier, origin: Key) -> bool {
        (self.0.iter()).any(|it| it.barred_tier == Some(tier) || it.barred.contains(&origin))
    }

    pub(crate) fn has_barred_tier(&self) -> bool {
        self.0.iter().any(|it| it.barred_tier.is_some())
    }

    /// Keeps the call from an `origin` for good. If that is its first, it keeps away from this whole `tier` too.
    pub(crate) fn bar(&mut self, origin: Key, tier: Option<Tier>) {
        let known = self.0.get_or_insert_default();
        known.barred_tier = tier.filter(|_| known.barred.is_empty());
        if known.barred.len() == MAX_BARRED {
            known.barred.remove(0);
        }
        known.barred.push(origin);
    }

    /// Takes on the waits of another call of the same request, whose tiers may be other ones.
    pub(crate) fn merge(&mut self, other: &Self, now: Instant) {
        self.hold_all(other.longest(now), now);
        for &(origin, pause) in other.0.iter().flat_map(|it| &it.origins) {
            self.hold_origin(origin, pause, now);
        }
    }

    pub(crate) fn hold_all(&mut self, pause: Option<Pause>, now: Instant) {
        if let Some(pause) = pause {
            self.hold_tier(Tier::Primary, pause, now);
            self.hold_tier(Tier::Fallback, pause, now);
        }
    }

    pub(crate) fn hold_tier(&mut self, tier: Tier, pause: Pause, now: Instant) {
        let own = &mut self.0.get_or_insert_default().tiers[tier as usize];
        *own = Pause::later(*own, Some(pause), now);
    }

    pub(crate) fn hold_origin(&mut self, origin: Key, pause: Pause, now: Instant) {
        let origins = &mut self.0.get_or_insert_default().origins;
        origins.retain(|(_, pause)| pause.holds(now));
        let has_room = origins.len() < MAX_ORIGINS;
        match origins.iter_mut().find(|(key, _)| *key == origin) {
            Some((_, own)) if own.left(now) > pause.left(now) => {}
            Some((_, own)) => *own = pause,
            None if has_room => origins.push((origin, pause)),
            None => self.hold_all(Some(pause), now),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn beyond_the_limit_the_oldest_endpoint_is_no_longer_barred() {
        let mut waits = Waits::default();
        for number in 0..=MAX_BARRED as u64 {
            waits.bar(number.into(), None);
        }
        let is_barred = |number: u64| waits.is_barred(Tier::Primary, number.into());
        assert_eq!(
            [0, 1, MAX_BARRED as u64].map(is_barred),
            [false, true, true]
        );
    }
}

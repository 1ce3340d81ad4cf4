//! Which endpoints an attempt may use, and how well each suits it.
//!
//! - A retry goes to an untried endpoint at once, with no backoff. If all have been tried or are down, the
//!   call backs off first, and then before each further retry. So does a call whose retry gets a 429.
//!   One that turns every call down counts as tried.
//! - If there is time, it also backs off before another primary endpoint once it has failed on three, or the
//!   set has had 20 failures on several among its last 64 results, or three 429s in a row, or pacing has found it overloaded.
//! - The fallback is used only when no primary endpoint is left for the call, or pacing has found that
//!   tier's quota used up. It also gets the last attempt of a call that has failed on three, or the next if no
//!   count limits them, and any retry or copy while the primary endpoints seem to hang. If both tiers do, they take turns.
//!   A retry skips a fallback that was down a moment ago.
//! - **A write in doubt stays in its tier**, since another region may not know its key. Every method but
//!   GET, HEAD, OPTIONS and QUERY counts as a write here.
//! - `Retry-After` on a 503 or UNAVAILABLE keeps that route away from that endpoint, unless the route has
//!   worked and no other is well. For a fallback, only another fallback counts. Other routes avoid the endpoint while
//!   they have another to go to.
//! - Any other wait is taken for a quota. It keeps the call away from the whole tier, and with
//!   `shared_pause` every call. If the other tier is down, a call sits the wait out, unless it is too long.
//! - A request that is safe to repeat also moves on after a bad certificate or a 421. With `retry_unsent`,
//!   any request moves on after a 421, as RFC 9110 allows. It never returns to that endpoint.
//! - The same holds after a 429 that no wait cures. The call then keeps to the other tier, until that turns it away too.

use smallvec::SmallVec;

use super::member::Member;
use super::pool::{Pool, SAMPLE, shuffled};
use crate::rt::Instant;
use crate::shared::{Key, Pause, SharedPauses, Waits};
use crate::types::Tier;

/// What one call may use.
#[derive(Clone, Copy)]
pub(crate) struct Constraints<'a> {
    pub(crate) route: Key,
    /// Sorted.
    pub(crate) tried: &'a [Key],
    /// Whether another of its attempts is running.
    pub(crate) is_copy: bool,
    /// Whether it may use each tier.
    pub(crate) tiers: [bool; 2],
    pub(crate) waits: &'a Waits,
    /// Whether it also keeps to the waits that endpoints have asked of other calls.
    pub(crate) shares_waits: bool,
    pub(crate) now: Instant,
}

/// The waits that endpoints have asked for on a 503. One outlasts its endpoint's place in the list.
#[derive(Default)]
pub(crate) struct EndpointWaits(pub(crate) SharedPauses);

/// How well an endpoint suits an attempt. The least is the best, and the first field counts most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    /// This call could not connect to it, or has an attempt that hangs there. A fallback that is down stands for all.
    pub(super) is_dead: bool,
    /// A retry or a copy counts one that seems to hang as ejected, too.
    pub(crate) is_ejected: bool,
    /// Another call could not connect to it, and this one has no attempts to spare. Or this one hangs there.
    pub(super) is_down: bool,
    /// A retry counts one that turns every call down as tried, too.
    pub(crate) is_tried: bool,
    /// It has asked another route to wait, and has answered none since. Or it seems to hang, and so is not probed.
    pub(super) is_avoided: bool,
    /// It is untried but seems to be down, and its tier has had the last attempt. So if both tiers are, they take turns.
    pub(super) has_had_turn: bool,
    pub(super) is_fallback: bool,
    /// It has just failed or seems to hang, and the same again would lose this call.
    pub(super) is_risky: bool,
}

impl Rank {
    pub(crate) fn tier(self) -> Tier {
        if self.is_fallback {
            Tier::Fallback
        } else {
            Tier::Primary
        }
    }

    pub(crate) fn is_well(self) -> bool {
        !(self.is_dead || self.is_ejected || self.is_down)
    }

    /// Whether no other in its list can be better.
    fn is_best_of_list(self) -> bool {
        !(self.is_dead || self.is_down || self.is_tried || self.is_avoided || self.is_risky)
    }
}

impl Constraints<'_> {
    /// The same without this `tier`, if there is one.
    pub(crate) fn without(mut self, tier: Option<Tier>) -> Self {
        if let Some(tier) = tier {
            self.tiers[tier as usize] = false;
        }
        self
    }

    /// The wait until any endpoint that `is_wanted` may be asked.
    pub(crate) fn pause(
        &self,
        pool: &Pool,
        waits: &EndpointWaits,
        is_wanted: impl Fn(&Member) -> bool,
    ) -> Option<Pause> {
        let mut shortest: Option<Pause> = None;
        if !self.has_waits(waits) {
            return None;
        }
        for member in self
            .members(pool)
            .filter(|it| is_wanted(it) && !self.is_barred(it))
        {
            let pause = self.pause_of(member, waits)?;
            if shortest.is_none_or(|other| pause.left(self.now) < other.left(self.now)) {
                shortest = Some(pause);
            }
        }
        shortest
    }

    /// Whether there are endpoints in its tiers, and all have turned the call away for good.
    pub(crate) fn is_barred_everywhere(&self, pool: &Pool) -> bool {
        let mut members = self.members(pool).peekable();
        members.peek().is_some() && members.all(|it| self.is_barred(it))
    }

    /// A few members with their `rank`, among which are the best ones or as good as those.
    ///
    /// `draw` is a uniform number from 0 up to 1.
    pub(crate) fn sample(
        &self,
        pool: &Pool,
        rank: impl Fn(usize) -> Option<(usize, Rank)>,
        draw: f64,
    ) -> SmallVec<[(usize, Rank); SAMPLE]> {
        if pool.members().len() <= SAMPLE {
            return (0..pool.members().len()).filter_map(rank).collect();
        }
        let mut found = SmallVec::<[(usize, Rank); SAMPLE]>::new();
        for list in pool.lists(self.tiers) {
            // Tried ones only if the list has no other.
            let is_tried =
                |index: &usize| self.tried.binary_search(&pool[*index].endpoint.key).is_ok();
            let before = found.len();
            for wants_tried in [false, true] {
                let wanted = shuffled(list, draw).filter(|index| is_tried(index) == wants_tried);
                // While most that are not yet ejected fail, it searches on for one that does not.
                let ranked = (wanted.filter_map(&rank).enumerate())
                    .take_while(|(count, (_, rank))| *count < SAMPLE || !rank.is_ejected)
                    .filter(|(count, (_, rank))| *count < SAMPLE || rank.is_best_of_list());
                for (_, ranked) in ranked {
                    found.push(ranked);
                    let best = found.iter().filter(|(_, rank)| rank.is_best_of_list());
                    if best.count() == 2 {
                        return found;
                    }
                }
                if found.len() > before {
                    break;
                }
            }
        }
        found
    }

    /// False if no server has ever asked for a wait, as is usual.
    pub(super) fn has_waits(&self, waits: &EndpointWaits) -> bool {
        waits.0.is_used() || !self.waits.is_empty()
    }

    fn members<'a>(&self, pool: &'a Pool) -> impl Iterator<Item = &'a Member> {
        pool.lists(self.tiers).flatten().map(|index| &pool[*index])
    }

    pub(super) fn is_barred(&self, member: &Member) -> bool {
        (self.waits).is_barred(member.endpoint.tier, member.endpoint.key)
    }

    pub(super) fn pause_of(&self, member: &Member, waits: &EndpointWaits) -> Option<Pause> {
        let (endpoint, now) = (&member.endpoint, self.now);
        let own = self.waits.of(endpoint.tier, endpoint.key, now);
        let shared = self
            .shares_waits
            .then(|| waits.of(member, Some(self.route), now));
        Pause::later(own, shared.flatten(), now)
    }
}

impl EndpointWaits {
    pub(crate) fn record(&self, endpoint: Key, route: Key, pause: Pause) {
        for route in [None, Some(route)] {
            self.0.announce(Key::of(&(endpoint, route)), pause);
        }
    }

    /// The wait that `member` has asked of this `route`, or else of any.
    pub(crate) fn of(&self, member: &Member, route: Option<Key>, now: Instant) -> Option<Pause> {
        self.0
            .current(|| Key::of(&(member.endpoint.key, route)), now)
    }
}

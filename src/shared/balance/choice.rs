//! Which endpoints suit an attempt, and when it may probe one that has failed.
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
//!
//! A probe should not cost a call, so the layer uses a call that would be retried if it failed. Any other,
//! such as a POST without a key or a last attempt, avoids an endpoint from its first failure on, and also
//! one that seems to hang. While the budget is too low to retry all attempts at failing endpoints, every
//! call is that careful.
//!
//! If only such calls come, at most one in 20 is risked on a probe, and fewer if there are more than four
//! endpoints. After further losses the share falls to one in 320, until a minute has passed and the
//! endpoint no longer counts as slow. With a health check, none is risked while the check fails.
//! But any call probes if all endpoints are ejected, or only a fallback is left that turns every call down or has only hung.

use std::time::Duration;

use smallvec::SmallVec;

use super::health::{Moment, RISK_GAP};
use super::load::Age;
use super::member::Member;
use super::pool::{Pool, SAMPLE, shuffled};
use crate::rt::Instant;
use crate::shared::{Candidate, Ejection, Key, Pause, SharedPauses, Verdict, Waits};
use crate::types::Tier;

/// While repeatable requests come at least this often, they alone try an endpoint that has failed.
const REPEATABLE_GAP: Duration = Duration::from_secs(1);

/// Retries avoid an endpoint for this long after another call could not connect to it. The second is for the
/// fallback, to which no first attempt may be going to find out.
const DOWN_FOR: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(4)];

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

/// Keeps down the calls that are lost to probes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Risks {
    /// How many calls could have been risked on a probe and were not, and how many when one last was.
    spared: u64,
    last_risk: Option<u64>,
    pub(crate) last_repeatable: Option<Instant>,
}

/// How well an endpoint suits an attempt. The least is the best, and the first field counts most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    /// This call could not connect to it, or has an attempt that hangs there. A fallback that is down stands for all.
    is_dead: bool,
    /// A retry or a copy counts one that seems to hang as ejected, too.
    pub(crate) is_ejected: bool,
    /// Another call could not connect to it, and this one has no attempts to spare. Or this one hangs there.
    is_down: bool,
    /// A retry counts one that turns every call down as tried, too.
    pub(crate) is_tried: bool,
    /// It has asked another route to wait, and has answered none since. Or it seems to hang, and so is not probed.
    is_avoided: bool,
    /// It is untried but seems to be down, and its tier has had the last attempt. So if both tiers are, they take turns.
    has_had_turn: bool,
    is_fallback: bool,
    /// It has just failed or seems to hang, and the same again would lose this call.
    is_risky: bool,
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

    /// A retry that `is_careful` of its few attempts probes only if no endpoint is well and untried. The fallback
    /// is probed once calls need it, and else only if `is_trial_due`.
    pub(crate) fn is_worth_probing(
        self,
        best: Self,
        is_careful: bool,
        is_trial_due: impl Fn() -> bool,
    ) -> bool {
        let is_needed = best.is_ejected || best.is_tried;
        (self.is_ejected || (self.is_risky && !best.is_risky))
            && !self.is_tried
            && self.is_avoided <= best.is_avoided
            && (self.is_fallback <= best.is_fallback || best.is_ejected || is_trial_due())
            && (!is_careful || is_needed)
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

    /// Gives the rank of the member at an index, unless the call may not use it now.
    pub(crate) fn ranking<'a>(
        &'a self,
        pool: &'a Pool,
        waits: &'a EndpointWaits,
        has_had_turn: impl Fn(&Member, bool) -> bool + 'a,
        is_silent: impl Fn(&Member) -> bool + 'a,
        turns_all_down: impl Fn(&Member) -> bool + 'a,
        is_risky: impl Fn(&Member) -> bool + 'a,
    ) -> impl Fn(usize) -> Option<(usize, Rank)> + 'a {
        let is_tried = |member: &Member| self.tried.binary_search(&member.endpoint.key).is_ok();
        let is_down = |it: &Member| !self.tried.is_empty() && it.health.last == Verdict::Down;
        let is_dead = move |member: &Member| is_down(member) && is_tried(member);
        let is_fallback_dead = !self.tried.is_empty() && pool.tier(Tier::Fallback).any(is_dead);
        let has_waits = self.has_waits(waits);
        move |index| {
            let member = &pool[index];
            let is_silent = is_silent(member);
            let is_fallback = member.endpoint.tier == Tier::Fallback;
            let is_usable = self.tiers[member.endpoint.tier as usize]
                && !(has_waits
                    && (self.is_barred(member) || self.pause_of(member, waits).is_some()));
            let is_tried = is_tried(member) || (!self.tried.is_empty() && turns_all_down(member));
            let hangs_there = self.is_copy && is_silent && is_tried;
            let is_recent = |at| self.now - at < DOWN_FOR[usize::from(is_fallback)];
            let rank = || Rank {
                is_dead: hangs_there || is_dead(member) || (is_fallback && is_fallback_dead),
                is_ejected: member.health.is_ejected() || is_silent,
                is_down: hangs_there
                    || (is_down(member) && member.last_heard.is_some_and(is_recent)),
                is_tried,
                is_avoided: is_silent
                    || has_waits
                        && member.health.last != Verdict::Up
                        && waits.of(member, None, self.now).is_some(),
                has_had_turn: !is_tried && has_had_turn(member, is_silent),
                is_fallback,
                is_risky: is_risky(member),
            };
            is_usable.then(|| (index, rank()))
        }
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
    fn has_waits(&self, waits: &EndpointWaits) -> bool {
        waits.0.is_used() || !self.waits.is_empty()
    }

    fn members<'a>(&self, pool: &'a Pool) -> impl Iterator<Item = &'a Member> {
        pool.lists(self.tiers).flatten().map(|index| &pool[*index])
    }

    fn is_barred(&self, member: &Member) -> bool {
        (self.waits).is_barred(member.endpoint.tier, member.endpoint.key)
    }

    fn pause_of(&self, member: &Member, waits: &EndpointWaits) -> Option<Pause> {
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

impl Risks {
    pub(crate) fn moment(&self, time: Instant) -> Moment {
        let spared = self.spared;
        Moment { time, spared }
    }

    /// Which of these endpoints, that have failed, a call is to probe now. A call that a failure
    /// would lose leaves that to repeatable ones while they come, and is rarely risked. It risks nothing if
    /// it `has_none_ready`.
    pub(crate) fn choose_probe(
        &mut self,
        pool: &mut Pool,
        config: &Ejection,
        indices: &[usize],
        candidate: &Candidate<'_>,
        has_none_ready: bool,
        age: Age,
    ) -> Option<usize> {
        let now = age.time;
        let (moment, mut is_spared) = (self.moment(now), false);
        let are_repeatables_coming =
            (self.last_repeatable).is_some_and(|last| now - last < REPEATABLE_GAP);
        let may_risk = self
            .last_risk
            .is_none_or(|last| self.spared - last >= RISK_GAP);
        for &index in indices {
            let health = &pool[index].health;
            if !health.is_probe_due(config, now) {
                continue;
            }
            if has_none_ready || health.is_free_for(candidate, now) {
                return Some(index);
            }
            if !(health.is_transient && are_repeatables_coming) {
                let count = pool.members().len();
                if may_risk && health.is_risk_due(moment, pool.is_slow(index, age), count) {
                    pool.update(index, |member| member.health.record_risk(moment));
                    self.last_risk = Some(self.spared);
                    return Some(index);
                }
                is_spared = true;
            }
        }
        self.spared += u64::from(is_spared);
        None
    }
}

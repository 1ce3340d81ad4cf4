//! Chooses the endpoint of an attempt: the less loaded of two with the best rank, or one that has failed, as a probe.
//!
//! A probe should not cost a call, so the layer uses a call that would be retried if it failed. Any other,
//! such as a POST without a key or a last attempt, avoids an endpoint from its first failure on, and also
//! one that seems to hang. While the budget is too low to retry all attempts at failing endpoints, every
//! call is that careful. A failure does not count if it is the route's, or is old and the others only answer 429.
//!
//! If only such calls come, at most one in 20 is risked on a probe, and fewer if there are more than four
//! endpoints. After further losses the share falls to one in 320, until a minute has passed and the
//! endpoint no longer counts as slow. With a health check, none is risked while the check fails.
//! But any call probes if all endpoints are ejected, or only a fallback is left that turns every call down or has only hung.

use std::time::Duration;

use super::endpoint::EndpointLease;
use super::health::{Moment, RISK_GAP};
use super::load::{Age, is_second_better};
use super::member::Member;
use super::pool::{Pool, two_of};
use super::rank::{Constraints, Rank};
use super::status::Status;
use super::trials::Stake;
use crate::rt::Instant;
use crate::shared::{Candidate, Ejection, Key, Verdict};
use crate::types::Tier;

/// While repeatable requests come at least this often, they alone try an endpoint that has failed.
const REPEATABLE_GAP: Duration = Duration::from_secs(1);

/// It keeps down the calls that are lost to probes.
#[derive(Clone, Copy, Default)]
pub(super) struct Chooser {
    /// How many calls could have been risked on a probe and were not, and how many when one last was.
    spared: u64,
    last_risk: Option<u64>,
    last_repeatable: Option<Instant>,
}

impl Chooser {
    pub(super) fn moment(&self, time: Instant) -> Moment {
        let spared = self.spared;
        Moment { time, spared }
    }

    /// `None` if the call may use no endpoint. `draw` is a uniform number from 0 up to 1.
    pub(super) fn choose(
        &mut self,
        status: &mut Status,
        call: &Constraints<'_>,
        candidate: &Candidate<'_>,
        has_check: bool,
        draw: f64,
    ) -> Option<EndpointLease> {
        let (now, age) = (call.now, status.traffic.age(call.now));
        // The low bits, since the high ones choose the pair below.
        let mut ranks = call.sample(
            &status.pool,
            status.ranking(call, Some(candidate)),
            (draw * 65_536.0).fract(),
        );
        let mut best = ranks.first()?.1;
        // Mostly all are equal, and the benchmark of endpoints shows the cost of ordering them.
        if ranks.iter().any(|it| it.1 != best) {
            best = ranks.iter().map(|(_, rank)| *rank).min()?;
            ranks.retain(|it| it.1 == best);
        }
        if candidate.is_repeatable {
            self.last_repeatable = Some(now);
        }

        let mut failed = status.pool.next_failing();
        let is_routes_fault = !failed.is_empty() && status.is_routes_fault(call.route, now);
        if !failed.is_empty()
            && let Some(config) = status.ejection
        {
            let is_useless = |it: &(usize, _)| status.is_useless_fallback(&status.pool[it.0], call);
            let has_none_ready =
                best.is_ejected || (best.tier() == Tier::Fallback && ranks.iter().all(is_useless));
            failed.retain({
                let (status, ranking) = (&*status, status.ranking(call, Some(candidate)));
                move |index| {
                    let member = &status.pool[*index];
                    let is_costly =
                        member.health.has_hung(&config) && status.was_just_tested(member);
                    let is_worth = |own| is_worth_probing(status, own, best, call, candidate);
                    (has_none_ready || !(is_routes_fault || is_costly))
                        && !(has_check && member.health.awaits_check())
                        && ranking(*index).is_some_and(is_worth)
                }
            });
            // If calls are rare, all are due each time. So they take turns, and if none is ready, so do the tiers.
            failed.sort_by_key(|index| {
                let member = &status.pool[*index];
                let has_had_turn = status.traffic.last_tier == Some(member.endpoint.tier);
                (best.is_ejected && has_had_turn, member.last_attempt)
            });
            let pool = &mut status.pool;
            if let Some(index) =
                self.find_probe(pool, &config, &failed, candidate, has_none_ready, age)
            {
                return Some(status.lease(index, true, now));
            }
        }

        let [first, second] = two_of(ranks.len(), draw);
        let pair = [ranks.get(first)?.0, ranks.get(second)?.0];
        let chosen = less_loaded(status, pair, call.route, candidate, age);
        let mut lease = status.lease(chosen, false, now);
        let could_move = status.has_fallback() && best.tier() == Tier::Primary;
        lease.is_unanswered = could_move && candidate.id == 0 && !is_routes_fault;
        if lease.is_unanswered {
            status.count_unanswered(call.route, now);
        }
        Some(lease)
    }

    /// Which of these endpoints, that have failed, a call is to probe now. A call that a failure
    /// would lose leaves that to repeatable ones while they come, and is rarely risked. It risks nothing if
    /// it `has_none_ready`.
    fn find_probe(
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
        // If this is one of them and has too little time, the others may be no better.
        let are_repeatables_coming = !candidate.is_repeatable
            && (self.last_repeatable).is_some_and(|last| now - last < REPEATABLE_GAP);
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

/// Chooses the endpoint of a circuit's probe. The tiers take turns, and so do the endpoints of each
/// once all have failed.
pub(crate) fn choose_for_circuit(
    status: &mut Status,
    call: &Constraints<'_>,
    has_check: bool,
) -> Option<EndpointLease> {
    let usable = (0..status.pool.members().len()).filter_map(status.ranking(call, None));
    let (index, _) = usable.min_by_key(|(index, _)| {
        let member = &status.pool[*index];
        let is_other_tier = member.endpoint.tier != status.traffic.tier_to_probe();
        // Other routes may keep those that work busy, so that it would always be the turn of a broken one.
        let has_failed = member.health.last != Verdict::Up;
        let turn = (is_other_tier, has_failed, member.last_attempt);
        (has_check && member.health.awaits_check(), turn)
    })?;
    status.traffic.add_probe(status.pool[index].endpoint.tier);
    Some(status.lease(index, true, call.now))
}

/// Whether a `candidate` may go to the member with this `index` and its `own` rank, although others have the `best` rank.
///
/// A retry has few attempts to spare, so it probes only if no endpoint is well and untried. The fallback is
/// probed once calls need it, and else only as a trial.
fn is_worth_probing(
    status: &Status,
    (index, own): (usize, Rank),
    best: Rank,
    call: &Constraints<'_>,
    candidate: &Candidate<'_>,
) -> bool {
    let (health, traffic) = (&status.pool[index].health, &status.traffic);
    // One that seems to hang or is shunned has enough attempts to show when it is back.
    if !health.is_ejected() && health.failures(call.route) == 0 {
        return false;
    }
    let is_trial_due =
        || candidate.id > 0 && traffic.is_trial_due(Tier::Fallback, Stake::Attempt, call.now);
    // Under a rate limit, an untried primary endpoint is no reason to leave the fallback out.
    let is_way_out = own.is_fallback && traffic.is_rate_limited();
    (own.is_ejected || (own.is_risky && !best.is_risky))
        && !own.is_tried
        && own.is_avoided <= best.is_avoided
        && (own.is_fallback <= best.is_fallback || best.is_ejected || is_trial_due())
        && (call.tried.is_empty() || is_way_out || best.is_ejected || best.is_tried)
}

/// The better of a random `pair` of members: the power of two choices.
fn less_loaded(
    status: &Status,
    pair: [usize; 2],
    route: Key,
    candidate: &Candidate<'_>,
    age: Age,
) -> usize {
    let load = |index: usize| {
        let member = &status.pool[index];
        // Calls that lose nothing by it find out soon whether it is to be ejected.
        let is_on_trial = status.ejection.is_some() && member.health.failures(route) > 0;
        let is_tested = is_on_trial && member.health.is_free_for(candidate, age.time);
        let seconds = status.seconds(member, route, age).filter(|_| !is_tested);
        (seconds, member.endpoint.load())
    };
    let better = usize::from(is_second_better([load(pair[0]), load(pair[1])]));
    let [member, other] = [better, 1 - better].map(|it| &status.pool[pair[it]]);
    // Only a success makes an endpoint look better than chance would. Under a rate limit, it is
    // enough that it has not always refused, unless the other serves and so does not just hang.
    let has_served = |it: &Member| it.last_latency.is_some() && it.health.last == Verdict::Up;
    let other_serves =
        || has_served(other) && !status.refuses_all(other) && other.endpoint.in_flight() == 0;
    let is_excused = status.traffic.is_rate_limited() && has_served(member) && !other_serves();
    let is_trusted = is_excused || (member.refusals == 0 && member.health.last == Verdict::Up);
    pair[if is_trusted { better } else { 0 }]
}

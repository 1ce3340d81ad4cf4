//! The state of a set of endpoints: it places each attempt, and learns how it ended.

use std::collections::HashMap;
use std::mem;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use arc_swap::ArcSwap;
use http::uri::Authority;

use super::choice::{Constraints, EndpointWaits, Rank, Risks};
use super::directory::Directory;
use super::discovery::{Discovery, LONGEST_ABSENCE};
use super::endpoint::{Endpoint, EndpointLease};
use super::health::{Health, risk_gap};
use super::load::{Age, PeakEwma, RESOLUTION, is_second_better};
use super::member::Member;
use super::outliers::{is_best_hope, reason_to_eject};
use super::pool::{Pool, SAMPLE, median, two_of};
use super::traffic::{TRIED_FOR_ALL, Traffic};
use super::trials::Stake;
use super::unanswered::{FAILURES_FOR_ALL, Unanswered};
use crate::rt::{Instant, after};
use crate::shared::breaker::circuit::CircuitParams;
use crate::shared::breaker::circuits::{Circuits, Extent};
use crate::shared::changes::Changes;
use crate::shared::health::check::{Checker, HealthCheck, Target};
use crate::shared::health::routes::Routes;
use crate::shared::{Candidate, Cause, Ejection, Feedback, Key, Pause, Placement, Verdict};
use crate::sync::lock;
use crate::types::{EndpointSnapshot, Origin, State, StateChange, Tier, TierPin};

/// A failure counts as an answer that is this many times slower than the other endpoints'.
const FAILURE_PENALTY: u32 = 3;

/// An endpoint that has this many times fewer attempts in flight than another is not overloaded.
const UNEVEN_LOAD: usize = 4;

/// While many endpoints fail, their health checks are looked after at most this often.
const CHECKS_INTERVAL: Duration = Duration::from_millis(50);

/// An open circuit probes a set of up to this many endpoints as often as it does one origin.
const ENDPOINTS_FOR_A_PROBE: u32 = 8;

/// Why endpoints are ejected all at once.
const TIER_IS_DOWN: &str = "its tier is unavailable or does not answer";

/// The state of one set of [`Endpoints`](crate::Endpoints).
#[derive(Default)]
pub(crate) struct Balancer {
    /// Stands for the whole set in the budget, the pauses and the breaker.
    pub(crate) key: Key,
    /// The logical name.
    name: Option<Authority>,
    pub(crate) directory: Arc<ArcSwap<Directory>>,
    pool: Pool,
    pub(crate) waits: Arc<EndpointWaits>,
    pub(crate) ejection: Option<Ejection>,
    pub(crate) shares_credentials: bool,
    pub(crate) discovery: Option<Discovery>,
    has_looked_up: bool,
    /// Since when each answer for its name has been that it has no address.
    absent_since: Option<Instant>,
    pub(crate) changes: Arc<Changes>,
    routes: Routes,
    /// The running health checks, by endpoint, and when to look at them again.
    checkers: (HashMap<Key, Checker>, Option<Instant>),
    /// The circuits that have seen it fail, which an endpoint that is new or back must close.
    circuits: Vec<Weak<Circuits>>,
    pub(crate) traffic: Traffic,
    risks: Risks,
    /// Of the primary tier.
    unanswered: Unanswered,
}

impl Balancer {
    pub(crate) fn new() -> Self {
        Self {
            key: Key::unique(),
            ejection: Some(Ejection::new()),
            ..Self::default()
        }
    }

    /// All that a reload takes over. The health checks and the lookups report to this set, so it has none.
    pub(crate) fn copy(&self) -> Self {
        Self {
            name: self.name.clone(),
            directory: Arc::default(),
            pool: self.pool.clone(),
            waits: self.waits.clone(),
            discovery: None,
            changes: self.changes.clone(),
            routes: self.routes.clone(),
            checkers: Default::default(),
            circuits: self.circuits.clone(),
            ..*self
        }
    }

    /// The name of a set that follows one stays that, since its certificates are for it.
    pub(crate) fn set_name(&mut self, name: Authority) {
        if self.discovery.is_none() {
            let mut members = self.pool.members().to_vec();
            for Member { endpoint, .. } in &mut members {
                *endpoint =
                    Endpoint::new(endpoint.origin.clone(), endpoint.tier, Some(name.host()));
            }
            self.pool = Pool::new(members);
        }
        self.name = Some(name);
        self.publish();
    }

    /// Without ejection, it takes back any endpoint that is ejected.
    pub(crate) fn set_ejection(&mut self, ejection: Option<Ejection>) {
        self.ejection = ejection;
        for index in (0..self.pool.members().len()).filter(|_| ejection.is_none()) {
            self.update_health(index, "ejection is turned off", |it| {
                it.health.take_back(Instant::now())
            });
        }
    }

    pub(crate) fn replace(&mut self, tier: Tier, origins: Vec<Origin>) {
        if tier == Tier::Primary && !origins.is_empty() {
            self.absent_since = None;
        }
        let resolved = self.discovery.as_ref().map(Discovery::host);
        let name = resolved.or(self.name.as_ref().map(Authority::host));
        let member = |origin: Origin| Member::new(Endpoint::new(origin.into(), tier, name));
        let mut members = self.pool.members().to_vec();
        members.retain(|it| it.endpoint.tier != tier);
        let others = members.len();
        members.extend(origins.into_iter().map(member));
        if let Some(discovery) = self.discovery.as_mut().filter(|_| tier == Tier::Primary) {
            discovery.reuse(&mut members[others..], Instant::now());
        }
        let old = mem::take(&mut self.pool);
        self.succeed(&old, members);
    }

    /// Takes the result of a lookup. If the name has had no address for a while, the old ones are dropped.
    pub(crate) fn resolved(&mut self, origins: Option<Vec<Origin>>) {
        let now = Instant::now();
        self.has_looked_up = true;
        if let Some(origins) = origins {
            let is_lost = now - *self.absent_since.get_or_insert(now) >= LONGEST_ABSENCE;
            if !origins.is_empty() || (is_lost && !self.is_unresolved()) {
                self.replace(Tier::Primary, origins);
            }
        }
        self.release_waiting();
    }

    /// Whether calls wait for a lookup. Once one has found nothing, they go to any fallback instead.
    pub(crate) fn awaits_addresses(&self) -> bool {
        self.is_unresolved() && !(self.has_looked_up && self.has_fallback())
    }

    pub(crate) fn has_fallback(&self) -> bool {
        self.pool.has_fallback
    }

    pub(crate) fn has_both_tiers(&self) -> bool {
        self.has_fallback() && !self.is_unresolved()
    }

    /// Whether each endpoint of a `tier` is down, or seems to hang to any given `route`.
    pub(crate) fn is_tier_down(&self, tier: Tier, route: Option<Key>, now: Instant) -> bool {
        let patience = route.and_then(|it| self.routes.proven_patience(it));
        let is_silent = |it: &Member| patience.is_some_and(|time| it.is_silent(time, now));
        (self.pool.ready_in(tier)).all(|it| self.is_down(it) || is_silent(it))
    }

    /// Whether a `member` is ejected or cannot be reached. Without ejection, a run of failures counts too.
    fn is_down(&self, member: &Member) -> bool {
        let has_run = || member.health.failures_in_a_row >= Ejection::new().failures;
        member.health.is_ejected()
            || member.health.last == Verdict::Down
            || (self.ejection.is_none() && has_run())
    }

    /// How long the answers of a `route` take, if that is known.
    pub(crate) fn latency(&self, route: Key) -> Option<Duration> {
        self.routes.latency(route)
    }

    /// Whether a `candidate` would be retried soon if a `tier` failed as it has lately.
    pub(crate) fn is_free_for(&self, tier: Tier, candidate: &Candidate<'_>, now: Instant) -> bool {
        let is_free =
            |it: &Member| it.health.is_free_for(candidate, now) && it.endpoint.in_flight() == 0;
        self.pool.tier(tier).take(SAMPLE).all(is_free)
    }

    /// Whether a health check, if there is one, has to pass before a call tries a `tier`.
    pub(crate) fn awaits_check(&self, tier: Tier) -> bool {
        self.ejection.is_some() && self.pool.tier(tier).all(|it| it.health.awaits_check())
    }

    fn release_waiting(&self) {
        if let Some(discovery) = &self.discovery {
            discovery.set_resolved(!self.awaits_addresses());
        }
    }

    /// Takes the place of the set `old`, unless this one has been used already or has another name.
    pub(crate) fn inherit(&mut self, old: Self) {
        self.waits.0.merge(&old.waits.0);
        if self.traffic.attempts > 0 || (old.name.is_some() && self.name != old.name) {
            return;
        }
        (self.key, self.circuits, self.routes) = (old.key, old.circuits, old.routes);
        (self.traffic.attempts, self.traffic.rounds) = (old.traffic.attempts, old.traffic.rounds);
        (self.risks, self.changes) = (old.risks, old.changes);
        let mut members = self.pool.members().to_vec();
        // The old addresses serve until the first lookup.
        if self.is_unresolved() && old.name.is_some() {
            self.absent_since = old.absent_since;
            let is_primary = |it: &&Member| it.endpoint.tier == Tier::Primary;
            members.extend(old.pool.members().iter().filter(is_primary).cloned());
        }
        self.succeed(&old.pool, members);
        self.set_ejection(self.ejection);
    }

    /// Makes these `members` the list after the `old` one. An endpoint that stays in its tier keeps its state.
    fn succeed(&mut self, old: &Pool, mut members: Vec<Member>) {
        let now = self.traffic.age(Instant::now());
        let usual = median(old.ready()).map(|usual| PeakEwma::new(usual.as_secs_f64(), now));
        let is_first = self.traffic.attempts == 0 && self.discovery.is_none();
        for member in &mut members {
            let Endpoint { key, tier, .. } = *member.endpoint;
            match old.index(key, tier).map(|index| &old[index]) {
                Some(same) if same.endpoint.named_key == member.endpoint.named_key => {
                    member.clone_from(same)
                }
                _ => {
                    member.latency = usual;
                    if !is_first {
                        self.report(member, State::EndpointReady, "it has joined the list");
                    }
                }
            }
        }
        self.pool = Pool::new(members);
        self.publish();
        for member in old.members() {
            if !is_first && !self.pool.contains(member.endpoint.key) {
                self.report(member, State::EndpointRemoved, "it has left the list");
            }
        }
        if self.endpoints().any(|endpoint| !old.contains(endpoint.key)) {
            self.close_circuits();
        }
        self.release_waiting();
    }

    /// Whether it follows a name, and has no address for it.
    fn is_unresolved(&self) -> bool {
        self.discovery.is_some() && self.pool.lists([true, false]).all(<[_]>::is_empty)
    }

    /// The tier that holds the write of `pin` now. `None` if the write went to another set.
    pub(crate) fn tier_of(&self, pin: &TierPin) -> Option<Tier> {
        let mut tiers = [pin.tier, Tier::Primary, Tier::Fallback].into_iter();
        let tier = tiers.find(|tier| self.pool.index(pin.endpoint.into(), *tier).is_some());
        tier.or((self.key == pin.set.into()).then_some(pin.tier))
    }

    pub(crate) fn origins(&self, tier: Tier) -> impl Iterator<Item = &Origin> {
        self.endpoints()
            .filter(move |endpoint| endpoint.tier == tier)
            .map(|endpoint| &*endpoint.origin)
    }

    pub(crate) fn snapshot(&self, now: Instant) -> Vec<EndpointSnapshot> {
        let snapshot = |member: &Member| {
            let is_ejected = member.health.is_ejected();
            EndpointSnapshot {
                origin: member.endpoint.origin.as_str().to_owned(),
                is_fallback: member.endpoint.tier == Tier::Fallback,
                state: [State::EndpointReady, State::EndpointEjected][usize::from(is_ejected)],
                reason: is_ejected.then_some(member.health.reason),
                in_flight: member.endpoint.load(),
                latency_seconds: member.seconds(self.traffic.age(now)),
            }
        };
        self.pool.members().iter().map(snapshot).collect()
    }

    pub(crate) fn set_shares_credentials(&mut self, shares: bool) {
        self.shares_credentials = shares;
        self.publish();
    }

    pub(crate) fn publish(&self) {
        let listed = |tier| self.endpoints().filter(move |it| it.tier == tier);
        let primary_last = listed(Tier::Fallback).chain(listed(Tier::Primary));
        self.directory.store(Arc::new(Directory {
            key: self.key,
            name: self.name.clone(),
            tiers: primary_last.map(|it| (it.key, it.tier)).collect(),
            shares_credentials: self.shares_credentials,
            follows_name: self.discovery.is_some(),
            changes: self.changes.clone(),
        }));
    }

    /// The rank of the endpoint to which the next attempt could go now.
    pub(crate) fn best(&self, call: &Constraints<'_>) -> Option<Rank> {
        let rank = self.ranking(call, |_| false);
        let ranks = call.sample(&self.pool, rank, 0.0);
        ranks.iter().map(|(_, rank)| *rank).min()
    }

    fn ranking<'a>(
        &'a self,
        call: &'a Constraints<'_>,
        is_risky: impl Fn(&Member) -> bool + 'a,
    ) -> impl Fn(usize) -> Option<(usize, Rank)> + 'a {
        let patience = match call.is_copy {
            _ if call.tried.is_empty() => None,
            // It has nothing to lose if the answers are just slow.
            true => Some(self.routes.patience(call.route)),
            false => self.routes.proven_patience(call.route),
        };
        let is_primary_silent = patience.is_some_and(|time| {
            let in_flight = (self.pool.tier(Tier::Primary)).map(|it| it.endpoint.in_flight());
            self.has_fallback() && self.unanswered.is_silent(time, in_flight, call.now)
        });
        let is_silent = move |it: &Member| {
            patience.is_some_and(|time| it.is_silent(time, call.now))
                || (is_primary_silent && it.endpoint.tier == Tier::Primary)
        };
        let has_had_turn = |it: &Member, is_silent: bool| {
            let takes_turns =
                is_silent || (it.health.is_ejected() && self.traffic.is_turn_of_fallback());
            takes_turns && self.traffic.last_tier == Some(it.endpoint.tier)
        };
        let turns_all_down = |it: &Member| self.turns_all_down(it);
        call.ranking(
            &self.pool,
            &self.waits,
            has_had_turn,
            is_silent,
            turns_all_down,
            is_risky,
        )
    }

    fn refuses_all(&self, member: &Member) -> bool {
        member.refuses_all(&self.ejection.unwrap_or_default())
    }

    /// Whether a `member` answers every call with a 404 or the like, or with a 429 that is not the whole tier's.
    fn turns_all_down(&self, member: &Member) -> bool {
        self.refuses_all(member)
            && (!self.traffic.is_rate_limited() || self.has_only_refused(member))
    }

    /// Whether it has never served a call, while others have.
    fn has_only_refused(&self, member: &Member) -> bool {
        self.traffic.served_by.is_some()
            && member.last_latency.is_none()
            && self.refuses_all(member)
    }

    /// Whether an outage or a rate limit seems to be the whole tier's, to a call that has failed on so many endpoints.
    pub(crate) fn seems_down(&self, tried: usize) -> bool {
        tried >= TRIED_FOR_ALL
            || self.traffic.is_rate_limited()
            || (self.traffic.recent.failures() >= FAILURES_FOR_ALL && self.pool.failing().len() > 1)
    }

    /// Adapts the breaker's figures to the set. It opens no later than all endpoints are ejected,
    /// and the more endpoints there are, the more often it probes.
    pub(crate) fn adapt(&self, params: &mut CircuitParams) {
        let count = self.pool.members().len().max(1) as u32;
        if let Some(ejection) = &self.ejection {
            params.config.failures = params
                .config
                .failures
                .min(ejection.failures.saturating_mul(count));
        }
        // The tiers take turns, which must not make the probes of either one rarer.
        let tiers = 1 + u32::from(self.has_fallback());
        params.groups = count.div_ceil(ENDPOINTS_FOR_A_PROBE) * tiers;
    }

    /// How far an outage reaches. It remembers to close the `circuits` when an endpoint is new or back.
    pub(crate) fn extent(&mut self, route: Key, circuits: &Arc<Circuits>, now: Instant) -> Extent {
        let is_other = |other: &Weak<_>| other.as_ptr() != Arc::as_ptr(circuits);
        (self.circuits).retain(|other| other.strong_count() > 0 && is_other(other));
        self.circuits.push(Arc::downgrade(circuits));

        let route_run = self
            .routes
            .get(route, now)
            .map_or(0, |it| it.failures_in_a_row);
        let all = |has_failed: &dyn Fn(&Member) -> bool| {
            let is_waiting = |member| self.waits.of(member, Some(route), now).is_some();
            (self.pool.members().iter()).all(|member| has_failed(member) || is_waiting(member))
        };
        // A large set would take too long to fail whole, so a long run of failures stands for the idle rest.
        let is_covered = |it: &Member, run| {
            run >= FAILURES_FOR_ALL
                && it.endpoint.tier == Tier::Primary
                && it.endpoint.in_flight() == 0
        };
        Extent {
            is_origin: all(&|it| {
                it.health.last.is_outage() || is_covered(it, self.traffic.failures_in_a_row)
            }),
            is_route: all(&|member @ Member { health: it, .. }| {
                it.has_failed(route)
                    || it.is_ejected()
                    || it.last == Verdict::Down
                    || is_covered(member, route_run)
            }),
        }
    }

    /// How many attempts are in flight on endpoints that have failed. `None` if none has.
    pub(crate) fn attempts_at_risk(&self) -> Option<usize> {
        self.pool
            .failing()
            .map(|it| it.endpoint.load())
            .reduce(usize::saturating_add)
    }

    /// Keeps other calls of this `route` away from an `endpoint`, unless the route may work and they have
    /// no other. The wait may then be meant for one request alone. Returns whether it does.
    pub(crate) fn share_wait(&self, endpoint: Key, route: Key, pause: Pause) -> bool {
        // Calls come to the fallback because the primary tier has failed them, however well its untried endpoints seem.
        let is_primary = self.pool.index(endpoint, Tier::Primary).is_some();
        let is_free = |it: &Member| {
            let is_well = (is_primary || it.endpoint.tier == Tier::Fallback)
                && !it.health.has_any_failure()
                && it.refusals == 0
                && !it.is_silent(self.routes.patience(route), pause.since);
            it.endpoint.key != endpoint
                && is_well
                && self.waits.of(it, Some(route), pause.since).is_none()
        };
        let is_shared = !self.may_work(route) || self.pool.members().iter().any(is_free);
        if is_shared {
            self.waits.record(endpoint, route, pause);
        }
        is_shared
    }

    /// Whether such waits hold a call of this `route`. If that may work, they never hold it on all endpoints that
    /// serve, as they could after another has failed or the list has changed.
    pub(crate) fn shares_waits(&self, route: Key, now: Instant) -> bool {
        let is_free = |it: &Member| {
            self.waits.of(it, Some(route), now).is_none()
                && !self.is_down(it)
                && !self.refuses_all(it)
        };
        self.waits.0.is_used() && (self.pool.members().iter().any(is_free) || !self.may_work(route))
    }

    /// Whether a `route` has worked, or its slow answers may yet show that.
    fn may_work(&self, route: Key) -> bool {
        self.routes.has_worked(route) || self.endpoints().any(|it| it.in_flight() > 1)
    }

    /// The wait until any endpoint may be asked.
    pub(crate) fn pause(&self, call: &Constraints<'_>) -> Option<Pause> {
        call.pause(&self.pool, &self.waits, |_| true)
    }

    /// The same for those that are not known to be down.
    pub(crate) fn pause_of_well(&self, call: &Constraints<'_>) -> Option<Pause> {
        call.pause(&self.pool, &self.waits, |it| !self.is_down(it))
    }

    pub(crate) fn is_barred_everywhere(&self, call: &Constraints<'_>) -> bool {
        call.is_barred_everywhere(&self.pool)
    }

    /// Chooses the endpoint of an attempt. `None` if the call may use none.
    pub(crate) fn choose(
        &mut self,
        call: &Constraints<'_>,
        candidate: &Candidate<'_>,
        has_check: bool,
        draw: f64,
    ) -> Option<EndpointLease> {
        let (now, age) = (call.now, self.traffic.age(call.now));
        self.review_name(false, call.route, now);
        let mut failed = self.pool.next_failing();
        let is_routes_fault = !failed.is_empty() && self.is_routes_fault(call.route, now);
        let pool = &self.pool;
        // One that seems to hang or is shunned has enough attempts to show when it is back.
        let has_failed = |it: &Health| it.is_ejected() || it.failures(call.route) > 0;
        let (ranks, best) = {
            let rank = self.ranking(call, |it| self.is_risky(it, call, candidate));
            // The low bits, since the high ones choose the pair below.
            let ranks = call.sample(pool, &rank, (draw * 65_536.0).fract());
            let best = ranks.iter().map(|(_, rank)| *rank).min()?;
            let is_trial_due = || {
                candidate.id > 0
                    && self
                        .traffic
                        .is_trial_due(Tier::Fallback, Stake::Attempt, now)
            };
            let is_worth = |(_, rank): (_, Rank)| {
                // Under a rate limit, an untried primary endpoint is no reason to leave the fallback out.
                let is_way_out = rank.tier() == Tier::Fallback && self.traffic.is_rate_limited();
                rank.is_worth_probing(best, !call.tried.is_empty() && !is_way_out, is_trial_due)
            };
            failed.retain(|index| {
                let health = &pool[*index].health;
                let may_probe = !(is_routes_fault || has_check && health.awaits_check());
                may_probe && has_failed(health) && rank(*index).is_some_and(is_worth)
            });
            (ranks, best)
        };
        let candidates = || ranks.iter().filter(|(_, rank)| *rank == best);
        let has_none_ready = best.is_ejected
            || (best.tier() == Tier::Fallback
                && candidates().all(|(it, _)| self.is_useless_fallback(&pool[*it], call)));
        if let Some(config) = self.ejection.filter(|_| !has_none_ready) {
            failed.retain(|it| {
                !(pool[*it].health.has_hung(&config) && self.was_just_tested(&pool[*it]))
            });
        }
        if best.is_ejected {
            failed.sort_by_key(|index| {
                self.traffic.last_tier == Some(self.pool[*index].endpoint.tier)
            });
        }
        if candidate.is_repeatable {
            self.risks.last_repeatable = Some(now);
        }
        if let Some(config) = self.ejection.as_ref().filter(|_| !failed.is_empty())
            && let Some(index) = (self.risks).choose_probe(
                &mut self.pool,
                config,
                &failed,
                candidate,
                has_none_ready,
                age,
            )
        {
            return Some(self.lease(index, true, now));
        }
        let [first, second] = two_of(candidates().count(), draw);
        let pair = [candidates().nth(first)?.0, candidates().nth(second)?.0];
        let chosen = self.less_loaded(pair, call.route, candidate, age);
        let lease = self.lease(chosen, false, now);
        let could_move = self.has_fallback() && best.tier() == Tier::Primary;
        if could_move && candidate.id == 0 && !is_routes_fault {
            self.count_unanswered(call.route, now);
        }
        Some(lease)
    }

    /// Whether a `member` has just failed or seems to hang, and the same again would lose a `candidate`.
    fn is_risky(&self, member: &Member, call: &Constraints<'_>, candidate: &Candidate<'_>) -> bool {
        let Some(config) = &self.ejection else {
            return false;
        };
        if member.health.failures(call.route) > 0 {
            let is_silent = member.is_silent(self.routes.patience(call.route), call.now);
            // A retry has few attempts left to spend on a test.
            let is_free = call.tried.is_empty() && member.health.is_free_for(candidate, call.now);
            return !is_free && !is_best_hope(member, is_silent, &self.pool, config);
        }
        // One that turns every call down gets few, which find out whether it still does.
        let is_shunned = self.turns_all_down(member) && self.was_just_tested(member);
        is_shunned || (!candidate.is_repeatable && self.may_hang(member, call))
    }

    /// Whether a further test of a `member` would cost too large a share of the calls.
    fn was_just_tested(&self, member: &Member) -> bool {
        self.traffic.attempts - member.last_attempt < risk_gap(self.pool.members().len())
    }

    /// Whether a `member` of the fallback turns every call down, or has only hung so far. It is then no better than a probe.
    fn is_useless_fallback(&self, member: &Member, call: &Constraints<'_>) -> bool {
        self.refuses_all(member)
            || (self.traffic.served_by != Some(Tier::Fallback) && self.may_hang(member, call))
    }

    /// Until a call of its route has been served, the answers of a `member` may just be slow.
    fn may_hang(&self, member: &Member, call: &Constraints<'_>) -> bool {
        (self.routes.proven_patience(call.route)).is_some_and(|it| member.is_silent(it, call.now))
    }

    /// Counts a call of the primary tier, and ejects all of that if it has left too many unanswered.
    fn count_unanswered(&mut self, route: Key, now: Instant) {
        (self.unanswered).add(self.routes.proven_patience(route), now);
        if let Some(config) = self.ejection.filter(|_| self.unanswered.is_outage()) {
            self.update_primary(TIER_IS_DOWN, |it| {
                if !it.is_ejected() {
                    it.eject(&config, TIER_IS_DOWN, now);
                }
            });
        }
    }

    /// Takes back those that were ejected with their tier, unless they have failed enough themselves.
    fn take_back_primary(&mut self, now: Instant) {
        let failures = self.ejection.unwrap_or_default().failures;
        self.update_primary("its tier has answered", |it| {
            let has_failed = it.last == Verdict::Down || it.failures_in_a_row >= failures;
            if it.is_ejected() && it.reason == TIER_IS_DOWN && !has_failed {
                it.take_back(now);
            }
        });
    }

    /// The better of a random `pair` of members: the power of two choices.
    fn less_loaded(
        &self,
        pair: [usize; 2],
        route: Key,
        candidate: &Candidate<'_>,
        age: Age,
    ) -> usize {
        let load = |index: usize| {
            let member = &self.pool[index];
            // Calls that lose nothing by it find out soon whether it is to be ejected.
            let is_on_trial = self.ejection.is_some() && member.health.failures(route) > 0;
            let is_tested = is_on_trial && member.health.is_free_for(candidate, age.time);
            let seconds = member.seconds(age).filter(|_| !is_tested);
            (seconds, member.endpoint.load())
        };
        let better = pair[usize::from(is_second_better([load(pair[0]), load(pair[1])]))];
        // Only a success makes an endpoint look better than chance would. Under a rate limit, it is
        // enough that it has not always refused.
        let member = &self.pool[better];
        let is_excused = self.traffic.is_rate_limited() && member.last_latency.is_some();
        let is_trusted = (member.refusals == 0 || is_excused) && member.health.last == Verdict::Up;
        if is_trusted { better } else { pair[0] }
    }

    /// Chooses the endpoint of a circuit's probe. The tiers take turns, and so do the endpoints of each
    /// once all have failed.
    pub(crate) fn choose_probe(
        &mut self,
        call: &Constraints<'_>,
        has_check: bool,
    ) -> Option<EndpointLease> {
        let rank = self.ranking(call, |_| false);
        let usable = (0..self.pool.members().len()).filter_map(rank);
        let (index, _) = usable.min_by_key(|(index, _)| {
            let member = &self.pool[*index];
            let is_other_tier = member.endpoint.tier != self.traffic.tier_to_probe();
            // Other routes may keep those that work busy, so that it would always be the turn of a broken one.
            let has_failed = member.health.last != Verdict::Up;
            let turn = (is_other_tier, has_failed, member.last_attempt);
            (has_check && member.health.awaits_check(), turn)
        })?;
        self.traffic.add_probe(self.pool[index].endpoint.tier);
        Some(self.lease(index, true, call.now))
    }

    /// Whether a 503 or a refusal shows that its `endpoint` is broken, and nothing of the tier's load or quota.
    ///
    /// It does if the endpoint sheds with far fewer attempts than another has, or refuses all while most others serve.
    pub(crate) fn is_own_fault(&self, endpoint: &Endpoint, cause: Cause) -> bool {
        let Some(index) = self.pool.index_of(endpoint) else {
            return false;
        };
        let is_busier = |it: &Member| it.endpoint.in_flight() > UNEVEN_LOAD * endpoint.in_flight();
        let serves = |it: &&Member| it.last_latency.is_some() && !self.turns_all_down(it);
        let peers = || self.pool.peers(index);
        match cause {
            Cause::Shed => peers().any(is_busier),
            _ => {
                self.turns_all_down(&self.pool[index])
                    && 2 * peers().filter(serves).count() > peers().count()
            }
        }
    }

    /// Whether the head of a response shows that `endpoint` is well, although its trailers are to come.
    pub(crate) fn trusts_head(&self, endpoint: &Endpoint) -> bool {
        let health = self
            .pool
            .index_of(endpoint)
            .map(|index| &self.pool[index].health);
        health.is_some_and(|health| health.is_ejected() && !health.fails_late)
    }

    /// Records how long an attempt has waited for its response.
    pub(crate) fn record_latency(&mut self, endpoint: &Endpoint, result: &Feedback) {
        let (took, age) = (result.latency, self.traffic.age(result.ended));
        if endpoint.tier == Tier::Primary && result.verdict() == Verdict::Up {
            self.unanswered.end(result.ended);
        }
        if let Some(index) = self.pool.index_of(endpoint) {
            self.pool
                .update(index, |member| match result.is_turned_down() {
                    true => member.refusals = member.refusals.saturating_add(1),
                    false => {
                        (member.refusals, member.last_latency) = (0, Some(took));
                        member.add_latency(took, age);
                    }
                });
        }
    }

    /// Records how an attempt of this `route` has ended: with the head of its response, unless it `is_late`.
    pub(crate) fn record(
        &mut self,
        endpoint: &Endpoint,
        route: Key,
        result: &Feedback,
        is_late: bool,
    ) {
        let now = self.risks.moment(result.ended);
        let index = self.pool.index_of(endpoint);
        // One that has never served a call shows nothing of the route or the tier when it turns down another.
        let is_own = result.is_turned_down()
            && index.is_some_and(|it| self.has_only_refused(&self.pool[it]));
        let mut is_telling = || is_own || self.routes.record(route, endpoint.key, result).is_some();
        let Some(index) = index.filter(|_| is_telling()) else {
            return;
        };
        self.traffic.record(endpoint.tier, result, is_own);
        self.review_name(result.verdict() == Verdict::Down, route, now.time);
        let is_primary = endpoint.tier == Tier::Primary;
        if is_primary && !result.is_timeout() {
            (self.unanswered).hear(result.verdict() != Verdict::Up, now.time);
        }
        let was_primary_ejected = self.pool.ready_in(Tier::Primary).next().is_none();
        let was_all_ejected = self.pool.ready().next().is_none();
        let may_be_routes = result.cause != Cause::Success && result.verdict() != Verdict::Down;
        let is_routes_fault = may_be_routes && self.is_routes_fault(route, now.time);
        if is_routes_fault && result.verdict() != Verdict::Up {
            // Its earlier failures of this route were no fault of its own, so their penalty goes.
            let age = self.traffic.age(now.time);
            let unpenalized = |took: Duration| PeakEwma::new(took.as_secs_f64(), age);
            (self.pool).update(index, |it| it.latency = it.last_latency.map(unpenalized));
        }
        let record = |member: &mut Member| {
            if !result.is_timeout() {
                member.last_heard = Some(now.time);
            }
            member.health.record(route, result, is_routes_fault, now)
        };
        if !self.update_health(index, "an attempt has succeeded", record) {
            return;
        }
        if result.verdict() != Verdict::Up {
            return self.record_failure(index, route, result, is_late);
        }
        if is_primary && was_primary_ejected {
            self.take_back_primary(now.time);
        }
        if was_all_ejected {
            // The outage was a common one. The first to return must not carry all the load for long.
            self.pool
                .update_all(|member| member.health.hasten(now.time));
        } else if result.cause.is_rate_limit()
            && endpoint.tier == Tier::Fallback
            && self.refuses_all(&self.pool[index])
        {
            // The fallback is no use either, so each of its refusals earns a probe.
            for index in self.pool.next_failing() {
                if self.pool[index].endpoint.in_flight() == 0 {
                    self.pool.update(index, |it| it.health.hasten(now.time));
                }
            }
        }
    }

    /// Asks for a lookup if an endpoint `is_down`, or no address is of use. The name may have moved on from
    /// addresses that hang, or that still answer, as those of pods that drain do.
    fn review_name(&self, is_down: bool, route: Key, now: Instant) {
        let is_useless = |it: &Member| {
            it.endpoint.tier == Tier::Fallback
                || it.health.last != Verdict::Up
                || self.refuses_all(it)
                || it.is_silent(self.routes.patience(route), now)
        };
        if let Some(discovery) = &self.discovery
            && (is_down || self.pool.ready().all(is_useless))
        {
            discovery.hurry();
        }
    }

    fn record_failure(&mut self, index: usize, route: Key, result: &Feedback, is_late: bool) {
        let (now, age) = (result.ended, self.traffic.age(result.ended));
        let usual = median(self.pool.peers(index)).map(|usual| usual.max(RESOLUTION));
        let penalty = usual.unwrap_or_default().saturating_mul(FAILURE_PENALTY);
        let waited = result.latency * u32::from(!is_late);
        self.pool.update(index, |member| {
            member.health.fails_late = is_late;
            member.add_latency(waited.max(penalty), age);
        });

        if let Some(config) = self.ejection
            && let Some(reason) =
                reason_to_eject(&config, &self.pool, index, route, &self.routes, result)
        {
            self.update_health(index, reason, |it| it.health.eject(&config, reason, now));
        }
    }

    /// Changes the health of a member, and reports it with this `reason` if that ejects it or takes it back.
    fn update_health<T>(
        &mut self,
        index: usize,
        reason: &'static str,
        change: impl FnOnce(&mut Member) -> T,
    ) -> T {
        let was_ejected = self.pool[index].health.is_ejected();
        let value = self.pool.update(index, change);
        match (was_ejected, self.pool[index].health.is_ejected()) {
            (false, true) => self.report(&self.pool[index], State::EndpointEjected, reason),
            (true, false) => {
                self.report(&self.pool[index], State::EndpointReady, reason);
                // Its latency is that of the fault.
                self.pool.update(index, |member| member.latency = None);
            }
            _ => {}
        }
        value
    }

    /// The same for each member of the primary tier.
    fn update_primary(&mut self, reason: &'static str, change: impl Fn(&mut Health)) {
        for index in 0..self.pool.members().len() {
            if self.pool[index].endpoint.tier == Tier::Primary {
                self.update_health(index, reason, |it| change(&mut it.health));
            }
        }
    }

    fn report(&self, member: &Member, state: State, reason: &'static str) {
        let origin = member.endpoint.origin.as_str().to_owned();
        self.changes.add(StateChange {
            state,
            reason,
            origin,
            part: None,
        });
    }

    /// Runs the health `check` for each endpoint that awaits one, and for no other. `set` is this one.
    pub(crate) fn run_checks(
        &mut self,
        check: &HealthCheck,
        set: impl Fn() -> Weak<Mutex<Self>>,
        now: Instant,
    ) {
        let is_idle = self.checkers.0.is_empty() && !check.is_set();
        if is_idle || (self.pool.failing().len() > SAMPLE && self.checkers.1 > Some(now)) {
            return;
        }
        let mut running = mem::take(&mut self.checkers.0);
        let Some(config) = self.ejection else {
            return;
        };
        self.checkers.1 = Some(after(now, CHECKS_INTERVAL));
        for member in self.pool.failing().filter(|it| it.health.awaits_check()) {
            let key = member.endpoint.key;
            let mut checker = running.remove(&key).unwrap_or_default();
            let schedule = (member.health.interval(&config), config.probes);
            check.run(&mut checker, schedule, now, || {
                Self::targets(set(), [&member.endpoint])
            });
            self.checkers.0.insert(key, checker);
        }
    }

    /// What a health check of these `endpoints` of a `set` asks, and whom it tells when one passes.
    pub(crate) fn targets<'a>(
        set: Weak<Mutex<Self>>,
        endpoints: impl IntoIterator<Item = &'a Arc<Endpoint>>,
    ) -> Vec<Target> {
        let target = |endpoint: &Arc<Endpoint>| {
            let (set, key) = (set.clone(), endpoint.key);
            let pass = move |has_seen| {
                _ = set
                    .upgrade()
                    .map(|it| lock(&it).check_passed(key, has_seen))
            };
            Target {
                origin: endpoint.origin.to_uri(),
                endpoint: Some(Placement::new(endpoint.clone())),
                on_pass: vec![Box::new(pass)],
            }
        };
        endpoints.into_iter().map(target).collect()
    }

    fn check_passed(&mut self, endpoint: Key, has_seen_outage: bool) {
        self.checkers.0.remove(&endpoint);
        let mut indices = [Tier::Primary, Tier::Fallback].into_iter();
        let pass = |it: &mut Member| it.health.check_passed(has_seen_outage, Instant::now());
        if let Some(index) = indices.find_map(|tier| self.pool.index(endpoint, tier))
            && self.update_health(index, "its health check has passed", pass)
        {
            self.close_circuits();
        }
    }

    pub(crate) fn endpoints(&self) -> impl Iterator<Item = &Arc<Endpoint>> {
        self.pool.members().iter().map(|member| &member.endpoint)
    }

    /// Whether the route fails on several endpoints while other routes work.
    fn is_routes_fault(&mut self, route: Key, now: Instant) -> bool {
        let route = self.routes.get(route, now);
        route.is_some_and(|route| route.fails_on_several) && self.routes.any_works(now)
    }

    fn lease(&mut self, index: usize, is_probe: bool, now: Instant) -> EndpointLease {
        let tier = self.pool[index].endpoint.tier;
        self.traffic.send(tier, self.pool.members().len(), now);
        let config = self.ejection.filter(|_| is_probe);
        self.pool.update(index, |member| {
            member.last_attempt = self.traffic.attempts;
            let probe = config.and_then(|config| member.health.start_probe(&config, now));
            if member.endpoint.in_flight() == 0 {
                member.last_heard = Some(now);
            }
            member.endpoint.lease(probe)
        })
    }

    fn close_circuits(&mut self) {
        for circuits in self.circuits.drain(..).filter_map(|it| it.upgrade()) {
            circuits.close(Instant::now());
        }
    }
}

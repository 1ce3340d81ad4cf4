//! The results of a set's endpoints, and what they show: which are ejected, seem to hang or turn every call down,
//! and so how each ranks for a call.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use super::endpoint::{Endpoint, EndpointLease};
use super::health::{Health, Moment, risk_gap};
use super::load::{Age, PeakEwma, RESOLUTION};
use super::member::Member;
use super::outliers::{is_best_hope, reason_to_eject};
use super::pool::{Pool, SAMPLE, median};
use super::rank::{Constraints, EndpointWaits, Rank};
use super::traffic::{TRIED_FOR_ALL, Traffic};
use super::unanswered::{FAILURES_FOR_ALL, Unanswered};
use crate::rt::Instant;
use crate::shared::breaker::circuits::Extent;
use crate::shared::changes::Changes;
use crate::shared::health::routes::Routes;
use crate::shared::{Candidate, Cause, Ejection, Feedback, Key, Pause, Verdict};
use crate::types::{State, StateChange, Tier};

/// An endpoint that has this many times fewer attempts in flight than another is not overloaded.
const UNEVEN_LOAD: usize = 4;

/// Retries avoid an endpoint for this long after another call could not connect to it. The second is for the
/// fallback, to which no first attempt may be going to find out.
const DOWN_FOR: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(4)];

/// A failure counts as an answer that is this many times slower than the other endpoints'.
const FAILURE_PENALTY: u32 = 3;

/// Why endpoints are ejected all at once.
const TIER_IS_DOWN: &str = "its tier is unavailable or does not answer";

/// The endpoints of a set, and their results so far.
#[derive(Clone, Default)]
pub(crate) struct Status {
    pub(super) pool: Pool,
    pub(super) routes: Routes,
    pub(crate) traffic: Traffic,
    /// Of the primary tier.
    pub(super) unanswered: Unanswered,
    pub(crate) waits: Arc<EndpointWaits>,
    pub(crate) ejection: Option<Ejection>,
    pub(crate) changes: Arc<Changes>,
}

/// It records what happens, and ejects endpoints or takes them back.
impl Status {
    /// Without ejection, it takes back any endpoint that is ejected.
    pub(crate) fn set_ejection(&mut self, ejection: Option<Ejection>) {
        self.ejection = ejection;
        for index in (0..self.pool.members().len()).filter(|_| ejection.is_none()) {
            self.update_health(index, "ejection is turned off", |it| {
                it.health.take_back(Instant::now())
            });
        }
    }

    pub(super) fn lease(&mut self, index: usize, is_probe: bool, now: Instant) -> EndpointLease {
        let tier = self.pool[index].endpoint.tier;
        self.traffic.send(tier, self.pool.members().len(), now);
        let config = self.ejection.as_ref().filter(|_| is_probe);
        self.pool.update(index, |member| {
            let previous = mem::replace(&mut member.last_attempt, self.traffic.attempts);
            let probe = config.and_then(|config| member.health.start_probe(config, now));
            if member.endpoint.in_flight() == 0 {
                member.last_heard = Some(now);
            }
            let gap = u32::try_from(member.last_attempt - previous);
            member.endpoint.lease(probe, gap.unwrap_or(u32::MAX))
        })
    }

    /// Takes back an attempt that `started` then and was never sent. Its endpoint keeps its turn, and its tier owes no answer.
    pub(crate) fn refund(&mut self, lease: &EndpointLease, started: Instant) {
        if lease.is_unanswered {
            self.unanswered.remove();
        }
        if let Some(index) = self.pool.index_of(&lease.endpoint) {
            self.pool.update(index, |member| {
                member.last_attempt = member.last_attempt.saturating_sub(lease.gap.into());
                if lease.probe.is_some() {
                    member.health.repeat_probe(started);
                }
            });
        }
    }

    /// Counts a call of the primary tier, and ejects all of that if it has left too many unanswered.
    pub(super) fn count_unanswered(&mut self, route: Key, now: Instant) {
        (self.unanswered).add(self.routes.proven_patience(route), now);
        if let Some(config) = self.ejection.filter(|_| self.unanswered.is_outage()) {
            self.update_primary(TIER_IS_DOWN, |it| {
                if !it.is_ejected() {
                    it.eject(&config, TIER_IS_DOWN, now);
                }
            });
        }
    }

    /// Records how long an attempt has waited for its response.
    pub(crate) fn record_latency(&mut self, endpoint: &Endpoint, result: &Feedback) {
        let (took, age) = (result.latency, self.traffic.age(result.ended));
        if endpoint.tier == Tier::Primary {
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

    /// Records an attempt that has timed out or was dropped. That may be no fault of its `endpoint`. But the answer
    /// would have taken longer still, so it can only make that look slower.
    pub(crate) fn record_given_up(&mut self, endpoint: &Endpoint, result: &Feedback) {
        let (waited, age) = (result.latency, self.traffic.age(result.ended));
        if let Some(index) = self.pool.index_of(endpoint) {
            let usual = || median(self.pool.peers(index)).map(|it| it.as_secs_f64());
            let expected = self.pool[index].seconds(age).or_else(usual);
            if expected.is_some_and(|it| it < waited.as_secs_f64()) {
                self.pool.update(index, |it| it.add_latency(waited, age));
            }
        }
    }

    /// Records what a `result` shows of its `route` and of the whole set. Returns the index of its `endpoint`,
    /// unless that has left or the result shows nothing of it.
    pub(super) fn record_traffic(
        &mut self,
        endpoint: &Endpoint,
        route: Key,
        result: &Feedback,
    ) -> Option<usize> {
        let index = self.pool.index_of(endpoint);
        // One that has never served a call shows nothing of the route or the tier when it turns down another.
        let is_own = result.is_turned_down()
            && index.is_some_and(|it| self.has_only_refused(&self.pool[it]));
        let mut is_telling = || is_own || self.routes.record(route, endpoint.key, result).is_some();
        let index = index.filter(|_| is_telling())?;
        self.traffic.record(endpoint.tier, result, is_own);
        if endpoint.tier == Tier::Primary && !result.is_timeout() {
            (self.unanswered).hear(result.verdict() != Verdict::Up, result.ended);
        }
        Some(index)
    }

    /// Records what it shows of the member at that `index`. It came with the head of its response, unless it `is_late`.
    pub(super) fn record_health(
        &mut self,
        index: usize,
        route: Key,
        result: &Feedback,
        is_late: bool,
        now: Moment,
    ) {
        let tier = self.pool[index].endpoint.tier;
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
        if tier == Tier::Primary && was_primary_ejected {
            self.take_back_primary(now.time);
        }
        if was_all_ejected {
            // The outage was a common one. The first to return must not carry all the load for long.
            self.pool
                .update_all(|member| member.health.hasten(now.time));
        } else if result.cause.is_rate_limit()
            && tier == Tier::Fallback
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

    /// Changes the health of a member, and reports it with this `reason` if that ejects it or takes it back.
    pub(super) fn update_health<T>(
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

    pub(super) fn report(&self, member: &Member, state: State, reason: &'static str) {
        let origin = member.endpoint.origin.as_str().to_owned();
        self.changes.add(StateChange {
            state,
            reason,
            origin,
            part: None,
        });
    }
}

/// What follows from that.
impl Status {
    pub(crate) fn has_fallback(&self) -> bool {
        self.pool.has_fallback
    }

    /// How long the answers of a `route` take, if that is known.
    pub(crate) fn latency(&self, route: Key) -> Option<Duration> {
        self.routes.latency(route)
    }

    /// How long a `member` takes to answer. If it hangs, only its silence shows that until its attempts time out.
    pub(super) fn seconds(&self, member: &Member, route: Key, now: Age) -> Option<f64> {
        let usual = member.seconds(now);
        match self.overdue_silence(member, route, now.time) {
            Some(silence) => Some(silence.as_secs_f64().max(usual.unwrap_or_default())),
            None => usual,
        }
    }

    /// Whether the route fails on several endpoints while other routes work.
    pub(super) fn is_routes_fault(&mut self, route: Key, now: Instant) -> bool {
        let route = self.routes.get(route, now);
        route.is_some_and(|route| route.fails_on_several) && self.routes.any_works(now)
    }

    /// Whether a `member` is ejected or cannot be reached. Without ejection, a run of failures counts too.
    fn is_down(&self, member: &Member) -> bool {
        let has_run = || member.health.failures_in_a_row >= Ejection::new().failures;
        member.health.is_ejected()
            || member.health.last == Verdict::Down
            || (self.ejection.is_none() && has_run())
    }

    /// Whether each endpoint of a `tier` is down, or seems to hang to any given `route`.
    pub(crate) fn is_tier_down(&self, tier: Tier, route: Option<Key>, now: Instant) -> bool {
        let patience = route.and_then(|it| self.routes.proven_patience(it));
        let is_silent = |it: &Member| patience.is_some_and(|time| it.is_silent(time, now));
        (self.pool.ready_in(tier)).all(|it| self.is_down(it) || is_silent(it))
    }

    /// Whether an outage or a rate limit seems to be the whole tier's, to a call that has failed on so many endpoints.
    pub(crate) fn seems_down(&self, tried: usize) -> bool {
        tried >= TRIED_FOR_ALL
            || self.traffic.is_rate_limited()
            || (self.traffic.recent.failures() >= FAILURES_FOR_ALL && self.pool.failing().len() > 1)
    }

    pub(super) fn refuses_all(&self, member: &Member) -> bool {
        member.refuses_all(&self.ejection.unwrap_or_default())
    }

    /// Whether a `member` answers every call with a 404 or the like, or with a 429 that is not the whole tier's.
    fn turns_all_down(&self, member: &Member) -> bool {
        self.refuses_all(member)
            && (!self.traffic.is_rate_limited() || self.has_only_refused(member))
    }

    /// Whether it has never served a call, while others have.
    pub(super) fn has_only_refused(&self, member: &Member) -> bool {
        self.traffic.served_by.is_some()
            && member.last_latency.is_none()
            && self.refuses_all(member)
    }

    /// How long a `member` has been silent, if it may hang. Until a call of the `route` has been served,
    /// its answers may just be slow.
    fn overdue_silence(&self, member: &Member, route: Key, now: Instant) -> Option<Duration> {
        let silence = member.silence(now)?;
        (member.is_silent(self.routes.proven_patience(route)?, now)).then_some(silence)
    }

    fn may_hang(&self, member: &Member, call: &Constraints<'_>) -> bool {
        self.overdue_silence(member, call.route, call.now).is_some()
    }

    /// Whether a `member` of the fallback turns every call down, or has only hung so far. It is then no better than a probe.
    pub(super) fn is_useless_fallback(&self, member: &Member, call: &Constraints<'_>) -> bool {
        self.refuses_all(member)
            || (self.traffic.served_by != Some(Tier::Fallback) && self.may_hang(member, call))
    }

    /// Whether a further test of a `member` would cost too large a share of the calls.
    pub(super) fn was_just_tested(&self, member: &Member) -> bool {
        self.traffic.attempts - member.last_attempt < risk_gap(self.pool.members().len())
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

    /// How far the outage of a `route` reaches.
    pub(super) fn extent(&mut self, route: Key, now: Instant) -> Extent {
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

    /// Whether a `member` has just failed or seems to hang, and the same again would lose a `candidate`.
    fn is_risky(&self, member: &Member, call: &Constraints<'_>, candidate: &Candidate<'_>) -> bool {
        let Some(config) = &self.ejection else {
            return false;
        };
        // A route that fails on the others too is no safer there.
        let is_common =
            || member.health.failures_in_a_row == 0 && self.routes.fails_on_several(call.route);
        // The seeming rate limit may be only that of the endpoints which get the calls.
        let is_outdated =
            || self.traffic.is_rate_limited() && member.health.has_failed_long_ago(call.now);
        if member.health.failures(call.route) > 0 && !is_common() && !is_outdated() {
            let is_silent = member.is_silent(self.routes.patience(call.route), call.now);
            // A retry has few attempts left to spend on a test.
            let is_free = call.tried.is_empty() && member.health.is_free_for(candidate, call.now);
            return !is_free && !is_best_hope(member, is_silent, &self.pool, config);
        }
        // One that turns every call down gets few, which find out whether it still does.
        let is_shunned = self.turns_all_down(member) && self.was_just_tested(member);
        is_shunned || (!candidate.is_repeatable && self.may_hang(member, call))
    }

    /// The rank of the endpoint to which the next attempt could go now.
    pub(crate) fn best(&self, call: &Constraints<'_>) -> Option<Rank> {
        let rank = self.ranking(call, None);
        let ranks = call.sample(&self.pool, rank, 0.0);
        ranks.iter().map(|(_, rank)| *rank).min()
    }

    /// Gives the rank of the member at an index, unless the call may not use it now. Without a `candidate`, none is risky.
    pub(super) fn ranking<'a>(
        &'a self,
        call: &'a Constraints<'_>,
        candidate: Option<&'a Candidate<'_>>,
    ) -> impl Fn(usize) -> Option<(usize, Rank)> + 'a {
        let is_retry = !call.tried.is_empty();
        let patience = match call.is_copy {
            _ if !is_retry => None,
            // It has nothing to lose if the answers are just slow.
            true => Some(self.routes.patience(call.route)),
            false => self.routes.proven_patience(call.route),
        };
        let is_primary_silent = patience.is_some_and(|time| {
            let in_flight = (self.pool.tier(Tier::Primary)).map(|it| it.endpoint.in_flight());
            self.has_fallback() && self.unanswered.is_silent(time, in_flight, call.now)
        });
        let is_tried = |it: &Member| call.tried.binary_search(&it.endpoint.key).is_ok();
        let is_down = move |it: &Member| is_retry && it.health.last == Verdict::Down;
        let is_dead = move |it: &Member| is_down(it) && is_tried(it);
        let is_fallback_dead = is_retry && self.pool.tier(Tier::Fallback).any(is_dead);
        let has_waits = call.has_waits(&self.waits);
        move |index| {
            let member = &self.pool[index];
            let (health, tier) = (&member.health, member.endpoint.tier);
            if !call.tiers[tier as usize]
                || has_waits
                    && (call.is_barred(member) || call.pause_of(member, &self.waits).is_some())
            {
                return None;
            }
            let is_fallback = tier == Tier::Fallback;
            let is_silent = patience.is_some_and(|time| member.is_silent(time, call.now))
                || (is_primary_silent && !is_fallback);
            let is_tried = is_retry && (is_tried(member) || self.turns_all_down(member));
            let hangs_there = call.is_copy && is_silent && is_tried;
            let is_recent = |at| call.now - at < DOWN_FOR[tier as usize];
            let takes_turns =
                is_silent || (health.is_ejected() && self.traffic.is_turn_of_fallback());
            let has_asked_to_wait = || self.waits.of(member, None, call.now).is_some();
            let rank = Rank {
                is_dead: hangs_there || is_dead(member) || (is_fallback && is_fallback_dead),
                is_ejected: health.is_ejected() || is_silent,
                is_down: hangs_there
                    || (is_down(member) && member.last_heard.is_some_and(is_recent)),
                is_tried,
                is_avoided: is_silent
                    || (has_waits && health.last != Verdict::Up && has_asked_to_wait()),
                has_had_turn: !is_tried && takes_turns && self.traffic.last_tier == Some(tier),
                is_fallback,
                is_risky: candidate.is_some_and(|it| self.is_risky(member, call, it)),
            };
            Some((index, rank))
        }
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
        self.routes.has_worked(route)
            || self
                .pool
                .members()
                .iter()
                .any(|it| it.endpoint.in_flight() > 1)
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
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::ms;
    use crate::types::Origin;

    #[test]
    fn an_attempt_that_is_given_up_can_only_make_a_new_endpoint_look_slower() {
        for (waited, expected) in [(2, None), (500, Some(0.5))] {
            let [new, known] = ["http://a", "http://b"]
                .map(|it| Endpoint::new(Origin::parse(it).unwrap().into(), Tier::Primary, None));
            let mut status = Status {
                pool: Pool::new(vec![Member::new(new.clone()), Member::new(known.clone())]),
                ..Status::default()
            };
            let start = Instant::now();
            let after = |cause, time| Feedback::new(cause, start, start + ms(time));
            status.record_latency(&known, &after(Cause::Success, 100));
            status.record_given_up(&new, &after(Cause::Unknown, waited));
            let age = status.traffic.age(start + ms(waited));
            assert_eq!(status.pool[0].seconds(age), expected);
        }
    }
}

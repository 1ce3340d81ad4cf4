//! The state of a set of endpoints: it places each attempt, and learns how it ended.

use std::collections::{HashMap, HashSet};
use std::mem;
use std::sync::{Arc, Mutex, Weak};

use http::uri::Authority;
use smallvec::SmallVec;

use super::breaker::BreakerConfig;
use super::check::{Checker, HealthCheck};
use super::choice::{Constraints, EndpointWaits, Risks};
use super::circuits::{Circuits, Extent};
use super::health::Health;
use super::member::{Endpoint, EndpointLease, Member, Tier, TierPin};
use super::routes::Routes;
use super::{Candidate, Ejection, Feedback, Key, Pause, SharedPauses, Verdict};
use crate::sync::lock;
use crate::time::Instant;
use crate::types::{Origin, UriText};

/// An open circuit probes a set of up to this many endpoints as often as it does one origin.
const ENDPOINTS_FOR_A_PROBE: u32 = 8;

/// The state of one set of [`Endpoints`](crate::Endpoints). Neither tier becomes empty again.
#[derive(Clone)]
pub(super) struct Balancer {
    /// Stands for the whole set in the budget, the pauses and the breaker.
    pub(super) key: Key,
    /// The keys of the logical name, with either scheme.
    names: Option<[Key; 2]>,
    members: Vec<Member>,
    pub(super) waits: Arc<EndpointWaits>,
    pub(super) ejection: Option<Ejection>,
    routes: Routes,
    checkers: Checkers,
    /// The circuits that have seen it fail, which an endpoint that is new or back must close.
    circuits: Vec<Weak<Circuits>>,
    /// How many attempts it has placed.
    attempts: u64,
    risks: Risks,
}

/// The running health checks, by endpoint. They report to one set, so a copy has none.
#[derive(Default)]
struct Checkers(HashMap<Key, Checker>);

impl Balancer {
    pub(super) fn new() -> Self {
        Self {
            key: Key::unique(),
            names: None,
            members: Vec::new(),
            waits: Arc::new(EndpointWaits(SharedPauses::new())),
            ejection: Some(Ejection::new()),
            routes: Routes::default(),
            checkers: Checkers::default(),
            circuits: Vec::new(),
            attempts: 0,
            risks: Risks::default(),
        }
    }

    pub(super) fn set_name(&mut self, name: &Authority) {
        let key = |scheme| Key::of_authority(scheme, name.as_str().as_bytes());
        self.names = Some(["http", "https"].map(key));
    }

    /// Without ejection, it takes back any endpoint that is ejected.
    pub(super) fn set_ejection(&mut self, ejection: Option<Ejection>) {
        self.ejection = ejection;
        for member in self.members.iter_mut().filter(|_| ejection.is_none()) {
            member.health.take_back(Instant::now());
        }
    }

    pub(super) fn replace(&mut self, tier: Tier, origins: Vec<Origin>) {
        let known = self.keys();
        let old = self
            .members
            .extract_if(.., |member| member.endpoint.tier == tier);
        let mut old: HashMap<_, _> = old.map(|member| (member.endpoint.key, member)).collect();
        for origin in origins {
            let key = Key::of_uri(origin.uri());
            self.members.push(
                old.remove(&key)
                    .unwrap_or_else(|| Member::new(origin, key, tier)),
            );
        }
        self.close_circuits(&known);
    }

    /// Takes the place of the set `old`, unless this one has been used already or has another name.
    /// Returns whether it has that place. An endpoint that stays in its tier keeps its health.
    pub(super) fn inherit(&mut self, old: Self) -> bool {
        self.waits.0.merge(&old.waits.0);
        if self.attempts > 0 || old.names.is_some_and(|names| self.names != Some(names)) {
            return self.key == old.key;
        }
        let known = old.keys();
        (self.key, self.circuits, self.routes) = (old.key, old.circuits, old.routes);
        (self.attempts, self.risks) = (old.attempts, old.risks);
        let old = old.members.into_iter();
        let old: HashMap<_, _> = old.map(|member| (member.endpoint.key, member)).collect();
        for member in &mut self.members {
            let same = old.get(&member.endpoint.key);
            if let Some(same) = same.filter(|same| same.endpoint.tier == member.endpoint.tier) {
                member.clone_from(same);
            }
        }
        self.set_ejection(self.ejection);
        self.close_circuits(&known);
        true
    }

    /// The tier that holds the write of `pin` now. `None` if the write went to another set.
    pub(super) fn tier_of(&self, pin: &TierPin) -> Option<Tier> {
        let listed = self
            .endpoints()
            .filter(|endpoint| endpoint.key == pin.endpoint);
        let tier = listed
            .map(|endpoint| endpoint.tier)
            .min_by_key(|tier| *tier != pin.tier);
        tier.or((pin.set == self.key).then_some(pin.tier))
    }

    pub(super) fn origins(&self, tier: Tier) -> impl Iterator<Item = &Origin> {
        self.endpoints()
            .filter(move |endpoint| endpoint.tier == tier)
            .map(|endpoint| &*endpoint.origin)
    }

    #[cfg(feature = "metrics-0_25")]
    pub(super) fn health(&self) -> Vec<(Arc<Origin>, bool)> {
        let health =
            |member: &Member| (member.endpoint.origin.clone(), !member.health.is_ejected());
        self.members.iter().map(health).collect()
    }

    /// Whether a request to `uri` is meant for this set.
    pub(super) fn covers(&self, uri: UriText<'_>) -> bool {
        match (uri.scheme, uri.authority) {
            ("", "") => true,
            ("http" | "https", _) => {
                let key = Key::of_uri(uri);
                self.names.is_some_and(|names| names.contains(&key))
                    || self.members.iter().any(|member| member.endpoint.key == key)
            }
            _ => false,
        }
    }

    /// Whether the next attempt could go now to an endpoint that the call has not tried.
    pub(super) fn has_untried(&self, call: &Constraints<'_>) -> bool {
        let ranks = call.ranks(&self.members, &self.waits, |_| false);
        let best = ranks.map(|(_, rank)| rank).min();
        best.is_some_and(|rank| !rank.is_tried)
    }

    /// Adapts the breaker's figures to the set. It opens no later than all endpoints are ejected,
    /// and the more endpoints there are, the more often it probes.
    pub(super) fn adapt(&self, config: &mut BreakerConfig) {
        let count = self.members.len() as u32;
        if let Some(ejection) = &self.ejection {
            config.failures = config.failures.min(ejection.failures.saturating_mul(count));
        }
        config.probes = config
            .probes
            .shared_by(count.div_ceil(ENDPOINTS_FOR_A_PROBE));
    }

    /// How far an outage reaches. It remembers to close the `circuits` when an endpoint is new or back.
    pub(super) fn extent(&mut self, route: Key, circuits: &Arc<Circuits>, now: Instant) -> Extent {
        let is_other = |other: &Weak<_>| other.as_ptr() != Arc::as_ptr(circuits);
        (self.circuits).retain(|other| other.strong_count() > 0 && is_other(other));
        self.circuits.push(Arc::downgrade(circuits));

        let all = |has_failed: &dyn Fn(&Health) -> bool| {
            let is_waiting = |member| self.waits.of(member, Some(route), now).is_some();
            (self.members.iter()).all(|member| has_failed(&member.health) || is_waiting(member))
        };
        Extent {
            is_origin: all(&|it| it.last.is_outage()),
            is_route: all(&|it| {
                it.has_failed(route) || it.is_ejected() || it.last == Verdict::Down
            }),
        }
    }

    /// The wait until any endpoint may be asked.
    pub(super) fn pause(&self, call: &Constraints<'_>) -> Option<Pause> {
        call.pause(&self.members, &self.waits)
    }

    /// Chooses the endpoint of an attempt. `None` if the call may use none.
    pub(super) fn choose(
        &mut self,
        call: &Constraints<'_>,
        candidate: &Candidate,
        has_check: bool,
        draw: f64,
    ) -> Option<EndpointLease> {
        let (patience, now) = (self.routes.patience(call.route), call.now);
        let is_risky = |member: &Member| match member.health.failures(call.route) {
            _ if self.ejection.is_none() => false,
            0 => !candidate.is_repeatable && member.is_silent(patience, now),
            _ => !member.health.is_free_for(candidate),
        };
        let ranks: SmallVec<[_; 8]> = call.ranks(&self.members, &self.waits, is_risky).collect();
        let best = ranks.iter().map(|(_, rank)| *rank).min()?;
        if candidate.is_repeatable {
            self.risks.last_repeatable = Some(now);
        }
        if let Some(config) = self
            .ejection
            .filter(|_| !self.is_routes_fault(call.route, now))
        {
            let is_retry = !call.tried.is_empty();
            // One that seems to hang has enough attempts to show when it is back.
            let has_failed = |it: &Health| it.is_ejected() || it.failures(call.route) > 0;
            let failed = ranks.iter().filter(|(index, rank)| {
                rank.is_worth_probing(best, is_retry) && has_failed(&self.members[*index].health)
            });
            let failed: SmallVec<[_; 8]> = failed.map(|(index, _)| *index).collect();
            let members = &mut self.members;
            if let Some(index) = self
                .risks
                .choose_probe(members, &config, failed, candidate, has_check, now)
            {
                return Some(self.lease(index, true, now));
            }
        }

        // The power of two choices. One draw is enough for both, since it has 53 random bits.
        let candidates = || ranks.iter().filter(|(_, rank)| *rank == best);
        let count = candidates().count();
        let scaled = draw * count as f64;
        let first = (scaled as usize).min(count - 1);
        let second = (first + 1 + (scaled.fract() * (count - 1) as f64) as usize) % count;
        let pair = [first, second].map(|nth| candidates().nth(nth).map(|(index, _)| *index));
        let load = |index: &usize| self.members[*index].load();
        let index = pair.into_iter().flatten().min_by_key(load)?;
        Some(self.lease(index, false, call.now))
    }

    /// Chooses the endpoint of a circuit's probe: the one that has waited longest for an attempt.
    pub(super) fn choose_probe(&mut self, call: &Constraints<'_>) -> Option<EndpointLease> {
        let ranks = call.ranks(&self.members, &self.waits, |_| false);
        let (index, _) = ranks.min_by_key(|(index, _)| {
            let member = &self.members[*index];
            (member.health.awaits_check(), member.last_attempt)
        })?;
        Some(self.lease(index, true, call.now))
    }

    /// Whether the head of a response shows that `endpoint` is well, although its trailers are to come.
    pub(super) fn trusts_head(&self, endpoint: &Arc<Endpoint>) -> bool {
        let health = self
            .index_of(endpoint)
            .map(|index| &self.members[index].health);
        health.is_some_and(|health| health.is_ejected() && !health.fails_late)
    }

    /// Records how an attempt of this `route` has ended: with the head of its response, unless it `is_late`.
    pub(super) fn record(
        &mut self,
        endpoint: &Arc<Endpoint>,
        route: Key,
        result: &Feedback,
        is_late: bool,
    ) {
        let (now, index) = (self.risks.moment(result.ended), self.index_of(endpoint));
        let Some(index) =
            index.filter(|_| self.routes.record(route, endpoint.key, result).is_some())
        else {
            return;
        };
        let was_all_ejected = self.members.iter().all(|member| member.health.is_ejected());
        let is_routes_fault =
            result.verdict != Verdict::Down && self.is_routes_fault(route, now.time);
        let Member {
            health, last_heard, ..
        } = &mut self.members[index];
        *last_heard = result.timeout.map_or(Some(now.time), |_| *last_heard);
        if !health.record(route, result, is_routes_fault, now) {
            return;
        }
        if result.verdict != Verdict::Up {
            health.fails_late = is_late;
            let (own, members) = (&self.members[index], &self.members);
            let applies = |it: &Ejection| it.applies(own, members, (route, &self.routes), now.time);
            if let Some(config) = self.ejection.filter(applies) {
                tracing::debug!(target: "tower_safe_retry", endpoint = endpoint.origin.as_str(), "endpoint ejected");
                self.members[index].health.eject(&config, now.time);
            }
        } else if was_all_ejected {
            // The outage was a common one. The first to return must not carry all the load for long.
            self.members
                .iter_mut()
                .for_each(|member| member.health.hasten());
        }
    }

    /// Runs the health `check` for each endpoint that awaits one, and for no other. `set` is this one.
    pub(super) fn run_checks(&mut self, check: &HealthCheck, set: &Weak<Mutex<Self>>) {
        let mut running = mem::take(&mut self.checkers.0);
        let Some(config) = self.ejection.filter(|_| check.is_set()) else {
            return;
        };
        for member in self
            .members
            .iter()
            .filter(|member| member.health.awaits_check())
        {
            let (key, set) = (member.endpoint.key, set.clone());
            let start = || {
                let schedule = (member.health.interval(&config), config.probes);
                check.start(
                    vec![member.endpoint.origin.to_uri()],
                    schedule,
                    move |passed| {
                        if let Some(set) = set.upgrade() {
                            lock(&set).check_passed(key, passed.has_seen_outage);
                        }
                    },
                )
            };
            let old = running
                .remove(&key)
                .and_then(|mut old| check.is_run_by(&mut old).then_some(old));
            self.checkers
                .0
                .extend(old.or_else(start).map(|checker| (key, checker)));
        }
    }

    pub(super) fn check_passed(&mut self, endpoint: Key, has_seen_outage: bool) {
        self.checkers.0.remove(&endpoint);
        let (mut members, now) = (self.members.iter_mut(), Instant::now());
        let member = members.find(|member| member.endpoint.key == endpoint);
        if member.is_some_and(|member| member.health.check_passed(has_seen_outage, now)) {
            self.close_circuits(&HashSet::new());
        }
    }

    pub(super) fn endpoints(&self) -> impl Iterator<Item = &Endpoint> {
        self.members.iter().map(|member| &*member.endpoint)
    }

    /// Whether the route fails on several endpoints while other routes work.
    fn is_routes_fault(&mut self, route: Key, now: Instant) -> bool {
        let route = self.routes.get(route, now);
        route.is_some_and(|route| route.fails_on_several) && self.routes.any_works(now)
    }

    fn lease(&mut self, index: usize, is_probe: bool, now: Instant) -> EndpointLease {
        let (member, config) = (&mut self.members[index], self.ejection.filter(|_| is_probe));
        self.attempts += 1;
        member.last_attempt = self.attempts;
        let probe = config.and_then(|config| member.health.start_probe(&config, now));
        member.lease(probe, now)
    }

    fn keys(&self) -> HashSet<Key> {
        self.endpoints().map(|endpoint| endpoint.key).collect()
    }

    /// Closes the circuits if there is any endpoint but those that are `known` to them.
    fn close_circuits(&mut self, known: &HashSet<Key>) {
        if !self.keys().is_subset(known) {
            for circuits in self.circuits.drain(..).filter_map(|it| it.upgrade()) {
                circuits.close(Instant::now());
            }
        }
    }

    fn index_of(&self, endpoint: &Arc<Endpoint>) -> Option<usize> {
        (self.members.iter()).position(|member| Arc::ptr_eq(&member.endpoint, endpoint))
    }
}

impl Clone for Checkers {
    fn clone(&self) -> Self {
        Self::default()
    }
}

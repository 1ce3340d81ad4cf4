//! One set of endpoints: its name, its list as lookups and reloads change that, and its health checks.

use std::collections::HashMap;
use std::mem;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use arc_swap::ArcSwap;
use http::uri::Authority;

use super::choice::Chooser;
use super::directory::Directory;
use super::discovery::{Discovery, LONGEST_ABSENCE};
use super::endpoint::{Endpoint, EndpointLease};
use super::load::PeakEwma;
use super::member::Member;
use super::pool::{Pool, SAMPLE, median};
use super::rank::Constraints;
use super::status::Status;
use crate::rt::{Instant, after};
use crate::shared::breaker::circuit::CircuitParams;
use crate::shared::breaker::circuits::{Circuits, Extent};
use crate::shared::health::check::{Checker, HealthCheck, Target};
use crate::shared::{Candidate, Ejection, Feedback, Key, Placement, Verdict};
use crate::sync::lock;
use crate::types::{EndpointSnapshot, Origin, State, Tier, TierPin};

/// While many endpoints fail, their health checks are looked after at most this often.
const CHECKS_INTERVAL: Duration = Duration::from_millis(50);

/// An open circuit probes a set of up to this many endpoints as often as it does one origin.
const ENDPOINTS_FOR_A_PROBE: u32 = 8;

/// The state of one set of [`Endpoints`](crate::Endpoints).
#[derive(Default)]
pub(crate) struct Balancer {
    /// Stands for the whole set in the budget, the pauses and the breaker.
    pub(crate) key: Key,
    /// The logical name.
    name: Option<Authority>,
    pub(crate) directory: Arc<ArcSwap<Directory>>,
    pub(crate) status: Status,
    pub(crate) shares_credentials: bool,
    pub(crate) discovery: Option<Discovery>,
    has_looked_up: bool,
    /// Since when each answer for its name has been that it has no address.
    absent_since: Option<Instant>,
    /// The running health checks, by endpoint, and when to look at them again.
    checkers: (HashMap<Key, Checker>, Option<Instant>),
    /// The circuits that have seen it fail, which an endpoint that is new or back must close.
    circuits: Vec<Weak<Circuits>>,
    chooser: Chooser,
}

impl Balancer {
    pub(crate) fn new() -> Self {
        Self {
            key: Key::unique(),
            status: Status {
                ejection: Some(Ejection::new()),
                ..Status::default()
            },
            ..Self::default()
        }
    }

    /// All that a reload takes over. The health checks and the lookups report to this set, so it has none.
    pub(crate) fn copy(&self) -> Self {
        Self {
            name: self.name.clone(),
            directory: Arc::default(),
            status: self.status.clone(),
            discovery: None,
            checkers: Default::default(),
            circuits: self.circuits.clone(),
            ..*self
        }
    }

    /// The name of a set that follows one stays that, since its certificates are for it.
    pub(crate) fn set_name(&mut self, name: Authority) {
        if self.discovery.is_none() {
            let mut members = self.status.pool.members().to_vec();
            for Member { endpoint, .. } in &mut members {
                *endpoint =
                    Endpoint::new(endpoint.origin.clone(), endpoint.tier, Some(name.host()));
            }
            self.status.pool = Pool::new(members);
        }
        self.name = Some(name);
        self.publish();
    }

    pub(crate) fn replace(&mut self, tier: Tier, origins: Vec<Origin>) {
        if tier == Tier::Primary && !origins.is_empty() {
            self.absent_since = None;
        }
        let resolved = self.discovery.as_ref().map(Discovery::host);
        let name = resolved.or(self.name.as_ref().map(Authority::host));
        let member = |origin: Origin| Member::new(Endpoint::new(origin.into(), tier, name));
        let mut members = self.status.pool.members().to_vec();
        members.retain(|it| it.endpoint.tier != tier);
        let others = members.len();
        members.extend(origins.into_iter().map(member));
        if let Some(discovery) = self.discovery.as_mut().filter(|_| tier == Tier::Primary) {
            discovery.reuse(&mut members[others..], Instant::now());
        }
        let old = mem::take(&mut self.status.pool);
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
        self.is_unresolved() && !(self.has_looked_up && self.status.has_fallback())
    }

    pub(crate) fn has_both_tiers(&self) -> bool {
        self.status.has_fallback() && !self.is_unresolved()
    }

    fn release_waiting(&self) {
        if let Some(discovery) = &self.discovery {
            discovery.set_resolved(!self.awaits_addresses());
        }
    }

    /// Takes the place of the set `old`, unless this one has been used already or has another name.
    pub(crate) fn inherit(&mut self, old: Self) {
        self.status.waits.0.merge(&old.status.waits.0);
        if self.status.traffic.attempts > 0 || (old.name.is_some() && self.name != old.name) {
            return;
        }
        (self.key, self.circuits, self.status.routes) = (old.key, old.circuits, old.status.routes);
        (self.status.traffic.attempts, self.status.traffic.rounds) =
            (old.status.traffic.attempts, old.status.traffic.rounds);
        (self.chooser, self.status.changes) = (old.chooser, old.status.changes);
        let mut members = self.status.pool.members().to_vec();
        // The old addresses serve until the first lookup.
        if self.is_unresolved() && old.name.is_some() {
            self.absent_since = old.absent_since;
            let is_primary = |it: &&Member| it.endpoint.tier == Tier::Primary;
            members.extend(old.status.pool.members().iter().filter(is_primary).cloned());
        }
        self.succeed(&old.status.pool, members);
        self.status.set_ejection(self.status.ejection);
    }

    /// Makes these `members` the list after the `old` one. An endpoint that stays in its tier keeps its state.
    fn succeed(&mut self, old: &Pool, mut members: Vec<Member>) {
        let now = self.status.traffic.age(Instant::now());
        let usual = median(old.ready()).map(|usual| PeakEwma::new(usual.as_secs_f64(), now));
        let is_first = self.status.traffic.attempts == 0 && self.discovery.is_none();
        for member in &mut members {
            let Endpoint { key, tier, .. } = *member.endpoint;
            match old.index(key, tier).map(|index| &old[index]) {
                Some(same) if same.endpoint.named_key == member.endpoint.named_key => {
                    member.clone_from(same)
                }
                _ => {
                    member.latency = usual;
                    if !is_first {
                        (self.status).report(
                            member,
                            State::EndpointReady,
                            "it has joined the list",
                        );
                    }
                }
            }
        }
        self.status.pool = Pool::new(members);
        self.publish();
        for member in old.members() {
            if !is_first && !self.status.pool.contains(member.endpoint.key) {
                (self.status).report(member, State::EndpointRemoved, "it has left the list");
            }
        }
        if self.endpoints().any(|endpoint| !old.contains(endpoint.key)) {
            self.close_circuits();
        }
        self.release_waiting();
    }

    /// Whether it follows a name, and has no address for it.
    fn is_unresolved(&self) -> bool {
        self.discovery.is_some() && self.status.pool.lists([true, false]).all(<[_]>::is_empty)
    }

    /// The tier that holds the write of `pin` now. `None` if the write went to another set.
    pub(crate) fn tier_of(&self, pin: &TierPin) -> Option<Tier> {
        let mut tiers = [pin.tier, Tier::Primary, Tier::Fallback].into_iter();
        let tier = tiers.find(|tier| self.status.pool.index(pin.endpoint.into(), *tier).is_some());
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
                latency_seconds: member.seconds(self.status.traffic.age(now)),
            }
        };
        self.status.pool.members().iter().map(snapshot).collect()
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
            changes: self.status.changes.clone(),
        }));
    }

    /// Adapts the breaker's figures to the set. It opens no later than all endpoints are ejected,
    /// and the more endpoints there are, the more often it probes.
    pub(crate) fn adapt(&self, params: &mut CircuitParams) {
        let count = self.status.pool.members().len().max(1) as u32;
        if let Some(ejection) = &self.status.ejection {
            params.config.failures = params
                .config
                .failures
                .min(ejection.failures.saturating_mul(count));
        }
        // The tiers take turns, which must not make the probes of either one rarer.
        let tiers = 1 + u32::from(self.status.has_fallback());
        params.groups = count.div_ceil(ENDPOINTS_FOR_A_PROBE) * tiers;
    }

    /// How far an outage reaches. It remembers to close the `circuits` when an endpoint is new or back.
    pub(crate) fn extent(&mut self, route: Key, circuits: &Arc<Circuits>, now: Instant) -> Extent {
        let is_other = |other: &Weak<_>| other.as_ptr() != Arc::as_ptr(circuits);
        (self.circuits).retain(|other| other.strong_count() > 0 && is_other(other));
        self.circuits.push(Arc::downgrade(circuits));
        self.status.extent(route, now)
    }

    /// Chooses the endpoint of an attempt. `None` if the call may use none.
    pub(crate) fn choose(
        &mut self,
        call: &Constraints<'_>,
        candidate: &Candidate<'_>,
        has_check: bool,
        draw: f64,
    ) -> Option<EndpointLease> {
        self.review_name(false, call.route, call.now);
        (self.chooser).choose(&mut self.status, call, candidate, has_check, draw)
    }

    /// Records how an attempt of this `route` has ended: with the head of its response, unless it `is_late`.
    pub(crate) fn record(
        &mut self,
        endpoint: &Endpoint,
        route: Key,
        result: &Feedback,
        is_late: bool,
    ) {
        if let Some(index) = self.status.record_traffic(endpoint, route, result) {
            let now = self.chooser.moment(result.ended);
            self.review_name(result.verdict() == Verdict::Down, route, now.time);
            (self.status).record_health(index, route, result, is_late, now);
        }
    }

    /// Asks for a lookup if an endpoint `is_down`, or no address is of use. The name may have moved on from
    /// addresses that hang, or that still answer, as those of pods that drain do.
    fn review_name(&self, is_down: bool, route: Key, now: Instant) {
        let is_useless = |it: &Member| {
            it.endpoint.tier == Tier::Fallback
                || it.health.last != Verdict::Up
                || self.status.refuses_all(it)
                || it.is_silent(self.status.routes.patience(route), now)
        };
        if let Some(discovery) = &self.discovery
            && (is_down || self.status.pool.ready().all(is_useless))
        {
            discovery.hurry();
        }
    }

    /// Runs the health `check` for each endpoint that awaits one, and for no other. `set` is this one.
    pub(crate) fn run_checks(
        &mut self,
        check: &HealthCheck,
        set: impl Fn() -> Weak<Mutex<Self>>,
        now: Instant,
    ) {
        let is_idle = self.checkers.0.is_empty() && !check.is_set();
        if is_idle || (self.status.pool.failing().len() > SAMPLE && self.checkers.1 > Some(now)) {
            return;
        }
        let mut running = mem::take(&mut self.checkers.0);
        let Some(config) = self.status.ejection else {
            return;
        };
        self.checkers.1 = Some(after(now, CHECKS_INTERVAL));
        let failing = self.status.pool.failing();
        for member in failing.filter(|it| it.health.awaits_check()) {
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
        if let Some(index) = indices.find_map(|tier| self.status.pool.index(endpoint, tier))
            && (self.status).update_health(index, "its health check has passed", pass)
        {
            self.close_circuits();
        }
    }

    pub(crate) fn endpoints(&self) -> impl Iterator<Item = &Arc<Endpoint>> {
        let members = self.status.pool.members();
        members.iter().map(|member| &member.endpoint)
    }

    fn close_circuits(&mut self) {
        for circuits in self.circuits.drain(..).filter_map(|it| it.upgrade()) {
            circuits.close(Instant::now());
        }
    }
}

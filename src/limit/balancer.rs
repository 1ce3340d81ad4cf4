//! Chooses the endpoint of each attempt, and ejects those that fail.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use http::uri::Authority;

use super::circuit::Circuit;
use super::gate::Gate;
use super::health::{Health, Probe, ProbeConfig};
use super::{Feedback, Key, Pause, Waits};
use crate::time::Instant;
use crate::types::{Origin, UriText};

/// At this many waits, those of endpoints that have left are forgotten.
const MAX_WAITS: usize = 10_000;

const FAILURES_TO_EJECT: u32 = 5;

/// With the fifth that a non-repeatable probe may add, an endpoint is back within 5 s.
const PROBES: ProbeConfig = ProbeConfig {
    first_interval: Duration::from_secs(1),
    max_interval: Duration::from_secs(4),
    patience: Duration::from_secs(4),
};

/// An outlier has at least this many failures among its last 64 results.
const OUTLIER_FAILURES: u32 = 10;
/// The other endpoints need this many results together to be a measure.
const OUTLIER_PEER_RESULTS: u32 = 20;
/// Its failure rate is above theirs times this factor, plus the margin.
const OUTLIER_FACTOR: f64 = 3.0;
const OUTLIER_MARGIN: f64 = 0.15;

/// While repeatable requests come at least this often, they alone try an endpoint that has failed.
const REPEATABLE_GAP: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tier {
    Primary,
    Fallback,
}

/// Where a write may have been applied.
#[derive(Clone, Copy)]
pub(crate) struct TierPin {
    set: Key,
    tier: Tier,
    endpoint: Key,
}

/// The state of one set of [`Endpoints`](crate::Endpoints). Neither tier becomes empty again.
#[derive(Clone)]
pub(super) struct Balancer {
    /// Stands for the whole set in the budget, the pauses and the breaker.
    pub(super) key: Key,
    /// The keys of the logical name, with either scheme.
    names: Option<[Key; 2]>,
    members: Vec<Member>,
    /// The waits that endpoints have asked for on a 503. One outlasts its endpoint's place in the list.
    waits: HashMap<Key, Pause>,
    /// The circuits that it has opened, which a new list must close.
    circuits: Vec<Weak<Gate<Circuit>>>,
    last_repeatable: Option<Instant>,
    is_used: bool,
}

#[derive(Clone)]
struct Member {
    endpoint: Arc<Endpoint>,
    health: Health,
    recent: RecentResults,
    /// Whether its last failure showed it to be down, and not only busy or faulty.
    is_unreachable: bool,
}

/// The part of an endpoint that its attempts keep, even after it has been replaced.
pub(super) struct Endpoint {
    pub(super) origin: Arc<Origin>,
    pub(super) key: Key,
    pub(super) tier: Tier,
    in_flight: AtomicUsize,
}

/// One attempt's use of an endpoint, which counts as in flight until this is dropped.
pub(super) struct EndpointLease {
    pub(super) endpoint: Arc<Endpoint>,
    _probe: Option<Probe>,
}

/// The last 64 results, with a set bit for a failure.
#[derive(Clone, Copy, Default)]
struct RecentResults {
    bits: u64,
    count: u32,
}

/// What one call may use.
pub(super) struct Constraints<'a> {
    pub(super) tried: &'a [Key],
    /// Whether it may use each tier.
    pub(super) tiers: [bool; 2],
    pub(super) waits: &'a Waits,
    pub(super) now: Instant,
}

impl Balancer {
    pub(super) fn new() -> Self {
        Self {
            key: Key::unique(),
            names: None,
            members: Vec::new(),
            waits: HashMap::new(),
            circuits: Vec::new(),
            last_repeatable: None,
            is_used: false,
        }
    }

    pub(super) fn set_name(&mut self, name: &Authority) {
        let key = |scheme| Key::of_authority(scheme, name.as_str().as_bytes());
        self.names = Some(["http", "https"].map(key));
    }

    pub(super) fn replace(&mut self, tier: Tier, origins: Vec<Origin>) {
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
        self.close_circuits();
    }

    /// Takes the place of the set `old`, unless this one has been used already or has another name.
    /// Returns whether it has that place. An endpoint that stays in its tier keeps its health.
    pub(super) fn inherit(&mut self, old: Self) -> bool {
        for (key, pause) in old.waits {
            self.record_wait(key, pause);
        }
        if self.is_used || old.names.is_some_and(|names| self.names != Some(names)) {
            return self.key == old.key;
        }
        (self.key, self.circuits) = (old.key, old.circuits);
        let old = old.members.into_iter();
        let old: HashMap<_, _> = old.map(|member| (member.endpoint.key, member)).collect();
        for member in &mut self.members {
            let same = old.get(&member.endpoint.key);
            if let Some(same) = same.filter(|same| same.endpoint.tier == member.endpoint.tier) {
                member.clone_from(same);
            }
        }
        self.close_circuits();
        true
    }

    /// The tier that holds the write of `pin` now. `None` if the write went to another set.
    pub(super) fn tier_of(&self, pin: &TierPin) -> Option<Tier> {
        let endpoints = self.members.iter().map(|member| &member.endpoint);
        let listed = endpoints.filter(|endpoint| endpoint.key == pin.endpoint);
        let tier = listed
            .map(|endpoint| endpoint.tier)
            .min_by_key(|tier| *tier != pin.tier);
        tier.or((pin.set == self.key).then_some(pin.tier))
    }

    pub(super) fn origins(&self, tier: Tier) -> impl Iterator<Item = &Origin> {
        let endpoints = self.members.iter().map(|member| &*member.endpoint);
        endpoints
            .filter(move |endpoint| endpoint.tier == tier)
            .map(|endpoint| &*endpoint.origin)
    }

    #[cfg(feature = "metrics-0_25")]
    pub(super) fn health(&self) -> Vec<(Arc<Origin>, bool)> {
        let health = |member: &Member| (member.endpoint.origin.clone(), !member.health.is_down());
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
        self.best_rank(call).is_some_and(|rank| !rank.is_tried)
    }

    /// Whether no endpoint answers, which opens the breaker.
    pub(super) fn is_down(&self, now: Instant) -> bool {
        let is_down = |member: &Member| member.health.is_down() && member.is_unreachable;
        self.members
            .iter()
            .all(|member| is_down(member) || self.wait_of(member, now).is_some())
    }

    /// The same, and if so, it remembers to close `circuit` when it is given a new list.
    pub(super) fn watch(&mut self, circuit: &Arc<Gate<Circuit>>, now: Instant) -> bool {
        let is_down = self.is_down(now);
        if is_down {
            let is_other = |other: &Weak<_>| other.as_ptr() != Arc::as_ptr(circuit);
            self.circuits
                .retain(|other| other.strong_count() > 0 && is_other(other));
            self.circuits.push(Arc::downgrade(circuit));
        }
        is_down
    }

    /// The wait until any endpoint may be asked.
    pub(super) fn pause(&self, call: &Constraints<'_>) -> Option<Pause> {
        let mut shortest: Option<Pause> = None;
        for member in self.members.iter().filter(|member| call.allows(member)) {
            let pause = self.pause_of(member, call)?;
            if shortest.is_none_or(|other| pause.left(call.now) < other.left(call.now)) {
                shortest = Some(pause);
            }
        }
        shortest
    }

    /// Keeps all calls away from an endpoint that has asked for a wait.
    pub(super) fn record_wait(&mut self, endpoint: Key, pause: Pause) {
        let now = Instant::now();
        self.waits.retain(|_, other| !other.is_over(now));
        if self.waits.len() >= MAX_WAITS {
            let listed: HashSet<_> = self
                .members
                .iter()
                .map(|member| member.endpoint.key)
                .collect();
            self.waits.retain(|key, _| listed.contains(key));
        }
        let longer = Pause::later(self.waits.get(&endpoint).copied(), Some(pause), now);
        self.waits.extend(longer.map(|pause| (endpoint, pause)));
    }

    /// Chooses the endpoint of an attempt. `None` if each has named a wait.
    pub(super) fn choose(
        &mut self,
        call: &Constraints<'_>,
        is_repeatable: bool,
        draw: f64,
    ) -> Option<EndpointLease> {
        self.is_used = true;
        let best = self.best_rank(call)?;
        // A retry has few attempts left, so it probes only in a tier that has nothing better.
        let is_healthy_untried = !best.is_ejected && !best.is_tried;
        for index in 0..self.members.len() {
            let rank = self.rank(&self.members[index], call);
            let may_probe = rank.filter(|rank| rank.is_ejected).is_some_and(|rank| {
                let is_needed = !is_healthy_untried || (best.is_fallback && !rank.is_fallback);
                !rank.is_tried
                    && rank.is_fallback <= best.is_fallback
                    && (call.tried.is_empty() || is_needed)
            });
            let member = &mut self.members[index];
            if may_probe
                && let Some(probe) = member.health.try_probe(&PROBES, is_repeatable, call.now)
            {
                return Some(member.lease(Some(probe)));
            }
        }

        // A failure costs a request that cannot be repeated its call, so it lets the others find out.
        if is_repeatable {
            self.last_repeatable = Some(call.now);
        }
        let is_wary = !is_repeatable
            && self
                .last_repeatable
                .is_some_and(|last| call.now - last < REPEATABLE_GAP);
        let cost = |member: &&Member| {
            (
                is_wary && member.health.failures_in_a_row() > 0,
                member.endpoint.in_flight.load(Relaxed),
            )
        };

        // The power of two choices. One draw is enough for both, since it has 53 random bits.
        let candidates = || {
            self.members
                .iter()
                .filter(|member| self.rank(member, call) == Some(best))
        };
        let count = candidates().count();
        let scaled = draw * count as f64;
        let first = (scaled as usize).min(count - 1);
        let second = (first + 1 + (scaled.fract() * (count - 1) as f64) as usize) % count;
        let pair = [first, second]
            .into_iter()
            .filter_map(|index| candidates().nth(index));
        pair.min_by_key(cost).map(|member| member.lease(None))
    }

    /// Chooses the endpoint of the breaker's probe: the one that has waited longest for one.
    pub(super) fn choose_probe(&mut self, call: &Constraints<'_>) -> Option<EndpointLease> {
        let usable = (0..self.members.len())
            .filter(|index| self.rank(&self.members[*index], call).is_some());
        let index = usable.min_by_key(|index| self.members[*index].health.last_probe())?;
        let member = &mut self.members[index];
        let probe = member.health.start_probe(&PROBES, call.now);
        Some(member.lease(probe))
    }

    /// Records how an attempt that `started` then has ended.
    pub(super) fn record(
        &mut self,
        lease: &EndpointLease,
        feedback: Feedback,
        started: Instant,
        now: Instant,
    ) {
        let was_all_ejected = self.members.iter().all(|member| member.health.is_down());
        let Some(member) = self.member(lease) else {
            return;
        };
        // An outage that the policy calls permanent is neither a failure nor a sign of health.
        let is_neutral = feedback.shows_down && !feedback.is_transient;
        if is_neutral || !member.health.record(feedback.is_transient, started, now) {
            return;
        }
        member.is_unreachable = feedback.shows_down;
        if member.health.is_down() {
            return;
        }
        member.recent.push(feedback.is_transient);

        let (run, recent) = (member.health.failures_in_a_row(), member.recent);
        let is_failing = run >= FAILURES_TO_EJECT || (run > 0 && self.is_outlier(lease, recent));
        if is_failing && let Some(member) = self.member(lease) {
            member.health.mark_down(&PROBES, now);
            member.recent = RecentResults::default();
        } else if was_all_ejected {
            // The outage was a common one. The first to return must not carry all the load for long.
            self.members
                .iter_mut()
                .for_each(|member| member.health.reset_interval());
        }
    }

    /// Whether `own` is a failure rate far above that of the other endpoints in the tier.
    fn is_outlier(&self, lease: &EndpointLease, own: RecentResults) -> bool {
        let Endpoint { key, tier, .. } = *lease.endpoint;
        let peers = self
            .members
            .iter()
            .filter(|peer| peer.endpoint.tier == tier && peer.endpoint.key != key);
        let (failures, count) = peers.fold((0, 0), |(failures, count), peer| {
            (failures + peer.recent.failures(), count + peer.recent.count)
        });
        let rate = |failures, count| f64::from(failures) / f64::from(count);
        own.failures() >= OUTLIER_FAILURES
            && count >= OUTLIER_PEER_RESULTS
            && rate(own.failures(), own.count)
                > rate(failures, count) * OUTLIER_FACTOR + OUTLIER_MARGIN
    }

    fn best_rank(&self, call: &Constraints<'_>) -> Option<Rank> {
        self.members
            .iter()
            .filter_map(|member| self.rank(member, call))
            .min()
    }

    /// `None` if the call must not use this endpoint now.
    fn rank(&self, member: &Member, call: &Constraints<'_>) -> Option<Rank> {
        (call.allows(member) && self.pause_of(member, call).is_none()).then(|| Rank {
            is_ejected: member.health.is_down(),
            is_tried: call.tried.contains(&member.endpoint.key),
            is_fallback: member.endpoint.tier == Tier::Fallback,
        })
    }

    fn pause_of(&self, member: &Member, call: &Constraints<'_>) -> Option<Pause> {
        let own = call
            .waits
            .of(member.endpoint.tier, member.endpoint.key, call.now);
        Pause::later(own, self.wait_of(member, call.now), call.now)
    }

    fn wait_of(&self, member: &Member, now: Instant) -> Option<Pause> {
        let wait = self.waits.get(&member.endpoint.key).copied();
        wait.filter(|pause| !pause.is_over(now))
    }

    fn close_circuits(&mut self) {
        let now = Instant::now();
        if !self.is_down(now) {
            for gate in self.circuits.drain(..).filter_map(|gate| gate.upgrade()) {
                gate.update(|circuit, queue| circuit.close(queue, now));
            }
        }
    }

    fn member(&mut self, lease: &EndpointLease) -> Option<&mut Member> {
        self.members
            .iter_mut()
            .find(|member| Arc::ptr_eq(&member.endpoint, &lease.endpoint))
    }
}

/// How well an endpoint suits an attempt. The least is the best, and the first field counts most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    is_ejected: bool,
    is_tried: bool,
    is_fallback: bool,
}

impl Constraints<'_> {
    fn allows(&self, member: &Member) -> bool {
        self.tiers[member.endpoint.tier as usize]
    }
}

impl TierPin {
    pub(crate) fn is_same_tier(&self, other: &Self) -> bool {
        (self.set, self.tier) == (other.set, other.tier)
    }
}

impl Member {
    fn new(origin: Origin, key: Key, tier: Tier) -> Self {
        let endpoint = Endpoint {
            origin: Arc::new(origin),
            key,
            tier,
            in_flight: AtomicUsize::new(0),
        };
        Self {
            endpoint: Arc::new(endpoint),
            health: Health::default(),
            recent: RecentResults::default(),
            is_unreachable: false,
        }
    }

    fn lease(&self, probe: Option<Probe>) -> EndpointLease {
        self.endpoint.in_flight.fetch_add(1, Relaxed);
        EndpointLease {
            endpoint: self.endpoint.clone(),
            _probe: probe,
        }
    }
}

impl EndpointLease {
    pub(super) fn pin(&self, set: Key) -> TierPin {
        TierPin {
            set,
            tier: self.endpoint.tier,
            endpoint: self.endpoint.key,
        }
    }
}

impl Drop for EndpointLease {
    fn drop(&mut self) {
        self.endpoint.in_flight.fetch_sub(1, Relaxed);
    }
}

impl RecentResults {
    fn push(&mut self, has_failed: bool) {
        self.bits = self.bits << 1 | u64::from(has_failed);
        self.count = u64::BITS.min(self.count + 1);
    }

    fn failures(self) -> u32 {
        self.bits.count_ones()
    }
}

//! Chooses the endpoint of each attempt, and ejects those that fail.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::uri::Authority;

use super::health::{Health, Probe, ProbeConfig};
use super::{Candidate, Feedback, Key, Pause};
use crate::sync::lock;
use crate::time::Instant;
use crate::types::{Origin, UriText};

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

/// The state of one set of [`Endpoints`](crate::Endpoints). Neither tier becomes empty again.
#[derive(Clone)]
pub(super) struct Balancer {
    /// Stands for the whole set in the budget, the pauses and the breaker.
    pub(super) key: Key,
    /// The keys of the logical name, with either scheme.
    names: Option<[Key; 2]>,
    members: Vec<Member>,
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
    /// The wait that it has named on a 503. It is kept here, so that calls from before and after a
    /// reload see each other's.
    pause: Mutex<Option<Pause>>,
    /// False while there surely is none, which spares the lock.
    has_pause: AtomicBool,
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
    pub(super) only_tier: Option<Tier>,
    /// The waits that hold for a whole tier.
    pub(super) pauses: [Option<Pause>; 2],
    pub(super) now: Instant,
}

impl Balancer {
    pub(super) fn new() -> Self {
        Self {
            key: Key::unique(),
            names: None,
            members: Vec::new(),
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
    }

    /// Takes the place of the set `old`, unless this one has been used already. An endpoint that
    /// stays in its tier keeps its health.
    pub(super) fn inherit(&mut self, old: Self) {
        if self.is_used {
            return;
        }
        self.key = old.key;
        let old = old.members.into_iter();
        let old: HashMap<_, _> = old.map(|member| (member.endpoint.key, member)).collect();
        for member in &mut self.members {
            let same = old.get(&member.endpoint.key);
            if let Some(same) = same.filter(|same| same.endpoint.tier == member.endpoint.tier) {
                member.clone_from(same);
            }
        }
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
            .all(|member| is_down(member) || member.endpoint.pause(now).is_some())
    }

    /// Chooses the endpoint of an attempt. `None` if each has named a wait.
    pub(super) fn choose(
        &mut self,
        call: &Constraints<'_>,
        request: Candidate,
    ) -> Option<EndpointLease> {
        self.is_used = true;
        let best = self.best_rank(call)?;
        // A retry has few attempts left, so it probes only in a tier that has nothing better.
        let is_healthy_untried = !best.is_ejected && !best.is_tried;
        for member in self
            .members
            .iter_mut()
            .filter(|member| member.health.is_down())
        {
            let may_probe = call.rank(member).is_some_and(|rank| {
                let is_needed = !is_healthy_untried || (best.is_fallback && !rank.is_fallback);
                !rank.is_tried
                    && rank.is_fallback <= best.is_fallback
                    && (call.tried.is_empty() || is_needed)
            });
            if may_probe
                && let Some(probe) =
                    member
                        .health
                        .try_probe(&PROBES, request.is_repeatable, call.now)
            {
                return Some(member.lease(Some(probe)));
            }
        }

        // A failure costs a request that cannot be repeated its call, so it lets the others find out.
        if request.is_repeatable {
            self.last_repeatable = Some(call.now);
        }
        let is_wary = !request.is_repeatable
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
                .filter(|member| call.rank(member) == Some(best))
        };
        let count = candidates().count();
        let scaled = request.draw * count as f64;
        let first = (scaled as usize).min(count - 1);
        let second = (first + 1 + (scaled.fract() * (count - 1) as f64) as usize) % count;
        let pair = [first, second]
            .into_iter()
            .filter_map(|index| candidates().nth(index));
        pair.min_by_key(cost).map(|member| member.lease(None))
    }

    /// Chooses the endpoint of the breaker's probe: the one that has waited longest for one.
    pub(super) fn choose_probe(&mut self, call: &Constraints<'_>) -> Option<EndpointLease> {
        let usable = self
            .members
            .iter_mut()
            .filter(|member| call.rank(member).is_some());
        let member = usable.min_by_key(|member| member.health.last_probe())?;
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
            .filter_map(|member| call.rank(member))
            .min()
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
    /// The wait until the only origin, or any of the endpoints of a `balancer`, may be asked.
    pub(super) fn pause_in(&self, balancer: Option<&Balancer>) -> Option<Pause> {
        let Some(balancer) = balancer else {
            return self.pauses[Tier::Primary as usize];
        };
        let mut shortest: Option<Pause> = None;
        for member in balancer.members.iter().filter(|member| self.allows(member)) {
            let pause = self.pause(member)?;
            if shortest.is_none_or(|other| pause.left(self.now) < other.left(self.now)) {
                shortest = Some(pause);
            }
        }
        shortest
    }

    /// `None` if the call must not use this endpoint now.
    fn rank(&self, member: &Member) -> Option<Rank> {
        (self.allows(member) && self.pause(member).is_none()).then(|| Rank {
            is_ejected: member.health.is_down(),
            is_tried: self.tried.contains(&member.endpoint.key),
            is_fallback: member.endpoint.tier == Tier::Fallback,
        })
    }

    fn allows(&self, member: &Member) -> bool {
        self.only_tier
            .is_none_or(|tier| tier == member.endpoint.tier)
    }

    fn pause(&self, member: &Member) -> Option<Pause> {
        Pause::later(
            self.pauses[member.endpoint.tier as usize],
            member.endpoint.pause(self.now),
            self.now,
        )
    }
}

impl Member {
    fn new(origin: Origin, key: Key, tier: Tier) -> Self {
        let endpoint = Endpoint {
            origin: Arc::new(origin),
            key,
            tier,
            in_flight: AtomicUsize::new(0),
            pause: Mutex::new(None),
            has_pause: AtomicBool::new(false),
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

impl Endpoint {
    pub(super) fn pause(&self, now: Instant) -> Option<Pause> {
        self.has_pause
            .load(Relaxed)
            .then(|| self.locked_pause(now))?
    }

    fn locked_pause(&self, now: Instant) -> Option<Pause> {
        let mut pause = lock(&self.pause);
        pause.take_if(|pause| pause.is_over(now));
        self.has_pause.store(pause.is_some(), Relaxed);
        *pause
    }

    /// Keeps all calls away for a wait that it has named.
    pub(super) fn record_wait(&self, new: Pause) {
        let mut pause = lock(&self.pause);
        let old = pause.filter(|old| !old.is_over(new.since));
        *pause = Pause::later(old, Some(new), new.since);
        self.has_pause.store(true, Relaxed);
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

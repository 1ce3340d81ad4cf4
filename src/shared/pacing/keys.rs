//! The gates of all keys, and which bucket each route counts toward.
//!
//! If a server names a bucket in `x-ratelimit-resource` or `x-ratelimit-bucket`, the routes of each bucket
//! get a quota of their own. So does each of Discord's channels, guilds and webhooks.

use std::sync::Arc;
use std::time::Duration;

use super::configured::{Config, Configured};
use super::learnt::Learnt;
use super::queue::{Limit, PacedQueue};
use crate::rt::Instant;
use crate::shared::changes::{Changes, Reporter};
use crate::shared::gate::{Gate, Queue};
use crate::shared::table::Table;
use crate::shared::{CallInfo, Key};
use crate::types::{QuotaSnapshot, State, Tier, shown};

const FORGET_ROUTE_AFTER: Duration = Duration::from_secs(60 * 60);

pub(super) type PacedGate<L> = Arc<Gate<PacedQueue<L>>>;

#[derive(Default)]
pub(super) struct Keys {
    /// What the servers have shown is true for any settings, so a reload shares it with the old pacing.
    pub(super) learnt: Arc<LearntKeys>,
    pub(super) configured: Table<PacedGate<Configured>>,
}

#[derive(Default)]
pub(super) struct LearntKeys {
    pub(super) gates: Table<PacedGate<Learnt>>,
    /// The bucket that each route counts toward.
    buckets: Table<Bucket>,
    pub(super) changes: Arc<Changes>,
}

/// A quota that some routes have apart from the others of their account.
struct Bucket {
    name: Arc<str>,
    /// The route was refused while others were not. That is a guess, which is dropped after a while.
    is_inferred: bool,
    named: Instant,
}

impl Keys {
    /// The gate of a call's account in the primary tier. `None` if there is no room for it.
    pub(super) fn account_gate(
        &self,
        call: &dyn CallInfo,
        now: Instant,
    ) -> Option<PacedGate<Learnt>> {
        let fresh = || (Learnt::new(Tier::Primary, now), self.reporter(call));
        self.learnt.gates.gate(call.scope().account, now, fresh)
    }

    pub(super) fn reporter(&self, call: &dyn CallInfo) -> Reporter {
        Reporter::new(
            &self.learnt.changes,
            call.name().origin,
            State::QuotaAvailable,
        )
    }

    pub(super) fn has_buckets(&self) -> bool {
        self.learnt.buckets.len() > 0
    }

    /// The name of the bucket that a `route` counts toward, if that is known.
    pub(super) fn bucket(&self, route: impl FnOnce() -> Key, now: Instant) -> Option<Arc<str>> {
        let buckets = &self.learnt.buckets;
        let holds = |it: &Bucket| !it.is_inferred || now - it.named < FORGET_ROUTE_AFTER;
        buckets.get(self.has_buckets().then(route)?, |it| {
            holds(it).then(|| it.name.clone())
        })?
    }

    /// Records that a `route` counts toward the bucket of this `name`.
    pub(super) fn name_bucket(&self, route: Key, name: &str, is_inferred: bool, now: Instant) {
        let bucket = || Bucket {
            name: shown(name).into(),
            is_inferred,
            named: now,
        };
        let is_idle = |it: &mut Bucket| now - it.named >= FORGET_ROUTE_AFTER;
        (self.learnt.buckets).entry(route, now, bucket, is_idle, |it| *it = bucket());
    }

    pub(super) fn snapshot(&self, now: Instant) -> Vec<QuotaSnapshot> {
        let mut all = self
            .learnt
            .gates
            .update_all(|it, queue| it.snapshot(queue, now));
        all.extend(
            self.configured
                .update_all(|it, queue| it.snapshot(queue, now)),
        );
        all
    }

    /// The keys for other settings. Their gates start from what has passed these, and is still in flight.
    pub(super) fn fork(&self, config: &Config, now: Instant) -> Self {
        let (learnt, configured) = (self.learnt.clone(), Table::default());
        let gates = config.has_limits().then(|| self.configured.to_vec());
        for (key, old) in gates.unwrap_or_default() {
            old.update(|old, _| {
                let new = Gate::new(PacedQueue::new((
                    old.limit.fork(config, now),
                    old.reporter.clone(),
                )));
                configured.entry(key, now, || new.clone(), |_| false, |_| ());
                old.limit.count_toward(&new);
            });
        }
        Self { learnt, configured }
    }

    pub(super) fn wake_all(&self) {
        self.configured.update_all(|_, queue| queue.offer_all());
        self.learnt.gates.update_all(|_, queue| queue.offer_all());
    }
}

impl<L: Limit> Table<PacedGate<L>> {
    /// The gate of a `key`. `None` if there is no room for it.
    pub(super) fn gate(
        &self,
        key: Key,
        now: Instant,
        fresh: impl Fn() -> (L, Reporter),
    ) -> Option<PacedGate<L>> {
        let is_idle = |gate: &mut PacedGate<L>| {
            !gate.is_used() && gate.update(|it, _| it.limit.is_idle(self.is_full(), now))
        };
        let fresh = || Gate::new(PacedQueue::new(fresh()));
        self.entry(key, now, fresh, is_idle, |gate| gate.clone())
    }

    fn update_all<T>(&self, change: impl Fn(&mut PacedQueue<L>, &mut Queue) -> T) -> Vec<T> {
        let gates = self.to_vec().into_iter();
        gates.map(|(_, gate)| gate.update(&change)).collect()
    }
}

/// The channel, guild or webhook in a `path`. Each has a quota of its own, which Discord's bucket names leave out.
pub(super) fn discord_resource(path: &str) -> Option<u64> {
    let is_top_level = |segment: &&str| matches!(*segment, "channels" | "guilds" | "webhooks");
    path.split('/')
        .skip_while(|it| !is_top_level(it))
        .nth(1)?
        .parse()
        .ok()
}

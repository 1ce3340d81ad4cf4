//! The gates of all keys, and which bucket each route counts toward.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::Config;
use super::configured::Configured;
use super::learnt::Learnt;
use super::queue::{Limit, PacedQueue};
use crate::rt::Instant;
use crate::shared::Key;
use crate::shared::changes::{CallInfo, Changes, Reporter};
use crate::shared::gate::Gate;
use crate::shared::table::Table;
use crate::sync::lock;
use crate::types::{QuotaSnapshot, State, shown};

/// A full table is swept at once if this many keys are new, so a key that is used once takes no room for long.
const NEW_KEYS_FOR_A_SWEEP: u64 = 1_024;

const FORGET_ROUTE_AFTER: Duration = Duration::from_secs(60 * 60);

pub(super) type PacedGate<L> = Arc<Gate<PacedQueue<L>>>;

/// The lock of a table comes before that of any gate.
#[derive(Default)]
pub(super) struct Keys {
    /// What the servers have shown is true for any settings, so a reload shares it with the old pacing.
    pub(super) learnt: Arc<LearntKeys>,
    configured: Mutex<Gates<Configured>>,
}

#[derive(Default)]
pub(super) struct LearntKeys {
    /// With the bucket of each route, and when that was last said.
    tables: Mutex<(Gates<Learnt>, Buckets)>,
    /// Whether any server has named a bucket. Until then, no call needs its route.
    has_buckets: AtomicBool,
    pub(super) changes: Arc<Changes>,
}

type Buckets = Table<(Box<str>, Instant)>;

struct Gates<L> {
    table: Table<PacedGate<L>>,
    /// How many gates have been made, and how many had been at the last sweep of a full table.
    made: u64,
    swept_at: u64,
}

impl Keys {
    /// The gate of an `account`. `None` if there is no room for it.
    pub(super) fn learnt_gate(
        &self,
        account: Key,
        call: &dyn CallInfo,
        now: Instant,
    ) -> Option<PacedGate<Learnt>> {
        let fresh = || (Learnt::new(now), self.reporter(call));
        lock(&self.learnt.tables).0.get(account, fresh, now)
    }

    /// The gate of the limits in `config` for a `partition`. `None` if there is no room for it.
    pub(super) fn configured_gate(
        &self,
        partition: Key,
        config: &Config,
        call: &dyn CallInfo,
        now: Instant,
    ) -> Option<PacedGate<Configured>> {
        let fresh = || (Configured::new(config, now), self.reporter(call));
        lock(&self.configured).get(partition, fresh, now)
    }

    /// The gate of the bucket that a `route` of this `account` counts toward, if that is known.
    pub(super) fn of_route(
        &self,
        account: Key,
        route: impl FnOnce() -> Key,
        call: &dyn CallInfo,
        now: Instant,
    ) -> Option<PacedGate<Learnt>> {
        let route = self.learnt.has_buckets.load(Relaxed).then(route)?;
        let (gates, buckets) = &mut *lock(&self.learnt.tables);
        let (bucket, _) = &*buckets.get(route)?;
        let fresh = || {
            (
                Learnt::new(now),
                self.reporter(call).of_part(bucket, State::QuotaAvailable),
            )
        };
        gates.get(Key::of(&(account, bucket)), fresh, now)
    }

    /// Records that a `route` counts toward the bucket of this `name`.
    pub(super) fn name_bucket(&self, route: Key, name: &str, now: Instant) {
        let (name, buckets) = (shown(name), &mut lock(&self.learnt.tables).1);
        let is_idle = |(_, said): &mut (_, Instant)| now - *said >= FORGET_ROUTE_AFTER;
        if let Some(entry) = buckets.own_entry(route, now, || (Box::default(), now), is_idle) {
            *entry = (name.into(), now);
            self.learnt.has_buckets.store(true, Relaxed);
        }
    }

    pub(super) fn snapshot(&self, now: Instant) -> Vec<QuotaSnapshot> {
        let mut all: Vec<_> = lock(&self.learnt.tables).0.snapshot(now).collect();
        all.extend(lock(&self.configured).snapshot(now));
        all
    }

    /// The keys for other settings. Their gates start from what has passed these, and is still in flight.
    pub(super) fn fork(&self, config: &Config, now: Instant) -> Self {
        let mut gates = Gates::default();
        for (key, old) in lock(&self.configured)
            .in_order()
            .into_iter()
            .filter(|_| config.has_limits())
        {
            old.update(|old, _| {
                let fresh = || (old.limit.fork(config), old.reporter.clone());
                gates
                    .get(key, fresh, now)
                    .inspect(|new| old.limit.count_toward(new));
            });
        }
        Self {
            learnt: self.learnt.clone(),
            configured: Mutex::new(gates),
        }
    }

    pub(super) fn wake_all(&self) {
        lock(&self.configured).wake_all();
        lock(&self.learnt.tables).0.wake_all();
    }

    fn reporter(&self, call: &dyn CallInfo) -> Reporter {
        Reporter::new(
            &self.learnt.changes,
            call.name().origin,
            State::QuotaAvailable,
        )
    }
}

impl<L> Default for Gates<L> {
    fn default() -> Self {
        Self {
            table: Table::new(),
            made: 0,
            swept_at: 0,
        }
    }
}

impl<L: Limit> Gates<L> {
    fn get(
        &mut self,
        key: Key,
        fresh: impl FnOnce() -> (L, Reporter),
        now: Instant,
    ) -> Option<PacedGate<L>> {
        let is_full = self.table.is_full();
        if is_full && self.made - self.swept_at >= NEW_KEYS_FOR_A_SWEEP {
            self.swept_at = self.made;
            self.table.sweep_soon();
        }
        let fresh = || {
            let (limit, reporter) = fresh();
            self.made += 1;
            Gate::new(PacedQueue::new(limit, self.made, reporter))
        };
        let is_idle = |gate: &mut PacedGate<L>| {
            !gate.is_used() && gate.update(|paced, _| paced.limit.is_idle(is_full, now))
        };
        self.table.own_entry(key, now, fresh, is_idle).cloned()
    }

    fn wake_all(&self) {
        for (_, gate) in self.in_order() {
            gate.update(|_, queue| queue.offer_all());
        }
    }

    fn snapshot(&self, now: Instant) -> impl Iterator<Item = QuotaSnapshot> {
        let gates = self.in_order().into_iter();
        gates.map(move |(_, gate)| gate.update(|paced, queue| paced.snapshot(queue, now)))
    }

    /// From the oldest, so that a seeded run repeats.
    fn in_order(&self) -> Vec<(Key, &PacedGate<L>)> {
        let mut gates: Vec<_> = self.table.iter().map(|(key, gate)| (*key, gate)).collect();
        gates.sort_by_cached_key(|(_, gate)| gate.update(|paced, _| paced.number));
        gates
    }
}

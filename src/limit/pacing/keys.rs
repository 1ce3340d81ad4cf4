//! The gates of all keys, and which bucket each route counts toward.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::Config;
use super::configured::Configured;
use super::learnt::Learnt;
use super::line::{Limit, Line};
use crate::limit::Key;
use crate::limit::changes::{Changes, Named, Reporter};
use crate::limit::gate::Gate;
use crate::limit::table::Table;
use crate::sync::lock;
use crate::rt::Instant;
use crate::types::{QuotaSnapshot, State, shown};

/// A full table is swept at once if this many keys are new, so a key that is used once takes no room for long.
const NEW_KEYS_FOR_A_SWEEP: u64 = 1_024;

const FORGET_ROUTE_AFTER: Duration = Duration::from_secs(60 * 60);

pub(super) type PacedGate<L> = Arc<Gate<Line<L>>>;

/// The lock of the tables comes before that of any gate.
pub(super) struct Keys {
    tables: Mutex<Tables>,
    /// Whether any server has named a bucket. Until then, no call needs its route.
    has_buckets: AtomicBool,
    pub(super) changes: Arc<Changes>,
}

struct Tables {
    config: Config,
    learnt: Gates<Learnt>,
    configured: Gates<Configured>,
    /// The bucket of each route, and when that was last said.
    buckets: Table<(Box<str>, Instant)>,
}

struct Gates<L> {
    table: Table<PacedGate<L>>,
    /// How many gates have been made, and how many had been at the last sweep of a full table.
    made: u64,
    swept_at: u64,
}

impl Keys {
    pub(super) fn new(config: Config) -> Self {
        Self {
            tables: Mutex::new(Tables {
                config,
                learnt: Gates::new(),
                configured: Gates::new(),
                buckets: Table::new(),
            }),
            has_buckets: AtomicBool::new(false),
            changes: Arc::default(),
        }
    }

    /// The gate of an `account`, and that of its `partition` if the user has stated a limit.
    /// `None` if there is no room for them.
    pub(super) fn gates(
        &self,
        account: Key,
        partition: Key,
        call: &dyn Named,
        now: Instant,
    ) -> Option<(PacedGate<Learnt>, Option<PacedGate<Configured>>)> {
        let tables = &mut *lock(&self.tables);
        let (config, reporter) = (&tables.config, || self.reporter(call));
        let configured = match !config.at_most.is_empty() || config.max_in_flight.is_some() {
            true => Some(tables.configured.get(partition, config, reporter, now)?),
            false => None,
        };
        Some((
            tables.learnt.get(account, config, reporter, now)?,
            configured,
        ))
    }

    /// The gate of the bucket that a `route` of this `account` counts toward, if that is known.
    pub(super) fn of_route(
        &self,
        account: Key,
        route: impl FnOnce() -> Key,
        call: &dyn Named,
        now: Instant,
    ) -> Option<PacedGate<Learnt>> {
        let route = self.has_buckets.load(Relaxed).then(route)?;
        let tables = &mut *lock(&self.tables);
        let (bucket, _) = &*tables.buckets.get(route)?;
        let reporter = || self.reporter(call).of_part(bucket, State::QuotaAvailable);
        (tables.learnt).get(Key::of(&(account, bucket)), &tables.config, reporter, now)
    }

    /// Records that a `route` counts toward the bucket of this `name`.
    pub(super) fn name_bucket(&self, route: Key, name: &str, now: Instant) {
        let (name, buckets) = (shown(name), &mut lock(&self.tables).buckets);
        let is_idle = |(_, said): &mut (_, Instant)| now - *said >= FORGET_ROUTE_AFTER;
        if let Some(entry) = buckets.own_entry(route, now, || (Box::default(), now), is_idle) {
            *entry = (name.into(), now);
            self.has_buckets.store(true, Relaxed);
        }
    }

    pub(super) fn snapshot(&self, now: Instant) -> Vec<QuotaSnapshot> {
        let tables = lock(&self.tables);
        tables
            .learnt
            .snapshot(now)
            .chain(tables.configured.snapshot(now))
            .collect()
    }

    fn reporter(&self, call: &dyn Named) -> Reporter {
        Reporter::new(&self.changes, call.name().origin, State::QuotaAvailable)
    }

    pub(super) fn configure(&self, config: &Config) {
        let tables = &mut *lock(&self.tables);
        tables.config = config.clone();
        tables.learnt.configure(config);
        tables.configured.configure(config);
    }
}

impl<L: Limit> Gates<L> {
    fn new() -> Self {
        Self {
            table: Table::new(),
            made: 0,
            swept_at: 0,
        }
    }

    fn get(
        &mut self,
        key: Key,
        config: &Config,
        reporter: impl FnOnce() -> Reporter,
        now: Instant,
    ) -> Option<PacedGate<L>> {
        let is_full = self.table.is_full();
        if is_full && self.made - self.swept_at >= NEW_KEYS_FOR_A_SWEEP {
            self.swept_at = self.made;
            self.table.sweep_soon();
        }
        let fresh = || {
            self.made += 1;
            Gate::new(Line::new(config.clone(), self.made, reporter(), now))
        };
        let is_idle = |gate: &mut PacedGate<L>| {
            !gate.is_used() && gate.update(|line, _| line.limit.is_idle(config, is_full, now))
        };
        self.table.own_entry(key, now, fresh, is_idle).cloned()
    }

    fn configure(&self, config: &Config) {
        for gate in self.in_order() {
            gate.update(|line, _| line.config = config.clone());
        }
    }

    fn snapshot(&self, now: Instant) -> impl Iterator<Item = QuotaSnapshot> {
        let gates = self.in_order().into_iter();
        gates.map(move |gate| gate.update(|line, queue| line.snapshot(queue, now)))
    }

    /// From the oldest, so that a seeded run repeats.
    fn in_order(&self) -> Vec<&PacedGate<L>> {
        let mut gates: Vec<_> = self.table.iter().map(|(_, gate)| gate).collect();
        gates.sort_by_cached_key(|gate| gate.update(|line, _| line.number));
        gates
    }
}

//! Bounded state for each origin, which forgets idle entries without a background task.
//!
//! Each entry has a lock of its own, and finding it takes none, so calls to different origins do not
//! contend. For that the index is copied on write, in shards that keep the copies small.

use std::any::Any;
use std::cell::Cell;
use std::marker::PhantomData;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use arc_swap::{ArcSwap, Guard};

use super::Key;
use crate::rt::{Instant, after};
use crate::sync::lock;

const MAX_ENTRIES: usize = 25_000;
/// A sweep visits every entry, so it runs at most this often, or when so many keys are new in a full table.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
const NEW_KEYS_FOR_A_SWEEP: u64 = 1_024;
/// The key that others share once a table is full, where they may share one. It always has room.
pub(crate) const OVERFLOW: Key = Key::NONE;

pub(crate) struct Table<T>(Index, PhantomData<fn() -> T>);

/// It does not know the type of its values, so that all tables share its code.
#[derive(Default)]
struct Index {
    shards: OnceLock<Vec<ArcSwap<Shard>>>,
    len: AtomicUsize,
    /// Held while an entry is added or removed, and before the lock of any entry. It has the number of
    /// insertions, and when the next sweep is due: by the time, and by that number.
    writes: Mutex<(u64, Option<(Instant, u64)>)>,
}

/// Sorted by key. An entry that is being removed is `None`, since a reader may have found it already.
type Shard = Vec<(Key, Arc<Mutex<Option<Entry>>>)>;
type Value = dyn Any + Send;

/// A shard, and the place of an entry in it.
struct Found(Guard<Arc<Shard>>, usize);

struct Entry {
    value: Box<Value>,
    /// Its place in the order of insertion.
    number: u64,
    /// When to ask next whether it is idle.
    review_at: Instant,
}

impl<T: Send + 'static> Table<T> {
    pub(crate) fn len(&self) -> usize {
        self.0.len.load(Relaxed)
    }

    pub(crate) fn is_full(&self) -> bool {
        self.len() >= MAX_ENTRIES
    }

    /// `key`, unless there is no room for it. Evicting instead would let a flood of new origins wipe
    /// out the debt of one that is down.
    pub(crate) fn or_overflow(&self, key: Key) -> Key {
        let has_room = !self.is_full() || self.0.has(key);
        if has_room { key } else { OVERFLOW }
    }

    /// Applies `act` to the value of `key`, if it has one.
    pub(crate) fn get<R>(&self, key: Key, act: impl FnOnce(&mut T) -> R) -> Option<R> {
        let found = self.0.find(key)?;
        found.lock().as_mut()?.value.downcast_mut().map(act)
    }

    /// The same, but a missing or an idle value is replaced by a `fresh` one. `None` if there is no room.
    pub(crate) fn entry<R>(
        &self,
        key: Key,
        now: Instant,
        fresh: impl Fn() -> T,
        is_idle: impl Fn(&mut T) -> bool,
        act: impl FnOnce(&mut T) -> R,
    ) -> Option<R> {
        loop {
            if let Some(found) = self.0.find(key)
                && let Some(entry) = &mut *found.lock()
                && now < entry.review_at
            {
                return entry.value.downcast_mut().map(act);
            }
            let is_idle = |value: &mut Value| value.downcast_mut().is_some_and(&is_idle);
            if !self.0.review(key, now, &|| Box::new(fresh()), &is_idle) {
                return None;
            }
        }
    }

    /// Makes room in a full table by removing one entry that `is_less_needed`, if one is quick to find.
    pub(crate) fn evict(&self, key: Key, is_less_needed: impl Fn(&mut T) -> bool) {
        let is_less_needed = |it: &mut Value| it.downcast_mut().is_some_and(&is_less_needed);
        self.0.evict(key, &is_less_needed);
    }

    /// A copy of each value, from the oldest, so that a seeded run repeats.
    pub(crate) fn to_vec(&self) -> Vec<(Key, T)>
    where
        T: Clone,
    {
        let mut all = Vec::new();
        for shard in self.0.shards.get().into_iter().flatten() {
            for (key, entry) in shard.load().iter() {
                let copy = |it: &Entry| Some((it.number, *key, it.value.downcast_ref().cloned()?));
                all.extend(lock(entry).as_ref().and_then(copy));
            }
        }
        all.sort_unstable_by_key(|(number, ..)| *number);
        all.into_iter().map(|(_, key, it)| (key, it)).collect()
    }
}

impl Index {
    fn shard(&self, key: Key) -> &ArcSwap<Shard> {
        let empty = || {
            let shard = Arc::<Shard>::default();
            (0..Key::SHARDS).map(|_| shard.clone().into()).collect()
        };
        &self.shards.get_or_init(empty)[key.shard()]
    }

    fn find(&self, key: Key) -> Option<Found> {
        let shard = self.shard(key).load();
        let index = shard.binary_search_by_key(&key, |(key, _)| *key).ok()?;
        Some(Found(shard, index))
    }

    fn has(&self, key: Key) -> bool {
        self.find(key).is_some_and(|it| it.lock().is_some())
    }

    /// Sees that `key` has a value that is not idle. False if there is no room for one.
    fn review(
        &self,
        key: Key,
        now: Instant,
        fresh: &dyn Fn() -> Box<Value>,
        is_idle: &dyn Fn(&mut Value) -> bool,
    ) -> bool {
        if let Some(found) = self.find(key)
            && let Some(entry) = &mut *found.lock()
        {
            entry.review_at = after(now, SWEEP_INTERVAL);
            if is_idle(&mut *entry.value) {
                entry.value = fresh();
            }
            return true;
        }
        self.insert(key, now, fresh, is_idle)
    }

    /// Sees that `key` has an entry. False if there is no room for one.
    fn insert(
        &self,
        key: Key,
        now: Instant,
        fresh: &dyn Fn() -> Box<Value>,
        is_idle: &dyn Fn(&mut Value) -> bool,
    ) -> bool {
        let (inserted, next_sweep) = &mut *lock(&self.writes);
        let is_full = || self.len.load(Relaxed) >= MAX_ENTRIES;
        let review_at = after(now, SWEEP_INTERVAL);
        if next_sweep.is_none_or(|(at, count)| now >= at || (is_full() && *inserted >= count)) {
            *next_sweep = Some((review_at, *inserted + NEW_KEYS_FOR_A_SWEEP));
            self.remove(self.shards.get().into_iter().flatten(), is_idle);
        }
        let is_there = self.has(key);
        if is_there || (is_full() && key != OVERFLOW) {
            return is_there;
        }
        *inserted += 1;
        let entry = Entry {
            value: fresh(),
            number: *inserted,
            review_at,
        };
        let (old, new) = (self.shard(key).load(), Arc::new(Mutex::new(Some(entry))));
        let (before, after) = old.split_at(old.partition_point(|it| it.0 < key));
        (self.shard(key)).store([before, &[(key, new)], after].concat().into());
        self.len.fetch_add(1, Relaxed);
        true
    }

    fn evict(&self, key: Key, is_less_needed: &dyn Fn(&mut Value) -> bool) {
        let (_writes, is_found) = (lock(&self.writes), Cell::new(false));
        let is_first = |value: &mut Value| is_less_needed(value) && !is_found.replace(true);
        self.remove([self.shard(key)], &is_first);
    }

    /// The length changes only at the end, since `is_unwanted` may ask whether the table is full.
    fn remove<'a>(
        &self,
        shards: impl IntoIterator<Item = &'a ArcSwap<Shard>>,
        is_unwanted: &dyn Fn(&mut Value) -> bool,
    ) {
        let (mut removed, is_unwanted) = (0, |it: &mut Entry| is_unwanted(&mut *it.value));
        for shard in shards {
            let mut kept = Shard::clone(&shard.load());
            let before = kept.len();
            kept.retain(|(_, entry)| lock(entry).take_if(is_unwanted).is_none());
            if kept.len() < before {
                removed += before - kept.len();
                shard.store(kept.into());
            }
        }
        self.len.fetch_sub(removed, Relaxed);
    }
}

impl Found {
    fn lock(&self) -> MutexGuard<'_, Option<Entry>> {
        lock(&self.0[self.1].1)
    }
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(Index::default(), PhantomData)
    }
}

// A shard is replaced whole, so a panic cannot leave it half changed.
impl UnwindSafe for Index {}
impl RefUnwindSafe for Index {}

opaque_debug!(Table<T>);

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    /// Counts a call to an origin. One that has had fewer than two is idle.
    fn count(table: &Table<u32>, origin: usize, now: Instant) -> Option<u32> {
        let add = |count: &mut u32| {
            *count += 1;
            *count
        };
        table.entry(Key::of(&origin), now, || 0, |count| *count < 2, add)
    }

    #[test]
    fn an_origin_past_the_limit_has_no_entry_until_others_go_idle() {
        let (table, now) = (Table::default(), Instant::now());
        for origin in 0..MAX_ENTRIES {
            table.entry(Key::of(&origin), now, || 1, |_| false, |_| ());
        }
        let extra = Key::of(&MAX_ENTRIES);
        assert_eq!(table.entry(extra, now, || 0, |_| false, |_| ()), None);
        assert_eq!(table.or_overflow(extra), OVERFLOW);
        assert_eq!(count(&table, 7, now), Some(2));

        assert_eq!(count(&table, MAX_ENTRIES, now + SWEEP_INTERVAL), Some(1));
        assert_eq!(table.to_vec(), [(Key::of(&7_usize), 2), (extra, 1)]);
        assert_eq!((table.len(), table.or_overflow(extra)), (2, extra));
    }

    #[test]
    fn an_idle_entry_starts_afresh() {
        let (table, now) = (Table::default(), Instant::now());
        let times = [1, 2, 2, 3].map(|seconds| now + seconds * SWEEP_INTERVAL);
        assert_eq!(times.map(|at| count(&table, 0, at)), [1, 1, 2, 3].map(Some));
    }

    #[test]
    fn a_call_does_not_wait_for_the_locks_of_another_origin_or_of_the_table() {
        let (table, now) = (Table::default(), Instant::now());
        let origins = 0..2 * Key::SHARDS;
        origins
            .clone()
            .for_each(|origin| _ = count(&table, origin, now));
        let _writes = lock(&table.0.writes);
        let others = || {
            origins
                .clone()
                .skip(1)
                .all(|origin| count(&table, origin, now) == Some(2))
        };
        let counted = |_: &mut u32| thread::scope(|scope| scope.spawn(others).join().unwrap());
        assert_eq!(table.get(Key::of(&0_usize), counted), Some(true));
    }
}

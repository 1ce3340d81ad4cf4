//! Bounded state for each origin, which forgets idle entries without a background task.
//!
//! Each entry has a lock of its own, and finding it takes none, so calls to different origins do not
//! contend. For that the index is copied on write, in shards that keep the copies small.

use std::cell::Cell;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use arc_swap::ArcSwap;

use super::Key;
use crate::rt::{Instant, after};
use crate::sync::lock;

const MAX_ENTRIES: usize = 25_000;
const SHARDS: u64 = 256;
/// A sweep visits every entry, so it runs at most this often, or when so many keys are new in a full table.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
const NEW_KEYS_FOR_A_SWEEP: u64 = 1_024;

pub(crate) struct Table<T> {
    shards: LazyLock<Vec<ArcSwap<Shard<T>>>>,
    len: AtomicUsize,
    /// Held while an entry is added or removed. It comes before the lock of any entry.
    writes: Mutex<Writes>,
}

/// Sorted by key. An entry that is being removed is `None`, since a reader may have found it already.
type Shard<T> = Vec<(Key, Arc<Mutex<Option<Entry<T>>>>)>;

struct Entry<T> {
    value: T,
    /// Its place in the order of insertion.
    number: u64,
    /// When to ask next whether it is idle.
    review_at: Instant,
}

#[derive(Default)]
struct Writes {
    inserted: u64,
    /// When the next sweep is due, by the time and by the insertions.
    next_sweep: Option<(Instant, u64)>,
}

impl<T> Table<T> {
    /// The entry that keys share once the table is full, where they may share one. It always has room.
    pub(crate) const OVERFLOW: Key = Key::NONE;

    pub(crate) fn len(&self) -> usize {
        self.len.load(Relaxed)
    }

    pub(crate) fn is_full(&self) -> bool {
        self.len() >= MAX_ENTRIES
    }

    /// `key`, unless there is no room for it. Evicting instead would let a flood of new origins wipe
    /// out the debt of one that is down.
    pub(crate) fn or_overflow(&self, key: Key) -> Key {
        let has_room = !self.is_full() || self.get(key, |_| ()).is_some();
        if has_room { key } else { Self::OVERFLOW }
    }

    /// Applies `act` to the value of `key`, if it has one.
    pub(crate) fn get<R>(&self, key: Key, act: impl FnOnce(&mut T) -> R) -> Option<R> {
        self.find(key, |entry| act(&mut entry.value))
    }

    /// The same, but a missing or an idle value is replaced by a `fresh` one. `None` if there is no room.
    pub(crate) fn entry<R>(
        &self,
        key: Key,
        now: Instant,
        fresh: impl Fn() -> T,
        is_idle: impl Fn(&mut T) -> bool,
        mut act: impl FnMut(&mut T) -> R,
    ) -> Option<R> {
        let mut visit = |entry: &mut Entry<T>| {
            if now >= entry.review_at {
                entry.review_at = after(now, SWEEP_INTERVAL);
                if is_idle(&mut entry.value) {
                    entry.value = fresh();
                }
            }
            act(&mut entry.value)
        };
        loop {
            let result = self.find(key, &mut visit);
            if result.is_some() || !self.insert(key, now, &fresh, &is_idle) {
                return result;
            }
        }
    }

    /// Makes room in a full table by removing one entry that `is_less_needed`, if one is quick to find.
    pub(crate) fn evict(&self, key: Key, is_less_needed: impl Fn(&mut T) -> bool) {
        let _writes = lock(&self.writes);
        let is_found = Cell::new(false);
        let is_first = |it: &mut T| is_less_needed(it) && !is_found.replace(true);
        let removed = self.remove(self.shard(key), &is_first);
        self.len.fetch_sub(removed, Relaxed);
    }

    /// A copy of each value, from the oldest, so that a seeded run repeats.
    pub(crate) fn to_vec(&self) -> Vec<(Key, T)>
    where
        T: Clone,
    {
        let mut all = Vec::new();
        for shard in self.shards.iter() {
            for (key, entry) in shard.load().iter() {
                all.extend(
                    lock(entry)
                        .as_ref()
                        .map(|it| (it.number, (*key, it.value.clone()))),
                );
            }
        }
        all.sort_unstable_by_key(|(number, _)| *number);
        all.into_iter().map(|(_, entry)| entry).collect()
    }

    fn shard(&self, key: Key) -> &ArcSwap<Shard<T>> {
        &self.shards[(u64::from(key) % SHARDS) as usize]
    }

    fn find<R>(&self, key: Key, act: impl FnOnce(&mut Entry<T>) -> R) -> Option<R> {
        let shard = self.shard(key).load();
        let index = shard.binary_search_by_key(&key, |(key, _)| *key).ok()?;
        lock(&shard[index].1).as_mut().map(act)
    }

    /// Sees that `key` has an entry. False if there is no room for one.
    fn insert(
        &self,
        key: Key,
        now: Instant,
        fresh: &dyn Fn() -> T,
        is_idle: &dyn Fn(&mut T) -> bool,
    ) -> bool {
        let writes = &mut *lock(&self.writes);
        let is_due = |(at, count)| now >= at || (self.is_full() && writes.inserted >= count);
        if writes.next_sweep.is_none_or(is_due) {
            writes.next_sweep = Some((
                after(now, SWEEP_INTERVAL),
                writes.inserted + NEW_KEYS_FOR_A_SWEEP,
            ));
            let removed = self.shards.iter().map(|shard| self.remove(shard, is_idle));
            self.len.fetch_sub(removed.sum(), Relaxed);
        }
        let shard = self.shard(key).load();
        let Err(index) = shard.binary_search_by_key(&key, |(key, _)| *key) else {
            return true;
        };
        if self.is_full() && key != Self::OVERFLOW {
            return false;
        }
        writes.inserted += 1;
        let entry = Entry {
            value: fresh(),
            number: writes.inserted,
            review_at: after(now, SWEEP_INTERVAL),
        };
        let entry = [(key, Arc::new(Mutex::new(Some(entry))))];
        self.shard(key)
            .store([&shard[..index], &entry, &shard[index..]].concat().into());
        self.len.fetch_add(1, Relaxed);
        true
    }

    /// Returns how many entries it has removed.
    fn remove(&self, shard: &ArcSwap<Shard<T>>, is_unwanted: &dyn Fn(&mut T) -> bool) -> usize {
        let old = shard.load();
        let mut kept = Vec::clone(&old);
        kept.retain(|(_, entry)| {
            lock(entry)
                .take_if(|it| is_unwanted(&mut it.value))
                .is_none()
        });
        let removed = old.len() - kept.len();
        if removed > 0 {
            shard.store(kept.into());
        }
        removed
    }
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self {
            shards: LazyLock::new(|| {
                let empty = Arc::new(Shard::new());
                (0..SHARDS).map(|_| empty.clone().into()).collect()
            }),
            len: AtomicUsize::new(0),
            writes: Mutex::default(),
        }
    }
}

// A shard is replaced whole, so a panic cannot leave it half changed.
impl<T> UnwindSafe for Table<T> {}
impl<T> RefUnwindSafe for Table<T> {}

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
        assert_eq!(table.or_overflow(extra), Table::<u32>::OVERFLOW);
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
        let origins = 0..2 * SHARDS as usize;
        origins
            .clone()
            .for_each(|origin| _ = count(&table, origin, now));
        let _writes = lock(&table.writes);
        let others = || {
            origins
                .skip(1)
                .all(|origin| count(&table, origin, now) == Some(2))
        };
        let counted = |_: &mut u32| thread::scope(|scope| scope.spawn(others).join().unwrap());
        assert_eq!(table.get(Key::of(&0_usize), counted), Some(true));
    }
}

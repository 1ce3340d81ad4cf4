//! Bounded state for each origin, which forgets idle entries without a background task.

use std::collections::HashMap;
use std::time::Duration;

use foldhash::fast::RandomState;

use super::Key;
use crate::rt::{Instant, after};

/// Origins beyond this many share one entry.
///
/// Evicting instead would let a flood of new origins wipe out the debt of one that is down.
const MAX_ORIGINS: usize = 25_000;

const EVICTION_SAMPLE: usize = 16;

/// A sweep visits every entry, so it runs at most this often.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct Table<T> {
    entries: HashMap<Key, T, RandomState>,
    overflow: Option<T>,
    next_sweep: Option<Instant>,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Table<T> {
    pub(crate) fn new() -> Self {
        Self {
            entries: HashMap::default(),
            overflow: None,
            next_sweep: None,
        }
    }

    pub(crate) fn is_full(&self) -> bool {
        self.entries.len() >= MAX_ORIGINS
    }

    /// Makes the next request for an entry remove the idle ones.
    pub(crate) fn sweep_soon(&mut self) {
        self.next_sweep = None;
    }

    /// The entry that `key` would be given, if it exists.
    pub(crate) fn get(&mut self, key: Key) -> Option<&mut T> {
        let is_full = self.is_full();
        self.entries
            .get_mut(&key)
            .or(self.overflow.as_mut().filter(|_| is_full))
    }

    /// The entry for `key`. `is_idle` tells which entries are no different from a `fresh` one.
    pub(crate) fn entry(
        &mut self,
        key: Key,
        now: Instant,
        fresh: impl FnOnce() -> T,
        is_idle: impl FnMut(&mut T) -> bool,
    ) -> &mut T {
        self.sweep(now, is_idle);
        if !self.is_full() || self.entries.contains_key(&key) {
            self.entries.entry(key).or_insert_with(fresh)
        } else {
            self.overflow.get_or_insert_with(fresh)
        }
    }

    /// Like [`entry`](Self::entry), for state that must not be shared: beyond the limit, `None`.
    pub(crate) fn own_entry(
        &mut self,
        key: Key,
        now: Instant,
        fresh: impl FnOnce() -> T,
        is_idle: impl FnMut(&mut T) -> bool,
    ) -> Option<&mut T> {
        self.sweep(now, is_idle);
        let has_room = !self.is_full() || self.entries.contains_key(&key);
        has_room.then(|| self.entries.entry(key).or_insert_with(fresh))
    }

    /// Makes room in a full table by removing an entry that `is_less_needed`, if one is quick to find.
    pub(crate) fn evict(&mut self, is_less_needed: impl Fn(&T) -> bool) {
        let found = self
            .entries
            .iter()
            .take(EVICTION_SAMPLE)
            .find(|(_, entry)| is_less_needed(entry));
        if let Some((&key, _)) = found {
            self.entries.remove(&key);
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&Key, &T)> {
        self.entries.iter()
    }

    fn sweep(&mut self, now: Instant, mut is_idle: impl FnMut(&mut T) -> bool) {
        if self.next_sweep.is_none_or(|due| now >= due) {
            self.next_sweep = Some(after(now, SWEEP_INTERVAL));
            self.entries.retain(|_, entry| !is_idle(entry));
            self.entries.shrink_to_fit();
            self.overflow.take_if(is_idle);
        }
    }

    #[cfg(test)]
    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn count(table: &mut Table<u32>, origin: usize, now: Instant) -> u32 {
        let entry = table.entry(Key::of(&origin), now, || 0, |count| *count < 2);
        *entry += 1;
        *entry
    }

    #[test]
    fn origins_past_the_limit_share_an_entry_until_others_go_idle() {
        let (mut table, now) = (Table::new(), Instant::now());
        assert!((0..MAX_ORIGINS).all(|origin| count(&mut table, origin, now) == 1));
        assert_eq!(table.get(Key::unique()), None);
        assert_eq!(count(&mut table, MAX_ORIGINS, now), 1);
        assert_eq!(
            count(&mut table, MAX_ORIGINS + 1, now + SWEEP_INTERVAL / 2),
            2
        );
        assert_eq!(table.get(Key::unique()), Some(&mut 2));
        assert_eq!(count(&mut table, 7, now), 2);
        assert_eq!(table.len(), MAX_ORIGINS);

        assert_eq!(count(&mut table, MAX_ORIGINS, now + SWEEP_INTERVAL), 1);
        assert_eq!(table.len(), 2);
        assert!(table.entries.capacity() < 8);
        assert_ne!(Key::unique(), Key::unique());
    }

    #[test]
    fn an_origin_past_the_limit_gets_no_entry_of_its_own() {
        let (mut table, now) = (Table::new(), Instant::now());
        let mut has_entry = |origin: usize| {
            table
                .own_entry(Key::of(&origin), now, || 0, |_| false)
                .is_some()
        };
        assert!((0..MAX_ORIGINS).all(&mut has_entry));
        assert_eq!([MAX_ORIGINS, 7].map(has_entry), [false, true]);
        assert_eq!(table.get(Key::unique()), None);
    }
}

//! The limit on what all of a layer's recorded request bodies hold together.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Debug)]
pub(crate) struct ReplayMemory {
    limit: usize,
    /// Shared with the memory that this one has replaced in a reload.
    used: Arc<AtomicUsize>,
}

impl ReplayMemory {
    pub(crate) fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self {
            limit,
            used: Arc::default(),
        })
    }

    /// The same memory under another limit.
    pub(super) fn with_limit(&self, limit: usize) -> Arc<Self> {
        Arc::new(Self {
            limit,
            used: self.used.clone(),
        })
    }

    pub(crate) fn limit(&self) -> usize {
        self.limit
    }
}

/// One request's part of the [`ReplayMemory`]. Dropping it gives that back.
#[derive(Debug)]
pub(crate) struct MemoryLease {
    memory: Arc<ReplayMemory>,
    limit: usize,
    held: usize,
}

impl MemoryLease {
    pub(crate) fn new(memory: Arc<ReplayMemory>, limit: usize) -> Self {
        Self {
            memory,
            limit,
            held: 0,
        }
    }

    /// Takes `bytes` more, unless that would pass the request's limit or the layer's.
    pub(crate) fn grow(&mut self, bytes: usize) -> bool {
        let ReplayMemory { limit, used } = &*self.memory;
        let within = |used: usize| used.checked_add(bytes).filter(|total| total <= limit);
        let granted =
            bytes <= self.limit - self.held && used.fetch_update(Relaxed, Relaxed, within).is_ok();
        if granted {
            self.held += bytes;
        }
        granted
    }
}

impl Drop for MemoryLease {
    fn drop(&mut self) {
        self.memory.used.fetch_sub(self.held, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_limits_hold_and_a_dropped_lease_is_given_back() {
        let memory = ReplayMemory::new(15);
        let [mut first, mut second] = [(); 2].map(|()| MemoryLease::new(memory.clone(), 10));
        assert_eq!(
            [4, 7, 6, 1].map(|bytes| first.grow(bytes)),
            [true, false, true, false]
        );
        assert_eq!(
            [6, 5, usize::MAX].map(|bytes| second.grow(bytes)),
            [false, true, false]
        );
        drop(first);
        assert!(second.grow(5));
        assert_eq!(memory.limit(), 15);
    }
}

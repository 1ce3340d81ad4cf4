//! How the calls in progress learn that their layer has been reloaded.

use std::sync::Mutex;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use super::{Endpoints, Pacing};
use crate::sync::lock;

/// What the last reload of one layer has brought.
#[derive(Default)]
pub(crate) struct Reloads {
    /// Each attempt asks, so this is kept outside the lock.
    count: AtomicU32,
    latest: Mutex<Latest>,
}

#[derive(Clone, Default)]
pub(super) struct Latest {
    pub(super) endpoints: Option<Endpoints>,
    pub(super) pacing: Option<Pacing>,
}

impl Reloads {
    /// Records a reload, and returns how many there have been.
    pub(super) fn add(&self, latest: Latest) -> u32 {
        *lock(&self.latest) = latest;
        self.count.fetch_add(1, SeqCst).wrapping_add(1)
    }

    /// Whether there has been one since a call has `seen` so many.
    pub(super) fn has_news(&self, seen: u32) -> bool {
        self.count.load(SeqCst) != seen
    }

    /// The last one, unless it has been `seen`. Afterwards it has.
    pub(super) fn take_news(&self, seen: &mut u32) -> Option<Latest> {
        let count = self.count.load(SeqCst);
        (std::mem::replace(seen, count) != count).then(|| lock(&self.latest).clone())
    }
}

impl Latest {
    /// The set that has taken the place of `own`, if there is one.
    pub(super) fn successor_of(&self, own: &Endpoints) -> Option<Endpoints> {
        let is_successor =
            |it: &&Endpoints| !it.is_same(own) && it.directory().key == own.directory().key;
        self.endpoints.as_ref().filter(is_successor).cloned()
    }
}

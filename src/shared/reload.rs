//! How the calls in progress learn that their layer has been reloaded.

use std::fmt;
use std::sync::Mutex;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use super::{Endpoints, Key, Pacing};
use crate::sync::lock;

/// Which policy of which layer. The default is that of a policy that no layer has.
#[derive(Clone, Copy, Default)]
pub(crate) struct PolicyVersion {
    layer: Key,
    pub(super) reloads: u32,
}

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

impl PolicyVersion {
    pub(super) fn of_new_layer() -> Self {
        Self {
            layer: Key::unique(),
            reloads: 0,
        }
    }

    /// Whether it is a later policy of the same layer.
    pub(super) fn replaces(self, other: Self) -> bool {
        self.layer == other.layer && self.reloads > other.reloads
    }
}

impl Reloads {
    /// Records a reload of the policy of this `old` version, and returns the new version.
    pub(super) fn add(&self, old: PolicyVersion, latest: Latest) -> PolicyVersion {
        *lock(&self.latest) = latest;
        let reloads = self.count.fetch_add(1, SeqCst).wrapping_add(1);
        PolicyVersion { reloads, ..old }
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

/// Policies with the same settings look the same.
impl fmt::Debug for PolicyVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

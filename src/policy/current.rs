//! The policy of a layer, which a reload replaces.

use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, Weak};

use arc_swap::ArcSwap;

use super::Policy;
use super::settings::Settings;
use crate::sync::lock;

/// What a layer and all its services share. A call reads it without a lock.
#[derive(Debug)]
pub(crate) struct CurrentPolicy {
    settings: ArcSwap<Settings>,
    /// How often they have been replaced.
    version: AtomicU64,
    /// Held during a reload, so that each one takes over from the one before.
    reloading: Mutex<()>,
    /// The policy's setting, which each `poll_ready` reads.
    ready_in_call: AtomicBool,
}

/// One service's copy of that, which is quicker to get. Weak, so that an idle service keeps no old policy alive.
#[derive(Clone, Debug)]
pub(crate) struct CachedPolicy {
    settings: Weak<Settings>,
    version: u64,
}

// The settings are replaced whole, so a panic cannot leave them half changed.
impl UnwindSafe for CurrentPolicy {}
impl RefUnwindSafe for CurrentPolicy {}
impl UnwindSafe for CachedPolicy {}
impl RefUnwindSafe for CachedPolicy {}

impl CurrentPolicy {
    pub(crate) fn new(policy: Policy) -> Self {
        Self {
            ready_in_call: policy.0.ready_in_call.into(),
            settings: ArcSwap::new(policy.with(|settings| settings.limits.start_layer()).0),
            version: AtomicU64::new(0),
            reloading: Mutex::default(),
        }
    }

    pub(crate) fn get(&self) -> Policy {
        Policy(self.settings.load_full())
    }

    pub(crate) fn has_endpoints(&self) -> bool {
        self.settings.load().limits.endpoints.is_some()
    }

    pub(crate) fn is_ready_in_call(&self) -> bool {
        self.ready_in_call.load(Relaxed)
    }

    pub(crate) fn replace(&self, policy: Policy) {
        let (reloading, old) = (lock(&self.reloading), self.settings.load_full());
        let policy = policy.with(|settings| settings.reload(&old));
        self.ready_in_call.store(policy.0.ready_in_call, Relaxed);
        self.settings.store(policy.0);
        self.version.fetch_add(1, Release);
        // The old hooks are the user's, so they are dropped outside the lock.
        drop(reloading);
    }
}

impl CachedPolicy {
    pub(crate) fn new(current: &CurrentPolicy) -> Self {
        // Read first, so that the settings are at least as new.
        let version = current.version.load(Acquire);
        let settings = Arc::downgrade(&current.settings.load());
        Self { settings, version }
    }

    pub(crate) fn get(&mut self, current: &CurrentPolicy) -> Policy {
        if current.version.load(Acquire) == self.version
            && let Some(settings) = self.settings.upgrade()
        {
            return Policy(settings);
        }
        *self = Self::new(current);
        current.get()
    }
}

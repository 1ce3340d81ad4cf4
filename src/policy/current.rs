//! The policy of a layer, which a reload replaces.

use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use super::Policy;
use super::settings::Settings;
use crate::limit::Sharded;
use crate::sync::lock;

/// What a layer and all its services share.
///
/// Every call takes a reference to its policy, and so writes to the reference count. Each thread
/// therefore has a copy of its own. The copies share all state.
pub(crate) struct CurrentPolicy {
    copies: Sharded<Mutex<Policy>>,
    /// The same in each copy. It is read before each call, so it is kept outside the locks.
    ready_in_call: AtomicBool,
    /// Held for a whole reload, so that two at once do not leave a mix.
    reloading: Mutex<()>,
}

impl CurrentPolicy {
    pub(crate) fn new(policy: Policy) -> Self {
        let policy = policy.with(|settings| settings.limits.detach());
        Self {
            copies: Sharded::new(|| Mutex::new(copy(&policy))),
            ready_in_call: policy.0.ready_in_call.into(),
            reloading: Mutex::new(()),
        }
    }

    pub(crate) fn get(&self) -> Policy {
        lock(self.copies.own()).clone()
    }

    pub(crate) fn is_ready_in_call(&self) -> bool {
        self.ready_in_call.load(Relaxed)
    }

    pub(crate) fn replace(&self, policy: Policy) {
        let _reloading = lock(&self.reloading);
        let old = self.get();
        let policy = policy.with(|settings| settings.inherit(&old.0));
        for own in self.copies.all() {
            let new = copy(&policy);
            *lock(own) = new;
        }
        self.ready_in_call.store(policy.0.ready_in_call, Relaxed);
    }
}

impl fmt::Debug for CurrentPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.get().fmt(f)
    }
}

fn copy(policy: &Policy) -> Policy {
    Policy(Arc::new(Settings::clone(&policy.0)))
}

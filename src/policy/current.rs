//! The policy of a layer, which a reload replaces.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::Policy;
use crate::sync::lock;

/// What a layer and all its services share.
#[derive(Debug)]
pub(crate) struct CurrentPolicy {
    policy: Mutex<Policy>,
    /// The policy's setting. It is read before each call, so it is kept outside the lock.
    ready_in_call: AtomicBool,
}

impl CurrentPolicy {
    pub(crate) fn new(policy: Policy) -> Self {
        Self {
            ready_in_call: policy.0.ready_in_call.into(),
            policy: Mutex::new(policy.with(|settings| settings.limits.detach())),
        }
    }

    pub(crate) fn get(&self) -> Policy {
        lock(&self.policy).clone()
    }

    pub(crate) fn has_endpoints(&self) -> bool {
        lock(&self.policy).limits().endpoints.is_some()
    }

    pub(crate) fn is_ready_in_call(&self) -> bool {
        self.ready_in_call.load(Relaxed)
    }

    pub(crate) fn replace(&self, policy: Policy) {
        let mut current = lock(&self.policy);
        let policy = policy.with(|settings| settings.inherit(&current.0));
        self.ready_in_call.store(policy.0.ready_in_call, Relaxed);
        let _old = std::mem::replace(&mut *current, policy);
        // The old hooks are the user's, so they are dropped outside the lock.
        drop(current);
    }
}

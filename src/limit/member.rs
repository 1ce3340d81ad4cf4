//! One endpoint of a set, and an attempt's use of it.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Key;
use super::health::Health;
use super::probes::Probe;
use crate::time::Instant;
use crate::types::Origin;

/// An endpoint seems to hang if it has at least this many attempts, and any answer is overdue.
const SILENT_ATTEMPTS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tier {
    Primary,
    Fallback,
}

/// Where a write may have been applied.
#[derive(Clone, Copy)]
pub(crate) struct TierPin {
    pub(super) set: Key,
    pub(super) tier: Tier,
    pub(super) endpoint: Key,
}

/// An endpoint in the list of a set.
#[derive(Clone)]
pub(super) struct Member {
    pub(super) endpoint: Arc<Endpoint>,
    pub(super) health: Health,
    /// The number of the last attempt that went to it.
    pub(super) last_attempt: u64,
    /// When it last answered, or else when it got an attempt after being idle.
    pub(super) last_heard: Option<Instant>,
}

/// The part of an endpoint that its attempts keep, even after it has been replaced.
pub(super) struct Endpoint {
    pub(super) origin: Arc<Origin>,
    pub(super) key: Key,
    pub(super) tier: Tier,
    in_flight: AtomicUsize,
}

/// One attempt's use of an endpoint, which counts as in flight until this is dropped.
pub(super) struct EndpointLease {
    pub(super) endpoint: Arc<Endpoint>,
    _probe: Option<Probe>,
}

impl TierPin {
    pub(crate) fn is_same_tier(&self, other: &Self) -> bool {
        (self.set, self.tier) == (other.set, other.tier)
    }
}

impl Member {
    pub(super) fn load(&self) -> usize {
        self.endpoint.in_flight.load(Relaxed)
    }

    /// Counts an attempt as in flight, which may be a `probe`.
    pub(super) fn lease(&mut self, probe: Option<Probe>, now: Instant) -> EndpointLease {
        if self.endpoint.in_flight.fetch_add(1, Relaxed) == 0 {
            self.last_heard = Some(now);
        }
        EndpointLease {
            endpoint: self.endpoint.clone(),
            _probe: probe,
        }
    }

    pub(super) fn is_silent(&self, patience: Duration, now: Instant) -> bool {
        let is_busy = self.load() >= SILENT_ATTEMPTS;
        is_busy && self.last_heard.is_some_and(|at| now - at >= patience)
    }

    pub(super) fn new(origin: Origin, key: Key, tier: Tier) -> Self {
        let endpoint = Endpoint {
            origin: Arc::new(origin),
            key,
            tier,
            in_flight: AtomicUsize::new(0),
        };
        Self {
            endpoint: Arc::new(endpoint),
            health: Health::default(),
            last_attempt: 0,
            last_heard: None,
        }
    }
}

impl EndpointLease {
    pub(super) fn pin(&self, set: Key) -> TierPin {
        TierPin {
            set,
            tier: self.endpoint.tier,
            endpoint: self.endpoint.key,
        }
    }
}

impl Drop for EndpointLease {
    fn drop(&mut self) {
        self.endpoint.in_flight.fetch_sub(1, Relaxed);
    }
}

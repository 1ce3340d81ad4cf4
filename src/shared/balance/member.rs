//! What a set knows of one of its endpoints.

use std::sync::Arc;
use std::time::Duration;

use super::endpoint::Endpoint;
use super::health::Health;
use super::load::{Age, PeakEwma};
use crate::rt::Instant;
use crate::shared::Ejection;

/// An endpoint seems to hang if it has at least this many attempts, and any answer is overdue.
pub(super) const SILENT_ATTEMPTS: usize = 3;

/// An endpoint in the list of a set.
#[derive(Clone)]
pub(crate) struct Member {
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) health: Health,
    /// Absent until it has answered, unless the others have.
    pub(crate) latency: Option<PeakEwma>,
    /// How long its last answer took. Unlike `latency`, it includes no penalty for a failure.
    pub(crate) last_latency: Option<Duration>,
    /// How many of its last answers in a row were such as 404 or 429, which cost a server next to no time.
    pub(crate) refusals: u32,
    /// The number of the last attempt that went to it.
    pub(crate) last_attempt: u64,
    /// When it last answered, or else when it got an attempt after being idle.
    pub(crate) last_heard: Option<Instant>,
}

impl Member {
    pub(crate) fn new(endpoint: Arc<Endpoint>) -> Self {
        Self {
            endpoint,
            health: Health::default(),
            latency: None,
            last_latency: None,
            refusals: 0,
            last_attempt: 0,
            last_heard: None,
        }
    }

    pub(crate) fn seconds(&self, now: Age) -> Option<f64> {
        Some(self.latency?.seconds(now))
    }

    pub(crate) fn add_latency(&mut self, took: Duration, now: Age) {
        let latency = self.latency.get_or_insert(PeakEwma::new(0.0, now));
        latency.record(took, now);
    }

    /// Whether it has turned down as many calls in a row as would eject one that fails.
    pub(crate) fn refuses_all(&self, config: &Ejection) -> bool {
        self.refusals >= config.failures
    }

    /// Whether most of its attempts still run. `failures` come back sooner than answers, so they then prove little.
    pub(crate) fn has_more_to_show_than(&self, failures: u32) -> bool {
        self.endpoint.in_flight() > 2 * failures as usize
    }

    /// For how long it has not answered, if it has enough attempts for that to mean anything.
    pub(crate) fn silence(&self, now: Instant) -> Option<Duration> {
        let is_busy = self.endpoint.in_flight() >= SILENT_ATTEMPTS;
        self.last_heard.filter(|_| is_busy).map(|at| now - at)
    }

    pub(crate) fn is_silent(&self, patience: Duration, now: Instant) -> bool {
        self.silence(now) >= Some(patience)
    }
}

//! One endpoint of a set, and an attempt's use of it.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::health::Health;
use super::load::{Age, PeakEwma};
use super::placement::{Clients, Placement};
use crate::rt::Instant;
use crate::shared::Key;
use crate::shared::health::check::Checked;
use crate::shared::health::probes::Probe;
use crate::types::{Origin, Tier, TierPin};

/// An endpoint seems to hang if it has at least this many attempts, and any answer is overdue.
const SILENT_ATTEMPTS: usize = 3;

/// An endpoint in the list of a set.
#[derive(Clone)]
pub(crate) struct Member {
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) health: Health,
    /// Absent until it has answered, unless the others have.
    pub(crate) latency: Option<PeakEwma>,
    /// How long its last answer took. Unlike `latency`, it includes no penalty for a failure.
    pub(crate) last_latency: Option<Duration>,
    /// The number of the last attempt that went to it.
    pub(crate) last_attempt: u64,
    /// When it last answered, or else when it got an attempt after being idle.
    pub(crate) last_heard: Option<Instant>,
}

/// The part of an endpoint that its attempts keep, even after it has been replaced.
pub(crate) struct Endpoint {
    pub(crate) origin: Arc<Origin>,
    pub(crate) key: Key,
    pub(crate) tier: Tier,
    /// For an address in a set that has a name: the same origin with that name.
    named: Option<Arc<Origin>>,
    /// The key of that origin, also for an endpoint that is a host name.
    pub(crate) named_key: Option<Key>,
    /// The attempts that wait for their response, and the responses whose body is still open.
    in_flight: AtomicUsize,
    streams: AtomicUsize,
    pub(crate) clients: Clients,
}

/// A response that counts toward the load of its endpoint until this is dropped.
pub(crate) struct OpenStream(Arc<Endpoint>);

/// One attempt's use of an endpoint, which counts as in flight until this is dropped.
pub(crate) struct EndpointLease {
    pub(crate) endpoint: Arc<Endpoint>,
    _probe: Option<Probe>,
}

impl Member {
    pub(crate) fn load(&self) -> usize {
        self.endpoint.in_flight.load(Relaxed) + self.endpoint.streams.load(Relaxed)
    }

    pub(crate) fn seconds(&self, now: Age) -> Option<f64> {
        Some(self.latency?.seconds(now))
    }

    /// Counts an attempt as in flight, which may be a `probe`.
    pub(crate) fn lease(&mut self, probe: Option<Probe>, now: Instant) -> EndpointLease {
        if self.endpoint.in_flight.fetch_add(1, Relaxed) == 0 {
            self.last_heard = Some(now);
        }
        EndpointLease {
            endpoint: self.endpoint.clone(),
            _probe: probe,
        }
    }

    pub(crate) fn is_silent(&self, patience: Duration, now: Instant) -> bool {
        let is_busy = self.endpoint.in_flight.load(Relaxed) >= SILENT_ATTEMPTS;
        is_busy && self.last_heard.is_some_and(|at| now - at >= patience)
    }

    /// `name` is the host that names its set.
    pub(crate) fn new(origin: Arc<Origin>, tier: Tier, name: Option<&str>) -> Self {
        let named = name.and_then(|name| origin.with_host(name));
        let endpoint = Endpoint {
            key: Key::of_uri(origin.uri()),
            named_key: named.as_ref().map(|named| Key::of_uri(named.uri())),
            named: named.filter(|_| origin.ip().is_some()).map(Arc::new),
            origin,
            streams: AtomicUsize::new(0),
            clients: Clients::default(),
            tier,
            in_flight: AtomicUsize::new(0),
        };
        Self {
            endpoint: Arc::new(endpoint),
            health: Health::default(),
            latency: None,
            last_latency: None,
            last_attempt: 0,
            last_heard: None,
        }
    }
}

impl Endpoint {
    pub(crate) fn to_checked(self: &Arc<Self>) -> Checked {
        (self.origin.to_uri(), Some(Placement::new(self.clone())))
    }

    pub(crate) fn is_named_as(&self, other: &Self) -> bool {
        self.named_key == other.named_key
    }

    pub(crate) fn logical(&self) -> &Arc<Origin> {
        self.named.as_ref().unwrap_or(&self.origin)
    }
}

impl EndpointLease {
    pub(crate) fn open_stream(&self) -> OpenStream {
        self.endpoint.streams.fetch_add(1, Relaxed);
        OpenStream(self.endpoint.clone())
    }

    pub(crate) fn pin(&self, set: Key) -> TierPin {
        TierPin {
            set: set.into(),
            tier: self.endpoint.tier,
            endpoint: self.endpoint.key.into(),
        }
    }
}

impl Drop for EndpointLease {
    fn drop(&mut self) {
        self.endpoint.in_flight.fetch_sub(1, Relaxed);
    }
}

impl Drop for OpenStream {
    fn drop(&mut self) {
        self.0.streams.fetch_sub(1, Relaxed);
    }
}

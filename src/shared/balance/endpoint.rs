//! One endpoint of a set, and an attempt's use of it.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::clients::Clients;
use crate::shared::Key;
use crate::shared::health::probes::Probe;
use crate::types::{Origin, Tier, TierPin};

/// The part of an endpoint that its attempts keep, even after it has been replaced.
pub(crate) struct Endpoint {
    pub(crate) origin: Arc<Origin>,
    pub(crate) key: Key,
    pub(crate) tier: Tier,
    /// For an address in a set that has a name: the same origin with that name.
    named: Option<Arc<Origin>>,
    /// The key of that origin, also for an endpoint that is a host name.
    pub(crate) named_key: Option<Key>,
    /// The host that names its set.
    pub(crate) name: Option<Key>,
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
    pub(super) probe: Option<Probe>,
    /// How many attempts of the set ago the endpoint had its last. Every call that waits has room for a lease.
    pub(super) gap: u32,
    /// Whether it counts among the calls that the primary tier has yet to answer.
    pub(super) is_unanswered: bool,
}

impl Endpoint {
    /// `name` is the host that names its set.
    pub(crate) fn new(origin: Arc<Origin>, tier: Tier, name: Option<&str>) -> Arc<Self> {
        let named = name.and_then(|name| origin.with_host(name));
        Arc::new(Self {
            key: Key::of_uri(origin.uri()),
            named_key: named.as_ref().map(|named| Key::of_uri(named.uri())),
            named: named.filter(|_| origin.ip().is_some()).map(Arc::new),
            origin,
            name: name.map(Key::of_name),
            streams: AtomicUsize::new(0),
            clients: Clients::default(),
            tier,
            in_flight: AtomicUsize::new(0),
        })
    }

    pub(crate) fn in_flight(&self) -> usize {
        self.in_flight.load(Relaxed)
    }

    pub(crate) fn load(&self) -> usize {
        self.in_flight() + self.streams.load(Relaxed)
    }

    /// Counts an attempt as in flight, which may be a `probe`.
    pub(crate) fn lease(self: &Arc<Self>, probe: Option<Probe>, gap: u32) -> EndpointLease {
        self.in_flight.fetch_add(1, Relaxed);
        let endpoint = self.clone();
        EndpointLease {
            endpoint,
            probe,
            gap,
            is_unanswered: false,
        }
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

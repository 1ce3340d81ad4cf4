//! The state that calls share, as an operator sees it.

/// The state of a circuit, an endpoint or a quota.
///
/// `Display` gives the name in snake case, for logs and metric labels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize),
    serde(rename_all = "snake_case")
)]
#[non_exhaustive]
pub enum State {
    /// The circuit lets calls pass.
    CircuitClosed,
    /// The circuit holds or rejects calls.
    CircuitOpen,
    /// The endpoint is in use.
    EndpointReady,
    /// The endpoint gets only probes.
    EndpointEjected,
    /// The endpoint is no longer in the list.
    EndpointRemoved,
    /// No limit that pacing has learnt is in force.
    QuotaAvailable,
    /// Pacing holds all calls of this quota, until its reset or a good probe.
    QuotaSpent,
    /// Pacing limits the rate of calls, or the number in flight.
    QuotaLimited,
}

/// A circuit, an endpoint or a quota has entered another state.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StateChange {
    /// The new state.
    pub state: State,
    /// Why, in words for a person. The wording is not stable.
    pub reason: &'static str,
    /// The endpoint, or the host and port that the circuit or the quota is for.
    pub origin: String,
    /// The route of a circuit or the bucket of a quota, unless it is for the whole origin.
    pub part: Option<String>,
}

/// The shared state of a layer at one moment. See [`SafeRetryLayer::snapshot`](crate::SafeRetryLayer::snapshot).
///
/// It holds no credentials, queries or partition keys. Each list is sorted by origin. With the
/// feature `serde` it is `Serialize`. Later releases may add fields, but will not remove or change any.
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Snapshot {
    /// Those of the breaker and of `wait_for_ready`.
    pub circuits: Vec<CircuitSnapshot>,
    /// The primary endpoints, and then the fallback.
    pub endpoints: Vec<EndpointSnapshot>,
    /// The queues of the pacing. An origin has one for each credential and bucket, and one for stated limits.
    pub quotas: Vec<QuotaSnapshot>,
    /// The budgets of the origins that have lately had a failure. All others are full.
    pub budgets: Vec<BudgetSnapshot>,
}

/// A circuit in a [`Snapshot`].
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct CircuitSnapshot {
    /// The host and port, or `endpoints` for the set.
    pub origin: String,
    /// The method and the path of the call that first failed, unless it is the whole origin's circuit.
    pub route: Option<String>,
    /// Open or closed.
    pub state: State,
    /// The reason of its last change, if it has had one.
    pub reason: Option<&'static str>,
    /// How many calls it holds.
    pub waiting: usize,
}

/// An endpoint in a [`Snapshot`].
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct EndpointSnapshot {
    /// Such as `https://10.0.0.7:8443`.
    pub origin: String,
    /// Whether it is in the fallback tier.
    pub is_fallback: bool,
    /// Ready or ejected.
    pub state: State,
    /// Why it is ejected, if it is.
    pub reason: Option<&'static str>,
    /// Its running attempts and open responses.
    pub in_flight: usize,
    /// The latency by which it is chosen, once that is known.
    pub latency_seconds: Option<f64>,
}

/// A queue of the pacing in a [`Snapshot`]. A limit that is `None` is not in force.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct QuotaSnapshot {
    /// The host and port, or `endpoints` for the set.
    pub origin: String,
    /// The server's name for it.
    pub bucket: Option<String>,
    /// Available, spent or limited.
    pub state: State,
    /// The reason of its last change, if it has had one.
    pub reason: Option<&'static str>,
    /// The most attempts a second.
    pub rate: Option<f64>,
    /// The most attempts at once.
    pub max_in_flight: Option<usize>,
    /// How many more attempts the server has said that it takes.
    pub remaining: Option<u64>,
    /// Its running attempts.
    pub in_flight: usize,
    /// How many calls are queued.
    pub waiting: usize,
    /// The fleet that shares its stated limits. It is serialized only if there is one.
    #[cfg_attr(feature = "serde", serde(skip_serializing_if = "Option::is_none"))]
    pub fleet: Option<FleetSnapshot>,
}

/// A fleet in a [`QuotaSnapshot`], as this member sees it.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct FleetSnapshot {
    /// The name that it was given.
    pub name: String,
    /// How many members have lately had calls under this quota, as last heard from the store.
    pub members: u32,
    /// Whether the store has answered the last command.
    pub is_connected: bool,
}

/// A retry budget in a [`Snapshot`].
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct BudgetSnapshot {
    /// The host and port, or `endpoints` for the set.
    pub origin: String,
    /// How many retries it would allow now.
    pub balance: u64,
}

impl State {
    /// The name in snake case, such as `endpoint_ejected`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::CircuitClosed => "circuit_closed",
            Self::CircuitOpen => "circuit_open",
            Self::EndpointReady => "endpoint_ready",
            Self::EndpointEjected => "endpoint_ejected",
            Self::EndpointRemoved => "endpoint_removed",
            Self::QuotaAvailable => "quota_available",
            Self::QuotaSpent => "quota_spent",
            Self::QuotaLimited => "quota_limited",
        }
    }
}

display_as_str!(State);

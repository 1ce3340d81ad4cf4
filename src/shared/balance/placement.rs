//! Where an attempt goes, as the services inside the retry layer learn it.

use std::sync::Arc;

use super::clients::Clients;
use super::endpoint::Endpoint;
use crate::shared::Key;
use crate::types::{Origin, Tier, UriText};

/// The request extension of an attempt that has an endpoint. Public in name only.
#[derive(Clone)]
#[allow(missing_debug_implementations, reason = "it is public in name only")]
pub struct Placement {
    endpoint: Arc<Endpoint>,
    /// The origin that the caller's request has named.
    pub(crate) asked: Option<Key>,
    /// Whether it has named none.
    pub(crate) is_unnamed: bool,
    /// Whether the request's `Host` header is not the caller's, but the name of the set.
    pub(crate) has_added_host: bool,
}

tokio::task_local! {
    /// The endpoint whose health check this task runs.
    pub(crate) static CHECKED: Option<Placement>;
}

impl Placement {
    pub(crate) fn new(endpoint: Arc<Endpoint>) -> Self {
        Self {
            endpoint,
            asked: None,
            is_unnamed: false,
            has_added_host: false,
        }
    }

    /// Whether the endpoint is a primary one that is known by this `origin`.
    pub(crate) fn serves(&self, origin: Key) -> bool {
        let names = [Some(self.endpoint.key), self.endpoint.named_key, self.asked];
        !self.is_fallback() && names.contains(&Some(origin))
    }

    /// Whether a request that names no origin has gone to a primary endpoint, of a set that has no other
    /// name than this `host`.
    pub(crate) fn stands_for(&self, host: Key) -> bool {
        self.is_unnamed && !self.is_fallback() && self.endpoint.name.is_none_or(|name| name == host)
    }

    /// The endpoint at this `uri`, if the current task is its health check.
    pub(crate) fn being_checked(uri: UriText<'_>) -> Option<Self> {
        let checked = CHECKED.try_get().ok()??;
        (checked.endpoint.key == Key::of_uri(uri)).then_some(checked)
    }

    pub(crate) fn address(&self) -> &Arc<Origin> {
        &self.endpoint.origin
    }

    /// The service's name with the endpoint's scheme and port, or else the address.
    pub(crate) fn logical(&self) -> &Arc<Origin> {
        self.endpoint.logical()
    }

    /// Keeps a further call in the tier of this attempt.
    #[cfg(any(feature = "reqwest-0_12", feature = "reqwest-0_13"))]
    pub(crate) fn pin(&self) -> crate::types::TierPin {
        let (endpoint, tier) = (self.endpoint.key.into(), self.tier());
        crate::types::TierPin {
            set: 0,
            endpoint,
            tier,
        }
    }

    pub(crate) fn key(&self) -> Key {
        self.endpoint.key
    }

    pub(crate) fn tier(&self) -> Tier {
        self.endpoint.tier
    }

    pub(crate) fn is_fallback(&self) -> bool {
        self.endpoint.tier == Tier::Fallback
    }

    pub(crate) fn clients(&self) -> &Clients {
        &self.endpoint.clients
    }
}

//! Where an attempt goes, as the services inside the retry layer learn it.

use std::any::Any;
use std::sync::{Arc, Mutex, Weak};

use super::member::Endpoint;
use crate::shared::Key;
use crate::sync::lock;
use crate::types::{Origin, Tier, UriText};

/// An endpoint keeps this many clients. A further one displaces the oldest.
const MAX_CLIENTS: usize = 16;

/// The request extension of an attempt that has an endpoint. Public in name only.
#[derive(Clone)]
#[allow(missing_debug_implementations, reason = "it is public in name only")]
pub struct Placement {
    endpoint: Arc<Endpoint>,
    /// The origin that the caller's request has named.
    asked: Option<Key>,
    /// Whether the request's `Host` header is not the caller's, but the name of the set.
    pub(crate) has_added_host: bool,
}

/// The clients that others have made for one endpoint. They are dropped with it, once it has left
/// its list and its last attempt has ended.
#[derive(Default)]
pub(crate) struct Clients(Mutex<Vec<Client>>);

struct Client {
    owner: Weak<()>,
    /// What the owner's requests name.
    origin: Arc<Origin>,
    client: Box<dyn Any + Send>,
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
            has_added_host: false,
        }
    }

    pub(crate) fn asked_for(self, asked: Option<Key>) -> Self {
        Self { asked, ..self }
    }

    /// Whether the endpoint is a primary one that is known by this `origin`.
    pub(crate) fn serves(&self, origin: Key) -> bool {
        let names = [Some(self.endpoint.key), self.endpoint.named_key, self.asked];
        !self.is_fallback() && names.contains(&Some(origin))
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

    pub(crate) fn is_fallback(&self) -> bool {
        self.endpoint.tier == Tier::Fallback
    }

    pub(crate) fn clients(&self) -> &Clients {
        &self.endpoint.clients
    }
}

impl Clients {
    /// A clone of the client that an `owner` has for this `origin`. The first time, `make` makes it.
    pub(crate) fn get<S: Clone + Send + 'static, E>(
        &self,
        owner: &Arc<()>,
        origin: &Arc<Origin>,
        make: impl FnOnce() -> Result<S, E>,
    ) -> Result<S, E> {
        let mut clients = lock(&self.0);
        let is_wanted =
            |it: &&Client| it.owner.as_ptr() == Arc::as_ptr(owner) && it.origin == *origin;
        if let Some(found) = clients
            .iter()
            .find(is_wanted)
            .and_then(|it| it.client.downcast_ref::<S>())
        {
            return Ok(found.clone());
        }
        let client = make()?;
        clients.retain(|it| it.owner.strong_count() > 0);
        if clients.len() == MAX_CLIENTS {
            clients.remove(0);
        }
        clients.push(Client {
            owner: Arc::downgrade(owner),
            origin: origin.clone(),
            client: Box::new(client.clone()),
        });
        Ok(client)
    }
}

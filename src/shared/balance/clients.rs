//! The clients that are kept for one endpoint.

use std::any::Any;
use std::sync::{Arc, Mutex, Weak};

use crate::sync::lock;
use crate::types::Origin;

/// An endpoint keeps this many clients. A further one displaces the oldest.
const MAX_CLIENTS: usize = 16;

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_owner_keeps_its_client_for_as_long_as_it_lives() {
        let (clients, origin) = (
            Clients::default(),
            Arc::new(Origin::parse("http://a").unwrap()),
        );
        let get =
            |owner: &Arc<()>, new: u8| clients.get(owner, &origin, || Ok::<_, ()>(new)).unwrap();
        let owners = [Arc::new(()), Arc::new(())];
        assert_eq!(
            [get(&owners[0], 1), get(&owners[1], 2), get(&owners[0], 3)],
            [1, 2, 1]
        );
        drop(owners);
        get(&Arc::new(()), 4);
        assert_eq!(lock(&clients.0).len(), 1);
    }
}

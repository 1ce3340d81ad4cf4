//! The addresses of the endpoints, as a list and behind a name whose lookups change and fail.

use std::future::ready;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, Mutex};

use rand::RngExt;
use tower_safe_retry::{EndpointError, Endpoints};

use crate::ledger::Ledger;

/// The first two have a relay, on the same port. The third refuses connections.
pub const HOSTS: [IpAddr; 3] = [host(1), host(2), host(3)];

const fn host(number: u8) -> IpAddr {
    IpAddr::V4(Ipv4Addr::new(127, 0, 0, number))
}

pub fn listed(port: u16) -> Result<Endpoints, EndpointError> {
    Endpoints::new(HOSTS.map(|host| format!("http://{host}:{port}")))
}

/// Each lookup fails, or finds some of the hosts.
pub fn resolved(port: u16, ledger: Arc<Ledger>, stack: usize) -> Result<Endpoints, EndpointError> {
    let dice = Mutex::new(ledger.dice(("lookup", stack)));
    Endpoints::resolve_with(&format!("http://{}:{port}", HOSTS[0]), move |_| {
        ledger.count("lookups");
        let dice = &mut *dice.lock().unwrap();
        let found: Vec<_> = HOSTS
            .into_iter()
            .filter(|_| dice.random_bool(0.8))
            .collect();
        ready(dice.random_bool(0.9).then_some(found).ok_or("no answer"))
    })
}

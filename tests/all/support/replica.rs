//! The replicas of the `gateway` example.

#[path = "../../../examples/gateway/replica.rs"]
mod example;

use std::net::SocketAddr;

use tokio::time::sleep;

pub use self::example::{Ledger, Mode, Replica};
use super::ms;

/// Some other connection may have taken the port for a moment.
pub async fn restart(address: SocketAddr, ledger: &Ledger) -> Replica {
    for _ in 0..1_000 {
        if let Ok(replica) = Replica::start(address, ledger.clone()).await {
            return replica;
        }
        sleep(ms(10)).await;
    }
    panic!("{address} stays taken");
}

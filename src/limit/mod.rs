//! All state that calls share.

mod account;
mod budget;
mod key;
mod memory;
mod pause;
mod sharded;
mod table;
#[cfg_attr(not(feature = "grpc-config"), allow(dead_code))]
mod throttle;

pub use self::budget::Budget;
pub(crate) use self::budget::Token;
pub(crate) use self::key::Key;
pub(crate) use self::memory::{MemoryLease, ReplayMemory};
pub(crate) use self::pause::{Pause, SharedPauses};
pub(crate) use self::sharded::Sharded;
#[cfg(feature = "grpc-config")]
pub(crate) use self::throttle::TOKEN;
pub(crate) use self::throttle::Throttle;

//! One call, from its request to its result.
//!
//! ```text
//! start -> send -> flight -> judge -> settle -+-> conclude
//!           ^                                 |
//!           +------- ready <---- sleep <------+
//! ```

mod conclusion;
mod course;
mod flight;
mod future;
mod journal;
mod judge;
mod original;
mod run;
mod sender;
mod snapshot;
mod verdict;

pub(crate) use self::conclusion::Failure;
pub(crate) use self::course::Call;
pub use self::future::ResponseFuture;
pub(crate) use self::original::Original;
pub(crate) use self::run::pause;
pub(crate) use self::verdict::Classification;

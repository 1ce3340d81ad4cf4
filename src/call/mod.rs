//! One call without I/O. Every rule of stopping, waiting and retrying is here.
//!
//! A call starts as a small `first` attempt. If that is not a plain success, it grows into a [`Call`],
//! whose loop is in `machine`.

mod attempt;
mod base;
mod deadlines;
mod decide;
mod first;
mod lazy;
mod ledger;
mod limits;
mod machine;
mod nested;
mod protocol;
mod recorder;
mod result;
mod retries;
mod rounds;
mod shown;
mod spec;
mod trailers;
mod transport;

pub(crate) use self::first::FirstAttempt;
pub(crate) use self::lazy::LazyCall;
pub(crate) use self::machine::Call;
#[cfg(any(feature = "reqwest-middleware-0_4", feature = "reqwest-middleware-0_5"))]
pub(crate) use self::nested::identity::Mark;
pub(crate) use self::nested::link::{AttemptLink, OuterAttempt};
pub(crate) use self::nested::notes::{Need, SendState};
pub(crate) use self::result::Classification;
pub(crate) use self::result::classifier::Classifier;
pub(crate) use self::result::failure::Failure;
pub(crate) use self::rounds::Rounds;
pub(crate) use self::spec::CallSpec;
pub(crate) use self::trailers::TrailersWatch;
pub(crate) use self::transport::{Arrived, Transport};

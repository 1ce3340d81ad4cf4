//! One call without I/O. Every rule of stopping, waiting and retrying is here.
//!
//! Start with [`Call`], which has the loop.

mod attempt;
mod call;
mod classification;
mod classifier;
mod custody;
mod deadlines;
mod decide;
mod failure;
mod first;
mod identity;
mod inner;
mod lazy;
mod nested;
mod protocol;
mod recorder;
mod retries;
mod rounds;
mod running;
mod subject;
mod tally;
mod trailers;
mod transport;
mod verdict;

pub(crate) use self::call::Call;
pub(crate) use self::classification::Classification;
pub(crate) use self::classifier::Classifier;
pub(crate) use self::custody::{Custody, Whereabouts};
pub(crate) use self::failure::Failure;
#[cfg(any(feature = "reqwest-middleware-0_4", feature = "reqwest-middleware-0_5"))]
pub(crate) use self::identity::Mark;
pub(crate) use self::lazy::LazyCall;
pub(crate) use self::nested::OuterAttempt;
pub(crate) use self::rounds::Rounds;
pub(crate) use self::subject::Subject;
pub(crate) use self::trailers::TrailersWatch;
pub(crate) use self::transport::{Arrived, Transport};

//! Answers about one request or one result: is it safe, is it transient, did it arrive, how long
//! is the wait. Nothing here keeps state or knows a particular client.

mod error;
mod idempotency;
mod response;
mod result;
pub(crate) mod wait;

pub(crate) use self::error::{Cause, Evidence, classify_causes};
pub use self::error::{ErrorClass, ErrorKind};
pub(crate) use self::idempotency::{IdempotencyRules, Methods, Safety};
pub(crate) use self::response::classify_conflict;
pub use self::response::classify_response;
pub use self::result::AttemptResult;

/// Whether an attempt failed, and whether another might do better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Class {
    /// The caller has its answer.
    Success,
    /// The failure may pass. The request is retried if that is safe.
    Transient,
    /// Another attempt would fail in the same way.
    Permanent,
}

impl Class {
    pub(crate) fn failure(is_transient: bool) -> Self {
        if is_transient {
            Self::Transient
        } else {
            Self::Permanent
        }
    }
}

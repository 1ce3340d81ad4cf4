//! The errors of reqwest and reqwest-middleware.

use super::{Cause, Link, downcast, status_cause};
use crate::types::{ErrorClass, ErrorKind};

pub(super) fn cause(link: &Link) -> Option<Cause> {
    // Not `is_connect`: it searches the whole chain, into the error of a request body.
    match downcast::<reqwest::Error>(link)? {
        error if error.is_builder() => Some(Cause::Final(ErrorClass::permanent(
            ErrorKind::InvalidRequest,
        ))),
        error if error.is_timeout() => {
            Some(Cause::Tentative(ErrorClass::transient(ErrorKind::Timeout)))
        }
        error => error.status().map(status_cause),
    }
}

/// reqwest-middleware's error is transparent, so its `source` skips what it wraps.
#[cfg(feature = "reqwest-middleware-0_5")]
pub(super) fn unwrap_middleware(link: &Link) -> Option<&Link> {
    Some(match downcast(link)? {
        reqwest_middleware::Error::Middleware(error) => &**error,
        reqwest_middleware::Error::Reqwest(error) => error,
    })
}

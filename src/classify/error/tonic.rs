//! The errors of tonic.

use tonic::{Code, ConnectError, Status, TimeoutExpired};

use super::cause::{Cause, Link, downcast};
use crate::types::{ErrorClass, ErrorKind};

pub(super) fn cause(link: &Link) -> Option<Cause> {
    if downcast::<ConnectError>(link).is_some() {
        Some(Cause::Connecting)
    } else if let Some(status) = downcast::<Status>(link) {
        // Its source, if it has one, is a transport's error and more exact.
        let transient = status.code() == Code::Unavailable;
        Some(Cause::Tentative(ErrorClass {
            transient,
            limited: status.code() == Code::ResourceExhausted,
            ..ErrorClass::permanent(ErrorKind::Status)
        }))
    } else {
        downcast::<TimeoutExpired>(link).map(|_| Cause::Final(ErrorClass::EXPIRED))
    }
}

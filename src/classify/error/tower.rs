//! The errors of tower's timeout, load-shed and buffer.

use tower::buffer::error::{Closed, ServiceError};
use tower::load_shed::error::Overloaded;
use tower::timeout::error::Elapsed;

use super::{Cause, Link};
use crate::types::{ErrorClass, ErrorKind};

pub(super) fn cause(link: &Link) -> Option<Cause> {
    if link.is::<Elapsed>() || link.is::<tokio::time::error::Elapsed>() {
        Some(Cause::Tentative(ErrorClass::EXPIRED))
    } else if link.is::<Overloaded>() {
        // A retry would add to the very load that is being shed.
        Some(Cause::Final(
            ErrorClass::permanent(ErrorKind::Overloaded).unsent_if(true),
        ))
    } else if link.is::<Closed>() || link.is::<ServiceError>() {
        // Every clone of a failed buffer repeats its error, however transient the cause looks.
        Some(Cause::Final(ErrorClass::permanent(
            ErrorKind::ServiceClosed,
        )))
    } else {
        None
    }
}

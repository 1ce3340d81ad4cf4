//! The errors of tower's timeout, load-shed and buffer.

use tower::buffer::error::{Closed, ServiceError};
use tower::load_shed::error::Overloaded;
use tower::timeout::error::Elapsed;

use super::cause::{Cause, Link, downcast};
use crate::types::{ErrorClass, ErrorKind};

pub(super) fn cause(link: &Link) -> Option<Cause> {
    if downcast::<Elapsed>(link).is_some()
        || downcast::<tokio::time::error::Elapsed>(link).is_some()
    {
        Some(Cause::Tentative(ErrorClass::EXPIRED))
    } else if downcast::<Overloaded>(link).is_some() {
        // A retry would add to the very load that is being shed.
        Some(Cause::Final(
            ErrorClass::permanent(ErrorKind::Overloaded).unsent_if(true),
        ))
    } else if downcast::<Closed>(link).is_some() || downcast::<ServiceError>(link).is_some() {
        // Every clone of a failed buffer repeats its error, however transient the cause looks.
        Some(Cause::Final(ErrorClass::permanent(
            ErrorKind::ServiceClosed,
        )))
    } else {
        None
    }
}

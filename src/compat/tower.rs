//! The errors of tower's timeout, load-shed and buffer.

use tower::buffer::error::{Closed, ServiceError};
use tower::load_shed::error::Overloaded;
use tower::timeout::error::Elapsed;

use super::Link;
use crate::classify::{Clue, ErrorClass, ErrorKind};

pub(super) fn clue(link: &Link) -> Option<Clue> {
    if link.is::<Elapsed>() || link.is::<tokio::time::error::Elapsed>() {
        Some(Clue::Suggests(ErrorClass::EXPIRED))
    } else if link.is::<Overloaded>() {
        // A retry would add to the very load that is being shed.
        Some(Clue::Settles(
            ErrorClass::permanent(ErrorKind::Overloaded).unsent_if(true),
        ))
    } else if link.is::<Closed>() || link.is::<ServiceError>() {
        // Every clone of a failed buffer repeats its error, however transient the cause looks.
        Some(Clue::Settles(ErrorClass::permanent(
            ErrorKind::ServiceClosed,
        )))
    } else {
        None
    }
}

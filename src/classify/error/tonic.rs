//! The errors of tonic.

use tonic::{ConnectError, TimeoutExpired};

use super::{Cause, Link};
use crate::types::ErrorClass;

pub(super) fn cause(link: &Link) -> Option<Cause> {
    if link.is::<ConnectError>() {
        Some(Cause::Connecting)
    } else {
        link.is::<TimeoutExpired>()
            .then_some(Cause::Final(ErrorClass::EXPIRED))
    }
}

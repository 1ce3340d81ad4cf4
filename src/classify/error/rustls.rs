//! The errors of rustls.

use rustls::AlertDescription::{BadRecordMac, InternalError};
use rustls::Error::{AlertReceived, DecryptError};

use super::{Cause, Link};
use crate::types::{ErrorClass, ErrorKind};

pub(super) fn cause(link: &Link) -> Option<Cause> {
    Some(Cause::Final(match link.downcast_ref()? {
        // The server's own trouble, or damage on the way.
        AlertReceived(InternalError | BadRecordMac) | DecryptError => {
            ErrorClass::transient(ErrorKind::Tls)
        }
        _ => ErrorClass::permanent(ErrorKind::Tls),
    }))
}

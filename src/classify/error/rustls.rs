//! The errors of rustls.

use rustls::AlertDescription::{
    BadRecordMac, DecodeError, InternalError, RecordOverflow, UnexpectedMessage,
};
use rustls::Error;

use super::cause::{Cause, Link, downcast};
use crate::types::{ErrorClass, ErrorKind};

pub(super) fn cause(link: &Link) -> Option<Cause> {
    Some(match downcast(link)? {
        // The server's own trouble, or damage on the way.
        Error::AlertReceived(InternalError | BadRecordMac) | Error::DecryptError => {
            Cause::Final(ErrorClass::transient(ErrorKind::Tls))
        }
        Error::InvalidMessage(_)
        | Error::InappropriateMessage { .. }
        | Error::PeerSentOversizedRecord
        | Error::AlertReceived(DecodeError | RecordOverflow | UnexpectedMessage) => {
            Cause::GarbledTls
        }
        _ => Cause::Final(ErrorClass::permanent(ErrorKind::Tls)),
    })
}

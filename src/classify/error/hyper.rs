//! The errors of hyper, hyper-util and h2.

use std::error::Error as _;

use h2::Reason;
use http::Uri;
use hyper_util::client::legacy::{self, connect::HttpConnector};
use tower::Service;

use super::cause::{Cause, INVALID, Link, downcast};
use super::opaque;
use crate::types::{ErrorClass, ErrorKind};

/// hyper-util does not export this type.
pub(super) type ConnectError = <HttpConnector as Service<Uri>>::Error;

pub(super) fn cause(link: &Link) -> Option<Cause> {
    if let Some(error) = downcast(link) {
        Some(hyper_cause(error))
    } else if let Some(error) = downcast(link) {
        Some(h2_cause(error))
    } else if let Some(error) = downcast::<ConnectError>(link) {
        // The connector gives no cause only where it rejects the URI.
        Some(match error.source() {
            Some(_) => Cause::Tentative(ErrorClass::transient(ErrorKind::Connect)),
            None => Cause::Final(INVALID),
        })
    } else {
        downcast(link).and_then(pool_cause)
    }
}

pub(super) fn unwrap(link: &Link) -> Option<&Link> {
    Some(downcast::<h2::Error>(link)?.get_io()?)
}

fn pool_cause(error: &legacy::Error) -> Option<Cause> {
    if error.is_connect() {
        return Some(Cause::Connecting);
    }
    // A relative URI, or a version or method that the client does not support.
    error.source().is_none().then_some(Cause::Final(INVALID))
}

fn hyper_cause(error: &hyper::Error) -> Cause {
    if error.is_user() && !opaque::is_dispatch_gone(error) {
        let of_body = ErrorClass::permanent(ErrorKind::RequestBody);
        return Cause::Final(error.source().map_or(INVALID, |_| of_body));
    }
    let kind = match error {
        _ if error.is_timeout() => ErrorKind::Timeout,
        _ if error.is_parse() => ErrorKind::Protocol,
        _ => ErrorKind::ConnectionLost,
    };
    // `is_closed` comes from asking for readiness. `is_canceled` is no proof: HTTP/2 gives it for
    // a request whose head has left, and the error does not tell which protocol was spoken.
    Cause::Tentative(ErrorClass::transient(kind).unsent_if(error.is_closed()))
}

fn h2_cause(error: &h2::Error) -> Cause {
    let Some(reason) = error.reason() else {
        let lost = Cause::Tentative(ErrorClass::transient(ErrorKind::ConnectionLost));
        return error.get_io().map_or(Cause::Final(INVALID), |_| lost);
    };
    let class = match reason {
        _ if error.is_library() => ErrorClass::transient(ErrorKind::Protocol),
        // hyper resets the stream when the request's body fails, with that body's code if it has one.
        _ if error.is_reset() && !error.is_remote() => {
            ErrorClass::permanent(ErrorKind::RequestBody)
        }
        _ if !error.is_remote() => ErrorClass::transient(ErrorKind::ConnectionLost),
        Reason::HTTP_1_1_REQUIRED => ErrorClass::permanent(ErrorKind::Protocol),
        _ if error.is_go_away() => return Cause::GoAway,
        // RFC 9113, section 8.7.
        Reason::REFUSED_STREAM => ErrorClass::transient(ErrorKind::Refused).unsent_if(true),
        _ => ErrorClass::transient(ErrorKind::Reset),
    };
    let reset_code = (error.is_remote() && error.is_reset()).then_some(reason.into());
    Cause::Final(ErrorClass {
        reset_code,
        ..class
    })
}

//! The errors of hyper-util's CONNECT and SOCKS connectors, which reqwest uses too.

use http::Uri;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use tower::Service;

use super::cause::{Cause, INVALID, Link, downcast};
use super::opaque;
use crate::types::{ErrorClass, ErrorKind};

// hyper-util exports neither type. That of SOCKS is the same for versions 4 and 5.
type TunnelError = <Tunnel<HttpConnector> as Service<Uri>>::Error;
type SocksError = <SocksV5<HttpConnector> as Service<Uri>>::Error;

const DENIED: Cause = Cause::Final(ErrorClass::permanent(ErrorKind::Connect));
const FAILED: Cause = Cause::Tentative(ErrorClass::transient(ErrorKind::Connect));

pub(super) fn cause(link: &Link) -> Option<Cause> {
    if let Some(error) = downcast(link) {
        return Some(match error {
            TunnelError::MissingHost => Cause::Final(INVALID),
            TunnelError::ProxyAuthRequired => DENIED,
            // The error does not keep the proxy's status, so a 403 looks like a 502.
            _ => FAILED,
        });
    }
    Some(match downcast(link)? {
        SocksError::MissingHost | SocksError::MissingPort | SocksError::Serialize(_) => {
            Cause::Final(INVALID)
        }
        SocksError::V4(reply) if opaque::is_socks_denial(reply) => DENIED,
        SocksError::V5(reply) if opaque::is_socks_denial(reply) => DENIED,
        _ => FAILED,
    })
}

/// A SOCKS error has no `source`.
pub(super) fn unwrap(link: &Link) -> Option<&Link> {
    match downcast(link)? {
        SocksError::Inner(error) => Some(error),
        SocksError::Io(error) => Some(error),
        _ => None,
    }
}

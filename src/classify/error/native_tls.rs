//! The errors of native-tls.
//!
//! Its one error type hides the system's, so only the message tells why a handshake has failed. One
//! that is not recognised here is transient, like any other error while connecting.

use super::cause::{Cause, Link, downcast};
use crate::types::{ErrorClass, ErrorKind};

/// Words with which OpenSSL, Windows and macOS say that one side refuses the other, or that the peer
/// speaks no TLS.
const REFUSALS: [&str; 9] = [
    "certificate",
    "principal name",
    "alert unknown ca",
    "alert access denied",
    "alert handshake failure",
    "protocol version",
    "unsupported protocol",
    "wrong version number",
    "packet length too long",
];

pub(super) fn cause(link: &Link) -> Option<Cause> {
    let message = downcast::<native_tls::Error>(link)?
        .to_string()
        .to_lowercase();
    // OpenSSL also names the function that failed, which may be `tls_process_server_certificate`.
    let message = message.replace("_certificate", "");
    let is_refusal = REFUSALS.iter().any(|words| message.contains(words));
    is_refusal.then_some(Cause::Final(ErrorClass::permanent(ErrorKind::Tls)))
}

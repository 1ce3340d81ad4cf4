//! Errors whose type cannot be reached: it is private, or a wrapper has erased it.
//!
//! They are recognised by the type and variant names in their `Debug` output. A message that only
//! looks like one starts with a quote there, and does not match. Nothing here is proof that a request
//! was unsent, so if a name changes, an error only gets its default class. Each has a test against
//! the real error.

use std::fmt::{self, Write};
use std::io;

use super::cause::{Cause, INVALID, Link, NETWORK_FAILURES, downcast, status_cause};
use crate::types::{ErrorClass, ErrorKind};

/// How much of the output is read. The rest is never formatted.
const MAX_SHAPE: usize = 128;

/// The errors with which connectors reject a URI: those of tonic, hyper-tls and rustls.
const URI_REJECTIONS: [&str; 3] = [
    "HttpsUriWithoutTlsSupport",
    "ForceHttpsButUriNotHttps",
    "InvalidDnsNameError",
];

/// The `Debug` output of a value, without its white space.
struct Shape(String);

/// Reads the last error of a chain, if no type has matched.
pub(super) fn cause(link: &Link) -> Option<Cause> {
    if link.source().is_some() {
        return None;
    }
    let shape = Shape::of(link);
    if URI_REJECTIONS.iter().any(|name| shape.0.starts_with(name)) {
        return Some(Cause::Final(INVALID));
    }
    // All that a transparent wrapper leaves of a timeout of reqwest's.
    if shape.0 == "TimedOut" && link.to_string() == "operation timed out" {
        return Some(Cause::Tentative(ErrorClass::transient(ErrorKind::Timeout)));
    }
    // `anyhow::Error` hides its outermost error when it becomes a `BoxError`. So does a transparent
    // variant, whose name comes first.
    let variants = shape
        .0
        .match_indices('(')
        .map(|(at, _)| shape.0.split_at(at + 1));
    let variants =
        variants.take_while(|(names, _)| names.chars().all(|c| c.is_alphanumeric() || c == '('));
    let wrapped = [shape.0.as_str()]
        .into_iter()
        .chain(variants.map(|(_, rest)| rest));
    wrapped
        .into_iter()
        .find_map(|shape| io_error(shape).or_else(|| status_error(shape)))
}

/// Reads what rustls and hyper-rustls leave only as the message of an `io::Error`.
///
/// h2 keeps nothing else of a TLS error. An alert means that the server refuses us, as for a missing
/// client certificate, unless it reports damage or a fault of its own.
pub(super) fn tls_message(link: &Link) -> Option<Cause> {
    const TRANSIENT_ALERTS: [&str; 5] = [
        "InternalError",
        "BadRecordMac",
        "DecodeError",
        "RecordOverflow",
        "UnexpectedMessage",
    ];
    let error = downcast::<io::Error>(link)?;
    let message = error.get_ref()?.to_string();
    match error.kind() {
        io::ErrorKind::InvalidData => {
            let alert = message.strip_prefix("received fatal alert: ")?;
            (!TRANSIENT_ALERTS.contains(&alert))
                .then_some(Cause::Final(ErrorClass::permanent(ErrorKind::Tls)))
        }
        io::ErrorKind::Other => message
            .starts_with("unsupported scheme ")
            .then_some(Cause::Final(INVALID)),
        _ => None,
    }
}

/// hyper blames the user both when a body fails and when the runtime of a connection has ended.
#[cfg(all(feature = "hyper", not(target_os = "unknown")))]
pub(super) fn is_dispatch_gone(error: &hyper::Error) -> bool {
    Shape::of(error)
        .0
        .starts_with("hyper::Error(User(DispatchGone")
}

/// Whether a SOCKS proxy has refused the credentials or the request, rather than failed to connect.
#[cfg(all(feature = "hyper", not(target_os = "unknown")))]
pub(super) fn is_socks_denial(reply: &dyn fmt::Debug) -> bool {
    const DENIALS: [&str; 7] = [
        "Auth(",
        "HostTooLong",
        "IpV6",
        "Command(Ident",
        "Command(ConnectionNotAllowed",
        "Command(CommandNotSupported",
        "Command(AddressTypeNotSupported",
    ];
    let shape = Shape::of(reply);
    DENIALS.iter().any(|name| shape.0.starts_with(name))
}

fn io_error(shape: &str) -> Option<Cause> {
    let os = || Some(shape.strip_prefix("Os{code:")?.split_once(",kind:")?.1);
    let rest = ["Kind(", "Custom{kind:", "Error{kind:"]
        .iter()
        .find_map(|start| shape.strip_prefix(start))
        .or_else(os)?;
    let name = rest.split(',').next()?;
    let mut kinds = NETWORK_FAILURES.iter().map(|(kind, _)| *kind);
    kinds
        .find(|kind| format!("{kind:?}") == name)
        .map(Cause::Io)
}

fn status_error(shape: &str) -> Option<Cause> {
    let digits = shape
        .strip_prefix("reqwest::Error{kind:Status(")?
        .get(..3)?;
    digits.parse().ok().map(status_cause)
}

impl Shape {
    fn of(value: &(impl fmt::Debug + ?Sized)) -> Self {
        let mut shape = Self(String::new());
        // In the alternate form, anyhow shows its content and not its own report.
        let _ = write!(shape, "{value:#?}");
        shape
    }
}

impl Write for Shape {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let room = MAX_SHAPE.saturating_sub(self.0.len());
        self.0
            .extend(text.chars().filter(|c| !c.is_whitespace()).take(room));
        if self.0.len() < MAX_SHAPE {
            Ok(())
        } else {
            Err(fmt::Error)
        }
    }
}

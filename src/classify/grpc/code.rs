//! Status codes, and what a response or an error maps to.

use http::{HeaderMap, HeaderName, StatusCode};

use crate::types::{ErrorClass, ErrorKind};

pub(crate) const STATUS: HeaderName = HeaderName::from_static("grpc-status");

pub(crate) const OK: u8 = 0;
pub(crate) const CANCELLED: u8 = 1;
pub(crate) const UNKNOWN: u8 = 2;
pub(crate) const DEADLINE_EXCEEDED: u8 = 4;
const PERMISSION_DENIED: u8 = 7;
pub(crate) const RESOURCE_EXHAUSTED: u8 = 8;
const UNIMPLEMENTED: u8 = 12;
pub(crate) const INTERNAL: u8 = 13;
pub(crate) const UNAVAILABLE: u8 = 14;
pub(crate) const DATA_LOSS: u8 = 15;
pub(crate) const UNAUTHENTICATED: u8 = 16;

/// The name of each code, in the order of their numbers.
pub(crate) const NAMES: [&str; 17] = [
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
];

/// A set of status codes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CodeSet(u32);

impl CodeSet {
    pub(crate) fn contains(self, code: u8) -> bool {
        self.0 >> code & 1 == 1
    }
}

impl FromIterator<u8> for CodeSet {
    fn from_iter<I: IntoIterator<Item = u8>>(codes: I) -> Self {
        Self(codes.into_iter().fold(0, |set, code| set | 1 << code))
    }
}

pub(crate) fn name(code: u8) -> &'static str {
    NAMES.get(usize::from(code)).unwrap_or(&"UNKNOWN")
}

/// The status of a Trailers-Only response.
pub(crate) fn stated(headers: &HeaderMap) -> Option<u8> {
    let text = headers.get(STATUS)?.to_str().unwrap_or_default();
    let code = text.parse().ok().filter(|code| *code <= UNAUTHENTICATED);
    code.or(Some(UNKNOWN))
}

/// Headers without a status commit the call, so to us they are a success.
pub(crate) fn of_response(status: StatusCode, headers: &HeaderMap) -> u8 {
    stated(headers).unwrap_or(match status.as_u16() {
        200 => OK,
        400 => INTERNAL,
        401 => UNAUTHENTICATED,
        403 => PERMISSION_DENIED,
        404 => UNIMPLEMENTED,
        429 | 502 | 503 | 504 => UNAVAILABLE,
        _ => UNKNOWN,
    })
}

/// `None` for an error that is not the transport's, and may carry a status of its own.
pub(crate) fn of_error(class: ErrorClass) -> Option<u8> {
    use ErrorKind::{InvalidRequest, Other, RequestBody, ServiceClosed, Status};
    Some(match (class.reset_code, class.kind) {
        // The codes of RFC 9113, section 7.
        (Some(0x7), _) => UNAVAILABLE,
        (Some(0x8), _) => CANCELLED,
        (Some(0xb), _) => RESOURCE_EXHAUSTED,
        (Some(0xc), _) => PERMISSION_DENIED,
        (Some(_), _) => INTERNAL,
        _ if class.expired && !class.unsent => DEADLINE_EXCEEDED,
        (_, ErrorKind::Overloaded) => RESOURCE_EXHAUSTED,
        (_, InvalidRequest | RequestBody | ServiceClosed | Status | Other) => return None,
        _ => UNAVAILABLE,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{check, headers};

    #[test]
    fn a_stated_status_outranks_the_http_one_and_a_garbled_one_is_unknown() {
        check(
            (prop_oneof![-2..20, 250..280], r"|x|\.0|,0", 200..600u16),
            |(code, junk, status)| {
                let fields = headers(&format!("grpc-status: {code}{junk}"));
                let is_valid = (0..=16).contains(&code) && junk.is_empty();
                assert_eq!(
                    i32::from(of_response(status.try_into().unwrap(), &fields)),
                    if is_valid { code } else { 2 }
                );
            },
        );
    }
}

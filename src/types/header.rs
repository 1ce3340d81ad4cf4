//! Writing a header without a panic.

use http::{HeaderMap, HeaderName, HeaderValue};

/// Replaces each line of a header. False if the map is full, which is no reason to fail a call.
pub(crate) fn set_header(headers: &mut HeaderMap, name: &HeaderName, value: HeaderValue) -> bool {
    headers.try_insert(name, value).is_ok()
}

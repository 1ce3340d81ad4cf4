//! Finds a header that most messages lack.

use http::{HeaderMap, HeaderName};

/// Whether there is a header of this `name`.
///
/// Comparing all names of a usual message costs less than hashing one, as `contains_key` would.
pub(crate) fn has_header(headers: &HeaderMap, name: &HeaderName) -> bool {
    headers.keys().any(|it| it == name)
}

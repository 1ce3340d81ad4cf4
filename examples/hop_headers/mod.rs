//! The headers that a proxy must not forward.

use http::HeaderMap;
use http::header::{CONNECTION, TRANSFER_ENCODING, UPGRADE};

/// RFC 9110, section 7.6.1.
pub fn remove_hop_headers(headers: &mut HeaderMap) {
    let listed = headers
        .get_all(CONNECTION)
        .iter()
        .filter_map(|value| value.to_str().ok());
    let listed: Vec<_> = listed
        .flat_map(|names| names.split(','))
        .filter_map(|name| name.trim().parse().ok())
        .collect();
    for name in listed
        .into_iter()
        .chain([CONNECTION, TRANSFER_ENCODING, UPGRADE])
    {
        headers.remove(name);
    }
}

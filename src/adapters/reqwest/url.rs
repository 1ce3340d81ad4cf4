//! Reads and changes the URL of one of reqwest's requests.

use bytes::Bytes;

use super::reqwest::Url;
use crate::types::{Origin, UriText};

/// The parts of a `url`, which knows where they lie, and so spares each call a search.
pub(super) fn text(url: &Url) -> UriText<'_> {
    let (whole, scheme) = (url.as_str(), url.scheme());
    let (authority, rest) = match whole[scheme.len()..].strip_prefix("://") {
        // The path is a slice of the same text, so its address is where the authority ends.
        Some(rest) => rest.split_at(url.path().as_ptr().addr() - rest.as_ptr().addr()),
        None => ("", &whole[scheme.len() + 1..]),
    };
    UriText {
        scheme,
        authority,
        rest,
        may_have_fragment: url.fragment().is_some(),
    }
}

pub(super) fn set_origin(url: &mut Url, origin: &Origin) {
    let rest = text(url).rest;
    // A host that `Url` rejects, such as `1.2.3.4.5`, must fail rather than go to the old one.
    let urls = [
        format!("{}{rest}", origin.as_str()),
        format!("invalid:{rest}"),
    ];
    if let Some(new) = urls.iter().find_map(|url| Url::parse(url).ok()) {
        *url = new;
    }
}

pub(super) fn set_query(url: &mut Url, query: &str) {
    url.set_query(Some(query).filter(|it| !it.is_empty()));
}

/// From its scheme, its authority and the rest.
pub(super) fn join(parts: &[Bytes; 3]) -> Option<Url> {
    let [scheme, authority, rest] = parts.each_ref().map(|part| String::from_utf8_lossy(part));
    let slashes = if authority.is_empty() { "" } else { "//" };
    Url::parse(&format!("{scheme}:{slashes}{authority}{rest}")).ok()
}

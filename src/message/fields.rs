//! A request's URI and headers in one buffer.
//!
//! The buffer is a list of pairs, each after its two lengths: the scheme and nothing, the authority
//! and the rest of the URI, and then each header's name and value.

use crate::types::{RequestHead, UriText};

/// The lengths of a pair. The first is doubled, and odd if the pair is sensitive.
const PREFIX: usize = 2 * size_of::<usize>();

/// The pairs that are still to be read.
#[derive(Clone)]
pub(super) struct Fields<'a>(pub(super) &'a [u8]);

pub(super) struct Pair<'a> {
    pub(super) name: &'a [u8],
    pub(super) value: &'a [u8],
    pub(super) is_sensitive: bool,
}

/// Copies the URI and the headers of `head`.
pub(super) fn save(head: &RequestHead<'_>) -> Box<[u8]> {
    let uri = &head.uri;
    let pairs = || {
        let headers = head.headers.iter();
        [
            (uri.scheme, &[][..], false),
            (uri.authority, uri.rest.as_bytes(), false),
        ]
        .into_iter()
        .chain(headers.map(|(name, value)| (name.as_str(), value.as_bytes(), value.is_sensitive())))
    };
    let size = pairs().map(|(name, value, _)| PREFIX + name.len() + value.len());
    let mut buffer = Vec::with_capacity(size.sum());
    for (name, value, is_sensitive) in pairs() {
        let lengths = [name.len() * 2 + usize::from(is_sensitive), value.len()];
        buffer.extend_from_slice(lengths.map(usize::to_ne_bytes).as_flattened());
        buffer.extend_from_slice(name.as_bytes());
        buffer.extend_from_slice(value);
    }
    buffer.into()
}

impl<'a> Fields<'a> {
    /// The scheme, the authority and the rest, which come first.
    pub(super) fn uri_bytes(&mut self) -> Option<[&'a [u8]; 3]> {
        let (scheme, rest) = (self.next()?, self.next()?);
        Some([scheme.name, rest.name, rest.value])
    }

    pub(super) fn uri(&mut self) -> Option<UriText<'a>> {
        let [scheme, authority, rest] = self.uri_bytes()?;
        Some(UriText {
            scheme: str::from_utf8(scheme).ok()?,
            authority: str::from_utf8(authority).ok()?,
            rest: str::from_utf8(rest).ok()?,
        })
    }
}

impl<'a> Iterator for Fields<'a> {
    type Item = Pair<'a>;

    fn next(&mut self) -> Option<Pair<'a>> {
        let (prefix, rest) = self.0.split_first_chunk::<PREFIX>()?;
        let ([name, value], _) = prefix.as_chunks() else {
            return None;
        };
        let (name_length, value_length) =
            (usize::from_ne_bytes(*name), usize::from_ne_bytes(*value));
        let (name, rest) = rest.split_at_checked(name_length / 2)?;
        let (value, rest) = rest.split_at_checked(value_length)?;
        self.0 = rest;
        Some(Pair {
            name,
            value,
            is_sensitive: name_length % 2 == 1,
        })
    }
}

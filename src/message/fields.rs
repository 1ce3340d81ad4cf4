//! A request's URI and headers in one buffer.
//!
//! The buffer has the text of the URI, and then each header: two lengths, the name and the value.

use bytes::Bytes;

use crate::types::{RequestHead, UriText};

/// The lengths of a header. The first is doubled, and odd if the value is sensitive.
const PREFIX: usize = 2 * size_of::<usize>();

/// The room that is reserved for each header. Measuring them would cost a second pass.
const USUAL_HEADER: usize = 80;

#[derive(Default)]
pub(super) struct Fields {
    buffer: Vec<u8>,
    /// Where the scheme, the authority and the rest of the URI end.
    uri_ends: [usize; 3],
}

/// The headers that are still to be read.
#[derive(Clone)]
pub(super) struct Lines<'a>(&'a [u8]);

pub(super) struct Line<'a> {
    pub(super) name: &'a [u8],
    pub(super) value: &'a [u8],
    pub(super) is_sensitive: bool,
}

impl Fields {
    pub(super) fn new(head: &RequestHead<'_>) -> Self {
        let UriText {
            scheme,
            authority,
            rest,
        } = head.uri;
        let origin_end = scheme.len() + authority.len();
        let uri_ends = [scheme.len(), origin_end, origin_end + rest.len()];
        let mut buffer = Vec::with_capacity(uri_ends[2] + USUAL_HEADER * head.headers.len());
        buffer.extend_from_slice(scheme.as_bytes());
        buffer.extend_from_slice(authority.as_bytes());
        buffer.extend_from_slice(rest.as_bytes());
        for (name, value) in head.headers {
            let name = name.as_str().as_bytes();
            let lengths = [
                name.len() * 2 + usize::from(value.is_sensitive()),
                value.len(),
            ];
            buffer.extend_from_slice(lengths.map(usize::to_ne_bytes).as_flattened());
            buffer.extend_from_slice(name);
            buffer.extend_from_slice(value.as_bytes());
        }
        Self { buffer, uri_ends }
    }

    pub(super) fn shrink(&mut self) {
        self.buffer.shrink_to_fit();
    }

    pub(super) fn uri(&self) -> UriText<'_> {
        let [scheme_end, authority_end, end] = self.uri_ends;
        let text = str::from_utf8(&self.buffer[..end]).unwrap_or_default();
        let (origin, rest) = text.split_at_checked(authority_end).unwrap_or_default();
        let (scheme, authority) = origin.split_at_checked(scheme_end).unwrap_or_default();
        UriText {
            scheme,
            authority,
            rest,
        }
    }

    pub(super) fn lines(&self) -> Lines<'_> {
        Lines(&self.buffer[self.uri_ends[2]..])
    }

    /// The three parts of the URI, and the headers. They share one copy of the buffer.
    pub(super) fn copy(&self) -> ([Bytes; 3], Bytes) {
        let [scheme_end, authority_end, end] = self.uri_ends;
        let mut bytes = Bytes::copy_from_slice(&self.buffer);
        let lengths = [scheme_end, authority_end - scheme_end, end - authority_end];
        (lengths.map(|length| bytes.split_to(length)), bytes)
    }
}

impl<'a> Lines<'a> {
    /// Reads the `headers` that [`Fields::copy`] has returned.
    pub(super) fn of(headers: &'a Bytes) -> Self {
        Self(headers)
    }
}

impl<'a> Iterator for Lines<'a> {
    type Item = Line<'a>;

    fn next(&mut self) -> Option<Line<'a>> {
        let (prefix, rest) = self.0.split_first_chunk::<PREFIX>()?;
        let ([name, value], _) = prefix.as_chunks() else {
            return None;
        };
        let (name_length, value_length) =
            (usize::from_ne_bytes(*name), usize::from_ne_bytes(*value));
        let (name, rest) = rest.split_at_checked(name_length / 2)?;
        let (value, rest) = rest.split_at_checked(value_length)?;
        self.0 = rest;
        Some(Line {
            name,
            value,
            is_sensitive: name_length % 2 == 1,
        })
    }
}

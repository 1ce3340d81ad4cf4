//! A request's URI and headers as bytes.

use bytes::Bytes;
use http::HeaderMap;
use smallvec::SmallVec;

use super::lines::{Line, Lines, lines};
use crate::types::UriText;

/// A URI of up to this length needs no allocation.
const SHORT_URI: usize = 64;

#[derive(Default)]
pub(super) struct Fields {
    uri: SmallVec<[u8; SHORT_URI]>,
    /// Where its scheme and its authority end.
    uri_ends: [u32; 2],
    headers: Option<Lines>,
}

impl Fields {
    /// `None` if either is longer than 32 bits can count.
    pub(super) fn save(&mut self, uri: &UriText<'_>, headers: &HeaderMap) -> Option<()> {
        let origin = uri.scheme.len() + uri.authority.len();
        let length = origin + uri.rest.len();
        self.uri_ends = [uri.scheme.len() as u32, u32::try_from(origin).ok()?];
        self.uri = match length {
            ..=SHORT_URI => SmallVec::from_buf_and_len([0; SHORT_URI], length),
            _ => SmallVec::from_elem(0, length),
        };
        let (start, rest) = self.uri.split_at_mut(origin);
        let (scheme, authority) = start.split_at_mut(uri.scheme.len());
        scheme.copy_from_slice(uri.scheme.as_bytes());
        authority.copy_from_slice(uri.authority.as_bytes());
        rest.copy_from_slice(uri.rest.as_bytes());
        if !headers.is_empty() {
            self.headers = Some(Lines::new(headers)?);
        }
        Some(())
    }

    pub(super) fn uri(&self) -> UriText<'_> {
        let [scheme_end, authority_end] = self.uri_ends.map(|end| end as usize);
        let text = str::from_utf8(&self.uri).unwrap_or_default();
        let (origin, rest) = text.split_at_checked(authority_end).unwrap_or_default();
        let (scheme, authority) = origin.split_at_checked(scheme_end).unwrap_or_default();
        UriText {
            scheme,
            authority,
            rest,
            may_have_fragment: true,
        }
    }

    pub(super) fn has_authority(&self) -> bool {
        self.uri_ends[0] < self.uri_ends[1]
    }

    pub(super) fn lines(&self) -> impl Iterator<Item = Line<'_>> {
        lines(self.header_bytes())
    }

    pub(super) fn shrink(&mut self) {
        self.headers.iter_mut().for_each(Lines::shrink);
    }

    /// The three parts of the URI, and the headers. They share one buffer.
    pub(super) fn copy(&self) -> ([Bytes; 3], Bytes) {
        let [scheme_end, authority_end] = self.uri_ends.map(|end| end as usize);
        let mut bytes = Bytes::from([&self.uri[..], self.header_bytes()].concat());
        let lengths = [
            scheme_end,
            authority_end - scheme_end,
            self.uri.len() - authority_end,
        ];
        (lengths.map(|length| bytes.split_to(length)), bytes)
    }

    fn header_bytes(&self) -> &[u8] {
        self.headers.as_ref().map_or(&[], Lines::as_bytes)
    }
}

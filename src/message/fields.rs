//! A request's URI and headers as bytes.

use bytes::Bytes;
use http::HeaderMap;
use smallvec::SmallVec;

use crate::types::UriText;

/// A URI of up to this length needs no allocation.
const SHORT_URI: usize = 64;
/// Headers of up to this size are written on the stack first, since measuring them would cost a second pass.
const USUAL_HEADERS: usize = 512;
/// The lengths of a header, in 32 bits each. The first is doubled, and odd if the value is sensitive.
const PREFIX: usize = 8;

#[derive(Default)]
pub(super) struct Fields {
    uri: SmallVec<[u8; SHORT_URI]>,
    /// Where its scheme and its authority end.
    uri_ends: [u32; 2],
    /// Each header: two lengths, the name and the value.
    headers: Box<[u8]>,
}

pub(super) struct Line<'a> {
    pub(super) name: &'a [u8],
    pub(super) value: &'a [u8],
    pub(super) is_sensitive: bool,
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
            self.headers = to_bytes(headers)?;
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
        lines(&self.headers)
    }

    /// The three parts of the URI, and the headers. They share one buffer.
    pub(super) fn copy(&self) -> ([Bytes; 3], Bytes) {
        let [scheme_end, authority_end] = self.uri_ends.map(|end| end as usize);
        let mut bytes = Bytes::from([&self.uri[..], &self.headers].concat());
        let lengths = [
            scheme_end,
            authority_end - scheme_end,
            self.uri.len() - authority_end,
        ];
        (lengths.map(|length| bytes.split_to(length)), bytes)
    }
}

fn to_bytes(headers: &HeaderMap) -> Option<Box<[u8]>> {
    let mut scratch = [0; USUAL_HEADERS];
    if let Some(length) = write(headers, &mut scratch) {
        return Some(scratch[..length].into());
    }
    let lengths = (headers.iter()).map(|(name, value)| PREFIX + name.as_str().len() + value.len());
    let mut buffer = vec![0; u32::try_from(lengths.sum::<usize>()).ok()? as usize];
    write(headers, &mut buffer)?;
    Some(buffer.into())
}

/// Returns the length that is written, or `None` if the `buffer` is too short.
fn write(headers: &HeaderMap, buffer: &mut [u8]) -> Option<usize> {
    let (size, mut rest) = (buffer.len(), buffer);
    for (name, value) in headers {
        let name = name.as_str().as_bytes();
        let lengths = [
            name.len() as u32 * 2 + u32::from(value.is_sensitive()),
            value.len() as u32,
        ];
        for part in [
            lengths.map(u32::to_ne_bytes).as_flattened(),
            name,
            value.as_bytes(),
        ] {
            rest.split_off_mut(..part.len())?.copy_from_slice(part);
        }
    }
    Some(size - rest.len())
}

/// Reads the `headers` of a buffer, such as those that [`Fields::copy`] returns.
pub(super) fn lines(mut headers: &[u8]) -> impl Iterator<Item = Line<'_>> + Clone {
    std::iter::from_fn(move || {
        let (name, rest) = headers.split_first_chunk()?;
        let (value, rest) = rest.split_first_chunk()?;
        let [name, value] = [name, value].map(|length| u32::from_ne_bytes(*length) as usize);
        headers = rest;
        Some(Line {
            name: headers.split_off(..name / 2)?,
            value: headers.split_off(..value)?,
            is_sensitive: name % 2 == 1,
        })
    })
}

//! A request's URI and headers in one buffer.
//!
//! The buffer has the text of the URI, and then each header: two lengths, the name and the value.

use bytes::Bytes;
use smallvec::SmallVec;

use crate::types::{RequestHead, UriText};

/// The lengths of a header, in 32 bits each. The first is doubled, and odd if the value is sensitive.
const PREFIX: usize = 8;
/// A head of up to this size is written on the stack first, since measuring it would cost a second pass.
const USUAL_HEAD: usize = 512;

#[derive(Default)]
pub(super) struct Fields {
    /// A short head needs no allocation.
    buffer: SmallVec<[u8; 80]>,
    /// Where the scheme, the authority and the rest of the URI end.
    uri_ends: [u32; 3],
}

pub(super) struct Line<'a> {
    pub(super) name: &'a [u8],
    pub(super) value: &'a [u8],
    pub(super) is_sensitive: bool,
}

impl Fields {
    /// `None` if the head is longer than 32 bits can count.
    pub(super) fn new(head: &RequestHead<'_>) -> Option<Self> {
        let uri = [head.uri.scheme, head.uri.authority, head.uri.rest];
        let (mut scratch, mut end) = ([0; USUAL_HEAD], 0);
        let ends = uri.map(|part| {
            end += part.len();
            end
        });
        let buffer = match write(uri, head, &mut scratch) {
            Some(length) => SmallVec::from_slice(&scratch[..length]),
            None => {
                let lines = head.headers.iter();
                let lengths = lines.map(|(name, value)| PREFIX + name.as_str().len() + value.len());
                let mut buffer = SmallVec::from_elem(0, end + lengths.sum::<usize>());
                u32::try_from(buffer.len()).ok()?;
                write(uri, head, &mut buffer)?;
                buffer
            }
        };
        let uri_ends = ends.map(|end| end as u32);
        Some(Self { buffer, uri_ends })
    }

    pub(super) fn uri(&self) -> UriText<'_> {
        let [scheme_end, authority_end, end] = self.uri_ends.map(|end| end as usize);
        let text = str::from_utf8(&self.buffer[..end]).unwrap_or_default();
        let (origin, rest) = text.split_at_checked(authority_end).unwrap_or_default();
        let (scheme, authority) = origin.split_at_checked(scheme_end).unwrap_or_default();
        UriText {
            scheme,
            authority,
            rest,
            may_have_fragment: true,
        }
    }

    pub(super) fn lines(&self) -> impl Iterator<Item = Line<'_>> {
        lines(&self.buffer[self.uri_ends[2] as usize..])
    }

    /// The three parts of the URI, and the headers. They share one copy of the buffer.
    pub(super) fn copy(&self) -> ([Bytes; 3], Bytes) {
        let [scheme_end, authority_end, end] = self.uri_ends;
        let mut bytes = Bytes::copy_from_slice(&self.buffer);
        let lengths = [scheme_end, authority_end - scheme_end, end - authority_end];
        (lengths.map(|length| bytes.split_to(length as usize)), bytes)
    }
}

/// Returns the length of the head, or `None` if the `buffer` is too short.
fn write(uri: [&str; 3], head: &RequestHead<'_>, buffer: &mut [u8]) -> Option<usize> {
    let (size, mut rest) = (buffer.len(), buffer);
    let mut put = |bytes: &[u8]| {
        rest.split_off_mut(..bytes.len())?.copy_from_slice(bytes);
        Some(())
    };
    uri.iter().try_for_each(|part| put(part.as_bytes()))?;
    for (name, value) in head.headers {
        let name = name.as_str().as_bytes();
        let lengths = [
            name.len() as u32 * 2 + u32::from(value.is_sensitive()),
            value.len() as u32,
        ];
        put(lengths.map(u32::to_ne_bytes).as_flattened())?;
        put(name)?;
        put(value.as_bytes())?;
    }
    Some(size - rest.len())
}

/// Reads the `headers` of a buffer, such as those that [`Fields::copy`] returns.
pub(super) fn lines(mut headers: &[u8]) -> impl Iterator<Item = Line<'_>> + Clone {
    std::iter::from_fn(move || {
        let mut length =
            || Some(u32::from_ne_bytes(headers.split_off(..4)?.try_into().ok()?) as usize);
        let (name, value) = (length()?, length()?);
        Some(Line {
            name: headers.split_off(..name / 2)?,
            value: headers.split_off(..value)?,
            is_sensitive: name % 2 == 1,
        })
    })
}

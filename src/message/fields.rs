//! A request's URI and headers in one buffer.
//!
//! The buffer has the text of the URI, and then each header: two lengths, the name and the value.

use bytes::Bytes;

use super::buffer::{Buffer, INLINE};
use crate::types::{RequestHead, UriText};

/// The lengths of a header, in 32 bits each. The first is doubled, and odd if the value is sensitive.
const PREFIX: usize = 8;

#[derive(Default)]
pub(super) struct Fields {
    buffer: Buffer,
    /// Where the scheme, the authority, the rest of the URI and the headers end.
    ends: [u32; 4],
}

pub(super) struct Line<'a> {
    pub(super) name: &'a [u8],
    pub(super) value: &'a [u8],
    pub(super) is_sensitive: bool,
}

impl Fields {
    /// `None` if the head is longer than 32 bits can count.
    #[inline(always)] // It has one caller, which does little else.
    pub(super) fn save(&mut self, head: &RequestHead<'_>) -> Option<()> {
        let origin_end = head.uri.scheme.len() + head.uri.authority.len();
        let uri_end = origin_end + head.uri.rest.len();
        // Most heads fit, and measuring them would cost a second pass.
        match head.headers.is_empty() && uri_end <= INLINE {
            true => self.buffer = Buffer::Inline([0; INLINE]),
            false => self.buffer = Buffer::usual(),
        }
        let end = write(head, self.buffer.as_mut_slice()).or_else(|| {
            let lines = head.headers.iter();
            let lengths = lines.map(|(name, value)| PREFIX + name.as_str().len() + value.len());
            let length = u32::try_from(uri_end + lengths.sum::<usize>()).ok()?;
            self.buffer = Buffer::new(length as usize);
            write(head, self.buffer.as_mut_slice())
        })?;
        self.ends = [head.uri.scheme.len(), origin_end, uri_end, end].map(|end| end as u32);
        Some(())
    }

    pub(super) fn shrink(&mut self) {
        self.buffer.shrink_to(self.ends[3] as usize);
    }

    pub(super) fn has_authority(&self) -> bool {
        self.ends[0] < self.ends[1]
    }

    pub(super) fn uri(&self) -> UriText<'_> {
        let [scheme_end, authority_end, end, _] = self.ends.map(|end| end as usize);
        let text = str::from_utf8(&self.buffer.as_slice()[..end]).unwrap_or_default();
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
        lines(&self.buffer.as_slice()[self.ends[2] as usize..self.ends[3] as usize])
    }

    /// The three parts of the URI, and the headers. They share one copy of the buffer.
    pub(super) fn copy(&self) -> ([Bytes; 3], Bytes) {
        let [scheme_end, authority_end, end, length] = self.ends;
        let mut bytes = Bytes::copy_from_slice(&self.buffer.as_slice()[..length as usize]);
        let lengths = [scheme_end, authority_end - scheme_end, end - authority_end];
        (lengths.map(|length| bytes.split_to(length as usize)), bytes)
    }
}

/// Returns the length of the head, or `None` if the `buffer` is too short.
fn write(head: &RequestHead<'_>, buffer: &mut [u8]) -> Option<usize> {
    let (size, mut rest) = (buffer.len(), buffer);
    let mut put = |bytes: &[u8]| {
        rest.split_off_mut(..bytes.len())?.copy_from_slice(bytes);
        Some(())
    };
    put(head.uri.scheme.as_bytes())?;
    put(head.uri.authority.as_bytes())?;
    put(head.uri.rest.as_bytes())?;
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

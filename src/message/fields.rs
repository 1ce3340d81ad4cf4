//! A request's URI and headers in one buffer.
//!
//! The buffer is a list of pairs, each after its two lengths: the scheme and nothing, the authority
//! and the rest of the URI, and then each header's name and value.

use std::cell::RefCell;

use crate::body::Scratch;
use crate::types::{RequestHead, UriText};

/// The lengths of a pair. The first is doubled, and odd if the pair is sensitive.
const PREFIX: usize = 2 * size_of::<usize>();

thread_local! {
    /// A head that fits is written here first, which is quicker than measuring it.
    static DRAFT: RefCell<[u8; 2 << 10]> = const { RefCell::new([0; 2 << 10]) };
}

/// The pairs that are still to be read.
#[derive(Clone)]
pub(super) struct Fields<'a>(pub(super) &'a [u8]);

pub(super) struct Pair<'a> {
    pub(super) name: &'a [u8],
    pub(super) value: &'a [u8],
    pub(super) is_sensitive: bool,
}

/// Copies the URI and the headers of `head`.
pub(super) fn save(head: &RequestHead<'_>, may_borrow: bool) -> Scratch {
    DRAFT.with_borrow_mut(|draft| match write(head, draft) {
        Some(size) => Scratch::copy_of(&draft[..size], may_borrow),
        None => save_large(head, may_borrow),
    })
}

#[cold]
fn save_large(head: &RequestHead<'_>, may_borrow: bool) -> Scratch {
    let uri = 2 * PREFIX + head.uri.scheme.len() + head.uri.authority.len() + head.uri.rest.len();
    let headers = head.headers.iter();
    let headers = headers.map(|(name, value)| PREFIX + name.as_str().len() + value.len());
    let size = uri + headers.sum::<usize>();
    Scratch::new(size, may_borrow, |bytes| {
        bytes.resize(size, 0);
        write(head, bytes);
    })
}

/// Returns how much of `buffer` it has filled, or `None` if that is too small.
#[inline(always)]
fn write(head: &RequestHead<'_>, buffer: &mut [u8]) -> Option<usize> {
    let (size, mut rest) = (buffer.len(), buffer);
    rest = put(rest, head.uri.scheme, &[], false)?;
    rest = put(rest, head.uri.authority, head.uri.rest.as_bytes(), false)?;
    for (name, value) in head.headers {
        rest = put(rest, name.as_str(), value.as_bytes(), value.is_sensitive())?;
    }
    Some(size - rest.len())
}

/// Writes a pair, and returns the rest of `buffer`.
#[inline(always)]
fn put<'a>(
    buffer: &'a mut [u8],
    name: &str,
    value: &[u8],
    is_sensitive: bool,
) -> Option<&'a mut [u8]> {
    let lengths = [name.len() * 2 + usize::from(is_sensitive), value.len()];
    let (prefix, rest) = buffer.split_first_chunk_mut::<PREFIX>()?;
    prefix.copy_from_slice(lengths.map(usize::to_ne_bytes).as_flattened());
    append(append(rest, name.as_bytes())?, value)
}

/// Most fields are so short that a call of `memcpy` costs more than the copy.
#[inline(always)]
fn append<'a>(buffer: &'a mut [u8], bytes: &[u8]) -> Option<&'a mut [u8]> {
    let (to, rest) = buffer.split_at_mut_checked(bytes.len())?;
    if bytes.len() > 32 {
        to.copy_from_slice(bytes);
    } else if bytes.len() >= 16 {
        copy_ends::<16>(to, bytes)?;
    } else if bytes.len() >= 8 {
        copy_ends::<8>(to, bytes)?;
    } else if bytes.len() >= 4 {
        copy_ends::<4>(to, bytes)?;
    } else if !bytes.is_empty() {
        to.copy_from_slice(bytes);
    }
    Some(rest)
}

/// Copies between `N` and `2 * N` bytes with two moves, which may overlap.
#[inline(always)]
fn copy_ends<const N: usize>(to: &mut [u8], from: &[u8]) -> Option<()> {
    let (first, last): ([u8; N], [u8; N]) = (*from.first_chunk()?, *from.last_chunk()?);
    *to.first_chunk_mut()? = first;
    *to.last_chunk_mut()? = last;
    Some(())
}

impl<'a> Fields<'a> {
    /// The scheme, the authority and the rest, which come first.
    #[inline]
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

    #[inline]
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

//! A request's headers as bytes. Each has two lengths, the name and the value.

use std::cell::Cell;
use std::mem;

use http::HeaderMap;

/// The lengths of a header, in 32 bits each. The first is doubled, and odd if the value is sensitive.
const PREFIX: usize = 8;
/// Headers of up to this size are written at once, since measuring them would cost a second pass.
const USUAL_SIZE: usize = 512;

thread_local! {
    /// A buffer of that size which a call has left, so that the next one needs no allocation.
    static SPARE: Cell<Option<Box<[u8]>>> = const { Cell::new(None) };
}

pub(super) struct Lines {
    buffer: Box<[u8]>,
    /// How much of it is used.
    length: usize,
}

pub(super) struct Line<'a> {
    pub(super) name: &'a [u8],
    pub(super) value: &'a [u8],
    pub(super) is_sensitive: bool,
}

impl Lines {
    /// `None` if they are longer than 32 bits can count.
    pub(super) fn new(headers: &HeaderMap) -> Option<Self> {
        let spare = SPARE.try_with(Cell::take).ok().flatten();
        let mut buffer = spare.unwrap_or_else(|| Box::new([0; USUAL_SIZE]));
        let length = write(headers, &mut buffer).or_else(|| {
            let lengths =
                (headers.iter()).map(|(name, value)| PREFIX + name.as_str().len() + value.len());
            buffer = vec![0; u32::try_from(lengths.sum::<usize>()).ok()? as usize].into();
            write(headers, &mut buffer)
        })?;
        Some(Self { buffer, length })
    }

    pub(super) fn as_bytes(&self) -> &[u8] {
        &self.buffer[..self.length]
    }

    /// Gives back the room that is not used.
    pub(super) fn shrink(&mut self) {
        if self.length < self.buffer.len() {
            let (buffer, length) = (self.as_bytes().into(), self.length);
            *self = Self { buffer, length };
        }
    }
}

impl Drop for Lines {
    fn drop(&mut self) {
        if self.buffer.len() == USUAL_SIZE {
            let _ = SPARE.try_with(|spare| spare.set(Some(mem::take(&mut self.buffer))));
        }
    }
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

/// Reads the bytes of some [`Lines`].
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

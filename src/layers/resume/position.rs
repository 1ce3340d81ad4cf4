//! How far a download has come, and which bytes of the current response belong to it.

use bytes::{Buf, Bytes};

use crate::classify::Part;

/// How many of the last bytes are kept, to compare them with an answer that repeats them.
const TAIL: usize = 256;

/// `received` never passes the end of `part`, and that never passes `length`.
#[derive(Default)]
pub(super) struct Position {
    pub(super) length: Option<u64>,
    pub(super) received: u64,
    /// What is still to come of the current response.
    part: Part,
    tail: Vec<u8>,
}

impl Position {
    /// Starts on a response that holds this `part` of a download of this `length`.
    pub(super) fn begin_part(&mut self, part: Part, length: Option<u64>) {
        (self.part, self.length) = (part, length);
    }

    /// The bytes of `data` that are new, or why the response must not be trusted.
    pub(super) fn advance(&mut self, mut data: Bytes) -> Result<Bytes, &'static str> {
        let skipped = self.part.skip.min(data.len() as u64) as usize;
        self.part.skip -= skipped as u64;
        // Both are compared from their ends, which lie `skip` bytes apart.
        let later = usize::try_from(self.part.skip).unwrap_or(usize::MAX);
        let known = self.tail.iter().rev().skip(later);
        if known
            .zip(data[..skipped].iter().rev())
            .any(|(old, new)| old != new)
        {
            return Err("the object has changed, although the server says that it is the same");
        }
        data.advance(skipped);

        let room = self.part.end.map_or(u64::MAX, |end| end - self.received);
        if data.len() as u64 > room {
            if !self.part.has_surplus {
                return Err("the server sent more bytes than it stated");
            }
            data.truncate(room as usize);
        }
        self.received += data.len() as u64;
        self.tail
            .extend_from_slice(&data[data.len().saturating_sub(TAIL)..]);
        self.tail.drain(..self.tail.len().saturating_sub(TAIL));
        Ok(data)
    }

    /// How many bytes an answer can repeat and have them checked.
    pub(super) fn checkable(&self) -> u64 {
        self.tail.len() as u64
    }

    /// Whether the current response has given all that it said it would.
    pub(super) fn is_part_whole(&self) -> bool {
        self.part.skip == 0 && self.part.end == Some(self.received)
    }

    /// Whether the download is whole if the current response ends cleanly here.
    pub(super) fn may_end(&self) -> bool {
        self.part.skip == 0 && self.length.is_none_or(|length| length == self.received)
    }

    /// Whether the download is whole, whatever the current response does next.
    pub(super) fn is_whole(&self) -> bool {
        self.length.is_some() && self.may_end()
    }

    /// Whether the download is whole, and the current response goes on with other bytes.
    pub(super) fn is_at_surplus(&self) -> bool {
        self.part.has_surplus && self.is_whole()
    }
}

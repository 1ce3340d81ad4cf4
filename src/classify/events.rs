//! Server-sent events, as section 9.2.6 of the HTML standard reads them.
//!
//! The parsers on crates.io return decoded events. Resuming passes the server's own bytes on, so it
//! needs to know where each event ends, and whether it has an id of its own.

use std::iter;
use std::time::Duration;

pub(crate) const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Finds the places where a stream can be cut without cutting an event. It keeps no bytes.
#[derive(Default)]
pub(crate) struct Boundaries {
    /// The first byte of the current line, if it has one yet.
    line: Option<u8>,
    /// Whether a field has come since the last boundary.
    has_field: bool,
    is_after_cr: bool,
}

/// The lines between two boundaries: an event, some fields without data, or a comment.
#[derive(Clone, Copy)]
pub(crate) struct Block<'a>(pub(crate) &'a [u8]);

impl Boundaries {
    /// Reads `bytes` up to the next boundary and returns how many those are, or else reads them all.
    pub(crate) fn next(&mut self, bytes: &[u8]) -> Option<usize> {
        Some(bytes.iter().position(|byte| self.ends_with(*byte))? + 1)
    }

    fn ends_with(&mut self, byte: u8) -> bool {
        let ends_crlf = self.is_after_cr && byte == b'\n';
        self.is_after_cr = byte == b'\r';
        if !matches!(byte, b'\r' | b'\n') {
            self.line.get_or_insert(byte);
            return false;
        }
        match self.line.take() {
            None if ends_crlf => {}
            None => self.has_field = false,
            Some(first) => self.has_field |= first != b':',
        }
        !self.has_field
    }
}

impl<'a> Block<'a> {
    /// The whole blocks at the `start` of a stream.
    pub(crate) fn all(start: &'a [u8]) -> impl Iterator<Item = Self> {
        let mut rest = start.strip_prefix(BYTE_ORDER_MARK).unwrap_or(start);
        let mut boundaries = Boundaries::default();
        iter::from_fn(move || rest.split_off(..boundaries.next(rest)?).map(Self))
    }

    /// Whether a client would pass it to its application.
    pub(crate) fn is_event(self) -> bool {
        self.values(b"data").next().is_some()
    }

    pub(crate) fn name(self) -> Option<&'a [u8]> {
        self.values(b"event").last()
    }

    pub(crate) fn data(self) -> Vec<u8> {
        self.values(b"data").collect::<Vec<_>>().join(&b'\n')
    }

    pub(crate) fn id(self) -> Option<&'a [u8]> {
        self.values(b"id").filter(|id| !id.contains(&0)).last()
    }

    /// How long the server wants a client to wait before it connects again.
    pub(crate) fn retry(self) -> Option<Duration> {
        let is_number = |value: &&[u8]| !value.is_empty() && value.iter().all(u8::is_ascii_digit);
        let digits = self.values(b"retry").filter(is_number).last()?;
        // Digits fail to parse only if they are too many.
        let millis = str::from_utf8(digits).ok()?.parse().unwrap_or(u64::MAX);
        Some(Duration::from_millis(millis))
    }

    /// The value of each whole line with this field `name`.
    fn values(self, name: &'static [u8]) -> impl Iterator<Item = &'a [u8]> {
        let mut lines = self.0.split(|byte| matches!(byte, b'\r' | b'\n'));
        lines.next_back();
        lines.filter_map(move |line| match line.strip_prefix(name)? {
            [b':', b' ', value @ ..] | [b':', value @ ..] | value @ [] => Some(value),
            _ => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_is_cut_only_between_events() {
        for (stream, whole) in [
            ("data: 1\n", ""),
            ("data: 1\r\n", ""),
            ("data: 1\n: note\n", ""),
            (": note\ndata: 1\n", ": note\n"),
            ("data: 1\n\nda", "data: 1\n\n"),
            ("data: 1\r\rda", "data: 1\r\r"),
            ("data: 1\r\n\r\nda", "data: 1\r\n\r\n"),
            ("data: 1\n\r", "data: 1\n\r"),
        ] {
            let blocks: Vec<_> = Block::all(stream.as_bytes()).map(|it| it.0).collect();
            assert_eq!(blocks.concat(), whole.as_bytes(), "{stream:?}");
        }
    }

    #[test]
    fn fields_are_read_as_the_standard_says() {
        let block =
            Block(b"id: 1\nid:2\nid: \0\nidle: 3\ndata\rdata:  b\r\nretry: 5\nretry: 1s\n\n");
        assert_eq!(block.id(), Some(&b"2"[..]));
        assert_eq!(block.data(), b"\n b");
        assert_eq!(block.retry(), Some(Duration::from_millis(5)));
        assert_eq!(Block(b"retry: 50").retry(), None);
        assert!(!Block(b"retry: 5\nevent: x\n\n").is_event());
    }
}

//! Resuming by a byte range, from the same version of the object.

use http::header::CONTENT_LENGTH;
use http::{HeaderMap, StatusCode};
use http_body::{Frame, SizeHint};

use super::cursor::{Cursor, Headers, Polled, Read, Stop};
use super::position::Position;
use crate::body::cut_short;
use crate::classify::{ObjectVersion, Part, content_length};

/// This much progress renews the attempts.
const RENEWAL_BYTES: u64 = 64 << 10;
/// A server may answer with less than was asked for this often, and once more for each of these
/// many bytes that it sends. Further short answers count as failures.
const FREE_SHORT_PARTS: u64 = 8;
const BYTES_PER_SHORT_PART: u64 = 1 << 10;

pub(super) const NOT_RESUMABLE: &str = "only a GET whose response has a strong validator can be \
    resumed, and only with a length or `Accept-Encoding: identity`";

pub(super) struct RangeCursor {
    position: Position,
    /// Absent if the response does not identify its version.
    version: Option<ObjectVersion>,
    /// Whether the client may have decompressed a body, leaving no sign but a missing length.
    may_decode: bool,
    /// Whether the first response had no length.
    is_chunked: bool,
    /// How many bytes had been received when the attempts were last renewed, and the short answers since then.
    renewed_at: u64,
    short_parts: u64,
}

impl RangeCursor {
    /// Starts on the first response.
    pub(super) fn new(
        status: StatusCode,
        headers: &HeaderMap,
        wants_identity: bool,
        may_decode: bool,
    ) -> Self {
        let has_body = status.as_u16() >= 200 && !matches!(status.as_u16(), 204 | 304);
        let length = content_length(headers).filter(|_| has_body);
        let whole = Part {
            end: length,
            ..Part::default()
        };
        let mut position = Position::default();
        position.begin_part(whole, length);
        Self {
            position,
            version: ObjectVersion::of(status, headers, wants_identity),
            may_decode,
            is_chunked: length.is_none(),
            renewed_at: 0,
            short_parts: 0,
        }
    }

    /// How many bytes the next answer must repeat.
    ///
    /// A client may have decompressed a chunked response, leaving no sign. The repeated bytes then
    /// show whether its offsets are the server's.
    fn overlap(&self) -> u64 {
        if self.may_decode && self.is_chunked {
            self.position.checkable()
        } else {
            0
        }
    }

    fn stop_short(&mut self) -> Stop {
        let earned = (self.position.received - self.renewed_at) / BYTES_PER_SHORT_PART;
        self.short_parts += 1;
        Stop::Short {
            is_failure: self.short_parts > FREE_SHORT_PARTS + earned,
        }
    }
}

impl Cursor for RangeCursor {
    fn received(&self) -> u64 {
        self.position.received
    }

    fn size_hint(&self, first: SizeHint) -> SizeHint {
        self.position.length.map_or(first, SizeHint::with_exact)
    }

    fn is_finite(&self) -> bool {
        self.position.length.is_some() || self.version.is_some()
    }

    fn may_end(&self) -> bool {
        self.position.may_end()
    }

    fn pending(&mut self) -> Option<Read> {
        self.position.is_at_surplus().then_some(Read::End)
    }

    fn read(&mut self, polled: Polled) -> Option<Read> {
        let position = &mut self.position;
        Some(match polled.map(|polled| polled.map(Frame::into_data)) {
            Some(Ok(Ok(data))) => match position.advance(data) {
                Ok(data) if data.is_empty() => return None,
                Ok(data) => Read::Frame(Frame::data(data)),
                Err(reason) => Read::Stop(Stop::Wrong(reason)),
            },
            Some(Ok(Err(trailers))) if position.may_end() => Read::Frame(trailers),
            None if position.may_end() => Read::End,
            _ if position.is_whole() => Read::End,
            _ if position.is_part_whole() => Read::Stop(self.stop_short()),
            Some(Err(error)) => Read::Stop(Stop::Broke(error)),
            _ => Read::Stop(Stop::Broke(cut_short())),
        })
    }

    fn take_renewal(&mut self) -> bool {
        let is_renewed = self.position.received - self.renewed_at >= RENEWAL_BYTES;
        if is_renewed {
            (self.renewed_at, self.short_parts) = (self.position.received, 0);
        }
        is_renewed
    }

    fn headers(&self) -> Result<Headers, &'static str> {
        let from = self.position.received - self.overlap();
        let headers = self.version.as_ref().and_then(|it| it.range_headers(from));
        headers.map(Vec::from).ok_or(NOT_RESUMABLE)
    }

    fn expects(&self, status: StatusCode) -> bool {
        matches!(status, StatusCode::OK | StatusCode::PARTIAL_CONTENT)
    }

    fn accept(&mut self, status: StatusCode, headers: &HeaderMap) -> Result<(), &'static str> {
        if self.may_decode && !headers.contains_key(CONTENT_LENGTH) {
            return Err("the rest has no length, so the client may have decompressed it");
        }
        let overlap = self.overlap();
        let version = self.version.as_mut().ok_or(NOT_RESUMABLE)?;
        let part = version.accept(self.position.received, status, headers)?;
        if part.skip < overlap {
            return Err("the server sent another range than was asked for");
        }
        self.position.begin_part(part, version.length());
        Ok(())
    }
}

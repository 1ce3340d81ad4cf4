//! What differs between resuming by a byte range and by an event's id.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use http_body::{Frame, SizeHint};
use tower::BoxError;

/// What a response body has given: a frame, an error or its end.
pub(super) type Polled = Option<Result<Frame<Bytes>, BoxError>>;
pub(super) type Headers = Vec<(HeaderName, HeaderValue)>;

/// How far a download has come, and how to ask for what follows. An error says why it cannot go on.
pub(super) trait Cursor: Send {
    /// How many bytes the caller has been given.
    fn received(&self) -> u64;

    /// The size of the whole download, where the first response's own is `first`.
    fn size_hint(&self, first: SizeHint) -> SizeHint;

    /// Whether the body is known to end, so that silence is a stall.
    fn is_finite(&self) -> bool {
        false
    }

    /// Whether the download is whole if the current response ends cleanly here.
    fn may_end(&self) -> bool;

    /// What the next read gives, if that does not depend on the response.
    fn pending(&mut self) -> Option<Read>;

    /// What the caller gets of the current response. `None` if that is nothing so far.
    fn read(&mut self, polled: Polled) -> Option<Read>;

    /// Whether it has come far enough since it last said so for the attempts to be renewed.
    fn take_renewal(&mut self) -> bool;

    /// How long the server wants the next request to wait.
    fn wait(&self) -> Option<Duration> {
        None
    }

    /// The headers that ask for the rest.
    fn headers(&self) -> Result<Headers, &'static str>;

    /// Goes on with a response to those headers.
    fn accept(&mut self, status: StatusCode, headers: &HeaderMap) -> Result<(), &'static str>;

    /// Whether a response with this status may be the rest.
    fn expects(&self, status: StatusCode) -> bool;
}

pub(super) enum Read {
    Frame(Frame<Bytes>),
    End,
    Stop(Stop),
}

/// Why a response has no more to give.
pub(super) enum Stop {
    /// It was whole, but held less than the rest. That `is_failure` if it happens too often.
    Short {
        is_failure: bool,
    },
    Broke(BoxError),
    /// It must not be trusted, for this reason.
    Wrong(&'static str),
}

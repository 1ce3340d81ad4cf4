//! What the observer sees.

use std::fmt;
use std::time::Duration;

use http::{HeaderValue, Method};

use super::{AttemptRecord, Report, RequestLabels};

/// One step of one call, as given to [`Policy::observer`](crate::Policy::observer).
pub struct Event<'a> {
    pub(crate) kind: EventKind<'a>,
    pub(crate) labels: &'a RequestLabels,
    pub(crate) key: Option<&'a HeaderValue>,
}

impl<'a> Event<'a> {
    /// What happened.
    pub fn kind(&self) -> EventKind<'a> {
        self.kind
    }

    /// The request's method. `None` under [`Policy::run`](crate::Policy::run).
    pub fn method(&self) -> Option<&'a Method> {
        self.labels.method()
    }

    /// The host and port in the request's URI, or an empty string.
    pub fn authority(&self) -> &'a str {
        self.labels.authority()
    }

    /// The request's path, cut so that it fits in 96 bytes together with the authority.
    pub fn path(&self) -> &'a str {
        self.labels.path()
    }

    /// The request's idempotency key. A generated key can be saved here before it is first sent.
    pub fn idempotency_key(&self) -> Option<&'a HeaderValue> {
        self.key
    }
}

impl fmt::Debug for Event<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event")
            .field("kind", &self.kind)
            .field("method", &self.method())
            .field("authority", &self.authority())
            .field("path", &self.path())
            .finish_non_exhaustive()
    }
}

/// The steps of a call. One that its caller drops has no last event.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum EventKind<'a> {
    /// The attempt of this number is about to be sent.
    AttemptStarted(u32),
    /// An attempt succeeded, failed or was cancelled.
    AttemptEnded(&'a AttemptRecord),
    /// The call sleeps this long before its next attempt.
    Waiting(Duration),
    /// The call is over. A success at the first attempt has this event too.
    Finished(&'a Report),
}

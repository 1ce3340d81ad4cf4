//! The request as the caller gave it, and the means to send it again.

use http::HeaderValue;
use tokio::time::Instant;

use super::Course;
use super::snapshot::Snapshot;
use crate::body::{Cursor, Spare};
use crate::classify::{Gate, Safety};
use crate::extension::Attempt;
use crate::message::Outgoing;
use crate::policy::{Key, Policy};

/// Every later attempt is built from this, so that the layers beneath sign and trace it afresh.
pub(crate) struct Original<B> {
    head: Snapshot,
    body: Option<Spare<B>>,
}

pub(super) struct Sender<S, Req, B> {
    pub(super) service: S,
    original: Option<Original<B>>,
    /// A first attempt that waits out a shared pause.
    held: Option<Box<(Req, Option<Cursor>)>>,
}

/// Asks the gate, and keeps the original of a request that might be sent again.
#[inline]
pub(super) fn prepare<Req: Outgoing>(
    mut request: Req,
    policy: &Policy,
    own_key: Key,
    now: Instant,
) -> (Course, Req, Option<Cursor>, Option<Original<Req::Body>>) {
    let mut head = request.head();
    let mut course = Course::of_request(&head, policy, own_key, now);
    if course.safety == Safety::Unknown && course.settings().gate.generate_keys {
        if course.settings().gate.generate_key(request.headers_mut()) {
            course.safety = Safety::Repeatable;
        }
        head = request.head();
    }

    let settings = course.settings();
    let snapshot = course.may_resend().then(|| Snapshot::new(&head));
    // Cloning a header value may allocate, so the key is left in the snapshot until it is needed.
    let is_needed = snapshot.is_none() || settings.observer.is_some();
    let key = if is_needed { settings.gate.key(head.headers).cloned() } else { None };

    let (mut cursor, mut body) = (None, None);
    let request = request.map_body(|source| {
        let first;
        (first, cursor, body) = source.start(snapshot.as_ref().map(|_| settings));
        first
    });
    course.journal.key = key;
    (course, request, cursor, snapshot.map(|head| Original { head, body }))
}

impl<B> Original<B> {
    /// Keeps the original, unless that would mean recording a stream.
    pub(crate) fn of<Req: Outgoing<Body = B>>(mut request: Req) -> (Req, Self) {
        let (head, mut body) = (Snapshot::new(&request.head()), None);
        let request = request.map_body(|source| {
            let first;
            (first, body) = source.unwatched(true);
            first
        });
        (request, Self { head, body })
    }

    pub(crate) fn is_replayable(&self) -> bool {
        self.body.as_ref().is_some_and(Spare::is_replayable)
    }

    pub(crate) fn request<Req: Outgoing<Body = B>>(
        &self,
        attempt: Option<Attempt>,
    ) -> Option<(Req, Option<Cursor>)> {
        let (body, cursor) = self.body.as_ref()?.body()?;
        Some((self.head.request(body, attempt)?, cursor))
    }

    pub(super) fn key(&self, gate: &Gate) -> Option<HeaderValue> {
        self.head.key(gate)
    }
}

impl<S, Req: Outgoing<Body = B>, B> Sender<S, Req, B> {
    pub(super) fn new(service: S, original: Original<B>) -> Self {
        Self { service, original: Some(original), held: None }
    }

    pub(super) fn holding(
        service: S,
        original: Option<Original<B>>,
        first: Req,
        cursor: Option<Cursor>,
    ) -> Self {
        Self { service, original, held: Some(Box::new((first, cursor))) }
    }

    pub(super) fn original(&self) -> Option<&Original<B>> {
        self.original.as_ref()
    }

    pub(super) fn request(&mut self, number: u32) -> Option<(Req, Option<Cursor>)> {
        match self.held.take() {
            Some(first) => Some(*first),
            None => self.original.as_ref()?.request((number > 1).then_some(Attempt(number))),
        }
    }
}

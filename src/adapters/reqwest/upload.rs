//! Brings a [`ReplayBody`] to the retry layer through reqwest-middleware.
//!
//! reqwest's body cannot be unwrapped. So it wraps a slot, and an extension leads the layer to that
//! slot. Without the layer, the body is simply read from there.

use std::mem;
use std::pin::Pin;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use http::Extensions;
use http_body::{Body, SizeHint};
use tower::BoxError;

use super::reqwest::{self, Request};
use super::reqwest_middleware::RequestBuilder;
use crate::body::{Polled, ReplayBody};
use crate::call::Failure;
use crate::sync::lock;
use crate::types::Error;

/// Takes the body's place in the slot, to show whether the request still gives its bytes unchanged.
static MARK: &[u8] = b"replayed";

/// Sets a body on a request of reqwest-middleware that the retry layer can reopen.
pub trait ReplayBodyExt: sealed::Sealed {
    /// Sets a body that each attempt reads afresh, such as [`ReplayBody::file`].
    ///
    /// If a middleware before the retry layer transforms its bytes, the call fails unsent.
    #[must_use]
    fn replay_body(self, body: ReplayBody) -> Self;
}

mod sealed {
    pub trait Sealed {}
}

struct Slot(Arc<Mutex<ReplayBody>>);

/// Weak, so that it leads nowhere once the request has been given another body.
#[derive(Clone)]
struct SlotLink(Weak<Mutex<ReplayBody>>);

impl sealed::Sealed for RequestBuilder {}

impl ReplayBodyExt for RequestBuilder {
    fn replay_body(self, body: ReplayBody) -> Self {
        let (link, body) = in_slot(body);
        self.with_extension(link).body(body)
    }
}

/// Does what [`ReplayBodyExt`] does, to a request that has been built.
pub(super) fn set_replay_body(
    request: &mut Request,
    extensions: &mut Extensions,
    body: ReplayBody,
) {
    let (link, body) = in_slot(body);
    extensions.insert(link);
    *request.body_mut() = Some(body);
}

fn in_slot(body: ReplayBody) -> (SlotLink, reqwest::Body) {
    let slot = Arc::new(Mutex::new(body));
    (
        SlotLink(Arc::downgrade(&slot)),
        reqwest::Body::wrap(Slot(slot)),
    )
}

/// The body that [`ReplayBodyExt`] has set, if the request still has it.
pub(super) fn take_replay_body(
    request: &mut Request,
    extensions: &mut Extensions,
) -> Result<Option<ReplayBody>, Error> {
    let slot = extensions
        .remove()
        .and_then(|SlotLink(slot)| slot.upgrade());
    let (Some(slot), Some(wrapped)) = (slot, request.body_mut()) else {
        return Ok(None);
    };
    let body = mem::replace(&mut *lock(&slot), MARK.into());
    let mut read = || Pin::new(&mut *wrapped).poll_frame(&mut Context::from_waker(Waker::noop()));
    match (read(), read()) {
        (Poll::Ready(Some(Ok(frame))), Poll::Ready(None))
            if frame.data_ref().is_some_and(|data| data == MARK) =>
        {
            Ok(Some(body))
        }
        _ => {
            let reason = "a middleware before the retry layer changes the body from `replay_body`";
            Err(Failure::new(reason).with_remark(reason).before_call())
        }
    }
}

impl Body for Slot {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        Pin::new(&mut *lock(&self.0)).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        lock(&self.0).is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        lock(&self.0).size_hint()
    }
}

//! A response body made of as many responses as it takes.

use std::mem;
use std::pin::Pin;
use std::sync::Mutex;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, SizeHint};

use super::cursor::{Read, Stop};
use super::download::Download;
use crate::body::{DynBody, Polled, StallTimeout, consume};
use crate::sync::lock;
use crate::types::Error;

/// The body of a response from [`Resume`](crate::Resume). It buffers nothing but the start of an event.
pub struct ResumedBody {
    // Only for `Sync`, which reqwest asks of a body.
    state: Mutex<State>,
    hint: SizeHint,
}

type Resuming = Pin<Box<dyn Future<Output = Result<Reading, Error>> + Send>>;

#[derive(Default)]
enum State {
    Reading(Reading),
    Resuming(Resuming),
    #[default]
    Ended,
    /// It has given its error. It gives nothing more, but does not claim to be complete.
    Failed,
}

struct Reading {
    source: DynBody,
    download: Box<Download>,
}

impl ResumedBody {
    pub(super) fn new(source: DynBody, download: Box<Download>) -> Self {
        let hint = download.cursor.size_hint(source.size_hint());
        Self {
            state: Mutex::new(State::Reading(Reading::new(source, download))),
            hint,
        }
    }
}

impl State {
    fn poll(&mut self, cx: &mut Context<'_>) -> Polled<Bytes, Error> {
        let error = loop {
            match self {
                Self::Reading(reading) => match ready!(reading.poll(cx)) {
                    Read::Frame(frame) => return Poll::Ready(Some(Ok(frame))),
                    Read::End => *self = Self::Ended,
                    Read::Stop(stop) => self.resume(stop),
                },
                Self::Resuming(resuming) => match ready!(resuming.as_mut().poll(cx)) {
                    Ok(reading) => *self = Self::Reading(reading),
                    Err(error) => break error,
                },
                Self::Ended | Self::Failed => return Poll::Ready(None),
            }
        };
        *self = Self::Failed;
        Poll::Ready(Some(Err(error)))
    }

    fn resume(&mut self, stop: Stop) {
        if let Self::Reading(Reading { mut download, .. }) = mem::take(self) {
            *self = Self::Resuming(Box::pin(async move {
                let source = download.resume(stop).await?;
                Ok(Reading::new(source, download))
            }));
        }
    }
}

impl Reading {
    fn new(source: DynBody, download: Box<Download>) -> Self {
        let source = Box::pin(StallTimeout::new(source, download.stall_timeout));
        Self { source, download }
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Read> {
        if let Some(read) = self.download.cursor.pending() {
            return Poll::Ready(read);
        }
        let polled = ready!(self.source.as_mut().poll_frame(cx));
        let read = self.download.cursor.read(polled);
        if read.is_none() {
            // Skipping may take long, so other tasks get their turn.
            cx.waker().wake_by_ref();
        }
        read.map_or(Poll::Pending, Poll::Ready)
    }
}

impl Body for ResumedBody {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled<Bytes, Error> {
        let polled = lock(&self.state).poll(cx);
        consume(&mut self.hint, &polled);
        polled
    }

    fn is_end_stream(&self) -> bool {
        match &*lock(&self.state) {
            State::Reading(it) => it.download.cursor.may_end() && it.source.is_end_stream(),
            state => matches!(state, State::Ended),
        }
    }

    fn size_hint(&self) -> SizeHint {
        self.hint
    }
}

/// An empty body.
impl Default for ResumedBody {
    fn default() -> Self {
        Self {
            state: Mutex::default(),
            hint: SizeHint::with_exact(0),
        }
    }
}

opaque_debug!(ResumedBody);

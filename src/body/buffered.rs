//! A response body that the retry layer fills before the caller reads it.

use std::mem;
use std::pin::Pin;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll};

use bytes::Bytes;
use http::Extensions;
use http_body::{Body, Frame, SizeHint};
use http_body_util::Empty;
use tower::BoxError;

use super::{DynBody, box_body, consume, cut_short};
use crate::body::Polled;
use crate::classify::Stream;
use crate::sync::lock;

/// A source that is always ready must not keep the timers, or other tasks, from running.
const FRAMES_PER_POLL: usize = 64;
/// Each frame starts the search for the first event anew, so it ends after this many bytes.
const MAX_FIRST_EVENT: usize = 16 << 10;

/// The body of a response from [`BufferResponse`](crate::BufferResponse): what was buffered, and
/// then whatever is left.
pub struct BufferedBody(Arc<Mutex<Buffer>>);

struct Buffer {
    data: Vec<u8>,
    /// `data`, once nothing more is added.
    frozen: Bytes,
    /// What ended the filling: trailers, a frame that did not fit, or an error.
    next: Option<Result<Frame<Bytes>, BoxError>>,
    source: Option<DynBody>,
    hint: SizeHint,
    is_filled: bool,
}

/// The response extension that leads to the buffer. Weak, so that it holds no connection open.
#[derive(Clone)]
pub(crate) struct Handle {
    buffer: Weak<Mutex<Buffer>>,
    /// `None` if the body is buffered only for a policy that cannot do without it.
    extent: Option<Extent>,
    limit: usize,
}

/// The request extension of a buffer that has no retry layer around it, so that one inside it can warn.
#[derive(Clone, Copy)]
pub(crate) struct OuterBuffer;

/// The retry layer's access to a buffer.
pub(crate) struct BufferFiller {
    buffer: Arc<Mutex<Buffer>>,
    extent: Extent,
    limit: usize,
}

/// How much of a body is buffered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Extent {
    Whole,
    FirstEvent(Stream),
}

pub(crate) enum Filled {
    Whole(Bytes),
    /// The first event of a stream, and whatever came with it.
    Start(Bytes),
    AboveLimit,
    /// What arrived before the error.
    Broken(Bytes),
}

impl BufferedBody {
    pub(crate) fn new(source: DynBody) -> Self {
        Self(Arc::new(Mutex::new(Buffer {
            data: Vec::new(),
            frozen: Bytes::new(),
            next: None,
            hint: source.size_hint(),
            source: Some(source),
            is_filled: false,
        })))
    }

    /// The handle that lets the retry layer wait for this `extent` of the body, unless that is known
    /// to be above the limit. A body that `may_be_needed` always has one.
    pub(crate) fn handle(
        &self,
        extent: Option<Extent>,
        limit: usize,
        may_be_needed: bool,
    ) -> Option<Handle> {
        let fits = |extent: &Extent| {
            *extent != Extent::Whole || lock(&self.0).hint.lower() <= limit as u64
        };
        let extent = extent.filter(fits);
        (extent.is_some() || may_be_needed).then(|| Handle {
            buffer: Arc::downgrade(&self.0),
            extent,
            limit,
        })
    }
}

impl BufferFiller {
    /// The buffer of a response, if the attempt waits for it. A body that `is_needed` is awaited whole.
    pub(crate) fn of(extensions: &Extensions, is_needed: bool) -> Option<Self> {
        let handle: &Handle = extensions.get()?;
        Some(Self {
            buffer: handle.buffer.upgrade()?,
            extent: is_needed.then_some(Extent::Whole).or(handle.extent)?,
            limit: handle.limit,
        })
    }

    /// Lets a wait for the first event last until an LLM's first content.
    pub(crate) fn until_content(mut self) -> Self {
        if self.extent == Extent::FirstEvent(Stream::Events) {
            self.extent = Extent::FirstEvent(Stream::Completion);
        }
        self
    }

    pub(crate) fn poll_fill(&self, cx: &mut Context<'_>) -> Poll<()> {
        let mut buffer = lock(&self.buffer);
        for _ in 0..FRAMES_PER_POLL {
            let is_filled = buffer.is_filled;
            let Some(source) = buffer.source.as_mut().filter(|_| !is_filled) else {
                return Poll::Ready(());
            };
            match std::task::ready!(source.as_mut().poll_frame(cx)) {
                Some(Ok(frame)) => buffer.add(frame, self.extent, self.limit),
                Some(Err(error)) => buffer.end(Some(Err(error))),
                None => buffer.end(None),
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// Stops waiting, and ends the body in `error`.
    pub(crate) fn cut(&self, error: BoxError) {
        lock(&self.buffer).end(Some(Err(error)));
    }

    pub(crate) fn filled(&self) -> Filled {
        let buffer = lock(&self.buffer);
        match (&buffer.next, &buffer.source) {
            (Some(Err(_)), _) => Filled::Broken(buffer.frozen.clone()),
            (_, None) => Filled::Whole(buffer.frozen.clone()),
            (None, Some(_)) => Filled::Start(buffer.frozen.clone()),
            (Some(Ok(_)), Some(_)) => Filled::AboveLimit,
        }
    }

    /// All that has arrived of a body that is above the limit.
    pub(crate) fn start(&self) -> Vec<u8> {
        let buffer = lock(&self.buffer);
        let next = buffer.next.iter().flatten().find_map(Frame::data_ref);
        [&buffer.frozen[..], next.map_or(&[], |data| data)].concat()
    }

    /// Whether `start` is that of a stream whose first event was awaited, and is an error.
    pub(crate) fn opens_with_error(&self, start: &[u8]) -> bool {
        matches!(self.extent, Extent::FirstEvent(stream) if stream.opens_with_error(start))
    }

    /// Takes the error of a broken body, whose response must then be dropped.
    pub(crate) fn take_error(&self) -> BoxError {
        let next = lock(&self.buffer).next.take();
        next.and_then(Result::err).unwrap_or_else(cut_short)
    }
}

impl Buffer {
    fn add(&mut self, frame: Frame<Bytes>, extent: Extent, limit: usize) {
        let Some(data) = frame.data_ref() else {
            return self.end(Some(Ok(frame)));
        };
        let needed = self.data.len().saturating_add(data.len());
        if needed > limit || !self.make_room(needed, limit) {
            return self.freeze(Some(Ok(frame)));
        }
        self.data.extend_from_slice(data);
        if let Extent::FirstEvent(stream) = extent
            && (self.data.len() >= MAX_FIRST_EVENT || stream.first_event(&self.data).is_some())
        {
            self.freeze(None);
        }
    }

    /// Doubles, but never past the limit or the stated length.
    fn make_room(&mut self, needed: usize, limit: usize) -> bool {
        let stated = self
            .hint
            .upper()
            .and_then(|upper| usize::try_from(upper).ok());
        let most = stated.unwrap_or(limit).min(limit);
        let wanted = self.data.capacity().saturating_mul(2).min(most).max(needed);
        let more = wanted - self.data.len();
        needed <= self.data.capacity() || self.data.try_reserve_exact(more).is_ok()
    }

    fn end(&mut self, last: Option<Result<Frame<Bytes>, BoxError>>) {
        // An HTTP/2 stream can end cleanly before its stated length.
        let is_short =
            (self.data.len() as u64) < self.hint.lower() && !matches!(last, Some(Err(_)));
        self.source = None;
        self.freeze(is_short.then(|| Err(cut_short())).or(last));
    }

    fn freeze(&mut self, next: Option<Result<Frame<Bytes>, BoxError>>) {
        self.frozen = mem::take(&mut self.data).into();
        self.next = next;
        self.is_filled = true;
    }
}

impl Body for BufferedBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let mut buffer = lock(&self.0);
        if !buffer.is_filled {
            buffer.freeze(None);
        }
        let polled = if !buffer.frozen.is_empty() {
            Poll::Ready(Some(Ok(Frame::data(mem::take(&mut buffer.frozen)))))
        } else if let Some(next) = buffer.next.take() {
            Poll::Ready(Some(next))
        } else {
            buffer
                .source
                .as_mut()
                .map_or(Poll::Ready(None), |source| source.as_mut().poll_frame(cx))
        };
        // Some sources repeat their error for ever.
        if let Poll::Ready(Some(Err(_))) = polled {
            buffer.source = None;
        }
        consume(&mut buffer.hint, &polled);
        polled
    }

    fn is_end_stream(&self) -> bool {
        let buffer = lock(&self.0);
        let is_drained = buffer.frozen.is_empty() && buffer.next.is_none();
        is_drained && buffer.source.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        lock(&self.0).hint
    }
}

/// An empty body.
impl Default for BufferedBody {
    fn default() -> Self {
        Self::new(box_body(Empty::<Bytes>::new()))
    }
}

opaque_debug!(BufferedBody);

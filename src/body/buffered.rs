//! A response body that the retry layer fills before the caller reads it.

use std::mem;
use std::pin::Pin;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::Extensions;
use http_body::{Body, Frame, SizeHint};
use http_body_util::Empty;
use tower::BoxError;

use super::{DynBody, box_body, consume, cut_short};
use crate::body::Polled;
use crate::classify::Stream;
use crate::rt::{Instant, Timer, after};
use crate::sync::lock;

/// A source that is always ready must not keep the timers, or other tasks, from running.
const FRAMES_PER_POLL: usize = 64;
/// Each frame starts the search for the first event anew, so it ends after this many bytes.
const MAX_FIRST_EVENT: usize = 16 << 10;

/// How long a body is awaited that may never end, or that is of little use.
const PATIENCE: Duration = Duration::from_secs(1);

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
    /// Whether the wait for the rest was given up.
    is_partial: bool,
}

/// The response extension that leads to the buffer.
#[derive(Clone)]
pub(crate) struct Handle {
    buffer: Link,
    /// `None` if the body is buffered only for a policy that cannot do without it.
    extent: Option<Extent>,
    limit: usize,
    /// Whether the user has not asked for it. It must then cost no call that would succeed without it.
    pub(crate) is_automatic: bool,
}

#[derive(Clone)]
enum Link {
    /// Weak, so that it holds no connection open.
    Shared(Weak<Mutex<Buffer>>),
    /// All of a body that has come with its head, and so needs no buffer.
    #[cfg(any(feature = "reqwest-0_12", feature = "reqwest-0_13"))]
    Arrived(Bytes),
}

/// The request extension of a buffer that has no retry layer around it, so that one inside it can warn.
#[derive(Clone, Copy)]
pub(crate) struct OuterBuffer;

/// The retry layer's access to a buffer.
pub(crate) struct BufferFiller {
    buffer: Arc<Mutex<Buffer>>,
    extent: Extent,
    limit: usize,
    pub(crate) is_automatic: bool,
    /// Runs for a body that is awaited only [briefly](Extent::Brief).
    timer: Option<Pin<Box<Timer>>>,
}

/// How much of a body is buffered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Extent {
    Whole,
    /// What arrives within [`PATIENCE`].
    Brief,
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
            is_partial: false,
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
            buffer: Link::Shared(Arc::downgrade(&self.0)),
            extent,
            limit,
            is_automatic: false,
        })
    }
}

impl Handle {
    /// Whether the body of a response with these `extensions` has come with its head.
    pub(crate) fn has_arrived(extensions: &Extensions) -> bool {
        (extensions.get()).is_some_and(|it: &Self| !matches!(it.buffer, Link::Shared(_)))
    }

    /// That of an automatic buffer which has got all the `data` at once.
    #[cfg(any(feature = "reqwest-0_12", feature = "reqwest-0_13"))]
    pub(crate) fn arrived(data: Bytes) -> Self {
        Self {
            limit: data.len(),
            buffer: Link::Arrived(data),
            extent: Some(Extent::Whole),
            is_automatic: true,
        }
    }
}

impl Link {
    fn open(&self) -> Option<Arc<Mutex<Buffer>>> {
        match self {
            Self::Shared(buffer) => buffer.upgrade(),
            #[cfg(any(feature = "reqwest-0_12", feature = "reqwest-0_13"))]
            Self::Arrived(data) => {
                let BufferedBody(whole) = BufferedBody::default();
                lock(&whole).end(None);
                lock(&whole).frozen = data.clone();
                Some(whole)
            }
        }
    }
}

impl BufferFiller {
    /// The buffer of a response, if the attempt waits for it. A body that `is_needed` is awaited whole.
    pub(crate) fn of(extensions: &Extensions, is_needed: bool) -> Option<Self> {
        let handle: &Handle = extensions.get()?;
        Some(Self {
            buffer: handle.buffer.open()?,
            extent: is_needed.then_some(Extent::Whole).or(handle.extent)?,
            limit: handle.limit,
            is_automatic: handle.is_automatic,
            timer: None,
        })
    }

    /// Lets a wait for the first event last until an LLM's first content.
    pub(crate) fn until_content(mut self) -> Self {
        if self.extent == Extent::FirstEvent(Stream::Events) {
            self.extent = Extent::FirstEvent(Stream::Completion);
        }
        self
    }

    /// Reads what has arrived, and returns whether the wait is over. An automatic buffer also
    /// returns, with false, when it has only grown.
    pub(crate) fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<bool> {
        let mut buffer = lock(&self.buffer);
        let before = buffer.data.len();
        if buffer.poll_fill(self.extent, self.limit, cx).is_ready() {
            return Poll::Ready(true);
        }
        if self.extent == Extent::Brief {
            let timer = self.timer.get_or_insert_with(|| Box::pin(Timer::new()));
            let expiry = timer.expiry().unwrap_or(after(Instant::now(), PATIENCE));
            if timer.as_mut().poll_until(Some(expiry), cx).is_ready() {
                buffer.freeze(None);
                buffer.is_partial = true;
                return Poll::Ready(true);
            }
        }
        match self.is_automatic && buffer.data.len() > before {
            true => Poll::Ready(false),
            false => Poll::Pending,
        }
    }

    /// Whether all of the body has arrived.
    pub(crate) fn is_whole(&self) -> bool {
        let buffer = lock(&self.buffer);
        buffer.source.is_none() && !matches!(buffer.next, Some(Err(_)))
    }

    /// Whether what has arrived can make no success a failure, unless the policy reads it.
    pub(crate) fn is_plain(&self) -> bool {
        !matches!(self.extent, Extent::FirstEvent(_)) && self.is_whole()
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
            (None, Some(_)) if !buffer.is_partial => Filled::Start(buffer.frozen.clone()),
            (_, Some(_)) => Filled::AboveLimit,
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
    fn poll_fill(&mut self, extent: Extent, limit: usize, cx: &mut Context<'_>) -> Poll<()> {
        for _ in 0..FRAMES_PER_POLL {
            let Some(source) = self.source.as_mut().filter(|_| !self.is_filled) else {
                return Poll::Ready(());
            };
            match ready!(source.as_mut().poll_frame(cx)) {
                Some(Ok(frame)) => self.add(frame, extent, limit),
                Some(Err(error)) => self.end(Some(Err(error))),
                None => self.end(None),
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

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

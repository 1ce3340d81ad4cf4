//! One stream, read by several attempts, each at its own position.
//!
//! The transport owns an attempt's [`Reader`], and may go on polling it after the attempt has
//! ended. So the call owns an [`UploadHandle`] for it, and a reader whose handle was dropped only fails.

use std::cell::LazyCell;
use std::io;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};

use bytes::Bytes;
use http_body::{Frame, SizeHint};
use smallvec::SmallVec;
use tower::BoxError;

use super::buffer::ReplayBuffer;
use super::progress::Progress;
use crate::body::{DynBody, Polled, consume};
use crate::rt::Instant;
use crate::shared::MemoryLease;
use crate::sync::lock;

/// The transport's side of one attempt.
pub(super) struct Reader {
    shared: Arc<Mutex<SharedBody>>,
    id: u32,
    /// The source's first hint, less what was read. A later hint might be exact where the first
    /// was not, and HTTP/1 would then drop the trailers of a retry.
    hint: SizeHint,
}

/// The call's side of one attempt. Dropping it supersedes the reader.
pub(crate) struct UploadHandle {
    shared: Arc<Mutex<SharedBody>>,
    id: u32,
    is_released: bool,
}

/// Keeps the buffer, for as long as another attempt may follow.
pub(super) struct ReplayHandle {
    shared: Arc<Mutex<SharedBody>>,
    hint: SizeHint,
}

/// What became of an attempt's body.
pub(crate) struct UploadStatus {
    pub(crate) polled: bool,
    pub(crate) is_evicted: bool,
    pub(crate) failure: Option<BoxError>,
}

/// The stream and its readers. While `buffer` is present it holds every frame that the source has
/// given, so a new reader can start at the beginning. Without it, at most one reader can go on.
struct SharedBody {
    source: Source,
    /// How many frames the source has given.
    length: usize,
    /// Every one of those frames, or nothing.
    buffer: Option<ReplayBuffer>,
    recording: bool,
    /// Whether the frames are the caller's own bytes, and not slices of a transport's buffer.
    is_in_memory: bool,
    slots: SmallVec<[Slot; 1]>,
    last_id: u32,
}

enum Source {
    Open(DynBody),
    Ended,
    /// The error is kept for the caller, because HTTP/2 transports lose it.
    Failed(Option<BoxError>),
}

#[derive(Default)]
struct Slot {
    id: u32,
    state: State,
    position: usize,
    first_polled: Option<Instant>,
    progress: Progress,
    waker: Option<Waker>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    New,
    Watched,
    /// The call decides on this attempt. All readers pause, so that the buffer cannot overflow
    /// after it was found whole.
    Held,
    /// Its call is over, and it reads on alone.
    Released,
    /// A hedge that has lost, or was behind when the buffer overflowed.
    Evicted,
}

impl Reader {
    pub(super) fn new(source: DynBody) -> Self {
        Self::of(source.size_hint(), Source::Open(source))
    }

    /// A reader of a source that has failed already. Its call fails even if nothing reads it.
    pub(super) fn failed(error: BoxError) -> Self {
        Self::of(SizeHint::new(), Source::Failed(Some(error)))
    }

    fn of(hint: SizeHint, source: Source) -> Self {
        let shared = SharedBody {
            source,
            length: 0,
            buffer: None,
            recording: false,
            is_in_memory: false,
            slots: SmallVec::from_buf([Slot::default()]),
            last_id: 0,
        };
        Self {
            shared: Arc::new(Mutex::new(shared)),
            id: 0,
            hint,
        }
    }

    pub(super) fn mark_in_memory(&self) {
        lock(&self.shared).is_in_memory = true;
    }

    pub(super) fn is_new(&self) -> bool {
        let is_new = |slot: &mut Slot| slot.state == State::New && slot.first_polled.is_none();
        lock(&self.shared).slot(self.id).is_some_and(is_new)
    }

    pub(super) fn was_polled(&self) -> bool {
        (lock(&self.shared).slot(self.id)).is_none_or(|slot| slot.first_polled.is_some())
    }

    pub(super) fn watch(&self) -> UploadHandle {
        lock(&self.shared).set_state(self.id, State::Watched);
        UploadHandle {
            shared: self.shared.clone(),
            id: self.id,
            is_released: false,
        }
    }

    /// Starts to buffer. Nothing may have been read yet.
    pub(super) fn buffer(&self, lease: MemoryLease) -> ReplayHandle {
        let mut shared = lock(&self.shared);
        shared.buffer = Some(ReplayBuffer::new(lease));
        shared.recording = true;
        ReplayHandle {
            shared: self.shared.clone(),
            hint: self.hint,
        }
    }

    pub(super) fn poll_frame(&mut self, cx: &mut Context<'_>) -> Polled {
        let polled = lock(&self.shared).read(self.id, cx);
        consume(&mut self.hint, &polled);
        polled
    }

    pub(super) fn is_end_stream(&self) -> bool {
        let mut shared = lock(&self.shared);
        let length = shared.length;
        let at_head = |slot: &mut Slot| slot.state != State::Evicted && slot.position == length;
        shared.slot(self.id).is_some_and(at_head)
            && match &shared.source {
                Source::Open(source) => source.is_end_stream(),
                Source::Ended => true,
                Source::Failed(_) => false,
            }
    }

    pub(super) fn size_hint(&self) -> SizeHint {
        self.hint
    }
}

impl UploadHandle {
    pub(crate) fn progress(&self) -> Progress {
        let progress = lock(&self.shared).slot(self.id).map(|it| it.progress);
        progress.unwrap_or_default()
    }

    pub(crate) fn is_evicted(&self) -> bool {
        lock(&self.shared)
            .slot(self.id)
            .is_some_and(|slot| slot.state == State::Evicted)
    }

    /// Whether the reader has lacked nothing of its source so far.
    pub(crate) fn is_sound(&self) -> bool {
        let mut shared = lock(&self.shared);
        !matches!(shared.source, Source::Failed(Some(_)))
            && shared
                .slot(self.id)
                .is_none_or(|slot| slot.state != State::Evicted)
    }

    /// Pauses the readers until this handle is released or dropped.
    pub(crate) fn hold(&self) -> UploadStatus {
        let mut shared = lock(&self.shared);
        shared.set_state(self.id, State::Held);
        let failure = match &mut shared.source {
            Source::Failed(error) => error.take(),
            _ => None,
        };
        let slot = shared.slot(self.id);
        UploadStatus {
            polled: slot
                .as_ref()
                .is_some_and(|slot| slot.first_polled.is_some()),
            is_evicted: slot.is_some_and(|slot| slot.state == State::Evicted),
            failure,
        }
    }

    /// Lets the reader go on after the call, since a response may come before the upload ends.
    pub(crate) fn release(mut self) {
        self.is_released = true;
    }
}

impl Drop for UploadHandle {
    fn drop(&mut self) {
        let mut shared = lock(&self.shared);
        if self.is_released {
            shared.set_state(self.id, State::Released);
            // Otherwise a hedge that has lost could still overflow the buffer, and evict the winner.
            shared.evict_all_but(self.id);
        }
        shared.wake_all();
        shared
            .slots
            .retain(|slot| slot.id != self.id || slot.state == State::Released);
        shared.free_unreachable();
    }
}

impl ReplayHandle {
    pub(super) fn is_replayable(&self) -> bool {
        lock(&self.shared).is_replayable()
    }

    pub(super) fn reader(&self) -> Option<Reader> {
        let mut shared = Some(lock(&self.shared)).filter(|shared| shared.is_replayable())?;
        shared.last_id = shared.last_id.checked_add(1)?;
        let id = shared.last_id;
        shared.slots.push(Slot {
            id,
            ..Slot::default()
        });
        Some(Reader {
            shared: self.shared.clone(),
            id,
            hint: self.hint,
        })
    }
}

impl Drop for ReplayHandle {
    fn drop(&mut self) {
        let mut shared = lock(&self.shared);
        shared.recording = false;
        shared.free_unreachable();
    }
}

impl SharedBody {
    fn read(&mut self, id: u32, cx: &mut Context<'_>) -> Polled {
        let now = LazyCell::new(Instant::now);
        let Some(slot) = self.slot(id).filter(|slot| slot.state != State::Evicted) else {
            return fail("this attempt's request body was superseded");
        };
        let first_polled = *slot.first_polled.get_or_insert_with(|| *now);
        let position = slot.position;
        let polled = if self.slots.iter().any(|slot| slot.state == State::Held) {
            Poll::Pending
        } else {
            match self.buffer.as_ref().and_then(|buffer| buffer.get(position)) {
                Some(frame) => Poll::Ready(Some(Ok(frame))),
                None => self.pull(id, cx),
            }
        };
        match (&polled, self.slot(id)) {
            (Poll::Pending, Some(slot)) => slot.waker = Some(cx.waker().clone()),
            (Poll::Ready(Some(Ok(frame))), Some(slot)) => {
                slot.position += 1;
                if let Some(data) = frame.data_ref().filter(|data| !data.is_empty()) {
                    slot.progress.record(data.len(), first_polled, *now);
                }
                self.free_unreachable();
            }
            _ => {}
        }
        polled
    }

    /// Reads from the source, for a reader that has seen all that was read before.
    fn pull(&mut self, id: u32, cx: &mut Context<'_>) -> Polled {
        // If the source panics, it stays failed: a frame may have been lost.
        let mut source = match std::mem::replace(&mut self.source, Source::Failed(None)) {
            Source::Open(source) => source,
            Source::Ended => {
                self.source = Source::Ended;
                return Poll::Ready(None);
            }
            failed => {
                self.source = failed;
                return fail("the request body failed");
            }
        };
        let polled = match self.shared_waker(id, cx.waker()) {
            Some(waker) => source.as_mut().poll_frame(&mut Context::from_waker(&waker)),
            None => source.as_mut().poll_frame(cx),
        };
        if polled.is_ready() {
            self.slots
                .iter_mut()
                .filter(|slot| slot.id != id)
                .for_each(Slot::wake);
        }
        let is_watched = self
            .slot(id)
            .is_some_and(|slot| slot.state == State::Watched);
        let (source, polled) = match polled {
            Poll::Pending => (Source::Open(source), Poll::Pending),
            Poll::Ready(None) => (Source::Ended, Poll::Ready(None)),
            Poll::Ready(Some(Ok(mut frame))) => {
                self.store(id, &mut frame);
                (Source::Open(source), Poll::Ready(Some(Ok(frame))))
            }
            Poll::Ready(Some(Err(error))) if is_watched => {
                (Source::Failed(Some(error)), fail("the request body failed"))
            }
            error => (Source::Failed(None), error),
        };
        self.source = source;
        polled
    }

    fn store(&mut self, id: u32, frame: &mut Frame<Bytes>) {
        self.length += 1;
        let buffer = self.buffer.as_mut();
        if !buffer.is_some_and(|buffer| buffer.push(frame, self.is_in_memory)) {
            self.buffer = None;
            self.evict_all_but(id);
        }
    }

    fn evict_all_but(&mut self, id: u32) {
        let others = self.slots.iter_mut().filter(|slot| slot.id != id);
        others.for_each(|slot| slot.state = State::Evicted);
    }

    /// A source remembers one waker, and that reader's transport may be too busy to poll again.
    fn shared_waker(&self, id: u32, own: &Waker) -> Option<Waker> {
        let others = self.slots.iter().filter(|slot| slot.id != id);
        let mut wakers = others.filter_map(|slot| slot.waker.as_ref()).peekable();
        wakers.peek()?;
        let wakers = wakers.chain([own]).cloned().collect();
        Some(Arc::new(WakeAll(wakers)).into())
    }

    /// Frees what no reader can ask for again, since a transport may keep a dead one for long.
    fn free_unreachable(&mut self) {
        if self.recording {
            return;
        }
        if self.slots.iter().all(|slot| slot.position == self.length) {
            self.buffer = None;
        }
        if self.slots.is_empty() {
            self.source = Source::Failed(None);
        }
    }

    fn is_replayable(&self) -> bool {
        self.buffer.is_some() && !matches!(self.source, Source::Failed(_))
    }

    fn slot(&mut self, id: u32) -> Option<&mut Slot> {
        self.slots.iter_mut().find(|slot| slot.id == id)
    }

    fn set_state(&mut self, id: u32, state: State) {
        if let Some(slot) = self.slot(id).filter(|slot| slot.state != State::Evicted) {
            slot.state = state;
        }
    }

    fn wake_all(&mut self) {
        self.slots.iter_mut().for_each(Slot::wake);
    }
}

impl Slot {
    fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}

struct WakeAll(Vec<Waker>);

impl Wake for WakeAll {
    fn wake(self: Arc<Self>) {
        self.0.iter().for_each(Waker::wake_by_ref);
    }
}

fn fail(message: &'static str) -> Polled {
    Poll::Ready(Some(Err(io::Error::other(message).into())))
}

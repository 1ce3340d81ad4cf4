//! The thread-locals through which an inner call finds the attempt that is making or polling it.

use std::cell::Cell;
use std::sync::{Arc, Mutex};

use tracing::span::EnteredSpan;

use super::notes::{Frame, Known, Shared};
use crate::policy::Policy;
use crate::sync::lock;

thread_local! {
    /// Every poll of an attempt sets these two, so they are plain values with nothing to drop.
    static CURRENT: Cell<Current> = const { Cell::new(Current::Nothing) };
    static FRAME: Cell<Option<Frame>> = const { Cell::new(None) };
    /// What that attempt's call shares with its inner calls. The first of them makes it.
    static SHARED: Cell<Option<Arc<Mutex<Shared>>>> = const { Cell::new(None) };
    /// The policy of the innermost retry layer whose running attempt streams its body.
    static STREAMING: Cell<Option<Policy>> = const { Cell::new(None) };
}

/// Which of the other thread-locals count.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Current {
    Nothing,
    /// The attempt in `FRAME`.
    Attempt,
    /// The same, and its call has a value in `SHARED`.
    Linked,
}

/// An attempt runs on this thread until this is dropped, which puts any enclosing one back.
pub(crate) struct Entered<'a> {
    /// What its call shares, or until the drop that of the enclosing frame.
    shared: &'a mut Option<Arc<Mutex<Shared>>>,
    /// The rest is boxed or absent, since most attempts have none of it.
    enclosing: Option<Box<(Current, Option<Frame>)>>,
    pub(super) span: Option<Box<EnteredSpan>>,
    /// The enclosing value of `STREAMING`, if that was replaced.
    streaming: Option<Option<Policy>>,
}

impl<'a> Entered<'a> {
    /// Makes this `frame` the running attempt, whose call has what is `shared` with any inner calls so far.
    #[inline(always)] // It runs before each poll, and is mostly a few stores.
    pub(super) fn new(frame: Frame, shared: &'a mut Option<Arc<Mutex<Shared>>>) -> Self {
        let own = (shared.as_ref()).map_or(Current::Attempt, |_| Current::Linked);
        let enclosing = match CURRENT.replace(own) {
            Current::Nothing => None,
            current => Some(Box::new((current, FRAME.get()))),
        };
        FRAME.set(Some(frame));
        if own == Current::Linked || enclosing.is_some() {
            swap_shared(shared);
        }
        Self {
            enclosing,
            shared,
            span: None,
            streaming: None,
        }
    }

    /// Says that the replay limits of this `policy` cover the attempt's body.
    pub(super) fn stream(&mut self, policy: Policy) {
        self.streaming = STREAMING.try_with(|it| it.replace(Some(policy))).ok();
    }
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        if CURRENT.replace(Current::Nothing) == Current::Linked || self.enclosing.is_some() {
            swap_shared(self.shared);
        }
        if let Some((current, frame)) = self.enclosing.as_deref() {
            CURRENT.set(*current);
            FRAME.set(*frame);
        }
        if let Some(enclosing) = &mut self.streaming {
            let _ = STREAMING.try_with(|it| it.set(enclosing.take()));
        }
    }
}

pub(super) fn streaming_policy() -> Option<Policy> {
    let read = |it: &Cell<Option<Policy>>| it.take().inspect(|policy| it.set(Some(policy.clone())));
    STREAMING.try_with(read).ok()?
}

pub(super) fn is_running() -> bool {
    CURRENT.get() != Current::Nothing
}

/// What the running attempt's call shares with its inner calls, and that attempt's id.
pub(super) fn link() -> Option<(Arc<Mutex<Shared>>, u32)> {
    let (frame, mut slot) = (is_running().then(|| FRAME.get())??, None);
    swap_shared(&mut slot);
    let is_new = slot.is_none();
    let shared = slot.get_or_insert_default().clone();
    if is_new {
        lock(&shared).pass_on(&frame, Known::default());
    }
    swap_shared(&mut slot);
    CURRENT.set(Current::Linked);
    Some((shared, frame.id))
}

/// A thread that is ending has lost the variable, and then links no calls.
fn swap_shared(other: &mut Option<Arc<Mutex<Shared>>>) {
    let _ = SHARED.try_with(|shared| *other = shared.replace(other.take()));
}

//! The thread-locals through which an inner call finds the attempt that is making or polling it.

use std::cell::Cell;
use std::sync::{Arc, Mutex};

use super::Shared;
use super::identity::Identity;
use crate::policy::Policy;
use crate::shared::PacingId;

thread_local! {
    /// Every poll of an attempt sets these two, so they are plain values with nothing to drop.
    static CURRENT: Cell<Current> = const { Cell::new(Current::Nothing) };
    static FRAME: Cell<Option<Frame>> = const { Cell::new(None) };
    /// What that attempt's call shares with its inner calls. The first of them makes it.
    static SHARED: Cell<Option<Arc<Mutex<Shared>>>> = const { Cell::new(None) };
    /// The policy of the innermost retry layer whose running attempt streams its body.
    static STREAMING: Cell<Option<Policy>> = const { Cell::new(None) };
}

/// The attempt that this thread is running.
#[derive(Clone, Copy)]
pub(super) struct Frame {
    pub(super) id: u32,
    pub(super) identity: Identity,
    /// How many attempts its call has spent besides this one.
    pub(super) spent: u32,
    /// Names the pacing that it has passed.
    pub(super) paced: Option<PacingId>,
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

/// Boxed, since it is large and rare.
type Enclosing = Box<(Current, Option<Frame>)>;

/// Puts the `enclosing` frame back, even after a panic, and returns what is `shared` to its call.
/// Until then, `shared` has that of the enclosing frame.
pub(super) struct Restore<'a> {
    enclosing: Option<Enclosing>,
    shared: &'a mut Option<Arc<Mutex<Shared>>>,
}

/// Puts the enclosing value of `STREAMING` back.
pub(super) struct Streaming(Option<Policy>);

impl Frame {
    /// Makes this the running attempt, whose call has what is `shared` with any inner calls so far.
    #[inline] // It runs before each poll, and is mostly a few stores.
    pub(super) fn enter(self, shared: &mut Option<Arc<Mutex<Shared>>>) -> Restore<'_> {
        let own = if shared.is_some() {
            Current::Linked
        } else {
            Current::Attempt
        };
        let enclosing = match CURRENT.replace(own) {
            Current::Nothing => None,
            current => Some(Box::new((current, FRAME.get()))),
        };
        FRAME.set(Some(self));
        if own == Current::Linked || enclosing.is_some() {
            swap_shared(shared);
        }
        Restore { enclosing, shared }
    }
}

impl Drop for Restore<'_> {
    #[inline] // It runs after each poll, and mostly does nothing.
    fn drop(&mut self) {
        let own = CURRENT.replace(Current::Nothing);
        if own == Current::Linked || self.enclosing.is_some() {
            swap_shared(self.shared);
        }
        if let Some((running, frame)) = self.enclosing.as_deref() {
            CURRENT.set(*running);
            FRAME.set(*frame);
        }
    }
}

impl Streaming {
    pub(super) fn enter(policy: Policy) -> Self {
        Self(
            STREAMING
                .try_with(|it| it.replace(Some(policy)))
                .ok()
                .flatten(),
        )
    }

    pub(super) fn policy() -> Option<Policy> {
        let read =
            |it: &Cell<Option<Policy>>| it.take().inspect(|policy| it.set(Some(policy.clone())));
        STREAMING.try_with(read).ok()?
    }
}

impl Drop for Streaming {
    fn drop(&mut self) {
        let _ = STREAMING.try_with(|it| it.set(self.0.take()));
    }
}

pub(super) fn is_running() -> bool {
    CURRENT.get() != Current::Nothing
}

/// What the running attempt's call shares with its inner calls, and that attempt's id. For the first
/// inner call, `make` makes it.
pub(super) fn link(
    make: impl FnOnce(&Frame) -> Arc<Mutex<Shared>>,
) -> Option<(Arc<Mutex<Shared>>, u32)> {
    let (frame, mut slot) = (is_running().then(|| FRAME.get())??, None);
    swap_shared(&mut slot);
    let shared = slot.get_or_insert_with(|| make(&frame)).clone();
    swap_shared(&mut slot);
    CURRENT.set(Current::Linked);
    Some((shared, frame.id))
}

/// A thread that is ending has lost the variable, and then links no calls.
fn swap_shared(other: &mut Option<Arc<Mutex<Shared>>>) {
    let _ = SHARED.try_with(|shared| *other = shared.replace(other.take()));
}

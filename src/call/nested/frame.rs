//! The thread-locals through which an inner call finds the attempt that is making or polling it.
//!
//! Each poll of an attempt sets them. Most attempts need only the two that are plain values.

use std::cell::{Cell, RefCell};
use std::sync::{Arc, Mutex};

use super::notes::{Frame, Known, Shared};
use crate::call::CallSpec;
use crate::call::attempt::RunningAttempt;
use crate::policy::Policy;

thread_local! {
    static CURRENT: Cell<Option<Frame>> = const { Cell::new(None) };
    /// Whether the top of `STACK` is the entry of that attempt.
    static HAS_ENTRY: Cell<bool> = const { Cell::new(false) };
    /// A thread that is ending has lost this one, and then links no calls.
    static STACK: RefCell<Vec<Entry>> = const { RefCell::new(Vec::new()) };
}

/// An attempt has one if it runs inside another, has met an inner call, or streams its body.
#[derive(Default)]
struct Entry {
    /// The values of `CURRENT` and `HAS_ENTRY` before it.
    enclosing: (Option<Frame>, bool),
    /// What its call shares with its inner calls. The first of them makes it.
    shared: Option<Arc<Mutex<Shared>>>,
    /// The policy whose replay limits cover its body, if that is a stream.
    streaming: Option<Policy>,
}

/// An attempt runs on this thread until this is dropped, which puts any enclosing one back.
pub(super) struct Running<'a> {
    /// Where its call keeps what it shares with its inner calls.
    shared: &'a mut Option<Arc<Mutex<Shared>>>,
}

impl<'a> Running<'a> {
    /// Runs an `attempt` of the call with this `spec`, which has `spent` so many, that one included.
    pub(super) fn new(
        spec: &CallSpec,
        attempt: &RunningAttempt,
        spent: u32,
        shared: &'a mut Option<Arc<Mutex<Shared>>>,
    ) -> Self {
        if is_running() || shared.is_some() || attempt.upload.is_some() {
            return Self::push(spec, attempt, spent, shared);
        }
        CURRENT.set(Some(Frame::new(spec, attempt, spent)));
        Self { shared }
    }

    #[inline(never)] // As for `pop`.
    fn push(
        spec: &CallSpec,
        attempt: &RunningAttempt,
        spent: u32,
        shared: &'a mut Option<Arc<Mutex<Shared>>>,
    ) -> Self {
        let frame = Frame::new(spec, attempt, spent);
        let enclosing = (CURRENT.replace(Some(frame)), HAS_ENTRY.replace(true));
        let streaming = (attempt.upload.as_ref()).map(|_| spec.rules.policy_of_layer());
        with_stack(|stack| {
            stack.push(Entry {
                enclosing,
                shared: shared.take(),
                streaming,
            })
        });
        Self { shared }
    }

    #[inline(never)] // Each poll of any attempt would otherwise set up its stack frame.
    fn pop(&mut self) {
        if let Some(entry) = with_stack(Vec::pop).flatten() {
            CURRENT.set(entry.enclosing.0);
            HAS_ENTRY.set(entry.enclosing.1);
            *self.shared = entry.shared;
        }
    }
}

impl Frame {
    pub(super) fn new(spec: &CallSpec, attempt: &RunningAttempt, spent: u32) -> Self {
        Self {
            id: attempt.id,
            identity: spec.identity,
            spent: spent.saturating_sub(1),
            paced: spec.scope.pacing,
        }
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        CURRENT.set(None);
        if HAS_ENTRY.replace(false) {
            self.pop();
        }
    }
}

fn with_stack<T>(act: impl FnOnce(&mut Vec<Entry>) -> T) -> Option<T> {
    STACK.try_with(|stack| act(&mut stack.borrow_mut())).ok()
}

/// The policy of the innermost running attempt that streams its body.
pub(super) fn streaming_policy() -> Option<Policy> {
    with_stack(|stack| stack.iter().rev().find_map(|it| it.streaming.clone()))?
}

pub(super) fn is_running() -> bool {
    CURRENT.get().is_some()
}

/// What the running attempt's call shares with its inner calls, and that attempt's id.
pub(super) fn link() -> Option<(Arc<Mutex<Shared>>, u32)> {
    let frame = CURRENT.get()?;
    let fresh = || {
        let mut shared = Shared::default();
        shared.pass_on(&frame, Known::default());
        Arc::new(Mutex::new(shared))
    };
    with_stack(|stack| {
        if !HAS_ENTRY.replace(true) {
            stack.push(Entry::default());
        }
        Some((
            stack.last_mut()?.shared.get_or_insert_with(fresh).clone(),
            frame.id,
        ))
    })?
}

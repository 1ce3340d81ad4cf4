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
    static KIND: Cell<Kind> = const { Cell::new(Kind::Nothing) };
    static FRAME: Cell<Option<Frame>> = const { Cell::new(None) };
    /// A thread that is ending has lost the other two, and then links no calls.
    static STACK: RefCell<Vec<Entry>> = const { RefCell::new(Vec::new()) };
    /// The policy of the innermost retry layer whose running attempt streams its body.
    static STREAMING: Cell<Option<Policy>> = const { Cell::new(None) };
}

/// Which of the other thread-locals the running attempt has set.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Kind {
    #[default]
    Nothing,
    /// `FRAME`.
    Plain,
    /// That, and `STREAMING`.
    Streaming,
    /// Any of them. The top of `STACK` is its entry.
    Stacked,
}

/// An attempt has one if it runs inside another, or has met an inner call.
#[derive(Default)]
struct Entry {
    enclosing: (Kind, Option<Frame>, Option<Policy>),
    /// What its call shares with its inner calls. The first of them makes it.
    shared: Option<Arc<Mutex<Shared>>>,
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
        let enclosing = KIND.replace(Kind::Plain);
        if enclosing != Kind::Nothing || shared.is_some() || attempt.upload.is_some() {
            set_rest(enclosing, shared, attempt.upload.as_ref().map(|_| spec));
        }
        FRAME.set(Some(Frame::new(spec, attempt, spent)));
        Self { shared }
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        match KIND.replace(Kind::Nothing) {
            Kind::Plain => {}
            kind => restore(kind, self.shared),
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

/// Sets the thread-locals that an attempt needs besides its frame. It has a spec here if it streams its body.
#[inline(never)] // Each poll of any attempt would otherwise set up its stack frame.
fn set_rest(
    enclosing: Kind,
    shared: &mut Option<Arc<Mutex<Shared>>>,
    streaming: Option<&CallSpec>,
) {
    KIND.set(Kind::Streaming);
    if enclosing != Kind::Nothing || shared.is_some() {
        KIND.set(Kind::Stacked);
        let enclosing = (enclosing, FRAME.get(), streaming_policy());
        with_stack(|stack| {
            stack.push(Entry {
                enclosing,
                shared: shared.take(),
            })
        });
    }
    if let Some(spec) = streaming {
        set_streaming(Some(spec.rules.policy_of_layer()));
    }
}

#[inline(never)] // As for `set_rest`.
fn restore(kind: Kind, shared: &mut Option<Arc<Mutex<Shared>>>) {
    let entry = (kind == Kind::Stacked).then(|| with_stack(Vec::pop).flatten());
    let Some(Entry {
        enclosing,
        shared: own,
    }) = entry.flatten()
    else {
        return set_streaming(None);
    };
    *shared = own;
    KIND.set(enclosing.0);
    FRAME.set(enclosing.1);
    set_streaming(enclosing.2);
}

fn with_stack<T>(act: impl FnOnce(&mut Vec<Entry>) -> T) -> Option<T> {
    STACK.try_with(|stack| act(&mut stack.borrow_mut())).ok()
}

fn set_streaming(policy: Option<Policy>) {
    let _ = STREAMING.try_with(|it| it.set(policy));
}

pub(super) fn streaming_policy() -> Option<Policy> {
    let read = |it: &Cell<Option<Policy>>| it.take().inspect(|policy| it.set(Some(policy.clone())));
    STREAMING.try_with(read).ok()?
}

/// Whether an attempt is running on this thread.
pub(crate) fn is_running() -> bool {
    KIND.get() != Kind::Nothing
}

/// What the running attempt's call shares with its inner calls, and that attempt's id.
pub(super) fn link() -> Option<(Arc<Mutex<Shared>>, u32)> {
    let frame = is_running().then(|| FRAME.get())??;
    let fresh = || {
        let mut shared = Shared::default();
        shared.pass_on(&frame, Known::default());
        Arc::new(Mutex::new(shared))
    };
    with_stack(|stack| {
        if KIND.replace(Kind::Stacked) != Kind::Stacked {
            stack.push(Entry::default());
        }
        let shared = stack.last_mut()?.shared.get_or_insert_with(fresh);
        Some((shared.clone(), frame.id))
    })?
}

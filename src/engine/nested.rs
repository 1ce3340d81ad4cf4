//! How a call learns of calls that run inside its attempts.
//!
//! An inner call's report travels outward on its response or its error, but code in between often
//! drops it, as `error_for_status` and `anyhow` do. The outer call would then retry what the inner one
//! has given up on. So the inner call also leaves a note on its thread, and the outer one looks for a
//! new note each time that it has polled an attempt. A spawned task is out of its sight.

use std::cell::Cell;

use crate::types::{Outcome, Report};

thread_local! {
    /// How many notes this thread has had. A note that no outer call takes is never read.
    static COUNT: Cell<u64> = const { Cell::new(0) };
    static NOTE: Cell<Option<Box<Report>>> = const { Cell::new(None) };
}

/// What an attempt has learnt of the calls inside it.
#[derive(Default)]
pub(crate) struct InnerCalls {
    /// The report of the last one that gave up.
    gave_up: Option<Box<Report>>,
}

impl InnerCalls {
    /// Runs `poll`, and keeps what calls leave meanwhile.
    #[inline(always)]
    pub(crate) fn watch<T>(&mut self, poll: impl FnOnce() -> T) -> T {
        let before = COUNT.get();
        let polled = poll();
        if COUNT.get() != before {
            self.take_note();
        }
        polled
    }

    #[inline]
    pub(super) fn gave_up(&self) -> Option<&Report> {
        self.gave_up.as_deref()
    }

    #[cold]
    fn take_note(&mut self) {
        self.gave_up = NOTE
            .try_with(Cell::take)
            .ok()
            .flatten()
            .or(self.gave_up.take());
    }
}

/// Leaves a note if an outer retry after this `report` would multiply attempts or ignore a reason to
/// stop. A first attempt that fails for good, such as a 404, is the outer code's own business.
pub(super) fn note_end(report: &Report) {
    let has_given_up = match report.outcome {
        Outcome::Success => false,
        Outcome::PermanentFailure => report.attempts > 1,
        _ => true,
    };
    if has_given_up
        && NOTE
            .try_with(|note| note.set(Some(Box::new(report.clone()))))
            .is_ok()
    {
        COUNT.set(COUNT.get().wrapping_add(1));
    }
}

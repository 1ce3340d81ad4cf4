//! How a call learns of calls that run inside its attempts.
//!
//! An inner call's report travels outward on its response or its error. But code in between often
//! drops it, as `error_for_status` and `anyhow` do, and a call that is still running has none. The
//! outer call would then retry what the inner one has given up on, or is waiting to retry itself.
//!
//! So while an outer call polls an attempt, inner calls leave notes on the thread, and the outer one
//! takes them afterwards. In turn, the outer call says how many attempts its earlier inner calls have
//! made, which count toward those of the next. A spawned task is out of its sight.

use std::cell::Cell;

use crate::types::{Outcome, Report};

thread_local! {
    /// Whether an attempt is being polled, and what has been noted during that poll.
    static WATCH: Cell<Watch> = const { Cell::new(Watch::Off) };
    /// The attempts that other inner calls of the enclosing calls have made.
    static SPENT: Cell<u32> = const { Cell::new(0) };
    /// Empty unless the watch is `Noted`.
    static NOTES: Cell<Option<Box<Notes>>> = const { Cell::new(None) };
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Watch {
    Off,
    On,
    Noted,
}

/// What an attempt has learnt of the calls inside it.
#[derive(Default)]
pub(crate) struct InnerCalls(Option<Box<Notes>>);

#[derive(Default)]
struct Notes {
    /// The report of the last call that gave up.
    gave_up: Option<Report>,
    /// The call that was still running at the last poll.
    running: Option<Running>,
}

/// An inner call that has not ended.
#[derive(Clone)]
pub(super) struct Running {
    /// Its report so far, in which `attempts` includes those that are running.
    pub(super) report: Report,
    /// Whether it has made or planned more than one attempt.
    pub(super) is_retrying: bool,
}

/// Restores the watch of the enclosing attempt, even after a panic.
struct Enclosing(Watch, Option<Box<Notes>>);

/// The attempts of the inner calls that are running, or that the outer call has cut short.
#[derive(Default)]
pub(super) struct InnerAttempts {
    cut_calls: u32,
    cut_attempts: u32,
    /// The number of the outer attempt, and how many its inner call has made.
    running: Vec<(u32, u32)>,
}

impl InnerAttempts {
    pub(super) fn update(&mut self, number: u32, inner: &InnerCalls) {
        self.running.retain(|(other, _)| *other != number);
        self.running.extend(
            inner
                .running()
                .map(|running| (number, running.report.attempts.max(1))),
        );
    }

    /// Records that the outer attempt has ended. If its inner call was running, that is cut.
    pub(super) fn end(&mut self, number: u32) {
        for (_, attempts) in self.running.extract_if(.., |(other, _)| *other == number) {
            self.cut_calls = self.cut_calls.saturating_add(1);
            self.cut_attempts = self.cut_attempts.saturating_add(attempts);
        }
    }

    /// The attempts beyond one for each outer attempt.
    pub(super) fn further(&self) -> u32 {
        let running = self.running.iter().map(|(_, attempts)| attempts - 1);
        running.fold(self.cut_attempts - self.cut_calls, u32::saturating_add)
    }

    /// Shows the inner call of this outer attempt what the others have made, until the guard is dropped.
    #[cold]
    pub(super) fn share(&self, number: u32) -> Shared {
        let others = self.running.iter().filter(|(other, _)| *other != number);
        let spent = others.fold(self.cut_attempts, |sum, (_, attempts)| {
            sum.saturating_add(*attempts)
        });
        Shared(SPENT.replace(spent.saturating_add(SPENT.get())))
    }
}

/// Restores the count of the enclosing attempt.
pub(super) struct Shared(u32);

impl Drop for Shared {
    fn drop(&mut self) {
        SPENT.set(self.0);
    }
}

impl InnerCalls {
    /// Runs `poll`, and keeps the notes that calls leave meanwhile.
    #[inline(always)]
    pub(super) fn watch<T>(&mut self, poll: impl FnOnce() -> T) -> T {
        let outer = WATCH.replace(Watch::On);
        let _enclosing = Enclosing(
            outer,
            if outer == Watch::Noted {
                swap_notes(None)
            } else {
                None
            },
        );
        let polled = poll();
        if WATCH.get() == Watch::Noted || self.0.is_some() {
            self.take_notes();
        }
        polled
    }

    #[inline]
    pub(super) fn gave_up(&self) -> Option<&Report> {
        self.0.as_ref()?.gave_up.as_ref()
    }

    #[inline]
    pub(super) fn has_notes(&self) -> bool {
        self.0.is_some()
    }

    pub(super) fn running(&self) -> Option<&Running> {
        self.0.as_ref()?.running.as_ref()
    }

    #[cold]
    fn take_notes(&mut self) {
        let mut notes = swap_notes(None).unwrap_or_default();
        notes.gave_up = notes.gave_up.take().or_else(|| self.0.take()?.gave_up);
        self.0 = Some(notes);
    }
}

impl Drop for Enclosing {
    #[inline(always)]
    fn drop(&mut self) {
        if WATCH.replace(self.0) == Watch::Noted || self.1.is_some() {
            swap_notes(self.1.take());
        }
    }
}

/// Whether the current call is inside an attempt of another.
#[inline]
pub(super) fn is_watched() -> bool {
    WATCH.get() != Watch::Off
}

/// The attempts that count toward the current call's, although other calls have made them.
pub(super) fn spent_outside() -> u32 {
    SPENT.get()
}

pub(super) fn note_running(running: Running) {
    note(|notes| {
        // Of several calls side by side, the one that must wait longest counts.
        let waits_longer = |other: &Running| other.report.retry_after > running.report.retry_after;
        notes.running = notes.running.take().filter(waits_longer).or(Some(running));
    });
}

/// Leaves a note if an outer retry after this `report` would multiply attempts or ignore a reason to
/// stop. A first attempt that fails for good, such as a 404, is the outer code's own business.
pub(super) fn note_end(report: &Report) {
    let has_given_up = match report.outcome {
        Outcome::Success => false,
        Outcome::PermanentFailure => report.attempts > 1,
        _ => true,
    };
    if has_given_up && is_watched() {
        note(|notes| notes.gave_up = Some(report.clone()));
    }
}

fn note(change: impl FnOnce(&mut Notes)) {
    let mut notes = swap_notes(None).unwrap_or_default();
    change(&mut notes);
    swap_notes(Some(notes));
    WATCH.set(Watch::Noted);
}

#[cold]
fn swap_notes(notes: Option<Box<Notes>>) -> Option<Box<Notes>> {
    NOTES.try_with(|cell| cell.replace(notes)).ok().flatten()
}

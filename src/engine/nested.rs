//! How a call learns of calls that run inside its attempts.
//!
//! An inner call's report travels outward on its response or its error. But code in between often
//! drops it, as `error_for_status` and `anyhow` do, and a call that is still running has none. The
//! outer call would then retry what the inner one has given up on, or is waiting to retry itself.
//!
//! So while an outer call polls an attempt, inner calls leave notes on the thread, and the outer one
//! takes them afterwards. In turn, the outer call tells each inner call of the others: their attempts
//! count toward its own, their waits hold it too, and a write stays in their tier. A spawned task is out of its sight.

use std::cell::{Cell, RefCell};

use crate::limit::{Pause, TierPin};
use crate::time::Instant;
use crate::types::{Outcome, Report};

thread_local! {
    /// Whether an attempt is being polled, and what has been noted during that poll.
    static WATCH: Cell<Watch> = const { Cell::new(Watch::Off) };
    /// The other inner calls of the enclosing calls.
    static SIBLINGS: Cell<Spent> = const { Cell::new(Spent { attempts: 0, wait: None, pin: None }) };
    /// Empty unless the watch is `Noted`.
    static NOTES: Cell<Option<Box<Notes>>> = const { Cell::new(None) };
    /// Those of the enclosing attempts, at most one for each level of nesting.
    static ASIDE: RefCell<Vec<Option<Box<Notes>>>> = const { RefCell::new(Vec::new()) };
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
    /// Where a write was last sent.
    pin: Option<TierPin>,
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
struct Enclosing(Watch);

/// The attempts of some calls, the latest wait that was named to them, and the tier of their write.
#[derive(Clone, Copy, Default)]
pub(super) struct Spent {
    pub(super) attempts: u32,
    pub(super) wait: Option<Pause>,
    pub(super) pin: Option<TierPin>,
}

/// The inner calls of one outer call.
#[derive(Default)]
pub(super) struct InnerAttempts {
    ended_calls: u32,
    ended: Spent,
    /// With the number of their outer attempt.
    running: Vec<(u32, Spent)>,
    /// That of the first outer attempt to send a write, with its number.
    pin: Option<(u32, TierPin)>,
}

/// Restores the siblings of the enclosing attempt.
pub(super) struct Shared(Spent);

impl Spent {
    fn of(report: &Report, now: Instant) -> Self {
        let wait = report
            .retry_after
            .map(|length| Pause { since: now, length });
        Self {
            attempts: report.attempts.max(1),
            wait,
            pin: None,
        }
    }

    fn plus(self, other: Self) -> Self {
        let since = |spent: Self| spent.wait.map(|wait| wait.since);
        let latest = since(self).max(since(other));
        Self {
            attempts: self.attempts.saturating_add(other.attempts),
            wait: latest.and_then(|now| Pause::later(self.wait, other.wait, now)),
            pin: self.pin.or(other.pin),
        }
    }
}

impl InnerAttempts {
    pub(super) fn update(&mut self, number: u32, inner: &InnerCalls, now: Instant) {
        if let Some(pin) = inner.0.as_ref().and_then(|notes| notes.pin) {
            self.pin = self
                .pin
                .filter(|(first, _)| *first != number)
                .or(Some((number, pin)));
            note_pin(Some(pin));
        }
        self.running.retain(|(other, _)| *other != number);
        self.running.extend(
            inner
                .running()
                .map(|running| (number, Spent::of(&running.report, now))),
        );
    }

    /// Records that an outer attempt has ended, with the `report` of any call inside it.
    pub(super) fn end(&mut self, number: u32, report: Option<&Report>, now: Instant) {
        // The report of a call that was cut is that of its last poll.
        let cut = self
            .running
            .extract_if(.., |(other, _)| *other == number)
            .last();
        if let Some(spent) = cut
            .map(|(_, spent)| spent)
            .or(report.map(|report| Spent::of(report, now)))
        {
            self.add_ended(spent);
        }
    }

    /// Counts the call inside an outer attempt that is cancelled, if that call has ended at its first
    /// attempt. It has then left no report for [`end`](Self::end).
    pub(super) fn cancel(&mut self, inner: &InnerCalls) {
        if inner.has_notes() && inner.running().is_none() && inner.gave_up().is_none() {
            self.add_ended(Spent {
                attempts: 1,
                ..Spent::default()
            });
        }
    }

    /// What the calls inside and beside the outer call add to its own attempts and waits.
    pub(super) fn others(&self) -> Spent {
        let all = self.spent_except(None);
        // The outer call has counted the first attempt of each itself.
        let calls = self.ended_calls.saturating_add(self.running.len() as u32);
        Spent {
            attempts: all.attempts.saturating_sub(calls),
            ..all
        }
    }

    /// Shows the inner call of this outer attempt what the others have met, until the guard is dropped.
    ///
    /// Of the `running` outer attempts, one that has not been polled yet counts as one.
    pub(super) fn share(&self, number: u32, running: u32) -> Option<Shared> {
        if running == 1 && self.ended_calls == 0 && self.pin.is_none() {
            return None;
        }
        let mut spent = self.spent_except(Some(number));
        let known = self
            .running
            .iter()
            .filter(|(other, _)| *other != number)
            .count();
        spent.attempts = spent
            .attempts
            .saturating_add(running.saturating_sub(1 + known as u32));
        Some(Shared(SIBLINGS.replace(spent)))
    }

    fn is_empty(&self) -> bool {
        self.ended_calls == 0 && self.running.is_empty() && self.pin.is_none()
    }

    fn add_ended(&mut self, call: Spent) {
        self.ended_calls = self.ended_calls.saturating_add(1);
        self.ended = self.ended.plus(call);
    }

    fn spent_except(&self, number: Option<u32>) -> Spent {
        if self.is_empty() {
            return SIBLINGS.get();
        }
        let running = self
            .running
            .iter()
            .filter(|(other, _)| Some(*other) != number);
        let pin = self.pin.filter(|(other, _)| Some(*other) != number);
        let ended = Spent {
            pin: pin.map(|(_, pin)| pin),
            ..self.ended
        };
        running.fold(SIBLINGS.get().plus(ended), |sum, (_, spent)| {
            sum.plus(*spent)
        })
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        SIBLINGS.set(self.0);
    }
}

impl InnerCalls {
    /// Runs `poll`, and keeps the notes that calls leave meanwhile.
    pub(super) fn watch<T>(&mut self, poll: impl FnOnce() -> T) -> T {
        let outer = WATCH.replace(Watch::On);
        if outer == Watch::Noted {
            set_notes_aside();
        }
        let enclosing = Enclosing(outer);
        let polled = poll();
        if WATCH.get() == Watch::Noted || self.0.is_some() {
            self.take_notes();
        }
        drop(enclosing);
        polled
    }

    pub(super) fn gave_up(&self) -> Option<&Report> {
        self.0.as_ref()?.gave_up.as_ref()
    }

    /// The report of a call that gave up, unless another has begun since.
    pub(super) fn gave_up_for_good(&self) -> Option<&Report> {
        self.gave_up().filter(|_| self.running().is_none())
    }

    pub(super) fn has_notes(&self) -> bool {
        self.0.is_some()
    }

    pub(super) fn running(&self) -> Option<&Running> {
        self.0.as_ref()?.running.as_ref()
    }

    fn take_notes(&mut self) {
        let mut notes = swap_notes(None).unwrap_or_default();
        notes.gave_up = notes.gave_up.take().or_else(|| self.0.take()?.gave_up);
        self.0 = Some(notes);
    }
}

impl Drop for Enclosing {
    fn drop(&mut self) {
        if WATCH.replace(self.0) == Watch::Noted || self.0 == Watch::Noted {
            restore_notes(self.0);
        }
    }
}

/// Keeps what the enclosing attempt has been told so far out of the way.
fn set_notes_aside() {
    let _ = ASIDE.try_with(|aside| aside.borrow_mut().push(swap_notes(None)));
}

fn restore_notes(outer: Watch) {
    let aside = || ASIDE.try_with(|aside| aside.borrow_mut().pop()).ok()??;
    swap_notes((outer == Watch::Noted).then(aside).flatten());
}

/// Whether the current call is inside an attempt of another.
pub(super) fn is_watched() -> bool {
    WATCH.get() != Watch::Off
}

pub(super) fn note_pin(pin: Option<TierPin>) {
    if pin.is_some() && is_watched() {
        note(|notes| notes.pin = pin);
    }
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

fn swap_notes(notes: Option<Box<Notes>>) -> Option<Box<Notes>> {
    NOTES.try_with(|cell| cell.replace(notes)).ok().flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_that_ended_inside_a_cancelled_attempt_counts_for_the_next_one() {
        let mut inner = InnerCalls::default();
        inner.watch(|| {
            note_running(Running {
                report: Report::unstarted(Outcome::Success),
                is_retrying: false,
            });
        });
        // At this poll it ends, and leaves no note.
        inner.watch(|| ());

        let mut outer = InnerAttempts::default();
        outer.cancel(&inner);
        let _shared = outer.share(2, 1);
        assert_eq!(InnerAttempts::default().others().attempts, 1);
    }
}

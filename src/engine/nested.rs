//! How a call and the calls inside its attempts learn of each other.
//!
//! An inner call's report travels outward on its response or its error. But code in between often
//! drops it, as `error_for_status` and `anyhow` do, and a call that is still running has none. So
//! while a call runs one of its attempts, a thread-local names that attempt. An inner call that is
//! made or polled meanwhile links to it, and from then on keeps its notes there up to date.
//!
//! An inner call is the **same request** if it has the attempt's method, path and query, and is the
//! first such call in that attempt. It shares its attempts, waits, tier and doubt with the outer call.
//! Any other is a **side call**, such as a login. Its waits and its tier hold, but its key and its
//! proof are its own.

use std::cell::Cell;
use std::mem;
use std::sync::{Arc, Mutex};

use super::Subject;
use crate::classify::{IdempotencyRules, Safety};
use crate::limit::{CallLimits, Pause, TierPin, Waits};
use crate::sync::lock;
use crate::time::Instant;
use crate::types::{Outcome, Report};

/// An operation that writes to more tiers than this is not repeated.
const MAX_PINS: usize = 64;

thread_local! {
    static CURRENT: Cell<Option<Frame>> = const { Cell::new(None) };
}

/// The attempt that this thread is running.
struct Frame {
    target: Option<u64>,
    attempt: u32,
    /// How many attempts its call has spent besides this one.
    spent: u32,
    /// Made by the first inner call, so that a call without one allocates nothing.
    shared: Option<Arc<Mutex<Shared>>>,
}

/// Puts the enclosing frame back, even after a panic.
struct Restore(Option<Frame>);

/// One call's links to the call around it, and to those inside it.
#[derive(Default)]
pub(super) struct Nesting {
    outer: Option<Box<Link>>,
    inner: Option<Arc<Mutex<Shared>>>,
}

/// An attempt of an outer call. A retry carries it as a request extension too, so that an inner
/// layer behind a `Buffer`, which is called on another task, knows where the write has been.
#[derive(Clone)]
pub(crate) struct OuterAttempt {
    shared: Arc<Mutex<Shared>>,
    id: u32,
}

struct Link {
    attempt: OuterAttempt,
    has_same_target: bool,
    is_same_request: bool,
    /// What this call has added to the counts in the notes.
    stage: Stage,
    pins: Vec<TierPin>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    FirstAttempt,
    /// It has made or planned more than one attempt, or is waiting.
    Retrying,
    Ended,
}

/// What an outer call and its inner calls share.
#[derive(Default)]
struct Shared {
    target: Option<u64>,
    /// What the outer call passes on: its own attempts, and all that it knows from further out.
    outer: Known,
    /// What its attempts that have ended have left.
    ended: Known,
    side_wait: Option<Pause>,
    running: Vec<(u32, Notes)>,
}

/// What the calls inside one attempt have done.
#[derive(Default)]
pub(super) struct Notes {
    /// The report of the same request so far.
    pub(super) same: Option<Report>,
    pub(super) is_same_running: bool,
    same_waits: Waits,
    /// The report of the last side call that gave up.
    pub(super) gave_up: Option<Report>,
    /// Whether a side call has ended in an error, which the attempt might pass on as its own.
    pub(super) has_side_error: bool,
    /// Whether a side call with the attempt's method, path and query may have been applied.
    pub(super) has_sent_again: bool,
    running: u32,
    retrying: u32,
    /// Each with the number of calls that it holds for.
    pins: Vec<(TierPin, u32)>,
}

/// What other calls of the same request have done, and where any inner call has written.
#[derive(Clone, Default)]
pub(super) struct Known {
    pub(super) attempts: u32,
    may_have_applied: bool,
    /// Whether the request must not be sent again once it may have been applied.
    pub(super) forbids_repeating: bool,
    waits: Waits,
    pins: Vec<TierPin>,
}

impl Nesting {
    /// Links to the attempt that is running on this thread, if there is one and no link yet.
    pub(super) fn join(&mut self, subject: &Subject) {
        if self.outer.is_some() {
            return;
        }
        let mut frame = replace_frame(None);
        let current = frame.as_mut().map(Frame::open);
        replace_frame(frame);
        let Some(attempt) = current.or_else(|| subject.head.extension().cloned()) else {
            return;
        };

        let mut shared = lock(&attempt.shared);
        let has_same_target = subject.target.is_some() && subject.target == shared.target;
        let notes = shared.notes(attempt.id);
        let is_same_request = has_same_target && notes.is_some_and(|notes| notes.same.is_none());
        if let Some(notes) = shared.notes(attempt.id).filter(|_| is_same_request) {
            notes.same = Some(Report::unstarted(Outcome::Success));
            shared.ended.forbids_repeating |= forbids_repeating(subject);
        }
        drop(shared);
        self.outer = Some(Box::new(Link {
            attempt,
            has_same_target,
            is_same_request,
            stage: Stage::Ended,
            pins: Vec::new(),
        }));
    }

    pub(super) fn is_inner(&self) -> bool {
        self.outer.is_some()
    }

    pub(super) fn is_side_call(&self) -> bool {
        self.outer
            .as_ref()
            .is_some_and(|link| !link.is_same_request)
    }

    /// Runs `work` for the attempt `id` of a call that has `spent` this many, that one included.
    pub(super) fn enter<T>(
        &mut self,
        subject: &Subject,
        id: u32,
        spent: u32,
        work: impl FnOnce() -> T,
    ) -> T {
        let (target, spent) = (subject.target, spent.saturating_sub(1));
        if self.outer.is_some() || self.inner.is_some() {
            let mut outer = self.around();
            outer.attempts = outer.attempts.saturating_add(spent);
            let mut shared = lock(self.inner.get_or_insert_default());
            (shared.target, shared.outer) = (target, outer);
        }
        let frame = Frame {
            target,
            attempt: id,
            spent,
            shared: self.inner.clone(),
        };
        let restore = Restore(replace_frame(Some(frame)));
        let output = work();
        self.inner = replace_frame(None).and_then(|frame| frame.shared);
        drop(restore);
        output
    }

    /// The extension for the attempt `id`, if this call has met an inner one before.
    pub(super) fn extension(&self, id: u32) -> Option<OuterAttempt> {
        Some(OuterAttempt::open(self.inner.clone()?, id))
    }

    /// How far the calls inside the attempt `id` have come. The one that is retrying counts.
    pub(super) fn stage_inside(&self, id: u32) -> Stage {
        let mut shared = self.inner.as_deref().map(lock);
        match shared.as_mut().and_then(|shared| shared.notes(id)) {
            Some(notes) if notes.retrying > 0 => Stage::Retrying,
            Some(notes) if notes.running > 0 => Stage::FirstAttempt,
            _ => Stage::Ended,
        }
    }

    /// Takes the notes of an attempt that has ended.
    pub(super) fn end(&mut self, id: u32) -> Option<Notes> {
        let shared = &mut *lock(self.inner.as_ref()?);
        let (_, notes) = shared
            .running
            .extract_if(.., |(other, _)| *other == id)
            .next()?;
        // The call counts the attempts of those that have ended itself.
        shared.ended.add(&Known {
            attempts: 0,
            ..notes.known()
        });
        Some(notes)
    }

    /// What the calls around and inside this one have done. Its `limits` take on their waits, and
    /// unless it `is_read`, their tier.
    pub(super) fn follow_others(
        &self,
        limits: &mut CallLimits,
        is_read: bool,
        now: Instant,
    ) -> Known {
        let mut known = self.around();
        if let Some(shared) = self.inner.as_deref().map(lock) {
            let inside = shared.inside(None);
            known.attempts = known.attempts.saturating_add(inside.attempts);
            known.forbids_repeating |= inside.forbids_repeating;
            // The endpoints and the tiers of an inner layer are its own business.
            for pause in inside
                .waits
                .longest(now)
                .into_iter()
                .chain(shared.side_wait)
            {
                known.waits.hold_all(pause, now);
            }
        }
        if !known.waits.is_empty() {
            limits.waits_mut().merge(&known.waits, now);
        }
        if !is_read {
            limits.follow(mem::take(&mut known.pins));
        }
        known
    }

    /// The attempts that running inner calls have made beyond their first.
    pub(super) fn further_attempts(&self) -> u32 {
        self.inner
            .as_deref()
            .map_or(0, |shared| lock(shared).inside(None).attempts)
    }

    /// Tells the outer call how far this one has come. It `has_error` if it ends without a response.
    pub(super) fn publish(
        &mut self,
        stage: Stage,
        report: Report,
        has_error: bool,
        limits: &CallLimits,
    ) {
        let Some(link) = self.outer.as_deref_mut() else {
            return;
        };
        let inside = self
            .inner
            .as_deref()
            .map(|shared| lock(shared).inside(None).pins);
        let (pins, now) = (
            inside.into_iter().flatten().chain(limits.pin()).collect(),
            Instant::now(),
        );
        link.count(stage, pins);

        let shared = &mut *lock(&link.attempt.shared);
        let wait = report
            .retry_after
            .map(|length| Pause { since: now, length });
        if !link.is_same_request {
            shared.side_wait = Pause::later(shared.side_wait, wait, now);
        }
        let Some(notes) = shared.notes(link.attempt.id) else {
            return;
        };
        if link.is_same_request {
            notes.same_waits.merge(limits.waits(), now);
            wait.into_iter()
                .for_each(|wait| notes.same_waits.hold_all(wait, now));
            (notes.same, notes.is_same_running) = (Some(report), stage != Stage::Ended);
        } else {
            notes.has_sent_again |= link.has_same_target && report.may_have_applied;
            notes.has_side_error |= has_error;
            if report.has_given_up() {
                notes.gave_up = Some(report);
            }
        }
    }

    /// What this call is told by the call around it.
    fn around(&self) -> Known {
        let Some(link) = &self.outer else {
            return Known::default();
        };
        let shared = lock(&link.attempt.shared);
        let mut known = shared.inside(Some(link.attempt.id));
        known.add(&shared.outer);
        match link.is_same_request {
            true => known,
            false => Known {
                pins: known.pins,
                ..Known::default()
            },
        }
    }
}

impl Known {
    /// Whether even the first attempt of a call of the same request would be a forbidden repeat.
    pub(super) fn forbids_sending(&self) -> bool {
        self.forbids_repeating && self.may_have_applied
    }

    fn add(&mut self, other: &Self) {
        self.attempts = self.attempts.saturating_add(other.attempts);
        self.may_have_applied |= other.may_have_applied;
        self.forbids_repeating |= other.forbids_repeating;
        self.waits.merge(&other.waits, Instant::now());
        for pin in &other.pins {
            if !self.pins.iter().any(|own| own.is_same_tier(pin)) {
                self.pins.push(*pin);
            }
        }
        self.forbids_repeating |= self.pins.len() >= MAX_PINS;
        self.pins.truncate(MAX_PINS);
    }
}

impl Notes {
    fn known(&self) -> Known {
        let same = self.same.as_ref();
        Known {
            // The outer call has counted the first itself.
            attempts: same.map_or(0, |same| same.attempts.saturating_sub(1)),
            may_have_applied: same.is_some_and(|same| same.may_have_applied),
            forbids_repeating: false,
            waits: self.same_waits.clone(),
            pins: self.pins.iter().map(|(pin, _)| *pin).collect(),
        }
    }
}

impl Shared {
    fn notes(&mut self, id: u32) -> Option<&mut Notes> {
        let (_, notes) = self.running.iter_mut().find(|(other, _)| *other == id)?;
        Some(notes)
    }

    /// What the inner calls have done, `except` those of one attempt.
    fn inside(&self, except: Option<u32>) -> Known {
        let mut known = self.ended.clone();
        for (_, notes) in self.running.iter().filter(|(id, _)| Some(*id) != except) {
            known.add(&notes.known());
        }
        known
    }
}

impl Link {
    /// Replaces this call's share of the counts.
    fn count(&mut self, stage: Stage, pins: Vec<TierPin>) {
        let shared = &mut *lock(&self.attempt.shared);
        let Some(notes) = shared.notes(self.attempt.id) else {
            // The call has outlived its attempt.
            return shared.ended.add(&Known {
                pins,
                ..Known::default()
            });
        };
        let old = mem::replace(&mut self.stage, stage);
        notes.running =
            notes.running + u32::from(stage != Stage::Ended) - u32::from(old != Stage::Ended);
        notes.retrying = notes.retrying + u32::from(stage == Stage::Retrying)
            - u32::from(old == Stage::Retrying);
        for (pin, calls) in &mut notes.pins {
            *calls =
                calls.saturating_sub(
                    self.pins.iter().filter(|old| old.is_same_tier(pin)).count() as u32
                );
        }
        notes.pins.retain(|(_, calls)| *calls > 0);
        for pin in &pins {
            let has_room = notes.pins.len() < MAX_PINS;
            match notes
                .pins
                .iter_mut()
                .find(|(other, _)| other.is_same_tier(pin))
            {
                Some((_, calls)) => *calls = calls.saturating_add(1),
                None if has_room => notes.pins.push((*pin, 1)),
                None => {}
            }
        }
        self.pins = pins;
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.count(Stage::Ended, self.pins.clone());
    }
}

impl Frame {
    fn open(&mut self) -> OuterAttempt {
        let shared = self.shared.get_or_insert_with(|| {
            let outer = Known {
                attempts: self.spent,
                ..Known::default()
            };
            Arc::new(Mutex::new(Shared {
                target: self.target,
                outer,
                ..Shared::default()
            }))
        });
        OuterAttempt::open(shared.clone(), self.attempt)
    }
}

impl OuterAttempt {
    fn open(shared: Arc<Mutex<Shared>>, id: u32) -> Self {
        let mut locked = lock(&shared);
        if locked.notes(id).is_none() {
            locked.running.push((id, Notes::default()));
        }
        drop(locked);
        Self { shared, id }
    }
}

impl Drop for Restore {
    fn drop(&mut self) {
        replace_frame(self.0.take());
    }
}

/// A thread that is ending has no frame.
fn replace_frame(frame: Option<Frame>) -> Option<Frame> {
    CURRENT.try_with(|current| current.replace(frame)).ok()?
}

/// Whether the policy says no to a repeat, rather than just not knowing that one is safe.
fn forbids_repeating(subject: &Subject) -> bool {
    let is_usually_safe = || {
        let (usual, head) = (IdempotencyRules::default(), &subject.head);
        head.idempotency_key(&usual).is_some()
            || head
                .labels()
                .method
                .is_some_and(|method| usual.methods.contains(method))
    };
    match subject.rules.safety {
        Safety::Forbidden => true,
        Safety::Unknown => is_usually_safe(),
        Safety::Repeatable | Safety::Hedgeable => false,
    }
}

//! How a call and the calls inside its attempts learn of each other.
//!
//! An inner call's report travels outward on its response or its error. But code in between often
//! drops it, as `error_for_status` and `anyhow` do, and a call that is still running has none. So
//! while a call runs one of its attempts, a thread-local names that attempt. An inner call that is
//! made or polled meanwhile links to it, and from then on keeps its notes there up to date.
//!
//! An inner call is the **same request** if it has the attempt's method, path and query, and is the
//! first such call in that attempt. It shares its attempts, waits, tier and doubt with the outer call,
//! and its proofs too if its [`Identity`] is certain. Any other is a **side call**, such as a login. Its waits and its tier hold, but its key and its
//! proof are its own.

mod frame;
pub(super) mod identity;
pub(super) mod link;

use std::collections::BTreeMap;
use std::mem;
use std::sync::{Arc, Mutex};

use self::frame::{Frame, Streaming};
use self::identity::Identity;
use super::attempt::RunningAttempt;
use super::deadlines::Deadlines;
use super::{CallSpec, SendState};
use crate::classify::{IdempotencyRules, Safety};
use crate::policy::Policy;
use crate::rt::Instant;
use crate::shared::{CallLimits, PacingId, Pause, Waits};
use crate::sync::lock;
use crate::types::{Likeness, Outcome, Report, TierPin};

/// An operation that writes to this many tiers is not repeated.
const MAX_PINS: usize = 64;

/// One call's links to the call around it, and to those inside it.
#[derive(Default)]
pub(super) struct Nesting {
    outer: Option<Box<Link>>,
    inner: Option<Arc<Mutex<Shared>>>,
    is_inner_waiting: bool,
}

/// An attempt of an outer call, by its id. A retry carries it as a request extension too, so that a
/// layer behind a `Buffer`, which is called on another task, knows where the write has been.
#[derive(Clone)]
pub(crate) struct OuterAttempt(Arc<Mutex<Shared>>, u32);

struct Link {
    attempt: OuterAttempt,
    /// This call's key in `Notes::running`.
    id: u64,
    has_same_target: bool,
    is_same_request: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    Ended,
    FirstAttempt,
    /// It has made or planned more than one attempt, or is waiting.
    Retrying,
}

/// What an outer call and its inner calls share.
#[derive(Default)]
struct Shared {
    identity: Identity,
    /// What the outer call passes on: its own attempts, and all that it knows from further out.
    outer: Known,
    /// What its attempts that have ended have left.
    ended: Known,
    side_wait: Option<Pause>,
    /// Until when the default total timeout of each running inner call is suspended, if it ever was.
    waiting: BTreeMap<u64, Instant>,
    attempts: BTreeMap<u32, Notes>,
    links: u64,
}

/// What the calls inside one attempt have done.
#[derive(Default)]
pub(crate) struct Notes {
    /// The report of the same request so far.
    pub(super) same: Option<Report>,
    pub(super) is_same_running: bool,
    /// The report of the last side call that gave up.
    pub(super) gave_up: Option<Report>,
    /// Whether a side call has ended in an error, which the attempt might pass on as its own.
    pub(super) has_side_error: bool,
    /// Whether a side call with the attempt's method, path and query may have been applied.
    pub(super) has_sent_again: bool,
    /// What an inner layer that has held the attempt's request says of it.
    pub(super) send_state: Option<SendState>,
    /// Whether a send of that layer may have been applied, whatever became of its later ones.
    pub(super) is_in_doubt: bool,
    /// Whether one of our own clients, which neither resend nor redirect, has had the request.
    pub(super) has_own_client: bool,
    known: Known,
    /// A running call may still prove its write unsent, so its pins are kept apart.
    running: BTreeMap<u64, (Stage, Vec<TierPin>)>,
}

/// What other calls of the same request have done, and where any inner call has written.
#[derive(Clone, Default)]
pub(super) struct Known {
    pub(super) attempts: u32,
    pub(super) may_have_applied: bool,
    /// Whether the request must not be sent again once it may have been applied.
    pub(super) forbids_repeating: bool,
    waits: Waits,
    pins: Vec<TierPin>,
    /// The pacing that the attempts around it have passed.
    paced: Vec<PacingId>,
}

impl Nesting {
    /// Links to the attempt that is running on this thread, if there is one and no link yet.
    pub(super) fn join(&mut self, spec: &CallSpec) {
        if self.outer.is_none()
            && OuterAttempt::is_around(spec)
            && let Some(attempt) =
                OuterAttempt::current().or_else(|| spec.head.extension().cloned())
        {
            self.link(spec, attempt);
        }
    }

    fn link(&mut self, spec: &CallSpec, attempt: OuterAttempt) {
        let (mut shared, request) = (lock(&attempt.0), spec.identity.request);
        let has_same_target = shared.identity.is_like(request);
        let notes = shared.attempts.get_mut(&attempt.1);
        let first = notes.filter(|notes| has_same_target && notes.same.is_none());
        let is_same_request = first.is_some();
        if let Some(notes) = first {
            notes.same = Some(Report {
                request,
                ..Report::unstarted(Outcome::Success)
            });
            shared.ended.forbids_repeating |= forbids_repeating(spec);
        }
        shared.links += 1;
        self.outer = Some(Box::new(Link {
            attempt: attempt.clone(),
            id: shared.links,
            has_same_target,
            is_same_request,
        }));
    }

    pub(super) fn is_inner(&self) -> bool {
        self.outer.is_some()
    }

    pub(super) fn is_side_call(&self) -> bool {
        self.outer.as_ref().is_some_and(|it| !it.is_same_request)
    }

    /// Whether a call has been made inside any of its attempts.
    pub(super) fn has_inner(&self) -> bool {
        self.inner.is_some()
    }

    /// Runs `work` in the span of an `attempt`, and lets the calls inside it find this one. Its call
    /// has `spent` this many attempts, that one included.
    pub(super) fn enter<T>(
        &mut self,
        spec: &CallSpec,
        attempt: &RunningAttempt,
        spent: u32,
        work: impl FnOnce() -> T,
    ) -> T {
        let _entered = attempt.span.as_ref().map(|span| span.enter());
        let _streaming = attempt
            .upload
            .as_ref()
            .map(|_| Streaming::enter(spec.rules.policy_of_layer()));
        let frame = Frame {
            id: attempt.id,
            identity: spec.identity,
            spent: spent.saturating_sub(1),
            paced: spec.scope.pacing,
        };
        if self.outer.is_some() || self.inner.is_some() {
            self.pass_on(&frame);
        }
        let _restore = frame.enter(&mut self.inner);
        work()
    }

    /// Tells its inner calls all that it knows by now.
    fn pass_on(&mut self, frame: &Frame) {
        let outer = self.around();
        lock(self.inner.get_or_insert_default()).pass_on(frame, outer);
    }

    /// The extension for the attempt `id`, if this call has met an inner one before.
    pub(super) fn extension(&self, id: u32) -> Option<OuterAttempt> {
        Some(OuterAttempt::open(self.inner.as_ref()?, id))
    }

    /// The furthest stage of the calls that are running inside the attempt `id`.
    pub(super) fn stage_inside(&self, id: u32) -> Stage {
        let shared = self.inner.as_deref().map(lock);
        let notes = shared.iter().filter_map(|shared| shared.attempts.get(&id));
        let calls = notes.flat_map(|notes| notes.running.values());
        calls.map(|(stage, _)| *stage).max().unwrap_or(Stage::Ended)
    }

    /// Takes the notes of an attempt that has ended. The call counts its inner attempts itself.
    pub(super) fn end(&mut self, id: u32) -> Option<Box<Notes>> {
        let shared = &mut *lock(self.inner.as_ref()?);
        let notes = shared.attempts.remove(&id)?;
        shared.ended.add_notes(&notes);
        shared.ended.attempts = 0;
        Some(Box::new(notes))
    }

    /// What the calls around and inside this one have done. Its `limits` take on their waits, and
    /// for a write their tier.
    pub(super) fn follow_others(
        &self,
        spec: &CallSpec,
        limits: &mut CallLimits,
        now: Instant,
    ) -> Known {
        let mut known = self.around();
        if let Some(shared) = self.inner.as_deref().map(lock) {
            let inside = shared.inside(None);
            known.attempts = known.attempts.saturating_add(inside.attempts);
            known.forbids_repeating |= inside.forbids_repeating;
            // The endpoints and the tiers of an inner layer are its own business.
            let longest = Pause::later(inside.waits.longest(now), shared.side_wait, now);
            known.waits.hold_all(longest, now);
        }
        if (spec.scope.pacing).is_some_and(|id| known.paced.contains(&id)) {
            limits.skip_pacing();
        }
        if !known.waits.is_empty() {
            limits.waits_mut().merge(&known.waits, now);
        }
        if !spec.rules.is_read {
            known.add_pins(spec.rules.resend.as_ref().map_or(&[], |it| &it.pins));
            limits.follow(mem::take(&mut known.pins));
        }
        known
    }

    /// Keeps the default total timeout from running while that of an inner call is suspended, and
    /// passes the same on to the outer call.
    pub(super) fn share_waiting(&mut self, deadlines: &mut Deadlines) {
        if let Some(shared) = self.inner.as_deref().map(lock) {
            let latest = shared.waiting.values().max().copied();
            if mem::replace(&mut self.is_inner_waiting, latest.is_some()) && latest.is_none() {
                deadlines.resume(Instant::now());
            }
            deadlines.suspend(latest);
        }
        if let Some((link, until)) = self.outer.as_ref().zip(deadlines.waited_until()) {
            lock(&link.attempt.0).waiting.insert(link.id, until);
        }
    }

    /// What the calls inside this one have done.
    pub(super) fn inside(&self) -> Known {
        let shared = self.inner.as_deref().map(lock);
        shared.map(|it| it.inside(None)).unwrap_or_default()
    }

    /// Where the call with these `limits`, or any inside it, may have had a write applied.
    pub(super) fn pins(&self, limits: &CallLimits) -> Vec<TierPin> {
        let mut pins = self.inside().pins;
        pins.extend(limits.pin());
        pins
    }

    /// Tells the outer call how far this one has come. It `has_error` if it ends without a response.
    pub(super) fn publish(
        &self,
        stage: Stage,
        report: &Report,
        has_error: bool,
        limits: &CallLimits,
    ) {
        let Some(link) = &self.outer else {
            return;
        };
        let (pins, now) = (self.pins(limits), Instant::now());
        let wait = report
            .retry_after
            .map(|length| Pause { since: now, length });
        let shared = &mut *lock(&link.attempt.0);
        if !link.is_same_request {
            shared.side_wait = Pause::later(shared.side_wait, wait, now);
        }
        let Some(notes) = shared.attempts.get_mut(&link.attempt.1) else {
            // The call has outlived its attempt.
            return shared.ended.add_pins(&pins);
        };
        notes.running.insert(link.id, (stage, pins));
        if link.is_same_request {
            // The outer call has counted the first attempt itself.
            notes.known.attempts = report.attempts.saturating_sub(1);
            notes.known.may_have_applied = report.may_have_applied;
            notes.known.waits.merge(limits.waits(), now);
            notes.known.waits.hold_all(wait, now);
            (notes.same, notes.is_same_running) = (Some(report.clone()), stage != Stage::Ended);
        } else {
            notes.has_sent_again |= link.has_same_target && report.may_have_applied;
            notes.has_side_error |= has_error;
            if report.has_given_up() {
                notes.gave_up = Some(report.clone());
            }
        }
    }

    /// What this call is told by the call around it.
    fn around(&self) -> Known {
        let Some(link) = &self.outer else {
            return Known::default();
        };
        let shared = lock(&link.attempt.0);
        let mut known = shared.inside(Some(link.attempt.1));
        known.add(&shared.outer);
        if !link.is_same_request {
            let pins = mem::take(&mut known).pins;
            known.pins = pins;
        }
        known.paced.clone_from(&shared.outer.paced);
        known
    }
}

impl Known {
    fn add(&mut self, other: &Self) {
        self.attempts = self.attempts.saturating_add(other.attempts);
        self.may_have_applied |= other.may_have_applied;
        self.forbids_repeating |= other.forbids_repeating;
        self.waits.merge(&other.waits, Instant::now());
        self.add_pins(&other.pins);
    }

    fn add_notes(&mut self, notes: &Notes) {
        self.add(&notes.known);
        for (_, pins) in notes.running.values() {
            self.add_pins(pins);
        }
    }

    fn add_pins(&mut self, pins: &[TierPin]) {
        for pin in pins {
            if self.pins.len() < MAX_PINS && !self.pins.iter().any(|own| own.is_same_tier(pin)) {
                self.pins.push(*pin);
            }
        }
        self.forbids_repeating |= self.pins.len() == MAX_PINS;
    }
}

impl Shared {
    fn pass_on(&mut self, frame: &Frame, mut outer: Known) {
        outer.paced.extend(frame.paced);
        outer.attempts = outer.attempts.saturating_add(frame.spent);
        (self.identity, self.outer) = (frame.identity, outer);
    }

    /// What the inner calls have done, `except` those of one attempt.
    fn inside(&self, except: Option<u32>) -> Known {
        let mut known = self.ended.clone();
        let others = self.attempts.iter().filter(|(id, _)| Some(**id) != except);
        others.for_each(|(_, notes)| known.add_notes(notes));
        known
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let shared = &mut *lock(&self.attempt.0);
        shared.waiting.remove(&self.id);
        if let Some(notes) = shared.attempts.get_mut(&self.attempt.1)
            && let Some((_, pins)) = notes.running.remove(&self.id)
        {
            notes.known.add_pins(&pins);
        }
    }
}

impl OuterAttempt {
    /// Whether an attempt is running on this thread.
    pub(crate) fn is_running() -> bool {
        frame::is_running()
    }

    /// Whether the call of this `spec` is made or polled inside an attempt.
    pub(super) fn is_around(spec: &CallSpec) -> bool {
        Self::is_running() || spec.head.extension::<Self>().is_some()
    }

    /// The policy whose replay limits cover the stream that is being sent on this thread.
    pub(crate) fn streaming_policy() -> Option<Policy> {
        Streaming::policy()
    }

    /// The attempt that is running on this thread.
    pub(super) fn current() -> Option<Self> {
        let make = |frame: &Frame| {
            let mut shared = Shared::default();
            shared.pass_on(frame, Known::default());
            Arc::new(Mutex::new(shared))
        };
        frame::link(make).map(|(shared, id)| Self::open(&shared, id))
    }

    /// Changes the note on where its request is, unless it has ended, or `request` may be another.
    pub(super) fn update_send_state(
        &self,
        request: Option<Likeness>,
        update: impl FnOnce(Option<SendState>) -> SendState,
    ) -> Option<SendState> {
        let shared = &mut *lock(&self.0);
        let notes = shared.attempts.get_mut(&self.1);
        let notes = notes.filter(|_| request.is_none() || shared.identity.is_certainly(request))?;
        notes.send_state = Some(update(notes.send_state));
        notes.send_state
    }

    /// Changes its notes, unless it has ended.
    pub(super) fn note(&self, change: impl FnOnce(&mut Notes)) {
        lock(&self.0).attempts.get_mut(&self.1).map(change);
    }

    /// Tells the attempt that is running on this thread that one of our own clients has its request.
    #[cfg(any(feature = "reqwest-0_12", feature = "reqwest-0_13"))]
    pub(crate) fn note_own_client() {
        if let Some(attempt) = Self::current() {
            attempt.note(|notes| notes.has_own_client = true);
        }
    }

    pub(super) fn identity(&self) -> Identity {
        lock(&self.0).identity
    }

    fn open(shared: &Arc<Mutex<Shared>>, id: u32) -> Self {
        lock(shared).attempts.entry(id).or_default();
        Self(shared.clone(), id)
    }
}

/// Whether the policy says no to a repeat, rather than just not knowing that one is safe.
fn forbids_repeating(spec: &CallSpec) -> bool {
    let CallSpec { rules, head, .. } = spec;
    let is_usually_safe = |usual: IdempotencyRules| {
        let is_idempotent = head.method().is_some_and(|it| usual.methods.contains(it));
        is_idempotent || head.idempotency_key(&usual).is_some()
    };
    rules.safety == Safety::Forbidden
        || (!rules.is_repeatable() && is_usually_safe(IdempotencyRules::default()))
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use super::*;
    use crate::body::Upload;
    use crate::shared::{Key, Permit};

    fn spec(uri: &str) -> CallSpec {
        let mut request = http::Request::get(uri).body(()).unwrap();
        CallSpec::of_request(&mut request, Policy::new(), Key::default(), Instant::now())
    }

    fn inside<T>(nesting: &mut Nesting, uri: &str, spent: u32, work: impl FnOnce() -> T) -> T {
        let attempt = RunningAttempt::new(
            0,
            false,
            Permit::default(),
            Upload::InMemory(0),
            Instant::now(),
        );
        nesting.enter(&spec(uri), &attempt, spent, work)
    }

    fn joined(uri: &str) -> Nesting {
        let mut nesting = Nesting::default();
        nesting.join(&spec(uri));
        nesting
    }

    #[test]
    fn only_the_first_call_with_the_same_target_shares_the_attempts() {
        let mut outer = Nesting::default();
        let calls = inside(&mut outer, "/a", 3, || ["/b", "/a", "/a"].map(joined));
        let seen = calls.map(|call| (call.is_side_call(), call.around().attempts));
        assert_eq!(seen, [(true, 0), (false, 2), (true, 0)]);
        assert!(outer.has_inner() && !joined("/a").is_inner());
    }

    #[test]
    fn the_enclosing_attempt_runs_again_after_an_inner_one_even_if_that_panics() {
        let (mut outer, mut middle) = (Nesting::default(), Nesting::default());
        let after = inside(&mut outer, "/a", 1, || {
            let panics = AssertUnwindSafe(|| {
                inside(&mut middle, "/b", 1, || {
                    panic!("{}", joined("/b").is_inner())
                })
            });
            assert!(catch_unwind(panics).is_err());
            joined("/a")
        });
        assert!(after.is_inner() && !after.is_side_call());
        assert!(outer.has_inner() && middle.has_inner() && !OuterAttempt::is_running());
    }
}

//! How a call and the calls inside its attempts learn of each other.
//!
//! An inner call's report travels outward on its response or its error. But code in between often
//! drops it, as `error_for_status` and `anyhow` do, and a call that is still running has none. So
//! while a call runs one of its attempts, a thread-local names that attempt. An inner call that is
//! made or polled meanwhile links to it, and from then on keeps its notes there up to date.
//!
//! An inner call is the **same request** if it has the attempt's method, path and query, and is the
//! first such call in that attempt. Any other is a **side call**, such as a login.
//!
//! | | The same request | A side call |
//! |---|---|---|
//! | Its attempts | count toward the limits of both calls | are its own |
//! | Its server's `Retry-After` | delays the outer call's next attempt | does too |
//! | Its write in doubt | stays with the primary endpoints, or with the fallback, when the outer call retries | does too |
//! | Its key, and its proof that nothing was applied | go into the outer report, if it is certainly the same | do not |
//! | If it gives up | The outer call stops with its report. | If the attempt ends in an error, the outer call stops with its outcome and attempts. A response is judged by itself. |
//!
//! A request is [certainly the same](identity::Identity) only if the code between the layers passes it on,
//! with its origin and its extensions.
//!
//! While an inner call runs, the outer one does not apply the default attempt timeout. It sends no hedge
//! once the inner one retries, and does not repeat a request that the inner policy forbids to repeat. If an
//! inner call waits for readiness or for its turn, the outer call's default total timeout starts again
//! afterwards. Set a `total_timeout` for a fixed end.

pub(super) mod frame;
pub(super) mod identity;
pub(super) mod link;
pub(super) mod notes;

use std::mem;
use std::sync::{Arc, Mutex};

use tracing::span::{self, Span};

use self::frame::Running;
use self::link::OuterAttempt;
use self::notes::{Frame, InnerCall, Known, Need, Notes, SendState, Shared, Stage};
use super::CallSpec;
use super::attempt::RunningAttempt;
use super::deadlines::Deadlines;
use super::limits::CallLimits;
use crate::classify::{IdempotencyRules, Safety};
use crate::rt::Instant;
use crate::shared::{Key, Pause};
use crate::sync::lock;
use crate::types::{Erased, Outcome, Report, TierPin};

/// One call's links to the call around it, and to those inside it.
#[derive(Default)]
pub(super) struct Nesting {
    outer: Option<Box<Link>>,
    inner: Option<Arc<Mutex<Shared>>>,
    is_inner_waiting: bool,
}

struct Link {
    attempt: OuterAttempt,
    /// This call's key in `Notes::running`.
    id: u64,
    has_same_target: bool,
    is_same_request: bool,
}

/// An attempt runs on this thread, and in its span, until this is dropped.
pub(crate) struct Entered<'a> {
    _span: Option<span::Entered<'a>>,
    _running: Running<'a>,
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
        shared.links += 1;
        let (id, mut notes) = (shared.links, shared.notes(attempt.1));
        if let Some(notes) = &mut notes {
            notes.running.push(InnerCall {
                id,
                stage: Stage::Ended,
                pins: Vec::new(),
                waits_until: None,
            });
        }
        let first = notes.filter(|notes| has_same_target && notes.same.is_none());
        let is_same_request = first.is_some();
        if let Some(notes) = first {
            notes.same = Some(Report {
                request,
                ..Report::unstarted(Outcome::Success)
            });
            shared.ended.forbids_repeating |= forbids_repeating(spec);
        }
        self.outer = Some(Box::new(Link {
            attempt: attempt.clone(),
            id,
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

    /// Enters the span of an `attempt`, and lets the calls inside it find this one. Its call has `spent`
    /// this many attempts, that one included.
    #[inline(always)] // It runs before each poll, and is mostly a few tests.
    pub(super) fn enter<'a>(
        &'a mut self,
        spec: &CallSpec,
        attempt: &'a RunningAttempt,
        spent: u32,
    ) -> Entered<'a> {
        if self.outer.is_some() || self.inner.is_some() {
            self.pass_on(&Frame::new(spec, attempt, spent));
        }
        Entered {
            _running: Running::new(spec, attempt, spent, &mut self.inner),
            _span: attempt.span.as_deref().map(Span::enter),
        }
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
        let furthest = |notes: &mut Notes| notes.running.iter().map(|it| it.stage).max();
        let stage = self
            .inner
            .as_ref()
            .and_then(|it| lock(it).notes(id).and_then(furthest));
        stage.unwrap_or(Stage::Ended)
    }

    /// What a layer inside the attempt `id` has asked for, and whether nothing of that attempt can have been applied.
    pub(super) fn take_need(&self, id: u32) -> Option<(Need, bool)> {
        let mut shared = lock(self.inner.as_ref()?);
        let notes = shared.notes(id)?;
        let is_held = notes.send_state == Some(SendState::Held);
        let is_in_doubt = notes.is_in_doubt || notes.has_sent_again || notes.same.is_some();
        Some((notes.need.take()?, is_held && !is_in_doubt))
    }

    /// Records the `account` that a layer inside has named, and returns the one before.
    pub(super) fn replace_account(&mut self, account: Key) -> Key {
        mem::replace(
            &mut lock(self.inner.get_or_insert_default()).account,
            account,
        )
    }

    /// Takes the notes of an attempt that has ended. The call counts its inner attempts itself.
    pub(super) fn end(&mut self, id: u32) -> Option<Erased<Box<Notes>>> {
        let shared = &mut *lock(self.inner.as_ref()?);
        let notes = shared.attempts.extract_if(.., |it| it.id == id).next()?;
        shared.ended.add_notes(&notes);
        shared.ended.attempts = 0;
        Some(Erased::new(Box::new(notes)))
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
            limits.stages.iter_mut().for_each(|it| it.skip_pacing());
        }
        limits.waits.merge(&known.waits, now);
        // A read is bound only by its own redirect, and not by the writes of other calls.
        if spec.rules.is_read {
            known.pins.clear();
        }
        known.add_pins(spec.rules.resend.as_ref().map_or(&[], |it| &it.pins));
        limits.update(|state| state.outer_pins = mem::take(&mut known.pins).into());
        known
    }

    /// Keeps the default total timeout from running while that of an inner call is suspended, and
    /// passes the same on to the outer call.
    pub(super) fn share_waiting(&mut self, deadlines: &mut Deadlines) {
        if let Some(shared) = self.inner.as_deref().map(lock) {
            let calls = shared.attempts.iter().flat_map(|it| &it.running);
            let latest = calls.filter_map(|it| it.waits_until).max();
            if mem::replace(&mut self.is_inner_waiting, latest.is_some()) && latest.is_none() {
                deadlines.resume(Instant::now());
            }
            deadlines.suspend(latest);
        }
        if let Some((link, until)) = self.outer.as_ref().zip(deadlines.waited_until()) {
            let note = |call: &mut InnerCall| call.waits_until = Some(until);
            link.attempt.note(|notes| _ = notes.call(link.id).map(note));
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
        pins.extend(limits.read(|it| it.pin));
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
        let Some(notes) = shared.notes(link.attempt.1) else {
            // The call has outlived its attempt.
            return shared.ended.add_pins(&pins);
        };
        if let Some(call) = notes.call(link.id) {
            (call.stage, call.pins) = (stage, pins);
        }
        if link.is_same_request {
            // The outer call has counted the first attempt itself.
            notes.known.attempts = report.attempts.saturating_sub(1);
            notes.known.may_have_applied = report.may_have_applied;
            notes.known.waits.merge(&limits.waits, now);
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

impl Drop for Link {
    fn drop(&mut self) {
        self.attempt.note(|notes| {
            if let Ok(index) = notes.running.binary_search_by_key(&self.id, |it| it.id) {
                notes.known.add_pins(&notes.running.remove(index).pins);
            }
        });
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
    use crate::call::FirstAttempt;
    use crate::policy::Policy;
    use crate::shared::Key;

    fn spec(uri: &str) -> CallSpec {
        let mut request = http::Request::get(uri).body(()).unwrap();
        FirstAttempt::new(&mut request, Policy::new(), Key::default(), Instant::now())
            .base
            .spec
    }

    fn inside<T>(nesting: &mut Nesting, uri: &str, spent: u32, work: impl FnOnce() -> T) -> T {
        let attempt = RunningAttempt::new(None, Upload::InMemory(0), Instant::now());
        let _entered = nesting.enter(&spec(uri), &attempt, spent);
        work()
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

//! One call's way through the paced gates.

use std::mem;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use super::Pacing;
use super::blame::EarlierRefusals;
use super::configured::{Configured, Slot};
use super::first::FirstTurn;
use super::fleet::{Share, sync};
use super::keys::{PacedGate, discord_resource};
use super::learnt::Learnt;
use super::permit::PacingPermit;
use super::queue::{COME_BACK_AFTER, Limit, PacedQueue, PacedRequest, WaitBounds};
use super::started::ADOPTED;
use crate::rt::{Instant, after};
use crate::shared::CallInfo;
use crate::shared::changes::Changes;
use crate::shared::gate::{Answer, Waiter};
use crate::shared::precedence::Load;
use crate::shared::{Cause, Feedback, Key, Refusals};
#[cfg(feature = "metrics-0_25")]
use crate::types::QuotaSnapshot;
use crate::types::{State, Tier};

/// Gives the key of a call's route, which is made only if it is needed.
type Route<'a> = &'a mut dyn FnMut() -> Key;

/// One call's places at the gates of its key.
///
/// It waits at one of them at a time. While it waits at the second, it keeps any offer of the
/// first, so that the calls behind it do not all move from one queue to the other at each turn.
pub(crate) struct Paced {
    pacing: Pacing,
    /// Absent if there is no room for its key.
    learnt: Option<Waiter<PacedQueue<Learnt>>>,
    /// The key of that gate.
    quota: Key,
    configured: Option<Waiter<PacedQueue<Configured>>>,
    waits_for_configured: bool,
    has_place: bool,
    /// Whether it has neither waited nor been answered. An attempt that is taken back unsent changes nothing.
    is_new: bool,
    refusals: EarlierRefusals,
    /// Whether its key was overloaded when its last attempt ended.
    pub(crate) is_overloaded: bool,
    started: Instant,
    timing: Timing,
}

/// The timeouts of a call that time in a queue does not move.
#[derive(Clone, Copy)]
pub(crate) struct Timing {
    /// The last time at which an attempt is worth sending.
    pub(crate) last_start: Option<Instant>,
    pub(crate) deadline: Option<Instant>,
    /// How long an attempt may take.
    pub(crate) timeout: Option<Duration>,
}

/// What a call has already at the gates after the first.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Later {
    Nothing,
    /// A place in the queue of a circuit.
    Place,
    /// Its turn under the stated limits.
    Turn,
}

impl Paced {
    pub(crate) fn new(pacing: &Pacing, timing: Timing, call: &dyn CallInfo, now: Instant) -> Self {
        let mut paced = Self {
            pacing: pacing.clone(),
            learnt: None,
            quota: Key::default(),
            configured: None,
            waits_for_configured: false,
            has_place: false,
            is_new: true,
            refusals: EarlierRefusals::default(),
            is_overloaded: false,
            started: now,
            timing,
        };
        paced.find_gates(call, now);
        paced
    }

    /// Takes on the place of a call's `first` turn. Returns the permit of its attempt, if that runs.
    pub(crate) fn take_over(&mut self, first: &mut FirstTurn) -> Option<PacingPermit> {
        let waiter = self.learnt.as_mut()?;
        mem::swap(waiter, &mut first.waiter);
        self.is_new = !first.was_held;
        let running = (waiter.gate.clone(), first.sent.take()?);
        self.has_place = true;
        Some(PacingPermit {
            learnt: Some(Box::new(running)),
            slot: None,
        })
    }

    /// Moves to the `pacing` that a reload has brought.
    pub(crate) fn follow(&mut self, pacing: Pacing, call: &dyn CallInfo, now: Instant) {
        if !pacing.0.is_same(&self.pacing.0) {
            self.pacing = pacing;
            self.find_gates(call, now);
        }
    }

    pub(crate) fn changes(&self) -> &Changes {
        &self.pacing.keys().learnt.changes
    }

    pub(crate) fn is_too_costly(&self) -> bool {
        let cost = self.configured.as_ref().and_then(Waiter::cost);
        cost.is_some() && self.pacing.0.config().is_exceeded_by(cost)
    }

    /// Finds the gates of its account in the primary tier.
    fn find_gates(&mut self, call: &dyn CallInfo, now: Instant) {
        let (keys, config) = (self.pacing.keys(), self.pacing.0.config());
        let fresh = || (Configured::new(config, now), keys.reporter(call));
        let configured = config
            .has_limits()
            .then(|| keys.configured.gate(call.scope().partition, now, fresh));
        let has_room = !matches!(configured, Some(None));
        let learnt = has_room.then(|| keys.account_gate(call, now));
        let (priority, cost) = (call.priority(), call.cost());
        self.learnt = Waiter::at(learnt.flatten(), self.learnt.take(), priority, cost);
        self.configured = Waiter::at(configured.flatten(), self.configured.take(), priority, cost);
        self.quota = call.scope().account;
        if let Some(waiter) = self.configured.as_ref().filter(|_| config.fleet.is_some()) {
            sync::attach(&waiter.gate, call);
        }
    }

    /// The key and the gate of the quota that the call counts toward in a `tier`, unless it is at that gate.
    fn other_gate(
        &self,
        tier: Tier,
        route: Route<'_>,
        call: &dyn CallInfo,
        now: Instant,
    ) -> Option<(Key, PacedGate<Learnt>)> {
        let (keys, account) = (self.pacing.keys(), call.scope().account);
        let bucket = keys.bucket(|| Key::of(&(call.scope().origin, route())), now);
        // Most calls are at their account's gate, and stay there.
        if bucket.is_none() && tier == Tier::Primary && self.quota == account {
            return None;
        }
        let object = bucket
            .as_ref()
            .and_then(|_| discord_resource(call.uri().path()));
        let name = bucket.or((tier == Tier::Fallback).then(|| "fallback".into()));
        let key = name.as_ref().map_or(account, |name| {
            Key::of(&(account, tier as u8, name, object))
        });
        let fresh = || {
            let whole = keys.reporter(call);
            let part = name
                .as_ref()
                .map(|name| whole.of_part(name, State::QuotaAvailable));
            (Learnt::new(tier, now), part.unwrap_or(whole))
        };
        let gate = (key != self.quota).then(|| keys.learnt.gates.gate(key, now, fresh));
        Some(key).zip(gate.flatten())
    }

    /// Moves to the gate of the quota that the call counts toward in a `tier`.
    pub(crate) fn choose_gate(
        &mut self,
        tier: Tier,
        route: Route<'_>,
        call: &dyn CallInfo,
        now: Instant,
    ) {
        let other = self.other_gate(tier, route, call, now);
        if let Some(((key, gate), waiter)) = other.zip(self.learnt.as_mut()) {
            // All that wait with it may follow at once.
            if waiter.has_place() {
                gate.update(|paced, queue| paced.limit.expect_queue(queue, now));
            }
            waiter.move_to(&gate);
            self.quota = key;
        }
    }

    /// Tells its gate that many calls may follow it at once.
    pub(crate) fn expect_queue(&self, now: Instant) {
        if let Some(waiter) = &self.learnt {
            (waiter.gate).update(|paced, queue| paced.limit.expect_queue(queue, now));
        }
    }

    /// Moves what holds the call to a bucket of its own, if another route has caused that. Returns whether it has.
    pub(crate) fn set_apart(
        &self,
        tier: Tier,
        route: Route<'_>,
        call: &dyn CallInfo,
        now: Instant,
    ) -> bool {
        let isolate = |paced: &mut PacedQueue<Learnt>, _: &mut _| {
            let isolated = (
                paced.limit.refused_routes.isolate(&mut *route)?,
                paced.limit.take_rate(now),
            );
            paced.report(now);
            Some(isolated)
        };
        let Some(((route, name), rate)) =
            self.learnt.as_ref().and_then(|it| it.gate.update(isolate))
        else {
            return false;
        };
        let key = Key::of(&(call.scope().origin, route));
        self.pacing.keys().name_bucket(key, &name, true, now);
        if let Some((_, gate)) = self.other_gate(tier, &mut || route, call, now) {
            gate.update(|paced, _| paced.limit.give_rate(rate));
        }
        true
    }

    /// How long the refusals of a `tier` would hold the call.
    pub(crate) fn refusal_wait(
        &self,
        tier: Tier,
        route: Key,
        call: &dyn CallInfo,
        now: Instant,
    ) -> Option<Duration> {
        let other = self.other_gate(tier, &mut || route, call, now);
        let gate = other
            .as_ref()
            .map_or(&self.learnt.as_ref()?.gate, |it| &it.1);
        Some(gate.update(|paced, _| paced.limit.refusal_wait(now)))
    }

    /// `None` without a fleet.
    fn share(&self) -> Option<Share> {
        let waiter = (self.pacing.0.config().fleet.as_ref()).and(self.configured.as_ref())?;
        (waiter.gate).update(|it, _| Some(it.limit.membership.as_ref()?.share()))
    }

    /// When the call must leave a queue, if its `max_wait` lasts `until` then.
    pub(crate) fn leave_by(&self, until: Instant) -> Instant {
        until.min(self.timing.last_start.unwrap_or(until))
    }

    /// Whether its wait has left the call too little time for an answer with this `latency`.
    pub(crate) fn is_too_late_for(&self, latency: Duration, now: Instant) -> bool {
        !self.is_new && (self.timing.deadline).is_some_and(|end| end - now < latency)
    }

    /// Where the call stands in a queue, and how long it can stay. `None` if there is no room for its key.
    fn bounds(&self, leave_by: Option<Instant>, later: Later, now: Instant) -> Option<WaitBounds> {
        let learnt = self.learnt.as_ref()?;
        let total = (self.timing.deadline).map_or(Duration::ZERO, |end| end - self.started);
        let last_chance = self.timing.deadline.map(|end| {
            let stated =
                (self.configured.as_ref()).map(|it| it.gate.update(|it, _| it.limit.answer_time));
            let known = stated
                .into_iter()
                .chain([learnt.gate.update(|it, _| it.limit.answer_time())]);
            let needed = known.map(|it| it.of_call(total)).max();
            end.checked_sub(needed.unwrap_or_default()).unwrap_or(now)
        });
        Some(WaitBounds {
            rank: learnt.rank(),
            cost: learnt.cost(),
            share: self.share().unwrap_or_default(),
            leave_by: leave_by.map(|until| self.leave_by(until)),
            last_chance,
            total,
            other_back_by: None,
            has_place: self.has_place || learnt.goes_first(),
            has_passed: later != Later::Nothing,
            is_new: self.is_new,
            is_suspect: self.refusals.is_suspect(),
            max_queued: match learnt.goes_first() {
                true => usize::MAX,
                false => self.pacing.0.config().max_queued,
            },
        })
    }

    /// Asks each gate, and last `may_go_on`. A turn is taken at all of them or at none. A call that can
    /// wait must `leave_by` the end of its `max_wait`. `other_back_by` is as in [`WaitBounds`].
    pub(crate) fn admit(
        &mut self,
        leave_by: Option<Instant>,
        other_back_by: Option<Instant>,
        later: Later,
        may_go_on: &mut dyn FnMut() -> bool,
        now: Instant,
    ) -> Answer<PacingPermit> {
        let bounds = self.bounds(leave_by, later, now);
        let Some((bounds, learnt)) = bounds.zip(self.learnt.as_mut()) else {
            return Answer::Reject(COME_BACK_AFTER);
        };
        let (mut second, mut slot) = (Answer::WhenReady, None);
        let has_passed =
            bounds.has_passed || self.configured.as_ref().is_some_and(Waiter::has_place);
        let mut ask_second = || {
            let Some(waiter) = self.configured.as_mut().filter(|_| later != Later::Turn) else {
                return may_go_on();
            };
            match waiter.admit(&mut PacedRequest::new(bounds, may_go_on), now) {
                Answer::Go(()) => slot = Some(Slot(waiter.gate.clone())),
                Answer::WhenReady => {}
                Answer::Wait(until) => second = Answer::Wait(until),
                Answer::Reject(wait) => second = Answer::Reject(wait),
            }
            slot.is_some()
        };
        let outer_bounds = WaitBounds {
            has_passed,
            other_back_by,
            ..bounds
        };
        let mut request = PacedRequest::new(outer_bounds, &mut ask_second);
        let (first, ahead) = (learnt.admit(&mut request, now), request.ahead);

        self.waits_for_configured = matches!(second, Answer::Wait(_));
        let answer = match first {
            Answer::Go(sent) => Answer::Go(PacingPermit {
                learnt: Some(Box::new((learnt.gate.clone(), sent))),
                slot,
            }),
            Answer::WhenReady => second,
            Answer::Wait(until) => self.wait_behind(ahead, until, bounds, now),
            Answer::Reject(wait) => Answer::Reject(wait),
        };
        self.is_new &= !matches!(answer, Answer::Wait(_));
        self.has_place |= !matches!(answer, Answer::WhenReady);
        answer
    }

    /// Moves the `permit` of an unsent attempt to the call's present quota, if that has a turn now.
    ///
    /// It keeps its turn under the stated limits, which a fleet could not give back.
    pub(crate) fn renew(&mut self, permit: &mut PacingPermit, now: Instant) -> bool {
        let Answer::Go(mut other) = self.admit(None, None, Later::Turn, &mut || true, now) else {
            return false;
        };
        mem::swap(&mut permit.learnt, &mut other.learnt);
        other.refund(now);
        true
    }

    /// Waits at the first gate, unless the calls `ahead` there will use up the second for too long.
    fn wait_behind(
        &mut self,
        ahead: Load,
        until: Instant,
        bounds: WaitBounds,
        now: Instant,
    ) -> Answer<PacingPermit> {
        let Some(waiter) = &mut self.configured else {
            return Answer::Wait(until);
        };
        waiter.leave();
        let wait = waiter.gate.update(|paced, queue| {
            let ahead = (!bounds.has_place).then(|| ahead + queue.up_to(bounds.rank));
            paced
                .limit
                .least_wait(ahead.unwrap_or_default() + Load::of(bounds.cost), now)
        });
        match Some(after(now, wait)) <= bounds.leave_by {
            true => Answer::Wait(until),
            false => Answer::Reject(wait),
        }
    }

    /// Whether an attempt that hangs `since` then is to give up its place under `max_in_flight`.
    ///
    /// If all places are taken by such attempts, none of their copies could ever go. So the newest one
    /// gives way, if answers are known to be quicker. Each copy that is answered then frees more.
    pub(crate) fn must_make_room(&self, since: Instant, now: Instant) -> bool {
        let Some((learnt, configured)) = self.learnt.as_ref().zip(self.configured.as_ref()) else {
            return false;
        };
        learnt
            .gate
            .update(|it, _| it.limit.answers_within((now - since) / 2))
            && configured
                .gate
                .update(|it, _| it.limit.take_stall(since, now))
    }

    /// Waits for an offer, after [`Answer::Wait`].
    pub(crate) fn poll_offer(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        match (&mut self.learnt, &mut self.configured) {
            (_, Some(waiter)) if self.waits_for_configured => waiter.poll_offer(cx),
            (Some(waiter), _) => waiter.poll_offer(cx),
            (None, _) => Poll::Ready(()),
        }
    }

    pub(crate) fn leave(&mut self) {
        self.learnt.iter_mut().for_each(Waiter::leave);
        self.configured.iter_mut().for_each(Waiter::leave);
    }

    /// Puts the call behind all others of its priority.
    pub(crate) fn go_to_back(&mut self) {
        self.learnt.iter_mut().for_each(|it| it.failed(true));
        self.configured.iter_mut().for_each(|it| it.failed(true));
    }

    /// Moves the call and its attempt with this `pass` to the gate of their quota in a `tier`. The attempt may have
    /// passed another, as a route's first ones and the probes of another tier do.
    pub(crate) fn move_attempt(
        &mut self,
        pass: &mut PacingPermit,
        tier: Tier,
        route: Route<'_>,
        call: &dyn CallInfo,
        now: Instant,
    ) {
        self.choose_gate(tier, route, call, now);
        if let Some(((gate, sent), own)) = pass.learnt.as_deref_mut().zip(self.learnt.as_ref())
            && !Arc::ptr_eq(gate, &own.gate)
        {
            let has_queue = gate.update(|paced, queue| {
                paced.limit.forget(*sent);
                queue.len() > 0
            });
            *gate = own.gate.clone();
            *sent = gate.update(|paced, _| paced.limit.adopt(sent.cost, has_queue));
        }
    }

    /// Learns from the `reply` to the attempt that went with this `pass`.
    pub(crate) fn record(
        &mut self,
        pass: &mut PacingPermit,
        reply: &Feedback,
        tier: Tier,
        route: Route<'_>,
        call: &dyn CallInfo,
    ) -> Refusals {
        if pass.learnt.is_none() {
            return Refusals::Unknown;
        }
        let now = reply.ended;
        self.is_new = false;
        if let Some(name) = reply.quotas.as_ref().and_then(|it| it.bucket.as_ref()) {
            let route = Key::of(&(call.scope().origin, route()));
            self.pacing.keys().name_bucket(route, name, false, now);
        }
        self.move_attempt(pass, tier, route, call, now);
        let Some((gate, mut sent)) = pass.learnt.take().map(|it| *it) else {
            return Refusals::Unknown;
        };
        sent.was_mostly_queued = reply.started - self.started > reply.latency;
        let max_wait = self.pacing.longest_wait();
        let refusals = gate.update(|paced, queue| {
            sent.is_route_refused =
                reply.is_refusal() && paced.limit.refused_routes.contains(route());
            let was_test = paced.record(
                sent,
                self.refusals,
                reply,
                self.timing.timeout,
                max_wait,
                queue,
            );
            let learnt = &mut paced.limit;
            self.is_overloaded = learnt.is_overloaded();
            if reply.is_refusal() && !was_test {
                (learnt.refused_routes).refused(route(), || call.name().route_text());
                return learnt.blame.judge(&mut self.refusals, now);
            }
            if reply.is_accepted() {
                learnt.refused_routes.accepted(route);
            }
            Refusals::Unknown
        });
        if let Some(waiter) = &self.configured {
            let answer_time = gate.update(|it, _| it.limit.answer_time());
            (waiter.gate).update(|it, _| it.limit.answer_time = answer_time);
        }
        if reply.cause == Cause::Shed {
            self.refusals.times_shed = self.refusals.times_shed.saturating_add(1);
        }
        // A gate finds a run only among its own attempts, so the call's next refusal must count there.
        if sent.ahead == ADOPTED {
            self.refusals = EarlierRefusals::default();
        }
        // A call that fails for a fault of its own must not be every probe.
        if let Some(waiter) = self.learnt.as_mut().filter(|_| !reply.is_accepted()) {
            waiter.failed(sent.is_probe || self.refusals.is_suspect());
        }
        refusals
    }

    /// Those of its gates.
    #[cfg(feature = "metrics-0_25")]
    pub(crate) fn snapshots(&self, now: Instant) -> impl Iterator<Item = QuotaSnapshot> {
        fn of<L: Limit>(
            waiter: &Option<Waiter<PacedQueue<L>>>,
            now: Instant,
        ) -> Option<QuotaSnapshot> {
            Some((waiter.as_ref()?.gate).update(|it, queue| it.snapshot(queue, now)))
        }
        of(&self.learnt, now)
            .into_iter()
            .chain(of(&self.configured, now))
    }
}

//! The policy of a paced gate, whatever its limit is: by priority and then first in, first out, with
//! bounds on the wait and the length.

use std::time::Duration;

use super::fleet::Share;
use crate::rt::{Instant, after, earlier};
use crate::shared::balance::trials::TRIAL_GAP;
use crate::shared::changes::Reporter;
use crate::shared::gate::{Answer, Pick, Queue, QueuePolicy, WaiterState};
use crate::shared::precedence::{GivenCost, Load};
use crate::types::{QuotaSnapshot, State};

/// What a rejected call is told to wait, if nothing better is known.
pub(super) const COME_BACK_AFTER: Duration = Duration::from_secs(1);

const NOTABLE_WAIT: Duration = Duration::from_millis(100);

/// A call that has less time than this left is *urgent*. A rate that is only a guess holds it back
/// less, since a refusal loses no more than a wait until its deadline would.
const URGENT: Duration = Duration::from_secs(5);
/// While a limit holds calls only as a precaution, they are urgent after one of so many parts of their total time.
/// That is a little longer than it takes to find a queue at the server.
const PRECAUTION_PARTS: u32 = 6;

/// The bits of a lane.
const URGENT_LANE: usize = 1;
const SUSPECT_LANE: usize = 2;

/// Says when the next attempt may start.
pub(super) trait Limit: Send + 'static {
    /// What an attempt holds while it runs.
    type Permit;

    /// Whether it is a guess. Then urgent calls wait less for it.
    const IS_INFERRED: bool = false;

    /// `None` until an attempt has ended. A time in the past is now.
    fn next_turn(&self, is_urgent: bool, cost: GivenCost) -> Option<Instant>;

    /// Since when it holds calls as a precaution, because nothing is known yet. Urgent calls do not wait for that.
    fn precaution_since(&self) -> Option<Instant>;

    /// How long a call is sure to wait, if it is the last of this `line`.
    fn least_wait(&self, line: Load, now: Instant) -> Duration;

    /// Which waiter gets the next turn.
    fn pick(&self) -> Pick;

    /// Notes that a call asks for a turn, while so many `others` wait.
    fn asked(&mut self, call: &WaitBounds, others: usize, now: Instant);

    fn start(&mut self, cost: GivenCost, now: Instant) -> Self::Permit;

    /// Its state, and the reason for that.
    fn state(&self, now: Instant) -> (State, &'static str);

    /// Adds its limits, and its attempts in flight.
    fn describe(&self, snapshot: &mut QuotaSnapshot);

    /// Whether nothing of use is lost with it. If `is_room_needed`, whether it holds no call back.
    fn is_idle(&self, is_room_needed: bool, now: Instant) -> bool;
}

/// A queue in front of a [`Limit`].
pub(super) struct PacedQueue<L> {
    pub(super) limit: L,
    pub(super) reporter: Reporter,
    /// The longest wait that the waiters have been told of.
    announced: Duration,
    /// When a waiter is woken to see whether its other tier is back. If it goes there, the next one is.
    recheck: Option<Instant>,
}

/// An attempt that asks to go.
pub(super) struct PacedRequest<'a> {
    pub(super) bounds: WaitBounds,
    /// Asks all that comes after this gate. The turn is taken only if that lets the attempt go too.
    pub(super) may_go_on: &'a mut dyn FnMut() -> bool,
    /// Set to the calls that are ahead of one that has to wait.
    pub(super) ahead: Load,
    is_urgent: bool,
}

/// Where a call stands in a queue, and how long it can stay.
#[derive(Clone, Copy, Default)]
pub(super) struct WaitBounds {
    /// `None` for a hedge, which never queues.
    pub(super) leave_by: Option<Instant>,
    /// When it must be sent for its answer to come before its deadline.
    pub(super) last_chance: Option<Instant>,
    /// The time from its start to that deadline.
    pub(super) total: Duration,
    /// Present while its other tier is down. Until this time it counts on that one's return, however long the wait here is.
    pub(super) other_back_by: Option<Instant>,
    /// Whether it has a place ahead of the new calls.
    pub(super) has_place: bool,
    /// Whether it has neither waited nor been answered.
    pub(super) is_new: bool,
    /// It has been refused again and again while others passed, so it waits behind all that have not.
    pub(super) is_suspect: bool,
    pub(super) rank: usize,
    pub(super) cost: GivenCost,
    pub(super) share: Share,
    /// It joins no queue in which this many would be ahead of it.
    pub(super) max_queued: usize,
    /// Whether it has passed this queue, and now has a place in a later one. If it had to queue here
    /// again, the two gates could send it back and forth for ever.
    pub(super) has_passed: bool,
}

impl<'a> PacedRequest<'a> {
    pub(super) fn new(bounds: WaitBounds, may_go_on: &'a mut dyn FnMut() -> bool) -> Self {
        Self {
            bounds,
            may_go_on,
            ahead: Load::default(),
            is_urgent: false,
        }
    }
}

impl<L: Limit> PacedQueue<L> {
    pub(super) fn new((limit, reporter): (L, Reporter)) -> Self {
        Self {
            limit,
            reporter,
            announced: Duration::ZERO,
            recheck: None,
        }
    }

    /// Reports the limit's state, if that has changed.
    pub(super) fn report(&mut self, now: Instant) {
        let (state, reason) = self.limit.state(now);
        self.reporter.set(state, reason);
    }

    pub(super) fn snapshot(&mut self, queue: &Queue, now: Instant) -> QuotaSnapshot {
        self.report(now);
        let mut snapshot = QuotaSnapshot {
            origin: self.reporter.origin.to_string(),
            bucket: self.reporter.part.as_deref().map(str::to_owned),
            state: self.reporter.state,
            reason: self.reporter.reason,
            rate: None,
            max_in_flight: None,
            remaining: None,
            in_flight: 0,
            waiting: queue.len(),
            fleet: None,
        };
        self.limit.describe(&mut snapshot);
        snapshot
    }

    /// From when a call with these `bounds` is urgent.
    fn urgent_from(&self, bounds: &WaitBounds, now: Instant) -> Option<Instant> {
        let last_chance = bounds.last_chance?;
        match self.limit.precaution_since() {
            Some(since) => Some(after(since, bounds.total / PRECAUTION_PARTS)),
            None => L::IS_INFERRED.then(|| last_chance.checked_sub(URGENT).unwrap_or(now)),
        }
    }

    /// Makes the waiters ask again if the `wait` for the next turn has grown, since some may then
    /// be out of time or better off elsewhere. It must double, so that this is rare.
    pub(super) fn announce(&mut self, wait: Duration, queue: &mut Queue) {
        if queue.len() == 0 {
            self.announced = Duration::ZERO;
        } else if wait >= NOTABLE_WAIT.max(self.announced.saturating_mul(2)) {
            self.announced = wait;
            queue.offer_all();
        }
    }
}

impl<L: Limit> QueuePolicy for PacedQueue<L> {
    type Request<'a> = PacedRequest<'a>;
    type Permit = L::Permit;

    fn lane(&self, request: &PacedRequest<'_>) -> usize {
        let is_suspect = request.bounds.is_suspect;
        URGENT_LANE * usize::from(request.is_urgent) + SUSPECT_LANE * usize::from(is_suspect)
    }

    fn priority(&self, lane: usize) -> usize {
        usize::from(lane & SUSPECT_LANE == 0)
    }

    fn pick(&self) -> Pick {
        self.limit.pick()
    }

    fn next_turn(&self, lane: usize, cost: GivenCost) -> Option<Instant> {
        let turn = self.limit.next_turn(lane & URGENT_LANE != 0, cost);
        earlier(turn, self.recheck)
    }

    fn admit(
        &mut self,
        request: &mut PacedRequest<'_>,
        status: WaiterState,
        queue: &mut Queue,
        now: Instant,
    ) -> Answer<L::Permit> {
        let (bounds, is_inside) = (request.bounds, status != WaiterState::Outside);
        let others = queue.len() - usize::from(is_inside);
        // A call that goes without queueing is sent however little time it has, as without pacing.
        let is_hopeless = is_inside && bounds.last_chance.is_some_and(|last| last < now);
        let leave_by = bounds
            .leave_by
            .and(earlier(bounds.leave_by, bounds.last_chance));
        let is_due = is_inside && leave_by <= Some(now);
        let (own, queued) = (Load::of(bounds.cost), queue.up_to(bounds.rank));
        let is_alone = queued.calls == u64::from(is_inside);
        let is_first = is_alone || status == WaiterState::Offered || bounds.has_passed || is_due;

        self.limit.asked(&bounds, others, now);
        let urgent_from = self.urgent_from(&bounds, now);
        request.is_urgent = urgent_from.is_some_and(|from| from <= now);
        let turn = self.limit.next_turn(request.is_urgent, bounds.cost);
        if is_first && !is_hopeless && turn.is_some_and(|turn| turn <= now) {
            return match (request.may_go_on)() {
                true => Answer::Go(self.limit.start(bounds.cost, now)),
                false => Answer::WhenReady,
            };
        }
        request.ahead = if bounds.has_place {
            Load::default()
        } else {
            queued
        };
        let wait = self.limit.least_wait(request.ahead + own, now);
        let has_room = is_inside || queued.calls < bounds.max_queued as u64;
        let has_hope = |latest| after(now, wait) <= latest || Some(now) < bounds.other_back_by;
        match leave_by {
            Some(latest) if has_room && now < latest && has_hope(latest) => {
                let next = bounds.other_back_by.map(|_| after(now, TRIAL_GAP));
                self.recheck = self.recheck.filter(|at| now < *at).or(next);
                let urgent_from = urgent_from.filter(|_| !request.is_urgent);
                Answer::Wait(urgent_from.map_or(latest, |from| from.min(latest)))
            }
            _ => {
                let line = if is_inside { queued } else { queued + own };
                let wait = Some(self.limit.least_wait(line, now)).filter(|it| !it.is_zero());
                Answer::Reject(wait.unwrap_or(COME_BACK_AFTER))
            }
        }
    }
}

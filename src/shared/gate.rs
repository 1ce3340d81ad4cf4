//! The queue in which unsent attempts wait, and the policy that lets them out.
//!
//! The gate *offers* the turn to one waiter by taking it off the queue and waking it. That waiter
//! first waits for the inner service's readiness, and then asks the policy again. So an offer reserves
//! nothing, and a waiter that is too late goes back to its old place.
//!
//! These invariants hold whenever the lock is free:
//!
//! - If the policy has a turn for a waiter, then either an offer is less than [`OFFER_TIME`] old, or
//!   the timer is set for that turn. So no waiter has to ask again by itself.
//! - `Queue::places` and `Queue::ranks` count the waiters that are not [`WaiterState::Outside`].

use std::cell::LazyCell;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::mem;
use std::ops::RangeInclusive;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use super::precedence::{GivenCost, Load, RANKS, rank};
use crate::rt::{Alarm, Instant, after};
use crate::sync::lock;
use crate::types::Priority;

/// An offer that nobody has taken after this long also goes to the next waiter.
const OFFER_TIME: Duration = Duration::from_millis(50);

const LANES: usize = 4;

/// The search for the newest call skips at most this many of each rank that have failed.
const MAX_SKIPPED: usize = 1_024;

/// A state machine without I/O that says when an attempt may go.
pub(crate) trait QueuePolicy: Send + 'static {
    /// What the policy needs to know of an attempt.
    type Request<'a>;
    /// What an attempt holds while it runs.
    type Permit;

    /// Which of the [`LANES`] it waits in. Each lane is served by rank, and then first in, first out.
    fn lane(&self, _: &Self::Request<'_>) -> usize {
        0
    }

    /// Of the lanes that have a turn, one with a higher priority goes first. So a probe that costs
    /// nothing may leave before the head.
    fn priority(&self, _lane: usize) -> usize {
        0
    }

    /// Which waiter of a lane gets the turn.
    fn pick(&self) -> Pick {
        Pick::First
    }

    /// When a waiter with this `cost` may next go. [`admit`](Self::admit) must not make it wait after that time.
    fn next_turn(&self, lane: usize, cost: GivenCost) -> Option<Instant>;

    fn admit(
        &mut self,
        request: &mut Self::Request<'_>,
        status: WaiterState,
        queue: &mut Queue,
        now: Instant,
    ) -> Answer<Self::Permit>;
}

pub(crate) enum Answer<Permit> {
    Go(Permit),
    /// It could go, if the inner service were ready. Nothing is reserved for it.
    WhenReady,
    /// Wait for an offer, and ask again at this time if none has come.
    Wait(Instant),
    /// The call is rejected. It is worth coming back after this long.
    Reject(Duration),
}

/// The first in line may have failed for a fault of their own. So a probe is a call that is unlike them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Pick {
    First,
    /// The newest that has not failed, of the highest priority that has one.
    Newest,
    /// The one that has this share of the lane ahead of it.
    At(f64),
}

/// Where a call stands with a gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WaiterState {
    Outside,
    /// It has a place, but has not been polled since, so the gate cannot wake it.
    Reserved,
    Queued,
    Offered,
}

pub(crate) struct Gate<R>(Mutex<State<R>>);

struct State<R> {
    policy: R,
    queue: Queue,
}

#[derive(Default)]
pub(crate) struct Queue {
    /// The waiters of each lane, in the order in which they are served.
    waiters: [BTreeMap<WaiterId, (Waker, GivenCost)>; LANES],
    places: usize,
    ranks: [Load; RANKS],
    /// The latest offer, and when it expires.
    offer: Option<(WaiterId, Instant)>,
    /// It rings on the runtime of each waiter. Its waker is the gate's own, so no waiter has to be polled.
    timer: Alarm,
    /// Woken once the lock is free.
    to_wake: Vec<Waker>,
}

/// One call's link to a gate. It keeps its id between attempts, so a retry keeps its place.
pub(crate) struct Waiter<R: QueuePolicy> {
    pub(super) gate: Arc<Gate<R>>,
    place: Place,
}

struct Place {
    id: WaiterId,
    status: WaiterState,
    lane: u8,
    cost: GivenCost,
}

/// A rank, a number in the order of arrival, and a flag. Each waiting call has several, so they are one word.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct WaiterId(u64);

impl WaiterId {
    const RANK_SHIFT: u32 = u64::BITS - RANKS.ilog2();
    /// Set if its call has failed.
    const FAILED: u64 = 1;

    fn next(rank: usize) -> Self {
        static IDS: AtomicU64 = AtomicU64::new(0);
        Self(IDS.fetch_add(2, Relaxed) | Self::of_rank(rank).start().0)
    }

    fn rank(self) -> usize {
        (self.0 >> Self::RANK_SHIFT) as usize
    }

    fn of_rank(rank: usize) -> RangeInclusive<Self> {
        let first = (rank as u64) << Self::RANK_SHIFT;
        Self(first)..=Self(first | ((1 << Self::RANK_SHIFT) - 1))
    }

    fn has_failed(self) -> bool {
        self.0 & Self::FAILED != 0
    }
}

impl Pick {
    pub(super) fn newest_if(is_probe: bool) -> Self {
        if is_probe { Self::Newest } else { Self::First }
    }
}

struct TimerWaker<R>(Weak<Gate<R>>);

impl<R: QueuePolicy> Gate<R> {
    pub(super) fn new(policy: R) -> Arc<Self> {
        let queue = Queue::default();
        Arc::new(Self(Mutex::new(State { policy, queue })))
    }

    /// Whether anything but its owner has it: a call's waiter, or a running attempt.
    pub(super) fn is_used(self: &Arc<Self>) -> bool {
        Arc::strong_count(self) > 1
    }

    /// Applies `change`, and then makes whatever offer the policy allows.
    pub(super) fn update<T>(self: &Arc<Self>, change: impl FnOnce(&mut R, &mut Queue) -> T) -> T {
        let mut guard = lock(&self.0);
        let state = &mut *guard;
        let value = change(&mut state.policy, &mut state.queue);
        // Most calls meet an empty queue, and the benchmark of pacing shows the cost of searching it.
        let queue = &state.queue;
        if queue.places == 0 && queue.to_wake.is_empty() && !queue.timer.has_runtime() {
            return value;
        }
        state.advance(self);
        let to_wake = mem::take(&mut state.queue.to_wake);
        drop(guard);
        to_wake.into_iter().for_each(Waker::wake);
        value
    }
}

impl<R: QueuePolicy> State<R> {
    fn advance(&mut self, gate: &Arc<Gate<R>>) {
        let waker = || Arc::new(TimerWaker(Arc::downgrade(gate))).into();
        while let Some((turn, id, lane)) = self.next() {
            let now = Instant::now();
            let due = self
                .queue
                .offer
                .map_or(turn, |(_, expiry)| turn.max(expiry));
            if due <= now {
                let id = self.picked(lane, now).unwrap_or(id);
                let waiter = self.queue.waiters[lane].remove(&id);
                self.queue.to_wake.extend(waiter.map(|(waker, _)| waker));
                self.queue.offer = Some((id, after(now, OFFER_TIME)));
            } else if self.queue.timer.ring_by(now, due, waker) {
                return;
            } else if !self.queue.timer.has_runtime() {
                // The runtimes of all waiters have ended. One that has moved to another will join again.
                self.queue.offer_all();
            }
        }
        match self.queue.places {
            0 => self.queue.timer = Alarm::default(),
            _ => self.queue.timer.stop(),
        }
    }

    /// The waiter that gets the turn in place of the first, if the policy picks one.
    fn picked(&self, lane: usize, now: Instant) -> Option<WaiterId> {
        let waiters = &self.queue.waiters[lane];
        let (id, (_, cost)) = match self.policy.pick() {
            Pick::First => None,
            Pick::Newest => {
                let of_rank = |rank| {
                    waiters
                        .range(WaiterId::of_rank(rank))
                        .rev()
                        .take(MAX_SKIPPED)
                };
                // The calls that go first come last here, since a lookup may share the fault of its write.
                let mut newest = (1..RANKS).chain([0]).flat_map(of_rank);
                newest.find(|(id, _)| !id.has_failed())
            }
            Pick::At(share) => waiters.iter().nth((share * waiters.len() as f64) as usize),
        }?;
        (self.policy.next_turn(lane, *cost)? <= now).then_some(*id)
    }

    /// The time of the next turn, and the lane that has it with the id of its first waiter.
    fn next(&self) -> Option<(Instant, WaiterId, usize)> {
        let now = LazyCell::new(Instant::now);
        let heads = (0..LANES).filter_map(|lane| {
            let (id, (_, cost)) = self.queue.waiters[lane].first_key_value()?;
            Some((self.policy.next_turn(lane, *cost)?.max(*now), *id, lane))
        });
        heads.min_by_key(|&(turn, id, lane)| (turn, Reverse(self.policy.priority(lane)), id))
    }
}

impl Queue {
    /// How many calls have a place.
    pub(super) fn len(&self) -> usize {
        self.places
    }

    /// The calls with a place whose rank is this one, or is served before it.
    pub(super) fn up_to(&self, rank: usize) -> Load {
        self.ranks[..=rank]
            .iter()
            .fold(Load::default(), |sum, it| sum + *it)
    }

    /// The costs of the waiters that can be woken, lane by lane in the order in which they are served.
    pub(super) fn costs(&self) -> impl Iterator<Item = GivenCost> {
        self.waiters
            .iter()
            .flat_map(BTreeMap::values)
            .map(|(_, cost)| *cost)
    }

    /// Makes every waiter ask the policy again, because the terms of its wait have changed.
    pub(super) fn offer_all(&mut self) {
        let waiters = mem::take(&mut self.waiters);
        let waiters = waiters.into_iter().flat_map(BTreeMap::into_values);
        self.to_wake.extend(waiters.map(|(waker, _)| waker));
    }
}

impl<R: QueuePolicy> Waiter<R> {
    pub(super) fn new(gate: Arc<Gate<R>>) -> Self {
        Self::ranked(gate, Priority::Normal, None)
    }

    pub(super) fn ranked(gate: Arc<Gate<R>>, priority: Priority, cost: GivenCost) -> Self {
        let (id, status) = (WaiterId::next(rank(priority)), WaiterState::Outside);
        let place = Place {
            id,
            status,
            lane: 0,
            cost,
        };
        Self { gate, place }
    }

    /// A waiter at this `gate`, if there is one, with the id of any `old` one.
    pub(super) fn at(
        gate: Option<Arc<Gate<R>>>,
        old: Option<Self>,
        priority: Priority,
        cost: GivenCost,
    ) -> Option<Self> {
        let Some(mut waiter) = old else {
            return gate.map(|gate| Self::ranked(gate, priority, cost));
        };
        waiter.move_to(&gate?);
        Some(waiter)
    }

    /// Leaves its gate for another. Ids are in the order of arrival at any gate, so it keeps its own.
    pub(super) fn move_to(&mut self, gate: &Arc<Gate<R>>) {
        if !Arc::ptr_eq(&self.gate, gate) {
            self.leave();
            self.gate = gate.clone();
        }
    }

    /// Asks the policy whether an attempt may go, and takes or gives up a place to match.
    pub(super) fn admit(
        &mut self,
        request: &mut R::Request<'_>,
        now: Instant,
    ) -> Answer<R::Permit> {
        self.gate.update(|policy, queue| {
            let answer = policy.admit(request, self.place.status(queue), queue, now);
            match answer {
                Answer::WhenReady => {}
                Answer::Wait(_) => {
                    self.place.set_status(WaiterState::Reserved, queue);
                    self.place.lane = policy.lane(request) as u8;
                }
                Answer::Go(_) | Answer::Reject(_) => {
                    self.place.set_status(WaiterState::Outside, queue)
                }
            }
            answer
        })
    }

    /// Waits for an offer, after [`Answer::Wait`].
    pub(super) fn poll_offer(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        debug_assert!(self.has_place());
        self.gate.update(|_, queue| {
            if self.place.status(queue) == WaiterState::Offered {
                return Poll::Ready(());
            }
            queue.waiters[usize::from(self.place.lane)]
                .insert(self.place.id, (cx.waker().clone(), self.place.cost));
            queue.timer.join();
            self.place.status = WaiterState::Queued;
            Poll::Pending
        })
    }

    pub(super) fn has_place(&self) -> bool {
        self.place.status != WaiterState::Outside
    }

    pub(super) fn goes_first(&self) -> bool {
        self.rank() == 0
    }

    pub(super) fn rank(&self) -> usize {
        self.place.id.rank()
    }

    pub(super) fn cost(&self) -> GivenCost {
        self.place.cost
    }

    /// Gives up the place, if there is one. An offer passes on to the next waiter at once.
    pub(super) fn leave(&mut self) {
        if self.has_place() {
            (self.gate).update(|_, queue| self.place.set_status(WaiterState::Outside, queue));
        }
    }

    /// Marks a call that has failed. If it `goes_to_back`, it cannot keep the gate shut.
    pub(super) fn failed(&mut self, goes_to_back: bool) {
        self.leave();
        let id = self.place.id;
        let moved = goes_to_back.then(|| WaiterId::next(id.rank()));
        self.place.id = WaiterId(moved.unwrap_or(id).0 | WaiterId::FAILED);
    }
}

impl Place {
    fn status(&self, queue: &Queue) -> WaiterState {
        let is_listed = || queue.waiters[usize::from(self.lane)].contains_key(&self.id);
        match self.status {
            WaiterState::Queued if !is_listed() => WaiterState::Offered,
            status => status,
        }
    }

    /// Takes the call off the queue, and ends any offer that it has.
    fn set_status(&mut self, status: WaiterState, queue: &mut Queue) {
        // As in `Gate::update`: most calls never queue.
        if (self.status, status) == (WaiterState::Outside, WaiterState::Outside) {
            return;
        }
        queue.waiters[usize::from(self.lane)].remove(&self.id);
        queue.offer.take_if(|(id, _)| *id == self.id);
        let (load, own) = (&mut queue.ranks[self.id.rank()], Load::of(self.cost));
        if self.status == WaiterState::Outside {
            (queue.places, *load) = (queue.places + 1, *load + own);
        } else if status == WaiterState::Outside {
            (queue.places, *load) = (queue.places - 1, *load - own);
        }
        self.status = status;
    }
}

impl<R: QueuePolicy> Drop for Waiter<R> {
    fn drop(&mut self) {
        self.leave();
    }
}

impl<R: QueuePolicy> Wake for TimerWaker<R> {
    fn wake(self: Arc<Self>) {
        if let Some(gate) = self.0.upgrade() {
            gate.update(|_, _| ());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use super::*;
    use crate::testing::{ms, secs};

    /// Lets one attempt go each second, from this time on.
    struct EachSecond(Instant);

    impl QueuePolicy for EachSecond {
        type Request<'a> = ();
        type Permit = ();

        fn next_turn(&self, _: usize, _: GivenCost) -> Option<Instant> {
            Some(self.0)
        }

        fn admit(
            &mut self,
            (): &mut (),
            status: WaiterState,
            _: &mut Queue,
            now: Instant,
        ) -> Answer<()> {
            if status != WaiterState::Offered || now < self.0 {
                return Answer::Wait(now + secs(60));
            }
            self.0 = now + secs(1);
            Answer::Go(())
        }
    }

    /// Three waiters, in the order of their arrival, at a gate whose first turn is in a second.
    fn waiters() -> ([Waiter<EachSecond>; 3], Instant) {
        let start = Instant::now();
        let gate = Gate::new(EachSecond(start + secs(1)));
        ([(); 3].map(|()| Waiter::new(gate.clone())), start)
    }

    /// When the waiter gets through.
    async fn pass(waiter: &mut Waiter<EachSecond>) -> Instant {
        while let Answer::Wait(_) = waiter.admit(&mut (), Instant::now()) {
            poll_fn(|cx| waiter.poll_offer(cx)).await;
        }
        Instant::now()
    }

    #[tokio::test(start_paused = true)]
    async fn waiters_go_in_the_order_of_their_ids_and_a_retry_keeps_its_place() {
        let ([mut a, mut b, mut c], start) = waiters();
        let twice = async { [pass(&mut a).await, pass(&mut a).await] };
        let (c, b, a) = tokio::join!(pass(&mut c), pass(&mut b), twice);
        assert_eq!(
            [a[0], a[1], b, c].map(|at| at - start),
            [1, 2, 3, 4].map(secs)
        );
    }

    #[tokio::test(start_paused = true)]
    async fn an_offer_that_is_not_taken_passes_on() {
        let ([mut asleep, mut next, _], start) = waiters();
        asleep.admit(&mut (), start);
        assert!(
            asleep
                .poll_offer(&mut Context::from_waker(Waker::noop()))
                .is_pending()
        );
        assert_eq!(pass(&mut next).await - start, ms(1_000) + OFFER_TIME);

        let gate = next.gate.clone();
        drop(asleep);
        assert_eq!(gate.update(|_, queue| queue.len()), 0);
    }
}

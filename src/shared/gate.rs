//! The queue in which unsent attempts wait, and the rule that lets them out.
//!
//! The gate *offers* the turn to one waiter by taking it off the queue and waking it. That waiter
//! first waits for the inner service's readiness, and then asks the rule again. So an offer reserves
//! nothing, and a waiter that is too late goes back to its old place.
//!
//! These invariants hold whenever the lock is free:
//!
//! - If the rule has a turn for a waiter, then either an offer is less than [`OFFER_TIME`] old, or
//!   the timer is set for that turn. So no waiter has to ask again by itself.
//! - `Queue::places` counts the seats that are not [`Standing::Outside`].

use std::cell::LazyCell;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::mem;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use crate::rt::{Alarm, Instant, after};
use crate::sync::lock;

/// An offer that nobody has taken after this long also goes to the next waiter.
const OFFER_TIME: Duration = Duration::from_millis(50);

const LANES: usize = 4;

/// A state machine without I/O that says when an attempt may go.
pub(super) trait Rule: Send + 'static {
    /// What the rule needs to know of an attempt.
    type Request<'a>;
    /// What an attempt holds while it runs.
    type Pass;

    /// Which of the [`LANES`] it waits in. Each lane is first in, first out.
    fn lane(&self, _: &Self::Request<'_>) -> usize {
        0
    }

    /// Of the lanes that have a turn, one with a higher priority goes first. So a probe that costs
    /// nothing may leave before the head.
    fn priority(&self, _lane: usize) -> usize {
        0
    }

    /// When a waiter may next go. [`admit`](Self::admit) must not make it wait after that time.
    fn next_turn(&self, lane: usize) -> Option<Instant>;

    fn admit(
        &mut self,
        request: &mut Self::Request<'_>,
        standing: Standing,
        queue: &mut Queue,
        now: Instant,
    ) -> Answer<Self::Pass>;
}

pub(super) enum Answer<Pass> {
    Go(Pass),
    /// It could go, if the inner service were ready. Nothing is reserved for it.
    WhenReady,
    /// Wait for an offer, and ask again at this time if none has come.
    Wait(Instant),
    /// The call is rejected. It is worth coming back after this long.
    Reject(Duration),
}

/// Where a call stands with a gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Standing {
    Outside,
    /// It has a place, but has not been polled since, so the gate cannot wake it.
    Reserved,
    Queued,
    Offered,
}

pub(crate) struct Gate<R>(Mutex<State<R>>);

struct State<R> {
    rule: R,
    queue: Queue,
}

#[derive(Default)]
pub(crate) struct Queue {
    /// The waiters of each lane, in order of arrival.
    waiters: [BTreeMap<Ticket, Waker>; LANES],
    places: usize,
    /// The latest offer, and when it expires.
    offer: Option<(Ticket, Instant)>,
    /// It rings on the runtime of each waiter. Its waker is the gate's own, so no waiter has to be polled.
    timer: Alarm,
    /// Woken once the lock is free.
    to_wake: Vec<Waker>,
}

/// One call's link to a gate. It keeps its ticket between attempts, so a retry keeps its place.
pub(super) struct Seat<R: Rule> {
    pub(super) gate: Arc<Gate<R>>,
    place: Place,
}

struct Place {
    ticket: Ticket,
    standing: Standing,
    lane: u8,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Ticket(u64);

struct TimerWaker<R>(Weak<Gate<R>>);

impl<R: Rule> Gate<R> {
    pub(super) fn new(rule: R) -> Arc<Self> {
        Arc::new(Self(Mutex::new(State {
            rule,
            queue: Queue::default(),
        })))
    }

    /// Whether anything but its owner has it: a call's seat, or a running attempt.
    pub(super) fn is_used(self: &Arc<Self>) -> bool {
        Arc::strong_count(self) > 1
    }

    /// Applies `change`, and then makes whatever offer the rule allows.
    pub(super) fn update<T>(self: &Arc<Self>, change: impl FnOnce(&mut R, &mut Queue) -> T) -> T {
        let mut guard = lock(&self.0);
        let state = &mut *guard;
        let value = change(&mut state.rule, &mut state.queue);
        // Most calls meet an empty queue, and the benchmark of pacing shows the cost of searching it.
        if state.queue.places == 0
            && state.queue.to_wake.is_empty()
            && !state.queue.timer.has_runtime()
        {
            return value;
        }
        state.advance(self);
        let to_wake = mem::take(&mut state.queue.to_wake);
        drop(guard);
        to_wake.into_iter().for_each(Waker::wake);
        value
    }
}

impl<R: Rule> State<R> {
    fn advance(&mut self, gate: &Arc<Gate<R>>) {
        let waker = || Arc::new(TimerWaker(Arc::downgrade(gate))).into();
        while let Some((turn, ticket, lane)) = self.next() {
            let now = Instant::now();
            let due = self
                .queue
                .offer
                .map_or(turn, |(_, expiry)| turn.max(expiry));
            if due <= now {
                let waker = self.queue.waiters[lane].remove(&ticket);
                self.queue.to_wake.extend(waker);
                self.queue.offer = Some((ticket, after(now, OFFER_TIME)));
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

    /// The time of the next turn, and the ticket and the lane of its waiter.
    fn next(&self) -> Option<(Instant, Ticket, usize)> {
        let now = LazyCell::new(Instant::now);
        let heads = (0..LANES).filter_map(|lane| {
            let (ticket, _) = self.queue.waiters[lane].first_key_value()?;
            Some((self.rule.next_turn(lane)?.max(*now), *ticket, lane))
        });
        heads.min_by_key(|&(turn, ticket, lane)| (turn, Reverse(self.rule.priority(lane)), ticket))
    }
}

impl Queue {
    /// How many calls have a place.
    pub(super) fn len(&self) -> usize {
        self.places
    }

    /// Makes every waiter ask the rule again, because the terms of its wait have changed.
    pub(super) fn offer_all(&mut self) {
        let waiters = mem::take(&mut self.waiters);
        self.to_wake
            .extend(waiters.into_iter().flat_map(BTreeMap::into_values));
    }
}

impl<R: Rule> Seat<R> {
    pub(super) fn new(gate: Arc<Gate<R>>) -> Self {
        let place = Place::new();
        Self { gate, place }
    }

    /// A seat at this `gate`, with the ticket of any `old` one.
    pub(super) fn at(gate: Arc<Gate<R>>, old: Option<Self>) -> Self {
        let Some(mut seat) = old else {
            return Self::new(gate);
        };
        seat.move_to(&gate);
        seat
    }

    /// Leaves its gate for another. Tickets are in the order of arrival at any gate, so it keeps its own.
    pub(super) fn move_to(&mut self, gate: &Arc<Gate<R>>) {
        if !Arc::ptr_eq(&self.gate, gate) {
            self.leave();
            self.gate = gate.clone();
        }
    }

    /// Asks the rule whether an attempt may go, and takes or gives up a place to match.
    pub(super) fn admit(&mut self, request: &mut R::Request<'_>, now: Instant) -> Answer<R::Pass> {
        self.gate.update(|rule, queue| {
            let answer = rule.admit(request, self.place.standing(queue), queue, now);
            match answer {
                Answer::WhenReady => {}
                Answer::Wait(_) => {
                    self.place.stand(Standing::Reserved, queue);
                    self.place.lane = rule.lane(request) as u8;
                }
                Answer::Go(_) | Answer::Reject(_) => self.place.stand(Standing::Outside, queue),
            }
            answer
        })
    }

    /// Waits for an offer, after [`Answer::Wait`].
    pub(super) fn poll_offer(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        debug_assert!(self.has_place());
        self.gate.update(|_, queue| {
            if self.place.standing(queue) == Standing::Offered {
                return Poll::Ready(());
            }
            queue.waiters[usize::from(self.place.lane)]
                .insert(self.place.ticket, cx.waker().clone());
            queue.timer.join();
            self.place.standing = Standing::Queued;
            Poll::Pending
        })
    }

    pub(super) fn has_place(&self) -> bool {
        self.place.standing != Standing::Outside
    }

    /// Gives up the place, if there is one. An offer passes on to the next waiter at once.
    pub(super) fn leave(&mut self) {
        if self.has_place() {
            (self.gate).update(|_, queue| self.place.stand(Standing::Outside, queue));
        }
    }

    /// Puts a call that has failed in its turn behind all others, so that it cannot keep the gate shut.
    pub(super) fn go_to_back(&mut self) {
        self.leave();
        self.place = Place::new();
    }
}

impl Place {
    fn new() -> Self {
        static TICKETS: AtomicU64 = AtomicU64::new(0);
        Self {
            ticket: Ticket(TICKETS.fetch_add(1, Relaxed)),
            standing: Standing::Outside,
            lane: 0,
        }
    }

    fn standing(&self, queue: &Queue) -> Standing {
        let is_listed = || queue.waiters[usize::from(self.lane)].contains_key(&self.ticket);
        match self.standing {
            Standing::Queued if !is_listed() => Standing::Offered,
            standing => standing,
        }
    }

    /// Takes the call off the queue, and ends any offer that it has.
    fn stand(&mut self, standing: Standing, queue: &mut Queue) {
        // As in `Gate::update`: most calls never queue.
        if (self.standing, standing) == (Standing::Outside, Standing::Outside) {
            return;
        }
        queue.waiters[usize::from(self.lane)].remove(&self.ticket);
        queue.offer.take_if(|(ticket, _)| *ticket == self.ticket);
        queue.places += usize::from(standing != Standing::Outside);
        queue.places -= usize::from(self.standing != Standing::Outside);
        self.standing = standing;
    }
}

impl<R: Rule> Drop for Seat<R> {
    fn drop(&mut self) {
        self.leave();
    }
}

impl<R: Rule> Wake for TimerWaker<R> {
    fn wake(self: Arc<Self>) {
        if let Some(gate) = self.0.upgrade() {
            gate.update(|_, _| ());
        }
    }
}

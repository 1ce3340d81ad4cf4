//! One gate's part in a fleet: when its attempts may start, and what it asks of the store. It does no I/O.

use std::iter::repeat;
use std::time::Duration;

use super::leases::Leases;
use super::protocol::{COMMAND_GAP, HORIZON, Reply, Request, Ticket};
use super::spacing::{OwnSpacing, Spacing};
use crate::rt::{Instant, after};
use crate::shared::pacing::stated::StatedRate;
use crate::shared::precedence::GivenCost;

/// While it has calls, a member sends a command at least this often, so that it is counted, and soon
/// knows when the store goes or comes back.
const HEARTBEAT: Duration = Duration::from_millis(400);

/// A store that has come back may be empty, so for this long the number of members does not fall.
const RECOUNT: Duration = Duration::from_secs(3);

/// The lengths that a member offers for a lease double, until they are this far apart.
const LONGEST_STEP: Duration = Duration::from_millis(16);
/// With no stated rate, a member that seems to be alone starts so many attempts before it asks again.
const UNCOUNTED_TURNS: usize = 16;

pub(super) struct Member {
    /// Drawn when a call asks.
    /// A reload gives it to the successor, so that the calls still running here send no commands.
    id: Option<u64>,
    own: OwnSpacing,
    /// The fleet's, as last heard.
    common: Spacing,
    members: u32,
    link: Link,
    recounted_by: Instant,

    leases: Leases,
    /// When the last lease ends, even if it is used up.
    leased_until: Instant,
    /// How late an attempt may start.
    grace: Duration,
    ticket: Option<Ticket>,
    /// Whether other members' leases and tickets lay ahead at the last reply.
    is_contended: bool,

    last_request: Option<Instant>,
    /// The attempts since then.
    started: usize,
    last_cost: GivenCost,
}

#[derive(Clone, Copy)]
enum Link {
    /// It has not heard from the store yet.
    Unknown,
    /// It has heard once. Members that have started with it may not have been counted then.
    Joining,
    Up {
        since: Instant,
    },
    /// It goes on by itself, at its share of the limit.
    Down {
        next_turn: Instant,
    },
}

/// The calls at a member's gate.
pub(super) struct Demand<I> {
    /// Whether there are any, even if they run or wait for something else.
    pub(super) has_calls: bool,
    /// How many wait for a turn, and how many of those have a high priority.
    pub(super) waiting: usize,
    pub(super) urgent: usize,
    /// The costs of the first of them.
    pub(super) costs: I,
    /// How many more attempts may be in flight.
    pub(super) room: usize,
}

impl Member {
    pub(super) fn new(rates: &[StatedRate], now: Instant) -> Self {
        Self {
            id: None,
            own: OwnSpacing::new(rates, now),
            common: Spacing::default(),
            members: 1,
            link: Link::Unknown,
            recounted_by: now,
            leases: Leases::default(),
            leased_until: now,
            grace: Duration::ZERO,
            ticket: None,
            is_contended: false,
            last_request: None,
            started: 0,
            last_cost: None,
        }
    }

    /// The same member after a reload. It keeps its id, so that its old limits do not live on in the store.
    pub(super) fn fork(&mut self, rates: &[StatedRate], now: Instant) -> Self {
        let mut new = Self {
            own: OwnSpacing::new(rates, now),
            leases: std::mem::take(&mut self.leases),
            ticket: self.ticket.take(),
            id: self.id.take(),
            ..*self
        };
        if new.own.get().is_looser_than(self.own.get()) {
            new.loosen(Spacing::default(), now);
        }
        new
    }

    pub(super) fn members(&self) -> u32 {
        self.members
    }

    /// Whether any member has stated a rate.
    pub(super) fn is_spaced(&self) -> bool {
        !self.spacing().length(None).is_zero()
    }

    pub(super) fn is_connected(&self) -> bool {
        matches!(self.link, Link::Joining | Link::Up { .. })
    }

    pub(super) fn is_joining(&self) -> bool {
        matches!(self.link, Link::Unknown | Link::Joining)
    }

    pub(super) fn has_leases(&self) -> bool {
        self.leases.end().is_some()
    }

    pub(super) fn last_request(&self) -> Option<Instant> {
        self.last_request
    }

    /// The attempts a second of another member's limit, if that is tighter.
    pub(super) fn foreign_rate(&self) -> Option<f64> {
        (self.common.attempt > self.own.get().attempt).then(|| self.common.rate())
    }

    /// Notes that a call of this `cost` asks for a turn.
    pub(super) fn asked(&mut self, cost: GivenCost, now: Instant) {
        self.id.get_or_insert_with(rand::random);
        self.own.add(cost, now);
        self.last_cost = cost;
        self.leases.expire(self.missed_before(now));
    }

    /// `None` until the store has given it one. With no stated rate, it waits only briefly to be counted.
    pub(super) fn next_turn(&self, cost: GivenCost) -> Option<Instant> {
        let length = self.spacing().length(cost);
        self.leases.next_turn(length).or(match self.link {
            Link::Down { next_turn } => Some(next_turn),
            _ if !length.is_zero() => None,
            Link::Unknown => self.last_request.map(|it| after(it, HORIZON)),
            Link::Joining => self
                .last_request
                .filter(|_| self.members == 1 && self.started < UNCOUNTED_TURNS),
            Link::Up { since } => Some(since),
        })
    }

    pub(super) fn start(&mut self, cost: GivenCost, now: Instant) {
        let (length, earliest) = (self.spacing().length(cost), self.missed_before(now));
        self.started += 1;
        if !self.leases.take(length)
            && let Link::Down { next_turn } = &mut self.link
        {
            *next_turn = after(
                earliest.max(*next_turn),
                length.saturating_mul(self.members),
            );
        }
    }

    /// The command to send now, if one is needed.
    pub(super) fn request(
        &mut self,
        demand: Demand<impl Iterator<Item = GivenCost>>,
        now: Instant,
    ) -> Option<Request> {
        self.leases.expire(self.missed_before(now));
        let member = self.id?;
        let since = self.last_request.map_or(Duration::MAX, |last| now - last);
        let is_heartbeat_due = (since >= HEARTBEAT || matches!(self.link, Link::Joining))
            && (demand.has_calls || self.started > 0);
        let (lengths, is_urgent) = self.wanted(demand, now);
        if since < COMMAND_GAP || (lengths.is_empty() && !is_heartbeat_due) {
            return None;
        }
        // A ticket for calls that have gone is lost, like a turn.
        self.ticket
            .take_if(|it| it.place < now && lengths.is_empty());
        (self.last_request, self.started) = (Some(now), 0);
        // Members often start together, and come back together. The first leaves room for the others.
        let reach = match self.link {
            Link::Up { since } => HORIZON.min((now - since) / 4),
            _ => Duration::ZERO,
        };
        Some(Request {
            member,
            own: self.own.get(),
            assumed: self.spacing(),
            is_urgent,
            reach,
            // An urgent lease comes on top of its ticket, which would else leave a gap in the line.
            ticket: self.ticket.filter(|_| !is_urgent),
            lengths,
        })
    }

    /// Takes in the `reply` to its last `request`.
    pub(super) fn answered(&mut self, request: &Request, reply: Reply, now: Instant) {
        // A lease is timed from the reply's arrival, so it may lie later than the store means by a round trip.
        // Where that takes most of the margin, as on a runtime that lags, no turn could be met without more.
        let round_trip = now - self.last_request.unwrap_or(now);
        self.grace = self.own.margin().saturating_sub(round_trip).max(round_trip);
        let start = after(now, reply.wait);
        let ticket = |place, length| {
            Some(Ticket {
                place,
                length,
                overtaken: reply.overtaken,
            })
        };
        // A lease that only follows its own last one shows nothing of the others.
        let others_from = if self.is_contended {
            now
        } else {
            self.leased_until.max(now)
        };
        self.is_contended = start - others_from > COMMAND_GAP / 2;

        if let Link::Down { next_turn } = self.link {
            // It keeps its place among the others, who come back within a heartbeat.
            self.ticket = ticket(next_turn, self.spacing().length(self.last_cost));
            self.recounted_by = after(now, RECOUNT);
        }
        self.link = match self.link {
            Link::Unknown => Link::Joining,
            Link::Up { since } => Link::Up { since },
            Link::Joining | Link::Down { .. } => Link::Up { since: now },
        };
        self.members = match now < self.recounted_by {
            true => self.members.max(reply.members),
            false => reply.members,
        };
        match reply.length {
            Some(length) if reply.is_granted => {
                self.leases.add(start, length);
                self.leased_until = after(start, length);
                self.ticket.take_if(|_| !request.is_urgent);
            }
            Some(length) => self.ticket = ticket(start, length),
            None if reply.spacing.is_looser_than(request.assumed) => {
                self.loosen(reply.spacing, now)
            }
            None => {}
        }
        self.common = reply.spacing;
    }

    /// Goes on without the store, from its place in the line or else from this `phase` of a round of all members.
    pub(super) fn lose_store(&mut self, phase: f64, now: Instant) {
        if !matches!(self.link, Link::Down { .. }) {
            let others = (self.spacing().length(self.last_cost)).saturating_mul(self.members - 1);
            let random = after(self.leased_until.max(now), others.mul_f64(phase));
            let next_turn = self.ticket.take().map_or(random, |it| it.place);
            self.link = Link::Down { next_turn };
        }
    }

    /// The lengths for the next lease, and whether a call of high priority waits for it.
    fn wanted(
        &self,
        demand: Demand<impl Iterator<Item = GivenCost>>,
        now: Instant,
    ) -> (Vec<Duration>, bool) {
        let (spacing, horizon) = (self.spacing(), after(now, HORIZON));
        let usual = spacing.length(self.last_cost);
        if usual.is_zero() || matches!(self.link, Link::Down { .. }) {
            return (Vec::new(), false);
        }
        // Under a limit on attempts in flight, a long queue says little about what it can send.
        let usable = demand
            .waiting
            .min(demand.room.saturating_add(2 * self.started));
        let costs = demand.costs.chain(repeat(self.last_cost)).take(usable);
        let mut calls = costs.map(|cost| spacing.length(cost)).peekable();
        let urgent = demand.urgent.saturating_sub(self.leases.serve(&mut calls));
        let is_urgent = urgent > 0;
        let is_due = match is_urgent {
            true => self.leases.end() <= Some(horizon),
            false => self.ticket.map_or(self.leased_until, |it| it.place) <= horizon,
        };
        if !is_due {
            return (Vec::new(), false);
        }
        let mut lengths = choices(calls.take(if is_urgent { urgent } else { usable }));
        // To the store, the first of the members that start together seems to be alone.
        if matches!(self.link, Link::Unknown) {
            lengths.truncate(1);
        }
        // While there is room, it leases ahead for calls that keep coming, so that they need not wait for
        // the next command.
        let runs_out = self.leased_until <= after(now, COMMAND_GAP) && self.ticket.is_none();
        if self.started > 0 && runs_out && !self.is_contended {
            let calls = (COMMAND_GAP / self.members)
                .as_nanos()
                .div_ceil(usual.as_nanos());
            let ahead = usual.saturating_mul(calls as u32);
            if lengths.last() < Some(&ahead) {
                lengths.push(ahead);
            }
        }
        (lengths, is_urgent)
    }

    /// Forgets the times that came from a tighter limit, as the store does.
    fn loosen(&mut self, common: Spacing, now: Instant) {
        (self.common, self.leases, self.ticket) = (common, Leases::default(), None);
        self.leased_until = now;
        if let Link::Down { next_turn } = &mut self.link {
            *next_turn = now;
        }
    }

    fn spacing(&self) -> Spacing {
        self.own.get().tightest(self.common)
    }

    fn missed_before(&self, now: Instant) -> Instant {
        now.checked_sub(self.grace).unwrap_or(now)
    }
}

/// Rising lengths up to the horizon, each of which the first few `calls` fill exactly.
fn choices(calls: impl Iterator<Item = Duration>) -> Vec<Duration> {
    let (mut lengths, mut sum, mut next) = (Vec::new(), Duration::ZERO, Duration::ZERO);
    let mut calls = calls.peekable();
    while let Some(length) = calls.next().filter(|_| sum < HORIZON) {
        sum += length;
        if sum >= next.min(HORIZON) || calls.peek().is_none() {
            lengths.push(sum);
            next = sum + sum.min(LONGEST_STEP);
        }
    }
    lengths
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shared::pacing::stated::Unit;
    use crate::testing::{ms, secs};

    /// The length of a turn at 100 a second.
    const TURN: Duration = Duration::from_micros(10_300);

    fn hundred_a_second() -> (Member, Instant) {
        let rate = StatedRate {
            unit: Unit::Attempts,
            most: 100,
            period: secs(1),
        };
        let now = Instant::now();
        let mut member = Member::new(&[rate], now);
        member.asked(None, now);
        (member, now)
    }

    fn ask(member: &mut Member, waiting: usize, now: Instant) -> Option<Request> {
        let demand = Demand {
            has_calls: waiting > 0,
            waiting,
            urgent: 0,
            costs: std::iter::empty(),
            room: usize::MAX,
        };
        member.request(demand, now)
    }

    /// Asks for so many calls, and gets the longest length as a lease or a ticket, in a fleet of four.
    fn get(member: &mut Member, waiting: usize, is_granted: bool, wait: Duration, now: Instant) {
        let request = ask(member, waiting, now).unwrap();
        let (length, spacing) = (request.lengths.last().copied(), request.own);
        member.answered(
            &request,
            Reply {
                wait,
                length,
                is_granted,
                overtaken: 0,
                members: 4,
                spacing,
            },
            now,
        );
    }

    #[test]
    fn a_turn_may_be_late_by_the_margin_and_is_then_lost() {
        let (mut member, start) = hundred_a_second();
        assert!(member.is_spaced() && !Member::new(&[], start).is_spaced());
        assert_eq!(member.next_turn(None), None);
        get(&mut member, 1, true, ms(50), start);
        member.asked(None, start + ms(80));
        assert_eq!(member.next_turn(None), Some(start + ms(50)));
        member.asked(None, start + ms(81));
        assert_eq!(member.next_turn(None), None);
    }

    #[test]
    fn with_a_ticket_it_only_says_that_it_lives_until_its_place_is_near() {
        let (mut member, start) = hundred_a_second();
        get(&mut member, 9, false, secs(1), start);
        member.link = Link::Up { since: start };
        let offered =
            |time| ask(&mut member, 9, start + ms(time)).map(|it| it.lengths.last().copied());
        assert_eq!(
            [399, 400, 779, 780].map(offered),
            [None, Some(None), None, Some(Some(TURN * 9))]
        );
        assert!(ask(&mut member, 0, start + secs(9)).is_none());
    }

    #[test]
    fn without_the_store_it_keeps_its_place_and_goes_at_its_share() {
        for (is_granted, first_turn) in [(false, secs(1)), (true, secs(1) + TURN + TURN * 3 / 2)] {
            let (mut member, start) = hundred_a_second();
            get(&mut member, 1, is_granted, secs(1), start);
            member.lose_store(0.5, start + ms(500));
            if is_granted {
                member.start(None, start + secs(1));
            }
            assert_eq!(member.next_turn(None), Some(start + first_turn));
            member.start(None, start + first_turn);
            assert_eq!(member.next_turn(None), Some(start + first_turn + TURN * 4));
        }
    }

    #[test]
    fn the_rest_of_a_lease_keeps_its_time_when_its_start_is_missed() {
        let (mut member, start) = hundred_a_second();
        member.link = Link::Up { since: start };
        get(&mut member, 9, true, Duration::ZERO, start);
        member.asked(None, start + ms(80));
        assert_eq!(member.next_turn(None), Some(start + ms(50)));
    }

    #[test]
    fn an_urgent_lease_leaves_it_its_ticket() {
        let (mut member, start) = hundred_a_second();
        get(&mut member, 9, false, secs(5), start);
        let demand = Demand {
            has_calls: true,
            waiting: 10,
            urgent: 1,
            costs: std::iter::empty(),
            room: usize::MAX,
        };
        let request = member.request(demand, start + COMMAND_GAP).unwrap();
        assert!(request.is_urgent && request.lengths == [TURN]);
        let reply = Reply {
            length: Some(TURN),
            is_granted: true,
            members: 4,
            spacing: request.own,
            ..Reply::default()
        };
        member.answered(&request, reply, start + COMMAND_GAP);
        assert_eq!(member.ticket.unwrap().place, start + secs(5));
    }

    #[test]
    fn a_looser_limit_holds_at_once_even_without_the_store() {
        let (mut member, start) = hundred_a_second();
        get(&mut member, 1, false, secs(3_600), start);
        member.lose_store(0.5, start);
        assert_eq!(
            member.fork(&[], start + secs(1)).next_turn(None),
            Some(start + secs(1))
        );
    }
}

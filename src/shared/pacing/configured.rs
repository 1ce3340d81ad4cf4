//! The limits that the user has stated: a sliding log for each `at_most` and `cost_at_most`, and a count
//! for `max_in_flight`.
//!
//! A token bucket would be smaller, but lets up to twice the limit through in one period.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::concurrency::answer_time::AnswerTime;
use super::fleet::Fleet;
use super::fleet::membership::Membership;
use super::queue::{Limit, PacedQueue, WaitBounds};
use super::stated::{StatedRate, Unit};
use crate::rt::{Instant, after};
use crate::shared::gate::{Gate, Pick};
use crate::shared::precedence::{GivenCost, Load};
use crate::types::{QuotaSnapshot, State};

/// The starts of one period are kept in about this many groups, whatever their number.
const GROUPS: u32 = 256;

/// The settings of a [`Pacing`](crate::Pacing).
#[derive(Clone, Debug)]
pub(super) struct Config {
    /// From the shortest period.
    pub(super) rates: Arc<[StatedRate]>,
    pub(super) max_in_flight: Option<usize>,
    pub(super) max_wait: Duration,
    pub(super) max_queued: usize,
    pub(super) fleet: Option<Fleet>,
}

impl Config {
    pub(super) fn has_limits(&self) -> bool {
        !self.rates.is_empty() || self.max_in_flight.is_some() || self.fleet.is_some()
    }

    /// Whether a call of this `cost` is more than a whole period allows.
    pub(super) fn is_exceeded_by(&self, cost: GivenCost) -> bool {
        let is_exceeded = |rate: &StatedRate| rate.unit.of(Load::of(cost)) > rate.most.into();
        self.rates.iter().any(is_exceeded)
    }
}

pub(super) struct Configured {
    config: Config,
    created: Instant,
    in_flight: usize,
    /// When an attempt last started, or was told to make room.
    moved: Instant,
    /// For each gate that a reload has made from this one, its count of the attempts that were in flight then.
    heirs: Vec<Vec<Slot>>,
    /// One for each of the rates.
    logs: Vec<StartLog>,
    /// That of the account which has last had a result. A call may wait here before its account is known.
    pub(super) answer_time: AnswerTime,
    /// In a fleet, an attempt also needs a turn of that.
    pub(super) membership: Option<Box<Membership>>,
}

/// The units that have started in the last period: a sliding log.
#[derive(Clone, Default)]
struct StartLog {
    /// Oldest first. Only the first group may be beyond the limit's count.
    starts: VecDeque<Group>,
    count: u64,
}

/// Starts that were close together. They all count as the last of them.
#[derive(Clone)]
struct Group {
    first: Instant,
    last: Instant,
    count: u64,
}

/// Counts an attempt as in flight until it is dropped.
pub(crate) struct Slot(pub(super) Arc<Gate<PacedQueue<Configured>>>);

impl Configured {
    pub(super) fn new(config: &Config, now: Instant) -> Self {
        let join = |fleet| Box::new(Membership::new(fleet, &config.rates, now));
        Self {
            config: config.clone(),
            created: now,
            in_flight: 0,
            moved: now,
            heirs: Vec::new(),
            logs: vec![StartLog::default(); config.rates.len()],
            answer_time: AnswerTime::default(),
            membership: config.fleet.as_ref().map(join),
        }
    }

    /// The same starts under other limits. A period that is new starts from the log that goes back furthest.
    pub(super) fn fork(&mut self, config: &Config, now: Instant) -> Self {
        let log = |new: &StatedRate| {
            let alike = || self.logs().filter(|(old, _)| old.unit == new.unit);
            let same = alike().find(|(old, _)| old.period == new.period);
            let old = same.or_else(|| alike().last());
            old.map(|(_, log)| log.clone()).unwrap_or_default()
        };
        let mut fork = Self {
            in_flight: self.in_flight,
            logs: config.rates.iter().map(log).collect(),
            ..Self::new(config, self.created)
        };
        if let Some((new, old)) = fork.membership.as_mut().zip(self.membership.as_mut()) {
            new.inherit(old, &config.rates, now);
        }
        fork
    }

    /// Frees a place at the gate of a `fork` whenever one of the attempts ends that it has counted.
    pub(super) fn count_toward(&mut self, fork: &Arc<Gate<PacedQueue<Self>>>) {
        self.heirs.retain(|slots| !slots.is_empty());
        self.heirs
            .push((0..self.in_flight).map(|_| Slot(fork.clone())).collect());
    }

    /// Removes a start of this `cost` at this time.
    pub(super) fn refund(&mut self, cost: GivenCost, started: Instant) {
        for (log, rate) in self.logs.iter_mut().zip(&*self.config.rates) {
            let group = log.starts.iter_mut().rev().find(|it| it.first <= started);
            if let Some(group) = group.filter(|it| started <= it.last) {
                let units = rate.unit.of(Load::of(cost)).min(group.count);
                (group.count, log.count) = (group.count - units, log.count - units);
            }
        }
    }

    /// How many more attempts may be in flight.
    pub(super) fn room(&self) -> usize {
        (self.config.max_in_flight).map_or(usize::MAX, |most| most.saturating_sub(self.in_flight))
    }

    /// Whether it is full, and no attempt has started `since` then. Only the first that asks is told so.
    pub(super) fn take_stall(&mut self, since: Instant, now: Instant) -> bool {
        let is_stalled = self.room() == 0 && self.moved <= since;
        if is_stalled {
            self.moved = now;
        }
        is_stalled
    }

    fn logs(&self) -> impl Iterator<Item = (&StatedRate, &StartLog)> {
        self.config.rates.iter().zip(&self.logs)
    }

    /// When the last call of a `line` may start, by the rates alone.
    fn turn(&self, line: Load, now: Instant) -> Instant {
        let turns = self.logs().map(|(rate, log)| log.turn(*rate, line, now));
        turns.max().unwrap_or(now)
    }
}

impl StartLog {
    fn add(&mut self, rate: StatedRate, load: Load, now: Instant) {
        while let Some(old) = self
            .starts
            .front()
            .filter(|old| now - old.last >= rate.period)
        {
            self.count -= old.count;
            self.starts.pop_front();
        }
        let count = rate.unit.of(load);
        self.count += count;
        match self.starts.back_mut() {
            Some(group) if now - group.first <= rate.period / GROUPS => {
                (group.last, group.count) = (now, group.count + count);
            }
            _ => self.starts.push_back(Group {
                first: now,
                last: now,
                count,
            }),
        }
    }

    fn turn(&self, rate: StatedRate, line: Load, now: Instant) -> Instant {
        let (ahead, most) = (rate.unit.of(line) - 1, u64::from(rate.most));
        // The earlier unit that the line's last one has to replace, counted from the oldest.
        let group = (self.count + ahead % most)
            .checked_sub(most)
            .and_then(|replaced| {
                let mut seen = 0;
                self.starts.iter().find(|group| {
                    seen += group.count;
                    replaced < seen
                })
            });
        let first = group.map_or(now, |group| after(group.last, rate.period).max(now));
        let periods = (ahead / most).try_into().unwrap_or(u32::MAX);
        after(first, rate.period.saturating_mul(periods))
    }
}

impl Limit for Configured {
    type Permit = ();

    fn next_turn(&self, is_urgent: bool, cost: GivenCost) -> Option<Instant> {
        let own = (self.room() > 0).then(|| self.turn(Load::of(cost), self.created))?;
        match &self.membership {
            Some(fleet) if is_urgent && fleet.awaits_count() => Some(own),
            Some(fleet) => Some(own.max(fleet.next_turn(cost)?)),
            None => Some(own),
        }
    }

    fn precaution_since(&self) -> Option<Instant> {
        (self.membership.as_ref()?.awaits_count()).then_some(self.created)
    }

    fn least_wait(&self, line: Load, now: Instant) -> Duration {
        self.turn(line, now) - now
    }

    fn pick(&self) -> Pick {
        Pick::newest_if(self.answer_time.has_just_run_out)
    }

    fn asked(&mut self, call: &WaitBounds, _: usize, now: Instant) {
        if let Some(fleet) = &mut self.membership {
            fleet.asked(call.cost, now);
        }
    }

    fn start(&mut self, cost: GivenCost, now: Instant) {
        if let Some(fleet) = &mut self.membership {
            fleet.start(cost, now);
        }
        (self.in_flight, self.moved) = (self.in_flight + 1, now);
        let logs = self.logs.iter_mut().zip(&*self.config.rates);
        logs.for_each(|(log, rate)| log.add(*rate, Load::of(cost), now));
    }

    fn state(&self, _: Instant) -> (State, &'static str) {
        (State::QuotaAvailable, "")
    }

    fn describe(&self, snapshot: &mut QuotaSnapshot) {
        let rates = self
            .config
            .rates
            .iter()
            .filter(|it| it.unit == Unit::Attempts);
        let rates = rates.map(|it| f64::from(it.most) / it.period.as_secs_f64());
        snapshot.rate = rates.reduce(f64::min).filter(|rate| rate.is_finite());
        (snapshot.max_in_flight, snapshot.in_flight) = (self.config.max_in_flight, self.in_flight);
        self.membership.iter().for_each(|it| it.describe(snapshot));
    }

    fn is_idle(&self, is_room_needed: bool, now: Instant) -> bool {
        self.membership
            .iter()
            .all(|it| it.is_idle(is_room_needed, now))
            && self.logs().all(|(rate, log)| {
                log.starts
                    .back()
                    .is_none_or(|it| now - it.last >= rate.period)
            })
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        // Those of the heirs lock their own gates, so they are dropped after this one is free.
        let _inherited: Vec<Self> = self.0.update(|paced, _| {
            paced.limit.in_flight -= 1;
            paced.limit.heirs.iter_mut().filter_map(Vec::pop).collect()
        });
    }
}

//! The limits that the user has stated: a sliding log for each `at_most`, and a count for `max_in_flight`.
//!
//! A token bucket would be smaller, but lets up to twice the limit through in one period.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::queue::{Limit, PacedQueue};
use crate::rt::{Instant, after};
use crate::shared::gate::Gate;
use crate::types::{QuotaSnapshot, State};

/// The starts of one period are kept in about this many groups, whatever their number.
const GROUPS: u32 = 256;

/// The settings of a [`Pacing`](crate::Pacing).
#[derive(Clone, Debug)]
pub(super) struct Config {
    /// Attempts in a period, for each period that was given, from the shortest.
    pub(super) at_most: Arc<[(u32, Duration)]>,
    pub(super) max_in_flight: Option<usize>,
    pub(super) max_wait: Duration,
    pub(super) max_queued: usize,
}

impl Config {
    pub(super) fn has_limits(&self) -> bool {
        !self.at_most.is_empty() || self.max_in_flight.is_some()
    }
}

pub(super) struct Configured {
    config: Config,
    created: Instant,
    in_flight: usize,
    /// For each gate that a reload has made from this one, its count of the attempts that were in flight then.
    heirs: Vec<Vec<Slot>>,
    /// One for each limit of `at_most`, from the shortest period.
    logs: Vec<StartLog>,
}

/// The starts of the last period: a sliding log.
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
    count: u32,
}

/// Counts an attempt as in flight until it is dropped.
pub(crate) struct Slot(pub(super) Arc<Gate<PacedQueue<Configured>>>);

impl Configured {
    pub(super) fn new(config: &Config, now: Instant) -> Self {
        Self {
            config: config.clone(),
            created: now,
            in_flight: 0,
            heirs: Vec::new(),
            logs: vec![StartLog::default(); config.at_most.len()],
        }
    }

    /// The same starts under other limits. A period that is new starts from the log that goes back furthest.
    pub(super) fn fork(&self, config: &Config) -> Self {
        let log = |(_, period): &(u32, Duration)| {
            let same = self.config.at_most.iter().position(|it| it.1 == *period);
            let old = same.map(|index| &self.logs[index]).or(self.logs.last());
            old.cloned().unwrap_or_default()
        };
        Self {
            in_flight: self.in_flight,
            logs: config.at_most.iter().map(log).collect(),
            ..Self::new(config, self.created)
        }
    }

    /// Frees a place at the gate of a `fork` whenever one of the attempts ends that it has counted.
    pub(super) fn count_toward(&mut self, fork: &Arc<Gate<PacedQueue<Self>>>) {
        self.heirs.retain(|slots| !slots.is_empty());
        self.heirs
            .push((0..self.in_flight).map(|_| Slot(fork.clone())).collect());
    }

    /// Removes a start at this time.
    pub(super) fn refund(&mut self, started: Instant) {
        for log in &mut self.logs {
            let group = log.starts.iter_mut().rev().find(|it| it.first <= started);
            if let Some(group) = group.filter(|it| started <= it.last && it.count > 0) {
                (group.count, log.count) = (group.count - 1, log.count - 1);
            }
        }
    }

    /// When the call may start that has this many `ahead` of it, by `at_most` alone.
    fn turn(&self, ahead: usize, now: Instant) -> Instant {
        let rates = self.config.at_most.iter().zip(&self.logs);
        rates
            .map(|(rate, log)| log.turn(*rate, ahead, now))
            .max()
            .unwrap_or(now)
    }
}

impl StartLog {
    fn add(&mut self, period: Duration, now: Instant) {
        while let Some(old) = self.starts.front().filter(|old| now - old.last >= period) {
            self.count -= u64::from(old.count);
            self.starts.pop_front();
        }
        self.count += 1;
        match self.starts.back_mut() {
            Some(group) if now - group.first <= period / GROUPS => {
                (group.last, group.count) = (now, group.count + 1);
            }
            _ => self.starts.push_back(Group {
                first: now,
                last: now,
                count: 1,
            }),
        }
    }

    fn turn(&self, (most, period): (u32, Duration), ahead: usize, now: Instant) -> Instant {
        let (ahead, most) = (ahead as u64, u64::from(most));
        // The earlier start that it has to replace, counted from the oldest.
        let group = (self.count + ahead % most)
            .checked_sub(most)
            .and_then(|replaced| {
                let mut seen = 0;
                self.starts.iter().find(|group| {
                    seen += u64::from(group.count);
                    replaced < seen
                })
            });
        let first = group.map_or(now, |group| after(group.last, period).max(now));
        let periods = (ahead / most).try_into().unwrap_or(u32::MAX);
        after(first, period.saturating_mul(periods))
    }
}

impl Limit for Configured {
    type Permit = ();

    fn next_turn(&self, _: bool) -> Option<Instant> {
        let has_room = (self.config.max_in_flight).is_none_or(|most| self.in_flight < most);
        has_room.then(|| self.turn(0, self.created))
    }

    fn least_wait(&self, ahead: usize, now: Instant) -> Duration {
        self.turn(ahead, now) - now
    }

    fn start(&mut self, now: Instant) {
        self.in_flight += 1;
        let logs = self.logs.iter_mut().zip(&*self.config.at_most);
        logs.for_each(|(log, (_, period))| log.add(*period, now));
    }

    fn state(&self, _: Instant) -> (State, &'static str) {
        (State::QuotaAvailable, "")
    }

    fn describe(&self, snapshot: &mut QuotaSnapshot) {
        let rate = |(most, period): &(u32, Duration)| f64::from(*most) / period.as_secs_f64();
        let rates = self.config.at_most.iter().map(rate);
        snapshot.rate = rates.reduce(f64::min).filter(|rate| rate.is_finite());
        (snapshot.max_in_flight, snapshot.in_flight) = (self.config.max_in_flight, self.in_flight);
    }

    fn is_idle(&self, _: bool, now: Instant) -> bool {
        let latest = self.logs.last().and_then(|log| log.starts.back());
        let latest = latest.zip(self.config.at_most.last());
        latest.is_none_or(|(group, (_, period))| now - group.last >= *period)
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

//! The limits that the user has stated: `at_most` and `max_in_flight`.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::Config;
use super::line::{Limit, Line};
use crate::limit::gate::Gate;
use crate::rt::{Instant, after};
use crate::types::{QuotaSnapshot, State};

/// The starts of one period are kept in about this many groups, whatever their number.
const GROUPS: u32 = 256;

pub(super) struct Configured {
    created: Instant,
    in_flight: usize,
    /// One for each limit of `at_most`, from the shortest period.
    logs: Vec<StartLog>,
}

/// The starts of the last period: a sliding log.
#[derive(Clone, Default)]
struct StartLog {
    period: Duration,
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
pub(in crate::limit) struct Slot(pub(super) Arc<Gate<Line<Configured>>>);

impl Configured {
    /// When the call may start that has this many `ahead` of it, by `at_most` alone.
    fn turn(&self, config: &Config, ahead: usize, now: Instant) -> Instant {
        let turn = |rate: &(u32, Duration)| match self.log(rate.1) {
            Some(log) => log.turn(*rate, ahead, now),
            None => StartLog::default().turn(*rate, ahead, now),
        };
        config.at_most.iter().map(turn).max().unwrap_or(now)
    }

    /// The log for a `period`. One that a reload has brought starts from the log that goes back furthest.
    fn log(&self, period: Duration) -> Option<&StartLog> {
        self.logs
            .iter()
            .find(|log| log.period == period)
            .or(self.logs.last())
    }
}

impl StartLog {
    fn add(&mut self, now: Instant) {
        while let Some(old) = self
            .starts
            .front()
            .filter(|old| now - old.last >= self.period)
        {
            self.count -= u64::from(old.count);
            self.starts.pop_front();
        }
        self.count += 1;
        match self.starts.back_mut() {
            Some(group) if now - group.first <= self.period / GROUPS => {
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
        let (periods, position) = (
            ahead as u64 / u64::from(most),
            ahead as u64 % u64::from(most),
        );
        // The earlier start that it has to replace, counted from the oldest.
        let mut replaced = (self.count + position).checked_sub(most.into());
        let group = self
            .starts
            .iter()
            .take(replaced.map_or(0, |_| usize::MAX))
            .find(|group| {
                let is_here = replaced.is_some_and(|index| index < group.count.into());
                replaced = replaced.and_then(|index| index.checked_sub(group.count.into()));
                is_here
            });
        let first = group.map_or(now, |group| after(group.last, period).max(now));
        after(
            first,
            period.saturating_mul(periods.try_into().unwrap_or(u32::MAX)),
        )
    }
}

impl Limit for Configured {
    type Pass = ();

    fn new(now: Instant) -> Self {
        Self {
            created: now,
            in_flight: 0,
            logs: Vec::new(),
        }
    }

    fn next_turn(&self, config: &Config, _: bool) -> Option<Instant> {
        let has_room = (config.max_in_flight).is_none_or(|most| self.in_flight < most);
        has_room.then(|| self.turn(config, 0, self.created))
    }

    fn least_wait(&self, config: &Config, ahead: usize, now: Instant) -> Duration {
        self.turn(config, ahead, now) - now
    }

    fn start(&mut self, config: &Config, now: Instant) {
        self.in_flight += 1;
        let periods = config.at_most.iter().map(|(_, period)| *period);
        if !periods.clone().eq(self.logs.iter().map(|log| log.period)) {
            let log = |period| StartLog {
                period,
                ..self.log(period).cloned().unwrap_or_default()
            };
            self.logs = periods.map(log).collect();
        }
        self.logs.iter_mut().for_each(|log| log.add(now));
    }

    fn state(&self, _: Instant) -> (State, &'static str) {
        (State::QuotaAvailable, "")
    }

    fn describe(&self, config: &Config, snapshot: &mut QuotaSnapshot) {
        let rates = config
            .at_most
            .iter()
            .map(|(most, period)| f64::from(*most) / period.as_secs_f64());
        snapshot.rate = rates.reduce(f64::min).filter(|rate| rate.is_finite());
        (snapshot.max_in_flight, snapshot.in_flight) = (config.max_in_flight, self.in_flight);
    }

    fn is_idle(&self, config: &Config, _: bool, now: Instant) -> bool {
        let latest = self
            .logs
            .last()
            .and_then(|log| log.starts.back())
            .zip(config.at_most.last());
        latest.is_none_or(|(group, (_, period))| now - group.last >= *period)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.update(|line, _| line.limit.in_flight -= 1);
    }
}

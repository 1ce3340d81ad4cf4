//! The limits that the user has stated: `at_most` and `max_in_flight`.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::Config;
use super::line::{Limit, Line};
use crate::limit::gate::Gate;
use crate::time::{Instant, after};
use crate::types::{QuotaSnapshot, State};

/// The starts of one period are kept in about this many groups, whatever their number.
const GROUPS: u32 = 256;

pub(super) struct Configured {
    created: Instant,
    in_flight: usize,
    /// The latest starts, oldest first. Only the first group may be beyond the limit's count.
    starts: VecDeque<Group>,
    count: u64,
}

/// Starts that were close together. They all count as the last of them.
struct Group {
    first: Instant,
    last: Instant,
    count: u32,
}

/// Counts an attempt as in flight until it is dropped.
pub(in crate::limit) struct Slot(pub(super) Arc<Gate<Line<Configured>>>);

impl Configured {
    /// When the call may start that has this many `ahead` of it, by `at_most` alone.
    fn turn(&self, (most, period): (u32, Duration), ahead: usize, now: Instant) -> Instant {
        let (periods, position) = (
            ahead as u64 / u64::from(most),
            ahead as u64 % u64::from(most),
        );
        // The earlier start that it has to replace, counted from the oldest.
        let mut replaced = (self.count + position).checked_sub(most.into());
        let group = self.starts.iter().find(|group| {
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
            starts: VecDeque::new(),
            count: 0,
        }
    }

    fn next_turn(&self, config: &Config, _: bool) -> Option<Instant> {
        let has_room = (config.max_in_flight).is_none_or(|most| self.in_flight < most);
        has_room.then(|| match config.at_most {
            Some(rate) if self.count >= rate.0.into() => self.turn(rate, 0, self.created),
            _ => self.created,
        })
    }

    fn least_wait(&self, config: &Config, ahead: usize, now: Instant) -> Duration {
        (config.at_most).map_or(Duration::ZERO, |rate| self.turn(rate, ahead, now) - now)
    }

    fn start(&mut self, config: &Config, now: Instant) {
        self.in_flight += 1;
        let Some((_, period)) = config.at_most else {
            return;
        };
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

    fn state(&self, _: Instant) -> (State, &'static str) {
        (State::QuotaAvailable, "")
    }

    fn describe(&self, config: &Config, snapshot: &mut QuotaSnapshot) {
        let rate = (config.at_most).map(|(most, period)| f64::from(most) / period.as_secs_f64());
        snapshot.rate = rate.filter(|rate| rate.is_finite());
        (snapshot.max_in_flight, snapshot.in_flight) = (config.max_in_flight, self.in_flight);
    }

    fn is_idle(&self, config: &Config, _: bool, now: Instant) -> bool {
        let latest = self.starts.back().zip(config.at_most);
        latest.is_none_or(|(group, (_, period))| now - group.last >= period)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.update(|line, _| line.limit.in_flight -= 1);
    }
}

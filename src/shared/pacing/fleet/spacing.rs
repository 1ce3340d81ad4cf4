//! How much of the timeline an attempt occupies, so that no period holds more than a stated limit.

use std::time::Duration;

use crate::rt::{Instant, after};
use crate::shared::pacing::stated::{StatedRate, Unit};
use crate::shared::precedence::{GivenCost, Load};

/// Turns are this much further apart than the limit needs.
/// In return, an attempt may start late by this share of the period.
const MARGIN: f64 = 0.03;

/// Timers are not exact enough for the margin of a shorter period than this.
const SHORTEST_PERIOD: Duration = Duration::from_secs(1);

/// Lua's numbers are exact up to 104 days of nanoseconds, and to the year 2255 in microseconds.
const LONGEST: Duration = Duration::from_secs(100 * 24 * 60 * 60);

const PER_MILLE: u64 = 1_000;

/// In each field, a higher number is a tighter limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Spacing {
    /// The nanoseconds for each attempt.
    pub(super) attempt: u64,
    /// The nanoseconds for each unit of cost.
    pub(super) unit: u64,
    /// The thousandths of a limit on costs that stay free, since a period's last attempt counts in it whole.
    pub(super) reserve: u64,
}

/// The spacing that a member's own limits ask for.
#[derive(Clone)]
pub(super) struct OwnSpacing {
    rates: Box<[StatedRate]>,
    /// The largest cost in this period and in the one before.
    largest: [u64; 2],
    period_end: Instant,
}

impl Spacing {
    pub(super) fn length(self, cost: GivenCost) -> Duration {
        let usable = PER_MILLE - self.reserve.min(PER_MILLE / 2);
        let by_cost = u128::from(self.unit) * u128::from(Load::of(cost).cost * PER_MILLE);
        let nanos = by_cost.div_ceil(usable.into()).max(self.attempt.into());
        Duration::from_nanos(nanos.min(LONGEST.as_nanos()) as u64)
    }

    /// The attempts a second of the limit that it comes from.
    pub(super) fn rate(self) -> f64 {
        (1.0 + MARGIN) / Duration::from_nanos(self.attempt).as_secs_f64()
    }

    pub(super) fn tightest(self, other: Self) -> Self {
        Self {
            attempt: self.attempt.max(other.attempt),
            unit: self.unit.max(other.unit),
            reserve: self.reserve.max(other.reserve),
        }
    }

    /// Whether it allows more than the `other` in some way. The reserve comes from the calls, so it does not count.
    pub(super) fn is_looser_than(self, other: Self) -> bool {
        self.attempt < other.attempt || self.unit < other.unit
    }
}

impl OwnSpacing {
    pub(super) fn new(rates: &[StatedRate], now: Instant) -> Self {
        Self {
            rates: rates.into(),
            largest: [1; 2],
            period_end: now,
        }
    }

    /// Notes a call of this `cost`.
    pub(super) fn add(&mut self, cost: GivenCost, now: Instant) {
        if now >= self.period_end {
            let period = self.of(Unit::Cost).map(|it| it.period).max();
            self.period_end = after(now, period.unwrap_or_default().max(SHORTEST_PERIOD));
            self.largest = [1, self.largest[0]];
        }
        self.largest[0] = self.largest[0].max(Load::of(cost).cost);
    }

    pub(super) fn get(&self) -> Spacing {
        let interval = |rate: &StatedRate| {
            let nanos = rate.period.as_nanos() as f64 * (1.0 + MARGIN) / f64::from(rate.most);
            nanos.ceil().min(LONGEST.as_nanos() as f64) as u64
        };
        let overhang = (self.largest[0].max(self.largest[1]) - 1) * PER_MILLE;
        let reserve = |rate: &StatedRate| overhang.div_ceil(rate.most.into());
        Spacing {
            attempt: self.of(Unit::Attempts).map(interval).max().unwrap_or(0),
            unit: self.of(Unit::Cost).map(interval).max().unwrap_or(0),
            reserve: self.of(Unit::Cost).map(reserve).max().unwrap_or(0),
        }
    }

    /// How late an attempt may start.
    pub(super) fn margin(&self) -> Duration {
        let shortest = self.rates.iter().map(|it| it.period).min();
        (shortest.unwrap_or_default().clamp(SHORTEST_PERIOD, LONGEST)).mul_f64(MARGIN)
    }

    fn of(&self, unit: Unit) -> impl Iterator<Item = &StatedRate> {
        self.rates.iter().filter(move |it| it.unit == unit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::secs;

    #[test]
    fn the_largest_cost_is_kept_free_for_at_least_a_period() {
        let (rate, start) = (
            StatedRate {
                unit: Unit::Cost,
                most: 1_000,
                period: secs(60),
            },
            Instant::now(),
        );
        let mut own = OwnSpacing::new(&[rate], start);
        let reserve = |(second, cost)| {
            own.add(std::num::NonZero::new(cost), start + secs(second));
            own.get().reserve
        };
        let calls = [(0, 1), (59, 201), (60, 11), (119, 11), (120, 1)];
        assert_eq!(calls.map(reserve), [0, 200, 200, 200, 10]);
    }

    #[test]
    fn either_limit_makes_it_looser() {
        let of = |attempt, unit, reserve| Spacing {
            attempt,
            unit,
            reserve,
        };
        let is_looser =
            [of(1, 9, 5), of(9, 1, 5), of(5, 5, 0)].map(|it| it.is_looser_than(of(5, 5, 5)));
        assert_eq!(is_looser, [true, true, false]);
    }
}

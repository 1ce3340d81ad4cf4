//! What a call costs of a quota, learnt from how its count falls.

use crate::classify::Count;
use crate::rt::Instant;

/// The mean is of about this many calls.
const SAMPLE: f64 = 64.0;

/// The units that were used between the counts of `first` and `last`, and the calls that used them.
pub(super) struct Cost {
    first: Reading,
    last: Reading,
    units: f64,
    calls: f64,
}

/// The count in the answer to an attempt.
#[derive(Clone, Copy)]
pub(super) struct Reading {
    number: u64,
    started: Instant,
    remaining: f64,
    pub(super) size: f64,
}

impl Reading {
    pub(super) fn of(count: &Count, number: u64, started: Instant) -> Self {
        Self {
            number,
            started,
            remaining: count.remaining as f64,
            size: count.size.map_or(f64::INFINITY, |size| size as f64),
        }
    }
}

impl Cost {
    pub(super) fn new(first: Reading) -> Self {
        Self {
            first,
            last: first,
            units: 0.0,
            calls: 0.0,
        }
    }

    pub(super) fn mean(&self) -> f64 {
        (self.units / self.calls.max(1.0)).max(1.0)
    }

    /// The same in a fleet. Until the counts show otherwise, all its `members` are taken to send as much as this one.
    pub(super) fn among(&self, members: f64) -> f64 {
        self.mean().max(members / (1.0 + self.calls))
    }

    /// Goes on from a `reading` that cannot be compared with the earlier ones, as in a new window.
    pub(super) fn restart(&mut self, reading: Reading) {
        (self.first, self.last) = (reading, reading);
    }

    /// `refill` is in units a second. An attempt that `was_refused` has cost nothing.
    pub(super) fn add(&mut self, reading: Reading, refill: Option<f64>, was_refused: bool) {
        let span = if reading.number > self.last.number {
            Some((std::mem::replace(&mut self.last, reading), reading))
        } else if reading.number < self.first.number {
            Some((reading, std::mem::replace(&mut self.first, reading)))
        } else {
            None
        };
        if let Some((before, after)) = span {
            let refilled = refill.unwrap_or(0.0) * (after.started - before.started).as_secs_f64();
            self.units += (before.remaining + refilled).min(after.size) - after.remaining;
            self.calls += (after.number - before.number) as f64;
        }
        if was_refused {
            self.calls = (self.calls - 1.0).max(0.0);
        } else if self.calls > SAMPLE {
            let kept = 1.0 - 1.0 / SAMPLE;
            (self.units, self.calls) = (self.units * kept, self.calls * kept);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mean_follows_a_change_and_leaves_out_refusals() {
        let (started, size) = (Instant::now(), f64::INFINITY);
        let mut last = Reading {
            number: 0,
            started,
            remaining: 1e9,
            size,
        };
        let mut cost = Cost::new(last);
        for units in [10.0, 500.0] {
            for was_refused in [false, true].repeat(400) {
                last.number += 1;
                last.remaining -= if was_refused { 0.0 } else { units };
                cost.add(last, None, was_refused);
            }
            assert!((cost.mean() / units - 1.0).abs() < 0.02, "{}", cost.mean());
        }
    }
}

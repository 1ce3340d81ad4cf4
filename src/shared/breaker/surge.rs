//! Finds a surge of calls during an outage, by counting them in fixed windows.
//!
//! A rejection takes no time, so a loop over a list would fail all the rest of it between two probes. And
//! the circuit may be open only for a run of broken objects in that list. So calls that surge wait for a probe.

use std::time::Duration;

use crate::rt::Instant;

const WINDOW: Duration = Duration::from_millis(100);

/// A window of a surge has more than this many calls, and more than a quarter as many as all before it.
const LEAST_SURGE: u32 = 16;

/// The calls that have come since an outage began.
pub(super) struct NewCalls {
    window_start: Instant,
    in_window: u32,
    before: u32,
}

impl NewCalls {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            window_start: now,
            in_window: 0,
            before: 0,
        }
    }

    /// Counts one. Returns whether it is part of a surge.
    pub(super) fn add(&mut self, now: Instant) -> bool {
        if now - self.window_start >= WINDOW {
            self.before = self.before.saturating_add(self.in_window);
            (self.window_start, self.in_window) = (now, 0);
        }
        self.in_window = self.in_window.saturating_add(1);
        self.in_window > LEAST_SURGE.max(self.before / 4)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::ms;

    #[test]
    fn a_steady_rate_is_soon_no_surge_but_a_burst_on_top_of_it_is() {
        let start = Instant::now();
        let mut calls = NewCalls::new(start);
        let last = (0..4_000).filter(|at| calls.add(start + ms(*at))).last();
        assert_eq!(last, Some(399));
        let burst = (0..5_000).position(|_| calls.add(start + ms(4_000)));
        assert_eq!(burst, Some(1_000));
    }
}

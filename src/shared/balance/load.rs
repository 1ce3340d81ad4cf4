//! How slow an endpoint is: a moving average of its latency that follows a peak at once.

use std::time::Duration;

use crate::rt::Instant;

/// An estimate falls to 1/e in this many seconds, so an endpoint that was slow is tried again.
const DECAY: f64 = 10.0;
/// While each endpoint could have had one attempt, it falls for at most this many seconds. So at a
/// low rate of calls, few of them go to find out whether it is still slow.
const SECONDS_FOR_A_ROUND: f64 = 2.2;
/// Latencies that differ by less than this factor count as equal. Otherwise the slowest of several
/// healthy endpoints would get no calls, however small the difference.
const TOLERANCE: f64 = 2.0;
/// Below this, differences are noise.
pub(crate) const RESOLUTION: Duration = Duration::from_millis(1);

#[derive(Clone, Copy)]
pub(crate) struct PeakEwma {
    seconds: f64,
    measured: Age,
}

/// A time, and how many attempts each endpoint of the set could have had by then.
#[derive(Clone, Copy)]
pub(crate) struct Age {
    pub(crate) time: Instant,
    pub(crate) rounds: f64,
}

impl PeakEwma {
    pub(crate) fn new(seconds: f64, now: Age) -> Self {
        Self {
            seconds,
            measured: now,
        }
    }

    pub(crate) fn seconds(&self, now: Age) -> f64 {
        let least = RESOLUTION.as_secs_f64();
        match self.seconds > least {
            true => (self.seconds * self.weight(now)).max(least),
            false => least,
        }
    }

    pub(crate) fn record(&mut self, took: Duration, now: Age) {
        let weight = match self.seconds > took.max(RESOLUTION).as_secs_f64() {
            true => self.weight(now),
            false => 0.0,
        };
        *self = Self::new(
            self.seconds * weight + took.as_secs_f64() * (1.0 - weight),
            now,
        );
    }

    fn weight(&self, now: Age) -> f64 {
        let by_calls = (now.rounds - self.measured.rounds) * SECONDS_FOR_A_ROUND;
        (-(now.time - self.measured.time).as_secs_f64().min(by_calls) / DECAY).exp()
    }
}

/// Whether the second of two endpoints is the better. Each has a latency, if that is known, and its
/// attempts in flight.
pub(crate) fn is_second_better([first, second]: [(Option<f64>, usize); 2]) -> bool {
    let ratio = first.0.zip(second.0).map(|(first, second)| first / second);
    let ratio = ratio.filter(|ratio| !(1.0 / TOLERANCE..=TOLERANCE).contains(ratio));
    ratio.unwrap_or(1.0) * (first.1 + 1) as f64 > (second.1 + 1) as f64
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::secs;

    #[test]
    fn a_peak_fades_with_time_but_no_faster_than_calls_come() {
        let start = Instant::now();
        let age = |seconds, rounds| Age {
            time: start + secs(seconds),
            rounds,
        };
        let peak = PeakEwma::new(1.0, age(0, 0.0));
        let percent = |age| (100.0 * peak.seconds(age)).round();
        assert_eq!(
            [age(10, 100.0), age(600, 0.0), age(600, 1.0)].map(percent),
            [37.0, 100.0, 80.0]
        );
    }
}

//! The recent latencies of each origin, for hedging at a percentile.
//!
//! They are those of its last 1,000 to 2,000 first attempts that did not fail, in a histogram of 192
//! buckets. So the delay may be 9% too long. There is none until 40 are known for 0.95, or 200 for 0.99.

use std::time::Duration;

use super::Key;
use super::table::Table;
use crate::rt::Instant;

/// Each doubling of the latency is split into this many buckets, so a bound is 9% above the last.
const BUCKETS_PER_DOUBLING: f64 = 8.0;
/// The bound of the first bucket. With the count below, that of the last is about 26 minutes.
const SHORTEST: Duration = Duration::from_micros(100);
const BUCKETS: usize = 192;

/// At this many samples all counts are halved, so that old ones fade.
const MAX_SAMPLES: u16 = 2_000;
const MIN_SAMPLES: u16 = 20;

/// Latencies older than this say little, and a quiet origin starts again.
const FORGET_AFTER: Duration = Duration::from_secs(10 * 60);

#[derive(Default)]
pub(crate) struct Latencies(Table<Histogram>);

/// `total` is the sum of `counts`.
struct Histogram {
    counts: [u16; BUCKETS],
    total: u16,
    last_sample: Instant,
}

impl Latencies {
    pub(super) fn record(&self, key: Key, latency: Duration, now: Instant) {
        let fresh = || Histogram {
            counts: [0; BUCKETS],
            total: 0,
            last_sample: now,
        };
        let add = |it: &mut Histogram| it.add(latency, now);
        self.0.entry(key, now, fresh, |it| it.is_stale(now), add);
    }

    /// A bound that this `fraction` of the latencies are below. `None` until two samples are
    /// expected above it, or as many as are kept.
    pub(super) fn percentile(&self, key: Key, fraction: f64, now: Instant) -> Option<Duration> {
        self.0.get(key, |it| it.percentile(fraction, now))?
    }
}

impl Histogram {
    fn add(&mut self, latency: Duration, now: Instant) {
        let doublings = latency.div_duration_f64(SHORTEST).log2();
        // The cast turns a negative number into zero.
        let bucket = ((doublings * BUCKETS_PER_DOUBLING).floor() + 1.0) as usize;
        self.counts[bucket.min(BUCKETS - 1)] += 1;
        (self.total, self.last_sample) = (self.total + 1, now);
        if self.total >= MAX_SAMPLES {
            self.counts = self.counts.map(|count| count / 2);
            self.total = self.counts.iter().sum();
        }
    }

    fn percentile(&self, fraction: f64, now: Instant) -> Option<Duration> {
        let needed = ((2.0 / (1.0 - fraction)).round() as u16).clamp(MIN_SAMPLES, MAX_SAMPLES / 4);
        if self.total < needed || self.is_stale(now) {
            return None;
        }
        let (rank, mut seen) = ((f64::from(self.total) * fraction).ceil() as u16, 0);
        let bucket = self.counts.iter().position(|count| {
            seen += count;
            seen >= rank
        })?;
        Some(SHORTEST.mul_f64((bucket as f64 / BUCKETS_PER_DOUBLING).exp2()))
    }

    fn is_stale(&self, now: Instant) -> bool {
        now - self.last_sample >= FORGET_AFTER
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{check, ms};

    #[test]
    fn a_percentile_is_at_most_a_tenth_too_high_and_never_too_low() {
        check((100..1_000_000u64, 1..100u64), |(step, percent)| {
            let (latencies, key, now) = (Latencies::default(), Key::unique(), Instant::now());
            let sample = |index| Duration::from_micros(step * index);
            (1..=1_000).for_each(|index| latencies.record(key, sample(index), now));
            let found = latencies
                .percentile(key, percent as f64 / 100.0, now)
                .unwrap();
            let exact = sample(percent * 10);
            assert!(
                exact <= found && found <= sample(percent * 10 + 1).mul_f64(1.1),
                "{found:?} for {exact:?}"
            );
        });
    }

    #[test]
    fn old_samples_fade_and_extremes_are_kept_in_range() {
        let (latencies, key, now) = (Latencies::default(), Key::unique(), Instant::now());
        let after = |count, latency| {
            (0..count).for_each(|_| latencies.record(key, latency, now));
            latencies
                .percentile(key, 0.95, now)
                .map(|found| found.as_millis())
        };
        assert_eq!([after(39, ms(200)), after(1, ms(200))], [None, Some(204)]);
        assert_eq!(
            [after(100_000, ms(200)), after(6_000, ms(10))],
            [Some(204), Some(10)]
        );
        assert_eq!(
            [after(9_000, Duration::MAX), after(9_000, Duration::ZERO)],
            [Some(1_538_477), Some(0)]
        );
        assert_eq!(latencies.percentile(key, 0.95, now + FORGET_AFTER), None);
    }
}

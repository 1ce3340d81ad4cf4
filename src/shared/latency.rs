//! The recent latencies of each origin, for hedging at a percentile.
//!
//! They are those of its last 1,000 to 2,000 first attempts that did not fail, in a histogram of 192
//! buckets. So the delay may be 9% too long. There is none until 40 are known for 0.95, or 200 for 0.99.
//!
//! A copy helps an attempt that is slow by itself. When all are slow, as in a stall or under overload, copies
//! only add load and spend the budget that retries will need. So a run of late attempts ends the hedging.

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

/// So many attempts in a row get a copy, while none that is as new as they are is answered.
const LATE_IN_A_ROW: u8 = 8;

/// Latencies older than this say little, and a quiet origin starts again.
const FORGET_AFTER: Duration = Duration::from_secs(10 * 60);

#[derive(Default)]
pub(crate) struct Latencies(Table<Histogram>);

/// `total` is the sum of `counts`.
struct Histogram {
    counts: [u16; BUCKETS],
    total: u16,
    last_sample: Instant,
    /// The latest start of an attempt that was answered, and of one that was due for a copy.
    answered: Instant,
    late: Instant,
    late_in_a_row: u8,
}

impl Latencies {
    pub(super) fn record(&self, key: Key, started: Instant, now: Instant) {
        let fresh = || Histogram {
            counts: [0; BUCKETS],
            total: 0,
            last_sample: now,
            answered: started,
            late: started,
            late_in_a_row: 0,
        };
        let add = |it: &mut Histogram| it.add(started, now);
        self.0.entry(key, now, fresh, |it| it.is_stale(now), add);
    }

    /// A bound that this `fraction` of the latencies are below. `None` until two samples are
    /// expected above it, or as many as are kept.
    pub(super) fn percentile(&self, key: Key, fraction: f64, now: Instant) -> Option<Duration> {
        self.0.get(key, |it| it.percentile(fraction, now))?
    }

    /// Counts an attempt that `started` then and has outlasted the percentile. Returns whether it gets a copy.
    pub(super) fn may_hedge(&self, key: Key, started: Instant) -> bool {
        let count = |it: &mut Histogram| {
            if it.answered >= it.late {
                it.late_in_a_row = 0;
            }
            (it.late, it.late_in_a_row) = (started, it.late_in_a_row.saturating_add(1));
            it.late_in_a_row
        };
        self.0.get(key, count) <= Some(LATE_IN_A_ROW)
    }
}

impl Histogram {
    fn add(&mut self, started: Instant, now: Instant) {
        self.answered = self.answered.max(started);
        let doublings = (now - started).div_duration_f64(SHORTEST).log2();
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
    use crate::testing::{check, ms, secs};

    #[test]
    fn a_percentile_is_at_most_a_tenth_too_high_and_never_too_low() {
        check((100..1_000_000u64, 1..100u64), |(step, percent)| {
            let (latencies, key, now) = (Latencies::default(), Key::unique(), Instant::now());
            let sample = |index| Duration::from_micros(step * index);
            (1..=1_000).for_each(|index| latencies.record(key, now, now + sample(index)));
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
    fn a_run_of_late_attempts_gets_no_more_copies_until_one_as_new_is_answered() {
        let (latencies, key, start) = (Latencies::default(), Key::unique(), Instant::now());
        let copies = |starts: std::ops::Range<u64>| {
            starts
                .filter(|at| latencies.may_hedge(key, start + ms(*at)))
                .count()
        };
        latencies.record(key, start, start + ms(5));
        assert_eq!(copies(1..50), 8);
        latencies.record(key, start + ms(40), start + ms(60));
        assert_eq!(copies(50..60), 0);
        latencies.record(key, start + ms(99), start + ms(104));
        assert_eq!(copies(60..99), 39);
    }

    #[test]
    fn old_samples_fade_and_extremes_are_kept_in_range() {
        let (latencies, key) = (Latencies::default(), Key::unique());
        let now = Instant::now() + secs(9_999);
        let after = |count, latency| {
            (0..count).for_each(|_| latencies.record(key, now - latency, now));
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
            [after(9_000, secs(9_999)), after(9_000, Duration::ZERO)],
            [Some(1_538_477), Some(0)]
        );
        assert_eq!(latencies.percentile(key, 0.95, now + FORGET_AFTER), None);
    }
}

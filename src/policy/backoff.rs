//! How long to sleep before a retry, when the server has not asked for longer.

use std::sync::Arc;
use std::time::Duration;

use crate::types::Hook;

/// The schedule of sleeps between attempts.
///
/// The default starts at 500 ms, doubles up to 16 s, and draws from the upper half of each step.
/// Zero is allowed everywhere and means no pause. Huge values saturate.
///
/// ```
/// use std::time::Duration;
/// use tower_safe_retry::{Backoff, Jitter};
///
/// let backoff = Backoff::exponential(Duration::from_millis(100), Duration::from_secs(5))
///     .factor(3.0)
///     .jitter(Jitter::Full);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Backoff {
    steps: Steps,
    jitter: Jitter,
}

/// How a step of the [`Backoff`] is randomised. It applies after the cap, so it spreads there too.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Jitter {
    /// The step itself.
    None,
    /// From zero to the step.
    Full,
    /// From half the step to the step.
    UpperHalf,
    /// The step, plus or minus this fraction of it, which may pass the cap.
    /// The fraction is held between 0 and 1, and NaN counts as 0.
    Fraction(f64),
    /// The step, plus up to this much, which may pass the cap.
    Added(Duration),
}

impl Backoff {
    /// `base` before the first retry, doubling up to `cap`, with [`Jitter::UpperHalf`].
    pub fn exponential(base: Duration, cap: Duration) -> Self {
        Self {
            steps: Steps::Exponential([base, cap], 2.0),
            jitter: Jitter::UpperHalf,
        }
    }

    /// The same `delay` before each retry, with no jitter.
    pub fn constant(delay: Duration) -> Self {
        Self {
            steps: Steps::Constant(delay),
            jitter: Jitter::None,
        }
    }

    /// Your own schedule, with no jitter. `delay` gets the number of the retry, counted from 1.
    pub fn from_fn(delay: impl Fn(u32) -> Duration + Send + Sync + 'static) -> Self {
        Self {
            steps: Steps::Custom(Hook(Arc::new(delay))),
            jitter: Jitter::None,
        }
    }

    /// Sets what an exponential backoff is multiplied by at each step; other kinds ignore it.
    ///
    /// A negative factor or NaN counts as 1.
    pub fn factor(mut self, factor: f64) -> Self {
        if let Steps::Exponential(_, current) = &mut self.steps {
            *current = if factor >= 0.0 { factor } else { 1.0 };
        }
        self
    }

    /// Sets the jitter.
    pub fn jitter(mut self, jitter: Jitter) -> Self {
        self.jitter = jitter;
        self
    }

    /// An exponential backoff that takes what is not given from this one, or from the default.
    #[cfg(feature = "serde")]
    pub(super) fn with_steps(
        &self,
        base: Option<Duration>,
        cap: Option<Duration>,
        factor: Option<f64>,
    ) -> Self {
        let Steps::Exponential([old_base, old_cap], old_factor) = self.steps else {
            let default = Self::default().jitter(self.jitter);
            return default.with_steps(base, cap, factor);
        };
        let base = base.unwrap_or(old_base);
        Self::exponential(base, cap.unwrap_or(old_cap.max(base)))
            .factor(factor.unwrap_or(old_factor))
            .jitter(self.jitter)
    }

    /// The sleep before retry number `retry`, counted from 1, with fresh jitter.
    ///
    /// Use it where you schedule a retry yourself, as in a job queue.
    pub fn delay(&self, retry: u32) -> Duration {
        self.delay_with(retry, rand::random())
    }

    /// The same, given a uniform `draw` between 0 and 1.
    pub(crate) fn delay_with(&self, retry: u32, draw: f64) -> Duration {
        let step = match &self.steps {
            Steps::Exponential([base, cap], factor) => {
                scale(*base, factor.powf(f64::from(retry.saturating_sub(1)))).min(*cap)
            }
            Steps::Constant(delay) => *delay,
            Steps::Custom(delay) => delay(retry),
        };
        match self.jitter {
            Jitter::None => step,
            Jitter::Full => fraction_of(step, draw),
            Jitter::UpperHalf => step - fraction_of(step / 2, draw),
            Jitter::Fraction(fraction) => {
                let reach = fraction_of(step, fraction);
                let offset = fraction_of(reach, draw).saturating_mul(2);
                (step - reach).saturating_add(offset)
            }
            Jitter::Added(most) => step.saturating_add(fraction_of(most, draw)),
        }
    }
}

impl Default for Backoff {
    fn default() -> Self {
        Self::exponential(Duration::from_millis(500), Duration::from_secs(16))
    }
}

#[derive(Clone, Debug)]
enum Steps {
    /// The first and the longest step, and the factor.
    Exponential([Duration; 2], f64),
    Constant(Duration),
    Custom(Hook<dyn Fn(u32) -> Duration + Send + Sync>),
}

/// A `fraction` of `whole`, and never more than it, whatever the rounding.
pub(crate) fn fraction_of(whole: Duration, fraction: f64) -> Duration {
    scale(whole, fraction).min(whole)
}

/// `span * factor`, saturating. A negative product or NaN is zero.
fn scale(span: Duration, factor: f64) -> Duration {
    let seconds = (span.as_secs_f64() * factor).max(0.0);
    Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::ms;

    fn schedule(backoff: &Backoff) -> Vec<u128> {
        (1..=7)
            .map(|retry| backoff.delay_with(retry, 0.0).as_millis())
            .collect()
    }

    #[test]
    fn each_kind_has_its_schedule() {
        assert_eq!(
            schedule(&Backoff::default()),
            [500, 1_000, 2_000, 4_000, 8_000, 16_000, 16_000]
        );
        let growing = |factor| Backoff::exponential(ms(64), ms(500)).factor(factor);
        assert_eq!(schedule(&growing(1.5)), [64, 96, 144, 216, 324, 486, 500]);
        assert_eq!(schedule(&growing(0.5)), [64, 32, 16, 8, 4, 2, 1]);
        assert_eq!(schedule(&growing(-2.0)), [64; 7]);
        assert_eq!(schedule(&growing(f64::NAN)), [64; 7]);
        assert_eq!(schedule(&Backoff::constant(ms(7)).factor(9.0)), [7; 7]);
        let linear = Backoff::from_fn(|retry| ms(10) * retry);
        assert_eq!(schedule(&linear), [10, 20, 30, 40, 50, 60, 70]);
    }

    #[test]
    fn each_jitter_spans_its_range_at_the_cap() {
        for (jitter, expected) in [
            (Jitter::None, [1_000, 1_000, 1_000]),
            (Jitter::Full, [0, 250, 1_000]),
            (Jitter::UpperHalf, [1_000, 875, 500]),
            (Jitter::Fraction(0.2), [800, 900, 1_200]),
            (Jitter::Fraction(7.0), [0, 500, 2_000]),
            (Jitter::Fraction(-1.0), [1_000, 1_000, 1_000]),
            (Jitter::Fraction(f64::NAN), [1_000, 1_000, 1_000]),
            (Jitter::Added(ms(40)), [1_000, 1_010, 1_040]),
        ] {
            let backoff = Backoff::exponential(ms(100), ms(1_000)).jitter(jitter);
            let drawn = [0.0, 0.25, 1.0].map(|draw| backoff.delay_with(30, draw));
            assert_eq!(drawn, expected.map(ms), "{jitter:?}");
        }
    }

    #[test]
    fn extremes_saturate() {
        let spans = [Duration::ZERO, Duration::from_nanos(1), Duration::MAX];
        for (base, cap) in spans
            .into_iter()
            .flat_map(|base| spans.map(|cap| (base, cap)))
        {
            for factor in [0.0, 2.0, f64::INFINITY] {
                for (retry, draw) in [(0, 0.0), (1, 1.0), (u32::MAX, 0.0), (u32::MAX, 1.0)] {
                    let backoff = Backoff::exponential(base, cap).factor(factor);
                    let delay = |jitter| backoff.clone().jitter(jitter).delay_with(retry, draw);
                    let step = delay(Jitter::None);
                    assert!(step <= cap && (step.is_zero() || !base.is_zero()));
                    assert!(delay(Jitter::Full) <= step && delay(Jitter::UpperHalf) <= step);
                    assert!(delay(Jitter::Fraction(1.0)) <= step.saturating_mul(2));
                    assert!(delay(Jitter::Added(Duration::MAX)) >= step);
                }
            }
        }
        let endless = Backoff::exponential(ms(1), Duration::MAX);
        assert_eq!(endless.delay_with(u32::MAX, 0.0), Duration::MAX);
    }
}

//! The attempts and the refusals of a span of time, such as the round by which a rate is judged.

use std::time::Duration;

use super::cubic::TOLERATED;

/// A round has at least this many attempts, and lasts at least this long.
pub(super) const ROUND: (f64, Duration) = (12.0, Duration::from_millis(250));

#[derive(Clone, Copy, Default)]
pub(super) struct Counts {
    pub(super) sent: f64,
    pub(super) refused: f64,
    /// Those of the refusals that are evidence of a limit.
    pub(super) evidence: f64,
    pub(super) span: Duration,
    /// Whether slow start has held calls back.
    pub(super) was_held: bool,
}

impl Counts {
    /// A round goes on while it has too many refusals, but those may be chance: one, and three standard
    /// deviations of the share that is `noise`.
    pub(super) fn is_complete(&self, noise: f64) -> bool {
        let is_open = || {
            let expected = noise * self.judged();
            let (excess, chance) = (
                self.evidence - expected,
                1.0 + 3.0 * (expected * (1.0 - noise)).sqrt(),
            );
            self.judged() * TOLERATED < excess && excess <= chance
        };
        self.judged() >= ROUND.0 && self.span >= ROUND.1 && !is_open()
    }

    pub(super) fn add(&mut self, other: Self) {
        self.sent += other.sent;
        self.refused += other.refused;
        self.evidence += other.evidence;
        self.span += other.span;
    }

    pub(super) fn judged(&self) -> f64 {
        self.sent - self.refused + self.evidence
    }

    pub(super) fn rate(&self) -> f64 {
        self.sent / self.span.as_secs_f64()
    }

    pub(super) fn share(&self) -> f64 {
        (self.evidence / self.judged()).min(1.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::secs;

    #[test]
    fn one_refusal_ends_no_round_until_that_would_tolerate_it() {
        let is_complete = |sent| {
            let (refused, evidence, span) = (1.0, 1.0, secs(1));
            Counts {
                sent,
                refused,
                evidence,
                span,
                was_held: false,
            }
            .is_complete(0.0)
        };
        assert_eq!([24.0, 25.0].map(is_complete), [false, true]);
    }
}

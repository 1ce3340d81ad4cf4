//! A rate that returns quickly to the last good one, passes it slowly, and then grows ever faster (RFC 9438).

/// The share of a round that may be refused.
pub(super) const TOLERATED: f64 = 0.04;
/// A cut goes to this share of the accepted rate.
pub(super) const CUT_TO: f64 = 0.95;
/// The slowest rate, in attempts a second.
const SLOWEST: f64 = 1.0 / 3_600.0;
/// The limit is lifted when the rate has grown this many times above the last good one.
const LIFTED_AT: f64 = 100.0;

#[derive(Clone, Copy)]
pub(super) struct Cubic {
    good: f64,
    /// The seconds of use since the cut. At low rates they count for less, since a round is long.
    age: f64,
}

impl Cubic {
    pub(super) fn new(good: f64) -> Self {
        Self {
            good: good.max(SLOWEST),
            age: 0.0,
        }
    }

    /// Starts at this `rate`, in the part of the curve that grows fast.
    pub(super) fn hurried(rate: f64) -> Self {
        let aged = Self {
            good: 1.0,
            age: 10.0,
        };
        Self {
            good: rate.max(SLOWEST) / aged.rate(),
            ..aged
        }
    }

    /// The accepted rate for which a cut would give this one.
    pub(super) fn good(self) -> f64 {
        self.rate() / CUT_TO
    }

    pub(super) fn rate(self) -> f64 {
        let returned = 1.0 - (1.0 - CUT_TO) * (-self.age).exp();
        self.good * returned * (0.003 * (self.age + self.age.powi(3) / 12.0)).exp()
    }

    /// After an attempt. Returns whether it has grown so far that it is no limit any more.
    pub(super) fn grow(&mut self) -> bool {
        self.age += self.step();
        self.rate() > self.good * LIFTED_AT
    }

    /// After a refusal. So it stops growing at a third of the share that is tolerated. A slow client
    /// gives way less, so that it catches up with others on the same quota. The share that is `noise` slows it by a quarter at most.
    pub(super) fn hesitate(&mut self, noise: f64) {
        let stops_at = TOLERATED / 3.0 + 4.0 * noise;
        self.age = (self.age - (self.step() / stops_at).min(3.0)).max(0.0);
    }

    /// The age that one attempt adds.
    fn step(self) -> f64 {
        let interval = 1.0 / self.rate();
        interval.min((interval / 5.0).sqrt())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_rate_takes_about_as_many_attempts_to_grow_as_a_round_needs() {
        let attempts_to_pass = |good| {
            let mut cubic = Cubic::new(good);
            (1..)
                .find(|_| !cubic.grow() && cubic.rate() > 1.1 * good)
                .unwrap()
        };
        assert!((600..750).contains(&attempts_to_pass(100.0)));
        assert!((12..20).contains(&attempts_to_pass(1.0)));
    }
}

//! What a set has lately sent and received as a whole, on whichever endpoints.
//!
//! One endpoint's results cannot show that its tier is down or rate limited, nor whose turn it is when both tiers fail.

use super::health::RecentResults;
use super::load::Age;
use super::trials::{Stake, Unserved};
use crate::rt::Instant;
use crate::shared::{Cause, Feedback, Verdict};
use crate::types::Tier;

/// So many failures of one call, each on another endpoint, are the whole tier's. So are as many refusals of a rate limit in a row.
pub(crate) const TRIED_FOR_ALL: usize = 3;

/// While both tiers are ejected, the fallback may get one attempt in this many.
const FALLBACK_TURN: u64 = 8;

#[derive(Clone, Copy, Default)]
pub(crate) struct Traffic {
    /// How many attempts were placed, and the sum of their shares of the endpoints.
    pub(super) attempts: u64,
    pub(super) rounds: f64,
    /// The tier of the last of those. If both tiers fail, the other one goes next.
    pub(super) last_tier: Option<Tier>,
    /// The tiers of a circuit's last two probes.
    probed: [Option<Tier>; 2],
    /// The tier that has last served a call.
    pub(super) served_by: Option<Tier>,
    pub(super) recent: RecentResults,
    /// The attempts that have met an outage since any was answered.
    pub(super) failures_in_a_row: u32,
    /// Those that have met a rate limit since any has got past it.
    limited_in_a_row: usize,
    /// For each tier.
    unserved: [Option<Unserved>; 2],
}

impl Traffic {
    /// Counts an attempt that goes to this `tier` of a set with so many `endpoints`.
    pub(super) fn send(&mut self, tier: Tier, endpoints: usize, now: Instant) {
        self.attempts += 1;
        self.rounds += 1.0 / endpoints as f64;
        self.last_tier = Some(tier);
        self.unserved[tier as usize] = Some(Unserved::add(self.unserved(tier), now));
    }

    /// Records a `result` in this `tier`. A refusal that `is_own` to its endpoint shows no rate limit.
    pub(super) fn record(&mut self, tier: Tier, result: &Feedback, is_own: bool) {
        let (verdict, is_limited) = (result.verdict(), result.cause.is_rate_limit());
        self.failures_in_a_row =
            self.failures_in_a_row.saturating_add(1) * u32::from(verdict.is_outage());
        self.recent.push(verdict != Verdict::Up);
        if result.cause == Cause::Success {
            self.served_by = Some(tier);
        }
        self.unserved[tier as usize].take_if(|_| verdict == Verdict::Up && !is_limited);
        // A failure may come from before the limiter, so it does not end a run of refusals.
        if !is_own && verdict == Verdict::Up {
            self.limited_in_a_row =
                self.limited_in_a_row.saturating_add(1) * usize::from(is_limited);
        }
    }

    /// Whether the whole tier refuses calls for its rate limit. A refusal then says nothing against an
    /// endpoint, since only those that hang give none.
    pub(super) fn is_rate_limited(&self) -> bool {
        self.limited_in_a_row >= TRIED_FOR_ALL
    }

    /// If the fallback was the last to serve, bad calls may be all that has ejected it. So it keeps a share.
    pub(super) fn is_turn_of_fallback(&self) -> bool {
        self.served_by == Some(Tier::Fallback) && self.attempts.is_multiple_of(FALLBACK_TURN)
    }

    /// Each tier gets two probes in a row, so that it gets both the oldest call and the newest.
    pub(super) fn tier_to_probe(&self) -> Tier {
        match self.probed {
            [Some(Tier::Primary), _] => Tier::Fallback,
            _ => Tier::Primary,
        }
    }

    /// Counts a circuit's probe in the `tier` to which it has gone. A write in doubt may have had no choice.
    pub(super) fn add_probe(&mut self, tier: Tier) {
        self.probed = [self.probed[1], Some(tier)];
    }

    /// A circuit's probe was answered in this `tier`, which therefore gets the first probes of the next outage.
    pub(crate) fn end_probes(&mut self, tier: Tier) {
        self.probed = [Some(tier.other()); 2];
    }

    pub(crate) fn unserved(&self, tier: Tier) -> Option<Unserved> {
        self.unserved[tier as usize]
    }

    pub(crate) fn is_trial_due(&self, tier: Tier, stake: Stake, now: Instant) -> bool {
        (self.unserved(tier)).is_none_or(|it| it.is_trial_due(stake, now))
    }

    pub(super) fn age(&self, time: Instant) -> Age {
        Age {
            time,
            rounds: self.rounds,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::ms;

    #[test]
    fn only_an_answer_past_the_limiter_ends_a_run_of_refusals() {
        for (cause, has_ended) in [(Cause::Shed, false), (Cause::Rejected, true)] {
            let (mut traffic, now) = (Traffic::default(), Instant::now());
            for cause in [Cause::Refused, Cause::Refused, cause, Cause::Refused] {
                traffic.send(Tier::Primary, 1, now);
                traffic.record(Tier::Primary, &Feedback::new(cause, now, now), false);
            }
            assert_eq!(traffic.is_rate_limited(), !has_ended);
        }
    }

    #[test]
    fn a_tier_is_unserved_from_its_first_attempt_until_an_answer() {
        let (mut traffic, start) = (Traffic::default(), Instant::now());
        let mut attempt = |cause, at| {
            let now = start + ms(at);
            traffic.send(Tier::Fallback, 2, now);
            traffic.record(Tier::Fallback, &Feedback::new(cause, now, now), false);
            traffic.unserved(Tier::Fallback).map(|it| it.since)
        };
        assert_eq!(attempt(Cause::Down, 0), Some(start));
        assert_eq!(attempt(Cause::Refused, 500), Some(start));
        assert_eq!(attempt(Cause::Success, 900), None);
    }
}

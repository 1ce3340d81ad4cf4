//! Which tier an attempt goes to, or waits for, while one of them refuses calls.
//!
//! The balancer ranks endpoints by their health. Pacing knows how long each tier's refusals would hold a call.
//! So the call leaves the best tier if the other refuses less. But it does not go to one that is down, except as a
//! [trial](super::balance::trials), and comes back to that as soon as it answers again.

use std::time::Duration;

use super::balance::rank::{Constraints, Rank};
use super::balance::status::Status;
use super::balance::trials::{Stake, TRIAL_GAP};
use super::pacing::Paced;
use super::{Caller, Candidate, Pause, StageState};
use crate::rt::{Instant, after};
use crate::types::Tier;

/// The tiers of a set, as one call sees them now.
pub(super) struct Tiers<'a> {
    pub(super) set: &'a Status,
    pub(super) constraints: Constraints<'a>,
    pub(super) paced: Option<&'a Paced>,
    pub(super) state: &'a StageState,
    pub(super) call: &'a Caller<'a>,
}

/// The tier of an attempt.
#[derive(Clone, Copy)]
pub(super) struct TierChoice {
    pub(super) tier: Tier,
    /// The best one by its rank, if the attempt has left that.
    pub(super) avoided: Option<Tier>,
    pub(super) is_trial: bool,
    /// If it keeps away from the other because that is down, until when it counts on its return.
    pub(super) other_back_by: Option<Instant>,
}

/// What an attempt would meet in one tier.
struct Prospect {
    tier: Tier,
    /// How long the tier's refusals would hold it.
    wait: Duration,
    is_down: bool,
}

impl TierChoice {
    pub(super) fn new(tier: Tier, best: Tier) -> Self {
        Self {
            tier,
            avoided: (tier != best).then_some(best),
            is_trial: false,
            other_back_by: None,
        }
    }
}

impl Tiers<'_> {
    /// Without a `candidate`, it looks ahead, and counts on no trial. One that `is_last_hope` goes to a fallback
    /// that it has not tried, or as a trial.
    pub(super) fn choose(
        &self,
        candidate: Option<&Candidate<'_>>,
        is_last_hope: bool,
    ) -> TierChoice {
        let best = self.best().unwrap_or(Tier::Primary);
        let Some(other) = self.set.best(&self.constraints.without(Some(best))) else {
            return TierChoice::new(best, best);
        };
        let is_untried = || {
            other.is_well()
                && !other.is_tried
                && !self.set.is_tier_down(other.tier(), None, self.call.now)
        };
        if is_last_hope
            && best == Tier::Primary
            && (is_untried() || self.may_send_trial(Tier::Fallback, Stake::Attempt))
        {
            return TierChoice::new(Tier::Fallback, best);
        }
        let Some([usual, second]) = self.prospects(best, other) else {
            return TierChoice::new(best, best);
        };
        let is_trial_due = |candidate: &Candidate<'_>| {
            let can_wait = self.can_wait(second.tier, usual.wait, self.time_left());
            // The next turn of a tier that serves nobody is only a probe.
            let unserved = self.set.traffic.unserved(usual.tier);
            let wait =
                (unserved.map_or(Duration::ZERO, |it| self.call.now - it.since)).max(usual.wait);
            self.is_trial_due(second.tier, candidate, can_wait.then_some(wait))
        };
        match second.wait < usual.wait && (!second.is_down || candidate.is_some_and(is_trial_due)) {
            true => TierChoice {
                is_trial: second.is_down,
                ..TierChoice::new(second.tier, best)
            },
            false => TierChoice {
                other_back_by: second.is_down.then(|| self.back_by(second.tier)),
                ..TierChoice::new(usual.tier, best)
            },
        }
    }

    /// How long a `candidate` keeps away from the endpoints that are down, while all others have asked it to wait.
    ///
    /// With pacing that wait may be an hour. So if a whole tier is down, the call looks in between whether it is back.
    pub(super) fn pause_for_well(&self, candidate: &Candidate<'_>) -> Option<Pause> {
        let (Caller { info, now, .. }, paced_until) = (self.call, self.state.paced_until);
        let pause = self.set.pause_of_well(&self.constraints)?;
        let (left, now) = (pause.left(*now), *now);
        let is_down = |tier: &Tier| self.paced.is_some() && self.is_down(*tier, Duration::MAX);
        let Some(tier) = self.best().filter(is_down) else {
            let latest = candidate.leave_by(after(now, info.max_retry_after(None, now)), now);
            return Some(pause).filter(|_| left <= latest - now);
        };
        let longest = self.time_left().min(info.max_retry_after(paced_until, now));
        let gap = self
            .set
            .traffic
            .unserved(tier)
            .map(|it| it.gap(Stake::Attempt));
        let length = left.min(gap.unwrap_or(TRIAL_GAP));
        let is_held = length <= longest
            && self.can_wait(tier, left, longest)
            && !self.is_trial_due(tier, candidate, Some(left));
        is_held.then_some(Pause { since: now, length })
    }

    /// Those of the `best` tier and the `other`, unless only the second is well. `None` without pacing.
    fn prospects(&self, best: Tier, other: Rank) -> Option<[Prospect; 2]> {
        let (Caller { info, now, .. }, route) = (self.call, self.constraints.route);
        let wait = |tier| self.paced?.refusal_wait(tier, route, *info, *now);
        let (best_wait, other_wait) = (wait(best)?, wait(other.tier())?);
        // An endpoint that has been tried may be the one on which an attempt of this call hangs, so a short wait is better.
        let may_hang = other.is_tried && self.constraints.is_copy && best_wait < TRIAL_GAP;
        let other = Prospect {
            tier: other.tier(),
            wait: other_wait,
            is_down: may_hang || !other.is_well() || self.is_down(other.tier(), best_wait),
        };
        let best = Prospect {
            tier: best,
            wait: best_wait,
            // Only ejection takes calls from the primary tier, since a short silence is no outage.
            is_down: best == Tier::Fallback && self.is_down(best, other_wait),
        };
        Some(match best.is_down && !other.is_down {
            true => [other, best],
            false => [best, other],
        })
    }

    /// Whether a `candidate` goes to a `tier` that is down. It would else have this `wait`, if it can.
    fn is_trial_due(&self, tier: Tier, candidate: &Candidate<'_>, wait: Option<Duration>) -> bool {
        let stake = match wait {
            None => Stake::Nothing,
            Some(_) if self.set.is_free_for(tier, candidate, self.call.now) => Stake::Attempt,
            Some(wait) if wait >= TRIAL_GAP && (candidate.id == 0 || !candidate.is_last) => {
                Stake::Call
            }
            Some(_) => return false,
        };
        // A trial that runs out of time shows nothing.
        let known = self.paced.zip(self.set.latency(self.constraints.route));
        !known.is_some_and(|(paced, latency)| paced.is_too_late_for(latency, self.call.now))
            && self.may_send_trial(tier, stake)
    }

    fn may_send_trial(&self, tier: Tier, stake: Stake) -> bool {
        !(self.call.limits.check.is_set() && self.set.awaits_check(tier))
            && self.set.traffic.is_trial_due(tier, stake, self.call.now)
    }

    /// Whether the call's `wait` for one tier is within the `longest`, or the other may soon be back from being `down`.
    fn can_wait(&self, down: Tier, wait: Duration, longest: Duration) -> bool {
        wait <= longest || self.call.now < self.back_by(down)
    }

    /// A call that the other tier cannot take in time waits for a `tier` that is down as it would for a `Retry-After`.
    fn back_by(&self, tier: Tier) -> Instant {
        let now = self.call.now;
        let since = self.set.traffic.unserved(tier).map_or(now, |it| it.since);
        let usual = after(since, self.call.info.max_retry_after(None, now));
        usual.max(self.state.ready_by(now).unwrap_or(usual))
    }

    /// How long the call can wait for pacing.
    fn time_left(&self) -> Duration {
        let leave_by = self.paced.zip(self.state.paced_until);
        leave_by.map_or(Duration::ZERO, |(paced, until)| {
            paced.leave_by(until) - self.call.now
        })
    }

    fn best(&self) -> Option<Tier> {
        self.set.best(&self.constraints).map(Rank::tier)
    }

    /// A `tier` that seems to hang may just be slow. So that counts only if the call can `wait` for the other.
    fn is_down(&self, tier: Tier, wait: Duration) -> bool {
        let route = (wait <= self.time_left()).then_some(self.constraints.route);
        self.set.is_tier_down(tier, route, self.call.now)
    }
}

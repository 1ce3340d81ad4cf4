//! What one call and its attempts hold of the shared state.

use std::sync::Arc;

use smallvec::SmallVec;

use super::balancer::{Constraints, EndpointLease, Tier};
use super::breaker::Hold;
use super::health::Probe;
use super::{Key, Pause, Scope};
use crate::time::Instant;
use crate::types::Origin;

/// Where a call has been, and where it may go next. A call without endpoints has one tier.
#[derive(Default)]
pub(crate) struct Route {
    /// The endpoints of this round, at most one for each attempt.
    tried: SmallVec<[Key; 2]>,
    /// The tier in which a write may have been applied.
    only_tier: Option<Tier>,
    /// For each tier, the longest wait that was named to this call.
    pauses: [Option<Pause>; 2],
    pub(super) hold: Option<Hold>,
}

/// The tier of a set of endpoints in which a write may have been applied.
#[derive(Clone, Copy)]
pub(crate) struct TierPin {
    set: Key,
    tier: Tier,
}

/// Lets one attempt go. Dropping it frees its endpoint, and lets the next probe start.
///
/// It is empty, and costs nothing, unless there is an endpoint or a probe.
#[derive(Default)]
pub(crate) struct Permit(Option<Box<(Option<EndpointLease>, Option<Probe>)>>);

impl Route {
    /// Records an attempt that starts. One that `is_write` keeps the call in its tier.
    pub(crate) fn visit(&mut self, permit: &Permit, is_write: bool) {
        if let Some(EndpointLease { endpoint, .. }) = permit.lease() {
            if !self.tried.contains(&endpoint.key) {
                self.tried.push(endpoint.key);
            }
            if is_write {
                self.only_tier = Some(endpoint.tier);
            }
        }
    }

    pub(crate) fn pin(&self, scope: &Scope) -> Option<TierPin> {
        Some(TierPin {
            set: scope.origin,
            tier: self.only_tier?,
        })
    }

    /// Keeps a write in the tier where another call of its stack has sent it.
    pub(crate) fn follow(&mut self, pin: TierPin, scope: &Scope) {
        if pin.set == scope.origin {
            self.only_tier = Some(pin.tier);
        }
    }

    /// Lets a write change its tier again, because none of its attempts was applied.
    pub(crate) fn unpin(&mut self) {
        self.only_tier = None;
    }

    /// Starts a new round, in which every endpoint counts as untried.
    pub(crate) fn start_again(&mut self) {
        self.tried.clear();
    }

    /// Gives up the call's place among those that a breaker holds.
    pub(crate) fn leave_hold(&mut self) {
        self.hold = None;
    }

    /// The longest wait that still holds in any tier.
    pub(crate) fn longest_pause(&self, now: Instant) -> Option<Pause> {
        let [primary, fallback] = self.constraints(now).pauses;
        Pause::later(primary, fallback, now)
    }

    /// Keeps the call from every tier for a wait that was named to another call of its stack.
    pub(crate) fn hold_for(&mut self, pause: Pause, now: Instant) {
        for tier in [Tier::Primary, Tier::Fallback] {
            self.extend_pause(tier, pause, now);
        }
    }

    pub(super) fn extend_pause(&mut self, tier: Tier, pause: Pause, now: Instant) {
        let own = &mut self.pauses[tier as usize];
        *own = Pause::later(*own, Some(pause), now);
    }

    pub(super) fn constraints(&self, now: Instant) -> Constraints<'_> {
        let holds = |pause: &Pause| !pause.left(now).is_zero();
        let pauses = [self.pauses[0].filter(holds), self.pauses[1].filter(holds)];
        Constraints {
            tried: &self.tried,
            only_tier: self.only_tier,
            pauses,
            now,
        }
    }
}

impl Permit {
    pub(super) fn new(lease: Option<EndpointLease>, probe: Option<Probe>) -> Self {
        Self((lease.is_some() || probe.is_some()).then(|| Box::new((lease, probe))))
    }

    /// The endpoint that the attempt must go to.
    pub(crate) fn origin(&self) -> Option<&Arc<Origin>> {
        Some(&self.lease()?.endpoint.origin)
    }

    pub(super) fn lease(&self) -> Option<&EndpointLease> {
        self.0.as_ref()?.0.as_ref()
    }

    pub(super) fn tier(&self) -> Tier {
        self.lease()
            .map_or(Tier::Primary, |lease| lease.endpoint.tier)
    }
}

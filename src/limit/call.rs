//! One call's dealings with the state that calls share.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use smallvec::SmallVec;

use super::balancer::{Balancer, Constraints, EndpointLease, Tier, TierPin};
use super::circuit::{self, Circuit, ProbePass};
use super::gate::{Answer, Seat};
use super::{Endpoints, Feedback, Key, Limits, Pause, Scope, Waits};
use crate::time::Instant;
use crate::types::{Origin, Outcome};

/// Says whether an attempt of one call may go, where and when, and learns how it ended.
///
/// A call without endpoints has one tier.
/// Where two locks are held, that of the endpoints comes before that of the gate.
pub(crate) struct CallLimits {
    scope: Scope,
    endpoints: Option<Endpoints>,
    circuit: Option<Seat<Circuit>>,
    /// The endpoints of this round, at most one for each attempt.
    tried: SmallVec<[Key; 2]>,
    /// Where a write of this call may have been applied.
    pin: Option<TierPin>,
    /// The same for earlier attempts of the calls around it.
    outer_pins: Box<[TierPin]>,
    /// Its own copy of each wait that applies to it, so that no reload or eviction makes it early.
    waits: Option<Box<Waits>>,
}

/// An attempt that asks to go.
#[derive(Clone, Copy)]
pub(crate) struct Candidate {
    pub(crate) is_repeatable: bool,
    /// Whether the inner service can take it now.
    pub(crate) is_ready: bool,
    /// It can wait in a queue until this time, if at all.
    pub(crate) wait_until: Option<Instant>,
}

pub(crate) enum Admission {
    Go(Permit),
    /// Ask again when the inner service is ready.
    WhenReady,
    /// A server has asked for a wait that holds this call too.
    Paused,
    /// It has a place in a queue. Ask again when it is offered the turn, or at this time.
    Queued(Instant),
    Stop(Outcome),
}

/// Lets one attempt go. Dropping it frees its endpoint, and lets the next probe start.
#[derive(Default)]
pub(crate) struct Permit {
    lease: Option<EndpointLease>,
    probe: Option<ProbePass>,
}

/// What another attempt would meet now.
#[derive(Default)]
pub(crate) struct Outlook {
    /// The wait until any endpoint, or the only origin, may be asked.
    pub(crate) pause: Option<Pause>,
    pub(crate) has_untried_endpoint: bool,
    /// If the breaker rejects calls, the time until its next probe.
    pub(crate) rejection: Option<Duration>,
}

impl CallLimits {
    pub(crate) fn new(limits: &Limits, scope: Scope, is_repeatable: bool, now: Instant) -> Self {
        let breaker = limits.breaker.as_ref();
        let gate = breaker.and_then(|breaker| breaker.gate(scope.origin, now));
        Self {
            scope,
            endpoints: limits
                .endpoints
                .as_ref()
                .filter(|_| scope.is_balanced)
                .cloned(),
            circuit: gate.map(|gate| Seat::new(gate, is_repeatable)),
            tried: SmallVec::new(),
            pin: None,
            outer_pins: Box::default(),
            waits: None,
        }
    }

    /// Whether an attempt may go now, and where. A server's wait comes first, even for a probe.
    ///
    /// `draw` gives a uniform number from 0 up to 1.
    pub(crate) fn admit(
        &mut self,
        limits: &Limits,
        candidate: Candidate,
        draw: impl FnOnce() -> f64,
        now: Instant,
    ) -> Admission {
        self.refresh(limits, now);
        let endpoints = self.endpoints.clone();
        let mut balancer = endpoints.as_ref().map(Endpoints::lock);
        if self.pause(balancer.as_deref(), now).is_some() {
            self.leave_queue();
            return Admission::Paused;
        }

        let mut probe = None;
        if let Some((seat, breaker)) = self.circuit.as_mut().zip(limits.breaker.as_ref()) {
            let request = circuit::Request {
                config: breaker.config(),
                candidate,
                are_endpoints_down: balancer.as_mut().map(|set| set.watch(&seat.gate, now)),
            };
            probe = match seat.admit(&request, now) {
                Answer::Go(probe) => probe.map(|probe| ProbePass::new(probe, seat.gate.clone())),
                Answer::WhenReady => return Admission::WhenReady,
                Answer::Wait(until) => return Admission::Queued(until),
                Answer::Reject(length) => {
                    self.waits_mut().last = Some(Pause { since: now, length });
                    return Admission::Stop(Outcome::CircuitOpen);
                }
            };
        }
        if !candidate.is_ready {
            return Admission::WhenReady;
        }

        let Some(balancer) = &mut balancer else {
            return Admission::Go(Permit { lease: None, probe });
        };
        let constraints = self.constraints(balancer, now);
        let lease = match probe {
            Some(_) => balancer.choose_probe(&constraints),
            None => balancer.choose(&constraints, candidate.is_repeatable, draw()),
        };
        match lease {
            Some(_) => Admission::Go(Permit { lease, probe }),
            // The write may have been applied in a tier that has no endpoints now, or in both tiers.
            None => Admission::Stop(Outcome::NotIdempotent),
        }
    }

    /// Waits for the turn, after [`Admission::Queued`].
    pub(crate) fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let seat = self.circuit.as_mut();
        seat.map_or(Poll::Ready(()), |seat| seat.poll_offer(cx))
    }

    pub(crate) fn leave_queue(&mut self) {
        self.circuit.iter_mut().for_each(Seat::leave);
    }

    /// Records an attempt that starts. One that `is_write` keeps the call in its tier.
    pub(crate) fn visit(&mut self, permit: &Permit, is_write: bool) {
        if let Some(lease) = &permit.lease {
            if !self.tried.contains(&lease.endpoint.key) {
                self.tried.push(lease.endpoint.key);
            }
            self.pin = is_write.then(|| lease.pin(self.scope.origin));
        }
    }

    /// Records what an attempt that `started` then has shown of its server's health.
    pub(crate) fn record_health(
        &mut self,
        limits: &Limits,
        permit: &Permit,
        feedback: Feedback,
        started: Instant,
        now: Instant,
    ) {
        self.follow_reload(limits, now);
        let mut balancer = self.endpoints.as_ref().map(Endpoints::lock);
        if let Some((balancer, lease)) = balancer.as_mut().zip(permit.lease.as_ref()) {
            balancer.record(lease, feedback, started, now);
        }
        if let Some((seat, breaker)) = self.circuit.as_mut().zip(limits.breaker.as_ref()) {
            let are_endpoints_down = balancer.as_mut().map(|set| set.watch(&seat.gate, now));
            seat.gate.update(|circuit, queue| match are_endpoints_down {
                Some(is_down) => circuit.set_open(breaker.config(), is_down, queue, now),
                None => circuit.record(breaker.config(), feedback.shows_down, started, queue, now),
            });
            if permit.probe.is_some() && feedback.shows_down {
                seat.go_to_back();
            }
        }
    }

    /// Records a wait that a server has asked for.
    ///
    /// That of an endpoint which `is_unavailable` is its own. Any other is a quota, and holds for
    /// the whole tier.
    pub(crate) fn record_wait(
        &mut self,
        limits: &Limits,
        permit: &Permit,
        pause: Pause,
        is_unavailable: bool,
    ) {
        self.follow_reload(limits, pause.since);
        let (waits, mut tier) = (self.waits.get_or_insert_default(), Tier::Primary);
        waits.last = Some(pause);
        if let Some((lease, endpoints)) = permit.lease.as_ref().zip(self.endpoints.as_ref()) {
            waits.hold_origin(lease.endpoint.key, pause, pause.since);
            let mut balancer = endpoints.lock();
            if is_unavailable {
                return balancer.record_wait(lease.endpoint.key, pause);
            }
            // A reload may have moved the endpoint while the attempt ran.
            let current = balancer.tier_of(&lease.pin(self.scope.origin));
            tier = current.unwrap_or(lease.endpoint.tier);
        }
        waits.hold_tier(tier, pause, pause.since);
        if let Some(pauses) = &limits.pauses {
            pauses.announce(self.scope.pause_key(tier), pause);
        }
    }

    pub(crate) fn outlook(&mut self, limits: &Limits, now: Instant) -> Outlook {
        self.refresh(limits, now);
        let balancer = self.endpoints.as_ref().map(Endpoints::lock);
        let balancer = balancer.as_deref();
        let circuit = self.circuit.as_ref().zip(limits.breaker.as_ref());
        let circuit = circuit.filter(|_| balancer.is_none_or(|set| set.is_down(now)));
        Outlook {
            pause: self.pause(balancer, now),
            has_untried_endpoint: balancer
                .is_some_and(|set| set.has_untried(&self.constraints(set, now))),
            rejection: circuit.and_then(|(seat, breaker)| {
                let gate = &seat.gate;
                gate.update(|circuit, _| circuit.rejection(breaker.config(), now))
            }),
        }
    }

    /// When the caller may come back, after a call that ends with this `outcome`.
    pub(crate) fn retry_after(
        &mut self,
        limits: &Limits,
        outcome: Outcome,
        now: Instant,
    ) -> Option<Duration> {
        if outcome == Outcome::Success && self.waits.is_none() {
            return None;
        }
        let (outlook, waits) = (self.outlook(limits, now), self.waits());
        // The report has a wait of zero too.
        let last = waits
            .last
            .filter(|pause| pause.length.is_zero() || pause.holds(now));
        let wait = match outcome {
            // An outer layer may follow up with another request, which could go to any tier.
            Outcome::Success => Pause::later(outlook.pause, waits.longest(now), now),
            _ => outlook.pause.or(last),
        };
        let rejection = outlook
            .rejection
            .filter(|_| outcome == Outcome::CircuitOpen);
        wait.map(|pause| pause.left(now)).max(rejection)
    }

    /// Whether a limit may still stop the call after it has decided on a retry.
    pub(crate) fn may_reject(&self, limits: &Limits) -> bool {
        self.scope.is_balanced || self.circuit.is_some() || limits.pauses.is_some()
    }

    /// Starts a new round, in which every endpoint counts as untried.
    pub(crate) fn start_round(&mut self) {
        self.tried.clear();
    }

    pub(crate) fn pin(&self) -> Option<TierPin> {
        self.pin
    }

    /// Lets a write change its tier again, because none of its attempts was applied.
    pub(crate) fn unpin(&mut self) {
        self.pin = None;
    }

    /// Keeps a write in the tier where the calls around it have sent one before.
    pub(crate) fn follow(&mut self, pins: Vec<TierPin>) {
        self.outer_pins = pins.into();
    }

    pub(crate) fn waits(&self) -> &Waits {
        self.waits.as_deref().unwrap_or(Waits::NONE)
    }

    pub(crate) fn waits_mut(&mut self) -> &mut Waits {
        self.waits.get_or_insert_default()
    }

    /// Catches up with a reload, and with the pauses that other calls have been asked for.
    fn refresh(&mut self, limits: &Limits, now: Instant) {
        self.follow_reload(limits, now);
        let Some(pauses) = &limits.pauses else {
            return;
        };
        for &tier in &[Tier::Primary, Tier::Fallback][..1 + usize::from(self.scope.is_balanced)] {
            if let Some(shared) = pauses.current(self.scope.pause_key(tier), now) {
                self.waits_mut().hold_tier(tier, shared, now);
            }
        }
    }

    /// A reload's list of endpoints applies to running calls too, as that of `replace` does.
    fn follow_reload(&mut self, limits: &Limits, now: Instant) {
        let Some(newer) = self
            .endpoints
            .as_ref()
            .and_then(|own| limits.successor_of(own))
        else {
            return;
        };
        self.endpoints = Some(newer);
        // Its tiers may have other members.
        if let Some(waits) = &mut self.waits {
            waits.hold_all(waits.longest(now), now);
        }
    }

    /// The wait until the only origin, or any of the endpoints of a `balancer`, may be asked.
    fn pause(&self, balancer: Option<&Balancer>, now: Instant) -> Option<Pause> {
        match balancer {
            Some(balancer) => balancer.pause(&self.constraints(balancer, now)),
            None => self.waits().of(Tier::Primary, self.scope.origin, now),
        }
    }

    fn constraints(&self, balancer: &Balancer, now: Instant) -> Constraints<'_> {
        let pins = || self.pin.iter().chain(&self.outer_pins);
        let allows = |tier| pins().all(|pin| balancer.tier_of(pin).is_none_or(|own| own == tier));
        Constraints {
            tried: &self.tried,
            tiers: [Tier::Primary, Tier::Fallback].map(allows),
            waits: self.waits(),
            now,
        }
    }
}

impl Permit {
    /// The endpoint that the attempt must go to.
    pub(crate) fn origin(&self) -> Option<&Arc<Origin>> {
        Some(&self.lease.as_ref()?.endpoint.origin)
    }
}

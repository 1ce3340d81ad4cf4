//! The stages that an attempt passes on its way out: the endpoints, the pacing and the circuit.
//!
//! [`Stages::admit`] has them in order. Where several locks are held, their order is the endpoints,
//! the paced gates, the circuits.

use std::fmt;
use std::task::{Context, Poll};
use std::time::Duration;

use http::Uri;
use smallvec::SmallVec;

use super::balance::balancer::Balancer;
use super::balance::choice::Constraints;
use super::balance::discovery::FirstAnswer;
use super::balance::trailing::Awaited;
use super::breaker::circuit::CircuitParams;
use super::breaker::circuits::{CircuitHandle, CircuitPermit, Extent};
use super::changes::CallInfo;
use super::gate::{Answer, Waiter};
use super::health::check::Passed;
use super::holds::Holds;
use super::pacing::{Paced, PacingPermit};
use super::permit::{Admission, Candidate, Ended, Forecast, OutageWait, Permit};
use super::{Endpoints, Feedback, Key, Limits, Pause, Scope, Timing, TrailingVerdict, Verdict};
use crate::rt::{Instant, after};
use crate::sync::lock;
use crate::types::{Outcome, StateChange, Tier, TierPin, UriText};

/// A call waits this long for the first addresses of its endpoints, unless it waits for readiness.
const LONGEST_FIRST_LOOKUP: Duration = Duration::from_secs(45);

/// The stages' code, if a setter has installed it. Only those setters name it, so a program that
/// calls none of them does not link it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Installed(pub(crate) Option<&'static StageCode>);

pub(crate) struct StageCode {
    pub(super) new:
        fn(&Limits, &Scope, OutageWait, Option<Timing>, &dyn CallInfo, Instant) -> Stages,
    pub(super) admit:
        fn(&mut Stages, &mut Holds, &Limits, Candidate<'_>, &dyn CallInfo, Instant) -> Admission,
    pub(super) record: fn(&mut Stages, &mut Holds, &Limits, &mut Permit, &Ended<'_>, &dyn CallInfo),
    pub(super) follow_reload: fn(&mut Stages, &mut Holds, &Limits, &dyn CallInfo, Instant),
    pub(super) forecast: fn(&Stages, &Holds, &Limits, Instant) -> Forecast,
}

static STAGES: StageCode = StageCode {
    new: Stages::new,
    admit: Stages::admit,
    record: Stages::record,
    follow_reload: Stages::follow_reload,
    forecast: Stages::forecast,
};

/// One call's state in each stage.
pub(super) struct Stages {
    pub(super) code: &'static StageCode,
    pub(super) endpoints: Option<Endpoints>,
    /// The default until it is needed. Endpoints and circuits need it from the start.
    pub(super) route: Key,
    circuit: Option<CircuitHandle>,
    pub(super) paced: Option<Box<Paced>>,
    /// Its place among the calls that wait for the first addresses of the endpoints, and until when.
    unresolved: Option<Box<(Waiter<FirstAnswer>, Instant)>>,
    outage_wait: OutageWait,
    /// How many reloads of its layer it has caught up with.
    pub(super) reloads: u32,
    /// The endpoints of this round, sorted, and at most one for each attempt.
    pub(super) tried: SmallVec<[Key; 2]>,
    /// Where a write of this call may have been applied.
    pub(super) pin: Option<TierPin>,
    /// The same for earlier attempts of the calls around it.
    pub(super) outer_pins: Box<[TierPin]>,
}

impl Stages {
    fn new(
        limits: &Limits,
        scope: &Scope,
        outage_wait: OutageWait,
        timing: Option<Timing>,
        call: &dyn CallInfo,
        now: Instant,
    ) -> Self {
        let has_circuits =
            limits.breaker.is_some() || matches!(outage_wait, OutageWait::ReadyBy(_));
        let circuits = has_circuits.then(|| limits.holder().circuits_of(scope.origin, call, now));
        let mut route = Key::default();
        if has_circuits || scope.is_balanced {
            route_key(&mut route, limits, scope, call, now);
        }
        let paced = |(pacing, timing)| Box::new(Paced::new(pacing, scope, timing, call, now));
        Self {
            code: &STAGES,
            endpoints: limits
                .endpoints
                .as_ref()
                .filter(|_| scope.is_balanced)
                .cloned(),
            route,
            unresolved: None,
            paced: limits.pacing.as_ref().zip(timing).map(paced),
            circuit: circuits.flatten().map(CircuitHandle::new),
            outage_wait,
            reloads: limits.check.version.reloads,
            tried: SmallVec::new(),
            pin: None,
            outer_pins: Box::default(),
        }
    }

    /// Whether an attempt may go now, and where. It passes these stages, and waits at the first that
    /// holds it:
    ///
    /// 1. A wait that a server has asked for. It comes first, so that not even a probe is early.
    /// 2. The first addresses of the endpoints.
    /// 3. The pacing, then the circuit, then the inner service's readiness.
    /// 4. The endpoint. It is chosen last, so that the choice is fresh and a waiting call holds none.
    fn admit(
        &mut self,
        holds: &mut Holds,
        limits: &Limits,
        candidate: Candidate<'_>,
        call: &dyn CallInfo,
        now: Instant,
    ) -> Admission {
        let endpoints = self.endpoints.clone();
        let mut balancer = endpoints.as_ref().map(Endpoints::lock_for_call);
        let params = self.params(limits, balancer.as_deref());
        let admission = if self.pause(holds, balancer.as_deref(), now).is_some() {
            self.leave_queue();
            Admission::Paused
        } else if let Some(waiting) = self.await_addresses(balancer.as_deref(), candidate, now) {
            waiting
        } else {
            match (
                self.pass_gates(holds, limits, &params, candidate, call, now),
                &mut balancer,
            ) {
                (Err(waiting), _) => waiting,
                (Ok(permit), None) => Admission::Go(permit),
                (Ok(mut permit), Some(balancer)) => {
                    let candidate = at_risk(candidate, balancer, limits, &holds.scope, now);
                    let constraints = self.constraints(holds, balancer, now);
                    permit.lease = match permit.pass.as_ref().is_some_and(CircuitPermit::is_probe) {
                        true => balancer.choose_probe(&constraints),
                        false => {
                            balancer.choose(&constraints, &candidate, params.has_check, call.draw())
                        }
                    };
                    match permit.lease {
                        Some(_) => Admission::Go(permit),
                        // The write may have been applied in a tier that has no endpoints now, or in both tiers.
                        None => Admission::Stop(Outcome::NotIdempotent),
                    }
                }
            }
        };
        self.run_checks(limits, balancer.as_deref_mut(), &params, call, now);
        admission
    }

    /// `None` unless the endpoints follow a name that has no address.
    fn await_addresses(
        &mut self,
        balancer: Option<&Balancer>,
        candidate: Candidate<'_>,
        now: Instant,
    ) -> Option<Admission> {
        let discovery = balancer
            .filter(|it| it.awaits_addresses(now))
            .and_then(|it| it.discovery.as_ref());
        let (ready_by, waiter) = (self.ready_by(now), self.unresolved.take());
        let gate = &discovery?.first_answer;
        let usual = after(now, LONGEST_FIRST_LOOKUP);
        let until = candidate.leave_by(ready_by.unwrap_or(now).max(usual), now);
        let fresh = || Box::new((Waiter::new(gate.clone()), until));
        let (waiter, until) = &mut **self.unresolved.insert(waiter.unwrap_or_else(fresh));
        waiter.move_to(gate);
        Some(match waiter.admit(until, now) {
            Answer::Wait(until) => Admission::Queued {
                until,
                suspended_until: ready_by,
            },
            _ => Admission::Unresolved,
        })
    }

    /// The permit of the pacing and the circuit, or else what the call waits for.
    ///
    /// The pacing asks the circuit before it counts the attempt, so that no turn is spent on an
    /// attempt that is then held. A call has a place in only one of their queues.
    fn pass_gates(
        &mut self,
        holds: &mut Holds,
        limits: &Limits,
        params: &CircuitParams,
        candidate: Candidate<'_>,
        call: &dyn CallInfo,
        now: Instant,
    ) -> Result<Permit, Admission> {
        let (mut by_circuit, known_route) = (Answer::WhenReady, self.route);
        let may_queue = candidate.wait_until.is_some();
        let is_held = (self.circuit.as_mut()).is_some_and(|it| it.waiter().has_place());
        let mut may_go_on = || {
            by_circuit = match &mut self.circuit {
                Some(circuit) => circuit.admit(known_route, params, candidate, now),
                None => Answer::Go(None),
            };
            candidate.is_ready && matches!(by_circuit, Answer::Go(_))
        };
        let route = || route_key(&mut self.route, limits, &holds.scope, call, now);
        let by_pacing = match &mut self.paced {
            Some(paced) => paced.admit(may_queue, is_held, route, call, &mut may_go_on, now),
            None if may_go_on() => Answer::Go(PacingPermit::default()),
            None => Answer::WhenReady,
        };
        let mut reject = |length, admission| {
            holds.waits_mut().last = Some(Pause { since: now, length });
            admission
        };
        Err(match (by_pacing, by_circuit) {
            (Answer::Go(paced), Answer::Go(pass)) => {
                let lease = None;
                return Ok(Permit { lease, pass, paced });
            }
            (Answer::Reject(wait), _) => reject(wait, Admission::Deferred),
            (_, Answer::Reject(wait)) => reject(wait, Admission::Stop(Outcome::CircuitOpen)),
            (Answer::Wait(until), _) => {
                self.circuit.iter_mut().for_each(|it| it.waiter().leave());
                Admission::Queued {
                    until,
                    suspended_until: Some(until),
                }
            }
            (_, Answer::Wait(until)) => {
                self.paced.iter_mut().for_each(|paced| paced.leave());
                Admission::Queued {
                    until,
                    suspended_until: self.ready_by(now),
                }
            }
            _ => Admission::WhenReady,
        })
    }

    /// Waits for the turn, after [`Admission::Queued`].
    pub(super) fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(waiting) = &mut self.unresolved {
            return waiting.0.poll_offer(cx);
        }
        let waiter = self.circuit.as_mut().map(CircuitHandle::waiter);
        match (waiter.filter(|waiter| waiter.has_place()), &mut self.paced) {
            (Some(waiter), _) => waiter.poll_offer(cx),
            (None, Some(paced)) => paced.poll_offer(cx),
            (None, None) => Poll::Ready(()),
        }
    }

    pub(super) fn leave_queue(&mut self) {
        self.unresolved = None;
        self.circuit.iter_mut().for_each(|it| it.waiter().leave());
        self.paced.iter_mut().for_each(|paced| paced.leave());
    }

    pub(super) fn has_queue(&self) -> bool {
        self.circuit.is_some() || self.paced.is_some()
    }

    pub(super) fn take_changes(&self) -> Vec<StateChange> {
        let mut taken = Vec::new();
        if let Some(set) = &self.endpoints {
            set.directory().changes.move_to(&mut taken);
        }
        if let Some(circuit) = &self.circuit {
            circuit.circuits.reporter.changes.move_to(&mut taken);
        }
        if let Some(paced) = &self.paced {
            paced.changes().move_to(&mut taken);
        }
        taken
    }

    /// Tells the pacing, the endpoint and the circuit how an attempt has ended.
    fn record(
        &mut self,
        holds: &mut Holds,
        limits: &Limits,
        permit: &mut Permit,
        ended: &Ended<'_>,
        call: &dyn CallInfo,
    ) {
        if let Some((paced, reply)) = self.paced.as_mut().zip(ended.reply.as_ref()) {
            let route = || route_key(&mut self.route, limits, &holds.scope, call, reply.ended);
            paced.record(&mut permit.paced, reply, route, call);
        }
        let Some(result) = ended
            .feedback
            .as_ref()
            .filter(|_| self.circuit.is_some() || self.endpoints.is_some())
        else {
            return;
        };
        self.follow_reload(holds, limits, call, result.ended);
        let mut balancer = self.endpoints.as_ref().map(Endpoints::lock);
        let extent = balancer
            .as_mut()
            .and_then(|balancer| self.record_endpoint(balancer, permit, result, ended.trailers));
        let params = self.params(limits, balancer.as_deref());
        if let Some(circuit) = &mut self.circuit {
            let extent = extent.unwrap_or(Extent {
                is_origin: true,
                is_route: true,
            });
            circuit.record(
                (self.route, permit.pass.as_ref()),
                &params,
                result,
                extent,
                call,
            );
        }
        self.run_checks(limits, balancer.as_deref_mut(), &params, call, result.ended);
    }

    /// Records what an attempt has shown of its endpoint. After an outage, returns how far that reaches.
    ///
    /// If an outer layer reports the `trailers`, the endpoint of a success is judged by those.
    fn record_endpoint(
        &self,
        balancer: &mut Balancer,
        permit: &Permit,
        result: &Feedback,
        trailers: Option<&TrailingVerdict>,
    ) -> Option<Extent> {
        let (endpoint, route) = (&permit.lease.as_ref()?.endpoint, self.route);
        let trailers = trailers.filter(|_| result.verdict == Verdict::Up);
        // If all are overloaded, ejecting one would only overload the others more.
        let is_overload = result.verdict == Verdict::Unavailable
            && self.paced.as_ref().is_some_and(|paced| paced.is_overloaded);
        if !is_overload && (trailers.is_none() || balancer.trusts_head(endpoint)) {
            balancer.record(endpoint, route, result, false);
        }
        if result.verdict == Verdict::Up || (is_overload && result.timeout.is_some()) {
            balancer.record_latency(endpoint, result);
        }
        if let Some((trailers, set)) = trailers.zip(self.endpoints.as_ref()) {
            trailers.expect(Awaited {
                set: set.clone(),
                endpoint: endpoint.clone(),
                route,
                started: result.started,
            });
        }
        let circuit = self
            .circuit
            .as_ref()
            .filter(|_| result.verdict.is_outage())?;
        Some(balancer.extent(route, &circuit.circuits, result.ended))
    }

    /// Starts the health check for whatever is down and has none running.
    fn run_checks(
        &self,
        limits: &Limits,
        mut balancer: Option<&mut Balancer>,
        params: &CircuitParams,
        call: &dyn CallInfo,
        now: Instant,
    ) {
        if let Some((balancer, set)) = balancer.as_mut().zip(self.endpoints.as_ref()) {
            balancer.run_checks(&limits.check, || set.downgrade(), now);
        }
        let Some(circuit) = self.circuit.as_ref().filter(|_| limits.check.is_set()) else {
            return;
        };
        let targets = || {
            let set = self.endpoints.as_ref().map(Endpoints::downgrade);
            let endpoints = balancer.iter().flat_map(|set| set.endpoints());
            let (keys, mut origins): (Vec<_>, Vec<_>) =
                endpoints.map(|it| (it.key, it.to_checked())).unzip();
            if origins.is_empty() {
                origins.push((origin_of(call.uri()), None));
            }
            (origins, move |passed: Passed| {
                if let Some(set) = set.as_ref().and_then(|set| set.upgrade()) {
                    lock(&set).check_passed(keys[passed.index], passed.has_seen_outage);
                }
            })
        };
        circuit.start_check((self.route, params), &limits.check, targets, now);
    }

    fn forecast(&self, holds: &Holds, limits: &Limits, now: Instant) -> Forecast {
        let balancer = self.endpoints.as_ref().map(Endpoints::lock);
        let balancer = balancer.as_deref();
        let params = self.params(limits, balancer);
        let outage = (self.circuit.as_ref()).and_then(|it| it.forecast(self.route, &params, now));
        Forecast {
            pause: self.pause(holds, balancer, now),
            has_untried_endpoint: balancer
                .is_some_and(|set| set.has_untried(&self.constraints(holds, set, now))),
            rejection: outage.flatten(),
            is_held: outage.is_some(),
            paced_until: self.paced.as_ref().map(|paced| paced.until),
        }
    }

    /// Until when the call waits for readiness, if it still does.
    pub(super) fn ready_by(&self, now: Instant) -> Option<Instant> {
        match self.outage_wait {
            OutageWait::ReadyBy(end) if now < end => Some(end),
            _ => None,
        }
    }

    fn params(&self, limits: &Limits, balancer: Option<&Balancer>) -> CircuitParams {
        let mut config = *limits.holder().config();
        balancer.inspect(|set| set.adapt(&mut config));
        CircuitParams {
            config,
            has_check: limits.check.is_set(),
            waits_for_ready: matches!(self.outage_wait, OutageWait::ReadyBy(_)),
            patient_until: match self.outage_wait {
                OutageWait::Usual => None,
                OutageWait::HeldUntil(end) | OutageWait::ReadyBy(end) => Some(end),
            },
        }
    }

    /// Catches up with a reload, whose pacing and list of endpoints apply to calls in progress too.
    fn follow_reload(
        &mut self,
        holds: &mut Holds,
        limits: &Limits,
        call: &dyn CallInfo,
        now: Instant,
    ) {
        let Some(latest) = limits.reloads.take_news(&mut self.reloads) else {
            return;
        };
        let newer = self
            .endpoints
            .as_ref()
            .and_then(|own| latest.successor_of(own));
        match (&mut self.paced, latest.pacing) {
            (Some(paced), Some(pacing)) => paced.follow(pacing, &holds.scope, call, now),
            _ => self.paced = None,
        }
        let Some(newer) = newer else {
            return;
        };
        self.endpoints = Some(newer);
        // Its tiers may have other members.
        if let Some(waits) = &mut holds.waits {
            waits.hold_all(waits.longest(now), now);
        }
    }

    /// The wait until the only origin, or any of the endpoints of a `balancer`, may be asked.
    fn pause(&self, holds: &Holds, balancer: Option<&Balancer>, now: Instant) -> Option<Pause> {
        match balancer {
            Some(balancer) => balancer.pause(&self.constraints(holds, balancer, now)),
            None => holds.pause_of_origin(now),
        }
    }

    fn constraints<'a>(
        &'a self,
        holds: &'a Holds,
        balancer: &Balancer,
        now: Instant,
    ) -> Constraints<'a> {
        let pins = || self.pin.iter().chain(&self.outer_pins);
        let allows = |tier| pins().all(|pin| balancer.tier_of(pin).is_none_or(|own| own == tier));
        Constraints {
            route: self.route,
            tried: &self.tried,
            tiers: [Tier::Primary, Tier::Fallback].map(allows),
            waits: holds.waits(),
            now,
        }
    }
}

impl Installed {
    pub(crate) fn stages() -> Self {
        Self(Some(&STAGES))
    }

    pub(crate) fn or(self, other: Self) -> Self {
        Self(self.0.or(other.0))
    }
}

impl fmt::Debug for Installed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

/// If the budget could not pay for its retry, a failure would lose even a repeatable call.
fn at_risk<'a>(
    mut candidate: Candidate<'a>,
    balancer: &Balancer,
    limits: &Limits,
    scope: &Scope,
    now: Instant,
) -> Candidate<'a> {
    if let Some(at_risk) = balancer.attempts_at_risk() {
        let balance = limits.balance(scope, now);
        candidate.is_repeatable &= balance.is_none_or(|balance| balance > at_risk as u64);
    }
    candidate
}

/// Makes the `key` of a call's `route`, unless it is known.
fn route_key(
    key: &mut Key,
    limits: &Limits,
    scope: &Scope,
    call: &dyn CallInfo,
    now: Instant,
) -> Key {
    if let Some((method, path)) = (*key == Key::default())
        .then(|| call.name().route)
        .flatten()
    {
        *key = limits.route_keys.of(scope.origin, method, path, now);
    }
    *key
}

/// The scheme and the authority, without user info. It is `/` if the URI names no origin.
fn origin_of(uri: UriText<'_>) -> Uri {
    let origin = Uri::builder().scheme(uri.scheme).authority(uri.authority());
    origin.path_and_query("/").build().unwrap_or_default()
}

//! The stages that an attempt passes on its way out: the endpoints, the pacing and the circuit.
//!
//! [`Admitter::admit`] has them in order. Where several locks are held, their order is the endpoints,
//! the paced gates, the circuits.

use std::task::{Context, Poll};
use std::time::Duration;

use http::{HeaderMap, Uri};
use smallvec::SmallVec;

use super::balance::balancer::Balancer;
use super::balance::choice::choose_for_circuit;
use super::balance::discovery::FirstAnswer;
use super::balance::endpoint::EndpointLease;
use super::balance::placement::CHECKED;
use super::balance::rank::{Constraints, Rank};
use super::balance::traffic::TRIED_FOR_ALL;
use super::balance::trailing::Awaited;
use super::breaker::circuit::CircuitParams;
use super::breaker::circuits::{CircuitHandle, CircuitPermit, Extent};
use super::gate::{Answer, Waiter};
use super::health::check::Target;
use super::pacing::{FirstTurn, Later, Paced, Pacing, PacingPermit};
use super::stages::{
    Admission, Caller, Entry, FirstStage, Forecast, OutageWait, StageParams, StageState, Stages,
};
use super::tiers::{TierChoice, Tiers};
use super::{
    Candidate, Cause, Endpoints, Feedback, Key, Limits, OpenResponse, Pause, Placement, Refusals,
    Timing, TrailingVerdict, Verdict,
};
use crate::classify::{Quotas, quotas};
use crate::rt::{Instant, after, wall_clock};
#[cfg(feature = "metrics-0_25")]
use crate::types::QuotaSnapshot;
use crate::types::{Outcome, StateChange, Tier, UriText};

/// A call waits this long for the first addresses of its endpoints, unless it waits for readiness.
const LONGEST_FIRST_LOOKUP: Duration = Duration::from_secs(45);

/// One call's state in each stage.
struct Admitter {
    state: StageState,
    endpoints: Option<Endpoints>,
    /// The default until it is needed. Endpoints and circuits need it from the start.
    route: Key,
    circuit: Option<CircuitHandle>,
    paced: Option<Box<Paced>>,
    /// Its place among the calls that wait for the first addresses of the endpoints, and until when.
    unresolved: Option<Box<(Waiter<FirstAnswer>, Instant)>>,
    /// How many reloads of its layer it has caught up with.
    reloads: u32,
    was_turned_down: bool,
    refusals: Refusals,
    permits: SmallVec<[Permit; 1]>,
}

/// What a running attempt holds. Dropping it frees its endpoint, and lets the next probe start.
struct Permit {
    id: u32,
    lease: Option<EndpointLease>,
    /// Boxed, since it is rare, and every call that waits has room for a permit.
    pass: Option<Box<CircuitPermit>>,
    paced: PacingPermit,
}

impl Permit {
    fn tier(&self) -> Tier {
        self.lease
            .as_ref()
            .map_or(Tier::Primary, |it| it.endpoint.tier)
    }
}

/// What the setters install.
pub(crate) static STAGES: Entry = Entry {
    stages: |call, params| Some(admitter(call, params)?),
    first_stage,
};

fn first_stage(call: &Caller<'_>, outage_wait: OutageWait) -> Option<Box<dyn FirstStage>> {
    let limits = call.limits;
    let has_others = wants_circuits(limits, outage_wait)
        || call.info.scope().is_balanced
        || limits.pauses.is_some();
    let pacing = limits.pacing.as_ref().filter(|_| !has_others)?;
    Some(Box::new(FirstTurn::new(pacing, call.info, call.now)?))
}

fn wants_circuits(limits: &Limits, outage_wait: OutageWait) -> bool {
    limits.breaker.is_some() || matches!(outage_wait, OutageWait::ReadyBy(_))
}

fn admitter(call: &Caller<'_>, params: StageParams) -> Option<Box<Admitter>> {
    let (limits, scope) = (call.limits, call.info.scope());
    let (outage_wait, timing) = (params.outage_wait, params.timing);
    // An open circuit waits for the health check, so it must not hold the calls of that.
    let has_circuits = wants_circuits(limits, outage_wait) && CHECKED.try_with(|_| ()).is_err();
    if !has_circuits && !scope.is_balanced && timing.is_none() {
        return None;
    }
    let circuits = has_circuits.then(|| limits.holder().circuits_of(call.info, call.now));
    let paced = |(pacing, timing)| Box::new(Paced::new(pacing, timing, call.info, call.now));
    let paced = limits.pacing.as_ref().zip(timing).map(paced);
    let mut route = Key::default();
    if has_circuits || scope.is_balanced {
        route_key(&mut route, call);
    }
    let longest_wait = limits.pacing.as_ref().map(Pacing::longest_wait);
    let endpoints = limits.endpoints.as_ref().filter(|_| scope.is_balanced);
    Some(Box::new(Admitter {
        state: StageState {
            outage_wait,
            paced_until: longest_wait.map(|wait| after(call.now, wait)),
            ..StageState::default()
        },
        endpoints: endpoints.cloned(),
        route,
        circuit: circuits.flatten().map(CircuitHandle::new),
        paced,
        unresolved: None,
        reloads: limits.check.version.reloads,
        was_turned_down: false,
        refusals: Refusals::Unknown,
        permits: SmallVec::new(),
    }))
}

impl FirstStage for FirstTurn {
    fn admit(&mut self, call: &Caller<'_>) -> bool {
        let limits = call.limits;
        let is_current = !limits.layer.reloads.has_news(limits.check.version.reloads);
        (limits.pacing.as_ref()).is_some_and(|pacing| is_current && self.start(pacing, call.now))
    }

    fn succeed(
        &mut self,
        headers: &HeaderMap,
        started: Instant,
        timing: Timing,
        call: &Caller<'_>,
    ) -> bool {
        let reply = Feedback {
            quotas: quotas(headers, wall_clock).map(Box::new),
            ..Feedback::new(Cause::Success, started, call.now)
        };
        let route = || route_key(&mut Key::default(), call);
        (call.limits.pacing.as_ref())
            .is_some_and(|it| self.record(it, &reply, timing.timeout, route))
    }

    fn grow(&mut self, call: &Caller<'_>, params: StageParams) -> Option<Box<dyn Stages>> {
        let mut admitter = admitter(call, params)?;
        let running = admitter.paced.as_mut().and_then(|it| it.take_over(self));
        admitter.permits.extend(running.map(|paced| Permit {
            id: 0,
            lease: None,
            pass: None,
            paced,
        }));
        Some(admitter)
    }
}

impl Stages for Admitter {
    /// An attempt passes these stages, and waits at the first that holds it:
    ///
    /// 1. A wait that a server has asked for. It comes first, so that not even a probe is early.
    /// 2. The first addresses of the endpoints.
    /// 3. The pacing of its tier, then the circuit, then the inner service's readiness.
    /// 4. The endpoint. It is chosen last, so that the choice is fresh and a waiting call holds none.
    fn admit(&mut self, candidate: Candidate<'_>, call: &mut Caller<'_>) -> Admission {
        self.follow_reload(call);
        if self.paced.as_ref().is_some_and(|it| it.is_too_costly()) {
            self.leave_queue();
            return Admission::TooCostly;
        }
        let endpoints = self.endpoints.clone();
        let mut balancer = endpoints.as_ref().map(Endpoints::lock_for_call);
        let params = self.params(call, balancer.as_deref());
        let mut pass = || {
            self.await_pause(balancer.as_deref(), candidate, call)?;
            self.await_addresses(balancer.as_deref(), candidate, call.now)?;
            let choice = self.choose_tier(balancer.as_deref(), Some(&candidate), call);
            if let Some(paced) = &mut self.paced {
                let route = &mut || route_key(&mut self.route, call);
                paced.choose_gate(choice.tier, route, call.info, call.now);
            }
            let mut permit = self.pass_gates(choice, &params, candidate, call)?;
            // If it fails, the next trial must be another call's.
            if let Some(paced) = self.paced.as_mut().filter(|_| choice.is_trial) {
                paced.go_to_back();
            }
            let place = |set| self.place(set, choice, &mut permit, candidate, call);
            let placement = balancer.as_deref_mut().map(place).transpose()?;
            let tier = permit.tier();
            if let Some(paced) = self.paced.as_mut().filter(|_| tier != choice.tier) {
                let route = &mut || route_key(&mut self.route, call);
                paced.move_attempt(&mut permit.paced, tier, route, call.info, call.now);
            }
            self.permits.push(permit);
            Ok(Admission::Go(placement))
        };
        let admission = pass().unwrap_or_else(|waiting| waiting);
        self.run_checks(balancer.as_deref_mut(), &params, call);
        admission
    }

    fn poll_turn(&mut self, limits: &Limits, cx: &mut Context<'_>) -> Poll<()> {
        let waiter = self.circuit.as_mut().map(|it| &mut it.waiter);
        let held = waiter.filter(|it| it.has_place());
        let offer = match (&mut self.unresolved, held, &mut self.paced) {
            (Some(waiting), ..) => waiting.0.poll_offer(cx),
            (_, Some(waiter), _) => waiter.poll_offer(cx),
            (.., Some(paced)) => paced.poll_offer(cx),
            _ => Poll::Ready(()),
        };
        // A reload wakes only those that are in the queue already, so this is asked afterwards.
        match limits.layer.reloads.has_news(self.reloads) {
            true => Poll::Ready(()),
            false => offer,
        }
    }

    fn leave_queue(&mut self) {
        self.unresolved = None;
        self.circuit.iter_mut().for_each(|it| it.waiter.leave());
        self.paced.iter_mut().for_each(|paced| paced.leave());
    }

    fn skip_pacing(&mut self) {
        (self.paced, self.state.paced_until) = (None, None);
    }

    fn record_wait(
        &mut self,
        id: u32,
        pause: Pause,
        is_unavailable: bool,
        call: &mut Caller<'_>,
    ) -> Option<Tier> {
        self.follow_reload(call);
        let permit = self.permits.iter().find(|it| it.id == id);
        let lease = permit.and_then(|it| it.lease.as_ref());
        let Some((lease, set)) = lease.zip(self.endpoints.as_ref()) else {
            return Some(Tier::Primary);
        };
        call.waits.hold_origin(lease.endpoint.key, pause, call.now);
        let balancer = set.lock();
        if is_unavailable
            && balancer
                .status
                .share_wait(lease.endpoint.key, self.route, pause)
        {
            return None;
        }
        // A reload may have moved the endpoint while the attempt ran.
        let current = balancer.tier_of(&lease.pin(call.info.scope().origin));
        current.or(Some(lease.endpoint.tier))
    }

    fn read_quotas(&self, headers: &HeaderMap) -> Option<Box<Quotas>> {
        self.paced.as_ref()?;
        quotas(headers, wall_clock).map(Box::new)
    }

    fn record(
        &mut self,
        id: u32,
        result: &Feedback,
        trailers: Option<&TrailingVerdict>,
        call: &mut Caller<'_>,
    ) {
        let Some(index) = self.permits.iter().position(|it| it.id == id) else {
            return;
        };
        self.record_pacing(index, result, call);
        let leased = (self.endpoints.as_ref()).zip(self.permits[index].lease.as_ref());
        if let Some((set, lease)) = leased.filter(|_| result.is_misdirected) {
            // A quota is mostly the whole tier's, so the other is the better hope.
            let leaves_tier = result.cause.is_rate_limit() && set.lock().has_both_tiers();
            (call.waits).bar(
                lease.endpoint.key,
                leaves_tier.then_some(lease.endpoint.tier),
            );
        }
        if result.verdict() == Verdict::Unknown {
            if let Some((set, lease)) = leased.filter(|_| result.cause == Cause::Cancelled) {
                set.lock().status.record_given_up(&lease.endpoint, result);
            }
            return;
        }
        if self.circuit.is_none() && self.endpoints.is_none() {
            return;
        }
        self.follow_reload(call);
        let (permit, mut balancer) = (
            &self.permits[index],
            self.endpoints.as_ref().map(Endpoints::lock),
        );
        let extent = balancer
            .as_mut()
            .and_then(|set| self.record_endpoint(set, permit, result, trailers));
        self.was_turned_down |= result.is_turned_down();
        let params = self.params(call, balancer.as_deref());
        let is_probe = permit.pass.as_deref().is_some_and(CircuitPermit::is_probe);
        if let Some(set) = balancer
            .as_mut()
            .filter(|_| is_probe && result.verdict() == Verdict::Up)
        {
            set.status.traffic.end_probes(permit.tier());
        }
        // A server that is full is not down, and pacing holds its calls.
        let extent = match result.cause == Cause::Shed && self.is_overloaded() && !is_probe {
            true => Extent::default(),
            false => extent.unwrap_or(Extent::ALL),
        };
        if let Some(circuit) = &mut self.circuit {
            let attempt = (self.route, permit.pass.as_deref());
            circuit.record(attempt, &params, result, extent, call.info);
        }
        // Where turns are rarer than probes, pacing's order decides who probes. It must not be the same call each time.
        if is_probe && result.verdict() == Verdict::Unavailable {
            self.paced.iter_mut().for_each(|it| it.go_to_back());
        }
        self.run_checks(balancer.as_deref_mut(), &params, call);
    }

    fn release(&mut self, id: u32, keep: &mut dyn FnMut(&mut dyn FnMut() -> OpenResponse)) {
        if let Some(Permit { lease, paced, .. }) = self.permits.iter_mut().find(|it| it.id == id)
            && (lease.is_some() || paced.slot.is_some())
        {
            let stream = || lease.as_ref().map(EndpointLease::open_stream);
            keep(&mut || OpenResponse::new(paced.slot.take(), stream()));
        }
        self.permits.retain(|it| it.id != id);
    }

    fn refund(&mut self, id: u32, started: Instant) {
        if let Some(permit) = self.permits.iter_mut().find(|it| it.id == id) {
            permit.paced.refund(started);
            if let Some((set, lease)) = self.endpoints.as_ref().zip(permit.lease.as_ref()) {
                set.lock().status.refund(lease, started);
            }
        }
    }

    fn renew(&mut self, id: u32, call: &mut Caller<'_>) -> bool {
        let permit = self.permits.iter_mut().find(|it| it.id == id);
        let Some((permit, paced)) = permit.zip(self.paced.as_mut()) else {
            return true;
        };
        paced.choose_gate(
            permit.tier(),
            &mut || route_key(&mut self.route, call),
            call.info,
            call.now,
        );
        paced.renew(&mut permit.paced, call.now)
    }

    fn forecast(&mut self, call: &mut Caller<'_>) -> Forecast {
        self.follow_reload(call);
        let balancer = self.endpoints.as_ref().map(Endpoints::lock);
        let balancer = balancer.as_deref();
        let params = self.params(call, balancer);
        let outage =
            (self.circuit.as_ref()).and_then(|it| it.forecast(self.route, &params, call.now));
        let avoided = self.choose_tier(balancer, None, call).avoided;
        let set = balancer.map(|it| (it, self.constraints(it, call)));
        let best = set.and_then(|(it, call)| it.status.best(&call.without(avoided)));
        let untried = best.filter(|rank| !rank.is_tried);
        let is_primary = untried.is_some_and(|it| it.tier() == Tier::Primary);
        let is_common =
            |set: &Balancer| set.status.seems_down(self.state.tried.len()) || self.is_overloaded();
        Forecast {
            pause: self.pause(balancer, call),
            has_untried_endpoint: untried.is_some(),
            has_rested_endpoint: untried.is_some_and(Rank::is_well),
            may_share_outage: is_primary && balancer.is_some_and(is_common),
            is_barred_everywhere: set
                .is_some_and(|(it, call)| it.status.is_barred_everywhere(&call)),
            rejection: outage.flatten(),
            is_held: outage.is_some(),
            paced_until: self.state.paced_until,
        }
    }

    fn take_changes(&self) -> Vec<StateChange> {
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

    #[cfg(feature = "metrics-0_25")]
    fn quotas(&self, now: Instant) -> Vec<QuotaSnapshot> {
        self.paced.iter().flat_map(|it| it.snapshots(now)).collect()
    }

    fn refusals(&self) -> Refusals {
        self.refusals
    }

    fn state(&self) -> &StageState {
        &self.state
    }

    fn state_mut(&mut self) -> &mut StageState {
        &mut self.state
    }
}

/// A stage gives `Err` with what the call waits for.
impl Admitter {
    /// Holds the call while a server's wait runs. If it has the time, it also waits for an endpoint
    /// that is well, rather than use up its attempts on those that are down.
    fn await_pause(
        &mut self,
        balancer: Option<&Balancer>,
        candidate: Candidate<'_>,
        call: &mut Caller<'_>,
    ) -> Result<(), Admission> {
        if let Some(set) = balancer.filter(|_| !call.waits.is_empty()) {
            let pause = self.tiers(set, call).pause_for_well(&candidate);
            call.waits.hold_all(pause, call.now);
        }
        let pause = self.pause(balancer, call).inspect(|_| self.leave_queue());
        pause.map_or(Ok(()), |_| Err(Admission::Paused))
    }

    /// Holds the call while the endpoints follow a name that has no address.
    fn await_addresses(
        &mut self,
        balancer: Option<&Balancer>,
        candidate: Candidate<'_>,
        now: Instant,
    ) -> Result<(), Admission> {
        let (waiter, set) = (
            self.unresolved.take(),
            balancer.filter(|it| it.awaits_addresses()),
        );
        let Some(gate) = set.and_then(|it| Some(&it.discovery.as_ref()?.first_answer)) else {
            return Ok(());
        };
        let (usual, suspended) = (after(now, LONGEST_FIRST_LOOKUP), self.state.ready_by(now));
        let until = candidate.leave_by(suspended.unwrap_or(now).max(usual), now);
        let fresh = || Box::new((Waiter::new(gate.clone()), until));
        let (waiter, until) = &mut **self.unresolved.insert(waiter.unwrap_or_else(fresh));
        waiter.move_to(gate);
        Err(match waiter.admit(until, now) {
            Answer::Wait(until) => Admission::Queued { until, suspended },
            _ => Admission::Unresolved,
        })
    }

    /// The fallback is the best hope for a last attempt, if the earlier ones have all failed in a large primary tier.
    /// Otherwise only pacing has a say, and the tier follows from the choice of the endpoint.
    fn choose_tier(
        &self,
        balancer: Option<&Balancer>,
        candidate: Option<&Candidate<'_>>,
        call: &Caller<'_>,
    ) -> TierChoice {
        // With pacing or a wait for readiness, no count says which attempt is the last.
        let is_open_ended = || self.paced.is_some() || self.state.ready_by(call.now).is_some();
        let is_last_hope = self.state.tried.len() >= TRIED_FOR_ALL
            && candidate.is_some_and(|it| it.is_last || is_open_ended());
        match balancer
            .filter(|set| (is_last_hope || self.paced.is_some()) && set.status.has_fallback())
        {
            Some(set) => self.tiers(set, call).choose(candidate, is_last_hope),
            None => TierChoice::new(Tier::Primary, Tier::Primary),
        }
    }

    fn tiers<'a>(&'a self, set: &'a Balancer, call: &'a Caller<'_>) -> Tiers<'a> {
        Tiers {
            set: &set.status,
            constraints: self.constraints(set, call),
            paced: self.paced.as_deref(),
            state: &self.state,
            call,
        }
    }

    /// The pacing asks the circuit before it counts the attempt, so that no turn is spent on an
    /// attempt that is then held. A call has a place in only one of their queues.
    fn pass_gates(
        &mut self,
        choice: TierChoice,
        params: &CircuitParams,
        candidate: Candidate<'_>,
        call: &mut Caller<'_>,
    ) -> Result<Permit, Admission> {
        let (mut by_circuit, known_route, now) = (Answer::WhenReady, self.route, call.now);
        let leave_by = candidate.wait_until.and(self.state.paced_until);
        let is_held = self.circuit.iter().any(|it| it.waiter.has_place());
        let later = if is_held {
            Later::Place
        } else {
            Later::Nothing
        };
        let mut may_go_on = || {
            by_circuit = match &mut self.circuit {
                Some(circuit) => circuit.admit(known_route, params, candidate, now),
                None => Answer::Go(None),
            };
            candidate.is_ready && matches!(by_circuit, Answer::Go(_))
        };
        let by_pacing = match &mut self.paced {
            Some(paced) => {
                let answer =
                    paced.admit(leave_by, choice.other_back_by, later, &mut may_go_on, now);
                let route = &mut || route_key(&mut self.route, call);
                let is_held = matches!(answer, Answer::Wait(_) | Answer::Reject(_));
                match is_held && paced.set_apart(choice.tier, route, call.info, now) {
                    true => paced.admit(leave_by, choice.other_back_by, later, &mut may_go_on, now),
                    false => answer,
                }
            }
            None if may_go_on() => Answer::Go(PacingPermit::default()),
            None => Answer::WhenReady,
        };
        let mut reject = |length, admission| {
            call.waits.set_last(Pause { since: now, length });
            admission
        };
        Err(match (by_pacing, by_circuit) {
            (Answer::Go(paced), Answer::Go(pass)) => {
                if pass.as_ref().is_some_and(CircuitPermit::is_overdue) {
                    self.paced.iter().for_each(|it| it.expect_queue(now));
                }
                let (id, lease) = (candidate.id, None);
                return Ok(Permit {
                    id,
                    lease,
                    pass: pass.map(Box::new),
                    paced,
                });
            }
            (Answer::Reject(wait), _) => reject(wait, Admission::Deferred),
            (_, Answer::Reject(wait)) => reject(wait, Admission::Stop(Outcome::CircuitOpen)),
            // As when the inner service has no room, the call then drops the attempt that hangs.
            (Answer::Wait(_), _) if self.must_make_room(candidate, now) => Admission::WhenReady,
            (Answer::Wait(until), _) => {
                self.circuit.iter_mut().for_each(CircuitHandle::step_aside);
                let suspended = Some(until);
                Admission::Queued { until, suspended }
            }
            (_, Answer::Wait(until)) => {
                self.paced.iter_mut().for_each(|paced| paced.leave());
                let suspended = self.state.ready_by(now);
                Admission::Queued { until, suspended }
            }
            _ => Admission::WhenReady,
        })
    }

    fn must_make_room(&self, candidate: Candidate<'_>, now: Instant) -> bool {
        let hanging = self.paced.as_ref().zip(candidate.hangs_since);
        hanging.is_some_and(|(paced, since)| paced.must_make_room(since, now))
    }

    /// Chooses the endpoint of an attempt that has this `permit`, outside any tier that its `choice` avoids.
    fn place(
        &mut self,
        balancer: &mut Balancer,
        choice: TierChoice,
        permit: &mut Permit,
        mut candidate: Candidate<'_>,
        call: &Caller<'_>,
    ) -> Result<Placement, Admission> {
        // If the budget could not pay for its retry, a failure would lose even a repeatable call.
        if let Some(at_risk) = balancer.status.attempts_at_risk() {
            let balance = call.limits.balance(call.info.scope(), call.now);
            candidate.is_repeatable &= balance.is_none_or(|balance| balance > at_risk as u64);
        }
        let mut constraints = self.constraints(balancer, call).without(choice.avoided);
        if permit.paced.is_probe() {
            // All calls wait for the answer to a probe of the quota, so it is no probe of an endpoint too.
            candidate.is_repeatable = false;
            constraints.tiers[choice.tier.other() as usize] = false;
        }
        let has_check = call.limits.check.is_set();
        let lease = match permit.pass.as_deref().is_some_and(CircuitPermit::is_probe) {
            true => choose_for_circuit(&mut balancer.status, &constraints, has_check),
            false => balancer.choose(&constraints, &candidate, has_check, call.info.draw()),
        };
        let stop = || match balancer.status.is_barred_everywhere(&constraints) {
            true => Admission::Stop(Outcome::PermanentFailure),
            // The write may have been applied in a tier that has no endpoints now, or in both tiers.
            false => Admission::Stop(Outcome::NotIdempotent),
        };
        let lease = permit.lease.insert(lease.ok_or_else(stop)?);
        if let Err(position) = self.state.tried.binary_search(&lease.endpoint.key) {
            self.state.tried.insert(position, lease.endpoint.key);
        }
        self.state.pin = candidate
            .is_write
            .then(|| lease.pin(call.info.scope().origin));
        Ok(Placement::new(lease.endpoint.clone()))
    }

    /// Records what the attempt with the permit at this `index` has shown of its quota and the server's load.
    fn record_pacing(&mut self, index: usize, result: &Feedback, call: &Caller<'_>) {
        let (Some(paced), permit) = (&mut self.paced, &mut self.permits[index]) else {
            return;
        };
        let leased = self.endpoints.as_ref().zip(permit.lease.as_ref());
        // A call's further refusals count in any case, since they may show that the fault is its own.
        let is_first_refusal = result.is_refusal() && !self.was_turned_down;
        let is_broken = (result.cause == Cause::Shed || is_first_refusal)
            && leased.is_some_and(|(set, it)| {
                set.lock().status.is_own_fault(&it.endpoint, result.cause)
            });
        let void = is_broken.then(|| Feedback::new(Cause::Unknown, result.started, result.ended));
        let (reply, tier) = (void.as_ref().unwrap_or(result), permit.tier());
        let route = &mut || route_key(&mut self.route, call);
        self.refusals = paced.record(&mut permit.paced, reply, tier, route, call.info);
        paced.is_overloaded &= !is_broken;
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
        let (verdict, trailers) = (
            result.verdict(),
            trailers.filter(|_| result.cause == Cause::Success),
        );
        if result.is_timeout() {
            balancer.status.record_given_up(endpoint, result);
        }
        // If all are overloaded, ejecting one would only overload the others more.
        let is_overload = verdict == Verdict::Unavailable && self.is_overloaded();
        if !is_overload && (trailers.is_none() || balancer.status.trusts_head(endpoint)) {
            balancer.record(endpoint, route, result, false);
        }
        // A fallback gets the calls that others have turned down, and those may have a fault of their own.
        let is_expected =
            self.was_turned_down && result.is_turned_down() && endpoint.tier == Tier::Fallback;
        if verdict == Verdict::Up && !is_expected {
            balancer.status.record_latency(endpoint, result);
        }
        if let Some((trailers, set)) = trailers.zip(self.endpoints.as_ref()) {
            trailers.expect(Awaited {
                set: set.clone(),
                endpoint: endpoint.clone(),
                route,
                started: result.started,
            });
        }
        let circuit = self.circuit.as_ref().filter(|_| verdict.is_outage())?;
        Some(balancer.extent(route, &circuit.circuits, result.ended))
    }

    fn is_overloaded(&self) -> bool {
        self.paced.iter().any(|it| it.is_overloaded)
    }

    /// Starts the health check for whatever is down and has none running.
    fn run_checks(
        &self,
        balancer: Option<&mut Balancer>,
        params: &CircuitParams,
        call: &Caller<'_>,
    ) {
        let (check, mut set) = (&call.limits.check, balancer.zip(self.endpoints.as_ref()));
        if let Some((balancer, set)) = &mut set {
            balancer.run_checks(check, || set.downgrade(), call.now);
        }
        let targets = || match set {
            Some((balancer, set)) => Balancer::targets(set.downgrade(), balancer.endpoints()),
            None => vec![Target {
                origin: origin_of(call.info.uri()),
                endpoint: None,
                on_pass: Vec::new(),
            }],
        };
        if let Some(circuit) = self.circuit.as_ref().filter(|_| check.is_set()) {
            circuit.start_check(self.route, params, check, targets, call.now);
        }
    }

    fn params(&self, call: &Caller<'_>, balancer: Option<&Balancer>) -> CircuitParams {
        let (limits, now) = (call.limits, call.now);
        let mut params = CircuitParams {
            config: *limits.holder().config(),
            groups: 1,
            has_check: limits.check.is_set(),
            has_breaker: limits.breaker.is_some(),
            waits_for_ready: self.state.ready_by(now).is_some(),
            is_paced: self.paced.is_some(),
            patient_until: match self.state.outage_wait {
                OutageWait::Usual => None,
                OutageWait::HeldUntil(end) | OutageWait::ReadyBy(end) => Some(end),
            },
        };
        balancer.inspect(|set| set.adapt(&mut params));
        params
    }

    /// Catches up with a reload, whose pacing and list of endpoints apply to calls in progress too.
    fn follow_reload(&mut self, call: &mut Caller<'_>) {
        let Some(latest) = call.limits.layer.reloads.take_news(&mut self.reloads) else {
            return;
        };
        let own = self.endpoints.as_ref();
        if let Some(newer) = own.and_then(|own| latest.successor_of(own)) {
            self.endpoints = Some(newer);
            // Its tiers may have other members.
            call.waits.hold_all(call.waits.longest(call.now), call.now);
        }
        match (&mut self.paced, latest.pacing) {
            (Some(paced), Some(pacing)) => paced.follow(pacing, call.info, call.now),
            _ => self.skip_pacing(),
        }
    }

    /// The wait until the only origin, or any of the endpoints of a `balancer`, may be asked.
    fn pause(&self, balancer: Option<&Balancer>, call: &Caller<'_>) -> Option<Pause> {
        match balancer {
            Some(balancer) => balancer.status.pause(&self.constraints(balancer, call)),
            None => call
                .waits
                .of(Tier::Primary, call.info.scope().origin, call.now),
        }
    }

    fn constraints<'a>(&'a self, balancer: &Balancer, call: &'a Caller<'_>) -> Constraints<'a> {
        let mut tiers = [true; 2];
        for pin in self.state.pin.iter().chain(&self.state.outer_pins) {
            if let Some(tier) = balancer.tier_of(pin) {
                tiers[tier.other() as usize] = false;
            }
        }
        Constraints {
            route: self.route,
            tried: &self.state.tried,
            is_copy: !self.permits.is_empty(),
            tiers,
            waits: call.waits,
            shares_waits: balancer.status.shares_waits(self.route, call.now),
            now: call.now,
        }
    }
}

/// Makes the `key` of a call's route, unless it is known.
fn route_key(key: &mut Key, call: &Caller<'_>) -> Key {
    if *key == Key::default()
        && let Some(method) = call.info.method()
    {
        let (origin, path) = (call.info.scope().origin, call.info.uri().path());
        *key = (call.limits.shared.route_keys).of(origin, method, path, call.now);
    }
    *key
}

/// The scheme and the authority, without user info. It is `/` if the URI names no origin.
fn origin_of(uri: UriText<'_>) -> Uri {
    let origin = Uri::builder().scheme(uri.scheme).authority(uri.authority());
    origin.path_and_query("/").build().unwrap_or_default()
}

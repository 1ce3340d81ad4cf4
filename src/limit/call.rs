//! One call's dealings with the state that calls share.

use std::task::{Context, Poll};
use std::time::Duration;

use http::Uri;
use smallvec::SmallVec;

use super::admission::{Admission, Candidate, Outlook, Patience, Permit};
use super::balancer::Balancer;
use super::changes::{Changes, Named};
use super::check::Passed;
use super::choice::Constraints;
use super::circuit::Terms;
use super::circuits::{Extent, Pass, Visitor};
use super::discovery::FirstAnswer;
use super::gate::{Answer, Seat};
use super::pacing::{self, Paced};
use super::trailing::Awaited;
use super::{
    Endpoints, Feedback, Key, Limits, Pause, Reply, Scope, Timing, TrailingVerdict, Verdict, Waits,
};
use crate::sync::lock;
use crate::time::{Instant, after};
use crate::types::{Outcome, StateChange, Tier, TierPin, UriText};

/// A call waits this long for the first addresses of its endpoints, unless it waits for readiness.
const LONGEST_FIRST_LOOKUP: Duration = Duration::from_secs(45);

/// Says whether an attempt of one call may go, where and when, and learns how it ended.
///
/// A call without endpoints has one tier.
/// Where several locks are held, the order is the endpoints, the paced gates, the circuits.
pub(crate) struct CallLimits {
    scope: Scope,
    endpoints: Option<Endpoints>,
    /// The default until it is needed. Endpoints and circuits need it from the start.
    route: Key,
    circuit: Option<Visitor>,
    paced: Option<Box<Paced>>,
    /// Its place among the calls that wait for the first addresses of the endpoints, and until when.
    unresolved: Option<Box<(Seat<FirstAnswer>, Instant)>>,
    patience: Patience,
    /// The endpoints of this round, sorted, and at most one for each attempt.
    tried: SmallVec<[Key; 2]>,
    /// Where a write of this call may have been applied.
    pin: Option<TierPin>,
    /// The same for earlier attempts of the calls around it.
    outer_pins: Box<[TierPin]>,
    /// Its own copy of each wait that applies to it, so that no reload or eviction makes it early.
    waits: Option<Box<Waits>>,
}

impl CallLimits {
    pub(crate) fn new(
        limits: &Limits,
        scope: Scope,
        patience: Patience,
        timing: impl FnOnce() -> Timing,
        call: &dyn Named,
        now: Instant,
    ) -> Self {
        let has_circuits = limits.breaker.is_some() || matches!(patience, Patience::ReadyBy(_));
        let circuits = has_circuits.then(|| limits.holder().circuits_of(scope.origin, call, now));
        let mut key = Key::default();
        if has_circuits || scope.is_balanced {
            route_key(&mut key, limits, &scope, call, now);
        }
        let paced = |pacing| Box::new(Paced::new(pacing, &scope, timing(), call, now));
        Self {
            scope,
            endpoints: limits
                .endpoints
                .as_ref()
                .filter(|_| scope.is_balanced)
                .cloned(),
            route: key,
            unresolved: None,
            paced: limits.pacing.as_ref().map(paced),
            circuit: circuits.flatten().map(Visitor::new),
            patience,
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
        candidate: Candidate<'_>,
        call: &dyn Named,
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
        if let Some(admission) = self.await_addresses(balancer.as_deref(), candidate, now) {
            return admission;
        }
        let terms = self.terms(limits, balancer.as_deref());
        let mut permit = match self.pass_gates(limits, &terms, candidate, call, now) {
            Ok(permit) => permit,
            Err(admission) => return admission,
        };

        let Some(balancer) = &mut balancer else {
            return Admission::Go(permit);
        };
        // If the budget could not pay for its retry, a failure would lose even a repeatable call.
        let mut candidate = candidate;
        if let Some(at_risk) = balancer.attempts_at_risk() {
            let balance = limits.balance(&self.scope, now);
            candidate.is_repeatable &= balance.is_none_or(|balance| balance > at_risk as u64);
        }
        let constraints = self.constraints(balancer, now);
        permit.lease = match permit.pass.as_ref().is_some_and(Pass::is_probe) {
            true => balancer.choose_probe(&constraints),
            false => balancer.choose(&constraints, &candidate, terms.has_check, draw()),
        };
        match permit.lease {
            Some(_) => Admission::Go(permit),
            // The write may have been applied in a tier that has no endpoints now, or in both tiers.
            None => Admission::Stop(Outcome::NotIdempotent),
        }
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
        let (ready_by, seat) = (self.ready_by(now), self.unresolved.take());
        let gate = &discovery?.first_answer;
        let usual = after(now, LONGEST_FIRST_LOOKUP);
        let until = candidate.leave_by(ready_by.unwrap_or(now).max(usual), now);
        let fresh = || Box::new((Seat::new(gate.clone()), until));
        let (seat, until) = &mut **self.unresolved.insert(seat.unwrap_or_else(fresh));
        seat.move_to(gate);
        Some(match seat.admit(until, now) {
            Answer::Wait(until) => Admission::Queued(until, ready_by),
            _ => Admission::Unresolved,
        })
    }

    /// Asks the pacing, which asks the circuit before it gives up a turn. A call waits at one of them.
    fn pass_gates(
        &mut self,
        limits: &Limits,
        terms: &Terms,
        candidate: Candidate<'_>,
        call: &dyn Named,
        now: Instant,
    ) -> Result<Permit, Admission> {
        let (mut by_circuit, known_route) = (Answer::WhenReady, self.route);
        let may_queue = candidate.wait_until.is_some();
        let is_held = (self.circuit.as_mut()).is_some_and(|it| it.seat().has_place());
        let mut may_go_on = || {
            by_circuit = match &mut self.circuit {
                Some(circuit) => circuit.admit(known_route, terms, candidate, now),
                None => Answer::Go(None),
            };
            candidate.is_ready && matches!(by_circuit, Answer::Go(_))
        };
        let route = || route_key(&mut self.route, limits, &self.scope, call, now);
        let by_pacing = match self.paced.as_mut().zip(limits.pacing.as_ref()) {
            Some((paced, pacing)) => paced.admit(
                may_queue,
                is_held,
                (pacing, route, call),
                &mut may_go_on,
                now,
            ),
            None if may_go_on() => Answer::Go(pacing::Pass::default()),
            None => Answer::WhenReady,
        };
        let mut reject = |length, admission| {
            self.waits.get_or_insert_default().last = Some(Pause { since: now, length });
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
                self.circuit.iter_mut().for_each(|it| it.seat().leave());
                Admission::Queued(until, Some(until))
            }
            (_, Answer::Wait(until)) => {
                self.paced.iter_mut().for_each(|paced| paced.leave());
                Admission::Queued(until, self.ready_by(now))
            }
            _ => Admission::WhenReady,
        })
    }

    /// Waits for the turn, after [`Admission::Queued`].
    pub(crate) fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(waiting) = &mut self.unresolved {
            return waiting.0.poll_offer(cx);
        }
        let seat = self.circuit.as_mut().map(Visitor::seat);
        match (seat.filter(|seat| seat.has_place()), &mut self.paced) {
            (Some(seat), _) => seat.poll_offer(cx),
            (None, Some(paced)) => paced.poll_offer(cx),
            (None, None) => Poll::Ready(()),
        }
    }

    pub(crate) fn leave_queue(&mut self) {
        self.unresolved = None;
        self.circuit.iter_mut().for_each(|it| it.seat().leave());
        self.paced.iter_mut().for_each(|paced| paced.leave());
    }

    /// Lets the call pass the pacing, because it is made inside an attempt that has passed the same.
    /// It could otherwise wait for the place of that very attempt.
    pub(crate) fn skip_pacing(&mut self) {
        self.paced = None;
    }

    /// With pacing, the end of the call's `max_wait`.
    pub(crate) fn paced_until(&self) -> Option<Instant> {
        Some(self.paced.as_ref()?.until)
    }

    /// Whether pacing has seen the server accept other calls between this one's last two attempts.
    pub(crate) fn do_others_pass(&self) -> bool {
        self.paced
            .as_ref()
            .is_some_and(|paced| paced.do_others_pass)
    }

    /// Lets the pacing, if there is any, learn from the `reply` to an attempt.
    pub(crate) fn record_reply<'r>(
        &mut self,
        limits: &Limits,
        permit: &mut Permit,
        reply: impl FnOnce() -> Reply<'r>,
        call: &dyn Named,
    ) {
        if let Some((paced, pacing)) = self.paced.as_mut().zip(limits.pacing.as_ref()) {
            let reply = reply();
            let route = || route_key(&mut self.route, limits, &self.scope, call, reply.ended);
            paced.record(&mut permit.paced, &reply, (pacing, route, call));
        }
    }

    /// The limits that pacing has for this call now.
    #[cfg(feature = "metrics-0_25")]
    pub(crate) fn pace(&self) -> Vec<crate::types::QuotaSnapshot> {
        self.paced
            .iter()
            .flat_map(|paced| paced.snapshots(Instant::now()))
            .collect()
    }

    /// The changes of the state that it shares which no call has told the observers of.
    pub(crate) fn take_changes(&self, limits: &Limits) -> Vec<StateChange> {
        let mut taken = Vec::new();
        let mut take = |changes: &Changes| changes.move_to(&mut taken);
        self.endpoints
            .iter()
            .for_each(|set| take(&set.lock().changes));
        self.circuit
            .iter()
            .for_each(|it| take(&it.circuits.reporter.changes));
        let pacing = limits.pacing.iter().filter(|_| self.paced.is_some());
        pacing.for_each(|pacing| take(pacing.changes()));
        taken
    }

    /// Records an attempt that starts. One that `is_write` keeps the call in its tier.
    pub(crate) fn visit(&mut self, permit: &Permit, is_write: bool) {
        if let Some(lease) = &permit.lease {
            if let Err(position) = self.tried.binary_search(&lease.endpoint.key) {
                self.tried.insert(position, lease.endpoint.key);
            }
            self.pin = is_write.then(|| lease.pin(self.scope.origin));
        }
    }

    /// Records what an attempt has shown of its server's health.
    ///
    /// If an outer layer reports the `trailers`, the endpoint of a success is judged by those.
    pub(crate) fn record_health(
        &mut self,
        limits: &Limits,
        permit: &Permit,
        result: &Feedback,
        trailers: impl FnOnce() -> Option<TrailingVerdict>,
        call: &dyn Named,
    ) {
        self.follow_reload(limits, result.ended);
        let (route, mut extent) = (
            self.route,
            Extent {
                is_origin: true,
                is_route: true,
            },
        );
        let mut balancer = self.endpoints.as_ref().map(Endpoints::lock);
        let set = balancer.as_mut().zip(self.endpoints.as_ref());
        if let Some(((balancer, set), lease)) = set.zip(permit.lease.as_ref()) {
            let (endpoint, started) = (lease.endpoint.clone(), result.started);
            let trailers = trailers().filter(|_| result.verdict == Verdict::Up);
            // If all are overloaded, ejecting one would only overload the others more.
            let is_overload = result.verdict == Verdict::Unavailable
                && self.paced.as_ref().is_some_and(|paced| paced.is_overloaded);
            if !is_overload && (trailers.is_none() || balancer.trusts_head(&endpoint)) {
                balancer.record(&endpoint, route, result, false);
            }
            if result.verdict == Verdict::Up || (is_overload && result.timeout.is_some()) {
                balancer.record_latency(&endpoint, result);
            }
            if let Some(trailers) = trailers {
                trailers.expect(Awaited {
                    set: set.clone(),
                    endpoint,
                    route,
                    started,
                });
            }
            if let Some(circuit) = self.circuit.as_ref().filter(|_| result.verdict.is_outage()) {
                extent = balancer.extent(route, &circuit.circuits, result.ended);
            }
        }
        let terms = self.terms(limits, balancer.as_deref());
        if let Some(circuit) = &mut self.circuit {
            circuit.record((route, permit.pass.as_ref()), &terms, result, extent, call);
        }
    }

    /// Starts the health check for whatever is down and has none running. `uri` is the request's.
    pub(crate) fn run_checks<'a>(
        &self,
        limits: &Limits,
        uri: impl FnOnce() -> UriText<'a>,
        now: Instant,
    ) {
        let set = self.endpoints.as_ref().map(Endpoints::downgrade);
        let mut balancer = self.endpoints.as_ref().map(Endpoints::lock);
        if let Some((balancer, set)) = balancer.as_mut().zip(set.as_ref()) {
            balancer.run_checks(&limits.check, set, now);
        }
        let Some(circuit) = self.circuit.as_ref().filter(|_| limits.check.is_set()) else {
            return;
        };
        let targets = || {
            let endpoints = balancer.iter().flat_map(|set| set.endpoints());
            let (keys, mut origins): (Vec<_>, Vec<_>) =
                endpoints.map(|it| (it.key, it.to_checked())).unzip();
            if origins.is_empty() {
                origins.push((origin_of(uri()), None));
            }
            (origins, move |passed: Passed| {
                if let Some(set) = set.and_then(|set| set.upgrade()) {
                    lock(&set).check_passed(keys[passed.index], passed.has_seen_outage);
                }
            })
        };
        let terms = self.terms(limits, balancer.as_deref());
        circuit.start_check((self.route, &terms), &limits.check, targets, now);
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
            let balancer = endpoints.lock();
            if is_unavailable {
                return balancer.waits.record(lease.endpoint.key, self.route, pause);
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
        let terms = self.terms(limits, balancer);
        let outage = (self.circuit.as_ref()).and_then(|it| it.outlook(self.route, &terms, now));
        Outlook {
            pause: self.pause(balancer, now),
            has_untried_endpoint: balancer
                .is_some_and(|set| set.has_untried(&self.constraints(set, now))),
            rejection: outage.flatten(),
            is_held: outage.is_some(),
            paced_until: self.paced_until(),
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
        let has_queue = self.circuit.is_some() || self.paced.is_some();
        self.scope.is_balanced || has_queue || limits.pauses.is_some()
    }

    /// Starts a new round, in which every endpoint counts as untried.
    pub(crate) fn start_round(&mut self) {
        self.tried.clear();
    }

    pub(crate) fn pin(&self) -> Option<TierPin> {
        self.pin
    }

    /// Keeps a write that an earlier process may have sent in the primary tier.
    pub(crate) fn pin_to_primary(&mut self) {
        self.pin = self.endpoints.as_ref().map(|_| TierPin {
            set: self.scope.origin.into(),
            tier: Tier::Primary,
            endpoint: 0,
        });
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

    /// Until when the call waits for readiness, if it still does.
    pub(crate) fn ready_by(&self, now: Instant) -> Option<Instant> {
        match self.patience {
            Patience::ReadyBy(end) if now < end => Some(end),
            _ => None,
        }
    }

    fn terms(&self, limits: &Limits, balancer: Option<&Balancer>) -> Terms {
        let mut config = *limits.holder().config();
        balancer.inspect(|set| set.adapt(&mut config));
        Terms {
            config,
            has_check: limits.check.is_set(),
            waits_for_ready: matches!(self.patience, Patience::ReadyBy(_)),
            patient_until: match self.patience {
                Patience::Usual => None,
                Patience::HeldUntil(end) | Patience::ReadyBy(end) => Some(end),
            },
        }
    }

    /// Catches up with a reload, and with the pauses that other calls have been asked for.
    fn refresh(&mut self, limits: &Limits, now: Instant) {
        self.follow_reload(limits, now);
        let Some(pauses) = &limits.pauses else {
            return;
        };
        for &tier in &[Tier::Primary, Tier::Fallback][..1 + usize::from(self.scope.is_balanced)] {
            if let Some(shared) = pauses.current(|| self.scope.pause_key(tier), now) {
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
            route: self.route,
            tried: &self.tried,
            tiers: [Tier::Primary, Tier::Fallback].map(allows),
            waits: self.waits(),
            now,
        }
    }
}

/// Makes the `key` of a call's `route`, unless it is known.
fn route_key(key: &mut Key, limits: &Limits, scope: &Scope, call: &dyn Named, now: Instant) -> Key {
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

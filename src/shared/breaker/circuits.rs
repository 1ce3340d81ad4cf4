//! The circuits of one origin, and which of them a call or a result belongs to.
//!
//! - Quick failures open no circuit while a quarter of the attempts since the last answer are still running.
//! - While other routes work, only the failing route's circuit opens. The whole origin's circuit opens when
//!   it is down, when no route is known to work, or when five routes have failed.
//! - With endpoints, the circuit opens once each has failed, and at the latest when all are ejected. After
//!   20 failures in a row, primary endpoints that are idle count as failed. The origin's circuit probes more
//!   often if there are more than 8. A new endpoint closes it.
//! - A call that would be retried is the first choice for a probe. A probe that has run for 1 s no longer
//!   keeps the next one waiting, and where answers take that long, it closes the circuit. A route that has
//!   not been tried lately gets probes of its own. If any failure was *unavailable*, every other probe is the
//!   newest call. That one goes at once if the probe before it had too little time for an answer.
//! - If those calls are all lookups or logins, a write probes too, ever more rarely. A lookup may share the fault of its write.
//! - `Report::retry_after` of a rejected call says when the next probe is due.
//! - When new calls come after a pause or in a surge, they wait up to 1 s for a probe, rather than be rejected. So do
//!   retries, if no call has come for the first probe, and a backlog whose own failures have opened it again.
//! - After 10 s without a new call, it holds calls again, since the outage may be long over.

use std::mem;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::circuit::{Circuit, CircuitParams, CircuitRequest, Turn};
use super::slow_start::Latencies;
use crate::rt::{Instant, after};
use crate::shared::CallInfo;
use crate::shared::changes::{Changes, Reporter};
use crate::shared::gate::{Answer, Gate, Queue, Waiter};
use crate::shared::health::check::{HealthCheck, Target};
use crate::shared::health::routes::{Route, Routes, WORKS_FOR};
use crate::shared::{Candidate, Cause, Feedback, Key, Verdict};
use crate::sync::lock;
use crate::types::{CircuitSnapshot, State};

/// A route that has not been tried for this long may have recovered before the others.
const RETRY_ROUTE_AFTER: Duration = Duration::from_secs(2);

/// At most this many routes hold calls in queues of their own, since each sends its own probes.
const MAX_HOLDING: usize = 16;

/// One circuit for the whole origin, and one for each route that fails while others work.
///
/// The lock of the routes comes before that of any gate.
pub(crate) struct Circuits {
    origin: Arc<Gate<Circuit>>,
    /// The pattern for those of the circuits.
    pub(crate) reporter: Reporter,
    /// With the time of the last result.
    routes: Mutex<(Routes, Instant)>,
}

/// One call's place at the circuits of its origin.
pub(crate) struct CircuitHandle {
    pub(crate) circuits: Arc<Circuits>,
    pub(crate) waiter: Waiter<Circuit>,
    held_since: Option<Instant>,
    has_failed: bool,
}

/// An attempt that a circuit has let go. When it is dropped, the gate may offer the next.
pub(crate) struct CircuitPermit {
    turn: Turn,
    gate: Arc<Gate<Circuit>>,
}

/// Where a failure leaves nothing else to try. Without endpoints, that is everywhere.
#[derive(Clone, Copy, Default)]
pub(crate) struct Extent {
    pub(crate) is_origin: bool,
    pub(crate) is_route: bool,
}

impl Extent {
    pub(crate) const ALL: Self = Self {
        is_origin: true,
        is_route: true,
    };
}

impl Circuits {
    pub(crate) fn new(changes: &Arc<Changes>, origin: &str, now: Instant) -> Arc<Self> {
        let reporter = Reporter::new(changes, origin, State::CircuitClosed);
        Arc::new(Self {
            origin: Gate::new(Circuit::new(reporter.clone(), None, now)),
            reporter,
            routes: Mutex::new((Routes::default(), now)),
        })
    }

    /// Closes them all, because an endpoint is new or is known to be back.
    pub(crate) fn close(&self, now: Instant) {
        for gate in lock(&self.routes).0.gates().chain([&self.origin]) {
            gate.update(|circuit, _| circuit.close("an endpoint is new or back", now));
        }
    }

    pub(crate) fn snapshot(&self) -> Vec<CircuitSnapshot> {
        let snapshot = |circuit: &mut Circuit, queue: &mut Queue| CircuitSnapshot {
            origin: circuit.reporter.origin.to_string(),
            route: circuit.reporter.part.as_deref().map(str::to_owned),
            state: circuit.reporter.state,
            reason: circuit.reporter.reason,
            waiting: queue.len(),
        };
        let routes = &lock(&self.routes).0;
        routes
            .gates()
            .chain([&self.origin])
            .map(|gate| gate.update(snapshot))
            .collect()
    }

    pub(crate) fn is_idle(&self, now: Instant) -> bool {
        let (routes, last_result) = &*lock(&self.routes);
        let mut gates = routes.gates().chain([&self.origin]);
        now - *last_result >= WORKS_FOR && gates.all(|gate| gate.update(|it, _| it.is_idle(now)))
    }

    /// The gate whose outage holds calls of this `route`. The origin's spares a route that works.
    fn holding<'a>(
        &'a self,
        routes: &'a mut Routes,
        route: Key,
        params: &CircuitParams,
        now: Instant,
    ) -> Option<&'a Arc<Gate<Circuit>>> {
        let origin = Some(&self.origin).filter(|_| !routes.works(route));
        let own = routes.get(route, now).and_then(|route| route.gate.as_ref());
        let mut gates = origin.into_iter().chain(own);
        gates.find(|gate| gate.update(|circuit, _| circuit.holds(params, now)))
    }
}

impl CircuitHandle {
    pub(crate) fn new(circuits: Arc<Circuits>) -> Self {
        Self {
            waiter: Waiter::new(circuits.origin.clone()),
            circuits,
            held_since: None,
            has_failed: false,
        }
    }

    /// Asks the circuit that holds this `route`, or else the one in whose backlog the call is.
    pub(crate) fn admit(
        &mut self,
        route: Key,
        params: &CircuitParams,
        mut candidate: Candidate<'_>,
        now: Instant,
    ) -> Answer<Option<CircuitPermit>> {
        let routes = &mut lock(&self.circuits.routes).0;
        let known = routes.get(route, now);
        let tried = known.and_then(Route::tried_or_sent);
        let is_unanswered = known.and_then(Route::tried).is_none();
        let own = known.and_then(|route| route.gate.clone());
        let holding = self.circuits.holding(routes, route, params, now);
        if let Some(gate) = holding {
            self.waiter.move_to(gate);
        }
        // It then probes before the calls that wait for it.
        candidate.is_repeatable |= self.waiter.goes_first();
        let mut request = CircuitRequest {
            params,
            candidate,
            held_since: self.held_since.unwrap_or(now),
            is_untried: tried.is_none_or(|tried| after(tried, RETRY_ROUTE_AFTER) <= now),
            is_new: tried.is_none(),
            is_spared: holding.is_none(),
            goes_first: self.waiter.goes_first(),
        };
        match self.waiter.admit(&mut request, now) {
            Answer::Go(Turn::Free) => {
                // Or else slow routes would seem untried, and take all the probes of an outage.
                if is_unanswered {
                    routes.send(route, now);
                }
                if let Some(gate) = own.filter(|gate| !Arc::ptr_eq(gate, &self.waiter.gate)) {
                    gate.update(|circuit, _| circuit.sent = circuit.sent.saturating_add(1));
                }
                Answer::Go(None)
            }
            Answer::Go(turn) => {
                if matches!(turn, Turn::Probe(_)) {
                    routes.send(route, now);
                }
                let gate = self.waiter.gate.clone();
                Answer::Go(Some(CircuitPermit { turn, gate }))
            }
            Answer::Wait(until) => {
                self.held_since.get_or_insert(now);
                Answer::Wait(until)
            }
            Answer::WhenReady => Answer::WhenReady,
            Answer::Reject(wait) => Answer::Reject(wait),
        }
    }

    /// Gives up its place for one in another queue, whose time does not count as held.
    pub(crate) fn step_aside(&mut self) {
        self.waiter.leave();
        self.held_since = None;
    }

    /// `None` if no outage holds this `route`. Else the time until the next probe, if it rejects.
    pub(crate) fn forecast(
        &self,
        route: Key,
        params: &CircuitParams,
        now: Instant,
    ) -> Option<Option<Duration>> {
        let routes = &mut lock(&self.circuits.routes).0;
        let gate = self.circuits.holding(routes, route, params, now)?;
        Some(gate.update(|circuit, _| circuit.rejection(params, now)))
    }

    /// Records the `result` of an attempt of this route, which went with this `pass`.
    pub(crate) fn record(
        &mut self,
        (key, pass): (Key, Option<&CircuitPermit>),
        params: &CircuitParams,
        result: &Feedback,
        extent: Extent,
        call: &dyn CallInfo,
    ) {
        let (verdict, now, origin) = (result.verdict(), result.ended, &self.circuits.origin);
        let is_probe = pass.is_some_and(CircuitPermit::is_probe);
        let (routes, last_result) = &mut *lock(&self.circuits.routes);
        *last_result = now;
        let known = verdict.is_outage().then(|| routes.get(key, now));
        let tried = known.flatten().and_then(Route::tried);
        // A route that has never worked, while others do, does not slow their backlog down.
        let is_broken =
            verdict == Verdict::Unavailable && !routes.has_worked(key) && routes.any_works(now);
        let has_room =
            verdict.is_outage() && routes.gates().filter(|it| it.is_used()).count() < MAX_HOLDING;
        if let Some(pass) = pass.filter(|_| !(is_probe || is_broken && has_room)) {
            (pass.gate).update(|circuit, queue| circuit.record_release(result, queue));
        }
        let Some(route) = routes.record(key, Key::default(), result) else {
            if let Some(pass) = pass.filter(|_| is_probe && result.is_timeout()) {
                (pass.gate).update(|circuit, _| circuit.record_void_probe(result.started));
            }
            return;
        };
        if !verdict.is_outage() {
            // A login or a refusal takes another time than the calls of the backlog.
            let is_usual = result.cause == Cause::Success && !self.waiter.goes_first();
            for gate in route.gate.iter().chain([origin]) {
                gate.update(|circuit, queue| circuit.record_answer(result, is_usual, queue));
            }
            let is_idle = |gate: &mut Arc<Gate<Circuit>>| gate.update(|it, _| it.is_idle(now));
            route.gate.take_if(|gate| !gate.is_used() && is_idle(gate));
            return;
        }

        let latency = route.latency;
        let fresh = || {
            let reporter = self
                .circuits
                .reporter
                .of_part(&call.name().route_text(), State::CircuitClosed);
            let mut circuit = Circuit::new(reporter, tried, result.started);
            circuit.slow_start.latency = latency.map(Latencies::new).unwrap_or_default();
            // Those that still run may be of this route.
            circuit.sent = origin.update(|it, _| it.sent);
            Gate::new(circuit)
        };
        let is_routes = verdict == Verdict::Unavailable && (has_room || route.gate.is_some());
        let own = is_routes.then(|| route.gate.get_or_insert_with(fresh).clone());
        let is_narrow = routes.any_works(now);
        let is_repeat = mem::replace(&mut self.has_failed, true) && verdict != Verdict::Down;
        let fail = |gate: &Arc<Gate<Circuit>>, is_whole| {
            gate.update(|it, queue| {
                it.record_failure(params, result, (is_probe, is_repeat, is_whole), queue)
            });
        };
        own.iter()
            .for_each(|gate| fail(gate, is_narrow && extent.is_route));
        // The probe of a route's circuit says nothing of the origin, unless it got no connection.
        if own.is_none() || !is_probe || pass.is_some_and(|pass| Arc::ptr_eq(&pass.gate, origin)) {
            fail(origin, !is_narrow && extent.is_origin);
        }
        self.waiter.failed(pass.is_some());
    }

    /// Runs the health `check` for the outage that holds this `route`, unless it is running.
    pub(crate) fn start_check(
        &self,
        route: Key,
        params: &CircuitParams,
        check: &HealthCheck,
        targets: impl FnOnce() -> Vec<Target>,
        now: Instant,
    ) {
        let routes = &mut lock(&self.circuits.routes).0;
        let Some(gate) = self.circuits.holding(routes, route, params, now) else {
            return;
        };
        let tell_gate = |mut target: Target| {
            let gate = Arc::downgrade(gate);
            target.on_pass.push(Box::new(move |has_seen_outage| {
                let pass =
                    |it: &mut Circuit, _: &mut _| it.check_passed(has_seen_outage, Instant::now());
                gate.upgrade().inspect(|gate| gate.update(pass));
            }));
            target
        };
        gate.update(|circuit, _| {
            if let Some((checker, schedule)) = circuit.awaited_check() {
                let held_until =
                    after(now, params.config.hold_for).max(params.patient_until.unwrap_or(now));
                check.run(checker, schedule, held_until, || {
                    targets().into_iter().map(tell_gate).collect()
                });
            }
        });
    }
}

impl CircuitPermit {
    pub(crate) fn is_probe(&self) -> bool {
        matches!(self.turn, Turn::Probe(_))
    }

    pub(crate) fn is_overdue(&self) -> bool {
        matches!(self.turn, Turn::Backlog { is_overdue: true })
    }
}

impl Drop for CircuitPermit {
    fn drop(&mut self) {
        self.gate.update(|circuit, _| {
            circuit.slow_start.in_flight -= u32::from(matches!(self.turn, Turn::Backlog { .. }));
            self.turn = Turn::Free;
        });
    }
}

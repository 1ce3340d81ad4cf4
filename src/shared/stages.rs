//! How a call talks to its stages. `admission` implements them.
//!
//! Only the setters that need the stages name that code, so a program that calls none of them does not link it.

use std::task::{Context, Poll};
use std::time::Duration;

use http::HeaderMap;
use smallvec::SmallVec;

use super::{
    CallInfo, Candidate, Feedback, Key, Limits, OpenResponse, Pause, Placement, Refusals, Timing,
    TrailingVerdict, Waits,
};
use crate::classify::Quotas;
use crate::rt::Instant;
#[cfg(feature = "metrics-0_25")]
use crate::types::QuotaSnapshot;
use crate::types::{Outcome, StateChange, Tier, TierPin};

/// The ways into the stages.
pub(crate) struct Entry {
    /// Makes those of a call, unless none applies to it.
    pub(crate) stages: fn(&Caller<'_>, StageParams) -> Option<Box<dyn Stages>>,
    /// Makes what stands in for them, if pacing is the only one.
    pub(crate) first_stage: fn(&Caller<'_>, OutageWait) -> Option<Box<dyn FirstStage>>,
}

/// What a call's timeouts mean for its stages.
pub(crate) struct StageParams {
    pub(crate) outage_wait: OutageWait,
    /// Present if it is paced.
    pub(crate) timing: Option<Timing>,
}

/// The entry, if a setter has installed it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Installed(pub(crate) Option<&'static Entry>);

opaque_debug!(Installed);

/// Stands in for the [`Stages`] of a paced call, for as long as its first attempt goes well.
pub(crate) trait FirstStage: Send + Sync {
    /// Whether the attempt goes now. If not, the stages have to be asked.
    fn admit(&mut self, call: &Caller<'_>) -> bool;

    /// Records the plain success of an attempt that `started` then. False if it takes the stages to do so.
    fn succeed(
        &mut self,
        headers: &HeaderMap,
        started: Instant,
        timing: Timing,
        call: &Caller<'_>,
    ) -> bool;

    /// Makes the stages, which take over what it holds.
    fn grow(&mut self, call: &Caller<'_>, params: StageParams) -> Option<Box<dyn Stages>>;
}

/// One call's state at the endpoints, the pacing and the circuit. An attempt is known by its id.
pub(crate) trait Stages: Send + Sync {
    /// Whether an attempt may go now, and where.
    fn admit(&mut self, candidate: Candidate<'_>, call: &mut Caller<'_>) -> Admission;

    /// Waits for the turn, after [`Admission::Queued`].
    fn poll_turn(&mut self, limits: &Limits, cx: &mut Context<'_>) -> Poll<()>;

    fn leave_queue(&mut self);

    /// Lets the call pass the pacing, because it is made inside an attempt that has passed the same.
    /// It could otherwise wait for the place of that very attempt.
    fn skip_pacing(&mut self);

    /// Records a wait that a server has asked for, and returns the tier for which it holds.
    /// That of an endpoint which `is_unavailable` is its own, while others are left. Any other holds for its tier.
    fn record_wait(
        &mut self,
        id: u32,
        pause: Pause,
        is_unavailable: bool,
        call: &mut Caller<'_>,
    ) -> Option<Tier>;

    /// What the `headers` of a response say of its quotas, if the call is paced.
    fn read_quotas(&self, headers: &HeaderMap) -> Option<Box<Quotas>>;

    /// Lets each stage learn how an attempt has ended. An outer layer may go on to report its `trailers`.
    fn record(
        &mut self,
        id: u32,
        result: &Feedback,
        trailers: Option<&TrailingVerdict>,
        call: &mut Caller<'_>,
    );

    /// Frees what an attempt holds. `keep` may take the part that lasts as long as a response's body.
    fn release(&mut self, id: u32, keep: &mut dyn FnMut(&mut dyn FnMut() -> OpenResponse));

    /// Takes back the turn of an attempt that `started` then, but is unsent.
    fn refund(&mut self, id: u32, started: Instant);

    /// Gives an unsent attempt a turn in the quota of its new account, if there is one now.
    fn renew(&mut self, id: u32, call: &mut Caller<'_>) -> bool;

    fn forecast(&mut self, call: &mut Caller<'_>) -> Forecast;

    /// The changes of the state that it shares which no call has told the observers of.
    fn take_changes(&self) -> Vec<StateChange>;

    /// The limits that pacing has for this call now.
    #[cfg(feature = "metrics-0_25")]
    fn quotas(&self, now: Instant) -> Vec<QuotaSnapshot>;

    /// What pacing makes of the last refusal of this call.
    fn refusals(&self) -> Refusals;

    fn state(&self) -> &StageState;

    fn state_mut(&mut self) -> &mut StageState;
}

/// A call at one moment.
pub(crate) struct Caller<'a> {
    pub(crate) limits: &'a Limits,
    pub(crate) info: &'a dyn CallInfo,
    pub(crate) waits: &'a mut Waits,
    pub(crate) now: Instant,
}

/// What both a call and its stages use.
#[derive(Default)]
pub(crate) struct StageState {
    /// The endpoints of this round, sorted, and at most one for each attempt.
    pub(crate) tried: SmallVec<[Key; 2]>,
    /// Where a write of this call may have been applied.
    pub(crate) pin: Option<TierPin>,
    /// The same for earlier attempts of the calls around it.
    pub(crate) outer_pins: Box<[TierPin]>,
    pub(crate) outage_wait: OutageWait,
    /// With pacing, the end of the call's `max_wait`.
    pub(crate) paced_until: Option<Instant>,
}

/// How a call waits for an origin that is down.
#[derive(Clone, Copy, Default)]
pub(crate) enum OutageWait {
    /// As the breaker says, if there is one.
    #[default]
    Usual,
    /// An open breaker holds it until this time.
    HeldUntil(Instant),
    /// It waits for readiness until this time, with or without a breaker.
    ReadyBy(Instant),
}

pub(crate) enum Admission {
    /// It goes now, to this endpoint if it has one.
    Go(Option<Placement>),
    /// Ask again when the inner service is ready.
    WhenReady,
    /// A server has asked for a wait that holds this call too.
    Paused,
    /// It has a place in a queue, and asks again when it is offered the turn.
    Queued {
        /// When it asks again if no offer has come.
        until: Instant,
        /// The default total timeout does not run before this.
        suspended: Option<Instant>,
    },
    /// Pacing has no turn for it in time, or no room.
    Deferred,
    /// It costs more than a stated limit allows in a whole period.
    TooCostly,
    /// The name of the endpoints has had no address in time.
    Unresolved,
    Stop(Outcome),
}

/// What another attempt would meet now.
#[derive(Default)]
pub(crate) struct Forecast {
    /// The wait until any endpoint, or the only origin, may be asked.
    pub(crate) pause: Option<Pause>,
    pub(crate) has_untried_endpoint: bool,
    /// That one is not known to be down either, so it needs no backoff.
    pub(crate) has_rested_endpoint: bool,
    /// So many others of its tier have failed that it may well be down too.
    pub(crate) may_share_outage: bool,
    /// Each endpoint has turned the call away for good.
    pub(crate) is_barred_everywhere: bool,
    /// If the breaker rejects calls, the time until its next probe.
    pub(crate) rejection: Option<Duration>,
    /// Whether an outage would hold it.
    pub(crate) is_held: bool,
    /// With pacing, the end of its `max_wait`.
    pub(crate) paced_until: Option<Instant>,
}

impl StageState {
    /// Sets until when an open breaker holds the call, unless that still waits for readiness. `None` is as usual.
    pub(crate) fn hold_until(&mut self, end: Option<Instant>, now: Instant) {
        if self.ready_by(now).is_none() {
            self.outage_wait = end.map_or(OutageWait::Usual, OutageWait::HeldUntil);
        }
    }

    /// When the call's wait for readiness ended, if it has had one.
    pub(crate) fn wait_ended(&self, now: Instant) -> Option<Instant> {
        match self.outage_wait {
            OutageWait::ReadyBy(end) if end <= now => Some(end),
            _ => None,
        }
    }

    /// Until when the call waits for readiness, if it still does.
    pub(crate) fn ready_by(&self, now: Instant) -> Option<Instant> {
        match self.outage_wait {
            OutageWait::ReadyBy(end) if now < end => Some(end),
            _ => None,
        }
    }
}

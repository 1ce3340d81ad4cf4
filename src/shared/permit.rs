//! What an attempt tells the shared limits, and what they answer.

use std::sync::Arc;
use std::time::Duration;

use super::balance::member::EndpointLease;
use super::breaker::circuits::CircuitPermit;
use super::pacing::PacingPermit;
use super::{Feedback, OpenResponse, Pause, Placement, Reply, TrailingVerdict};
use crate::rt::Instant;
use crate::types::{Origin, Outcome};

/// An attempt that asks to go.
#[derive(Clone, Copy)]
pub(crate) struct Candidate<'a> {
    pub(crate) is_repeatable: bool,
    /// Whether it is retried if it gets no connection.
    pub(crate) trusts_unsent: bool,
    /// It is a retry that the budget has not paid for, so it goes at the pace of the backlog.
    pub(crate) is_unpaid: bool,
    /// Whether the inner service can take it now.
    pub(crate) is_ready: bool,
    /// Gives the time until which it can wait in a queue, if it can at all.
    pub(crate) wait_until: Option<&'a dyn Fn() -> Instant>,
}

/// How a call waits for an origin that is down.
#[derive(Clone, Copy)]
pub(crate) enum OutageWait {
    /// As the breaker says, if there is one.
    Usual,
    /// An open breaker holds it until this time.
    HeldUntil(Instant),
    /// It waits for readiness until this time, with or without a breaker.
    ReadyBy(Instant),
}

pub(crate) enum Admission {
    Go(Permit),
    /// Ask again when the inner service is ready.
    WhenReady,
    /// A server has asked for a wait that holds this call too.
    Paused,
    /// It has a place in a queue, and asks again when it is offered the turn.
    Queued {
        /// When it asks again if no offer has come.
        until: Instant,
        /// The default total timeout does not run before this.
        suspended_until: Option<Instant>,
    },
    /// Pacing has no turn for it in time, or no room.
    Deferred,
    /// The name of the endpoints has had no address in time.
    Unresolved,
    Stop(Outcome),
}

/// Lets one attempt go. Dropping it frees its endpoint, and lets the next probe start.
#[derive(Default)]
pub(crate) struct Permit {
    pub(super) lease: Option<EndpointLease>,
    pub(super) pass: Option<CircuitPermit>,
    pub(super) paced: PacingPermit,
}

/// How an attempt has ended, as the stages learn it.
pub(crate) struct Ended<'a> {
    /// Present with pacing.
    pub(crate) reply: Option<Reply<'a>>,
    /// Absent if it shows nothing of the server's health.
    pub(crate) feedback: Option<Feedback>,
    /// Present if an outer layer will report how the response ends.
    pub(crate) trailers: Option<&'a TrailingVerdict>,
}

/// What another attempt would meet now.
#[derive(Default)]
pub(crate) struct Forecast {
    /// The wait until any endpoint, or the only origin, may be asked.
    pub(crate) pause: Option<Pause>,
    pub(crate) has_untried_endpoint: bool,
    /// If the breaker rejects calls, the time until its next probe.
    pub(crate) rejection: Option<Duration>,
    /// Whether an outage would hold it.
    pub(crate) is_held: bool,
    /// With pacing, the end of its `max_wait`.
    pub(crate) paced_until: Option<Instant>,
}

impl Permit {
    /// Whether a response that is still open would count toward anything.
    pub(crate) fn counts_in_flight(&self) -> bool {
        self.paced.slot.is_some() || self.lease.is_some()
    }

    /// Takes the part that a response holds until its body has ended.
    pub(crate) fn take_open(&mut self) -> OpenResponse {
        let stream = self.lease.as_ref().map(EndpointLease::open_stream);
        OpenResponse::new(self.paced.slot.take(), stream)
    }

    pub(crate) fn placement(&self) -> Option<Placement> {
        Some(Placement::new(self.lease.as_ref()?.endpoint.clone()))
    }

    /// The endpoint that the attempt must go to.
    pub(crate) fn origin(&self) -> Option<&Arc<Origin>> {
        Some(&self.lease.as_ref()?.endpoint.origin)
    }
}

impl Candidate<'_> {
    /// `latest`, or the earlier time at which it must leave a queue.
    pub(super) fn leave_by(&self, latest: Instant, now: Instant) -> Instant {
        latest.min(self.wait_until.map_or(now, |until| until()))
    }

    /// Whether the call is retried if this attempt finds its server unavailable, or else `is_down`.
    pub(super) fn survives(&self, is_down: bool) -> bool {
        self.is_repeatable || (is_down && self.trusts_unsent)
    }
}

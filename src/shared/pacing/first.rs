//! The turn of a first attempt that meets no queue, no stated limit and no bucket.
//!
//! That is most calls, and they have no use for a [`Paced`](super::Paced). It decides nothing: it asks
//! the gate as a call would that cannot wait, and leaves any other answer or result to the full stages.

use std::time::Duration;

use super::Pacing;
use super::blame::EarlierRefusals;
use super::learnt::Learnt;
use super::queue::{PacedQueue, PacedRequest, WaitBounds};
use super::started::Started;
use crate::rt::Instant;
use crate::shared::gate::{Answer, Waiter};
use crate::shared::{CallInfo, Feedback, Key};

pub(crate) struct FirstTurn {
    pub(super) waiter: Waiter<PacedQueue<Learnt>>,
    /// Whether the gate has had no turn for it, and so has counted it as a new call already.
    pub(super) was_held: bool,
    /// Present while the attempt runs.
    pub(super) sent: Option<Started>,
}

impl FirstTurn {
    /// `None` if the user has stated limits, or there is no room for the call's key.
    pub(crate) fn new(pacing: &Pacing, call: &dyn CallInfo, now: Instant) -> Option<Self> {
        let has_limits = pacing.0.config().has_limits();
        let gate = (!has_limits).then(|| pacing.keys().account_gate(call, now))??;
        let waiter = Waiter::ranked(gate, call.priority(), call.cost());
        Some(Self {
            waiter,
            was_held: false,
            sent: None,
        })
    }

    /// Whether the attempt goes now.
    pub(crate) fn start(&mut self, pacing: &Pacing, now: Instant) -> bool {
        let bounds = WaitBounds {
            rank: self.waiter.rank(),
            cost: self.waiter.cost(),
            is_new: true,
            ..WaitBounds::default()
        };
        if pacing.keys().has_buckets() {
            return false;
        }
        match (self.waiter).admit(&mut PacedRequest::new(bounds, &mut || true), now) {
            Answer::Go(sent) => self.sent = Some(sent),
            _ => self.was_held = true,
        }
        self.sent.is_some()
    }

    /// Learns from a success, unless that may count toward a bucket. Returns whether it has.
    pub(crate) fn record(
        &mut self,
        pacing: &Pacing,
        reply: &Feedback,
        timeout: Option<Duration>,
        route: impl FnOnce() -> Key,
    ) -> bool {
        let names_bucket = reply.quotas.as_ref().is_some_and(|it| it.bucket.is_some());
        let Some(sent) = (self.sent).take_if(|_| !names_bucket && !pacing.keys().has_buckets())
        else {
            return false;
        };
        let (earlier, max_wait) = (EarlierRefusals::default(), pacing.longest_wait());
        self.waiter.gate.update(|paced, queue| {
            paced.record(sent, earlier, reply, timeout, max_wait, queue);
            paced.limit.refused_routes.accepted(route);
        });
        true
    }
}

impl Drop for FirstTurn {
    fn drop(&mut self) {
        if let Some(sent) = self.sent {
            (self.waiter.gate).update(|paced, _| paced.limit.abandon(sent));
        }
    }
}

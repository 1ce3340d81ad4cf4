//! What a running attempt holds at the paced gates.

use super::configured::Slot;
use super::keys::PacedGate;
use super::learnt::Learnt;
use super::started::Started;
use crate::rt::Instant;

/// An attempt that pacing has let go. It counts as in flight until it is answered or dropped.
#[derive(Default)]
pub(crate) struct PacingPermit {
    /// Boxed, since every call that waits has room for a permit.
    pub(super) learnt: Option<Box<(PacedGate<Learnt>, Started)>>,
    pub(crate) slot: Option<Slot>,
}

impl PacingPermit {
    /// Whether its attempt tests a gate that refusals have closed.
    pub(crate) fn is_probe(&self) -> bool {
        self.learnt.as_ref().is_some_and(|it| it.1.is_probe)
    }

    /// Makes it as if the attempt, which `started` then, had never had its turn.
    pub(crate) fn refund(&mut self, started: Instant) {
        let Some((gate, sent)) = self.learnt.take().map(|it| *it) else {
            return;
        };
        gate.update(|paced, _| paced.limit.forget(sent));
        if let Some(slot) = self.slot.take() {
            slot.0
                .update(|paced, _| paced.limit.refund(sent.cost, started));
        }
    }
}

impl Drop for PacingPermit {
    fn drop(&mut self) {
        if let Some((gate, sent)) = self.learnt.as_deref() {
            gate.update(|paced, _| paced.limit.abandon(*sent));
        }
    }
}

//! What the learnt limits are told of an attempt.

use std::time::Duration;

use crate::classify::Quotas;
use crate::rt::Instant;

/// An attempt that is in flight.
#[derive(Clone, Copy)]
pub(super) struct Started {
    /// How many attempts of its key have started before it.
    pub(super) number: u64,
    /// How many were in flight then.
    pub(super) ahead: u32,
    pub(super) is_probe: bool,
    /// Whether it comes from another gate, where calls wait that may follow it.
    pub(super) had_queue: bool,
}

/// How an attempt has ended.
pub(crate) struct Reply<'a> {
    pub(crate) signal: Signal,
    pub(crate) quotas: Option<&'a Quotas>,
    /// The wait that the server has asked for.
    pub(crate) wait: Option<Duration>,
    pub(crate) started: Instant,
    pub(crate) ended: Instant,
}

/// What the result of an attempt shows of the server's limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Signal {
    /// The server has worked on it, whatever the answer.
    Accepted,
    /// A rate limit has refused it.
    Refused,
    /// The server had no capacity for it.
    Shed,
    TimedOut,
    /// It may have used the quota, but has brought no answer.
    Lost,
    Nothing,
}

impl Reply<'_> {
    pub(super) fn is_refusal(&self) -> bool {
        self.signal == Signal::Refused
    }

    pub(super) fn latency(&self) -> Duration {
        self.ended - self.started
    }
}

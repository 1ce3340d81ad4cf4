//! What the breaker and ejection have in common: the verdict on a result, routes, probes and health checks.
//!
//! Both must tell a failing server from one failing route, or they would hold calls that work.

pub(super) mod check;
pub(super) mod probes;
pub(super) mod route_keys;
pub(super) mod routes;

use crate::rt::Instant;

/// Whether the server is well. That is another question than whether the call is retried.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Verdict {
    #[default]
    Up,
    /// It answered with an error of its own, such as a 500.
    Error,
    /// It said that it cannot serve this route, or the attempt timed out or lost its connection.
    Unavailable,
    /// No connection could be made, whatever the route.
    Down,
}

/// The verdict of one attempt, and the circumstances that say how far to trust it.
#[derive(Clone, Copy)]
pub(crate) struct Feedback {
    pub(crate) verdict: Verdict,
    /// Present if the verdict comes from a timeout.
    pub(crate) timeout: Option<TimedOut>,
    /// Whether the policy retries such a failure.
    pub(crate) is_transient: bool,
    pub(crate) started: Instant,
    pub(crate) ended: Instant,
}

/// Whose time ran out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TimedOut {
    /// The policy's attempt timeout.
    Attempt,
    /// The call's deadline, or a timer of the client. It may be too short for any answer.
    Caller,
}

impl Verdict {
    /// Whether it can open a circuit.
    pub(crate) fn is_outage(self) -> bool {
        matches!(self, Self::Unavailable | Self::Down)
    }
}

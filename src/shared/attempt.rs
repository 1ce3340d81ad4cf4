//! What the shared limits are told of an attempt: before it goes, and when it has ended.

use std::time::Duration;

use crate::classify::Quotas;
use crate::rt::Instant;

/// An attempt that asks to go.
#[derive(Clone, Copy)]
pub(crate) struct Candidate<'a> {
    /// Tells it from the other attempts of its call.
    pub(crate) id: u32,
    /// Whether its call has no attempt left after it.
    pub(crate) is_last: bool,
    /// A write keeps its call in the tier to which it goes.
    pub(crate) is_write: bool,
    /// Whether it is retried if its server is unavailable. A call's last attempt is not.
    pub(crate) is_repeatable: bool,
    /// Whether it is retried if it gets no connection.
    pub(crate) trusts_unsent: bool,
    /// It is a retry that the budget has not paid for, so it goes at the pace of the backlog.
    pub(crate) is_unpaid: bool,
    /// The start of an attempt of its call that seems to hang, and can be dropped to make room for it.
    pub(crate) hangs_since: Option<Instant>,
    /// Whether the inner service can take it now.
    pub(crate) is_ready: bool,
    /// Gives the time until which it can wait in a queue, if it can at all.
    pub(crate) wait_until: Option<&'a dyn Fn() -> Instant>,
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

/// How an attempt has ended.
pub(crate) struct Feedback {
    pub(crate) cause: Cause,
    /// Whether the policy retries such a failure.
    pub(crate) is_transient: bool,
    /// Only another endpoint can answer the request.
    pub(crate) is_misdirected: bool,
    /// Read only with pacing.
    pub(crate) quotas: Option<Box<Quotas>>,
    /// The wait that the server has asked for.
    pub(crate) wait: Option<Duration>,
    pub(crate) started: Instant,
    pub(crate) ended: Instant,
    /// The time between those two.
    pub(crate) latency: Duration,
}

/// Why an attempt has ended. That is another question than whether its call is retried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    Success,
    /// The fault is the request's own, as after a 404.
    Rejected,
    /// A rate limit has refused it, and pacing is on.
    Refused,
    /// Any other 429, such as one that no pace would cure.
    Denied,
    /// The server has failed, as with a 500 or a body that breaks.
    Error,
    /// It has run out of time while it was at work.
    Expired,
    /// It has said that it is unavailable.
    Shed,
    /// A proxy could not reach it, or has waited for it in vain.
    BadGateway,
    GatewayTimeout,
    /// The policy's attempt timeout has passed.
    TimedOut,
    /// The call's deadline has, or a timer of the client. That may be too short for any answer.
    DeadlinePassed,
    /// The connection has broken.
    Lost,
    /// No connection could be made.
    Down,
    Cancelled,
    /// The error shows nothing of the server.
    Unknown,
}

/// What a [`Cause`] shows of the server's health.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Verdict {
    #[default]
    Up,
    /// It answered with an error of its own.
    Error,
    /// It cannot serve this route.
    Unavailable,
    /// It cannot serve any.
    Down,
    Unknown,
}

/// What pacing has seen of the other calls while this one was refused.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Refusals {
    #[default]
    Unknown,
    /// The server has accepted some between its last two attempts.
    OthersPass,
    /// That has happened again and again, so the fault is its own.
    OwnFault,
}

impl Feedback {
    /// One that has nothing but its `cause`.
    pub(crate) fn new(cause: Cause, started: Instant, ended: Instant) -> Self {
        Self {
            cause,
            is_transient: false,
            is_misdirected: false,
            quotas: None,
            wait: None,
            started,
            ended,
            latency: ended - started,
        }
    }

    pub(super) fn verdict(&self) -> Verdict {
        self.cause.verdict()
    }

    pub(super) fn is_refusal(&self) -> bool {
        self.cause == Cause::Refused
    }

    /// Whether a server that is up has not served it, as with a 404 or any 429.
    pub(super) fn is_turned_down(&self) -> bool {
        self.verdict() == Verdict::Up && self.cause != Cause::Success
    }

    /// Whether a timer on our side has ended it.
    pub(super) fn is_timeout(&self) -> bool {
        matches!(self.cause, Cause::TimedOut | Cause::DeadlinePassed)
    }

    /// Whether a timer on any side has.
    pub(super) fn is_late(&self) -> bool {
        self.is_timeout() || matches!(self.cause, Cause::Expired | Cause::GatewayTimeout)
    }

    /// Whether it has got past the server's limits, whatever the answer.
    pub(super) fn is_accepted(&self) -> bool {
        matches!(
            self.cause,
            Cause::Success | Cause::Rejected | Cause::Error | Cause::BadGateway
        )
    }
}

impl Cause {
    pub(crate) fn is_rate_limit(self) -> bool {
        matches!(self, Self::Refused | Self::Denied)
    }

    pub(crate) fn verdict(self) -> Verdict {
        match self {
            Self::Success | Self::Rejected | Self::Refused | Self::Denied => Verdict::Up,
            Self::Error | Self::Expired => Verdict::Error,
            Self::Down => Verdict::Down,
            Self::Cancelled | Self::Unknown => Verdict::Unknown,
            _ => Verdict::Unavailable,
        }
    }
}

impl Verdict {
    /// Why results of this kind eject an endpoint or open a circuit.
    pub(super) fn reason(self) -> &'static str {
        match self {
            Self::Down => "no connection can be made",
            Self::Unavailable => "it is unavailable or does not answer",
            _ => "it answers with errors",
        }
    }

    /// Whether it can open a circuit.
    pub(crate) fn is_outage(self) -> bool {
        matches!(self, Self::Unavailable | Self::Down)
    }
}

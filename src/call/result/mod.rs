//! What the result of an attempt means for its call.
//!
//! `classifier` reads the result, `inner` corrects that for the calls inside the attempt, and `cause`
//! tells the shared limits what it shows of the server.

pub(super) mod cause;
pub(super) mod classifier;
pub(super) mod failure;
pub(super) mod inner;

use std::time::Duration;

use http::{HeaderValue, StatusCode};

use self::failure::Failure;
use crate::classify::{Quotas, Wait};
use crate::types::{Class, ErrorClass, ErrorKind, Outcome, Report};

/// What the result of an attempt means for the call.
pub(crate) struct Classification {
    /// Never `NotApplied`, which is stored as `Transient` and a `delivery`.
    pub(crate) class: Class,
    pub(crate) status: Option<StatusCode>,
    pub(super) grpc_code: Option<u8>,
    pub(super) error: Option<ErrorKind>,
    /// What ran out was the time given to the request, not that of a connection.
    pub(super) expired: bool,
    /// What ran out was the call's deadline or a timer of the client, not the attempt timeout.
    pub(super) is_callers_timeout: bool,
    /// The built-in class of the error, unless that is of some other request.
    pub(super) own_error: Option<ErrorClass>,
    pub(super) delivery: Delivery,
    /// The transport failed, or the server said that it is unavailable.
    pub(super) is_unavailable: bool,
    /// The server never saw the call, which in gRPC earns it a transparent retry.
    pub(super) is_unseen: bool,
    /// The server is still working on an earlier attempt with the same key.
    pub(super) is_key_in_use: bool,
    /// Only another endpoint can answer the request.
    pub(super) is_misdirected: bool,
    /// A gRPC service config or a preset allows a retry of this failure.
    pub(super) permitted: bool,
    pub(super) wait: Option<Wait>,
    /// It has failed with `x-should-retry: false`.
    pub(super) forbids_retry: bool,
    /// A rate limit has refused it. This and the `quotas` are known only with pacing.
    pub(super) is_refusal: bool,
    pub(super) quotas: Option<Box<Quotas>>,
    /// An end that no rule can change: the deadline has passed, or an inner retry layer gave up.
    pub(super) ends: Option<Outcome>,
    /// The error, if there is no response.
    pub(crate) failure: Option<Failure>,
    /// It lost to another attempt or lost its body, so its result does not count.
    pub(super) is_cancelled: bool,
    /// The report of the inner call whose attempts count in place of this one.
    pub(super) inner: Option<Box<Report>>,
    /// That report does not end with this result, as when the inner call was still running.
    pub(super) follows_inner: bool,
    /// What is left of the waits of that call.
    pub(super) inner_wait: Option<Duration>,
    /// The key that an inner layer has given the same request.
    pub(super) inner_key: Option<Box<HeaderValue>>,
}

/// What is proven of a failed attempt.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Delivery {
    /// It may have been applied.
    Unknown,
    /// It reached the server, which did not act on it.
    NotApplied,
    /// It never left, so it put no load on anyone.
    NotSent,
}

impl Classification {
    pub(crate) fn new(class: Class) -> Self {
        Self {
            class,
            status: None,
            grpc_code: None,
            error: None,
            expired: false,
            is_callers_timeout: false,
            own_error: None,
            delivery: Delivery::Unknown,
            is_unavailable: false,
            is_unseen: false,
            is_key_in_use: false,
            is_misdirected: false,
            permitted: false,
            wait: None,
            forbids_retry: false,
            is_refusal: false,
            quotas: None,
            ends: None,
            failure: None,
            is_cancelled: false,
            inner: None,
            follows_inner: false,
            inner_wait: None,
            inner_key: None,
        }
    }

    /// An attempt that our own timer has ended.
    pub(super) fn timeout() -> Self {
        Self {
            error: Some(ErrorKind::Timeout),
            own_error: Some(ErrorClass::EXPIRED),
            expired: true,
            is_unavailable: true,
            failure: Some(Failure::timeout()),
            ..Self::new(Class::Transient)
        }
    }

    pub(super) fn cancelled() -> Self {
        Self {
            is_cancelled: true,
            ..Self::new(Class::Transient)
        }
    }

    /// Adds a `wait` that the server has asked for elsewhere than in a response's head.
    pub(crate) fn waiting_at_least(mut self, wait: Option<Duration>) -> Self {
        if self.wait != Some(Wait::Never) && wait > self.wait_length() {
            self.wait = wait.map(Wait::AtLeast);
        }
        self
    }

    /// How many attempts it stands for. An inner call may have ended before its first.
    pub(super) fn attempts(&self) -> u32 {
        let least = self.follows_inner.into();
        self.inner
            .as_ref()
            .map_or(1, |inner| inner.attempts.max(least))
    }

    pub(super) fn wait_length(&self) -> Option<Duration> {
        match self.wait? {
            Wait::AtLeast(length) | Wait::Exactly(length) => Some(length),
            Wait::Never => None,
        }
    }

    pub(super) fn may_have_applied(&self) -> bool {
        self.delivery == Delivery::Unknown
    }

    /// Whether this result ends the call even while a hedge runs. A copy that the local stack
    /// turned away says nothing about the others.
    pub(super) fn is_final(&self) -> bool {
        let sheds = [ErrorKind::Overloaded, ErrorKind::ServiceClosed].map(Some);
        self.class != Class::Transient && !sheds.contains(&self.error)
    }
}

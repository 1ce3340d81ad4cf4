//! What the result of an attempt means for its call.

use std::time::Duration;

use http::{HeaderValue, StatusCode};

use super::Failure;
use crate::classify::Wait;
use crate::limit::Feedback;
use crate::types::{Class, ErrorKind, Outcome, Report};

/// What the result of an attempt means for the call.
pub(crate) struct Classification {
    /// Never `NotApplied`, which is stored as `Transient` and a `delivery`.
    pub(crate) class: Class,
    pub(crate) status: Option<StatusCode>,
    pub(super) grpc_code: Option<u8>,
    pub(super) error: Option<ErrorKind>,
    /// What ran out was the time given to the request, not that of a connection.
    pub(super) expired: bool,
    pub(super) delivery: Delivery,
    /// The transport failed, or the server said that it is unavailable.
    pub(super) is_unavailable: bool,
    /// The server never saw the call, which in gRPC earns it a transparent retry.
    pub(super) is_unseen: bool,
    /// Only another endpoint can answer the request.
    pub(super) is_misdirected: bool,
    /// A gRPC service config allows a retry of this failure.
    pub(super) permitted: bool,
    pub(super) wait: Option<Wait>,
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
            delivery: Delivery::Unknown,
            is_unavailable: false,
            is_unseen: false,
            is_misdirected: false,
            permitted: false,
            wait: None,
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

    /// Whether the attempt failed in this process, before it tried to reach the origin.
    fn is_local(&self) -> bool {
        self.delivery == Delivery::NotSent && !self.is_unavailable
    }

    /// What this shows of the origin's health. `None` for an error that is not the origin's.
    pub(super) fn feedback(&self) -> Option<Feedback> {
        if self.is_cancelled && !self.expired {
            return None;
        }
        // A hung gRPC server shows only in timeouts, which its config may not list as retryable.
        let is_transient = self.class == Class::Transient || self.expired;
        let is_gateway_error = self
            .status
            .is_some_and(|status| matches!(status.as_u16(), 502..=504 | 520..=524));
        let shows_down = self.class != Class::Success && (self.is_unavailable || is_gateway_error);
        (!self.is_local() && (self.error.is_none() || is_transient || shows_down)).then_some(
            Feedback {
                is_transient,
                shows_down,
            },
        )
    }

    /// Whether this result ends the call even while a hedge runs. A copy that the local stack
    /// turned away says nothing about the others.
    pub(super) fn is_final(&self) -> bool {
        let is_shed = matches!(
            self.error,
            Some(ErrorKind::Overloaded | ErrorKind::ServiceClosed)
        );
        self.class != Class::Transient && !is_shed
    }
}

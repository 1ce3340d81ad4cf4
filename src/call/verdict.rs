//! What an attempt came to, in the config that the rules use.

use std::time::Duration;

use crate::classify::{Class, ErrorKind};
use crate::report::{AttemptRecord, Outcome, Report};

pub(crate) struct Classification {
    pub(crate) class: Class,
    pub(crate) record: AttemptRecord,
    /// It is proven never to have arrived.
    pub(crate) unsent: bool,
    /// A gRPC service config allows a retry of this failure.
    pub(crate) permitted: bool,
    pub(crate) wait: Option<Wait>,
    /// An end that the rules have no say in: the deadline, or a layer beneath that gave up.
    pub(crate) ends: Option<Outcome>,
    pub(crate) beneath: Option<Box<Report>>,
}

/// When the server wants the next attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wait {
    AtLeast(Duration),
    /// gRPC's pushback, which replaces the backoff and restarts it.
    Exactly(Duration),
    Never,
}

impl Classification {
    #[inline]
    pub(crate) fn new(class: Class, record: AttemptRecord) -> Self {
        Self {
            class,
            record,
            unsent: false,
            permitted: false,
            wait: None,
            ends: None,
            beneath: None,
        }
    }

    /// Whether it settles the call even while a hedge runs. A copy that the local stack turned
    /// away says nothing about the others.
    pub(super) fn is_answer(&self) -> bool {
        let is_local = matches!(
            self.record.error,
            Some(ErrorKind::Overloaded | ErrorKind::ServiceClosed)
        );
        self.class != Class::Transient && !is_local
    }
}

//! What an attempt came to, in the config that the rules use.

use crate::classify::Wait;
use crate::types::{AttemptRecord, Class, ErrorKind, Outcome, Report};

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

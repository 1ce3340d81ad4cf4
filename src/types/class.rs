//! The classes of results and errors.

/// Whether an attempt failed, and whether another might do better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Class {
    /// The caller has its answer.
    Success,
    /// The failure is transient. The request is retried if that is safe.
    Transient,
    /// Another attempt would fail in the same way.
    Permanent,
    /// The failure is transient, and you guarantee that this attempt had no effect.
    ///
    /// Any method is then retried. It says nothing of earlier attempts, and permits no hedge. If the
    /// response shows that it came from another URL, the first hop of a redirect may have been
    /// applied, so it counts as [`Transient`](Self::Transient).
    NotApplied,
}

impl Class {
    pub(crate) fn failure(is_transient: bool) -> Self {
        if is_transient {
            Self::Transient
        } else {
            Self::Permanent
        }
    }
}

/// What went wrong in an attempt, without the error's text, which may hold the URL.
///
/// `Display` gives the name in snake case, for logs and metric labels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The name did not resolve, or no connection could be made.
    Connect,
    /// TLS failed, for instance on a certificate.
    Tls,
    /// A timer ran out: ours, the client's or the connector's.
    Timeout,
    /// The connection closed or broke before the answer was complete.
    ConnectionLost,
    /// An HTTP/2 server turned the stream away, with REFUSED_STREAM or GOAWAY.
    Refused,
    /// An HTTP/2 server reset the stream.
    Reset,
    /// The server's answer broke the protocol.
    Protocol,
    /// The client cannot send this request, for instance to this URI.
    InvalidRequest,
    /// The request's own body failed.
    RequestBody,
    /// An inner layer shed the load.
    Overloaded,
    /// The inner service has stopped for good.
    ServiceClosed,
    /// An error that this crate does not know.
    Other,
    /// The error stands for a failing status, as those of reqwest's `error_for_status` do.
    Status,
}

impl ErrorKind {
    /// The name in snake case, such as `connection_lost`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Connect => "connect",
            Self::Tls => "tls",
            Self::Timeout => "timeout",
            Self::ConnectionLost => "connection_lost",
            Self::Refused => "refused",
            Self::Reset => "reset",
            Self::Protocol => "protocol",
            Self::InvalidRequest => "invalid_request",
            Self::RequestBody => "request_body",
            Self::Overloaded => "overloaded",
            Self::ServiceClosed => "service_closed",
            Self::Other => "other",
            Self::Status => "status",
        }
    }
}

display_as_str!(ErrorKind);

/// The built-in classification on an error. See [`classify_error`](crate::classify_error).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ErrorClass {
    pub(crate) kind: ErrorKind,
    pub(crate) transient: bool,
    pub(crate) unsent: bool,
    /// It is unsent because the user says so, which needs no `retry_unsent`.
    pub(crate) guaranteed: bool,
    /// The HTTP/2 error code with which the server reset the stream.
    pub(crate) reset_code: Option<u32>,
    /// What ran out was the time given to the request, not a connection's.
    pub(crate) expired: bool,
    /// It stands for a 429 or RESOURCE_EXHAUSTED.
    pub(crate) limited: bool,
}

impl ErrorClass {
    pub(crate) const EXPIRED: Self = Self {
        expired: true,
        ..Self::transient(ErrorKind::Timeout)
    };

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether another attempt might do better.
    pub fn is_transient(&self) -> bool {
        self.transient
    }

    /// Whether the error proves that the request never reached the server's application.
    ///
    /// It speaks only of the last hop: if the client follows redirects or resends, an earlier
    /// request may have been processed.
    pub fn is_unsent(&self) -> bool {
        self.unsent
    }

    pub(crate) const fn transient(kind: ErrorKind) -> Self {
        Self {
            kind,
            transient: true,
            unsent: false,
            guaranteed: false,
            reset_code: None,
            expired: false,
            limited: false,
        }
    }

    pub(crate) const fn permanent(kind: ErrorKind) -> Self {
        Self {
            transient: false,
            ..Self::transient(kind)
        }
    }

    pub(crate) const fn unsent_if(mut self, proven: bool) -> Self {
        (self.unsent, self.guaranteed) = (proven, false);
        self
    }
}

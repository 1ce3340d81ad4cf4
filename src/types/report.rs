//! What a caller learns about a call: why it stopped, and what happened on the way.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderValue, StatusCode};

use super::{ErrorKind, Idempotency, Likeness, Origin, Resend, TierPin};

const MAX_HISTORY: usize = 32;
/// A longer wait is reported as this one, which can be added to any clock's time.
const LONGEST_WAIT: Duration = Duration::from_secs(30 * 365 * 24 * 60 * 60);

/// The summary of one call: why it stopped, whether it may have been applied, and when to come back.
///
/// ```
/// use tower_safe_retry::Report;
///
/// fn attempts<B>(response: &http::Response<B>) -> u32 {
///     Report::of(response).map_or(1, Report::attempts)
/// }
/// ```
#[derive(Clone)]
pub struct Report {
    pub(crate) outcome: Outcome,
    pub(crate) attempts: u32,
    /// Whether an attempt of this call may have been applied.
    pub(crate) may_have_applied: bool,
    /// Whether anything but the last attempt in the history may have been applied.
    pub(crate) had_earlier_doubt: bool,
    /// Whether the request was sent before this call, and that send may still be applied.
    pub(crate) has_inherited_doubt: bool,
    pub(crate) is_reconciled: bool,
    pub(crate) retry_after: Option<Duration>,
    /// The longest wait of any endpoint or tier, to which a new call of the same request might go.
    pub(crate) longest_wait: Duration,
    /// The tiers in which a write that has failed may have been applied.
    pub(crate) pins: Vec<TierPin>,
    pub(crate) elapsed: Duration,
    /// What was left of its total timeout.
    #[allow(dead_code, reason = "only the adapter for reqwest reads it")]
    pub(crate) time_left: Option<Duration>,
    pub(crate) queued: Duration,
    pub(crate) history: Vec<AttemptRecord>,
    pub(crate) key: Option<HeaderValue>,
    /// Whether the request may be repeated. `None` if nothing says so, and nothing forbids it.
    pub(crate) idempotency: Option<Idempotency>,
    /// Tells an outer layer whether this is about its own request. A side call has none.
    pub(crate) request: Option<Likeness>,
}

impl Report {
    /// Finds the report on a response, an [`Error`](crate::Error), an error caused by one, a tonic `Status`, or a
    /// `Result` of those.
    ///
    /// A call that succeeds at its first attempt has none, unless pacing has made it wait. So
    /// `None` never means "not applied".
    pub fn of<T: HasReport + ?Sized>(carrier: &T) -> Option<&Report> {
        carrier.find_report()
    }

    /// Why the call stopped.
    pub fn outcome(&self) -> Outcome {
        self.outcome
    }

    /// How many attempts began, hedges included. Zero if the call ended before the first.
    pub fn attempts(&self) -> u32 {
        self.attempts
    }

    /// False only if every attempt is proven to have had no effect.
    ///
    /// Outside gRPC, an error of the client is proof only with
    /// [`Policy::retry_unsent`](crate::Policy::retry_unsent). You can also
    /// [give the proof yourself](crate::Class::NotApplied).
    pub fn may_have_applied(&self) -> bool {
        self.may_have_applied || self.has_inherited_doubt
    }

    /// Whether the lookup of a [`ReconcileLayer`](crate::ReconcileLayer) has settled the call's last doubt,
    /// or has permitted a resend that succeeded.
    pub fn is_reconciled(&self) -> bool {
        self.is_reconciled
    }

    /// How much of the server's `Retry-After` was left when the call ended.
    ///
    /// It is 30 years at most, so adding it to a time does not overflow.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after.map(|wait| wait.min(LONGEST_WAIT))
    }

    /// How long the call took, sleeps included.
    pub fn elapsed(&self) -> Duration {
        self.elapsed
    }

    /// How much of that time it waited in the queue of the [pacing](crate::Pacing) or of a circuit.
    pub fn queued(&self) -> Duration {
        self.queued
    }

    /// The last 32 attempts, in the order in which they ended.
    pub fn history(&self) -> &[AttemptRecord] {
        &self.history
    }

    /// The idempotency key that every attempt carried, whether the caller's or generated.
    pub fn idempotency_key(&self) -> Option<&HeaderValue> {
        self.key.as_ref()
    }

    /// The last attempt that was not cancelled.
    pub(crate) fn last_result(&self) -> Option<&AttemptRecord> {
        AttemptRecord::last_result(&self.history)
    }

    /// Whether the last attempt was refused in a way that the success of an earlier one would explain.
    pub(crate) fn conflicts_with_earlier_attempt(&self) -> bool {
        let is_conflict = |last: &AttemptRecord| match (last.status, last.grpc_code) {
            // NOT_FOUND. From a method of which nothing is declared, it is the usual answer to a read.
            (_, Some(5)) => self.idempotency.is_some(),
            // ALREADY_EXISTS, FAILED_PRECONDITION and ABORTED.
            (_, Some(code)) => matches!(code, 6 | 9 | 10),
            // Many APIs say "already exists" with it. With a key, they repeat their first answer.
            (Some(StatusCode::UNPROCESSABLE_ENTITY), _) => self.key.is_none(),
            (status, _) => status.is_some_and(|it| matches!(it.as_u16(), 404 | 409 | 410 | 412)),
        };
        (self.had_earlier_doubt || self.has_inherited_doubt)
            && self.last_result().is_some_and(is_conflict)
    }

    /// Whether an outer retry would multiply attempts, or ignore a reason to stop. A first attempt
    /// that fails for good, such as a 404, is the outer code's own business.
    pub(crate) fn has_given_up(&self) -> bool {
        match self.outcome {
            Outcome::Success => false,
            Outcome::PermanentFailure => self.attempts > 1,
            _ => true,
        }
    }

    /// Adds the `earlier` sends of the same request, after which a lookup has permitted this one.
    pub(crate) fn follow(&mut self, earlier: Self) {
        self.has_inherited_doubt = earlier.may_have_applied();
        if self.has_inherited_doubt && self.outcome == Outcome::PermanentFailure {
            // The refusal of this send says nothing of the earlier one.
            self.outcome = Outcome::InDoubt;
        }
        self.is_reconciled = self.outcome == Outcome::Success || !self.has_inherited_doubt;
        // This send may never have got as far as an endpoint.
        if self.has_inherited_doubt && !earlier.pins.is_empty() {
            self.pins.clone_from(&earlier.pins);
        }
        self.prepend(earlier);
    }

    /// Counts the attempts of an `earlier` part of the same call.
    pub(crate) fn prepend(&mut self, earlier: Self) {
        for attempt in &mut self.history {
            attempt.number = attempt.number.saturating_add(earlier.attempts);
        }
        self.history.splice(..0, earlier.history);
        AttemptRecord::trim(&mut self.history);
        self.attempts = self.attempts.saturating_add(earlier.attempts);
        self.queued += earlier.queued;
        self.key = self.key.take().or(earlier.key);
    }

    /// Marks the send that follows this call.
    pub(crate) fn resend(&self, is_in_doubt: bool) -> Resend {
        let pins = self.pins.iter().filter(|_| is_in_doubt).copied().collect();
        Resend {
            key: self.key.clone(),
            is_in_doubt,
            is_retry: false,
            time_left: None,
            pins,
        }
    }

    /// That of a response which no layer has given one.
    #[cfg(any(feature = "reqwest-0_12", feature = "reqwest-0_13"))]
    pub(crate) fn of_one_attempt(outcome: Outcome) -> Self {
        Self {
            attempts: 1,
            may_have_applied: true,
            ..Self::unstarted(outcome)
        }
    }

    /// The report of a call that ended before any attempt.
    pub(crate) fn unstarted(outcome: Outcome) -> Self {
        Self {
            outcome,
            attempts: 0,
            may_have_applied: false,
            had_earlier_doubt: false,
            has_inherited_doubt: false,
            is_reconciled: false,
            retry_after: None,
            longest_wait: Duration::ZERO,
            pins: Vec::new(),
            elapsed: Duration::ZERO,
            time_left: None,
            queued: Duration::ZERO,
            history: Vec::new(),
            key: None,
            idempotency: None,
            request: None,
        }
    }
}

impl fmt::Debug for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Report")
            .field("outcome", &self.outcome)
            .field("attempts", &self.attempts)
            .field("may_have_applied", &self.may_have_applied())
            .field("is_reconciled", &self.is_reconciled)
            .field("retry_after", &self.retry_after)
            .field("elapsed", &self.elapsed)
            .field("queued", &self.queued)
            .field("history", &self.history)
            .field("has_key", &self.key.is_some())
            .finish()
    }
}

/// Why a call stopped. Where several reasons hold, the first in this list is given.
///
/// `Display` gives the name in snake case, for logs and metric labels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Outcome {
    /// An attempt succeeded.
    Success,
    /// Sending the request again would fail in the same way.
    PermanentFailure,
    /// The failure is transient, but the request might be applied twice.
    NotIdempotent,
    /// The server asked for a longer wait than this call can afford, or [pacing](crate::Pacing) has
    /// no turn for it in time. See [`Report::retry_after`].
    Deferred,
    /// No attempt is left.
    RetryExhausted,
    /// The request body cannot be sent again.
    BodyNotReplayable,
    /// The deadline passed, or would pass during the backoff.
    DeadlineExceeded,
    /// Too many calls to this origin have been retried recently.
    BudgetExhausted,
    /// The origin or the route is down, and the next attempt was rejected unsent: by the
    /// [`Breaker`](crate::Breaker), or at the end of [`wait_for_ready`](crate::Policy::wait_for_ready).
    /// [`Report::retry_after`] says when the next probe is due.
    ///
    /// It is given before `BudgetExhausted` where both hold.
    CircuitOpen,
    /// A [`Shutdown`](crate::Shutdown) has begun.
    ///
    /// It is given before `DeadlineExceeded` and the later reasons, where they hold too.
    ShuttingDown,
    /// The write may have succeeded, and another attempt would not tell. Read the resource to find out.
    ///
    /// For example, the answer to a DELETE was lost, and the retry got 404. It is given in place
    /// of `PermanentFailure`.
    InDoubt,
}

impl Outcome {
    /// Whether only the call's own limits have ended it.
    pub(crate) fn is_exhaustion(self) -> bool {
        matches!(
            self,
            Self::RetryExhausted
                | Self::DeadlineExceeded
                | Self::BudgetExhausted
                | Self::CircuitOpen
        )
    }

    /// Whether no later attempt could end in another way.
    pub(crate) fn is_permanent(self) -> bool {
        matches!(self, Self::PermanentFailure | Self::InDoubt)
    }

    /// The name in snake case, such as `retry_exhausted`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Success => "success",
            Self::PermanentFailure => "permanent_failure",
            Self::InDoubt => "in_doubt",
            Self::NotIdempotent => "not_idempotent",
            Self::Deferred => "deferred",
            Self::RetryExhausted => "retry_exhausted",
            Self::BodyNotReplayable => "body_not_replayable",
            Self::DeadlineExceeded => "deadline_exceeded",
            Self::BudgetExhausted => "budget_exhausted",
            Self::CircuitOpen => "circuit_open",
            Self::ShuttingDown => "shutting_down",
        }
    }
}

display_as_str!(Outcome);

/// How one attempt ended.
///
/// A response whose body broke has both a status and an error. An attempt that was cancelled
/// because another one won has neither.
#[derive(Clone, Debug, Default)]
pub struct AttemptRecord {
    pub(crate) number: u32,
    pub(crate) is_hedge: bool,
    pub(crate) endpoint: Option<Arc<Origin>>,
    pub(crate) status: Option<StatusCode>,
    pub(crate) grpc_code: Option<u8>,
    pub(crate) error: Option<ErrorKind>,
    pub(crate) elapsed: Duration,
    pub(crate) wait: Option<Duration>,
    /// The server has said not to retry.
    pub(crate) forbids_retry: bool,
}

impl AttemptRecord {
    /// The attempt's number, counted from 1.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// Whether it began while another attempt was still running.
    pub fn is_hedge(&self) -> bool {
        self.is_hedge
    }

    /// The [endpoint](crate::Endpoints) that the attempt went to, such as `http://a:80`.
    pub fn endpoint(&self) -> Option<&str> {
        self.endpoint.as_deref().map(Origin::as_str)
    }

    /// The HTTP status, if a response head arrived.
    pub fn status(&self) -> Option<StatusCode> {
        self.status
    }

    /// The gRPC status code that a failure of a gRPC call carried or maps to.
    pub fn grpc_code(&self) -> Option<u8> {
        self.grpc_code
    }

    /// The kind of error, if there was one.
    pub fn error(&self) -> Option<ErrorKind> {
        self.error
    }

    /// How long the attempt ran.
    pub fn elapsed(&self) -> Duration {
        self.elapsed
    }

    /// The sleep that followed. The observer learns of it later, from an event of its own.
    pub fn wait(&self) -> Option<Duration> {
        self.wait
    }

    /// Drops the oldest attempts of a `history` that is too long.
    pub(crate) fn trim(history: &mut Vec<AttemptRecord>) {
        history.drain(..history.len().saturating_sub(MAX_HISTORY));
    }

    /// The last attempt in `history` that was not cancelled.
    pub(crate) fn last_result(history: &[Self]) -> Option<&Self> {
        history
            .iter()
            .rfind(|attempt| attempt.status.is_some() || attempt.error.is_some())
    }
}

/// The types that [`Report::of`] can search. Sealed.
///
/// They are `http::Response`, [`Error`](crate::Error) and boxed or borrowed `dyn Error`; and with their
/// features, the responses and errors of tonic, reqwest and reqwest-middleware; and a `Result` of
/// any of these, or of [`Policy::run`](crate::Policy::run).
pub trait HasReport: FindReport {}

impl<T: FindReport + ?Sized> HasReport for T {}

/// Public in name only, which is what seals [`HasReport`].
pub trait FindReport {
    #[doc(hidden)]
    fn find_report(&self) -> Option<&Report>;
}

impl<T: FindReport + ?Sized> FindReport for &T {
    fn find_report(&self) -> Option<&Report> {
        T::find_report(self)
    }
}

impl<T: FindReport + ?Sized> FindReport for Box<T> {
    fn find_report(&self) -> Option<&Report> {
        T::find_report(self)
    }
}

impl<T: FindReport, E: FindReport> FindReport for Result<T, E> {
    fn find_report(&self) -> Option<&Report> {
        self.as_ref().map_or_else(E::find_report, T::find_report)
    }
}

/// What [`Policy::run`](crate::Policy::run) returns.
impl<T> FindReport for (T, Report) {
    fn find_report(&self) -> Option<&Report> {
        Some(&self.1)
    }
}

impl<B> FindReport for http::Response<B> {
    fn find_report(&self) -> Option<&Report> {
        self.extensions().get()
    }
}

//! The request extensions that the layer reads and writes.

use std::time::Duration;

use http::HeaderValue;

use super::TierPin;
use crate::rt::{Instant, after};

/// A request extension that says whether the request may be repeated. It outranks method and key.
///
/// ```
/// use tower_safe_retry::Idempotency;
///
/// // A search that uses POST only because its query is long.
/// let request = http::Request::post("/search").extension(Idempotency::Idempotent).body(());
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Idempotency {
    /// Applying the request twice, even at the same time, does no more than applying it once.
    Idempotent,
    /// The request is sent again only on proof that it had no effect.
    NotIdempotent,
}

/// A request extension that says that an earlier process may have sent this write.
///
/// Set it when you take up unfinished work after a crash. A request that is safe to repeat is sent,
/// but only to the primary [tier](crate::Endpoints), and stays in doubt if it fails. A generated key
/// does not make it safe.
///
/// Any other is not sent until the lookup of a [`ReconcileLayer`](crate::ReconcileLayer) says that it
/// was not applied or is cancelled. Without that layer the call ends as
/// [`NotIdempotent`](crate::Outcome::NotIdempotent), with no attempt, in doubt.
///
/// | The request is | With `ReconcileLayer` | Without it |
/// |---|---|---|
/// | not safe to repeat | The lookup runs first, and only `NotApplied` or `Cancelled` lets it be sent. | It is not sent. The call ends as `not_idempotent`, in doubt. |
/// | safe to repeat | It is sent, and looked up if it fails. | It is sent, and stays in doubt if it fails. |
///
/// A key that this process has generated does not make it safe, since the earlier process used another. It
/// does not go to a fallback while it is in doubt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct PreviouslySent;

/// Marks a request that a layer outside the retry layer sends again, as a new call.
#[derive(Clone)]
pub(crate) struct Resend {
    /// The key of the last send, which may have been generated.
    pub(crate) key: Option<HeaderValue>,
    /// Whether an earlier send may still be applied. The request must then stay in its tier.
    pub(crate) is_in_doubt: bool,
    /// The tiers of the sends that are in doubt, as far as they were made by this process.
    pub(crate) pins: Vec<TierPin>,
    /// Whether the budget pays for it, as for a retry.
    pub(crate) is_retry: bool,
    /// What remains of the total timeout, if the call goes on from a redirect.
    pub(crate) time_left: Option<Duration>,
}

/// A request extension that passes the caller's own deadline on.
///
/// The call ends at this or at its total timeout, whichever is earlier. Once the deadline has
/// passed, nothing is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Deadline(Instant);

impl Deadline {
    /// A deadline at `instant`, which is tokio's or std's.
    pub fn at(instant: impl Into<Instant>) -> Self {
        Self(instant.into())
    }

    /// A deadline `span` from now.
    pub fn after(span: Duration) -> Self {
        Self(after(Instant::now(), span))
    }

    /// When the call must end.
    pub fn instant(self) -> Instant {
        self.0
    }

    /// Runs `work`, whose calls inherit this `deadline`.
    pub(crate) fn pass_on<T>(deadline: Option<Self>, work: impl FnOnce() -> T) -> T {
        INHERITED.sync_scope(deadline, work)
    }

    /// Lets `work` inherit what a call would now, although it runs on another task.
    #[cfg(all(
        feature = "blocking",
        any(feature = "reqwest-0_12", feature = "reqwest-0_13")
    ))]
    pub(crate) fn pass_on_to<F: Future>(work: F) -> impl Future<Output = F::Output> {
        INHERITED.scope(Self::inherited(), work)
    }

    /// The deadline of the handler that is running, if a `DeadlineLayer` has given it one.
    pub(crate) fn inherited() -> Option<Self> {
        INHERITED.try_get().ok()?
    }
}

tokio::task_local! {
    static INHERITED: Option<Deadline>;
}

/// The extension on each retry and hedge, for inner layers to read. A first attempt has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Attempt(pub(crate) u32);

impl Attempt {
    /// The attempt's number: 2 for the first retry.
    pub fn number(self) -> u32 {
        self.0
    }
}

/// Gives the events of a call the id that an outer layer has chosen for it.
#[derive(Clone, Copy)]
pub(crate) struct CallId(pub(crate) u64);

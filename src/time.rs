//! The clock and the timer. All time is tokio's, so that paused time controls the whole crate.

use std::time::Duration;

pub(crate) use tokio::time::Instant;

/// Stands in for "never": every platform's clock can count this far.
const FOREVER: Duration = Duration::from_secs(30 * 365 * 24 * 60 * 60);

/// `start + span`, saturating.
#[inline]
pub(crate) fn after(start: Instant, span: Duration) -> Instant {
    start + span.min(FOREVER)
}

/// The earlier of two instants, where `None` is never.
#[inline]
pub(crate) fn earlier(a: Option<Instant>, b: Option<Instant>) -> Option<Instant> {
    match (a, b) {
        (Some(a), Some(b)) => Some(a.min(b)),
        _ => a.or(b),
    }
}

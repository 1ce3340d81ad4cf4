//! The clock and the timer. All time is tokio's, so that paused time controls the whole crate.

use std::cell::OnceCell;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use pin_project_lite::pin_project;
use tokio::task::coop::{has_budget_remaining, unconstrained};
pub(crate) use tokio::time::Instant;
use tokio::time::{Sleep, sleep_until};

/// Stands in for "never": every platform's clock can count this far.
const FOREVER: Duration = Duration::from_secs(30 * 365 * 24 * 60 * 60);

/// The current time, read when it is first needed. Most successes never need it.
#[derive(Default)]
pub(crate) struct LazyNow(OnceCell<Instant>);

impl LazyNow {
    #[inline(never)]
    pub(crate) fn get(&self) -> Instant {
        *self.0.get_or_init(Instant::now)
    }
}

impl From<Instant> for LazyNow {
    fn from(now: Instant) -> Self {
        Self(now.into())
    }
}

/// A time in the future, as a start and a span.
///
/// Adding to an [`Instant`] is slow, and the timeouts of a first attempt share their start. In this
/// form they can be compared without any addition.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Expiry {
    start: Instant,
    span: Duration,
}

impl Expiry {
    #[inline]
    pub(crate) fn after(start: Instant, span: Duration) -> Self {
        Self { start, span }
    }

    #[inline]
    pub(crate) fn at(start: Instant) -> Self {
        Self::after(start, Duration::ZERO)
    }

    /// The earlier of the two, where `None` is never.
    #[inline(always)]
    pub(crate) fn earlier(a: Option<Self>, b: Option<Self>) -> Option<Self> {
        match (a, b) {
            (Some(a), Some(b)) if a.start == b.start => {
                Some(Self::after(a.start, a.span.min(b.span)))
            }
            (Some(a), Some(b)) => Some(Self::at(a.instant().min(b.instant()))),
            _ => a.or(b),
        }
    }

    #[inline]
    pub(crate) fn instant(self) -> Instant {
        after(self.start, self.span)
    }

    #[inline]
    pub(crate) fn has_passed(self, now: Instant) -> bool {
        if now == self.start {
            self.span.is_zero()
        } else {
            self.instant() <= now
        }
    }
}

pin_project! {
    /// A timer that costs nothing until it is first polled.
    #[derive(Debug)]
    pub(crate) struct Timer {
        #[pin]
        sleep: Option<Sleep>,
    }
}

impl Timer {
    #[inline]
    pub(crate) const fn new() -> Self {
        Self { sleep: None }
    }

    /// Waits until `expiry`, which is read only if the timer is not running. `None` is never.
    #[inline]
    pub(crate) fn poll_until(
        self: Pin<&mut Self>,
        expiry: impl FnOnce() -> Option<Instant>,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        let mut sleep = self.project().sleep;
        if sleep.is_none()
            && let Some(expiry) = expiry()
        {
            sleep.set(Some(sleep_until(expiry)));
        }
        match sleep.as_pin_mut() {
            Some(sleep) if has_budget_remaining() => sleep.poll(cx),
            // A service that uses up the task's cooperative budget in each poll must not starve the timer.
            Some(sleep) => poll_unconstrained(sleep, cx),
            None => Poll::Pending,
        }
    }

    #[inline]
    pub(crate) fn stop(self: Pin<&mut Self>) {
        self.project().sleep.set(None);
    }
}

#[cold]
fn poll_unconstrained(sleep: Pin<&mut Sleep>, cx: &mut Context<'_>) -> Poll<()> {
    Pin::new(&mut unconstrained(sleep)).poll(cx)
}

/// Runs `future` until `expiry`, where `None` is never. Returns `None` if time ran out.
pub(crate) async fn run_until<F: Future>(expiry: Option<Instant>, future: F) -> Option<F::Output> {
    match expiry {
        Some(expiry) => tokio::time::timeout_at(expiry, future).await.ok(),
        None => Some(future.await),
    }
}

/// `start + span`, saturating.
#[inline]
pub(crate) fn after(start: Instant, span: Duration) -> Instant {
    start
        + if span.as_secs() < FOREVER.as_secs() {
            span
        } else {
            FOREVER
        }
}

/// The earlier of two instants, where `None` is never.
#[inline]
pub(crate) fn earlier(a: Option<Instant>, b: Option<Instant>) -> Option<Instant> {
    match (a, b) {
        (Some(a), Some(b)) => Some(a.min(b)),
        _ => a.or(b),
    }
}

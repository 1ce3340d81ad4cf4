//! The clock and the timer. All time is tokio's, so that paused time controls the whole crate.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use pin_project_lite::pin_project;
use tokio::runtime::Handle;
use tokio::task::coop::unconstrained;
pub(crate) use tokio::time::Instant;
use tokio::time::{Sleep, sleep_until};

/// Stands in for "never": every platform's clock can count this far.
const FOREVER: Duration = Duration::from_secs(30 * 365 * 24 * 60 * 60);

pin_project! {
    /// A timer that costs nothing until it is first polled.
    #[derive(Debug)]
    pub(crate) struct Timer {
        #[pin]
        sleep: Option<Sleep>,
    }
}

impl Timer {
    pub(crate) const fn new() -> Self {
        Self { sleep: None }
    }

    /// The time that it was last polled for, unless it was stopped since.
    pub(crate) fn expiry(&self) -> Option<Instant> {
        self.sleep.as_ref().map(Sleep::deadline)
    }

    /// Waits until `expiry`, where `None` is never.
    pub(crate) fn poll_until(
        self: Pin<&mut Self>,
        expiry: Option<Instant>,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        let has_changed = self.expiry() != expiry;
        let mut sleep = self.project().sleep;
        if has_changed {
            sleep.set(expiry.map(sleep_until));
        }
        match sleep.as_pin_mut() {
            // A service that uses up the task's cooperative budget in each poll must not starve the timer.
            Some(sleep) => Pin::new(&mut unconstrained(sleep)).poll(cx),
            None => Poll::Pending,
        }
    }

    pub(crate) fn stop(self: Pin<&mut Self>) {
        self.project().sleep.set(None);
    }
}

/// A timer that calls a waker, so that no task has to poll it.
pub(crate) struct Alarm(Pin<Box<Sleep>>);

impl Alarm {
    /// `None` if `at` has passed, or if there is no runtime or it is shutting down.
    pub(crate) fn set(at: Instant, waker: &Waker) -> Option<Self> {
        Handle::try_current().ok()?;
        let mut sleep = Box::pin(sleep_until(at));
        // On a runtime that is shutting down, a poll panics, whereas a reset marks it as elapsed.
        sleep.as_mut().reset(at);
        if sleep.is_elapsed() {
            return None;
        }
        let polled = Pin::new(&mut unconstrained(&mut sleep)).poll(&mut Context::from_waker(waker));
        polled.is_pending().then_some(Self(sleep))
    }

    /// Whether it is still to ring, after `now` and by `latest`.
    pub(crate) fn rings_between(&self, now: Instant, latest: Instant) -> bool {
        !self.0.is_elapsed() && now < self.0.deadline() && self.0.deadline() <= latest
    }
}

/// `start + span`, saturating.
pub(crate) fn after(start: Instant, span: Duration) -> Instant {
    start + span.min(FOREVER)
}

/// The earlier of two instants or timeouts, where `None` is never.
pub(crate) fn earlier<T: Ord + Copy>(a: Option<T>, b: Option<T>) -> Option<T> {
    match (a, b) {
        (Some(a), Some(b)) => Some(a.min(b)),
        _ => a.or(b),
    }
}

//! The only clock, timers and tasks of the crate. `.ci/imports.py` bans tokio's elsewhere.
//!
//! They have two sides with the same names: tokio's, and the browser's. The browser is the target
//! `wasm32-unknown-unknown`, which is the one whose `target_os` is `unknown`.

#[cfg(target_os = "unknown")]
mod browser;
#[cfg(not(target_os = "unknown"))]
mod native;

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use pin_project_lite::pin_project;
use tokio::task::coop::unconstrained;

#[cfg(target_os = "unknown")]
pub(crate) use self::browser::*;
#[cfg(not(target_os = "unknown"))]
pub(crate) use self::native::*;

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

/// Returns to whoever polls it, once. Unlike tokio's yield, it lets no other task go first.
pub(crate) async fn yield_once() {
    let mut has_yielded = false;
    std::future::poll_fn(|cx| match std::mem::replace(&mut has_yielded, true) {
        true => std::task::Poll::Ready(()),
        false => {
            cx.waker().wake_by_ref();
            std::task::Poll::Pending
        }
    })
    .await
}

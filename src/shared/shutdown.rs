//! The user's signal to stop retrying.

use std::panic::{RefUnwindSafe, UnwindSafe};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll};

use tokio::sync::Notify;
use tokio::sync::futures::OwnedNotified;

/// A signal that ends calls gracefully, for [`Policy::shutdown`](crate::Policy::shutdown).
///
/// Once it has begun, no attempt starts. A call that sleeps, is held or waits for readiness ends at
/// once as [`ShuttingDown`](crate::Outcome::ShuttingDown), and its report says whether it may have
/// been applied. An attempt that is running may finish, within its timeouts.
///
/// Clones share the signal.
///
/// ```
/// use tower_safe_retry::{Policy, SafeRetryLayer, Shutdown};
///
/// let shutdown = Shutdown::new();
/// let layer = SafeRetryLayer::new(Policy::new().shutdown(shutdown.clone()));
///
/// // Later, on SIGTERM:
/// shutdown.begin();
/// ```
#[derive(Clone, Debug, Default)]
pub struct Shutdown {
    has_begun: Arc<AtomicBool>,
    begins: Arc<Notify>,
}

/// A place among those that a shutdown wakes. A clone has none yet.
#[derive(Debug, Default)]
pub(crate) struct ShutdownListener(Option<Pin<Box<OwnedNotified>>>);

impl Shutdown {
    /// A signal that has not been given.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives the signal. It cannot be taken back.
    pub fn begin(&self) {
        self.has_begun.store(true, SeqCst);
        self.begins.notify_waiters();
    }

    pub(crate) fn has_begun(&self) -> bool {
        self.has_begun.load(SeqCst)
    }
}

impl ShutdownListener {
    /// Waits for the `signal`, if there is one.
    pub(crate) fn poll(&mut self, signal: &Option<Shutdown>, cx: &mut Context<'_>) -> Poll<()> {
        let Some(signal) = signal else {
            return Poll::Pending;
        };
        // Made before the flag is read, so that a signal in between is not missed.
        let begins = || Box::pin(signal.begins.clone().notified_owned());
        let notified = self.0.get_or_insert_with(begins);
        if signal.has_begun() {
            return Poll::Ready(());
        }
        notified.as_mut().poll(cx)
    }
}

impl Clone for ShutdownListener {
    fn clone(&self) -> Self {
        Self::default()
    }
}

// A panic cannot leave it half changed.
impl UnwindSafe for ShutdownListener {}
impl RefUnwindSafe for ShutdownListener {}

//! All time is tokio's, so that paused time controls the whole crate.
//!
//! Calls on several runtimes may share one layer, and a runtime may go idle or end. So an [`Alarm`] and
//! a [`Task`] serve from whichever of those runtimes is running.

mod alarm;
mod task;
#[cfg(all(
    feature = "blocking",
    any(feature = "reqwest-0_12", feature = "reqwest-0_13")
))]
mod thread;
mod tick;

pub(crate) use std::marker::Send as MaybeSend;
use std::time::{Duration, SystemTime};

pub(crate) use tokio::task::JoinHandle;
pub(crate) use tokio::time::{Instant, Sleep};

pub(crate) use self::alarm::Alarm;
pub(crate) use self::task::{Aborted, Task, isolated};
#[cfg(all(
    feature = "blocking",
    any(feature = "reqwest-0_12", feature = "reqwest-0_13")
))]
pub(crate) use self::thread::Background;
pub(crate) use self::tick::Tick;

/// An alarm or a task serves from at most this many runtimes.
const MAX_RUNTIMES: usize = 256;

pub(crate) fn wall_clock() -> SystemTime {
    SystemTime::now()
}

/// A future of the user's, as the engine keeps it.
pub(crate) fn sendable<F: Future + MaybeSend>(future: F) -> F {
    future
}

pub(crate) fn sleep(span: Duration) -> Sleep {
    tokio::time::sleep(span)
}

pub(crate) fn sleep_until(end: Instant) -> Sleep {
    tokio::time::sleep_until(end)
}

/// The result of `work`, unless that takes longer than `limit`.
pub(crate) async fn timeout<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    tokio::time::timeout(limit, work).await.ok()
}

pub(crate) fn spawn_blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> JoinHandle<T> {
    tokio::task::spawn_blocking(work)
}

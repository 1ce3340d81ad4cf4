//! Logins, lookups and health checks go first, so that they never wait behind the calls that wait for them.

tokio::task_local! {
    static GOES_FIRST: ();
}

/// Runs some `work`, whose calls go to the front of any queue.
pub(crate) async fn going_first<F: Future>(work: impl FnOnce() -> F) -> F::Output {
    GOES_FIRST.scope((), async { work().await }).await
}

/// Whether a call that is made now is part of such work.
pub(super) fn goes_first() -> bool {
    GOES_FIRST.try_get().is_ok()
}

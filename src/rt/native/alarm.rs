//! A timer that calls a waker, so that no task has to poll it.

use std::pin::Pin;
use std::task::{Context, Waker};

use tokio::runtime::Handle;
use tokio::task::coop::unconstrained;
use tokio::time::Sleep;

use super::{Instant, MAX_RUNTIMES, sleep_until};

/// It rings on each runtime that has joined it, since any of them may be idle.
#[derive(Default)]
pub(crate) struct Alarm(Vec<(Handle, Option<Pin<Box<Sleep>>>)>);

impl Alarm {
    /// Adds the current runtime, if there is one.
    pub(crate) fn join(&mut self) {
        if let Ok(current) = Handle::try_current()
            && self.0.len() < MAX_RUNTIMES
            && self
                .0
                .iter()
                .all(|(runtime, _)| runtime.id() != current.id())
        {
            self.0.push((current, None));
        }
    }

    /// Sees that it rings after `now` and by `latest`. False if it cannot: that time has passed, or
    /// all its runtimes have ended.
    pub(crate) fn ring_by(
        &mut self,
        now: Instant,
        latest: Instant,
        waker: impl Fn() -> Waker,
    ) -> bool {
        // A call may be dropped by a thread that is ending, where entering a runtime panics.
        if Handle::try_current().is_err_and(|error| error.is_thread_local_destroyed()) {
            self.0.clear();
        }
        self.0.retain_mut(|(runtime, sleep)| {
            let is_set = |it: &mut Pin<Box<Sleep>>| {
                !it.is_elapsed() && now < it.deadline() && it.deadline() <= latest
            };
            if !sleep.as_mut().is_some_and(is_set) {
                let _entered = runtime.enter();
                *sleep = start(latest, &waker());
            }
            // A runtime that cannot set a time in the future has ended.
            sleep.is_some() || Instant::now() >= latest
        });
        self.0.iter().all(|(_, sleep)| sleep.is_some()) && self.has_runtime()
    }

    /// Stops it. Its runtimes stay.
    pub(crate) fn stop(&mut self) {
        self.0.iter_mut().for_each(|(_, sleep)| *sleep = None);
    }

    pub(crate) fn has_runtime(&self) -> bool {
        !self.0.is_empty()
    }
}

/// `None` if `at` has passed, or the runtime is shutting down.
pub(super) fn start(at: Instant, waker: &Waker) -> Option<Pin<Box<Sleep>>> {
    let mut sleep = Box::pin(sleep_until(at));
    // On a runtime that is shutting down, a poll panics, whereas a reset marks it as elapsed.
    sleep.as_mut().reset(at);
    if sleep.is_elapsed() {
        return None;
    }
    let polled = Pin::new(&mut unconstrained(&mut sleep)).poll(&mut Context::from_waker(waker));
    polled.is_pending().then_some(sleep)
}

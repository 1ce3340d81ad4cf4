//! The clock, timers and tasks of a page or a worker, which has one thread and no runtime to lose.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, SystemTime};

use futures_timer::Delay;
use send_wrapper::SendWrapper;
use tokio::sync::oneshot;
pub(crate) use web_time::Instant;

use super::after;

/// `setTimeout` fires at once if its milliseconds do not fit in 31 bits.
pub(crate) const LONGEST_TIMEOUT: Duration = Duration::from_millis(i32::MAX as u64);

/// `Send` on other targets. The browser's futures are not.
pub trait MaybeSend {}

impl<T> MaybeSend for T {}

#[derive(Debug)]
pub(crate) struct Sleep {
    end: Instant,
    delay: Option<Delay>,
}

/// A timer that calls a waker, so that no task has to poll it.
#[derive(Default)]
pub(crate) struct Alarm(Option<Sleep>);

/// A browser's timers take no lock, so each call sets its own at once.
#[derive(Default)]
pub(crate) struct Tick(());

/// Work in the background. Dropping it ends the work.
pub(crate) struct Task {
    work: Option<Box<dyn FnOnce() + Send + Sync>>,
    /// The work has the other end.
    alive: oneshot::Sender<()>,
}

/// Why [`isolated`] work has no result.
pub(crate) enum Aborted {
    /// It does not happen, since a panic ends the whole module here.
    Panicked,
    TimedOut,
}

pub(crate) fn wall_clock() -> SystemTime {
    let since_epoch = web_time::SystemTime::UNIX_EPOCH.elapsed();
    SystemTime::UNIX_EPOCH + since_epoch.unwrap_or_default()
}

/// A future of the user's, as the engine keeps it.
pub(crate) fn sendable<F: Future>(future: F) -> SendWrapper<F> {
    SendWrapper::new(future)
}

pub(crate) fn sleep(span: Duration) -> Sleep {
    sleep_until(after(Instant::now(), span))
}

pub(crate) fn sleep_until(end: Instant) -> Sleep {
    Sleep { end, delay: None }
}

/// The result of `work`, unless that takes longer than `limit`.
pub(crate) async fn timeout<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    unless(sleep(limit), work).await
}

pub(crate) async fn isolated<T>(
    limit: Duration,
    work: impl Future<Output = T>,
) -> Result<T, Aborted> {
    timeout(limit, work).await.ok_or(Aborted::TimedOut)
}

async fn unless<T>(stop: impl Future, work: impl Future<Output = T>) -> Option<T> {
    let (mut stop, mut work) = (pin!(stop), pin!(work));
    let poll = |cx: &mut Context<'_>| match work.as_mut().poll(cx) {
        Poll::Ready(value) => Poll::Ready(Some(value)),
        Poll::Pending => stop.as_mut().poll(cx).map(|_| None),
    };
    poll_fn(poll).await
}

impl Sleep {
    pub(crate) fn deadline(&self) -> Instant {
        self.end
    }
}

impl Future for Sleep {
    type Output = ();

    /// A browser's timer counts whole milliseconds on another clock, and so may fire early.
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        while let Some(left) = Some(self.end - Instant::now()).filter(|it| !it.is_zero()) {
            let span = (left + Duration::from_millis(1)).min(LONGEST_TIMEOUT);
            ready!(Pin::new(self.delay.get_or_insert_with(|| Delay::new(span))).poll(cx));
            self.delay = None;
        }
        Poll::Ready(())
    }
}

impl Drop for Sleep {
    /// A timer that is dropped calls its waker. That of an alarm takes a lock which is held by then.
    fn drop(&mut self) {
        if let Some(delay) = &mut self.delay {
            let _ = Pin::new(delay).poll(&mut Context::from_waker(Waker::noop()));
        }
    }
}

impl Tick {
    pub(crate) fn poll(&mut self, _: Instant, _: Instant, _: &mut Context<'_>) -> Poll<()> {
        Poll::Ready(())
    }
}

impl Alarm {
    pub(crate) fn join(&mut self) {}

    /// Sees that it rings after `now` and by `latest`. False if that time has passed.
    pub(crate) fn ring_by(
        &mut self,
        now: Instant,
        latest: Instant,
        waker: impl Fn() -> Waker,
    ) -> bool {
        self.0.take_if(|it| it.end <= now || latest < it.end);
        let sleep = self.0.get_or_insert_with(|| sleep_until(latest));
        Pin::new(sleep)
            .poll(&mut Context::from_waker(&waker()))
            .is_pending()
    }

    pub(crate) fn stop(&mut self) {
        self.0 = None;
    }

    pub(crate) fn has_runtime(&self) -> bool {
        true
    }
}

impl Task {
    /// The work starts with the first [`join`](Self::join).
    pub(crate) fn new<F>(start: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = ()> + 'static,
    {
        let (alive, dropped) = oneshot::channel();
        let work = move || {
            wasm_bindgen_futures::spawn_local(async move {
                _ = unless(dropped, async { start().await }).await
            })
        };
        Self {
            work: Some(Box::new(work)),
            alive,
        }
    }

    pub(crate) fn join(&mut self) {
        self.work.take().into_iter().for_each(|work| work());
    }

    pub(crate) fn is_done(&self) -> bool {
        self.alive.is_closed()
    }
}

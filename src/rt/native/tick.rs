//! One timer for all the calls that start on a thread within a second.
//!
//! A timer of tokio's takes its runtime's lock when it is set, and again when it is dropped. Most calls end
//! long before theirs is due. So a call first waits with the others for the next tick, and sets a timer of its
//! own only if it outlasts that.

use std::cell::RefCell;
use std::mem;
use std::pin::Pin;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use slab::Slab;
use tokio::runtime::{Handle, Id};

use super::{Instant, Sleep, alarm};
use crate::sync::lock;

const PERIOD: Duration = Duration::from_secs(1);

thread_local! {
    static NEXT: RefCell<Weak<Shared>> = const { RefCell::new(Weak::new()) };
}

/// One call's wait for a tick.
#[derive(Default)]
pub(crate) struct Tick {
    /// With the key of the call's waker. Absent if the first poll has found no tick for it.
    place: Option<(Arc<Shared>, usize)>,
    is_polled: bool,
}

struct Shared {
    at: Instant,
    /// The runtime of its timer. Another may be idle, and so must not be relied on.
    runtime: Id,
    /// Absent once it has rung. Until then, the waker of its timer keeps it alive.
    waiting: Mutex<Option<Waiting>>,
}

#[derive(Default)]
struct Waiting {
    wakers: Slab<Waker>,
    timer: Option<Pin<Box<Sleep>>>,
}

impl Tick {
    /// Waits for the tick of a call that `started` then. Ready at once if none comes by the time that is `due`.
    pub(crate) fn poll(
        &mut self,
        started: Instant,
        due: Instant,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        if !mem::replace(&mut self.is_polled, true) {
            self.place = join(started, due, cx.waker());
            return self
                .place
                .as_ref()
                .map_or(Poll::Ready(()), |_| Poll::Pending);
        }
        let replace =
            |wakers: &mut Slab<_>, key| mem::replace(&mut wakers[key], cx.waker().clone());
        self.swap_waker(replace)
            .map_or(Poll::Ready(()), |_| Poll::Pending)
    }

    /// Returns the old waker, unless the tick has passed. It is dropped outside the lock, since the last
    /// waker of a task may drop other calls.
    fn swap_waker(&self, swap: impl FnOnce(&mut Slab<Waker>, usize) -> Waker) -> Option<Waker> {
        let (shared, key) = self.place.as_ref()?;
        Some(swap(&mut lock(&shared.waiting).as_mut()?.wakers, *key))
    }
}

impl Drop for Tick {
    fn drop(&mut self) {
        self.swap_waker(Slab::remove);
    }
}

fn join(started: Instant, due: Instant, waker: &Waker) -> Option<(Arc<Shared>, usize)> {
    let runtime = Handle::try_current().ok()?.id();
    let next = NEXT.try_with(|next| next.borrow().upgrade()).ok()?;
    let next = next.filter(|it| started < it.at);
    let shared = next.or_else(|| Shared::start(runtime, started + PERIOD))?;
    if shared.runtime != runtime || due < shared.at {
        return None;
    }
    let key = lock(&shared.waiting).as_mut()?.wakers.insert(waker.clone());
    Some((shared, key))
}

impl Shared {
    /// Makes the thread's next tick. `None` if it has passed already.
    fn start(runtime: Id, at: Instant) -> Option<Arc<Self>> {
        let waiting = Mutex::new(Some(Waiting::default()));
        let shared = Arc::new(Self {
            at,
            runtime,
            waiting,
        });
        let timer = alarm::start(at, &shared.clone().into())?;
        lock(&shared.waiting).as_mut()?.timer = Some(timer);
        NEXT.set(Arc::downgrade(&shared));
        Some(shared)
    }
}

/// A runtime that ends rings all its timers, so no tick outlives it.
impl Wake for Shared {
    fn wake(self: Arc<Self>) {
        let waiting = lock(&self.waiting).take().unwrap_or_default();
        waiting
            .wakers
            .into_iter()
            .for_each(|(_, waker)| waker.wake());
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;
    use std::sync::atomic::AtomicU32;
    use std::sync::atomic::Ordering::Relaxed;

    use tokio::runtime::{Builder, Runtime};

    use super::*;
    use crate::rt::sleep;
    use crate::testing::{ms, secs};

    #[derive(Default)]
    struct Wakes(AtomicU32);

    impl Wake for Wakes {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Relaxed);
        }
    }

    fn poll(tick: &mut Tick, wakes: &Arc<Wakes>) -> Poll<()> {
        let (now, waker) = (Instant::now(), wakes.clone().into());
        tick.poll(now, now + secs(15), &mut Context::from_waker(&waker))
    }

    /// How long a call waits for the tick, if its own time is up `within` this.
    async fn wait(within: Duration) -> Duration {
        let (mut tick, now) = (Tick::default(), Instant::now());
        poll_fn(|cx| tick.poll(now, now + within, cx)).await;
        now.elapsed()
    }

    fn runtime() -> Runtime {
        Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build()
            .unwrap()
    }

    #[tokio::test(start_paused = true)]
    async fn calls_share_a_tick_unless_their_time_is_up_before_it() {
        let later = |within| async move {
            sleep(ms(300)).await;
            wait(within).await
        };
        let waits = tokio::join!(wait(secs(15)), later(ms(700)), later(ms(699)));
        assert_eq!(waits, (PERIOD, ms(700), ms(0)));
        assert_eq!(wait(secs(15)).await, PERIOD);
    }

    #[tokio::test(start_paused = true)]
    async fn only_the_latest_waker_of_a_call_that_still_waits_is_kept() {
        let [old, new, dropped] = [(); 3].map(|()| Arc::new(Wakes::default()));
        let mut tick = Tick::default();
        assert!(poll(&mut tick, &old).is_pending() && poll(&mut tick, &new).is_pending());
        assert!(poll(&mut Tick::default(), &dropped).is_pending());
        assert_eq!([&old, &new, &dropped].map(Arc::strong_count), [1, 2, 1]);
        sleep(2 * PERIOD).await;
        assert_eq!(
            [&old, &new, &dropped].map(|it| it.0.load(Relaxed)),
            [0, 1, 0]
        );
        assert!(poll(&mut tick, &new).is_ready());
    }

    #[test]
    fn no_call_waits_for_the_tick_of_a_runtime_that_is_idle_or_has_ended() {
        let (idle, other, wakes) = (runtime(), runtime(), Arc::default());
        let mut tick = Tick::default();
        assert!(
            idle.block_on(async { poll(&mut tick, &wakes) })
                .is_pending()
        );
        assert!(
            other
                .block_on(async { poll(&mut Tick::default(), &wakes) })
                .is_ready()
        );
        drop(idle);
        assert_eq!(wakes.0.load(Relaxed), 1);
        assert!(other.block_on(async { poll(&mut tick, &wakes) }).is_ready());
        drop(tick);
        assert_eq!(other.block_on(wait(secs(15))), PERIOD);
    }
}

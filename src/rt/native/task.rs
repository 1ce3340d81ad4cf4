//! Work in the background, on which calls of several runtimes may depend.
//!
//! This is failover with hot standbys. The first runtime that needs the work runs it. Each further
//! one watches that runtime, and starts the work afresh if it stops answering. The running future
//! cannot be moved instead, since its sockets and timers belong to the runtime that made them.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Poll;
use std::time::Duration;

use tokio::runtime::{Handle, Id};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::{MAX_RUNTIMES, sleep, timeout};

/// A runtime counts as idle if it has not run an empty task in this time.
const PATIENCE: Duration = Duration::from_secs(1);
const PING_INTERVAL: Duration = Duration::from_millis(250);

type Work = Pin<Box<dyn Future<Output = ()> + Send>>;

/// Dropping it ends the work.
pub(crate) struct Task {
    job: Arc<Job>,
    /// One task on each runtime.
    workers: Vec<(Id, JoinSet<()>)>,
}

struct Job {
    start: Box<dyn Fn() -> Work + Send + Sync>,
    /// The runtime that runs the work.
    owner: watch::Sender<Option<Handle>>,
    is_done: AtomicBool,
}

/// Why [`isolated`] work has no result.
pub(crate) enum Aborted {
    Panicked,
    TimedOut,
}

impl Task {
    /// The work starts with the first [`join`](Self::join).
    pub(crate) fn new<F>(start: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let job = Job {
            start: Box::new(move || Box::pin(start())),
            owner: watch::Sender::new(None),
            is_done: AtomicBool::new(false),
        };
        Self {
            job: Arc::new(job),
            workers: Vec::new(),
        }
    }

    /// Lets the current runtime run the work, or stand by for it. Outside a runtime it does nothing.
    pub(crate) fn join(&mut self) {
        let Ok(runtime) = Handle::try_current() else {
            return;
        };
        if self.workers.iter().any(|(id, _)| *id == runtime.id()) {
            return;
        }
        self.workers
            .retain_mut(|(_, worker)| worker.try_join_next().is_none());
        if self.workers.len() == MAX_RUNTIMES {
            self.workers.remove(0);
        }
        let mut worker = JoinSet::new();
        worker.spawn(self.job.clone().serve(runtime.clone()));
        self.workers.push((runtime.id(), worker));
    }

    pub(crate) fn is_done(&self) -> bool {
        self.job.is_done.load(SeqCst)
    }
}

impl Job {
    async fn serve(self: Arc<Self>, runtime: Handle) {
        let mut changes = self.owner.subscribe();
        while !self.is_done.load(SeqCst) {
            let owner = self.owner.borrow().clone();
            if let Some(owner) = owner.as_ref().filter(|it| it.id() != runtime.id())
                && let Some(Ok(())) = timeout(PATIENCE, owner.spawn(async {})).await
            {
                sleep(PING_INTERVAL).await;
                continue;
            }
            // Of several standbys, only the first takes over.
            let take_over = |current: &mut Option<Handle>| {
                let is_unchanged =
                    current.as_ref().map(Handle::id) == owner.as_ref().map(Handle::id);
                is_unchanged && !self.is_done.load(SeqCst) && {
                    *current = Some(runtime.clone());
                    true
                }
            };
            if self.owner.send_if_modified(take_over) {
                let is_replaced =
                    |it: &Option<Handle>| it.as_ref().map(Handle::id) != Some(runtime.id());
                let mut replaced = pin!(changes.wait_for(is_replaced));
                let mut work = (self.start)();
                let finished = poll_fn(|cx| match replaced.as_mut().poll(cx).is_ready() {
                    true => Poll::Ready(false),
                    false => work.as_mut().poll(cx).map(|()| true),
                });
                self.is_done.fetch_or(finished.await, SeqCst);
            }
        }
    }
}

/// Runs the user's `work` in a task of its own, so that a panic ends nothing else.
pub(crate) async fn isolated<T: Send + 'static>(
    limit: Duration,
    work: impl Future<Output = T> + Send + 'static,
) -> Result<T, Aborted> {
    let mut task = JoinSet::new();
    task.spawn(work);
    let joined = timeout(limit, task.join_next())
        .await
        .ok_or(Aborted::TimedOut)?;
    joined.and_then(Result::ok).ok_or(Aborted::Panicked)
}

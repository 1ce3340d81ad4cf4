//! A runtime on a thread of its own, for callers that block.

use std::io;
use std::panic::resume_unwind;
use std::sync::mpsc;
use std::thread::{self, ThreadId};

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use tracing::Instrument;
use tracing::instrument::WithSubscriber;

/// Its thread ends when this is dropped.
pub(crate) struct Background {
    handle: Handle,
    thread: ThreadId,
    _stop: oneshot::Sender<()>,
}

impl Background {
    pub(crate) fn start() -> io::Result<Self> {
        let ((_stop, stopped), (started, handle)) = (oneshot::channel(), mpsc::channel());
        // It is made on its thread, since a runtime must not be dropped inside another.
        let run = move || match Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => {
                let _ = started.send(Ok(runtime.handle().clone()));
                let _ = runtime.block_on(stopped);
            }
            Err(error) => _ = started.send(Err(error)),
        };
        let thread = thread::Builder::new()
            .name("safe-retry".into())
            .spawn(run)?
            .thread()
            .id();
        let handle = handle.recv().map_err(io::Error::other)??;
        Ok(Self {
            handle,
            thread,
            _stop,
        })
    }

    /// Runs `work` and waits for it. `None` on the runtime's own thread, which would wait for itself.
    pub(crate) fn run<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Option<T> {
        if thread::current().id() == self.thread {
            return None;
        }
        // The caller only parks. Unlike `block_on`, that is allowed inside another runtime too.
        let (sender, result) = mpsc::sync_channel(1);
        let task = self
            .handle
            .spawn(work.in_current_span().with_current_subscriber());
        self.handle
            .spawn(async move { _ = sender.send(task.await) });
        match result.recv().ok()? {
            Ok(value) => Some(value),
            Err(error) => resume_unwind(error.try_into_panic().ok()?),
        }
    }
}

//! The same rules for an operation that is not a tower call.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use http::{Extensions, Request};
use tower::BoxError;

use crate::body::Upload;
use crate::call::{Arrived, Call, CallSpec, Classification, Classifier, Failure, Transport};
use crate::message::SavedHead;
use crate::policy::Policy;
use crate::rt::{Instant, Timer};
use crate::types::{Class, Error, Report};

/// The transport of [`Policy::run`] during one poll.
struct Operation<'a, Start, Judge, Fut: Future> {
    start: &'a mut Start,
    is_transient: &'a mut Judge,
    /// Absent once the attempt has ended or timed out.
    running: Pin<&'a mut Option<Fut>>,
    ended: Option<Fut::Output>,
}

impl Policy {
    /// Runs any async operation with this policy's attempts, timeouts, backoff and budget.
    ///
    /// You guarantee that the operation is safe to repeat. `is_transient` says which
    /// of its errors are transient; an attempt that times out is dropped, and counts as transient. All
    /// runs of a policy share one account in its budget. Hedging and the classifier do not apply.
    ///
    /// An error can ask for a wait with [`RetryAfter`](crate::RetryAfter). If the operation fails
    /// after a retry layer or another `run` inside it gave up, this one gives up too, so that their
    /// attempts do not multiply. The manual has [the rules](crate::manual::safety#calls-inside-calls).
    /// So it cannot look a write up and then send it again: use a
    /// [`ReconcileLayer`](crate::ReconcileLayer) for that.
    ///
    /// ```
    /// use std::io::ErrorKind;
    /// use tower_safe_retry::Policy;
    ///
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower::BoxError> {
    /// let read = || tokio::fs::read("Cargo.toml");
    /// let (bytes, report) = Policy::new().run(read, |error| error.kind() == ErrorKind::ResourceBusy).await?;
    /// assert_eq!(report.attempts(), 1);
    /// # Ok(()) }
    /// ```
    ///
    /// # A watch with a cursor
    ///
    /// A watch of etcd, Kubernetes or your own gRPC service has its own way to resume: each event has a
    /// revision, and you can ask for those after it. Keep that cursor, and let `run` open the watch again.
    ///
    /// ```
    /// use futures_util::{Stream, StreamExt, stream};
    /// use tower::BoxError;
    /// use tower_safe_retry::Policy;
    ///
    /// /// Stands in for your client. Each watch breaks after two events, and there are five in all.
    /// async fn watch_after(cursor: u64) -> Result<impl Stream<Item = Result<u64, BoxError>> + Unpin, BoxError> {
    ///     Ok(stream::iter(cursor + 1..=5).take(2).map(Ok).chain(stream::iter([Err("reset".into())])))
    /// }
    ///
    /// #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// async fn main() {
    ///     let (policy, mut cursor, mut seen) = (Policy::new(), 0, Vec::new());
    ///     // An attempt includes the first event, so that a watch which breaks at once is a failure.
    ///     let open = async |cursor| {
    ///         let mut events = watch_after(cursor).await?;
    ///         let first = events.next().await.ok_or("the watch has ended")??;
    ///         Ok::<_, BoxError>(stream::iter([Ok(first)]).chain(events))
    ///     };
    ///     while let Ok((mut events, _)) = policy.run(|| open(cursor), |_| true).await {
    ///         while let Some(Ok(revision)) = events.next().await {
    ///             seen.push(revision);
    ///             cursor = revision; // only after the event has been handled
    ///         }
    ///     }
    ///     assert_eq!(seen, [1, 2, 3, 4, 5]);
    /// }
    /// ```
    ///
    /// If the watch can be quiet for long, turn the policy's timeouts off, or ask the server for progress
    /// notices. Do not count "this revision has been compacted" as transient: read the whole state again
    /// instead.
    ///
    /// # Errors
    ///
    /// When it gives up. The last attempt's error is the source.
    pub async fn run<T, E, Fut>(
        &self,
        mut operation: impl FnMut() -> Fut,
        mut is_transient: impl FnMut(&E) -> bool,
    ) -> Result<(T, Report), Error>
    where
        Fut: Future<Output = Result<T, E>>,
        E: Into<BoxError>,
    {
        let mut call = Call::new(CallSpec::of_operation(self), Instant::now());
        let (mut running, mut timer) = (pin!(None), pin!(Timer::new()));
        poll_fn(|cx| {
            let mut transport = Operation {
                start: &mut operation,
                is_transient: &mut is_transient,
                running: running.as_mut(),
                ended: None,
            };
            let outcome = ready!(call.poll(&mut transport, timer.as_mut(), cx));
            let value = transport.ended.and_then(Result::ok);
            Poll::Ready(match call.finish(outcome, value) {
                (Ok(value), report) => Ok((value, report)),
                (Err(failure), report) => Err(failure.into_error(report)),
            })
        })
        .await
    }
}

impl<Start, Judge, Fut, T, E> Transport for Operation<'_, Start, Judge, Fut>
where
    Start: FnMut() -> Fut,
    Judge: FnMut(&E) -> bool,
    Fut: Future<Output = Result<T, E>>,
    E: Into<BoxError>,
{
    type Request = Request<()>;

    fn request(&mut self, _: &SavedHead, _: Extensions) -> Option<(Request<()>, Upload)> {
        Some((Request::new(()), Upload::InMemory(0)))
    }

    fn send(&mut self, _: u32, _: Request<()>) {
        self.running.set(Some((self.start)()));
    }

    fn poll_attempt(&mut self, _: u32, _: &CallSpec, cx: &mut Context<'_>) -> Poll<Arrived<'_>> {
        if let Some(running) = self.running.as_mut().as_pin_mut() {
            self.ended = Some(ready!(running.poll(cx)));
            self.running.set(None);
        }
        Poll::Ready(Arrived::End)
    }

    fn classify(&mut self, classifier: Classifier<'_>) -> Classification {
        match self.ended.take() {
            Some(Err(error)) => {
                let class = Class::failure((self.is_transient)(&error));
                classifier.operation(Failure::new(error), class)
            }
            None => classifier.operation(Failure::timeout(), Class::Transient),
            value => {
                self.ended = value;
                Classification::new(Class::Success)
            }
        }
    }

    fn time_out(&mut self, _: u32) {
        self.running.set(None);
    }
}

//! The same rules for an operation that is not a tower call.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use tokio::task::yield_now;
use tower::BoxError;

use crate::body::Upload;
use crate::engine::{Action, AttemptInfo, Call, Classification, Failure};
use crate::policy::Policy;
use crate::time::{Instant, Timer};
use crate::types::{Class, Error, Outcome, Report};

impl Policy {
    /// Runs any async operation with this policy's attempts, timeouts, backoff and budget.
    ///
    /// You guarantee that the operation is safe to repeat. `is_transient` says which
    /// of its errors are transient; an attempt that times out is dropped, and counts as transient. All
    /// runs of a policy share one account in its budget. Hedging and the classifier do not apply.
    ///
    /// An error can name a wait with [`RetryAfter`](crate::RetryAfter). If a retry layer or another `run` inside the
    /// operation gives up, so does this one, so that their attempts do not multiply.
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
        let mut call = Call::for_operation(self, Instant::now());
        let (mut action, mut last_failure) = (Action::Send, None);
        loop {
            if let Err(outcome) = wait_to_send(&mut call, action).await {
                let report = call.finish(outcome, Instant::now());
                let failure = Failure::between_attempts(outcome).or(last_failure);
                return Err(failure.unwrap_or_default().into_error(report));
            }
            last_failure.take();
            let mut attempt = call.start_attempt(
                &mut http::Request::new(()),
                Upload::InMemory(0),
                Instant::now(),
            );
            let ended = run_attempt(&mut call, &mut attempt, operation()).await;
            let (class, mut result) = match ended {
                Some(Ok(value)) => (Class::Success, Ok(value)),
                Some(Err(error)) => (
                    Class::failure(is_transient(&error)),
                    Err(Failure::new(error)),
                ),
                None => (Class::Transient, Err(Failure::timeout())),
            };

            let now = Instant::now();
            let class = match &mut result {
                Ok(_) => Classification::new(class),
                Err(failure) => call.classifier(&attempt).operation(failure, class),
            };
            action = call.end_attempt(&attempt, class, || true, now);
            if let Action::Stop(outcome) = action {
                let report = call.finish(outcome, now);
                return match result {
                    Ok(value) => Ok((value, report)),
                    Err(failure) => Err(failure.into_error(report)),
                };
            }
            last_failure = result.err();
        }
    }
}

/// Runs one attempt of an operation. Returns `None` if it times out.
async fn run_attempt<F: Future>(
    call: &mut Call,
    attempt: &mut AttemptInfo,
    operation: F,
) -> Option<F::Output> {
    let (mut operation, mut timer) = (pin!(operation), pin!(Timer::new()));
    poll_fn(|cx| {
        if let Poll::Ready(result) = call.poll_attempt(attempt, || operation.as_mut().poll(cx)) {
            return Poll::Ready(Some(result));
        }
        while timer
            .as_mut()
            .poll_until(|| call.wake_at(|| [&*attempt]), cx)
            .is_ready()
        {
            timer.as_mut().stop();
            if let Action::TimeOut(_) = call.timer_fired([&*attempt], true, Instant::now()) {
                return Poll::Ready(None);
            }
        }
        call.note_pending(|| [&*attempt]);
        Poll::Pending
    })
    .await
}

/// Carries out `action` and those that follow it, for a call that has no attempt running, until
/// the next attempt may start or the call stops.
pub(crate) async fn wait_to_send(call: &mut Call, mut action: Action) -> Result<(), Outcome> {
    // Yield, or an operation that fails at once would keep the thread to itself.
    if action == Action::Send && call.next_number() > 1 {
        yield_now().await;
    }
    loop {
        action = match action {
            Action::Stop(outcome) => return Err(outcome),
            Action::Send => match call.admit(true, Instant::now()) {
                Action::Send => return Ok(()),
                action => action,
            },
            Action::Wait | Action::TimeOut(_) => {
                let mut timer = pin!(Timer::new());
                poll_fn(|cx| {
                    if let Poll::Ready(action) = call.poll_shutdown(cx) {
                        return Poll::Ready(action);
                    }
                    if timer
                        .as_mut()
                        .poll_until(|| call.wake_at(|| []), cx)
                        .is_pending()
                    {
                        call.note_pending(|| []);
                        return Poll::Pending;
                    }
                    Poll::Ready(call.timer_fired([], true, Instant::now()))
                })
                .await
            }
        };
    }
}

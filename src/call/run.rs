//! The same rules for an operation that is not a tower call.

use std::time::Duration;

use http::HeaderMap;
use tokio::task::yield_now;
use tokio::time::{Instant, sleep, timeout_at};
use tower::BoxError;

use super::flight::AttemptInfo;
use super::{Call, Classification, Failure};
use crate::classify::classify_error;
use crate::engine::Decision;
use crate::policy::Policy;
use crate::time::earlier;
use crate::types::{AttemptRecord, Class, Error, ErrorKind, Outcome, Report};

impl Policy {
    /// Runs any async operation with this policy's attempts, timeouts, backoff and budget.
    ///
    /// Calling this is your word that the operation is safe to repeat. `is_transient` says which
    /// of its errors may pass; an attempt that times out is dropped, and counts as transient. All
    /// runs of a policy share one account in its budget. Hedging and the classifier do not apply.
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
        let mut course = Call::of_operation(self, Instant::now());
        loop {
            let started = Instant::now();
            if course.is_late(started) {
                return Err(Failure::timeout()
                    .into_error(course.finish(Outcome::DeadlineExceeded, started)));
            }
            let number = course.begin(&mut HeaderMap::new(), started);
            let ticket = AttemptInfo {
                number,
                started,
                cursor: None,
            };
            let ended = match earlier(course.attempt_deadline(&ticket), course.deadline()) {
                Some(expiry) => timeout_at(expiry, operation()).await.ok(),
                None => Some(operation().await),
            };

            let now = Instant::now();
            let record = AttemptRecord {
                number,
                elapsed: now - started,
                ..AttemptRecord::default()
            };
            let (verdict, result) = judge(&course, record, ended, &mut is_transient, now);
            match course.settle(verdict, true, now) {
                Decision::RetryAfter(wait) => {
                    drop(result);
                    pause(wait).await;
                }
                Decision::Stop(outcome) => {
                    let report = course.finish(outcome, now);
                    return match result {
                        Ok(value) => Ok((value, report)),
                        Err(fault) => Err(fault.into_error(report)),
                    };
                }
            }
        }
    }
}

fn judge<T, E: Into<BoxError>>(
    course: &Call,
    record: AttemptRecord,
    ended: Option<Result<T, E>>,
    is_transient: impl FnOnce(&E) -> bool,
    now: Instant,
) -> (Classification, Result<T, Failure>) {
    match ended {
        Some(Ok(value)) => (Classification::new(Class::Success, record), Ok(value)),
        Some(Err(error)) => {
            let class = Class::failure(is_transient(&error));
            let error: BoxError = error.into();
            let kind = classify_error(&*error).kind;
            let verdict = Classification::new(
                class,
                AttemptRecord {
                    error: Some(kind),
                    ..record
                },
            );
            (
                course.complete(verdict, Report::of(&*error), now),
                Err(Failure::new(kind, error)),
            )
        }
        None => {
            let record = AttemptRecord {
                error: Some(ErrorKind::Timeout),
                ..record
            };
            let ends = course.is_late(now).then_some(Outcome::DeadlineExceeded);
            (
                Classification {
                    ends,
                    ..Classification::new(Class::Transient, record)
                },
                Err(Failure::timeout()),
            )
        }
    }
}

/// Sleeps, and lets other tasks run even if there is no time to sleep.
pub(crate) async fn pause(wait: Duration) {
    if wait.is_zero() {
        yield_now().await
    } else {
        sleep(wait).await
    }
}

//! The schedule of a layer that repeats whole calls, or lookups, and runs them itself.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use super::CallSpec;
use super::deadlines::Deadlines;
use super::decide::{Decision, Situation, decide};
use super::nested::notes::Known;
use super::retries::Retries;
use crate::policy::{Policy, Timeout};
use crate::rt::{Instant, Timer, after, earlier, sleep_until};
use crate::shared::{Forecast, Pause, ShutdownListener};
use crate::types::Outcome;

/// Applies a policy's attempts, backoff, timeouts and shutdown. The inner retry layer has the budget.
pub(crate) struct Rounds {
    spec: CallSpec,
    deadlines: Deadlines,
}

impl Rounds {
    /// The rounds of a call that starts now, and whose caller has this `deadline`.
    pub(crate) fn new(policy: &Policy, deadline: Option<Instant>) -> Self {
        let (mut spec, now) = (CallSpec::of_operation(policy), Instant::now());
        let rules = &mut spec.rules;
        let total = match rules.total_timeout() {
            Some(Timeout::Fixed(span)) => Some(after(now, span)),
            _ => None,
        };
        if let Some(deadline) = earlier(deadline, total) {
            rules.add_deadline(deadline);
        }
        Self {
            deadlines: Deadlines::new(rules, now),
            spec,
        }
    }

    /// The end that the user has set, if any.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.spec.rules.deadline()
    }

    /// Lets the default total timeout count from now.
    pub(crate) fn renew(&mut self) {
        self.deadlines = Deadlines::new(&self.spec.rules, Instant::now());
    }

    /// When a round that starts now times out.
    pub(crate) fn timeout(&self) -> Option<Instant> {
        let limit = |timeout: Timeout| after(Instant::now(), timeout.span());
        let attempt = self.spec.rules.attempt_timeout().map(limit);
        earlier(attempt, self.deadlines.call())
    }

    /// Sleeps until the round after those `done` is due, or says why none follows.
    pub(crate) async fn wait(
        &self,
        done: u32,
        server_wait: Option<Pause>,
        replayable: bool,
    ) -> Result<(), Outcome> {
        let (spec, now) = (&self.spec, Instant::now());
        let (schedule, others) = (spec.rules.schedule(), Known::default());
        let forecast = Forecast {
            pause: server_wait.filter(|pause| pause.holds(now)),
            ..Forecast::default()
        };
        let situation = Situation {
            attempt_left: done < schedule.max_attempts,
            backoff: match done {
                0 => Duration::ZERO,
                _ => schedule.backoff.delay_with(done, spec.rules.draw()),
            },
            replayable,
            ..Retries::default().situation(spec, &forecast, &others, &self.deadlines, now)
        };
        let due = match decide(&situation, || true) {
            Decision::Stop(outcome) => return Err(outcome),
            Decision::RetryAfter(wait) => after(now, wait),
            Decision::RetryTransparently => now,
        };
        self.unless_stopped(sleep_until(due)).await
    }

    /// Waits for `work`, unless a shutdown begins or the time runs out first.
    pub(crate) async fn unless_stopped<T>(
        &self,
        work: impl Future<Output = T>,
    ) -> Result<T, Outcome> {
        let (mut work, mut timer) = (pin!(work), pin!(Timer::new()));
        let mut shutdown = ShutdownListener::default();
        poll_fn(|cx| {
            if shutdown.poll(&self.spec.limits().shutdown, cx).is_ready() {
                return Poll::Ready(Err(Outcome::ShuttingDown));
            }
            if let Poll::Ready(value) = work.as_mut().poll(cx) {
                return Poll::Ready(Ok(value));
            }
            let expiry = timer.as_mut().poll_until(self.deadlines.call(), cx);
            expiry.map(|()| Err(Outcome::DeadlineExceeded))
        })
        .await
    }
}

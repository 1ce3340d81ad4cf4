//! The user's health check, and the task that runs it while something is down.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use http::Uri;
use tokio::runtime::Handle;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::placement::{CHECKED, Placement};
use super::probes::ProbeConfig;
use crate::types::Hook;

type Check = dyn Fn(Uri) -> Pin<Box<dyn Future<Output = bool> + Send>> + Send + Sync;

/// An origin, and its endpoint if it is one.
pub(super) type Checked = (Uri, Option<Placement>);

#[derive(Clone, Debug)]
pub(crate) struct HealthCheck {
    check: Option<Hook<Check>>,
    pub(crate) timeout: Duration,
}

/// Checks some origins in turn, until one passes or this is dropped.
pub(super) struct Checker {
    task: JoinSet<()>,
    check: Hook<Check>,
}

/// A check that has passed.
#[derive(Clone, Copy)]
pub(super) struct Passed {
    /// The index of its origin.
    pub(super) index: usize,
    /// Whether an earlier one has failed. If not, the check may be blind to this outage.
    pub(super) has_seen_outage: bool,
}

impl HealthCheck {
    pub(crate) fn set<F>(&mut self, check: impl Fn(Uri) -> F + Send + Sync + 'static)
    where
        F: Future<Output = bool> + Send + 'static,
    {
        self.check = Some(Hook(Arc::new(move |origin| Box::pin(check(origin)))));
    }

    pub(super) fn is_set(&self) -> bool {
        self.check.is_some()
    }

    /// Whether `checker` is still running this check. Its runtime may have stopped.
    pub(super) fn is_run_by(&self, checker: &mut Checker) -> bool {
        let is_same = |check: &Hook<Check>| Arc::ptr_eq(&check.0, &checker.check.0);
        checker.task.try_join_next();
        !checker.task.is_empty() && self.check.as_ref().is_some_and(is_same)
    }

    /// Starts checking after `interval`, which then grows as that of probes does.
    pub(super) fn start(
        &self,
        origins: Vec<Checked>,
        (mut interval, config): (Duration, ProbeConfig),
        on_pass: impl FnOnce(Passed) + Send + 'static,
    ) -> Option<Checker> {
        let (check, limit, mut task) = (self.check.clone()?, self.timeout, JoinSet::new());
        let checking = {
            let check = check.clone();
            async move {
                for (count, index) in (0..origins.len()).cycle().enumerate() {
                    sleep(interval).await;
                    if passes(check.clone(), origins[index].clone(), limit).await {
                        let has_seen_outage = count >= origins.len();
                        return on_pass(Passed {
                            index,
                            has_seen_outage,
                        });
                    }
                    interval = config.next_interval(interval);
                }
            }
        };
        task.spawn_on(checking, &Handle::try_current().ok()?);
        Some(Checker { task, check })
    }
}

impl Default for HealthCheck {
    fn default() -> Self {
        Self {
            check: None,
            timeout: Duration::from_secs(1),
        }
    }
}

/// It has a task of its own, so that a panic ends only this check.
async fn passes(check: Hook<Check>, (origin, endpoint): Checked, limit: Duration) -> bool {
    let mut task = JoinSet::new();
    task.spawn(CHECKED.scope(endpoint, async move { check(origin).await }));
    matches!(timeout(limit, task.join_next()).await, Ok(Some(Ok(true))))
}

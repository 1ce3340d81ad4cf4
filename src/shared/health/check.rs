//! The user's health check, and the task that runs it while something is down.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use http::Uri;

use super::probes::ProbeConfig;
use crate::rt::{Task, isolated, sleep};
use crate::shared::balance::placement::{CHECKED, Placement};
use crate::shared::reload::PolicyVersion;
use crate::types::Hook;

/// So many different checks run for one outage. Layers that share the endpoints may each have their own.
const MAX_CHECKS: usize = 8;

type Check = dyn Fn(Uri) -> Pin<Box<dyn Future<Output = bool> + Send>> + Send + Sync;

/// An origin, and its endpoint if it is one.
pub(crate) type Checked = (Uri, Option<Placement>);

#[derive(Clone, Debug)]
pub(crate) struct HealthCheck {
    check: Option<Hook<Check>>,
    pub(crate) timeout: Duration,
    /// Of the policy that has it.
    pub(crate) version: PolicyVersion,
}

/// The checks that run for one outage, until one of them passes or this is dropped.
#[derive(Default)]
pub(crate) struct Checker(Vec<(Hook<Check>, PolicyVersion, Task)>);

/// A check that has passed.
#[derive(Clone, Copy)]
pub(crate) struct Passed {
    /// The index of its origin.
    pub(crate) index: usize,
    /// Whether an earlier one has failed. If not, the check may be blind to this outage.
    pub(crate) has_seen_outage: bool,
}

impl HealthCheck {
    pub(crate) fn set<F>(&mut self, check: impl Fn(Uri) -> F + Send + Sync + 'static)
    where
        F: Future<Output = bool> + Send + 'static,
    {
        self.check = Some(Hook(Arc::new(move |origin| Box::pin(check(origin)))));
    }

    pub(crate) fn is_set(&self) -> bool {
        self.check.is_some()
    }

    /// Sees that the `checker` runs this check, and none that a reload has replaced by it.
    ///
    /// It starts after `interval`, which then grows as that of probes does. `targets` gives the origins
    /// to check in turn, and what to do when one passes.
    pub(crate) fn run<F: Fn(Passed) + Send + Sync + 'static>(
        &self,
        checker: &mut Checker,
        (interval, config): (Duration, ProbeConfig),
        targets: impl FnOnce() -> (Vec<Checked>, F),
    ) {
        let is_own = |other: &Hook<Check>| {
            self.check
                .as_ref()
                .is_some_and(|own| Arc::ptr_eq(&own.0, &other.0))
        };
        let running = &mut checker.0;
        running.retain(|(check, version, task)| {
            !task.is_done() && (is_own(check) || !self.version.replaces(*version))
        });
        if let Some((.., task)) = running.iter_mut().find(|(check, ..)| is_own(check)) {
            return task.join();
        }
        let is_replaced = running
            .iter()
            .any(|(_, version, _)| version.replaces(self.version));
        let Some(check) = self
            .check
            .clone()
            .filter(|_| !is_replaced && running.len() < MAX_CHECKS)
        else {
            return;
        };
        let (own, limit, targets) = (check.clone(), self.timeout, Arc::new(targets()));
        let mut task = Task::new(move || {
            let (check, targets, mut interval) = (check.clone(), targets.clone(), interval);
            async move {
                let (origins, on_pass) = &*targets;
                for (count, index) in (0..origins.len()).cycle().enumerate() {
                    sleep(interval).await;
                    let (check, (origin, endpoint)) = (check.clone(), origins[index].clone());
                    let checking = CHECKED.scope(endpoint, async move { check(origin).await });
                    if let Ok(true) = isolated(limit, checking).await {
                        let has_seen_outage = count >= origins.len();
                        return on_pass(Passed {
                            index,
                            has_seen_outage,
                        });
                    }
                    interval = config.next_interval(interval);
                }
            }
        });
        task.join();
        running.push((own, self.version, task));
    }
}

impl Default for HealthCheck {
    fn default() -> Self {
        Self {
            check: None,
            timeout: Duration::from_secs(1),
            version: PolicyVersion::default(),
        }
    }
}

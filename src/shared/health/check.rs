//! The user's health check, and the task that runs it while something is down.

use std::pin::Pin;
use std::sync::{Arc, Mutex};

use std::time::Duration;

use http::Uri;

use super::probes::ProbeConfig;
use crate::rt::{Instant, Task, after, isolated, sleep};
use crate::shared::balance::placement::{CHECKED, Placement};
use crate::shared::{Key, going_first};
use crate::sync::lock;
use crate::types::Hook;

/// So many different checks run for one outage. Layers that share the endpoints may each have their own.
const MAX_CHECKS: usize = 8;

/// A check runs for this long after the last call that has met its outage. The next starts it again.
const RUNS_FOR: Duration = Duration::from_secs(60);

type Check = dyn Fn(Uri) -> Pin<Box<dyn Future<Output = bool> + Send>> + Send + Sync;

#[derive(Clone, Debug)]
pub(crate) struct HealthCheck {
    check: Option<Hook<Check>>,
    pub(crate) timeout: Duration,
    /// Of the policy that has it.
    pub(crate) version: PolicyVersion,
}

/// The checks that run for one outage, until one of them passes, no call needs them, or this is dropped.
#[derive(Default)]
pub(crate) struct Checker {
    running: Vec<(Hook<Check>, PolicyVersion, Task)>,
    ends: Arc<Mutex<Option<Instant>>>,
}

/// An origin to check, and its endpoint if it is one.
pub(crate) struct Target {
    pub(crate) origin: Uri,
    pub(crate) endpoint: Option<Placement>,
    /// Each is told when the check passes, and whether an earlier one has failed.
    /// If not, the check may be blind to this outage.
    pub(crate) on_pass: Vec<Box<dyn Fn(bool) + Send + Sync>>,
}

/// Which policy of which layer. The default is that of a policy that no layer has.
#[derive(Clone, Copy, Default)]
pub(crate) struct PolicyVersion {
    pub(crate) layer: Key,
    pub(crate) reloads: u32,
}

impl PolicyVersion {
    /// Whether it is a later policy of the same layer.
    pub(crate) fn replaces(self, other: Self) -> bool {
        self.layer == other.layer && self.reloads > other.reloads
    }
}

opaque_debug!(PolicyVersion);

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
    /// It starts after `interval`, which then grows as that of probes does. It checks the `targets` in turn.
    pub(crate) fn run(
        &self,
        checker: &mut Checker,
        (interval, config): (Duration, ProbeConfig),
        needed_until: Instant,
        targets: impl FnOnce() -> Vec<Target>,
    ) {
        let is_own =
            |other: &Hook<Check>| self.check.iter().any(|own| Arc::ptr_eq(&own.0, &other.0));
        let Checker { running, ends } = checker;
        let end = Some(after(needed_until, RUNS_FOR)).max(*lock(ends));
        *lock(ends) = end;
        running.retain(|(check, version, task)| {
            !task.is_done() && (is_own(check) || !self.version.replaces(*version))
        });
        if let Some((.., task)) = running.iter_mut().find(|(check, ..)| is_own(check)) {
            return task.join();
        }
        let is_replaced = running.iter().any(|it| it.1.replaces(self.version));
        let has_room = !is_replaced && running.len() < MAX_CHECKS;
        let Some(check) = self.check.clone().filter(|_| has_room) else {
            return;
        };
        let (own, limit, targets) = (check.clone(), self.timeout, Arc::new(targets()));
        let ends = ends.clone();
        let mut task = Task::new(move || {
            let ends = ends.clone();
            let (check, targets, mut interval) = (check.clone(), targets.clone(), interval);
            async move {
                for (count, target) in targets.iter().cycle().enumerate() {
                    sleep(interval).await;
                    let (check, origin) = (check.clone(), target.origin.clone());
                    let checking = going_first(move || check(origin));
                    let checking = CHECKED.scope(target.endpoint.clone(), checking);
                    if let Ok(true) = isolated(limit, checking).await {
                        let has_seen_outage = count >= targets.len();
                        return target.on_pass.iter().for_each(|tell| tell(has_seen_outage));
                    }
                    if *lock(&ends) < Some(Instant::now()) {
                        return;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_later_policy_of_the_same_layer_replaces_a_check() {
        let version = |layer: u64, reloads| PolicyVersion {
            layer: layer.into(),
            reloads,
        };
        let replaces =
            [version(1, 2), version(1, 0), version(2, 2)].map(|it| it.replaces(version(1, 1)));
        assert_eq!(replaces, [true, false, false]);
    }
}

//! Gathers the shared state for an operator.

use super::{Endpoints, Limits};
use crate::rt::Instant;
use crate::types::{BudgetSnapshot, EndpointSnapshot, Snapshot};

impl Limits {
    pub(crate) fn snapshot(&self, now: Instant) -> Snapshot {
        let budget = |(key, origin)| {
            let balance = self.budget.as_ref()?.balance(key, now);
            Some(BudgetSnapshot { origin, balance })
        };
        let mut all = Snapshot {
            circuits: self.holder().snapshot(),
            endpoints: self.endpoint_snapshots(now),
            quotas: self
                .pacing
                .iter()
                .flat_map(|pacing| pacing.snapshot(now))
                .collect(),
            budgets: self.layer.log_limiter.names().filter_map(budget).collect(),
        };
        all.circuits
            .sort_by(|a, b| (&a.origin, &a.route).cmp(&(&b.origin, &b.route)));
        all.endpoints
            .sort_by(|a, b| (a.is_fallback, &a.origin).cmp(&(b.is_fallback, &b.origin)));
        all.quotas
            .sort_by(|a, b| (&a.origin, &a.bucket).cmp(&(&b.origin, &b.bucket)));
        all.budgets.sort_by(|a, b| a.origin.cmp(&b.origin));
        all
    }

    /// Those of the latest reload, so that a call from before it shows none that have left.
    pub(crate) fn endpoint_snapshots(&self, now: Instant) -> Vec<EndpointSnapshot> {
        let news = self
            .layer
            .reloads
            .take_news(&mut { self.check.version.reloads });
        let latest = |own: &Endpoints| {
            news.and_then(|it| it.successor_of(own))
                .unwrap_or_else(|| own.clone())
        };
        let set = self.endpoints.as_ref().map(latest);
        set.map(|set| set.lock().snapshot(now)).unwrap_or_default()
    }
}

//! What a service config says, in the form that calls use.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

use crate::policy::{Backoff, Key, Table};
use crate::util::lock;

/// The throttle counts in thousandths of a token.
pub(super) const TOKEN: u32 = 1_000;

/// A server that nothing has failed at for this long starts again with all its tokens.
const FORGET_AFTER: Duration = Duration::from_secs(60 * 60);

#[derive(Debug, Default)]
pub(crate) struct GrpcConfig {
    /// By `service/method`, by `service`, and by the empty name.
    pub(super) methods: HashMap<String, Arc<MethodConfig>>,
    pub(crate) throttle: Option<Throttle>,
}

#[derive(Debug)]
pub(super) struct MethodConfig {
    pub(super) timeout: Option<Duration>,
    pub(super) plan: Option<MethodPolicy>,
}

/// A `retryPolicy` or a `hedgingPolicy`.
#[derive(Debug)]
pub(crate) struct MethodPolicy {
    pub(crate) max_attempts: u32,
    pub(crate) backoff: Backoff,
    pub(crate) hedging_delay: Option<Duration>,
    /// The retryable or non-fatal codes.
    pub(super) codes: Vec<u8>,
}

impl GrpcConfig {
    /// The most exact rule for a path, which may have a prefix before `/service/method`.
    pub(super) fn for_path(&self, path: &str) -> Option<Arc<MethodConfig>> {
        let (before, _) = path.rsplit_once('/').unwrap_or_default();
        let start = before.rfind('/').map_or(0, |slash| slash + 1);
        [&path[start..], &before[start..], ""]
            .iter()
            .find_map(|name| self.methods.get(*name))
            .cloned()
    }
}

/// `retryThrottling`: a count of tokens for each server.
#[derive(Debug)]
pub(crate) struct Throttle {
    max: u32,
    ratio: u32,
    debts: Mutex<Table<Debt>>,
}

#[derive(Debug)]
struct Debt {
    missing: u32,
    last_failure: Instant,
}

impl Throttle {
    pub(super) fn new(max: u32, ratio: u32) -> Self {
        Self {
            max,
            ratio,
            debts: Mutex::new(Table::new()),
        }
    }

    pub(crate) fn debit(&self, key: Key, now: Instant) {
        let is_idle =
            |debt: &mut Debt| debt.missing == 0 || now - debt.last_failure >= FORGET_AFTER;
        let mut debts = lock(&self.debts);
        let debt = debts.entry(
            key,
            now,
            || Debt {
                missing: 0,
                last_failure: now,
            },
            is_idle,
        );
        *debt = Debt {
            missing: self.max.min(debt.missing + TOKEN),
            last_failure: now,
        };
    }

    pub(crate) fn credit(&self, key: Key) {
        if let Some(debt) = lock(&self.debts).get(key) {
            debt.missing = debt.missing.saturating_sub(self.ratio);
        }
    }

    /// Whether more than half of the tokens are left.
    pub(crate) fn allows(&self, key: Key) -> bool {
        lock(&self.debts)
            .get(key)
            .is_none_or(|debt| 2 * debt.missing < self.max)
    }
}

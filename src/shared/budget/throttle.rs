//! gRPC's retry throttle, which replaces the budget where a service config has one.

use std::sync::Mutex;
use std::time::Duration;

use crate::rt::Instant;
use crate::shared::Key;
use crate::shared::table::Table;
use crate::sync::lock;

/// The throttle counts in thousandths of a token.
pub(crate) const TOKEN: u32 = 1_000;

/// A server that nothing has failed at for this long starts again with all its tokens.
const FORGET_AFTER: Duration = Duration::from_secs(60 * 60);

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
    pub(crate) fn new(max: u32, ratio: u32) -> Self {
        Self {
            max,
            ratio,
            debts: Mutex::new(Table::new()),
        }
    }

    pub(crate) fn has_terms_of(&self, other: &Self) -> bool {
        (self.max, self.ratio) == (other.max, other.ratio)
    }

    pub(crate) fn debit(&self, key: Key, now: Instant) {
        let is_idle =
            |debt: &mut Debt| debt.missing == 0 || now - debt.last_failure >= FORGET_AFTER;
        let (mut debts, last_failure) = (lock(&self.debts), now);
        let debt = debts.entry(
            key,
            now,
            || Debt {
                missing: 0,
                last_failure,
            },
            is_idle,
        );
        (debt.missing, debt.last_failure) = (self.max.min(debt.missing + TOKEN), now);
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

//! gRPC's retry throttle, which replaces the budget where a service config has one.

use std::time::Duration;

use crate::rt::Instant;
use crate::shared::Key;
use crate::shared::table::{OVERFLOW, Table};

/// The throttle counts in thousandths of a token.
pub(crate) const TOKEN: u32 = 1_000;

/// A server that nothing has failed at for this long starts again with all its tokens.
const FORGET_AFTER: Duration = Duration::from_secs(60 * 60);

/// `retryThrottling`: a count of tokens for each server.
#[derive(Debug)]
pub(crate) struct Throttle {
    max: u32,
    ratio: u32,
    debts: Table<Debt>,
}

/// The tokens that are missing, and the time of the last failure.
type Debt = (u32, Instant);

impl Throttle {
    pub(crate) fn new(max: u32, ratio: u32) -> Self {
        let debts = Table::default();
        Self { max, ratio, debts }
    }

    pub(crate) fn has_terms_of(&self, other: &Self) -> bool {
        (self.max, self.ratio) == (other.max, other.ratio)
    }

    pub(crate) fn debit(&self, key: Key, now: Instant) {
        let is_idle = |(missing, last): &mut Debt| *missing == 0 || now - *last >= FORGET_AFTER;
        let debit = |debt: &mut Debt| *debt = (self.max.min(debt.0 + TOKEN), now);
        let visit = |key| self.debts.entry(key, now, || (0, now), is_idle, debit);
        [key, OVERFLOW].into_iter().find_map(visit);
    }

    pub(crate) fn credit(&self, key: Key) {
        let credit = |(missing, _): &mut Debt| *missing = missing.saturating_sub(self.ratio);
        self.debts.get(self.debts.or_overflow(key), credit);
    }

    /// Whether more than half of the tokens are left.
    pub(crate) fn allows(&self, key: Key) -> bool {
        let missing = self.debts.get(self.debts.or_overflow(key), |it| it.0);
        2 * missing.unwrap_or(0) < self.max
    }
}

//! The retry budget: successes earn retries, as in Finagle's and tower's budgets, and a token bucket adds a reserve.
//!
//! A limit on the attempts of each call is not enough. In an outage every call would use all of its
//! attempts, and so multiply the load just when the server can take it least.

pub(super) mod account;
#[cfg_attr(not(feature = "grpc-config"), allow(dead_code))]
pub(super) mod throttle;

use std::time::Duration;

use self::account::{Account, BudgetConfig, SLOTS, TokenSource};
use super::Key;
use super::handle::Handle;
use super::table::{OVERFLOW, Table};
use crate::rt::Instant;

/// Limits the retries and hedges to each origin, so that an outage does not multiply the load.
///
/// Retries are earned by recent successes: by default one for every 5, kept for 10 s. A busy,
/// healthy client has thus saved enough to ride out a blip, and earns nothing while an outage
/// lasts. An attempt that provably never left costs nothing, and neither does the one that replaces
/// it. For new and quiet clients there is also a reserve of 250, which regains one a second.
///
/// Clones share their state, so one budget can serve several policies. A setter returns a budget
/// with fresh state of its own. Up to 25,000 origins are tracked; further ones share one account
/// until idle ones are forgotten.
///
/// ```
/// use tower_safe_retry::{Budget, Policy};
///
/// let budget = Budget::new().ratio(1, 10).reserve(20);
/// let reads = Policy::new().budget(budget.clone());
/// let writes = Policy::new().max_attempts(2).budget(budget);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Budget(Handle<BudgetConfig, Table<Account>>);

impl Budget {
    /// The default budget.
    pub fn new() -> Self {
        Self(Handle::new(BudgetConfig {
            retries: 1,
            successes: 5,
            slot: Duration::from_secs(10) / SLOTS,
            reserve: 250,
            refill: Duration::from_secs(1),
        }))
    }

    /// Earns exactly `retries` for every `successes`. Zero successes count as one.
    pub fn ratio(self, retries: u32, successes: u32) -> Self {
        Self(self.0.with(|config| {
            config.retries = retries;
            config.successes = successes.max(1);
        }))
    }

    /// Sets how long earned retries last. They expire a tenth at a time; with zero, at once.
    pub fn window(self, window: Duration) -> Self {
        Self(self.0.with(|config| config.slot = window / SLOTS))
    }

    /// Sets how many retries an origin has without earning them.
    pub fn reserve(self, retries: u32) -> Self {
        Self(self.0.with(|config| config.reserve = retries))
    }

    /// Sets how long the reserve takes to regain one retry. Zero keeps it full.
    pub fn refill_every(self, interval: Duration) -> Self {
        Self(self.0.with(|config| config.refill = interval))
    }

    pub(crate) fn deposit(&self, key: Key, now: Instant) {
        let deposit = |it: &mut Account, config: &_| it.deposit(config, now);
        // Each success comes here, and an account that is there needs no more than this.
        if (self.0.state().get(key, |it| deposit(it, self.0.config()))).is_none() {
            self.account(key, now, deposit);
        }
    }

    /// Checks and debits in one step.
    pub(crate) fn withdraw(&self, key: Key, now: Instant) -> Option<RetryToken> {
        let source = self.account(key, now, |it, config| it.withdraw(config, now))?;
        Some(RetryToken(Some((self.clone(), key, source))))
    }

    pub(super) fn refund(&self, key: Key, receipt: Receipt) {
        if let (Some(source), accounts) = (receipt.0, self.0.state()) {
            accounts.get(accounts.or_overflow(key), |it| it.refund(source));
        }
    }

    pub(super) fn balance(&self, key: Key, now: Instant) -> u64 {
        self.account(key, now, |it, config| it.retries_left(config, now))
    }

    /// Whether it has more than half of its reserve, which is kept for the calls that would be lost without it.
    pub(super) fn has_spare(&self, key: Key, now: Instant) -> bool {
        self.balance(key, now) > u64::from(self.0.config().reserve / 2)
    }

    /// Takes over the accounts of `old`, unless this budget has been used already.
    pub(super) fn inherit(&self, old: &Self) {
        self.0.adopt(|| old.0.state().clone());
    }

    fn account<T: Default>(
        &self,
        key: Key,
        now: Instant,
        act: impl Fn(&mut Account, &BudgetConfig) -> T,
    ) -> T {
        let (config, accounts) = (self.0.config(), self.0.state());
        let (fresh, is_idle) = (
            || Account::new(now),
            |it: &mut Account| it.is_idle(config, now),
        );
        let visit = |key| accounts.entry(key, now, fresh, is_idle, |it| act(it, config));
        let result = visit(key).or_else(|| visit(OVERFLOW));
        result.unwrap_or_default()
    }
}

impl Default for Budget {
    fn default() -> Self {
        Self::new()
    }
}

/// Pays for one retry. Dropping it unspent refunds it. The default token costs nothing.
#[derive(Debug, Default)]
pub(crate) struct RetryToken(Option<(Budget, Key, TokenSource)>);

/// Shows that an attempt was paid for, so that it can be refunded if it turns out never to have left.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Receipt(Option<TokenSource>);

impl RetryToken {
    pub(crate) fn spend(mut self) -> Receipt {
        Receipt(self.0.take().map(|(.., source)| source))
    }
}

impl Drop for RetryToken {
    fn drop(&mut self) {
        if let Some((budget, key, source)) = &self.0 {
            budget.refund(*key, Receipt(Some(*source)));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn drain(budget: &Budget, key: Key, now: Instant) -> usize {
        std::iter::from_fn(|| budget.withdraw(key, now))
            .take(10_000)
            .map(RetryToken::spend)
            .count()
    }

    #[test]
    fn the_defaults_are_as_documented() {
        let (budget, key, now) = (Budget::default(), Key::unique(), Instant::now());
        (0..100).for_each(|_| budget.deposit(key, now));
        assert_eq!(drain(&budget, key, now + 9 * SECOND), 270);
        assert_eq!(drain(&budget, key, now + 12 * SECOND), 3);
        assert_eq!(drain(&budget, Key::unique(), now), 250);
        assert!(format!("{budget:?}").contains("reserve: 250"));
    }

    #[test]
    fn each_setter_changes_its_term() {
        let budget = Budget::new()
            .ratio(2, 0)
            .window(2 * SECOND)
            .reserve(3)
            .refill_every(4 * SECOND);
        let (key, now) = (Key::unique(), Instant::now());
        budget.deposit(key, now);
        assert_eq!(drain(&budget, key, now), 5);
        budget.deposit(key, now);
        assert_eq!(drain(&budget, key, now + 4 * SECOND), 1);
    }

    #[test]
    fn a_success_is_credited_to_its_own_origin_as_of_its_end() {
        let (budget, start) = (Budget::new().ratio(1, 1).reserve(0), Instant::now());
        let ([ours, other], end) = ([(); 2].map(|()| Key::unique()), start + 60 * SECOND);
        for (key, at) in [
            (ours, start),
            (other, end),
            (ours, start),
            (ours, end),
            (ours, end),
        ] {
            budget.deposit(key, at);
        }
        assert_eq!([ours, other].map(|key| drain(&budget, key, end)), [2, 1]);
    }

    #[test]
    fn an_unspent_token_is_refunded() {
        let (budget, key, now) = (Budget::new().reserve(1), Key::unique(), Instant::now());
        let token = budget.withdraw(key, now);
        assert!(token.is_some() && budget.withdraw(key, now).is_none());
        drop(token);
        assert_eq!(drain(&budget, key, now), 1);
    }

    #[test]
    fn idle_origins_are_forgotten() {
        let (budget, now) = (Budget::new(), Instant::now());
        for origin in 0..1_000 {
            budget.withdraw(Key::of(&origin), now).unwrap().spend();
        }
        assert_eq!(budget.0.state().len(), 1_000);
        let _token = budget.withdraw(Key::unique(), now + 2 * SECOND);
        assert_eq!(budget.0.state().len(), 1);
    }

    #[test]
    fn threads_never_overdraw_it() {
        let (budget, key, now) = (Budget::new().reserve(100), Key::unique(), Instant::now());
        let earn_and_spend = || {
            let once = |_| {
                budget.deposit(key, now);
                drain(&budget, key, now)
            };
            (0..5_000).map(once).sum::<usize>()
        };
        let spent: usize = thread::scope(|scope| {
            let threads: Vec<_> = (0..8).map(|_| scope.spawn(earn_and_spend)).collect();
            threads
                .into_iter()
                .map(|thread| thread.join().unwrap())
                .sum()
        });
        assert_eq!(spent, 100 + 8 * 5_000 / 5);
    }
}

//! The arithmetic of one origin's budget.

use std::time::Duration;

use crate::rt::{Instant, after};

/// Earnings expire in this many steps over the window.
pub(crate) const SLOTS: u32 = 10;

/// What a [`Budget`](crate::Budget) allows each origin.
///
/// A success earns `retries` units and a retry costs `successes` units, so no ratio is rounded.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BudgetConfig {
    pub(crate) retries: u32,
    pub(crate) successes: u32,
    /// A tenth of the window.
    pub(crate) slot: Duration,
    pub(crate) reserve: u32,
    pub(crate) refill: Duration,
}

/// Where a retry's token came from, and so where a refund goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TokenSource {
    Earnings,
    Reserve,
}

#[derive(Debug)]
pub(crate) struct Account {
    /// Unspent units, newest first.
    earned: [u64; SLOTS as usize],
    /// How many of those units a retry cost when they were last counted. A reload may change it.
    price: u32,
    slot_start: Instant,
    /// Kept, so that most deposits need no arithmetic on times.
    slot_end: Instant,
    /// Tokens missing from the reserve.
    borrowed: u32,
    refilled: Instant,
}

impl Account {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            earned: [0; SLOTS as usize],
            price: 1,
            slot_start: now,
            slot_end: now,
            borrowed: 0,
            refilled: now,
        }
    }

    /// Credits a success that happened `at` that time, which may lie in the past.
    pub(crate) fn deposit(&mut self, config: &BudgetConfig, at: Instant) {
        self.advance(config, at);
        let age = (at < self.slot_start).then(|| (self.slot_start - at).as_nanos());
        let slot = age.map_or(0, |age| age.div_ceil(config.slot.as_nanos().max(1)));
        if let Some(earned) = self.earned.get_mut(slot.try_into().unwrap_or(usize::MAX)) {
            *earned = earned.saturating_add(config.retries.into());
        }
    }

    /// Spends the oldest earnings first, and the reserve last, since it does not expire.
    pub(crate) fn withdraw(&mut self, config: &BudgetConfig, now: Instant) -> Option<TokenSource> {
        self.advance(config, now);
        let mut due = u64::from(config.successes);
        if self.balance() >= due {
            for earned in self.earned.iter_mut().rev() {
                let paid = due.min(*earned);
                *earned -= paid;
                due -= paid;
            }
            Some(TokenSource::Earnings)
        } else if self.borrowed < config.reserve {
            if self.borrowed == 0 {
                self.refilled = now;
            }
            self.borrowed += 1;
            Some(TokenSource::Reserve)
        } else {
            None
        }
    }

    pub(crate) fn refund(&mut self, source: TokenSource) {
        match source {
            TokenSource::Earnings => {
                self.earned[0] = self.earned[0].saturating_add(self.price.into())
            }
            TokenSource::Reserve => self.borrowed = self.borrowed.saturating_sub(1),
        }
    }

    pub(crate) fn retries_left(&mut self, config: &BudgetConfig, now: Instant) -> u64 {
        self.advance(config, now);
        let reserve = config.reserve.saturating_sub(self.borrowed);
        (self.balance() / u64::from(self.price)).saturating_add(reserve.into())
    }

    pub(crate) fn is_idle(&mut self, config: &BudgetConfig, now: Instant) -> bool {
        self.advance(config, now);
        self.borrowed == 0 && self.balance() == 0
    }

    fn balance(&self) -> u64 {
        self.earned
            .iter()
            .fold(0, |sum, earned| sum.saturating_add(*earned))
    }

    fn advance(&mut self, config: &BudgetConfig, now: Instant) {
        if self.price != config.successes {
            let repriced =
                |units: u64| units.saturating_mul(config.successes.into()) / u64::from(self.price);
            (self.earned, self.price) = (self.earned.map(repriced), config.successes);
        }
        if now >= self.slot_end {
            let expired = take_periods(&mut self.slot_start, config.slot, SLOTS, now) as usize;
            self.earned.rotate_right(expired);
            self.earned[..expired].fill(0);
            self.slot_end = after(self.slot_start, config.slot);
        }
        if self.borrowed > 0 {
            self.borrowed -= take_periods(&mut self.refilled, config.refill, self.borrowed, now);
        }
    }
}

/// Counts the whole periods from `since` to `now`, up to `most`, and moves `since` past them.
fn take_periods(since: &mut Instant, period: Duration, most: u32, now: Instant) -> u32 {
    let periods = (now - *since).as_nanos().checked_div(period.as_nanos());
    match periods.and_then(|periods| u32::try_from(periods).ok()) {
        Some(periods) if periods < most => {
            *since += period * periods;
            periods
        }
        _ => {
            *since = now.max(*since);
            most
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::ms;

    const ONE_IN_THREE: BudgetConfig = BudgetConfig {
        retries: 1,
        successes: 3,
        slot: ms(1_000),
        reserve: 0,
        refill: ms(1_000),
    };

    fn drain(account: &mut Account, config: &BudgetConfig, now: Instant) -> usize {
        std::iter::from_fn(|| account.withdraw(config, now))
            .take(10_000)
            .count()
    }

    #[test]
    fn ratios_are_exact() {
        for (retries, successes, count, allowed) in
            [(1, 3, 2, 0), (1, 3, 3_000, 1_000), (3, 7, 70, 30)]
        {
            let (config, now) = (
                BudgetConfig {
                    retries,
                    successes,
                    ..ONE_IN_THREE
                },
                Instant::now(),
            );
            let mut account = Account::new(now);
            (0..count).for_each(|_| account.deposit(&config, now));
            assert_eq!(drain(&mut account, &config, now), allowed);
        }
    }

    #[test]
    fn earnings_expire_with_the_window_and_the_oldest_are_spent_first() {
        let (config, start) = (&ONE_IN_THREE, Instant::now());
        let left_after = |spent, elapsed| {
            let mut account = Account::new(start);
            (0..30).for_each(|_| account.deposit(config, start + ms(5_500)));
            (0..9).for_each(|_| account.deposit(config, start + ms(100)));
            for _ in 0..spent {
                assert_eq!(
                    account.withdraw(config, start + ms(6_000)),
                    Some(TokenSource::Earnings)
                );
            }
            drain(&mut account, config, start + ms(elapsed))
        };
        assert_eq!(
            [9_999, 10_000, 14_999, 15_000].map(|at| left_after(0, at)),
            [13, 10, 10, 0]
        );
        assert_eq!([6_000, 10_000].map(|at| left_after(4, at)), [9, 9]);
    }

    #[test]
    fn the_reserve_refills_with_time_up_to_its_size() {
        let (config, start) = (
            &BudgetConfig {
                reserve: 5,
                ..ONE_IN_THREE
            },
            Instant::now(),
        );
        let mut account = Account::new(start);
        let times = [0, 999, 1_500, 2_000, 4_000, 9_500, 10_499, 10_500, 99_000];
        let allowed = times.map(|at| drain(&mut account, config, start + ms(at)));
        assert_eq!(allowed, [5, 0, 1, 1, 2, 5, 0, 1, 5]);
    }

    #[test]
    fn a_refund_returns_the_token_to_its_fund() {
        let (config, now) = (
            &BudgetConfig {
                reserve: 1,
                ..ONE_IN_THREE
            },
            Instant::now(),
        );
        let mut account = Account::new(now);
        (0..3).for_each(|_| account.deposit(config, now));
        for source in [TokenSource::Earnings, TokenSource::Reserve] {
            assert_eq!(account.withdraw(config, now), Some(source));
            account.refund(source);
            assert_eq!(account.withdraw(config, now), Some(source));
        }
        assert_eq!(account.withdraw(config, now), None);
    }

    #[test]
    fn an_account_is_idle_when_it_has_neither_debt_nor_earnings() {
        let (config, now) = (
            &BudgetConfig {
                reserve: 1,
                ..ONE_IN_THREE
            },
            Instant::now(),
        );
        let mut account = Account::new(now);
        account.withdraw(config, now);
        assert!(!account.is_idle(config, now));
        assert!(account.is_idle(config, now + ms(1_000)));
        account.deposit(config, now + ms(1_000));
        assert!(!account.is_idle(config, now + ms(10_000)));
        assert!(account.is_idle(config, now + ms(11_000)));
    }

    #[test]
    fn extreme_settings_do_not_overflow() {
        let now = Instant::now();
        for (span, allowed) in [(Duration::ZERO, 10_000), (Duration::MAX, 10_000)] {
            let config = BudgetConfig {
                retries: u32::MAX,
                successes: 1,
                slot: span / SLOTS,
                reserve: 1,
                refill: span,
            };
            let mut account = Account::new(now);
            account.earned[0] = u64::MAX;
            account.deposit(&config, now);
            assert_eq!(drain(&mut account, &config, now + ms(1)), allowed);
        }
    }
}

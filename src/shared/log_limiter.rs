//! The origins that have lately had failures: their names, and how much they may still log.

use std::time::Duration;

use super::Key;
use super::table::{OVERFLOW, Table};
use crate::rt::{Instant, after};
use crate::types::shown;

/// So many lines of each kind are logged at once, and then one in each interval.
const BURST: u32 = 6;
const INTERVAL: Duration = Duration::from_secs(30);

const FORGET_AFTER: Duration = Duration::from_secs(10 * 60);

#[derive(Default)]
pub(crate) struct LogLimiter(Table<Origin>);

/// The kinds of line, each with an allowance of its own.
#[derive(Clone, Copy)]
pub(crate) enum LogLine {
    Retrying,
    GivingUp,
}

#[derive(Clone)]
struct Origin {
    name: String,
    last_failure: Instant,
    /// For each kind of line, when its allowance is full again, and how many have been left out.
    lines: [(Instant, u64); 2],
}

impl LogLimiter {
    /// `None` if this `line` is to be left out. Else how many were since the last one.
    pub(super) fn may_log<'a>(
        &self,
        key: Key,
        name: impl Fn() -> &'a str,
        line: LogLine,
        now: Instant,
    ) -> Option<u64> {
        let fresh = || Origin {
            name: shown(name()).into(),
            last_failure: now,
            lines: [(now, 0); 2],
        };
        let is_idle = |it: &mut Origin| now - it.last_failure >= FORGET_AFTER;
        let visit = |key| {
            self.0
                .entry(key, now, fresh, is_idle, |it| it.take(line, now))
        };
        [key, OVERFLOW].into_iter().find_map(visit)?
    }

    pub(super) fn names(&self) -> impl Iterator<Item = (Key, String)> {
        let origins = self.0.to_vec().into_iter();
        origins.filter_map(|(key, it)| (key != OVERFLOW).then_some((key, it.name)))
    }
}

impl Origin {
    fn take(&mut self, line: LogLine, now: Instant) -> Option<u64> {
        self.last_failure = now;
        let (full_at, left_out) = &mut self.lines[line as usize];
        if *full_at - now > INTERVAL * (BURST - 1) {
            *left_out += 1;
            return None;
        }
        *full_at = after(now.max(*full_at), INTERVAL);
        Some(std::mem::take(left_out))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::secs;

    #[test]
    fn an_origin_that_keeps_failing_gets_one_burst_only() {
        let (limiter, start) = (LogLimiter::default(), Instant::now());
        let may_log = |second| {
            limiter.may_log(
                Key::default(),
                || "a",
                LogLine::Retrying,
                start + secs(second),
            )
        };
        assert_eq!((0..3_600).filter_map(may_log).count(), 6 + 119);
    }
}

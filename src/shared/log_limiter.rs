//! The origins that have lately had failures: their names, and how much they may still log.

use std::sync::Mutex;
use std::time::Duration;

use super::Key;
use super::table::Table;
use crate::rt::{Instant, after};
use crate::sync::lock;
use crate::types::shown;

/// So many lines of each kind are logged at once, and then one in each interval.
const BURST: u32 = 6;
const INTERVAL: Duration = Duration::from_secs(30);

const FORGET_AFTER: Duration = Duration::from_secs(10 * 60);

pub(crate) struct LogLimiter(Mutex<Table<Origin>>);

/// The kinds of line, each with an allowance of its own.
#[derive(Clone, Copy)]
pub(crate) enum LogLine {
    Retrying,
    GivingUp,
}

struct Origin {
    name: Box<str>,
    last_failure: Instant,
    /// For each kind of line, when its allowance is full again, and how many have been left out.
    lines: [(Instant, u64); 2],
}

impl LogLimiter {
    pub(super) fn new() -> Self {
        Self(Mutex::new(Table::new()))
    }

    /// `None` if this `line` is to be left out. Else how many were since the last one.
    pub(super) fn may_log(&self, key: Key, name: &str, line: LogLine, now: Instant) -> Option<u64> {
        let fresh = || Origin {
            name: shown(name).into(),
            last_failure: now,
            lines: [(now, 0); 2],
        };
        let mut origins = lock(&self.0);
        let origin = origins.entry(key, now, fresh, |it| now - it.last_failure >= FORGET_AFTER);
        origin.last_failure = now;
        let (full_at, left_out) = &mut origin.lines[line as usize];
        if *full_at - now > INTERVAL * (BURST - 1) {
            *left_out += 1;
            return None;
        }
        *full_at = after(now.max(*full_at), INTERVAL);
        Some(std::mem::take(left_out))
    }

    pub(super) fn names(&self) -> Vec<(Key, String)> {
        let origins = lock(&self.0);
        origins
            .iter()
            .map(|(key, it)| (*key, it.name.to_string()))
            .collect()
    }
}

//! The stretches of the timeline that a member holds, on its own clock.

use std::collections::VecDeque;
use std::iter::Peekable;
use std::time::Duration;

use crate::rt::{Instant, after};

/// In the order of time. A member asks for another only when these end soon, so they are few.
#[derive(Default)]
pub(super) struct Leases(VecDeque<Lease>);

struct Lease {
    from: Instant,
    left: Duration,
}

impl Leases {
    pub(super) fn add(&mut self, from: Instant, length: Duration) {
        self.0.push_back(Lease { from, left: length });
    }

    /// When the last one ends, unless none is left.
    pub(super) fn end(&self) -> Option<Instant> {
        self.0.back().map(|it| after(it.from, it.left))
    }

    /// Drops what lies before this time.
    pub(super) fn expire(&mut self, time: Instant) {
        self.0.retain_mut(|lease| {
            lease.left = lease.left.saturating_sub(time - lease.from);
            lease.from = lease.from.max(time);
            !lease.left.is_zero()
        });
    }

    /// When an attempt of this `length` may start.
    pub(super) fn next_turn(&self, length: Duration) -> Option<Instant> {
        self.0.iter().find(|it| it.left >= length).map(|it| it.from)
    }

    /// Uses that turn, and drops the shorter rests before it. Returns whether there was one.
    pub(super) fn take(&mut self, length: Duration) -> bool {
        while let Some(Lease { from, left }) = self.0.pop_front() {
            if let Some(left) = left.checked_sub(length) {
                let from = after(from, length);
                if !left.is_zero() {
                    self.0.push_front(Lease { from, left });
                }
                return true;
            }
        }
        false
    }

    /// Skips those of the attempts' `lengths` that will get a turn, and returns their number.
    pub(super) fn serve(&self, lengths: &mut Peekable<impl Iterator<Item = Duration>>) -> usize {
        let mut served = 0;
        for &Lease { mut left, .. } in &self.0 {
            while let Some(length) = lengths.next_if(|it| *it <= left) {
                (left, served) = (left - length, served + 1);
            }
        }
        served
    }
}

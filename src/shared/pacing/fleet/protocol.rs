//! The arguments and the result of `lease.lua`.

use std::time::Duration;

use super::spacing::Spacing;
use crate::rt::Instant;

pub(super) const SCRIPT: &str = include_str!("lease.lua");

/// Members of two versions may meet in a deploy. So a change to what the script keeps needs another prefix.
pub(super) const KEY_PREFIX: &str = "safe-retry:1:";

/// A member's commands are at least this far apart, which is fewer than 10 a second.
pub(super) const COMMAND_GAP: Duration = Duration::from_millis(110);

/// A lease starts at most this far ahead, unless it is urgent. It covers the time
/// until the next command, and as much again for a slow answer.
pub(super) const HORIZON: Duration = COMMAND_GAP.saturating_mul(2);

#[derive(Debug, Default)]
pub(super) struct Request {
    pub(super) member: u64,
    /// That of the member's own limits.
    pub(super) own: Spacing,
    /// The fleet's, as far as the member knows. If that is wrong, it gets no lease.
    pub(super) assumed: Spacing,
    /// Whether it skips the line.
    pub(super) is_urgent: bool,
    /// Beyond its share, it takes what is free within this time.
    pub(super) reach: Duration,
    pub(super) ticket: Option<Ticket>,
    /// Rising. The store chooses one, by the member's share and by what is free. With none, it only says that it lives.
    pub(super) lengths: Vec<Duration>,
}

/// A place in the line for a lease.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ticket {
    pub(super) place: Instant,
    pub(super) length: Duration,
    /// As in the [`Reply`] that gave it. The place moves back as that grows.
    pub(super) overtaken: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Reply {
    /// The time until its lease or its place in the line. With neither, until the end of the line.
    pub(super) wait: Duration,
    /// That of its lease if it `is_granted`, and else of its ticket.
    pub(super) length: Option<Duration>,
    pub(super) is_granted: bool,
    /// The length of all urgent leases so far. Only the script reads it.
    pub(super) overtaken: u64,
    pub(super) members: u32,
    pub(super) spacing: Spacing,
}

impl Request {
    pub(super) fn arguments(&self, now: Instant) -> Vec<u64> {
        let (own, assumed) = (self.own, self.assumed);
        let mut all = vec![self.member, own.attempt, own.unit, own.reserve];
        all.extend([
            assumed.attempt,
            assumed.unit,
            assumed.reserve,
            micros(HORIZON),
        ]);
        all.extend([micros(self.reach), self.is_urgent.into()]);
        // A ticket whose place has passed has waited out that much of what has overtaken it.
        let overtaken = |it: Ticket| it.overtaken.saturating_add(micros(now - it.place));
        let ticket = |it: Ticket| [micros(it.length), micros(it.place - now), overtaken(it)];
        all.extend(self.ticket.map(ticket).unwrap_or_default());
        all.extend(self.lengths.iter().copied().map(micros));
        all
    }

    /// `None` if the `result` is no reply to this request.
    pub(super) fn read(&self, result: &[u64]) -> Option<Reply> {
        let &[
            wait,
            length,
            is_granted,
            overtaken,
            members,
            attempt,
            unit,
            reserve,
        ] = result
        else {
            return None;
        };
        let offered = self.lengths.iter().find(|it| micros(**it) == length);
        Some(Reply {
            wait: Duration::from_micros(wait),
            length: if length == 0 { None } else { Some(*offered?) },
            is_granted: is_granted == 1,
            overtaken,
            members: members.try_into().ok().filter(|count| *count > 0)?,
            spacing: Spacing {
                attempt,
                unit,
                reserve,
            },
        })
    }
}

fn micros(span: Duration) -> u64 {
    span.as_nanos()
        .div_ceil(1_000)
        .try_into()
        .unwrap_or(u64::MAX)
}

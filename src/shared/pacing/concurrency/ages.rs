//! How long the attempts in flight have run, so that those of a slow route do not fill a limit for ever.

use std::time::Duration;

use crate::rt::{Instant, after};

/// So many groups start within one lifetime. Twice as many are kept, and then the oldest two become one.
const GROUPS: u32 = 8;

/// The attempts in flight, from the oldest.
#[derive(Default)]
pub(super) struct Ages(Vec<Group>);

/// Attempts that started close together.
struct Group {
    /// The number of the first of them, and its start.
    first: u64,
    started: Instant,
    running: usize,
}

impl Ages {
    /// Adds the attempt of this `number`. The ages are exact to a small share of the `lifetime`.
    pub(super) fn start(&mut self, number: u64, lifetime: Duration, now: Instant) {
        match self.0.last_mut() {
            Some(last) if now < after(last.started, lifetime / GROUPS) => last.running += 1,
            _ => self.0.push(Group {
                first: number,
                started: now,
                running: 1,
            }),
        }
        if self.0.len() > 2 * GROUPS as usize {
            let (oldest, next) = (self.0.remove(0), &mut self.0[0]);
            (next.first, next.running) = (oldest.first, next.running + oldest.running);
        }
    }

    pub(super) fn end(&mut self, number: u64) {
        if let Some(index) = self.0.iter().rposition(|it| it.first <= number) {
            self.0[index].running -= 1;
            if self.0[index].running == 0 {
                self.0.remove(index);
            }
        }
    }

    /// How many have outlived this `lifetime`.
    pub(super) fn older_than(&self, lifetime: Duration, now: Instant) -> usize {
        let old = self
            .0
            .iter()
            .take_while(|it| after(it.started, lifetime) <= now);
        old.map(|it| it.running).sum()
    }

    /// Until when so many are within this `lifetime`, if so many are in flight.
    pub(super) fn reach_until(&self, count: usize, lifetime: Duration) -> Option<Instant> {
        let mut younger = 0;
        let group = self.0.iter().rev().find(|it| {
            younger += it.running;
            younger >= count
        });
        Some(after(group?.started, lifetime))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{ms, secs};

    #[test]
    fn attempts_age_until_they_end() {
        let (mut ages, zero) = (Ages::default(), Instant::now());
        (0..4).for_each(|number| ages.start(number, secs(1), zero + ms(400 * number)));
        assert_eq!(ages.older_than(secs(1), zero + ms(1_500)), 2);
        assert_eq!(ages.reach_until(2, secs(1)), Some(zero + ms(1_800)));
        ages.end(2);
        assert_eq!(ages.reach_until(2, secs(1)), Some(zero + ms(1_400)));
        assert_eq!(ages.reach_until(4, secs(1)), None);
    }

    #[test]
    fn it_keeps_count_of_any_number_in_a_few_groups() {
        let (mut ages, zero) = (Ages::default(), Instant::now());
        (0..1_000).for_each(|number| ages.start(number, secs(1), zero + ms(50 * number)));
        assert_eq!(ages.0.len(), 2 * GROUPS as usize);
        assert_eq!(ages.older_than(secs(1), zero + secs(60)), 1_000);
        (0..1_000).for_each(|number| ages.end(number));
        assert!(ages.0.is_empty());
    }
}

//! Finds a run of refusals. They come back sooner than other answers, so their order of arrival would
//! show runs that are none. This looks at the order in which the attempts were sent.

use std::collections::VecDeque;

/// So many calls in a row are refused before the gate closes, or three times as many attempts.
pub(super) const RUN: u32 = 8;

/// This many attempts are kept. Refusals overtake each other by as many as are in flight.
const KEPT: u64 = 4_096;

/// Which of the latest attempts were refused.
#[derive(Default)]
pub(super) struct Run {
    /// The number of the first of them.
    first: u64,
    /// Up to the latest refusal.
    attempts: VecDeque<Mark>,
}

#[derive(Clone, Copy, PartialEq)]
enum Mark {
    NotRefused,
    Refused,
    /// Its refusal is evidence of a limit.
    Evidence,
}

impl Run {
    /// Leaves out the attempts before this one.
    pub(super) fn restart_at(&mut self, first: u64) {
        (self.first, self.attempts) = (first, VecDeque::new());
    }

    /// Whether an attempt shortly before this one was refused.
    pub(super) fn is_recent(&self, number: u64) -> bool {
        let latest = self.first + self.attempts.len().saturating_sub(1) as u64;
        latest > 0 && number < latest + 2 * u64::from(RUN)
    }

    /// Records that the attempt of this `number` was refused. Returns whether that makes a run.
    pub(super) fn add(&mut self, number: u64, is_evidence: bool) -> bool {
        if number < self.first {
            return false;
        }
        let dropped = (number - self.first).saturating_sub(KEPT - 1);
        (self.attempts).drain(..dropped.min(self.attempts.len() as u64) as usize);
        self.first += dropped;
        let (attempts, place) = (&mut self.attempts, (number - self.first) as usize);
        attempts.resize(attempts.len().max(place + 1), Mark::NotRefused);
        attempts[place] = if is_evidence {
            Mark::Evidence
        } else {
            Mark::Refused
        };

        let (near, is_refused) = (8 * RUN as usize, |it: &&Mark| **it != Mark::NotRefused);
        let before = || attempts.range(..place).rev().take(near);
        let after = || attempts.range(place..).take(near);
        let run = || {
            before()
                .take_while(is_refused)
                .chain(after().take_while(is_refused))
        };
        let is_call = |it: &&Mark| **it == Mark::Evidence;
        run().filter(is_call).count() as u32 >= RUN
            || run().count() as u32 >= 3 * RUN && before().chain(after()).any(|it| is_call(&it))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the attempts make a run, in whichever order they end. `E` is evidence, `r` another refusal.
    fn is_run(attempts: &str) -> bool {
        let refused = attempts.char_indices().filter(|(_, it)| *it != '.');
        let add = |run: &mut Run, (number, it)| Some(run.add(number as u64, it == 'E'));
        let found = refused.clone().scan(Run::default(), add).any(|it| it);
        assert_eq!(refused.rev().scan(Run::default(), add).any(|it| it), found);
        found
    }

    #[test]
    fn a_run_is_counted_in_calls() {
        assert!(
            is_run("..EEEEEEEE.")
                && is_run("EEErrEEEEE")
                && is_run(&format!("E{}", "r".repeat(23)))
        );
        assert!(!is_run("EEEE.EEEEEEE") && !is_run("EEEEEEErrr") && !is_run(&"r".repeat(40)));
    }

    #[test]
    fn a_run_is_found_after_many_later_refusals() {
        let mut run = Run::default();
        assert!((1..1_000).all(|number| !run.add(2 * number + 8, true)));
        assert_eq!((0..8).position(|number| run.add(number, true)), Some(7));
    }
}

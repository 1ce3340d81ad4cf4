//! Finds a number of attempts in flight beside which a further one is always refused.
//!
//! If a pool has a few more workers than the server has places, each that succeeds takes its place again at once.
//! The others are then refused at every retry while calls pass, as if the fault were their own. But those
//! calls all have fewer attempts beside them.

use std::mem;

use super::started::{ADOPTED, Started};
use crate::shared::Feedback;

/// So many refusals show a ceiling, if calls have passed in between.
const REFUSALS: u8 = 3;

#[derive(Default)]
pub(super) struct Ceiling(Option<Refused>);

/// The refusals since any attempt was accepted beside as many others.
struct Refused {
    /// The fewest attempts that were in flight beside one of them.
    beside: u32,
    count: u8,
    has_other_passed: bool,
}

impl Ceiling {
    pub(super) fn level(&self) -> Option<u32> {
        let known = self.0.as_ref().filter(|it| it.count >= REFUSALS);
        known.map(|it| it.beside)
    }

    /// Records the `reply` to an attempt, while so many `others` are in flight.
    pub(super) fn record(&mut self, sent: Started, reply: &Feedback, others: usize) {
        if reply.is_refusal() && sent.ahead != ADOPTED {
            self.0.take_if(|it| sent.ahead < it.beside);
            let refused = self.0.get_or_insert(Refused {
                beside: sent.ahead,
                count: 0,
                has_other_passed: true,
            });
            let is_new = mem::take(&mut refused.has_other_passed);
            refused.count = refused.count.saturating_add(is_new.into());
        } else if let Some(refused) = self.0.as_mut().filter(|_| reply.is_accepted()) {
            refused.has_other_passed = true;
            // At its start, some of those in flight may have been about to be refused.
            (self.0).take_if(|it| it.beside <= sent.ahead && it.beside as usize <= others);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rt::Instant;
    use crate::shared::Cause::{self, Refused, Success};

    /// After attempts with these causes, each beside so many others from its start to its end.
    fn level(attempts: &[(Cause, u32)]) -> Option<u32> {
        let (mut ceiling, now) = (Ceiling::default(), Instant::now());
        for &(cause, ahead) in attempts {
            let sent = Started {
                ahead,
                ..Started::default()
            };
            ceiling.record(sent, &Feedback::new(cause, now, now), ahead as usize);
        }
        ceiling.level()
    }

    #[test]
    fn it_takes_three_refusals_with_calls_that_pass_in_between() {
        let round = [(Refused, 5), (Success, 4)];
        assert_eq!(level(&round.repeat(3)), Some(5));
        assert_eq!(level(&round.repeat(2)), None);
        assert_eq!(level(&[(Refused, 5); 9]), None);
    }

    #[test]
    fn a_success_at_the_ceiling_or_a_refusal_below_it_disproves_it() {
        for (last, expected) in [
            ((Success, 5), None),
            ((Refused, 4), None),
            ((Refused, 6), Some(5)),
        ] {
            let mut attempts = [(Refused, 5), (Success, 4)].repeat(3);
            attempts.push(last);
            assert_eq!(level(&attempts), expected);
        }
    }
}

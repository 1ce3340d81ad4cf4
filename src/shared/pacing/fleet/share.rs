//! A member's part of a quota that the server states, and the store knows nothing of.

use std::time::Duration;

use crate::classify::Count;

/// Each member is taken to send as much as this one. The default is the whole quota.
#[derive(Clone, Copy)]
pub(in crate::shared::pacing) struct Share {
    pub(in crate::shared::pacing) members: u32,
    /// A random number from 0 up to 1, which keeps this member apart from the others.
    pub(super) phase: f32,
    /// Whether a stated rate makes the members take turns.
    pub(super) is_spaced: bool,
    /// Whether it holds calls until it has counted the others, so that they may yet come in a burst.
    pub(in crate::shared::pacing) is_joining: bool,
}

impl Share {
    /// How many members may send at the same moment.
    pub(in crate::shared::pacing) fn at_once(self) -> u32 {
        if self.is_spaced { 1 } else { self.members }
    }

    /// How long it leaves a quota to the others after this `count`, if that has less than a call for each.
    ///
    /// The wait grows as the quota empties. So a member that is alone with its work is hardly held, and
    /// if all have work, a bucket settles at about half full.
    pub(in crate::shared::pacing) fn wait(
        self,
        count: &Count,
        was_refused: bool,
    ) -> Option<Duration> {
        let (members, size) = (f64::from(self.at_once()), count.size? as f64);
        let used = 1.0 - count.remaining as f64 / size;
        // Members that were refused together must not come back together.
        let spread = if was_refused { 0.5 + self.phase } else { 1.0 };
        let resets = 4.0 * used * members / size * f64::from(spread);
        let wait = Duration::try_from_secs_f64(count.reset?.as_secs_f64() * resets);
        wait.ok().filter(|_| members > size && !count.is_of_tokens)
    }
}

impl Default for Share {
    fn default() -> Self {
        Self {
            members: 1,
            phase: 0.0,
            is_spaced: false,
            is_joining: false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::ms;

    /// The seconds that one of so many `members` waits, when a bucket of 50 that fills in 2 s has this many calls left.
    fn wait(members: u32, is_spaced: bool, remaining: u64) -> Option<f64> {
        let count = Count {
            name: String::new(),
            remaining,
            reset: Some(ms(40 * (50 - remaining))),
            size: Some(50),
            is_of_tokens: false,
        };
        let share = Share {
            members,
            is_spaced,
            phase: 0.25,
            is_joining: false,
        };
        Some(share.wait(&count, remaining == 0)?.as_secs_f64())
    }

    #[test]
    fn the_members_together_send_the_refill_when_the_bucket_is_half_full() {
        assert_eq!(wait(100, false, 25), Some(100.0 / 25.0));
        assert!(wait(100, false, 49) < Some(0.01));
        assert_eq!(wait(100, false, 0), Some(0.75 * 16.0));
    }

    #[test]
    fn they_do_not_wait_if_each_has_a_call_or_a_stated_rate_spaces_them() {
        assert_eq!([wait(50, false, 25), wait(100, true, 25)], [None; 2]);
    }
}

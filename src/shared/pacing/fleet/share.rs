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
        }
    }
}

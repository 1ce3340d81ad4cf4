//! Waits that a server has asked for, as with `Retry-After` (RFC 9110, section 10.2.3).
//!
//! A wait always holds the call that got it. With `shared_pause` it holds all calls with the same key,
//! since each of them would otherwise spend a request to learn the same.
//!
//! The calls that it has held leave spread over a further tenth of the wait. A call that cannot wait that long ends
//! at once as `deferred`, unsent. So does a call without a deadline that has been held 8 times, after any `max_wait`.
//!
//! A wait starts when its response's head arrives. It holds even if that attempt then loses to a hedge, or
//! its body breaks.

pub(super) mod waits;

use std::cmp;
use std::time::Duration;

use super::Key;
use super::table::Table;
use crate::rt::Instant;

/// After this long a call goes out and asks again, so one absurd header cannot shut an origin for good.
const LONGEST_SHARED_PAUSE: Duration = Duration::from_secs(60 * 60);

/// A start and a length, because the end of an absurd wait does not fit in an `Instant`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pause {
    pub(crate) since: Instant,
    pub(crate) length: Duration,
}

impl Pause {
    pub(crate) fn left(self, now: Instant) -> Duration {
        self.length.saturating_sub(now.duration_since(self.since))
    }

    pub(crate) fn holds(self, now: Instant) -> bool {
        !self.left(now).is_zero()
    }

    /// Whichever of the two ends later, or else the second.
    pub(crate) fn later(a: Option<Self>, b: Option<Self>, now: Instant) -> Option<Self> {
        cmp::max_by_key(a, b, |pause| pause.map(|it| it.left(now)))
    }

    /// Whether it no longer holds calls other than the one that it was named to.
    pub(super) fn is_over(self, now: Instant) -> bool {
        now.duration_since(self.since) >= self.length.min(LONGEST_SHARED_PAUSE)
    }
}

#[derive(Default)]
pub(crate) struct SharedPauses(Table<Pause>);

impl SharedPauses {
    pub(crate) fn announce(&self, key: Key, pause: Pause) {
        let now = pause.since;
        let extend = |current: &mut Pause| {
            if current.is_over(now) || current.left(now) <= pause.length {
                *current = pause;
            }
        };
        let record = || {
            self.0
                .entry(key, now, || pause, |it| it.is_over(now), extend)
        };
        // An entry for all further origins would hold calls that no server has asked to wait.
        if record().is_none() {
            self.0.evict(key, |other| other.left(now) < pause.length);
            record();
        }
    }

    /// Takes on the pauses of `other`, which may be the same.
    pub(super) fn merge(&self, other: &Self) {
        for (key, pause) in other.0.to_vec() {
            self.announce(key, pause);
        }
    }

    /// False if it has never had a pause, as is usual.
    pub(super) fn is_used(&self) -> bool {
        self.0.len() > 0
    }

    pub(crate) fn current(&self, key: impl FnOnce() -> Key, now: Instant) -> Option<Pause> {
        let pause = self.0.get(self.is_used().then(key)?, |pause| *pause);
        pause.filter(|pause| !pause.is_over(now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::secs;

    #[test]
    fn a_pause_is_extended_but_never_shortened() {
        let (pauses, key, start) = (SharedPauses::default(), Key::unique(), Instant::now());
        let announce = |at, length| {
            let since = start + secs(at);
            pauses.announce(
                key,
                Pause {
                    since,
                    length: secs(length),
                },
            );
            pauses
                .current(|| key, since)
                .map(|pause| (pause.left(since).as_secs(), pause.length.as_secs()))
        };
        assert_eq!(announce(0, 10), Some((10, 10)));
        assert_eq!(announce(2, 3), Some((8, 10)));
        assert_eq!(announce(3, 7), Some((7, 7)));
        assert_eq!(announce(4, 9), Some((9, 9)));
        assert_eq!(pauses.current(Key::unique, start), None);
        assert_eq!(pauses.current(|| key, start + secs(13)), None);
    }

    #[test]
    fn a_full_table_keeps_the_longer_pauses_and_holds_no_other_origin() {
        let (pauses, since) = (SharedPauses::default(), Instant::now());
        let announce = |origin: u32, length| {
            pauses.announce(
                Key::of(&origin),
                Pause {
                    since,
                    length: secs(length),
                },
            )
        };
        (0..25_000).for_each(|origin| announce(origin, 5));
        announce(25_000, 3_600);
        announce(25_001, 1);
        let is_held = |origin: u32, at| {
            pauses
                .current(|| Key::of(&origin), since + secs(at))
                .is_some()
        };
        assert!(is_held(25_000, 600) && !is_held(25_001, 0));
        assert!(!is_held(25_002, 0) && !is_held(25_002, 600));
    }

    #[test]
    fn an_absurd_pause_is_shared_for_an_hour() {
        let (pauses, key, since) = (SharedPauses::default(), Key::unique(), Instant::now());
        pauses.announce(
            key,
            Pause {
                since,
                length: Duration::MAX,
            },
        );
        assert!(pauses.current(|| key, since + secs(3_599)).is_some());
        assert_eq!(pauses.current(|| key, since + secs(3_600)), None);
    }
}

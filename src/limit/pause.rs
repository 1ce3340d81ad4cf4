//! Waits that a server named, for one call or for all calls that share a key.

use std::sync::Mutex;
use std::time::Duration;

use super::Key;
use super::table::Table;
use crate::sync::lock;
use crate::time::Instant;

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

    /// Whichever of the two ends later.
    pub(super) fn later(a: Option<Self>, b: Option<Self>, now: Instant) -> Option<Self> {
        // Of two that end together, the second wins.
        a.into_iter().chain(b).max_by_key(|pause| pause.left(now))
    }

    /// Whether it no longer holds calls other than the one that it was named to.
    pub(super) fn is_over(self, now: Instant) -> bool {
        now.duration_since(self.since) >= self.length.min(LONGEST_SHARED_PAUSE)
    }
}

#[derive(Debug)]
pub(crate) struct SharedPauses(Mutex<Table<Pause>>);

impl SharedPauses {
    pub(crate) fn new() -> Self {
        Self(Mutex::new(Table::new()))
    }

    pub(crate) fn announce(&self, key: Key, pause: Pause) {
        let (now, mut pauses) = (pause.since, lock(&self.0));
        let current = pauses.entry(key, now, || pause, |other| other.is_over(now));
        if current.is_over(now) || current.left(now) <= pause.left(now) {
            *current = pause;
        }
    }

    pub(crate) fn current(&self, key: Key, now: Instant) -> Option<Pause> {
        lock(&self.0)
            .get(key)
            .copied()
            .filter(|pause| !pause.is_over(now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::secs;

    #[test]
    fn a_pause_is_extended_but_never_shortened() {
        let (pauses, key, start) = (SharedPauses::new(), Key::unique(), Instant::now());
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
                .current(key, since)
                .map(|pause| (pause.left(since).as_secs(), pause.length.as_secs()))
        };
        assert_eq!(announce(0, 10), Some((10, 10)));
        assert_eq!(announce(2, 3), Some((8, 10)));
        assert_eq!(announce(3, 7), Some((7, 7)));
        assert_eq!(announce(4, 9), Some((9, 9)));
        assert_eq!(pauses.current(Key::unique(), start), None);
        assert_eq!(pauses.current(key, start + secs(13)), None);
    }

    #[test]
    fn an_absurd_pause_is_shared_for_an_hour() {
        let (pauses, key, since) = (SharedPauses::new(), Key::unique(), Instant::now());
        pauses.announce(
            key,
            Pause {
                since,
                length: Duration::MAX,
            },
        );
        assert!(pauses.current(key, since + secs(3_599)).is_some());
        assert_eq!(pauses.current(key, since + secs(3_600)), None);
    }
}

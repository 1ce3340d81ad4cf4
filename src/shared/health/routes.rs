//! What is known of each route of one origin. It tells a failing route from a failing server.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use foldhash::fast::RandomState;

use crate::rt::Instant;
use crate::shared::breaker::circuit::Circuit;
use crate::shared::gate::Gate;
use crate::shared::{Cause, Feedback, Key, Verdict};

/// A further route displaces the one that was called longest ago.
const MAX_ROUTES: usize = 128;

/// An answer shows for this long that its route works, or for this many of the gaps between its calls.
pub(crate) const WORKS_FOR: Duration = Duration::from_secs(60);
const WORKS_FOR_GAPS: u32 = 8;

/// With this many routes failing and no answer in between, the fault is the server's.
const MANY_ROUTES: u32 = 5;

/// An answer is overdue after this many times its route's latency, but not within the least patience.
const LATENCY_FACTOR: u32 = 3;
const LEAST_PATIENCE: Duration = Duration::from_millis(100);
/// The patience with a route that has never worked.
const FIRST_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub(crate) struct Routes {
    routes: HashMap<Key, Route, RandomState>,
    /// How many results it has recorded.
    count: u64,
    /// When the last answer came, and the latest start of any attempt that was answered.
    answered: Option<(Instant, Instant)>,
    /// Since that answer: whether a connection could not be made,
    is_down: bool,
    /// how many routes have become unavailable,
    failed: u32,
    /// and how many of those had worked.
    broken: u32,
}

#[derive(Clone)]
pub(crate) struct Route {
    /// Its place in the order of first calls. The order of keys differs from process to process.
    number: u64,
    /// That of the latest attempt which reached the server, and when it came.
    last: Option<(Verdict, Instant)>,
    called: Instant,
    /// When a probe of it last left, or any attempt before its first result.
    sent: Option<Instant>,
    /// A moving average that follows a slower answer at once.
    pub(crate) latency: Option<Duration>,
    /// Whether any of those answers was a success.
    has_served: bool,
    /// A moving average of the time between its results.
    gap: Duration,
    /// The first endpoint on which it has failed since it last succeeded on any.
    failed_on: Option<Key>,
    /// Whether it has failed on a second one since.
    pub(crate) fails_on_several: bool,
    pub(crate) failures_in_a_row: u32,
    /// Its own circuit, once it has been unavailable. Only the breaker has those.
    pub(crate) gate: Option<Arc<Gate<Circuit>>>,
}

impl Routes {
    /// Records an attempt of this route on an `endpoint`, unless it shows nothing of the server.
    pub(crate) fn record(
        &mut self,
        key: Key,
        endpoint: Key,
        result: &Feedback,
    ) -> Option<&mut Route> {
        if !self.is_telling(key, result) {
            return None;
        }
        let (verdict, started, now) = (result.verdict(), result.started, result.ended);
        self.make_room(key)?;
        self.count += 1;
        let route = (self.routes.entry(key)).or_insert_with(|| Route::new(self.count, now));
        let last = route.last;
        route.called = now;
        match verdict {
            Verdict::Up | Verdict::Error => {
                let latest = self
                    .answered
                    .map_or(started, |(_, other)| other.max(started));
                self.answered = Some((now, latest));
                (self.is_down, self.failed, self.broken) = (false, 0, 0);
            }
            Verdict::Unavailable => {
                let last = last.map(|(verdict, _)| verdict);
                self.failed = self.failed.saturating_add((last != Some(verdict)).into());
                self.broken = self
                    .broken
                    .saturating_add((last == Some(Verdict::Up)).into());
                self.is_down = false;
            }
            Verdict::Down => self.is_down = true,
            Verdict::Unknown => {}
        }

        route.failures_in_a_row =
            route.failures_in_a_row.saturating_add(1) * u32::from(verdict.is_outage());
        if verdict == Verdict::Up {
            let (took, usual) = (result.latency, route.latency.unwrap_or_default());
            // A refusal comes far sooner than the answer would have.
            let kept = match result.cause == Cause::Success || !route.has_served {
                true => usual - usual / 8,
                false => usual,
            };
            route.latency = Some(took.max(kept));
            route.has_served |= result.cause == Cause::Success;
            (route.failed_on, route.fails_on_several) = (None, false);
        } else if verdict != Verdict::Down {
            route.fails_on_several |= *route.failed_on.get_or_insert(endpoint) != endpoint;
        }
        // A slow success from before a failure is no sign of recovery.
        let is_outdated = last.is_some_and(|(last, at)| last != Verdict::Up && started < at);
        if verdict != Verdict::Down && !(verdict == Verdict::Up && is_outdated) {
            route.gap =
                route.gap - route.gap / 4 + last.map_or(Duration::ZERO, |(_, at)| now - at) / 4;
            route.last = Some((verdict, now));
        }
        Some(route)
    }

    /// Notes that an attempt of this route leaves. Its answer may take minutes.
    pub(crate) fn send(&mut self, key: Key, now: Instant) {
        if self.make_room(key).is_some() {
            self.count += 1;
            let route = self.routes.entry(key);
            route.or_insert_with(|| Route::new(self.count, now)).sent = Some(now);
        }
    }

    /// The route of a call that is made `now`.
    pub(crate) fn get(&mut self, key: Key, now: Instant) -> Option<&Route> {
        let route = self.routes.get_mut(&key)?;
        route.called = now;
        Some(route)
    }

    /// Whether the route worked when it was last called, and nothing says that all have stopped.
    pub(crate) fn works(&self, key: Key) -> bool {
        let last = self.routes.get(&key).and_then(|route| route.last);
        !self.is_down && self.broken < MANY_ROUTES && matches!(last, Some((Verdict::Up, _)))
    }

    pub(crate) fn fails_on_several(&self, key: Key) -> bool {
        self.routes.get(&key).is_some_and(|it| it.fails_on_several)
    }

    pub(crate) fn has_worked(&self, key: Key) -> bool {
        self.latency(key).is_some()
    }

    /// An attempt of this route that has had no answer for this long is not just slow.
    pub(crate) fn patience(&self, key: Key) -> Duration {
        let patience = |usual: Duration| usual.saturating_mul(LATENCY_FACTOR).max(LEAST_PATIENCE);
        self.latency(key).map_or(FIRST_PATIENCE, patience)
    }

    /// The same, once the route has served a call. Until then, its answers may just be slow.
    pub(crate) fn proven_patience(&self, key: Key) -> Option<Duration> {
        (self.routes.get(&key)?.has_served).then(|| self.patience(key))
    }

    /// Whether some route has worked lately, so that a failure is that of its own route.
    pub(crate) fn any_works(&self, now: Instant) -> bool {
        let works = |route: &Route| {
            let lasts = WORKS_FOR.max(route.gap * WORKS_FOR_GAPS);
            (route.last).is_some_and(|(last, at)| last == Verdict::Up && now - at < lasts)
        };
        !self.is_down && self.failed < MANY_ROUTES && self.routes.values().any(works)
    }

    /// They come in a fixed order, so that a seeded run wakes their calls in the same one.
    pub(crate) fn gates(&self) -> impl Iterator<Item = &Arc<Gate<Circuit>>> {
        let gates = self.routes.values();
        let gates = gates.filter_map(|route| Some((route.number, route.gate.as_ref()?)));
        gates.collect::<BTreeMap<_, _>>().into_values()
    }

    pub(crate) fn latency(&self, key: Key) -> Option<Duration> {
        self.routes.get(&key)?.latency
    }

    /// Whether the result is the server's doing. A timeout may not be.
    fn is_telling(&self, key: Key, result: &Feedback) -> bool {
        if !result.is_timeout() {
            return true;
        }
        // Answers came until shortly before its end, but only to earlier attempts. So it was in a queue.
        let (started, enough) = (result.started, self.patience(key));
        let was_queued = (self.answered).is_some_and(|(at, latest)| {
            latest <= started && started < at && result.ended - at < enough
        });
        !was_queued && (result.cause == Cause::TimedOut || result.latency >= enough)
    }

    /// `None` if the table is full of routes that hold calls.
    fn make_room(&mut self, key: Key) -> Option<()> {
        if self.routes.len() >= MAX_ROUTES && !self.routes.contains_key(&key) {
            let is_used = |route: &Route| route.gate.iter().any(Gate::is_used);
            let unused = self.routes.iter().filter(|(_, route)| !is_used(route));
            let (&oldest, _) = unused.min_by_key(|(_, route)| (route.called, route.number))?;
            self.routes.remove(&oldest);
        }
        Some(())
    }
}

impl Route {
    fn new(number: u64, called: Instant) -> Self {
        Self {
            number,
            last: None,
            called,
            sent: None,
            latency: None,
            has_served: false,
            gap: Duration::ZERO,
            failed_on: None,
            fails_on_several: false,
            failures_in_a_row: 0,
            gate: None,
        }
    }

    /// When an attempt last reached the server.
    pub(crate) fn tried(&self) -> Option<Instant> {
        self.last.map(|(_, at)| at)
    }

    /// The same, or when a later one left.
    pub(crate) fn tried_or_sent(&self) -> Option<Instant> {
        self.tried().max(self.sent)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::ms;

    #[test]
    fn a_further_route_displaces_the_one_that_was_called_longest_ago() {
        let (mut routes, start) = (Routes::default(), Instant::now());
        let answer = |routes: &mut Routes, key: u64, at| {
            let result = Feedback::new(Cause::Success, start, start + ms(at));
            routes.record(key.into(), Key::default(), &result).is_some()
        };
        (0..MAX_ROUTES as u64).for_each(|key| assert!(answer(&mut routes, key, key)));
        routes.get(0.into(), start + ms(500));
        assert!(answer(&mut routes, 999, 600));
        assert_eq!(
            [0, 1, 2].map(|key| routes.works(key.into())),
            [true, false, true]
        );
    }

    #[test]
    fn a_timeout_is_the_servers_once_a_later_attempt_has_been_answered() {
        let (mut routes, start) = (Routes::default(), Instant::now());
        let mut counts = |(cause, started, ended)| {
            let result = Feedback::new(cause, start + ms(started), start + ms(ended));
            routes
                .record(Key::default(), Key::default(), &result)
                .is_some()
        };
        let (answer, timeout) = (Cause::Success, Cause::TimedOut);
        let results = [
            (answer, 0, 20),
            (timeout, 10, 30),
            (answer, 15, 40),
            (answer, 5, 50),
            (timeout, 10, 60),
        ];
        assert_eq!(results.map(&mut counts), [true, false, true, true, true]);
    }
}

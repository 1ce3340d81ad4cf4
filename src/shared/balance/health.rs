//! The health of one endpoint: its recent results, its ejection and its probes.

use std::time::Duration;

use crate::rt::{Instant, after};
use crate::shared::health::probes::{Probe, ProbeConfig, Probes};
use crate::shared::{Candidate, Cause, Ejection, Feedback, Key, Verdict};

/// An endpoint that is ejected again within this time resumes its probes at their last interval.
const RELAPSE: Duration = Duration::from_secs(30);

/// A further route that fails here displaces the oldest.
const MAX_FAILING_ROUTES: usize = 16;

/// One call in this many may be risked on an endpoint that has failed. For one endpoint, the
/// number doubles with each call that is lost, this often, but the wait ends after this time.
pub(crate) const RISK_GAP: u64 = 20;
const RISK_DOUBLINGS: u32 = 4;
const LONGEST_RISK_GAP: Duration = Duration::from_secs(60);
/// The number is at least this many for each endpoint of the set, or else ejection would lose more
/// calls than the penalty for a failure does alone.
const RISK_ROUNDS: u64 = 5;

#[derive(Clone, Default)]
pub(crate) struct Health {
    pub(crate) last: Verdict,
    /// Whether the policy retries the last failure. One that has lasted until its call's deadline is not retried.
    pub(crate) is_transient: bool,
    /// How long that failure has taken.
    fails_after: Duration,
    /// Whether that failure came after the head of a response, which therefore proves nothing.
    pub(crate) fails_late: bool,
    pub(crate) failures_in_a_row: u32,
    /// The routes whose last attempt here has failed, each with its own failures in a row.
    failing: Vec<(Key, u32)>,
    pub(crate) recent: RecentResults,
    /// Present while it is ejected.
    probes: Option<Probes>,
    /// Why it was last ejected.
    pub(crate) reason: &'static str,
    /// When it was last ejected or taken back, and the interval of its probes then.
    changed: Option<(Instant, Duration)>,
    /// The moment of its last failure or risked call, unless a call may be risked at once.
    last_risk: Option<Moment>,
    risks: u32,
    /// Whether a health check has passed since its last failure.
    is_checked: bool,
}

/// A time, and how many calls the set had spared a risk by then.
#[derive(Clone, Copy)]
pub(crate) struct Moment {
    pub(crate) time: Instant,
    pub(crate) spared: u64,
}

/// The last 64 results, with a set bit for a failure.
#[derive(Clone, Copy, Default)]
pub(crate) struct RecentResults {
    bits: u64,
    pub(crate) count: u32,
}

impl Health {
    pub(crate) fn is_ejected(&self) -> bool {
        self.probes.is_some()
    }

    pub(crate) fn has_any_failure(&self) -> bool {
        self.is_ejected() || self.failures_in_a_row > 0 || !self.failing.is_empty()
    }

    /// Its failures in a row, or those of this `route` if they are more.
    pub(crate) fn failures(&self, route: Key) -> u32 {
        self.of_route(route)
            .unwrap_or(0)
            .max(self.failures_in_a_row)
    }

    pub(crate) fn has_failed(&self, route: Key) -> bool {
        self.of_route(route).is_some()
    }

    /// Whether a `call` would be retried in time if this endpoint failed as it did last.
    pub(crate) fn is_free_for(&self, call: &Candidate<'_>, now: Instant) -> bool {
        let is_in_time = |last_start: &dyn Fn() -> _| after(now, self.fails_after) <= last_start();
        self.is_transient
            && call.survives(self.last == Verdict::Down)
            && call.wait_until.is_none_or(is_in_time)
    }

    /// Whether a health check, if there is one, has to pass before a call tries it.
    pub(crate) fn awaits_check(&self) -> bool {
        (self.is_ejected() || self.failures_in_a_row > 0) && !self.is_checked
    }

    pub(crate) fn interval(&self, config: &Ejection) -> Duration {
        (self.probes.as_ref()).map_or(config.probes.first_interval, |probes| probes.interval)
    }

    /// Whether it is ejected, and its last failure has tied up a call for long. A health check that passes ends this.
    pub(crate) fn has_hung(&self, config: &Ejection) -> bool {
        self.is_ejected() && !self.is_checked && self.fails_after > config.probes.patience
    }

    /// Each probe that hangs ties up a call, so the next waits for it the longer, the longer the ejection has lasted.
    pub(crate) fn is_probe_due(&self, config: &Ejection, now: Instant) -> bool {
        let ejected_for = self.changed.map_or(Duration::ZERO, |(at, _)| now - at);
        let config = ProbeConfig {
            patience: config.probes.patience.max(ejected_for / 4),
            ..config.probes
        };
        (self.probes.as_ref()).is_none_or(|probes| probes.next(&config) <= now)
    }

    /// Whether no call has lately failed here, or been risked.
    pub(crate) fn has_failed_long_ago(&self, now: Instant) -> bool {
        (self.last_risk).is_none_or(|last| now - last.time >= LONGEST_RISK_GAP)
    }

    /// Time alone does not end the wait while it `is_slow`, since the pool would then avoid it anyway.
    pub(crate) fn is_risk_due(&self, now: Moment, is_slow: bool, endpoints: usize) -> bool {
        self.last_risk.is_none_or(|last| {
            let doublings = match is_slow || !self.has_failed_long_ago(now.time) {
                true => self.risks.min(RISK_DOUBLINGS),
                false => 0,
            };
            now.spared - last.spared >= risk_gap(endpoints).max(RISK_GAP << doublings)
        })
    }

    /// Starts a probe, due or not.
    pub(crate) fn start_probe(&mut self, config: &Ejection, now: Instant) -> Option<Probe> {
        Some(self.probes.as_mut()?.start(&config.probes, now))
    }

    /// Makes up for a probe that `started` then and was never sent.
    pub(crate) fn repeat_probe(&mut self, started: Instant) {
        self.probes.iter_mut().for_each(|it| it.repeat(started));
    }

    pub(crate) fn record_risk(&mut self, now: Moment) {
        (self.last_risk, self.risks) = (Some(now), self.risks.saturating_add(1));
    }

    /// Records a `result` of this `route`. A failure that `is_routes_fault` does not count against
    /// the endpoint. Returns whether it counts.
    pub(crate) fn record(
        &mut self,
        route: Key,
        result: &Feedback,
        is_routes_fault: bool,
        now: Moment,
    ) -> bool {
        // As in a circuit, only attempts that began in the current state count.
        if Some(result.started) < self.changed.map(|(at, _)| at) {
            return false;
        }
        let run = self.of_route(route).unwrap_or(0);
        self.failing.retain(|(other, _)| *other != route);
        self.last = result.verdict();
        if result.verdict() == Verdict::Up {
            self.take_back(now.time);
            self.recent.push(false);
            return true;
        }
        // Its earlier failures here were the route's fault too.
        let run = if is_routes_fault {
            self.failures_in_a_row = self.failures_in_a_row.saturating_sub(run);
            0
        } else {
            run.saturating_add(1)
        };
        if result.verdict() != Verdict::Down {
            self.failing.push((route, run));
            self.failing
                .drain(..self.failing.len().saturating_sub(MAX_FAILING_ROUTES));
        }
        if !is_routes_fault {
            self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
            let is_retried = result.is_transient && result.cause != Cause::DeadlinePassed;
            (self.is_transient, self.is_checked) = (is_retried, false);
            (self.last_risk, self.fails_after) = (Some(now), result.latency);
            if !self.is_ejected() {
                self.recent.push(true);
            }
        }
        !is_routes_fault
    }

    pub(crate) fn eject(&mut self, config: &Ejection, reason: &'static str, now: Instant) {
        self.reason = reason;
        let relapse = self.changed.filter(|(changed, _)| now - *changed < RELAPSE);
        let interval = relapse.map_or(Duration::ZERO, |(_, interval)| interval);
        let interval = interval.max(config.probes.first_interval);
        self.probes = Some(Probes::new(interval, now));
        (self.changed, self.recent) = (Some((now, interval)), RecentResults::default());
    }

    /// Lets it be probed at once.
    pub(crate) fn hasten(&mut self, now: Instant) {
        (self.last_risk, self.fails_after) = (None, Duration::ZERO);
        if let Some(probes) = &mut self.probes {
            *probes = Probes::new(Duration::ZERO, now);
        }
    }

    /// A check that `has_seen_outage` takes it back. One that may be blind only lets calls probe.
    ///
    /// Returns whether it is back.
    pub(crate) fn check_passed(&mut self, has_seen_outage: bool, now: Instant) -> bool {
        let is_back = has_seen_outage || self.last == Verdict::Down;
        if is_back {
            self.failing.clear();
            self.take_back(now);
        }
        self.last_risk.take_if(|_| self.risks == 0);
        self.is_checked = true;
        is_back
    }

    pub(crate) fn take_back(&mut self, now: Instant) {
        (self.last, self.failures_in_a_row) = (Verdict::Up, 0);
        (self.fails_late, self.fails_after) = (false, Duration::ZERO);
        if self.failing.is_empty() {
            self.risks = 0;
        }
        if let Some(probes) = self.probes.take() {
            self.changed = Some((now, probes.interval));
        }
    }

    fn of_route(&self, route: Key) -> Option<u32> {
        let found = self.failing.iter().find(|(other, _)| *other == route);
        found.map(|(_, failures)| *failures)
    }
}

/// At most one call in this many is risked on one of so many `endpoints`.
pub(crate) fn risk_gap(endpoints: usize) -> u64 {
    RISK_GAP.max(RISK_ROUNDS * endpoints as u64)
}

impl RecentResults {
    pub(crate) fn failures(self) -> u32 {
        self.bits.count_ones()
    }

    /// The share that has failed. Zero if there are none.
    pub(crate) fn rate(self) -> f64 {
        f64::from(self.failures()) / f64::from(self.count.max(1))
    }

    pub(crate) fn push(&mut self, has_failed: bool) {
        self.bits = self.bits << 1 | u64::from(has_failed);
        self.count = u64::BITS.min(self.count + 1);
    }
}

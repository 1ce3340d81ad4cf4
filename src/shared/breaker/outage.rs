//! One outage of a circuit: when its next probe is due, and which lane of the queue gets it.

use std::time::Duration;

use super::surge::NewCalls;
use crate::rt::{Instant, after, earlier};
use crate::shared::gate::Queue;
use crate::shared::health::check::Checker;
use crate::shared::health::probes::{Probe, ProbeConfig, Probes};

/// With no new call for this long after a probe was due, nothing shows that the origin is still down.
const STALE_AFTER: Duration = Duration::from_secs(10);

/// The bits of a lane. A *free* probe does not lose its call if it fails.
pub(super) const FREE: usize = 2;
/// An *untried* route has not failed lately, so it may work while the others do not.
pub(super) const UNTRIED: usize = 1;

pub(super) struct Outage {
    pub(super) opened: Option<Instant>,
    /// When it was last in doubt. Calls then wait until a later probe has failed.
    pub(super) retested: Option<Instant>,
    pub(super) calls: NewCalls,
    pub(super) probes: Probes,
    pub(super) probes_sent: u32,
    /// That of the call which began it. Calls from before and after a reload share it.
    pub(super) config: ProbeConfig,
    /// Whether a call that makes a free probe has come since the last probe.
    has_seen_free: bool,
    /// Whether any free probe was an ordinary call. A lookup may share the fault of its write.
    has_ordinary_probe: bool,
    /// When an untried route gets a probe of its own, so that failing ones cannot crowd it out.
    /// The second is for free probes.
    untried_turns: [Option<Instant>; 2],
    pub(super) check: CheckState,
}

pub(super) enum CheckState {
    /// There is no health check.
    Clear,
    /// No call is a probe until it has passed.
    Awaited(Checker),
    /// Calls may probe until the next failure.
    Passed,
}

impl Outage {
    pub(super) fn new(config: ProbeConfig, has_check: bool, since: Instant) -> Self {
        Self {
            opened: None,
            retested: None,
            calls: NewCalls::new(since),
            probes_sent: 0,
            probes: Probes::new(config.first_interval, since),
            config,
            has_seen_free: false,
            has_ordinary_probe: false,
            untried_turns: [None; 2],
            check: match has_check {
                true => CheckState::Awaited(Checker::default()),
                false => CheckState::Clear,
            },
        }
    }

    /// Notes that a first attempt asks after this `idle` time without one. Only retries have probed meanwhile,
    /// and those may have a fault of their own. So a client that calls in bursts must not lose one to an old outage.
    pub(super) fn note_call(
        &mut self,
        idle: Duration,
        is_surge: bool,
        is_rejecting: bool,
        now: Instant,
    ) {
        if idle >= STALE_AFTER.saturating_add(self.config.max_interval) {
            self.opened = self.opened.and(Some(now));
        }
        if is_rejecting && (is_surge || idle >= self.config.max_interval) {
            self.retested = Some(now);
        }
    }

    /// Records the failure of an attempt that `started` then.
    pub(super) fn record_failure(&mut self, is_probe: bool, started: Instant, queue: &mut Queue) {
        if let CheckState::Passed = self.check {
            self.check = CheckState::Awaited(Checker::default());
        }
        if is_probe && self.retested.take_if(|since| *since <= started).is_some() {
            queue.offer_all();
        }
    }

    /// Whether it is open and its first probe is long overdue, for lack of a call. Nothing then shows that it has lasted.
    pub(super) fn is_untested(&self, now: Instant) -> bool {
        let is_overdue = |due| now - due >= self.config.max_interval;
        self.opened.is_some()
            && self.probes_sent == 0
            && self.next_probe(FREE).is_some_and(is_overdue)
    }

    pub(super) fn is_turn_of_newest(&self) -> bool {
        self.probes_sent % 2 == 1
    }

    /// While free probes are coming, the others leave them the first fifth of an interval. If none of those is an
    /// ordinary call, it is the other way round for the 4th probe, the 8th, the 16th and so on.
    pub(super) fn next_probe(&self, lane: usize) -> Option<Instant> {
        let mut turn = self.probes.next(&self.config);
        let number = self.probes_sent.saturating_add(1);
        let gives_way = match !self.has_ordinary_probe && number >= 4 && number.is_power_of_two() {
            true => lane & FREE != 0,
            false => lane & FREE == 0 && self.has_seen_free,
        };
        if gives_way {
            turn = after(turn, self.probes.interval / 5);
        }
        let turn = earlier(
            Some(turn),
            self.untried_turns[lane / FREE].filter(|_| lane & UNTRIED != 0),
        );
        turn.filter(|_| !matches!(self.check, CheckState::Awaited(_)))
    }

    /// Records a call that came while no probe was due, and can wait `until` then.
    pub(super) fn note_waiter(&mut self, lane: usize, until: Instant, now: Instant) {
        self.has_seen_free |= lane & FREE != 0;
        if lane & UNTRIED != 0 {
            let mut turn = self.probes.next(&self.config);
            // A call that a failure would lose first leaves others most of its time to find out.
            if lane & FREE == 0 {
                turn = turn.max(now + (until - now) / 3 * 2);
            }
            let own = &mut self.untried_turns[lane / FREE];
            *own = earlier(*own, Some(turn));
        }
    }

    /// After a new route, other new ones may be waiting, so their lane keeps its turn.
    pub(super) fn start_probe(
        &mut self,
        lane: usize,
        goes_first: bool,
        is_new: bool,
        now: Instant,
    ) -> Probe {
        self.has_ordinary_probe |= lane & FREE != 0 && !goes_first;
        let probe = self.probes.start(&self.config, now);
        (self.has_seen_free, self.probes_sent) = (false, self.probes_sent.saturating_add(1));
        if lane & UNTRIED != 0 {
            self.untried_turns[lane / FREE] = is_new.then(|| after(now, self.probes.interval));
        }
        probe
    }
}

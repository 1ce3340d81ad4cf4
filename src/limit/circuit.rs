//! The breaker's rule for the gate of one origin.

use std::sync::Arc;
use std::time::Duration;

use super::Candidate;
use super::breaker::BreakerConfig;
use super::gate::{Answer, Gate, Queue, Rule, Standing};
use super::health::{Health, Probe, ProbeConfig};
use crate::time::{Instant, after};

/// Held calls leave at this fraction of the rate at which they came.
const RELEASE_SLOWDOWN: u32 = 5;
/// They all leave within this time.
const RELEASE_WINDOW: Duration = Duration::from_millis(4_500);
/// Turns that were missed are made up for, but only those of this long.
const CATCH_UP: Duration = Duration::from_millis(10);

/// With no call for this long after a probe was due, nothing shows that the origin is still down.
const STALE_AFTER: Duration = Duration::from_secs(10);
/// An origin with no call for this long is forgotten.
const FORGET_AFTER: Duration = Duration::from_secs(60 * 60);

/// While it is open, one probe goes at a time. Once it has closed, the held calls leave evenly.
pub(super) struct Circuit {
    health: Health,
    /// Those of the breaker that last opened it. Calls from before and after a reload share it.
    probes: ProbeConfig,
    opened: Instant,
    last_call: Instant,
    next_release: Instant,
    release_spacing: Duration,
}

pub(super) struct Request<'a> {
    pub(super) config: &'a BreakerConfig,
    pub(super) candidate: Candidate,
    /// For a set of endpoints, which keep their own health: whether none of them answers.
    pub(super) are_endpoints_down: Option<bool>,
}

/// A running probe. When it is dropped, the gate may offer the next.
pub(super) struct ProbePass {
    probe: Option<Probe>,
    gate: Arc<Gate<Circuit>>,
}

impl Circuit {
    pub(super) fn new(config: &BreakerConfig, now: Instant) -> Self {
        Self {
            health: Health::default(),
            probes: config.probes,
            opened: now,
            last_call: now,
            next_release: now,
            release_spacing: Duration::ZERO,
        }
    }

    /// Records whether an attempt that `started` then found its origin to be down.
    pub(super) fn record(
        &mut self,
        config: &BreakerConfig,
        is_down: bool,
        started: Instant,
        queue: &mut Queue,
        now: Instant,
    ) {
        self.last_call = now;
        if !self.health.is_current(started) {
            return;
        }
        if !is_down {
            self.close(queue, now);
        }
        self.health.record(is_down, started, now);
        if self.health.failures_in_a_row() >= config.failures {
            self.open(config, queue, now);
        }
    }

    pub(super) fn set_open(
        &mut self,
        config: &BreakerConfig,
        is_open: bool,
        queue: &mut Queue,
        now: Instant,
    ) {
        if is_open {
            self.open(config, queue, now);
        } else {
            self.close(queue, now);
        }
    }

    pub(super) fn close(&mut self, queue: &Queue, now: Instant) {
        if !self.health.is_down() {
            return;
        }
        tracing::debug!(target: "tower_safe_retry", held = queue.len(), "circuit closed");
        self.health.mark_up(now);
        // The held calls came over the time that it was open, which gives their rate.
        let window = (now - self.opened).saturating_mul(RELEASE_SLOWDOWN);
        let held = u32::try_from(queue.len()).unwrap_or(u32::MAX);
        self.release_spacing = window.min(RELEASE_WINDOW) / held.max(1);
        self.next_release = now;
    }

    /// If it is rejecting calls, how long it is until the next probe.
    pub(super) fn rejection(&self, config: &BreakerConfig, now: Instant) -> Option<Duration> {
        let next_probe = self.health.next_probe(&self.probes, true)?;
        (after(self.opened, config.hold_for) <= now).then(|| next_probe - now)
    }

    pub(super) fn is_idle(&self, now: Instant) -> bool {
        self.health.is_idle(now) || now - self.last_call >= FORGET_AFTER
    }

    fn open(&mut self, config: &BreakerConfig, queue: &mut Queue, now: Instant) {
        if self.health.is_down() {
            return;
        }
        tracing::debug!(target: "tower_safe_retry", held = queue.len(), "circuit opened");
        // Calls are waiting, so each outage starts with quick probes.
        self.health.reset_interval();
        self.health.mark_down(&config.probes, now);
        (self.probes, self.opened) = (config.probes, now);
        // What is left of an earlier backlog is now held for a limited time again.
        queue.offer_all();
    }
}

impl Rule for Circuit {
    type Request<'a> = Request<'a>;
    type Pass = Option<Probe>;

    fn is_probing(&self) -> bool {
        self.health.is_down()
    }

    fn next_turn(&self, is_good_probe: bool) -> Instant {
        let next_probe = self.health.next_probe(&self.probes, is_good_probe);
        next_probe.unwrap_or(self.next_release)
    }

    fn admit(
        &mut self,
        request: &Request<'_>,
        standing: Standing,
        queue: &mut Queue,
        now: Instant,
    ) -> Answer<Option<Probe>> {
        let (config, call) = (request.config, request.candidate);
        if let Some(is_down) = request.are_endpoints_down {
            self.set_open(config, is_down, queue, now);
        }
        // Otherwise a client that calls in bursts would lose a whole burst to an old outage.
        if now - self.last_call >= STALE_AFTER.saturating_add(self.probes.max_interval) {
            self.opened = now;
        }
        self.last_call = now;

        let is_open = self.health.is_down();
        let turn = self.next_turn(call.is_repeatable);
        let mut held_until = call.wait_until.unwrap_or(now);
        if is_open {
            held_until = held_until.min(after(self.opened, config.hold_for));
        }
        let has_room = standing != Standing::Outside || queue.len() < config.max_held;
        let can_wait = has_room && now < held_until;
        let is_next = standing == Standing::Offered || queue.len() == 0 || !can_wait;
        // Once it has closed, only the backlog waits. A call that is short of time leaves early.
        let is_exempt = !is_open && (standing == Standing::Outside || !can_wait);

        if !(is_exempt || (is_next && turn <= now)) {
            self.health.note_request(call.is_repeatable);
            return match can_wait {
                true => Answer::Wait(held_until),
                false => Answer::Reject(turn - now),
            };
        }
        if !call.is_ready {
            return Answer::WhenReady;
        }
        if !is_open && !is_exempt {
            let missed = now.checked_sub(CATCH_UP).unwrap_or(now);
            self.next_release = after(turn.max(missed), self.release_spacing);
        }
        Answer::Go(self.health.start_probe(&self.probes, now))
    }
}

impl ProbePass {
    pub(super) fn new(probe: Probe, gate: Arc<Gate<Circuit>>) -> Self {
        Self {
            probe: Some(probe),
            gate,
        }
    }
}

impl Drop for ProbePass {
    fn drop(&mut self) {
        self.gate.update(|_, _| self.probe = None);
    }
}

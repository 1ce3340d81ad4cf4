//! What a gate has of its fleet: the member, the store, and the task that joins the two.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;

use super::member::Member;
use super::share::Share;
use super::store::Fleet;
use crate::rt::{Instant, Task};
use crate::shared::GivenCost;
use crate::shared::pacing::stated::StatedRate;
use crate::types::{FleetSnapshot, QuotaSnapshot};

/// An idle member keeps the number of the others this long, since the store may be away at its next call.
const FORGET_AFTER: Duration = Duration::from_secs(10 * 60);

pub(crate) struct Membership {
    pub(super) fleet: Fleet,
    pub(super) member: Member,
    pub(super) task: Option<Task>,
    /// A random number from 0 up to 1, drawn with that task. It keeps members apart where the store does not.
    pub(super) phase: f64,
    /// Wakes the task.
    pub(super) needs_lease: Arc<Notify>,
}

impl Membership {
    pub(crate) fn new(fleet: &Fleet, rates: &[StatedRate], now: Instant) -> Self {
        Self {
            fleet: fleet.clone(),
            member: Member::new(rates, now),
            task: None,
            phase: 0.0,
            needs_lease: Arc::default(),
        }
    }

    /// Takes the place of the `old` one after a reload, if that is in the same fleet.
    pub(crate) fn inherit(&mut self, old: &mut Self, rates: &[StatedRate], now: Instant) {
        if self.fleet.is_same(&old.fleet) {
            (self.fleet, self.member) = (old.fleet.clone(), old.member.fork(rates, now));
        }
    }

    pub(in crate::shared::pacing) fn share(&self) -> Share {
        Share {
            members: self.member.members(),
            phase: self.phase as f32,
            is_spaced: self.member.is_spaced(),
            is_joining: self.member.is_joining(),
        }
    }

    pub(crate) fn asked(&mut self, cost: GivenCost, now: Instant) {
        self.member.asked(cost, now);
        self.task.iter_mut().for_each(Task::join);
        // While there are leases, the task looks at the calls by itself.
        if !self.member.has_leases() {
            self.needs_lease.notify_one();
        }
    }

    /// Whether it holds calls only until it knows how many others there are.
    pub(crate) fn awaits_count(&self) -> bool {
        self.member.is_joining() && !self.member.is_spaced()
    }

    pub(crate) fn next_turn(&self, cost: GivenCost) -> Option<Instant> {
        self.member.next_turn(cost)
    }

    pub(crate) fn start(&mut self, cost: GivenCost, now: Instant) {
        self.member.start(cost, now);
    }

    pub(crate) fn describe(&self, snapshot: &mut QuotaSnapshot) {
        snapshot.rate = self.member.foreign_rate().or(snapshot.rate);
        snapshot.fleet = Some(FleetSnapshot {
            name: self.fleet.name(),
            members: self.member.members(),
            is_connected: self.member.is_connected(),
        });
    }

    pub(crate) fn is_idle(&self, is_room_needed: bool, now: Instant) -> bool {
        is_room_needed
            || self
                .member
                .last_request()
                .is_none_or(|last| now - last >= FORGET_AFTER)
    }
}

//! What a call and the calls inside its attempts tell each other.

use super::identity::Identity;
use crate::rt::Instant;
use crate::shared::{Key, PacingId, Pause, Waits};
use crate::types::{Report, TierPin};

/// The attempt that this thread is running.
#[derive(Clone, Copy)]
pub(crate) struct Frame {
    pub(crate) id: u32,
    pub(crate) identity: Identity,
    /// How many attempts its call has spent besides this one.
    pub(crate) spent: u32,
    /// Names the pacing that it has passed.
    pub(crate) paced: Option<PacingId>,
}

/// Where the request of an attempt is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SendState {
    /// The layer holds it. Any earlier send was rejected.
    Held,
    Sent,
    /// It was sent after a rejection, so that its body was read says nothing of this send.
    SentAgain,
    /// The server has rejected its credentials.
    Rejected,
    /// The same, but there are new credentials, and the call decides whether to send it again.
    Stale,
    /// It has passed the layer twice in this attempt, so no note covers it.
    Unknown,
}

/// What the layer that holds an attempt's request needs of the shared limits.
#[derive(Clone, Copy)]
pub(crate) enum Need {
    /// Nothing, while it waits for a login. It says whether it has used the attempt's turn.
    Nothing { has_sent: bool },
    /// A turn in the quota of this account.
    Turn(Key),
}

/// An operation that writes to this many tiers is not repeated.
const MAX_PINS: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    Ended,
    FirstAttempt,
    /// It has made or planned more than one attempt, or is waiting.
    Retrying,
}

/// What an outer call and its inner calls share.
#[derive(Default)]
pub(super) struct Shared {
    pub(super) identity: Identity,
    /// What the outer call passes on: its own attempts, and all that it knows from further out.
    pub(super) outer: Known,
    /// What its attempts that have ended have left.
    pub(super) ended: Known,
    pub(super) side_wait: Option<Pause>,
    /// Each has the id of its attempt.
    pub(super) attempts: Vec<Notes>,
    pub(super) links: u64,
    /// The account that a layer inside has last named, or else the default.
    pub(super) account: Key,
}

/// What the calls inside one attempt have done.
#[derive(Default)]
pub(crate) struct Notes {
    pub(super) id: u32,
    /// The report of the same request so far.
    pub(crate) same: Option<Report>,
    pub(crate) is_same_running: bool,
    /// The report of the last side call that gave up.
    pub(crate) gave_up: Option<Report>,
    /// Whether a side call has ended in an error, which the attempt might pass on as its own.
    pub(crate) has_side_error: bool,
    /// Whether a side call with the attempt's method, path and query may have been applied.
    pub(crate) has_sent_again: bool,
    /// What an inner layer that has held the attempt's request says of it.
    pub(crate) send_state: Option<SendState>,
    /// What that layer has asked for since the call last looked.
    pub(super) need: Option<Need>,
    /// Whether a send of that layer may have been applied, whatever became of its later ones.
    pub(crate) is_in_doubt: bool,
    /// Whether one of our own clients, which neither resend nor redirect, has had the request.
    pub(crate) has_own_client: bool,
    /// Whether a hook has changed its URL for such a client, so that another URL is no sign of another request.
    pub(crate) has_new_url: bool,
    pub(super) known: Known,
    /// A running call may still prove its write unsent, so its pins are kept apart.
    pub(super) running: Vec<InnerCall>,
}

/// An inner call that is running.
pub(super) struct InnerCall {
    pub(super) id: u64,
    pub(super) stage: Stage,
    pub(super) pins: Vec<TierPin>,
    /// Until when its default total timeout is suspended, if it ever was.
    pub(super) waits_until: Option<Instant>,
}

/// What other calls of the same request have done, and where any inner call has written.
#[derive(Clone, Default)]
pub(crate) struct Known {
    pub(crate) attempts: u32,
    pub(crate) may_have_applied: bool,
    /// Whether the request must not be sent again once it may have been applied.
    pub(crate) forbids_repeating: bool,
    pub(crate) waits: Waits,
    pub(super) pins: Vec<TierPin>,
    /// The pacing that the attempts around it have passed.
    pub(super) paced: Vec<PacingId>,
}

impl Known {
    pub(super) fn add(&mut self, other: &Self) {
        self.attempts = self.attempts.saturating_add(other.attempts);
        self.may_have_applied |= other.may_have_applied;
        self.forbids_repeating |= other.forbids_repeating;
        self.waits.merge(&other.waits, Instant::now());
        self.add_pins(&other.pins);
    }

    pub(super) fn add_notes(&mut self, notes: &Notes) {
        self.add(&notes.known);
        notes.running.iter().for_each(|it| self.add_pins(&it.pins));
    }

    pub(super) fn add_pins(&mut self, pins: &[TierPin]) {
        for pin in pins {
            if self.pins.len() < MAX_PINS && !self.pins.iter().any(|own| own.is_same_tier(pin)) {
                self.pins.push(*pin);
            }
        }
        self.forbids_repeating |= self.pins.len() == MAX_PINS;
    }
}

impl Notes {
    /// The entry of the inner call of this `id`. They are sorted by that.
    pub(super) fn call(&mut self, id: u64) -> Option<&mut InnerCall> {
        let index = self.running.binary_search_by_key(&id, |it| it.id).ok()?;
        self.running.get_mut(index)
    }
}

impl Shared {
    /// Those of the attempt of this `id`, unless it has ended.
    pub(super) fn notes(&mut self, id: u32) -> Option<&mut Notes> {
        self.attempts.iter_mut().find(|it| it.id == id)
    }

    pub(super) fn pass_on(&mut self, frame: &Frame, mut outer: Known) {
        outer.paced.extend(frame.paced);
        outer.attempts = outer.attempts.saturating_add(frame.spent);
        (self.identity, self.outer) = (frame.identity, outer);
    }

    /// What the inner calls have done, `except` those of one attempt.
    pub(super) fn inside(&self, except: Option<u32>) -> Known {
        let mut known = self.ended.clone();
        let others = self.attempts.iter().filter(|it| Some(it.id) != except);
        others.for_each(|notes| known.add_notes(notes));
        known
    }
}

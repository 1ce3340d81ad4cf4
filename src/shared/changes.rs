//! Changes of shared state. Each is logged where it happens, and waits for a call to tell the observers.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use crate::sync::lock;
use crate::types::{State, StateChange, shown};

/// While no call is made, the observers miss all but this many of the latest changes.
const MAX_PENDING: usize = 1_024;

/// The changes of one set of endpoints, one breaker or one pacing that no observer has seen.
#[derive(Default)]
pub(super) struct Changes {
    pending: Mutex<VecDeque<StateChange>>,
    /// Every attempt asks, so this is kept outside the lock.
    has_pending: AtomicBool,
}

/// The name of one circuit or quota, and its state as last reported.
#[derive(Clone)]
pub(crate) struct Reporter {
    pub(super) changes: Arc<Changes>,
    pub(super) origin: Arc<str>,
    pub(super) part: Option<Arc<str>>,
    pub(super) state: State,
    pub(super) reason: Option<&'static str>,
}

impl Changes {
    pub(super) fn add(&self, change: StateChange) {
        log(&change);
        let mut pending = lock(&self.pending);
        if pending.len() == MAX_PENDING {
            pending.pop_front();
        }
        pending.push_back(change);
        self.has_pending.store(true, Relaxed);
    }

    pub(super) fn move_to(&self, changes: &mut Vec<StateChange>) {
        if self.has_pending.load(Relaxed) {
            let mut pending = lock(&self.pending);
            changes.extend(pending.drain(..));
            self.has_pending.store(false, Relaxed);
        }
    }
}

impl Reporter {
    pub(super) fn new(changes: &Arc<Changes>, origin: &str, state: State) -> Self {
        Self {
            changes: changes.clone(),
            origin: shown(origin).into(),
            part: None,
            state,
            reason: None,
        }
    }

    /// The reporter of a route or a bucket of the same origin.
    pub(super) fn of_part(&self, part: &str, state: State) -> Self {
        Self {
            part: Some(shown(part).into()),
            ..Self::new(&self.changes, &self.origin, state)
        }
    }

    /// Reports the `state`, unless it is the same as before.
    pub(super) fn set(&mut self, state: State, reason: &'static str) {
        if self.state != state {
            (self.state, self.reason) = (state, Some(reason));
            self.changes.add(StateChange {
                state,
                reason,
                origin: self.origin.to_string(),
                part: self.part.as_deref().map(str::to_owned),
            });
        }
    }
}

fn log(change: &StateChange) {
    let (origin, part, reason) = (&*change.origin, change.part.as_deref(), change.reason);
    macro_rules! log {
        ($level:ident, $message:literal) => {
            tracing::$level!(target: "tower_safe_retry", origin, part, reason, $message)
        };
    }
    match change.state {
        State::CircuitOpen => log!(warn, "circuit opened"),
        State::CircuitClosed => log!(info, "circuit closed"),
        State::EndpointEjected => log!(warn, "endpoint ejected"),
        State::EndpointReady => log!(info, "endpoint ready"),
        State::EndpointRemoved => log!(info, "endpoint removed"),
        State::QuotaSpent => log!(info, "quota spent"),
        State::QuotaLimited => log!(info, "quota limited"),
        State::QuotaAvailable => log!(info, "quota available"),
    }
}

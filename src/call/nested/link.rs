//! How a layer of ours inside an attempt tells the call what has become of the request.
//!
//! An attempt that times out is dropped and returns nothing, so only such a note can prove that its
//! request was still waiting for a token.

use std::sync::{Arc, Mutex};

use super::frame;
use super::identity::likeness;
use super::notes::{Need, Notes, SendState, Shared};
use crate::call::CallSpec;
use crate::policy::Policy;
use crate::rt::yield_once;
use crate::shared::Key;
use crate::sync::lock;
use crate::types::{Idempotency, RequestHead};

/// An attempt of an outer call, by its id. A retry carries it as a request extension too, so that a
/// layer behind a `Buffer`, which is called on another task, knows where the write has been.
#[derive(Clone)]
pub(crate) struct OuterAttempt(pub(super) Arc<Mutex<Shared>>, pub(super) u32);

impl OuterAttempt {
    /// Whether an attempt is running on this thread.
    pub(crate) fn is_running() -> bool {
        frame::is_running()
    }

    /// Whether the call of this `spec` is made or polled inside an attempt.
    pub(crate) fn is_around(spec: &CallSpec) -> bool {
        frame::is_running() || spec.head.extension::<Self>().is_some()
    }

    /// The policy whose replay limits cover the stream that is being sent on this thread.
    pub(crate) fn streaming_policy() -> Option<Policy> {
        frame::streaming_policy()
    }

    /// The attempt that is running on this thread.
    pub(super) fn current() -> Option<Self> {
        frame::link().map(|(shared, id)| Self::open(&shared, id))
    }

    /// Changes its notes, unless it has ended.
    pub(super) fn note(&self, change: impl FnOnce(&mut Notes)) {
        lock(&self.0).notes(self.1).map(change);
    }

    /// Tells the attempt that is running on this thread that one of our own clients has its request.
    #[cfg(any(feature = "reqwest-0_12", feature = "reqwest-0_13"))]
    pub(crate) fn note_own_client() {
        if let Some(attempt) = Self::current() {
            attempt.note(|notes| notes.has_own_client = true);
        }
    }

    /// Tells it that the URL of its request has been changed on the way to that client.
    #[cfg(any(feature = "reqwest-0_12", feature = "reqwest-0_13"))]
    pub(crate) fn note_new_url() {
        if let Some(attempt) = Self::current() {
            attempt.note(|notes| notes.has_new_url = true);
        }
    }

    /// Tells it that its request is unsent until this `work` has succeeded.
    #[cfg(any(feature = "reqwest-0_12", feature = "reqwest-0_13"))]
    pub(crate) async fn holding<T, E>(work: impl Future<Output = Result<T, E>>) -> Result<T, E> {
        let (attempt, mut before) = (Self::current(), None);
        attempt
            .iter()
            .for_each(|it| it.note(|notes| before = notes.send_state.replace(SendState::Held)));
        let value = work.await?;
        // The call's time may have run out meanwhile.
        yield_once().await;
        attempt
            .iter()
            .for_each(|it| it.note(|notes| notes.send_state = before));
        Ok(value)
    }

    pub(super) fn open(shared: &Arc<Mutex<Shared>>, id: u32) -> Self {
        let mut known = lock(shared);
        if known.notes(id).is_none() {
            known.attempts.push(Notes {
                id,
                ..Notes::default()
            });
        }
        Self(shared.clone(), id)
    }
}

/// A layer's link to the attempt around it.
pub(crate) enum AttemptLink {
    /// There is no such attempt.
    Alone,
    /// The layer has that attempt's request.
    Of(OuterAttempt),
    /// The layer has some other request, which proves nothing of the attempt's own.
    SideCall,
}

impl AttemptLink {
    /// Notes that the request with this `head` is held.
    pub(crate) fn take(head: &RequestHead<'_>) -> Self {
        let Some(attempt) = OuterAttempt::current().or_else(|| head.extension().cloned()) else {
            return Self::Alone;
        };
        let (request, mut shared) = (likeness(head, Key::of_uri(head.uri)), lock(&attempt.0));
        let is_own = shared.identity.is_certainly(Some(request));
        let Some(notes) = shared.notes(attempt.1).filter(|_| is_own) else {
            return Self::SideCall;
        };
        if notes.send_state.replace(SendState::Held).is_none() {
            return Self::Of(attempt.clone());
        }
        notes.send_state = Some(SendState::Unknown);
        Self::SideCall
    }

    /// Whether the attempt's rules let the request be repeated. `None` if they do not say.
    pub(crate) fn idempotency(&self) -> Option<Idempotency> {
        match self {
            Self::Of(attempt) => lock(&attempt.0).identity.idempotency,
            Self::Alone | Self::SideCall => None,
        }
    }

    /// Notes that a send may have been applied. No later note or error clears that.
    pub(crate) fn note_doubt(&self) {
        if let Self::Of(attempt) = self {
            attempt.note(|notes| notes.is_in_doubt = true);
        }
    }

    /// Tells the call what its held request needs, and lets it act on that before the layer goes on.
    pub(crate) async fn ask(&self, need: Need) {
        let Self::Of(attempt) = self else {
            return;
        };
        // On another task, the layer could go on while the call takes the request back.
        if OuterAttempt::is_running() && lock(&attempt.0).identity.is_gated {
            attempt.note(|notes| notes.need = Some(need));
            yield_once().await;
        }
    }

    pub(crate) fn note(&self, send_state: SendState) {
        if let Self::Of(attempt) = self {
            attempt.note(|notes| {
                if notes.send_state != Some(SendState::Unknown) {
                    notes.send_state = Some(send_state);
                }
            });
        }
    }
}

//! How a layer of ours inside an attempt tells the call what has become of the request.
//!
//! An attempt that times out is dropped and returns nothing, so only such a note can prove that its
//! request was still waiting for a token.

use super::OuterAttempt;
use super::identity::likeness;
use crate::shared::Key;
use crate::types::{Idempotency, RequestHead};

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
        let request = likeness(head, Key::of_uri(head.uri));
        let send_state = attempt.update_send_state(Some(request), |known| {
            known.map_or(SendState::Held, |_| SendState::Unknown)
        });
        match send_state {
            Some(SendState::Held) => Self::Of(attempt),
            _ => Self::SideCall,
        }
    }

    /// Whether the attempt's rules let the request be repeated. `None` if they do not say.
    pub(crate) fn idempotency(&self) -> Option<Idempotency> {
        match self {
            Self::Of(attempt) => attempt.identity().idempotency,
            Self::Alone | Self::SideCall => None,
        }
    }

    /// Notes that a send may have been applied. No later note or error clears that.
    pub(crate) fn note_doubt(&self) {
        if let Self::Of(attempt) = self {
            attempt.note(|notes| notes.is_in_doubt = true);
        }
    }

    pub(crate) fn note(&self, send_state: SendState) {
        if let Self::Of(attempt) = self {
            attempt.update_send_state(None, |known| match known {
                Some(SendState::Unknown) => SendState::Unknown,
                _ => send_state,
            });
        }
    }
}

//! A verdict that waits for the trailers of its response.

use std::sync::{Arc, Mutex};

use super::member::Endpoint;
use super::{Endpoints, Feedback, Key, Verdict};
use crate::rt::Instant;
use crate::sync::lock;

/// A request extension with which an outer layer offers to report how the response ends.
#[derive(Clone, Default)]
pub(crate) struct TrailingVerdict(Arc<Mutex<Option<Awaited>>>);

/// The attempt whose response has gone to the caller.
pub(super) struct Awaited {
    pub(super) set: Endpoints,
    pub(super) endpoint: Arc<Endpoint>,
    pub(super) route: Key,
    pub(super) started: Instant,
}

impl TrailingVerdict {
    pub(super) fn expect(&self, attempt: Awaited) {
        *lock(&self.0) = Some(attempt);
    }

    pub(crate) fn report(&self, verdict: Verdict) {
        let Some(attempt) = lock(&self.0).take() else {
            return;
        };
        let result = Feedback {
            verdict,
            timeout: None,
            is_transient: false,
            started: attempt.started,
            ended: Instant::now(),
        };
        (attempt.set.lock()).record(&attempt.endpoint, attempt.route, &result, true);
    }
}

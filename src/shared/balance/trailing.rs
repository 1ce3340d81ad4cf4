//! A verdict that waits for the trailers of its response.

use std::sync::{Arc, Mutex};

use super::member::Endpoint;
use crate::rt::Instant;
use crate::shared::{Endpoints, Feedback, Key, Verdict};
use crate::sync::lock;

/// A request extension with which an outer layer offers to report how the response ends.
#[derive(Clone, Default)]
pub(crate) struct TrailingVerdict(Arc<Mutex<Option<Awaited>>>);

/// The attempt whose response has gone to the caller.
pub(crate) struct Awaited {
    pub(crate) set: Endpoints,
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) route: Key,
    pub(crate) started: Instant,
}

impl TrailingVerdict {
    pub(crate) fn expect(&self, attempt: Awaited) {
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

//! A verdict that waits for the trailers of its response.

use std::sync::{Arc, Mutex};

use super::endpoint::Endpoint;
use crate::rt::Instant;
use crate::shared::{Cause, Endpoints, Feedback, Key};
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

    pub(crate) fn report(&self, cause: Cause) {
        let attempt = lock(&self.0).take();
        if let Some(it) = attempt {
            let result = Feedback::new(cause, it.started, Instant::now());
            it.set.lock().record(&it.endpoint, it.route, &result, true);
        }
    }
}

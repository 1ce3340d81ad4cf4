//! Warnings about a client that is set up in a way that cannot do what its author meant.

use std::sync::{Arc, OnceLock};

#[derive(Clone, Copy)]
pub(crate) enum Mistake {
    BufferOutside,
    NoBuffer,
    NoKeyHeader,
}

/// Which warnings a policy and its clones have given.
#[derive(Clone, Default)]
pub(crate) struct Warnings(Arc<[OnceLock<()>; 2]>);

impl Warnings {
    pub(crate) fn log_once(&self, mistake: Mistake) {
        let [of_buffer, of_keys] = &*self.0;
        let (once, text) = match mistake {
            Mistake::BufferOutside => (
                of_buffer,
                "`BufferResponseLayer` has no effect outside `SafeRetryLayer`; add it after that layer",
            ),
            Mistake::NoBuffer => (
                of_buffer,
                "the preset needs the body of a response to judge it; add a `BufferResponseLayer` \
                 after `SafeRetryLayer`, so that it is inside",
            ),
            Mistake::NoKeyHeader => (
                of_keys,
                "`generate_keys` has no effect without a header for the key; \
                 set `key_headers` if the server honours one",
            ),
        };
        once.get_or_init(|| tracing::warn!(target: "tower_safe_retry", "{text}"));
    }
}

opaque_debug!(Warnings);

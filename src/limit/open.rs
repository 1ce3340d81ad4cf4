//! What a response holds until its body has ended.

use std::fmt;
use std::sync::Arc;

use super::member::OpenStream;
use super::pacing::Slot;

/// A request extension with which an outer layer offers to keep the [`OpenResponse`] until the body ends.
#[derive(Clone, Copy)]
pub(crate) struct FollowsBody;

/// Counts an attempt as in flight until this is dropped. Public in name only.
#[derive(Clone)]
pub struct OpenResponse(Vec<Arc<(Option<Slot>, Option<OpenStream>)>>);

impl OpenResponse {
    pub(super) fn new(slot: Option<Slot>, stream: Option<OpenStream>) -> Self {
        Self(vec![Arc::new((slot, stream))])
    }

    /// Adds what an inner retry layer holds for the same response.
    pub(crate) fn with(mut self, inner: Option<Self>) -> Self {
        self.0.extend(inner.into_iter().flat_map(|inner| inner.0));
        self
    }
}

impl fmt::Debug for OpenResponse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OpenResponse").finish_non_exhaustive()
    }
}

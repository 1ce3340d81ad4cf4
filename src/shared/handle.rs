//! The inside of a `Budget`, a `Breaker` and a `Pacing`: settings that are plain data, and state that clones share.

use std::fmt;
use std::sync::{Arc, OnceLock};

use crate::types::Erased;

/// The state is made at its first use. Until then, a reload can give it that of the handle it replaces.
pub(super) struct Handle<C, S>(Arc<(C, OnceLock<Erased<Arc<S>>>)>);

impl<C, S: Default> Handle<C, S> {
    pub(super) fn new(config: C) -> Self {
        Self(Arc::new((config, OnceLock::new())))
    }

    /// A handle with other settings, and fresh state of its own.
    pub(super) fn with(&self, change: impl FnOnce(&mut C)) -> Self
    where
        C: Clone,
    {
        let mut config = self.config().clone();
        change(&mut config);
        Self::new(config)
    }

    pub(super) fn config(&self) -> &C {
        &self.0.0
    }

    pub(super) fn state(&self) -> &Arc<S> {
        self.0.1.get_or_init(|| Erased::new(Arc::default()))
    }

    /// The state, without counting as a use.
    pub(super) fn peek(&self) -> Option<&Arc<S>> {
        self.0.1.get().map(|state| &**state)
    }

    /// Starts from this `state`, unless it has been used already.
    pub(super) fn adopt(&self, state: impl FnOnce() -> Arc<S>) {
        if self.peek().is_none() {
            let _ = self.0.1.set(Erased::new(state()));
        }
    }

    pub(super) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl<C, S> Clone for Handle<C, S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<C: fmt::Debug, S> fmt::Debug for Handle<C, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.0.fmt(f)
    }
}

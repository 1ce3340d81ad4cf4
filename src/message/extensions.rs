//! A request's extensions, kept for its later attempts.

use http::Extensions;

use crate::policy::{Overrides, Policy};
use crate::types::Deadline;

/// Cloning a map costs two allocations, and one more for each entry. Often the only entry is a
/// setting for this layer, and that is kept without the map.
pub(super) enum SavedExtensions {
    Map(Extensions),
    Deadline(Deadline),
    Policy(Policy),
    Overrides(Box<Overrides>),
}

impl SavedExtensions {
    pub(super) fn restore(&self) -> Extensions {
        let mut extensions = Extensions::new();
        match self {
            Self::Map(map) => extensions.clone_from(map),
            Self::Deadline(deadline) => _ = extensions.insert(*deadline),
            Self::Policy(policy) => _ = extensions.insert(policy.clone()),
            Self::Overrides(overrides) => _ = extensions.insert(Overrides::clone(overrides)),
        }
        extensions
    }

    /// The extensions, unless the only one is a setting.
    pub(super) fn map(&self) -> Option<&Extensions> {
        match self {
            Self::Map(map) => Some(map),
            _ => None,
        }
    }

    pub(super) fn new(extensions: &Extensions) -> Self {
        let setting = || {
            let policy = || extensions.get().cloned().map(Self::Policy);
            let overrides = || extensions.get().cloned().map(Box::new).map(Self::Overrides);
            let deadline = extensions.get().copied().map(Self::Deadline);
            deadline.or_else(policy).or_else(overrides)
        };
        let only = (extensions.len() == 1).then(setting).flatten();
        only.unwrap_or_else(|| Self::Map(extensions.clone()))
    }
}

impl Default for SavedExtensions {
    fn default() -> Self {
        Self::Map(Extensions::new())
    }
}

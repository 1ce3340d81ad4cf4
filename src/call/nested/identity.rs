//! How a layer inside an attempt knows whether it has that attempt's request.
//!
//! The same method, path and query are enough to share a limit on attempts, since a mistake there
//! only costs a retry. They are not enough to share a proof: a charge and its audit record may differ
//! only in their origin, or only in their body.

use crate::classify::KeyLines;
use crate::policy::Rules;
use crate::shared::{Key, Placement, Scope};
use crate::types::{Idempotency, Likeness, RequestHead};

/// A call's request, as the layers inside its attempts compare theirs with it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Identity {
    /// An operation and a download have none.
    pub(crate) request: Option<Likeness>,
    /// False if the origin is chosen later: among the endpoints, or by an inner layer.
    names_origin: bool,
    /// Whether each attempt carries a [`Mark`].
    pub(crate) is_marked: bool,
    /// Whether its attempts take turns at the shared limits.
    pub(super) is_gated: bool,
    /// Whether it may be repeated. `None` if nothing says so, and nothing forbids it.
    pub(crate) idempotency: Option<Idempotency>,
}

/// The extension on a request that must be told from its likes. A request that other code builds lacks it.
#[derive(Clone, Copy)]
pub(crate) struct Mark;

impl Identity {
    pub(crate) fn new(
        head: &RequestHead<'_>,
        origin: Key,
        key: KeyLines,
        rules: &Rules,
        scope: &Scope,
    ) -> Self {
        let names_origin = !scope.is_balanced && !head.uri.authority.is_empty();
        // The mark costs two allocations, unless the request gets its endpoint's extension anyway.
        // At one origin, a key tells a write from others as well as the mark would.
        let is_named_by_key = names_origin && key.has_key;
        let is_at_stake = !rules.is_read && rules.accepts_proof();
        Self {
            request: Some(likeness(head, origin)),
            names_origin,
            is_marked: scope.is_balanced || (is_at_stake && !is_named_by_key),
            is_gated: rules.stages().is_some() || rules.limits().pauses.is_some(),
            idempotency: rules.idempotency_of_request(),
        }
    }

    /// Whether `other` has the same method, path and query.
    pub(crate) fn is_like(&self, other: Option<Likeness>) -> bool {
        (self.request.zip(other)).is_some_and(|(own, other)| own.target == other.target)
    }

    /// Whether what is proven of `other` is proven of this request.
    pub(crate) fn is_certainly(&self, other: Option<Likeness>) -> bool {
        // The mark alone would not do, since a copy for another server has the extensions too.
        let is_same = |(own, other): (Likeness, Likeness)| {
            (other.has_mark || !self.is_marked)
                && (own.origin == other.origin || !self.names_origin)
                && !other.has_left_endpoint
        };
        self.is_like(other) && self.request.zip(other).is_some_and(is_same)
    }
}

/// `origin` is the key of its URI.
pub(crate) fn likeness(head: &RequestHead<'_>, origin: Key) -> Likeness {
    let is_elsewhere = |it: &Placement| Key::of_uri(it.address().uri()) != origin;
    Likeness {
        target: Key::of_target(head.method, head.uri.target().as_bytes()).into(),
        origin: origin.into(),
        has_mark: head.extension::<Mark>().is_some(),
        has_left_endpoint: head.extension().is_some_and(is_elsewhere),
    }
}

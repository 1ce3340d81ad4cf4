//! Which requests are meant for a set of endpoints. Each call asks, so this is kept outside the set's lock.

use std::collections::HashMap;
use std::sync::Arc;

use foldhash::fast::RandomState;
use http::uri::Authority;

use super::Key;
use super::changes::Changes;
use crate::types::{Tier, UriText};

/// A copy of what seldom changes in a set. The set publishes a new one after each change.
#[derive(Default)]
pub(super) struct Directory {
    pub(super) key: Key,
    pub(super) name: Option<Authority>,
    /// For an origin that is in both tiers, the primary one.
    pub(super) tiers: HashMap<Key, Tier, RandomState>,
    pub(super) shares_credentials: bool,
    pub(super) follows_name: bool,
    pub(super) changes: Arc<Changes>,
}

/// What a set says of a request that is meant for it.
pub(super) struct Membership {
    pub(super) set: Key,
    /// The only tier that may see the request's credentials. `None` if both may.
    pub(super) credentials_for: Option<Tier>,
    /// Whether the primary endpoints are the addresses of a name.
    pub(super) follows_name: bool,
}

impl Directory {
    /// `None` if a request to `uri`, whose origin has this `key`, is not meant for this set.
    pub(super) fn membership(&self, uri: UriText<'_>, key: Key) -> Option<Membership> {
        // A name without a port stands for every port.
        let is_named = |name: &Authority| {
            let has_host = |(own, _): (&str, _)| own.eq_ignore_ascii_case(name.host());
            Key::of_authority(uri.scheme, name.as_str().as_bytes()) == key
                || (name.port().is_none() && uri.authority().rsplit_once(':').is_some_and(has_host))
        };
        let tier = match (uri.scheme, uri.authority) {
            ("", "") => Tier::Primary,
            ("http" | "https", _) if self.name.as_ref().is_some_and(is_named) => Tier::Primary,
            ("http" | "https", _) => *self.tiers.get(&key)?,
            _ => return None,
        };
        Some(Membership {
            set: self.key,
            credentials_for: (!self.shares_credentials).then_some(tier),
            follows_name: self.follows_name,
        })
    }
}

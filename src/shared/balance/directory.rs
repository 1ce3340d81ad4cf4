//! Which requests are meant for a set of endpoints. Each call asks, so this is kept outside the set's lock.

use std::collections::HashMap;
use std::sync::Arc;

use foldhash::fast::RandomState;
use http::uri::Authority;

use crate::shared::Key;
use crate::shared::changes::Changes;
use crate::types::{Tier, UriText};

/// A copy of what seldom changes in a set. The set publishes a new one after each change.
#[derive(Default)]
pub(crate) struct Directory {
    pub(crate) key: Key,
    pub(crate) name: Option<Authority>,
    /// For an origin that is in both tiers, the primary one.
    pub(crate) tiers: HashMap<Key, Tier, RandomState>,
    pub(crate) shares_credentials: bool,
    pub(crate) follows_name: bool,
    pub(crate) changes: Arc<Changes>,
}

/// What a set says of a request that is meant for it.
pub(crate) struct Membership {
    pub(crate) set: Key,
    /// The only tier that may see the request's credentials. `None` if both may.
    pub(crate) credentials_for: Option<Tier>,
    /// Whether the primary endpoints are the addresses of a name.
    pub(crate) follows_name: bool,
}

impl Directory {
    /// `None` if a request to `uri`, whose origin has this `key`, is not meant for this set.
    pub(crate) fn membership(&self, uri: UriText<'_>, key: Key) -> Option<Membership> {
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

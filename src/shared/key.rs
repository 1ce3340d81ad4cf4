//! The keys under which calls share state.
//!
//! Credentials are the URI's user info, and the headers `authorization`, `api-key`, `x-api-key`,
//! `x-goog-api-key`, `private-token` and `x-shopify-access-token`. Each `BearerLayer` inside the retry
//! layer is one account, whatever its tokens.

use std::hash::{BuildHasher, BuildHasherDefault, Hash, Hasher};
use std::sync::LazyLock;

use foldhash::fast::FixedState;
use http::header::{AUTHORIZATION, HOST};
use http::{HeaderName, HeaderValue, Method};

use crate::classify::ACCOUNT_HEADERS;
use crate::presets::Api;
use crate::types::{RequestHead, UriText};

/// Secret, so that nobody can choose a name that shares another origin's budget.
static SEED: LazyLock<u64> = LazyLock::new(rand::random);

/// The keys of `http` and `https`, which are as secret.
static SCHEMES: LazyLock<[Key; 2]> = LazyLock::new(|| [Key::unique(), Key::unique()]);

/// Names the calls that share a budget and a pause. A hash, so that it keeps no secret.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Key(u64);

impl Key {
    /// That of a host name, whatever its case.
    pub(crate) fn of_name(host: &str) -> Self {
        Self::of(&host.to_ascii_lowercase())
    }

    /// No hash is expected to be this.
    pub(super) const NONE: Self = Self(u64::MAX);

    pub(crate) fn of(value: &impl Hash) -> Self {
        Self(FixedState::with_seed(*SEED).hash_one(value))
    }

    /// A key that is the same in each process, as a fleet needs it. Its hash is strong enough without a secret.
    #[expect(
        deprecated,
        reason = "its successor may change its algorithm with any release"
    )]
    pub(crate) fn portable(value: &impl Hash) -> Self {
        Self(BuildHasherDefault::<std::hash::SipHasher>::new().hash_one(value))
    }

    pub(super) const SHARDS: usize = 256;

    /// Multiply-shift hashing with the secret, since anyone can find [portable](Self::portable) keys that end alike.
    pub(super) fn shard(self) -> usize {
        (self.0.wrapping_mul(*SEED | 1) >> (u64::BITS - Self::SHARDS.ilog2())) as usize
    }

    pub(crate) fn unique() -> Self {
        Self(rand::random())
    }

    /// The key of the origin that the `Host` header names.
    pub(crate) fn of_host(head: &RequestHead<'_>) -> Option<Self> {
        let host = head.headers.get(HOST)?;
        Some(Self::of_authority(head.uri.scheme, host.as_bytes()))
    }

    /// The key of a method with a path and a query.
    pub(crate) fn of_target(method: &Method, target: &[u8]) -> Self {
        // The hasher mixes in the length of each write, so no two pairs run together.
        let mut hasher = FixedState::with_seed(*SEED).build_hasher();
        hasher.write(method.as_str().as_bytes());
        hasher.write(target);
        Self(hasher.finish())
    }

    /// The key of what this one names, followed by `more`. It is as secret as this one.
    pub(super) fn and(self, more: &[u8]) -> Self {
        let mut hasher = FixedState::with_seed(self.0).build_hasher();
        hasher.write(more);
        Self(hasher.finish())
    }

    /// The key of the credentials with which a request goes to this `origin`.
    pub(super) fn of_account(origin: Self, head: &RequestHead<'_>, api: &Api) -> Self {
        let authority = Some(head.uri.authority.as_bytes()).filter(|it| it.contains(&b'@'));
        let mut key = origin.and(authority.unwrap_or_default());
        if let quota @ ([Some(_), _] | [_, Some(_)]) = (api.quota_of)(head) {
            key = Self::of(&(key, quota));
        }
        for name in head.headers.keys() {
            if !ACCOUNT_HEADERS.contains(&name.as_str()) {
                continue;
            }
            for value in head.headers.get_all(name) {
                // A sum, since the order of the headers must not matter.
                key.0 = key.0.wrapping_add(Self::of(&credential(name, value)).0);
            }
        }
        key
    }

    pub(crate) fn of_uri(uri: UriText<'_>) -> Self {
        Self::of_authority(uri.scheme, uri.authority.as_bytes())
    }

    /// The same key for each spelling of an origin (RFC 6454, section 4).
    pub(super) fn of_authority(scheme: &str, authority: &[u8]) -> Self {
        let (scheme, without_port) = match scheme {
            "https" => (SCHEMES[1], authority.strip_suffix(b":443")),
            _ => (SCHEMES[0], authority.strip_suffix(b":80")),
        };
        let authority = without_port.unwrap_or(authority);
        // Most have neither user info nor capitals. In ASCII, `@` comes just before `A`.
        if authority.iter().fold(true, |is_plain, byte| {
            is_plain & !(b'@'..=b'Z').contains(byte)
        }) {
            return scheme.and(authority);
        }
        let host = authority.rsplit(|byte| *byte == b'@').next();
        scheme.and(&host.unwrap_or_default().to_ascii_lowercase())
    }
}

/// The part of a key or a token that names the caller.
fn credential<'a>(name: &HeaderName, value: &'a HeaderValue) -> &'a [u8] {
    let value = value.as_bytes();
    match name == AUTHORIZATION && !value.starts_with(b"Bearer ") {
        // A signature, which differs in each request, comes after a comma.
        true => value.split(|it| *it == b',').next().unwrap_or(value),
        false => value,
    }
}

impl From<Key> for u64 {
    fn from(key: Key) -> Self {
        key.0
    }
}

impl From<u64> for Key {
    fn from(hash: u64) -> Self {
        Self(hash)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::Outgoing;

    fn get(uri: &str) -> http::Request<()> {
        http::Request::get(uri).body(()).unwrap()
    }

    #[test]
    fn spellings_of_one_origin_share_a_key() {
        let key = |uri| Key::of_uri(get(uri).head().uri);
        assert_eq!(key("https://API.test:443/a"), key("https://me@api.test/b"));
        assert_ne!(key("https://api.test"), key("http://api.test"));
        assert_ne!(key("http://api.test:443"), key("http://api.test"));
        assert_eq!(Key::of_host(&get("/a").head()), None);
        let mut by_host = http::Request::get("/a")
            .header(HOST, "api.test:80")
            .body(())
            .unwrap();
        assert_eq!(Key::of_host(&by_host.head()), Some(key("http://api.test")));
    }

    #[test]
    fn keys_that_end_alike_are_spread_over_the_shards() {
        let shards = (0..256).map(|it| Key(Key::portable(&it).0 << 8).shard());
        assert!(shards.collect::<std::collections::HashSet<_>>().len() > 64);
    }

    #[test]
    fn no_host_over_http_has_the_key_of_another_over_https() {
        let keys = ["http", "https"]
            .map(|scheme| (b'a'..=b'z').map(move |host| Key::of_authority(scheme, &[host])));
        let keys: std::collections::HashSet<_> = keys.into_iter().flatten().collect();
        assert_eq!(keys.len(), 52);
    }
}

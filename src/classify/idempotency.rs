//! Whether a request is safe to repeat. Asked once, of the request alone.
//!
//! If a request has both an empty key header and a real one, the empty one is removed, since the server
//! might read it.

use http::{HeaderMap, HeaderName, HeaderValue, Method};

use super::credential_headers;
use crate::types::{Idempotency, set_header};

const KEY_HEADER: HeaderName = HeaderName::from_static("idempotency-key");

#[derive(Clone, Debug)]
pub(crate) struct IdempotencyRules {
    pub(crate) methods: Methods,
    pub(crate) key_headers: Vec<HeaderName>,
    pub(crate) generate_keys: bool,
    pub(crate) quote_keys: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum Methods {
    /// RFC 9110, section 9.2.2, and QUERY.
    Idempotent,
    ReadOnly,
    Only(Vec<Method>),
}

/// In rising order of what it allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Safety {
    /// The caller said so, which outranks even a gRPC service config.
    Forbidden,
    /// Nothing says that repeating is safe.
    Unknown,
    /// Safe, one attempt after another.
    Repeatable,
    /// Safe even while another attempt runs, or after the call has ended.
    Hedgeable,
}

/// What the key headers of a request hold.
#[derive(Clone, Copy, Default)]
pub(crate) struct KeyLines {
    pub(crate) has_key: bool,
    /// Whether one header has both a key and an empty line.
    pub(crate) is_mixed: bool,
}

impl IdempotencyRules {
    /// The idempotency key stays even if it is sensitive, or a retry could be applied twice.
    pub(crate) fn remove_credentials(&self, headers: &mut HeaderMap) {
        let secret = credential_headers(headers).filter(|name| !self.is_key_header(name));
        for name in secret.cloned().collect::<Vec<_>>() {
            headers.remove(name);
        }
    }

    pub(crate) fn assess(
        &self,
        method: &Method,
        key: KeyLines,
        declared: Option<Idempotency>,
    ) -> Safety {
        match declared {
            Some(Idempotency::Idempotent) => Safety::Hedgeable,
            Some(Idempotency::NotIdempotent) => Safety::Forbidden,
            None if !key.has_key && !self.methods.contains(method) => Safety::Unknown,
            None if only_reads(method) => Safety::Hedgeable,
            None => Safety::Repeatable,
        }
    }

    pub(crate) fn key_lines(&self, headers: &HeaderMap) -> KeyLines {
        let mut found = KeyLines::default();
        // Comparing the names of a usual request costs less than hashing one.
        let is_present = |name: &&HeaderName| headers.keys().any(|it| it == *name);
        for name in self.key_headers.iter().filter(is_present) {
            let lines = KeyLines::of(headers, name);
            found.has_key |= lines.has_key;
            found.is_mixed |= lines.is_mixed;
        }
        found
    }

    /// Whether this header holds an idempotency key, even one that the policy does not count.
    pub(crate) fn is_key_header(&self, name: &HeaderName) -> bool {
        *name == KEY_HEADER || self.key_headers.contains(name)
    }

    pub(crate) fn has_default_key_header(&self) -> bool {
        self.key_headers == [KEY_HEADER]
    }

    /// Whether [`prepare_key`](Self::prepare_key) has work to do for a request of this `safety`.
    pub(crate) fn needs_preparing(&self, key: KeyLines, safety: Safety) -> bool {
        match safety {
            Safety::Unknown => self.generate_keys,
            Safety::Repeatable => key.is_mixed,
            Safety::Forbidden | Safety::Hedgeable => false,
        }
    }

    /// Gives the request one clear key, and returns its safety afterwards.
    ///
    /// The key that was generated for an `earlier` send of it is used again.
    pub(crate) fn prepare_key(
        &self,
        headers: &mut HeaderMap,
        safety: Safety,
        earlier: Option<HeaderValue>,
    ) -> Safety {
        if safety == Safety::Unknown {
            let has_key = self.generate_key(headers, earlier);
            return if has_key { Safety::Repeatable } else { safety };
        }
        // A server that reads only one line might take the empty one, and apply a retry again.
        for name in &self.key_headers {
            if KeyLines::of(headers, name).is_mixed {
                let keys = headers
                    .get_all(name)
                    .iter()
                    .filter(|it| is_key(it.as_bytes()));
                let keys: Vec<_> = keys.cloned().collect();
                headers.remove(name);
                keys.into_iter()
                    .for_each(|key| _ = headers.try_append(name.clone(), key));
            }
        }
        safety
    }

    /// Adds a random key, if the policy asks for that and the headers have room.
    fn generate_key(&self, headers: &mut HeaderMap, earlier: Option<HeaderValue>) -> bool {
        let name = self.key_headers.first().filter(|_| self.generate_keys);
        name.is_some_and(|name| {
            let quote = if self.quote_keys { "\"" } else { "" };
            let new = || format!("{quote}{}{quote}", uuid(rand::random()));
            let key = earlier.or_else(|| new().try_into().ok());
            key.is_some_and(|key| set_header(headers, name, key))
        })
    }
}

impl Default for IdempotencyRules {
    fn default() -> Self {
        Self {
            methods: Methods::Idempotent,
            key_headers: vec![KEY_HEADER],
            generate_keys: false,
            quote_keys: false,
        }
    }
}

impl Methods {
    pub(crate) fn contains(&self, method: &Method) -> bool {
        match self {
            Self::Only(methods) => methods.contains(method),
            _ if only_reads(method) || method == Method::TRACE => true,
            Self::Idempotent => matches!(*method, Method::PUT | Method::DELETE),
            Self::ReadOnly => false,
        }
    }
}

impl KeyLines {
    fn of(headers: &HeaderMap, name: &HeaderName) -> Self {
        let (mut has_key, mut has_empty) = (false, false);
        for is_key in headers.get_all(name).iter().map(|it| is_key(it.as_bytes())) {
            (has_key, has_empty) = (has_key || is_key, has_empty || !is_key);
        }
        let is_mixed = has_key && has_empty;
        Self { has_key, is_mixed }
    }
}

/// An unset variable in a template leaves an empty value, or an empty quoted string.
pub(crate) fn is_key(value: &[u8]) -> bool {
    !matches!(value.trim_ascii(), b"" | b"\"\"")
}

pub(crate) fn only_reads(method: &Method) -> bool {
    matches!(*method, Method::GET | Method::HEAD | Method::OPTIONS) || method == "QUERY"
}

/// Version 4, as RFC 9562 lays it out.
fn uuid(random: [u8; 16]) -> String {
    let mut bytes = random;
    bytes[6] = 0x40 + bytes[6] % 0x10;
    bytes[8] = 0x80 + bytes[8] % 0x40;
    let mut text = format!("{:032x}", u128::from_be_bytes(bytes));
    for position in [20, 16, 12, 8] {
        text.insert(position, '-');
    }
    text
}

#[cfg(test)]
mod tests {
    use super::Safety::*;
    use super::*;
    use crate::message::Outgoing;
    use crate::testing::headers;

    fn assess(
        idempotency: &IdempotencyRules,
        method: &str,
        fields: &str,
        declared: Option<Idempotency>,
    ) -> Safety {
        let mut request = http::Request::builder().method(method).body(()).unwrap();
        *request.headers_mut() = headers(fields);
        let head = request.head();
        idempotency.assess(head.method, idempotency.key_lines(head.headers), declared)
    }

    #[test]
    fn each_method_set_admits_its_methods() {
        let admitted = |methods| {
            let idempotency = IdempotencyRules {
                methods,
                ..IdempotencyRules::default()
            };
            [
                "GET", "HEAD", "OPTIONS", "QUERY", "TRACE", "PUT", "DELETE", "POST", "PATCH", "get",
            ]
            .map(|method| assess(&idempotency, method, "", None))
        };
        let (h, r, u) = (Hedgeable, Repeatable, Unknown);
        assert_eq!(
            admitted(Methods::Idempotent),
            [h, h, h, h, r, r, r, u, u, u]
        );
        assert_eq!(admitted(Methods::ReadOnly), [h, h, h, h, r, u, u, u, u, u]);
        assert_eq!(
            admitted(Methods::Only(vec![Method::PATCH])),
            [u, u, u, u, u, u, u, u, r, u]
        );
    }

    #[test]
    fn a_key_counts_unless_it_is_empty() {
        let post = |fields| assess(&IdempotencyRules::default(), "POST", fields, None);
        assert_eq!(post("idempotency-key: 7"), Repeatable);
        for empty in [
            "idempotency-key:",
            "idempotency-key: \"\"",
            "idempotency-key:  \t",
            "key: 7",
        ] {
            assert_eq!(post(empty), Unknown, "{empty}");
        }
    }

    #[test]
    fn the_extension_outranks_method_and_key() {
        let idempotency = IdempotencyRules::default();
        assert_eq!(
            assess(&idempotency, "POST", "", Some(Idempotency::Idempotent)),
            Hedgeable
        );
        assert_eq!(
            assess(
                &idempotency,
                "GET",
                "idempotency-key: 7",
                Some(Idempotency::NotIdempotent)
            ),
            Forbidden
        );
    }

    #[test]
    fn keys_are_generated_on_request_as_uuids() {
        let (mut idempotency, mut fields) =
            (IdempotencyRules::default(), headers("idempotency-key:"));
        assert!(!idempotency.generate_key(&mut fields, None));
        idempotency.generate_keys = true;
        assert!(idempotency.generate_key(&mut fields, None));
        assert_eq!(fields[KEY_HEADER].len(), 36);
        assert_eq!(uuid([0xff; 16]), "ffffffff-ffff-4fff-bfff-ffffffffffff");
        assert_eq!(uuid([0x12; 16]), "12121212-1212-4212-9212-121212121212");
        assert_eq!(uuid([0; 16]), "00000000-0000-4000-8000-000000000000");
    }
}

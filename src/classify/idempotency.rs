//! Whether a request is safe to repeat. Asked once, of the request alone.

use http::{HeaderMap, HeaderName, HeaderValue, Method};

use crate::types::{Idempotency, RequestHead};

#[derive(Clone, Debug)]
pub(crate) struct IdempotencyRules {
    pub(crate) methods: Methods,
    pub(crate) key_headers: Vec<HeaderName>,
    pub(crate) generate_keys: bool,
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

impl IdempotencyRules {
    #[inline(always)]
    pub(crate) fn assess(&self, head: &RequestHead<'_>) -> Safety {
        match head.extension() {
            Some(Idempotency::Idempotent) => Safety::Hedgeable,
            Some(Idempotency::NotIdempotent) => Safety::Forbidden,
            None if !self.methods.contains(head.method) && self.key(head.headers).is_none() => {
                Safety::Unknown
            }
            None if only_reads(head.method) => Safety::Hedgeable,
            None => Safety::Repeatable,
        }
    }

    #[inline]
    pub(crate) fn key<'a>(&self, headers: &'a HeaderMap) -> Option<&'a HeaderValue> {
        self.key_headers
            .iter()
            .find_map(|name| headers.get(name).filter(|value| is_key(value.as_bytes())))
    }

    /// Adds a random key, if the policy asks for that and the headers have room.
    pub(crate) fn generate_key(&self, headers: &mut HeaderMap) -> bool {
        let name = self.key_headers.first().filter(|_| self.generate_keys);
        name.is_some_and(|name| {
            HeaderValue::try_from(uuid(rand::random()))
                .is_ok_and(|key| headers.try_insert(name, key).is_ok())
        })
    }
}

impl Default for IdempotencyRules {
    fn default() -> Self {
        Self {
            methods: Methods::Idempotent,
            key_headers: vec![HeaderName::from_static("idempotency-key")],
            generate_keys: false,
        }
    }
}

impl Methods {
    #[inline]
    fn contains(&self, method: &Method) -> bool {
        match self {
            Self::Only(methods) => methods.contains(method),
            _ if only_reads(method) || method == Method::TRACE => true,
            Self::Idempotent => matches!(*method, Method::PUT | Method::DELETE),
            Self::ReadOnly => false,
        }
    }
}

/// An unset variable in a template leaves an empty value, or an empty quoted string.
#[inline]
fn is_key(value: &[u8]) -> bool {
    !matches!(value.trim_ascii(), b"" | b"\"\"")
}

#[inline]
pub(crate) fn only_reads(method: &Method) -> bool {
    matches!(*method, Method::GET | Method::HEAD | Method::OPTIONS) || method.as_str() == "QUERY"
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
        declared.map(|declared| request.extensions_mut().insert(declared));
        idempotency.assess(&request.head())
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
        assert!(!idempotency.generate_key(&mut fields));
        idempotency.generate_keys = true;
        assert!(idempotency.generate_key(&mut fields));
        assert_eq!(idempotency.key(&fields).map(HeaderValue::len), Some(36));
        assert_eq!(uuid([0xff; 16]), "ffffffff-ffff-4fff-bfff-ffffffffffff");
        assert_eq!(uuid([0x12; 16]), "12121212-1212-4212-9212-121212121212");
        assert_eq!(uuid([0; 16]), "00000000-0000-4000-8000-000000000000");
    }
}

//! A request's head in one buffer.
//!
//! Most calls succeed at once and never need their head again. Cloning it costs an allocation for
//! each fresh header; copying its bytes costs one in all, and only a retry pays to parse them.

use std::borrow::Cow;

use http::header::{CONTENT_LENGTH, UPGRADE};
use http::{Extensions, HeaderMap, HeaderName, HeaderValue, Method, Version};

use super::Outgoing;
use crate::body::Scratch;
use crate::classify::{IdempotencyRules, content_length};
use crate::policy::Replay;
use crate::types::{Attempt, CallId, RequestHead, RequestLabels, UriText};

/// The lengths of a pair of fields. The first is doubled, and odd if the pair is sensitive.
const PREFIX: usize = 2 * size_of::<usize>();

/// The head of a request as the caller gave it. Every later attempt is built from this, so that
/// inner layers sign and trace it afresh.
pub(crate) struct SavedHead {
    /// Pairs of fields, each pair after its prefix: the URI's authority and the rest of it, and
    /// then each header's name and value.
    bytes: Scratch,
    // The usual values of these two need no copy.
    method: Cow<'static, str>,
    scheme: Cow<'static, str>,
    version: Version,
    extensions: Extensions,
}

impl SavedHead {
    /// Stands in for the head of an operation that is not HTTP. It has no method.
    pub(crate) fn none() -> Self {
        Self {
            bytes: Scratch::with_capacity(0, false),
            method: "".into(),
            scheme: "".into(),
            version: Version::default(),
            extensions: Extensions::new(),
        }
    }

    #[inline(always)]
    pub(crate) fn new(head: &RequestHead<'_>, replay: Replay) -> Self {
        let UriText {
            scheme,
            authority,
            rest,
        } = head.uri;
        let mut size = (1 + head.headers.len()) * PREFIX + authority.len() + rest.len();
        for (name, value) in head.headers {
            size += name.as_str().len() + value.len();
        }

        let mut bytes = Scratch::with_capacity(size, replay != Replay::Always);
        put(&mut bytes, authority, rest.as_bytes(), false);
        for (name, value) in head.headers {
            put(
                &mut bytes,
                name.as_str(),
                value.as_bytes(),
                value.is_sensitive(),
            );
        }
        Self {
            bytes,
            method: match *head.method {
                Method::GET => "GET".into(),
                Method::POST => "POST".into(),
                Method::PUT => "PUT".into(),
                Method::DELETE => "DELETE".into(),
                Method::PATCH => "PATCH".into(),
                Method::HEAD => "HEAD".into(),
                Method::OPTIONS => "OPTIONS".into(),
                _ => head.method.as_str().to_owned().into(),
            },
            scheme: match scheme {
                "" => "".into(),
                "http" => "http".into(),
                "https" => "https".into(),
                other => other.to_owned().into(),
            },
            version: head.version,
            extensions: if replay == Replay::Never {
                Extensions::new()
            } else {
                Extensions::clone(&head.extensions)
            },
        }
    }

    pub(crate) fn request<Req: Outgoing>(
        &self,
        body: Req::Body,
        attempt: Option<Attempt>,
    ) -> Option<Req> {
        let mut fields = Fields(&self.bytes);
        let uri = fields.uri(&self.scheme)?;
        let mut request = http::Request::new(body);
        *request.method_mut() = self.method()?;
        *request.version_mut() = self.version;
        *request.headers_mut() = fields.headers(|_| true)?;
        *request.extensions_mut() = self.extensions.clone();
        if let Some(attempt) = attempt {
            request.extensions_mut().insert(attempt);
        }
        Req::assemble(request, uri)
    }

    pub(crate) fn method(&self) -> Option<Method> {
        self.method.parse().ok()
    }

    pub(crate) fn uri(&self) -> UriText<'_> {
        Fields(&self.bytes).uri(&self.scheme).unwrap_or_default()
    }

    pub(crate) fn call_id(&self) -> Option<CallId> {
        self.extensions.get().copied()
    }

    pub(crate) fn labels(&self) -> RequestLabels {
        self.method().map_or(RequestLabels::NONE, |method| {
            RequestLabels::new(method, self.uri())
        })
    }

    pub(crate) fn idempotency_key(&self, rules: &IdempotencyRules) -> Option<HeaderValue> {
        rules.key(&self.headers_named(&rules.key_headers)?).cloned()
    }

    pub(crate) fn content_length(&self) -> Option<u64> {
        content_length(&self.headers_named(&[CONTENT_LENGTH])?)
    }

    /// Whether the request asks for a WebSocket or another tunnel.
    pub(crate) fn is_upgrade(&self) -> bool {
        self.method == "CONNECT"
            || self
                .headers_named(&[UPGRADE])
                .is_some_and(|found| !found.is_empty())
    }

    fn headers_named(&self, names: &[HeaderName]) -> Option<HeaderMap> {
        let mut fields = Fields(&self.bytes);
        fields.pair()?;
        fields.headers(|found| names.iter().any(|name| name.as_str().as_bytes() == found))
    }
}

#[inline(always)]
fn put(bytes: &mut Vec<u8>, first: &str, second: &[u8], is_sensitive: bool) {
    let lengths = [first.len() * 2 + usize::from(is_sensitive), second.len()];
    bytes.extend_from_slice(lengths.map(usize::to_ne_bytes).as_flattened());
    bytes.extend_from_slice(first.as_bytes());
    bytes.extend_from_slice(second);
}

struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn uri(&mut self, scheme: &'a str) -> Option<UriText<'a>> {
        let (authority, rest, _) = self.pair()?;
        Some(UriText {
            scheme,
            authority: str::from_utf8(authority).ok()?,
            rest: str::from_utf8(rest).ok()?,
        })
    }

    fn headers(mut self, is_wanted: impl Fn(&[u8]) -> bool) -> Option<HeaderMap> {
        let mut headers = HeaderMap::new();
        while !self.0.is_empty() {
            let (name, value, is_sensitive) = self.pair()?;
            if is_wanted(name) {
                // Each of the two admits a character that the other does not.
                let name =
                    HeaderName::from_lowercase(name).or_else(|_| HeaderName::from_bytes(name));
                let mut value = HeaderValue::from_bytes(value).ok()?;
                value.set_sensitive(is_sensitive);
                headers.try_append(name.ok()?, value).ok()?;
            }
        }
        Some(headers)
    }

    fn pair(&mut self) -> Option<(&'a [u8], &'a [u8], bool)> {
        let ([first, second], _) = self.0.split_off(..PREFIX)?.as_chunks() else {
            return None;
        };
        let (first, second) = (usize::from_ne_bytes(*first), usize::from_ne_bytes(*second));
        Some((
            self.0.split_off(..first / 2)?,
            self.0.split_off(..second)?,
            first % 2 == 1,
        ))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::check;

    #[test]
    fn a_head_comes_back_exactly() {
        let method = "GET|POST|[A-Za-z!#-]{1,20}";
        let uri = r"\*|[a-z]{1,9}:[0-9]{1,4}|((https?|HTTP|ws|unix)://(u:p@)?([a-zA-Z.]{1,9}|\[::1\])(:[0-9]{1,4})?)?(/[a-z%/é{}]{0,20})?(\?[a-z=&?/]{0,9})?";
        let header = (
            "host|cookie|[a-c]|[a-z0-9!#$%&'*+.^_`|~-]{1,80}",
            "[ -~\té]{0,40}",
            any::<bool>(),
        );
        let version =
            prop::sample::select(vec![Version::HTTP_10, Version::HTTP_11, Version::HTTP_2]);
        check(
            (method, uri, version, prop::collection::vec(header, 0..20)),
            |(method, uri, version, headers)| {
                let uri = uri.parse::<http::Uri>().unwrap_or_default();
                let request = http::Request::builder()
                    .method(&*method)
                    .uri(uri)
                    .version(version);
                let mut request = request.extension(7u8).body(()).unwrap();
                for (name, value, sensitive) in headers {
                    let mut value = HeaderValue::from_bytes(value.as_bytes()).unwrap();
                    value.set_sensitive(sensitive);
                    request
                        .headers_mut()
                        .append(HeaderName::try_from(name).unwrap(), value);
                }

                let snapshot = SavedHead::new(&request.head(), Replay::Always);
                let copy: http::Request<()> = snapshot.request((), None).unwrap();
                // `Debug` shows the order of the headers and which are sensitive; `==` shows the rest.
                assert_eq!(format!("{copy:?}"), format!("{request:?}"));
                assert_eq!(
                    (copy.uri(), copy.headers()),
                    (request.uri(), request.headers())
                );
                assert_eq!(copy.extensions().get(), Some(&7u8));
            },
        );
    }
}

//! A request's head in one buffer.
//!
//! Most calls succeed at once and never need their head again. Cloning it costs an allocation for
//! each fresh header; copying its bytes costs one in all, and only a retry pays to parse them.

use std::borrow::Cow;
use std::iter;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, UPGRADE};
use http::{Extensions, HeaderMap, HeaderName, HeaderValue, Method, Version};

use super::Outgoing;
use crate::body::Scratch;
use crate::classify::{IdempotencyRules, content_length, is_key};
use crate::policy::Replay;
use crate::types::{Attempt, CallId, RequestHead, RequestLabels, UriText};

/// The lengths of a pair of fields. The first is doubled, and odd if the pair is sensitive.
const PREFIX: usize = 2 * size_of::<usize>();

static GET: Method = Method::GET;
static POST: Method = Method::POST;
static PUT: Method = Method::PUT;

/// The head of a request as the caller gave it. Every later attempt is built from this, so that
/// inner layers sign and trace it afresh.
pub(crate) struct SavedHead {
    /// Pairs of fields, each pair after its prefix: the URI's authority and the rest of it, and
    /// then each header's name and value.
    bytes: Scratch,
    // The usual values of these two need no copy.
    method: Option<Cow<'static, Method>>,
    scheme: Cow<'static, str>,
    version: Version,
    extensions: Extensions,
}

impl SavedHead {
    /// Stands in for the head of an operation that is not HTTP. It has no method.
    pub(crate) fn none() -> Self {
        Self {
            bytes: Scratch::new(0, false, |_| {}),
            method: None,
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

        let bytes = Scratch::new(
            size,
            replay != Replay::Always,
            #[inline(always)]
            |bytes| {
                put(bytes, authority, rest.as_bytes(), false);
                for (name, value) in head.headers {
                    put(bytes, name.as_str(), value.as_bytes(), value.is_sensitive());
                }
            },
        );
        Self {
            bytes,
            method: Some(match *head.method {
                Method::GET => Cow::Borrowed(&GET),
                Method::POST => Cow::Borrowed(&POST),
                Method::PUT => Cow::Borrowed(&PUT),
                _ => Cow::Owned(head.method.clone()),
            }),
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
        // All values share this one copy.
        let bytes = Bytes::copy_from_slice(&self.bytes);
        let mut fields = Fields(&bytes);
        let uri = fields.uri(&self.scheme)?;
        let mut request = http::Request::new(body);
        *request.method_mut() = self.method.as_deref()?.clone();
        *request.version_mut() = self.version;
        *request.headers_mut() = fields.headers(&bytes)?;
        *request.extensions_mut() = self.extensions.clone();
        if let Some(attempt) = attempt {
            request.extensions_mut().insert(attempt);
        }
        Req::assemble(request, uri)
    }

    pub(crate) fn uri(&self) -> UriText<'_> {
        Fields(&self.bytes).uri(&self.scheme).unwrap_or_default()
    }

    pub(crate) fn call_id(&self) -> Option<CallId> {
        self.extensions.get().copied()
    }

    #[inline]
    pub(crate) fn labels(&self) -> RequestLabels<'_> {
        let (authority, rest, _) = Fields(&self.bytes).pair().unwrap_or_default();
        RequestLabels {
            method: self.method.as_deref(),
            scheme: &self.scheme,
            authority,
            rest,
        }
    }

    pub(crate) fn idempotency_key(&self, rules: &IdempotencyRules) -> Option<HeaderValue> {
        let lines = rules.key_headers.iter().flat_map(|name| self.values(name));
        lines
            .filter(|(value, _)| is_key(value))
            .find_map(|(value, is_sensitive)| {
                header_value(Bytes::copy_from_slice(value), is_sensitive)
            })
    }

    pub(crate) fn content_length(&self) -> Option<u64> {
        let mut headers = HeaderMap::new();
        for (value, _) in self.values(&CONTENT_LENGTH) {
            headers
                .try_append(CONTENT_LENGTH, HeaderValue::from_bytes(value).ok()?)
                .ok()?;
        }
        content_length(&headers)
    }

    /// Whether the request asks for a WebSocket or another tunnel.
    pub(crate) fn is_upgrade(&self) -> bool {
        self.method.as_deref() == Some(&Method::CONNECT) || self.values(&UPGRADE).next().is_some()
    }

    /// Each value of a header, and whether it is sensitive.
    #[inline]
    fn values<'a>(&'a self, name: &'a HeaderName) -> impl Iterator<Item = (&'a [u8], bool)> {
        let (mut fields, name) = (Fields(&self.bytes), name.as_str().as_bytes());
        let headers = iter::from_fn(move || fields.pair()).skip(1);
        headers.filter_map(move |(other, value, is_sensitive)| {
            (other == name).then_some((value, is_sensitive))
        })
    }
}

fn header_value(bytes: Bytes, is_sensitive: bool) -> Option<HeaderValue> {
    let mut value = HeaderValue::from_maybe_shared(bytes).ok()?;
    value.set_sensitive(is_sensitive);
    Some(value)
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

    /// `bytes` is the buffer that these fields are in.
    fn headers(mut self, bytes: &Bytes) -> Option<HeaderMap> {
        let mut rest = Self(self.0);
        let count = iter::from_fn(|| rest.pair()).count();
        // Repeated names take less room than their count, which may be above the map's limit.
        let mut headers = HeaderMap::try_with_capacity(count).unwrap_or_default();
        while !self.0.is_empty() {
            let (name, value, is_sensitive) = self.pair()?;
            // Each of the two admits a character that the other does not.
            let name = HeaderName::from_lowercase(name).or_else(|_| HeaderName::from_bytes(name));
            headers
                .try_append(
                    name.ok()?,
                    header_value(bytes.slice_ref(value), is_sensitive)?,
                )
                .ok()?;
        }
        Some(headers)
    }

    #[inline]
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

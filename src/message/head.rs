//! A request's head, kept for its later attempts.
//!
//! Most calls succeed at once and never need their head again. Cloning it costs an allocation for
//! each fresh header; copying its bytes costs one in all, and only a retry pays to parse them.

use std::borrow::Cow;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, IF_MATCH, IF_NONE_MATCH, IF_UNMODIFIED_SINCE, UPGRADE};
use http::{Extensions, HeaderMap, HeaderName, HeaderValue, Method, Version};

use super::Outgoing;
use super::extensions::SavedExtensions;
use super::fields::{Fields, Line, lines};
use crate::classify::{IdempotencyRules, content_length, is_key};
use crate::policy::Replay;
use crate::types::{RequestHead, UriText};

/// The head of a request as the caller gave it. Every later attempt is built from this, so that
/// inner layers sign and trace it afresh.
///
/// The default stands in for the head of an operation that is not HTTP. It has no method.
#[derive(Default)]
pub(crate) struct SavedHead {
    fields: Fields,
    method: Option<Method>,
    version: Version,
    extensions: SavedExtensions,
}

impl SavedHead {
    pub(crate) fn new(head: &RequestHead<'_>, replay: Replay) -> Self {
        let mut saved = Self::default();
        saved.save(head, replay);
        saved
    }

    /// The same in place of the default, which spares a call the copies.
    pub(crate) fn save(&mut self, head: &RequestHead<'_>, replay: Replay) {
        // No transport could send a head of 4 GiB, and without a method it is not built again.
        if self.fields.save(head).is_none() {
            return;
        }
        (self.method, self.version) = (Some(head.method.clone()), head.version);
        if replay != Replay::Never && !head.extensions.is_empty() {
            self.extensions = SavedExtensions::new(&head.extensions);
        }
    }

    /// Gives back spare room, for a call that has to wait.
    pub(crate) fn shrink(&mut self) {
        self.fields.shrink();
    }

    /// Builds the request again, with these further `extensions`.
    pub(crate) fn request<Req: Outgoing>(
        &self,
        body: Req::Body,
        extensions: Extensions,
    ) -> Option<Req> {
        let (uri, headers) = self.fields.copy();
        let mut request = http::Request::new(body);
        *request.method_mut() = self.method.clone()?;
        *request.version_mut() = self.version;
        *request.headers_mut() = header_map(&headers)?;
        *request.extensions_mut() = self.extensions.restore();
        request.extensions_mut().extend(extensions);
        Req::assemble(request, uri)
    }

    /// Shows the head to `look`.
    pub(crate) fn view<T>(&self, look: impl FnOnce(&RequestHead<'_>) -> T) -> T {
        let (_, headers) = self.fields.copy();
        look(&RequestHead {
            method: self.method().unwrap_or(&Method::GET),
            uri: self.uri(),
            version: self.version,
            headers: &header_map(&headers).unwrap_or_default(),
            extensions: Cow::Owned(self.extensions.restore()),
            timeout: None,
        })
    }

    pub(crate) fn uri(&self) -> UriText<'_> {
        self.fields.uri()
    }

    pub(crate) fn has_authority(&self) -> bool {
        self.fields.has_authority()
    }

    pub(crate) fn version(&self) -> Version {
        self.version
    }

    /// An extension that is not one of the layer's settings.
    pub(crate) fn extension<T: Send + Sync + 'static>(&self) -> Option<&T> {
        self.extensions.map()?.get()
    }

    /// `None` for an operation that is not HTTP.
    pub(crate) fn method(&self) -> Option<&Method> {
        self.method.as_ref()
    }

    pub(crate) fn idempotency_key(&self, rules: &IdempotencyRules) -> Option<HeaderValue> {
        rules.key_headers.iter().find_map(|name| {
            let line = self.lines(name).find(|line| is_key(line.value))?;
            header_value(Bytes::copy_from_slice(line.value), line.is_sensitive)
        })
    }

    pub(crate) fn content_length(&self) -> Option<u64> {
        let mut headers = HeaderMap::new();
        for line in self.lines(&CONTENT_LENGTH) {
            let value = HeaderValue::from_bytes(line.value).ok()?;
            headers.try_append(CONTENT_LENGTH, value).ok()?;
        }
        content_length(&headers)
    }

    /// Whether the request applies only to one version of its resource, or to none (RFC 9110, section 13.1).
    pub(crate) fn has_precondition(&self) -> bool {
        let any = |name: HeaderName, holds: fn(&[u8]) -> bool| {
            self.lines(&name).any(|line| holds(line.value.trim_ascii()))
        };
        any(IF_MATCH, |tag| !matches!(tag, b"" | b"*"))
            || any(IF_NONE_MATCH, |tag| tag == b"*")
            || any(IF_UNMODIFIED_SINCE, |date| !date.is_empty())
    }

    /// Whether the request asks for a WebSocket or another tunnel.
    pub(crate) fn is_upgrade(&self) -> bool {
        self.method == Some(Method::CONNECT) || self.lines(&UPGRADE).next().is_some()
    }

    /// Each line of a header.
    fn lines<'a>(&'a self, name: &'a HeaderName) -> impl Iterator<Item = Line<'a>> {
        let name = name.as_str().as_bytes();
        self.fields.lines().filter(move |line| line.name == name)
    }
}

fn header_map(bytes: &Bytes) -> Option<HeaderMap> {
    let lines = lines(bytes);
    // Repeated names take less room than their count, which may be above the map's limit.
    let mut headers = HeaderMap::try_with_capacity(lines.clone().count()).unwrap_or_default();
    for line in lines {
        // Each of the two admits a character that the other does not.
        let name =
            HeaderName::from_lowercase(line.name).or_else(|_| HeaderName::from_bytes(line.name));
        let value = header_value(bytes.slice_ref(line.value), line.is_sensitive)?;
        headers.try_append(name.ok()?, value).ok()?;
    }
    Some(headers)
}

fn header_value(bytes: Bytes, is_sensitive: bool) -> Option<HeaderValue> {
    let mut value = HeaderValue::from_maybe_shared(bytes).ok()?;
    value.set_sensitive(is_sensitive);
    Some(value)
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
            "[ -~\té]{0,40}|[ -~]{500}",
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
                let copy: http::Request<()> = snapshot.request((), Extensions::new()).unwrap();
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

    #[test]
    fn a_head_of_any_size_comes_back() {
        for length in (0..100)
            .chain(480..530)
            .chain(1_950..2_100)
            .chain([9_000, 7])
        {
            let value: String = ('a'..='z').cycle().take(length).collect();
            let mut request = http::Request::post("/a")
                .header("x", &value)
                .body(())
                .unwrap();
            for replay in [Replay::Always, Replay::IfCheap] {
                let mut saved = SavedHead::new(&request.head(), replay);
                for _ in ["as it is saved", "shrunk"] {
                    let copy: http::Request<()> = saved.request((), Extensions::new()).unwrap();
                    assert_eq!(
                        (copy.uri(), copy.headers()),
                        (request.uri(), request.headers())
                    );
                    saved.shrink();
                }
            }
        }
    }
}

//! A request's head in one buffer.
//!
//! Most calls succeed at once and never need their head again. Cloning it costs an allocation for
//! each fresh header; copying its bytes costs one in all, and only a retry pays to parse them.

use http::{Extensions, HeaderMap, HeaderName, HeaderValue, Method, Version};

use crate::classify::Gate;
use crate::extension::Attempt;
use crate::head::{RequestHead, UriText};
use crate::message::Outgoing;

const PREFIX: usize = size_of::<usize>();

pub(super) struct Snapshot {
    /// Fields, each after its length: the method, the URI's three parts, and then for each header
    /// its name and its value. A byte that is 1 if it is sensitive follows each value.
    bytes: Vec<u8>,
    version: Version,
    extensions: Extensions,
}

impl Snapshot {
    #[inline]
    pub(super) fn new(head: &RequestHead<'_>) -> Self {
        let UriText { scheme, authority, rest } = head.uri;
        let line = [head.method.as_str(), scheme, authority, rest];
        let size = |(name, value): (&HeaderName, &HeaderValue)| {
            2 * PREFIX + name.as_str().len() + value.len() + 1
        };
        let size = line.iter().map(|part| PREFIX + part.len()).chain(head.headers.iter().map(size));

        let mut bytes = Vec::with_capacity(size.sum());
        for part in line {
            put(&mut bytes, part.as_bytes());
        }
        for (name, value) in head.headers {
            put(&mut bytes, name.as_str().as_bytes());
            put(&mut bytes, value.as_bytes());
            bytes.push(value.is_sensitive().into());
        }
        Self { bytes, version: head.version, extensions: Extensions::clone(&head.extensions) }
    }

    pub(super) fn request<Req: Outgoing>(
        &self,
        body: Req::Body,
        attempt: Option<Attempt>,
    ) -> Option<Req> {
        let mut fields = Fields(&self.bytes);
        let (method, uri) = fields.line()?;
        let mut request = http::Request::new(body);
        *request.method_mut() = Method::from_bytes(method.as_bytes()).ok()?;
        *request.version_mut() = self.version;
        *request.headers_mut() = fields.headers(|_| true)?;
        *request.extensions_mut() = self.extensions.clone();
        if let Some(attempt) = attempt {
            request.extensions_mut().insert(attempt);
        }
        Req::assemble(request, uri)
    }

    pub(super) fn key(&self, gate: &Gate) -> Option<HeaderValue> {
        let mut fields = Fields(&self.bytes);
        fields.line()?;
        let headers = fields
            .headers(|name| gate.key_headers.iter().any(|key| key.as_str().as_bytes() == name))?;
        gate.key(&headers).cloned()
    }
}

#[inline]
fn put(bytes: &mut Vec<u8>, field: &[u8]) {
    bytes.extend_from_slice(&field.len().to_ne_bytes());
    bytes.extend_from_slice(field);
}

struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn line(&mut self) -> Option<(&'a str, UriText<'a>)> {
        let mut text = || str::from_utf8(self.field()?).ok();
        Some((text()?, UriText { scheme: text()?, authority: text()?, rest: text()? }))
    }

    fn headers(mut self, is_wanted: impl Fn(&[u8]) -> bool) -> Option<HeaderMap> {
        let mut headers = HeaderMap::new();
        while !self.0.is_empty() {
            let (name, value, sensitive) =
                (self.field()?, self.field()?, self.0.split_off_first()?);
            if is_wanted(name) {
                // Each of the two admits a character that the other does not.
                let name =
                    HeaderName::from_lowercase(name).or_else(|_| HeaderName::from_bytes(name));
                let mut value = HeaderValue::from_bytes(value).ok()?;
                value.set_sensitive(*sensitive == 1);
                headers.try_append(name.ok()?, value).ok()?;
            }
        }
        Some(headers)
    }

    fn field(&mut self) -> Option<&'a [u8]> {
        let length = self.0.split_off(..PREFIX)?.try_into().ok()?;
        self.0.split_off(..usize::from_ne_bytes(length))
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
        let header =
            ("host|cookie|[a-c]|[a-z0-9!#$%&'*+.^_`|~-]{1,80}", "[ -~\té]{0,40}", any::<bool>());
        let version =
            prop::sample::select(vec![Version::HTTP_10, Version::HTTP_11, Version::HTTP_2]);
        check(
            (method, uri, version, prop::collection::vec(header, 0..20)),
            |(method, uri, version, headers)| {
                let uri = uri.parse::<http::Uri>().unwrap_or_default();
                let request = http::Request::builder().method(&*method).uri(uri).version(version);
                let mut request = request.extension(7u8).body(()).unwrap();
                for (name, value, sensitive) in headers {
                    let mut value = HeaderValue::from_bytes(value.as_bytes()).unwrap();
                    value.set_sensitive(sensitive);
                    request.headers_mut().append(HeaderName::try_from(name).unwrap(), value);
                }

                let snapshot = Snapshot::new(&request.head());
                assert_eq!(snapshot.bytes.len(), snapshot.bytes.capacity());
                let copy: http::Request<()> = snapshot.request((), None).unwrap();
                // `Debug` shows the order of the headers and which are sensitive; `==` shows the rest.
                assert_eq!(format!("{copy:?}"), format!("{request:?}"));
                assert_eq!((copy.uri(), copy.headers()), (request.uri(), request.headers()));
                assert_eq!(copy.extensions().get(), Some(&7u8));
            },
        );
    }
}

//! reqwest's requests and responses, each with the extensions that it has no place for.

use std::borrow::Cow;

use bytes::Bytes;
use http::{Extensions, HeaderMap, Method, StatusCode, Version};
use send_wrapper::SendWrapper;

use super::super::reqwest::{Body, Request, Response};
use super::super::url;
use crate::body::{BodySource, RetryBody};
use crate::message::{Incoming, Outgoing};
use crate::shared::OpenResponse;
use crate::types::{Origin, RequestHead, UriText};

pub(super) struct Fetch {
    pub(super) request: Payload,
    pub(super) extensions: Extensions,
}

/// A whole request stands in for its body, since the options for `fetch` are private, and can only be cloned with it.
pub(super) struct Payload(pub(super) Request);

pub(super) struct Answer {
    pub(super) response: SendWrapper<Response>,
    pub(super) extensions: Extensions,
}

impl RetryBody for Payload {
    /// A multipart form cannot be cloned, and so is sent once.
    fn source(&self) -> BodySource<Self> {
        let length = self
            .0
            .body()
            .and_then(Body::as_bytes)
            .map_or(0, <[u8]>::len);
        BodySource::copied(|it: &Self| it.0.try_clone().map(Self)).with_length(length)
    }
}

impl Outgoing for Fetch {
    type Body = Payload;

    fn method(&self) -> &Method {
        self.request.0.method()
    }

    fn head(&mut self) -> RequestHead<'_> {
        let request = &self.request.0;
        RequestHead {
            method: request.method(),
            uri: url::text(request.url()),
            version: Version::default(),
            headers: request.headers(),
            extensions: Cow::Borrowed(&self.extensions),
            timeout: request.timeout().copied(),
        }
    }

    fn headers_mut(&mut self) -> &mut HeaderMap {
        self.request.0.headers_mut()
    }

    fn extensions_mut(&mut self) -> Option<&mut Extensions> {
        Some(&mut self.extensions)
    }

    fn set_origin(&mut self, origin: &Origin) {
        url::set_origin(self.request.0.url_mut(), origin);
    }

    fn set_query(&mut self, query: &str) {
        url::set_query(self.request.0.url_mut(), query);
    }

    fn body(&self) -> (&Payload, BodySource<Payload>) {
        (&self.request, self.request.source())
    }

    fn map_body(self, map: impl FnOnce(Payload) -> Payload) -> Self {
        Self {
            request: map(self.request),
            ..self
        }
    }

    fn assemble(request: http::Request<Payload>, uri: [Bytes; 3]) -> Option<Self> {
        let (head, mut request) = request.into_parts();
        *request.0.method_mut() = head.method;
        *request.0.url_mut() = url::join(&uri)?;
        *request.0.headers_mut() = head.headers;
        Some(Self {
            request,
            extensions: head.extensions,
        })
    }
}

impl Incoming for Answer {
    fn status(&self) -> StatusCode {
        self.response.status()
    }

    fn headers(&self) -> &HeaderMap {
        self.response.headers()
    }

    fn headers_mut(&mut self) -> &mut HeaderMap {
        self.response.headers_mut()
    }

    fn extensions(&self) -> &Extensions {
        &self.extensions
    }

    fn extensions_mut(&mut self) -> &mut Extensions {
        &mut self.extensions
    }

    fn final_uri(&self) -> Option<UriText<'_>> {
        Some(url::text(self.response.url()))
    }

    fn hold(self, _: OpenResponse) -> Self {
        self
    }
}

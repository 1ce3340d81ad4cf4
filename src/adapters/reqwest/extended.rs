//! A request together with what reqwest's own type has no place for.

use std::borrow::Cow;

use bytes::Bytes;
use http::{Extensions, HeaderMap, Method};

use super::message::{from_replay, to_replay};
use super::reqwest::Request;
use crate::body::{BodySource, ReplayBody, RetryBody};
use crate::message::Outgoing;
use crate::types::{Origin, RequestHead};

/// `request` has no body. Inside one of reqwest's, a body that can be reopened would be just a stream.
pub(super) struct ExtendedRequest {
    request: Request,
    extensions: Extensions,
    body: OptionalBody,
}

pub(super) struct OptionalBody(Option<ReplayBody>);

impl ExtendedRequest {
    /// A `body` replaces the request's own.
    pub(super) fn new(
        mut request: Request,
        extensions: Extensions,
        body: Option<ReplayBody>,
    ) -> Self {
        let own = request.body_mut().take();
        Self {
            request,
            extensions,
            body: OptionalBody(body.or_else(|| own.map(to_replay))),
        }
    }

    #[allow(
        dead_code,
        reason = "only a middleware needs it, whose feature differs by version"
    )]
    pub(super) fn take_body(&mut self) -> Option<ReplayBody> {
        self.body.0.take()
    }

    pub(super) fn into_parts(mut self) -> (Request, Extensions) {
        *self.request.body_mut() = self.body.0.map(from_replay);
        (self.request, self.extensions)
    }
}

impl RetryBody for OptionalBody {
    fn source(&self) -> BodySource<Self> {
        match self.0 {
            Some(_) => BodySource::converted(
                |body: Self| body.0.unwrap_or_default(),
                |body| Self(Some(body)),
            ),
            None => BodySource::copied(|_| Some(Self(None))),
        }
    }
}

impl Outgoing for ExtendedRequest {
    type Body = OptionalBody;

    fn method(&self) -> &Method {
        self.request.method()
    }

    fn head(&mut self) -> RequestHead<'_> {
        let mut head = self.request.head();
        if head.extensions.is_empty() {
            head.extensions = Cow::Borrowed(&self.extensions);
        } else {
            head.extensions.to_mut().extend(self.extensions.clone());
        }
        head
    }

    fn headers_mut(&mut self) -> &mut HeaderMap {
        self.request.headers_mut()
    }

    fn extensions_mut(&mut self) -> Option<&mut Extensions> {
        Some(&mut self.extensions)
    }

    fn set_origin(&mut self, origin: &Origin) {
        self.request.set_origin(origin);
    }

    fn set_query(&mut self, query: &str) {
        self.request.set_query(query);
    }

    fn body(&self) -> (&OptionalBody, BodySource<OptionalBody>) {
        (&self.body, self.body.source())
    }

    fn map_body(self, map: impl FnOnce(OptionalBody) -> OptionalBody) -> Self {
        Self {
            body: map(self.body),
            ..self
        }
    }

    fn assemble(request: http::Request<OptionalBody>, uri: [Bytes; 3]) -> Option<Self> {
        let (head, body) = request.into_parts();
        Some(Self {
            extensions: head.extensions.clone(),
            request: Request::assemble(http::Request::from_parts(head, None), uri)?,
            body,
        })
    }
}

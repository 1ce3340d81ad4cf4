//! A request together with what reqwest's own type has no place for.

use std::borrow::Cow;

use bytes::Bytes;
use http::{Extensions, HeaderMap, Method};

use super::message::{from_replay, head_with, to_replay};
use super::reqwest::{Request, Url};
use crate::body::{BodyCopier, BodySource, ReplayBody, RetryBody};
use crate::message::{Outgoing, SavedHead};
use crate::policy::Replay;
use crate::types::{Origin, RequestHead};

/// `request` has no body. Inside one of reqwest's, a body that can be reopened would be just a stream.
pub(super) struct ExtendedRequest {
    /// Boxed, since it is large and passes many layers.
    request: Box<Request>,
    extensions: Extensions,
    body: OptionalBody,
}

pub(super) struct OptionalBody(Option<ReplayBody>);

/// What is kept of a request for a redirect, or for the rest of a download.
pub(super) struct Saved {
    pub(super) head: SavedHead,
    /// The inner one is absent for a stream, which is not recorded for this.
    body: Option<Option<BodyCopier>>,
}

impl ExtendedRequest {
    /// A `body` replaces the request's own.
    pub(super) fn new(
        mut request: Request,
        extensions: Extensions,
        body: Option<ReplayBody>,
    ) -> Self {
        let mut all = request.head().extensions.into_owned();
        all.extend(extensions);
        Self::without_own_extensions(request, all, body)
    }

    /// The same for a request that has no private extensions, which are costly to look for.
    pub(super) fn without_own_extensions(
        mut request: Request,
        extensions: Extensions,
        body: Option<ReplayBody>,
    ) -> Self {
        let own = request.body_mut().take();
        Self {
            request: Box::new(request),
            extensions,
            body: OptionalBody(body.or_else(|| own.map(to_replay))),
        }
    }

    pub(super) fn url_mut(&mut self) -> &mut Url {
        self.request.url_mut()
    }

    pub(super) fn method_mut(&mut self) -> &mut Method {
        self.request.method_mut()
    }

    pub(super) fn extensions(&mut self) -> &mut Extensions {
        &mut self.extensions
    }

    pub(super) fn save(&mut self) -> Saved {
        Saved {
            head: SavedHead::new(&self.head(), Replay::Always),
            body: self.body.0.as_ref().map(BodyCopier::of),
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
        (*self.request, self.extensions)
    }
}

impl Saved {
    /// `None` if it is to be `with_body`, and that is a stream.
    pub(super) fn request(&self, with_body: bool) -> Option<ExtendedRequest> {
        let body = match self.body.as_ref().filter(|_| with_body) {
            Some(copier) => Some(copier.as_ref()?.copy()),
            None => None,
        };
        self.head.request(OptionalBody(body), Extensions::new())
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
        head_with(&self.request, Cow::Borrowed(&self.extensions))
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
            request: Request::assemble(http::Request::from_parts(head, None), uri)?.into(),
            body,
        })
    }
}

//! reqwest's requests and responses.

use std::borrow::Cow;
use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use http::{Extensions, HeaderMap, Method, StatusCode, Uri};
use http_body::Body as HttpBody;
use tower::BoxError;

use super::reqwest::{Body, Request, Response, ResponseBuilderExt, Url};
use super::url;
use crate::body::{
    BodySource, BufferedBody, DynBody, Extent, OpenBody, ReplayBody, RetryBody, StallTimeout,
    box_body,
};
use crate::message::{Incoming, Outgoing, Rebody};
use crate::shared::OpenResponse;
use crate::types::{FindReport, Origin, Report, RequestHead, UriText};

/// Stands in for a URL while it is converted, since `http` rejects some that reqwest accepts.
const STAND_IN: &str = "http://a/";

/// How much of a body is read for a preset, where the user has added no buffer.
const PRESET_BUFFER: usize = 1 << 20;

impl RetryBody for Body {
    fn source(&self) -> BodySource<Self> {
        BodySource::converted(to_replay, from_replay)
    }
}

/// The body of a `reqwest::Request`. A missing one stays missing.
impl RetryBody for Option<Body> {
    fn source(&self) -> BodySource<Self> {
        optional(self.as_ref())
    }
}

fn optional(body: Option<&Body>) -> BodySource<Option<Body>> {
    match body {
        Some(_) => BodySource::converted(
            |body: Option<Body>| body.map(to_replay).unwrap_or_default(),
            |body| Some(from_replay(body)),
        ),
        None => BodySource::copied(|_| Some(None)),
    }
}

pub(super) fn to_replay(mut body: Body) -> ReplayBody {
    if body.as_bytes().is_none() {
        return ReplayBody::new(body);
    }
    // The only way to the bytes without a copy. A body in memory yields them at once, or nothing.
    match Pin::new(&mut body).poll_frame(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(Some(Ok(frame))) => frame.into_data().unwrap_or_default().into(),
        _ => ReplayBody::default(),
    }
}

/// Bytes stay bytes: reqwest follows a 307 or 308 only with a body that it can clone.
pub(super) fn from_replay(body: ReplayBody) -> Body {
    body.into_bytes().map_or_else(Body::wrap, Body::from)
}

impl Outgoing for Request {
    type Body = Option<Body>;

    fn method(&self) -> &Method {
        self.method()
    }

    fn head(&mut self) -> RequestHead<'_> {
        let extensions = Cow::Owned(extensions(self).unwrap_or_default());
        head_with(self, extensions)
    }

    fn headers_mut(&mut self) -> &mut HeaderMap {
        self.headers_mut()
    }

    fn insert_extension(&mut self, value: impl Clone + Send + Sync + 'static) {
        // Only a conversion gives one of reqwest's requests an extension.
        let mut carrier = http::Request::new(Bytes::new());
        *carrier.uri_mut() = Uri::from_static(STAND_IN);
        *carrier.extensions_mut() = extensions(self).unwrap_or_default();
        carrier.extensions_mut().insert(value);
        if let Ok(mut extended) = Self::try_from(carrier) {
            mem::swap(extended.method_mut(), self.method_mut());
            mem::swap(extended.url_mut(), self.url_mut());
            mem::swap(extended.version_mut(), self.version_mut());
            mem::swap(extended.headers_mut(), self.headers_mut());
            mem::swap(extended.body_mut(), self.body_mut());
            *self = extended;
        }
    }

    fn set_origin(&mut self, origin: &Origin) {
        url::set_origin(self.url_mut(), origin);
    }

    fn set_query(&mut self, query: &str) {
        url::set_query(self.url_mut(), query);
    }

    fn body(&self) -> (&Option<Body>, BodySource<Option<Body>>) {
        // Only a missing body is copied, so one that is there is never looked at.
        (&None, optional(self.body()))
    }

    fn map_body(mut self, map: impl FnOnce(Option<Body>) -> Option<Body>) -> Self {
        *self.body_mut() = map(self.body_mut().take());
        self
    }

    fn assemble(request: http::Request<Option<Body>>, uri: [Bytes; 3]) -> Option<Self> {
        let (mut head, body) = request.into_parts();
        head.uri = Uri::from_static(STAND_IN);
        let mut request = Self::try_from(http::Request::from_parts(head, Bytes::new())).ok()?;
        *request.url_mut() = url::join(&uri)?;
        *request.body_mut() = body;
        Some(request)
    }
}

pub(super) fn head_with<'a>(
    request: &'a Request,
    extensions: Cow<'a, Extensions>,
) -> RequestHead<'a> {
    RequestHead {
        method: request.method(),
        uri: url::text(request.url()),
        version: request.version(),
        headers: request.headers(),
        extensions,
        timeout: request.timeout().copied(),
    }
}

/// A copy of the private extensions, which hold the request's timeout, and the caller's settings
/// if it was converted from an `http::Request`.
fn extensions(request: &mut Request) -> Option<Extensions> {
    let (headers, body) = (mem::take(request.headers_mut()), request.body_mut().take());
    let convert = |copy: Request| http::Request::try_from(copy).ok();
    let converted = request.try_clone().and_then(convert).or_else(|| {
        let mut copy = request.try_clone()?;
        *copy.url_mut() = Url::parse(STAND_IN).ok()?;
        convert(copy)
    });
    (*request.headers_mut(), *request.body_mut()) = (headers, body);
    Some(converted?.into_parts().0.extensions)
}

impl Incoming for Response {
    same_as_inherent! {
        fn status(self: &Self) -> StatusCode;
        fn headers(self: &Self) -> &HeaderMap;
        fn headers_mut(self: &mut Self) -> &mut HeaderMap;
        fn extensions(self: &Self) -> &Extensions;
        fn extensions_mut(self: &mut Self) -> &mut Extensions;
    }

    fn final_uri(&self) -> Option<UriText<'_>> {
        // reqwest gives this host to a response that a middleware has made itself.
        Some(url::text(self.url())).filter(|uri| uri.authority != "no.url.provided.local")
    }

    fn with_buffer(self) -> Self {
        let mut response = self.open().map(BufferedBody::new);
        let handle = response
            .body()
            .handle(Some(Extent::Whole), PRESET_BUFFER, true);
        if let Some(handle) = handle {
            response.extensions_mut().insert(handle);
        }
        Self::close(response)
    }

    fn with_stall_timeout(self, timeout: impl FnOnce(&Self) -> Option<Duration>) -> Self {
        match timeout(&self) {
            None => self,
            timeout => Self::close(to_http(self).map(|body| StallTimeout::new(body, timeout))),
        }
    }

    fn can_hold(&self) -> bool {
        true
    }

    fn hold(self, open: OpenResponse) -> Self {
        Self::close(to_http(self).map(|body| OpenBody::new(body, Some(open))))
    }
}

impl Rebody for Response {
    type With<B> = Self;

    const MAY_DECODE: bool = true;

    fn open(self) -> http::Response<DynBody> {
        to_http(self).map(box_body)
    }

    fn close<B>(response: http::Response<B>) -> Self
    where
        B: HttpBody<Data = Bytes, Error: Into<BoxError>> + Send + Sync + 'static,
    {
        response.map(Body::wrap).into()
    }
}

pub(super) fn to_http(mut response: Response) -> http::Response<Body> {
    // The conversion drops the URL. The one back looks for it in an extension that only a builder can add.
    let swap = |carrier: &mut http::response::Builder, response: &mut Response| {
        if let Some(extensions) = carrier.extensions_mut() {
            mem::swap(extensions, response.extensions_mut());
        }
    };
    let mut carrier = http::Response::builder();
    swap(&mut carrier, &mut response);
    swap(&mut carrier.url(response.url().clone()), &mut response);
    response.into()
}

impl FindReport for Response {
    fn find_report(&self) -> Option<&Report> {
        self.extensions().get()
    }
}

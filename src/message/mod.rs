//! The request and response types that the layers accept.
//!
//! These traits are public in name only. They let one `Service` impl cover the types of `http`
//! and of reqwest; with two impls, turning a feature on would break a user's type inference.

mod buffer;
mod extensions;
mod fields;
mod head;
mod saved;

use std::borrow::Cow;
use std::mem;
use std::time::Duration;

use bytes::Bytes;
use http::uri::{Authority, Parts, PathAndQuery, Scheme};
use http::{Extensions, HeaderMap, Method, StatusCode, Uri};
use http_body::Body;
use tower::BoxError;

pub(crate) use self::head::SavedHead;
pub(crate) use self::saved::SavedRequest;
use crate::body::{BodySource, DynBody, OpenBody, RetryBody, box_body};
use crate::shared::OpenResponse;
use crate::types::{Origin, RequestHead, UriText};

/// A request that can be taken apart and built again.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a request that tower-safe-retry can send",
    note = "use `http::Request`, or `reqwest::Request` with the feature `reqwest-0_13` or `reqwest-0_12`"
)]
pub trait Outgoing: Sized {
    type Body;

    fn method(&self) -> &Method;

    /// `&mut`, because reqwest shows its extensions only to a request's owner.
    fn head(&mut self) -> RequestHead<'_>;

    fn headers_mut(&mut self) -> &mut HeaderMap;

    /// `None` if the type keeps them private.
    fn extensions_mut(&mut self) -> Option<&mut Extensions> {
        None
    }

    fn insert_extension(&mut self, value: impl Clone + Send + Sync + 'static) {
        if let Some(extensions) = self.extensions_mut() {
            extensions.insert(value);
        }
    }

    /// Replaces the scheme and the authority of the URI.
    fn set_origin(&mut self, origin: &Origin);

    /// Replaces the query of the URI. An empty one is removed.
    fn set_query(&mut self, query: &str);

    /// The bound is here, and not on the impls, so that the compiler's error names the body.
    fn body(&self) -> (&Self::Body, BodySource<Self::Body>)
    where
        Self::Body: RetryBody;

    fn map_body(self, map: impl FnOnce(Self::Body) -> Self::Body) -> Self;

    /// `request` has everything but its URI. That comes as its scheme, its authority and the rest,
    /// each empty if absent.
    fn assemble(request: http::Request<Self::Body>, uri: [Bytes; 3]) -> Option<Self>;
}

/// A response whose head can be read.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a response that tower-safe-retry can read",
    note = "use `http::Response`, or `reqwest::Response` with the feature `reqwest-0_13` or `reqwest-0_12`"
)]
pub trait Incoming {
    fn status(&self) -> StatusCode;
    fn headers(&self) -> &HeaderMap;
    fn headers_mut(&mut self) -> &mut HeaderMap;
    fn extensions(&self) -> &Extensions;
    fn extensions_mut(&mut self) -> &mut Extensions;

    /// The URL that the response came from, if it shows that.
    fn final_uri(&self) -> Option<UriText<'_>>;

    /// Lets its attempt wait for the whole body, if the type has a place for a buffer.
    fn with_buffer(self) -> Self
    where
        Self: Sized,
    {
        self
    }

    /// Ends the body in an error when a read has waited for `timeout`, if the type has a place for that.
    fn with_stall_timeout(self, _timeout: impl FnOnce(&Self) -> Option<Duration>) -> Self
    where
        Self: Sized,
    {
        self
    }

    /// Whether [`hold`](Self::hold) works even if no outer layer follows the body.
    fn can_hold(&self) -> bool {
        false
    }

    /// Keeps `open` until the body ends.
    fn hold(self, open: OpenResponse) -> Self
    where
        Self: Sized;
}

/// A response whose body can be replaced.
pub trait Rebody: Incoming {
    type With<B>: Incoming;

    /// Whether the client may have decompressed the body, leaving no sign but a missing length.
    const MAY_DECODE: bool;

    fn open(self) -> http::Response<DynBody>;

    fn close<B>(response: http::Response<B>) -> Self::With<B>
    where
        B: Body<Data = Bytes, Error: Into<BoxError>> + Send + Sync + 'static;
}

impl<B> Outgoing for http::Request<B> {
    type Body = B;

    fn method(&self) -> &Method {
        self.method()
    }

    fn head(&mut self) -> RequestHead<'_> {
        RequestHead {
            method: self.method(),
            uri: self.uri().into(),
            version: self.version(),
            headers: self.headers(),
            extensions: Cow::Borrowed(self.extensions()),
            timeout: None,
        }
    }

    fn headers_mut(&mut self) -> &mut HeaderMap {
        self.headers_mut()
    }

    fn extensions_mut(&mut self) -> Option<&mut Extensions> {
        Some(self.extensions_mut())
    }

    fn set_origin(&mut self, origin: &Origin) {
        let mut parts = mem::take(self.uri_mut()).into_parts();
        parts.scheme = Some(origin.scheme.clone());
        parts.authority = Some(origin.authority.clone());
        parts
            .path_and_query
            .get_or_insert_with(|| PathAndQuery::from_static("/"));
        // It fails only if one of the three parts is missing.
        *self.uri_mut() = Uri::from_parts(parts).unwrap_or_default();
    }

    fn set_query(&mut self, query: &str) {
        let mark = if query.is_empty() { "" } else { "?" };
        let rest = format!("{}{mark}{query}", self.uri().path());
        let mut parts = mem::take(self.uri_mut()).into_parts();
        parts.path_and_query = rest.try_into().ok();
        *self.uri_mut() = Uri::from_parts(parts).unwrap_or_default();
    }

    fn body(&self) -> (&B, BodySource<B>)
    where
        B: RetryBody,
    {
        (self.body(), self.body().source())
    }

    fn map_body(self, map: impl FnOnce(B) -> B) -> Self {
        self.map(map)
    }

    fn assemble(mut request: Self, [scheme, authority, rest]: [Bytes; 3]) -> Option<Self> {
        let mut uri = Parts::default();
        if !scheme.is_empty() {
            uri.scheme = Some(Scheme::try_from(&*scheme).ok()?);
        }
        if !authority.is_empty() {
            uri.authority = Some(Authority::from_maybe_shared(authority).ok()?);
        }
        if !rest.is_empty() {
            uri.path_and_query = Some(PathAndQuery::from_maybe_shared(rest).ok()?);
        }
        *request.uri_mut() = Uri::from_parts(uri).ok()?;
        Some(request)
    }
}

impl<B> Incoming for http::Response<B> {
    same_as_inherent! {
        fn status(self: &Self) -> StatusCode;
        fn headers(self: &Self) -> &HeaderMap;
        fn headers_mut(self: &mut Self) -> &mut HeaderMap;
        fn extensions(self: &Self) -> &Extensions;
        fn extensions_mut(self: &mut Self) -> &mut Extensions;
    }

    fn final_uri(&self) -> Option<UriText<'_>> {
        #[cfg(feature = "tower-http-0_7")]
        if let Some(tower_http::follow_redirect::RequestUri(uri)) = self.extensions().get() {
            return Some(uri.into());
        }
        None
    }

    fn hold(mut self, open: OpenResponse) -> Self {
        let inner = self.extensions_mut().remove();
        self.extensions_mut().insert(open.with(inner));
        self
    }
}

impl<Old> Rebody for http::Response<Old>
where
    Old: Body<Error: Into<BoxError>> + Send + 'static,
{
    type With<B> = http::Response<B>;

    const MAY_DECODE: bool = false;

    fn open(mut self) -> http::Response<DynBody> {
        let open = self.extensions_mut().remove();
        self.map(|body| box_body(OpenBody::new(body, open)))
    }

    fn close<B>(response: http::Response<B>) -> http::Response<B> {
        response
    }
}

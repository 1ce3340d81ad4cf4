//! The layer as a middleware of reqwest-middleware.

use std::error::Error as StdError;
use std::mem;
use std::pin::Pin;
use std::sync::Mutex;
use std::task::{Context, Poll};

use http::{Extensions, HeaderMap, Method};
use reqwest::{Body, Request, Response};
use reqwest_middleware::{Error, Middleware, Next};
use tower::{Layer, Service};

use crate::body::BodySource;
use crate::message::Outgoing;
use crate::service::SafeRetryLayer;
use crate::sync::lock;
use crate::types::{Attempt, FindReport, Origin, Report, RequestHead, UriText};

/// Build the reqwest client with [the settings that the first promise needs](crate#reqwest).
///
/// Per-request settings come from `RequestBuilder::with_extension`. Each attempt gets a fresh copy
/// of the extensions, and outer middlewares get those of the attempt that ended last.
#[async_trait::async_trait]
impl Middleware for SafeRetryLayer {
    async fn handle(
        &self,
        request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response, Error> {
        let call = ExtendedRequest {
            request,
            extensions: extensions.clone(),
        };
        let shared = Mutex::new(extensions);
        // `NextService` is always ready.
        self.layer(NextService {
            next,
            shared: &shared,
        })
        .call(call)
        .await
        .map_err(Error::middleware)
    }
}

impl FindReport for Error {
    fn find_report(&self) -> Option<&Report> {
        <dyn StdError>::find_report(self)
    }
}

/// The inner middlewares, and the client.
#[derive(Clone)]
struct NextService<'a, 'e> {
    next: Next<'a>,
    shared: &'a Mutex<&'e mut Extensions>,
}

impl<'a> Service<ExtendedRequest> for NextService<'a, '_> {
    type Response = Response;
    type Error = Error;
    type Future = Pin<Box<dyn Future<Output = Result<Response, Error>> + Send + 'a>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(
        &mut self,
        ExtendedRequest {
            request,
            mut extensions,
        }: ExtendedRequest,
    ) -> Self::Future {
        let Self { next, shared } = self.clone();
        Box::pin(async move {
            let result = next.run(request, &mut extensions).await;
            extensions.remove::<Attempt>();
            **lock(shared) = mem::take(&mut extensions);
            result
        })
    }
}

/// A request, with the extensions that reqwest-middleware keeps beside it.
struct ExtendedRequest {
    request: Request,
    extensions: Extensions,
}

impl Outgoing for ExtendedRequest {
    type Body = Option<Body>;

    fn method(&self) -> &Method {
        self.request.method()
    }

    fn head(&mut self) -> RequestHead<'_> {
        let mut head = self.request.head();
        head.extensions.to_mut().extend(self.extensions.clone());
        head
    }

    fn headers_mut(&mut self) -> &mut HeaderMap {
        self.request.headers_mut()
    }

    fn set_origin(&mut self, origin: &Origin) {
        self.request.set_origin(origin);
    }

    fn body(&self) -> (&Option<Body>, BodySource<Option<Body>>) {
        Outgoing::body(&self.request)
    }

    fn map_body(self, map: impl FnOnce(Option<Body>) -> Option<Body>) -> Self {
        Self {
            request: self.request.map_body(map),
            ..self
        }
    }

    fn assemble(request: http::Request<Option<Body>>, uri: UriText<'_>) -> Option<Self> {
        Some(Self {
            extensions: request.extensions().clone(),
            request: Request::assemble(request, uri)?,
        })
    }
}

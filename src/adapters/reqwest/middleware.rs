//! The retry layer, the buffer and the clients of endpoints as middlewares of reqwest-middleware.

use std::error::Error as StdError;
use std::sync::Mutex;

use http::Extensions;
use tower::{BoxError, service_fn};

use super::error::{ErrorExt, sealed};
use super::extended::ExtendedRequest;
use super::reqwest::{self, Request, Response};
use super::reqwest_middleware::{Error, Middleware, Next};
use super::upload::take_replay_body;
use crate::classify::find_cause;
use crate::engine::OuterAttempt;
use crate::limit::Placement;
use crate::message::Outgoing;
use crate::service::{BufferPlan, BufferResponseLayer, PerEndpoint, SafeRetryLayer};
use crate::sync::lock;
use crate::types::{self, Attempt, FindReport, Report};

/// Build the reqwest client with [the settings that the first promise needs](crate#reqwest).
///
/// Per-request settings come from `RequestBuilder::with_extension`. Each attempt gets a fresh copy
/// of the extensions, and outer middlewares get those of the attempt that ended last.
#[async_trait::async_trait]
impl Middleware for SafeRetryLayer {
    async fn handle(
        &self,
        mut request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response, Error> {
        let body = take_replay_body(&mut request, extensions).map_err(Error::middleware)?;
        let request = ExtendedRequest::new(request, extensions.clone(), body);
        let (next, shared) = (&next, &Mutex::new(extensions));
        let mut attempt = service_fn(move |request: ExtendedRequest| async move {
            let (request, mut extensions) = request.into_parts();
            let result = next.clone().run(request, &mut extensions).await;
            extensions.remove::<Attempt>();
            extensions.remove::<OuterAttempt>();
            extensions.remove::<Placement>();
            **lock(shared) = extensions;
            result
        });
        self.call_ready(&mut attempt, request)
            .await
            .map_err(Error::middleware)
    }
}

/// Add it after the [`SafeRetryLayer`].
#[async_trait::async_trait]
impl Middleware for BufferResponseLayer {
    async fn handle(
        &self,
        mut request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response, Error> {
        let plan = BufferPlan::new(*self, &request.head());
        Ok(plan.apply(next.run(request, extensions).await?))
    }
}

/// Add it last. It sends each request itself, in place of the client inside the middlewares.
#[async_trait::async_trait]
impl Middleware for PerEndpoint<reqwest::Client, reqwest::Error> {
    async fn handle(
        &self,
        mut request: Request,
        extensions: &mut Extensions,
        _: Next<'_>,
    ) -> Result<Response, Error> {
        let client = self.client_for(&mut request, extensions.get().cloned())?;
        Ok(client.execute(request).await?)
    }
}

impl sealed::Sealed for Error {}

impl ErrorExt for Error {
    fn as_reqwest(&self) -> Option<&reqwest::Error> {
        find_cause(self, &[])
    }

    fn into_reqwest(self) -> Result<reqwest::Error, Self> {
        match self {
            Self::Reqwest(error) => Ok(error),
            Self::Middleware(error) => {
                let ours = error.downcast::<types::Error>()?;
                ours.try_unwrap_source(downcast).map_err(Self::middleware)
            }
        }
    }
}

impl FindReport for Error {
    fn find_report(&self) -> Option<&Report> {
        <dyn StdError>::find_report(self)
    }
}

fn downcast(source: BoxError) -> Result<reqwest::Error, BoxError> {
    source
        .downcast::<Error>()?
        .into_reqwest()
        .map_err(Into::into)
}

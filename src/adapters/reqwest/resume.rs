//! Resuming as a middleware of reqwest-middleware.

use std::fmt;

use http::{Extensions, Method};
use tower::service_fn;

use super::extended::ExtendedRequest;
use super::reqwest::{Request, Response};
use super::reqwest_middleware::{ClientWithMiddleware, Error, Middleware, Next};
use crate::layers::ResumeLayer;
use crate::shared::FollowsBody;

/// A [`ResumeLayer`] as a middleware. Add it before the retry layer.
///
/// A body outlives the middlewares' borrow of their client. So the rest of a download is asked for
/// through a client of its own, which should have the middlewares that come after this one.
#[derive(Clone)]
pub struct ResumeMiddleware {
    layer: ResumeLayer,
    client: ClientWithMiddleware,
}

impl ResumeMiddleware {
    /// Resumes as `layer` says, and asks `client` for the rest.
    pub fn new(layer: ResumeLayer, client: ClientWithMiddleware) -> Self {
        Self { layer, client }
    }
}

#[async_trait::async_trait]
impl Middleware for ResumeMiddleware {
    async fn handle(
        &self,
        request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response, Error> {
        // Only a GET is resumed, and another request's body must reach the retry layer untouched.
        if request.method() != Method::GET {
            return next.run(request, extensions).await;
        }
        let client = self.client.clone();
        let rest = service_fn(move |request: ExtendedRequest| {
            let (client, (request, mut extensions)) = (client.clone(), request.into_parts());
            async move {
                client
                    .execute_with_extensions(request, &mut extensions)
                    .await
            }
        });
        let request = ExtendedRequest::new(request, extensions.clone(), None);
        let (request, plan) = self.layer.plan(request, &rest);
        extensions.insert(FollowsBody);
        let response = next.run(request.into_parts().0, extensions).await;
        extensions.remove::<FollowsBody>();
        Ok(plan.apply(response?))
    }
}

impl fmt::Debug for ResumeMiddleware {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResumeMiddleware")
            .field("layer", &self.layer)
            .finish_non_exhaustive()
    }
}

//! The layers that a request passes, from the outermost: retries, the token, the user's hook, and reqwest's client.

use std::pin::Pin;
use std::sync::Arc;

use http::Extensions;
use send_wrapper::SendWrapper;
use tower::{BoxError, service_fn};

use super::super::defaults::Defaults;
use super::super::reqwest::{Client, Request, Response};
use super::message::{Answer, Fetch, Payload};
use crate::call::OuterAttempt;
use crate::layers::{BearerLayer, SafeRetryLayer};
use crate::rt::LONGEST_TIMEOUT;
use crate::types::{Error, NotSent, Outcome, Report};

pub(crate) type Boxed<T, E> = Pin<Box<dyn Future<Output = Result<T, E>> + Send>>;
pub(crate) type BeforeAttempt = dyn Fn(Request) -> Boxed<Request, BoxError> + Send + Sync;

#[derive(Clone)]
pub(crate) struct Pipeline {
    pub(crate) defaults: Arc<Defaults>,
    pub(crate) retry: SafeRetryLayer,
    pub(crate) bearer: Option<BearerLayer>,
    pub(crate) before_attempt: Option<Arc<BeforeAttempt>>,
    pub(crate) client: Client,
}

impl Pipeline {
    pub(crate) async fn send(
        &self,
        request: Request,
        extensions: Extensions,
    ) -> Result<(Response, Report), Error> {
        let transmit = service_fn(|request| self.transmit(request));
        let mut attempt = service_fn(move |request| async move {
            match &self.bearer {
                Some(bearer) => bearer.send(transmit, request).await,
                None => self.transmit(request).await,
            }
        });
        let request = Fetch {
            request: Payload(request),
            extensions,
        };
        let mut answer = self.retry.call_ready(&mut attempt, request).await?;
        let report = answer
            .extensions
            .remove()
            .unwrap_or_else(|| Report::of_one_attempt(Outcome::Success));
        Ok((answer.response.take(), report))
    }

    async fn transmit(&self, fetch: Fetch) -> Result<Answer, BoxError> {
        let mut request = fetch.request.0;
        if let Some(hook) = &self.before_attempt {
            request = OuterAttempt::holding(hook(request))
                .await
                .map_err(NotSent::wrap)?;
        }
        // reqwest panics at a longer one.
        request.timeout_mut().take_if(|it| *it > LONGEST_TIMEOUT);
        Ok(Answer {
            response: SendWrapper::new(self.client.execute(request).await?),
            extensions: Extensions::new(),
        })
    }
}

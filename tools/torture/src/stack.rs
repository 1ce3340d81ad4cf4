//! The layers between a caller and the servers.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request, Response, StatusCode};
use http_body::Body;
use http_body_util::BodyExt;
use http_body_util::combinators::UnsyncBoxBody;
use tower::limit::ConcurrencyLimit;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, Layer, Service, ServiceExt, service_fn};
use tower_safe_retry::{Attempt, Policy, ReplayBody, ResumeLayer, SafeRetry, SafeRetryLayer};

use crate::world::World;
use crate::{lookup, server, side};

pub type ResponseBody = UnsyncBoxBody<Bytes, BoxError>;
pub type Stack = BoxCloneSyncService<Request<ReplayBody>, Response<ResponseBody>, BoxError>;

/// A fault in the client that breaks one promise.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Sabotage {
    /// Every POST is repeated.
    Duplicate,
    /// A retry has another body.
    WrongBytes,
    /// The server's waits are not seen.
    Early,
    /// The policy's limits are lifted.
    Endless,
    /// A 503 counts as proof that nothing was applied.
    FalseReport,
}

impl Sabotage {
    pub fn spoil(self, policy: Policy) -> Policy {
        match self {
            Self::Duplicate => policy.idempotent_methods([Method::GET, Method::PUT, Method::POST]),
            Self::Endless => policy
                .max_attempts(50)
                .attempt_timeout(None)
                .total_timeout(None),
            Self::FalseReport => policy.not_applied_statuses([StatusCode::SERVICE_UNAVAILABLE]),
            Self::WrongBytes | Self::Early => policy,
        }
    }
}

pub fn build(world: &Arc<World>, retry: &SafeRetryLayer) -> Stack {
    let (features, shared) = (&world.features, world.clone());
    let mut stack = match features.has_side_calls {
        true => boxed(service_fn(move |request| {
            side::receive(shared.clone(), request)
        })),
        false => boxed(service_fn(move |request| {
            server::receive(shared.clone(), request)
        })),
    };
    if let Some(sabotage) = world.sabotage {
        stack = spoil(stack, sabotage);
    }
    if let Some(permits) = features.concurrency {
        stack = boxed(ConcurrencyLimit::new(stack, permits));
    }
    if let Some(buffer) = features.buffer {
        stack = boxed(buffer.layer(stack));
    }
    stack = boxed(retry.layer(stack));
    if let Some(outer) = features.outer {
        let policy = features
            .safety(outer.policy())
            .budget(None)
            .shutdown(world.shutdown.clone());
        stack = boxed(SafeRetry::new(stack, world.spoil(policy)));
    }
    if features.reconciles {
        stack = boxed(lookup::layer(world.clone()).layer(stack));
    }
    if features.resumes {
        let policy = Policy::new().seed(0).shutdown(world.shutdown.clone());
        let resume = ResumeLayer::new(policy).stall_timeout(Duration::from_secs(15));
        stack = boxed(resume.event_streams().layer(stack));
    }
    stack
}

fn spoil(stack: Stack, sabotage: Sabotage) -> Stack {
    let stack = stack.map_request(move |request: Request<ReplayBody>| {
        let is_spoilt =
            sabotage == Sabotage::WrongBytes && request.extensions().get::<Attempt>().is_some();
        request.map(|body| if is_spoilt { "other".into() } else { body })
    });
    boxed(
        stack.map_response(move |mut response: Response<ResponseBody>| {
            if sabotage == Sabotage::Early {
                response.headers_mut().remove("retry-after-ms");
            }
            response
        }),
    )
}

fn boxed<S, B>(service: S) -> Stack
where
    S: Service<Request<ReplayBody>, Response = Response<B>, Error: Into<BoxError>, Future: Send>
        + Clone
        + Send
        + Sync
        + 'static,
    B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let box_body =
        |response: Response<B>| response.map(|body| body.map_err(Into::into).boxed_unsync());
    BoxCloneSyncService::new(service.map_response(box_body).map_err(Into::into))
}

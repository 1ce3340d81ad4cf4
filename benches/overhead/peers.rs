//! The contenders. Each retries only what is safe, and clones nothing that it need not.
//!
//! In the shape that retries, nobody sleeps and no budget refuses, so that only the work is timed.

use std::future::{Ready, ready};
use std::sync::Arc;
use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Request, Response};
use http_body::Body;
use http_body_util::Full;
use tower::retry::budget::{Budget as _, TpsBudget};
use tower::{BoxError, Layer, Service, ServiceBuilder, ServiceExt};
use tower_safe_retry::{Backoff, Budget, Policy, RetryBody, SafeRetryLayer};

use crate::shapes::Upstream;

pub const NAMES: [&str; 6] = [
    "Bare",
    "Ours",
    "tower, equal features",
    "tower::retry",
    "backon",
    "tower-resilience-retry",
];

/// Makes so many calls, one after another.
pub type Contender = Box<dyn Fn(usize) -> BoxFuture<'static, ()>>;

type Whole = Request<Full<Bytes>>;

pub fn cloning(
    request: impl Fn() -> Whole + Clone + Send + Sync + 'static,
    is_flaky: bool,
) -> Vec<Contender> {
    let mut all = towers(request.clone(), |request| Some(request.clone()), is_flaky);
    let upstream = Upstream { is_flaky };

    let make = request.clone();
    all.push(Box::new(move |calls| {
        let make = make.clone();
        Box::pin(async move {
            for _ in 0..calls {
                let response = with_backon(upstream, make()).await;
                assert!(response.is_ok());
            }
        })
    }));

    let resilience = tower_resilience_retry::RetryLayer::builder()
        .max_attempts_fn(|request: &Whole| if is_safe(request) { 4 } else { 1 })
        .fixed_backoff(Duration::ZERO)
        .retry_on_response(is_transient);
    all.push(calling(resilience.build().layer(upstream), request, false));
    all
}

/// backon and tower-resilience-retry need a request that they can clone.
pub fn streaming<B: RetryBody + Body + Unpin + Send + 'static>(
    request: fn() -> Request<B>,
) -> Vec<Contender> {
    towers(request, |_| None, false)
}

fn towers<B: RetryBody + Body + Unpin + Send + 'static>(
    request: impl Fn() -> Request<B> + Clone + Send + 'static,
    copy: fn(&Request<B>) -> Option<Request<B>>,
    is_flaky: bool,
) -> Vec<Contender> {
    let upstream = Upstream { is_flaky };
    let mut ours = SafeRetryLayer::default();
    let mut budget = TpsBudget::default();
    if is_flaky {
        ours = SafeRetryLayer::new(
            Policy::new()
                .backoff(Backoff::constant(Duration::ZERO))
                .budget(Budget::new().ratio(2, 1)),
        );
        budget = TpsBudget::new(Duration::from_secs(10), 10, 2.0);
    }
    let policy = |budget| TowerPolicy {
        retries_left: 3,
        budget,
        copy,
    };
    let equal_features = ServiceBuilder::new()
        .timeout(Duration::from_secs(45))
        .retry(policy(Some(Arc::new(budget))))
        .timeout(Duration::from_secs(15));
    vec![
        calling(upstream, request.clone(), is_flaky),
        calling(ours.layer(upstream), request.clone(), false),
        calling(equal_features.service(upstream), request.clone(), false),
        calling(
            ServiceBuilder::new().retry(policy(None)).service(upstream),
            request,
            false,
        ),
    ]
}

fn calling<S, B: 'static>(
    service: S,
    request: impl Fn() -> Request<B> + Clone + Send + 'static,
    may_fail: bool,
) -> Contender
where
    S: Service<Request<B>, Response = Response<()>, Future: Send> + Clone + Send + 'static,
{
    Box::new(move |calls| {
        let (mut service, request) = (service.clone(), request.clone());
        Box::pin(async move {
            for _ in 0..calls {
                assert!(service.ready().await.is_ok());
                let response = service.call(request()).await;
                assert!(response.is_ok_and(|response| may_fail || !is_transient(&response)));
            }
        })
    })
}

async fn with_backon(upstream: Upstream, request: Whole) -> Result<Response<()>, BoxError> {
    if !is_safe(&request) {
        return upstream.clone().call(request).await;
    }
    let attempt = || {
        let answer = upstream.clone().call(request.clone());
        async {
            answer.await.and_then(|response| {
                if is_transient(&response) {
                    Err(std::fmt::Error.into())
                } else {
                    Ok(response)
                }
            })
        }
    };
    attempt
        .retry(ConstantBuilder::new().with_max_times(3))
        .sleep(|_| ready(()))
        .await
}

fn is_safe<B>(request: &Request<B>) -> bool {
    request.method().is_idempotent() || request.headers().contains_key("idempotency-key")
}

fn is_transient(response: &Response<()>) -> bool {
    matches!(response.status().as_u16(), 408 | 429 | 500 | 502..=504)
}

struct TowerPolicy<B> {
    retries_left: u32,
    budget: Option<Arc<TpsBudget>>,
    copy: fn(&Request<B>) -> Option<Request<B>>,
}

impl<B> Clone for TowerPolicy<B> {
    fn clone(&self) -> Self {
        Self {
            budget: self.budget.clone(),
            ..*self
        }
    }
}

impl<B> tower::retry::Policy<Request<B>, Response<()>, BoxError> for TowerPolicy<B> {
    type Future = Ready<()>;

    fn retry(
        &mut self,
        _: &mut Request<B>,
        result: &mut Result<Response<()>, BoxError>,
    ) -> Option<Ready<()>> {
        if result
            .as_ref()
            .is_ok_and(|response| !is_transient(response))
        {
            self.budget.iter().for_each(|budget| budget.deposit());
            return None;
        }
        self.retries_left = self.retries_left.checked_sub(1)?;
        self.budget
            .as_ref()
            .is_none_or(|budget| budget.withdraw())
            .then(|| ready(()))
    }

    fn clone_request(&mut self, request: &Request<B>) -> Option<Request<B>> {
        is_safe(request).then(|| (self.copy)(request))?
    }
}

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
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use tower::balance::p2c::Balance;
use tower::buffer::Buffer;
use tower::discover::ServiceList;
use tower::load::{CompleteOnResponse, PeakEwmaDiscover};
use tower::retry::Retry;
use tower::retry::budget::{Budget as _, TpsBudget};
use tower::timeout::Timeout;
use tower::{BoxError, Layer, Service, ServiceBuilder, ServiceExt};
use tower_safe_retry::{Policy, SafeRetryLayer};

use super::shapes::Upstream;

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

type EqualFeatures<S> = Timeout<Retry<TowerPolicy, Timeout<S>>>;
type Whole = Request<Full<Bytes>>;
pub type Stream = UnsyncBoxBody<Bytes, BoxError>;

/// Every contender, ours under `policy`.
pub fn cloning(
    request: impl Fn() -> Whole + Clone + Send + Sync + 'static,
    policy: Policy,
    is_flaky: bool,
) -> Vec<Contender> {
    let upstream = Upstream { is_flaky };
    let (equal_features, retry_alone) = towers(upstream);
    let mut all = vec![
        calling(upstream, request.clone(), is_flaky),
        calling(
            SafeRetryLayer::new(policy).layer(upstream),
            request.clone(),
            false,
        ),
        calling(equal_features, request.clone(), false),
        calling(retry_alone, request.clone(), false),
    ];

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

/// Ours under `policy`, and tower's stack over its peak-EWMA balancer with so many `endpoints`.
///
/// `Retry` clones its service, so the balancer needs a `Buffer`.
pub fn balancing(
    request: impl Fn() -> Whole + Clone + Send + Sync + 'static,
    policy: Policy,
    endpoints: usize,
) -> Vec<Contender> {
    let mut all = cloning(request.clone(), policy, false);
    all.truncate(2);
    all.push(Box::new(move |calls| {
        let list = ServiceList::new::<Whole>(vec![Upstream { is_flaky: false }; endpoints]);
        let (latency, decay) = (Duration::from_millis(1), Duration::from_secs(10));
        let completion = CompleteOnResponse::default();
        let loads = PeakEwmaDiscover::new::<Whole>(list, latency, decay, completion);
        let (balancer, worker) = Buffer::pair(Balance::new(loads), 1024);
        let stack = equal_features(balancer, TpsBudget::default());
        let calling = calling(stack, request.clone(), false)(calls);
        Box::pin(async {
            tokio::spawn(worker);
            calling.await;
        })
    }));
    all
}

/// To retry a stream, tower's users collect it first.
pub fn streaming(
    request: impl Fn() -> Request<Stream> + Clone + Send + Sync + 'static,
) -> Vec<Contender> {
    let upstream = Upstream { is_flaky: false };
    let (equal_features, retry_alone) = towers(upstream);
    vec![
        calling(upstream, request.clone(), false),
        calling(
            SafeRetryLayer::default().layer(upstream),
            request.clone(),
            false,
        ),
        collecting(equal_features, request.clone()),
        collecting(retry_alone, request),
    ]
}

/// `Retry` with a budget and two timeouts, and `Retry` alone.
fn towers(upstream: Upstream) -> (EqualFeatures<Upstream>, Retry<TowerPolicy, Upstream>) {
    let budget = if upstream.is_flaky {
        TpsBudget::new(Duration::from_secs(10), 10, 2.0)
    } else {
        TpsBudget::default()
    };
    (
        equal_features(upstream, budget),
        Retry::new(TowerPolicy::new(None), upstream),
    )
}

fn equal_features<S>(inner: S, budget: TpsBudget) -> EqualFeatures<S> {
    ServiceBuilder::new()
        .timeout(Duration::from_secs(45))
        .retry(TowerPolicy::new(Some(budget)))
        .timeout(Duration::from_secs(15))
        .service(inner)
}

fn collecting<S>(
    service: S,
    request: impl Fn() -> Request<Stream> + Clone + Send + 'static,
) -> Contender
where
    S: Service<Whole, Response = Response<()>, Future: Send> + Clone + Send + 'static,
{
    Box::new(move |calls| {
        let (mut service, request) = (service.clone(), request.clone());
        Box::pin(async move {
            for _ in 0..calls {
                let (head, body) = request().into_parts();
                let body = Full::new(body.collect().await.unwrap().to_bytes());
                assert!(service.ready().await.is_ok());
                assert!(service.call(Request::from_parts(head, body)).await.is_ok());
            }
        })
    })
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

#[derive(Clone)]
struct TowerPolicy {
    retries_left: u32,
    budget: Option<Arc<TpsBudget>>,
}

impl TowerPolicy {
    fn new(budget: Option<TpsBudget>) -> Self {
        Self {
            retries_left: 3,
            budget: budget.map(Arc::new),
        }
    }
}

impl tower::retry::Policy<Whole, Response<()>, BoxError> for TowerPolicy {
    type Future = Ready<()>;

    fn retry(
        &mut self,
        _: &mut Whole,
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

    fn clone_request(&mut self, request: &Whole) -> Option<Whole> {
        is_safe(request).then(|| request.clone())
    }
}

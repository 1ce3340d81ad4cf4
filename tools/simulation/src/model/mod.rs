//! Loads on paused time, through the real layers, against a modelled upstream.

mod tower_policy;
mod upstream;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::{Method, Request, Response};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tower::util::BoxCloneService;
use tower::{BoxError, Layer, ServiceBuilder, ServiceExt, service_fn};
use tower_safe_retry::{Breaker, Endpoints, Policy, SafeRetryLayer};

use self::tower_policy::TowerPolicy;
use self::upstream::{Counter, Upstream};
pub use self::upstream::{Fault, Load};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Client {
    NoRetry,
    Unbudgeted,
    Tower,
    Ours,
    /// Three endpoints, `retry_unsent`, and an attempt timeout of 1 s.
    Endpoints,
    Breaker,
    /// Hedges at the 95th percentile.
    Percentile,
}

/// The figures of the calls that began under the load, to the origin of interest.
pub struct Figures {
    pub success: f64,
    pub requests_per_call: f64,
    pub p99: Duration,
    /// When each call that failed began, in milliseconds. Those after the load count too.
    pub failures: Vec<u64>,
    /// When each request reached the upstream, in milliseconds.
    pub requests: Vec<u64>,
    /// The same for the replica that has the fault.
    pub requests_to_faulty: Vec<u64>,
}

struct Ended {
    started: u64,
    is_ok: bool,
    requests: u32,
    took: Duration,
}

type Stack = BoxCloneService<Request<()>, Response<()>, BoxError>;

pub fn simulate(client: Client, load: Load) -> Figures {
    simulate_method(client, load, &Method::GET)
}

pub fn simulate_method(client: Client, load: Load, method: &Method) -> Figures {
    on_paused_time(run(client, load, method))
}

/// How many requests one GET makes at an origin that is down, behind three proxies.
pub fn requests_through_three_proxies(mark_exhausted: bool) -> u32 {
    on_paused_time(async {
        let mut stack = Upstream::service(Arc::new(Mutex::new(Upstream::new(Load::Quiet))));
        for _ in 0..3 {
            // No time limit ends the outer calls, so that only the mark makes a difference.
            let policy = Policy::new().attempt_timeout(None).total_timeout(None);
            let proxy = SafeRetryLayer::new(policy.mark_exhausted(mark_exhausted)).layer(stack);
            stack = service_fn(move |request| over_the_wire(proxy.clone().oneshot(request)))
                .boxed_clone();
        }
        call(stack, Method::GET, "http://api.test/", 0)
            .await
            .requests
    })
}

/// As in another process: on a task of its own, and without the report, which is an extension.
async fn over_the_wire(
    call: impl Future<Output = Result<Response<()>, tower_safe_retry::Error>> + Send + 'static,
) -> Result<Response<()>, BoxError> {
    let mut response = tokio::spawn(call).await??;
    response.extensions_mut().clear();
    Ok(response)
}

fn on_paused_time<T>(future: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build();
    runtime.unwrap().block_on(future)
}

async fn run(client: Client, load: Load, method: &Method) -> Figures {
    let (started, upstream) = (Instant::now(), Arc::new(Mutex::new(Upstream::new(load))));
    let stack = stack(client, load, Upstream::service(upstream.clone()));

    let mut calls = JoinSet::new();
    for millis in load.schedule() {
        sleep_until(started + Duration::from_millis(millis)).await;
        if load == Load::FlakyBesideOutage {
            tokio::spawn(call(
                stack.clone(),
                Method::GET,
                "http://down.test/",
                millis,
            ));
        }
        calls.spawn(call(
            stack.clone(),
            method.clone(),
            "http://api.test/",
            millis,
        ));
    }

    let mut calls = calls.join_all().await;
    let failures = calls
        .iter()
        .filter(|call| !call.is_ok)
        .map(|call| call.started)
        .collect();
    calls.retain(|call| load.measured().contains(&call.started));
    calls.sort_by_key(|call| call.took);
    let mean = |sum: u32| f64::from(sum) / calls.len() as f64;
    let upstream = upstream.lock().unwrap();
    Figures {
        success: mean(calls.iter().map(|call| u32::from(call.is_ok)).sum()),
        requests_per_call: mean(calls.iter().map(|call| call.requests).sum()),
        p99: calls[calls.len() * 99 / 100].took,
        failures,
        requests: upstream.requests.clone(),
        requests_to_faulty: upstream.requests_to_faulty.clone(),
    }
}

async fn call(stack: Stack, method: Method, uri: &'static str, started: u64) -> Ended {
    let (counter, now) = (Counter::default(), Instant::now());
    let request = Request::builder()
        .method(method)
        .uri(uri)
        .extension(counter.clone());
    let response = stack.oneshot(request.body(()).unwrap()).await;
    Ended {
        started,
        is_ok: response.is_ok_and(|response| response.status().is_success()),
        requests: counter.get(),
        took: now.elapsed(),
    }
}

fn stack(client: Client, load: Load, upstream: Stack) -> Stack {
    let mut policy = Policy::new().seed(1);
    if load == Load::StalledQueue || client == Client::Endpoints {
        policy = policy.attempt_timeout(Duration::from_secs(1));
    }
    let policy = match client {
        Client::NoRetry => policy.max_attempts(1),
        Client::Unbudgeted => policy.budget(None),
        Client::Ours => {
            policy.hedge_after((load == Load::SlowTail).then_some(Duration::from_millis(30)))
        }
        Client::Tower => {
            return ServiceBuilder::new()
                .boxed_clone()
                .retry(TowerPolicy::new())
                .service(upstream);
        }
        Client::Endpoints => {
            let replicas = ["http://api.test", "http://other.test", "http://faulty.test"];
            policy
                .endpoints(Endpoints::new(replicas).unwrap())
                .retry_unsent(true)
        }
        Client::Breaker => policy.breaker(Breaker::new()),
        Client::Percentile => policy.hedge_at_percentile(0.95),
    };
    SafeRetryLayer::new(policy)
        .layer(upstream)
        .map_err(BoxError::from)
        .boxed_clone()
}

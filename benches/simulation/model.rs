//! Loads on paused time, through the real layers, against a modelled upstream.

use std::future::ready;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::{Request, Response};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::task::JoinSet;
use tokio::time::{Instant, Sleep, sleep, sleep_until};
use tower::retry::budget::{Budget, TpsBudget};
use tower::util::BoxCloneService;
use tower::{BoxError, Layer, ServiceBuilder, ServiceExt, service_fn};
use tower_safe_retry::{Policy, SafeRetryLayer};

/// The loads that have a past begin after this long at 1,000 good calls a second to each origin.
pub const HEALTHY_SECONDS: u64 = 30;
const LATENCY: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Client {
    NoRetry,
    Unbudgeted,
    Tower,
    Ours,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Load {
    /// Everything fails for this many seconds.
    Outage(u64),
    /// 10% of attempts fail.
    Flaky,
    /// The same, while another origin is down.
    FlakyBesideOutage,
    /// One call a minute for an hour, and all attempts fail.
    Quiet,
    /// 200 calls at once from a new client, which each fail once.
    ColdStart,
    /// 2% of attempts take a second. Ours hedges after 30 ms.
    SlowTail,
}

/// The figures of the calls that began under the load, to the origin of interest.
pub struct Figures {
    pub success: f64,
    pub requests_per_call: f64,
    pub p99: Duration,
    /// All requests that the upstream saw in each second.
    pub traffic: Vec<u32>,
}

/// Travels with all attempts of a call, and counts them.
#[derive(Clone, Default)]
struct Tally(Arc<Mutex<u32>>);

struct Upstream {
    load: Load,
    started: Instant,
    dice: SmallRng,
    traffic: Vec<u32>,
}

type Stack = BoxCloneService<Request<()>, Response<()>, BoxError>;

pub fn simulate(client: Client, load: Load) -> Figures {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build();
    runtime.unwrap().block_on(run(client, load))
}

async fn run(client: Client, load: Load) -> Figures {
    let started = Instant::now();
    let upstream = Arc::new(Mutex::new(Upstream {
        load,
        started,
        dice: SmallRng::seed_from_u64(1),
        traffic: Vec::new(),
    }));
    let stack = stack(client, load, upstream.clone());

    let mut calls = JoinSet::new();
    for (millis, is_measured) in schedule(load) {
        sleep_until(started + Duration::from_millis(millis)).await;
        if load == Load::FlakyBesideOutage {
            tokio::spawn(call(stack.clone(), "http://down.test/"));
        }
        let call = call(stack.clone(), "http://api.test/");
        if is_measured {
            drop(calls.spawn(call))
        } else {
            drop(tokio::spawn(call))
        }
    }

    let mut calls = calls.join_all().await;
    calls.sort_by_key(|(.., took)| *took);
    let mean = |sum: u32| f64::from(sum) / calls.len() as f64;
    Figures {
        success: mean(calls.iter().map(|(is_ok, ..)| u32::from(*is_ok)).sum()),
        requests_per_call: mean(calls.iter().map(|(_, requests, _)| requests).sum()),
        p99: calls[calls.len() * 99 / 100].2,
        traffic: upstream.lock().unwrap().traffic.clone(),
    }
}

/// When each call starts, and whether it counts.
fn schedule(load: Load) -> Vec<(u64, bool)> {
    let seconds = match load {
        Load::Quiet => return (0..60).map(|minute| (minute * 60_000, true)).collect(),
        Load::ColdStart => return vec![(0, true); 200],
        Load::Outage(seconds) => seconds,
        _ => 60,
    };
    let measured = HEALTHY_SECONDS * 1_000..(HEALTHY_SECONDS + seconds) * 1_000;
    (0..measured.end + 10_000)
        .map(|millis| (millis, measured.contains(&millis)))
        .collect()
}

async fn call(stack: Stack, uri: &'static str) -> (bool, u32, Duration) {
    let (tally, started) = (Tally::default(), Instant::now());
    let response = stack
        .oneshot(Request::get(uri).extension(tally.clone()).body(()).unwrap())
        .await;
    let requests = *tally.0.lock().unwrap();
    (
        response.is_ok_and(|response| response.status().is_success()),
        requests,
        started.elapsed(),
    )
}

fn stack(client: Client, load: Load, upstream: Arc<Mutex<Upstream>>) -> Stack {
    let upstream = service_fn(move |request| {
        let (latency, fails) = upstream.lock().unwrap().answer(&request);
        let response = Response::builder()
            .status(if fails { 503 } else { 200 })
            .body(());
        futures_util::FutureExt::then(sleep(latency), |()| ready(response.map_err(BoxError::from)))
    });
    let policy = Policy::new().seed(1);
    let policy = match client {
        Client::NoRetry => policy.max_attempts(1),
        Client::Unbudgeted => policy.budget(None),
        Client::Ours => {
            policy.hedge_after((load == Load::SlowTail).then_some(Duration::from_millis(30)))
        }
        Client::Tower => {
            let policy = TowerPolicy {
                retries: 0,
                budget: Arc::default(),
                dice: Arc::new(Mutex::new(SmallRng::seed_from_u64(1))),
            };
            return ServiceBuilder::new()
                .boxed_clone()
                .retry(policy)
                .service(upstream);
        }
    };
    SafeRetryLayer::new(policy)
        .layer(upstream)
        .map_err(BoxError::from)
        .boxed_clone()
}

impl Upstream {
    /// How long the attempt takes, and whether it fails.
    fn answer(&mut self, request: &Request<()>) -> (Duration, bool) {
        let second = self.started.elapsed().as_secs();
        self.traffic.resize(second as usize + 1, 0);
        self.traffic[second as usize] += 1;
        let mut attempt = request
            .extensions()
            .get::<Tally>()
            .unwrap()
            .0
            .lock()
            .unwrap();
        *attempt += 1;

        let fails = match self.load {
            Load::Quiet => true,
            Load::ColdStart => *attempt == 1,
            _ if second < HEALTHY_SECONDS => false,
            Load::Outage(seconds) => second < HEALTHY_SECONDS + seconds,
            Load::Flaky | Load::FlakyBesideOutage => {
                request.uri().host() == Some("down.test") || self.dice.random_bool(0.1)
            }
            Load::SlowTail if self.dice.random_bool(0.02) => {
                return (Duration::from_secs(1), false);
            }
            Load::SlowTail => false,
        };
        (LATENCY, fails)
    }
}

/// Our attempts and backoff with tower's default budget, which each call pays into.
#[derive(Clone)]
struct TowerPolicy {
    retries: u32,
    budget: Arc<TpsBudget>,
    dice: Arc<Mutex<SmallRng>>,
}

impl tower::retry::Policy<Request<()>, Response<()>, BoxError> for TowerPolicy {
    type Future = Sleep;

    fn retry(
        &mut self,
        _: &mut Request<()>,
        result: &mut Result<Response<()>, BoxError>,
    ) -> Option<Sleep> {
        if self.retries == 0 {
            self.budget.deposit();
        }
        let has_failed = !result
            .as_ref()
            .is_ok_and(|response| response.status().is_success());
        let millis = self.dice.lock().unwrap().random_range(250..=500) << self.retries;
        self.retries += 1;
        (has_failed && self.retries < 4 && self.budget.withdraw())
            .then(|| sleep(Duration::from_millis(millis)))
    }

    fn clone_request(&mut self, request: &Request<()>) -> Option<Request<()>> {
        Some(request.clone())
    }
}

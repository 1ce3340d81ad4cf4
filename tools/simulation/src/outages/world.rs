//! Calls that arrive at random on several routes, and servers that fail as a script says.

use std::hash::{BuildHasherDefault, DefaultHasher};
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::{Method, Request, Response};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use tower::balance::p2c::Balance;
use tower::buffer::Buffer;
use tower::discover::ServiceList;
use tower::load::{CompleteOnResponse, PeakEwma};
use tower::util::BoxCloneService;
use tower::util::rng::HasherRng;
use tower::{BoxError, Service, ServiceExt, service_fn};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{Deadline, Endpoints, Error, Policy, SafeRetry};

pub const LATENCY: Duration = Duration::from_millis(10);

type Servers = BoxCloneService<Request<()>, Response<()>, BoxError>;

/// One kind of call, and its share of all calls.
#[derive(Clone, Debug)]
pub struct Route {
    pub method: Method,
    /// With a final slash, each call adds a name of its own.
    pub path: &'static str,
    pub share: f64,
    pub deadline: Option<Duration>,
    pub is_grpc: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Answer {
    /// A success after this long.
    Ok(Duration),
    /// This status at once.
    Status(u16),
    Internal,
    Refuse,
    #[allow(dead_code, reason = "only a test draws it")]
    Reset,
    Hang,
    ExpiredCertificate,
}

/// A request as a server sees it. Times are seconds from the start of the run.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub at: f64,
    pub endpoint: usize,
    pub route: usize,
}

pub struct Ended {
    pub route: usize,
    pub started: f64,
    pub took: f64,
    pub is_ok: bool,
    pub attempts: u32,
}

pub struct World {
    pub policy: Policy,
    pub routes: Vec<Route>,
    /// Calls a second.
    pub rate: f64,
    pub seconds: f64,
    pub seed: u64,
}

pub struct Run {
    pub calls: Vec<Ended>,
    pub requests: Vec<Arrival>,
}

impl Route {
    pub fn new(method: Method, path: &'static str, share: f64) -> Self {
        Self {
            method,
            path,
            share,
            deadline: None,
            is_grpc: false,
        }
    }

    fn request(&self, index: usize, number: usize) -> Request<()> {
        let letters = |digit: char| char::from(digit as u8 - b'0' + b'a');
        let name = self
            .path
            .ends_with('/')
            .then(|| number.to_string().chars().map(letters).collect::<String>());
        let uri = format!("http://e0{}{}", self.path, name.unwrap_or_default());
        let mut request = Request::builder()
            .method(&self.method)
            .uri(uri)
            .extension(index);
        if let Some(span) = self.deadline {
            request = request.extension(Deadline::after(span));
        }
        if self.is_grpc {
            request = request.header("content-type", "application/grpc");
        }
        request.body(()).unwrap()
    }
}

/// The endpoints `e0`, `e1` and so on. One is a plain origin.
pub fn endpoints(count: usize) -> Option<Endpoints> {
    let origins = (0..count).map(|index| format!("http://e{index}"));
    (count > 1).then(|| Endpoints::new(origins).unwrap())
}

impl World {
    /// Runs on paused time. `script` answers each request.
    pub fn run(self, script: impl FnMut(Arrival) -> Answer + Send + 'static) -> Run {
        let policy = self.policy.clone().seed(self.seed);
        self.run_with(script, |servers| SafeRetry::new(servers, policy))
    }

    /// The same through tower's peak-EWMA balancer over three endpoints, as linkerd sets it up.
    pub fn run_towers_balancer(
        self,
        script: impl FnMut(Arrival) -> Answer + Send + 'static,
    ) -> Run {
        self.run_with(script, |servers| {
            let endpoint = |index: usize| {
                servers
                    .clone()
                    .map_request(move |mut request: Request<()>| {
                        *request.uri_mut() = format!("http://e{index}/").parse().unwrap();
                        request
                    })
            };
            let (first, decay) = (Duration::from_millis(30), Duration::from_secs(10));
            let load = |index| {
                PeakEwma::new(
                    endpoint(index),
                    first,
                    decay.as_nanos() as f64,
                    CompleteOnResponse::default(),
                )
            };
            let seeded = HasherRng::with_hasher(BuildHasherDefault::<DefaultHasher>::default());
            let balance = Balance::from_rng(ServiceList::new([0, 1, 2].map(load)), seeded);
            SafeRetry::new(Buffer::new(balance, 1 << 16), Policy::new().max_attempts(1))
        })
    }

    fn run_with<S>(
        self,
        script: impl FnMut(Arrival) -> Answer + Send + 'static,
        client: impl FnOnce(Servers) -> S,
    ) -> Run
    where
        S: Service<Request<()>, Response = Response<()>, Error = Error, Future: Send>
            + Clone
            + Send
            + 'static,
    {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_time().start_paused(true).build().unwrap();
        runtime.block_on(self.play(script, client))
    }

    async fn play<S>(
        self,
        script: impl FnMut(Arrival) -> Answer + Send + 'static,
        client: impl FnOnce(Servers) -> S,
    ) -> Run
    where
        S: Service<Request<()>, Response = Response<()>, Error = Error, Future: Send>
            + Clone
            + Send
            + 'static,
    {
        let (start, state) = (Instant::now(), Arc::new(Mutex::new((script, Vec::new()))));
        let shared = state.clone();
        let client = client(Servers::new(service_fn(move |request: Request<()>| {
            let arrival = Arrival {
                at: start.elapsed().as_secs_f64(),
                endpoint: request.uri().host().unwrap()[1..].parse().unwrap(),
                route: *request.extensions().get().unwrap(),
            };
            let (script, requests) = &mut *shared.lock().unwrap();
            requests.push(arrival);
            answer(script(arrival))
        })));

        let (mut dice, mut calls, mut at) =
            (SmallRng::seed_from_u64(self.seed), JoinSet::new(), 0.0);
        loop {
            at -= (1.0 - dice.random::<f64>()).ln() / self.rate;
            if at >= self.seconds {
                break;
            }
            sleep_until(start + Duration::from_secs_f64(at)).await;
            let mut draw: f64 = dice.random();
            let route = self.routes.iter().position(|route| {
                draw -= route.share;
                draw < 0.0
            });
            let (route, started) = (route.unwrap_or(0), Instant::now());
            let call = client
                .clone()
                .oneshot(self.routes[route].request(route, calls.len()));
            calls.spawn(async move {
                let result = call.await;
                let report = tower_safe_retry::Report::of(&result);
                Ended {
                    route,
                    started: (started - start).as_secs_f64(),
                    took: started.elapsed().as_secs_f64(),
                    is_ok: report
                        .is_none_or(|it| it.outcome() == tower_safe_retry::Outcome::Success),
                    attempts: report.map_or(1, |it| it.attempts()),
                }
            });
        }
        let calls = calls.join_all().await;
        let requests = std::mem::take(&mut state.lock().unwrap().1);
        Run { calls, requests }
    }
}

impl Run {
    /// The calls of a `route` that began within these seconds.
    pub fn calls(&self, route: usize, within: Range<f64>) -> Vec<&Ended> {
        let is_wanted = |call: &&Ended| call.route == route && within.contains(&call.started);
        self.calls.iter().filter(is_wanted).collect()
    }
}

/// The percentage of `calls` of which something `holds`. Of none, it is 100.
pub fn percent(calls: &[&Ended], holds: impl Fn(&Ended) -> bool) -> f64 {
    let others = calls.iter().filter(|call| !holds(call)).count();
    100.0 - 100.0 * others as f64 / calls.len().max(1) as f64
}

/// The milliseconds within which this `share` of the `calls` have ended.
pub fn quantile(calls: &[&Ended], share: f64) -> f64 {
    let mut times: Vec<_> = calls.iter().map(|call| 1e3 * call.took).collect();
    times.sort_by(f64::total_cmp);
    let index = (times.len() as f64 * share).ceil() as usize;
    times
        .get(index.saturating_sub(1))
        .copied()
        .unwrap_or_default()
}

async fn answer(answer: Answer) -> Result<Response<()>, BoxError> {
    let response = Response::builder();
    let response = match answer {
        Answer::Ok(latency) => {
            sleep(latency).await;
            response
        }
        Answer::Status(status) => response.status(status),
        Answer::Internal => response.header("grpc-status", 13),
        Answer::Hang => std::future::pending().await,
        Answer::Reset => {
            return Err(std::io::Error::from(std::io::ErrorKind::ConnectionReset).into());
        }
        Answer::Refuse => {
            let refusal = Mock::new([Step::refused()]).oneshot(Request::new(String::new()));
            return refusal.await.map(|response| response.map(drop));
        }
        Answer::ExpiredCertificate => {
            return Err(
                rustls::Error::InvalidCertificate(rustls::CertificateError::Expired).into(),
            );
        }
    };
    Ok(response.body(())?)
}

//! More calls than a server can work through.

use std::convert::Infallible;
use std::time::Duration;

use http::{Method, Request, Response};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tower::limit::ConcurrencyLimit;
use tower::{ServiceExt, service_fn};
use tower_safe_retry::{Pacing, Policy, SafeRetry};

use crate::outages::world::{Answer, LATENCY, Route, World, endpoints, percent};

/// The seconds of a run. The first overload counts too.
const SECONDS: f64 = 120.0;

#[derive(Clone, Debug)]
pub struct Load {
    /// Requests a second.
    pub capacity: f64,
    pub factor: f64,
    /// They share the capacity equally, each with a queue of its own.
    pub endpoints: usize,
    pub method: Method,
    /// It answers 503 at once if its queue is longer than this many seconds.
    pub sheds_at: Option<f64>,
    pub seed: u64,
}

pub struct Row {
    pub name: &'static str,
    factors: &'static [f64],
    sheds_at: &'static [Option<f64>],
    endpoints: usize,
    /// In percent.
    pub target: f64,
}

pub const ROWS: [Row; 4] = [
    Row {
        name: "0.5 or 0.8 times: calls that succeed",
        factors: &[0.5, 0.8],
        sheds_at: &[None],
        endpoints: 1,
        target: 100.0,
    },
    Row {
        name: "1.3, 2 or 5 times: successes over the capacity",
        factors: &[1.3, 2.0, 5.0],
        sheds_at: &[None],
        endpoints: 1,
        target: 90.0,
    },
    Row {
        name: "twice, and it sheds the excess with 503",
        factors: &[2.0],
        sheds_at: &[Some(0.04), Some(0.2), Some(0.5)],
        endpoints: 1,
        target: 90.0,
    },
    Row {
        name: "twice, with or without shedding, on three endpoints",
        factors: &[2.0],
        sheds_at: &[None, Some(0.2)],
        endpoints: 3,
        target: 90.0,
    },
];

impl Row {
    pub fn cells(&self, capacities: &[f64], seed: u64) -> Vec<Load> {
        let mut cells = Vec::new();
        for &capacity in capacities {
            for &factor in self.factors {
                for &sheds_at in self.sheds_at {
                    let load = |method| Load {
                        capacity,
                        factor,
                        endpoints: self.endpoints,
                        method,
                        sheds_at,
                        seed,
                    };
                    cells.extend([Method::GET, Method::POST].map(load));
                }
            }
        }
        cells
    }
}

impl Load {
    /// The successes, as a percentage of the calls or, above the capacity, of that.
    ///
    /// The server works through a queue in order, abandoned requests too.
    pub fn run(&self, pacing: Option<Pacing>) -> f64 {
        let policy = Policy::mesh()
            .retry_unsent(true)
            .pacing(pacing)
            .endpoints(endpoints(self.endpoints));
        let world = World {
            policy: (policy.attempt_timeout(Duration::from_secs(1)))
                .total_timeout(Duration::from_secs(3)),
            routes: vec![Route::new(self.method.clone(), "/orders", 1.0)],
            rate: self.capacity * self.factor,
            seconds: SECONDS,
            seed: self.seed,
        };
        let service_time = self.endpoints as f64 / self.capacity;
        let (sheds_at, mut queue_ends) = (self.sheds_at, [0.0; 3]);
        let run = world.run(move |request| {
            let queue_end = &mut queue_ends[request.endpoint];
            let wait = f64::max(*queue_end - request.at, 0.0);
            if sheds_at.is_some_and(|longest| wait > longest) {
                return Answer::Status(503);
            }
            *queue_end = request.at + wait + service_time;
            Answer::Ok(LATENCY + Duration::from_secs_f64(wait + service_time))
        });
        let calls = run.calls(0, 0.0..SECONDS);
        if self.factor < 1.0 {
            return percent(&calls, |call| call.is_ok);
        }
        let in_time = calls
            .iter()
            .filter(|it| it.is_ok && it.started + it.took < SECONDS);
        100.0 * in_time.count() as f64 / (self.capacity * SECONDS)
    }
}

/// 100 hosts get 40 calls each at once, and may have 4 in flight. Returns how much later the last
/// call to a healthy host ends if 10 hosts hang. Without pacing, all share one `ConcurrencyLimit`.
pub fn delay_beside_hanging_hosts(is_paced: bool) -> Duration {
    let run = async |hanging: usize| {
        let servers = service_fn(move |request: Request<()>| async move {
            let host: usize = *request.extensions().get().unwrap();
            sleep(if host < hanging {
                Duration::MAX
            } else {
                LATENCY
            })
            .await;
            Ok::<_, Infallible>(Response::new(()))
        });
        let policy = Policy::new().attempt_timeout(Duration::from_secs(1));
        let client = SafeRetry::new(
            ConcurrencyLimit::new(servers, if is_paced { 1 << 20 } else { 400 }),
            policy.pacing(is_paced.then(|| Pacing::new().max_in_flight(4))),
        );
        let (start, mut calls) = (Instant::now(), JoinSet::new());
        for host in (0..100_usize).flat_map(|host| [host; 40]) {
            let request = Request::get(format!("http://h{host}/"))
                .extension(host)
                .body(());
            let call = client.clone().oneshot(request.unwrap());
            calls.spawn(async move { (call.await.is_ok() && host >= 10).then(|| start.elapsed()) });
        }
        calls.join_all().await.into_iter().flatten().max().unwrap()
    };
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async { run(10).await.saturating_sub(run(0).await) })
}

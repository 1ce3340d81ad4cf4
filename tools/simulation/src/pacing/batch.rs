//! A batch of POSTs against a server with a quota.

use std::convert::Infallible;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::{Request, StatusCode};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tower::{ServiceExt, service_fn};
use tower_safe_retry::{Pacing, Policy, SafeRetry};

use super::server::{Quota, Says, Server};

pub const CALLS: usize = 10_000;
/// The seconds for which the server works on a request.
const WORK: [f64; 2] = [0.1, 0.3];

#[derive(Clone, Copy, Debug)]
pub struct Batch {
    pub quota: Quota,
    pub says: Says,
    pub clients: usize,
    pub workers: usize,
    /// The milliseconds that the network takes in each direction.
    pub delay: u64,
    pub seed: u64,
}

pub struct Figures {
    /// Percentages: of the calls, of the requests after the first wave, and of the ideal speed.
    pub success: f64,
    pub refused: f64,
    pub speed: f64,
    pub seconds: f64,
    /// The millisecond at which each request was sent, and whether it was accepted.
    pub requests: Vec<(u64, bool)>,
}

impl Batch {
    /// Runs on paused time. Each client has the `pacing` that this makes.
    pub fn run(self, pacing: impl Fn() -> Option<Pacing>) -> Figures {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_time().start_paused(true).build().unwrap();
        runtime.block_on(self.play(pacing))
    }

    async fn play(self, pacing: impl Fn() -> Option<Pacing>) -> Figures {
        let (start, delay) = (Instant::now(), Duration::from_millis(self.delay));
        let server = Server::new(self.quota, self.says, self.seed);
        // With each request, whether its client had had an answer before.
        let state = Arc::new(Mutex::new((server, Vec::new())));
        let client = |index: usize| {
            let (state, answers) = (state.clone(), Arc::new(AtomicUsize::new(0)));
            let service = service_fn(move |request: Request<()>| {
                let (state, answers) = (state.clone(), answers.clone());
                let (sent, is_later) = (start.elapsed(), answers.load(Relaxed) > 0);
                async move {
                    pause(delay).await;
                    let (response, work) = {
                        let (server, requests) = &mut *state.lock().unwrap();
                        let cost = *request.extensions().get().unwrap();
                        let response = server.answer(cost, start.elapsed().as_secs_f64());
                        let is_ok = response.status().is_success();
                        requests.push((sent.as_millis() as u64, is_ok, is_later));
                        let work = is_ok.then(|| server.dice.random_range(WORK[0]..WORK[1]));
                        (response, work)
                    };
                    if let Some(work) = work {
                        sleep(Duration::from_secs_f64(work)).await;
                        state.lock().unwrap().0.running -= 1;
                    }
                    pause(delay).await;
                    answers.fetch_add(1, Relaxed);
                    Ok::<_, Infallible>(response)
                }
            });
            let policy = Policy::new().not_applied_statuses([StatusCode::TOO_MANY_REQUESTS]);
            SafeRetry::new(
                service,
                policy.pacing(pacing()).seed(self.seed + index as u64),
            )
        };
        let clients: Vec<_> = (0..self.clients).map(client).collect();

        let mut dice = SmallRng::seed_from_u64(self.seed + 1);
        let cost = |_| match self.says.counts_tokens() {
            true => [0.2, 0.2, 0.6, 3.0][dice.random_range(0..4)],
            false => 1.0,
        };
        let costs: Vec<f64> = (0..CALLS).map(cost).collect();
        let size = costs.iter().sum();
        let (jobs, mut workers) = (Arc::new(Mutex::new(costs)), JoinSet::new());
        for client in clients.iter().cycle().take(self.workers) {
            let (client, jobs) = (client.clone(), jobs.clone());
            workers.spawn(async move {
                let (mut successes, next) = (0, || jobs.lock().unwrap().pop());
                while let Some(cost) = next() {
                    let request = Request::post("http://api/jobs").extension(cost).body(());
                    let result = client.clone().oneshot(request.unwrap()).await;
                    successes += usize::from(result.is_ok_and(|it| it.status().is_success()));
                    // So that each of 10,000 workers gets one call.
                    tokio::task::yield_now().await;
                }
                successes
            });
        }
        let successes: usize = workers.join_all().await.into_iter().sum();

        let seconds = start.elapsed().as_secs_f64();
        let requests = std::mem::take(&mut state.lock().unwrap().1);
        let later = || requests.iter().filter(|(.., is_later)| *is_later);
        let refused = later().filter(|(_, is_ok, _)| !is_ok).count();
        let latency = (WORK[0] + WORK[1]) / 2.0 + 2.0 * delay.as_secs_f64();
        let ideal = (self.quota).ideal(size, self.workers.min(200) as f64, latency);
        Figures {
            success: 100.0 * successes as f64 / CALLS as f64,
            refused: 100.0 * refused as f64 / later().count().max(1) as f64,
            speed: 100.0 * ideal / seconds,
            seconds,
            requests: requests
                .iter()
                .map(|(at, is_ok, _)| (*at, *is_ok))
                .collect(),
        }
    }
}

async fn pause(span: Duration) {
    if !span.is_zero() {
        sleep(span).await;
    }
}

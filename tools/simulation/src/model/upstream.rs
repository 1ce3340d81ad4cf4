//! The loads, and the upstream that behaves as each says.

use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::{Request, Response};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::time::{Instant, sleep};
use tower::{ServiceExt, service_fn};
use tower_safe_retry::test_util::{Mock, Step};

use super::Stack;

/// The loads that have a past begin after this long at 1,000 good calls a second to each origin.
const HEALTHY_SECONDS: u64 = 30;
const LATENCY: Duration = Duration::from_millis(10);
const STALL_SECONDS: u64 = 10;
/// The queueing server takes 1,250 requests a second.
const SERVICE_TIME: Duration = Duration::from_micros(800);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Load {
    /// Everything fails for this many seconds.
    Outage(u64),
    /// 10% of attempts fail.
    Flaky,
    /// The same, while another origin is down.
    FlakyBesideOutage,
    /// 50% of attempts fail.
    HalfFail,
    /// One call a minute for an hour, and all attempts fail.
    Quiet,
    /// 200 calls at once from a new client, which each fail once.
    ColdStart,
    /// 2% of attempts take a second. Ours hedges after 30 ms.
    SlowTail,
    /// Attempts take 0.8 to 1.2 times this many milliseconds, and 2% take 100 times that.
    SlowTailAround(u64),
    /// One of three replicas has this fault for a minute.
    Replica(Fault),
    /// The minute after a server that works through a queue, abandoned requests too, has stalled.
    StalledQueue,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Refuses,
    /// It answers 503 at once.
    Unavailable,
    Hangs,
    FailsAThird,
    /// It answers 503 with `Retry-After: 60`.
    AsksToWait,
}

/// Travels with all attempts of a call, and counts them.
#[derive(Clone, Default)]
pub struct Counter(Arc<AtomicU32>);

pub struct Upstream {
    load: Load,
    started: Instant,
    dice: SmallRng,
    /// When the queueing server will have taken all the requests that it has.
    queue_end: Duration,
    pub requests: Vec<u64>,
    pub requests_to_faulty: Vec<u64>,
}

enum Answer {
    Status(u16, Duration),
    Refuse,
    AskToWait,
}

impl Load {
    /// The milliseconds in which the calls that count begin.
    pub fn measured(self) -> Range<u64> {
        let (start, seconds) = match self {
            Self::Quiet | Self::ColdStart => (0, 3_600),
            Self::Outage(seconds) => (HEALTHY_SECONDS, seconds),
            Self::StalledQueue => (HEALTHY_SECONDS + STALL_SECONDS, 60),
            _ => (HEALTHY_SECONDS, 60),
        };
        start * 1_000..(start + seconds) * 1_000
    }

    /// The millisecond at which each call starts.
    pub fn schedule(self) -> Vec<u64> {
        match self {
            Self::Quiet => self.measured().step_by(60_000).collect(),
            Self::ColdStart => vec![0; 200],
            _ => (0..self.measured().end + 10_000).collect(),
        }
    }
}

impl Counter {
    pub fn get(&self) -> u32 {
        self.0.load(Relaxed)
    }
}

impl Upstream {
    pub fn new(load: Load) -> Self {
        Self {
            load,
            started: Instant::now(),
            dice: SmallRng::seed_from_u64(1),
            queue_end: Duration::ZERO,
            requests: Vec::new(),
            requests_to_faulty: Vec::new(),
        }
    }

    pub fn service(upstream: Arc<Mutex<Self>>) -> Stack {
        let answer = move |request: Request<()>| {
            let answer = upstream.lock().unwrap().answer(&request);
            async move {
                let (response, latency) = match answer {
                    Answer::Status(status, latency) => {
                        (Response::builder().status(status), latency)
                    }
                    Answer::AskToWait => (
                        Response::builder().status(503).header("retry-after", 60),
                        LATENCY,
                    ),
                    Answer::Refuse => {
                        let refusal =
                            Mock::new([Step::refused()]).oneshot(Request::new(String::new()));
                        return refusal.await.map(|response| response.map(drop));
                    }
                };
                sleep(latency).await;
                Ok(response.body(())?)
            }
        };
        service_fn(answer).boxed_clone()
    }

    fn answer(&mut self, request: &Request<()>) -> Answer {
        let (now, host) = (self.started.elapsed(), request.uri().host());
        let (millis, is_faulty) = (now.as_millis() as u64, host == Some("faulty.test"));
        self.requests.push(millis);
        self.requests_to_faulty.extend(is_faulty.then_some(millis));
        let attempt = request
            .extensions()
            .get::<Counter>()
            .unwrap()
            .0
            .fetch_add(1, Relaxed)
            + 1;

        let is_during = self.load.measured().contains(&millis);
        let fails = match self.load {
            Load::Quiet => true,
            Load::ColdStart => attempt == 1,
            Load::StalledQueue => return Answer::Status(200, self.enqueue(now)),
            Load::SlowTailAround(usual) => {
                let usual = Duration::from_millis(usual).mul_f64(self.dice.random_range(0.8..1.2));
                let is_slow = is_during && self.dice.random_bool(0.02);
                return Answer::Status(200, usual * if is_slow { 100 } else { 1 });
            }
            _ if now.as_secs() < HEALTHY_SECONDS => false,
            Load::Outage(_) => is_during,
            Load::Flaky | Load::FlakyBesideOutage => {
                host == Some("down.test") || self.dice.random_bool(0.1)
            }
            Load::HalfFail => self.dice.random_bool(0.5),
            Load::SlowTail if self.dice.random_bool(0.02) => {
                return Answer::Status(200, Duration::from_secs(1));
            }
            Load::Replica(fault) if is_faulty && is_during => match fault {
                Fault::Refuses => return Answer::Refuse,
                Fault::Unavailable => return Answer::Status(503, Duration::ZERO),
                Fault::Hangs => return Answer::Status(200, Duration::from_secs(3_600)),
                Fault::AsksToWait => return Answer::AskToWait,
                Fault::FailsAThird => self.dice.random_ratio(1, 3),
            },
            Load::SlowTail | Load::Replica(_) => false,
        };
        Answer::Status(if fails { 503 } else { 200 }, LATENCY)
    }

    /// How long a request that comes `now` takes.
    fn enqueue(&mut self, now: Duration) -> Duration {
        let stall = [HEALTHY_SECONDS, HEALTHY_SECONDS + STALL_SECONDS].map(Duration::from_secs);
        let mut taken = self.queue_end.max(now);
        if (stall[0]..stall[1]).contains(&taken) {
            taken = stall[1];
        }
        self.queue_end = taken + SERVICE_TIME;
        taken - now + LATENCY
    }
}

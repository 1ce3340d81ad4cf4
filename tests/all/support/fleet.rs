//! Replicas on paused time.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use http::Request;
use tokio::time::{Instant, sleep};
use tower::util::BoxCloneSyncService;
use tower::{ServiceExt, service_fn};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{Endpoints, Policy, ReplayBody, SafeRetry};

use super::{Answer, ms, request, steady};

type Steps = HashMap<(char, String), Step>;

/// Servers that each repeat one step, by host and perhaps by path. One that has none answers 200.
#[derive(Clone)]
pub struct Fleet {
    steps: Arc<Mutex<Steps>>,
    /// The first letter of each request's host, and its time in milliseconds.
    seen: Arc<Mutex<Vec<(char, u128)>>>,
    client: BoxCloneSyncService<
        Request<ReplayBody>,
        http::Response<http_body_util::Full<bytes::Bytes>>,
        tower_safe_retry::Error,
    >,
}

impl Fleet {
    pub fn new(policy: Policy) -> Self {
        let (steps, seen) = (
            Arc::<Mutex<Steps>>::default(),
            Arc::<Mutex<Vec<_>>>::default(),
        );
        let (script, record, started) = (steps.clone(), seen.clone(), Instant::now());
        let servers = service_fn(move |request: Request<ReplayBody>| {
            let host = request.uri().host().unwrap().chars().next().unwrap();
            record
                .lock()
                .unwrap()
                .push((host, started.elapsed().as_millis()));
            let steps = script.lock().unwrap();
            let step = |path: &str| steps.get(&(host, path.to_owned())).cloned();
            Mock::new(step(request.uri().path()).or(step(""))).oneshot(request)
        });
        Self {
            steps,
            seen,
            client: BoxCloneSyncService::new(SafeRetry::new(servers, policy.seed(1))),
        }
    }

    pub fn set(&self, hosts: &str, step: Step) -> &Self {
        self.set_path(hosts, "", step)
    }

    pub fn set_path(&self, hosts: &str, path: &str, step: Step) -> &Self {
        let steps = hosts
            .chars()
            .map(|host| ((host, path.to_owned()), step.clone()));
        self.steps.lock().unwrap().extend(steps);
        self
    }

    pub async fn send(&self, request: Request<ReplayBody>) -> Answer {
        self.client.clone().oneshot(request).await
    }

    pub async fn get(&self) -> Answer {
        self.send(request("GET", "/", "")).await
    }

    /// Makes a call every 10 ms.
    pub async fn load(&self, method: &str, calls: u64) -> Vec<Answer> {
        self.every(10, calls, || request(method, "/", "")).await
    }

    /// Makes a call every `gap` milliseconds.
    pub async fn every(
        &self,
        gap: u64,
        calls: u64,
        request: impl Fn() -> Request<ReplayBody>,
    ) -> Vec<Answer> {
        let call = async |index| {
            sleep(ms(gap * index)).await;
            self.send(request()).await
        };
        join_all((0..calls).map(call)).await
    }

    /// The hosts that were asked since the last look, and when.
    pub fn take(&self) -> (String, Vec<u128>) {
        self.seen.lock().unwrap().drain(..).unzip()
    }

    pub fn take_times(&self, wanted: char) -> Vec<u128> {
        let (hosts, times) = self.take();
        hosts
            .chars()
            .zip(times)
            .filter_map(|(host, at)| (host == wanted).then_some(at))
            .collect()
    }
}

pub fn set(hosts: &str) -> Endpoints {
    Endpoints::new(hosts.chars().map(|host| format!("http://{host}:80"))).unwrap()
}

pub fn with_fallback(hosts: &str) -> Policy {
    steady().endpoints(set(hosts).fallback(["https://z"]).unwrap())
}

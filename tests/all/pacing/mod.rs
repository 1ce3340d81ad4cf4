//! Pacing. The simulation has its figures under load.

mod bodies;
mod configured;
mod costs;
mod first;
#[cfg(feature = "redis")]
mod fleet;
#[cfg(feature = "redis")]
mod fleet_of_processes;
mod hopeless;
mod priorities;
mod quotas;
mod refusals;
mod servers;

use futures_util::future::join_all;
use http::Request;
use tower::ServiceExt;
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{Overrides, Pacing, Policy, ReplayBody, SafeRetry, SafeRetryLayer};

use crate::support::{Answer, RequestExt, get, steady, times};

/// A layer in front of a mock.
struct Client {
    layer: SafeRetryLayer,
    service: SafeRetry<Mock<ReplayBody>>,
    mock: Mock<ReplayBody>,
}

impl Client {
    fn new(policy: Policy, script: impl IntoIterator<Item = Step>) -> Self {
        let (layer, mock) = (SafeRetryLayer::new(policy), Mock::new(script));
        let service = tower::Layer::layer(&layer, mock.clone());
        Self {
            layer,
            service,
            mock,
        }
    }

    async fn send(&self, request: Request<ReplayBody>) -> Answer {
        self.service.clone().oneshot(request).await
    }

    async fn get(&self) -> Answer {
        self.send(get()).await
    }

    /// Makes so many GETs at once.
    async fn burst(&self, calls: usize) -> Vec<Answer> {
        join_all((0..calls).map(|_| self.get())).await
    }

    /// Sends a GET with these `overrides`, whose `name` shows in the `order`.
    async fn named(&self, name: char, overrides: Overrides) -> Answer {
        self.send(get().header("name", &name.to_string()).extension(overrides))
            .await
    }

    fn order(&self) -> String {
        let received = self.mock.received();
        let names = received
            .iter()
            .filter_map(|it| it.head().headers.get("name")?.to_str().ok());
        names.collect()
    }

    fn times(&self) -> Vec<u128> {
        times(&self.mock)
    }
}

fn paced(pacing: Pacing) -> Policy {
    steady().pacing(pacing)
}

fn learning() -> Policy {
    paced(Pacing::new())
}

/// A success that says what remains, and the seconds until the reset.
fn remaining(count: u32, reset: u32) -> Step {
    Step::ok().header("ratelimit", format!("\"all\";r={count};t={reset}"))
}

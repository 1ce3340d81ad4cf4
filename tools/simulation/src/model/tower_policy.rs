//! The peer: tower's own retry layer.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::{Request, Response};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::time::{Sleep, sleep};
use tower::BoxError;
use tower::retry::budget::{Budget, TpsBudget};

/// Our attempts and backoff with tower's default budget, which each call pays into.
#[derive(Clone)]
pub struct TowerPolicy {
    retries: u32,
    budget: Arc<TpsBudget>,
    dice: Arc<Mutex<SmallRng>>,
}

impl TowerPolicy {
    pub fn new() -> Self {
        Self {
            retries: 0,
            budget: Arc::default(),
            dice: Arc::new(Mutex::new(SmallRng::seed_from_u64(1))),
        }
    }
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

//! The breaker and ejection lose no calls that would have succeeded without them.

use std::ops::Range;
use std::time::Duration;

use http::Method;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use tower_safe_retry::{Breaker, Policy};

use simulation::outages::world::{Answer, LATENCY, Route, World, endpoints, percent};

/// The last of these has a name of its own in each call.
const PATHS: [&str; 4] = ["/orders", "/search", "/login", "/files/"];

/// It has a route, an endpoint or both. So at least the route or the endpoint `0` is always well.
#[derive(Clone, Debug)]
struct Outage {
    route: Option<usize>,
    endpoint: Option<usize>,
    seconds: Range<f64>,
    answer: Answer,
}

#[derive(Clone, Debug)]
struct Case {
    rate: f64,
    seconds: f64,
    endpoints: usize,
    routes: Vec<Route>,
    outages: Vec<Outage>,
    is_mesh: bool,
    retry_unsent: bool,
    waits_for_ready: bool,
    failures: u32,
    seed: u64,
}

impl Case {
    fn draw(seed: u64) -> Self {
        let dice = &mut SmallRng::seed_from_u64(seed);
        let rate = 10f64.powf(dice.random_range(-1.8..2.7));
        let (seconds, endpoints) = (
            (3_000.0 / rate).max(20.0),
            *[1, 1, 2, 3, 8].choose(dice).unwrap(),
        );
        let (count, first_path) = (dice.random_range(2..=4), dice.random_range(0..4));
        let weights: Vec<f64> = (0..count)
            .map(|_| 10f64.powf(dice.random_range(0.0..1.3)))
            .collect();
        let route = |(index, weight): (usize, &f64)| {
            let method = [Method::GET, Method::POST].choose(dice).unwrap().clone();
            Route::new(
                method,
                PATHS[(first_path + index) % 4],
                weight / weights.iter().sum::<f64>(),
            )
        };
        let routes = weights.iter().enumerate().map(route).collect();
        let outages = (0..dice.random_range(1..=3))
            .map(|_| Outage::draw(dice, count, endpoints, seconds))
            .collect();
        Self {
            rate,
            seconds,
            endpoints,
            routes,
            outages,
            is_mesh: dice.random(),
            retry_unsent: dice.random(),
            waits_for_ready: dice.random_bool(0.3),
            failures: *[5, 20, 20, 50].choose(dice).unwrap(),
            seed,
        }
    }

    /// The percentage of the calls to routes without an outage of their own that succeed.
    fn success(&self, has_health: bool) -> f64 {
        let policy = if self.is_mesh {
            Policy::mesh()
        } else {
            Policy::new()
        };
        let set =
            endpoints(self.endpoints).map(|set| if has_health { set } else { set.ejection(None) });
        let policy = policy
            .attempt_timeout(Duration::from_secs(1))
            .retry_unsent(self.retry_unsent)
            .endpoints(set)
            .breaker(has_health.then(|| Breaker::new().failures(self.failures)))
            .wait_for_ready(
                (has_health && self.waits_for_ready).then_some(Duration::from_secs(10)),
            );
        let (routes, outages) = (self.routes.clone(), self.outages.clone());
        let world = World {
            policy,
            routes,
            rate: self.rate,
            seconds: self.seconds,
            seed: self.seed,
        };
        let run = world.run(move |request| {
            let outage = outages.iter().find(|outage| {
                outage.seconds.contains(&request.at)
                    && outage.route.is_none_or(|route| route == request.route)
                    && outage
                        .endpoint
                        .is_none_or(|endpoint| endpoint == request.endpoint)
            });
            outage.map_or(Answer::Ok(LATENCY), |outage| outage.answer)
        });
        let is_healthy = |route| {
            self.outages
                .iter()
                .all(|outage| outage.route != Some(route))
        };
        let calls: Vec<_> = run
            .calls
            .iter()
            .filter(|call| is_healthy(call.route))
            .collect();
        percent(&calls, |call| call.is_ok)
    }
}

impl Outage {
    fn draw(dice: &mut SmallRng, routes: usize, endpoints: usize, seconds: f64) -> Self {
        let endpoint = (endpoints > 1 && dice.random()).then(|| dice.random_range(1..endpoints));
        let route =
            (endpoint.is_none() || dice.random_bool(0.3)).then(|| dice.random_range(1..routes));
        let answers = [
            Answer::Refuse,
            Answer::Status(500),
            Answer::Status(503),
            Answer::Hang,
            Answer::Reset,
        ];
        let start = seconds * dice.random_range(-0.2..0.6);
        Self {
            route,
            endpoint,
            seconds: start..start + seconds * dice.random_range(0.05..1.0),
            // A server refuses a connection before it knows the route.
            answer: *answers[usize::from(route.is_some())..]
                .choose(dice)
                .unwrap(),
        }
    }
}

/// `CASES=2500` makes it a longer run.
#[test]
fn healthy_routes_succeed_at_least_as_often_as_without_the_breaker_and_ejection() {
    let count = std::env::var("CASES").map_or(150, |count| count.parse().unwrap());
    let harmed = (0..count).map(Case::draw).filter_map(|case| {
        let [with, without] = [true, false].map(|has_health| case.success(has_health));
        (with < without - 0.5).then(|| format!("{with:.2}% against {without:.2}% in {case:?}\n"))
    });
    assert_eq!(harmed.collect::<String>(), "");
}

//! Pacing meets its targets, and loses no calls where there is no limit to learn.

use std::time::Duration;

use http::Method;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use tower_safe_retry::{Pacing, Policy};

use simulation::outages::world::{Answer, Route, World, endpoints, percent};
use simulation::pacing::overload;
use simulation::pacing::quotas::{ROWS, Worst};

/// Another seed than the benchmark's. Every third cell is run, which meets each way of calling.
#[test]
fn a_batch_gets_through_each_quota() {
    for row in ROWS {
        for cell in row.cells(7).into_iter().step_by(3) {
            let figures = Worst::of([row.paced(cell)]);
            assert!(row.holds(figures), "{figures} in {cell:?}");
        }
    }
}

/// This row has the least margin, so all its cells with several clients are run.
#[test]
fn clients_that_share_a_silent_bucket_meet_its_target() {
    let row = &ROWS[0];
    let cells = (1..=4).flat_map(|seed| row.cells(seed));
    for cell in cells.filter(|cell| cell.clients > 1) {
        let figures = Worst::of([row.paced(cell)]);
        assert!(row.holds(figures), "{figures} in {cell:?}");
    }
}

#[test]
fn an_overloaded_server_works_at_its_capacity() {
    for row in overload::ROWS {
        for cell in row.cells(&[30.0, 200.0], 7) {
            let percentage = cell.run(Some(Pacing::new()));
            assert!(percentage >= row.target, "{percentage:.1}% in {cell:?}");
        }
    }
}

#[test]
fn hosts_that_hang_delay_no_other() {
    assert_eq!(overload::delay_beside_hanging_hosts(true), Duration::ZERO);
}

/// A server with any capacity, and a fault that has nothing to do with its load.
#[derive(Debug)]
struct Case {
    rate: f64,
    seconds: f64,
    endpoints: usize,
    is_mesh: bool,
    total_timeout: Option<Duration>,
    /// The slowest healthy answer, in seconds. The attempt timeout is 1 s.
    latency: f64,
    routes: Vec<Route>,
    fault: Answer,
    /// The share of the requests that it hits: of all, or else of the second route's.
    share: f64,
    is_of_one_route: bool,
    during: std::ops::Range<f64>,
    seed: u64,
}

impl Case {
    fn draw(seed: u64) -> Self {
        let dice = &mut SmallRng::seed_from_u64(seed);
        let rate = 10f64.powf(dice.random_range(-1.8..2.7));
        let (seconds, first) = ((3_000.0 / rate).max(20.0), dice.random_range(0.1..0.9));
        let mut route = |path, share| {
            let method = [Method::GET, Method::POST].choose(dice).unwrap().clone();
            Route::new(method, path, share)
        };
        let routes = vec![route("/orders", first), route("/search", 1.0 - first)];
        let statuses = [429, 500, 503, 504].map(Answer::Status);
        let faults = [&statuses[..], &[Answer::Hang, Answer::Reset]].concat();
        let (fault, share) = (
            *faults.choose(dice).unwrap(),
            *[0.01, 0.1, 0.3, 0.5, 1.0].choose(dice).unwrap(),
        );
        // A 429 to every request is a quota that is spent.
        let share = if fault == Answer::Status(429) {
            f64::min(share, 0.5)
        } else {
            share
        };
        let start = seconds * dice.random_range(-0.2..0.6);
        Self {
            rate,
            seconds,
            endpoints: *[1, 1, 3].choose(dice).unwrap(),
            is_mesh: dice.random(),
            total_timeout: dice.random::<bool>().then_some(Duration::from_secs(3)),
            latency: *[0.01, 0.2, 0.8, 1.05].choose(dice).unwrap(),
            routes,
            fault,
            share,
            is_of_one_route: dice.random(),
            during: start..start + seconds * dice.random_range(0.05..1.0),
            seed,
        }
    }

    fn success(&self, pacing: Option<Pacing>) -> f64 {
        let policy = if self.is_mesh {
            Policy::mesh()
        } else {
            Policy::new()
        };
        let policy = policy
            .attempt_timeout(Duration::from_secs(1))
            .pacing(pacing);
        let world = World {
            policy: (self.total_timeout.into_iter()).fold(
                policy.endpoints(endpoints(self.endpoints)),
                Policy::total_timeout,
            ),
            routes: self.routes.clone(),
            rate: self.rate,
            seconds: self.seconds,
            seed: self.seed,
        };
        let Self {
            latency,
            fault,
            share,
            is_of_one_route,
            ..
        } = *self;
        let (during, mut dice) = (self.during.clone(), SmallRng::seed_from_u64(!self.seed));
        let run = world.run(move |request| {
            let is_exposed =
                during.contains(&request.at) && (!is_of_one_route || request.route == 1);
            match (
                dice.random_bool(share),
                dice.random_range(latency / 4.0..latency),
            ) {
                (true, _) if is_exposed => fault,
                (_, latency) => Answer::Ok(Duration::from_secs_f64(latency)),
            }
        });
        percent(&run.calls.iter().collect::<Vec<_>>(), |call| call.is_ok)
    }
}

/// The two runs draw their faults in another order, so they differ by chance. `CASES=2500` makes it a longer run.
#[test]
fn calls_succeed_as_often_as_without_pacing() {
    let count = std::env::var("CASES").map_or(150, |count| count.parse().unwrap());
    let harmed = (0..count).map(Case::draw).filter_map(|case| {
        let [with, without] = [Some(Pacing::new()), None].map(|pacing| case.success(pacing));
        let chance = 4.0 * (2.0 * without * (100.0 - without) / (case.rate * case.seconds)).sqrt();
        (with < without - 0.5 - chance)
            .then(|| format!("{with:.2}% against {without:.2}% in {case:?}\n"))
    });
    assert_eq!(harmed.collect::<String>(), "");
}

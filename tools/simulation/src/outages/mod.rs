//! Outages at every rate of calls, on one origin and on three endpoints.
//!
//! Calls arrive at random, at 0.2, 2, 20, 200 and 2,000 a second, at one origin and at three endpoints. The
//! policy is `Policy::mesh().retry_unsent(true)`, with an attempt timeout of 1 s. Each row has the worst of
//! its cells. An outage begins after some healthy calls.
//!
//! - **A restart** takes 1, 5 or 25 s, and refuses POSTs or answers GETs with 503. Calls have
//!   `wait_for_ready(30 s)`.
//! - **The server with 25% to spare** works through a queue in order, and takes at least 25 requests a
//!   second. It cannot also serve the whole backlog of a 25 s restart within 30 s, so most of that is
//!   rejected.
//! - **The bad route** has 10%, 50% or 90% of the calls, and answers 503 or hangs on every endpoint.
//! - **The bad endpoint** answers 500 or INTERNAL, or has an expired certificate.
//! - **The slow endpoint** takes 20 times as long. **The new one** takes 1.5 s for its first 10 s. Its
//!   timeouts are a share of the next 1,200 calls or 20 s, whichever is longer, and of 20 minutes at most.

pub mod world;

use std::fmt;
use std::time::Duration;

use http::Method;
use tower_safe_retry::Policy;

use self::world::{
    Answer, Arrival, Ended, LATENCY, Route, Run, World, endpoints, percent, quantile,
};

pub const RATES: [f64; 5] = [0.2, 2.0, 20.0, 200.0, 2_000.0];
const HEALTHY: Answer = Answer::Ok(LATENCY);

/// One figure of a row, in the worst of its cells.
pub struct Worst {
    pub name: &'static str,
    target: Target,
    value: Option<(f64, String)>,
}

#[derive(Clone, Copy)]
enum Target {
    AtLeast(f64),
    AtMost(f64),
}

/// A rate of calls and a number of endpoints.
#[derive(Clone, Copy)]
struct Cell {
    rate: f64,
    endpoints: usize,
    seed: u64,
}

/// The rates and the first seed with which each row is run.
#[derive(Clone, Copy)]
pub struct Grid<'a> {
    pub rates: &'a [f64],
    pub seed: u64,
}

impl Grid<'_> {
    /// A restart with `wait_for_ready`.
    pub fn restart(self) -> Vec<Worst> {
        let mut success = Worst::new(
            "calls made during a restart that succeed, %",
            Target::AtLeast(99.9),
        );
        let mut last = Worst::new("the last of them ends after it, s", Target::AtMost(6.0));
        let mut load = Worst::new(
            "requests in a second of it, after the first",
            Target::AtMost(10.0),
        );
        for (cell, (method, fault), length) in self.restarts() {
            let (label, outage) = (
                format!("{cell}, {method}, {length} s"),
                cell.warm_up()..cell.warm_up() + length,
            );
            let (world, down) = (cell.waiting(method, outage.end + 2.0), outage.clone());
            let run = world.run(move |request| {
                if down.contains(&request.at) {
                    fault
                } else {
                    HEALTHY
                }
            });
            let calls = run.calls(0, outage.clone());
            success.add(percent(&calls, |call| call.is_ok), &label);
            for call in calls {
                last.add(call.started + call.took - outage.end, &label);
            }
            let times = run.requests.iter().map(|request| request.at);
            let times: Vec<_> = times
                .filter(|at| (outage.start + 1.0..outage.end).contains(at))
                .collect();
            for (index, at) in times.iter().enumerate() {
                load.add(
                    (times.partition_point(|other| *other < at + 1.0) - index) as f64,
                    &label,
                );
            }
        }
        vec![success, last, load]
    }

    /// The backlog of that restart meets a server that has 25% to spare.
    ///
    /// It works through a queue in order, abandoned requests too. It takes at least 25 a second,
    /// since a slower one would miss the attempt timeout even without a restart.
    pub fn backlog(self) -> Vec<Worst> {
        let mut clean = Worst::new(
            "with 25% to spare, later calls that need no retry, %",
            Target::AtLeast(99.0),
        );
        for (cell, (method, fault), length) in self.restarts() {
            let (label, outage) = (
                format!("{cell}, {method}, {length} s"),
                cell.warm_up()..cell.warm_up() + length,
            );
            let (service_time, down, mut queue_end) =
                (0.8 / cell.rate.max(20.0), outage.clone(), f64::MIN);
            let run = cell.waiting(method, outage.end + 35.0).run(move |request| {
                if down.contains(&request.at) {
                    return fault;
                }
                let taken = queue_end.max(request.at);
                queue_end = taken + service_time;
                Answer::Ok(LATENCY + Duration::from_secs_f64(taken - request.at))
            });
            let later = run.calls(0, outage.end + 1.0..f64::MAX);
            clean.add(
                percent(&later, |call| call.is_ok && call.attempts == 1),
                &label,
            );
        }
        vec![clean]
    }

    /// One route fails on every endpoint, beside one of POSTs without a key.
    pub fn bad_route(self) -> Vec<Worst> {
        let mut success = Worst::new(
            "beside a bad route, calls that succeed, %",
            Target::AtLeast(99.5),
        );
        let mut p99 = Worst::new("their p99, ms", Target::AtMost(100.0));
        for cell in self.cells(&[1, 3]) {
            for share in [0.1, 0.5, 0.9] {
                for (method, fault) in [
                    (Method::GET, Answer::Status(503)),
                    (Method::POST, Answer::Status(503)),
                    (Method::GET, Answer::Hang),
                ] {
                    let label = format!("{cell}, {method} {fault:?}, {share} of the calls");
                    let routes = vec![
                        Route::new(Method::POST, "/orders", 1.0 - share),
                        Route::new(method, "/search", share),
                    ];
                    let calls =
                        cell.faulty(routes, move |request| (request.route == 1).then_some(fault));
                    let calls = calls.calls(0, cell.warm_up()..f64::MAX);
                    success.add(percent(&calls, |call| call.is_ok), &label);
                    p99.add(quantile(&calls, 0.99), &label);
                }
            }
        }
        vec![success, p99]
    }

    /// One caller's deadline is too short for any answer.
    pub fn short_deadline(self) -> Vec<Worst> {
        let mut success = Worst::new(
            "beside a short deadline, calls that succeed, %",
            Target::AtLeast(100.0),
        );
        for cell in self.cells(&[1, 3]) {
            for (share, path) in [(0.5, "/orders"), (0.98, "/orders"), (0.98, "/search")] {
                let hurried = Route {
                    deadline: Some(LATENCY / 2),
                    ..Route::new(Method::POST, path, share)
                };
                let run = cell.faulty(
                    vec![Route::new(Method::POST, "/orders", 1.0 - share), hurried],
                    |_| None,
                );
                let label = format!("{cell}, {path}, {share} of the calls");
                success.add(
                    percent(&run.calls(0, 0.0..f64::MAX), |call| call.is_ok),
                    &label,
                );
            }
        }
        vec![success]
    }

    /// One of three endpoints fails every POST without a key.
    pub fn bad_endpoint(self) -> Vec<Worst> {
        let mut rows = [
            Worst::new(
                "with a bad endpoint, POSTs that succeed below 20 a second, %",
                Target::AtLeast(90.0),
            ),
            Worst::new("from 20 a second, %", Target::AtLeast(99.0)),
        ];
        for cell in self.cells(&[3]) {
            for fault in [
                Answer::Status(500),
                Answer::Internal,
                Answer::ExpiredCertificate,
            ] {
                let route = Route {
                    is_grpc: fault == Answer::Internal,
                    ..Route::new(Method::POST, "/orders", 1.0)
                };
                let run = cell.faulty(vec![route], move |request| {
                    (request.endpoint == 0).then_some(fault)
                });
                let success = percent(&run.calls(0, cell.warm_up()..f64::MAX), |call| call.is_ok);
                rows[usize::from(cell.rate >= 20.0)].add(success, &format!("{cell}, {fault:?}"));
            }
        }
        rows.into()
    }

    /// One of three endpoints is slow for a while.
    pub fn slow_endpoint(self) -> Vec<Worst> {
        let mut tail = Worst::new(
            "with a slow endpoint, p99 (p95 below 20 a second), ms",
            Target::AtMost(20.0),
        );
        let mut share = Worst::new(
            "a minute after it recovers, its share of a fair one, %",
            Target::AtLeast(60.0),
        );
        let mut late = Worst::new(
            "with a new endpoint that is slow at first, calls that time out, %",
            Target::AtMost(1.0),
        );
        let mut peer = Worst::new(
            "that p99 less that of tower's peak-EWMA balancer, ms",
            Target::AtMost(0.0),
        );
        let gets = || vec![Route::new(Method::GET, "/orders", 1.0)];
        for cell in self.cells(&[3]) {
            let (label, slow) = (
                cell.to_string(),
                cell.warm_up()..cell.warm_up() + cell.length(),
            );
            let (during, recovered) = (slow.clone(), slow.end + 60.0);
            let script = move |request: Arrival| {
                let is_slow = request.endpoint == 0 && during.contains(&request.at);
                Answer::Ok(LATENCY * if is_slow { 20 } else { 1 })
            };
            let world = || cell.world(gets(), recovered + cell.length() / 2.0);
            let (run, towers) = (
                world().run(script.clone()),
                world().run_towers_balancer(script),
            );
            let [ours, towers] =
                [&run, &towers].map(|run| quantile(&run.calls(0, slow.clone()), 0.99));
            peer.add(ours - towers, &label);
            tail.add(
                quantile(
                    &run.calls(0, slow),
                    if cell.rate < 20.0 { 0.95 } else { 0.99 },
                ),
                &label,
            );
            let after = || {
                run.requests
                    .iter()
                    .filter(|request| request.at >= recovered)
            };
            let own = after().filter(|request| request.endpoint == 0).count();
            share.add(300.0 * own as f64 / after().count() as f64, &label);

            // The list changes at the first request after the warm-up.
            let (set, mut added) = (endpoints(2).unwrap(), None);
            let mut world = cell.world(gets(), cell.warm_up() + cell.length());
            world.policy = world.policy.endpoints(set.clone());
            let run = world.run(move |request| {
                if added.is_none() && request.at >= cell.warm_up() {
                    added = Some(request.at);
                    set.replace(["http://e0", "http://e1", "http://e2"])
                        .unwrap();
                }
                let is_slow = request.endpoint == 2 && added > Some(request.at - 10.0);
                Answer::Ok(LATENCY * if is_slow { 150 } else { 1 })
            });
            let calls = run.calls(0, cell.warm_up()..f64::MAX);
            late.add(
                100.0 - percent(&calls, |call: &Ended| call.attempts == 1),
                &label,
            );
        }
        vec![tail, peer, share, late]
    }

    /// Each cell with each restart. A low rate has few calls in one, so it is run more often.
    fn restarts(self) -> impl Iterator<Item = (Cell, (Method, Answer), f64)> {
        let repeats = |cell: Cell| {
            (0..(20.0 / cell.rate).clamp(1.0, 20.0) as u64).map(move |run| Cell {
                seed: cell.seed + 1_000 * run,
                ..cell
            })
        };
        let faults = [
            (Method::POST, Answer::Refuse),
            (Method::GET, Answer::Status(503)),
        ];
        self.cells(&[1, 3]).flat_map(repeats).flat_map(move |cell| {
            let with = move |fault: (Method, Answer)| {
                [1.0, 5.0, 25.0].map(|length| (cell, fault.clone(), length))
            };
            faults.clone().into_iter().flat_map(with)
        })
    }

    fn cells(self, counts: &'static [usize]) -> impl Iterator<Item = Cell> {
        let seed = self.seed;
        (self.rates.iter()).flat_map(move |&rate| {
            counts.iter().map(move |&endpoints| Cell {
                rate,
                endpoints,
                seed,
            })
        })
    }
}

impl Cell {
    /// The healthy seconds before a fault.
    fn warm_up(self) -> f64 {
        (50.0 / self.rate).max(2.0)
    }

    /// How long a lasting fault is measured.
    fn length(self) -> f64 {
        (1_200.0 / self.rate).clamp(20.0, 1_200.0)
    }

    fn world(self, routes: Vec<Route>, seconds: f64) -> World {
        let policy = Policy::mesh()
            .retry_unsent(true)
            .attempt_timeout(Duration::from_secs(1));
        World {
            policy: policy.endpoints(endpoints(self.endpoints)),
            routes,
            rate: self.rate,
            seconds,
            seed: self.seed,
        }
    }

    fn waiting(self, method: Method, seconds: f64) -> World {
        let mut world = self.world(vec![Route::new(method, "/orders", 1.0)], seconds);
        world.policy = world.policy.wait_for_ready(Duration::from_secs(30));
        world
    }

    /// Runs a `fault` that lasts from the end of the warm-up.
    fn faulty(
        self,
        routes: Vec<Route>,
        fault: impl Fn(Arrival) -> Option<Answer> + Send + 'static,
    ) -> Run {
        let answer =
            move |request: Arrival| fault(request).filter(|_| request.at >= self.warm_up());
        let world = self.world(routes, self.warm_up() + self.length());
        world.run(move |request| answer(request).unwrap_or(HEALTHY))
    }
}

impl fmt::Display for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let servers = if self.endpoints == 1 {
            "one origin"
        } else {
            "endpoints"
        };
        write!(f, "{}/s, {servers}", self.rate)
    }
}

impl Worst {
    fn new(name: &'static str, target: Target) -> Self {
        Self {
            name,
            target,
            value: None,
        }
    }

    fn add(&mut self, value: f64, cell: &str) {
        let is_worse = self
            .value
            .as_ref()
            .is_none_or(|(worst, _)| match self.target {
                Target::AtLeast(_) => value < *worst,
                Target::AtMost(_) => value > *worst,
            });
        if is_worse {
            self.value = Some((value, cell.to_owned()));
        }
    }

    pub fn holds(&self) -> bool {
        self.value
            .as_ref()
            .is_some_and(|(worst, _)| match self.target {
                Target::AtLeast(least) => *worst >= least,
                Target::AtMost(most) => *worst <= most,
            })
    }
}

/// A row of a Markdown table.
impl fmt::Display for Worst {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (worst, cell) = self.value.clone().unwrap_or_default();
        let target = match self.target {
            Target::AtLeast(least) => format!("at least {least}"),
            Target::AtMost(most) => format!("at most {most}"),
        };
        let remark = if self.holds() { "" } else { ", missed" };
        write!(
            f,
            "| {} | {target} | {worst:.2}{remark} | {cell} |",
            self.name
        )
    }
}

//! Members that send a batch each, through one quota.

use std::convert::Infallible;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::{Request, StatusCode};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tower::{ServiceExt, service_fn};
use tower_safe_retry::{Overrides, Pacing, Policy, Priority, SafeRetry};

use super::store::{Fault, Store};
use crate::pacing::server::{Quota, Says, Server};

/// When a fault begins, in seconds.
pub const FAULT_AT: f64 = 20.3;
/// The cost of a usual call, where calls have costs.
const UNITS: f64 = 100.0;

#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub members: usize,
    /// Without it, each member paces alone.
    pub has_fleet: bool,
    pub calls: usize,
    /// The first member has all but a twentieth of the calls. The others get theirs one by one.
    pub is_uneven: bool,
    /// For each member. With none, all its calls come at once.
    pub workers: Option<usize>,
    pub quota: Quota,
    pub says: Says,
    /// Whether the members are told the quota.
    pub is_stated: bool,
    /// Whether calls cost from a fifth to three times the usual, and say so.
    pub has_costs: bool,
    pub trouble: Option<Trouble>,
    /// This member also makes a call of high priority every 3 s. It may be one without a batch.
    pub interactive: Option<usize>,
    pub seed: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trouble {
    /// For so many seconds.
    Store(Fault, f64),
    /// The last member stops at once.
    MemberKilled,
}

/// Times are in seconds.
#[derive(Clone, Copy)]
pub struct Sent {
    pub member: usize,
    pub at: f64,
    pub arrived: f64,
    pub cost: f64,
    pub is_accepted: bool,
    /// Whether its member had had an answer before.
    pub is_later: bool,
}

#[derive(Default)]
pub struct Run {
    pub requests: Vec<Sent>,
    pub failures: usize,
    /// When each member's batch was done.
    pub ends: Vec<f64>,
    /// From when each interactive call was made until it was sent.
    pub interactive_waits: Vec<Range<f64>>,
    /// The member and the time of each command to the store.
    pub commands: Vec<(usize, f64)>,
}

impl Load {
    /// Even work under a stated limit of 50 a second.
    pub fn new(members: usize, seed: u64) -> Self {
        Self {
            members,
            has_fleet: true,
            calls: 5_120,
            is_uneven: false,
            workers: None,
            quota: Quota::Bucket(50.0, 50.0),
            says: Says::Nothing,
            is_stated: true,
            has_costs: false,
            trouble: None,
            interactive: None,
            seed,
        }
    }

    /// The calls in a period that the quota allows for good, and the seconds of that.
    pub fn limit(&self) -> (f64, f64) {
        match self.quota {
            Quota::Bucket(rate, _) => (rate, 1.0),
            Quota::Window(calls, span) => (calls, span),
            other => unreachable!("{other:?} has no limit to state"),
        }
    }

    pub fn rate(&self) -> f64 {
        self.limit().0 / self.limit().1
    }

    pub fn run(self) -> Run {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_time().start_paused(true).build().unwrap();
        runtime.block_on(self.play())
    }

    fn policy(&self, store: &Arc<Store>, member: usize) -> Policy {
        let (most, period) = (self.limit().0, Duration::from_secs_f64(self.limit().1));
        let pacing = match (self.is_stated, self.has_costs) {
            (true, true) => Pacing::new().cost_at_most((most * UNITS) as u32, period),
            (true, false) => Pacing::new().at_most(most as u32, period),
            (false, _) => Pacing::new(),
        };
        let delay = Duration::from_millis(1 + member as u64 % 3);
        let policy = Policy::new().not_applied_statuses([StatusCode::TOO_MANY_REQUESTS]);
        policy
            .seed(self.seed + member as u64)
            .pacing(match self.has_fleet {
                true => store.join(pacing, member, delay),
                false => pacing,
            })
    }

    /// The seconds at which each call of a `member` comes, and its cost.
    fn jobs(&self, member: usize, dice: &mut SmallRng) -> Vec<(f64, f64)> {
        let (few, seconds) = (self.calls / 20, self.calls as f64 / self.rate());
        let (count, times): (usize, Option<Range<f64>>) = match (self.is_uneven, member) {
            (false, _) => (self.calls / self.members, None),
            (true, 0) => (self.calls - few, None),
            (true, _) => (few.div_ceil(self.members - 1), Some(0.0..seconds * 0.9)),
        };
        let job = |_| {
            let cost = [0.2, 0.2, 0.6, 3.0][dice.random_range(0..4)];
            let at = times.clone().map_or(0.0, |it| dice.random_range(it));
            (at, if self.has_costs { cost } else { 1.0 })
        };
        let mut jobs: Vec<_> = (0..count).map(job).collect();
        jobs.sort_by(|a, b| b.0.total_cmp(&a.0));
        jobs
    }

    async fn play(self) -> Run {
        let (start, mut dice) = (Instant::now(), SmallRng::seed_from_u64(self.seed));
        let now = move || start.elapsed().as_secs_f64();
        let store = Store::new(match self.trouble {
            Some(Trouble::Store(fault, length)) => Some((fault, FAULT_AT..FAULT_AT + length)),
            _ => None,
        });
        let server = Server::new(self.quota, self.says, self.seed + 1);
        let state = Arc::new(Mutex::new((server, Run::default())));
        let caller = |member: usize| {
            let (state, has_answer) = (state.clone(), Arc::new(Mutex::new(false)));
            let service = service_fn(move |request: Request<()>| {
                let (state, has_answer) = (state.clone(), has_answer.clone());
                let (at, is_later) = (now(), *has_answer.lock().unwrap());
                async move {
                    let draw = |range| seconds(state.lock().unwrap().0.dice.random_range(range));
                    sleep(draw(0.005..0.025)).await;
                    let response = {
                        let (server, run) = &mut *state.lock().unwrap();
                        let (cost, arrived) = (*request.extensions().get().unwrap(), now());
                        let mut response = server.answer(cost, arrived);
                        let is_accepted = response.status().is_success();
                        run.requests.push(Sent {
                            member,
                            at,
                            arrived,
                            cost,
                            is_accepted,
                            is_later,
                        });
                        response.extensions_mut().insert(at);
                        response
                    };
                    let is_accepted = response.status().is_success();
                    sleep(draw(if is_accepted { 0.1..0.3 } else { 0.005..0.025 })).await;
                    *has_answer.lock().unwrap() = true;
                    Ok::<_, Infallible>(response)
                }
            });
            let client = SafeRetry::new(service, self.policy(&store, member));
            // Gives the time at which a call that has succeeded was sent.
            move |cost: f64, priority| {
                let mut overrides = Overrides::new().priority(priority);
                if self.has_costs {
                    overrides = overrides.cost((cost * UNITS) as u32);
                }
                let request = Request::post("http://api/jobs")
                    .extension(cost)
                    .extension(overrides);
                let call = client.clone().oneshot(request.body(()).unwrap());
                async {
                    let response = call.await.ok().filter(|it| it.status().is_success())?;
                    response.extensions().get::<f64>().copied()
                }
            }
        };
        let callers: Vec<_> = (0..=self.members).map(caller).collect();

        let (mut batches, mut chat) = (JoinSet::new(), JoinSet::new());
        for (member, call) in callers[..self.members].iter().enumerate() {
            let jobs = self.jobs(member, &mut dice);
            let (count, jobs) = (
                self.workers.unwrap_or(jobs.len()),
                Arc::new(Mutex::new(jobs)),
            );
            let worker = |_| {
                let (call, jobs, state) = (call.clone(), jobs.clone(), state.clone());
                async move {
                    let next = || jobs.lock().unwrap().pop();
                    while let Some((at, cost)) = next() {
                        sleep(seconds((at - now()).max(0.0))).await;
                        let has_failed = call(cost, Priority::Normal).await.is_none();
                        state.lock().unwrap().1.failures += usize::from(has_failed);
                    }
                }
            };
            let workers: JoinSet<_> = (0..count).map(worker).collect();
            let is_killed =
                self.trouble == Some(Trouble::MemberKilled) && member == self.members - 1;
            batches.spawn(async move {
                let _ = timeout(
                    seconds(if is_killed { FAULT_AT } else { 1e6 }),
                    workers.join_all(),
                )
                .await;
                (member, now())
            });
        }
        if let Some(call) = self.interactive.map(|member| callers[member].clone()) {
            let state = state.clone();
            chat.spawn(async move {
                loop {
                    sleep(seconds(3.01)).await;
                    let (made, sent) = (now(), call(1.0, Priority::High).await);
                    let wait = made..sent.unwrap_or(f64::INFINITY);
                    state.lock().unwrap().1.interactive_waits.push(wait);
                }
            });
        }
        let mut ends = batches.join_all().await;
        ends.sort_by_key(|(member, _)| *member);
        chat.shutdown().await;
        // The members live on without calls.
        sleep(seconds(60.0)).await;

        let run = std::mem::take(&mut state.lock().unwrap().1);
        let commands = store.commands().into_iter();
        Run {
            ends: ends.into_iter().map(|(_, end)| end).collect(),
            commands: commands
                .map(|(member, at)| (member, at.as_secs_f64()))
                .collect(),
            ..run
        }
    }
}

fn seconds(count: f64) -> Duration {
    Duration::from_secs_f64(count)
}

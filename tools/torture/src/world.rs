//! The world of one seed, from its first call to its audit.

use std::collections::HashSet;
use std::future::ready;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tower_safe_retry::{BearerLayer, Endpoints, EventKind, Policy, SafeRetryLayer, Shutdown};

use crate::ledger::{Breach, HOSTS, Ledger, Totals};
use crate::server::Fault;
use crate::settings::{Features, LISTS, Schedule, millis, pick};
use crate::stack::Sabotage;
use crate::{Options, caller, recovery, stack, tokens};

const CALLS: usize = 400;

pub struct World {
    pub features: Features,
    pub fault_rate: f64,
    pub sabotage: Option<Sabotage>,
    pub shutdown: Shutdown,
    pub bearer: BearerLayer,
    ledger: Mutex<Ledger>,
    dice: Mutex<SmallRng>,
    state: Mutex<State>,
}

struct State {
    schedule: Schedule,
    /// The hosts that answer every request in one way.
    outages: [Option<Fault>; 4],
    is_shut_down: bool,
    /// The calls that observers have seen, and not yet seen to end.
    open_calls: HashSet<u64>,
}

pub fn run(seed: u64, options: &Options) -> Totals {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build();
    runtime.unwrap().block_on(async {
        let world =
            Arc::new_cyclic(|world| World::draw(seed, options, tokens::layer(world.clone())));
        if options.trace {
            println!("{:?}\n{:?}", world.features, world.schedule());
        }
        play(&world).await;
        // Stragglers end, and then nothing but this function should hold the world.
        sleep(Duration::from_secs(10)).await;
        let mut ledger = world.ledger();
        ledger.open_events.1 = world.state().open_calls.len() as i64;
        ledger.check(0, Arc::strong_count(&world) == 1, Breach::LeftOver);
        ledger.audit()
    })
}

async fn play(world: &Arc<World>) {
    let mut dice = SmallRng::seed_from_u64(world.dice().random());
    let mut endpoints = world.features.endpoints(&mut dice);
    let layer = SafeRetryLayer::new(world.policy(endpoints.clone()));
    let (stack, mut calls) = (stack::build(world, &layer), JoinSet::new());
    let (gap, reload_rate) = (
        millis(&mut dice, &[1, 1, 5, 5, 40, 300, 3_000, 75_000]),
        pick(&mut dice, &[0.0, 0.0, 0.01, 0.1]),
    );
    let shutdown_at = dice
        .random_bool(0.15)
        .then(|| dice.random_range(CALLS * 3 / 4..CALLS));

    for number in 0..CALLS {
        if dice.random_bool(0.02) {
            let fault = pick(
                &mut dice,
                &[
                    Fault::Refused,
                    Fault::Down,
                    Fault::HangsBefore,
                    Fault::LostAfter,
                ],
            );
            let hosts = pick(&mut dice, &[(0, 1), (1, 2), (0, 3), (0, 4)]);
            world.set_outage(hosts.0..hosts.1, Some(fault));
        } else if dice.random_bool(0.05) {
            world.set_outage(0..HOSTS.len(), None);
        }
        if dice.random_bool(reload_rate) {
            world.state().schedule = Schedule::draw(&mut dice);
            world.ledger().step(usize::MAX, "reload");
            endpoints = world.features.endpoints(&mut dice);
            layer.reload(world.policy(endpoints.clone()));
        }
        if let Some(endpoints) = endpoints.as_ref().filter(|_| dice.random_bool(0.01)) {
            world.ledger().step(usize::MAX, "new list");
            endpoints.replace(pick(&mut dice, &LISTS)).unwrap();
        }
        if shutdown_at == Some(number) {
            world.ledger().step(usize::MAX, "shutdown");
            world.state().is_shut_down = true;
            world.shutdown.begin();
        }
        calls.spawn(caller::call(
            world.clone(),
            stack.clone(),
            SmallRng::seed_from_u64(dice.random()),
        ));
        if dice.random_bool(0.4) {
            sleep(2 * gap).await;
        }
    }
    let unread = calls.join_all().await;
    recovery::check_idle(world, &layer, unread).await;
    if shutdown_at.is_none() && world.sabotage.is_none() {
        if let Some(endpoints) = endpoints {
            endpoints.replace(LISTS[0]).unwrap();
        }
        world.set_outage(0..HOSTS.len(), None);
        recovery::check(world, &layer).await;
    }
}

impl World {
    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap()
    }

    pub fn dice(&self) -> MutexGuard<'_, SmallRng> {
        self.dice.lock().unwrap()
    }

    pub fn schedule(&self) -> Schedule {
        self.state().schedule
    }

    pub fn outage(&self, host: usize) -> Option<Fault> {
        self.state().outages[host]
    }

    pub fn set_outage(&self, hosts: Range<usize>, fault: Option<Fault>) {
        self.state().outages[hosts].fill(fault);
    }

    pub fn is_shut_down(&self) -> bool {
        self.state().is_shut_down
    }

    pub fn spoil(&self, policy: Policy) -> Policy {
        self.sabotage
            .into_iter()
            .fold(policy, |policy, sabotage| sabotage.spoil(policy))
    }

    fn draw(seed: u64, options: &Options, bearer: BearerLayer) -> Self {
        let mut dice = SmallRng::seed_from_u64(seed);
        let state = State {
            schedule: Schedule::draw(&mut dice),
            outages: [None; 4],
            is_shut_down: false,
            open_calls: HashSet::new(),
        };
        Self {
            features: Features::draw(&mut dice),
            fault_rate: pick(&mut dice, &[0.02, 0.15, 0.5]),
            sabotage: options.sabotage,
            shutdown: Shutdown::new(),
            bearer,
            ledger: Mutex::new(Ledger::new(seed, options.trace)),
            dice: Mutex::new(dice),
            state: Mutex::new(state),
        }
    }

    /// Half of the policies have an observer, since a call without one takes a shorter path.
    fn policy(self: &Arc<Self>, endpoints: Option<Endpoints>) -> Policy {
        let policy = self
            .features
            .policy(self.schedule(), endpoints)
            .shutdown(self.shutdown.clone());
        let (mut policy, world) = (self.spoil(policy), self.clone());
        if self.features.has_health_check {
            let world = self.clone();
            policy = policy.health_check(move |origin| {
                let host = HOSTS.iter().position(|host| origin.host() == Some(host));
                world.ledger().count("health checks");
                ready(world.outage(host.unwrap()).is_none())
            });
        }
        if self.dice().random() {
            return policy;
        }
        policy.observer(move |event| {
            let (attempts, calls) = (
                &mut world.ledger().open_events.0,
                &mut world.state().open_calls,
            );
            calls.insert(event.call_id());
            match event.kind() {
                EventKind::AttemptStarted(_) => *attempts += 1,
                EventKind::AttemptEnded(_) => *attempts -= 1,
                EventKind::Finished(_) | EventKind::Dropped => _ = calls.remove(&event.call_id()),
                _ => {}
            }
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

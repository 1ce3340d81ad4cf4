//! One run of a world, on paused time.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;

use http_body_util::BodyExt;
use tokio::task::JoinSet;
use tokio::time::{sleep, sleep_until, timeout};
use tower::ServiceExt;
use tower_safe_retry::{Deadline, Outcome, Overrides, Priority, Report};

use crate::client::{Answer, Client, ORIGIN, members, request};
use crate::server::{Log, Purpose, Server, seconds};
use crate::world::{Answers, Feature, World};

/// How long the client is watched after its last call.
pub const AFTERWARDS: f64 = 600.0;
/// No call may take this long.
const FOREVER: f64 = 1e6;

pub struct Run {
    /// In the order in which they were made.
    pub calls: Vec<Ended>,
    pub log: Log,
    /// The owner of each call's quota.
    pub owners: Vec<u32>,
}

pub struct Ended {
    pub is_success: bool,
    pub outcome: Option<Outcome>,
    pub at: f64,
    /// How often it was polled. Unlike its time, that is the same in each run.
    pub polls: u32,
}

impl Run {
    pub fn of(world: &World, off: Option<Feature>) -> Self {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.enable_time().start_paused(true).build().unwrap();
        runtime.block_on(async {
            let server = Server::new(world.clone());
            let (members, mut running) = (members(&server, off), JoinSet::new());
            for number in 0..world.calls.count {
                if world.start_of(number) > server.now() {
                    sleep_until(server.start + seconds(world.start_of(number))).await;
                }
                let clients = &members[world.choice("member", number, world.members()) as usize];
                let client = clients[server.account_of(number) as usize].clone();
                running.spawn(call(server.clone(), client, number));
            }
            let mut calls = timeout(seconds(FOREVER), running.join_all())
                .await
                .expect("a call hangs");
            calls.sort_by_key(|(number, ..)| *number);
            sleep(seconds(AFTERWARDS)).await;
            Self {
                calls: calls.into_iter().map(|(_, ended, _)| ended).collect(),
                log: std::mem::take(&mut server.log.lock().unwrap()),
                owners: (0..world.calls.count)
                    .map(|call| server.owner_of(call))
                    .collect(),
            }
        })
    }

    /// For each second in which anything happens: the requests, those accepted, and the calls that end.
    pub fn print_timeline(&self) {
        let ended = self
            .calls
            .iter()
            .map(|it| (it.at, it.outcome.map_or("other", Outcome::as_str)));
        let sent = self.log.requests.iter().map(|at| (*at, "requests"));
        let accepted = self.log.accepted.iter().map(|at| (*at, "accepted"));
        let mut seconds = BTreeMap::<u64, BTreeMap<_, u32>>::new();
        for (at, what) in ended.chain(sent).chain(accepted) {
            *seconds
                .entry(at as u64)
                .or_default()
                .entry(what)
                .or_default() += 1;
        }
        seconds
            .iter()
            .for_each(|(second, counts)| println!("{second}: {counts:?}"));
    }

    pub fn print_requests(&self) {
        for (at, purpose, host, action) in &self.log.actions {
            println!("{at:.3} {purpose:?} {host} {action:.3?}");
        }
    }

    /// The seed, the calls with no fault of their own, those of them that fail, their mean time, and all requests.
    pub fn print_losses(&self, world: &World) {
        let good = || (0..).zip(&self.calls).filter(|it| !world.is_bad(it.0));
        let (count, lost) = (good().count(), good().filter(|it| !it.1.is_success).count());
        let time: f64 = good().map(|(call, it)| it.at - world.start_of(call)).sum();
        let (mean, requests) = (time / count as f64, self.log.requests.len());
        println!("{} {count} {lost} {mean:.3} {requests}", world.seed);
    }

    /// When each account had its first token.
    pub fn first_token(&self) -> f64 {
        self.log.first_tokens.iter().copied().fold(0.0, f64::max)
    }

    /// When the last call ended.
    pub fn end(&self) -> f64 {
        self.calls.iter().map(|it| it.at).fold(0.0, f64::max)
    }
}

/// Returns its number, how it has ended, and any answer that is kept unread.
async fn call(server: Arc<Server>, client: Client, number: u32) -> (u32, Ended, Option<Answer>) {
    let world = &server.world;
    let method = if world.is_among("write", number, world.calls.writes) {
        "POST"
    } else {
        "GET"
    };
    let uri = format!("{ORIGIN}{}", server.path_of(number));
    let mut request = request(method, &uri, Purpose::Call(number));
    let mut deadline = world.deadline_of(number);
    let dropped_after = deadline.take_if(|_| world.calls.are_dropped);
    if let Some(deadline) = deadline {
        request
            .extensions_mut()
            .insert(Deadline::after(seconds(deadline)));
    }
    let mut overrides = Overrides::new();
    if world.calls.has_priorities {
        let priorities = [Priority::High, Priority::Normal, Priority::Low];
        overrides = overrides.priority(priorities[world.choice("priority", number, 3) as usize]);
    }
    if world.calls.gives_costs {
        overrides = overrides.cost(server.cost_of(number));
    }
    request.extensions_mut().insert(overrides);
    let (mut sending, mut polls) = (pin!(client.oneshot(request)), 0);
    let counted = poll_fn(|cx| {
        polls += 1;
        sending.as_mut().poll(cx)
    });
    let result = timeout(seconds(dropped_after.unwrap_or(FOREVER * 2.0)), counted).await;
    let result = result.unwrap_or_else(|elapsed| Err(elapsed.into()));
    let ended = Ended {
        is_success: result.as_ref().is_ok_and(|it| it.status() == 200),
        outcome: Report::of(&result).map(Report::outcome),
        at: server.now(),
        polls,
    };
    let kept = match (result, world.calls.answers) {
        (Ok(answer), Some(Answers::Kept)) => Some(answer),
        (Ok(answer), Some(Answers::Read)) => answer.collect().await.ok().and(None),
        _ => None,
    };
    (number, ended, kept)
}

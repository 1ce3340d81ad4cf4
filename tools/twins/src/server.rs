//! The server of a world. Its answer depends on the call and on the time, not on the order of draws.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{future, io};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::Full;
use tokio::time::{Instant, sleep};
use tower::{BoxError, ServiceExt};
use tower_safe_retry::test_util::{Mock, Step};

use crate::world::{Fault, Mark, Owner, Quota, Stated, World};

/// How long a refusal takes.
const QUICKLY: f64 = 0.004;
const LOOKUP: f64 = 0.01;
/// So many refusals in a row close pacing's gate, and use up the tests of their `Retry-After`.
const HOLDS_ALL: u32 = 8 + 3;
pub const CHANNELS: u32 = 4;

pub type Answer = Response<Full<Bytes>>;

pub const MAX_COST: u32 = 5;

/// What a request is for. It travels as an extension, so that the server need not parse anything.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    Call(u32),
    Lookup(u32),
    Login,
    Check,
}

pub struct Server {
    pub world: World,
    pub start: Instant,
    pub log: Mutex<Log>,
}

#[derive(Default)]
pub struct Log {
    /// Each request's time, purpose and host, and what has become of it.
    pub actions: Vec<(f64, Purpose, String, Action)>,
    /// When each request of a call has reached the server.
    pub requests: Vec<f64>,
    /// When each has got past its limits.
    pub accepted: Vec<f64>,
    /// When each call first tried to reach it.
    pub first_sent: HashMap<u32, f64>,
    pub logins: Vec<f64>,
    pub first_tokens: Vec<f64>,
    pub lookups: Vec<f64>,
    pub checks: Vec<f64>,
    pub clients: u32,
    /// The waits that it has asked for after [`HOLDS_ALL`] refusals of bad calls, and how many those are by now.
    pub waits: Vec<Range<f64>>,
    bad_in_a_row: u32,
    /// The units that each owner has used, and since when.
    quotas: HashMap<(bool, u32), (f64, f64)>,
    /// The count that each was last told, and when.
    told: HashMap<(bool, u32), (f64, f64)>,
    /// When it has worked off its queue.
    idle_at: f64,
    /// When each of the requests ends that have a place.
    working: Vec<f64>,
}

/// What the server does with a request.
#[derive(Clone, Debug)]
pub enum Action {
    Answer(u16, f64, Vec<(&'static str, String)>),
    Fail(Fault),
    /// It does the work, and then loses the connection.
    Lose(f64),
}

pub fn seconds(count: f64) -> Duration {
    Duration::from_secs_f64(count)
}

impl Server {
    pub fn new(world: World) -> Arc<Self> {
        Arc::new(Self {
            world,
            start: Instant::now(),
            log: Mutex::default(),
        })
    }

    pub fn now(&self) -> f64 {
        self.start.elapsed().as_secs_f64()
    }

    /// `host` is `10.0.*` for a primary endpoint, `fallback`, `tokens`, or the only origin.
    pub async fn serve(
        self: Arc<Self>,
        host: String,
        request: Request<String>,
    ) -> Result<Answer, BoxError> {
        let action = self.act(&host, &request);
        let purpose = *request.extensions().get().unwrap();
        let entry = (self.now(), purpose, host, action.clone());
        self.log.lock().unwrap().actions.push(entry);
        let (status, delay, headers) = match action {
            Action::Answer(status, delay, headers) => (status, delay, headers),
            Action::Fail(Fault::Status(status)) => (status, QUICKLY, Vec::new()),
            Action::Fail(Fault::Refused) => {
                return Mock::new([Step::refused().after(seconds(0.001))])
                    .oneshot(request)
                    .await;
            }
            Action::Fail(_) => future::pending().await,
            Action::Lose(delay) => {
                sleep(seconds(delay)).await;
                return Err(io::Error::from(io::ErrorKind::ConnectionReset).into());
            }
        };
        sleep(seconds(delay)).await;
        let add = |response: http::response::Builder, (name, value)| response.header(name, value);
        let response = headers
            .into_iter()
            .fold(Response::builder().status(status), add);
        Ok(response.body(Full::from("done"))?)
    }

    fn act(&self, host: &str, request: &Request<String>) -> Action {
        let (world, now, log) = (&self.world, self.now(), &mut *self.log.lock().unwrap());
        let purpose = *request.extensions().get().unwrap();
        if let Purpose::Call(call) = purpose {
            log.first_sent.entry(call).or_insert(now);
        }
        let dice = |what| self.draw(what, purpose);
        let fault = self.fault_at(host, purpose, now);
        if let (Purpose::Call(_), true) = (purpose, fault != Some(Fault::Refused)) {
            log.requests.push(now);
        }
        let slowdown = match fault {
            Some(Fault::Slow) => 20.0,
            Some(fault) => return Action::Fail(fault),
            None => 1.0,
        };
        let call = match purpose {
            Purpose::Call(call) | Purpose::Lookup(call) => call,
            Purpose::Check => return Action::Answer(200, QUICKLY, Vec::new()),
            Purpose::Login => {
                return Action::Answer(200, world.logins.unwrap().latency, Vec::new());
            }
        };

        // A token is its account and the time at which it expires.
        let token = request
            .headers()
            .get("authorization")
            .map(|it| it.to_str().unwrap());
        if token.is_some_and(|it| it.rsplit('-').next().unwrap().parse::<f64>().unwrap() < now) {
            return Action::Fail(Fault::Status(401));
        }
        if let Some(bad) = world.bad_few.filter(|_| world.is_bad(call)) {
            log.bad_in_a_row += u32::from(bad.fault == Fault::Status(429));
            let for_all = bad.wait.filter(|_| log.bad_in_a_row >= HOLDS_ALL);
            (log.waits).extend(for_all.map(|wait| now..now + f64::from(wait)));
            let wait = bad.wait.map(|wait| ("retry-after", wait.to_string()));
            return match bad.fault {
                Fault::Status(status) => Action::Answer(status, QUICKLY, Vec::from_iter(wait)),
                fault => Action::Fail(fault),
            };
        }
        if world.noise.is_some_and(|share| dice("noise") < share) {
            return Action::Fail(Fault::Status(429));
        }
        let mut headers = Vec::new();
        if let Some(quota) = &world.quota {
            let is_of_tokens = quota.has_costs && world.calls.gives_costs;
            let owner = (host == "fallback", self.owner_of(call));
            if !log.charge(
                quota,
                owner,
                (self.cost_of(call).into(), is_of_tokens),
                now,
                &mut headers,
            ) {
                return Action::Answer(429, QUICKLY, headers);
            }
        }
        let mut delay = world.latency_of(call) * slowdown * world.spread(dice("latency"));
        if let Some(capacity) = world.capacity {
            if capacity.sheds && log.idle_at > now + 0.1 {
                return Action::Fail(Fault::Status(503));
            }
            log.idle_at = log.idle_at.max(now) + 1.0 / capacity.rate;
            delay += log.idle_at - now;
        }
        if let Some((places, status)) = world.places {
            log.working.retain(|end| *end > now);
            if log.working.len() >= places as usize {
                return Action::Fail(Fault::Status(status));
            }
            let is_lookup = purpose == Purpose::Lookup(call);
            log.working
                .push(now + if is_lookup { LOOKUP } else { delay });
        }
        log.accepted.push(now);
        log.bad_in_a_row = 0;
        match world.is_among("lost", call, world.lookups.map(|it| it.lost))
            && request.method() == "POST"
        {
            true => Action::Lose(delay),
            false if purpose == Purpose::Lookup(call) => Action::Answer(200, LOOKUP, headers),
            false => Action::Answer(200, delay, headers),
        }
    }

    /// A number from 0 up to 1 that decides `what` happens to a request with this `purpose`, sent now.
    pub fn draw(&self, what: &str, purpose: Purpose) -> f64 {
        let number = match purpose {
            Purpose::Call(call) => call,
            Purpose::Lookup(call) => call + 1_000_000,
            Purpose::Login | Purpose::Check => u32::MAX,
        };
        (self.world).draw_for(what, [number.into(), (self.now() * 1e3) as u64])
    }

    fn fault_at(&self, host: &str, purpose: Purpose, now: f64) -> Option<Fault> {
        let world = &self.world;
        match host {
            "fallback" => {
                let (from, to) = world.fallback_fault_times()?;
                return (world.replicas?.fallback_fault).filter(|_| (from..to).contains(&now));
            }
            "tokens" => return None,
            _ => {}
        }
        let is_down = world
            .outage_times()
            .is_some_and(|(from, to)| (from..to).contains(&now));
        let is_first_route =
            matches!(purpose, Purpose::Call(call) if self.world.route_of(call) == 0);
        let outage = world.outage.filter(|it| {
            is_down
                && (is_first_route || !it.is_of_route)
                && it
                    .share
                    .is_none_or(|share| self.draw("outage", purpose) < share)
        });
        outage.map(|it| it.fault).or_else(|| {
            let (count, (share, fault)) = (world.replicas?.count, world.replicas?.faulty?);
            let (high, low) = host.strip_prefix("10.0.")?.split_once('.')?;
            let index = high.parse::<u32>().ok()? * 256 + low.parse::<u32>().ok()?;
            // At least one has the fault, and at least one has not.
            (index < ((f64::from(count) * share).ceil() as u32).min(count - 1)).then_some(fault)
        })
    }

    pub fn account_of(&self, call: u32) -> u32 {
        self.world
            .choice("account", call, self.world.calls.accounts)
    }

    pub fn path_of(&self, call: u32) -> String {
        let world = &self.world;
        let route =
            ["orders", "users", "files", "search", "tags"][self.world.route_of(call) as usize];
        let is_apart = world.is_bad(call) && world.bad_few.is_some_and(|it| it.by == Mark::Route);
        match world.quota.map(|it| it.by) {
            _ if is_apart => format!("/reports/{call}"),
            Some(Owner::Channel) => format!("/channels/{}/messages", 1_000 + self.owner_of(call)),
            _ if world.is_slow(call) => format!("/{route}/{call}/export"),
            _ => format!("/{route}/{call}"),
        }
    }

    pub fn owner_of(&self, call: u32) -> u32 {
        match self.world.quota.map(|it| it.by) {
            Some(Owner::Account) => self.account_of(call),
            Some(Owner::Route) => self.world.route_of(call),
            Some(Owner::Channel) => self.world.choice("channel", call, CHANNELS),
            _ => 0,
        }
    }

    pub fn cost_of(&self, call: u32) -> u32 {
        let most = if self.world.quota.is_some_and(|it| it.has_costs) {
            MAX_COST
        } else {
            1
        };
        1 + self.world.choice("cost", call, most)
    }
}

impl Log {
    /// Whether such a wait runs at any time in this `span`.
    pub fn has_wait_in(&self, span: Range<f64>) -> bool {
        (self.waits.iter()).any(|it| it.start <= span.end && span.start < it.end)
    }

    /// Takes the `cost` from the quota of an `owner`, if that has room, and writes the `headers` of the answer.
    fn charge(
        &mut self,
        quota: &Quota,
        owner: (bool, u32),
        (cost, is_of_tokens): (f64, bool),
        now: f64,
        headers: &mut Vec<(&'static str, String)>,
    ) -> bool {
        let (size, (used, since)) = (f64::from(quota.size), self.quotas.entry(owner).or_default());
        let (refill, window) = (
            size / quota.window,
            (now / quota.window).floor() * quota.window,
        );
        (*used, *since) = match quota.is_bucket {
            true => ((*used - (now - *since) * refill).max(0.0), now),
            false => (if window > *since { 0.0 } else { *used }, window),
        };
        let spent_until = quota
            .spent_for
            .filter(|until| owner == (false, 0) && now < *until);
        let has_room = spent_until.is_none() && *used + cost <= size;
        *used += if has_room { cost } else { 0.0 };
        let (remaining, reset) = match spent_until {
            Some(until) => (0.0, until - now),
            None if quota.is_bucket && is_of_tokens => (size - *used, *used / refill),
            None if quota.is_bucket => (size - *used, cost / refill),
            None => (size - *used, window + quota.window - now),
        };

        let told = self.told.entry(owner).or_insert((remaining, now));
        if quota.stated != Stated::Stale || now >= told.1 + 1.0 {
            *told = (remaining, now);
        }
        let count = match quota.stated {
            Stated::Rightly | Stated::Stale => Some((size, told.0.floor(), reset.ceil())),
            Stated::Zeros => Some((0.0, 0.0, 0.0)),
            Stated::OnlyTheWait | Stated::Not => None,
        };
        if let Some((size, remaining, reset)) = count {
            let names = match is_of_tokens {
                true => [
                    "x-ratelimit-limit-tokens",
                    "x-ratelimit-remaining-tokens",
                    "x-ratelimit-reset-tokens",
                ],
                false => [
                    "x-ratelimit-limit",
                    "x-ratelimit-remaining",
                    "x-ratelimit-reset",
                ],
            };
            headers.extend(
                names
                    .into_iter()
                    .zip([size, remaining, reset].map(|it| it.to_string())),
            );
            match quota.by {
                Owner::Route => headers.push(("x-ratelimit-resource", format!("route{}", owner.1))),
                Owner::Channel => headers.push(("x-ratelimit-bucket", "messages".into())),
                Owner::Tier | Owner::Account => {}
            }
        }
        if !has_room && !matches!(quota.stated, Stated::Not | Stated::Zeros) {
            headers.push(("retry-after", reset.ceil().to_string()));
        }
        has_room
    }
}

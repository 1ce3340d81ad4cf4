//! The servers, which check each request as it arrives and then fail in every way they can.

use std::future::pending;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};
use http::request::Parts;
use http::response::Builder;
use http::{HeaderMap, Method, Request, Response, Uri};
use http_body::Frame;
use http_body_util::{BodyExt, Empty, StreamBody};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::time::sleep;
use tower::{BoxError, ServiceExt};
use tower_http::follow_redirect::RequestUri;
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{NotSent, ReplayBody};

use crate::ledger::{Breach, FALLBACK, HOSTS, noise, tier};
use crate::settings::{millis, pick};
use crate::stack::ResponseBody;
use crate::tokens;
use crate::world::World;

pub type Answer = Result<Response<ResponseBody>, BoxError>;

pub const EVENTS: &str = "id: 0\ndata: a\n\nid: 1\ndata: b\ndata: c\n\ndata: d\nid: 2\n\n";

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub enum Fault {
    None,
    // Before the request is applied.
    Refused,
    NotSent,
    Limited,
    Down,
    LostBefore,
    HangsBefore,
    // It is applied after its answer.
    CommitsLate,
    // After it.
    Failed,
    Unavailable,
    LostAfter,
    HangsAfter,
    BodyBreaks,
    BodyStalls,
    // After it, a client that follows redirects meets a fault at the next hop.
    RedirectedToClosedPort,
    RedirectedToLimit,
}

const FAULTS: [Fault; 17] = {
    use Fault::*;
    [
        Refused,
        NotSent,
        Limited,
        Down,
        LostBefore,
        HangsBefore,
        Failed,
        Unavailable,
        LostAfter,
        HangsAfter,
        BodyBreaks,
        BodyBreaks,
        BodyBreaks,
        BodyStalls,
        CommitsLate,
        RedirectedToClosedPort,
        RedirectedToLimit,
    ]
};

/// One attempt, as a server sees it. It counts as running until it is dropped.
pub struct Exchange {
    pub world: Arc<World>,
    head: Parts,
    pub call: usize,
    /// How many requests of its call came before it.
    number: u32,
    pub host: usize,
    fault: Fault,
    dice: SmallRng,
}

pub fn receive(world: Arc<World>, request: Request<ReplayBody>) -> BoxFuture<'static, Answer> {
    let call = number_of(request.headers());
    let number = world.ledger().entries[call].requests;
    let (head, body) = request.into_parts();
    let host = HOSTS
        .iter()
        .position(|host| head.uri.host() == Some(host))
        .unwrap();
    let mut dice = SmallRng::seed_from_u64(world.dice().random());
    let fault = world.outage(host).unwrap_or_else(|| {
        if dice.random_bool(world.fault_rate) {
            pick(&mut dice, &FAULTS)
        } else {
            Fault::None
        }
    });
    let exchange = Exchange {
        world,
        head,
        call,
        number,
        host,
        fault,
        dice,
    };
    exchange.check_arrival();
    if !exchange.world.features.has_tokens {
        return Box::pin(exchange.answer(body));
    }
    let (layer, head) = (exchange.world.bearer.clone(), exchange.head.clone());
    tokens::answer(layer, exchange, head, body)
}

/// The number of the call that a request belongs to.
pub fn number_of(headers: &HeaderMap) -> usize {
    headers["x-call"].to_str().unwrap().parse().unwrap()
}

/// The object that a download of this `call` gets.
pub fn object(call: usize, version: usize) -> Bytes {
    noise(
        call + 1_000 * version,
        [40, 3_000, 3_000, 150_000][call % 4],
    )
}

impl Exchange {
    fn check_arrival(&self) {
        let (call, features, mut ledger) = (self.call, &self.world.features, self.world.ledger());
        ledger.step(call, ("request", self.host, self.fault));
        ledger.count("requests");
        if self.fault != Fault::None {
            ledger.count("faults");
        }
        let (now, paused_until) = (ledger.now(), ledger.paused_until[tier(self.host)]);
        let (entry, key) = (
            &mut ledger.entries[call],
            self.head.headers.get("idempotency-key"),
        );
        let is_rest = entry.is_read;
        let credentials = [
            self.head.headers.contains_key("x-api-key"),
            self.head.uri.query().is_some(),
        ];
        let may_see = self.host != FALLBACK || features.shares_credentials;
        let checks = [
            (
                credentials == entry.credentials.map(|has| has && may_see),
                Breach::CredentialsMisplaced,
            ),
            (now >= entry.not_before[self.host], Breach::EarlyRetry),
            (now >= paused_until, Breach::SharedPauseIgnored),
            (
                entry.running == 0 || entry.may_overlap,
                Breach::WritesOverlap,
            ),
            (
                entry.requests == 0 || entry.key.as_ref() == key,
                Breach::AlteredRequest,
            ),
            (
                is_rest || entry.deadline.is_none_or(|deadline| now <= deadline),
                Breach::SentLate,
            ),
            (!self.world.is_shut_down(), Breach::SentLate),
        ];
        let is_unsent =
            self.fault == Fault::NotSent || (self.fault == Fault::Refused && self.is_trusted());
        entry.loads += u32::from(!is_unsent);
        entry.requests += 1;
        entry.running += 1;
        entry.key = key.cloned();
        for (holds, breach) in checks {
            ledger.check(call, holds, breach);
        }
    }

    pub async fn answer(mut self, body: ReplayBody) -> Answer {
        match self.fault {
            Fault::Refused => return Err(refused().await),
            Fault::NotSent => return Err(NotSent::new("no token").into()),
            Fault::Limited => return self.refuse(429).await,
            Fault::Down => return self.refuse(503).await,
            Fault::LostBefore => return Err(reset()),
            Fault::HangsBefore => return pending().await,
            _ => {}
        }
        if self.fault == Fault::CommitsLate {
            // A gateway has the whole request, and gives up on the server behind it.
            let body = body.collect().await?.to_bytes().into();
            let delay = millis(&mut self.dice, &[10, 50, 2_000]);
            self.world.ledger().count("late commits");
            tokio::spawn(apply(
                self.world.clone(),
                self.call,
                self.number,
                self.host,
                body,
                delay,
            ));
            return self.refuse(504).await;
        }
        // A real transport goes on with the body after its attempt has been dropped.
        let delay = millis(&mut self.dice, &[0, 0, 3, 100]);
        let applying = apply(
            self.world.clone(),
            self.call,
            self.number,
            self.host,
            body,
            delay,
        );
        let is_accepted = match self.dice.random_bool(0.3) {
            true => tokio::spawn(applying).await??,
            false => applying.await?,
        };
        match self.fault {
            _ if !is_accepted => self.refuse(409).await,
            Fault::RedirectedToClosedPort if !self.is_trusted() => {
                self.world.ledger().count("redirects");
                Err(refused().await)
            }
            Fault::RedirectedToLimit if !self.is_trusted() => {
                self.world.ledger().count("redirects");
                let last_hop = RequestUri(Uri::from_static("http://a/receipts"));
                Ok(Response::builder()
                    .status(429)
                    .extension(last_hop)
                    .body(Default::default())?)
            }
            Fault::Failed => self.refuse(500).await,
            Fault::Unavailable => self.refuse(503).await,
            Fault::LostAfter => Err(reset()),
            Fault::HangsAfter => pending().await,
            _ => {
                self.think().await;
                self.succeed()
            }
        }
    }

    async fn think(&mut self) {
        let latency = millis(
            &mut self.dice,
            &[0, 0, 1, 5, 5, 5, 10, 10, 10, 10, 20, 40, 400],
        );
        if !latency.is_zero() {
            sleep(latency).await;
        }
    }

    async fn refuse(&mut self, status: u16) -> Answer {
        self.think().await;
        let mut response = match status {
            503 if self.is_grpc() => Response::builder().header("grpc-status", 14),
            409 if self.is_grpc() => Response::builder().header("grpc-status", 6),
            _ => Response::builder().status(status),
        };
        if matches!(status, 429 | 503) && self.dice.random_bool(0.4) {
            let wait = millis(&mut self.dice, &[5, 5, 50, 50, 50, 700, 700, 4_000]);
            let name = if self.is_grpc() {
                "grpc-retry-pushback-ms"
            } else {
                "retry-after-ms"
            };
            response = response.header(name, wait.as_millis() as u64);
            self.name_wait(wait, status == 503);
        }
        let fault = pick(
            &mut self.dice,
            &[
                Fault::None,
                Fault::None,
                Fault::BodyBreaks,
                Fault::BodyStalls,
            ],
        );
        self.with_body(response, noise(0, 40), fault)
    }

    /// A wait holds for a whole tier, unless an endpoint names it because it `is_unavailable`.
    fn name_wait(&self, wait: Duration, is_unavailable: bool) {
        let (features, mut ledger) = (&self.world.features, self.world.ledger());
        ledger.step(self.call, ("wait", self.host, wait));
        let (until, is_own) = (
            ledger.now() + wait,
            is_unavailable && features.has_endpoints,
        );
        for (host, time) in ledger.entries[self.call].not_before.iter_mut().enumerate() {
            if host == self.host || (!is_own && tier(host) == tier(self.host)) {
                *time = until.max(*time);
            }
        }
        if features.has_shared_pause && !is_own {
            let time = &mut ledger.paused_until[tier(self.host)];
            *time = until.max(*time);
        }
    }

    /// Serves the object, whose version may change, and now and then gets a range wrong.
    fn succeed(&mut self) -> Answer {
        if self.world.features.resumes
            && self.head.method == Method::GET
            && self.call.is_multiple_of(3)
        {
            return self.send_events();
        }
        let version = {
            let version = &mut self.world.ledger().entries[self.call].version;
            *version += usize::from(self.dice.random_bool(0.05));
            *version
        };
        let (mut body, tag) = (object(self.call, version), format!("\"{version}\""));
        let mut response = Response::builder().header("etag", tag);
        let range = self
            .head
            .headers
            .get("range")
            .map(|range| range.to_str().unwrap());
        if let Some(range) = range.filter(|_| self.dice.random_bool(0.8)) {
            let start: usize = range["bytes=".len()..range.len() - 1].parse().unwrap();
            let start = start
                .saturating_add_signed(pick(&mut self.dice, &[0, 0, 0, 0, -7, 1]))
                .min(body.len() - 1);
            let end = body
                .len()
                .min(start + pick(&mut self.dice, &[1, 2_000, 1 << 20, 1 << 20]));
            response = response.status(206).header(
                "content-range",
                format!("bytes {start}-{}/{}", end - 1, body.len()),
            );
            body = body.slice(start..end);
        }
        self.with_body(response, body, self.fault)
    }

    /// Serves the events after the last one that the client has.
    fn send_events(&mut self) -> Answer {
        let last = self.head.headers.get("last-event-id");
        let next = last.map_or(0, |id| id.to_str().unwrap().parse::<usize>().unwrap() + 1);
        match EVENTS
            .split_inclusive("\n\n")
            .skip(next)
            .collect::<String>()
        {
            rest if rest.is_empty() => {
                Ok(Response::builder().status(204).body(Default::default())?)
            }
            rest => {
                let response = Response::builder().header("content-type", "text/event-stream");
                self.with_body(response, rest.into(), self.fault)
            }
        }
    }

    fn with_body(&mut self, response: Builder, mut data: Bytes, fault: Fault) -> Answer {
        let response = response.header("content-length", data.len());
        let start = data.split_to(self.dice.random_range(0..data.len()));
        let world = self.world.clone();
        let rest = async move {
            // A body that is never dropped shows as a world that is never dropped.
            let _world = world;
            match fault {
                Fault::BodyBreaks => Err(reset()),
                Fault::BodyStalls => pending().await,
                _ => Ok(data),
            }
        };
        let frames = stream::iter([Ok(start)]).chain(stream::once(rest));
        Ok(response
            .body(StreamBody::new(frames.map(|data| data.map(Frame::data))).boxed_unsync())?)
    }

    /// Whether the client follows no redirects, so that a refused connection is proof. gRPC has none.
    fn is_trusted(&self) -> bool {
        self.world.features.trusts_unsent || self.is_grpc()
    }

    fn is_grpc(&self) -> bool {
        self.head.headers.contains_key("content-type")
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.world.ledger().entries[self.call].running -= 1;
    }
}

/// Applies a request whose body ends cleanly, unless its tier knows its key. False if it breaks the
/// unique constraint of its tier.
async fn apply(
    world: Arc<World>,
    call: usize,
    number: u32,
    host: usize,
    body: ReplayBody,
    delay: Duration,
) -> Result<bool, BoxError> {
    if !delay.is_zero() {
        sleep(delay).await;
    }
    let body = body.collect().await?.to_bytes();
    let mut ledger = world.ledger();
    ledger.step(call, ("applied", host));
    let entry = &mut ledger.entries[call];
    if number < entry.cancelled {
        return Err("it has been cancelled".into());
    }
    let applied = &mut entry.applied[tier(host)];
    let is_new = entry.has_lost_key || entry.key.is_none();
    let is_unique = world.features.reconciles && !world.features.cancels && !entry.is_idempotent;
    if is_unique && is_new && *applied > 0 {
        return Ok(false);
    }
    entry.has_lost_key = false;
    *applied += u32::from(*applied == 0 || is_new);
    let is_exact = body == entry.payload;
    ledger.check(call, is_exact, Breach::AlteredRequest);
    Ok(true)
}

async fn refused() -> BoxError {
    let refusing = Mock::new([Step::refused()]).oneshot(Request::new(Empty::<Bytes>::new()));
    Box::pin(refusing).await.unwrap_err()
}

fn reset() -> BoxError {
    io::Error::from(io::ErrorKind::ConnectionReset).into()
}

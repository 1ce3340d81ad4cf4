//! No feature may cost a call that has no fault of its own. The twin runs search for more such cases.

mod drops;
mod failover;
mod logins;
mod outages;
mod overload;
mod quotas;
mod replicas;
mod shedding;
mod tiers;
mod workers;

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures_util::future::join_all;
use http::{Request, Response};
use http_body_util::Full;
use tokio::time::{Instant, sleep};
use tower::util::BoxCloneSyncService;
use tower::{BoxError, Service, ServiceExt, service_fn};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{Error, Pacing, Policy, ReplayBody, SafeRetry};

use crate::support::{Answer, ms, request};

type Call = Request<ReplayBody>;
type Server = BoxCloneSyncService<Call, Response<Full<Bytes>>, BoxError>;
/// The time of each request in milliseconds, and its URI.
type Log = Arc<Mutex<Vec<(u64, String)>>>;

/// A server that picks its `step` by the request and the milliseconds since now.
fn server(step: impl Fn(&Call, u64) -> Step + Send + Sync + 'static) -> (Server, Log) {
    let (log, start, step) = (Log::default(), Instant::now(), Arc::new(step));
    let seen = log.clone();
    let serve = move |request: Call| {
        let now = start.elapsed().as_millis() as u64;
        seen.lock().unwrap().push((now, request.uri().to_string()));
        Mock::new([step(&request, now)]).oneshot(request)
    };
    (Server::new(service_fn(serve)), log)
}

fn client(
    policy: Policy,
    step: impl Fn(&Call, u64) -> Step + Send + Sync + 'static,
) -> (SafeRetry<Server>, Log) {
    let (server, log) = server(step);
    (SafeRetry::new(server, policy.seed(1)), log)
}

/// Makes a call every `gap` milliseconds, each in a task of its own.
async fn load<S, B>(
    client: &S,
    gap: u64,
    calls: u64,
    request: impl Fn(u64) -> Call,
) -> Vec<Answer<B>>
where
    B: Send + 'static,
    S: Service<Call, Response = Response<B>, Error = Error, Future: Send> + Clone + Send + 'static,
{
    let call = |number| {
        let (client, request) = (client.clone(), request(number));
        tokio::spawn(async move {
            sleep(ms(gap * number)).await;
            client.oneshot(request).await
        })
    };
    join_all((0..calls).map(call))
        .await
        .into_iter()
        .map(Result::unwrap)
        .collect()
}

fn get_of(path: &str) -> Call {
    request("GET", &format!("http://api.test{path}"), "")
}

fn order(number: u64) -> Call {
    get_of(&format!("/orders/{number}"))
}

fn anywhere(_: u64) -> Call {
    request("GET", "/orders", "")
}

fn paced() -> Policy {
    Policy::new().pacing(Pacing::new())
}

/// The number at the end of the path.
fn number_of(request: &Call) -> u64 {
    request
        .uri()
        .path()
        .rsplit('/')
        .next()
        .unwrap()
        .parse()
        .unwrap()
}

fn served() -> Step {
    Step::ok().after(ms(10))
}

/// The numbers of the calls that have failed.
fn failed<B>(answers: &[Answer<B>]) -> Vec<u64> {
    let has_failed = |answer: &Answer<B>| !answer.as_ref().is_ok_and(|it| it.status() == 200);
    (0..)
        .zip(answers)
        .filter(|(_, answer)| has_failed(answer))
        .map(|(number, _)| number)
        .collect()
}

fn last_request(log: &Log) -> u64 {
    log.lock().unwrap().last().unwrap().0
}

/// A server that works on so many calls at a time, and answers any further one with this `status`.
/// The `latency` of a call follows from its number.
fn with_places(
    places: u64,
    status: u16,
    latency: impl Fn(u64) -> u64,
) -> impl Fn(&Call, u64) -> Step {
    with_changing_places(move |_| places, status, latency)
}

/// The same, where the `places` follow from the time.
fn with_changing_places(
    places: impl Fn(u64) -> u64,
    status: u16,
    latency: impl Fn(u64) -> u64,
) -> impl Fn(&Call, u64) -> Step {
    let ends = Mutex::new(Vec::new());
    move |request, now| {
        let (mut ends, latency) = (ends.lock().unwrap(), latency(number_of(request)));
        ends.retain(|end| *end > now);
        if ends.len() as u64 >= places(now) {
            return Step::status(status).after(ms(5));
        }
        ends.push(now + latency - 1);
        Step::ok().after(ms(latency))
    }
}

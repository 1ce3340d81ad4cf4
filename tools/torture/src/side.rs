//! An inner service that makes side calls through a retry layer of their own, such as an audit record.

use std::pin::pin;
use std::sync::Arc;

use futures_util::future::{Either, select};
use http::request::Builder;
use http::{Request, Response};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tower::{BoxError, ServiceExt, service_fn};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{Backoff, Policy, ReplayBody, SafeRetry};

use crate::ledger::Breach;
use crate::server::{self, Answer};
use crate::settings::{millis, pick};
use crate::stack::ResponseBody;
use crate::world::World;

/// The idempotency key of a side call, which must never show in a caller's report.
pub const KEY: &str = "side";

#[derive(Clone, Copy, Debug, Hash)]
enum Kind {
    None,
    /// It comes first, and its result is dropped.
    Ignored,
    /// It follows a success, and its error becomes the attempt's.
    Failing,
    /// The same, but it runs beside the request.
    Concurrent,
}

pub fn receive(
    world: Arc<World>,
    request: Request<ReplayBody>,
) -> impl Future<Output = Answer> + Send {
    let (call, mut dice) = (
        server::number_of(request.headers()),
        SmallRng::seed_from_u64(world.dice().random()),
    );
    let kind = pick(
        &mut dice,
        &[Kind::None, Kind::Ignored, Kind::Failing, Kind::Concurrent],
    );
    {
        let ledger = &mut *world.ledger();
        ledger.step(call, ("side call", kind));
        let is_due = ledger.now() >= ledger.entries[call].side_wait;
        ledger.check(call, is_due, Breach::EarlyRetry);
    }
    // It is for another origin, but may have the same method, path and query.
    let side = match (dice.random_bool(0.3), request.uri().path_and_query()) {
        (true, Some(same)) => {
            world.ledger().entries[call].has_side_attempts = true;
            Request::builder()
                .method(request.method())
                .uri(format!("http://audit{same}"))
        }
        _ => Request::post("http://audit/log"),
    };
    let main = server::receive(world.clone(), request);
    async move {
        let side = pin!(side_call(&world, call, side, dice));
        let (response, side) = match kind {
            Kind::None => return main.await,
            Kind::Ignored => {
                let _ = side.await;
                return main.await;
            }
            Kind::Failing => (main.await?, Either::Left(side)),
            Kind::Concurrent => match select(main, side).await {
                Either::Left((response, side)) => (response?, Either::Left(side)),
                Either::Right((result, main)) => {
                    (main.await?, Either::Right(std::future::ready(result)))
                }
            },
        };
        // A failing response may have a wait, which the layer has to see.
        if is_good(&response) {
            side.await?;
        }
        Ok(response)
    }
}

pub fn is_good(response: &Response<ResponseBody>) -> bool {
    response.status().is_success() && !response.headers().contains_key("grpc-status")
}

async fn side_call(
    world: &World,
    call: usize,
    mut request: Builder,
    mut dice: SmallRng,
) -> Result<(), BoxError> {
    world.ledger().count("side calls");
    let (wait, fault) = (millis(&mut dice, &[5, 700]), dice.random_range(0..5));
    let server = service_fn(|request: Request<ReplayBody>| {
        let step = match fault {
            0 | 1 => Step::refused(),
            2 => Step::applied_then_lost(),
            3 => {
                let ledger = &mut *world.ledger();
                let until = ledger.now() + wait;
                let side_wait = &mut ledger.entries[call].side_wait;
                *side_wait = until.max(*side_wait);
                Step::status(429).header("retry-after-ms", wait.as_millis() as u64)
            }
            _ => Step::ok(),
        };
        Mock::new([step]).oneshot(request)
    });
    let policy = Policy::new()
        .seed(0)
        .retry_unsent(true)
        .max_attempts(pick(&mut dice, &[1, 3]))
        .backoff(Backoff::constant(millis(&mut dice, &[0, 10])));
    if dice.random() {
        request = request.header("idempotency-key", KEY);
    }
    let result = SafeRetry::new(server, policy)
        .oneshot(request.body(ReplayBody::default())?)
        .await;
    world.ledger().entries[call].has_side_attempts |= fault < 4;
    Ok(result.map(drop)?)
}

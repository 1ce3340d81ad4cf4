//! A login that fails or hangs, and a gate in front of the servers that rejects tokens.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use futures_util::future::{BoxFuture, FutureExt};
use http::request::Parts;
use http::{Request, Response};
use http_body_util::BodyExt;
use rand::RngExt;
use tokio::time::sleep;
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_safe_retry::{BearerLayer, ReplayBody, Token};

use crate::ledger::{Breach, FALLBACK};
use crate::server::{Answer, Exchange};
use crate::settings::millis;
use crate::world::World;

/// The layer of a `world`, which it must not keep alive.
pub fn layer(world: Weak<World>) -> BearerLayer {
    let login = move || {
        let world = world.upgrade();
        let drawn = world.map(|world| {
            world.ledger().count("logins");
            let dice = &mut *world.dice();
            let token = Token::new(dice.random::<u32>().to_string());
            let token = token.expires_in(millis(dice, &[0, 2_000, 600_000]));
            (
                millis(dice, &[0, 10, 10, 300, 60_000]),
                dice.random_bool(0.8).then_some(token),
            )
        });
        async {
            let (delay, token) = drawn.unwrap_or_default();
            sleep(delay).await;
            token.ok_or("the login has failed")
        }
    };
    BearerLayer::new("http://a", login).login_timeout(std::time::Duration::from_secs(2))
}

/// Takes an attempt through the `layer`. The first send that is not rejected is the `exchange`'s.
pub fn answer(
    layer: BearerLayer,
    exchange: Exchange,
    head: Parts,
    body: ReplayBody,
) -> BoxFuture<'static, Answer> {
    let (world, call, host) = (exchange.world.clone(), exchange.call, exchange.host);
    let exchange = Arc::new(Mutex::new(Some(exchange)));
    let (own_world, is_withheld) = (world.clone(), Arc::new(AtomicBool::new(true)));
    world.ledger().entries[call].withheld += 1;
    let settle = move || {
        own_world.ledger().entries[call].withheld -= u32::from(is_withheld.swap(false, Relaxed))
    };
    let on_result = settle.clone();
    let gate = service_fn(move |mut request: Request<ReplayBody>| {
        let (world, exchange, settle) = (world.clone(), exchange.clone(), settle.clone());
        async move {
            let has_token = request.headers().contains_key("authorization");
            world.ledger().check(
                call,
                has_token == (host != FALLBACK),
                Breach::TokenMisplaced,
            );
            if has_token && world.dice().random_bool(0.1) {
                world.ledger().count("rejected tokens");
                if world.dice().random() {
                    request.body_mut().frame().await;
                }
                return Ok(Response::builder().status(401).body(Default::default())?);
            }
            settle();
            let exchange = exchange.lock().unwrap().take();
            world
                .ledger()
                .check(call, exchange.is_some(), Breach::TooManyAttempts);
            exchange
                .ok_or(BoxError::from("sent again"))?
                .answer(request.into_body())
                .await
        }
    });
    let sending = layer.layer(gate).oneshot(Request::from_parts(head, body));
    Box::pin(sending.inspect(move |_| on_result()))
}

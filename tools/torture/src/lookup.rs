//! The lookup of a write in doubt, at servers that cancel by reference or have a unique constraint.

use std::sync::Arc;
use std::time::Duration;

use http::Response;
use http_body_util::{BodyExt, Full};
use rand::RngExt;
use tokio::time::sleep;
use tower::BoxError;
use tower_safe_retry::{Backoff, Lookup, Policy, ReconcileLayer, Report, RequestHead};

use crate::server::{number_of, object};
use crate::settings::millis;
use crate::stack::ResponseBody;
use crate::world::World;

pub const SENDS: u32 = 3;
/// The default total timeout, which the lookups after each send have.
pub const SETTLING: Duration = Duration::from_secs(45);

pub fn layer(world: Arc<World>) -> ReconcileLayer<Response<ResponseBody>> {
    let policy = Policy::new()
        .seed(0)
        .max_attempts(SENDS)
        .backoff(Backoff::constant(Duration::from_millis(20)))
        .shutdown(world.shutdown.clone());
    ReconcileLayer::new(policy, move |head: &RequestHead, _: &Report| {
        look_up(world.clone(), number_of(head.headers()))
    })
}

async fn look_up(
    world: Arc<World>,
    call: usize,
) -> Result<Lookup<Response<ResponseBody>>, BoxError> {
    let delay = millis(&mut world.dice(), &[0, 0, 5, 5, 200, 60_000]);
    sleep(delay).await;
    let (fault, ledger) = (world.dice().random_range(0..8), &mut *world.ledger());
    ledger.step(call, ("lookup", fault));
    ledger.count("lookups");
    let entry = &mut ledger.entries[call];
    if world.features.cancels {
        entry.cancelled = entry.requests;
    }
    let found = Full::new(object(call, 0))
        .map_err(BoxError::from)
        .boxed_unsync();
    match fault {
        0 => Err("the answer is lost".into()),
        1 => Ok(Lookup::Unknown),
        _ if entry.applied == [0, 0] && world.features.cancels => Ok(Lookup::Cancelled),
        _ if entry.applied == [0, 0] => Ok(Lookup::NotApplied),
        _ => Ok(Lookup::Applied(
            Response::builder().header("etag", "\"0\"").body(found)?,
        )),
    }
}

//! After the last call: have the tokens, the memory and the endpoints all come back?

use std::collections::HashSet;
use std::future::ready;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::stream;
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tokio::time::sleep;
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_safe_retry::{Backoff, Outcome, Policy, ReplayBody, Report, SafeRetryLayer};

use crate::ledger::{Breach, noise};
use crate::settings::{BudgetKind, REPLAY_MEMORY, RESERVE};
use crate::world::World;

/// No call is left, so nothing may wait or count as in flight. The `unread` responses must not keep
/// a place under pacing either.
pub async fn check_idle(world: &World, layer: &SafeRetryLayer, unread: impl Sized) {
    sleep(Duration::from_millis(1_001)).await;
    let has_room = layer.snapshot().quotas.iter().all(|it| it.in_flight == 0);
    world.ledger().check(0, has_room, Breach::StillCounted);
    drop(unread);
    let state = layer.snapshot();
    let is_idle = state.circuits.iter().all(|it| it.waiting == 0)
        && state.endpoints.iter().all(|it| it.in_flight == 0)
        && state.quotas.iter().all(|it| it.waiting + it.in_flight == 0);
    world.ledger().check(0, is_idle, Breach::StillCounted);
}

pub async fn check(world: &Arc<World>, layer: &SafeRetryLayer) {
    sleep(Duration::from_secs(10)).await;
    let (has_recovered, has_memory) = (recovers(world, layer).await, has_all_memory(layer).await);
    world.ledger().check(0, has_recovered, Breach::NoRecovery);
    world.ledger().check(0, has_memory, Breach::MemoryLost);

    // An outer layer makes further calls, and the first attempt of each is free. A side call or a login can
    // hide from the layer that an attempt never left. A wait for readiness needs no tokens, nor
    // does a refusal under pacing.
    let features = &world.features;
    let is_plain = features.outer.is_none()
        && !(features.resumes || features.reconciles || features.has_tokens)
        && !features.has_side_calls
        && features.pacing.is_none()
        && features.wait_for_ready.is_none();
    if features.budget == BudgetKind::Fixed && is_plain {
        let left = tokens_left(layer).await;
        let mut ledger = world.ledger();
        let spent: u32 = ledger
            .entries
            .iter()
            .map(|entry| entry.loads.saturating_sub(1))
            .sum();
        ledger.step(0, ("tokens", spent, left));
        ledger.check(0, spent + left <= RESERVE, Breach::OverBudget);
        ledger.check(0, spent + left >= RESERVE, Breach::TokensLost);
    }
}

/// Whether every primary host gets traffic again.
async fn recovers(world: &World, layer: &SafeRetryLayer) -> bool {
    let hosts = Mutex::new(HashSet::new());
    let healthy = service_fn(|request: Request<ReplayBody>| {
        hosts.lock().unwrap().extend(
            request
                .uri()
                .host()
                .filter(|host| *host != "dr")
                .map(str::to_owned),
        );
        ready(Ok::<_, BoxError>(Response::new(())))
    });
    let policy = plain();
    for _ in 0..200 {
        let is_good = layer
            .layer(healthy)
            .oneshot(put(policy.clone(), ReplayBody::default()))
            .await
            .is_ok();
        if is_good
            && hosts.lock().unwrap().len() == if world.features.has_endpoints { 3 } else { 1 }
        {
            return true;
        }
        sleep(Duration::from_millis(500)).await;
    }
    false
}

/// Whether a stream that needs all of the layer's replay memory can be recorded.
async fn has_all_memory(layer: &SafeRetryLayer) -> bool {
    let frames = stream::iter([Ok::<_, BoxError>(Frame::data(noise(0, REPLAY_MEMORY)))]);
    // No time is left for a retry, which is found after the body is looked at and costs no token.
    let request = put(
        plain().total_timeout(Duration::from_secs(1)),
        ReplayBody::new(StreamBody::new(frames)),
    );
    let failing = service_fn(async |request: Request<ReplayBody>| {
        request.collect().await?;
        sleep(Duration::from_millis(950)).await;
        Ok::<_, BoxError>(Response::builder().status(500).body(())?)
    });
    let outcome = Report::of(&layer.layer(failing).oneshot(request).await).map(Report::outcome);
    outcome == Some(Outcome::DeadlineExceeded)
}

/// Uses up the budget, and says how many retries that took.
async fn tokens_left(layer: &SafeRetryLayer) -> u32 {
    let failing = service_fn(|_| ready(Response::builder().status(500).body(())));
    let result = layer
        .layer(failing)
        .oneshot(put(
            plain().max_attempts(10 * RESERVE),
            ReplayBody::default(),
        ))
        .await;
    Report::of(&result).unwrap().attempts() - 1
}

/// On a request, it leaves only the layer's shared state.
fn plain() -> Policy {
    Policy::new()
        .seed(0)
        .backoff(Backoff::constant(Duration::ZERO))
}

fn put(policy: Policy, body: ReplayBody) -> Request<ReplayBody> {
    Request::put("http://a/")
        .extension(policy)
        .body(body)
        .unwrap()
}

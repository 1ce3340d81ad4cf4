//! One call, and what its caller can check.

use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody};
use rand::RngExt;
use rand::rngs::SmallRng;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tower::{BoxError, Service, ServiceExt};
use tower_safe_retry::{
    Deadline, Idempotency, Outcome, Overrides, PreviouslySent, ReplayBody, Report,
};

use crate::ledger::{Breach, Entry, noise};
use crate::lookup::{SENDS, SETTLING};
use crate::server::{EVENTS, object};
use crate::settings::{MAX_WAIT, MOST_ATTEMPTS, Schedule, millis, pick};
use crate::side;
use crate::stack::{ResponseBody, Stack};
use crate::world::World;

/// tokio's timers round up to this.
const TICK: Duration = Duration::from_millis(1);

/// A streamed body comes in at most this many pieces, each after a pause of at most this many milliseconds.
const MOST_PIECES: usize = 3;
const LONGEST_PAUSE: u64 = 120;

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
enum Kind {
    Get,
    Put,
    Post,
    KeyedPost,
    DeclaredPost,
    Rpc,
    KeyedRpc,
    RetriedRpc,
    HedgedRpc,
}

/// What a call may take at most.
struct Bounds {
    attempts: u32,
    time: Duration,
}

/// Now and then it returns its response unread, as the calls of a batch do.
pub async fn call(
    world: Arc<World>,
    mut stack: Stack,
    mut dice: SmallRng,
) -> Option<Response<ResponseBody>> {
    stack.ready().await.expect("the servers are always ready");
    let (call, request, bounds) = prepare(&world, &mut dice).await;
    let patience = match dice.random_bool(0.1) {
        true => millis(&mut dice, &[0, 4, 60, 900]),
        false => bounds.time + 2 * TICK,
    };
    let end = Instant::now() + patience;
    let mut future = stack.call(request);
    let result = async {
        // Some callers stop polling for a while, even before the first poll.
        if dice.random_bool(0.05) {
            let (polled, unpolled) = (
                millis(&mut dice, &[0, 20]),
                millis(&mut dice, &[30, 600, 4_000]),
            );
            if dice.random()
                && let Ok(result) = timeout_at(end.min(Instant::now() + polled), &mut future).await
            {
                return Ok(result);
            }
            world.ledger().count("unpolled");
            sleep(unpolled).await;
        }
        timeout_at(end.max(Instant::now() + 2 * TICK), future).await
    }
    .await;
    drop(stack);

    let response = {
        let ledger = &mut *world.ledger();
        ledger.count("calls");
        let requests = ledger.entries[call].requests;
        let least = requests - ledger.entries[call].withheld;
        ledger.check(call, least <= bounds.attempts, Breach::TooManyAttempts);
        let Ok(result) = result else {
            ledger.step(call, "dropped");
            ledger.count("dropped");
            ledger.check(call, patience <= bounds.time, Breach::EndedLate);
            return None;
        };
        let is_good = result.as_ref().is_ok_and(side::is_good);
        let report = Report::of(&result);
        let (outcome, attempts) = report.map_or((Outcome::Success, 1), |report| {
            (report.outcome(), report.attempts())
        });
        ledger.step(call, (outcome, attempts));
        ledger.count(outcome.as_str());
        let entry = &mut ledger.entries[call];
        // A download goes on in calls of its own.
        entry.side_wait = Duration::ZERO;
        entry.is_denied = report.is_some_and(|report| !report.may_have_applied());
        let (is_applied, has_side_attempts) = (entry.applied != [0, 0], entry.has_side_attempts);
        ledger.check(
            call,
            is_good == (outcome == Outcome::Success),
            Breach::NoReport,
        );
        ledger.check(call, is_applied || !is_good, Breach::SucceededButNotApplied);
        // An outer attempt counts even if the inner layer has not yet sent anything for it.
        let is_counted = (least..=requests).contains(&attempts)
            || (world.features.outer.is_some() && attempts > requests);
        ledger.check(
            call,
            is_counted || has_side_attempts,
            Breach::AttemptsMiscounted,
        );
        let key = report.and_then(Report::idempotency_key);
        ledger.check(
            call,
            key.is_none_or(|key| key != side::KEY),
            Breach::ForeignKey,
        );
        result.ok().filter(|_| is_good)
    };
    let response = response?;
    if dice.random_bool(0.05) {
        world.ledger().count("unread");
        return Some(response);
    }
    read(&world, call, response).await;
    None
}

async fn prepare(world: &Arc<World>, dice: &mut SmallRng) -> (usize, Request<ReplayBody>, Bounds) {
    use Kind::*;

    let kind = pick(
        dice,
        &[
            Get,
            Get,
            Get,
            Put,
            Post,
            Post,
            KeyedPost,
            KeyedPost,
            DeclaredPost,
            Rpc,
            KeyedRpc,
            RetriedRpc,
            HedgedRpc,
        ],
    );
    let length = if kind == Get {
        0
    } else {
        pick(dice, &[0, 30, 30, 2_500, 9_000])
    };
    let payload = noise(dice.random_range(0..500), length);
    let body = body(world, dice, payload.clone()).await;

    let mut ledger = world.ledger();
    let call = ledger.entries.len();
    let (method, uri) = match kind {
        Get => ("GET", "http://a/object"),
        Put => ("PUT", "http://a/object"),
        Post | KeyedPost | DeclaredPost => ("POST", "http://a/orders"),
        Rpc | KeyedRpc => ("POST", "http://a/shop.Orders/Create"),
        RetriedRpc => ("POST", "http://a/shop.Retried/Set"),
        HedgedRpc => ("POST", "http://a/shop.Hedged/Get"),
    };
    let credentials = [dice.random_bool(0.3), dice.random_bool(0.1)];
    let query = if credentials[1] {
        "?access_token=s3cret"
    } else {
        ""
    };
    let mut request = Request::builder()
        .method(method)
        .uri(format!("{uri}{query}"))
        .header("x-call", call);
    if credentials[0] {
        request = request.header("x-api-key", "s3cret");
    }
    match kind {
        KeyedPost | KeyedRpc => request = request.header("idempotency-key", call),
        DeclaredPost => request = request.extension(Idempotency::Idempotent),
        _ => {}
    }

    let mut schedule = world.features.outer.unwrap_or(world.schedule());
    let mut attempts = if world.features.outer.is_some() {
        MOST_ATTEMPTS
    } else {
        schedule.attempts
    };
    if dice.random_bool(0.05) {
        schedule = Schedule::draw(dice);
        attempts = schedule.attempts;
        request = request.extension(world.features.safety(schedule.policy()));
    }
    if matches!(kind, RetriedRpc | HedgedRpc) {
        attempts = 4;
    }
    if dice.random_bool(0.1) {
        (attempts, schedule.total_timeout) = (
            dice.random_range(1..=MOST_ATTEMPTS),
            Some(millis(dice, &[50, 8_000])),
        );
        request = request.extension(
            Overrides::new()
                .max_attempts(attempts)
                .total_timeout(schedule.total_timeout),
        );
    }

    let was_sent = kind != Get && dice.random_bool(0.04);
    if was_sent {
        request = request.extension(PreviouslySent);
    }

    let mut own_limit: Option<Duration> = None;
    let mut shorten =
        |span: Duration| own_limit = Some(own_limit.map_or(span, |limit| limit.min(span)));
    if matches!(kind, Rpc | KeyedRpc | RetriedRpc | HedgedRpc) {
        let span = millis(dice, &[100, 2_000, 20_000]);
        request = request
            .header("content-type", "application/grpc")
            .header("grpc-timeout", format!("{}m", span.as_millis()));
        shorten(span);
    }
    if dice.random_bool(0.1) {
        let span = millis(dice, &[0, 25, 1_500]);
        request = request.extension(Deadline::at(Instant::now() + span));
        shorten(span);
    }
    // The default of 45 s counts from the last progress of an upload, which a retry may bring.
    let uploads = if length > 0 { attempts } else { 0 };
    let upload = Duration::from_millis(LONGEST_PAUSE) * MOST_PIECES as u32;
    let paced = world.features.pacing.map(|_| MAX_WAIT);
    let waiting = world.features.wait_for_ready.max(paced).unwrap_or_default();
    let limit = schedule.total_timeout.into_iter().chain(own_limit).min();
    let mut by_default = Duration::from_secs(45) * (uploads + 1) + upload * uploads + waiting;
    if world.features.outer.is_some() && !waiting.is_zero() {
        // Each outer attempt is an inner call that may wait, after which the 45 s start again.
        by_default *= attempts + 1;
    }
    let mut time = limit.unwrap_or(by_default);
    if world.features.reconciles && kind != Get {
        // A reload may change the schedule between two sends.
        let each = time.max((Duration::from_secs(45) + waiting) * (MOST_ATTEMPTS + 1));
        time = own_limit.unwrap_or((each + SETTLING) * SENDS + SETTLING);
        attempts = attempts.max(MOST_ATTEMPTS) * SENDS;
    }
    let deadline = Some(ledger.now() + time);
    ledger.step(call, (kind, length, attempts, time));
    ledger.entries.push(Entry {
        payload,
        is_idempotent: matches!(kind, Get | Put | DeclaredPost | RetriedRpc | HedgedRpc),
        may_overlap: matches!(kind, Get | DeclaredPost | HedgedRpc),
        credentials,
        deadline,
        applied: [u32::from(was_sent && dice.random()), 0],
        has_lost_key: was_sent && !matches!(kind, KeyedPost | KeyedRpc),
        ..Entry::default()
    });
    (call, request.body(body).unwrap(), Bounds { attempts, time })
}

async fn body(world: &Arc<World>, dice: &mut SmallRng, payload: Bytes) -> ReplayBody {
    let length = payload.len();
    match dice.random_range(0..5) {
        _ if length == 0 => payload.into(),
        0 | 1 => payload.into(),
        2 => {
            let open = move || {
                ready(Ok::<_, BoxError>((
                    Full::new(payload.clone()),
                    length as u64,
                )))
            };
            ReplayBody::reopen(open).await.unwrap()
        }
        _ => {
            let (size, pause, world) = (
                length.div_ceil(pick(dice, &[1, MOST_PIECES])),
                millis(dice, &[0, 0, 7, LONGEST_PAUSE]),
                world.clone(),
            );
            let frames = stream::iter((0..length).step_by(size)).then(move |start| {
                // A body that is never dropped shows as a world that is never dropped.
                let (_world, data) = (&world, payload.slice(start..length.min(start + size)));
                async move {
                    if !pause.is_zero() {
                        sleep(pause).await;
                    }
                    Ok::<_, BoxError>(Frame::data(data))
                }
            });
            ReplayBody::new(StreamBody::new(frames))
        }
    }
}

/// The body must be that of the version in its head, whole or up to an error.
async fn read(world: &World, call: usize, response: Response<ResponseBody>) {
    let version =
        |tag: &http::HeaderValue| tag.to_str().unwrap().trim_matches('"').parse().unwrap();
    let whole = match response.headers().get("etag") {
        Some(tag) => object(call, version(tag)),
        None => EVENTS.into(),
    };
    let (length, mut left, mut body) = (whole.len() as u32, whole, response.into_body());
    world.ledger().entries[call].is_read = true;
    let before = world.ledger().entries[call].requests;
    let is_right = async {
        while let Some(frame) = body.frame().await {
            let Ok(frame) = frame else {
                return true;
            };
            let data = frame.into_data().unwrap();
            if !left.starts_with(&data) {
                return false;
            }
            left = left.slice(data.len()..);
        }
        left.is_empty()
    };
    // Only the resuming layer ends a body that stalls.
    let resumes = world.features.resumes;
    let is_right = timeout(
        Duration::from_secs(if resumes { 3_600 } else { 1 }),
        is_right,
    )
    .await;

    let ledger = &mut *world.ledger();
    let further = ledger.entries[call].requests - before;
    ledger.step(call, ("read", left.len()));
    if further > 0 {
        ledger.count("resumed");
    }
    ledger.check(call, is_right != Ok(false), Breach::AlteredResponse);
    ledger.check(call, is_right.is_ok() || !resumes, Breach::EndedLate);
    // Each 64 KiB allows 4 breaks and 8 short parts, each KiB one more, and each of those is retried.
    // Each of the three events allows 4 breaks too.
    let parts = match length == EVENTS.len() as u32 {
        true => 16,
        false => 12 * (1 + length / 65_536) + length / 1_024,
    };
    ledger.check(
        call,
        further <= parts * MOST_ATTEMPTS,
        Breach::TooManyAttempts,
    );
}

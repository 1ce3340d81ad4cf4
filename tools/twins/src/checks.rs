//! What must hold of a world and its twin.
//!
//! | Check | What must hold |
//! |---|---|
//! | `Bystanders` | Calls with no fault of their own succeed as often as in the twin, within half a point and chance. |
//! | `Recovery` | Calls that are made well after an outage succeed as often as if there had been none. |
//! | `IdleServer` | A server that would accept the waiting calls gets at least half of what it could take. |
//! | `Overload` | Successes reach 90% of the server's capacity. |
//! | `Load` | Requests, logins, lookups, health checks and clients are bounded, and stop when no call needs them. |
//! | `Work` | A call is polled about as often among ten times as many. |
//!
//! A bad call's first attempt counts as a turn that the server has got.

use std::collections::BTreeMap;

use crate::run::{AFTERWARDS, Run};
use crate::world::{Fault, Feature, Name, Quota, Stated, World};

/// A difference of this many standard deviations comes by chance in one world of 100,000.
const CHANCE: f64 = 4.3;
/// The default of `Pacing::max_wait`.
const MAX_WAIT: f64 = 3_600.0;
/// The default of `Policy::total_timeout`.
const TOTAL_TIMEOUT: f64 = 45.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Check {
    /// Calls that have no fault of their own succeed as often as in the twin.
    Bystanders,
    /// Calls that are made well after an outage succeed as often as if there had been none.
    Recovery,
    /// A server that would accept the waiting calls gets at least half of what it could take.
    IdleServer,
    /// An overloaded server's successes reach 90% of its capacity.
    Overload,
    /// Requests, logins, lookups, health checks and clients are bounded, and stop when no call needs them.
    Load,
    /// The work is linear in the calls.
    Work,
}

/// The first check that fails, and the figures that show it.
pub fn harm(world: &World) -> Option<(Check, String)> {
    let on = Run::of(world, None);
    let found = |check, harm: Option<String>| Some((check, harm?));
    found(Check::Bystanders, bystanders(world, &on))
        .or_else(|| found(Check::Recovery, recovery(world, &on)))
        .or_else(|| found(Check::IdleServer, idle_server(world, &on)))
        .or_else(|| found(Check::Overload, overload(world, &on)))
        .or_else(|| found(Check::Load, load(world, &on)))
        .or_else(|| found(Check::Work, work(world, &on)))
}

/// Whether the manual's limits say that the feature which is off in the twin may cost this call.
fn is_excused(world: &World, on: &Run, call: u32) -> bool {
    let (features, start) = (world.features, world.start_of(call));
    let ended = &on.calls[call as usize];
    match world.off {
        // Some servers ban a client that keeps asking.
        Feature::Pacing if on.log.has_wait_in(start..ended.at) => true,
        // The twin does not keep to the limits that the user has stated.
        Feature::Pacing | Feature::Fleet => {
            (features.at_most.is_some()
                || features.max_in_flight.is_some() && world.off == Feature::Pacing)
                && (world.deadline_of(call).is_some()
                    || ended.at - start >= MAX_WAIT
                    || world
                        .outage_times()
                        .is_some_and(|(from, _)| (start..ended.at).contains(&from)))
        }
        // The breaker is there to reject calls while their origin or route is down, until a probe is answered.
        Feature::Breaker => world.outage_times().is_some_and(|(_, to)| {
            let outage = world.outage.unwrap();
            start < to + 1.0 + world.longest_latency() * 1.1
                && outage.share.is_none()
                && (!outage.is_of_route || world.route_of(call) == 0)
        }),
        // The twin has its token from the start.
        Feature::Bearer => start < on.first_token(),
        _ => false,
    }
}

fn bystanders(world: &World, on: &Run) -> Option<String> {
    let twin = || Run::of(world, Some(world.off));
    loss(world, on, twin, |call| !is_excused(world, on, call))
}

/// The calls of the outage may take a part of a quota or of the budget afterwards, until their default total timeout.
fn recovery(world: &World, on: &Run) -> Option<String> {
    let (from, to) = world.outage_times()?;
    let over = to + (to - from) / 4.0 + TOTAL_TIMEOUT + 2.0 * world.longest_latency();
    let twin = || {
        Run::of(
            &World {
                outage: None,
                ..world.clone()
            },
            None,
        )
    };
    loss(world, on, twin, |call| world.start_of(call) >= over)
}

/// The figures, if more good calls fail than in the `twin`, of those that `count`.
fn loss(
    world: &World,
    on: &Run,
    twin: impl FnOnce() -> Run,
    count: impl Fn(u32) -> bool,
) -> Option<String> {
    let calls: Vec<_> = (0..world.calls.count)
        .filter(|call| !world.is_bad(*call) && count(*call))
        .map(|it| it as usize)
        .collect();
    // With so few failures, no twin could be better by more than chance.
    if calls.iter().filter(|it| !on.calls[**it].is_success).count() as f64 <= CHANCE * CHANCE {
        return None;
    }
    let off = twin();
    let (mut lost, mut gained, mut outcomes) = (0.0, 0.0, BTreeMap::new());
    for &call in &calls {
        match (on.calls[call].is_success, off.calls[call].is_success) {
            (true, false) => gained += 1.0,
            (false, true) => {
                lost += 1.0;
                *outcomes
                    .entry(on.calls[call].outcome.map(|it| it.as_str()))
                    .or_insert(0) += 1;
            }
            _ => {}
        }
    }
    let allowed = 0.005 * calls.len() as f64 + CHANCE * f64::sqrt(lost + gained);
    (lost - gained > allowed).then(|| {
        format!(
            "of {}, {lost} are lost and {gained} gained: {outcomes:?}",
            calls.len()
        )
    })
}

/// The calls a second that the server could take from one owner of a quota, within the user's limits.
fn could_take(world: &World) -> f64 {
    let (features, latency) = (world.features, world.longest_latency());
    let cost = |has_costs| if has_costs { 3.0 } else { 1.0 };
    let is_slow = world
        .replicas
        .and_then(|it| it.faulty)
        .is_some_and(|it| matches!(it.1, Fault::Slow | Fault::Silent))
        || world.bad_few.is_some_and(|it| it.fault == Fault::Silent)
        || (world.outage).is_some_and(|it| matches!(it.fault, Fault::Slow | Fault::Silent));
    // In other worlds, retries, lookups and answers that are kept take a part of the stated limits.
    let is_plain = world.quota.is_none()
        && world.noise.is_none()
        && world.bad_few.is_none()
        && world.lookups.is_none()
        && world.calls.answers.is_none()
        && world.replicas.is_none_or(|it| it.faulty.is_none())
        && !is_slow;
    let limits = [
        world
            .quota
            .map(|it| f64::from(it.size) / it.window / cost(it.has_costs)),
        world.capacity.map(|it| it.rate),
        (world.places).map(|(places, _)| {
            if is_slow {
                0.0
            } else {
                f64::from(places) / latency
            }
        }),
        features
            .at_most
            .filter(|_| features.pacing)
            .map(|it| f64::from(it) / if is_plain { 1.0 } else { 8.0 }),
        // An attempt that hangs, or an answer that is kept, holds its place for longer.
        (features.max_in_flight.filter(|_| features.pacing)).map(|it| {
            if is_slow {
                0.0
            } else if is_plain {
                it as f64 / (latency + 0.002)
            } else {
                it as f64 / (latency + 1.0) / 4.0
            }
        }),
    ];
    limits.into_iter().flatten().fold(f64::INFINITY, f64::min)
}

fn idle_server(world: &World, on: &Run) -> Option<String> {
    // Excused: the counts that come with such answers are out of date.
    let is_counted = |it: &Quota| matches!(it.stated, Stated::Rightly | Stated::Stale);
    if world
        .quota
        .filter(is_counted)
        .is_some_and(|it| world.longest_latency() >= it.window / 2.0)
    {
        return None;
    }
    // With a limit on attempts in flight, they leave in waves that are an answer apart.
    let most = world.places.map(|it| it.0 as usize);
    let wave =
        (most.or(world.features.max_in_flight)).map_or(0.0, |_| world.longest_latency() * 1.1);
    let window = world
        .quota
        .map_or(0.0, |it| it.window * 3.0)
        .max(10.0)
        .max(wave);
    let spent = world
        .quota
        .and_then(|it| it.spent_for)
        .map(|until| (0.0, until));
    // A fallback has a quota of its own, so the calls have to wait only while that tier fails too.
    let spent = match world.replicas.filter(|it| it.has_fallback) {
        Some(_) => (spent.zip(world.fallback_fault_times()))
            .map(|((_, until), (from, to))| (from, to.min(until))),
        None => spent,
    };
    let is_settled = |from: f64, owner: u32| {
        let mut gaps = world
            .outage_times()
            .into_iter()
            .chain(spent.filter(|_| owner == 0));
        gaps.all(|(start, end)| {
            from + window <= start || from >= end + f64::max(5.0, (end - start) / 4.0)
        })
    };
    // A call that has never been sent has no wait or backoff of its own.
    let stays: Vec<_> = (0..world.calls.count)
        .filter(|it| !world.is_bad(*it))
        .map(|call| {
            let left = on
                .log
                .first_sent
                .get(&call)
                .copied()
                .unwrap_or(on.calls[call as usize].at);
            (world.start_of(call), left, on.owners[call as usize])
        })
        .filter(|(from, to, _)| to - from >= window)
        .collect();
    let starts = (0..).map(|step| 5.0 + on.first_token() + f64::from(step) * window / 2.0);
    starts
        .take_while(|from| stays.iter().any(|(_, to, _)| *to > from + window))
        .filter(|from| !on.log.has_wait_in(*from..from + window))
        .find_map(|from| {
            let waiting = stays
                .iter()
                .filter(|it| it.0 <= from && it.1 > from + window && is_settled(from, it.2))
                .count() as f64;
            let count = |until| on.log.accepted.partition_point(|at| *at < until) as f64;
            // Nothing tells a bad call from the others before its first attempt, so that takes a turn.
            let is_turn = |(call, at): &(&u32, &f64)| {
                world.is_bad(**call) && (from..from + window).contains(*at)
            };
            let served = count(from + window) - count(from)
                + on.log.first_sent.iter().filter(is_turn).count() as f64;
            let could = (could_take(world) * window).min(served + waiting)
                * (1.0 - world.noise.unwrap_or(0.0));
            (waiting > 0.0 && served + 2.0 < could / 2.0).then(|| {
                format!("from {from} s it gets {served} of {could:.0}, while {waiting} wait")
            })
        })
}

fn overload(world: &World, on: &Run) -> Option<String> {
    let (capacity, offered) = (world.capacity?.rate, world.calls.rate?);
    let is_alone = world.quota.is_none()
        && world.outage.is_none()
        && world.noise.is_none()
        && world.longest_latency() == world.calls.latency
        && world.calls.burst.is_none()
        && world.bad_few.is_none();
    let features = world.features;
    let is_limited = features.at_most.is_some() || features.max_in_flight.is_some();
    let has_faulty = world.replicas.is_some_and(|it| it.faulty.is_some());
    let end = world.start_of(world.calls.count);
    // The first timeouts take a second to come, and the queue that they leave takes as long to drain as it is long.
    let from = 2.0 + offered / capacity + world.logins.map_or(0.0, |it| it.latency);
    if !features.pacing || !is_alone || is_limited || has_faulty || end < from + 2.0 {
        return None;
    }
    let successes = on
        .calls
        .iter()
        .filter(|it| it.is_success && (from..end).contains(&it.at));
    let share = successes.count() as f64 / (capacity.min(offered) * (end - from));
    (share < 0.9).then(|| format!("its successes reach {:.0}% of its capacity", share * 100.0))
}

fn load(world: &World, on: &Run) -> Option<String> {
    let (log, end, calls) = (&on.log, on.end(), f64::from(world.calls.count));
    let bad = (0..world.calls.count)
        .filter(|it| world.is_bad(*it))
        .count() as f64;
    let endpoints = world.replicas.map_or(1.0, |it| f64::from(it.count) + 1.0);
    // The default budget, the probes of a circuit, the attempt after a wait for readiness, and with
    // pacing the refusals that find its limit.
    let refusals = if world.features.pacing {
        4.0 * bad + 2.0 * calls
    } else {
        0.0
    };
    let requests = 1.2 * calls
        + 250.0
        + 20.0 * (end + 1.0) * (endpoints / 8.0).ceil()
        + refusals
        + world.logins.map_or(0.0, |_| calls)
        + world.features.wait_for_ready.map_or(0.0, |_| calls)
        + log.lookups.len() as f64;
    let is_rotating = world
        .replicas
        .is_some_and(|it| it.name == Some(Name::Rotates));
    let clients = 2.0 + endpoints * if is_rotating { 1.0 + end / 60.0 } else { 1.0 };
    let rows = [
        ("requests", &log.requests, requests),
        ("logins", &log.logins, 2.0 * (5.0 + end)),
        ("lookups", &log.lookups, 16.0 * calls),
        (
            "health checks",
            &log.checks,
            (end + 60.0) * (20.0 + endpoints),
        ),
    ];
    // Each member has its own budget, circuits, tokens and clients.
    let members = f64::from(world.members());
    let excess = rows.into_iter().find_map(|(name, times, most)| {
        let late = times
            .iter()
            .filter(|at| **at > end + AFTERWARDS / 2.0)
            .count();
        (late > 0 || times.len() as f64 > most * members).then(|| {
            format!(
                "{} {name}, {late} of them long after the last call",
                times.len()
            )
        })
    });
    excess.or_else(|| {
        (f64::from(log.clients) > clients * members)
            .then(|| format!("{} clients are made", log.clients))
    })
}

/// The polls of a call stand in for its CPU time. A world is run at ten times its size if they are
/// many, and else one in 50 is.
fn work(world: &World, on: &Run) -> Option<String> {
    let polls = |run: &Run| {
        run.calls.iter().map(|it| f64::from(it.polls)).sum::<f64>() / run.calls.len() as f64
    };
    if world.capacity.is_some() || (polls(on) < 25.0 && !world.seed.is_multiple_of(50)) {
        return None;
    }
    let mut larger = world.clone();
    larger.calls.count *= 10;
    let (before, after) = (polls(on), polls(&Run::of(&larger, None)));
    (after > 3.0 * before + 25.0).then(|| {
        format!("a call is polled {before:.0} times, and {after:.0} among ten times as many")
    })
}

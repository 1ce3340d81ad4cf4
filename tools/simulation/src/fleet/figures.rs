//! What is measured in a fleet's run. Shares are in percent, and times in seconds.

use std::ops::Range;

use super::load::{FAULT_AT, Load, Run, Sent};

pub type Figure = fn(&Load, &Run) -> f64;

/// The most that any `span` holds of these times and amounts.
fn peak(events: impl Iterator<Item = (f64, f64)>, span: f64) -> f64 {
    let mut events: Vec<_> = events.collect();
    events.sort_by(|a, b| a.0.total_cmp(&b.0));
    let (mut first, mut sum, mut most) = (0, 0.0, 0.0_f64);
    for (time, amount) in &events {
        sum += amount;
        while time - events[first].0 > span - 1e-6 {
            (sum, first) = (sum - events[first].1, first + 1);
        }
        most = most.max(sum);
    }
    most
}

fn fullest(load: &Load, run: &Run, time: fn(&Sent) -> f64, span: f64) -> f64 {
    let most = peak(run.requests.iter().map(|it| (time(it), it.cost)), span);
    100.0 * most / (load.rate() * span)
}

pub fn fullest_as_sent(load: &Load, run: &Run) -> f64 {
    fullest(load, run, |it| it.at, load.limit().1)
}

pub fn fullest_at_server(load: &Load, run: &Run) -> f64 {
    fullest(load, run, |it| it.arrived, load.limit().1)
}

pub fn fullest_ten_seconds(load: &Load, run: &Run) -> f64 {
    fullest(load, run, |it| it.arrived, 10.0)
}

/// Of the limit, until the last request is sent.
pub fn used(load: &Load, run: &Run) -> f64 {
    let accepted = run.requests.iter().filter(|it| it.is_accepted);
    let end = run.requests.iter().map(|it| it.at).fold(0.0, f64::max);
    100.0 * accepted.map(|it| it.cost).sum::<f64>() / (load.rate() * end)
}

/// Of the requests after each member's first answer, as in the grid of quotas.
pub fn refused(_: &Load, run: &Run) -> f64 {
    let later = || run.requests.iter().filter(|it| it.is_later);
    100.0 * later().filter(|it| !it.is_accepted).count() as f64 / later().count().max(1) as f64
}

pub fn failures(_: &Load, run: &Run) -> f64 {
    run.failures as f64
}

/// The time of the slowest member over that of the fastest.
pub fn spread(_: &Load, run: &Run) -> f64 {
    let ends = || run.ends.iter().copied();
    ends().fold(0.0, f64::max) / ends().fold(f64::INFINITY, f64::min)
}

pub fn commands_a_second(load: &Load, run: &Run) -> f64 {
    let of = |member| run.commands.iter().filter(move |it| it.0 == member);
    let peaks = (0..load.members).map(|member| peak(of(member).map(|it| (it.1, 1.0)), 1.0));
    peaks.fold(0.0, f64::max)
}

/// Those that come more than a heartbeat after their member's last call.
pub fn idle_commands(_: &Load, run: &Run) -> f64 {
    let is_idle =
        |(member, at): &&(usize, f64)| run.ends.get(*member).is_some_and(|end| *at > end + 0.5);
    run.commands.iter().filter(is_idle).count() as f64
}

/// The longest that a member sends nothing, from the fault on, beyond the even gap between its turns.
pub fn stall(load: &Load, run: &Run) -> f64 {
    let mut times = vec![Vec::new(); load.members + 1];
    run.requests
        .iter()
        .for_each(|it| times[it.member].push(it.at));
    times.iter_mut().for_each(|it| it.sort_by(f64::total_cmp));
    let pairs = times[..load.members].iter().flat_map(|it| it.windows(2));
    let gaps = pairs.filter(|it| it[1] > FAULT_AT).map(|it| it[1] - it[0]);
    gaps.fold(0.0, f64::max) - load.members as f64 / load.rate()
}

/// The longest wait of an interactive call, less one turn.
pub fn interactive_wait(load: &Load, run: &Run) -> f64 {
    let longest = run
        .interactive_waits
        .iter()
        .map(|it| it.end - it.start)
        .reduce(f64::max);
    longest.expect("no interactive call has ended") - 1.0 / load.rate()
}

/// The most requests that are sent while an interactive call waits.
pub fn turns_waited(_: &Load, run: &Run) -> f64 {
    let others = |wait: &Range<f64>| {
        run.requests
            .iter()
            .filter(|it| wait.start < it.at && it.at < wait.end)
            .count()
    };
    run.interactive_waits
        .iter()
        .map(others)
        .max()
        .expect("no interactive call has ended") as f64
}

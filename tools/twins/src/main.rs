//! Twin runs: each seed's world runs with the features that it drew, and again with one of them off.
//! No feature may cost a call that has no fault of its own.
//!
//! A finding is shrunk and printed. Pass it to `--world` to run it again.

mod checks;
mod client;
mod run;
mod server;
mod world;

use std::process::ExitCode;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use clap::Parser;

use self::checks::{Check, harm};
use self::run::Run;
use self::world::World;

#[derive(Parser)]
struct Options {
    #[arg(long, default_value_t = 1_000)]
    seeds: u64,
    #[arg(long, default_value_t = 0)]
    first: u64,
    #[arg(long, default_value_t = 1)]
    threads: usize,
    /// Prints each finding as it was drawn, which is quicker.
    #[arg(long)]
    no_shrinking: bool,
    /// Also prints what happens in the first world, second by second.
    #[arg(long)]
    timeline: bool,
    /// Also prints each request of the first world, and what the server does with it.
    #[arg(long)]
    requests: bool,
    /// Checks nothing, and prints what each world loses. That also shows what a change costs in both twins.
    #[arg(long)]
    losses: bool,
    /// Runs this world alone.
    #[arg(long, value_parser = |text: &str| serde_json::from_str::<World>(text))]
    world: Option<World>,
}

fn main() -> ExitCode {
    let options = Options::parse();
    let (next, findings) = (AtomicU64::new(0), AtomicU64::new(0));
    let seeds = if options.world.is_some() {
        1
    } else {
        options.seeds
    };
    let world_at = |index| {
        let drawn = || World::draw(options.first + index);
        options.world.clone().unwrap_or_else(drawn)
    };
    if options.timeline {
        Run::of(&world_at(0), None).print_timeline();
    }
    if options.requests {
        Run::of(&world_at(0), None).print_requests();
    }
    let search = || {
        for index in
            std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|it| *it < seeds)
        {
            let world = world_at(index);
            if options.losses {
                Run::of(&world, None).print_losses(&world);
            } else if let Some((check, figures)) = harm(&world) {
                let (world, figures) = match options.no_shrinking {
                    true => (world, figures),
                    false => shrink(world, check, figures),
                };
                println!("{check:?}: {figures}\n{}", to_json(&world));
                findings.fetch_add(1, Relaxed);
            }
        }
    };
    thread::scope(|scope| (0..options.threads).for_each(|_| _ = scope.spawn(search)));
    let findings = findings.into_inner();
    println!("{findings} findings in {seeds} worlds");
    ExitCode::from(u8::from(findings > 0))
}

/// Takes parts out of a `world` for as long as the same `check` fails.
fn shrink(mut world: World, check: Check, mut figures: String) -> (World, String) {
    let mut kept = 0;
    while let Some(simpler) = world.simpler().into_iter().nth(kept) {
        match harm(&simpler).filter(|(other, _)| *other == check) {
            Some((_, found)) => (world, figures) = (simpler, found),
            None => kept += 1,
        }
    }
    (world, figures)
}

/// Without the parts that it lacks.
fn to_json(world: &World) -> serde_json::Value {
    fn prune(value: &mut serde_json::Value) {
        if let Some(fields) = value.as_object_mut() {
            fields.retain(|_, field| !field.is_null() && *field != false);
            fields.values_mut().for_each(prune);
        }
    }
    let mut json = serde_json::to_value(world).unwrap();
    prune(&mut json);
    json
}

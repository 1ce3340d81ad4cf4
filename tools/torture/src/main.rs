//! Checks the five promises where features meet, on paused time and with an in-memory ledger.
//!
//! ```sh
//! cargo run --release -p torture -- --seeds 250000
//! ```
//!
//! One seed fixes a whole world: its settings, its stack, its calls and its faults. So a breach
//! repeats exactly with `--first SEED --seeds 1 --trace`.
//!
//! Each seed draws a stack and its settings from every feature, and makes 400 calls to in-memory servers on
//! paused time, at a rate from one a minute upward. It makes side calls, logins, lookups and health checks,
//! reloads the policy, replaces the endpoints, drops calls, stops polling them or leaves their bodies
//! unread, and may shut down. Servers redirect, and commit late. Some side calls go to another origin with
//! the same path. A ledger checks the five promises, that no credential reaches an origin that it was not
//! meant for, that no waiter is stranded, and that queues, tokens, replay memory and endpoints all come
//! back.

mod caller;
mod ledger;
mod lookup;
mod recovery;
mod server;
mod settings;
mod side;
mod stack;
mod tokens;
mod world;

use std::process::ExitCode;
use std::thread;

use clap::Parser;

use self::ledger::Totals;
use self::stack::Sabotage;

#[derive(Parser)]
struct Options {
    #[arg(long, default_value = "0")]
    first: u64,
    /// Each seed makes 400 calls
    #[arg(long, default_value = "100")]
    seeds: u64,
    #[arg(long, default_value = "2", value_parser = clap::value_parser!(u16).range(1..))]
    threads: u16,
    /// Breaks one promise on purpose, to show that the checks can fail
    #[arg(long)]
    sabotage: Option<Sabotage>,
    /// Prints all that happens
    #[arg(long)]
    trace: bool,
}

fn main() -> ExitCode {
    let options = &Options::parse();
    let share = |offset| {
        let seeds = (options.first..options.first.saturating_add(options.seeds)).skip(offset);
        let worlds = seeds
            .step_by(options.threads.into())
            .map(|seed| world::run(seed, options));
        worlds.fold(Totals::default(), Totals::plus)
    };
    let totals = thread::scope(|scope| {
        let threads = (0..options.threads.into()).map(|offset| scope.spawn(move || share(offset)));
        let shares = threads
            .collect::<Vec<_>>()
            .into_iter()
            .map(|thread| thread.join().unwrap());
        shares.fold(Totals::default(), Totals::plus)
    });
    for (what, count) in &totals.counts {
        println!("{what}: {count}");
    }
    for (breach, (count, seed, call)) in &totals.breaches {
        println!("breach {breach:?}: {count}, first in seed {seed}, call {call}");
    }
    println!("fingerprint: {:016x}", totals.fingerprint);
    ExitCode::from(u8::from(!totals.breaches.is_empty()))
}

//! Checks the five promises against a ledger, through a relay and a server that fail on purpose.
//!
//! ```sh
//! cargo run --release -p chaos -- --calls 1000000
//! ```
//!
//! Concurrent clients send GETs, PUTs, and POSTs with and without keys, with empty, whole and streamed
//! bodies, over HTTP/1, HTTP/2 and gRPC, with and without endpoints, discovery, the breaker, pacing and
//! hedging. Two relays and a ledger server refuse, reset, cut, stall, ask for waits and shut down, and a
//! signer sometimes fails with `NotSent`. Half the clients take a 429 as proof. Other clients meet late
//! commits, redirects and side calls with the same path, or leave bodies unread. A quarter of the calls go
//! through `Client` or the blocking client, and follow 307s and 303s, also to another host and to a closed
//! port. Afterwards the ledger must show that:
//!
//! - no write was applied twice, and no body was altered;
//! - no retry came before a wait that the client had seen;
//! - no credential reached an origin that it was not meant for;
//! - `may_have_applied` was never false for an applied write, and every success was applied;
//! - every call ended by its deadline, allowing 2 s for scheduling;
//! - no socket or task, and under 256 KiB of heap, was left over.
//!
//! The seed fixes the calls and the faults, but not how they interleave, so counts vary a little.

mod client;
mod hosts;
mod ledger;
mod one_line;
mod relay;
mod server;
mod stories;

use std::alloc::System;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use clap::Parser;
use tokio::runtime::Handle;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tower::BoxError;

use self::client::Clients;
use self::hosts::HOSTS;
use self::ledger::{Breach, Ledger};

#[global_allocator]
static HEAP: cap::Cap<System> = cap::Cap::new(System, usize::MAX);

/// The runtime's own caches stay below this, and a few bytes lost in each call of a long run do not.
const HEAP_SLACK: usize = 256 << 10;

#[derive(Parser)]
struct Options {
    #[arg(long, default_value = "20000")]
    calls: usize,

    /// Chooses the calls and the faults. How they interleave still varies.
    #[arg(long, default_value = "1")]
    seed: u64,

    #[arg(long, default_value = "128", value_parser = clap::value_parser!(u16).range(1..))]
    concurrency: u16,

    /// Makes every call through `Client` or the blocking client, and not a quarter of them
    #[arg(long)]
    only_client: bool,

    /// Repeats POSTs without a key too, to show that the checks can fail
    #[arg(long)]
    retry_everything: bool,
}

#[tokio::main(flavor = "multi_thread", worker_threads = 4)]
async fn main() -> Result<ExitCode, BoxError> {
    let options = Options::parse();
    let ledger = Arc::new(Ledger::new(options.calls, options.seed));
    let server = server::start(ledger.clone()).await?;
    let relay = relay::start((HOSTS[0], 0).into(), server, ledger.clone()).await?;
    relay::start((HOSTS[1], relay.port()).into(), server, ledger.clone()).await?;
    let (before, started) = (Resources::now(), Instant::now());

    let clients = Arc::new(Clients::new(
        relay,
        ledger.clone(),
        options.retry_everything,
        if options.only_client { 1.0 } else { 0.25 },
    )?);
    let mut callers = JoinSet::new();
    for first in 0..options.concurrency.into() {
        let clients = clients.clone();
        callers.spawn(async move {
            for id in (first..options.calls).step_by(options.concurrency.into()) {
                clients.call(id).await;
            }
        });
    }
    callers.join_all().await;
    let took = started.elapsed();
    drop(clients);

    let mut left = Resources::now().beyond(before);
    for _ in 0..200 {
        if left.is_nothing() {
            break;
        }
        sleep(Duration::from_millis(50)).await;
        left = Resources::now().beyond(before);
    }
    if !left.is_nothing() {
        ledger.breach(Breach::LeftOver);
    }

    println!(
        "{} calls in {took:.1?}, seed {}; left over: {left:?}",
        options.calls, options.seed
    );
    let breaches = ledger.audit();
    for (what, count) in ledger.counts() {
        println!("{what}: {count}");
    }
    println!("breaches: {breaches}");
    Ok(if breaches == 0 {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

#[derive(Clone, Copy, Debug)]
struct Resources {
    /// Always 0 where there is no `/dev/fd`.
    descriptors: usize,
    tasks: usize,
    heap_bytes: usize,
}

impl Resources {
    fn now() -> Self {
        Self {
            descriptors: std::fs::read_dir("/dev/fd").map_or(0, Iterator::count),
            tasks: Handle::current().metrics().num_alive_tasks(),
            heap_bytes: HEAP.allocated(),
        }
    }

    fn beyond(self, before: Self) -> Self {
        Self {
            descriptors: self.descriptors.saturating_sub(before.descriptors),
            tasks: self.tasks.saturating_sub(before.tasks),
            heap_bytes: self.heap_bytes.saturating_sub(before.heap_bytes),
        }
    }

    fn is_nothing(self) -> bool {
        self.descriptors == 0 && self.tasks == 0 && self.heap_bytes < HEAP_SLACK
    }
}

//! The time and the allocations that each retry layer adds to a bare in-memory service.
//!
//! `cargo bench --bench overhead [-- SHAPE]`. With `--instructions`, it counts those instead, which
//! needs valgrind. For a profiler, `-- SHAPE --only N` makes a million calls, or `$CALLS`, through
//! the contender in column N, counted from 0 for the bare service.
//!
//! - **Equal features** is `Timeout(Retry(Timeout(inner)))`, with a policy that clones the request and has
//!   a `TpsBudget`. In the row of endpoints, `inner` is tower's peak-EWMA balancer behind a `Buffer`.
//! - **Streamed:** ours records the body as it is sent. tower's stack collects it first, as its users must.
//!
//! To profile one shape: `CALLS=20000 valgrind --tool=callgrind BINARY SHAPE --only 1`.

mod common;
mod overhead {
    pub mod instructions;
    pub mod peers;
    pub mod shapes;
}

use std::time::Duration;

use tokio::runtime::{Builder, Runtime};
use tokio::time::Instant;

use self::common::{interleave, median};
use self::overhead::peers::{Contender, NAMES};
use self::overhead::shapes::{self, Shape};

const ROUNDS: usize = 101;
const BATCH: Duration = Duration::from_millis(4);

fn main() {
    let arguments: Vec<_> = std::env::args()
        .skip(1)
        .filter(|word| word != "--bench" && word != "--instructions")
        .collect();
    let wanted = |shape: &Shape| {
        arguments
            .first()
            .is_none_or(|name| shape.name.contains(name))
    };
    if let [_, _, column] = &arguments[..] {
        let shape = shapes::all()
            .into_iter()
            .find(wanted)
            .expect("no such shape");
        let contender = &shape.contenders[column.parse::<usize>().expect("not a column")];
        let calls = std::env::var("CALLS").map_or(1_000_000, |calls| calls.parse().unwrap());
        return runtime(1).block_on(async { tokio::spawn(contender(calls)).await.unwrap() });
    }

    if std::env::args().any(|word| word == "--instructions") {
        return overhead::instructions::print_table(shapes::all().into_iter().filter(wanted));
    }

    println!(
        "| Shape | {} | Ours over equal features |",
        NAMES.join(" | ")
    );
    println!("|---|{}---|", "---|".repeat(NAMES.len()));
    for shape in shapes::all().into_iter().filter(wanted) {
        let runtime = runtime(shape.threads);
        let nanos =
            |index: usize, calls| time(&runtime, shape.threads, &shape.contenders[index], calls);
        let batch = |index| {
            (BATCH.as_nanos() as f64 / nanos(index, 200)).max(4.0) as usize * shape.threads.pow(2)
        };
        let batches: Vec<_> = (0..shape.contenders.len()).map(batch).collect();
        let times = interleave(ROUNDS, batches.len(), |index| nanos(index, batches[index]));
        let added = |index: usize| {
            median(
                times[index]
                    .iter()
                    .zip(&times[0])
                    .map(|(time, bare)| time - bare),
            )
        };

        let bare = allocations(&shape.contenders[0]);
        print!(
            "| {} | {:.0} ns, {bare:.0} |",
            shape.name,
            median(times[0].clone())
        );
        for index in 1..NAMES.len() {
            match shape.contenders.get(index) {
                Some(contender) => {
                    print!(
                        " +{:.0} ns, +{:.0} |",
                        added(index),
                        allocations(contender) - bare
                    )
                }
                None => print!(" - |"),
            }
        }
        println!(" {:.2} |", added(1) / added(2));
    }
}

fn runtime(threads: usize) -> Runtime {
    let mut builder = if threads == 1 {
        Builder::new_current_thread()
    } else {
        Builder::new_multi_thread()
    };
    builder
        .worker_threads(threads)
        .enable_time()
        .build()
        .unwrap()
}

/// The nanoseconds of one call, with a task on each thread making `calls` of them.
fn time(runtime: &Runtime, threads: usize, contender: &Contender, calls: usize) -> f64 {
    runtime.block_on(async {
        let started = Instant::now();
        let tasks: Vec<_> = (0..threads)
            .map(|_| tokio::spawn(contender(calls)))
            .collect();
        futures_util::future::try_join_all(tasks).await.unwrap();
        started.elapsed().as_nanos() as f64 / calls as f64
    })
}

fn allocations(contender: &Contender) -> f64 {
    const CALLS: usize = 200;
    let runtime = runtime(1);
    allocation_counter::measure(|| runtime.block_on(contender(CALLS))).count_total as f64
        / CALLS as f64
}

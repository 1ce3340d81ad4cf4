//! Shows that a hostile header costs time linear in its length.
//!
//! `cargo bench --bench parsers` times a call whose answer has such a header, at 8 and at 64 KiB.

mod common;

use std::future::ready;

use futures_util::FutureExt;
use http::{HeaderValue, Request, Response};
use tokio::time::Instant;
use tower::{Layer, ServiceExt, service_fn};
use tower_safe_retry::{Policy, SafeRetryLayer};

use self::common::{interleave, median};

/// Each header, and a piece that is repeated to fill it. `#` becomes a counter.
const CASES: [(&str, &str); 12] = [
    ("retry-after", "9"),
    ("retry-after", "1,"),
    ("retry-after", "1s"),
    ("retry-after", "Mon,"),
    ("retry-after", "2026-01-01T00:00:00+"),
    ("date", "Sun, "),
    ("x-ratelimit-reset", "0.0,"),
    ("x-should-retry", " ,"),
    ("ratelimit", "a;r=0;t=1,"),
    ("ratelimit", "k#=1,"),
    ("ratelimit", "k#;"),
    ("grpc-status-details-bin", "GgQKABIA"),
];

fn main() {
    println!("| Header | Piece | 64 KiB | Over 8 KiB |\n|---|---|---|---|");
    for (name, piece) in CASES {
        let values = [8 << 10, 64 << 10].map(|length| {
            let pieces =
                (0..).flat_map(|count: u32| piece.replace('#', &count.to_string()).into_bytes());
            HeaderValue::try_from(pieces.take(length).collect::<Vec<_>>()).unwrap()
        });
        let times = interleave(51, 2, |index| micros(name, &values[index]));
        let [short, long] = [0, 1].map(|index| median(times[index].clone()));
        println!(
            "| {name} | `{piece}` | {long:.0} µs | {:.1} |",
            long / short
        );
    }
}

fn micros(name: &str, value: &HeaderValue) -> f64 {
    let server =
        service_fn(|_| ready(Response::builder().status(429).header(name, value).body(())));
    let client = SafeRetryLayer::new(Policy::new().max_attempts(1)).layer(server);
    let content_type = if name.starts_with("grpc") {
        "application/grpc"
    } else {
        "text/plain"
    };
    let request = Request::get("/")
        .header("content-type", content_type)
        .body(())
        .unwrap();
    let started = Instant::now();
    assert!(
        client
            .oneshot(request)
            .now_or_never()
            .is_some_and(|answer| answer.is_ok())
    );
    started.elapsed().as_secs_f64() * 1e6
}

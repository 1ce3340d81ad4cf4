//! Memory under large uploads, many origins, and many calls that sleep or are held.
//!
//! `cargo bench --bench memory`. Each case runs in a process of its own, so that its peak is its own.

use std::alloc::System;
use std::convert::Infallible;
use std::future::{pending, poll_fn, ready};
use std::process::Command;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::body::Body as AxumBody;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::{Request, Response, StatusCode};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, sleep};
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{
    Attempt, Backoff, Breaker, Endpoints, Overrides, Pacing, Policy, Priority, ReplayBody, Report,
    SafeRetryLayer,
};

#[global_allocator]
static HEAP: cap::Cap<System> = cap::Cap::new(System, usize::MAX);

const UPLOAD: u64 = 2 << 30;
const FRAME: usize = 64 << 10;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), BoxError> {
    match std::env::args().nth(1).as_deref() {
        Some("stream") => upload("2 GiB stream", stream(), 1).await?,
        Some("file") => {
            let file = tempfile::NamedTempFile::new()?;
            file.as_file().set_len(UPLOAD)?;
            upload("2 GiB file, sent twice", ReplayBody::file(&file).await?, 2).await?;
        }
        Some("incoming") => {
            for piece in [1, 100, 1_023, 1_024, 4_096, 5_000, 16_384, 100_000] {
                incoming(piece).await?;
            }
        }
        Some("origins") => origins().await?,
        Some("sleepers") => {
            for calls in [10_000, 100_000] {
                sleepers(calls).await;
            }
        }
        Some("held") => held(100_000).await?,
        Some("refusing") => {
            for count in [256, 1_024, 4_096] {
                refusing(count).await?;
            }
        }
        Some("paced") => {
            for (hosts, calls) in [
                (1, 10_000),
                (1, 100_000),
                (2_500, 10_000),
                (25_000, 100_000),
            ] {
                paced(hosts, calls, false).await?;
            }
            for calls in [10_000, 100_000] {
                paced(1, calls, true).await?;
            }
        }
        _ => {
            for case in [
                "stream", "file", "incoming", "origins", "sleepers", "held", "paced", "refusing",
            ] {
                assert!(
                    Command::new(std::env::current_exe()?)
                        .arg(case)
                        .status()?
                        .success()
                );
            }
        }
    }
    Ok(())
}

fn stream() -> ReplayBody {
    let frames =
        stream::repeat_with(|| Ok::<_, Infallible>(Frame::data(Bytes::from(vec![7; FRAME]))));
    ReplayBody::new(StreamBody::new(
        frames.take((UPLOAD / FRAME as u64) as usize),
    ))
}

/// The server is in this process, and fails until it has read the body `attempts` times.
async fn upload(name: &str, body: ReplayBody, attempts: u64) -> Result<(), BoxError> {
    static RECEIVED: AtomicU64 = AtomicU64::new(0);
    let drain = move |body: AxumBody| async move {
        let count = |data: Bytes| ready(Ok(_ = RECEIVED.fetch_add(data.len() as u64, Relaxed)));
        body.into_data_stream().try_for_each(count).await.unwrap();
        if RECEIVED.load(Relaxed) == attempts * UPLOAD {
            StatusCode::OK
        } else {
            StatusCode::SERVICE_UNAVAILABLE
        }
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let request = Request::put(format!("http://{}/", listener.local_addr()?)).body(body)?;
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(drain)).into_future());

    let client =
        SafeRetryLayer::default().layer(Client::builder(TokioExecutor::new()).build_http());
    assert_eq!(client.oneshot(request).await?.status(), StatusCode::OK);
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let resident = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:"))
        .unwrap_or("unknown");
    println!(
        "{name}: peak heap {:.1} MiB, peak resident {}",
        mib(HEAP.max_allocated()),
        resident.trim()
    );
    Ok(())
}

/// What the record of a proxied upload holds at most, when hyper reads it in pieces of this size.
///
/// That is the peak of the heap while it is read, less the peak with no record.
async fn incoming(piece: usize) -> Result<(), BoxError> {
    const LIMIT: usize = 1 << 20;
    let mut peaks = Vec::new();
    for limit in [0, LIMIT] {
        let read = service_fn(|request: Request<ReplayBody>| async {
            let (mut body, mut peak) = (request.into_body(), 0);
            while body.frame().await.transpose()?.is_some() {
                peak = peak.max(HEAP.allocated());
            }
            Ok::<_, BoxError>(Response::new(peak))
        });
        let proxy = SafeRetryLayer::new(Policy::new().replay_limit(limit)).layer(read);
        let (sender, mut peak) = tokio::sync::mpsc::unbounded_channel();
        let forward = hyper::service::service_fn(move |request: Request<hyper::body::Incoming>| {
            let (call, sender) = (
                proxy.clone().oneshot(request.map(ReplayBody::new)),
                sender.clone(),
            );
            async move {
                sender.send(*call.await?.body())?;
                Ok::<_, BoxError>(Response::new(String::new()))
            }
        });
        // The pipe holds one piece, so hyper reads no more than that at a time.
        let (mut near, far) = tokio::io::duplex(piece);
        let length = (2 * LIMIT).min(20_000 * piece);
        let upload = [
            format!("PUT / HTTP/1.1\r\ncontent-length: {length}\r\n\r\n").into_bytes(),
            vec![7; length],
        ]
        .concat();
        let before = HEAP.allocated();
        let server =
            hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(far), forward);
        tokio::select! {
            ended = server => return Err(format!("the server has ended: {ended:?}").into()),
            peak = async { near.write_all(&upload).await.ok()?; peak.recv().await } => {
                peaks.push(peak.ok_or("no answer")?.saturating_sub(before));
            }
        }
    }
    let ratio = peaks[1].saturating_sub(peaks[0]) as f64 / LIMIT as f64;
    println!(
        "an `Incoming` in pieces of {piece} bytes: the record holds {ratio:.2} times its limit"
    );
    assert!(ratio <= 2.0);
    Ok(())
}

/// Fails each call once.
fn flaky(request: Request<()>) -> std::future::Ready<Result<Response<()>, http::Error>> {
    let status = if request.extensions().get::<Attempt>().is_some() {
        200
    } else {
        503
    };
    ready(Response::builder().status(status).body(()))
}

/// On paused time no origin becomes idle, which is the worst case.
async fn origins() -> Result<(), BoxError> {
    tokio::time::pause();
    let client = SafeRetryLayer::new(Policy::new().backoff(Backoff::constant(Duration::ZERO)))
        .layer(service_fn(flaky));
    for origin in 0..1_000_000 {
        client
            .clone()
            .oneshot(Request::get(format!("http://host{origin}.test/")).body(())?)
            .await?;
    }
    println!(
        "1,000,000 origins: peak heap {:.1} MiB",
        mib(HEAP.max_allocated())
    );
    Ok(())
}

/// Each call is a task, which fails once, sleeps and succeeds. The time is the best of five runs.
async fn sleepers(calls: usize) {
    const BACKOFF: Duration = Duration::from_secs(10);
    let client = SafeRetryLayer::new(
        Policy::new()
            .budget(None)
            .backoff(Backoff::constant(BACKOFF)),
    )
    .layer(service_fn(flaky));
    let (mut best, mut held) = (Duration::MAX, 0);
    for _ in 0..5 {
        let (before, started) = (HEAP.allocated(), std::time::SystemTime::now());
        tokio::time::pause();
        let due = Instant::now() + BACKOFF;
        let call = |_| {
            let request = Request::get("http://orders.test/v1/orders")
                .header("accept", "*/*")
                .body(());
            tokio::spawn(tower::Service::call(&mut client.clone(), request.unwrap()))
        };
        let tasks: Vec<_> = (0..calls).map(call).collect();
        sleep(BACKOFF / 2).await;
        held = HEAP.allocated() - before;
        for task in tasks {
            assert_eq!(
                Report::of(&task.await.unwrap().unwrap()).map(Report::attempts),
                Some(2)
            );
        }
        assert!(Instant::now() >= due);
        tokio::time::resume();
        best = best.min(started.elapsed().unwrap());
    }
    println!(
        "{calls} calls asleep: {} bytes and {} ns each",
        held / calls,
        best.as_nanos() / calls as u128
    );
}

/// Each call is a task that an open breaker holds. No probe is due, so no call leaves.
async fn held(calls: usize) -> Result<(), BoxError> {
    const HOUR: Duration = Duration::from_secs(3_600);
    static POLLS: AtomicU64 = AtomicU64::new(0);
    tokio::time::pause();
    let breaker = Breaker::new().failures(1).probe_interval(HOUR, HOUR);
    let layer = SafeRetryLayer::new(Policy::new().breaker(breaker.hold_for(HOUR).max_held(calls)));
    let post = || Request::post("http://orders.test/v1/orders").body(());
    layer.layer(service_fn(flaky)).oneshot(post()?).await?;

    let client = layer.layer(service_fn(|_| pending::<Result<Response<()>, BoxError>>()));
    let before = HEAP.allocated();
    for _ in 0..calls {
        let mut call = Box::pin(tower::Service::call(&mut client.clone(), post()?));
        tokio::spawn(poll_fn(move |cx| {
            POLLS.fetch_add(1, Relaxed);
            call.as_mut().poll(cx)
        }));
    }
    sleep(Duration::from_millis(1)).await;
    let (bytes, polls) = (HEAP.allocated() - before, POLLS.load(Relaxed));
    sleep(Duration::from_secs(10)).await;
    println!(
        "{calls} calls held: {} bytes each, and {} wake-ups in 10 s",
        bytes / calls,
        POLLS.load(Relaxed) - polls
    );
    Ok(())
}

/// Each call is a task that waits for `at_most`, at one of so many hosts, and then succeeds.
/// If it `is_mixed`, the calls have priorities and costs.
async fn paced(hosts: usize, calls: usize, is_mixed: bool) -> Result<(), BoxError> {
    let pacing = match is_mixed {
        true => Pacing::new().cost_at_most(100, Duration::from_millis(10)),
        false => Pacing::new().at_most(1, Duration::from_millis(10)),
    };
    let client = SafeRetryLayer::new(Policy::new().pacing(pacing))
        .layer(service_fn(|_| ready(Response::builder().body(()))));
    let (before, started) = (HEAP.allocated(), std::time::SystemTime::now());
    tokio::time::pause();
    let mut tasks = Vec::with_capacity(calls);
    for call in 0..calls {
        let mut request = Request::get(format!("http://host{}.test/", call % hosts));
        if is_mixed {
            let priority = [Priority::High, Priority::Normal, Priority::Low][call % 3];
            request = request.extension(Overrides::new().priority(priority).cost(call as u32 % 97));
        }
        let request = request.body(())?;
        tasks.push(tokio::spawn(tower::Service::call(
            &mut client.clone(),
            request,
        )));
    }
    sleep(Duration::from_millis(1)).await;
    let bytes = HEAP.allocated() - before;
    for task in tasks {
        task.await??;
    }
    tokio::time::resume();
    println!(
        "{calls} calls paced at {hosts} hosts{}: {} bytes and {} ns each",
        if is_mixed {
            ", with priorities and costs"
        } else {
            ""
        },
        bytes / calls,
        started.elapsed()?.as_nanos() / calls as u128
    );
    Ok(())
}

/// One call tries each of so many endpoints, which all refuse the connection.
async fn refusing(count: u32) -> Result<(), BoxError> {
    let endpoints = Endpoints::new((0..count).map(|index| format!("http://pod{index}")))?;
    // A breaker would open before the call has tried them all.
    let policy = Policy::mesh()
        .breaker(None)
        .backoff(Backoff::constant(Duration::ZERO))
        .retry_unsent(true)
        .max_attempts(count);
    let client =
        SafeRetryLayer::new(policy.endpoints(endpoints)).layer(Mock::new([Step::refused()]));
    let started = Instant::now();
    let result = client.oneshot(Request::get("/").body(String::new())?).await;
    assert_eq!(Report::of(&result).map(Report::attempts), Some(count));
    println!(
        "one call to {count} endpoints that refuse: {:.1?}",
        started.elapsed()
    );
    Ok(())
}

fn mib(bytes: usize) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}

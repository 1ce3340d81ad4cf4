//! Memory under large uploads, many origins and many sleeping calls.
//!
//! `cargo bench --bench memory`. Each case runs in a process of its own, so that its peak is its own.

use std::alloc::System;
use std::convert::Infallible;
use std::future::ready;
use std::process::Command;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::body::Body as AxumBody;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::{Request, Response, StatusCode};
use http_body::Frame;
use http_body_util::StreamBody;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tokio::time::{Instant, sleep};
use tokio_util::io::ReaderStream;
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_safe_retry::{Attempt, Backoff, Policy, ReplayBody, Report, SafeRetryLayer};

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
            upload("2 GiB file, sent twice", reopened(file.path()).await?, 2).await?;
        }
        Some("origins") => origins().await?,
        Some("sleepers") => {
            for calls in [10_000, 100_000] {
                sleepers(calls).await;
            }
        }
        _ => {
            for case in ["stream", "file", "origins", "sleepers"] {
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

async fn reopened(path: &std::path::Path) -> std::io::Result<ReplayBody> {
    let path = path.to_owned();
    ReplayBody::reopen(move || {
        let opening = tokio::fs::File::open(path.clone());
        async {
            Ok((
                StreamBody::new(
                    ReaderStream::with_capacity(opening.await?, FRAME).map_ok(Frame::data),
                ),
                UPLOAD,
            ))
        }
    })
    .await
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

fn mib(bytes: usize) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}

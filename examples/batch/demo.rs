//! The same batch with plain backoff and with pacing, each against a server with a quota.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::extract::State;
use http::StatusCode;
use tokio::net::TcpListener;
use tokio::time::Instant;
use tower::BoxError;
use tower_safe_retry::{Pacing, Policy};

const CALLS: usize = 2_000;
/// The server takes this many requests in each second.
const QUOTA: u32 = 250;

struct Window {
    end: Instant,
    remaining: u32,
    requests: u32,
    refused: u32,
}

/// Returns whether every paced call has succeeded.
pub async fn run() -> Result<bool, BoxError> {
    println!("{CALLS} calls to a server that takes {QUOTA} a second:");
    show("plain backoff", Policy::new()).await?;
    Ok(show("pacing", Policy::new().pacing(Pacing::new())).await? == CALLS)
}

async fn show(name: &str, policy: Policy) -> Result<usize, BoxError> {
    let started = Instant::now();
    let window = Arc::new(Mutex::new(Window {
        end: started,
        remaining: 0,
        requests: 0,
        refused: 0,
    }));
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/", listener.local_addr()?);
    let server = axum::Router::new()
        .fallback(answer)
        .with_state(window.clone());
    tokio::spawn(axum::serve(listener, server).into_future());

    let successes = crate::fetch_all(&[url.as_str(); CALLS], policy, |_, _| Ok(())).await?;
    let Window {
        requests, refused, ..
    } = *window.lock().unwrap();
    let seconds = started.elapsed().as_secs_f64();
    println!(
        "{name:>13}: {successes} succeeded in {seconds:.1} s; {refused} of {requests} requests were refused"
    );
    Ok(successes)
}

async fn answer(
    State(window): State<Arc<Mutex<Window>>>,
) -> (StatusCode, [(&'static str, String); 2]) {
    let (mut window, now) = (window.lock().unwrap(), Instant::now());
    if now >= window.end {
        (window.end, window.remaining) = (now + Duration::from_secs(1), QUOTA);
    }
    let is_refused = window.remaining == 0;
    window.remaining = window.remaining.saturating_sub(1);
    window.requests += 1;
    window.refused += u32::from(is_refused);
    let headers = [
        ("x-ratelimit-remaining", window.remaining.to_string()),
        (
            "x-ratelimit-reset-after",
            format!("{:.3}", (window.end - now).as_secs_f64()),
        ),
    ];
    match is_refused {
        true => (StatusCode::TOO_MANY_REQUESTS, headers),
        false => (StatusCode::OK, headers),
    }
}

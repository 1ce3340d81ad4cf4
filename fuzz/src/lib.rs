//! The targets reach the parsers as a server does, through the public layers.

use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use http::{HeaderMap, HeaderValue};
use tower_safe_retry::{Backoff, Policy};

/// One header for each line. The first byte chooses the name, and the rest is the value.
pub fn headers(input: &[u8], names: &[&'static str]) -> HeaderMap {
    let mut headers = HeaderMap::new();
    for (name, value) in input
        .split(|byte| *byte == b'\n')
        .filter_map(<[u8]>::split_first)
    {
        if let Ok(value) = HeaderValue::from_bytes(value) {
            headers.append(names[usize::from(*name) % names.len()], value);
        }
    }
    headers
}

/// A policy that never sleeps, and so needs no runtime.
pub fn sleepless() -> Policy {
    let policy = Policy::new()
        .backoff(Backoff::constant(Duration::ZERO))
        .max_retry_after(Duration::ZERO);
    policy
        .attempt_timeout(None)
        .total_timeout(None)
        .budget(None)
}

pub fn finish<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    for _ in 0..1_000 {
        if let Poll::Ready(output) = future
            .as_mut()
            .poll(&mut Context::from_waker(Waker::noop()))
        {
            return output;
        }
    }
    panic!("the call does not end")
}

pub fn on_paused_time<T>(future: impl Future<Output = T>) -> T {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    runtime.block_on(future)
}

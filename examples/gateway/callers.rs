//! A steady stream of calls.

use std::net::SocketAddr;
use std::ops::Range;
use std::time::Duration;

use http::Request;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::task::JoinSet;
use tokio::time::{interval, timeout};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Get,
    KeyedPost,
    Post,
}

/// Makes a call for each of these `numbers` to `proxy`, 200 a second, each of one of `kinds`. Returns those that fail.
pub async fn failed_calls(proxy: SocketAddr, numbers: Range<usize>, kinds: &[Kind]) -> Vec<Kind> {
    let client = Client::builder(TokioExecutor::new()).build_http();
    let (mut calls, mut ticks) = (JoinSet::new(), interval(Duration::from_millis(5)));
    // In a fixed order, one kind could keep meeting the same replica.
    let mut dice = SmallRng::seed_from_u64(1);
    for number in numbers {
        let kind = kinds[dice.random_range(0..kinds.len())];
        ticks.tick().await;
        let uri = format!("http://{proxy}/{}/{number}", proxy.port());
        let request = match kind {
            Kind::Get => Request::get(uri),
            Kind::KeyedPost => Request::post(uri).header("idempotency-key", number),
            Kind::Post => Request::post(uri),
        };
        let sending = client.request(request.body(String::new()).expect("a valid request"));
        calls.spawn(async move {
            let answer = timeout(Duration::from_secs(20), sending).await;
            let is_ok = matches!(answer, Ok(Ok(response)) if response.status().is_success());
            (!is_ok).then_some(kind)
        });
    }
    calls.join_all().await.into_iter().flatten().collect()
}

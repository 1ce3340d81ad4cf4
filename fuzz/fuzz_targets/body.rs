//! Response bodies that the layer reads: the first event of a stream, a 429 that no wait cures, and the errors that presets know.

#![no_main]

use std::future::ready;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use tower::{Layer, ServiceExt, service_fn};
use tower_safe_retry::{BufferResponseLayer, Policy, SafeRetryLayer};
use tower_safe_retry_fuzz::finish;

const TYPES: [&str; 4] = [
    "application/json",
    "text/event-stream",
    "application/x-ndjson",
    "application/xml",
];

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&choice, body)) = input.split_first() else {
        return;
    };
    let choice = usize::from(choice);
    let policy = [Policy::github, Policy::openai, Policy::s3][choice % 3]();
    let policy = policy
        .max_attempts(1)
        .max_retry_after(Duration::ZERO)
        .attempt_timeout(None)
        .total_timeout(None);
    let buffer = BufferResponseLayer::new(1 << 20);
    let buffer = if choice & 128 > 0 {
        buffer.first_frame()
    } else {
        buffer
    };
    let server = service_fn(|_| {
        let response = Response::builder().status([200, 400, 403, 429][choice / 3 % 4]);
        let response = response.header("content-type", TYPES[choice / 12 % 4]);
        ready(response.body(Full::new(Bytes::copy_from_slice(body))))
    });
    let call = SafeRetryLayer::new(policy)
        .layer(buffer.layer(server))
        .oneshot(Request::put("/").body(()).unwrap());
    assert_eq!(
        finish(finish(call).unwrap().collect()).unwrap().to_bytes(),
        body
    );
});

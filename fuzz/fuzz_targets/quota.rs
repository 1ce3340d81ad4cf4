//! The headers that state a quota. Whatever they say, they stop calls for `max_wait` at most.

#![no_main]

use std::cell::Cell;
use std::time::Duration;

use http::{Request, Response};
use tower::{ServiceExt, service_fn};
use tower_safe_retry::{Pacing, Policy, SafeRetry};
use tower_safe_retry_fuzz::{headers, on_paused_time};

const NAMES: [&str; 16] = [
    "age",
    "anthropic-ratelimit-tokens-limit",
    "anthropic-ratelimit-tokens-remaining",
    "anthropic-ratelimit-tokens-reset",
    "date",
    "ratelimit",
    "ratelimit-remaining",
    "ratelimit-reset",
    "retry-after",
    "x-ratelimit-bucket",
    "x-ratelimit-limit-tokens",
    "x-ratelimit-remaining",
    "x-ratelimit-remaining-tokens",
    "x-ratelimit-reset",
    "x-ratelimit-reset-tokens",
    "x-shopify-shop-api-call-limit",
];

const MAX_WAIT: Duration = Duration::from_secs(60);

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    // A zero byte begins the next response.
    let (answers, sent) = (input.split(|byte| *byte == 0).take(32), Cell::new(0));
    let server = service_fn(async |request: Request<()>| {
        sent.set(sent.get() + 1);
        let answer: &Vec<u8> = request.extensions().get().unwrap();
        let status = if answer.len().is_multiple_of(3) {
            429
        } else {
            200
        };
        let mut response = Response::builder().status(status).body(())?;
        *response.headers_mut() = headers(answer, &NAMES);
        Ok::<_, http::Error>(response)
    });
    let client = SafeRetry::new(
        server,
        Policy::new().pacing(Pacing::new().max_wait(MAX_WAIT)),
    );
    let call = async |answer: &[u8]| {
        let request = Request::post("/").extension(answer.to_vec()).body(());
        client.clone().oneshot(request.unwrap()).await
    };

    on_paused_time(async {
        for answer in answers {
            let _ = call(answer).await;
        }
        tokio::time::sleep(MAX_WAIT).await;
        let before = sent.get();
        let _ = call(b"-").await;
        assert_eq!(sent.get(), before + 1);
    });
});

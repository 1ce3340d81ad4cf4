//! The headers that name a wait, or say whether to retry.

#![no_main]

use http::{Request, Response};
use tower::{Layer, ServiceExt, service_fn};
use tower_safe_retry::{Outcome, Report, SafeRetryLayer};
use tower_safe_retry_fuzz::{finish, headers, sleepless};

const NAMES: [&str; 8] = [
    "retry-after",
    "retry-after-ms",
    "date",
    "ratelimit",
    "ratelimit-reset",
    "x-ratelimit-reset",
    "x-ratelimit-remaining",
    "x-should-retry",
];

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut response = Response::builder()
        .status(if input.len().is_multiple_of(2) {
            429
        } else {
            503
        })
        .body(())
        .unwrap();
    *response.headers_mut() = headers(input, &NAMES);
    let server = service_fn(|_| async { Ok::<_, http::Error>(response.clone()) });
    let response = finish(
        SafeRetryLayer::new(sleepless())
            .layer(server)
            .oneshot(Request::new(())),
    )
    .unwrap();

    let report = Report::of(&response).unwrap();
    let names_a_wait = report.retry_after().is_some_and(|wait| !wait.is_zero());
    assert!(
        !names_a_wait
            || matches!(
                report.outcome(),
                Outcome::Deferred | Outcome::PermanentFailure
            )
    );
});

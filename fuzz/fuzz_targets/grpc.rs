//! gRPC's status, timeout, pushback and status details.

#![no_main]

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{Request, Response};
use tower::{Layer, ServiceExt, service_fn};
use tower_safe_retry::{Report, SafeRetryLayer};
use tower_safe_retry_fuzz::{finish, headers, sleepless};

const NAMES: [&str; 4] = [
    "grpc-status",
    "grpc-timeout",
    "grpc-retry-pushback-ms",
    "content-type",
];

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    // Headers, a zero byte, and the details before their encoding.
    let mut parts = input.splitn(2, |byte| *byte == 0);
    let mut fields = headers(parts.next().unwrap_or_default(), &NAMES);
    fields.append("content-type", "application/grpc".parse().unwrap());
    let details = BASE64_STANDARD.encode(parts.next().unwrap_or_default());
    fields.append("grpc-status-details-bin", details.parse().unwrap());

    let (mut request, mut response) = (Request::post("/a/b").body(()).unwrap(), Response::new(()));
    (*request.headers_mut(), *response.headers_mut()) = (fields.clone(), fields);
    let server = service_fn(|_| async { Ok::<_, http::Error>(response.clone()) });
    let result = finish(
        SafeRetryLayer::new(sleepless())
            .layer(server)
            .oneshot(request),
    );

    // No header makes an undeclared call safe to repeat.
    let report = result.as_ref().map_or_else(Report::of, Report::of);
    assert!(report.is_none_or(|report| report.attempts() <= 1));
});

//! Origins as users write them, and the URIs of requests: their routes, their credentials, and their masked paths.

#![no_main]

use http::Request;
use tower::ServiceExt;
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{Breaker, Endpoints, Pacing, Policy, SafeRetry};
use tower_safe_retry_fuzz::on_paused_time;

libfuzzer_sys::fuzz_target!(|input: &str| {
    let (origin, uri) = input.split_once('\n').unwrap_or((input, "/"));
    let (Ok(endpoints), Ok(request)) = (
        Endpoints::new([origin]),
        Request::get(uri).body(String::new()),
    ) else {
        return;
    };
    let preset = [
        Policy::new,
        Policy::github,
        Policy::kubernetes,
        Policy::s3,
        Policy::stripe,
    ][input.len() % 5]();
    let policy = preset
        .endpoints(endpoints.fallback(["http://fallback.test"]).ok())
        .breaker(Breaker::new())
        .pacing(Pacing::new())
        .observer(|event| assert!(!event.path().contains('?') && !event.authority().contains('@')));
    let (server, path) = (
        Mock::new([Step::status(503), Step::ok()]),
        request.uri().path().to_owned(),
    );
    let _ = on_paused_time(async {
        SafeRetry::new(server.clone(), policy)
            .oneshot(request)
            .await
    });
    for received in server.received().iter().filter(|_| !path.is_empty()) {
        assert_eq!(received.head().uri.path(), path);
    }
});

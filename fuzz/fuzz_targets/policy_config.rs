//! Policy configs, as TOML, and the paths that their routes are matched against.

#![no_main]

use std::future::ready;

use http::{Request, Response};
use tower::{Layer, ServiceExt, service_fn};
use tower_safe_retry::{Policy, PolicyConfig, Report, SafeRetryLayer};
use tower_safe_retry_fuzz::{finish, sleepless};

const SEARCH: &str = "routes = [{path_prefix = '/search', idempotent = true}]";

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(config) = toml::from_str::<PolicyConfig>(text) {
        SafeRetryLayer::default().reload(Policy::new().with_config(&config));
    }
    let Ok(request) = Request::post(format!("/search{text}")).body(()) else {
        return;
    };
    let path = request.uri().path().to_owned();
    let policy = sleepless().with_config(&toml::from_str(SEARCH).unwrap());
    let failing = service_fn(|_| ready(Response::builder().status(503).body(())));
    let result = finish(SafeRetryLayer::new(policy).layer(failing).oneshot(request));
    if Report::of(&result).unwrap().attempts() > 1 {
        let mut segments = path.split('/');
        assert!(segments.nth(1) == Some("search") && segments.all(|segment| segment != ".."));
    }
});

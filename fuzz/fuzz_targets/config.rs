//! gRPC service configs.

#![no_main]

use tower_safe_retry::grpc::ServiceConfig;

libfuzzer_sys::fuzz_target!(|text: &str| {
    // The text also goes where a value belongs, which the fuzzer would take long to reach.
    let policy = format!(
        r#"{{"methodConfig": [{{"retryPolicy": {{"maxAttempts": 2, "initialBackoff": "1s", "maxBackoff": "1s",
        "backoffMultiplier": 2, "retryableStatusCodes": [14], {text}}}}}]}}"#
    );
    for json in [
        text,
        &policy,
        &format!(r#"{{"methodConfig": [{{{text}}}]}}"#),
    ] {
        if let Err(error) = ServiceConfig::from_json(json) {
            assert!(error.to_string().contains(error.field()));
        }
    }
});

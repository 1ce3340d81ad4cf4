//! What the compiler says to a user whose types do not fit.
//!
//! Only our own words are pinned, since the rest changes with the compiler.

use std::fs;
use std::path::Path;
use std::process::Command;

const PRELUDE: &str = "
    use tower::{Layer, Service, ServiceExt, service_fn};
    use tower_safe_retry::SafeRetryLayer;

    async fn answer<R>(_: R) -> Result<http::Response<()>, tower::BoxError> {
        Ok(http::Response::new(()))
    }

    fn needs_a_service<R>(_: impl Service<R>, _: R) {}
";

/// The compiler's errors for a program that has these statements.
fn errors(statements: &str) -> String {
    let (root, folder) = (
        env!("CARGO_MANIFEST_DIR"),
        Path::new(env!("CARGO_TARGET_TMPDIR")).join("advice"),
    );
    let manifest = format!(
        r#"
        package = {{ name = "advice", edition = "2024" }}
        workspace = {{}}

        [dependencies]
        http = "1"
        tower = {{ version = "0.5", features = ["util"] }}
        tower-safe-retry = {{ path = '{root}', default-features = false }}
        "#
    );
    fs::create_dir_all(folder.join("src")).unwrap();
    fs::write(folder.join("Cargo.toml"), manifest).unwrap();
    fs::copy(
        Path::new(root).join("Cargo.lock"),
        folder.join("Cargo.lock"),
    )
    .unwrap();
    let program =
        format!("{PRELUDE} fn main() {{ let layer = SafeRetryLayer::default(); {statements} }}");
    fs::write(folder.join("src/main.rs"), program).unwrap();

    let mut check = Command::new(env!("CARGO"));
    check
        .args(["check", "--quiet", "--offline", "--target-dir=target"])
        .current_dir(folder);
    let output = check.output().unwrap();
    if output.status.success() {
        String::new()
    } else {
        String::from_utf8_lossy(&output.stderr).into()
    }
}

#[test]
#[ignore = "runs cargo"]
fn an_unsupported_body_request_or_service_gets_advice() {
    let fine =
        "needs_a_service(layer.layer(service_fn(answer)), http::Request::new(String::new()));";
    assert_eq!(errors(fine), "");
    for (service, request, advice) in [
        (
            "service_fn(answer::<http::Request<u8>>)",
            "http::Request::new(7u8)",
            &[
                "a body of type `u8` cannot be sent again: wrap it in `ReplayBody::new`",
                "use `FixedBodyLayer`",
            ],
        ),
        (
            "service_fn(answer::<u8>)",
            "7u8",
            &[
                "`u8` is not a request that tower-safe-retry can send",
                "the feature `reqwest-0_13` or `reqwest-0_12`",
            ],
        ),
        (
            "service_fn(answer::<http::Request<()>>).boxed()",
            "http::Request::new(())",
            &[
                "is not `Clone`, so the retry layer cannot send a second attempt",
                "put `tower::buffer::Buffer` between",
            ],
        ),
    ] {
        for usage in [
            "needs_a_service(client, request)",
            "ServiceExt::oneshot(client, request)",
        ] {
            let errors = errors(&format!(
                "let (client, request) = (layer.layer({service}), {request}); {usage};"
            ));
            assert!(
                advice.iter().all(|words| errors.contains(words)),
                "{usage}: {errors}"
            );
        }
    }
}

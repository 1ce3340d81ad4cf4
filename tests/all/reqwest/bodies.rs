//! What the retry layer does with reqwest's response bodies when no other layer is added.

use tower_safe_retry::Outcome::{PermanentFailure, Success};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{Backoff, Policy, SafeRetryLayer};

use super::ours::{RequestBuilderExt, ResponseExt, mock_client};
use super::reqwest::Response;
use super::service::end;
use crate::support::{URL, ms};

/// A PUT that copies an object, if the server is S3.
async fn put(policy: Policy, first: Step) -> Response {
    let client = mock_client(&Mock::new([first, Step::ok().body("<Done/>")])).unwrap();
    let retry = SafeRetryLayer::new(policy.backoff(Backoff::constant(ms(1))));
    let request = client.put(URL).header("x-amz-copy-source", "/bucket/old");
    request.with_retry(&retry).send().await.unwrap()
}

fn s3_error(status: u16, code: &str) -> Step {
    Step::status(status).body(format!("<Error><Code>{code}</Code></Error>"))
}

#[tokio::test]
async fn a_preset_reads_the_bodies_that_it_needs() {
    let no_credit = Step::status(429).body(r#"{"error": {"code": "insufficient_quota"}}"#);
    for (policy, first, ending, text) in [
        (
            Policy::s3(),
            s3_error(200, "InternalError"),
            (Success, 2),
            "<Done/>",
        ),
        (
            Policy::s3(),
            s3_error(400, "RequestTimeout"),
            (Success, 2),
            "<Done/>",
        ),
        (
            Policy::s3(),
            s3_error(200, "AccessDenied"),
            (PermanentFailure, 1),
            "AccessDenied",
        ),
        (
            Policy::openai(),
            no_credit,
            (PermanentFailure, 1),
            "insufficient_quota",
        ),
    ] {
        let response = put(policy, first).await;
        assert_eq!(
            (end(&response), response.url().as_str()),
            (Some(ending), URL)
        );
        assert!(response.text().await.unwrap().contains(text));
    }
}

#[tokio::test]
async fn a_200_whose_report_is_a_failure_becomes_an_error() {
    let failed = put(Policy::s3(), s3_error(200, "AccessDenied")).await;
    let error = failed.error_for_status_with_report().unwrap_err();
    assert_eq!(end(&error), Some((PermanentFailure, 1)));
    let retried = put(Policy::s3(), s3_error(200, "InternalError")).await;
    assert!(retried.error_for_status_with_report().is_ok());
}

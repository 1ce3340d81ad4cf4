//! What the retry layer does with reqwest's response bodies when no other layer is added.

use futures_util::{StreamExt, stream};
use tokio::time::{Instant, sleep, timeout};
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_safe_retry::Outcome::{PermanentFailure, Success};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{Backoff, Policy, ResumeLayer, SafeRetry, SafeRetryLayer};

use super::ours::{RequestBuilderExt, ResponseExt, mock_client};
use super::reqwest::{self, Request, Response};
use super::service::end;
use crate::support::{URL, ms, paced, pieces, streamed};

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

/// A response with this header whose body has three bytes, each after a `pause`, and then stalls.
async fn stalling(header: (&str, &str), pause: u64) -> Result<Response, BoxError> {
    let frames = paced(pieces(&"abc".into(), 1), ms(pause)).chain(stream::pending());
    let response = http::Response::builder().header(header.0, header.1);
    Ok(response.body(reqwest::Body::wrap(streamed(frames)))?.into())
}

fn get(query: &str) -> Request {
    Request::new(http::Method::GET, format!("{URL}{query}").parse().unwrap())
}

/// After how many seconds the reading of the body times out, if it does within an hour.
async fn stalls_after(response: Response) -> Option<u64> {
    let started = Instant::now();
    let error = timeout(ms(3_600_000), response.text())
        .await
        .ok()?
        .unwrap_err();
    assert!(error.is_timeout());
    Some(started.elapsed().as_secs())
}

#[tokio::test(start_paused = true)]
async fn a_body_that_stalls_ends_in_an_error_unless_it_is_a_live_stream() {
    let (sized, plain) = (("content-length", "9"), ("content-type", "text/plain"));
    let limited = || Policy::new().total_timeout(ms(5_000));
    for (policy, query, header, seconds) in [
        (limited(), "", sized, Some(5)),
        (limited(), "", plain, Some(5)),
        (Policy::new(), "", sized, Some(45)),
        (Policy::new(), "", plain, Some(300)),
        (Policy::new().total_timeout(None), "", sized, None),
        (limited(), "", ("content-type", "text/event-stream"), None),
        (limited(), "?watch=1", plain, None),
    ] {
        let client = SafeRetry::new(service_fn(|_| stalling(header, 0)), policy);
        assert_eq!(
            stalls_after(client.oneshot(get(query)).await.unwrap()).await,
            seconds
        );
    }
}

#[tokio::test(start_paused = true)]
async fn neither_progress_nor_a_slow_reader_is_a_stall() {
    let server = service_fn(|_| stalling(("content-length", "9"), 4_000));
    let client = SafeRetry::new(server, Policy::new().total_timeout(ms(5_000)));
    let response = client.oneshot(get("")).await.unwrap();
    sleep(ms(60_000)).await;
    assert_eq!(stalls_after(response).await, Some(3 * 4 + 5));
}

#[tokio::test(start_paused = true)]
async fn under_a_resume_layer_its_own_stall_timeout_holds() {
    let resume = || ResumeLayer::new(Policy::new());
    for (layer, seconds) in [(resume().stall_timeout(ms(900_000)), 900), (resume(), 300)] {
        let server = service_fn(|_| stalling(("content-type", "text/plain"), 0));
        let client = layer.layer(SafeRetry::new(
            server,
            Policy::new().total_timeout(ms(5_000)),
        ));
        assert_eq!(
            stalls_after(client.oneshot(get("")).await.unwrap()).await,
            Some(seconds)
        );
    }
}

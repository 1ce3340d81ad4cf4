//! The presets, on answers shaped as their services' are.

use http::{Request, StatusCode};
use tower::{Layer, ServiceExt};
use tower_safe_retry::Outcome::{
    Deferred, NotIdempotent, PermanentFailure, RetryExhausted, Success,
};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{BufferResponseLayer, Class, Outcome, Policy, ReplayBody, SafeRetryLayer};

use crate::support::{
    RequestExt, URL, busy, drain, end, get, ms, play, post, report, request, steady, through, times,
};

/// How a call ends whose first answer is `first` and whose second is 200, and when that is asked for.
async fn after(
    policy: Policy,
    first: Step,
    request: Request<ReplayBody>,
) -> (Outcome, Option<u128>) {
    let mock = Mock::new([first, Step::ok()]);
    let answer = through(
        policy,
        BufferResponseLayer::new(1 << 20).layer(mock.clone()),
        request,
    )
    .await;
    (end(&answer).0, times(&mock).get(1).copied())
}

fn github(status: u16, remaining: &str, message: &str) -> Step {
    Step::status(status)
        .header("date", "Sun, 01 Mar 2026 10:00:00 GMT")
        .header("x-ratelimit-limit", "5000")
        .header("x-ratelimit-remaining", remaining)
        .header("x-ratelimit-reset", "1772359290")
        .body(format!(
            r#"{{"message":"{message}","documentation_url":"https://docs.github.com/rest"}}"#
        ))
}

const SECONDARY: &str = "You have exceeded a secondary rate limit. Please wait a few minutes.";

#[tokio::test(start_paused = true)]
async fn no_preset_repeats_a_write_without_a_key_that_its_service_honours() {
    let presets = [
        Policy::github,
        Policy::openai,
        Policy::anthropic,
        Policy::s3,
        Policy::kubernetes,
    ];
    for first in [busy("1"), Step::status(503), Step::applied_then_lost()] {
        for preset in presets {
            assert_eq!(
                after(preset(), first.clone(), post().keyed()).await,
                (NotIdempotent, None)
            );
        }
        assert_eq!(
            after(Policy::mesh(), first, post()).await,
            (NotIdempotent, None)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn github_waits_as_long_as_each_kind_of_limit_needs() {
    for (first, seconds) in [
        (github(403, "0", "API rate limit exceeded"), 90),
        (github(429, "0", "API rate limit exceeded"), 90),
        (
            github(403, "4000", SECONDARY).header("retry-after", "20"),
            20,
        ),
        (github(403, "4000", SECONDARY), 60),
        (github(429, "4000", ""), 60),
        (
            github(
                403,
                "4000",
                "You have triggered an abuse detection mechanism",
            ),
            60,
        ),
    ] {
        let (outcome, at) = after(Policy::github(), first, get()).await;
        assert!(
            outcome == Success && (seconds * 1_000..=seconds * 1_100).contains(&at.unwrap()),
            "{at:?}"
        );
    }
    let forbidden = github(403, "4000", "Resource not accessible by integration");
    assert_eq!(
        after(Policy::github(), forbidden, get()).await,
        (PermanentFailure, None)
    );
}

#[tokio::test(start_paused = true)]
async fn a_secondary_limit_that_lasts_is_waited_longer_and_pauses_other_calls() {
    let mock = Mock::new([github(403, "4000", SECONDARY)]);
    let buffer = BufferResponseLayer::new(1 << 20).failures_only();
    let client = SafeRetryLayer::new(Policy::github()).layer(buffer.layer(mock.clone()));
    let answer = client.clone().oneshot(get()).await;
    assert_eq!(
        (end(&answer), report(&answer).retry_after()),
        ((Deferred, 3), Some(ms(240_000)))
    );
    assert!(times(&mock)[2] - times(&mock)[1] >= 120_000);
    assert_eq!(end(&client.oneshot(post()).await), (Deferred, 0));
}

#[tokio::test(start_paused = true)]
async fn stripe_retries_under_one_key_unless_the_answer_is_a_saved_one() {
    let (answer, mock) = play(
        Policy::stripe(),
        [Step::status(409), Step::status(501), Step::ok()],
        post(),
    )
    .await;
    let keys: Vec<_> = mock
        .received()
        .iter()
        .map(|sent| sent.head().headers["idempotency-key"].clone())
        .collect();
    assert_eq!(
        (end(&answer), &keys),
        ((Success, 3), &vec![keys[0].clone(); 3])
    );
    for (first, outcome) in [
        (Step::status(402), PermanentFailure),
        (
            Step::status(409).header("stripe-should-retry", "false"),
            PermanentFailure,
        ),
        (
            Step::status(500).header("idempotent-replayed", "true"),
            PermanentFailure,
        ),
        (
            Step::status(400).header("stripe-should-retry", "true"),
            Success,
        ),
        (Step::status(429), Success),
    ] {
        assert_eq!(after(Policy::stripe(), first, post()).await.0, outcome);
    }
}

#[tokio::test(start_paused = true)]
async fn llm_apis_allow_slow_calls_and_long_waits_but_not_a_spent_quota() {
    let quota = Step::status(429)
        .body(r#"{"error":{"type":"insufficient_quota","code":"insufficient_quota"}}"#);
    for (policy, first, outcome) in [
        (Policy::openai(), quota.clone(), PermanentFailure),
        (Policy::openai(), Step::status(409), Success),
        (Policy::openai(), Step::status(507), Success),
        (
            Policy::openai(),
            Step::status(500).header("x-should-retry", "false"),
            PermanentFailure,
        ),
        (Policy::openai(), busy("120"), Success),
        (Policy::anthropic(), busy("60"), Success),
        (Policy::anthropic(), busy("61"), Deferred),
        (Policy::anthropic(), Step::status(529), Success),
    ] {
        assert_eq!(after(policy, first, get()).await.0, outcome);
    }
    assert_eq!(
        after(Policy::anthropic(), Step::ok().after(ms(599_000)), post()).await,
        (Success, None)
    );

    let on_429 = Policy::openai().not_applied_statuses([StatusCode::TOO_MANY_REQUESTS]);
    assert_eq!(after(on_429.clone(), busy("1"), post()).await.0, Success);
    assert_eq!(after(on_429, quota, post()).await.0, PermanentFailure);
}

#[tokio::test(start_paused = true)]
async fn s3_reads_the_code_in_an_error_document_but_never_in_an_object() {
    let error = |status, code| {
        let xml = format!(
            "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n  <Error><Code>{code}</Code></Error>"
        );
        Step::status(status).body(xml)
    };
    for (method, first, expected) in [
        ("PUT", error(400, "RequestTimeout"), (Success, true)),
        ("GET", error(400, "ThrottlingException"), (Success, true)),
        ("GET", error(503, "SlowDown"), (Success, true)),
        ("GET", error(404, "NoSuchKey"), (PermanentFailure, false)),
        ("PUT", error(200, "InternalError"), (Success, true)),
        ("POST", error(200, "InternalError"), (NotIdempotent, false)),
        ("POST", error(200, "InvalidPart"), (PermanentFailure, false)),
        ("GET", error(200, "InternalError"), (Success, false)),
    ] {
        let (outcome, at) = after(Policy::s3(), first, request(method, URL, "")).await;
        assert_eq!((outcome, at.is_some()), expected, "{method}");
    }
    let slow_down = error(503, "SlowDown").header("x-amz-retry-after", "4000");
    assert!(after(Policy::s3(), slow_down, get()).await.1 >= Some(4_000));
}

#[tokio::test(start_paused = true)]
async fn kubernetes_repeats_only_reads() {
    let timeout = || Step::status(504).header("retry-after", "2");
    for method in ["POST", "PUT", "PATCH", "DELETE"] {
        assert_eq!(
            after(Policy::kubernetes(), timeout(), request(method, URL, ""))
                .await
                .0,
            NotIdempotent
        );
    }
    for first in [
        timeout(),
        busy("2"),
        Step::status(507).header("retry-after", "2"),
    ] {
        assert!(after(Policy::kubernetes(), first, get()).await.1 >= Some(2_000));
    }
    assert_eq!(
        after(Policy::kubernetes(), Step::ok().after(ms(60_000)), post())
            .await
            .0,
        Success
    );
}

#[tokio::test(start_paused = true)]
async fn a_mesh_retries_quickly_marks_the_end_and_leaves_what_envoy_has_shed() {
    let (answer, mock) = play(Policy::mesh(), [Step::status(503)], get()).await;
    assert!(end(&answer) == (RetryExhausted, 4) && (12..=26).contains(&times(&mock)[1]));
    assert_eq!(answer.unwrap().headers()["x-should-retry"], "false");

    let grpc = post().keyed().header("content-type", "application/grpc");
    for (first, request) in [
        (
            Step::status(503).header("x-envoy-overloaded", "true"),
            get(),
        ),
        (
            Step::status(429).header("x-envoy-ratelimited", "true"),
            get(),
        ),
        (
            Step::ok()
                .header("grpc-status", "14")
                .header("x-envoy-overloaded", "true"),
            grpc,
        ),
    ] {
        assert_eq!(
            after(Policy::mesh(), first, request).await,
            (PermanentFailure, None)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_classifier_outranks_a_preset_without_removing_its_rules() {
    let policy =
        Policy::stripe().classifier(|result| (result.status()? == 501).then_some(Class::Permanent));
    let (answer, _) = play(policy, [Step::status(409), Step::status(501)], post()).await;
    assert_eq!(end(&answer), (PermanentFailure, 2));
}

#[tokio::test(start_paused = true)]
async fn a_further_transient_status_is_retried_only_where_that_is_safe() {
    let policy = || steady().transient_statuses([StatusCode::LOCKED, StatusCode::OK]);
    assert_eq!(
        after(policy(), Step::status(423), get()).await,
        (Success, Some(100))
    );
    assert_eq!(
        after(policy(), Step::status(423), post()).await,
        (NotIdempotent, None)
    );
    let refused = Step::status(423).header("x-should-retry", "false");
    assert_eq!(
        after(policy(), refused, get()).await,
        (PermanentFailure, None)
    );
}

#[tokio::test(start_paused = true)]
async fn a_kubernetes_command_that_may_have_run_is_not_repeated() {
    let pods = "https://k8s.test/api/v1/namespaces/shop/pods";
    let to = |path| request("GET", &format!("{pods}{path}"), "");
    for (request, outcome) in [
        (
            to("/a/exec?command=ls").header("upgrade", "websocket"),
            NotIdempotent,
        ),
        (
            to("/a/proxy/shell").header("upgrade", "SPDY/3.1"),
            NotIdempotent,
        ),
        (to("/a/exec?command=ls"), NotIdempotent),
        (to("/a/attach/"), NotIdempotent),
        (to("/a/portforward"), NotIdempotent),
        (to("/a/log"), Success),
        // A pod of that name.
        (to("/exec"), Success),
    ] {
        let uri = request.uri().clone();
        let ended = after(Policy::kubernetes(), Step::applied_then_lost(), request).await;
        assert_eq!(ended.0, outcome, "{uri}");
    }
}

#[tokio::test(start_paused = true)]
async fn stripes_oauth_requests_are_sent_once_even_with_a_key() {
    let to = |path| request("POST", &format!("https://connect.stripe.test{path}"), "");
    for request in [
        to("/oauth/token"),
        to("/oauth/token").keyed(),
        to("/oauth/deauthorize"),
    ] {
        let ended = after(Policy::stripe(), Step::applied_then_lost(), request).await;
        assert_eq!(ended, (NotIdempotent, None));
    }
}

#[tokio::test(start_paused = true)]
async fn an_s3_write_succeeds_only_if_the_body_of_its_200_says_so() {
    const XML: &str = "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n";
    let error = "<Error><Code>InternalError</Code></Error>";
    let result = "<CopyObjectResult xmlns=\"s3\"><ETag>1</ETag></CopyObjectResult>";
    let spaces = |count| " ".repeat(count);
    let whole = BufferResponseLayer::new(64 << 10);
    for (body, is_success) in [
        (format!("{XML}{error}"), false),
        (format!("{XML}{}{error}", spaces(50_000)), false),
        (format!("{}{error}", spaces(100_000)), false),
        (format!("{XML}{}", spaces(100_000)), false),
        (format!("{XML}<Error><Co"), false),
        (format!("{XML}{}", &result[..30]), false),
        (XML[..9].to_owned(), false),
        (spaces(3), false),
        (format!("{XML}{}{result}\n", spaces(50_000)), true),
        (format!("{XML}{}{result}", spaces(100_000)), true),
        (format!("{XML}<DeleteResult xmlns=\"s3\"/>"), true),
        (String::new(), true),
    ] {
        for buffer in [whole, whole.failures_only(), whole.first_frame()] {
            let mock = Mock::new([Step::ok().body(body.clone())]);
            let complete = request("POST", "http://s3.test/key?uploadId=1", "");
            let answer = through(Policy::s3(), buffer.layer(mock), complete).await;
            assert_eq!(end(&answer).0 == Success, is_success, "{:?}", body.trim());
            assert_eq!(drain(answer.unwrap()).await.0, body.as_bytes());
        }
    }
}

//! Reconciling, tokens, event streams and the mock, each with `with_retry` and as a middleware.

use tower::BoxError;
use tower_safe_retry::Outcome::{RetryExhausted, Success};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{
    BufferResponseLayer, Lookup, Policy, PreviouslySent, ReconcileLayer, ReplayBody, Report,
    RequestHead, ResumeLayer, SafeRetryLayer,
};

use super::ours::{
    ErrorExt, ReplayBodyExt, RequestBuilderExt, ResponseExt, ResumeMiddleware, build, mock_client,
};
use super::reqwest::{self, Response};
use super::reqwest_middleware::ClientBuilder;
use super::service::{client, end};
use crate::bearer::{logging_in, numbered, tokens};
use crate::support::server::{closed_port, scripted};
use crate::support::{URL, blob, logged, ms, quick, steady};

const ORIGIN: &str = "http://api.test";

fn never_applied() -> ReconcileLayer<Response> {
    ReconcileLayer::new(quick(), |head: &RequestHead, _: &Report| {
        assert_eq!(head.extension(), Some(&17_u32));
        async { Ok::<_, BoxError>(Lookup::NotApplied) }
    })
}

#[tokio::test]
async fn a_payment_goes_through_a_lookup_and_a_new_token() {
    let (file, data) = (tempfile::NamedTempFile::new().unwrap(), blob(2 << 20, 1));
    std::fs::write(&file, &data).unwrap();
    for is_middleware in [false, true] {
        let mock = Mock::new([Step::applied_then_lost(), Step::status(401), Step::ok()]);
        let (client, retry) = (mock_client(&mock).unwrap(), SafeRetryLayer::new(quick()));
        let ((bearer, _), body) = (
            logging_in(ORIGIN, numbered),
            ReplayBody::file(&file).await.unwrap(),
        );
        let response = if is_middleware {
            let client = ClientBuilder::new(client)
                .with(never_applied())
                .with(retry)
                .with(bearer);
            let request = client
                .build()
                .post(URL)
                .replay_body(body)
                .with_extension(17_u32);
            tokio::spawn(request.with_extension(PreviouslySent).send())
                .await
                .unwrap()
                .unwrap()
        } else {
            let request = client
                .post(URL)
                .with_retry(&retry)
                .replay_body(body)
                .extension(17_u32);
            let request = request
                .extension(PreviouslySent)
                .reconcile(&never_applied())
                .bearer(&bearer);
            tokio::spawn(request.send()).await.unwrap().unwrap()
        };
        let report = Report::of(&response).unwrap();
        assert!(
            report.outcome() == Success && report.is_reconciled(),
            "{report:?}"
        );
        assert_eq!(tokens(&mock), [1, 1, 2]);
        assert!(mock.received().iter().all(|it| it.body() == Some(&data)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_login_that_fails_or_hangs_is_unsent_under_the_middleware() {
    for (bearer, _) in [
        logging_in(ORIGIN, async |_| Err("no".into())),
        logging_in(ORIGIN, |_| std::future::pending()),
    ] {
        let client = ClientBuilder::new(client())
            .with(SafeRetryLayer::new(steady()))
            .with(bearer);
        let result = client.with(Mock::new([])).build().post(URL).send().await;
        let report = Report::of(&result).unwrap();
        assert!(
            report.attempts() > 1 && !report.may_have_applied(),
            "{report:?}"
        );
    }
}

#[tokio::test]
async fn a_401_after_a_redirect_is_not_sent_again() {
    let (url, record) = scripted(&[303, 401]).await;
    let (bearer, _) = logging_in(&url, numbered);
    let request = client().post(&url).with_retry(&SafeRetryLayer::default());
    let response = request.bearer(&bearer).send().await.unwrap();
    assert!(Report::of(&response).unwrap().may_have_applied() && record.all().len() == 2);
}

#[tokio::test]
async fn an_event_stream_is_resumed() {
    for is_middleware in [false, true] {
        let events = |text| {
            Step::ok()
                .header("content-type", "text/event-stream")
                .body(text)
        };
        let script = [
            events("id: 1\ndata: a\n\nid: 2\nda"),
            events("id: 2\ndata: b\n\n"),
            Step::status(204),
        ];
        let (mock, resume) = (Mock::new(script), ResumeLayer::new(quick()).event_streams());
        let (client, retry) = (mock_client(&mock).unwrap(), SafeRetryLayer::default());
        let response = if is_middleware {
            let rest = ClientBuilder::new(client.clone())
                .with(retry.clone())
                .build();
            let client = ClientBuilder::new(client).with(ResumeMiddleware::new(resume, rest));
            client.with(retry).build().get(URL).send().await.unwrap()
        } else {
            client
                .get(URL)
                .with_retry(&retry)
                .resume(resume)
                .send()
                .await
                .unwrap()
        };
        assert_eq!(
            response.text().await.unwrap(),
            "id: 1\ndata: a\n\nid: 2\ndata: b\n\n"
        );
        assert_eq!(mock.received()[2].head().headers["last-event-id"], "2");
    }
}

#[tokio::test]
async fn one_call_sets_up_a_client_whose_post_goes_again_if_it_never_connected() {
    let (client, retry) = build(reqwest::Client::builder().no_proxy(), quick()).unwrap();
    let (closed, _socket) = closed_port();
    let error = client
        .post(closed)
        .with_retry(&retry)
        .send()
        .await
        .unwrap_err();
    assert!(end(&error) == Some((RetryExhausted, 4)) && !error.report().may_have_applied());
    let (url, record) = scripted(&[307]).await;
    client.post(url).with_retry(&retry).send().await.unwrap();
    assert_eq!(record.all().len(), 1);
}

#[tokio::test]
async fn the_mock_can_refuse_a_plain_client() {
    let mock = Mock::new([Step::refused(), Step::status(201).body("made")]);
    let request = mock_client(&mock).unwrap().post(URL).body("amount=10");
    let retry = SafeRetryLayer::new(quick().retry_unsent(true));
    let response = request.with_retry(&retry).send().await.unwrap();
    assert_eq!(end(&response), Some((Success, 2)));
    assert_eq!(response.text().await.unwrap(), "made");
    assert_eq!(mock.received()[1].head().uri, URL);
}

#[tokio::test(start_paused = true)]
async fn a_failing_status_becomes_an_error_that_keeps_the_report() {
    let client = ClientBuilder::new(client()).with(SafeRetryLayer::new(steady()));
    let client = client
        .with(Mock::new([Step::ok(), Step::status(503)]))
        .build();
    let get = async || {
        client
            .get(URL)
            .send()
            .await
            .unwrap()
            .error_for_status_with_report()
    };
    assert!(get().await.is_ok());
    let error = get().await.unwrap_err();
    assert_eq!(end(&error), Some((RetryExhausted, 4)));
    assert_eq!(error.as_reqwest().unwrap().status().unwrap(), 503);
}

#[tokio::test(start_paused = true)]
async fn the_error_of_the_default_total_timeout_names_its_setting() {
    let slow = reqwest::Client::builder()
        .timeout(ms(120_000))
        .build()
        .unwrap();
    let client = ClientBuilder::new(slow).with(SafeRetryLayer::default());
    let client = client
        .with(Mock::new([Step::ok().after(ms(60_000))]))
        .build();
    for request in [client.get(URL), client.post(URL)] {
        let error = request.send().await.unwrap_err().to_string();
        assert!(error.contains("`Policy::total_timeout`"), "{error}");
    }
}

#[test]
fn a_buffer_before_the_retry_layer_gives_one_warning() {
    let (buffer, retry) = (
        BufferResponseLayer::new(1 << 20),
        SafeRetryLayer::new(Policy::s3()),
    );
    let client = ClientBuilder::new(client())
        .with(buffer)
        .with(retry)
        .with(Mock::new([]))
        .build();
    let log = logged(|| {
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            client.put(URL).send().await.unwrap();
            client.put(URL).send().await.unwrap();
        });
    });
    assert!(
        log.lines().count() == 1 && log.contains("outside `SafeRetryLayer`"),
        "{log}"
    );
}

//! reqwest as a tower service, and the layer as a middleware.

use std::sync::{Arc, Mutex};

use futures_util::future::BoxFuture;
use http::Extensions;
use tower::{ServiceBuilder, ServiceExt};
use tower_safe_retry::Outcome::{NotIdempotent, PermanentFailure, RetryExhausted, Success};
use tower_safe_retry::{
    Attempt, Error, ErrorKind, Idempotency, Outcome, Policy, Report, SafeRetryLayer,
};

use super::reqwest::multipart::Form;
use super::reqwest_middleware::{ClientBuilder, Next};
use super::{reqwest, reqwest_middleware};
use crate::support::server::{closed_port, scripted, serve};
use crate::support::{blob, chunked, ms, quick};

pub fn client() -> reqwest::Client {
    reqwest::Client::builder()
        .retry(reqwest::retry::never())
        .no_proxy()
        .build()
        .unwrap()
}

async fn send(policy: Policy, request: reqwest::Request) -> Result<reqwest::Response, Error> {
    ServiceBuilder::new()
        .layer(SafeRetryLayer::new(policy))
        .service(client())
        .oneshot(request)
        .await
}

pub fn end(carrier: &impl tower_safe_retry::HasReport) -> Option<(Outcome, u32)> {
    Report::of(carrier).map(|report| (report.outcome(), report.attempts()))
}

#[tokio::test]
async fn reqwest_repeats_each_kind_of_body_exactly() {
    let stream = || reqwest::Body::wrap(chunked(&blob(20_000, 1), 999));
    let kinds: [&dyn Fn(reqwest::RequestBuilder) -> reqwest::RequestBuilder; 5] = [
        &|request| request,
        &|request| request.body(""),
        &|request| request.body("amount=10"),
        &|request| request.body(stream()),
        &|request| {
            request.multipart(
                Form::new()
                    .text("a", "b")
                    .part("file", reqwest::multipart::Part::stream(stream())),
            )
        },
    ];
    for kind in kinds {
        let (url, record) = scripted(&[200, 503, 200]).await;
        let url = format!("{url}a?b=c");
        kind(client().put(&url)).send().await.unwrap();
        let response = send(quick(), kind(client().put(&url)).build().unwrap())
            .await
            .unwrap();

        assert_eq!(
            (end(&response), response.url().as_str()),
            (Some((Success, 2)), &*url)
        );
        let [bare, first, second] = &record.all()[..] else {
            panic!()
        };
        assert_eq!(
            (&first.headers, &first.body),
            (&second.headers, &second.body)
        );
        assert!(
            first.body.len() == bare.body.len() && first.headers.keys().eq(bare.headers.keys())
        );
    }
}

#[tokio::test]
async fn reqwest_still_follows_a_307_with_a_body_in_memory() {
    let (url, record) = scripted(&[307, 503, 308, 200]).await;
    let response = send(
        quick(),
        client().put(url).body("amount=10").build().unwrap(),
    )
    .await
    .unwrap();
    assert_eq!(
        (end(&response), response.url().path()),
        (Some((Success, 2)), "/moved")
    );
    assert_eq!(record.bodies(), ["amount=10"; 4]);
}

#[tokio::test]
async fn reqwest_keeps_a_requests_timeout_and_the_extensions_of_a_converted_one() {
    let silent = serve(|_, _| std::future::pending()).await;
    let error = send(
        quick(),
        client().get(silent).timeout(ms(20)).build().unwrap(),
    )
    .await
    .unwrap_err();
    assert_eq!(
        (end(&error), error.kind()),
        (Some((RetryExhausted, 4)), Some(ErrorKind::Timeout))
    );

    let converted = http::Request::get(scripted(&[503]).await.0)
        .extension(Idempotency::NotIdempotent)
        .body("");
    assert_eq!(
        end(&send(quick(), converted.unwrap().try_into().unwrap())
            .await
            .unwrap()),
        Some((NotIdempotent, 1))
    );
}

#[tokio::test]
async fn reqwests_errors_are_known_by_type() {
    let (closed, _socket) = closed_port();
    let error = send(
        quick().retry_unsent(true),
        client().post(&closed).build().unwrap(),
    )
    .await
    .unwrap_err();
    assert_eq!(
        (end(&error), error.report().may_have_applied()),
        (Some((RetryExhausted, 4)), false)
    );

    // reqwest accepts these URLs, and `http` or the client then does not.
    for url in [
        closed.replacen("http", "ftp", 1),
        format!("{closed}{}", "a".repeat(70_000)),
        "data:,x".into(),
    ] {
        let error = send(
            quick(),
            reqwest::Request::new(http::Method::GET, url.parse().unwrap()),
        )
        .await
        .unwrap_err();
        assert_eq!(
            (end(&error), error.kind()),
            (Some((PermanentFailure, 1)), Some(ErrorKind::InvalidRequest))
        );
    }
}

#[tokio::test]
async fn as_a_middleware_it_reads_extensions_and_runs_the_rest_for_each_attempt() {
    type Numbers = Arc<Mutex<Vec<Option<u32>>>>;

    fn note<'a>(
        request: reqwest::Request,
        extensions: &'a mut Extensions,
        next: Next<'a>,
    ) -> BoxFuture<'a, reqwest_middleware::Result<reqwest::Response>> {
        assert_eq!(
            extensions.insert("noted"),
            None,
            "each attempt starts from the original"
        );
        extensions
            .get::<Numbers>()
            .unwrap()
            .lock()
            .unwrap()
            .push(extensions.get().copied().map(Attempt::number));
        next.run(request, extensions)
    }

    let client = ClientBuilder::new(client())
        .with(SafeRetryLayer::new(quick()))
        .with(note)
        .build();
    let (numbers, (url, record)) = (Numbers::default(), scripted(&[503, 503, 200]).await);
    let post = |url: &str| {
        client
            .post(url)
            .body(reqwest::Body::wrap(chunked(&"search".into(), 2)))
            .with_extension(numbers.clone())
    };

    assert_eq!(
        end(&post(&url).send().await.unwrap()),
        Some((NotIdempotent, 1))
    );
    assert_eq!(
        end(&post(&url)
            .with_extension(Idempotency::Idempotent)
            .send()
            .await
            .unwrap()),
        Some((Success, 2))
    );
    assert_eq!(
        (record.bodies(), numbers.lock().unwrap().clone()),
        (vec!["search".into(); 3], vec![None, None, Some(2)])
    );

    let (closed, _socket) = closed_port();
    let error = post(&closed)
        .with_extension(quick().max_attempts(2).retry_unsent(true))
        .send()
        .await
        .unwrap_err();
    assert_eq!(end(&error), Some((RetryExhausted, 2)));
}

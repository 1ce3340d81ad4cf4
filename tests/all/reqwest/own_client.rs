//! The client and the layer that `build` makes together.

use tower::{Layer, ServiceExt};
use tower_safe_retry::Outcome::{NotIdempotent, PermanentFailure, RetryExhausted, Success};
use tower_safe_retry::{Class, Error, SafeRetryLayer};

use super::ours::{RequestBuilderExt, build};
use super::reqwest::{self, Client, Response};
use super::reqwest_middleware::ClientBuilder;
use super::service::{client, end};
use crate::support::frames::{self, REFUSED_STREAM};
use crate::support::server::{Record, closed_port, respond, serve};
use crate::support::{blob, chunked, ms, quick};

pub fn built() -> (Client, SafeRetryLayer) {
    build(Client::builder().no_proxy(), quick()).unwrap()
}

/// A server that reads each request, and answers it with this `status` and `location`.
async fn redirecting(status: u16, location: &str) -> (String, Record) {
    let (record, location) = (
        Record::default(),
        location.parse::<http::HeaderValue>().unwrap(),
    );
    let seen = record.clone();
    let url = serve(move |_, request| {
        let (seen, location) = (seen.clone(), location.clone());
        async move {
            seen.read(request).await?;
            let mut response = respond(status, "")?;
            response.headers_mut().insert("location", location);
            Ok(response)
        }
    });
    (url.await, record)
}

/// Sends a request with `with_retry`, through the layer as a service, and through it as a middleware.
async fn each_way(
    client: &Client,
    retry: &SafeRetryLayer,
    request: impl Fn() -> reqwest::RequestBuilder,
) -> [Result<Response, Error>; 3] {
    let middleware = ClientBuilder::new(client.clone())
        .with(retry.clone())
        .build();
    let own = |error| match error {
        super::reqwest_middleware::Error::Middleware(error) => error.downcast().unwrap(),
        other => panic!("{other}"),
    };
    [
        request().with_retry(retry).send().await,
        retry
            .layer(client.clone())
            .oneshot(request().build().unwrap())
            .await,
        middleware
            .execute(request().build().unwrap())
            .await
            .map_err(own),
    ]
}

#[tokio::test]
async fn the_connect_error_of_another_client_is_no_proof() {
    let ((_, retry), (closed, _socket), other) = (built(), closed_port(), client());
    for _ in 0..2 {
        let (url, charges) = redirecting(303, &closed).await;
        for result in each_way(&other, &retry, || other.post(&url).body("amount=10")).await {
            assert_eq!(end(&result), Some((NotIdempotent, 1)));
            assert!(result.unwrap_err().report().may_have_applied());
        }
        assert_eq!(charges.all().len(), 3);
        retry.reload(quick().retry_unsent(true));
    }
}

#[tokio::test]
async fn that_of_its_own_client_is_proof_for_any_body_and_after_a_reload() {
    let ((own, retry), (closed, _socket)) = (built(), closed_port());
    let stream = || reqwest::Body::wrap(chunked(&blob(100, 1), 10));
    for body in [|| "amount=10".into(), stream] {
        for result in each_way(&own, &retry, || own.post(&closed).body(body())).await {
            assert_eq!(end(&result), Some((RetryExhausted, 4)));
            assert!(!result.unwrap_err().report().may_have_applied());
        }
        retry.reload(quick());
    }
}

#[tokio::test]
async fn so_is_its_refusal_on_an_open_http2_connection() {
    let url = frames::answering(|number, stream| match number {
        1 => vec![frames::reset(stream, REFUSED_STREAM)],
        _ => vec![frames::ok(stream, &[])],
    });
    let (url, builder) = (
        url.await,
        Client::builder().no_proxy().http2_prior_knowledge(),
    );
    let (own, retry) = build(builder, quick()).unwrap();
    let pay = || own.post(&url).body("amount=10").with_retry(&retry).send();
    assert_eq!(end(&pay().await), None);
    assert_eq!(end(&pay().await), Some((Success, 2)));
}

#[tokio::test(start_paused = true)]
async fn the_shorter_connect_timeout_holds() {
    struct Silent;

    impl reqwest::dns::Resolve for Silent {
        fn resolve(&self, _: reqwest::dns::Name) -> reqwest::dns::Resolving {
            Box::pin(std::future::pending())
        }
    }

    for (own, expected) in [
        (Some(500), 500),
        (Some(1_250), 1_250),
        (Some(30_000), 5_000),
        (None, 5_000),
    ] {
        let builder = Client::builder()
            .no_proxy()
            .dns_resolver(std::sync::Arc::new(Silent));
        let builder = own
            .map(ms)
            .into_iter()
            .fold(builder, reqwest::ClientBuilder::connect_timeout);
        let (client, retry) = build(builder, quick().max_attempts(1)).unwrap();
        let error = client
            .post("http://api.test/")
            .with_retry(&retry)
            .send()
            .await
            .unwrap_err();
        assert_eq!(error.report().elapsed(), ms(expected));
        assert!(!error.report().may_have_applied());
    }
}

#[tokio::test]
async fn a_download_that_is_redirected_is_an_error_but_a_proxy_gets_the_response() {
    let (client, retry) = built();
    let location = "https://cdn.test/file?signature=s3cret";
    for (status, method) in [301, 302, 303, 307, 308]
        .into_iter()
        .zip(["GET", "HEAD"].into_iter().cycle())
    {
        let (url, _) = redirecting(status, location).await;
        let request = || client.request(method.parse().unwrap(), &url);
        let [sent, service, middleware] = each_way(&client, &retry, request).await;
        assert_eq!(end(&sent), Some((PermanentFailure, 1)));
        let error = sent.unwrap_err();
        assert_eq!(error.location().unwrap(), location);
        for text in [error.to_string(), format!("{error:?}")] {
            assert!(
                text.contains(&status.to_string()) && text.contains("https://cdn.test/file"),
                "{text}"
            );
            assert!(!text.contains("s3cret"), "{text}");
        }
        for passed_on in [service, middleware] {
            assert_eq!(
                (end(&passed_on), passed_on.unwrap().status().as_u16()),
                (None, status)
            );
        }
    }
}

#[tokio::test]
async fn a_304_is_no_redirect_and_a_classifier_can_accept_one() {
    let (client, retry) = built();
    let get = async |status| {
        client
            .get(redirecting(status, "/").await.0)
            .with_retry(&retry)
            .send()
            .await
    };
    assert_eq!(get(304).await.unwrap().status(), 304);
    retry.reload(quick().classifier(|it| it.status()?.is_redirection().then_some(Class::Success)));
    assert_eq!(get(302).await.unwrap().status(), 302);
}

#[tokio::test]
async fn a_write_that_is_to_be_repeated_elsewhere_has_failed() {
    let (client, retry) = built();
    let failed = Some((PermanentFailure, 1));
    for (status, expected) in [(307, failed), (308, failed), (303, None)] {
        let (url, _) = redirecting(status, "/elsewhere").await;
        for result in each_way(&client, &retry, || client.put(&url).body("a")).await {
            assert_eq!(
                (end(&result), result.unwrap().status().as_u16()),
                (expected, status)
            );
        }
    }
}

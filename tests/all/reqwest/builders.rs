//! What a request builder gets, with and without the middleware.

use std::future::pending;

use futures_util::future::BoxFuture;
use http::Extensions;
use http_body_util::BodyExt;
use tokio::io::AsyncWriteExt;
use tower_safe_retry::Outcome::{
    DeadlineExceeded, NotIdempotent, PermanentFailure, RetryExhausted, Success,
};
use tower_safe_retry::{
    BufferResponseLayer, Deadline, ErrorKind, Idempotency, Overrides, ReplayBody, ResumeLayer,
    SafeRetryLayer,
};

use super::ours::{ErrorExt, ReplayBodyExt, RequestBuilderExt, ResumeMiddleware, configure};
use super::reqwest_middleware::{ClientBuilder, ClientWithMiddleware, Next};
use super::service::end;
use super::{reqwest, reqwest_middleware};
use crate::resume::{Act, Origin, cut};
use crate::support::frames::{self, REFUSED_STREAM};
use crate::support::server::{closed_port, raw, read_head, scripted, serve};
use crate::support::{blob, ms, quick};

fn client() -> reqwest::Client {
    configure(reqwest::Client::builder().no_proxy())
        .build()
        .unwrap()
}

fn layer() -> SafeRetryLayer {
    SafeRetryLayer::new(quick())
}

fn with_middleware() -> ClientWithMiddleware {
    ClientBuilder::new(client()).with(layer()).build()
}

#[tokio::test]
async fn a_plain_request_takes_overrides_a_declaration_and_a_deadline() {
    let (url, record) = scripted(&[503]).await;
    let post = || client().post(&url).body("search").with_retry(&layer());
    assert_eq!(
        end(&tokio::spawn(post().send()).await.unwrap()),
        Some((NotIdempotent, 1))
    );
    let twice = post()
        .idempotency(Idempotency::Idempotent)
        .overrides(Overrides::new().max_attempts(2));
    assert_eq!(end(&twice.send().await), Some((RetryExhausted, 2)));
    assert_eq!(
        end(&post().extension(Deadline::after(ms(0))).send().await),
        Some((DeadlineExceeded, 0))
    );
    assert_eq!(record.bodies(), ["search"; 3]);

    let error = client()
        .get("no url")
        .with_retry(&layer())
        .send()
        .await
        .unwrap_err();
    assert_eq!(
        (end(&error), error.kind()),
        (Some((PermanentFailure, 0)), Some(ErrorKind::InvalidRequest))
    );
}

#[tokio::test]
async fn a_configured_client_neither_resends_nor_redirects() {
    let refuses_once = || {
        frames::answering(|number, stream| match number {
            0 => vec![frames::reset(stream, REFUSED_STREAM)],
            _ => vec![frames::ok(stream, &[])],
        })
    };
    let builder = || {
        reqwest::Client::builder()
            .no_proxy()
            .http2_prior_knowledge()
    };
    for (builder, resends) in [(builder(), true), (configure(builder()), false)] {
        let sent = builder
            .build()
            .unwrap()
            .post(refuses_once().await)
            .body("pay")
            .send()
            .await;
        assert_eq!(sent.is_ok(), resends);
    }
    assert_eq!(
        client()
            .get(scripted(&[302, 200]).await.0)
            .send()
            .await
            .unwrap()
            .status(),
        302
    );
}

#[tokio::test]
async fn each_of_reqwests_three_timeouts_is_transient() {
    let silent = serve(|_, _| pending()).await;
    let builder = || reqwest::Client::builder().no_proxy();
    let never_connects =
        tower::layer::layer_fn(|_| tower::service_fn(|_| pending::<Result<_, tower::BoxError>>()));
    for builder in [
        builder().timeout(ms(20)),
        builder().read_timeout(ms(20)),
        builder()
            .connect_timeout(ms(20))
            .connector_layer(never_connects),
    ] {
        let error = builder
            .build()
            .unwrap()
            .get(&silent)
            .with_retry(&layer())
            .send()
            .await
            .unwrap_err();
        assert_eq!(
            (end(&error), error.kind()),
            (Some((RetryExhausted, 4)), Some(ErrorKind::Timeout))
        );
    }
}

#[tokio::test]
async fn reqwests_own_error_can_be_had_back() {
    fn check(error: impl ErrorExt + std::fmt::Debug, url: &str) {
        assert!(error.as_reqwest().unwrap().is_connect());
        assert_eq!(error.into_reqwest().unwrap().url().unwrap().as_str(), url);
    }

    let (url, _socket) = closed_port();
    check(
        client()
            .get(&url)
            .with_retry(&layer())
            .send()
            .await
            .unwrap_err(),
        &url,
    );
    check(with_middleware().get(&url).send().await.unwrap_err(), &url);

    let request = with_middleware()
        .get(serve(|_, _| pending()).await)
        .with_extension(Deadline::after(ms(20)));
    let ours = request
        .send()
        .await
        .unwrap_err()
        .into_reqwest()
        .unwrap_err();
    assert_eq!(end(&ours).unwrap().0, DeadlineExceeded);
}

#[tokio::test]
async fn a_file_above_the_replay_limit_is_sent_again() {
    let (file, data) = (tempfile::NamedTempFile::new().unwrap(), blob(5 << 20, 1));
    std::fs::write(&file, &data).unwrap();
    let body = async || ReplayBody::file(&file).await.unwrap();
    let (url, record) = scripted(&[503, 200, 503, 200]).await;

    let plain = client()
        .put(&url)
        .with_retry(&layer())
        .replay_body(body().await);
    assert_eq!(end(&plain.send().await), Some((Success, 2)));
    assert_eq!(
        end(&with_middleware()
            .put(&url)
            .replay_body(body().await)
            .send()
            .await),
        Some((Success, 2))
    );
    // Without the layer it is a body like any other.
    ClientWithMiddleware::from(client())
        .put(&url)
        .replay_body(body().await)
        .send()
        .await
        .unwrap();
    assert!(record.bodies() == vec![data; 5]);
    assert!(
        record
            .all()
            .iter()
            .all(|seen| seen.headers["content-length"] == "5242880")
    );
}

#[tokio::test]
async fn a_replay_body_never_bypasses_a_middleware_that_replaces_or_transforms_it() {
    fn shout<'a>(
        mut request: reqwest::Request,
        extensions: &'a mut Extensions,
        next: Next<'a>,
    ) -> BoxFuture<'a, reqwest_middleware::Result<reqwest::Response>> {
        let body = request.body_mut().take().unwrap();
        let body = body.map_frame(|frame| {
            frame.map_data(|data| bytes::Bytes::from(data.to_ascii_uppercase()))
        });
        *request.body_mut() = Some(reqwest::Body::wrap(body));
        next.run(request, extensions)
    }

    let (url, record) = scripted(&[200]).await;
    let shouting = ClientBuilder::new(client())
        .with(shout)
        .with(layer())
        .build();
    assert_eq!(
        end(&shouting.put(&url).replay_body("first".into()).send().await),
        Some((PermanentFailure, 0))
    );
    with_middleware()
        .put(&url)
        .replay_body("first".into())
        .body("second")
        .send()
        .await
        .unwrap();
    assert_eq!(record.bodies(), ["second"]);
}

#[tokio::test]
async fn a_cut_body_is_buffered_and_fetched_again() {
    let url = raw(|number, mut stream| async move {
        read_head(&mut stream).await;
        let body = ["ha", "whole"][number % 2];
        let response =
            format!("HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: 5\r\n\r\n{body}");
        stream.write_all(response.as_bytes()).await
    });
    let (url, buffer) = (url.await, BufferResponseLayer::new(100));
    for response in [
        client()
            .get(&url)
            .with_retry(&layer())
            .buffer(buffer)
            .send()
            .await
            .unwrap(),
        ClientBuilder::from_client(with_middleware())
            .with(buffer)
            .build()
            .get(&url)
            .send()
            .await
            .unwrap(),
    ] {
        assert_eq!(
            (end(&response), response.url().as_str()),
            (Some((Success, 2)), &*url)
        );
        assert_eq!(response.text().await.unwrap(), "whole");
    }
}

#[tokio::test]
async fn a_cut_download_is_resumed_and_the_request_for_its_rest_is_retried() {
    let resuming = ResumeMiddleware::new(ResumeLayer::new(quick()), with_middleware());
    let resuming = ClientBuilder::new(client())
        .with(resuming)
        .with(layer())
        .build();
    let down = Act {
        status: Some(503),
        ..Act::default()
    };
    for is_plain in [true, false] {
        let origin = Origin::new(blob(300_000, 1), &[cut(100_000), down, Act::default()]);
        let url = origin.listen().await;
        let response = if is_plain {
            client()
                .get(url)
                .with_retry(&layer())
                .resume(ResumeLayer::new(quick()))
                .send()
                .await
                .unwrap()
        } else {
            resuming.get(url).send().await.unwrap()
        };
        assert!(response.bytes().await.unwrap() == blob(300_000, 1));
        assert_eq!(origin.asked(), ["", "100000-", "100000-"]);
    }
}

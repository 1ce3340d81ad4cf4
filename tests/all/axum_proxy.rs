//! axum, with no adapter.

use axum::response::IntoResponse;
use tower::{Layer, ServiceExt};
use tower_safe_retry::SafeRetryLayer;

use crate::support::server::Protocol::Http1;
use crate::support::server::{client, closed_port, scripted, serve};
use crate::support::{blob, chunked, ms, quick, request};

#[tokio::test]
async fn an_axum_proxy_replays_incoming_bodies_and_answers_502_or_504() {
    let through_proxy = async |upstream: String, policy| {
        let upstream_client = SafeRetryLayer::new(policy).layer(client::<axum::body::Body>(Http1));
        let forward = move |mut request: axum::extract::Request| async move {
            *request.uri_mut() = upstream.parse().unwrap();
            upstream_client.oneshot(request).await.into_response()
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(forward)).into_future());
        client(Http1)
            .request(request("PUT", &url, chunked(&blob(20_000, 1), 999)))
            .await
            .unwrap()
            .status()
    };
    let (flaky, record) = scripted(&[503, 200]).await;
    assert_eq!(through_proxy(flaky, quick()).await, 200);
    assert_eq!(record.bodies(), [blob(20_000, 1), blob(20_000, 1)]);

    let (closed, _socket) = closed_port();
    assert_eq!(through_proxy(closed, quick()).await, 502);
    assert_eq!(
        through_proxy(
            serve(|_, _| std::future::pending()).await,
            quick().total_timeout(ms(100))
        )
        .await,
        504
    );
}

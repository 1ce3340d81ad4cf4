//! Faults of the layers between ours and the client.

use std::task::{Context, Poll};
use std::{future, io};

use http::{Request, Response};
use tower::buffer::Buffer;
use tower::{Service, ServiceBuilder, ServiceExt};
use tower_http::follow_redirect::FollowRedirectLayer;
use tower_safe_retry::ErrorKind::{Connect, Other, Overloaded, ServiceClosed, Timeout};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{Outcome, ReplayBody};

use super::Verdict::{Doubtful, Permanent, Unsent};
use super::{verdict, verdict_on};
use crate::support::server::Protocol::Http1;
use crate::support::server::{client, closed_port, serve};
use crate::support::{URL, chunked, end, get, ms, quick, report, request, through};

#[tokio::test]
async fn towers_timeout_leaves_doubt_and_its_load_shedding_is_final() {
    let url = serve(|_, _| future::pending()).await;
    assert_eq!(
        verdict(
            ServiceBuilder::new().timeout(ms(20)).service(client(Http1)),
            &url
        )
        .await,
        Doubtful(Timeout)
    );
    let full = ServiceBuilder::new()
        .load_shed()
        .concurrency_limit(0)
        .service(client(Http1));
    assert_eq!(verdict(full, &url).await, Permanent(Overloaded));
}

#[tokio::test]
async fn a_buffer_passes_on_a_calls_error_but_its_own_is_final() {
    #[derive(Clone)]
    struct NeverReady;

    impl Service<Request<ReplayBody>> for NeverReady {
        type Response = Response<()>;
        type Error = io::Error;
        type Future = future::Pending<io::Result<Response<()>>>;

        fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
            Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()))
        }

        fn call(&mut self, _: Request<ReplayBody>) -> Self::Future {
            future::pending()
        }
    }

    let (url, _socket) = closed_port();
    assert_eq!(
        verdict(Buffer::new(client(Http1), 1), &url).await,
        Unsent(Connect)
    );
    assert_eq!(
        verdict(Buffer::new(NeverReady, 1), &url).await,
        Permanent(ServiceClosed)
    );

    let (buffer, worker) = Buffer::pair(client(Http1), 1);
    drop(worker);
    let error = through(quick(), buffer, get()).await.unwrap_err();
    assert_eq!(
        (error.kind(), error.report().attempts()),
        (Some(ServiceClosed), 0)
    );
    assert!(!error.report().may_have_applied());
}

#[tokio::test]
async fn an_error_is_not_known_by_its_text() {
    let lookalike = Mock::new([Step::error(
        || "connection refused: timed out (os error 111)",
    )]);
    assert_eq!(verdict(lookalike, URL).await, Permanent(Other));
}

#[tokio::test]
async fn a_redirect_to_a_closed_port_does_not_repeat_the_post() {
    let (closed, _socket) = closed_port();
    let url = serve(move |_, request: Request<_>| {
        let see_other = Response::builder()
            .status(303)
            .header("location", &closed)
            .body(ReplayBody::default());
        async {
            crate::support::drain(request.into_body()).await;
            Ok(see_other?)
        }
    })
    .await;
    let following = ServiceBuilder::new()
        .layer(FollowRedirectLayer::new())
        .service(client(Http1))
        .map_err(tower::BoxError::from);

    let answer = through(quick(), following.clone(), request("POST", &url, "")).await;
    assert_eq!(end(&answer), (Outcome::NotIdempotent, 1));
    assert!(report(&answer).may_have_applied());
    // Even where `retry_unsent` was set in error, a body that was read gives the first hop away.
    assert_eq!(
        verdict_on(
            following,
            request("POST", &url, chunked(&"amount=10".into(), 4))
        )
        .await,
        Doubtful(Connect)
    );
}

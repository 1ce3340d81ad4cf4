//! Faults on an HTTP/2 connection.

use std::sync::Arc;

use futures_util::stream;
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use tokio::io::AsyncWriteExt;
use tokio::sync::Notify;
use tokio::time::sleep;
use tower_safe_retry::ErrorKind::{ConnectionLost, Protocol, Refused, RequestBody, Reset, Timeout};
use tower_safe_retry::Outcome;

use super::Verdict::{Doubtful, Permanent, Unsent};
use super::{verdict, verdict_on};
use crate::support::frames::{
    CLOSE, NO_ERROR, Peer, REFUSED_STREAM, answering, go_away, illegal, ok, reset, unfinished,
};
use crate::support::server::Protocol::Http2;
use crate::support::server::{client, raw};
use crate::support::{chunked, drain, end, ms, quick, request, streamed, through};

#[tokio::test]
async fn of_all_resets_only_refused_stream_is_proof() {
    for (code, expected) in [
        (REFUSED_STREAM, Unsent(Refused)),
        (NO_ERROR, Doubtful(Reset)),
        (0x2, Doubtful(Reset)),
        (0x8, Doubtful(Reset)),
        (0xb, Doubtful(Reset)),
        (0xd, Permanent(Protocol)),
    ] {
        let url = answering(move |_, stream| vec![reset(stream, code)]).await;
        assert_eq!(verdict(client(Http2), &url).await, expected, "code {code}");
    }
}

#[tokio::test]
async fn a_goaway_is_proof_only_if_the_body_was_seen_to_be_polled() {
    let two_steps = vec![go_away(u32::MAX >> 1, NO_ERROR), go_away(0, NO_ERROR)];
    for frames in [vec![go_away(0, NO_ERROR)], vec![go_away(0, 0xb)], two_steps] {
        let url = answering(move |_, _| frames.clone()).await;
        let post = |body| verdict_on(client(Http2), request("POST", &url, body));
        assert_eq!(post(chunked(&"amount=10".into(), 4)).await, Unsent(Refused));
        assert_eq!(post("amount=10".into()).await, Doubtful(Refused));
        assert_eq!(post("".into()).await, Doubtful(Refused));
    }
}

#[tokio::test]
async fn a_goaway_that_spares_our_stream_decides_nothing() {
    let url = answering(|_, stream| vec![go_away(stream, 0x2), ok(stream, &[])]).await;
    assert_eq!(
        end(&through(quick(), client(Http2), request("POST", &url, "")).await),
        (Outcome::Success, 1)
    );

    let url = answering(|_, stream| vec![go_away(stream, NO_ERROR), CLOSE]).await;
    let streamed = request("POST", &url, chunked(&"amount=10".into(), 4));
    assert_eq!(
        verdict_on(client(Http2), streamed).await,
        Doubtful(ConnectionLost)
    );
}

/// hyper cancels a request that waits for a stream slot when GOAWAY comes, and may have sent its head.
#[tokio::test]
async fn a_cancelled_request_is_not_taken_for_unsent() {
    let arrived = Arc::new(Notify::new());
    let tell = arrived.clone();
    let url = raw(move |_, stream| {
        let tell = tell.clone();
        async move {
            let mut peer = Peer::accept(stream).await?;
            let first = peer.request().await?;
            tell.notify_one();
            sleep(ms(300)).await;
            peer.0
                .write_all(&[go_away(u32::MAX >> 1, NO_ERROR), ok(first, &[])].concat())
                .await?;
            peer.request().await
        }
    })
    .await;
    let client = client(Http2);
    let first = tokio::spawn(client.request(request("GET", &url, "")));
    arrived.notified().await;
    sleep(ms(50)).await;

    let parked = through(
        quick().retry_unsent(true),
        client,
        request("POST", &url, ""),
    )
    .await;
    assert_eq!(end(&parked), (Outcome::NotIdempotent, 1));
    let error = parked.unwrap_err();
    let mut causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| {
        error.source()
    });
    assert!(
        causes.any(|cause| cause.downcast_ref().is_some_and(hyper::Error::is_canceled)),
        "{error:?}"
    );
    assert!(error.report().may_have_applied() && first.await.unwrap().is_ok());
}

#[tokio::test]
async fn a_lost_or_garbled_connection_leaves_doubt() {
    let resetting = raw(|_, stream| async {
        let mut peer = Peer::accept(stream).await?;
        peer.request().await?;
        peer.0.set_zero_linger()
    });
    for (url, kind) in [
        (answering(|_, _| vec![CLOSE]).await, ConnectionLost),
        (resetting.await, ConnectionLost),
        (answering(|_, _| vec![illegal()]).await, Protocol),
    ] {
        assert_eq!(verdict(client(Http2), &url).await, Doubtful(kind));
    }
}

/// Whether the client learns of it in the handshake or after is a race, but it is always transient.
#[tokio::test]
async fn a_close_on_accept_is_transient() {
    let url = raw(|_, stream| async { drop(stream) }).await;
    assert_eq!(
        end(&through(quick(), client(Http2), request("GET", &url, "")).await),
        (Outcome::RetryExhausted, 4)
    );
}

#[tokio::test]
async fn a_connection_that_closed_while_idle_is_replaced() {
    let url = answering(|_, stream| vec![ok(stream, &[]), CLOSE]).await;
    let client = client(Http2);
    for _ in 0..2 {
        assert_eq!(
            end(&through(quick(), client.clone(), request("POST", &url, "")).await),
            (Outcome::Success, 1)
        );
        sleep(ms(100)).await;
    }
}

#[tokio::test]
async fn a_ping_timeout_leaves_doubt() {
    let mut builder = Client::builder(TokioExecutor::new());
    builder
        .http2_only(true)
        .timer(TokioTimer::new())
        .http2_keep_alive_interval(ms(20))
        .http2_keep_alive_timeout(ms(20));
    assert_eq!(
        verdict(builder.build_http(), &answering(|_, _| vec![]).await).await,
        Doubtful(Timeout)
    );
}

#[tokio::test]
async fn a_cut_body_is_the_callers_to_see() {
    let url = answering(|_, stream| vec![unfinished(stream), CLOSE]).await;
    let answer = through(quick(), client(Http2), request("GET", &url, "")).await;
    assert_eq!(end(&answer), (Outcome::Success, 1));
    assert!(drain(answer.unwrap()).await.1.is_some());
}

#[tokio::test]
async fn a_body_that_fails_with_refused_stream_is_no_refusal() {
    let url = answering(|_, _| vec![]).await;
    let failing = || {
        let body = streamed(stream::iter([Err(h2::Error::from(
            h2::Reason::REFUSED_STREAM,
        )
        .into())]));
        request("POST", &url, body)
    };
    assert_eq!(
        verdict_on(client(Http2), failing()).await,
        Permanent(RequestBody)
    );
    let bare =
        tower_safe_retry::classify_error(&client(Http2).request(failing()).await.unwrap_err());
    assert_eq!(
        (bare.kind(), bare.is_transient(), bare.is_unsent()),
        (RequestBody, false, false)
    );
}

//! Failures beneath gRPC, on real sockets.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use tokio::time::sleep;
use tonic::Code::{
    self, Cancelled, Internal, NotFound, PermissionDenied, ResourceExhausted, Unavailable,
};
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tower::util::MapRequest;
use tower::{Layer, ServiceExt};
use tower_safe_retry::Outcome::{self, NotIdempotent, PermanentFailure, RetryExhausted};
use tower_safe_retry::{Attempt, Budget, Idempotency, Policy, Report, SafeRetryLayer};

use super::fixture::*;
use crate::support::frames::{CLOSE, NO_ERROR, REFUSED_STREAM, answering, go_away, ok, reset};
use crate::support::server::closed_port;
use crate::support::{ms, quick};

fn not_found(stream: u32) -> Vec<u8> {
    ok(
        stream,
        &[("content-type", "application/grpc"), ("grpc-status", "5")],
    )
}

async fn ending(
    policy: Policy,
    url: &str,
    request: tonic::Request<String>,
) -> (Code, (Outcome, u32)) {
    let answer = say(policy, channel(url.to_owned()), request).await;
    (code(&answer), end(&answer))
}

#[tokio::test]
async fn a_failed_connect_is_retried_for_any_call() {
    let (url, _socket) = closed_port();
    for policy in [
        quick(),
        configured(&RETRY.replace("UNAVAILABLE", "INTERNAL"), ""),
    ] {
        let status = say(
            policy,
            channel(url.clone()),
            marked(hello(), Idempotency::NotIdempotent),
        )
        .await
        .unwrap_err();
        let report = Report::of(&status).unwrap();
        assert_eq!(
            (status.code(), report.attempts(), report.may_have_applied()),
            (Unavailable, 4, false)
        );
    }
}

#[tokio::test]
async fn a_lost_connection_is_unavailable_and_proves_nothing() {
    let url = answering(|_, _| vec![CLOSE]).await;
    assert_eq!(
        ending(quick(), &url, hello()).await,
        (Unavailable, (NotIdempotent, 1))
    );
    assert_eq!(
        ending(quick(), &url, marked(hello(), Idempotency::Idempotent)).await,
        (Unavailable, (RetryExhausted, 4))
    );
    assert_eq!(
        ending(configured(RETRY, ""), &url, hello()).await,
        (Unavailable, (RetryExhausted, 4))
    );
}

#[tokio::test]
async fn a_reset_maps_by_its_code() {
    for (reason, code) in [
        (0x8, Cancelled),
        (0xb, ResourceExhausted),
        (0xc, PermissionDenied),
        (0x2, Internal),
        (NO_ERROR, Internal),
    ] {
        let url = answering(move |_, stream| vec![reset(stream, reason)]).await;
        assert_eq!(
            ending(configured(RETRY, ""), &url, hello()).await,
            (code, (PermanentFailure, 1))
        );
        let listed = configured(
            &RETRY
                .replace("\"ABORTED\"", &(code as i32).to_string())
                .replace(": 4", ": 2"),
            "",
        );
        assert_eq!(
            ending(listed, &url, hello()).await,
            (code, (RetryExhausted, 2))
        );
    }
}

#[tokio::test]
async fn a_refusal_is_repeated_once_and_counted_nowhere() {
    let refusals: [fn(u32) -> Vec<u8>; 2] = [
        |stream| reset(stream, REFUSED_STREAM),
        |_| go_away(0, NO_ERROR),
    ];
    for refuse in refusals {
        let url = answering(move |number, stream| {
            vec![if number == 0 {
                refuse(stream)
            } else {
                not_found(stream)
            }]
        })
        .await;
        let plain: MapRequest<_, _> =
            channel(url).map_request(|request: http::Request<tonic::body::Body>| {
                assert!(
                    !request.headers().contains_key("grpc-previous-rpc-attempts")
                        && request.extensions().get::<Attempt>().is_none()
                );
                request
            });
        let policy = Policy::new()
            .max_attempts(1)
            .budget(Budget::new().reserve(0));
        let mut client = tonic::client::Grpc::new(SafeRetryLayer::new(policy).layer(plain));
        client.ready().await.unwrap();
        let answer = client.unary(hello(), PATH, Codec::default()).await;
        assert_eq!(
            (code(&answer), end(&answer)),
            (NotFound, (PermanentFailure, 1))
        );
    }

    let always = answering(|_, stream| vec![reset(stream, REFUSED_STREAM)]).await;
    assert_eq!(
        ending(quick(), &always, hello()).await,
        (Unavailable, (RetryExhausted, 4))
    );
    let unlisted = configured(&RETRY.replace("UNAVAILABLE", "INTERNAL"), "");
    assert_eq!(
        ending(unlisted, &always, hello()).await,
        (Unavailable, (PermanentFailure, 1))
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn no_undeclared_call_runs_twice_while_the_server_restarts() {
    let (url, reserved) = closed_port();
    let address = reserved.local_addr().unwrap();
    drop(reserved);
    let (fixture, is_over) = (Fixture::new("ok"), Arc::new(AtomicBool::new(false)));
    let (channel, policy) = (channel(url), quick().max_attempts(20).budget(None));
    let callers = (0..8).map(|caller| {
        let (channel, policy, is_over) = (channel.clone(), policy.clone(), is_over.clone());
        tokio::spawn(async move {
            let mut answers = Vec::new();
            while !is_over.load(SeqCst) && answers.len() < 20_000 {
                let id = format!("{caller}-{}", answers.len());
                answers.push((
                    id.clone(),
                    say(
                        policy.clone(),
                        channel.clone(),
                        within(ms(10_000), generated(id)),
                    )
                    .await,
                ));
            }
            answers
        })
    });
    let callers: Vec<_> = callers.collect();

    let mut restarts = 0;
    for _ in 0..1_000 {
        // Another test's connection may have the port for a moment.
        let Ok(incoming) = TcpIncoming::bind(address) else {
            sleep(ms(10)).await;
            continue;
        };
        let serving = Server::builder().serve_with_incoming_shutdown(
            fixture.handler(),
            incoming.with_nodelay(Some(true)),
            sleep(ms(15)),
        );
        serving.await.unwrap();
        restarts += 1;
        if restarts == 100 {
            break;
        }
    }
    is_over.store(true, SeqCst);
    let answers = futures_util::future::try_join_all(callers)
        .await
        .unwrap()
        .into_iter()
        .flatten();

    let (mut ran, mut retried) = (HashSet::new(), 0);
    for id in fixture
        .arrivals()
        .into_iter()
        .flat_map(|arrival| arrival.messages)
    {
        assert!(ran.insert(id.clone()), "{id} ran twice");
    }
    for (id, answer) in answers {
        let report = Report::of(&answer);
        assert!(report.is_none_or(Report::may_have_applied) || !ran.contains(&id));
        retried += usize::from(answer.is_ok() && report.is_some());
    }
    println!("{} calls ran, {retried} of them after a retry", ran.len());
    assert!(restarts == 100 && retried > 0);
}

#[tokio::test(start_paused = true)]
async fn a_transparent_retry_beside_a_hedge_has_a_number_of_its_own() {
    use tower_safe_retry::test_util::{Mock, Step};

    use crate::support::{RequestExt, request, through};

    // Only a real connection makes this error, so one is fetched from a server in memory.
    let (near, far) = tokio::io::duplex(1 << 16);
    tokio::spawn(async {
        let mut peer = crate::support::frames::Peer::accept(far).await?;
        let stream = peer.request().await?;
        tokio::io::AsyncWriteExt::write_all(&mut peer.0, &reset(stream, REFUSED_STREAM)).await?;
        peer.request().await
    });
    let (mut sender, connection) = h2::client::handshake(near).await.unwrap();
    tokio::spawn(connection);
    let sent = sender
        .send_request(request("GET", "http://api.test/", "").map(drop), true)
        .unwrap();
    let refusal = Arc::new(sent.0.await.unwrap_err());

    let mock = Mock::new([
        Step::error(move || refusal.clone()).after(ms(150)),
        Step::hang(),
        Step::hang(),
        Step::ok(),
    ]);
    let policy = configured(
        r#""hedgingPolicy": {"maxAttempts": 3, "hedgingDelay": "0.1s"}"#,
        "",
    );
    let call = request("POST", "/test.Echo/Say", "").header("content-type", "application/grpc");
    let answer = through(policy, mock.clone(), call).await;
    let mut numbers: Vec<_> = Report::of(&answer)
        .unwrap()
        .history()
        .iter()
        .map(|attempt| attempt.number())
        .collect();
    numbers.sort();
    assert_eq!(
        (numbers, Report::of(&answer).unwrap().attempts()),
        (vec![1, 2, 3, 4], 3)
    );
    let previous = |seen: &tower_safe_retry::test_util::Received| {
        seen.head()
            .headers
            .get("grpc-previous-rpc-attempts")
            .cloned()
    };
    assert_eq!(
        format!(
            "{:?}",
            mock.received().iter().map(previous).collect::<Vec<_>>()
        ),
        r#"[None, Some("1"), None, Some("2")]"#
    );
}

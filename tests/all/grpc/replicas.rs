//! Several servers, the breaker, and the mark of an exhausted call.

use tonic::Code::{Ok as Done, Unavailable};
use tonic::client::Grpc;
use tonic::transport::{Channel, Endpoint};
use tower::{ServiceExt, service_fn};
use tower_safe_retry::{Breaker, Budget, Endpoints, Idempotency, Outcome, SafeRetry};

use super::fixture::*;
use crate::support::server::{self, Protocol::Http2, closed_port};
use crate::support::{ms, quick, steady};

async fn say_through<S>(service: S) -> Answer
where
    S: tonic::client::GrpcService<tonic::body::Body, ResponseBody: Send + 'static>,
    S::ResponseBody: http_body::Body<Data = bytes::Bytes, Error: Into<tower::BoxError> + Send>,
{
    let mut client = Grpc::new(service);
    assert!(client.ready().await.is_ok());
    client.unary(hello(), PATH, Codec::default()).await
}

#[tokio::test]
async fn a_call_moves_past_a_dead_replica_over_hyper_and_over_channels() {
    let ((dead, _socket), fixture) = (closed_port(), Fixture::new("ok"));
    let urls = [dead, fixture.listen()];
    let endpoints = Endpoints::new([&urls[0]])
        .unwrap()
        .fallback([&urls[1]])
        .unwrap();
    let policy = quick().endpoints(endpoints);

    let over_hyper = SafeRetry::new(server::client(Http2), policy.clone());
    assert_eq!(end(&say_through(over_hyper).await), (Outcome::Success, 2));

    let channels = urls.map(|url| (url.parse::<http::Uri>().unwrap(), channel(url)));
    let by_origin = service_fn(|request: http::Request<_>| {
        let found = channels
            .iter()
            .find(|(uri, _)| uri.authority() == request.uri().authority());
        found.unwrap().1.clone().oneshot(request)
    });
    assert_eq!(
        end(&say_through(SafeRetry::new(by_origin, policy)).await),
        (Outcome::Success, 2)
    );
    assert_eq!(fixture.arrivals().len(), 2);
}

#[tokio::test]
async fn a_dead_endpoint_of_balance_list_costs_no_budget() {
    let ((dead, _socket), fixture) = (closed_port(), Fixture::new("ok"));
    let urls = [dead, fixture.listen(), fixture.listen()];
    let balanced = Channel::balance_list(
        urls.into_iter()
            .map(|url| Endpoint::from_shared(url).unwrap()),
    );
    let (policy, mut retried) = (
        quick()
            .max_attempts(50)
            .budget(Budget::new().reserve(0).ratio(0, 1)),
        0,
    );
    for _ in 0..200 {
        let answer = say(policy.clone(), balanced.clone(), hello()).await;
        assert_eq!(code(&answer), Done);
        retried += usize::from(tower_safe_retry::Report::of(&answer).is_some());
    }
    assert!(retried > 0 && fixture.arrivals().len() == 200);
}

#[tokio::test(start_paused = true)]
async fn unavailable_opens_the_breaker_and_other_codes_do_not() {
    for (script, expected) in [
        ("14", Outcome::CircuitOpen),
        ("13", Outcome::PermanentFailure),
        ("http=429", Outcome::NotIdempotent),
    ] {
        let policy = steady().breaker(Breaker::new().failures(2).hold_for(ms(0)));
        let mut client = client(policy, Fixture::new(script).in_memory()).await;
        let mut ends = Vec::new();
        for _ in 0..3 {
            client.ready().await.unwrap();
            let answer = client.unary(hello(), PATH, Codec::default()).await;
            assert_eq!(code(&answer) == Unavailable, script != "13");
            ends.push(end(&answer).0);
        }
        assert_eq!(ends[2], expected);
    }
}

#[tokio::test]
async fn a_marked_status_tells_its_next_receiver_not_to_retry() {
    let (dead, _socket) = closed_port();
    for channel in [Fixture::new("14").on_loopback(), channel(dead)] {
        let status = say(
            quick().mark_exhausted(true),
            channel,
            marked(hello(), Idempotency::Idempotent),
        )
        .await
        .unwrap_err();
        assert_eq!(
            status.metadata().get("grpc-retry-pushback-ms").unwrap(),
            "-1"
        );
    }
}

//! `grpc::Methods`.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use futures_util::StreamExt;
use futures_util::future::try_join_all;
use futures_util::stream;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Server};
use tonic::{Request, Response};
use tower::service_fn;
use tower_safe_retry::grpc::Methods;
use tower_safe_retry::{Idempotency, Policy, Report};

use super::fixture::*;
use crate::support::{ms, steady};

/// The attempts after UNAVAILABLE, and the copies of a slow call.
async fn retries_and_hedges(
    methods: &Methods,
    request: impl Fn() -> Request<String>,
) -> [usize; 2] {
    let policy = steady().grpc_methods(methods.clone()).hedge_after(ms(10));
    [
        result(policy.clone(), "14", request()).await.1,
        result(policy, "sleep=900 ok", request()).await.1,
    ]
}

#[tokio::test(start_paused = true)]
async fn a_listed_method_is_retried_and_only_a_read_is_hedged() {
    for name in [
        "/test.Echo/Say",
        "test.Echo/Say",
        "test.Echo",
        " /test.Echo/ ",
    ] {
        let read = Methods::new().no_side_effects([name]);
        assert_eq!(retries_and_hedges(&read, hello).await, [4, 4]);
        assert_eq!(
            retries_and_hedges(&read, || marked(hello(), Idempotency::NotIdempotent)).await,
            [1, 1]
        );
        assert_eq!(
            retries_and_hedges(&Methods::new().idempotent([name]), hello).await,
            [4, 1]
        );
        // The server has read the message, so this proves nothing.
        assert_eq!(
            retries_and_hedges(&Methods::new().single_message([name]), hello).await,
            [1, 1]
        );
    }
    let others =
        Methods::new().no_side_effects(["", "/", "test", "Say", "test.Echo/Sa", "test.Echo/say"]);
    assert_eq!(retries_and_hedges(&others, hello).await, [1, 1]);
}

/// How many attempts a call gets that loses its connection with its message unread.
async fn attempts_unread(methods: Methods) -> u32 {
    let lost = service_fn(|_| async {
        Err::<http::Response<()>, _>(std::io::Error::from(std::io::ErrorKind::BrokenPipe))
    });
    let message = crate::support::chunked(&"message".into(), 7);
    let call = http::Request::post("/test.Echo/Say")
        .header("content-type", "application/grpc")
        .body(message)
        .unwrap();
    let answer = crate::support::through(steady().grpc_methods(methods), lost, call).await;
    let report = Report::of(&answer).unwrap();
    assert_eq!(report.may_have_applied(), report.attempts() == 1);
    report.attempts()
}

#[tokio::test(start_paused = true)]
async fn an_unread_message_is_proof_only_for_a_method_that_takes_one() {
    assert_eq!(
        attempts_unread(Methods::new().single_message(["test.Echo"])).await,
        4
    );
    assert_eq!(attempts_unread(Methods::new()).await, 1);
}

#[cfg(feature = "grpc-descriptor")]
#[tokio::test(start_paused = true)]
async fn a_descriptor_set_says_the_same() {
    use prost::Message;
    use prost_types::method_options::IdempotencyLevel::{
        IdempotencyUnknown, Idempotent, NoSideEffects,
    };
    use prost_types::*;

    let encode = |level: method_options::IdempotencyLevel, client_streaming| {
        let options = MethodOptions {
            idempotency_level: Some(level.into()),
            ..Default::default()
        };
        let method = MethodDescriptorProto {
            name: Some("Say".into()),
            options: Some(options),
            client_streaming,
            server_streaming: Some(true),
            ..Default::default()
        };
        let service = ServiceDescriptorProto {
            name: Some("Echo".into()),
            method: vec![method],
            options: None,
        };
        let file = FileDescriptorProto {
            package: Some("test".into()),
            service: vec![service],
            ..Default::default()
        };
        FileDescriptorSet { file: vec![file] }.encode_to_vec()
    };
    let read = |bytes: &[u8]| Methods::from_descriptor_set(bytes).unwrap();
    for (level, expected) in [
        (NoSideEffects, [4, 4]),
        (Idempotent, [4, 1]),
        (IdempotencyUnknown, [1, 1]),
    ] {
        assert_eq!(
            retries_and_hedges(&read(&encode(level, None)), hello).await,
            expected
        );
    }
    let [unary, streaming] = [None, Some(true)].map(|streams| encode(IdempotencyUnknown, streams));
    assert_eq!(attempts_unread(read(&unary)).await, 4);
    assert_eq!(attempts_unread(read(&streaming)).await, 1);
    assert_eq!(
        attempts_unread(read(&[streaming, unary.clone()].concat())).await,
        1
    );

    assert!(
        format!("{:?}", read(tonic_health::pb::FILE_DESCRIPTOR_SET))
            .contains("grpc.health.v1.Health/Watch")
    );
    for bad in [&unary[..unary.len() - 1], b"", b"syntax = \"proto3\";"] {
        assert!(
            Methods::from_descriptor_set(bad)
                .unwrap_err()
                .to_string()
                .starts_with("invalid FileDescriptorSet: ")
        );
    }
}

type Runs = Arc<Mutex<HashMap<String, u32>>>;

/// A server that ends each connection after 200 ms, and counts how often each call has run.
/// `Say` runs once it has its message. `Stream` runs on its headers alone.
fn short_lived_connections() -> (Channel, Runs) {
    let runs = Runs::default();
    let counts = runs.clone();
    let handler = service_fn(move |request: http::Request<tonic::body::Body>| {
        let counts = counts.clone();
        let run = move |id: String| *counts.lock().unwrap().entry(id).or_default() += 1;
        if let Some(id) = request.headers().get("x-stream") {
            run(id.to_str().unwrap().to_owned());
        }
        let answer = service_fn(move |message: Request<String>| {
            run(message.into_inner());
            async {
                tokio::time::sleep(ms(3)).await;
                Ok(Response::new(String::new()))
            }
        });
        async {
            Ok::<_, Infallible>(
                tonic::server::Grpc::new(Codec::default())
                    .unary(answer, request)
                    .await,
            )
        }
    });
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse().unwrap())
        .unwrap()
        .with_nodelay(Some(true));
    let url = format!("http://{}", incoming.local_addr().unwrap());
    // tonic closes a socket without reading it empty. The kernel then resets the connection, and answers
    // on their way are lost, which no client can mend. A second handle makes the close a lingering one.
    let mut handles = Vec::new();
    let incoming = incoming.map(move |stream| {
        let stream = stream?.into_std()?;
        handles.push(stream.try_clone()?);
        tokio::net::TcpStream::from_std(stream)
    });
    tokio::spawn(
        Server::builder()
            .max_connection_age(ms(200))
            .serve_with_incoming(handler, incoming),
    );
    (channel(url), runs)
}

/// Makes 10,000 calls from 24 tasks.
async fn hammer<F: Future<Output = Answer> + Send>(
    call: impl Fn(String) -> F + Clone + Send + 'static,
) -> Vec<Answer> {
    let worker = |first: usize| {
        let call = call.clone();
        tokio::spawn(async move {
            let mut answers = Vec::new();
            for id in (first..10_000).step_by(24) {
                answers.push(call(id.to_string()).await);
            }
            answers
        })
    };
    try_join_all((0..24).map(worker))
        .await
        .unwrap()
        .into_iter()
        .flatten()
        .collect()
}

fn knowing_say() -> Policy {
    Policy::new().grpc_methods(Methods::new().single_message(["test.Echo/Say"]))
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
#[ignore = "takes over five seconds"]
async fn no_unary_call_fails_or_runs_twice_while_connections_age_out() {
    let ((channel, runs), policy) = (short_lived_connections(), knowing_say());
    let answers = hammer(move |id| say(policy.clone(), channel.clone(), generated(id))).await;
    let failures: Vec<_> = answers.iter().filter(|answer| answer.is_err()).collect();
    assert!(failures.is_empty(), "{failures:?}");
    let runs = runs.lock().unwrap();
    assert!(runs.len() == 10_000 && runs.values().all(|count| *count == 1));
    println!(
        "{} calls were retried",
        answers.iter().filter_map(Report::of).count()
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
#[ignore = "takes over five seconds"]
async fn no_streaming_handler_runs_twice_while_connections_age_out() {
    let ((channel, runs), policy) = (short_lived_connections(), knowing_say());
    let answers = hammer(move |id| {
        let mut request = generated(stream::iter([format!("message {id}")]));
        request
            .metadata_mut()
            .insert("x-stream", id.parse().unwrap());
        let (client, path) = (
            client(policy.clone(), channel.clone()),
            "/test.Echo/Stream".parse().unwrap(),
        );
        async {
            client
                .await
                .client_streaming(request, path, Codec::default())
                .await
        }
    });
    let failures = answers
        .await
        .iter()
        .filter(|answer| answer.is_err())
        .count();
    let runs = runs.lock().unwrap();
    assert!(runs.len() >= 2 * (10_000 - failures) && runs.values().all(|count| *count == 1));
    println!("{failures} calls failed in doubt");
}

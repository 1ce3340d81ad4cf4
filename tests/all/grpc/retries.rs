//! What is retried, when, and what the caller gets.

use futures_util::{StreamExt, stream};
use tonic::Code::{self, Aborted, Internal, NotFound, Ok as Done, ResourceExhausted, Unavailable};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tonic_types::StatusExt;
use tower::{Layer, ServiceExt};
use tower_safe_retry::Idempotency::{Idempotent, NotIdempotent};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{Budget, Outcome, Report, SafeRetryLayer};

use super::fixture::*;
use crate::support::{RequestExt, ms, post, quick, steady};

fn declared() -> tonic::Request<String> {
    marked(hello(), Idempotent)
}

#[tokio::test(start_paused = true)]
async fn without_a_config_only_a_key_or_a_declaration_permits_a_retry() {
    let mut keyed = hello();
    keyed
        .metadata_mut()
        .insert("idempotency-key", "7".parse().unwrap());
    assert_eq!(result(steady(), "14, ok", hello()).await, (Unavailable, 1));
    assert_eq!(result(steady(), "14, ok", keyed).await, (Done, 2));
    assert_eq!(result(steady(), "14", declared()).await, (Unavailable, 4));
    for code in (1..=16).filter(|code| *code != 14) {
        assert_eq!(
            result(steady(), &format!("{code}, ok"), declared()).await,
            (Code::from_i32(code), 1)
        );
    }
    for with_a_wait in ["push=5 8, ok", "info=5 8, ok"] {
        assert_eq!(result(steady(), with_a_wait, declared()).await, (Done, 2));
    }
}

#[tokio::test(start_paused = true)]
async fn a_config_permits_its_codes_and_outranks_the_policy_but_not_the_caller() {
    let policy = || configured(RETRY, "").max_attempts(1);
    assert_eq!(result(policy(), "10, 14, ok", hello()).await, (Done, 3));
    assert_eq!(result(policy(), "13, ok", declared()).await, (Internal, 1));
    assert_eq!(
        result(policy(), "push=5 8, ok", hello()).await,
        (ResourceExhausted, 1)
    );
    assert_eq!(
        result(policy(), "14, ok", marked(hello(), NotIdempotent)).await,
        (Unavailable, 1)
    );
    assert_eq!(
        result(configured(&RETRY.replace(": 4", ": 99"), ""), "10", hello()).await,
        (Aborted, 5)
    );
}

#[tokio::test(start_paused = true)]
async fn the_configs_backoff_is_jittered_by_a_fifth_and_each_retry_is_numbered() {
    let mut firsts = std::collections::BTreeSet::new();
    for _ in 0..30 {
        let (_, fixture) = play(configured(RETRY, ""), "14", hello()).await;
        let gaps: Vec<_> = fixture
            .times()
            .windows(2)
            .map(|pair| pair[1] - pair[0])
            .collect();
        assert!(
            gaps.iter()
                .zip([100, 200, 300])
                .all(|(gap, step)| (step * 8 / 10..=step * 12 / 10).contains(gap)),
            "{gaps:?}"
        );
        firsts.insert(gaps[0]);
        let numbers = fixture
            .arrivals()
            .into_iter()
            .map(|arrival| arrival.previous_attempts.unwrap_or_default());
        assert_eq!(numbers.collect::<Vec<_>>(), ["", "1", "2", "3"]);
    }
    assert!(firsts.first() < Some(&100) && firsts.last() > Some(&100));
}

#[tokio::test(start_paused = true)]
async fn pushback_is_exact_and_restarts_the_backoff() {
    let times = play(configured(RETRY, ""), "14, push=1000 14, 14, ok", hello())
        .await
        .1
        .times();
    assert!(
        times[2] - times[1] == 1_000 && (80..=120).contains(&(times[3] - times[2])),
        "{times:?}"
    );
    assert_eq!(
        play(configured(RETRY, ""), "push=0 14", hello())
            .await
            .1
            .times(),
        [0; 4]
    );
    for refusal in ["push=-1", "push=soon", "push=1 push=1"] {
        assert_eq!(
            end(
                &play(configured(RETRY, ""), &format!("{refusal} 14, ok"), hello())
                    .await
                    .0
            ),
            (Outcome::PermanentFailure, 1)
        );
    }
    let status = play(configured(RETRY, ""), "push=30001 14", hello())
        .await
        .0
        .unwrap_err();
    let report = Report::of(&status).unwrap();
    assert_eq!(
        (report.outcome(), report.retry_after()),
        (Outcome::Deferred, Some(ms(30_001)))
    );
}

#[tokio::test(start_paused = true)]
async fn retry_info_acts_as_retry_after_unless_there_is_pushback() {
    assert!(
        (2_000..=2_200).contains(
            &play(steady(), "info=2000 14, ok", declared())
                .await
                .1
                .times()[1]
        )
    );
    assert_eq!(
        play(steady(), "info=1 14, ok", declared()).await.1.times(),
        [0, 100]
    );
    assert_eq!(
        play(steady(), "info=2000 push=7 14, ok", declared())
            .await
            .1
            .times(),
        [0, 7]
    );
}

#[tokio::test(start_paused = true)]
async fn response_headers_or_an_outgrown_buffer_commit_the_call() {
    assert_eq!(
        result(configured(RETRY, ""), "headers 14, ok", hello()).await,
        (Unavailable, 1)
    );
    let (answer, fixture) = play(
        configured(RETRY, "").replay_limit(1_000),
        "14, ok",
        generated("x".repeat(2_000)),
    )
    .await;
    assert_eq!(
        (end(&answer), fixture.arrivals()[0].messages[0].len()),
        ((Outcome::BodyNotReplayable, 1), 2_000)
    );
}

#[tokio::test(start_paused = true)]
async fn an_http_status_maps_to_a_code() {
    for (status, code, attempts) in [
        (429, 14, 4),
        (502, 14, 4),
        (503, 14, 4),
        (504, 14, 4),
        (400, 13, 1),
        (401, 16, 1),
        (403, 7, 1),
        (404, 12, 1),
        (500, 2, 1),
        (302, 2, 1),
    ] {
        assert_eq!(
            result(configured(RETRY, ""), &format!("http={status}"), hello()).await,
            (Code::from_i32(code), attempts)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_servers_status_arrives_intact_with_the_report() {
    let answer = play(configured(RETRY, ""), "14, info=9 push=5 5", hello())
        .await
        .0;
    assert_eq!(end(&answer), (Outcome::PermanentFailure, 2));
    let status = answer.unwrap_err();
    assert_eq!(
        (status.code(), status.message()),
        (NotFound, "as scripted, 100%")
    );
    assert_eq!(
        status.get_details_retry_info().unwrap().retry_delay,
        Some(ms(9))
    );
    assert_eq!(
        status.metadata().get("grpc-retry-pushback-ms").unwrap(),
        "5"
    );
}

#[tokio::test(start_paused = true)]
async fn proxied_grpc_stays_a_response_and_bad_details_do_no_harm() {
    let garbled = Step::ok()
        .header("grpc-status", "14")
        .header("grpc-status-details-bin", "not base64!");
    let client = SafeRetryLayer::new(steady()).layer(Mock::new([garbled]));
    let call = |content_type| post().header("content-type", content_type).keyed();

    let response = client
        .clone()
        .oneshot(call("application/grpc+proto"))
        .await
        .unwrap();
    assert_eq!(
        (
            Report::of(&response).unwrap().attempts(),
            response.headers()["grpc-status"].as_bytes()
        ),
        (4, &b"14"[..])
    );
    for (content_type, attempts) in [
        ("application/grpc-web", Some(4)),
        ("application/grpc-web-text+proto", Some(4)),
        ("application/grpcx", None),
    ] {
        let response = client.clone().oneshot(call(content_type)).await.unwrap();
        assert_eq!(Report::of(&response).map(Report::attempts), attempts);
    }
    let error = client
        .oneshot(call("application/grpc").extension(tonic::GrpcMethod::new("a", "b")))
        .await
        .unwrap_err();
    assert_eq!(tonic::Status::from_error(error.into()).code(), Unavailable);
}

#[tokio::test(start_paused = true)]
async fn the_throttle_replaces_the_budget_and_debits_first() {
    let throttled = configured(
        RETRY,
        r#", "retryThrottling": {"maxTokens": 6, "tokenRatio": 0.5009}"#,
    )
    .budget(Budget::new().reserve(0));
    let fixture = Fixture::new(
        "14, 14, 14, 14, 5, headers 5, ok, ok, ok, ok, 14, push=-1 5, ok, ok, ok, ok, 14, ok",
    );
    let mut client = client(throttled, fixture.in_memory()).await;
    let mut attempts = Vec::new();
    for _ in 0..15 {
        let before = fixture.arrivals().len();
        client.ready().await.unwrap();
        let _ = client.unary(hello(), PATH, Codec::default()).await;
        attempts.push(fixture.arrivals().len() - before);
    }
    // Tokens after each call: 3, 2, 2, 2.5, 3, 3.5, 4, 4.5, then 3.5 and 2.5, 3, 3.5, 4, 4.5, then 3.5 and 4.
    assert_eq!(attempts, [3, 1, 1, 1, 1, 1, 1, 1, 2, 1, 1, 1, 1, 2, 1]);

    let budgeted = configured(RETRY, "").budget(Budget::new().reserve(1));
    assert_eq!(
        end(&play(budgeted, "14", hello()).await.0),
        (Outcome::BudgetExhausted, 2)
    );
}

#[tokio::test(start_paused = true)]
async fn the_throttle_outlives_a_reload_unless_its_terms_change() {
    let throttled = |tokens| {
        let terms = format!(r#", "retryThrottling": {{"maxTokens": {tokens}, "tokenRatio": 1}}"#);
        configured(RETRY, &terms)
    };
    for (tokens, attempts) in [(4, 1), (6, 3)] {
        let (layer, fixture) = (SafeRetryLayer::new(throttled(4)), Fixture::new("14"));
        let mut client = tonic::client::Grpc::new(layer.layer(fixture.in_memory()));
        let mut call = async || {
            let before = fixture.arrivals().len();
            client.ready().await.unwrap();
            let _ = client.unary(hello(), PATH, Codec::default()).await;
            fixture.arrivals().len() - before
        };
        assert_eq!(call().await, 2);
        layer.reload(throttled(tokens));
        assert_eq!(call().await, attempts);
    }
}

#[tokio::test(start_paused = true)]
async fn each_server_has_its_own_tokens_between_zero_and_the_most() {
    let policy = configured(
        RETRY,
        r#", "retryThrottling": {"maxTokens": 4, "tokenRatio": 1}"#,
    );
    // With four tokens a failing call makes two attempts; with fewer one, and with more, more.
    let (drain, fill) = ("14, ".repeat(6), "ok, ".repeat(4));
    let fixture = Fixture::new(&format!("{drain}{fill}14, 14, {fill}14"));
    let mut client = client(policy.clone(), fixture.in_memory()).await;
    let mut attempts = async |calls| {
        let before = fixture.arrivals().len();
        for _ in 0..calls {
            client.ready().await.unwrap();
            let _ = client.unary(hello(), PATH, Codec::default()).await;
        }
        fixture.arrivals().len() - before
    };
    assert_eq!(attempts(5).await, 6);
    assert_eq!(result(policy, "14", hello()).await, (Unavailable, 2));
    for _ in 0..2 {
        assert_eq!((attempts(4).await, attempts(1).await), (4, 2));
    }
}

#[tokio::test]
async fn all_four_kinds_of_call_are_replayed() {
    let (fixture, words) = (
        Fixture::new("14, ok, 14, ok, 14, ok, http=503, duplex"),
        || ["a", "b", "c"].map(str::to_owned),
    );
    let channel = fixture.on_loopback();
    let client = || client(configured(RETRY, ""), channel.clone());

    assert_eq!(
        client()
            .await
            .unary(hello(), PATH, Codec::default())
            .await
            .unwrap()
            .into_inner(),
        "hello"
    );
    let mut answers = client()
        .await
        .server_streaming(hello(), PATH, Codec::default())
        .await
        .unwrap()
        .into_inner();
    assert_eq!(answers.message().await.unwrap().unwrap(), "hello");
    let joined = client()
        .await
        .client_streaming(generated(stream::iter(words())), PATH, Codec::default())
        .await;
    assert_eq!(
        (
            joined.unwrap().into_inner(),
            fixture.arrivals()[4].messages.clone()
        ),
        ("abc".into(), words().to_vec())
    );

    // The last message is sent only once the first has come back, so nothing may hold the stream.
    let (release, released) = tokio::sync::oneshot::channel();
    let talk = stream::iter(words())
        .take(1)
        .chain(stream::once(async { released.await.unwrap() }));
    let mut echoes = client()
        .await
        .streaming(generated(talk), PATH, Codec::default())
        .await
        .unwrap()
        .into_inner();
    assert_eq!(echoes.message().await.unwrap().unwrap(), "a");
    release.send("z".to_owned()).unwrap();
    assert_eq!(
        (
            echoes.message().await.unwrap(),
            echoes.message().await.unwrap()
        ),
        (Some("z".into()), None)
    );
}

#[tokio::test]
async fn a_generated_client_takes_the_layer_also_with_an_interceptor() {
    let fixture = Fixture::new("14, ok");
    let declare = |mut request: tonic::Request<()>| {
        request.extensions_mut().insert(Idempotent);
        Ok(request)
    };
    let mut client = HealthClient::with_interceptor(
        SafeRetryLayer::new(quick()).layer(fixture.on_loopback()),
        declare,
    );
    let response = tokio::spawn(async move { client.check(HealthCheckRequest::default()).await })
        .await
        .unwrap()
        .unwrap();
    assert_eq!(Report::of(&response).unwrap().attempts(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_method_without_a_policy_does_not_drain_the_throttle_and_keeps_to_the_budget() {
    let policy = configured(
        RETRY,
        r#", "retryThrottling": {"maxTokens": 4, "tokenRatio": 1}"#,
    )
    .budget(Budget::new().reserve(5));
    let fixture = Fixture::new("14");
    let mut client = client(policy, fixture.in_memory()).await;
    let mut attempts = async |path| {
        client.ready().await.unwrap();
        end(&client
            .unary(
                declared(),
                http::uri::PathAndQuery::from_static(path),
                Codec::default(),
            )
            .await)
        .1
    };
    for expected in [4, 3, 1] {
        assert_eq!(attempts("/other.Service/Say").await, expected);
    }
    assert_eq!(attempts("/test.Echo/Say").await, 2);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_a_pause_stops_after_a_failure_has_the_servers_status() {
    let (policy, fixture) = (
        steady().shared_pause(true),
        Fixture::new("14, push=60000 14"),
    );
    let layered = client(policy, fixture.in_memory()).await;
    let call = async |delay| {
        let mut client = layered.clone();
        tokio::time::sleep(ms(delay)).await;
        client.ready().await.unwrap();
        client.unary(declared(), PATH, Codec::default()).await
    };
    let answer = tokio::join!(call(0), call(50)).0;
    assert_eq!(end(&answer), (Outcome::Deferred, 1));
    assert_eq!(answer.unwrap_err().message(), "as scripted, 100%");
}

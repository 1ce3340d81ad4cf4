use super::*;
use crate::classify::Safety;
use crate::message::Outgoing;
use crate::testing::secs;

fn head<T>(request: http::request::Builder, read: impl FnOnce(&RequestHead<'_>) -> T) -> T {
    read(&request.body(()).unwrap().head())
}

#[test]
fn the_defaults_are_as_documented() {
    let Policy(settings) = Policy::new();
    assert_eq!(
        (settings.max_attempts, settings.max_retry_after),
        (4, secs(30))
    );
    assert_eq!(
        (settings.replay_limit, settings.shared.memory.limit()),
        (1_048_576, 67_108_864)
    );
    assert!(!settings.retry_unsent && settings.hedge_after.is_none());
    assert!(settings.shared.budget.is_some() && settings.shared.pauses.is_none());
}

#[test]
fn each_setter_changes_its_setting_and_keeps_the_others() {
    let Policy(settings) = Policy::new()
        .max_attempts(0)
        .backoff(Backoff::from_fn(|_| secs(1)))
        .attempt_timeout(secs(2))
        .total_timeout(secs(3))
        .max_retry_after(secs(4))
        .hedge_after(secs(5))
        .retry_unsent(true)
        .generate_keys(true)
        .replay_limit(6)
        .total_replay_limit(7)
        .budget(None)
        .shared_pause(true)
        .partition_by(|head| head.headers().get("x-tenant").cloned())
        .classifier(|_| None)
        .wait_parser(|_| None)
        .wait_parser(|_| None)
        .observer(|_| ());
    let Settings {
        timeouts, shared, ..
    } = &*settings;
    assert_eq!(
        (settings.max_attempts, settings.backoff.delay(1, 0.5)),
        (1, secs(1))
    );
    assert_eq!(
        timeouts.attempt(DefaultTimeouts::Both),
        Some(Timeout::Fixed(secs(2)))
    );
    assert_eq!(
        timeouts.total(DefaultTimeouts::Both),
        Some(Timeout::Fixed(secs(3)))
    );
    assert_eq!(
        (settings.max_retry_after, settings.hedge_after),
        (secs(4), Some(secs(5)))
    );
    assert_eq!(
        (
            settings.replay_limit,
            shared.memory.limit(),
            settings.wait_parsers.len()
        ),
        (6, 7, 2)
    );
    assert!(settings.retry_unsent && settings.idempotency.generate_keys);
    assert!(shared.budget.is_none() && shared.pauses.is_some());
    assert!(settings.classifier.is_some() && settings.observer.is_some());
    let debugged = format!("{settings:?}");
    assert!(debugged.contains("Custom(..)") && debugged.contains("observer: Some(..)"));

    let partition = shared.partition.as_ref().unwrap();
    let key = |name, value| {
        head(http::Request::builder().header(name, value), |head| {
            partition(head)
        })
    };
    assert!(
        key("x-tenant", "a") == key("x-tenant", "a")
            && key("x-tenant", "a") != key("x-tenant", "b")
    );
    assert_eq!(key("x-other", "a"), None);
}

#[test]
fn the_gates_setters_change_what_it_admits() {
    let put = |policy: Policy| {
        head(http::Request::put("/").header("x-key", "7"), |head| {
            policy.0.idempotency.assess(head)
        })
    };
    assert_eq!(put(Policy::new().read_only()), Safety::Unknown);
    assert_eq!(put(Policy::new().idempotent_methods([])), Safety::Unknown);
    let keyed = Policy::new()
        .read_only()
        .key_headers([HeaderName::from_static("x-key")]);
    assert_eq!(
        head(http::Request::post("/").header("x-key", "7"), |head| keyed
            .0
            .idempotency
            .assess(head)),
        Safety::Repeatable
    );
}

#[test]
fn draws_are_uniform_and_a_seed_repeats_them() {
    let draws = |policy: Policy| [(); 200].map(|()| policy.clone().settings().draw());
    assert_eq!(draws(Policy::new().seed(1)), draws(Policy::new().seed(1)));
    for draws in [draws(Policy::new().seed(1)), draws(Policy::new())] {
        assert!(draws.iter().all(|draw| (0.0..1.0).contains(draw)));
        assert!(draws.iter().any(|draw| *draw < 0.25) && draws.iter().any(|draw| *draw > 0.75));
    }
}

#[test]
fn a_layer_has_memory_of_its_own_which_its_threads_and_requests_share() {
    let policy = Policy::new()
        .max_attempts(7)
        .total_replay_limit(9)
        .observer(|_| ());
    let sharded = policy.clone().for_layer();
    let (layer, memory) = (sharded.own(), &sharded.own().0.shared.memory);
    assert!(memory.limit() == 9 && !Arc::ptr_eq(memory, &policy.0.shared.memory));
    assert_eq!(
        sharded
            .all()
            .filter(|shard| Arc::ptr_eq(&shard.0.shared.memory, memory))
            .count(),
        8
    );
    assert!(format!("{sharded:?}").contains("max_attempts: 7"));

    let of = |request| head(request, |head| layer.for_request(head));
    assert_eq!(of(http::Request::get("/")).settings().max_attempts, 7);
    let Policy(own) = of(http::Request::get("/").extension(Policy::new().max_attempts(2)));
    assert!(
        own.max_attempts == 2 && own.observer.is_some() && Arc::ptr_eq(&own.shared.memory, memory)
    );
}

#[cfg(feature = "grpc-config")]
#[test]
fn a_service_config_is_kept() {
    let json =
        r#"{"methodConfig": [{"name": [{"service": "a"}], "hedgingPolicy": {"maxAttempts": 3}}]}"#;
    let policy = Policy::new().grpc(crate::grpc::ServiceConfig::from_json(json).unwrap());
    let attempts = |path| {
        let request = http::Request::post(path).header("content-type", "application/grpc");
        let (call, _) = head(request, |head| crate::grpc::GrpcCall::of(head, &policy.0)).unwrap();
        call.plan().map(|plan| plan.max_attempts)
    };
    assert_eq!(["/a/Get", "/b/Get"].map(attempts), [Some(3), None]);
}

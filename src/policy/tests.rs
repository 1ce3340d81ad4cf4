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
        (
            settings.schedule.max_attempts,
            settings.schedule.max_retry_after
        ),
        (4, secs(30))
    );
    assert_eq!(
        (
            settings.schedule.replay_limit,
            settings.limits.memory.limit()
        ),
        (1_048_576, 67_108_864)
    );
    assert!(!settings.retry_unsent && settings.schedule.hedge.is_none());
    assert!(settings.limits.budget.is_some() && settings.limits.pauses.is_none());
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
    let (timeouts, limits) = (&settings.schedule.timeouts, &settings.limits);
    assert_eq!(
        (
            settings.schedule.max_attempts,
            settings.schedule.backoff.delay_with(1, 0.5)
        ),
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
        (settings.schedule.max_retry_after, settings.schedule.hedge),
        (secs(4), Some(Hedge::After(secs(5))))
    );
    assert_eq!(
        (
            settings.schedule.replay_limit,
            limits.memory.limit(),
            settings.wait_parsers.len()
        ),
        (6, 7, 2)
    );
    assert!(settings.retry_unsent && settings.idempotency.generate_keys);
    assert!(limits.budget.is_none() && limits.pauses.is_some());
    assert!(settings.classifiers.len() == 1 && settings.observers.len() == 1);
    let debugged = format!("{settings:?}");
    assert!(debugged.contains("Custom(..)") && debugged.contains("observers: [..]"));

    let partition = limits.partition.as_ref().unwrap();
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
    let safety = |Policy(it): &Policy, head: &RequestHead<'_>| {
        it.idempotency
            .assess(head.method, it.idempotency.key_lines(head.headers), None)
    };
    let put = |policy: Policy| {
        head(http::Request::put("/").header("x-key", "7"), |head| {
            safety(&policy, head)
        })
    };
    assert_eq!(put(Policy::new().read_only()), Safety::Unknown);
    assert_eq!(put(Policy::new().idempotent_methods([])), Safety::Unknown);
    let keyed = Policy::new()
        .read_only()
        .key_headers([HeaderName::from_static("x-key")]);
    assert_eq!(
        head(
            http::Request::post("/").header("x-key", "7"),
            |head| safety(&keyed, head)
        ),
        Safety::Repeatable
    );
}

#[test]
fn draws_are_uniform_and_a_seed_repeats_them() {
    let draws = |policy: Policy| [(); 200].map(|()| Rules::for_operation(&policy).draw());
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
    let current = CurrentPolicy::new(policy.clone());
    let layer = &current.get();
    let memory = &layer.0.limits.memory;
    assert!(memory.limit() == 9 && !Arc::ptr_eq(memory, &policy.0.limits.memory));
    for _ in 0..8 {
        let on_a_thread = std::thread::scope(|scope| scope.spawn(|| current.get()).join().unwrap());
        assert!(Arc::ptr_eq(&on_a_thread.0.limits.memory, memory));
    }
    assert!(format!("{current:?}").contains("max_attempts: 7"));

    let of = |request| {
        head(request, |head| {
            let mut rules = Rules::new(layer.clone());
            rules.apply_request(head, |_| ());
            rules
        })
    };
    assert_eq!(of(http::Request::get("/")).schedule().max_attempts, 7);
    let own = of(http::Request::get("/").extension(Policy::new().max_attempts(2)));
    assert!(
        own.schedule().max_attempts == 2
            && own.is_observed()
            && Arc::ptr_eq(&own.limits().memory, memory)
    );
}

#[cfg(feature = "grpc-config")]
#[test]
fn a_service_config_is_kept() {
    let json = r#"{"methodConfig": [{"name": [{"service": "a"}], "hedgingPolicy": {"maxAttempts": 3}}],
        "retryThrottling": {"maxTokens": 2, "tokenRatio": 1}}"#;
    let rules = Rules::for_operation(&Policy::new().grpc(ServiceConfig::from_json(json).unwrap()));
    let method = |path| head(http::Request::post(path), |head| rules.grpc_method(head));
    let attempts = |path| method(path)?.policy.as_ref()?.max_attempts;
    assert_eq!(["/a/Get", "/b/Get"].map(attempts), [Some(3), None]);
    assert!(rules.limits().throttle.is_some());
}

#[test]
fn a_service_follows_a_reload_and_keeps_no_old_policy_alive() {
    let current = CurrentPolicy::new(Policy::new().max_attempts(2));
    let mut cached = CachedPolicy::new(&current);
    let (in_use, mut idle) = (cached.get(&current), cached.clone());
    current.replace(Policy::new().max_attempts(3));
    assert_eq!(cached.get(&current).0.schedule.max_attempts, 3);
    assert_eq!(Arc::strong_count(&in_use.0), 1);
    drop(in_use);
    assert_eq!(idle.get(&current).0.schedule.max_attempts, 3);
}

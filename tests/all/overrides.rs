//! Settings for some requests, and hooks that add up.

use std::sync::{Arc, Mutex};

use tower_safe_retry::Outcome::{
    DeadlineExceeded, Deferred, NotIdempotent, PermanentFailure, RetryExhausted, Success,
};
use tower_safe_retry::test_util::Step;
use tower_safe_retry::{Backoff, Class, Deadline, EventKind, Idempotency, Overrides, Policy};

use crate::support::{RequestExt, URL, busy, end, get, ms, play, post, request, steady, times};

#[tokio::test(start_paused = true)]
async fn overrides_leave_the_layers_safety_settings_alone() {
    let slow = Overrides::new().attempt_timeout(ms(120_000));
    let put = || request("PUT", URL, "a").extension(slow.clone());
    let (answer, _) = play(steady().read_only(), [Step::status(503)], put()).await;
    assert_eq!(end(&answer), (NotIdempotent, 1));
    let (answer, _) = play(steady(), [Step::ok().after(ms(119_000))], put()).await;
    assert_eq!(end(&answer), (Success, 1));
}

#[tokio::test(start_paused = true)]
async fn each_override_changes_its_own_setting() {
    let new = Overrides::new;
    for (overrides, step, outcome, expected) in [
        (
            new(),
            Step::status(503),
            RetryExhausted,
            &[0, 100, 200, 300][..],
        ),
        (
            new().max_attempts(2),
            Step::status(503),
            RetryExhausted,
            &[0, 100],
        ),
        (
            new().max_attempts(0),
            Step::status(503),
            RetryExhausted,
            &[0],
        ),
        (
            new().backoff(Backoff::constant(ms(7))),
            Step::status(503),
            RetryExhausted,
            &[0, 7, 14, 21],
        ),
        (
            new().attempt_timeout(ms(10)),
            Step::hang(),
            RetryExhausted,
            &[0, 110, 220, 330],
        ),
        (
            new().attempt_timeout(None),
            Step::hang(),
            DeadlineExceeded,
            &[0],
        ),
        (
            new().total_timeout(ms(150)),
            Step::status(503),
            DeadlineExceeded,
            &[0, 100],
        ),
        (new().max_retry_after(ms(999)), busy("1"), Deferred, &[0]),
        (
            new().hedge_after(ms(30)),
            Step::ok().after(ms(70)),
            Success,
            &[0, 30, 60],
        ),
        (
            new().idempotency(Idempotency::NotIdempotent),
            Step::status(503),
            NotIdempotent,
            &[0],
        ),
    ] {
        let (answer, mock) = play(steady(), [step], get().extension(overrides)).await;
        assert_eq!((end(&answer).0, &times(&mock)[..]), (outcome, expected));
    }
    let unhedged = get().extension(new().hedge_after(None));
    let (_, mock) = play(
        steady().hedge_after(ms(30)),
        [Step::ok().after(ms(70))],
        unhedged,
    )
    .await;
    assert_eq!(times(&mock), [0]);
}

#[tokio::test(start_paused = true)]
async fn the_first_route_counts_and_the_request_outranks_it() {
    let search = Overrides::new()
        .idempotency(Idempotency::Idempotent)
        .max_attempts(2);
    let policy = steady()
        .route(|head| head.path() == "/search", search)
        .route(
            |head| head.method() == "POST",
            Overrides::new().max_attempts(3),
        );
    let search = || request("POST", "http://api.test/search?q=1", "");
    for (request, expected) in [
        (search(), (RetryExhausted, 2)),
        (
            search().extension(Overrides::new().max_attempts(5)),
            (RetryExhausted, 5),
        ),
        (
            search().extension(Idempotency::NotIdempotent),
            (NotIdempotent, 1),
        ),
        (search().extension(steady()), (NotIdempotent, 1)),
        (post(), (NotIdempotent, 1)),
        (post().keyed(), (RetryExhausted, 3)),
        (get(), (RetryExhausted, 4)),
    ] {
        assert_eq!(
            end(&play(policy.clone(), [Step::status(503)], request).await.0),
            expected
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_added_classifier_is_asked_first_and_the_others_stay() {
    let judge = |status: u16, class| {
        move |result: &tower_safe_retry::AttemptResult<'_>| {
            (result.status()? == status).then_some(class)
        }
    };
    let policy = steady()
        .classifier(judge(404, Class::Transient))
        .add_classifier(judge(400, Class::Transient))
        .add_classifier(judge(400, Class::Permanent));
    let run = async |policy: &Policy, status| {
        end(&play(policy.clone(), [Step::status(status)], get()).await.0)
    };
    assert_eq!(run(&policy, 404).await, (RetryExhausted, 4));
    assert_eq!(run(&policy, 400).await, (PermanentFailure, 1));
    assert_eq!(
        run(&policy.classifier(|_| None), 404).await,
        (PermanentFailure, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn every_added_observer_sees_every_event() {
    let seen = Arc::new(Mutex::new(String::new()));
    let noting = |letter| {
        let seen = seen.clone();
        move |event: &tower_safe_retry::Event<'_>| {
            if matches!(event.kind(), EventKind::AttemptStarted { .. }) {
                seen.lock().unwrap().push(letter);
            }
        }
    };
    let policy = steady().observer(noting('a')).add_observer(noting('b'));
    for policy in [policy.clone(), policy.observer(noting('c'))] {
        assert_eq!(
            end(&play(policy, [Step::status(503), Step::ok()], get()).await.0),
            (Success, 2)
        );
    }
    assert_eq!(*seen.lock().unwrap(), "ababcc");
}

#[tokio::test(start_paused = true)]
async fn a_retry_carries_the_settings_on_its_request() {
    async fn on_retry<T: Clone + Send + Sync + 'static>(setting: T) -> T {
        let mut kept = None;
        for request in [get().extension(7u8), get()] {
            let (request, script) = (
                request.extension(setting.clone()),
                [Step::status(503), Step::ok()],
            );
            let count = request.extensions().len();
            let (_, mock) = play(steady(), script, request).await;
            let extensions = mock.received()[1].head().extensions.clone();
            // The one more is its `Attempt`.
            assert_eq!(extensions.len(), count + 1);
            kept = extensions.get::<T>().cloned();
        }
        kept.unwrap()
    }
    let deadline = Deadline::after(ms(60_000));
    assert_eq!(on_retry(deadline).await, deadline);
    let (overrides, policy) = (Overrides::new().max_attempts(7), steady().max_attempts(7));
    assert_eq!(
        format!("{:?}", on_retry(overrides.clone()).await),
        format!("{overrides:?}")
    );
    assert_eq!(
        format!("{:?}", on_retry(policy.clone()).await),
        format!("{policy:?}")
    );
}

#[tokio::test(start_paused = true)]
async fn a_requests_own_policy_cannot_repeat_what_the_layers_rules_out() {
    use crate::support::{URL, post, request};

    let put = || request("PUT", URL, "a");
    let forbidden = || Overrides::new().idempotency(Idempotency::NotIdempotent);
    let posts = || steady().idempotent_methods([http::Method::POST]);
    for (layer, own, request, sends) in [
        (steady().read_only(), steady(), put(), 1),
        (steady(), steady().read_only(), put(), 1),
        (steady().read_only(), posts(), post(), 1),
        (steady().route(|_| true, forbidden()), steady(), put(), 1),
        (steady().key_headers([]), steady(), post().keyed(), 1),
        (
            steady().key_headers([]),
            steady().generate_keys(true),
            post(),
            1,
        ),
        (Policy::kubernetes(), steady(), put(), 1),
        // A default rules nothing out, and `read_only` counts a key.
        (steady(), posts(), post(), 4),
        (
            steady().read_only(),
            steady().generate_keys(true),
            post(),
            4,
        ),
    ] {
        let (_, mock) = play(layer, [Step::status(503)], request.extension(own)).await;
        assert_eq!(mock.received().len(), sends);
    }
}

//! Side calls: those inside an attempt that are for another request, such as a login.

use std::error::Error as _;

use futures_util::future::{Either, try_join_all};
use http::Request;
use tokio::time::sleep;
use tower::{BoxError, ServiceExt, service_fn};
use tower_safe_retry::Outcome::{NotIdempotent, RetryExhausted, Success};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{Endpoints, Error, Policy, ReplayBody, SafeRetry};

use crate::support::{
    Answer, RequestExt, busy, end, get, hosts, ms, play, post, report, request, steady, through,
    times,
};

fn trusting() -> Policy {
    steady().retry_unsent(true)
}

fn audit() -> Request<ReplayBody> {
    request("POST", "http://audit.test/log", "")
}

#[tokio::test(start_paused = true)]
async fn a_side_call_that_cannot_connect_does_not_deny_the_charge_before_it() {
    let same_path = || request("POST", "http://api.test/orders?dry_run", "");
    for side in [audit as fn() -> _, same_path, get] {
        for side_policy in [trusting(), trusting().max_attempts(1), steady()] {
            let charges = Mock::new([]);
            let charge_and_audit = service_fn(async |request| {
                let response = charges.clone().oneshot(request).await?;
                let (logged, _) = play(side_policy.clone(), [Step::refused()], side()).await;
                logged?;
                Ok::<_, BoxError>(response)
            });
            let answer = through(trusting(), charge_and_audit, post()).await;
            assert!(report(&answer).may_have_applied());
            assert_eq!(charges.received().len(), 1);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_connect_error_is_no_proof_once_an_inner_layer_has_sent_the_request() {
    let charges = Mock::new([]);
    let charge_and_audit = service_fn(async |request| {
        through(trusting(), charges.clone(), request).await?;
        Mock::new([Step::refused()]).oneshot(audit()).await
    });
    let answer = through(trusting(), charge_and_audit, post()).await;
    assert_eq!(end(&answer).0, NotIdempotent);
    assert!(report(&answer).may_have_applied());
    assert_eq!(charges.received().len(), 1);
}

#[cfg(feature = "reqwest-0_13")]
#[tokio::test]
async fn a_connect_error_is_proof_only_for_the_url_that_it_names() {
    use crate::support::quick;
    use crate::support::server::{closed_port, reqwest};

    let ((own, _closed), (other, _also_closed)) = (closed_port(), closed_port());
    for (failing, attempts) in [
        (format!("{other}/orders"), 1),
        (format!("{own}/log"), 1),
        (format!("{own}/orders"), 4),
    ] {
        let inner = service_fn(async |_| {
            reqwest().post(&failing).send().await?;
            Ok::<_, BoxError>(http::Response::new(()))
        });
        let charge = request("POST", &format!("{own}/orders"), "");
        let answer = through(quick().retry_unsent(true), inner, charge).await;
        assert_eq!(end(&answer).1, attempts, "{failing}");
        assert_eq!(report(&answer).may_have_applied(), attempts == 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_response_is_judged_by_itself_whatever_became_of_a_side_call() {
    let server = Mock::new([Step::status(503), Step::ok()]);
    let inner = service_fn(async |request| {
        let _ignored = play(steady(), [Step::status(500)], audit().keyed()).await;
        server.clone().oneshot(request).await
    });
    let answer = through(steady(), inner, get()).await;
    let statuses = report(&answer).history().iter().map(|it| it.status());
    assert_eq!(end(&answer), (Success, 2));
    assert_eq!(statuses.flatten().collect::<Vec<_>>(), [503, 200]);
    assert_eq!(report(&answer).idempotency_key(), None);
}

#[tokio::test(start_paused = true)]
async fn an_attempt_that_fails_after_its_side_call_gave_up_is_not_multiplied() {
    let logins = Mock::new([Step::applied_then_lost()]);
    let inner = service_fn(async |_| through(steady(), logins.clone(), audit().keyed()).await);
    let answer: Answer = through(steady(), inner, get()).await;
    assert_eq!(end(&answer), (RetryExhausted, 4));
    assert_eq!(logins.received().len(), 4);

    // The key is not this request's. It stays with the side call's error, which is the source.
    assert_eq!(report(&answer).idempotency_key(), None);
    let error = answer.unwrap_err();
    let side: &Error = error.source().unwrap().downcast_ref().unwrap();
    assert_eq!(side.report().idempotency_key().unwrap(), "order-17");
}

#[tokio::test(start_paused = true)]
async fn a_run_keeps_the_wait_of_a_side_call_that_is_not_polled_again() {
    // Above 30 futures, `try_join_all` polls only those that are woken.
    for count in [2, 31, 200] {
        let limited = Mock::new([busy("5"), Step::ok()]);
        let operation = || {
            let (limited, is_first) = (limited.clone(), limited.received().is_empty());
            try_join_all((0..count).map(move |index| {
                let server = if index == 0 {
                    limited.clone()
                } else {
                    Mock::new([])
                };
                match index == 1 && is_first {
                    true => Either::Left(async {
                        sleep(ms(10)).await;
                        Err(BoxError::from("the user's own code fails"))
                    }),
                    false => Either::Right(async { Ok(through(steady(), server, get()).await?) }),
                }
            }))
        };
        steady().run(operation, |_| true).await.unwrap();
        assert!(times(&limited)[1] >= 5_000, "{:?}", times(&limited));
    }
}

#[tokio::test(start_paused = true)]
async fn a_side_write_in_doubt_keeps_its_tier_when_the_operation_runs_again() {
    let endpoints = Endpoints::new(["http://api.test"]).unwrap();
    let policy = trusting().endpoints(endpoints.fallback(["http://dr"]).unwrap());
    let server = Mock::new([Step::refused(), Step::hang(), Step::ok()]);
    let client = SafeRetry::new(server.clone(), policy);
    let operation = || client.clone().oneshot(post().keyed());
    let outer = steady().attempt_timeout(ms(50));
    outer.run(operation, |_| true).await.unwrap();
    assert_eq!(hosts(&server), ["api.test", "dr", "dr"]);
}

#[tokio::test(start_paused = true)]
async fn a_side_call_that_looks_like_the_request_proves_nothing_of_it() {
    type Side = fn(http::request::Parts) -> Request<ReplayBody>;
    let sides: [Side; 3] = [
        |_| request("POST", "http://audit.test/orders", "").keyed(),
        |_| request("POST", "http://api.test/orders", "note=charged").keyed(),
        |mut copy| {
            copy.uri = "http://mirror.test/orders".parse().unwrap();
            Request::from_parts(copy, "amount=10".into())
        },
    ];
    let replicas = || Endpoints::new(["http://api.test"]).unwrap();
    let by_status = || steady().not_applied_statuses([http::StatusCode::TOO_MANY_REQUESTS]);
    for side in sides {
        for (policy, step) in [
            (trusting(), Step::refused()),
            (trusting().endpoints(replicas()), Step::refused()),
            (by_status(), Step::status(429)),
        ] {
            let charges = Mock::new([]);
            let charge_and_audit = service_fn(async |request: Request<ReplayBody>| {
                let (head, body) = request.into_parts();
                charges
                    .clone()
                    .oneshot(Request::from_parts(head.clone(), body))
                    .await?;
                let (logged, _) =
                    play(trusting().max_attempts(1), [step.clone()], side(head)).await;
                Ok::<_, BoxError>(logged?)
            });
            let answer = through(policy, charge_and_audit, post()).await;
            assert!(report(&answer).may_have_applied());
            assert_eq!(report(&answer).idempotency_key(), None);
            assert_eq!(charges.received().len(), 1);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_side_call_without_the_key_of_the_charge_proves_nothing_of_it() {
    let charge_and_audit = service_fn(async |charge| {
        Mock::new([]).oneshot(charge).await?;
        Ok::<_, BoxError>(play(trusting(), [Step::refused()], post()).await.0?)
    });
    let answer = through(trusting(), charge_and_audit, post().keyed()).await;
    assert!(report(&answer).may_have_applied());
}

#[tokio::test(start_paused = true)]
async fn a_failed_login_for_a_side_call_with_the_same_path_does_not_deny_the_charge() {
    use tower::Layer;

    let login = || async { Err::<tower_safe_retry::Token, _>("no token") };
    let audits =
        tower_safe_retry::BearerLayer::new("http://audit.test", login).layer(Mock::new([]));
    let charges = Mock::new([]);
    let charge_and_audit = service_fn(async |charge| {
        charges.clone().oneshot(charge).await?;
        audits
            .clone()
            .oneshot(request("POST", "http://audit.test/orders", ""))
            .await
    });
    let answer = through(steady(), charge_and_audit, post()).await;
    assert!(report(&answer).may_have_applied());
    assert_eq!(charges.received().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_read_from_another_origin_lends_neither_its_proof_nor_its_key() {
    let read_twice = service_fn(async |read| {
        Mock::new([]).oneshot(read).await?;
        let other = request("GET", "http://audit.test/orders", "").keyed();
        Ok::<_, BoxError>(play(trusting(), [Step::refused()], other).await.0?)
    });
    let answer = through(trusting(), read_twice, get()).await;
    assert!(report(&answer).may_have_applied() && report(&answer).idempotency_key().is_none());
}

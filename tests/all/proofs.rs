//! The user's own proof that an attempt had no effect.

use http::{Request, StatusCode};
use tower::{BoxError, ServiceExt, service_fn};
use tower_safe_retry::Outcome::{
    BodyNotReplayable, BudgetExhausted, NotIdempotent, PermanentFailure, RetryExhausted, Success,
};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{
    Attempt, Budget, Class, ErrorKind, Idempotency, NotSent, Outcome, Policy, ReplayBody,
    RetryBody, SafeRetry,
};

use crate::support::{
    RequestExt, URL, blob, busy, chunked, end, ms, play, post, report, request, steady, through,
    times,
};

fn proving() -> Policy {
    let is_cleared = |result: &tower_safe_retry::AttemptResult<'_>| {
        result
            .status()
            .map_or(result.error_kind() == Some(ErrorKind::Other), |status| {
                status == 401
            })
    };
    steady()
        .not_applied_statuses([StatusCode::TOO_MANY_REQUESTS])
        .classifier(move |result| is_cleared(result).then_some(Class::NotApplied))
}

fn proofs() -> [Step; 4] {
    [
        Step::status(429),
        Step::status(401),
        Step::error(|| "unknown"),
        Step::error(|| NotSent::new("no token")),
    ]
}

async fn run(
    policy: Policy,
    script: &[Step],
    request: Request<ReplayBody>,
) -> (Outcome, u32, bool) {
    let (answer, _) = play(policy, script.to_vec(), request).await;
    (
        end(&answer).0,
        end(&answer).1,
        report(&answer).may_have_applied(),
    )
}

#[tokio::test(start_paused = true)]
async fn each_proof_lets_any_request_be_retried_and_clears_only_its_own_attempt() {
    for proof in proofs() {
        let alone = std::slice::from_ref(&proof);
        assert_eq!(
            run(proving(), alone, post()).await,
            (RetryExhausted, 4, false)
        );
        assert_eq!(
            run(
                proving(),
                alone,
                post().extension(Idempotency::NotIdempotent)
            )
            .await,
            (RetryExhausted, 4, false)
        );
        assert_eq!(
            run(proving(), &[proof.clone(), Step::ok()], post()).await,
            (Success, 2, true)
        );
        assert_eq!(
            run(proving(), &[proof.clone(), Step::status(503)], post()).await,
            (NotIdempotent, 2, true)
        );
        assert_eq!(
            run(
                proving(),
                &[Step::applied_then_lost(), proof.clone()],
                post().keyed()
            )
            .await,
            (RetryExhausted, 4, true)
        );
        let (_, mock) = play(proving().hedge_after(ms(1)), [proof.after(ms(50))], post()).await;
        assert_eq!(times(&mock), [0, 150, 300, 450]);
    }
}

#[tokio::test(start_paused = true)]
async fn the_servers_wait_and_refusal_and_the_budget_still_hold() {
    let (_, mock) = play(proving(), [busy("2"), Step::ok()], post()).await;
    assert!((2_000..=2_200).contains(&times(&mock)[1]));
    let refusing = Step::status(429).header("x-should-retry", "false");
    assert_eq!(
        run(proving(), &[refusing], post()).await,
        (PermanentFailure, 1, false)
    );

    // A 429 was load on the server, and an attempt that was not sent was none.
    let spent = || proving().budget(Budget::new().reserve(0));
    assert_eq!(
        run(spent(), &proofs()[..1], post()).await,
        (BudgetExhausted, 1, false)
    );
    assert_eq!(
        run(spent(), &proofs()[3..], post()).await,
        (RetryExhausted, 4, false)
    );
}

/// Sends `body` in a POST under the default rules, through a signer that fails at first.
async fn signed_late<B: RetryBody + http_body::Body<Error: Into<BoxError>> + Send + 'static>(
    body: B,
) -> Result<bytes::Bytes, Outcome> {
    let mock = Mock::new([]);
    let signer = service_fn(|request: Request<B>| async {
        request
            .extensions()
            .get::<Attempt>()
            .ok_or(NotSent::new("no token"))?;
        mock.clone().oneshot(request).await
    });
    let request = Request::post(URL)
        .header("x-order", "17")
        .extension(7u8)
        .body(body)
        .unwrap();
    let answer = SafeRetry::new(signer, steady()).oneshot(request).await;
    if let Err(error) = answer {
        assert!(!error.report().may_have_applied());
        return Err(error.report().outcome());
    }
    let seen = mock.received().remove(0);
    assert!(seen.head().headers["x-order"] == "17" && seen.head().extensions.get() == Some(&7u8));
    Ok(seen.body().unwrap().clone())
}

#[tokio::test(start_paused = true)]
async fn not_sent_needs_no_setting() {
    for size in [0, 10, 9_000, 3 << 20] {
        let data = blob(size, 1);
        assert_eq!(
            signed_late(ReplayBody::from(data.to_vec())).await,
            Ok(data.clone())
        );
        assert_eq!(
            signed_late(http_body_util::Full::new(data.clone())).await,
            Ok(data.clone())
        );
        assert_eq!(signed_late(chunked(&data, 999)).await, Ok(data));
    }
    let text = |size: usize| "é".repeat(size / 2);
    assert_eq!(signed_late(text(64 << 10)).await, Ok(text(64 << 10).into()));
    assert_eq!(signed_late(text(65 << 10)).await, Err(BodyNotReplayable));
}

#[tokio::test(start_paused = true)]
async fn not_sent_in_the_error_of_a_body_or_of_another_call_proves_nothing() {
    let failing = futures_util::stream::iter([Err(NotSent::new("of some other request").into())]);
    let upload = request("POST", URL, crate::support::streamed(failing));
    assert_eq!(
        run(proving(), &[Step::ok()], upload).await,
        (PermanentFailure, 1, true)
    );

    let inner = SafeRetry::new(
        Mock::new([Step::applied_then_lost(), proofs()[3].clone()]),
        steady(),
    );
    assert!(report(&through(proving(), inner, post().keyed()).await).may_have_applied());
    let inner = SafeRetry::new(
        Mock::new([Step::applied_then_lost(), Step::status(429)]),
        steady(),
    );
    assert!(report(&through(proving(), inner, post().keyed()).await).may_have_applied());
}

#[tokio::test(start_paused = true)]
async fn a_login_that_has_given_up_is_not_repeated_and_the_request_is_still_unsent() {
    let login = Mock::new([Step::applied_then_lost()]);
    let signer = service_fn(|_| async {
        through(steady(), login.clone(), crate::support::get())
            .await
            .map_err(NotSent::new)
    });
    let answer = through(steady(), signer, post()).await;
    assert_eq!(
        (
            end(&answer).0,
            login.received().len(),
            report(&answer).may_have_applied()
        ),
        (RetryExhausted, 4, false)
    );
}

#[tokio::test(start_paused = true)]
async fn a_classifier_sees_the_method_the_whole_path_and_the_grpc_code() {
    let path = format!("/{}", "a".repeat(200));
    for (step, content_type, code) in [
        (Step::status(503), "text/plain", None),
        (Step::applied_then_lost(), "text/plain", None),
        (
            Step::ok().header("grpc-status", "10"),
            "application/grpc",
            Some(10),
        ),
        (Step::applied_then_lost(), "application/grpc", Some(14)),
    ] {
        let expected = path.clone();
        let policy = steady().classifier(move |result| {
            assert_eq!(
                (
                    result.method().unwrap().as_str(),
                    result.path(),
                    result.grpc_code()
                ),
                ("PATCH", &*expected, code)
            );
            Some(Class::NotApplied)
        });
        let patch = request("PATCH", &format!("{path}?token=s3cret"), "")
            .header("content-type", content_type);
        assert_eq!(
            run(policy, &[step], patch).await,
            (RetryExhausted, 4, false)
        );
    }
}

#[cfg(all(feature = "reqwest-0_13", feature = "tower-http-0_7"))]
#[tokio::test]
async fn after_a_redirect_a_status_proves_nothing() {
    use tower::Layer;
    use tower_safe_retry::{Endpoints, Report};

    use crate::support::server::{Protocol, client, reqwest, scripted};

    for (statuses, expected) in [
        (&[303, 429][..], (NotIdempotent, 2)),
        (&[429], (RetryExhausted, 4)),
    ] {
        for has_endpoints in [false, true] {
            let server = async || {
                let (url, record) = scripted(statuses).await;
                let endpoints = Endpoints::new([&url]).unwrap().named("orders").unwrap();
                let policy = proving()
                    .backoff(tower_safe_retry::Backoff::constant(ms(1)))
                    .endpoints(has_endpoints.then_some(endpoints));
                let origin = if has_endpoints {
                    "http://orders/"
                } else {
                    &url
                };
                (policy, format!("{origin}pay?a=b#top"), record)
            };
            let check = |report: Option<&Report>, requests| {
                assert_eq!((report.unwrap().outcome(), requests), expected);
                assert_eq!(report.unwrap().may_have_applied(), statuses[0] == 303);
            };

            let (policy, url, record) = server().await;
            let answer = SafeRetry::new(reqwest(), policy)
                .oneshot(reqwest().post(url).build().unwrap())
                .await;
            check(Report::of(&answer), record.all().len());

            let (policy, url, record) = server().await;
            let following = tower_http::follow_redirect::FollowRedirectLayer::new()
                .layer(client(Protocol::Http1));
            let answer = through(policy, following, request("POST", &url, "")).await;
            check(Report::of(&answer), record.all().len());
        }
    }
}

//! Calls inside calls.

use std::pin::pin;

use futures_util::poll;
use http::StatusCode;
use http_body::Frame;
use tokio::time::sleep;
use tower::buffer::Buffer;
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_safe_retry::Outcome::{
    DeadlineExceeded, Deferred, NotIdempotent, PermanentFailure, RetryExhausted, Success,
};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{
    Endpoints, ErrorKind, Idempotency, Overrides, Report, SafeRetry, SafeRetryLayer,
};

use crate::support::{
    RequestExt, URL, busy, end, get, hosts, ms, paced, play, post, report, request, steady,
    streamed, through, times,
};

#[tokio::test(start_paused = true)]
async fn a_run_learns_of_an_inner_call_whose_report_is_lost() {
    for (script, outcome, requests) in [
        (vec![Step::status(503)], RetryExhausted, 4),
        (vec![Step::applied_then_lost()], RetryExhausted, 4),
        (vec![busy("60")], Deferred, 1),
        (
            vec![Step::status(503), Step::status(404)],
            PermanentFailure,
            2,
        ),
        // One request for each attempt multiplies nothing, so the outer code decides.
        (vec![Step::status(404)], RetryExhausted, 4),
        (vec![Step::ok()], RetryExhausted, 4),
    ] {
        let mock = Mock::new(script);
        let operation = || async {
            let _ = through(steady(), mock.clone(), get()).await;
            Err::<(), _>("it failed")
        };
        let error = steady().run(operation, |_| true).await.unwrap_err();
        assert_eq!(
            (error.report().outcome(), mock.received().len()),
            (outcome, requests)
        );
        assert_eq!(
            error.report().retry_after(),
            (outcome == Deferred).then_some(ms(60_000))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_layer_learns_of_it_too_and_a_call_beside_it_does_not() {
    let mock = Mock::new([Step::status(503)]);
    let forgetful =
        SafeRetry::new(mock.clone(), steady()).map_response(|mut response: http::Response<_>| {
            response.extensions_mut().clear();
            response
        });
    let neighbour = play(
        steady(),
        [Step::status(503).after(ms(300)), Step::ok()],
        get(),
    );
    let (answer, (neighbour, _)) = tokio::join!(through(steady(), forgetful, get()), neighbour);
    assert_eq!(
        (end(&answer), mock.received().len()),
        ((RetryExhausted, 4), 4)
    );
    assert_eq!(end(&neighbour), (Success, 2));
}

#[cfg(feature = "reqwest-middleware-0_5")]
#[tokio::test]
async fn a_run_around_reqwest_makes_four_requests() {
    use crate::support::quick;
    use crate::support::server::{reqwest, scripted};

    let layer = tower_safe_retry::SafeRetryLayer::new(quick());
    let client = reqwest_middleware::ClientBuilder::new(reqwest())
        .with(layer)
        .build();
    let (url, record) = scripted(&[503]).await;
    let operation = || async { anyhow::Ok(client.get(&url).send().await?.error_for_status()?) };
    let result = quick().run(operation, |_| true).await;
    assert_eq!(
        (Report::of(&result).unwrap().attempts(), record.all().len()),
        (4, 4)
    );
}

#[tokio::test(start_paused = true)]
async fn an_inner_call_that_was_unsent_says_nothing_of_the_operation_around_it() {
    let policy = steady().retry_unsent(true);
    let operation = || async { play(policy.clone(), [Step::refused()], post()).await.0 };
    assert!(Report::of(&operation().await).is_some_and(|report| !report.may_have_applied()));
    assert!(
        policy
            .run(operation, |_| true)
            .await
            .unwrap_err()
            .report()
            .may_have_applied()
    );

    // Nor does one whose report was lost, which may have been for some other request.
    let service = service_fn(|_| async { operation().await.map_err(|_| BoxError::from("lost")) });
    assert!(report(&through(policy.clone(), service, post()).await).may_have_applied());
}

#[tokio::test(start_paused = true)]
async fn the_outer_report_has_the_inner_attempts_when_the_request_body_fails() {
    // The first attempt is answered before the body fails.
    let inner = service_fn(
        |request: http::Request<tower_safe_retry::ReplayBody>| async {
            match request.extensions().get::<tower_safe_retry::Attempt>() {
                None => Ok(http::Response::builder()
                    .status(503)
                    .body(Default::default())?),
                Some(_) => Mock::new([]).oneshot(request).await,
            }
        },
    );
    let frames = vec![Ok(Frame::data("a".into())), Err("the disk is gone".into())];
    let upload = request("POST", URL, streamed(paced(frames, ms(10))));
    let answer = through(
        steady(),
        SafeRetry::new(inner, steady().generate_keys(true)),
        upload,
    )
    .await;
    assert_eq!(end(&answer), (PermanentFailure, 2));
    assert!(report(&answer).idempotency_key().is_some());
    let error = answer.unwrap_err();
    assert_eq!(error.kind(), Some(ErrorKind::RequestBody));
    assert_eq!(error.into_source().unwrap().to_string(), "the disk is gone");
}

#[tokio::test(start_paused = true)]
async fn an_outer_layer_lets_an_inner_one_sleep() {
    for outer in [
        steady(),
        steady().hedge_after(ms(50)),
        steady().attempt_timeout(ms(5_000)),
    ] {
        for request in [get(), post().keyed(), get().extension(steady())] {
            let mock = Mock::new([busy("20"), Step::ok()]);
            let answer = through(
                outer.clone(),
                SafeRetry::new(mock.clone(), steady()),
                request,
            )
            .await;
            assert_eq!(end(&answer), (Success, 2));
            assert!(
                (20_000..=24_000).contains(&times(&mock)[1]),
                "{:?}",
                times(&mock)
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn two_layers_send_no_more_to_a_silent_server_than_one() {
    for (request, expected) in [(get(), &[0, 15_000][..]), (post().keyed(), &[0, 15_100])] {
        let mock = Mock::new([Step::hang()]);
        let answer = through(steady(), SafeRetry::new(mock.clone(), steady()), request).await;
        assert_eq!(
            (&times(&mock)[..], report(&answer).elapsed()),
            (expected, ms(45_000))
        );
        assert_eq!(report(&answer).attempts() as usize, expected.len());
    }
}

#[tokio::test(start_paused = true)]
async fn the_attempts_of_an_inner_call_that_was_cut_still_count() {
    let mock = Mock::new([Step::status(503), Step::hang()]);
    let inner = SafeRetry::new(mock.clone(), steady().generate_keys(true));
    let answer = through(steady().attempt_timeout(ms(150)), inner.clone(), get()).await;
    assert_eq!((end(&answer), times(&mock).len()), ((RetryExhausted, 4), 4));
    let first = &report(&answer).history()[0];
    assert_eq!(first.status(), Some(StatusCode::SERVICE_UNAVAILABLE));

    // The caller needs the inner call's key to resolve the doubt.
    let answer = through(steady().attempt_timeout(ms(150)), inner, post()).await;
    assert_eq!(
        report(&answer).idempotency_key(),
        Some(&mock.received()[4].head().headers["idempotency-key"])
    );
}

#[tokio::test(start_paused = true)]
async fn an_inner_call_that_ended_in_a_losing_hedge_still_counts() {
    let mock = Mock::new([Step::ok().after(ms(1)), Step::status(503), Step::ok()]);
    let inner = SafeRetry::new(mock.clone(), steady());
    // The first answer gets stuck between the layers.
    let between = service_fn(|request| {
        let (inner, is_first) = (inner.clone(), mock.received().is_empty());
        async move {
            let answer = inner.oneshot(request).await;
            if is_first {
                std::future::pending::<()>().await;
            }
            answer
        }
    });
    let answer = through(steady().hedge_after(ms(200)), between, get()).await;
    assert_eq!((end(&answer), times(&mock).len()), ((Success, 3), 3));
}

#[tokio::test(start_paused = true)]
async fn the_inner_calls_of_outer_hedges_share_their_waits_and_attempts() {
    let mock = Mock::new([
        Step::status(503).after(ms(20)),
        busy("5").after(ms(10)),
        Step::status(503),
    ]);
    let inner = SafeRetryLayer::new(steady()).layer(mock.clone());
    let answer = through(steady().max_attempts(2).hedge_after(ms(1)), inner, get()).await;
    assert_eq!(end(&answer).1, 4);
    assert!(
        times(&mock).len() == 4 && times(&mock)[2] >= 5_011,
        "{:?}",
        times(&mock)
    );
}

#[tokio::test(start_paused = true)]
async fn a_write_in_doubt_stays_in_its_tier_when_the_outer_layer_retries() {
    let endpoints = Endpoints::new(["http://api.test"])
        .unwrap()
        .fallback(["http://dr"])
        .unwrap();
    let mock = Mock::new([Step::refused(), Step::hang(), Step::ok()]);
    let inner =
        SafeRetryLayer::new(steady().retry_unsent(true).endpoints(endpoints)).layer(mock.clone());
    let answer = through(steady().attempt_timeout(ms(50)), inner, post().keyed()).await;
    assert!(answer.is_ok());
    assert_eq!(hosts(&mock), ["api.test", "dr", "dr"]);
}

#[tokio::test(start_paused = true)]
async fn it_stays_there_behind_a_buffer_and_over_a_reload() {
    let policy = || {
        let endpoints = Endpoints::new(["http://api.test"]).unwrap();
        let endpoints = endpoints.fallback(["http://dr"]).unwrap();
        steady().retry_unsent(true).endpoints(endpoints)
    };
    let mock = Mock::new([Step::refused(), Step::hang(), Step::ok()]);
    let layer = SafeRetryLayer::new(policy());
    let inner = Buffer::new(layer.layer(mock.clone()), 8);
    let call = tokio::spawn(through(
        steady().attempt_timeout(ms(50)),
        inner,
        post().keyed(),
    ));
    sleep(ms(20)).await;
    layer.reload(policy());
    assert!(call.await.unwrap().is_ok());
    assert_eq!(hosts(&mock), ["api.test", "dr", "dr"]);
}

#[tokio::test(start_paused = true)]
async fn a_write_whose_tier_a_reload_has_removed_ends_in_doubt() {
    let primary = || Endpoints::new(["http://api.test"]).unwrap();
    let policy = |endpoints| steady().retry_unsent(true).endpoints(endpoints);
    let mock = Mock::new([Step::refused(), Step::hang(), Step::ok()]);
    let layer = SafeRetryLayer::new(policy(primary().fallback(["http://dr"]).unwrap()));
    let outer = steady().attempt_timeout(ms(50));
    let call = tokio::spawn(through(outer, layer.layer(mock.clone()), post().keyed()));
    sleep(ms(20)).await;
    layer.reload(policy(primary()));
    let answer = call.await.unwrap();
    assert_eq!(end(&answer).0, NotIdempotent);
    assert!(report(&answer).may_have_applied());
    assert_eq!(hosts(&mock), ["api.test", "dr"]);
}

#[tokio::test(start_paused = true)]
async fn an_outer_layer_does_not_repeat_what_the_inner_one_forbids() {
    let never = Overrides::new().idempotency(Idempotency::NotIdempotent);
    for inner in [
        steady().route(|_| true, never),
        steady().idempotent_methods([]),
    ] {
        for outer in [
            steady().hedge_after(ms(10)),
            steady().attempt_timeout(ms(10)),
        ] {
            let mock = Mock::new([Step::ok().after(ms(50))]);
            let _ = through(outer, SafeRetry::new(mock.clone(), inner.clone()), get()).await;
            assert_eq!(times(&mock), [0]);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_success_keeps_the_wait_that_another_tier_named_to_the_inner_layer() {
    let endpoints = Endpoints::new(["http://api.test"]).unwrap();
    let endpoints = endpoints.fallback(["http://dr"]).unwrap();
    let mock = Mock::new([Step::hang(), busy("5"), Step::ok().after(ms(10))]);
    let inner = SafeRetryLayer::new(steady().endpoints(endpoints)).layer(mock);
    let answer = through(steady().attempt_timeout(ms(50)), inner, get()).await;
    assert_eq!(
        (end(&answer), report(&answer).retry_after()),
        ((Success, 3), Some(ms(4_990)))
    );
}

#[tokio::test(start_paused = true)]
async fn an_inner_layer_sends_nothing_when_it_is_polled_after_the_outer_deadline() {
    let mock = Mock::new([Step::status(503), Step::ok()]);
    let inner = SafeRetry::new(mock.clone(), steady());
    let mut call = pin!(through(
        steady().total_timeout(ms(200)),
        inner,
        post().keyed()
    ));
    assert!(poll!(&mut call).is_pending());
    sleep(ms(300)).await;
    assert_eq!(
        (end(&call.await), times(&mock)),
        ((DeadlineExceeded, 1), vec![0])
    );
}

#[tokio::test(start_paused = true)]
async fn the_proof_of_an_inner_call_does_not_cover_a_second_send_to_the_same_target() {
    let (down, up) = (Mock::new([Step::refused()]), Mock::new([Step::ok()]));
    let policy = || steady().retry_unsent(true);
    let sends_twice = service_fn(async |request| {
        let first = through(policy().max_attempts(1), down.clone(), request).await;
        through(policy(), up.clone(), post()).await?;
        first
    });
    let answer = through(policy(), sends_twice, post()).await;
    assert_eq!(
        (report(&answer).may_have_applied(), up.received().len()),
        (true, 1)
    );
}

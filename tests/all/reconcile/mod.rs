//! Settling a write in doubt.

mod late_commits;
mod ledger;

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::Full;
use tokio::time::{Instant, sleep};
use tower::limit::ConcurrencyLimit;
use tower::{BoxError, Layer, ServiceBuilder, ServiceExt};
use tower_safe_retry::Outcome::{
    BodyNotReplayable, Deferred, NotIdempotent, PermanentFailure, RetryExhausted, ShuttingDown,
    Success,
};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{
    Endpoints, ErrorKind, Lookup, Pacing, Policy, PreviouslySent, ReconcileLayer, ReplayBody,
    Report, RequestHead, RetryAfter, SafeRetry, SafeRetryLayer, Shutdown,
};

use self::Says::{Applied, Cancelled, Fails, Hangs, NotApplied, Unknown};
use crate::support::{
    Answer, RequestExt, URL, blob, busy, chunked, drain, end, get, hosts, ms, play, post, report,
    request, steady, streamed, times,
};

#[derive(Clone, Copy)]
enum Says {
    Applied,
    NotApplied,
    Cancelled,
    Unknown,
    Fails,
    Hangs,
}

struct Story {
    answer: Answer,
    server: Mock<ReplayBody>,
    /// When each lookup began.
    lookups: Vec<u128>,
}

/// One call under the same `policy` in both layers. The last of the lookup's answers repeats.
async fn story(
    policy: Policy,
    script: impl IntoIterator<Item = Step>,
    says: &'static [Says],
    request: Request<ReplayBody>,
) -> Story {
    let (server, started) = (Mock::new(script), Instant::now());
    let asked = Arc::new(Mutex::new(Vec::new()));
    let lookups = asked.clone();
    let layer = ReconcileLayer::new(
        policy.clone(),
        move |head: &RequestHead, report: &Report| {
            assert!(report.may_have_applied() && head.path() == "/orders");
            let mut lookups = lookups.lock().unwrap();
            let says = says[lookups.len().min(says.len() - 1)];
            lookups.push(started.elapsed().as_millis());
            async move {
                match says {
                    Applied => Ok(Lookup::Applied(Response::new(Full::from("found")))),
                    NotApplied => Ok(Lookup::NotApplied),
                    Cancelled => Ok(Lookup::Cancelled),
                    Unknown => Ok(Lookup::Unknown),
                    Fails => Err(RetryAfter::new(ms(2_000), "the lookup is busy")),
                    Hangs => std::future::pending().await,
                }
            }
        },
    );
    let client = layer.layer(SafeRetry::new(server.clone(), policy));
    let answer = tokio::spawn(client.oneshot(request)).await.unwrap();
    let lookups = asked.lock().unwrap().clone();
    Story {
        answer,
        server,
        lookups,
    }
}

fn lost() -> Step {
    Step::applied_then_lost()
}

#[tokio::test(start_paused = true)]
async fn only_a_write_in_doubt_is_looked_up() {
    let grpc = || post().header("content-type", "application/grpc");
    let status = |code| Step::ok().header("grpc-status", code);
    for (script, request, lookups) in [
        (vec![lost()], post(), 1),
        (vec![Step::hang()], post(), 1),
        (vec![Step::status(408)], post(), 1),
        (vec![Step::status(501)], post(), 1),
        (vec![lost(), Step::status(402)], post().keyed(), 1),
        (vec![lost(), Step::refused()], post().keyed(), 1),
        (vec![status("14")], grpc(), 1),
        (vec![status("2")], grpc(), 1),
        (vec![status("9")], grpc(), 0),
        (vec![Step::ok()], post(), 0),
        (vec![lost(), Step::ok()], post().keyed(), 0),
        (vec![Step::status(402)], post(), 0),
        (vec![Step::refused(), Step::status(402)], post(), 0),
        (vec![Step::refused()], post(), 0),
        (vec![lost()], get(), 0),
    ] {
        let name = format!("{script:?}");
        let story = story(steady().retry_unsent(true), script, &[Applied], request).await;
        assert_eq!(story.lookups.len(), lookups, "{name}");
        let is_reconciled = Report::of(&story.answer).is_some_and(Report::is_reconciled);
        assert_eq!(is_reconciled, lookups == 1, "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn what_the_lookup_finds_is_the_response() {
    let Story { answer, server, .. } = story(steady(), [lost()], &[Applied], post()).await;
    assert_eq!((end(&answer), server.received().len()), ((Success, 1), 1));
    assert_eq!(drain(answer.unwrap()).await.0, b"found");
}

#[tokio::test(start_paused = true)]
async fn a_write_that_was_not_applied_goes_again_after_the_servers_wait() {
    let script = [
        lost(),
        Step::status(503).header("retry-after", "3"),
        Step::ok(),
    ];
    let data = blob(50_000, 1);
    let upload = request("POST", URL, chunked(&data, 1_000));
    let Story { answer, server, .. } = story(steady(), script, &[NotApplied], upload).await;
    assert!(times(&server)[1] == 100 && times(&server)[2] >= 3_100);
    assert!(server.received().iter().all(|it| it.body() == Some(&data)));
    let numbers: Vec<_> = report(&answer)
        .history()
        .iter()
        .map(|it| it.number())
        .collect();
    assert_eq!((end(&answer), numbers), ((Success, 3), vec![1, 2, 3]));
    assert!(report(&answer).is_reconciled());
}

#[tokio::test(start_paused = true)]
async fn a_resend_keeps_to_the_wait_of_any_endpoint_also_if_no_other_is_left() {
    let down = |seconds| Step::status(503).header("retry-after", seconds);
    let mut resent = Vec::new();
    for (second, is_nested) in [(down("1"), false), (Step::hang(), true)] {
        let server = Mock::new([Step::ok(), down("9"), second, Step::ok()]);
        let set = Endpoints::new(["http://a", "http://b"]).unwrap();
        let set = set.named("api.test").unwrap();
        let policy = steady().max_attempts(2).endpoints(set.clone());
        let outer = is_nested.then(|| SafeRetryLayer::new(steady().total_timeout(ms(1_000))));
        let seen = server.clone();
        let reconcile = ReconcileLayer::new(steady(), move |_: &RequestHead, _: &Report| {
            let waiting = format!("http://{}", hosts(&seen)[1]);
            set.replace([waiting]).unwrap();
            async { Ok::<_, BoxError>(Lookup::NotApplied) }
        });
        let client = ServiceBuilder::new()
            .layer(reconcile)
            .option_layer(outer)
            .service(SafeRetry::new(server.clone(), policy));
        for _ in 0..2 {
            let answer = client.clone().oneshot(post().keyed()).await;
            assert_eq!(answer.unwrap().status(), 200);
        }
        assert!(times(&server)[2] < 1_000);
        resent.push(times(&server)[3]);
    }
    assert!(resent.iter().all(|at| *at >= 9_000), "{resent:?}");
}

#[tokio::test(start_paused = true)]
async fn a_resend_keeps_the_key_that_was_generated() {
    let script = [Step::status(501), Step::ok()];
    let story = story(steady().generate_keys(true), script, &[NotApplied], post()).await;
    let key =
        |index: usize| story.server.received()[index].head().headers["idempotency-key"].clone();
    assert_eq!(key(0), key(1));
}

#[tokio::test(start_paused = true)]
async fn a_write_that_cannot_go_again_ends_as_not_applied() {
    let too_large = || request("POST", URL, chunked(&blob(2 << 20, 1), 1 << 16));
    let grpc = || post().header("content-type", "application/grpc");
    let pushback = Step::ok()
        .header("grpc-status", "14")
        .header("grpc-retry-pushback-ms", "-1");
    for (step, request, expected) in [
        (lost(), post(), (RetryExhausted, 4)),
        (
            Step::status(500).header("x-should-retry", "false"),
            post(),
            (PermanentFailure, 1),
        ),
        (pushback, grpc(), (PermanentFailure, 1)),
        (
            Step::status(503).header("retry-after", "600"),
            post(),
            (Deferred, 1),
        ),
        (lost(), too_large(), (BodyNotReplayable, 1)),
    ] {
        let Story { answer, server, .. } = story(steady(), [step], &[Cancelled], request).await;
        assert_eq!(
            (end(&answer), server.received().len() as u32),
            (expected, expected.1)
        );
        assert!(report(&answer).is_reconciled() && !report(&answer).may_have_applied());
    }
}

#[tokio::test(start_paused = true)]
async fn a_lookup_without_an_answer_is_repeated_and_leaves_the_doubt() {
    for (says, lookups) in [
        (&[Unknown][..], vec![0, 100, 200, 300]),
        (&[Hangs], vec![0, 15_100, 30_200]),
    ] {
        let story = story(steady(), [lost()], says, post()).await;
        assert_eq!(
            (end(&story.answer), story.lookups),
            ((NotIdempotent, 1), lookups)
        );
        let error = story.answer.unwrap_err();
        assert!(error.report().may_have_applied() && !error.report().is_reconciled());
        assert_eq!(error.kind(), Some(ErrorKind::ConnectionLost));
    }
    let story = story(steady(), [lost()], &[Fails, Applied], post()).await;
    assert!(end(&story.answer).0 == Success && story.lookups[1] >= 2_000);
}

#[tokio::test(start_paused = true)]
async fn a_total_timeout_that_the_user_has_set_covers_every_send_and_lookup() {
    let (policy, started) = (steady().total_timeout(ms(5_000)), Instant::now());
    let script = [lost().after(ms(3_000)), Step::hang()];
    let story = story(policy, script, &[NotApplied, Hangs], post()).await;
    assert_eq!(started.elapsed(), ms(5_000));
    assert!(report(&story.answer).may_have_applied());
}

#[tokio::test(start_paused = true)]
async fn nothing_is_sent_again_after_a_shutdown() {
    let shutdown = Shutdown::new();
    let policy = steady().shutdown(shutdown.clone());
    tokio::spawn(async move {
        sleep(ms(50)).await;
        shutdown.begin();
    });
    let Story { answer, server, .. } = story(policy, [lost()], &[NotApplied], post()).await;
    assert_eq!(
        (end(&answer), server.received().len()),
        ((ShuttingDown, 1), 1)
    );
    assert_eq!(report(&answer).elapsed(), ms(50));
}

#[tokio::test(start_paused = true)]
async fn a_write_of_an_earlier_process_is_looked_up_before_it_is_sent() {
    let marked = || post().extension(PreviouslySent);
    for (says, outcome, sends) in [
        (&[Applied][..], Success, 0),
        (&[Unknown], NotIdempotent, 0),
        (&[NotApplied], Success, 1),
    ] {
        let story = story(steady().generate_keys(true), [Step::ok()], says, marked()).await;
        assert_eq!(end(&story.answer), (outcome, sends));
        assert_eq!(times(&story.server), vec![0; sends as usize]);
        assert!(report(&story.answer).may_have_applied());
    }
    let script = [Step::refused()];
    let story = story(steady().retry_unsent(true), script, &[Cancelled], marked()).await;
    assert!(story.lookups.len() == 1 && !report(&story.answer).may_have_applied());
}

#[tokio::test(start_paused = true)]
async fn without_the_layer_such_a_write_is_sent_only_if_it_is_repeatable_and_only_to_the_primary() {
    let marked = || post().extension(PreviouslySent);
    let (answer, mock) = play(steady().generate_keys(true), [Step::ok()], marked()).await;
    assert_eq!(
        (end(&answer), mock.received().len()),
        ((NotIdempotent, 0), 0)
    );
    assert!(report(&answer).may_have_applied());

    let tiers = Endpoints::new(["http://a"])
        .unwrap()
        .fallback(["http://b"])
        .unwrap();
    let policy = steady()
        .retry_unsent(true)
        .endpoints(tiers.named("api.test").unwrap());
    let (answer, mock) = play(policy, [Step::refused()], marked().keyed()).await;
    assert_eq!(hosts(&mock), ["a"; 4]);
    assert!(report(&answer).may_have_applied());
}

#[tokio::test(start_paused = true)]
async fn a_lookup_can_use_the_permit_and_the_place_of_its_own_call() {
    let server = Mock::new([Step::status(500).body("sorry"), Step::ok()]);
    let policy = steady().pacing(Pacing::new().max_in_flight(1));
    let inner = SafeRetry::new(ConcurrencyLimit::new(server, 1), policy);
    let lookups = inner.clone();
    let layer = ReconcileLayer::new(steady(), move |_: &RequestHead, _: &Report| {
        let found = lookups.clone().oneshot(get());
        async { found.await.map(Lookup::Applied) }
    });
    for request in [post(), post().extension(PreviouslySent)] {
        let answer = layer.layer(inner.clone()).oneshot(request).await;
        assert_eq!(
            (end(&answer).0, report(&answer).elapsed()),
            (Success, ms(0))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_file_of_any_size_goes_again_and_a_failing_body_gives_its_own_error() {
    let (file, data) = (tempfile::NamedTempFile::new().unwrap(), blob(3 << 20, 1));
    std::fs::write(&file, &data).unwrap();
    let upload = request("PUT", URL, ReplayBody::file(&file).await.unwrap());
    let script = [busy("1"), Step::status(501), Step::ok()];
    let Story { answer, server, .. } = story(steady(), script, &[NotApplied], upload).await;
    assert_eq!(end(&answer), (Success, 3));
    assert!(server.received().iter().all(|it| it.body() == Some(&data)));

    let frames = [
        Ok(http_body::Frame::data(Bytes::from("a"))),
        Err(BoxError::from("no disk")),
    ];
    let failing = request("POST", URL, streamed(futures_util::stream::iter(frames)));
    let error = story(steady(), [Step::ok()], &[NotApplied], failing)
        .await
        .answer
        .unwrap_err();
    assert_eq!(error.kind(), Some(ErrorKind::RequestBody));
    assert_eq!(error.into_source().unwrap().to_string(), "no disk");
}

#[tokio::test(start_paused = true)]
async fn over_a_bare_client_it_still_keeps_to_what_the_server_says() {
    let layer = ReconcileLayer::new(steady(), |_: &RequestHead, _: &Report| async {
        Ok::<_, BoxError>(Lookup::NotApplied)
    });
    let server = Mock::new([
        lost(),
        Step::status(503).header("retry-after", "2"),
        Step::status(503).header("x-should-retry", "false"),
    ]);
    let answer = layer.layer(server.clone()).oneshot(post()).await;
    assert!(end(&answer) == (PermanentFailure, 3) && times(&server)[2] >= 2_100);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_is_first_polled_after_its_deadline_is_not_sent() {
    for request in [get(), post()] {
        let server = Mock::new([Step::ok()]);
        let unknown = |_: &RequestHead, _: &Report| async { Ok::<_, BoxError>(Lookup::Unknown) };
        let retry = SafeRetry::new(server.clone(), Policy::new());
        let mut client = ReconcileLayer::new(Policy::new(), unknown).layer(retry);
        let request = request
            .header("content-type", "application/grpc")
            .header("grpc-timeout", "100m");
        let call = tower::Service::call(client.ready().await.unwrap(), request);
        sleep(ms(200)).await;
        assert!(call.await.is_err_and(|error| error.is_timeout()));
        assert!(server.received().is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn a_resend_does_not_wait_for_readiness_beyond_the_deadline() {
    let server = Mock::new([Step::applied_then_lost(), Step::hang()]);
    let limited = ConcurrencyLimit::new(server.clone(), 1);
    let other = limited.clone();
    // Another call takes the only permit while the lookup runs.
    let look_up = move |_: &RequestHead, _: &Report| {
        tokio::spawn(other.clone().oneshot(get()));
        async { Ok::<_, BoxError>(Lookup::Cancelled) }
    };
    let (policy, started) = (steady().total_timeout(ms(2_000)), Instant::now());
    let client = ReconcileLayer::new(policy, look_up).layer(SafeRetry::new(limited, steady()));

    let error = client.oneshot(post()).await.unwrap_err();
    assert!(error.is_timeout() && !error.report().may_have_applied());
    assert_eq!((started.elapsed(), server.received().len()), (ms(2_000), 2));
}

#[tokio::test(start_paused = true)]
async fn the_budget_limits_the_resends() {
    let server = Mock::new([Step::status(503)]);
    let not_found = |_: &RequestHead, _: &Report| async { Ok::<_, BoxError>(Lookup::NotApplied) };
    let client =
        ReconcileLayer::new(steady(), not_found).layer(SafeRetry::new(server.clone(), steady()));
    let calls = (0..1_000).map(|_| tokio::spawn(client.clone().oneshot(post())));
    for answer in futures_util::future::try_join_all(calls).await.unwrap() {
        assert_eq!(end(&answer).0, tower_safe_retry::Outcome::BudgetExhausted);
        assert!(report(&answer).may_have_applied());
    }
    // The reserve has 250 retries.
    assert_eq!(server.received().len(), 1_250);
}

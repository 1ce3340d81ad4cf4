//! A write that a lookup has not found may still commit, unless it was cancelled.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use tower::{BoxError, Layer, ServiceExt};
use tower_safe_retry::Outcome::{InDoubt, PermanentFailure, RetryExhausted, Success};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{
    Endpoints, EventKind, Lookup, PreviouslySent, ReconcileLayer, Report, RequestHead, SafeRetry,
};

use super::Says::{Applied, Cancelled, NotApplied};
use super::{lost, story};
use crate::support::{RequestExt, end, hosts, post, report, steady};

#[tokio::test(start_paused = true)]
async fn only_a_cancel_ends_the_doubt_when_the_resend_cannot_connect() {
    for (says, is_in_doubt) in [(&[NotApplied], true), (&[Cancelled], false)] {
        let observed = Arc::new(Mutex::new(Vec::new()));
        let doubts = observed.clone();
        let policy = steady().retry_unsent(true).observer(move |event| {
            if let EventKind::Finished(report) = event.kind() {
                doubts.lock().unwrap().push(report.may_have_applied());
            }
        });
        let story = story(policy, [Step::status(504), Step::refused()], says, post()).await;
        assert_eq!(
            (end(&story.answer), story.lookups.len()),
            ((RetryExhausted, 5), 1)
        );
        let error = story.answer.unwrap_err();
        assert_eq!(error.report().may_have_applied(), is_in_doubt);
        assert_eq!(error.report().is_reconciled(), !is_in_doubt);
        assert_eq!(
            error.to_string().contains("may have been applied"),
            is_in_doubt
        );
        assert_eq!(*observed.lock().unwrap(), [true, is_in_doubt]);
    }
}

#[tokio::test(start_paused = true)]
async fn the_doubt_stays_when_no_resend_is_allowed_or_it_is_refused() {
    let marked = post().extension(PreviouslySent);
    for (script, request, sends) in [
        (
            vec![Step::status(503).header("retry-after", "600")],
            post(),
            1,
        ),
        (vec![lost(), Step::status(402)], post(), 2),
        (vec![Step::status(402)], marked, 1),
    ] {
        let story = story(steady(), script, &[NotApplied], request).await;
        assert_eq!(story.server.received().len(), sends);
        assert!(report(&story.answer).may_have_applied());
        assert_ne!(end(&story.answer).0, PermanentFailure);
    }
}

#[tokio::test(start_paused = true)]
async fn a_resend_that_conflicts_is_looked_up_and_not_sent_again() {
    for (says, outcome, is_in_doubt) in [
        (&[NotApplied, Applied], Success, true),
        (&[NotApplied, NotApplied], InDoubt, true),
        (&[NotApplied, Cancelled], PermanentFailure, false),
    ] {
        let story = story(steady(), [lost(), Step::status(409)], says, post()).await;
        assert_eq!((end(&story.answer), story.lookups.len()), ((outcome, 2), 2));
        assert_eq!(report(&story.answer).may_have_applied(), is_in_doubt);
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_that_may_still_commit_is_sent_again_only_in_its_tier() {
    let (lost, refused) = (lost, Step::refused);
    for (script, says, expected) in [
        (vec![lost(), refused()], &[NotApplied], &["a", "a", "a"][..]),
        (vec![lost(), refused()], &[Cancelled], &["a", "a", "b"]),
        (
            vec![refused(), lost(), Step::ok()],
            &[NotApplied],
            &["a", "b", "b"],
        ),
    ] {
        let tiers = Endpoints::new(["http://a"])
            .unwrap()
            .fallback(["http://b"])
            .unwrap();
        let policy = steady()
            .retry_unsent(true)
            .max_attempts(2)
            .endpoints(tiers.named("api.test").unwrap());
        assert_eq!(
            hosts(&story(policy, script, says, post()).await.server),
            expected
        );
    }
}

#[tokio::test(start_paused = true)]
async fn over_a_bare_client_the_doubt_stays_too() {
    let not_found = |_: &RequestHead, _: &Report| async { Ok::<_, BoxError>(Lookup::NotApplied) };
    let server = Mock::new([lost(), Step::status(402)]);
    let answer = ReconcileLayer::new(steady(), not_found)
        .layer(server)
        .oneshot(post())
        .await;
    assert!(report(&answer).may_have_applied());
}

#[tokio::test(start_paused = true)]
async fn a_write_that_an_outer_layer_has_cut_short_at_the_fallback_stays_there() {
    let tiers = Endpoints::new(["http://a"])
        .unwrap()
        .fallback(["http://b"])
        .unwrap();
    let server = Mock::new([Step::refused(), Step::hang(), Step::ok()]);
    let inner = SafeRetry::new(
        server.clone(),
        steady()
            .retry_unsent(true)
            .endpoints(tiers.named("api.test").unwrap()),
    );
    let outer = SafeRetry::new(inner, steady().attempt_timeout(crate::support::ms(1_000)));
    let not_found = |_: &RequestHead, _: &Report| async { Ok::<_, BoxError>(Lookup::NotApplied) };
    ReconcileLayer::new(steady(), not_found)
        .layer(outer)
        .oneshot(post())
        .await
        .unwrap();
    assert_eq!(hosts(&server), ["a", "b", "b"]);
}

#[tokio::test(start_paused = true)]
async fn a_send_that_reaches_no_endpoint_does_not_free_the_write_from_its_tier() {
    let tiers = Endpoints::new(["http://a"])
        .unwrap()
        .fallback(["http://b"])
        .unwrap();
    let server = Mock::new([Step::refused(), lost(), Step::ok()]);
    let policy = steady()
        .retry_unsent(true)
        .endpoints(tiers.named("api.test").unwrap());
    let (inner, sends) = (
        SafeRetry::new(server.clone(), policy),
        Arc::new(AtomicUsize::new(0)),
    );
    let breaks_the_second = tower::service_fn(move |request| {
        let (inner, number) = (inner.clone(), sends.fetch_add(1, SeqCst));
        async move {
            match number {
                1 => Err(BoxError::from("a layer in between has failed")),
                _ => Ok(inner.oneshot(request).await?),
            }
        }
    });
    let not_found = |_: &RequestHead, _: &Report| async { Ok::<_, BoxError>(Lookup::NotApplied) };
    let layer = ReconcileLayer::new(steady(), not_found);
    layer
        .layer(breaks_the_second)
        .oneshot(post())
        .await
        .unwrap();
    assert_eq!(hosts(&server), ["a", "b", "b"]);
}

//! A retry that fails because the attempt before it has succeeded.

use tower_safe_retry::Outcome::{InDoubt, PermanentFailure};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{Idempotency, PreviouslySent, SafeRetry};

use crate::support::{RequestExt, URL, end, get, play, post, report, request, steady, through};

fn lost() -> Step {
    Step::applied_then_lost()
}

#[tokio::test(start_paused = true)]
async fn a_conflict_after_a_lost_answer_is_in_doubt() {
    let create = || post().extension(Idempotency::Idempotent);
    let grpc = create().header("content-type", "application/grpc");
    for (request, refusal) in [
        (request("DELETE", URL, ""), Step::status(404)),
        (request("DELETE", URL, ""), Step::status(410)),
        (
            request("PUT", URL, "a").header("if-match", "\"1\""),
            Step::status(412),
        ),
        (create(), Step::status(409)),
        (create(), Step::status(422)),
        (grpc, Step::ok().header("grpc-status", "6")),
    ] {
        let (answer, _) = play(steady(), [lost(), refusal], request).await;
        assert_eq!(end(&answer), (InDoubt, 2));
        assert!(answer.is_ok() && report(&answer).may_have_applied());
    }
    assert_eq!(InDoubt.to_string(), "in_doubt");
}

#[tokio::test(start_paused = true)]
async fn the_earlier_attempt_may_be_that_of_another_process_or_layer() {
    let delete = || request("DELETE", URL, "");
    let (answer, _) = play(
        steady(),
        [Step::status(404)],
        delete().extension(PreviouslySent),
    )
    .await;
    assert_eq!(end(&answer), (InDoubt, 1));

    let inner = SafeRetry::new(Mock::new([lost(), Step::status(404)]), steady());
    assert_eq!(end(&through(steady(), inner, delete()).await), (InDoubt, 2));
}

#[tokio::test(start_paused = true)]
async fn a_failure_that_no_earlier_attempt_explains_is_permanent() {
    let delete = || request("DELETE", URL, "");
    for (request, script) in [
        (delete(), vec![Step::status(404)]),
        (delete(), vec![Step::refused(), Step::status(404)]),
        (delete(), vec![lost(), Step::status(400)]),
        (post().keyed(), vec![lost(), Step::status(422)]),
        (get(), vec![lost(), Step::status(404)]),
    ] {
        let (answer, _) = play(steady().retry_unsent(true), script, request).await;
        assert_eq!(end(&answer).0, PermanentFailure);
    }
}

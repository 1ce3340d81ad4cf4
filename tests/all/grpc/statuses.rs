//! What a status alone says of its call and its server.

use tower_safe_retry::Outcome::{PermanentFailure, Success};
use tower_safe_retry::test_util::Step;
use tower_safe_retry::{Endpoints, Idempotency, ReplayBody};

use crate::support::{RequestExt, end, ms, play, request, steady, times};

fn call() -> http::Request<ReplayBody> {
    let call = request("POST", "http://api.test/shop.Orders/Get", "")
        .header("content-type", "application/grpc");
    call.extension(Idempotency::Idempotent)
}

fn status(code: &str) -> Step {
    Step::ok()
        .header("content-type", "application/grpc")
        .header("grpc-status", code)
}

#[tokio::test(start_paused = true)]
async fn a_server_that_enforces_the_attempt_timeout_has_only_timed_out() {
    let policy = || steady().attempt_timeout(ms(1_000));
    for (after, expected) in [(1_000, (Success, 2)), (10, (PermanentFailure, 1))] {
        let (answer, _) = play(
            policy(),
            [status("4").after(ms(after)), status("0")],
            call(),
        )
        .await;
        assert_eq!(end(&answer), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_holds_for_every_endpoint_unless_it_comes_with_unavailable() {
    for (code, is_held) in [("8", true), ("14", false)] {
        let policy = steady().endpoints(Endpoints::new(["http://api.test", "http://b"]).unwrap());
        let (_, server) = play(
            policy,
            [status(code).header("retry-after", "1"), status("0")],
            call(),
        )
        .await;
        assert_eq!(times(&server)[1] >= 1_000, is_held);
    }
}

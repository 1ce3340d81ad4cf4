//! One deadline for all attempts.

use tokio::time::Instant;
use tonic::Code::{DeadlineExceeded, Ok as Done, Unavailable};
use tower_safe_retry::{Idempotency, Outcome};

use super::fixture::*;
use crate::support::{ms, steady};

#[tokio::test(start_paused = true)]
async fn each_attempt_is_told_what_is_left_of_the_earlier_timeout() {
    let timed = || configured(&format!(r#"{RETRY}, "timeout": "5s""#), "");
    for (policy, request, expected) in [
        (
            configured(RETRY, ""),
            within(ms(2_000), hello()),
            ["2000000u", "1500000u"],
        ),
        (
            timed(),
            within(ms(2_000), hello()),
            ["2000000u", "1500000u"],
        ),
        (
            timed(),
            within(ms(9_000), hello()),
            ["5000000u", "4500000u"],
        ),
        (timed(), hello(), ["5000000u", "4500000u"]),
        (configured(RETRY, ""), hello(), ["", ""]),
    ] {
        let arrivals = play(policy, "sleep=200 push=300 14, ok", request)
            .await
            .1
            .arrivals();
        assert_eq!(
            arrivals
                .into_iter()
                .map(|arrival| arrival.timeout.unwrap_or_default())
                .collect::<Vec<_>>(),
            expected
        );
    }
}

#[tokio::test(start_paused = true)]
async fn running_out_is_deadline_exceeded_whoever_set_the_limit() {
    for (policy, request) in [
        (configured(RETRY, ""), within(ms(1_000), hello())),
        (
            configured(&format!(r#"{RETRY}, "timeout": "1s""#), ""),
            hello(),
        ),
        (configured(RETRY, "").total_timeout(ms(1_000)), hello()),
    ] {
        let started = Instant::now();
        let (answer, _) = play(policy, "14, sleep=9000 ok", request).await;
        assert_eq!(
            (code(&answer), end(&answer), started.elapsed()),
            (DeadlineExceeded, (Outcome::DeadlineExceeded, 2), ms(1_000))
        );
    }
    assert_eq!(
        result(steady(), "ok", within(ms(0), hello())).await,
        (DeadlineExceeded, 0)
    );
}

#[tokio::test]
async fn running_out_is_deadline_exceeded_whichever_timer_fires_first() {
    let channel = Fixture::new("sleep=60000 ok").on_loopback();
    for millis in 1..30 {
        assert_eq!(
            code(&say(steady(), channel.clone(), within(ms(millis), hello())).await),
            DeadlineExceeded
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_backoff_that_does_not_fit_keeps_the_servers_status() {
    let (answer, _) = play(configured(RETRY, ""), "14", within(ms(70), hello())).await;
    assert_eq!(
        (code(&answer), end(&answer)),
        (Unavailable, (Outcome::DeadlineExceeded, 1))
    );
}

#[tokio::test(start_paused = true)]
async fn our_default_timeouts_do_not_apply_but_the_users_do() {
    let declared = || marked(hello(), Idempotency::Idempotent);
    assert_eq!(
        result(steady(), "sleep=3600000 ok", declared()).await,
        (Done, 1)
    );
    assert_eq!(
        result(
            steady().attempt_timeout(ms(50)),
            "sleep=99 ok, ok",
            declared()
        )
        .await,
        (Done, 2)
    );
    assert_eq!(
        result(steady().attempt_timeout(ms(50)), "sleep=99 ok, ok", hello()).await,
        (DeadlineExceeded, 1)
    );
}

//! `hedgingPolicy`.

use futures_util::{StreamExt, stream};
use tonic::Code::{self, NotFound, Ok as Done, Unavailable};
use tower_safe_retry::Idempotency::NotIdempotent;

use super::fixture::*;
use crate::support::ms;

const HEDGE: &str =
    r#""hedgingPolicy": {"maxAttempts": 3, "hedgingDelay": "0.1s", "nonFatalStatusCodes": [14]}"#;

async fn hedge(members: &str, more: &str, script: &str) -> (Code, Vec<u128>) {
    let (answer, fixture) = play(configured(members, more), script, hello()).await;
    (code(&answer), fixture.times())
}

#[tokio::test(start_paused = true)]
async fn a_copy_goes_out_after_each_delay_until_a_success_or_a_fatal_code() {
    assert_eq!(
        hedge(HEDGE, "", "sleep=900 ok").await,
        (Done, vec![0, 100, 200])
    );
    assert_eq!(
        hedge(HEDGE, "", "sleep=900 ok, ok").await,
        (Done, vec![0, 100])
    );
    assert_eq!(
        hedge(HEDGE, "", "sleep=900 ok, 5").await,
        (NotFound, vec![0, 100])
    );
    assert_eq!(
        hedge(r#""hedgingPolicy": {"maxAttempts": 3}"#, "", "sleep=900 ok").await,
        (Done, vec![0, 0, 0])
    );
    assert_eq!(
        result(
            configured(HEDGE, ""),
            "sleep=900 ok",
            marked(hello(), NotIdempotent)
        )
        .await,
        (Done, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_non_fatal_code_sends_the_next_copy_now_and_no_retries_follow() {
    assert_eq!(
        hedge(HEDGE, "", "sleep=10 14, sleep=900 ok").await,
        (Done, vec![0, 10, 110])
    );
    assert_eq!(
        hedge(HEDGE, "", "sleep=10 14").await,
        (Unavailable, vec![0, 10, 20])
    );
}

#[tokio::test(start_paused = true)]
async fn pushback_delays_or_ends_the_copies_and_so_does_the_throttle() {
    assert_eq!(
        hedge(HEDGE, "", "sleep=900 ok, push=300 14, ok").await,
        (Done, vec![0, 100, 400])
    );
    assert_eq!(
        hedge(HEDGE, "", "sleep=900 ok, push=-1 14").await,
        (Done, vec![0, 100])
    );
    let throttle = r#", "retryThrottling": {"maxTokens": 2, "tokenRatio": 1}"#;
    assert_eq!(
        hedge(HEDGE, throttle, "sleep=900 ok, 14").await,
        (Done, vec![0, 100])
    );
}

#[tokio::test(start_paused = true)]
async fn when_the_buffer_overflows_one_attempt_goes_on() {
    let fixture = Fixture::new("ok");
    let messages = stream::iter(0..10).then(|_| async {
        tokio::time::sleep(ms(30)).await;
        "x".repeat(1_000)
    });
    let mut client = client(
        configured(HEDGE, "").replay_limit(5_000),
        fixture.in_memory(),
    )
    .await;
    assert_eq!(
        client
            .client_streaming(generated(messages), PATH, Codec::default())
            .await
            .unwrap()
            .get_ref()
            .len(),
        10_000
    );
    let mut whole: Vec<_> = fixture
        .arrivals()
        .iter()
        .map(|arrival| arrival.messages.len())
        .collect();
    whole.sort();
    assert_eq!(whole, [0, 10]);
}

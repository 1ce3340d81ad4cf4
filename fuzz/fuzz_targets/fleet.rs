//! What a fleet reads from its store: the values that its script finds there, and the script's replies.
//! None of them makes a call panic or hang, and calls go on unless what was read is well formed.

#![no_main]

use std::future::ready;
use std::sync::Mutex;
use std::time::Duration;

use futures_util::future::join_all;
use http::Request;
use simulation::fleet::store::Store;
use tower::ServiceExt;
use tower_safe_retry::test_util::{Mock, Step, in_fleet};
use tower_safe_retry::{Overrides, Pacing, Policy, SafeRetry};
use tower_safe_retry_fuzz::on_paused_time;

const SECOND: Duration = Duration::from_secs(1);

fn limits() -> Pacing {
    Pacing::new()
        .at_most(5, SECOND)
        .cost_at_most(100, SECOND)
        .max_wait(SECOND * 4)
}

/// Makes two rounds of calls, and returns whether they all succeed.
async fn calls(pacing: Pacing, between: impl Fn()) -> bool {
    let client = SafeRetry::new(Mock::new([Step::ok()]), Policy::new().pacing(pacing));
    let call = |cost| {
        client.clone().oneshot(
            Request::get("/")
                .extension(Overrides::new().cost(cost))
                .body(String::new())
                .unwrap(),
        )
    };
    let first = call(1).await.is_ok();
    between();
    join_all((1..8).map(call)).await.iter().all(Result::is_ok) && first
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&choice, input)) = input.split_first() else {
        return;
    };
    on_paused_time(async {
        if choice % 4 == 0 {
            // Each byte is a small number, or from 192 on one of the largest.
            let number = |&byte: &u8| {
                if byte < 192 {
                    byte.into()
                } else {
                    u64::MAX >> (byte - 192)
                }
            };
            let replies: Vec<Vec<u64>> = input
                .split(|it| *it == b'\n')
                .map(|it| it.iter().map(number).collect())
                .collect();
            let (may_be_read, replies) =
                (replies.iter().any(|it| it.len() == 8), Mutex::new(replies));
            let store = move |_, _, _| ready(replies.lock().unwrap().pop().ok_or("gone".into()));
            assert!(calls(in_fleet(limits(), "a", store), || ()).await || may_be_read);
        } else {
            let (store, field) = (
                Store::new(None),
                if choice % 4 == 1 { "7" } else { "fleet" },
            );
            let may_be_read = input.iter().all(|it| it.is_ascii_digit() || *it == b' ');
            let overwrite = || store.overwrite(field.as_bytes(), input);
            assert!(calls(store.join(limits(), 0, Duration::ZERO), overwrite).await || may_be_read);
        }
    });
});

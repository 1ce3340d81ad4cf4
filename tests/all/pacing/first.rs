//! A first attempt takes a shorter path through pacing, unless the policy has an observer.

use super::*;
use crate::support::ms;

/// When the attempts of a few bursts are sent. The `script` repeats its last step.
async fn sent(policy: Policy, script: &[Step]) -> Vec<u128> {
    let client = Client::new(policy, script.to_vec());
    for calls in [1, 3, 30, 300] {
        client.burst(calls).await;
    }
    client.times()
}

#[tokio::test(start_paused = true)]
async fn it_learns_the_same_as_the_full_path() {
    let slow = |step: Step| step.after(ms(20));
    let in_bucket = remaining(2, 5).header("x-ratelimit-resource", "search");
    let refusals = std::iter::repeat_n(Step::status(429), 20);
    let scripts = [
        vec![slow(Step::ok())],
        vec![
            slow(remaining(9, 5)),
            slow(remaining(0, 5)),
            slow(Step::ok()),
        ],
        vec![slow(in_bucket), slow(Step::ok())],
        refusals.chain([slow(Step::ok())]).collect(),
    ];
    for script in scripts {
        let full = sent(learning().observer(|_| ()), &script).await;
        assert_eq!(sent(learning(), &script).await, full);
    }
}

#[tokio::test(start_paused = true)]
async fn one_that_is_dropped_is_no_longer_in_flight() {
    let client = Client::new(learning(), [Step::hang()]);
    let in_flight = || client.layer.snapshot().quotas[0].in_flight;
    let mut call = Box::pin(client.get());
    assert!(futures_util::poll!(&mut call).is_pending());
    assert_eq!(in_flight(), 1);
    drop(call);
    assert_eq!(in_flight(), 0);
}

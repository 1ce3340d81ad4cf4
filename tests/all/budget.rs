//! The budget.

use futures_util::future::join_all;
use tokio::time::timeout;
use tower::{Layer, ServiceExt};
use tower_safe_retry::Outcome::{BudgetExhausted, RetryExhausted, Success};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{Backoff, Budget, Policy, SafeRetryLayer};

use crate::support::{RequestExt, end, get, ms, play, request, steady, times};

fn only(retries: u32) -> Budget {
    Budget::new()
        .reserve(retries)
        .refill_every(std::time::Duration::MAX)
}

#[tokio::test(start_paused = true)]
async fn each_origin_has_a_budget_which_policies_and_requests_share() {
    let budget = only(2);
    let attempts = async |policy: Policy, request| {
        end(
            &play(policy.budget(budget.clone()), [Step::status(503)], request)
                .await
                .0,
        )
    };
    assert_eq!(attempts(steady(), get()).await, (BudgetExhausted, 3));
    assert_eq!(attempts(Policy::new(), get()).await, (BudgetExhausted, 1));
    assert_eq!(
        attempts(steady(), get().extension(steady().budget(None))).await,
        (BudgetExhausted, 1)
    );
    assert_eq!(
        attempts(
            steady(),
            request("GET", "/", "").header("host", "API.test:80")
        )
        .await,
        (BudgetExhausted, 1)
    );
    assert_eq!(
        attempts(steady(), request("GET", "https://api.test/", "")).await,
        (BudgetExhausted, 3)
    );
    // With no origin, each wrapped service has its own.
    for _ in 0..2 {
        assert_eq!(
            attempts(steady(), request("GET", "/", "")).await,
            (BudgetExhausted, 3)
        );
    }

    let by_tenant = steady().partition_by(|head| head.headers().get("x-tenant").cloned());
    for (tenant, expected) in [("a", 3), ("b", 3), ("a", 1)] {
        assert_eq!(
            attempts(by_tenant.clone(), get().header("x-tenant", tenant))
                .await
                .1,
            expected
        );
    }
}

#[tokio::test(start_paused = true)]
async fn successes_earn_retries_and_a_retry_that_never_leaves_is_refunded() {
    let policy = steady().budget(only(0).ratio(1, 2));
    for _ in 0..5 {
        play(policy.clone(), [Step::ok()], crate::support::post())
            .await
            .0
            .unwrap();
    }
    assert!(
        timeout(ms(50), play(policy.clone(), [Step::status(503)], get()))
            .await
            .is_err()
    );
    assert_eq!(
        end(&play(policy, [Step::status(503)], get()).await.0),
        (BudgetExhausted, 3)
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn threads_never_overdraw_it() {
    let mock = Mock::new([Step::status(503)]);
    let client = SafeRetryLayer::new(
        Policy::new()
            .backoff(Backoff::constant(ms(0)))
            .budget(only(1_000)),
    )
    .layer(mock.clone());
    join_all((0..2_000).map(|_| tokio::spawn(client.clone().oneshot(get())))).await;
    assert_eq!(mock.received().len(), 3_000);
}

#[tokio::test(start_paused = true)]
async fn an_attempt_that_never_left_costs_nothing() {
    let run =
        async |policy: Policy, script: &[Step]| end(&play(policy, script.to_vec(), get()).await.0);
    let trusting = |retries| steady().retry_unsent(true).budget(only(retries));
    let (refused, down) = (Step::refused(), Step::status(503));

    assert_eq!(
        run(trusting(0), &[refused.clone(), refused.clone(), Step::ok()]).await,
        (Success, 3)
    );
    assert_eq!(
        run(trusting(0), &[refused.clone(), down.clone()]).await,
        (BudgetExhausted, 2)
    );
    // The attempts and the backoff still bound them.
    let (answer, mock) = play(trusting(0), [refused.clone()], get()).await;
    assert_eq!(
        (end(&answer), times(&mock)),
        ((RetryExhausted, 4), vec![0, 100, 200, 300])
    );
    // The one token pays for each retry in turn, and is still there for the next call.
    let policy = trusting(1);
    assert_eq!(
        run(policy.clone(), &[down.clone(), refused.clone()]).await,
        (RetryExhausted, 4)
    );
    assert_eq!(run(policy, &[down]).await, (BudgetExhausted, 2));
    // Without `retry_unsent` nothing is proven.
    assert_eq!(
        run(steady().budget(only(0)), &[refused]).await,
        (BudgetExhausted, 1)
    );
}

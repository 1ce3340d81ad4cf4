//! The budget, alone and in the simulation.

#[allow(dead_code, reason = "the benchmark uses the rest")]
#[path = "../../benches/simulation/model.rs"]
mod model;

use futures_util::future::join_all;
use tokio::time::timeout;
use tower::{Layer, ServiceExt};
use tower_safe_retry::Outcome::BudgetExhausted;
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{Backoff, Budget, Policy, SafeRetryLayer};

use self::model::{Client, Load, simulate};
use crate::support::{RequestExt, end, get, ms, play, request, steady};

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

#[test]
fn a_blip_is_ridden_out_and_an_outage_adds_little_load() {
    assert!(simulate(Client::Ours, Load::Outage(1)).success >= 0.99);
    assert!(simulate(Client::Ours, Load::Outage(60)).requests_per_call <= 1.05);
}

#[test]
fn a_flaky_origin_is_mended_even_while_another_is_down() {
    assert!(simulate(Client::Ours, Load::Flaky).success >= 0.999);
    assert!(simulate(Client::Ours, Load::FlakyBesideOutage).success >= 0.999);
}

#[test]
fn quiet_and_new_clients_get_their_retries() {
    assert_eq!(simulate(Client::Ours, Load::Quiet).requests_per_call, 4.0);
    assert_eq!(simulate(Client::Ours, Load::ColdStart).success, 1.0);
}

#[test]
fn hedging_cuts_the_tail_cheaply() {
    let figures = simulate(Client::Ours, Load::SlowTail);
    assert!(figures.p99 < ms(50) && figures.requests_per_call <= 1.03);
}

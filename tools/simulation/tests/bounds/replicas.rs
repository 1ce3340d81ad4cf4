//! Replicas and outages.

use http::Method;

use simulation::model::{
    Client, Fault, Figures, Load, requests_through_three_proxies, simulate, simulate_method,
};
use simulation::outages::{Grid, Worst};

use crate::ms;

fn gets_and_posts(client: Client, load: Load) -> [Figures; 2] {
    [Method::GET, Method::POST].map(|method| simulate_method(client, load, &method))
}

fn assert_unnoticed(fault: Fault, least_posts: f64) {
    let load = Load::Replica(fault);
    for (figures, least) in gets_and_posts(Client::Endpoints, load)
        .iter()
        .zip([1.0, least_posts])
    {
        assert!(figures.success >= least, "{}", figures.success);
        assert!(figures.requests_per_call <= 1.01 && figures.p99 <= ms(25));
        // Not only a probe: a fair share of one second's calls.
        let second = load.measured().end + 5_000..load.measured().end + 6_000;
        assert!(
            figures
                .requests_to_faulty
                .iter()
                .filter(|at| second.contains(at))
                .count()
                > 250
        );
    }
}

#[test]
fn a_replica_that_refuses_fails_no_call() {
    assert_unnoticed(Fault::Refuses, 1.0);
}

#[test]
fn a_replica_that_answers_503_is_ejected() {
    assert_unnoticed(Fault::Unavailable, 0.999);
}

#[test]
fn a_replica_that_hangs_is_ejected() {
    assert_unnoticed(Fault::Hangs, 0.995);
}

#[test]
fn a_replica_that_fails_a_third_is_ejected() {
    let [gets, posts] = gets_and_posts(Client::Endpoints, Load::Replica(Fault::FailsAThird));
    assert!(gets.success == 1.0 && posts.success >= 0.98);
}

#[test]
fn a_replica_that_asks_for_a_minute_gets_it() {
    let load = Load::Replica(Fault::AsksToWait);
    let figures = simulate(Client::Endpoints, load);
    let mut asked = figures.requests_to_faulty.into_iter();
    // Its first answer takes 10 ms.
    let heard = asked.find(|at| load.measured().contains(at)).unwrap() + 10;
    let next = asked.find(|at| *at > heard).unwrap();
    assert!(figures.success == 1.0 && next >= heard + 60_000);
}

#[test]
fn the_breaker_carries_posts_through_a_blip() {
    let [gets, posts] = gets_and_posts(Client::Breaker, Load::Outage(1));
    assert!(gets.success == 1.0 && posts.success >= 0.9);
    assert!(gets.requests_per_call <= 1.1 && posts.requests_per_call <= 1.1);
}

#[test]
fn the_breaker_spares_an_origin_that_is_down_and_notices_its_return() {
    let load = Load::Outage(60);
    for figures in gets_and_posts(Client::Breaker, load) {
        assert!(figures.requests_per_call <= 0.02);
        assert!(
            figures
                .failures
                .iter()
                .all(|at| *at < load.measured().end + 1_000)
        );
    }
}

#[test]
fn the_breaker_leaves_a_partial_failure_alone() {
    for load in [Load::Flaky, Load::HalfFail] {
        let [with, without] = [Client::Breaker, Client::Ours]
            .map(|client| gets_and_posts(client, load).map(|figures| figures.success));
        assert_eq!(with, without);
    }
}

#[test]
fn the_breaker_lets_a_stalled_queue_drain() {
    for figures in gets_and_posts(Client::Breaker, Load::StalledQueue) {
        assert!(figures.success >= 0.95);
    }
}

#[test]
fn hedging_at_a_percentile_suits_any_usual_latency() {
    for usual in [10, 200] {
        let figures = simulate(Client::Percentile, Load::SlowTailAround(usual));
        assert!(figures.p99 <= ms(4 * usual) && figures.requests_per_call <= 1.07);
    }
}

#[test]
fn marked_proxies_do_not_multiply_their_attempts() {
    assert_eq!([false, true].map(requests_through_three_proxies), [64, 4]);
}

/// Other rates and another seed than those of the benchmark.
const GRID: Grid = Grid {
    rates: &[0.1, 0.7, 5.0, 40.0, 300.0],
    seed: 7,
};

fn assert_holds(row: Vec<Worst>) {
    for figure in row {
        assert!(figure.holds(), "{figure}");
    }
}

#[test]
fn a_restart_is_invisible_at_any_rate() {
    assert_holds(GRID.restart());
}

#[test]
fn the_backlog_does_not_overload_the_server() {
    assert_holds(GRID.backlog());
    // At this rate, a queue at the server makes each endpoint seem slow in turn.
    assert_holds(
        Grid {
            rates: &[20.0],
            seed: 1,
        }
        .backlog(),
    );
}

#[test]
fn a_bad_route_costs_the_others_nothing() {
    assert_holds(GRID.bad_route());
}

#[test]
fn a_short_deadline_costs_other_callers_nothing() {
    assert_holds(GRID.short_deadline());
}

#[test]
fn a_bad_endpoint_costs_few_posts() {
    assert_holds(GRID.bad_endpoint());
}

#[test]
fn a_slow_endpoint_is_avoided_until_it_recovers() {
    assert_holds(GRID.slow_endpoint());
}

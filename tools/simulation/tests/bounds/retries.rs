//! Retries, the budget and hedging.

use simulation::model::{Client, Load, simulate};

use crate::ms;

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

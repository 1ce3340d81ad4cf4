//! A server that answers 503 when it is full, and 503s that have other causes.

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tower_safe_retry::{Breaker, Deadline, Outcome, Report};

use super::*;
use crate::support::RequestExt;
use crate::support::fleet::set;

/// The good calls of a batch of 2,000 that fail. Those that are `bad` always get a 503.
async fn lost_of_batch(
    is_bad: fn(u64) -> bool,
    step: impl Fn(&Call, u64) -> Step + Send + Sync + 'static,
) -> usize {
    let (client, _) = client(paced(), beside_bad(is_bad, step));
    lost(is_bad, &load(&client, 0, 2_000, order).await)
}

fn beside_bad(
    is_bad: fn(u64) -> bool,
    step: impl Fn(&Call, u64) -> Step,
) -> impl Fn(&Call, u64) -> Step {
    move |request, now| match is_bad(number_of(request)) {
        true => Step::status(503).after(ms(5)),
        false => step(request, now),
    }
}

fn lost<B>(is_bad: fn(u64) -> bool, answers: &[Answer<B>]) -> usize {
    failed(answers).iter().filter(|it| !is_bad(**it)).count()
}

#[tokio::test(start_paused = true)]
async fn a_batch_gets_through_a_server_that_sheds_beyond_its_places_and_answers_unevenly() {
    for (places, quickest) in [(8, 3), (40, 3), (40, 50)] {
        let server = with_places(places, 503, move |number| quickest * (1 + number * 7 % 10));
        let (client, _) = client(paced(), server);
        let lost = failed(&load(&client, 0, 2_000, order).await).len();
        assert!(lost <= 10, "{places} {quickest}: {lost}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_gets_through_a_server_whose_places_its_slow_calls_fill() {
    for (places, quick) in [(20, 15), (40, 100)] {
        let latency = move |number| if number % 10 == 3 { 4_000 } else { quick };
        let (client, _) = client(paced(), with_places(places, 503, latency));
        let lost = failed(&load(&client, 0, 2_000, order).await).len();
        assert!(lost <= 10, "{places}: {lost}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_gets_through_a_slow_server_that_sheds_beyond_its_places() {
    for (places, latency) in [(20, 2_000), (100, 8_000)] {
        let (client, _) = client(paced(), with_places(places, 503, move |_| latency));
        let lost = failed(&load(&client, 0, 2_000, order).await).len();
        assert!(lost <= 10, "{places}: {lost}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_gets_through_a_server_that_loses_some_of_its_places() {
    for (places, left, latency) in [(15, 10, 200), (60, 40, 200), (60, 15, 20), (60, 40, 3_000)] {
        // A third of the batch is done by then.
        let from = 700 * latency / places;
        let places = move |now| if now < from { places } else { left };
        let server = with_changing_places(places, 503, move |number| latency + number % 7);
        let lost = lost_of_batch(|_| false, server).await;
        assert!(lost <= 10, "{left} {latency}: {lost}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_few_bad_calls_do_not_let_a_batch_flood_a_full_server() {
    let bad: [fn(u64) -> bool; 2] = [|it| it % 100 == 37, |it| (900..930).contains(&it)];
    for (kind, is_bad) in bad.into_iter().enumerate() {
        for (places, latency) in [(8, 50), (15, 200), (40, 20)] {
            let server = with_places(places, 503, move |number| latency + number % 7);
            let lost = lost_of_batch(is_bad, server).await;
            assert!(lost <= 40, "{kind} {places}: {lost}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_full_server_is_noticed_before_its_first_answer() {
    let (client, _) = client(paced(), with_places(20, 503, |_| 10_000));
    assert_eq!(failed(&load(&client, 10, 1_000, order).await), [0; 0]);
}

#[tokio::test(start_paused = true)]
async fn bad_calls_set_no_limit_that_costs_slow_calls_their_deadline() {
    let bad: [fn(u64) -> bool; 2] = [|it| it % 10 == 3, |it| (300..500).contains(&it)];
    for (kind, is_bad) in bad.into_iter().enumerate() {
        for gap in [2, 10] {
            let server = beside_bad(is_bad, |_, _| Step::ok().after(ms(5_000)));
            let hurried =
                |number| order(number).extension(Deadline::after(ms(gap * number + 8_000)));
            let answers = load(&client(paced(), server).0, gap, 1_500, hurried).await;
            assert_eq!(lost(is_bad, &answers), 0, "{kind} {gap}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn bad_calls_do_not_make_attempts_that_hang_take_all_places() {
    let step = |_: &Call, now| if now < 3_000 { Step::hang() } else { served() };
    let (client, log) = client(paced(), beside_bad(|it| it > 300 && it * 7 % 19 < 7, step));
    load(&client, 10, 900, order).await;
    let log = log.lock().unwrap();
    let (first_sent, _) = log.iter().find(|it| it.1.ends_with("/800")).unwrap();
    assert!(*first_sent < 9_000, "{first_sent}");
}

#[tokio::test(start_paused = true)]
async fn chance_503s_do_not_make_slow_calls_take_all_places() {
    // The first 20 calls are slow, and the others go so far apart that each runs alone beside those.
    let dice = Mutex::new(SmallRng::seed_from_u64(1));
    let step = move |request: &Call, now| match number_of(request) {
        0..20 => Step::ok().after(ms(300_000)),
        _ if now > 5_000 && dice.lock().unwrap().random_bool(0.2) => Step::status(503).after(ms(5)),
        _ => served(),
    };
    let policy = Policy::new().pacing(Pacing::new().at_most(1, ms(100)));
    let (client, log) = client(policy.attempt_timeout(ms(400_000)), step);
    load(&client, 0, 800, order).await;
    assert!(last_request(&log) < 120_000, "{}", last_request(&log));
}

#[tokio::test(start_paused = true)]
async fn a_short_outage_does_not_cost_a_batch_its_queue() {
    for from in [0, 9_000] {
        let server = with_places(20, 503, |number| 200 + number % 7);
        let step = move |request: &Call, now| match (from..from + 400).contains(&now) {
            true => Step::status(503).after(ms(20)),
            false => server(request, now),
        };
        let lost = lost_of_batch(|_| false, step).await;
        assert!(lost <= 100, "{from}: {lost}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_full_server_opens_no_circuit_but_one_that_is_down_does() {
    for (places, is_down) in [(20, false), (0, true)] {
        let server = with_places(places, 503, |_| 8_000);
        let (client, _) = client(paced().breaker(Breaker::new()), server);
        let answers = load(&client, 0, 500, order).await;
        let is_rejected = |it: &&Answer<_>| {
            Report::of(*it).is_some_and(|it| it.outcome() == Outcome::CircuitOpen)
        };
        let rejected = answers.iter().filter(is_rejected).count();
        assert!(
            if is_down {
                rejected > 200
            } else {
                failed(&answers).is_empty()
            },
            "{places}: {rejected}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn replicas_that_only_shed_set_no_limit_for_the_one_that_works() {
    for seed in 0..8 {
        let (server, log) = server(|request, _| match request.uri().host() {
            Some("a") => Step::ok().after(ms(100_000)),
            _ => Step::status(503).after(ms(5)),
        });
        let policy = paced().attempt_timeout(ms(200_000)).endpoints(set("abc"));
        load(
            &SafeRetry::new(server, policy.seed(seed)),
            300,
            150,
            anywhere,
        )
        .await;
        assert!(
            last_request(&log) < 50_000,
            "{seed}: {}",
            last_request(&log)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_that_an_outage_has_held_for_too_long_is_paced_and_not_sent_at_once() {
    for latency in [500, 8_000] {
        for policy in [
            paced().breaker(Breaker::new()),
            paced().wait_for_ready(ms(9_000)),
        ] {
            let server = with_places(20, 503, move |number| latency + number % 7);
            let step = move |request: &Call, now| match now {
                0..150 => Step::status(503).after(ms(5)),
                _ => server(request, now),
            };
            let lost = failed(&load(&client(policy, step).0, 0, 1_000, order).await).len();
            assert!(lost <= 40, "{latency}: {lost}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn bad_calls_in_the_first_wave_set_no_limit_for_the_rest_of_a_batch() {
    let is_bad = |number| number % 20 == 3;
    for (latency, deadline) in [(150, 300), (5_000, 8_000)] {
        let server = beside_bad(is_bad, move |_, _| Step::ok().after(ms(latency)));
        let hurried = |number| order(number).extension(Deadline::after(ms(deadline)));
        let answers = load(&client(paced(), server).0, 0, 1_500, hurried).await;
        assert_eq!(lost(is_bad, &answers), 0, "{latency}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_limit_from_a_hang_grows_again_when_the_503s_after_it_have_ended() {
    let step = |request: &Call, now| match now {
        10_000..13_000 => Step::hang(),
        13_000..25_000 if number_of(request) * 7 % 10 < 5 => Step::status(503).after(ms(3)),
        _ => Step::ok().after(ms(4_000)),
    };
    let (client, _) = client(paced().total_timeout(ms(7_000)), step);
    let lost = failed(&load(&client, 20, 3_000, order).await);
    assert!(lost.last() < Some(&2_500), "{:?}", lost.last());
}

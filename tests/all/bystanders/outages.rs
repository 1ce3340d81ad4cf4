//! The breaker, `wait_for_ready` and health checks lose no call that would succeed without them.

use std::future::ready;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::time::sleep;
use tower::ServiceExt;
use tower_safe_retry::test_util::Step;
use tower_safe_retry::{
    Backoff, Breaker, Deadline, Endpoints, NotSent, Outcome, Pacing, Policy, Report,
};

use super::{Call, client, failed, last_request, load, number_of, order, served};
use crate::support::{Answer, RequestExt, end, ms, request};

fn waiting(millis: u64) -> Policy {
    Policy::new().retry_unsent(true).wait_for_ready(ms(millis))
}

/// So many endpoints restart for so many milliseconds, and no call notices.
async fn restart(count: u32, length: u64) {
    for (method, fault) in [("POST", Step::refused()), ("GET", Step::status(503))] {
        let origins = (0..count).map(|it| format!("http://10.0.{}.{}", it / 256, it % 256));
        let policy = waiting(30_000).endpoints(Endpoints::new(origins).unwrap());
        let step = move |_: &Call, now| {
            if (1_000..1_000 + length).contains(&now) {
                fault.clone().after(ms(1))
            } else {
                served()
            }
        };
        let (client, log) = client(policy, step);
        let answers = load(&client, 50, 40 + length / 50, |_| {
            request(method, "/orders", "")
        })
        .await;
        assert_eq!(failed(&answers), [0; 0], "{method}");
        assert!(
            last_request(&log) < length + 7_000,
            "{method}: {}",
            last_request(&log)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_restart_of_one_or_a_hundred_endpoints_is_invisible() {
    restart(1, 10_000).await;
    restart(100, 10_000).await;
}

#[tokio::test(start_paused = true)]
#[ignore = "takes over five seconds"]
async fn a_restart_of_the_most_endpoints_is_invisible() {
    restart(4_096, 2_000).await;
}

#[tokio::test(start_paused = true)]
async fn connects_that_are_refused_at_random_lose_no_call() {
    let dice = Mutex::new(SmallRng::seed_from_u64(1));
    let step = move |_: &Call, _| {
        if dice.lock().unwrap().random_bool(0.25) {
            Step::refused()
        } else {
            served()
        }
    };
    assert_eq!(
        failed(&load(&client(waiting(30_000), step).0, 10, 1_500, order).await),
        [0; 0]
    );
}

#[tokio::test(start_paused = true)]
async fn a_call_still_has_its_ordinary_attempts_when_its_wait_runs_out() {
    for fault in [Step::refused(), Step::status(503)] {
        let policy = waiting(1_000).backoff(Backoff::constant(ms(600)));
        let (client, _) = client(
            policy,
            move |_, now| if now < 1_500 { fault.clone() } else { served() },
        );
        assert_eq!(failed(&load(&client, 1, 50, order).await), [0; 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_run_of_broken_objects_does_not_cost_the_sound_ones() {
    let step = |length: u64| {
        move |request: &Call, _| {
            if (30..30 + length).contains(&number_of(request)) {
                Step::status(503)
            } else {
                served()
            }
        }
    };
    let policy = || Policy::new().breaker(Breaker::new());
    for (gap, length) in [(16, 32), (16, 100), (100, 10), (1_000, 10)] {
        let answers = load(&client(policy(), step(length)).0, gap, 400, order).await;
        let lost = failed(&answers)
            .into_iter()
            .skip(length as usize)
            .map(|it| (it, end(&answers[it as usize])));
        assert_eq!(Vec::from_iter(lost), [], "{gap}, {length}");
    }
    let (client, mut answers) = (client(policy(), step(15)).0, Vec::new());
    for number in 0..100 {
        answers.push(client.clone().oneshot(order(number)).await);
    }
    assert_eq!(failed(&answers), Vec::from_iter(30..45));
}

#[tokio::test(start_paused = true)]
async fn broken_objects_at_the_front_of_a_backlog_do_not_cost_the_calls_behind_them() {
    for (broken, gap) in [(300, 1), (200, 2), (500, 1)] {
        let step = move |request: &Call, _| match number_of(request) {
            number if (30..30 + broken).contains(&number) => Step::status(503).after(ms(4)),
            _ => served(),
        };
        let policy = Policy::new().breaker(Breaker::new());
        let answers = load(&client(policy, step).0, gap, 1_000, order).await;
        assert_eq!(failed(&answers).len() as u64, broken, "{gap}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_health_check_runs_while_a_call_needs_it_and_then_stops() {
    let checks = Arc::new(AtomicU32::new(0));
    let (count, start) = (checks.clone(), tokio::time::Instant::now());
    let check = move |_| {
        count.fetch_add(1, SeqCst);
        ready(start.elapsed().as_secs() / 100 % 100 == 1)
    };
    let step = |_: &Call, now| {
        if now / 100_000 % 100 == 1 {
            served()
        } else {
            Step::refused()
        }
    };
    let (client, _) = client(waiting(120_000).health_check(check), step);
    assert_eq!(
        client.clone().oneshot(order(0)).await.unwrap().status(),
        200
    );

    sleep(ms(100_000)).await;
    client.clone().oneshot(order(1)).await.unwrap_err();
    sleep(ms(70_000)).await;
    let before = checks.load(SeqCst);
    sleep(ms(9_830_000) - start.elapsed() + ms(300_000)).await;
    assert_eq!(checks.load(SeqCst), before);
    assert_eq!(client.oneshot(order(2)).await.unwrap().status(), 200);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_waits_does_not_spin_on_attempts_that_never_leave() {
    let policy = waiting(1_000).backoff(Backoff::constant(ms(0)));
    let (client, log) = client(policy, |_, _| Step::error(|| NotSent::new("no signature")));
    client.oneshot(order(0)).await.unwrap_err();
    assert!(log.lock().unwrap().len() < 30);
}

#[tokio::test(start_paused = true)]
async fn quick_failures_among_slow_calls_are_no_outage() {
    let is_bad = |number| number % 10 == 0;
    for policy in [Policy::new().breaker(Breaker::new()), waiting(5_000)] {
        let step = move |request: &Call, _| {
            if is_bad(number_of(request)) {
                Step::status(503)
            } else {
                Step::ok().after(ms(10_000))
            }
        };
        let answers = load(&client(policy, step).0, 2, 500, |it| order(it + 1)).await;
        assert!(failed(&answers).into_iter().all(|it| is_bad(it + 1)));
        assert!(
            answers
                .iter()
                .filter_map(Report::of)
                .all(|it| it.outcome() != Outcome::Success || it.queued().is_zero())
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_answer_to_a_probe_does_not_keep_the_circuit_open() {
    let step = |_: &Call, now| match now {
        0..500 => Step::status(503),
        _ => Step::ok().after(ms(40_000)),
    };
    let policy = Policy::new()
        .attempt_timeout(ms(60_000))
        .breaker(Breaker::new());
    let answers = load(&client(policy, step).0, 20, 400, order).await;
    assert!(failed(&answers).into_iter().all(|it| it < 25));
}

#[tokio::test(start_paused = true)]
async fn calls_that_are_always_refused_do_not_stall_the_backlog() {
    let step = |request: &Call, now| match number_of(request) % 3 {
        _ if now < 1_500 => Step::refused(),
        0 => Step::status(429),
        _ => Step::ok().after(ms(80)),
    };
    let answers = load(&client(waiting(30_000), step).0, 1, 150, order).await;
    assert_eq!(failed(&answers), Vec::from_iter((0..150).step_by(3)));
}

#[tokio::test(start_paused = true)]
async fn timeouts_from_before_an_answer_are_no_outage() {
    let step = |_: &Call, now| match now {
        0..300 => Step::hang(),
        _ => Step::ok().after(ms(10)),
    };
    let policy = Policy::new()
        .attempt_timeout(ms(2_000))
        .backoff(Backoff::constant(ms(500)));
    let (client, _) = client(policy.breaker(Breaker::new().hold_for(ms(0))), step);
    assert_eq!(failed(&load(&client, 10, 100, order).await), [0; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_server_that_sheds_most_of_its_load_is_not_down() {
    let dice = Mutex::new(SmallRng::seed_from_u64(1));
    let step = move |_: &Call, now| match now > 500 && dice.lock().unwrap().random_bool(0.8) {
        true => Step::status(503).after(ms(10)),
        false => served(),
    };
    let policy = Policy::new().max_attempts(1);
    let (client, log) = client(policy.breaker(Breaker::new().hold_for(ms(0))), step);
    load(&client, 1, 5_000, order).await;
    let sent = log.lock().unwrap().len();
    assert!(sent > 4_500, "{sent}");
}

#[tokio::test(start_paused = true)]
async fn time_in_the_queue_of_pacing_does_not_use_up_the_breakers_hold() {
    // The first wave meets one restart, and the second meets another.
    let step = |_: &Call, now| match now {
        0..200 | 9_900..10_500 => Step::refused(),
        _ => served(),
    };
    let pacing = Pacing::new().at_most(50, ms(10_000));
    let policy = Policy::new().breaker(Breaker::new()).pacing(pacing);
    let answers = load(&client(policy, step).0, 1, 100, order).await;
    assert_eq!(failed(&answers), [0; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_batch_is_not_throttled_by_connects_that_are_refused_at_random() {
    let dice = Mutex::new(SmallRng::seed_from_u64(1));
    let step = move |_: &Call, _| match dice.lock().unwrap().random_bool(0.6) {
        true => Step::refused().after(ms(1)),
        false => Step::ok().after(ms(30)),
    };
    // Four attempts alone would lose 130.
    let lost = failed(&load(&client(waiting(10_000), step).0, 0, 1_000, order).await).len();
    assert!(lost < 30, "{lost}");
}

#[tokio::test(start_paused = true)]
async fn a_call_leaves_the_backlog_in_time_for_its_answer() {
    let step = |_: &Call, now| match now {
        1_000..1_800 => Step::status(503),
        _ => Step::ok().after(ms(400)),
    };
    let hurried = |number| order(number).extension(Deadline::after(ms(20 * number + 2_500)));
    let answers = load(&client(waiting(10_000), step).0, 20, 100, hurried).await;
    assert_eq!(failed(&answers), [0; 0]);
}

#[tokio::test(start_paused = true)]
async fn so_does_one_whose_answer_takes_longer_than_usual() {
    let step = |request: &Call, now| match now {
        0..100 => Step::refused(),
        _ => Step::ok().after(ms(500 + 100 * (number_of(request) * 7 % 11))),
    };
    let hurried = |number| order(number).extension(Deadline::after(ms(6_000)));
    let answers = load(&client(waiting(10_000), step).0, 0, 300, hurried).await;
    assert_eq!(failed(&answers), [0; 0]);
}

/// Ten calls a second with this deadline, to a server that hangs for so long after it has broken a connection.
async fn after_a_hang(method: &str, hang: u64, deadline: u64) -> Vec<Answer> {
    let (client, _) = client(waiting(30_000), move |_, now| match now {
        0..1_000 => served(),
        1_000 => Step::applied_then_lost(),
        _ if now < 1_000 + hang => Step::ok().after(ms(60_000)),
        _ => served(),
    });
    let call = |number| {
        let deadline = Deadline::after(ms(100 * number + deadline));
        request(method, "http://api.test/orders", "").extension(deadline)
    };
    load(&client, 100, 60, call).await
}

#[tokio::test(start_paused = true)]
async fn a_call_that_cannot_wait_for_a_hanging_probe_is_sent_before_its_deadline() {
    for method in ["GET", "POST"] {
        let lost = failed(&after_a_hang(method, 150, 400).await);
        assert!(lost.iter().all(|it| *it < 12), "{method}: {lost:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_held_write_stays_unsent_once_probes_have_confirmed_the_outage() {
    let answers = after_a_hang("POST", 60_000, 400).await;
    let is_unsent = |it: &&Answer| end(it) == (Outcome::CircuitOpen, 0);
    // All but a probe in each 400 ms.
    assert!(answers[30..].iter().filter(is_unsent).count() >= 20);
}

#[tokio::test(start_paused = true)]
async fn a_probe_with_too_little_time_for_its_answer_is_followed_by_the_newest_call() {
    let policy = Policy::new()
        .breaker(Breaker::new())
        .wait_for_ready(ms(30_000));
    let (client, _) = client(policy, |_, now| match now {
        0..1_600 => Step::hang(),
        _ => Step::ok().after(ms(150)),
    });
    let call = |number| order(number).extension(Deadline::after(ms(10 * number + 1_000)));
    let lost = failed(&load(&client, 10, 400, call).await);
    // The probe that leaves at about 1 s hangs, so the next comes a second later.
    assert!(lost.iter().all(|number| *number < 160), "{lost:?}");
}

#[tokio::test(start_paused = true)]
async fn an_outage_that_no_probe_has_tested_does_not_reject_the_retries_of_slow_attempts() {
    let policy = Policy::new()
        .breaker(Breaker::new())
        .attempt_timeout(ms(10_000));
    let (client, _) = client(policy, |_, now| match now {
        0..9_000 => Step::hang(),
        _ => served(),
    });
    // The deadlines of the first calls open the circuit, and no call is left to probe it.
    let call = |number| match number {
        0..30 => order(number).extension(Deadline::after(ms(2_000))),
        _ => order(number),
    };
    let lost = failed(&load(&client, 0, 50, call).await);
    assert_eq!(lost, Vec::from_iter(0..30));
}

#[tokio::test(start_paused = true)]
async fn a_circuit_closes_although_the_calls_that_have_waited_longest_have_no_time_for_an_answer() {
    let step = |_: &Call, now| match now {
        0..5_000 => Step::refused(),
        _ => Step::ok().after(ms(400)),
    };
    let policy = Policy::new()
        .breaker(Breaker::new())
        .wait_for_ready(ms(20_000));
    let (client, _) = client(policy.total_timeout(ms(1_500)), step);
    let lost = failed(&load(&client, 100, 150, order).await);
    assert!(lost.last() < Some(&65), "{lost:?}");
}

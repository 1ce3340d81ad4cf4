//! Pacing holds only the calls that a limit applies to.

use std::future::poll_fn;
use std::mem;
use std::pin::pin;
use std::sync::Mutex;

use futures_util::future::join_all;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::time::sleep;
use tower::ServiceExt;
use tower_safe_retry::test_util::Step;
use tower_safe_retry::{Backoff, Deadline, Jitter, Outcome, Overrides, Pacing, Policy, Priority};

use super::{
    Call, client, failed, get_of, last_request, load, number_of, order, paced, served, with_places,
};
use crate::support::{RequestExt, busy, end, ms};

fn within(millis: u64, request: Call) -> Call {
    request.extension(Overrides::new().total_timeout(ms(millis)))
}

fn counted(limit: u32, remaining: u32, reset: u32) -> Step {
    let counts = [("limit", limit), ("remaining", remaining), ("reset", reset)];
    let add =
        |step: Step, (name, count): (_, u32)| step.header(format!("x-ratelimit-{name}"), count);
    counts.into_iter().fold(served(), add)
}

#[tokio::test(start_paused = true)]
async fn calls_that_are_always_refused_cost_no_other_and_end_soon() {
    for (gap, one_in) in [(0, 20), (10, 20), (10, 3), (500, 10)] {
        let is_bad = move |number| number % one_in == 1;
        let step = move |request: &Call, _| {
            if is_bad(number_of(request)) {
                Step::status(429)
            } else {
                served()
            }
        };
        let answers = load(&client(paced(), step).0, gap, 600, |it| {
            within(30_000, order(it))
        })
        .await;
        assert!(failed(&answers).into_iter().all(is_bad), "{gap}, {one_in}");
        if gap == 10 {
            assert_eq!(end(&answers[1]), (Outcome::RetryExhausted, 4));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_route_that_is_always_refused_holds_no_other() {
    for (gap, tenths, refusal) in [
        (0, 5, Step::status(429)),
        (10, 9, Step::status(429)),
        (10, 5, busy("3000")),
        (10, 2, busy("1")),
    ] {
        let is_bad = move |number| number % 10 < tenths;
        let step = move |request: &Call, _| {
            if is_bad(number_of(request)) {
                refusal.clone()
            } else {
                served()
            }
        };
        let call = |it| {
            within(
                10_000,
                if is_bad(it) {
                    get_of(&format!("/search/{it}"))
                } else {
                    order(it)
                },
            )
        };
        let answers = load(&client(paced(), step).0, gap, 600, call).await;
        assert!(failed(&answers).into_iter().all(is_bad), "{gap}, {tenths}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_run_of_refused_objects_does_not_keep_the_gate_closed() {
    let step = |request: &Call, _| {
        if number_of(request) < 400 {
            busy("3000")
        } else {
            served()
        }
    };
    let answers = load(&client(paced(), step).0, 0, 401, order).await;
    assert_eq!(end(&answers[400]).0, Outcome::Success);
}

#[tokio::test(start_paused = true)]
async fn three_new_calls_test_a_servers_wait_unless_it_is_global() {
    let global = busy("600").header("x-ratelimit-global", "true");
    for (refusal, pauses, tests) in [
        (busy("600"), false, &[1_000, 3_000, 7_000][..]),
        (busy("600"), true, &[]),
        (global, false, &[]),
    ] {
        let (client, log) = client(paced().shared_pause(pauses), move |_, now| {
            if now < 600_000 {
                refusal.clone()
            } else {
                served()
            }
        });
        let later = async {
            sleep(ms(10)).await;
            load(&client, 0, 20, order).await
        };
        let (first, later) = tokio::join!(load(&client, 0, 8, order), later);
        assert_eq!((failed(&first), failed(&later)), (vec![], vec![]));
        let times: Vec<_> = log
            .lock()
            .unwrap()
            .iter()
            .map(|it| it.0)
            .filter(|at| (1..600_000).contains(at))
            .collect();
        assert_eq!(times, tests);
    }
}

#[tokio::test(start_paused = true)]
async fn a_spent_quota_that_is_not_enforced_is_not_believed() {
    let only_remainder = served().header("x-ratelimit-remaining", "0");
    for (step, most) in [(counted(0, 0, 0), 1_000), (only_remainder, 3_100)] {
        let (client, log) = client(paced(), move |_, _| step.clone());
        assert_eq!(failed(&load(&client, 1, 1_000, order).await), [0; 0]);
        assert!(last_request(&log) <= most, "{}", last_request(&log));
    }
}

#[tokio::test(start_paused = true)]
async fn each_of_discords_channels_has_its_own_quota() {
    let (client, log) = client(paced(), |_, _| {
        counted(1, 0, 5).header("x-ratelimit-bucket", "abcd")
    });
    for channel in [1_001, 1_002, 1_003, 1_001] {
        let request = get_of(&format!("/api/v10/channels/{channel}/messages"));
        client.clone().oneshot(request).await.unwrap();
    }
    let times: Vec<_> = log.lock().unwrap().iter().map(|it| it.0).collect();
    assert_eq!(times, [0, 10, 20, 5_010]);
}

#[tokio::test(start_paused = true)]
async fn slow_calls_do_not_wait_for_the_first_answer() {
    let (client, _) = client(paced().attempt_timeout(None), |_, _| {
        Step::ok().after(ms(12_000))
    });
    assert_eq!(
        failed(&load(&client, 0, 1_000, |it| within(20_000, order(it))).await),
        [0; 0]
    );
}

#[tokio::test(start_paused = true)]
async fn refusals_at_random_do_not_slow_calls_down_for_good() {
    for seed in 0..12 {
        let dice = Mutex::new(SmallRng::seed_from_u64(seed));
        let step = move |_: &Call, _| {
            if dice.lock().unwrap().random() {
                Step::status(429)
            } else {
                served()
            }
        };
        let (client, log) = client(paced(), step);
        let lost = failed(&load(&client, 20, 300, order).await).len();
        assert!(
            lost <= 10 && last_request(&log) < 120_000,
            "{seed}: {lost}, {}",
            last_request(&log)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn calls_with_a_deadline_do_not_wake_the_batch_beside_them() {
    let (client, _) = client(paced(), |_, _| counted(1, 0, 1));
    let call = async |number: u64| {
        let mut request = order(number);
        if number % 2 == 1 {
            sleep(ms(500 * number)).await;
            request = request.extension(Deadline::after(ms(2_500)));
        }
        let (mut sending, mut polls) = (pin!(client.clone().oneshot(request)), 0);
        let counted = |cx: &mut std::task::Context<'_>| {
            polls += 1;
            sending.as_mut().poll(cx)
        };
        let _ = poll_fn(counted).await;
        polls
    };
    client.clone().oneshot(order(0)).await.unwrap();
    let most = join_all((0..200).map(call)).await.into_iter().max();
    assert!(most < Some(10), "{most:?}");
}

#[tokio::test(start_paused = true)]
async fn a_small_batch_whose_calls_have_all_been_refused_still_learns_the_rate() {
    let next = Mutex::new(0);
    let step = move |_: &Call, now: u64| {
        let next = &mut *next.lock().unwrap();
        if now < *next {
            return busy("1");
        }
        *next = (*next).max(now.saturating_sub(5_000)) + 500;
        served()
    };
    let (client, log) = client(paced(), step);
    assert_eq!(failed(&load(&client, 0, 200, order).await), [0; 0]);
    assert!(
        log.lock().unwrap().len() < 500,
        "{}",
        log.lock().unwrap().len()
    );
}

#[tokio::test(start_paused = true)]
async fn a_quota_that_was_spent_for_long_is_used_again_soon() {
    let (client, log) = client(paced(), |_, now| {
        if (1..2_000_000).contains(&now) {
            Step::status(429)
        } else {
            served()
        }
    });
    let answers = load(&client, 1, 300, order).await;
    assert!(
        failed(&answers).is_empty() && last_request(&log) < 2_040_000,
        "{}",
        last_request(&log)
    );
}

#[tokio::test(start_paused = true)]
async fn attempts_that_hang_do_not_hide_that_the_server_is_back() {
    let (client, log) = client(paced().hedge_after(None), |_, now| {
        if now < 100_000 {
            Step::hang()
        } else {
            served()
        }
    });
    load(&client, 200, 600, order).await;
    let log = log.lock().unwrap();
    assert!(
        log.iter()
            .filter(|it| (100_000..105_000).contains(&it.0))
            .count()
            > 25
    );
}

#[tokio::test(start_paused = true)]
async fn a_run_of_bad_calls_at_the_front_holds_none_behind_it() {
    for refusal in [Step::status(429), busy("3000")] {
        let step = move |request: &Call, _| match number_of(request) {
            100..350 => refusal.clone(),
            _ => served(),
        };
        let answers = load(&client(paced(), step).0, 5, 600, |it| {
            within(15_000, order(it))
        })
        .await;
        assert_eq!(failed(&answers), Vec::from_iter(100..350));
    }
}

#[tokio::test(start_paused = true)]
async fn a_quota_that_was_spent_for_minutes_is_used_at_once_when_it_is_back() {
    let step = |_: &Call, now| match now {
        100..120_000 => Step::status(429),
        _ => served(),
    };
    let (client, log) = client(paced(), step);
    assert_eq!(failed(&load(&client, 200, 700, order).await), [0; 0]);
    assert!(last_request(&log) < 141_000, "{}", last_request(&log));
}

#[tokio::test(start_paused = true)]
async fn a_slow_answer_to_a_probe_does_not_keep_the_gate_closed() {
    let step = |_: &Call, now| match now {
        0..200 => Step::status(429),
        _ => Step::ok().after(ms(40_000)),
    };
    let (client, log) = client(paced().attempt_timeout(ms(60_000)), step);
    assert_eq!(failed(&load(&client, 10, 200, order).await), [0; 0]);
    assert!(last_request(&log) < 12_000, "{}", last_request(&log));
}

#[tokio::test(start_paused = true)]
async fn attempts_that_hang_take_up_no_room_in_a_stated_quota() {
    let step = |request: &Call, _| match number_of(request) % 10 {
        9 => Step::hang(),
        _ => counted(40, 39, 1).after(ms(20)),
    };
    let answers = load(&client(paced(), step).0, 30, 300, |it| {
        within(5_000, order(it))
    })
    .await;
    assert!(failed(&answers).into_iter().all(|it| it % 10 == 9));
}

#[tokio::test(start_paused = true)]
async fn a_probe_that_fails_by_its_own_fault_leaves_the_next_to_another_call() {
    let step = |request: &Call, now| match number_of(request) {
        _ if now < 500 => Step::status(429),
        0..20 => Step::status(503),
        _ => served(),
    };
    let (client, log) = client(paced(), step);
    let first_are_high = |number| {
        let priority = if number < 20 {
            Priority::High
        } else {
            Priority::Normal
        };
        order(number).extension(Overrides::new().priority(priority))
    };
    let answers = load(&client, 1, 60, first_are_high).await;
    assert_eq!(failed(&answers), Vec::from_iter(0..20));
    assert!(last_request(&log) < 20_000, "{}", last_request(&log));
}

#[tokio::test(start_paused = true)]
async fn calls_that_are_refused_again_do_not_take_every_turn_of_a_slow_rate() {
    let step = |request: &Call, _| match number_of(request) {
        30..79 => Step::status(429),
        _ => served(),
    };
    let (client, log) = client(paced(), step);
    assert_eq!(
        failed(&load(&client, 5_500, 100, order).await),
        Vec::from_iter(30..79)
    );
    let log = log.lock().unwrap();
    let delay = |number: u64| {
        let first = log.iter().find(|it| it.1.ends_with(&format!("/{number}")));
        first.unwrap().0 - number * 5_500
    };
    let longest = (79..100).map(delay).max().unwrap();
    assert!(longest < 20_000, "{longest}");
}

#[tokio::test(start_paused = true)]
async fn urgent_calls_wait_only_a_second_behind_the_first_wave() {
    let (client, _) = client(paced(), |_, _| Step::ok().after(ms(2_500)));
    let answers = load(&client, 0, 1_400, |it| within(4_000, order(it))).await;
    assert_eq!(failed(&answers), [0; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_server_that_refuses_everything_is_asked_ever_less_often() {
    for calls in [1, 50] {
        let (client, log) = client(paced().max_attempts(1_000), |_, now| match now {
            0..120_000 => Step::status(429),
            _ => served(),
        });
        load(&client, 0, calls, order).await;
        let log = log.lock().unwrap();
        let late = log.iter().filter(|it| (60_000..120_000).contains(&it.0));
        assert!((1..15).contains(&late.count()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_is_refused_alone_backs_off_ever_longer() {
    let backoff = Backoff::exponential(ms(100), ms(10_000)).jitter(Jitter::None);
    let (client, log) = client(paced().backoff(backoff).max_attempts(4), |_, _| {
        Step::status(429)
    });
    load(&client, 0, 1, order).await;
    assert_eq!(last_request(&log), 700);
}

#[tokio::test(start_paused = true)]
async fn no_call_misses_its_deadline_behind_the_first_wave() {
    for (latency, deadline) in [
        (40, 150),
        (450, 600),
        (500, 1_000),
        (500, 20_000),
        (4_500, 6_000),
        (7_000, 8_500),
        (12_000, 20_000),
    ] {
        let (client, _) = client(paced(), move |_, _| Step::ok().after(ms(latency)));
        let answers = load(&client, 0, 2_000, |it| within(deadline, order(it))).await;
        assert_eq!(failed(&answers), [0; 0], "{latency} {deadline}");
    }
}

#[tokio::test(start_paused = true)]
async fn calls_with_little_time_may_use_all_that_a_quota_has_left() {
    let used = Mutex::new((0, 0));
    let step = move |_: &Call, now| {
        let (window, count) = &mut *used.lock().unwrap();
        *count = 1 + *count * u32::from(mem::replace(window, now / 1_000) == now / 1_000);
        counted(30, 30 - *count, 1).after(ms(300))
    };
    // 25 come in a second.
    let answers = load(&client(paced(), step).0, 40, 300, |it| {
        within(500, order(it))
    })
    .await;
    assert_eq!(failed(&answers), [0; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_queue_that_stays_long_gives_its_turns_to_calls_that_have_time_for_the_answer() {
    for (latency, deadline) in [(300, 2_000), (3_000, 10_000), (8_000, 13_000)] {
        let by_rate = Pacing::new().at_most(5, ms(1_000));
        let by_places = Pacing::new().max_in_flight(latency as usize / 200 + 1);
        for pacing in [by_rate, by_places] {
            let policy = Policy::new().pacing(pacing);
            let (client, _) = client(policy, move |_, _| Step::ok().after(ms(latency)));
            // Twice as many come as the limit allows.
            let answers = load(&client, 100, 600, |it| within(deadline, order(it))).await;
            let lost = failed(&answers).len();
            assert!(lost < 380, "{latency}: {lost}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_spent_quota_is_not_tested_for_ever_by_calls_that_have_too_little_time() {
    let step = |_: &Call, now| match now {
        0..15_000 => busy("15").header("x-ratelimit-remaining", "0"),
        _ => Step::ok().after(ms(8_000)),
    };
    let answers = load(&client(paced(), step).0, 100, 500, |it| {
        within(13_000, order(it))
    })
    .await;
    assert!(
        failed(&answers).last() < Some(&350),
        "{:?}",
        failed(&answers).last()
    );
}

#[tokio::test(start_paused = true)]
async fn nor_by_quick_calls_whose_whole_time_is_less_than_a_slow_route_takes() {
    let step = |request: &Call, now| match request.uri().path() {
        _ if (1..6_000).contains(&now) => busy("6").header("x-ratelimit-remaining", "0"),
        "/export" => Step::ok().after(ms(4_000)),
        _ => Step::ok().after(ms(500)),
    };
    let call = |number| match number {
        0 => get_of("/export"),
        _ => within(1_000, order(number)),
    };
    let lost = failed(&load(&client(paced(), step).0, 50, 400, call).await);
    assert!(lost.last() < Some(&250), "{:?}", lost.last());
}

#[tokio::test(start_paused = true)]
async fn a_read_that_hangs_gets_its_copy_although_a_batch_waits() {
    let step = |request: &Call, now| match (number_of(request), now) {
        (0, 0) => Step::hang(),
        _ => Step::ok().after(ms(700)),
    };
    let policy = Policy::new().pacing(Pacing::new().max_in_flight(3));
    assert_eq!(
        failed(&load(&client(policy, step).0, 0, 200, order).await),
        [0; 0]
    );
}

#[tokio::test(start_paused = true)]
async fn a_copy_that_never_gets_a_turn_neither_prolongs_its_call_nor_keeps_its_place() {
    for (first, expected) in [
        (Step::hang(), 45_000),
        (Step::ok().after(ms(20_000)), 20_000),
    ] {
        let policy = Policy::new().pacing(Pacing::new().max_in_flight(1));
        let (client, log) = client(
            policy,
            move |_, now| if now == 0 { first.clone() } else { served() },
        );
        let mut kept = pin!(client.clone().oneshot(order(0)));
        let (_, answer) = tokio::join!(biased; &mut kept, client.clone().oneshot(order(1)));
        assert_eq!(
            (end(&answer).0, last_request(&log)),
            (Outcome::Success, expected)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_hedge_does_not_pass_a_large_call_that_waits() {
    let policy = Policy::new().pacing(Pacing::new().cost_at_most(100, ms(10_000)));
    let (client, log) = client(policy.hedge_after(ms(100)), |_, _| {
        Step::ok().after(ms(500))
    });
    let costly =
        |number| order(number).extension(Overrides::new().cost([10, 100][number as usize]));
    load(&client, 1, 2, costly).await;
    let times: Vec<_> = log.lock().unwrap().iter().map(|it| it.0).collect();
    assert_eq!(times, [0, 10_000]);
}

#[tokio::test(start_paused = true)]
async fn a_slow_server_that_limits_the_calls_in_flight_is_kept_full_and_seldom_refuses() {
    for (places, latency) in [(3, 14_000), (10, 2_000), (60, 8_000)] {
        let (client, log) = client(paced(), with_places(places, 429, move |_| latency));
        assert_eq!(failed(&load(&client, 0, 40 * places, order).await), [0; 0]);
        assert!(last_request(&log) < 42 * latency, "{places}");
        // The first wave goes before any answer.
        let later = log.lock().unwrap().iter().filter(|it| it.0 > 0).count() as u64;
        assert!(later < 40 * places + 80, "{places}: {later}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_probe_that_meets_another_fault_does_not_delay_the_next() {
    for fault in [
        Step::refused(),
        Step::status(503),
        Step::applied_then_lost(),
    ] {
        let step = move |_: &Call, now| match now {
            0..50 => Step::status(429),
            50..150 => fault.clone(),
            _ => served(),
        };
        let (client, _) = client(paced(), step);
        let answers = load(&client, 1, 30, |number| within(900, order(number))).await;
        assert_eq!(failed(&answers), [0; 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn attempts_that_have_hung_do_not_hide_how_few_a_server_takes() {
    let (places, hang) = (with_places(4, 503, |_| 330), 2_000..22_000);
    let step = move |request: &Call, now| match hang.contains(&now) {
        true => Step::hang(),
        false => places(request, now),
    };
    let lost = failed(&load(&client(paced(), step).0, 60, 1_800, order).await);
    let late = lost.iter().filter(|it| **it > 1_300).count();
    assert!(late < 25, "{late}");
}

#[tokio::test(start_paused = true)]
async fn urgent_calls_keep_a_quick_server_with_few_places_busy() {
    let (client, _) = client(paced(), with_places(8, 429, |number| 70 + number % 15));
    // It can take 104 of the 143 that come in a second.
    let lost = failed(&load(&client, 7, 1_500, |it| within(1_000, order(it))).await).len();
    assert!(lost < 650, "{lost}");
}

#[tokio::test(start_paused = true)]
async fn calls_that_are_refused_again_and_again_wait_behind_the_others_under_a_stated_limit() {
    let is_bad = |number: u64| (100..300).contains(&number);
    let step = move |request: &Call, _| match is_bad(number_of(request)) {
        true => Step::status(429).after(ms(5)),
        false => served(),
    };
    let policy = Policy::new().pacing(Pacing::new().at_most(20, ms(1_000)));
    let (client, log) = client(policy, step);
    load(&client, 0, 800, order).await;
    let log = log.lock().unwrap();
    let number = |uri: &str| uri.rsplit('/').next().unwrap().parse().unwrap();
    let last_good = log.iter().rposition(|it| !is_bad(number(&it.1))).unwrap();
    // It takes three refusals to suspect a call.
    assert!(last_good <= 600 + 3 * 200 + 20, "{last_good}");
}

#[tokio::test(start_paused = true)]
async fn a_server_that_becomes_slow_at_any_load_is_not_limited_for_good() {
    for (gap, slow, timeout, pause) in [
        (50, 4_000, 7_000, 0),
        (50, 4_000, 7_000, 1_000),
        (10, 900, 1_500, 0),
    ] {
        let step = move |request: &Call, now: u64| match now.checked_sub(2_000) {
            Some(since) if since < pause => busy("2"),
            Some(since) if since > 1_000 || number_of(request).is_multiple_of(2) => {
                Step::ok().after(ms(slow))
            }
            _ => served(),
        };
        let (client, _) = client(paced().total_timeout(ms(timeout)), step);
        let lost = failed(&load(&client, gap, 600, order).await);
        assert!(lost.last() < Some(&300), "{gap} {pause}: {:?}", lost.last());
    }
}

//! While a whole tier is down, calls find the other one, and they find out soon when either is back.

use std::collections::HashSet;
use std::ops::Range;

use tower_safe_retry::test_util::Step;
use tower_safe_retry::{Breaker, Endpoints, Outcome, Policy};

use super::tiers::paced_tiers;
use super::{Call, anywhere, client, failed, load, number_of, order, paced, served};
use crate::support::fleet::set;
use crate::support::{end, ms, request};

/// A primary tier of so many endpoints, and the fallback `z`.
fn large_tier(size: usize) -> Endpoints {
    let primary = Endpoints::new((0..size).map(|it| format!("http://p{it}")));
    primary.unwrap().fallback(["http://z"]).unwrap()
}

/// The primary tier has this `fault` during the `outage`.
fn outage_of_tier(outage: Range<u64>, fault: Step) -> impl Fn(&Call, u64) -> Step {
    move |request, now| match request.uri().host() {
        Some(host) if host != "z" && outage.contains(&now) => fault.clone(),
        _ => served(),
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_without_a_fixed_last_attempt_tries_the_fallback_after_three_endpoints() {
    for policy in [paced(), Policy::new().wait_for_ready(ms(30_000))] {
        let step = outage_of_tier(0..u64::MAX, Step::status(503));
        let policy = policy.total_timeout(ms(5_000)).endpoints(large_tier(100));
        let (client, _) = client(policy, step);
        let answers = load(&client, 2_000, 10, anywhere).await;
        for answer in &answers {
            assert_eq!(end(answer), (Outcome::Success, 4));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_is_the_probe_of_one_ejected_endpoint_at_most_while_the_fallback_is_well() {
    let step = outage_of_tier(0..u64::MAX, Step::status(503));
    let (client, _) = client(Policy::new().endpoints(large_tier(8)), step);
    let answers = load(&client, 500, 200, anywhere).await;
    let most = answers[100..].iter().map(|it| end(it).1).max();
    assert_eq!(most, Some(2));
}

#[tokio::test(start_paused = true)]
async fn the_fallback_takes_over_from_a_large_tier_that_hangs_or_fails() {
    for (fault, gap) in [
        (Step::hang(), 125),
        (Step::hang(), 25),
        (Step::status(503), 125),
    ] {
        let step = outage_of_tier(5_000..u64::MAX, fault);
        let (client, _) = client(Policy::new().endpoints(large_tier(100)), step);
        let lost = failed(&load(&client, gap, 1_000, anywhere).await).len();
        assert!(lost <= 5, "{gap}: {lost}");
    }
}

#[tokio::test(start_paused = true)]
async fn calls_with_short_deadlines_find_the_fallback_beside_pacing_and_the_breaker() {
    let policy = paced().breaker(Breaker::new()).total_timeout(ms(3_000));
    let step = outage_of_tier(5_000..u64::MAX, Step::hang());
    let (client, _) = client(policy.endpoints(large_tier(8)), step);
    let lost = failed(&load(&client, 125, 500, anywhere).await).len();
    assert!(lost <= 60, "{lost}");
}

#[tokio::test(start_paused = true)]
async fn one_success_brings_back_a_tier_that_was_ejected_as_a_whole() {
    let step = outage_of_tier(5_000..15_000, Step::hang());
    let (client, log) = client(Policy::new().endpoints(large_tier(20)), step);
    load(&client, 50, 1_200, |_| request("POST", "/orders", "")).await;
    let log = log.lock().unwrap();
    let used = |during: Range<u64>| -> HashSet<_> {
        let requests = log.iter().filter(|it| during.contains(&it.0));
        requests.map(|it| it.1.as_str()).collect()
    };
    assert!(used(11_000..15_000).contains("http://z/orders"));
    assert!(!used(40_000..60_000).contains("http://z/orders"));
    assert!(used(40_000..60_000).len() >= 18);
}

/// The primary tier has this `fault` for good after 2 s. The fallback serves a call, unless it
/// makes an `exception` for its number and the time.
fn only_fallback(
    fault: Step,
    exception: impl Fn(u64, u64) -> Option<Step>,
) -> impl Fn(&Call, u64) -> Step {
    let usual = outage_of_tier(2_000..u64::MAX, fault);
    move |request, now| {
        let step = exception(number_of(request), now).filter(|_| request.uri().host() == Some("z"));
        step.unwrap_or_else(|| usual(request, now))
    }
}

fn numbered(number: u64) -> Call {
    request("GET", &format!("/orders/{number}"), "")
}

#[tokio::test(start_paused = true)]
async fn a_large_tier_that_is_down_keeps_no_probes_from_a_fallback_that_is_back() {
    for (breaker, fault, gap, outage, most_lost) in [
        (None, Step::hang(), 125, 20_000..23_000, 24),
        (Some(Breaker::new()), Step::refused(), 20, 8_000..11_000, 30),
    ] {
        let calls = (outage.end + 8_000) / gap;
        let step = only_fallback(fault, move |_, now| {
            outage.contains(&now).then(Step::refused)
        });
        let (client, _) = client(
            Policy::new().breaker(breaker).endpoints(large_tier(100)),
            step,
        );
        let lost = failed(&load(&client, gap, calls, numbered).await).len();
        assert!(lost <= most_lost, "{gap}: {lost}");
    }
}

#[tokio::test(start_paused = true)]
async fn one_calls_wait_at_the_fallback_leaves_no_others_to_a_tier_that_fails() {
    let wait = || Step::status(503).header("retry-after", "60");
    let step = only_fallback(Step::status(503), move |number, _| (number == 8).then(wait));
    let (client, _) = client(Policy::new().endpoints(large_tier(20)), step);
    assert_eq!(failed(&load(&client, 500, 60, numbered).await), [8]);
}

#[tokio::test(start_paused = true)]
async fn bad_calls_that_hang_at_the_fallback_do_not_leave_all_copies_to_a_tier_that_hangs() {
    for first in [200, 700] {
        let is_bad = move |number| (first..first + 24).contains(&number);
        let step = only_fallback(Step::hang(), move |number, _| {
            is_bad(number).then(Step::hang)
        });
        let (client, _) = client(Policy::new().endpoints(large_tier(2)), step);
        let mut lost = failed(&load(&client, 10, 1_500, numbered).await);
        lost.retain(|number| !is_bad(*number));
        assert!(lost.len() <= 30, "{first}: {}", lost.len());
    }
}

#[tokio::test(start_paused = true)]
async fn a_large_tier_that_only_fails_is_ejected_before_its_retries_use_up_the_budget() {
    for fault in [Step::status(500), Step::status(503), Step::refused()] {
        let step = outage_of_tier(2_000..u64::MAX, fault);
        let (client, _) = client(Policy::new().endpoints(large_tier(100)), step);
        assert_eq!(failed(&load(&client, 10, 800, anywhere).await), [0; 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_circuit_probes_a_fallback_that_has_failed_before_all_of_a_large_tier_is_tried() {
    let usual = outage_of_tier(2_000..u64::MAX, Step::refused());
    let step = move |request: &Call, now| match number_of(request) {
        0 => Step::status(503),
        _ => usual(request, now),
    };
    let policy = Policy::new().breaker(Breaker::new());
    let (client, _) = client(policy.endpoints(large_tier(400)), step);
    assert_eq!(failed(&load(&client, 10, 800, numbered).await), [0]);
}

/// How many good calls are lost beside the breaker, while the primary tier is down and the fallback
/// gives this `answer` to so many calls in a row.
async fn lost_to_bad_calls(primary: Step, answer: Step, count: u64) -> usize {
    let is_bad = move |number| (600..600 + count).contains(&number);
    let step = only_fallback(primary, move |number, _| {
        is_bad(number).then(|| answer.clone())
    });
    let policy = Policy::new().breaker(Breaker::new());
    let (client, _) = client(policy.endpoints(large_tier(2)), step);
    let lost = failed(&load(&client, 10, 1_200, numbered).await);
    lost.into_iter().filter(|it| !is_bad(*it)).count()
}

#[tokio::test(start_paused = true)]
async fn bad_calls_that_wait_for_the_fallback_do_not_take_all_probes_to_a_tier_that_is_down() {
    let wait = Step::status(503).header("retry-after", "60");
    assert_eq!(lost_to_bad_calls(Step::refused(), wait, 24).await, 0);
}

#[tokio::test(start_paused = true)]
async fn the_probes_of_the_fallback_are_not_all_the_bad_calls_that_opened_the_circuit() {
    for (primary, count) in [
        (Step::status(503), 60),
        (Step::refused(), 60),
        (Step::refused(), 61),
    ] {
        let lost = lost_to_bad_calls(primary, Step::status(503), count).await;
        assert!(lost <= 10, "{count}: {lost}");
    }
}

#[tokio::test(start_paused = true)]
async fn calls_leave_a_tier_that_hangs_although_bad_calls_have_ejected_the_fallback() {
    let usual = outage_of_tier(2_000..u64::MAX, Step::hang());
    let step = move |request: &Call, now| match number_of(request) {
        number if number < 200 && number % 20 == 0 => Step::status(503),
        _ => usual(request, now),
    };
    let policy = Policy::new().wait_for_ready(ms(10_000));
    let (client, _) = client(policy.endpoints(large_tier(2)), step);
    let mut lost = failed(&load(&client, 10, 1_500, numbered).await);
    lost.retain(|number| *number >= 200 || number % 20 != 0);
    assert!(lost.len() <= 150, "{}", lost.len());
}

#[tokio::test(start_paused = true)]
async fn a_copy_that_hangs_at_the_fallback_is_not_the_only_one() {
    for (primary, back_at) in [("a", 5_000), ("ab", 5_000), ("a", u64::MAX)] {
        let step = move |request: &Call, now| match request.uri().host() {
            Some("a" | "b") if now >= back_at => served(),
            _ => Step::hang(),
        };
        let endpoints = set(primary).fallback(["http://z"]).unwrap();
        let policy = Policy::new().total_timeout(ms(60_000));
        let (client, _) = client(policy.endpoints(endpoints), step);
        for answer in load(&client, 0, 20, anywhere).await {
            let (outcome, attempts) = end(&answer);
            assert_eq!(outcome == Outcome::Success, back_at < u64::MAX, "{primary}");
            assert_eq!(attempts, 3, "{primary}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn bad_calls_that_eject_the_fallback_do_not_leave_the_others_to_a_tier_that_is_down() {
    for (size, fault) in [(1, Step::refused()), (20, Step::status(503))] {
        let is_bad = |number| (300..500).contains(&number);
        let step = only_fallback(fault, move |number, _| {
            is_bad(number).then(|| Step::status(503))
        });
        let (client, _) = client(Policy::new().endpoints(large_tier(size)), step);
        let mut lost = failed(&load(&client, 10, 800, numbered).await);
        lost.retain(|number| !is_bad(*number));
        assert!(lost.len() <= 10, "{size}: {}", lost.len());
    }
}

/// The primary tier has this `fault` from 2 s `until` then. The fallback is always `broken`.
fn beside_broken_fallback(fault: Step, until: u64, broken: Step) -> impl Fn(&Call, u64) -> Step {
    let usual = outage_of_tier(2_000..until, fault);
    move |request, now| match request.uri().host() {
        Some("z") => broken.clone(),
        _ => usual(request, now),
    }
}

#[tokio::test(start_paused = true)]
async fn a_fallback_that_is_down_does_not_keep_a_circuit_open_for_longer() {
    for until in (4_000..6_000).step_by(400) {
        let step = beside_broken_fallback(Step::status(503), until, Step::status(503));
        let policy = Policy::new().breaker(Breaker::new());
        let (client, log) = client(policy.endpoints(large_tier(1)), step);
        load(&client, 20, 450, anywhere).await;
        let log = log.lock().unwrap();
        let is_answered = |(at, uri): &&(u64, String)| *at >= until && uri.starts_with("http://p0");
        let late = log.iter().find(is_answered).unwrap().0 - until;
        // A tier has two probes in a row, so its longest gap is one and a half of the usual 500 ms.
        assert!(late <= 750, "{until}: {late}");
    }
}

#[tokio::test(start_paused = true)]
async fn writes_come_back_soon_from_a_fallback_that_has_only_hung() {
    let step = beside_broken_fallback(Step::status(503), 5_000, Step::hang());
    let (client, _) = client(Policy::new().endpoints(large_tier(20)), step);
    let lost = failed(&load(&client, 100, 200, |_| request("POST", "/orders", "")).await);
    assert!(lost.last() < Some(&60), "{:?}", lost.last());
}

#[tokio::test(start_paused = true)]
async fn a_circuit_does_not_wait_for_a_slow_answer_however_many_endpoints_it_probes() {
    for endpoints in [set("a"), large_tier(1), set("abcdefghijklmnopqrst")] {
        let step = |_: &Call, now| match now {
            10_000..24_000 => Step::refused(),
            _ => Step::ok().after(ms(8_000)),
        };
        let policy = Policy::new().breaker(Breaker::new());
        let (client, _) = client(policy.endpoints(endpoints), step);
        let lost = failed(&load(&client, 50, 700, anywhere).await);
        assert!(lost.last().unwrap() * 50 < 26_000, "{:?}", lost.last());
    }
}

#[tokio::test(start_paused = true)]
async fn quick_refusals_do_not_make_slow_answers_look_like_a_hang() {
    for status in [404, 429] {
        let step = move |request: &Call, now| match (request.uri().host(), now) {
            (Some("z"), _) => Step::status(503),
            (_, 9_000..11_000) => Step::status(status),
            _ => Step::ok().after(ms(8_000)),
        };
        let (client, _) = client(Policy::new().endpoints(large_tier(3)), step);
        let write = |_| request("POST", "/orders", "");
        assert_eq!(failed(&load(&client, 50, 20, write).await), [0; 0]);
        let lost = failed(&load(&client, 50, 300, write).await);
        assert!(lost.last() < Some(&50), "{status}: {:?}", lost.last());
    }
}

#[tokio::test(start_paused = true)]
async fn calls_that_leave_an_open_circuit_out_of_time_do_not_decide_which_tier_is_probed() {
    let step = |request: &Call, now| match (request.uri().host(), now) {
        (Some("z"), _) | (_, 10_000..40_000) => Step::status(503).after(ms(3)),
        _ => Step::ok().after(ms(8_000)),
    };
    let policy = Policy::new().wait_for_ready(ms(10_000));
    let policy = policy.total_timeout(ms(13_000)).endpoints(large_tier(3));
    let (client, _) = client(policy, step);
    let lost = failed(&load(&client, 25, 2_200, |_| request("POST", "/orders", "")).await);
    let late = lost.iter().filter(|it| *it * 25 > 41_000).count();
    assert!(late <= 5, "{late}");
}

#[tokio::test(start_paused = true)]
async fn writes_come_back_from_a_fallback_that_turns_every_call_down() {
    for status in [404, 429] {
        let step = beside_broken_fallback(Step::status(503), 40_000, Step::status(status));
        let (client, _) = client(Policy::new().endpoints(large_tier(1)), step);
        let lost = failed(&load(&client, 200, 300, |_| request("POST", "/orders", "")).await);
        assert!(lost.last() < Some(&220), "{status}: {:?}", lost.last());
    }
}

#[tokio::test(start_paused = true)]
async fn the_trial_of_a_tier_is_a_call_that_has_time_for_the_answer() {
    let step = |request: &Call, now| match (request.uri().host(), now) {
        (Some("z"), _) => Step::status(429).after(ms(3)),
        (_, 3_000..43_000) => Step::status(503).after(ms(3)),
        _ => Step::ok().after(ms(300)),
    };
    let (client, _) = client(paced_tiers().total_timeout(ms(1_450)), step);
    let lost = failed(&load(&client, 50, 1_200, order).await);
    assert!(lost.last() < Some(&1_000), "{:?}", lost.last());
}

#[tokio::test(start_paused = true)]
async fn calls_try_a_tier_that_was_down_while_the_other_gives_turns_only_to_probes() {
    let step = beside_broken_fallback(Step::hang(), 14_000, Step::status(429).after(ms(3)));
    let policy = paced().total_timeout(ms(1_015)).endpoints(large_tier(20));
    let (client, _) = client(policy, step);
    let lost = failed(&load(&client, 200, 200, anywhere).await);
    assert!(lost.last() < Some(&110), "{:?}", lost.last());
}

#[tokio::test(start_paused = true)]
async fn writes_that_must_stay_in_their_tier_do_not_decide_which_tier_is_probed() {
    let step = |request: &Call, now| match (request.uri().host(), now) {
        (Some("z"), _) => Step::status(503).after(ms(3)),
        (_, 10_000..13_000) => Step::status(429).header("retry-after", "2").after(ms(3)),
        (_, 13_000..53_000) => Step::status(503).header("retry-after", "2").after(ms(3)),
        _ => served(),
    };
    let policy = paced_tiers().wait_for_ready(ms(10_000));
    let (client, _) = client(policy.total_timeout(ms(1_015)), step);
    let lost = failed(&load(&client, 200, 400, |_| request("PUT", "/orders", "")).await);
    assert!(lost.last() < Some(&300), "{:?}", lost.last());
}

#[tokio::test(start_paused = true)]
async fn the_probes_of_the_fallbacks_quota_do_not_go_to_a_tier_that_hangs() {
    for first in [150, 167, 200] {
        let step = move |request: &Call, _| match request.uri().host() {
            Some("z") if (first..first + 28).contains(&number_of(request)) => {
                Step::status(429).after(ms(4))
            }
            Some("z") => Step::ok().after(ms(48)),
            _ => Step::hang(),
        };
        let policy = paced().total_timeout(ms(1_000)).endpoints(large_tier(2));
        let (client, _) = client(policy, step);
        let mut lost = failed(&load(&client, 18, 550, numbered).await);
        lost.retain(|it| *it >= first + 28);
        assert!(lost.len() <= 10, "{first}: {}", lost.len());
    }
}

#[tokio::test(start_paused = true)]
async fn a_last_attempt_is_not_spent_on_a_fallback_that_only_fails_also_without_ejection() {
    let step = |request: &Call, now| match (request.uri().host(), now) {
        (Some("z"), _) => Step::status(503).after(ms(4)),
        (_, ..1_400) => Step::refused().after(ms(1)),
        _ => served(),
    };
    let policy = Policy::new().retry_unsent(true);
    let (client, _) = client(policy.endpoints(large_tier(100).ejection(None)), step);
    let lost = failed(&load(&client, 0, 100, anywhere).await).len();
    assert!(lost <= 25, "{lost}");
}

#[tokio::test(start_paused = true)]
async fn the_first_probes_of_a_circuit_go_to_the_tier_that_has_ended_its_last_outage() {
    let step = |request: &Call, now| match request.uri().host() {
        Some("z") => Step::hang(),
        _ if (10_000..20_000).contains(&now) => Step::refused(),
        _ if number_of(request).is_multiple_of(3) => Step::status(503).after(ms(4)),
        _ => served(),
    };
    let policy = Policy::new().retry_unsent(true).wait_for_ready(ms(3_000));
    let (client, _) = client(policy.endpoints(large_tier(1)), step);
    let post = |number| request("POST", &format!("/orders/{number}"), "");
    let mut lost = failed(&load(&client, 500, 600, post).await);
    lost.retain(|number| *number >= 200 && !number.is_multiple_of(3));
    assert!(lost.len() <= 10, "{}", lost.len());
}

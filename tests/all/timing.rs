//! Exact schedules, on paused time.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;
use tower::{Layer, ServiceExt};
use tower_safe_retry::Outcome::{
    DeadlineExceeded, Deferred, NotIdempotent, PermanentFailure, RetryExhausted, Success,
};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{Backoff, Breaker, Deadline, Jitter, Policy, SafeRetryLayer};

use crate::support::{RequestExt, busy, end, get, ms, play, post, report, steady, times};

#[tokio::test(start_paused = true)]
async fn the_backoff_doubles_to_its_cap_and_nothing_follows_the_last_attempt() {
    let backoff = Backoff::exponential(ms(100), ms(500)).jitter(Jitter::None);
    let (answer, mock) = play(
        Policy::new().max_attempts(6).backoff(backoff),
        [Step::status(503)],
        get(),
    )
    .await;
    assert_eq!(times(&mock), [0, 100, 300, 700, 1_200, 1_700]);
    assert_eq!(
        (end(&answer), report(&answer).elapsed()),
        ((RetryExhausted, 6), ms(1_700))
    );
}

#[tokio::test(start_paused = true)]
async fn the_default_jitter_differs_between_calls_and_repeats_with_a_seed() {
    let schedules = async |policy: Policy| {
        let mut all = Vec::new();
        for _ in 0..20 {
            let (answer, _) = play(policy.clone(), [Step::status(503)], get()).await;
            all.push(
                report(&answer)
                    .history()
                    .iter()
                    .filter_map(|attempt| attempt.wait())
                    .collect::<Vec<_>>(),
            );
        }
        all
    };
    let unseeded = schedules(Policy::new()).await;
    for waits in &unseeded {
        assert!(
            waits.len() == 3
                && waits
                    .iter()
                    .zip([500, 1_000, 2_000])
                    .all(|(wait, step)| (ms(step / 2)..=ms(step)).contains(wait))
        );
    }
    let seeded = schedules(Policy::new().seed(7)).await;
    assert_eq!(seeded, schedules(Policy::new().seed(7)).await);
    assert_eq!(
        unseeded.iter().chain(&seeded).collect::<HashSet<_>>().len(),
        40
    );
}

#[tokio::test(start_paused = true)]
async fn the_servers_wait_is_a_floor_with_up_to_a_tenth_more() {
    let mut seconds = HashSet::new();
    for _ in 0..50 {
        seconds.insert(times(&play(steady(), [busy("2"), Step::ok()], get()).await.1)[1]);
    }
    assert!(
        seconds.len() > 10 && seconds.iter().all(|at| (2_000..=2_200).contains(at)),
        "{seconds:?}"
    );
    assert_eq!(
        times(&play(steady(), [busy("0"), Step::ok()], get()).await.1),
        [0, 100]
    );
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_is_too_long_defers_and_every_outcome_reports_it() {
    let run = async |policy, step, request| {
        let (answer, _) = play(policy, [step], request).await;
        assert_eq!(report(&answer).elapsed(), ms(0));
        (end(&answer).0, report(&answer).retry_after())
    };
    assert_eq!(
        run(steady(), busy("31"), get()).await,
        (Deferred, Some(ms(31_000)))
    );
    assert_eq!(
        run(steady(), busy(&"9".repeat(40)), get()).await,
        (Deferred, Some(Duration::from_secs(30 * 365 * 24 * 60 * 60)))
    );
    assert_eq!(
        run(steady().total_timeout(ms(2_000)), busy("1.9"), get()).await,
        (Deferred, Some(ms(1_900)))
    );
    assert_eq!(
        run(steady(), busy("2"), post()).await,
        (NotIdempotent, Some(ms(2_000)))
    );
    assert_eq!(
        run(steady().max_attempts(0), busy("2"), get()).await,
        (RetryExhausted, Some(ms(2_000)))
    );
    assert_eq!(
        run(
            steady(),
            Step::status(403).header("retry-after", "2"),
            get()
        )
        .await,
        (PermanentFailure, Some(ms(2_000)))
    );
}

#[tokio::test(start_paused = true)]
async fn a_wait_parser_is_asked_once_for_each_failure() {
    let asked = Arc::new(Mutex::new(Vec::new()));
    let statuses = asked.clone();
    let policy = steady().breaker(Breaker::new()).wait_parser(move |result| {
        statuses.lock().unwrap().extend(result.status());
        None
    });
    let script = [busy("1"), Step::status(503), Step::ok()];
    play(policy, script, get()).await.0.unwrap();
    assert_eq!(*asked.lock().unwrap(), [429, 503]);
}

#[tokio::test(start_paused = true)]
async fn a_users_parser_outranks_the_built_in_ones() {
    let policy = steady().wait_parser(|result| {
        result
            .headers()?
            .contains_key("x-slow")
            .then_some(ms(60_000))
    });
    assert_eq!(
        end(
            &play(policy.clone(), [busy("1").header("x-slow", "")], get())
                .await
                .0
        ),
        (Deferred, 1)
    );
    assert_eq!(
        end(&play(policy, [busy("1"), Step::ok()], get()).await.0),
        (Success, 2)
    );
}

#[tokio::test(start_paused = true)]
async fn the_default_timeouts_end_a_silent_server() {
    let (answer, mock) = play(steady(), [Step::hang()], get()).await;
    assert_eq!(times(&mock), [0, 15_000]);
    assert_eq!(
        (end(&answer), report(&answer).elapsed()),
        ((DeadlineExceeded, 2), ms(45_000))
    );
    let source = answer.unwrap_err().into_source().unwrap();
    assert_eq!(
        source.downcast::<std::io::Error>().unwrap().kind(),
        std::io::ErrorKind::TimedOut
    );
}

#[tokio::test(start_paused = true)]
async fn only_a_timeout_that_the_user_set_cuts_an_unsafe_attempt() {
    let slow = || [Step::ok().after(ms(40_000))];
    assert_eq!(end(&play(steady(), slow(), post()).await.0), (Success, 1));
    assert_eq!(
        end(&play(steady().attempt_timeout(ms(15_000)), slow(), post())
            .await
            .0),
        (NotIdempotent, 1)
    );
    let (answer, _) = play(steady(), [Step::hang()], post()).await;
    assert_eq!(
        (end(&answer), report(&answer).elapsed()),
        ((DeadlineExceeded, 1), ms(45_000))
    );
}

#[tokio::test(start_paused = true)]
async fn a_backoff_that_leaves_no_time_returns_the_last_response_at_once() {
    let (answer, mock) = play(
        steady().max_attempts(9).total_timeout(ms(330)),
        [Step::status(503)],
        get(),
    )
    .await;
    assert_eq!(times(&mock), [0, 100, 200]);
    assert_eq!(
        (end(&answer), report(&answer).elapsed()),
        ((DeadlineExceeded, 3), ms(200))
    );
    assert_eq!(answer.unwrap().status(), 503);
}

#[tokio::test(start_paused = true)]
async fn the_earlier_of_the_two_deadlines_wins() {
    for (total, inherited, took) in [(500, 900, 500), (900, 500, 500), (900, 0, 0), (0, 900, 0)] {
        let request = get().extension(Deadline::at(Instant::now() + ms(inherited)));
        let (answer, mock) = play(steady().total_timeout(ms(total)), [Step::hang()], request).await;
        let (report, sent) = (report(&answer), took > 0);
        assert_eq!(
            (
                report.outcome(),
                report.elapsed(),
                report.may_have_applied()
            ),
            (DeadlineExceeded, ms(took), sent)
        );
        assert_eq!(mock.received().len(), usize::from(sent));
    }
}

#[tokio::test(start_paused = true)]
async fn a_requests_policy_replaces_the_layers_for_that_request_alone() {
    let mock = Mock::new([Step::status(503)]);
    let client = SafeRetryLayer::new(steady()).layer(mock.clone());
    let own = Policy::new()
        .max_attempts(2)
        .backoff(Backoff::constant(ms(7)));
    assert_eq!(
        end(&client.clone().oneshot(get().extension(own)).await),
        (RetryExhausted, 2)
    );
    assert_eq!(end(&client.oneshot(get()).await), (RetryExhausted, 4));
    assert_eq!(times(&mock), [0, 7, 7, 107, 207, 307]);
}

#[tokio::test(start_paused = true)]
async fn the_largest_settings_neither_overflow_nor_fire() {
    let huge = steady()
        .max_attempts(u32::MAX)
        .attempt_timeout(Duration::MAX)
        .total_timeout(Duration::MAX);
    let huge = huge
        .max_retry_after(Duration::MAX)
        .hedge_after(Duration::MAX)
        .shared_pause(true);
    let request = || get().extension(Deadline::after(Duration::MAX));
    let script = [busy("86400"), Step::ok().after(ms(86_400_000))];
    assert_eq!(
        end(&play(huge.clone(), script, request()).await.0),
        (Success, 2)
    );
    let endless = huge.backoff(Backoff::constant(Duration::MAX));
    assert_eq!(
        end(&play(endless, [Step::status(503)], request()).await.0),
        (DeadlineExceeded, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_key_that_is_in_use_is_waited_for_within_the_total_timeout() {
    let script = |conflicts| {
        [
            vec![Step::hang()],
            vec![Step::status(409); conflicts],
            vec![Step::ok()],
        ]
        .concat()
    };
    let (answer, _) = play(steady(), script(6), post().keyed()).await;
    assert_eq!(end(&answer), (Success, 8));

    let (answer, mock) = play(steady(), script(100), post().keyed()).await;
    assert!(end(&answer).0 == DeadlineExceeded && report(&answer).may_have_applied());
    assert!(times(&mock).len() < 12 && times(&mock).last() >= Some(&44_000));

    for policy in [steady().max_attempts(4), steady().total_timeout(None)] {
        assert_eq!(
            end(&play(policy, script(100), post().keyed()).await.0),
            (RetryExhausted, 4)
        );
    }
}

#[test]
fn a_backoff_tells_its_next_delay() {
    let backoff = tower_safe_retry::Backoff::exponential(ms(100), ms(1_000));
    assert!((ms(200)..=ms(400)).contains(&backoff.delay(3)));
    assert!((ms(500)..=ms(1_000)).contains(&backoff.delay(u32::MAX)));
}

//! `Policy::run`.

use std::future::{pending, ready};
use std::io;

use tokio::time::Instant;
use tower_safe_retry::Outcome::{
    BudgetExhausted, CircuitOpen, DeadlineExceeded, Deferred, PermanentFailure, RetryExhausted,
    Success,
};
use tower_safe_retry::{Breaker, Budget, NotSent, Policy, Report, RetryAfter};

use crate::support::{ms, steady};

fn is_busy(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::ResourceBusy
}

#[tokio::test(start_paused = true)]
async fn it_retries_what_the_caller_calls_transient() {
    let (started, mut starts) = (Instant::now(), Vec::new());
    let operation = || {
        starts.push(started.elapsed());
        ready(if starts.len() < 3 {
            Err(io::ErrorKind::ResourceBusy.into())
        } else {
            Ok("done")
        })
    };
    let result = steady().run(operation, is_busy).await;
    assert_eq!(Report::of(&result).map(Report::attempts), Some(3));
    let (value, report) = result.unwrap();
    assert_eq!(
        (value, report.outcome(), report.attempts()),
        ("done", Success, 3)
    );
    assert_eq!(starts, [ms(0), ms(100), ms(200)]);
}

#[tokio::test(start_paused = true)]
async fn it_stops_for_the_same_reasons_as_the_layer() {
    let run = async |policy: Policy, kind: io::ErrorKind| {
        let task = tokio::spawn(async move {
            policy
                .run(|| ready(io::Result::<()>::Err(kind.into())), is_busy)
                .await
        });
        let error = task.await.unwrap().unwrap_err();
        (error.report().outcome(), error.report().attempts())
    };
    let busy = io::ErrorKind::ResourceBusy;
    assert_eq!(run(steady(), busy).await, (RetryExhausted, 4));
    assert_eq!(
        run(steady(), io::ErrorKind::ConnectionReset).await,
        (PermanentFailure, 1)
    );
    assert_eq!(
        run(steady().budget(Budget::new().reserve(1)), busy).await,
        (BudgetExhausted, 2)
    );
    assert_eq!(
        run(steady().total_timeout(ms(150)), busy).await,
        (DeadlineExceeded, 2)
    );
    assert_eq!(
        run(steady().total_timeout(ms(0)), busy).await,
        (DeadlineExceeded, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn both_timeouts_cut_an_operation() {
    let policy = steady().attempt_timeout(ms(400)).total_timeout(ms(1_200));
    let error = policy
        .run(pending::<io::Result<()>>, is_busy)
        .await
        .unwrap_err();
    let spans: Vec<_> = error
        .report()
        .history()
        .iter()
        .map(|attempt| attempt.elapsed())
        .collect();
    assert_eq!(
        (error.report().outcome(), spans),
        (DeadlineExceeded, vec![ms(400), ms(400), ms(200)])
    );
}

#[tokio::test(start_paused = true)]
async fn nested_runs_do_not_multiply() {
    let (policy, calls) = (steady(), std::cell::Cell::new(0));
    let failing = || {
        calls.set(calls.get() + 1);
        ready(Err::<(), _>("down"))
    };
    let error = policy
        .run(|| policy.run(failing, |_| true), |_| true)
        .await
        .unwrap_err();
    assert_eq!((calls.get(), error.report().attempts()), (4, 4));
}

#[tokio::test(start_paused = true)]
async fn an_error_can_name_a_wait_or_say_that_nothing_was_sent() {
    let busy =
        |seconds: u64| move || ready(Err::<(), _>(RetryAfter::new(ms(seconds * 1_000), "busy")));
    let error = steady()
        .max_attempts(2)
        .run(busy(5), |_| true)
        .await
        .unwrap_err();
    assert!((ms(5_000)..=ms(5_500)).contains(&error.report().elapsed()));
    let report = steady()
        .run(busy(60), |_| true)
        .await
        .unwrap_err()
        .report()
        .clone();
    assert_eq!(
        (report.outcome(), report.retry_after()),
        (Deferred, Some(ms(60_000)))
    );

    let unsent = || ready(Err::<(), _>(NotSent::new("no token")));
    assert!(
        !steady()
            .run(unsent, |_| true)
            .await
            .unwrap_err()
            .report()
            .may_have_applied()
    );
}

#[tokio::test(start_paused = true)]
async fn operations_that_get_no_connection_open_the_breaker() {
    let policy = steady().breaker(Breaker::new().failures(2).hold_for(ms(0)));
    let refused = || {
        ready(io::Result::<()>::Err(
            io::ErrorKind::ConnectionRefused.into(),
        ))
    };
    let error = policy.run(refused, |_| true).await.unwrap_err();
    assert_eq!(
        (error.report().outcome(), error.report().attempts()),
        (CircuitOpen, 2)
    );
}

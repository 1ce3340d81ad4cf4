//! What the observer, the log and the error say, and what they never do.

use std::sync::{Arc, Mutex};

use tower_safe_retry::test_util::Step;
use tower_safe_retry::{Backoff, ErrorKind, EventKind, Policy};
use tracing::Level;

use crate::support::{RequestExt, busy, get, ms, play, post, report, request, steady};

fn observed(policy: Policy) -> (Policy, Arc<Mutex<Vec<String>>>) {
    let lines = Arc::<Mutex<Vec<_>>>::default();
    let seen = lines.clone();
    let policy = policy.observer(move |event| {
        assert_eq!((event.authority(), event.path()), ("api.test", "/orders"));
        seen.lock().unwrap().push(match event.kind() {
            EventKind::AttemptStarted(number) => {
                format!("start {number} keyed={}", event.idempotency_key().is_some())
            }
            EventKind::AttemptEnded(attempt) => {
                format!(
                    "end {:?} {:?} {:?}",
                    attempt.status(),
                    attempt.error(),
                    attempt.elapsed()
                )
            }
            EventKind::Waiting(wait) => format!("wait {wait:?}"),
            EventKind::Finished(report) => {
                format!("{} {}", event.method().unwrap(), report.outcome())
            }
            other => panic!("{other:?}"),
        });
    });
    (policy, lines)
}

#[tokio::test(start_paused = true)]
async fn the_observer_sees_each_step_and_a_generated_key_before_it_is_sent() {
    let (policy, lines) = observed(steady().generate_keys(true));
    play(
        policy.clone(),
        [Step::applied_then_lost().after(ms(7)), Step::ok()],
        post(),
    )
    .await
    .0
    .unwrap();
    let first_try = play(policy, [Step::ok()], get().extension(steady()))
        .await
        .0
        .unwrap();
    assert!(first_try.extensions().is_empty());
    assert_eq!(
        lines.lock().unwrap().join("\n"),
        "start 1 keyed=true\nend None Some(ConnectionLost) 7ms\nwait 100ms\nstart 2 keyed=true\nend Some(200) None 0ns\nPOST success\n\
         start 1 keyed=false\nend Some(200) None 0ns\nGET success"
    );
}

#[tokio::test(start_paused = true)]
async fn the_history_keeps_the_last_32_attempts() {
    let policy = steady().max_attempts(40).backoff(Backoff::constant(ms(1)));
    let (answer, _) = play(policy, [Step::applied_then_lost()], post().keyed()).await;
    let (report, history) = (report(&answer), report(&answer).history());
    assert_eq!(
        (report.attempts(), history.len(), history[0].number()),
        (40, 32, 9)
    );
    assert_eq!(
        (history[0].error(), history[0].wait(), history[31].wait()),
        (Some(ErrorKind::ConnectionLost), Some(ms(1)), None)
    );
    assert_eq!(report.idempotency_key().unwrap(), "order-17");
}

#[tokio::test(start_paused = true)]
async fn the_message_names_the_setting_that_governs_it() {
    let message = async |policy, request| {
        play(policy, [Step::applied_then_lost()], request)
            .await
            .0
            .unwrap_err()
            .to_string()
    };
    assert_eq!(
        message(steady(), get()).await,
        "gave up after 4 attempts (error: connection_lost): no attempt is left (see `Policy::max_attempts`); \
         the request may have been applied"
    );
    assert!(
        message(steady(), post())
            .await
            .contains("`Idempotency-Key`")
    );
    assert!(
        message(steady().total_timeout(ms(0)), get())
            .await
            .contains("`Policy::total_timeout`")
    );
}

#[tokio::test(start_paused = true)]
async fn events_have_opentelemetrys_names_and_nothing_holds_a_secret() {
    // With two subscribers alive, tracing asks each thread's own, whatever other tests have cached.
    let _other = tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new());
    let file = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt()
        .with_max_level(Level::TRACE)
        .without_time()
        .with_writer(file.reopen().unwrap());
    let _guard = tracing::subscriber::set_default(subscriber.finish());

    let debugged = Arc::new(Mutex::new(String::new()));
    let events = debugged.clone();
    let policy = steady()
        .max_attempts(2)
        .observer(move |event| *events.lock().unwrap() += &format!("{event:?}"));
    let secretive = request(
        "POST",
        "https://me:s3cret@api.test:8443/pay?token=s3cret",
        "s3cret",
    )
    .header("authorization", "s3cret")
    .header("idempotency-key", "s3cret");
    let leaky = Step::error(|| std::io::Error::new(std::io::ErrorKind::BrokenPipe, "s3cret"));
    let error = play(
        policy.clone(),
        [busy("0").header("set-cookie", "s3cret"), leaky],
        secretive,
    )
    .await
    .0
    .unwrap_err();

    let log = std::fs::read_to_string(file.path()).unwrap();
    let call =
        r#"http.request.method="POST" server.address="api.test" server.port=8443 url.path="/pay""#;
    assert_eq!(
        log.lines().map(str::trim).collect::<Vec<_>>(),
        [
            format!(
                "INFO tower_safe_retry: retrying {call} http.response.status_code=429 http.request.resend_count=1 wait_ms=100"
            ),
            format!(
                r#"WARN tower_safe_retry: giving up {call} error.type="connection_lost" http.request.resend_count=1 outcome="retry_exhausted" may_have_applied=true"#
            ),
        ]
    );
    let ours = format!(
        "{error} {:?} {policy:?} {}",
        error.report(),
        debugged.lock().unwrap()
    );
    assert!(!ours.contains("s3cret"), "{ours}");
}

#[tokio::test(start_paused = true)]
async fn events_name_their_call_and_its_hedges_and_a_dropped_call_ends_all_it_began() {
    let events = Arc::<Mutex<Vec<_>>>::default();
    let seen = events.clone();
    let policy = steady()
        .max_attempts(2)
        .hedge_after(ms(10))
        .hide_paths(true)
        .observer(move |event| {
            assert_eq!(event.path(), "");
            let kind = match event.kind() {
                EventKind::AttemptStarted(number) => format!("start {number}"),
                EventKind::AttemptEnded(attempt) => {
                    format!("end {} {:?}", attempt.number(), attempt.elapsed())
                }
                EventKind::Waiting(_) => return,
                EventKind::Finished(_) => "finished".into(),
                other => format!("{other:?}"),
            };
            let hedge = if event.is_hedge() { " hedge" } else { "" };
            seen.lock().unwrap().push((event.call_id(), kind + hedge));
        });
    let dropped =
        |script, request| tokio::time::timeout(ms(30), play(policy.clone(), [script], request));
    let _ = tokio::join!(
        dropped(Step::hang(), get()),
        dropped(Step::status(503), post().keyed()),
        dropped(Step::ok().after(ms(5)), get()),
    );

    let events = events.lock().unwrap();
    let of_call = |(id, _): &(u64, String)| {
        let own = events.iter().filter(|(other, _)| other == id);
        own.map(|(_, line)| &**line).collect::<Vec<_>>().join(", ")
    };
    assert_eq!(
        events
            .iter()
            .filter(|(_, line)| line == "start 1")
            .map(of_call)
            .collect::<Vec<_>>(),
        [
            "start 1, start 2 hedge, end 2 20ms hedge, end 1 30ms, Dropped",
            "start 1, end 1 0ns, Dropped",
            "start 1, end 1 5ms, finished",
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn the_final_grpc_status_belongs_to_the_same_call() {
    use tower::{ServiceBuilder, ServiceExt};
    use tower_safe_retry::{SafeRetryLayer, grpc::TrailersLayer, test_util::Mock};

    let ids = Arc::<Mutex<Vec<_>>>::default();
    let seen = ids.clone();
    let policy = steady().observer(move |event| seen.lock().unwrap().push(event.call_id()));
    let stack = ServiceBuilder::new()
        .layer(TrailersLayer::new(policy.clone()))
        .layer(SafeRetryLayer::new(policy))
        .service(Mock::new([Step::ok().header("grpc-status", "0")]));
    stack
        .oneshot(post().header("content-type", "application/grpc"))
        .await
        .unwrap();
    let ids = ids.lock().unwrap();
    assert_eq!(*ids, [ids[0]; 4]);
}

#[test]
fn a_token_in_the_path_is_masked_in_logs_spans_events_and_snapshots() {
    use tower::{Layer, ServiceExt};
    use tower_safe_retry::{Breaker, SafeRetryLayer, test_util::Mock};

    let shown = Arc::<Mutex<String>>::default();
    let events = shown.clone();
    let policy = steady()
        .attempt_spans(true)
        .breaker(Breaker::new().failures(2));
    let layer = SafeRetryLayer::new(policy.observer(move |event| {
        *events.lock().unwrap() += &format!("{} {event:?}\n", event.path());
    }));
    let calls = async {
        let hook = "/bot110201543:AAHdqTcvCH1vGWJxfSeo/send";
        for (path, status) in [("/me", 200), (hook, 503), ("/me", 200), (hook, 503)] {
            let request = request("PUT", &format!("http://api.test{path}"), "");
            drop(
                layer
                    .layer(Mock::new([Step::status(status)]))
                    .oneshot(request)
                    .await,
            );
        }
        format!("{:?}", layer.snapshot())
    };
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    let mut snapshot = String::new();
    let log = crate::support::logged(|| snapshot = runtime.block_on(calls));
    for text in [&log, &snapshot, &shown.lock().unwrap()] {
        assert!(
            text.contains("/***/send") && !text.contains("AAHdq"),
            "{text}"
        );
    }
}

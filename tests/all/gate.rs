//! What is sent again, and what it carries.

use http::{HeaderName, HeaderValue, Method, Version};
use tower_safe_retry::Outcome::{
    InDoubt, NotIdempotent, PermanentFailure, RetryExhausted, Success,
};
use tower_safe_retry::test_util::Step;
use tower_safe_retry::{Attempt, Class, ErrorKind, Idempotency, Policy, Report};

use crate::support::{RequestExt, URL, end, get, ms, play, post, report, request, steady};

async fn attempts(policy: Policy, request: http::Request<tower_safe_retry::ReplayBody>) -> usize {
    play(policy, [Step::status(503)], request)
        .await
        .1
        .received()
        .len()
}

#[tokio::test(start_paused = true)]
async fn methods_keys_and_the_extension_open_the_gate() {
    let bare = |method| request(method, URL, "");
    for method in ["GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE", "QUERY"] {
        assert_eq!(attempts(steady(), bare(method)).await, 4, "{method}");
    }
    for method in ["POST", "PATCH", "CONNECT", "PURGE"] {
        assert_eq!(attempts(steady(), bare(method)).await, 1, "{method}");
        assert_eq!(
            attempts(steady(), bare(method).keyed()).await,
            4,
            "{method}"
        );
    }
    assert_eq!(
        attempts(steady(), post().header("idempotency-key", "\"\"")).await,
        1
    );
    assert_eq!(
        attempts(steady(), post().extension(Idempotency::Idempotent)).await,
        4
    );
    assert_eq!(
        attempts(
            steady(),
            get().keyed().extension(Idempotency::NotIdempotent)
        )
        .await,
        1
    );
}

#[tokio::test(start_paused = true)]
async fn the_methods_and_the_key_headers_are_settings() {
    assert_eq!(
        attempts(steady().read_only(), request("PUT", URL, "")).await,
        1
    );
    assert_eq!(attempts(steady().read_only(), get()).await, 4);
    assert_eq!(
        attempts(steady().idempotent_methods([Method::POST]), post()).await,
        4
    );
    let policy = steady().key_headers([HeaderName::from_static("paypal-request-id")]);
    assert_eq!(
        attempts(policy.clone(), post().header("paypal-request-id", "7")).await,
        4
    );
    assert_eq!(attempts(policy, post().keyed()).await, 1);
}

#[tokio::test(start_paused = true)]
async fn a_generated_key_is_one_for_each_call_and_only_where_it_is_needed() {
    let keys = async |request| {
        let (answer, mock) = play(
            steady().seed(1).generate_keys(true),
            [Step::status(503)],
            request,
        )
        .await;
        let key = report(&answer).idempotency_key().cloned();
        assert!(
            mock.received()
                .iter()
                .all(|seen| seen.head().headers.get("idempotency-key") == key.as_ref())
        );
        (key, mock.received().len())
    };
    let (first, second) = (keys(post()).await, keys(post()).await);
    assert!(first.0.is_some() && first.0 != second.0 && first.1 == 4);
    assert_eq!(
        keys(post().keyed()).await,
        (Some(HeaderValue::from_static("order-17")), 4)
    );
    assert_eq!(keys(get()).await, (None, 4));
    assert_eq!(
        keys(post().extension(Idempotency::NotIdempotent)).await,
        (None, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn proof_counts_only_under_retry_unsent_and_only_until_there_is_doubt() {
    let run = async |trusted, script: &[Step]| {
        let (answer, _) = play(steady().retry_unsent(trusted), script.to_vec(), post()).await;
        (end(&answer), report(&answer).may_have_applied())
    };
    assert_eq!(
        run(false, &[Step::refused()]).await,
        ((NotIdempotent, 1), true)
    );
    assert_eq!(
        run(true, &[Step::refused()]).await,
        ((RetryExhausted, 4), false)
    );
    assert_eq!(
        run(true, &[Step::refused(), Step::ok()]).await,
        ((Success, 2), true)
    );
    assert_eq!(
        run(true, &[Step::refused(), Step::applied_then_lost()]).await,
        ((NotIdempotent, 2), true)
    );
    assert_eq!(
        run(true, &[Step::status(503)]).await,
        ((NotIdempotent, 1), true)
    );

    let (answer, _) = play(
        steady().retry_unsent(true),
        [Step::applied_then_lost(), Step::refused()],
        get(),
    )
    .await;
    assert!(report(&answer).may_have_applied());
}

#[tokio::test(start_paused = true)]
async fn a_conflict_passes_only_while_our_own_keyed_attempt_may_be_running() {
    let run = async |first: Step, request| {
        end(&play(
            steady().retry_unsent(true),
            [first, Step::status(409), Step::ok()],
            request,
        )
        .await
        .0)
    };
    assert_eq!(
        run(Step::applied_then_lost(), post().keyed()).await,
        (Success, 3)
    );
    assert_eq!(
        run(Step::refused(), post().keyed()).await,
        (PermanentFailure, 2)
    );
    assert_eq!(
        run(Step::status(409), post().keyed()).await,
        (PermanentFailure, 1)
    );
    assert_eq!(
        run(Step::applied_then_lost(), request("PUT", URL, "")).await,
        (InDoubt, 2)
    );
}

#[tokio::test(start_paused = true)]
async fn a_classifier_goes_first_but_cannot_open_the_gate() {
    let policy = steady().attempt_timeout(ms(10)).classifier(|result| {
        match (result.status(), result.error_kind()) {
            (Some(status), _) if status == 404 => Some(Class::Transient),
            (Some(status), _) if status == 500 => Some(Class::Success),
            (_, Some(ErrorKind::Timeout)) => Some(Class::Permanent),
            (_, Some(ErrorKind::ConnectionLost)) => Some(Class::Success),
            _ => None,
        }
    });
    let run = async |step, request| end(&play(policy.clone(), [step], request).await.0);
    assert_eq!(run(Step::status(404), get()).await, (RetryExhausted, 4));
    assert_eq!(run(Step::status(404), post()).await, (NotIdempotent, 1));
    // A success at the first attempt is the one result that has no report.
    let (answer, mock) = play(policy.clone(), [Step::status(500)], get()).await;
    assert!(Report::of(&answer.unwrap()).is_none() && mock.received().len() == 1);
    assert_eq!(run(Step::status(503), get()).await, (RetryExhausted, 4));
    assert_eq!(run(Step::hang(), get()).await, (PermanentFailure, 1));
    assert_eq!(
        run(Step::applied_then_lost(), get()).await,
        (PermanentFailure, 1)
    );
    assert_eq!(
        run(Step::status(400).header("x-should-retry", "true"), post()).await,
        (NotIdempotent, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_success_passes_untouched_and_a_final_failure_keeps_its_body() {
    for status in [101, 200, 304] {
        let response = play(
            steady(),
            [Step::status(status).header("retry-after", "1")],
            get(),
        )
        .await
        .0
        .unwrap();
        assert!(response.status() == status && response.extensions().is_empty());
    }
    let response = play(steady(), [Step::status(503).body("down")], get())
        .await
        .0
        .unwrap();
    assert_eq!(Report::of(&response).unwrap().outcome(), RetryExhausted);
    assert_eq!(crate::support::drain(response).await.0, b"down");
}

#[tokio::test(start_paused = true)]
async fn a_retry_is_the_original_with_its_number() {
    let mut original = request("PUT", "https://me@api.test:8443/a%20b?c=d", "Zoë")
        .header("z", "1")
        .header("a", "2")
        .header("z", "3");
    original
        .headers_mut()
        .get_mut("a")
        .unwrap()
        .set_sensitive(true);
    *original.version_mut() = Version::HTTP_2;
    let (_, mock) = play(steady(), [Step::status(503)], original.extension(7u8)).await;

    let received = mock.received();
    let numbers = received
        .iter()
        .map(|seen| seen.head().extensions.get().copied().map(Attempt::number));
    assert_eq!(
        numbers.collect::<Vec<_>>(),
        [None, Some(2), Some(3), Some(4)]
    );
    for seen in &received {
        assert_eq!(
            format!("{:?}", seen.head()),
            format!("{:?}", received[0].head())
        );
        assert_eq!(
            (seen.body().unwrap().as_ref(), seen.head().extensions.get()),
            ("Zoë".as_bytes(), Some(&7u8))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_conflict_that_names_a_wait_is_transient_for_a_keyed_request() {
    let script = || [Step::status(409).header("retry-after", "2"), Step::ok()];
    let (answer, mock) = play(steady(), script(), post().keyed()).await;
    assert!(end(&answer) == (Success, 2) && mock.received()[1].at() >= ms(2_000));
    assert_eq!(
        end(&play(steady(), script(), request("PUT", URL, "")).await.0),
        (PermanentFailure, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn the_callers_key_counts_beside_an_empty_line_and_a_generated_one_may_be_quoted() {
    let keys = async |policy, request| {
        let received = play(policy, [Step::status(503)], request)
            .await
            .1
            .received();
        let lines = received[3].head().headers.get_all("idempotency-key").iter();
        lines
            .map(|line| line.to_str().unwrap().to_owned())
            .collect::<Vec<_>>()
    };
    for generate in [true, false] {
        let policy = || steady().generate_keys(generate);
        assert_eq!(
            keys(policy(), post().header("idempotency-key", "").keyed()).await,
            ["order-17"]
        );
        assert_eq!(
            keys(policy(), post().keyed().header("idempotency-key", "\"\"")).await,
            ["order-17"]
        );
    }
    let quoted = keys(steady().generate_keys(true).quote_keys(true), post())
        .await
        .remove(0);
    assert!(quoted.len() == 38 && quoted.starts_with('"') && quoted.ends_with('"'));
    assert_eq!(
        keys(steady().generate_keys(true), post()).await[0].len(),
        36
    );
}

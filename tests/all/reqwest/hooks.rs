//! `before_attempt`.

use std::future::{pending, ready};
use std::pin::pin;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use futures_util::FutureExt;
use http::StatusCode;
use tokio::time::sleep;
use tower::BoxError;
use tower_safe_retry::Outcome::{
    DeadlineExceeded, Deferred, PermanentFailure, RetryExhausted, Success,
};
use tower_safe_retry::{Endpoints, NotSent, Overrides, Pacing};

use super::client::{Server, builder};
use super::reqwest::Request;
use super::service::end;
use crate::bearer::{logging_in, numbered};
use crate::support::{ms, quick};

#[tokio::test]
async fn each_attempt_is_signed_afresh_with_its_token() {
    let (server, count) = (
        Server::scripted(&[(503, ""), (401, ""), (200, "")]).await,
        AtomicU32::new(0),
    );
    let sign = move |mut request: Request| {
        let signature = format!(
            "{} {}",
            count.fetch_add(1, SeqCst),
            request.headers()["authorization"].to_str().unwrap()
        );
        request
            .headers_mut()
            .append("x-signature", signature.parse().unwrap());
        ready(Ok::<_, BoxError>(request))
    };
    let client = builder(quick())
        .bearer(logging_in(&server.url, numbered).0)
        .before_attempt(sign);
    client
        .build()
        .unwrap()
        .get(&server.url)
        .send()
        .await
        .unwrap();
    assert_eq!(
        server.header("x-signature"),
        [
            "0 Bearer s3cret-1",
            "1 Bearer s3cret-1",
            "2 Bearer s3cret-2"
        ]
    );
}

#[tokio::test]
async fn a_call_that_never_leaves_its_queue_is_not_in_the_journal() {
    let (server, journal) = (
        Server::scripted(&[(200, "")]).await,
        Arc::new(Mutex::new(Vec::new())),
    );
    let entries = journal.clone();
    let write = move |request: Request| {
        entries
            .lock()
            .unwrap()
            .push(request.url().path().to_owned());
        ready(Ok::<_, BoxError>(request))
    };
    let pacing = Pacing::new().at_most(1, ms(60_000)).max_wait(ms(1_000));
    let client = builder(quick().pacing(pacing))
        .before_attempt(write)
        .build()
        .unwrap();
    let post = |path| client.post(format!("{}{path}", server.url)).send();
    post("a").await.unwrap();
    assert_eq!(end(&post("b").await), Some((Deferred, 0)));
    assert_eq!(*journal.lock().unwrap(), ["/a"]);
}

#[tokio::test]
async fn a_fallback_gets_its_own_key_path_and_body_and_its_refusal_is_still_proof() {
    let (primary, fallback) = (
        Server::scripted(&[(429, "")]).await,
        Server::scripted(&[(429, ""), (200, "")]).await,
    );
    let other = fallback.url.clone();
    let adapt = move |mut request: Request| {
        if request.url().as_str().starts_with(&other) {
            request.url_mut().set_path("/other");
            request
                .headers_mut()
                .append("authorization", "b".parse().unwrap());
            *request.body_mut() = Some("model=b".into());
        }
        ready(Ok::<_, BoxError>(request))
    };
    let endpoints = Endpoints::new([&primary.url])
        .unwrap()
        .fallback([&fallback.url])
        .unwrap();
    let policy = quick()
        .endpoints(endpoints)
        .not_applied_statuses([StatusCode::TOO_MANY_REQUESTS]);
    let client = builder(policy).before_attempt(adapt).build().unwrap();
    let result = client
        .post(&primary.url)
        .header("authorization", "a")
        .body("model=a")
        .send()
        .await;
    assert_eq!(end(&result), Some((Success, 4)));
    assert_eq!(primary.lines(), ["POST / model=a"; 2]);
    assert_eq!(fallback.lines(), ["POST /other model=b"; 2]);
    assert_eq!(fallback.header("authorization"), ["b"; 2]);
}

#[tokio::test]
async fn a_hook_that_fails_or_hangs_leaves_the_request_unsent() {
    let server = Server::scripted(&[(200, "")]).await;
    let hook = async |request: Request| match request.url().path() {
        "/fails" => Err::<_, BoxError>("the disk is full".into()),
        "/for-good" => Err(NotSent::permanent("no such key").into()),
        _ => pending().await,
    };
    for has_token in [false, true] {
        let client = builder(quick()).before_attempt(hook).build().unwrap();
        for (path, ended) in [
            ("fails", (RetryExhausted, 4)),
            ("for-good", (PermanentFailure, 1)),
            ("hangs", (DeadlineExceeded, 1)),
        ] {
            let total = ms(if path == "hangs" { 200 } else { 30_000 });
            let mut request = client.post(format!("{}{path}", server.url));
            request = request.overrides(tower_safe_retry::Overrides::new().total_timeout(total));
            if has_token {
                request = request.bearer(&logging_in(&server.url, numbered).0);
            }
            let error = request.send().await.unwrap_err();
            assert_eq!(
                (end(&error), error.report().may_have_applied()),
                (Some(ended), false),
                "{path}"
            );
        }
    }
    assert!(server.lines().is_empty());
}

#[tokio::test]
async fn a_call_that_is_polled_again_after_its_time_is_up_is_not_sent_after_its_hook() {
    let server = Server::scripted(&[(200, "")]).await;
    let slow = async |request: Request| {
        sleep(ms(10)).await;
        Ok::<_, BoxError>(request)
    };
    let client = builder(quick().total_timeout(ms(20)))
        .before_attempt(slow)
        .build()
        .unwrap();
    // The late request would find this connection open.
    let patient = client
        .get(&server.url)
        .overrides(Overrides::new().total_timeout(ms(60_000)));
    patient.send().await.unwrap();

    let mut call = pin!(client.post(&server.url).send());
    assert!(call.as_mut().now_or_never().is_none());
    sleep(ms(50)).await;
    let report = call.await.unwrap_err().report().clone();
    assert_eq!(
        (report.outcome(), report.may_have_applied()),
        (DeadlineExceeded, false)
    );
}

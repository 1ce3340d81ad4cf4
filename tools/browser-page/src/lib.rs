//! The tests that `browser` runs in a page and in a worker. Its server is on another origin.

#![cfg(target_os = "unknown")]

use std::time::Duration;

use futures_util::future::join_all;
use http::Method;
use reqwest::multipart::Form;
use tower::{BoxError, ServiceExt, service_fn};
use tower_safe_retry::reqwest_0_13::{Client, RetryRequest};
use tower_safe_retry::{
    Backoff, BearerLayer, ErrorKind, Outcome, Pacing, Policy, Report, SafeRetry, Token,
};
use wasm_bindgen::prelude::wasm_bindgen;

#[wasm_bindgen]
extern "C" {
    /// Tells the runner a line of the result.
    fn tell(line: &str);
}

/// A path of the server, which gives its `answers` in turn and then repeats the last.
struct Script {
    origin: String,
    url: String,
}

/// What the server has got.
struct Seen {
    millisecond: u64,
    authorization: String,
    body: String,
}

impl Script {
    fn new(origin: &str, answers: &str) -> Self {
        let (origin, name) = (origin.to_owned(), js_sys::Math::random());
        Self {
            url: format!("{origin}/script/{name}/{answers}"),
            origin,
        }
    }

    fn request(&self, policy: Policy, method: Method) -> RetryRequest {
        Client::new(policy).unwrap().request(method, &self.url)
    }

    async fn seen(&self) -> Vec<Seen> {
        let log = reqwest::get(self.url.replace("/script/", "/seen/"))
            .await
            .unwrap();
        let read = |line: &str| {
            let [time, authorization, body] =
                line.splitn(3, '|').collect::<Vec<_>>().try_into().unwrap();
            Seen {
                millisecond: time.parse().unwrap(),
                authorization: authorization.into(),
                body: body.into(),
            }
        };
        log.text().await.unwrap().lines().map(read).collect()
    }
}

fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

fn quick() -> Policy {
    Policy::new().backoff(Backoff::constant(ms(10)))
}

fn end(report: &Report) -> (Outcome, u32) {
    (report.outcome(), report.attempts())
}

async fn a_503_is_retried_after_its_wait_with_the_same_body(origin: &str) {
    let script = Script::new(origin, "503:1,200");
    let (response, report) = script
        .request(quick(), Method::PUT)
        .body("ünïcode")
        .send_with_report()
        .await
        .unwrap();
    assert_eq!(
        (end(&report), &*response.text().await.unwrap()),
        ((Outcome::Success, 2), "answer")
    );
    let seen = script.seen().await;
    assert!(seen[1].millisecond - seen[0].millisecond >= 1_000);
    assert!(seen.iter().all(|it| it.body == "ünïcode"));
}

async fn a_post_is_sent_once_unless_it_has_a_key(origin: &str) {
    let script = Script::new(origin, "503");
    let (response, report) = script
        .request(quick(), Method::POST)
        .send_with_report()
        .await
        .unwrap();
    assert_eq!(
        (response.status().as_u16(), end(&report)),
        (503, (Outcome::NotIdempotent, 1))
    );
    assert_eq!(script.seen().await.len(), 1);

    let keyed = Script::new(origin, "503,200")
        .request(quick(), Method::POST)
        .header("idempotency-key", "a");
    assert_eq!(
        end(&keyed.send_with_report().await.unwrap().1),
        (Outcome::Success, 2)
    );
}

async fn a_network_error_is_transient_and_proves_nothing(origin: &str) {
    let script = Script::new(origin, "hidden,200");
    let error = script
        .request(quick().retry_unsent(true), Method::POST)
        .send()
        .await
        .unwrap_err();
    assert_eq!(
        (end(error.report()), error.report().may_have_applied()),
        ((Outcome::NotIdempotent, 1), true)
    );
    assert_eq!(script.seen().await.len(), 1);

    let read = Script::new(origin, "hidden,200").request(quick(), Method::GET);
    assert_eq!(
        end(&read.send_with_report().await.unwrap().1),
        (Outcome::Success, 2)
    );
}

async fn a_silent_server_times_out(origin: &str) {
    let script = Script::new(origin, "hang");
    let error = script
        .request(
            quick().attempt_timeout(ms(200)).max_attempts(2),
            Method::GET,
        )
        .send()
        .await
        .unwrap_err();
    assert_eq!(
        (end(error.report()), error.kind()),
        ((Outcome::RetryExhausted, 2), Some(ErrorKind::Timeout))
    );

    let error = script
        .request(quick().max_attempts(1), Method::GET)
        .timeout(ms(200))
        .send()
        .await
        .unwrap_err();
    assert_eq!(error.kind(), Some(ErrorKind::Timeout));
    let endless = script
        .request(quick().total_timeout(ms(300)), Method::POST)
        .timeout(Duration::MAX);
    assert_eq!(
        endless.send().await.unwrap_err().report().outcome(),
        Outcome::DeadlineExceeded
    );
}

async fn a_paced_batch_keeps_to_its_limit_and_gets_past_refusals(origin: &str) {
    let script = Script::new(origin, "200,429,429,200");
    let client = Client::new(quick().pacing(Pacing::new().at_most(5, ms(400)))).unwrap();
    let start = js_sys::Date::now();
    let answers = join_all((0..18).map(|_| client.get(&script.url).send())).await;
    assert!(answers.into_iter().all(|it| it.unwrap().status() == 200));
    assert!(js_sys::Date::now() - start >= 1_195.0);
    assert_eq!(script.seen().await.len(), 20);
}

async fn a_request_of_other_code_is_retried(origin: &str) {
    let request = reqwest::Client::new()
        .get(Script::new(origin, "503,200").url)
        .fetch_credentials_omit();
    let response = Client::new(quick())
        .unwrap()
        .execute(request.build().unwrap())
        .await;
    assert_eq!(response.unwrap().status(), 200);
}

async fn a_multipart_form_is_sent_once(origin: &str) {
    let request = Script::new(origin, "503,200").request(quick(), Method::PUT);
    let (_, report) = request
        .multipart(Form::new().text("a", "b"))
        .send_with_report()
        .await
        .unwrap();
    assert_eq!(end(&report), (Outcome::BodyNotReplayable, 1));
}

async fn a_login_and_a_hook_may_fetch(origin: &str) {
    let (script, tokens) = (Script::new(origin, "401,200"), Script::new(origin, "200"));
    let fetch = move || {
        let url = tokens.url.clone();
        async { reqwest::get(url).await?.text().await }
    };
    let (login, logins) = (fetch.clone(), std::sync::atomic::AtomicU32::new(0));
    let bearer = BearerLayer::new(&script.origin, move || {
        let (token, number) = (
            login(),
            logins.fetch_add(1, std::sync::atomic::Ordering::Relaxed),
        );
        async move { Ok::<_, BoxError>(Token::new(format!("{}-{number}", token.await?))) }
    });
    let client = Client::builder(quick())
        .bearer(bearer)
        .before_attempt(move |mut request| {
            let body = fetch();
            async {
                *request.body_mut() = Some(body.await?.into());
                Ok::<_, BoxError>(request)
            }
        });
    assert_eq!(
        client
            .build()
            .unwrap()
            .put(&script.url)
            .send()
            .await
            .unwrap()
            .status(),
        200
    );
    let seen = script
        .seen()
        .await
        .into_iter()
        .map(|it| format!("{} {}", it.authorization, it.body));
    assert_eq!(
        Vec::from_iter(seen),
        ["Bearer answer-0 answer", "Bearer answer-1 answer"]
    );
}

async fn the_layer_and_run_take_futures_that_are_not_send(origin: &str) {
    let script = Script::new(origin, "503,200,503,200");
    let service = service_fn(async |request: http::Request<()>| {
        let status = reqwest::get(request.uri().to_string()).await?.status();
        Ok::<_, BoxError>(http::Response::builder().status(status).body(())?)
    });
    let answer = SafeRetry::new(service, quick())
        .oneshot(http::Request::get(&script.url).body(()).unwrap())
        .await;
    assert_eq!(end(Report::of(&answer).unwrap()), (Outcome::Success, 2));

    let get = async || reqwest::get(&script.url).await?.error_for_status();
    assert_eq!(
        end(&quick().run(get, |_| true).await.unwrap().1),
        (Outcome::Success, 2)
    );
}

#[wasm_bindgen]
pub async fn run(origin: String) {
    std::panic::set_hook(Box::new(|panic| tell(&format!("failed: {panic}"))));
    macro_rules! tests {
        ($($name:ident)+) => {$(
            $name(&origin).await;
            tell(concat!("ok: ", stringify!($name)));
        )+};
    }
    tests! {
        a_503_is_retried_after_its_wait_with_the_same_body
        a_post_is_sent_once_unless_it_has_a_key
        a_network_error_is_transient_and_proves_nothing
        a_silent_server_times_out
        a_paced_batch_keeps_to_its_limit_and_gets_past_refusals
        a_request_of_other_code_is_retried
        a_multipart_form_is_sent_once
        a_login_and_a_hook_may_fetch
        the_layer_and_run_take_futures_that_are_not_send
    }
    tell("done");
}

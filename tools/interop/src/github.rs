//! octocrab against a server that answers as GitHub does.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use axum::extract::State;
use http::{HeaderMap, Method, Response};
use serde_json::{Value, json};
use tower_safe_retry::{Backoff, BufferResponseLayer, FixedBodyLayer, Policy, SafeRetryLayer};

use crate::clients;
use crate::relay::Relay;

#[derive(Default)]
struct Api {
    gets: u32,
    /// Until when a limit holds. A request before then would risk a ban.
    limited_until: Option<SystemTime>,
    early_requests: u32,
    issues: Vec<String>,
}

async fn answer(
    State(api): State<Arc<Mutex<Api>>>,
    method: Method,
    headers: HeaderMap,
    body: String,
) -> Response<String> {
    // Both come from octocrab's default stack.
    assert!(headers["authorization"] == "Bearer token" && headers.contains_key("user-agent"));
    let (api, now) = (&mut *api.lock().unwrap(), SystemTime::now());
    api.early_requests += u32::from(api.limited_until.is_some_and(|until| now < until));
    let response = Response::builder().header("content-type", "application/json");
    if method == Method::POST {
        api.issues.push(body);
        return response
            .status(201)
            .body(json!({"number": api.issues.len()}).to_string())
            .unwrap();
    }
    api.gets += 1;
    let reset = now.duration_since(UNIX_EPOCH).unwrap().as_secs() + 3;
    let response = response.header("x-ratelimit-reset", reset);
    let secondary = "You have exceeded a secondary rate limit.";
    let (response, until, message) = match api.gets {
        3 => (
            response.header("x-ratelimit-remaining", 0),
            UNIX_EPOCH + Duration::from_secs(reset),
            "API rate limit exceeded",
        ),
        11 => (
            response
                .header("x-ratelimit-remaining", 4_000)
                .header("retry-after", 2),
            now + Duration::from_secs(2),
            secondary,
        ),
        19 => (
            response.header("x-ratelimit-remaining", 4_000),
            now + Duration::from_secs(60),
            secondary,
        ),
        _ => {
            return response
                .body(json!({"login": "octocat"}).to_string())
                .unwrap();
        }
    };
    api.limited_until = Some(until);
    response
        .status(403)
        .body(json!({"message": message}).to_string())
        .unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn both_kinds_of_rate_limit_are_waited_out_and_no_post_is_applied_twice() {
    let (api, listener) = (
        Arc::<Mutex<Api>>::default(),
        tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(),
    );
    let relay = Relay::start(&format!("http://{}", listener.local_addr().unwrap()), 4).await;
    tokio::spawn(
        axum::serve(
            listener,
            axum::Router::new().fallback(answer).with_state(api.clone()),
        )
        .into_future(),
    );

    let policy = Policy::github()
        .backoff(Backoff::constant(Duration::from_millis(20)))
        .attempt_timeout(Duration::from_secs(3));
    let retry =
        FixedBodyLayer::new(SafeRetryLayer::new(policy)).buffer(BufferResponseLayer::new(1 << 20));
    let github = clients::octocrab(&relay.url, "token", retry).unwrap();

    let mut created = 0;
    for number in 0..30 {
        let user: Value = github.get("/user", None::<&()>).await.unwrap();
        assert_eq!(user["login"], "octocat");
        let issue = github
            .post::<_, Value>("/repos/o/r/issues", Some(&json!({"title": number})))
            .await;
        created += usize::from(issue.is_ok());
    }
    let api = api.lock().unwrap();
    println!(
        "{} faults; {created} of 30 POSTs succeeded, {} were applied",
        relay.faults_of_every_kind(),
        api.issues.len()
    );
    assert_eq!(
        (
            api.early_requests,
            api.issues.iter().collect::<HashSet<_>>().len()
        ),
        (0, api.issues.len())
    );
    // One of them has met the relay's 429, which the preset takes as a refusal before any work.
    assert!(api.gets > 30 && created == 23 && api.issues.len() > created);
}

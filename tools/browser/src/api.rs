//! The server that the tests call. A path has a name and its answers, which it gives in turn.
//!
//! An answer is a status, perhaps with `:` and a `Retry-After`; or `hang`; or `hidden`, which lacks the headers
//! of CORS, so that the browser reports a network error.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get};
use tokio::time::Instant;

const CORS: [(&str, &str); 5] = [
    ("access-control-allow-origin", "*"),
    ("access-control-allow-methods", "*"),
    ("access-control-allow-headers", "*, authorization"),
    ("access-control-expose-headers", "retry-after"),
    ("cache-control", "no-store"),
];

/// For each name, a line for each request.
type Log = Arc<Mutex<HashMap<String, Vec<String>>>>;
type Script = Path<(String, String)>;

pub fn router() -> Router {
    let start = Instant::now();
    let script = async move |State(log): State<Log>,
                             Path((name, answers)): Script,
                             headers: HeaderMap,
                             body: String| {
        let token = headers
            .get("authorization")
            .map_or("", |it| it.to_str().unwrap());
        let number = {
            let mut log = log.lock().unwrap();
            let lines = log.entry(name).or_default();
            lines.push(format!("{}|{token}|{body}", start.elapsed().as_millis()));
            lines.len()
        };
        answer(answers.split(',').take(number).last().unwrap()).await
    };
    let seen = async |State(log): State<Log>, Path((name, _)): Script| {
        (CORS, log.lock().unwrap()[&name].join("\n"))
    };
    Router::new()
        .route(
            "/script/{name}/{answers}",
            any(script).options(async || CORS),
        )
        .route("/seen/{name}/{answers}", get(seen))
        .with_state(Log::default())
}

async fn answer(word: &str) -> Response {
    let status = |code: &str| code.parse::<StatusCode>().unwrap();
    match (word, word.split_once(':')) {
        ("hang", _) => std::future::pending().await,
        ("hidden", _) => StatusCode::OK.into_response(),
        (_, Some((code, wait))) => (status(code), CORS, [("retry-after", wait)]).into_response(),
        _ => (status(word), CORS, "answer").into_response(),
    }
}

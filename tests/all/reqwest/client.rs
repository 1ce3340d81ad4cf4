//! What `Client` does with no set-up.

use std::future::ready;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, Response};
use http_body_util::BodyExt;
use tokio::io::AsyncWriteExt;
use tower::BoxError;
use tower_safe_retry::Outcome::{BodyNotReplayable, PermanentFailure, RetryExhausted, Success};
use tower_safe_retry::{Lookup, Policy, ReconcileLayer, ReplayBody, Report, RequestHead};

use super::ours::{Client, ClientBuilder, ReplayBodyExt};
use super::reqwest::multipart::{Form, Part};
use super::service::end;
use super::{reqwest, reqwest_middleware};
use crate::support::server::{closed_port, raw, read_head, respond, scripted, serve};
use crate::support::{blob, quick};

pub fn builder(policy: Policy) -> ClientBuilder {
    Client::builder(policy).reqwest(|it| it.no_proxy())
}

pub fn client(policy: Policy) -> Client {
    builder(policy).build().unwrap()
}

pub fn headers(pairs: &[(&'static str, &str)]) -> HeaderMap {
    let parse = |(name, value): &(&str, &str)| (name.parse().unwrap(), value.parse().unwrap());
    pairs.iter().map(parse).collect()
}

/// A server on loopback, and the requests that it has read.
#[derive(Clone)]
pub struct Server {
    pub url: String,
    seen: Arc<Mutex<Vec<(Parts, Bytes)>>>,
}

impl Server {
    /// It gives the status and the `Location` that `answer` has for a request's number and head.
    pub async fn start(
        answer: impl Fn(usize, &Parts) -> (u16, String) + Send + Sync + 'static,
    ) -> Self {
        let (seen, answer) = (Arc::<Mutex<Vec<_>>>::default(), Arc::new(answer));
        let log = seen.clone();
        let url = serve(move |number, request| {
            let (log, answer, (head, body)) = (log.clone(), answer.clone(), request.into_parts());
            async move {
                let ((status, location), body) =
                    (answer(number, &head), body.collect().await?.to_bytes());
                log.lock().unwrap().push((head, body));
                let mut response = respond(status, "answer")?;
                if !location.is_empty() {
                    response.headers_mut().insert("location", location.parse()?);
                }
                Ok(response)
            }
        });
        Self {
            url: url.await,
            seen,
        }
    }

    /// Request N gets answer N, and the last one repeats.
    pub async fn scripted(script: &[(u16, &str)]) -> Self {
        let script: Vec<_> = script.iter().map(|it| (it.0, it.1.to_owned())).collect();
        Self::start(move |number, _| script[number.min(script.len() - 1)].clone()).await
    }

    /// The method, the target and the body of each request.
    pub fn lines(&self) -> Vec<String> {
        let line = |(head, body): &(Parts, Bytes)| {
            let line = format!(
                "{} {} {}",
                head.method,
                head.uri,
                String::from_utf8_lossy(body)
            );
            line.trim_end().to_owned()
        };
        self.seen.lock().unwrap().iter().map(line).collect()
    }

    /// This header of each request, or nothing.
    pub fn header(&self, name: &str) -> Vec<String> {
        let value = |(head, _): &(Parts, _)| {
            head.headers
                .get(name)
                .map_or("", |it| it.to_str().unwrap())
                .to_owned()
        };
        self.seen.lock().unwrap().iter().map(value).collect()
    }

    pub fn take(&self) -> Vec<(Parts, Bytes)> {
        std::mem::take(&mut self.seen.lock().unwrap())
    }
}

/// Connection N reads a head and gets `reply` N, the last one repeating. Returns the URL and the heads.
pub async fn replying(replies: Vec<Vec<u8>>) -> (String, Arc<Mutex<Vec<String>>>) {
    let heads = Arc::<Mutex<Vec<String>>>::default();
    let log = heads.clone();
    let url = raw(move |number, mut stream| {
        let (log, reply) = (log.clone(), replies[number.min(replies.len() - 1)].clone());
        async move {
            let head = read_head(&mut stream).await;
            log.lock().unwrap().push(head);
            stream.write_all(&reply).await
        }
    });
    (url.await, heads)
}

pub fn reply(status: &str, length: usize, more: &str, body: &[u8]) -> Vec<u8> {
    let head =
        format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {length}\r\n{more}\r\n");
    [head.as_bytes(), body].concat()
}

#[tokio::test]
async fn each_way_to_build_a_request_is_repeated_exactly() {
    let (client, file) = (client(quick()), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, "from a file").unwrap();
    let (server, pairs) = (
        Server::start(|number, _| ([503, 200][number % 2], String::new())).await,
        [("a", "b c")],
    );
    let put = || client.put(&server.url);
    for (request, line) in [
        (put().json(&pairs), r#"PUT / [["a","b c"]]"#),
        (put().form(&pairs).query(&pairs), "PUT /?a=b+c a=b+c"),
        (put().body("other").file(file.path()), "PUT / from a file"),
        (put().file(file.path()).body("last"), "PUT / last"),
        (
            put().multipart(Form::new().text("a", "b")),
            "name=\"a\"\r\n\r\nb",
        ),
    ] {
        assert_eq!(end(&request.send().await), Some((Success, 2)));
        let lines = server.lines();
        assert!(lines[0].contains(line) && lines[0] == lines[1], "{lines:?}");
        server.take();
    }
}

#[tokio::test]
async fn a_multipart_form_above_the_replay_limit_is_sent_whole_but_once() {
    let (url, record) = scripted(&[503]).await;
    let form = Form::new().part("file", Part::bytes(blob(5_000, 1).to_vec()));
    let result = client(quick().replay_limit(1_000))
        .put(url)
        .multipart(form)
        .send()
        .await;
    assert_eq!(end(&result), Some((BodyNotReplayable, 1)));
    assert!(record.bodies()[0].len() > 5_000);
}

#[tokio::test]
async fn a_bad_url_header_or_body_is_an_error_with_nothing_sent() {
    let (client, server) = (client(quick()), Server::scripted(&[(200, "")]).await);
    let post = || client.post(&server.url);
    for request in [
        client.post("no url"),
        client.post("ftp://example.test/"),
        post().header("a\n", "b"),
        post().header("a", "b\n"),
        post().json(&std::collections::HashMap::from([((1, 2), 3)])),
        post().query(&[[[1]]]),
        post().file("/no/such/file"),
    ] {
        let error = request.send().await.unwrap_err();
        assert_eq!(error.report().outcome(), PermanentFailure);
        assert!(!error.report().may_have_applied(), "{error:?}");
    }
    assert!(server.lines().is_empty());
}

#[tokio::test]
async fn a_post_that_never_connected_is_retried_also_after_a_reload() {
    let (client, (closed, _socket)) = (client(quick()), closed_port());
    for attempts in [4, 2] {
        let error = client
            .post(&closed)
            .body("amount=10")
            .send()
            .await
            .unwrap_err();
        assert_eq!(end(&error), Some((RetryExhausted, attempts)));
        assert!(!error.report().may_have_applied());
        client.layer().reload(quick().max_attempts(2));
    }
}

#[tokio::test]
async fn an_answer_that_breaks_is_retried_unless_its_write_cannot_go_again() {
    let replies = || {
        vec![
            reply("200 OK", 5, "", b"wh"),
            reply("200 OK", 5, "", b"whole"),
        ]
    };
    let response = client(quick())
        .get(replying(replies()).await.0)
        .send()
        .await
        .unwrap();
    assert_eq!(
        (end(&response), response.content_length()),
        (Some((Success, 2)), Some(5))
    );
    assert_eq!(response.text().await.unwrap(), "whole");

    let (url, heads) = replying(replies()).await;
    let response = client(quick()).post(url).send().await.unwrap();
    assert_eq!(
        (response.status().as_u16(), heads.lock().unwrap().len()),
        (200, 1)
    );
    assert!(response.text().await.is_err());
}

#[tokio::test]
async fn a_large_download_is_resumed_from_its_first_url() {
    let (data, etag) = (blob(3 << 20, 1), "etag: \"v1\"\r\n");
    let (length, half) = (data.len(), 2 << 20);
    let range = format!(
        "{etag}content-range: bytes {half}-{}/{length}\r\n",
        length - 1
    );
    let parts = vec![
        reply("200 OK", length, etag, &data[..half]),
        reply("206 Partial", length - half, &range, &data[half..]),
    ];
    let (storage, heads) = replying(parts).await;
    let server = Server::start(move |number, _| (302, format!("{storage}?link={number}"))).await;

    let response = client(quick()).get(&server.url).send().await.unwrap();
    assert!(response.bytes().await.unwrap() == data);
    let rest = &heads.lock().unwrap()[1];
    assert!(
        rest.starts_with("GET /?link=1 ") && rest.contains(&format!("range: bytes={half}-")),
        "{rest}"
    );
}

#[tokio::test]
async fn a_preset_reads_the_body_that_it_needs() {
    let bodies = [
        "<Error><Code>InternalError</Code></Error>",
        "<CopyObjectResult/>",
    ];
    let url = serve(move |number, _| ready(respond(200, bodies[number]))).await;
    let copy = client(Policy::s3())
        .put(url)
        .header("x-amz-copy-source", "/a/b");
    assert_eq!(end(&copy.send().await), Some((Success, 2)));
}

#[tokio::test]
async fn a_write_in_doubt_is_looked_up() {
    let found = |_: &RequestHead, _: &Report| {
        ready(Ok::<_, BoxError>(Lookup::Applied(
            Response::new("paid").into(),
        )))
    };
    let client = builder(quick()).reconcile(ReconcileLayer::new(quick(), found));
    let response = client
        .build()
        .unwrap()
        .post(scripted(&[504]).await.0)
        .send()
        .await;
    assert_eq!(response.unwrap().text().await.unwrap(), "paid");
}

#[tokio::test]
async fn default_headers_yield_to_those_of_a_request() {
    let defaults = headers(&[("x-a", "default"), ("x-b", "default")]);
    let (client, server) = (
        builder(quick()).default_headers(defaults),
        Server::scripted(&[(200, "")]).await,
    );
    client
        .build()
        .unwrap()
        .get(&server.url)
        .header("x-a", "own")
        .send()
        .await
        .unwrap();
    assert_eq!(
        [server.header("x-a"), server.header("x-b")],
        [["own"], ["default"]]
    );
}

#[test]
fn a_credential_among_reqwests_default_headers_is_an_error() {
    for name in ["authorization", "x-api-key", "cookie"] {
        let with_key =
            builder(quick()).reqwest(move |it| it.default_headers(headers(&[(name, "s3cret")])));
        let error = with_key.build().unwrap_err();
        let text = format!("{error} {error:?}");
        assert!(
            text.contains("our `ClientBuilder::default_headers`")
                && text.contains(name)
                && !text.contains("s3cret"),
            "{text}"
        );
    }
}

#[tokio::test]
async fn it_is_the_last_middleware() {
    let server = Server::scripted(&[(503, ""), (307, "/b"), (200, "")]).await;
    let stack = reqwest_middleware::ClientBuilder::new(
        reqwest::Client::builder().no_proxy().build().unwrap(),
    );
    let request = stack
        .with(client(quick()))
        .build()
        .post(&server.url)
        .replay_body(ReplayBody::from("x"));
    let result = request
        .with_extension(tower_safe_retry::Idempotency::Idempotent)
        .send()
        .await;
    assert_eq!(end(&result), Some((Success, 3)));
    assert_eq!(server.lines(), ["POST / x", "POST / x", "POST /b x"]);
}

#[tokio::test]
async fn send_with_report_has_a_report_for_a_first_success_too() {
    for (statuses, expected) in [
        (&[200][..], (Success, 1)),
        (&[503, 200], (Success, 2)),
        (&[404], (PermanentFailure, 1)),
    ] {
        let (url, _) = scripted(statuses).await;
        let (_, report) = client(quick()).get(url).send_with_report().await.unwrap();
        assert_eq!((report.outcome(), report.attempts()), expected);
    }
}

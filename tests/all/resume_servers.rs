//! Resuming from servers that do not follow the book.

use std::future::ready;
use std::io;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures_util::stream;
use http::{Request, Response};
use proptest::prelude::*;
use tokio::time::Instant;
use tower::{BoxError, ServiceBuilder, ServiceExt, service_fn};
use tower_safe_retry::Outcome::{PermanentFailure, RetryExhausted};
use tower_safe_retry::{Error, ReplayBody, ResumeLayer, SafeRetryLayer};

use crate::support::{RequestExt, blob, check, drain, get, ms, pieces, steady, streamed};

const SIZE: usize = 100_000;
const TAG: (&str, &str) = ("etag", "\"v1\"");
const OLD: [(&str, &str); 2] = [
    ("date", "Sun, 01 Mar 2026 10:00:00 GMT"),
    ("last-modified", "Sun, 01 Feb 2026 10:00:00 GMT"),
];

/// How the server answers one request.
#[derive(Clone, Debug, Default)]
struct Reply {
    headers: Vec<(&'static str, &'static str)>,
    /// The seed of the object's bytes.
    version: u64,
    status: Option<u16>,
    shift: isize,
    at_most: Option<usize>,
    cut_after: Option<usize>,
    is_chunked: bool,
}

impl Reply {
    fn with(headers: &[(&'static str, &'static str)]) -> Self {
        Self {
            headers: headers.to_vec(),
            ..Self::default()
        }
    }

    fn cut(self, after: usize) -> Self {
        Self {
            cut_after: Some(after),
            ..self
        }
    }

    fn status(self, status: u16) -> Self {
        Self {
            status: Some(status),
            ..self
        }
    }

    fn chunked(self) -> Self {
        Self {
            is_chunked: true,
            ..self
        }
    }

    fn answer(&self, range: &str) -> Result<Response<ReplayBody>, BoxError> {
        let mut body = blob(SIZE, self.version);
        let mut response = Response::builder().status(self.status.unwrap_or(200));
        if let (Some((first, last)), None) = (range.split_once('-'), self.status) {
            let start = first
                .parse::<usize>()?
                .saturating_add_signed(self.shift)
                .min(SIZE - 1);
            let end = last.parse().map_or(SIZE, |last: usize| last + 1);
            let end = end.min(start + self.at_most.unwrap_or(SIZE)).max(start + 1);
            body = body.slice(start..end);
            let range = format!("bytes {start}-{}/{SIZE}", end - 1);
            response = response.status(206).header("content-range", range);
        }
        if !self.is_chunked {
            response = response.header("content-length", body.len());
        }
        for (name, value) in &self.headers {
            response = response.header(*name, *value);
        }
        let is_cut = self.cut_after.is_some_and(|after| after <= body.len());
        body.truncate(self.cut_after.unwrap_or(SIZE));
        let mut frames = pieces(&body, 3_000);
        frames.extend(is_cut.then(|| Err(io::Error::from(io::ErrorKind::ConnectionReset).into())));
        Ok(response.body(streamed(stream::iter(frames)))?)
    }
}

/// Answers request N with reply N, the last one repeating, and notes the ranges asked for.
#[derive(Clone)]
struct Server(Arc<Mutex<(Vec<Reply>, Vec<String>)>>);

impl Server {
    fn new(replies: impl Into<Vec<Reply>>) -> Self {
        Self(Arc::new(Mutex::new((replies.into(), Vec::new()))))
    }

    fn answer<B>(&self, request: &Request<B>) -> Result<Response<ReplayBody>, BoxError> {
        let range = request
            .headers()
            .get("range")
            .map_or(Ok(""), |range| range.to_str())?;
        let (replies, asked) = &mut *self.0.lock().unwrap();
        asked.push(range.replace("bytes=", ""));
        replies[asked.len().min(replies.len()) - 1].answer(&asked[asked.len() - 1])
    }

    fn asked(&self) -> Vec<String> {
        self.0.lock().unwrap().1.clone()
    }

    async fn download(&self, request: Request<ReplayBody>) -> (Bytes, Option<Error>) {
        let server = self.clone();
        let stack = ServiceBuilder::new()
            .layer(ResumeLayer::new(steady()))
            .layer(SafeRetryLayer::new(steady()))
            .service(service_fn(move |request| ready(server.answer(&request))));
        let (bytes, error) = drain(stack.oneshot(request).await.unwrap()).await;
        (bytes.into(), error)
    }
}

/// The error of a download, if it has one. Either way, what arrived must be right.
async fn error_of(request: Request<ReplayBody>, replies: impl Into<Vec<Reply>>) -> Option<Error> {
    let (bytes, error) = Server::new(replies).download(request).await;
    assert!(blob(SIZE, 0).starts_with(&bytes) && (error.is_some() || bytes.len() == SIZE));
    error
}

fn tagged() -> Reply {
    Reply::with(&[TAG])
}

fn identity() -> Request<ReplayBody> {
    get().header("accept-encoding", "identity")
}

#[tokio::test(start_paused = true)]
async fn only_an_answer_that_shows_the_same_version_is_appended() {
    let bare = |tag| Reply::with(&[OLD[0], OLD[1], ("etag", tag)]);
    let coded = |coding| Reply::with(&[TAG, ("content-encoding", coding)]);
    let dated_gzip = Reply::with(&[OLD[0], OLD[1], ("content-encoding", "gzip")]);
    let other_bytes = Reply {
        version: 1,
        ..Reply::with(&OLD)
    };
    for (first, second, is_appended) in [
        (tagged(), tagged().status(200), true),
        (tagged(), tagged().status(200).chunked(), true),
        (
            tagged(),
            Reply {
                shift: -4_096,
                ..tagged()
            },
            true,
        ),
        (Reply::with(&OLD), Reply::with(&OLD).status(200), true),
        (Reply::with(&OLD), other_bytes.status(200), false),
        (bare("0x8D9A"), bare("0x8D9A"), true),
        (bare("0x8D9A"), bare("0x8D9B"), false),
        (bare("0x8D9A"), Reply::with(&OLD), false),
        (bare("W/\"a\""), bare("W/\"a\""), false),
        (
            Reply::with(&[("etag", "1")]),
            Reply::with(&[("etag", "1")]),
            false,
        ),
        (coded("gzip"), tagged(), true),
        (coded("gzip"), coded("GZip"), true),
        (coded("gzip"), coded("br"), false),
        (coded("gzip"), tagged().status(200), false),
        (dated_gzip, Reply::with(&OLD), false),
    ] {
        let story = format!("{first:?}, then {second:?}");
        let outcome = error_of(get(), [first.cut(10_000), second])
            .await
            .map(|error| error.report().outcome());
        assert_eq!(
            outcome,
            (!is_appended).then_some(PermanentFailure),
            "{story}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_callers_range_is_cut_out_of_an_answer_that_has_the_whole_object() {
    let server = Server::new([tagged().cut(50), tagged().status(200)]);
    let (bytes, error) = server
        .download(get().header("range", "bytes=5000-9999"))
        .await;
    assert!(error.is_none() && bytes == blob(SIZE, 0).slice(5_000..10_000));
}

#[tokio::test(start_paused = true)]
async fn the_error_names_a_status_that_refuses_the_rest() {
    for status in [302, 401, 403, 404, 410, 416] {
        let error = error_of(get(), [tagged().cut(10), tagged().status(status)])
            .await
            .unwrap();
        let message = error.to_string();
        assert!(
            message.contains(&format!("HTTP {status}")) && !message.contains("changed"),
            "{message}"
        );
        assert_eq!(error.report().outcome(), PermanentFailure);
    }
}

#[tokio::test(start_paused = true)]
async fn tiny_ranges_are_bounded_and_backed_off_and_useful_ones_are_not() {
    for (size, requests, slept, outcome) in
        [(1, 12, 300, Some(RetryExhausted)), (1_024, 99, 100, None)]
    {
        let short = Reply {
            at_most: Some(size),
            ..tagged()
        };
        let (server, started) = (Server::new([tagged().cut(1), short]), Instant::now());
        let error = server.download(get()).await.1;
        assert_eq!(error.map(|error| error.report().outcome()), outcome);
        assert_eq!(
            (server.asked().len(), started.elapsed()),
            (requests, ms(slept))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_chunked_download_needs_a_strong_tag_and_a_request_for_identity() {
    let gzip = Reply::with(&[TAG, ("content-encoding", "gzip")]);
    for (request, first, second, is_resumed) in [
        (identity(), tagged(), tagged(), true),
        (identity(), tagged(), tagged().chunked(), true),
        (identity(), tagged(), tagged().status(200).chunked(), true),
        (get(), tagged(), tagged(), false),
        (identity(), Reply::with(&OLD), Reply::with(&OLD), false),
        (identity(), gzip.clone(), gzip, false),
    ] {
        let error = error_of(request, [first.chunked().cut(10_000), second]).await;
        assert_eq!(error.is_none(), is_resumed);
    }
}

#[cfg(feature = "reqwest-0_13")]
#[tokio::test]
async fn reqwest_resumes_a_chunked_download_only_where_its_offsets_are_the_servers() {
    use crate::support::quick;
    use crate::support::server::{reqwest, serve};

    // Other bytes at the same offsets are what a client meets that has decompressed the first part.
    for (version, is_resumed) in [(0, true), (1, false)] {
        let server = Server::new([
            tagged().chunked().cut(30_000),
            Reply {
                version,
                ..tagged()
            },
        ]);
        let origin = server.clone();
        let url = serve(move |_, request| {
            let paced = |body| {
                let frames = http_body_util::BodyStream::new(body);
                streamed(futures_util::StreamExt::then(frames, |frame| async {
                    tokio::time::sleep(ms(1)).await;
                    frame
                }))
            };
            ready(origin.answer(&request).map(|response| response.map(paced)))
        });
        let request = reqwest()
            .get(url.await)
            .header("accept-encoding", "identity");
        let stack = ServiceBuilder::new()
            .layer(ResumeLayer::new(quick()))
            .layer(SafeRetryLayer::new(quick()))
            .service(reqwest());
        let bytes = stack
            .oneshot(request.build().unwrap())
            .await
            .unwrap()
            .bytes()
            .await;
        assert_eq!(bytes.ok(), is_resumed.then(|| blob(SIZE, 0)));
        assert_eq!(server.asked(), ["", "29744-"]);
    }
}

#[test]
#[ignore = "takes over five seconds"]
fn any_server_gives_the_exact_file_or_an_error_in_a_bounded_number_of_requests() {
    let size = || prop::option::of(prop_oneof![1..4usize, 1..3_000usize, 1..SIZE + 1]);
    let reply = (
        prop_oneof![9 => Just(0), 1 => Just(1)],
        prop_oneof![6 => Just(None), 2 => Just(Some(200)), 1 => Just(Some(503))],
        prop_oneof![6 => Just(0), 2 => -5_000..0isize, 1 => 1..50isize],
        (size(), size(), prop::bool::weighted(0.2)),
    );
    let reply = reply.prop_map(
        |(version, status, shift, (at_most, cut_after, is_chunked))| Reply {
            headers: vec![("etag", ["\"v1\"", "\"v2\""][version as usize])],
            version,
            status,
            shift,
            at_most,
            cut_after,
            is_chunked,
        },
    );
    let range = prop::option::weighted(0.3, (0..SIZE / 2, SIZE / 2..SIZE));
    let inputs = (
        0..SIZE,
        any::<bool>(),
        range,
        prop::collection::vec(reply, 1..8),
    );
    let ends = Mutex::new([0, 0]);
    check(
        1_000,
        inputs,
        async |(cut, is_chunked, range, mut replies)| {
            replies.insert(
                0,
                Reply {
                    is_chunked,
                    ..tagged().cut(cut)
                },
            );
            let (request, wanted) = match range {
                Some((first, last)) => (
                    identity().header("range", &format!("bytes={first}-{last}")),
                    blob(SIZE, 0).slice(first..=last),
                ),
                None => (identity(), blob(SIZE, 0)),
            };
            let server = Server::new(replies);
            let (bytes, error) = server.download(request).await;
            assert!(wanted.starts_with(&bytes) && (error.is_some() || bytes == wanted));
            // Two rounds of 4 attempts and 8 short answers, one more for each KiB, and the retries of
            // the seven replies.
            assert!(server.asked().len() <= 2 * 12 + bytes.len() / 1_024 + 7 + 3);
            ends.lock().unwrap()[usize::from(error.is_some())] += 1;
        },
    );
    let ends = ends.into_inner().unwrap();
    assert!(ends.iter().all(|count| *count > 200), "{ends:?}");
}

//! `ResumeLayer`.

use std::future::ready;
use std::io;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, Request, Response};
use http_body_util::BodyExt;
use tokio::time::{Instant, sleep};
use tower::{BoxError, ServiceBuilder, ServiceExt, service_fn};
use tower_http::decompression::DecompressionLayer;
use tower_safe_retry::Outcome::{Deferred, NotIdempotent, PermanentFailure, RetryExhausted};
use tower_safe_retry::{
    Error, Outcome, Policy, ReplayBody, ResumeLayer, ResumedBody, SafeRetryLayer,
};

use crate::composition::gzip;
use crate::support::server::{PROTOCOLS, client, serve};
use crate::support::{
    RequestExt, blob, drain, get, ms, paced, pieces, post, quick, request, steady, streamed,
};

const SIZE: usize = 500_000;

/// How the server answers one request. The default is by the book.
#[derive(Clone, Copy, Default)]
pub struct Act {
    pub cut_after: Option<usize>,
    pub stall_after: Option<usize>,
    pub at_most: Option<usize>,
    pub shift: usize,
    pub status: Option<u16>,
    /// Replaces a header, or removes it if the value is empty.
    pub header: Option<(&'static str, &'static str)>,
}

pub fn cut(after: usize) -> Act {
    Act {
        cut_after: Some(after),
        ..Act::default()
    }
}

fn with(name: &'static str, value: &'static str) -> Act {
    Act {
        header: Some((name, value)),
        ..Act::default()
    }
}

/// Serves ranges of an object, request N by act N, and notes the ranges asked for.
#[derive(Clone)]
pub struct Origin {
    object: Bytes,
    acts: Vec<Act>,
    asked: Arc<Mutex<Vec<String>>>,
}

impl Origin {
    pub fn new(object: Bytes, acts: &[Act]) -> Self {
        Self {
            object,
            acts: acts.to_vec(),
            asked: Arc::default(),
        }
    }

    pub async fn listen(&self) -> String {
        let origin = self.clone();
        serve(move |_, request| ready(origin.answer(request.headers()))).await
    }

    pub fn asked(&self) -> Vec<String> {
        self.asked.lock().unwrap().clone()
    }

    pub fn answer(&self, request: &HeaderMap) -> Result<Response<ReplayBody>, BoxError> {
        let range = request
            .get("range")
            .map_or(Ok(""), |range| range.to_str())?
            .trim_start_matches("bytes=");
        let mut asked = self.asked.lock().unwrap();
        let act = self.acts[asked.len().min(self.acts.len() - 1)];
        assert!(asked.is_empty() || range.is_empty() || request["if-range"] == "\"v1\"");
        asked.push(range.to_owned());

        let (total, mut body) = (self.object.len(), self.object.clone());
        let mut response = Response::builder().header("etag", "\"v1\"");
        if let Some((first, last)) = range.split_once('-').filter(|_| act.status.is_none()) {
            let start = first.parse::<usize>()? + act.shift;
            let end = last
                .parse()
                .map_or(total, |last: usize| last + 1)
                .min(start + act.at_most.unwrap_or(total));
            body = body.slice(start..end);
            response = response.status(206).header(
                "content-range",
                format!("bytes {start}-{}/{total}", end - 1),
            );
        }
        let length = body.len();
        body.truncate(act.cut_after.or(act.stall_after).unwrap_or(length));
        let ending = match act {
            _ if body.len() == length => stream::empty().boxed(),
            Act {
                cut_after: Some(_), ..
            } => paced(
                vec![Err(io::Error::from(io::ErrorKind::ConnectionReset).into())],
                ms(20),
            )
            .boxed(),
            _ => stream::pending().boxed(),
        };
        let mut response = response
            .header("content-length", length)
            .body(streamed(stream::iter(pieces(&body, 8_192)).chain(ending)))?;
        if let Some(status) = act.status {
            *response.status_mut() = status.try_into()?;
        }
        match act.header {
            Some((name, "")) => response.headers_mut().remove(name),
            Some((name, value)) => response.headers_mut().insert(name, value.parse()?),
            None => None,
        };
        Ok(response)
    }
}

async fn open(
    layer: ResumeLayer,
    acts: &[Act],
    request: Request<ReplayBody>,
) -> (ResumedBody, Origin) {
    let origin = Origin::new(blob(SIZE, 1), acts);
    let server = origin.clone();
    let server =
        service_fn(move |request: Request<ReplayBody>| ready(server.answer(request.headers())));
    let stack = ServiceBuilder::new()
        .layer(layer)
        .layer(SafeRetryLayer::new(steady()))
        .service(server);
    (stack.oneshot(request).await.unwrap().into_body(), origin)
}

/// The ranges asked for, and the error if there was one. What arrived must be the object's start.
async fn download(policy: Policy, acts: &[Act]) -> (Vec<String>, Option<Error>) {
    let (mut body, origin) = open(ResumeLayer::new(policy), acts, get()).await;
    let (bytes, error) = drain(&mut body).await;
    assert!(blob(SIZE, 1).starts_with(&bytes));
    assert_eq!(
        error
            .as_ref()
            .map_or(Some(SIZE as u64), Error::bytes_received),
        Some(bytes.len() as u64)
    );
    assert!(body.frame().await.is_none(), "one error, and then the end");
    assert_eq!(http_body::Body::is_end_stream(&body), error.is_none());
    (origin.asked(), error)
}

async fn failure(acts: &[Act]) -> (Outcome, usize) {
    let (asked, error) = download(steady(), acts).await;
    (error.expect("an error").report().outcome(), asked.len())
}

#[tokio::test(start_paused = true)]
async fn it_asks_for_the_rest_after_a_cut_a_stall_or_a_short_range() {
    let (stall, short) = (
        Act {
            stall_after: Some(7),
            ..Act::default()
        },
        Act {
            at_most: Some(1_000),
            ..Act::default()
        },
    );
    let started = Instant::now();
    let (asked, error) = download(
        steady(),
        &[
            cut(100_000),
            stall,
            short,
            short,
            short,
            short,
            Act::default(),
        ],
    )
    .await;
    assert!(error.is_none());
    assert_eq!(
        asked,
        [
            "", "100000-", "100007-", "101007-", "102007-", "103007-", "104007-"
        ]
    );
    assert_eq!(started.elapsed(), ms(20 + 100 + 15_000 + 100));
}

#[tokio::test(start_paused = true)]
async fn a_callers_own_range_keeps_working() {
    let (body, origin) = open(
        ResumeLayer::new(steady()),
        &[cut(50), Act::default()],
        get().header("range", "bytes=100-299"),
    )
    .await;
    assert_eq!(
        body.collect().await.unwrap().to_bytes(),
        blob(SIZE, 1).slice(100..300)
    );
    assert_eq!(origin.asked(), ["100-299", "150-299"]);
}

#[tokio::test(start_paused = true)]
async fn what_is_not_the_rest_of_the_same_version_is_never_appended() {
    for second in [
        Act {
            status: Some(200),
            ..with("etag", "\"v2\"")
        },
        Act {
            status: Some(200),
            ..with("etag", "")
        },
        Act {
            status: Some(200),
            ..with("content-encoding", "gzip")
        },
        Act {
            status: Some(416),
            ..Act::default()
        },
        Act {
            shift: 1,
            ..Act::default()
        },
        with("etag", "\"v2\""),
        with("etag", "W/\"v1\""),
        with("etag", ""),
        with("content-range", "bytes 100-499999/500001"),
        with("content-range", ""),
        with("content-length", "17"),
        with("content-type", "multipart/byteranges; boundary=x"),
        with("content-encoding", "gzip"),
    ] {
        assert_eq!(
            failure(&[cut(100), second]).await,
            (PermanentFailure, 2),
            "{:?}",
            second.header
        );
    }
}

#[tokio::test(start_paused = true)]
async fn it_does_not_ask_without_a_strong_validator_a_length_and_a_get() {
    for header in [("etag", ""), ("etag", "W/\"v1\""), ("content-length", "")] {
        assert_eq!(
            failure(&[Act {
                header: Some(header),
                ..cut(100)
            }])
            .await,
            (PermanentFailure, 1)
        );
    }
    let (body, origin) = open(ResumeLayer::new(steady()), &[cut(100)], post()).await;
    assert_eq!(
        (
            drain(body).await.1.unwrap().report().outcome(),
            origin.asked().len()
        ),
        (NotIdempotent, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_body_that_ends_cleanly_at_the_wrong_length_is_an_error() {
    assert_eq!(
        failure(&[with("content-length", "499999")]).await,
        (PermanentFailure, 1)
    );
    let (body, _) = open(
        ResumeLayer::new(steady().max_attempts(1)),
        &[with("content-length", "500001")],
        get(),
    )
    .await;
    assert_eq!(
        drain(body).await.1.unwrap().report().outcome(),
        RetryExhausted
    );
}

#[tokio::test(start_paused = true)]
async fn only_64_kib_of_progress_renews_the_attempts() {
    assert_eq!(failure(&[cut(100), cut(0)]).await, (RetryExhausted, 4));
    assert_eq!(failure(&[cut(16_383)]).await, (RetryExhausted, 4));
    assert_eq!(failure(&[cut(65_536), cut(0)]).await, (RetryExhausted, 4));
    assert_eq!(
        failure(&[Act {
            stall_after: Some(0),
            ..Act::default()
        }])
        .await,
        (RetryExhausted, 4)
    );
    let (asked, error) = download(steady().max_attempts(2), &[cut(65_536)]).await;
    assert_eq!((asked.len(), error.is_none()), (8, true));
}

#[tokio::test(start_paused = true)]
async fn it_gives_up_when_the_retry_layer_beneath_does() {
    let down = Act {
        status: Some(503),
        ..Act::default()
    };
    assert_eq!(failure(&[cut(100), down]).await, (RetryExhausted, 5));
    assert_eq!(
        failure(&[
            cut(100),
            Act {
                header: Some(("retry-after", "60")),
                ..down
            }
        ])
        .await,
        (Deferred, 2)
    );
}

#[tokio::test(start_paused = true)]
async fn neither_a_slow_reader_nor_the_total_timeout_cuts_a_download_that_moves() {
    let layer = ResumeLayer::new(steady().total_timeout(ms(1_000))).stall_timeout(ms(500));
    let (mut body, origin) = open(layer, &[cut(100_000)], get()).await;
    let mut bytes = Vec::new();
    while let Some(frame) = body.frame().await {
        bytes.extend(frame.unwrap().into_data().unwrap());
        sleep(ms(60_000)).await;
    }
    assert!(bytes == blob(SIZE, 1) && origin.asked().len() == 5);
}

#[tokio::test(start_paused = true)]
async fn the_total_timeout_counts_from_the_first_break_until_there_is_progress() {
    let policy = steady().max_attempts(100).total_timeout(ms(1_000));
    let (body, origin) = open(ResumeLayer::new(policy), &[cut(0)], get()).await;
    sleep(ms(60_000)).await;
    let error = drain(body).await.1.unwrap();
    // Each break takes 20 ms, and a backoff of 100 ms must leave a tenth of the timeout.
    assert_eq!(
        (error.report().outcome(), origin.asked().len()),
        (Outcome::DeadlineExceeded, 8)
    );
}

#[tokio::test]
async fn it_resumes_encoded_bytes_over_real_sockets() {
    let layers = ServiceBuilder::new()
        .layer(ResumeLayer::new(quick()))
        .layer(SafeRetryLayer::new(quick()));
    let (plain, zipped) = (
        blob(SIZE, 1),
        Act {
            header: Some(("content-encoding", "gzip")),
            ..cut(200_000)
        },
    );
    for protocol in PROTOCOLS {
        let url = Origin::new(gzip(&plain), &[zipped]).listen().await;
        let stack = ServiceBuilder::new()
            .layer(DecompressionLayer::new())
            .service(layers.service(client(protocol)));
        let response = tokio::spawn(stack.oneshot(request("GET", &url, "")))
            .await
            .unwrap()
            .unwrap();
        assert_eq!(response.collect().await.unwrap().to_bytes(), plain);
    }
}

#[cfg(feature = "reqwest-0_13")]
#[tokio::test]
async fn it_resumes_for_reqwest_unless_that_has_decompressed() {
    use crate::support::server::reqwest;

    let layers = ServiceBuilder::new()
        .layer(ResumeLayer::new(quick()))
        .layer(SafeRetryLayer::new(quick()));
    let (plain, zipped) = (
        blob(SIZE, 1),
        Act {
            header: Some(("content-encoding", "gzip")),
            ..cut(200_000)
        },
    );
    let by_reqwest = async |origin: &Origin| {
        let url = origin.listen().await;
        let response = layers
            .service(reqwest())
            .oneshot(reqwest().get(&url).build().unwrap())
            .await
            .unwrap();
        assert_eq!(response.url().as_str(), url);
        response.bytes().await
    };
    assert_eq!(
        by_reqwest(&Origin::new(plain.clone(), &[cut(200_000)]))
            .await
            .unwrap(),
        plain
    );
    // reqwest has decompressed this one, so its offsets are not the server's.
    let origin = Origin::new(gzip(&plain), &[zipped]);
    let error = by_reqwest(&origin).await.unwrap_err();
    assert_eq!(
        (
            tower_safe_retry::Report::of(&error).unwrap().outcome(),
            origin.asked().len()
        ),
        (PermanentFailure, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_resume_waits_as_long_as_a_losing_hedge_was_told() {
    let (origin, started) = (
        Origin::new(blob(SIZE, 1), &[cut(9_000), Act::default()]),
        Instant::now(),
    );
    let server = service_fn(move |request: Request<ReplayBody>| {
        let origin = origin.clone();
        async move {
            let attempt = request.extensions().get::<tower_safe_retry::Attempt>();
            if request.headers().contains_key("range") {
                assert!(
                    (ms(20_050)..=ms(22_050)).contains(&started.elapsed()),
                    "{:?}",
                    started.elapsed()
                );
            } else if attempt.is_some() {
                return Ok(Response::builder()
                    .status(429)
                    .header("retry-after", 20)
                    .body("".into())?);
            } else {
                sleep(ms(80)).await;
            }
            origin.answer(request.headers())
        }
    });
    let stack = ServiceBuilder::new()
        .layer(ResumeLayer::new(steady()))
        .layer(SafeRetryLayer::new(steady().hedge_after(ms(50))))
        .service(server);
    assert!(drain(stack.oneshot(get()).await.unwrap()).await.0 == blob(SIZE, 1));
}

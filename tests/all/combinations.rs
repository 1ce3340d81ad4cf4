//! The promises, for any combination of the features that affect when and what is sent.

use std::future::ready;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join;
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body_util::BodyExt;
use proptest::option;
use proptest::prelude::*;
use tokio::time::{Instant, sleep};
use tower::util::BoxCloneSyncService;
use tower::{BoxError, Layer, Service, ServiceExt, service_fn};
use tower_safe_retry::{
    BufferResponseLayer, Overrides, Policy, ReplayBody, Report, ResumeLayer, SafeRetry,
};

use crate::support::{RequestExt, URL, blob, check, drain, ms, pieces, request, steady, streamed};

const SIZE: usize = 4_000;
const ATTEMPTS: usize = 4;

#[derive(Clone, Copy, Debug)]
struct Stack {
    buffers: bool,
    hedge_after: Option<Duration>,
    resumes: bool,
    shared_pause: bool,
    /// The attempt timeout in the request's overrides.
    overrides: Option<Duration>,
    is_stacked: bool,
}

#[derive(Clone, Copy, Debug)]
enum Head {
    Ok,
    Busy(Option<Duration>),
    Lost,
    Hang,
}

#[derive(Clone, Copy, Debug)]
enum Ending {
    Whole,
    Broken,
    Stalled,
}

/// A head after a delay, and half of the body; after another delay, the body's ending.
type Reply = (Duration, Head, Duration, Ending);

#[derive(Debug)]
struct Log {
    started: Instant,
    /// When each request arrived, for which of the two calls, and whether it asked for a range.
    arrivals: Vec<(Duration, usize, bool)>,
    /// When a head that names a wait was delivered, to which call, and the wait.
    waits: Vec<(Duration, usize, Duration)>,
}

type Client = BoxCloneSyncService<Request<ReplayBody>, Response<ReplayBody>, BoxError>;

fn boxed<S, B>(service: S) -> Client
where
    S: Service<Request<ReplayBody>, Response = Response<B>> + Clone + Send + Sync + 'static,
    S::Future: Send,
    S::Error: Into<BoxError>,
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let service = service.map_response(|response| response.map(ReplayBody::new));
    BoxCloneSyncService::new(service.map_err(Into::into))
}

fn reset() -> BoxError {
    io::Error::from(io::ErrorKind::ConnectionReset).into()
}

async fn answer(
    request: Request<ReplayBody>,
    replies: Vec<Reply>,
    log: Arc<Mutex<Log>>,
) -> Result<Response<ReplayBody>, BoxError> {
    let call = usize::from(request.headers().contains_key("x-second"));
    let start = request.headers().get("range").map(|range| {
        let range = range.to_str().unwrap().trim_start_matches("bytes=");
        range.split_once('-').unwrap().0.parse::<usize>().unwrap()
    });
    let started = log.lock().unwrap().started;
    let (delay, head, pause, ending) = {
        let arrivals = &mut log.lock().unwrap().arrivals;
        arrivals.push((started.elapsed(), call, start.is_some()));
        replies[(arrivals.len() - 1) % replies.len()]
    };
    let is_read = request.method() == "GET";
    assert_eq!(
        request.collect().await?.to_bytes(),
        if is_read { "" } else { "order" }
    );
    sleep(delay).await;

    let rest = blob(SIZE, 1).slice(start.unwrap_or(0)..);
    let response = Response::builder().header("content-length", rest.len());
    let response = match (head, start) {
        (Head::Lost, _) => return Err(reset()),
        (Head::Hang, _) => std::future::pending().await,
        (Head::Busy(None), _) => response.status(503),
        (Head::Busy(Some(wait)), _) => {
            log.lock()
                .unwrap()
                .waits
                .push((started.elapsed(), call, wait));
            response
                .status(429)
                .header("retry-after-ms", wait.as_millis().to_string())
        }
        (Head::Ok, None) => response.header("etag", "\"v1\""),
        (Head::Ok, Some(start)) => response.status(206).header("etag", "\"v1\"").header(
            "content-range",
            format!("bytes {start}-{}/{SIZE}", SIZE - 1),
        ),
    };
    let (half, other) = (rest.slice(..rest.len() / 2), rest.slice(rest.len() / 2..));
    let ending = stream::once(sleep(pause)).flat_map(move |()| match ending {
        Ending::Whole => stream::iter(pieces(&other, SIZE)).boxed(),
        Ending::Broken => stream::once(ready(Err(reset()))).boxed(),
        Ending::Stalled => stream::once(sleep(ms(60_000)))
            .map(|()| Err(reset()))
            .boxed(),
    });
    Ok(response.body(streamed(stream::iter(pieces(&half, SIZE)).chain(ending)))?)
}

impl Stack {
    fn around(self, mut client: Client) -> Client {
        let policy = || -> Policy {
            steady()
                .seed(1)
                .hedge_after(self.hedge_after)
                .shared_pause(self.shared_pause)
        };
        if self.buffers {
            client = boxed(BufferResponseLayer::new(SIZE).layer(client));
        }
        for _ in 0..=u8::from(self.is_stacked) {
            client = boxed(SafeRetry::new(client, policy()));
        }
        if self.resumes {
            client = boxed(ResumeLayer::new(steady().seed(1)).layer(client));
        }
        client
    }
}

fn stacks() -> impl Strategy<Value = Stack> {
    let delay = |longest: u64| option::of((1..longest).prop_map(ms));
    (any::<[bool; 4]>(), delay(400), delay(9_000)).prop_map(
        |([buffers, resumes, shared_pause, is_stacked], hedge_after, overrides)| Stack {
            buffers,
            hedge_after,
            resumes,
            shared_pause,
            overrides,
            is_stacked,
        },
    )
}

fn replies() -> impl Strategy<Value = Vec<Reply>> {
    let delay = || prop_oneof![6 => 0..300u64, 1 => 0..25_000u64].prop_map(ms);
    let head = prop_oneof![
        4 => Just(Head::Ok),
        5 => option::weighted(0.7, (1..25_000u64).prop_map(ms)).prop_map(Head::Busy),
        1 => Just(Head::Lost),
        1 => Just(Head::Hang),
    ];
    let ending = prop_oneof![4 => Just(Ending::Whole), 2 => Just(Ending::Broken), 1 => Just(Ending::Stalled)];
    prop::collection::vec((delay(), head, delay(), ending), 1..8)
}

#[test]
fn the_promises_hold_in_any_combination() {
    let methods = prop::sample::select(vec!["GET", "GET", "PUT", "POST"]);
    check(
        4_000,
        (stacks(), replies(), methods, 0..3_000u64),
        async |(stack, replies, method, offset)| {
            let log = Arc::new(Mutex::new(Log {
                started: Instant::now(),
                arrivals: Vec::new(),
                waits: Vec::new(),
            }));
            let shared = log.clone();
            let client = stack.around(boxed(service_fn(move |request| {
                answer(request, replies.clone(), shared.clone())
            })));
            let call = async |delay, is_second| {
                sleep(ms(delay)).await;
                let mut request = request(method, URL, if method == "GET" { "" } else { "order" });
                if is_second {
                    request = request.header("x-second", "");
                }
                if let Some(timeout) = stack.overrides {
                    request = request.extension(Overrides::new().attempt_timeout(timeout));
                }
                let started = Instant::now();
                let result = client.clone().oneshot(request).await;

                // Always ends, says why, and yields no wrong byte.
                assert!(started.elapsed() <= ms(45_000));
                match result {
                    Ok(response) if response.status() == 200 => {
                        let (bytes, error) = drain(response).await;
                        assert!(blob(SIZE, 1).starts_with(&bytes));
                        assert_eq!(error.is_none(), bytes.len() == SIZE);
                    }
                    result => assert!(Report::of(&result).is_some()),
                }
            };
            join(call(0, false), call(offset, true)).await;

            let log = log.lock().unwrap();
            for call in 0..2 {
                // No duplicate, and no storm. A download has attempts of its own for its ranges.
                let count = |is_range| {
                    log.arrivals
                        .iter()
                        .filter(|seen| (seen.1, seen.2) == (call, is_range))
                        .count()
                };
                assert!(
                    count(false) <= if method == "POST" { 1 } else { ATTEMPTS },
                    "{log:?}"
                );
                assert!(count(true) <= ATTEMPTS * ATTEMPTS, "{log:?}");
            }
            // Never early.
            for (heard, told, wait) in &log.waits {
                let is_early = |(at, call, _): &(Duration, usize, bool)| {
                    (call == told || stack.shared_pause) && at > heard && *at < *heard + *wait
                };
                assert!(!log.arrivals.iter().any(is_early), "{log:?}");
            }
        },
    );
}

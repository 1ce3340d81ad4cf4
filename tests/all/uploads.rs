//! Streamed uploads over real HTTP/1 and HTTP/2 connections.

use std::error::Error as _;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use http_body::Frame;
use http_body_util::BodyExt;
use tokio::sync::Semaphore;
use tower::{BoxError, ServiceExt};
use tower_safe_retry::Outcome::{PermanentFailure, Success};
use tower_safe_retry::{Attempt, ErrorKind};

use crate::support::server::{PROTOCOLS, Record, client, closed_port, respond, scripted, serve};
use crate::support::{
    RequestExt, blob, end, ms, paced, pieces, quick, request, streamed, through, trailers,
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Failure {
    BeforeAnyByte,
    HalfWay,
    AfterTheEnd,
    /// The server answers at once and reads on, so the transport keeps polling the old body.
    WhileStillReading,
}

#[tokio::test]
async fn the_server_gets_the_same_bytes_and_trailers_wherever_the_retry_starts() {
    use Failure::*;
    let data = blob(300_000, 1);
    for (protocol, failure) in PROTOCOLS
        .into_iter()
        .flat_map(|p| [BeforeAnyByte, HalfWay, AfterTheEnd, WhileStillReading].map(|f| (p, f)))
    {
        let (record, retried, old_reader_ended) = (
            Record::default(),
            Arc::new(Semaphore::new(0)),
            Arc::new(Semaphore::new(0)),
        );
        let shared = (record.clone(), retried.clone(), old_reader_ended.clone());
        let url = serve(move |number, mut request| {
            let (record, retried, old_reader_ended) = shared.clone();
            async move {
                match failure {
                    HalfWay if number == 0 => request
                        .frame()
                        .await
                        .and(None)
                        .ok_or::<BoxError>("crashed".into()),
                    AfterTheEnd if number == 0 => record.read(request).await.and(respond(503, "")),
                    WhileStillReading if number == 0 => {
                        tokio::spawn(async move {
                            let _ = record.read(request).await;
                            old_reader_ended.add_permits(1);
                        });
                        respond(503, "")
                    }
                    _ => {
                        retried.add_permits(1);
                        record.read(request).await.and(respond(200, ""))
                    }
                }
            }
        })
        .await;

        // The second half is not there until the retry has arrived.
        let (first, second) = (
            pieces(&data.slice(..150_000), 10_000),
            pieces(&data.slice(150_000..), 10_000),
        );
        let second = stream::once(async move {
            if failure != AfterTheEnd {
                drop(retried.acquire().await);
            }
            stream::iter(second)
        });
        let frames = stream::iter(first)
            .chain(second.flatten())
            .chain(stream::iter([Ok(Frame::trailers(trailers()))]));
        let (closed, _socket) = closed_port();
        let client = client(protocol).map_request(|mut request: http::Request<_>| {
            if failure == BeforeAnyByte && request.extensions().get::<Attempt>().is_none() {
                *request.uri_mut() = closed.parse().unwrap();
            }
            request
        });
        let answer = through(
            quick(),
            client,
            request("PUT", &url, streamed(frames)).header("trailer", "x-sum"),
        )
        .await;

        assert_eq!(end(&answer).0, Success, "{protocol:?} {failure:?}");
        assert!(end(&answer).1 > 1);
        if failure == WhileStillReading {
            drop(
                tokio::time::timeout(ms(10_000), old_reader_ended.acquire())
                    .await
                    .unwrap(),
            );
        }
        assert_eq!(
            record.all().len(),
            if failure == AfterTheEnd { 2 } else { 1 },
            "{protocol:?} {failure:?}"
        );
        assert!(
            record
                .all()
                .iter()
                .all(|seen| seen.body == data && seen.trailers == Some(trailers()))
        );
    }
}

#[tokio::test]
async fn the_bodys_own_error_is_permanent_and_reaches_the_caller() {
    for (protocol, method) in PROTOCOLS
        .into_iter()
        .flat_map(|protocol| [(protocol, "PUT"), (protocol, "POST")])
    {
        let (url, record) = scripted(&[200]).await;
        let mut frames = pieces(&blob(10, 1), 5);
        frames.push(Err(std::io::Error::new(
            std::io::ErrorKind::ConnectionReset,
            "the disk",
        )
        .into()));
        let answer = through(
            quick(),
            client(protocol),
            request(method, &url, streamed(paced(frames, ms(1)))),
        )
        .await;

        assert_eq!(end(&answer), (PermanentFailure, 1));
        let error = answer.unwrap_err();
        assert_eq!(
            (error.kind(), error.source().unwrap().to_string()),
            (Some(ErrorKind::RequestBody), "the disk".into())
        );
        assert!(record.all().is_empty());
    }
}

#[tokio::test]
async fn an_upload_goes_on_after_an_early_success() {
    for protocol in PROTOCOLS {
        let url = serve(|_, request| async {
            respond(200, tower_safe_retry::ReplayBody::new(request.into_body()))
        })
        .await;
        let data = blob(50_000, 1);
        let echoed = through(
            quick().replay_limit(20_000),
            client(protocol),
            request("PUT", &url, streamed(paced(pieces(&data, 5_000), ms(2)))),
        );
        assert_eq!(
            echoed.await.unwrap().collect().await.unwrap().to_bytes(),
            data
        );
    }
}

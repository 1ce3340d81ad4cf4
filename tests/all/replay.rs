//! Recording and replaying a stream, with the test playing the transport.

use std::collections::VecDeque;
use std::pin::{Pin, pin};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::task::Poll;

use bytes::Bytes;
use futures_util::{StreamExt, future, poll, stream};
use http::{Request, Response};
use http_body::{Body, Frame};
use http_body_util::{BodyExt, Full, StreamBody};
use proptest::prelude::*;
use tokio::sync::oneshot;
use tokio::time::sleep;
use tower::{BoxError, Layer, Service, ServiceExt, service_fn};
use tower_safe_retry::Outcome::{
    BodyNotReplayable, DeadlineExceeded, PermanentFailure, RetryExhausted, Success,
};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{Idempotency, ReplayBody, SafeRetryLayer};

use crate::support::{
    RequestExt, URL, blob, check, chunked, drain, end, ms, paced, pieces, play, report, request,
    steady, streamed, trailers,
};

fn put(body: impl Into<ReplayBody>) -> Request<ReplayBody> {
    request("PUT", URL, body)
}

fn fails_once() -> [Step; 2] {
    [Step::status(503), Step::ok()]
}

type Attempts = Arc<Mutex<VecDeque<(ReplayBody, oneshot::Sender<u16>)>>>;

/// A transport that hands each attempt's body, and the means to answer it, to the test.
fn by_hand() -> (
    impl Service<Request<ReplayBody>, Response = Response<()>, Error = BoxError> + Clone,
    Attempts,
) {
    let attempts = Attempts::default();
    let queue = attempts.clone();
    let transport = service_fn(move |request: Request<ReplayBody>| {
        let (answer, status) = oneshot::channel();
        queue
            .lock()
            .unwrap()
            .push_back((request.into_body(), answer));
        async { Ok(Response::builder().status(status.await?).body(())?) }
    });
    (transport, attempts)
}

#[test]
fn every_reader_yields_the_exact_original_or_an_error() {
    #[derive(Clone, Copy, Debug)]
    enum Move {
        Read(usize),
        Drop(usize),
        Fail(usize),
        Wait,
    }

    let moves = prop_oneof![6 => (0..4usize).prop_map(Move::Read), 1 => (0..4usize).prop_map(Move::Drop), 1 => (0..4usize).prop_map(Move::Fail), 2 => Just(Move::Wait)];
    let sizes = prop::collection::vec(prop_oneof![0..3usize, 1_000..3_000usize], 1..8);
    let inputs = (
        sizes,
        0..12_000usize,
        any::<bool>(),
        any::<bool>(),
        prop::collection::vec(moves, 0..40),
    );
    check(
        1_000,
        inputs,
        async |(sizes, limit, hedged, drops_call, moves)| {
            let frames: Vec<_> = (0..)
                .zip(sizes)
                .map(|(seed, size)| blob(size, seed))
                .collect();
            let original = frames.concat();
            let source = stream::iter(frames)
                .map(Frame::data)
                .chain(stream::iter([Frame::trailers(trailers())]));
            let (transport, attempts) = by_hand();
            let policy = steady()
                .replay_limit(limit)
                .hedge_after(hedged.then_some(ms(100)));
            let request = put(streamed(source.map(Ok))).extension(Idempotency::Idempotent);
            let mut call = Box::pin(future::maybe_done(
                SafeRetryLayer::new(policy).layer(transport).call(request),
            ));

            let mut readers = Vec::new();
            for step in moves.into_iter().chain([Move::Wait]) {
                let _ = poll!(&mut call);
                readers.extend(
                    attempts
                        .lock()
                        .unwrap()
                        .drain(..)
                        .map(|(body, answer)| (Some(body), Some(answer), Vec::new())),
                );
                let count = readers.len();
                match step {
                    Move::Read(index) => {
                        let (body, _, read) = &mut readers[index % count];
                        if let Some(body) = body
                            && let Some(Ok(frame)) = body.frame().await
                        {
                            read.push(frame);
                        }
                    }
                    Move::Drop(index) => readers[index % count].0 = None,
                    Move::Fail(index) => {
                        let _ = readers[index % count]
                            .1
                            .take()
                            .map(|answer| answer.send(503));
                    }
                    Move::Wait => sleep(ms(100)).await,
                }
            }
            let call = (!drops_call).then_some(call);

            let (mut whole, all_alive) = (
                0,
                readers
                    .iter()
                    .all(|(body, answer, _)| body.is_some() && answer.is_some()),
            );
            for (body, _answer, read) in readers {
                let Some(body) = body else { continue };
                let claims_end = body.is_end_stream();
                let (rest, error) = drain(body).await;
                let mut bytes: Vec<u8> = read
                    .iter()
                    .filter_map(Frame::data_ref)
                    .flatten()
                    .copied()
                    .collect();
                assert!(!claims_end || (rest.is_empty() && error.is_none()));
                bytes.extend(rest);
                assert!(if error.is_some() {
                    original.starts_with(&bytes)
                } else {
                    bytes == original
                });
                whole += usize::from(error.is_none());
            }
            if all_alive {
                assert_eq!(
                    whole > 0,
                    call.is_some(),
                    "a running call loses no upload, and a dropped one keeps none"
                );
            }
        },
    );
}

#[tokio::test(start_paused = true)]
async fn a_stream_is_neither_read_ahead_nor_copied_and_keeps_its_hints() {
    let (data, pulled) = (blob(8_192, 1), Arc::new(AtomicUsize::new(0)));
    let source = Full::new(data.clone());
    let (transport, attempts) = by_hand();
    let mut call = pin!(
        SafeRetryLayer::new(steady())
            .layer(transport)
            .call(put(ReplayBody::new(source)))
    );
    for _ in 0..2 {
        assert!(poll!(&mut call).is_pending());
        let (mut body, answer) = attempts.lock().unwrap().pop_front().unwrap();
        assert_eq!(
            (body.size_hint().exact(), body.is_end_stream()),
            (Some(8_192), false)
        );
        assert_eq!(
            body.frame()
                .await
                .unwrap()
                .unwrap()
                .into_data()
                .unwrap()
                .as_ptr(),
            data.as_ptr()
        );
        assert_eq!(
            (body.size_hint().exact(), body.is_end_stream()),
            (Some(0), true)
        );
        answer.send(503).unwrap();
        assert!(poll!(&mut call).is_pending());
        assert!(!body.is_end_stream() && body.frame().await.unwrap().is_err());
        sleep(ms(100)).await;
    }

    let count = pulled.clone();
    let counted =
        stream::iter(pieces(&data, 1_024)).inspect(move |_| _ = count.fetch_add(1, SeqCst));
    let (transport, attempts) = by_hand();
    let _call = SafeRetryLayer::new(steady())
        .layer(transport)
        .call(put(streamed(counted)));
    let (mut body, _answer) = attempts.lock().unwrap().pop_front().unwrap();
    assert_eq!(pulled.load(SeqCst), 0);
    body.frame().await;
    assert_eq!(pulled.load(SeqCst), 1);
}

#[tokio::test(start_paused = true)]
async fn a_hedge_is_woken_although_another_reader_polled_the_source_last() {
    let (transport, attempts) = by_hand();
    let body = streamed(paced(pieces(&blob(10, 1), 10), ms(50)));
    let request = put(body).extension(Idempotency::Idempotent);
    let mut call = pin!(
        SafeRetryLayer::new(steady().max_attempts(2).hedge_after(ms(0)))
            .layer(transport)
            .call(request)
    );
    assert!(poll!(&mut call).is_pending());
    let [(first, _a), (mut second, _b)] =
        [(); 2].map(|()| attempts.lock().unwrap().pop_front().unwrap());

    let reading = tokio::spawn(drain(first));
    sleep(ms(1)).await;
    let mut never_again = std::task::Context::from_waker(std::task::Waker::noop());
    assert!(matches!(
        Pin::new(&mut second).poll_frame(&mut never_again),
        Poll::Pending
    ));
    assert_eq!(
        tokio::time::timeout(ms(100), reading)
            .await
            .unwrap()
            .unwrap()
            .0,
        blob(10, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn passing_the_limit_ends_retries_but_not_the_upload() {
    for (size, expected) in [(4_096, (Success, 2)), (4_097, (BodyNotReplayable, 1))] {
        let data = blob(size, 1);
        let (answer, mock) = play(
            steady().replay_limit(4_096),
            fails_once(),
            put(chunked(&data, 1_024)),
        )
        .await;
        assert_eq!(end(&answer), expected);
        assert!(
            mock.received()
                .iter()
                .all(|seen| seen.body() == Some(&data))
        );
    }
    let unread = play(
        steady().replay_limit(0),
        [Step::refused(), Step::ok()],
        put(chunked(&blob(9, 1), 3)),
    )
    .await;
    assert_eq!(end(&unread.0), (Success, 2));
    assert_eq!(
        end(
            &play(steady().replay_limit(0), fails_once(), put(blob(9, 1)))
                .await
                .0
        ),
        (Success, 2)
    );
}

#[tokio::test(start_paused = true)]
async fn the_layers_memory_is_shared_and_given_back() {
    let mock = Mock::new([Step::status(503)]);
    let client = SafeRetryLayer::new(steady().total_replay_limit(5_000)).layer(mock);
    let upload = |method| {
        client
            .clone()
            .oneshot(request(method, URL, chunked(&blob(3_000, 1), 3_000)).extension(steady()))
    };
    for _ in 0..2 {
        // The POST can never be retried, so it takes none.
        let (_, first, second) = future::join3(upload("POST"), upload("PUT"), upload("PUT")).await;
        assert_eq!(
            (end(&first), end(&second)),
            ((RetryExhausted, 4), (BodyNotReplayable, 1))
        );
    }
}

#[test]
fn the_limit_counts_the_memory_that_is_really_kept() {
    let tiny = || Bytes::from(vec![1]);
    let slice_of_a_large_buffer = || Bytes::from(vec![1; 64 << 10]).slice(..8);
    let end_of_a_large_buffer = || Bytes::from(vec![1; 64 << 10]).slice(62 << 10..);
    let mostly_unused = || {
        let mut buffer = Vec::with_capacity(1 << 20);
        buffer.resize(2_000, 1);
        Bytes::from(buffer)
    };
    // As hyper's are: when the frame is read, its buffer has another owner.
    let shared_with_the_connection = || {
        thread_local!(static READ_BUFFER: std::cell::Cell<Bytes> = const { std::cell::Cell::new(Bytes::new()) });
        let buffer = Bytes::from(vec![1; 64 << 10]);
        READ_BUFFER.set(buffer.clone());
        buffer.slice(..1_024)
    };
    for (frame, count) in [
        (shared_with_the_connection as fn() -> Bytes, 2_000),
        (tiny, 1_000_000),
        (slice_of_a_large_buffer, 2_000),
        (end_of_a_large_buffer, 2_000),
        (mostly_unused, 2_000),
    ] {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .build()
            .unwrap();
        let discard = service_fn(|request: Request<ReplayBody>| async {
            let frames = request.into_data_stream().count().await;
            Ok::<_, BoxError>(Response::new(frames))
        });
        let body = streamed(stream::repeat_with(move || Ok(Frame::data(frame()))).take(count));
        let call = crate::support::through(
            steady().total_timeout(None).attempt_timeout(None),
            discard,
            put(body),
        );
        let memory = allocation_counter::measure(|| {
            assert_eq!(*runtime.block_on(call).unwrap().body(), count)
        });
        // The limit, the free bookkeeping, and the one frame in flight.
        assert!(
            memory.bytes_max < (1 << 20) + (16 << 10) + if count == 2_000 { 1 << 20 } else { 0 },
            "{memory:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_upload_that_moves_outlives_the_default_timeouts_and_one_that_stalls_does_not() {
    let slow = || paced(pieces(&blob(60, 1), 1), ms(10_000));
    for method in ["PUT", "POST"] {
        assert_eq!(
            end(&play(
                steady(),
                [Step::ok()],
                request(method, URL, streamed(slow()))
            )
            .await
            .0),
            (Success, 1)
        );
        let stalling = streamed(slow().take(30).chain(stream::pending()));
        let (answer, _) = play(steady(), [Step::ok()], request(method, URL, stalling)).await;
        assert_eq!(
            (end(&answer).0, report(&answer).elapsed()),
            (DeadlineExceeded, ms(345_000))
        );
    }
    assert_eq!(
        end(&play(steady(), fails_once(), put(streamed(slow()))).await.0),
        (Success, 2)
    );
    let (answer, _) = play(
        steady().total_timeout(ms(60_000)),
        [Step::ok()],
        put(streamed(slow())),
    )
    .await;
    assert_eq!(
        (end(&answer).0, report(&answer).elapsed()),
        (DeadlineExceeded, ms(60_000))
    );
}

#[tokio::test(start_paused = true)]
async fn a_reopened_body_has_no_limit_but_must_keep_its_length() {
    for (second, stated, expected) in [
        (5_000, 5_000, Success),
        (5_001, 5_001, PermanentFailure),
        (4_999, 5_000, PermanentFailure),
        (5_001, 5_000, PermanentFailure),
    ] {
        let opened = AtomicUsize::new(0);
        let body = ReplayBody::reopen(move || {
            let (size, length) = if opened.fetch_add(1, SeqCst) == 0 {
                (5_000, 5_000)
            } else {
                (second, stated)
            };
            future::ok::<_, BoxError>((
                StreamBody::new(stream::iter(pieces(&blob(size, 1), 999))),
                length,
            ))
        });
        let (answer, mock) = play(
            steady().replay_limit(0),
            fails_once(),
            put(body.await.unwrap()),
        )
        .await;
        assert_eq!(end(&answer), (expected, 2));
        assert_eq!(
            mock.received()[1].body().cloned(),
            (expected == Success).then(|| blob(5_000, 1))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn boxed_bodies_are_replayed_as_their_own_type() {
    let data = blob(100, 1);
    let mock = Mock::new(fails_once());
    let body = chunked(&data, 7)
        .map_err(std::io::Error::other)
        .with_trailers(future::ready(Some(Ok(trailers()))))
        .boxed();
    let answer = SafeRetryLayer::new(steady())
        .layer(mock.clone())
        .oneshot(put("").map(|_| body))
        .await;
    assert_eq!(end(&answer), (Success, 2));
    assert!(
        mock.received()
            .iter()
            .all(|seen| seen.body() == Some(&data) && seen.trailers() == Some(&trailers()))
    );
}

#[tokio::test(start_paused = true)]
async fn the_winning_hedge_keeps_its_upload_although_the_loser_reads_on_as_it_lands() {
    let (transport, attempts) = by_hand();
    let loser = attempts.clone();
    // The classifier runs while the call decides, as a transport on another thread may.
    let policy = steady()
        .max_attempts(2)
        .hedge_after(ms(0))
        .replay_limit(10)
        .classifier(move |_| {
            let mut cx = std::task::Context::from_waker(std::task::Waker::noop());
            let _ = Pin::new(&mut loser.lock().unwrap()[0].0).poll_frame(&mut cx);
            None
        });
    let request = put(chunked(&blob(5_000, 1), 1_000)).extension(Idempotency::Idempotent);
    let mut call = pin!(SafeRetryLayer::new(policy).layer(transport).call(request));
    assert!(poll!(&mut call).is_pending());
    let (winner, answer) = attempts.lock().unwrap().pop_front().unwrap();
    answer.send(200).unwrap();
    assert_eq!(end(&call.await), (Success, 2));
    let (bytes, error) = drain(winner).await;
    assert!(error.is_none() && bytes == blob(5_000, 1));
}

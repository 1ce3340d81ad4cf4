//! Whole event streams, over several connections. What the caller reads does not depend on how their bytes arrive.

#![no_main]

use std::io;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures_util::stream;
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tower::{Layer, ServiceExt, service_fn};
use tower_safe_retry::{Policy, ResumeLayer};
use tower_safe_retry_fuzz::on_paused_time;

/// A zero byte begins the next connection. Returns the bytes read, whether they end cleanly, and each `Last-Event-ID`.
async fn read(input: &[u8], piece: usize) -> (Vec<u8>, bool, Vec<Option<Vec<u8>>>) {
    let connections: Vec<_> = input
        .split(|byte| *byte == 0)
        .take(8)
        .map(Bytes::copy_from_slice)
        .collect();
    let ids = Arc::new(Mutex::new(Vec::new()));
    let asked = ids.clone();
    let server = service_fn(move |request: Request<String>| {
        let mut asked = asked.lock().unwrap();
        let text = connections.get(asked.len()).cloned();
        asked.push(
            request
                .headers()
                .get("last-event-id")
                .map(|it| it.as_bytes().to_vec()),
        );
        let response = Response::builder().status(if text.is_some() { 200 } else { 204 });
        let text = text.unwrap_or_default();
        let mut frames: Vec<_> = text
            .chunks(piece)
            .map(|it| Ok(Frame::data(text.slice_ref(it))))
            .collect();
        if text.len() % 2 == 1 {
            frames.push(Err(io::Error::from(io::ErrorKind::ConnectionReset)));
        }
        std::future::ready(
            response
                .header("content-type", "text/event-stream")
                .body(StreamBody::new(stream::iter(frames))),
        )
    });
    let client = ResumeLayer::new(Policy::new().seed(1))
        .event_streams()
        .layer(server);
    let response = client
        .oneshot(Request::get("/").body(String::new()).unwrap())
        .await;
    let (mut body, mut bytes) = (response.unwrap().into_body(), Vec::new());
    let is_clean = loop {
        match body.frame().await {
            Some(Ok(frame)) => bytes.extend(frame.into_data().unwrap()),
            end => break end.is_none(),
        }
    };
    (bytes, is_clean, ids.lock().unwrap().clone())
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Some((&piece, input)) = input.split_first() {
        let [whole, in_pieces] = [usize::MAX, usize::from(piece % 8) + 1]
            .map(|piece| on_paused_time(read(input, piece)));
        assert_eq!(whole, in_pieces);
    }
});

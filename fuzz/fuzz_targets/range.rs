//! The headers that decide whether two responses are parts of one download.

#![no_main]

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use tower::{Layer, ServiceExt, service_fn};
use tower_safe_retry::ResumeLayer;
use tower_safe_retry_fuzz::{finish, headers, sleepless};

const NAMES: [&str; 7] = [
    "content-length",
    "content-range",
    "etag",
    "last-modified",
    "date",
    "content-encoding",
    "content-type",
];

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    // Responses apart by zero bytes, each with a body of four bytes and defaults that would resume.
    let responses = input
        .split(|byte| *byte == 0)
        .take(4)
        .enumerate()
        .map(|(index, part)| {
            let response = Response::builder().header("etag", "\"v\"");
            let response = match (index, input.len() % 2) {
                (0, 0) => response.header("content-length", 8),
                (0, _) => response
                    .status(206)
                    .header("content-length", 8)
                    .header("content-range", "bytes 0-7/8"),
                _ => response.status(206).header("content-range", "bytes 4-7/8"),
            };
            let mut response = response.body(Full::new(Bytes::from("1234"))).unwrap();
            response.headers_mut().extend(headers(part, &NAMES));
            response
        });
    let responses = Arc::new(Mutex::new(responses.collect::<Vec<_>>().into_iter()));
    let server =
        service_fn(move |_| std::future::ready(responses.lock().unwrap().next().ok_or("no more")));

    let response = finish(
        ResumeLayer::new(sleepless())
            .layer(server)
            .oneshot(Request::new(())),
    )
    .unwrap();
    let stated = response
        .headers()
        .get("content-length")
        .and_then(|length| length.to_str().ok()?.parse::<usize>().ok());
    let is_single = response.headers().get_all("content-length").iter().count() == 1;
    let is_digits = response.headers()["content-length"]
        .as_bytes()
        .iter()
        .all(u8::is_ascii_digit);
    if let (Ok(body), Some(stated), true) =
        (finish(response.collect()), stated, is_single && is_digits)
    {
        assert_eq!(body.to_bytes().len(), stated);
    }
});

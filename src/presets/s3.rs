//! S3, and its error documents. A long write sends its 200 at once, then spaces, and then its result.
//!
//! The codes `SlowDown`, `Throttling*`, `RequestTimeout`, `InternalError`, `ServiceUnavailable`,
//! `PriorRequestNotComplete` and `ConditionalRequestConflict` are transient. A 301, 307 or 308 is a
//! failure.
//!
//! With pacing, `SlowDown` and `Throttling*` are refusals.
//!
//! S3 answers a copy or a completed upload with a 200 at once, and sends the result later. So the preset
//! reads the body of every 200 to a PUT or POST, with reqwest or under any `BufferResponseLayer`, even one
//! with `failures_only`. The attempt has failed if that body is an error document, ends early, or shows no
//! result within the buffer's limit. A completion is then sent again, as S3 asks, since an upload cannot be
//! completed twice. Where the layer cannot see the body, a copy or a completion ends as `in_doubt`, and you
//! get the response to read.
//!
//!
//!
//! Checked against: the standard retry mode of botocore 1.45, and its handling of errors in a 200.

use std::time::Duration;

use http::{HeaderMap, Method, StatusCode};

use super::{Api, Keys, RequestTraits};
use crate::classify::transient_unless_refused;
use crate::types::{AttemptResult, Class, RequestHead};

/// The error codes that are transient whatever the status, besides those of throttling.
const TRANSIENT: [&str; 5] = [
    "ConditionalRequestConflict",
    "InternalError",
    "PriorRequestNotComplete",
    "RequestTimeout",
    "ServiceUnavailable",
];

pub(crate) const S3: Api = Api {
    name: "s3",
    // Completing a multipart upload can take minutes.
    total_timeout: Some(Duration::from_secs(300)),
    keys: Keys::Ignored,
    reads_failures: &[400, 409],
    traits: |head| RequestTraits {
        // The body of a GET or of a `select` is the user's data, whatever it looks like.
        may_fail_late: is_write(head.method) && !has_parameter(head, "select"),
        // These take as long as the object is large.
        is_slow: is_copy(head) || completes_upload(head),
        repeats_after_failure: completes_upload(head),
        ..RequestTraits::default()
    },
    has_failed_late,
    classify,
    is_rate_limit: |result| error_code(result).map(is_throttling),
    ..Api::ANY
};

fn classify(result: &AttemptResult<'_>, status: StatusCode, headers: &HeaderMap) -> Option<Class> {
    // The bucket is in another region, and the signature is not valid there.
    if matches!(status.as_u16(), 301 | 307 | 308) {
        return Some(Class::Permanent);
    }
    let code = error_code(result)?;
    match TRANSIENT.contains(&code) || is_throttling(code) {
        true => Some(transient_unless_refused(headers)),
        false => status.is_success().then_some(Class::Permanent),
    }
}

fn is_throttling(code: &str) -> bool {
    code == "SlowDown" || code.starts_with("Throttl")
}

fn is_copy(head: &RequestHead<'_>) -> bool {
    const SOURCE: &str = "x-amz-copy-source";
    head.method == Method::PUT && (head.headers.contains_key(SOURCE) || has_parameter(head, SOURCE))
}

/// An upload can be completed only once, so a second request cannot make a second object.
fn completes_upload(head: &RequestHead<'_>) -> bool {
    head.method == Method::POST && has_parameter(head, "uploadId")
}

fn has_parameter(head: &RequestHead<'_>, name: &str) -> bool {
    let mut parameters = head.uri.query().split('&');
    parameters.any(|parameter| parameter.split('=').next() == Some(name))
}

fn is_write(method: &Method) -> bool {
    matches!(*method, Method::PUT | Method::POST)
}

/// Whether the `body` of a write's 200 is an error, or stops before it shows a result. Unless it
/// `is_whole`, it is only the start. As in botocore, an empty body is a success.
fn has_failed_late(body: &[u8], is_whole: bool) -> bool {
    let document = document(body).trim_ascii_end();
    let Some(tag) = document.strip_prefix(b"<") else {
        return document.is_empty() && !body.is_empty();
    };
    let ends_name = |byte: &u8| byte.is_ascii_whitespace() || b"/>".contains(byte);
    let Some(root) = tag.iter().position(ends_name).map(|end| &tag[..end]) else {
        return true;
    };
    let is_closed = document.ends_with(&[b"</", root, b">"].concat())
        || (document.ends_with(b"/>") && !tag.contains(&b'<'));
    root == b"Error" || (is_whole && !is_closed)
}

/// The code in an error document.
fn error_code<'a>(result: &AttemptResult<'a>) -> Option<&'a str> {
    let may_be_error = result.status()?.as_u16() >= 400 || is_write(result.method?);
    let body = result.body.filter(|_| may_be_error)?;
    let text = document(body).utf8_chunks().next()?.valid();
    let (_, code) = text.strip_prefix("<Error")?.split_once("<Code>")?;
    Some(code.split_once('<')?.0.trim())
}

/// The body from its root element on.
fn document(body: &[u8]) -> &[u8] {
    let body = body.trim_ascii_start();
    match body.strip_prefix(b"<?xml") {
        Some(rest) => rest
            .splitn(2, |byte| *byte == b'>')
            .nth(1)
            .unwrap_or_default(),
        None => body,
    }
    .trim_ascii_start()
}

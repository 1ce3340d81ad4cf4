//! S3's error documents. A long write sends its 200 at once, then spaces, and then its result.

use http::Method;

use crate::types::RequestHead;

/// Whether a 200 to this request may still be a failure. The body of a GET or of a `select` is the
/// user's data, whatever it looks like.
pub(super) fn may_fail_late(head: &RequestHead<'_>) -> bool {
    is_write(head.method) && !has_parameter(head, "select")
}

/// Whether it is a copy or completes an upload, which takes as long as the object is large.
pub(super) fn is_slow(head: &RequestHead<'_>) -> bool {
    match *head.method {
        Method::PUT => {
            head.headers.contains_key("x-amz-copy-source")
                || has_parameter(head, "x-amz-copy-source")
        }
        Method::POST => has_parameter(head, "uploadId"),
        _ => false,
    }
}

fn has_parameter(head: &RequestHead<'_>, name: &str) -> bool {
    let mut parameters = head.uri.query().split('&');
    parameters.any(|parameter| parameter.split('=').next() == Some(name))
}

pub(super) fn is_write(method: &Method) -> bool {
    matches!(*method, Method::PUT | Method::POST)
}

/// Whether the `body` of a write's 200 is an error, or stops before it shows a result. Unless it
/// `is_whole`, it is only the start. As in botocore, an empty body is a success.
pub(super) fn has_failed_late(body: &[u8], is_whole: bool) -> bool {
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
pub(super) fn error_code(body: &[u8]) -> Option<&str> {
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

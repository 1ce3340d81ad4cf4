//! The span of an attempt, with the names of OpenTelemetry's semantic conventions 1.42.
//!
//! Numbers are `i64`, since `tracing-opentelemetry` exports other integers as text.

use http::Method;
use tracing::Span;
use tracing::field::Empty;

use crate::classify::grpc::code;
use crate::types::{AttemptRecord, Event};

/// The conventions name any other method `_OTHER`, so that a caller cannot make up span names.
const KNOWN_METHODS: [&str; 10] = [
    "CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT", "QUERY", "TRACE",
];

/// `rpc_system` is absent for plain HTTP.
pub(crate) fn start_span(event: &Event<'_>, number: u32, rpc_system: Option<&'static str>) -> Span {
    let method = event.method().map(Method::as_str);
    let known = method.filter(|method| KNOWN_METHODS.contains(method));
    let path = Some(event.path()).filter(|path| !path.is_empty());
    let rpc_method = rpc_system
        .and(path)
        .map(|path| path.trim_start_matches('/'));
    let (host, port) = event.host_and_port();
    let default_port = event
        .scheme()
        .map(|scheme| if scheme == "https" { 443 } else { 80 });
    tracing::info_span!(
        target: "tower_safe_retry",
        "attempt",
        otel.name = rpc_method.or(rpc_system).or(known).or(method.map(|_| "HTTP")),
        otel.kind = "client",
        otel.status_code = Empty,
        http.request.method = method.map(|_| known.unwrap_or("_OTHER")),
        http.request.resend_count = Some(i64::from(number) - 1).filter(|count| *count > 0),
        http.response.status_code = Empty,
        server.address = Some(host.trim_matches(['[', ']'])).filter(|host| !host.is_empty()),
        server.port = port.or(default_port).map(i64::from),
        url.scheme = event.scheme(),
        url.path = path,
        rpc.system.name = rpc_system,
        rpc.method = rpc_method,
        rpc.response.status_code = Empty,
        rpc.grpc.status_code = Empty,
        "error.type" = Empty,
        hedge = event.is_hedge(),
    )
}

/// An attempt that was cancelled is no error.
pub(crate) fn end_span(span: Span, attempt: &AttemptRecord, has_failed: bool) {
    let grpc_status = attempt.grpc_code.map(code::name);
    span.record(
        "http.response.status_code",
        attempt.status.map(|status| i64::from(status.as_u16())),
    );
    span.record("rpc.response.status_code", grpc_status);
    span.record("rpc.grpc.status_code", attempt.grpc_code.map(i64::from));

    let status = attempt.status.as_ref().filter(|_| has_failed);
    let error = attempt.error.map(|kind| kind.as_str()).or(grpc_status);
    if let Some(error) = error.or(status.map(|status| status.as_str())) {
        span.record("error.type", error);
        span.record("otel.status_code", "error");
    }
}

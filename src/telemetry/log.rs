//! The `tracing` events of a call.
//!
//! An outage does not log each call. For each origin, 6 lines of `retrying` and 6 of `giving up` are logged
//! at once, and then one of each in 30 s. The others are logged at TRACE, and the field `suppressed` counts
//! them.
//!
//! The fields with OpenTelemetry's names are `http.request.method`, `server.address`, `server.port`,
//! `url.path`, `http.response.status_code`, `http.request.resend_count`, `error.type` and the gRPC fields
//! of the spans. Our own are `wait_ms`, `outcome` and `may_have_applied`.
//!
//! An inner error is named by its kind. Its own text appears only through `source()` and in the `Debug` of
//! `Error`. Any URL in that `Debug` output, and the URL in an error of reqwest's, has lost its query, its
//! user info and such segments.

use std::cell::LazyCell;
use std::time::Duration;

use tracing::Level;

use crate::classify::grpc::code;
use crate::types::{AttemptRecord, Event, Outcome, Report};

/// Logs an event about the `$last` attempt. The names are those of the attempt's span.
macro_rules! trace {
    ($level:expr, $event:expr, $last:expr, $($more:tt)+) => {
        tracing::event!(
            target: "tower_safe_retry",
            $level,
            http.request.method = $event.method().map(http::Method::as_str),
            server.address = $event.address(),
            server.port = $event.host_and_port().1,
            url.path = Some($event.path()).filter(|path| !path.is_empty()),
            http.response.status_code = $last.and_then(|last| last.status).map(|status| status.as_u16()),
            rpc.system.name = $event.rpc_system,
            rpc.method = $event.rpc_method(),
            rpc.response.status_code = $last.and_then(|last| last.grpc_code).map(code::name),
            rpc.grpc.status_code = $last.and_then(|last| last.grpc_code),
            "error.type" = $last.and_then(|last| last.error).map(|kind| kind.as_str()),
            $($more)+
        )
    };
}

/// A line that is `left_out`, so that an outage does not fill the log, is `None`. It is logged at
/// TRACE. Any other has the number of those since the last.
pub(crate) fn log_retry<'a>(
    event: impl FnOnce() -> Event<'a>,
    last: Option<&AttemptRecord>,
    resend_count: u32,
    wait: Duration,
    left_out: Option<u64>,
) {
    let event = LazyCell::new(event);
    macro_rules! retrying {
        ($level:expr) => {
            trace!(
                $level,
                event,
                last,
                http.request.resend_count = resend_count,
                wait_ms = u64::try_from(wait.as_millis()).unwrap_or(u64::MAX),
                suppressed = left_out.filter(|count| *count > 0),
                "retrying"
            )
        };
    }
    match left_out {
        Some(_) => retrying!(Level::INFO),
        None => retrying!(Level::TRACE),
    }
}

pub(crate) fn log_giving_up<'a>(
    event: impl FnOnce() -> Event<'a>,
    report: &Report,
    left_out: impl FnOnce() -> Option<u64>,
) {
    let event = LazyCell::new(event);
    macro_rules! gave_up {
        ($level:expr, $left_out:expr) => {
            trace!(
                $level,
                event,
                report.last_result(),
                http.request.resend_count = report.attempts.saturating_sub(1),
                outcome = report.outcome.as_str(),
                may_have_applied = report.may_have_applied(),
                suppressed = Some::<u64>($left_out).filter(|count| *count > 0),
                "giving up"
            )
        };
    }
    // A 404 is everyday traffic, and the caller's business.
    if (report.outcome, report.attempts) == (Outcome::PermanentFailure, 1) {
        return gave_up!(Level::DEBUG, 0);
    }
    match left_out() {
        Some(count) => gave_up!(Level::WARN, count),
        None => gave_up!(Level::TRACE, 0),
    }
}

//! The `tracing` events of a call.

use std::time::Duration;

use tracing::Level;

use crate::types::{AttemptRecord, Event, Outcome, Report};

/// Logs an event about the `$last` attempt. The names are OpenTelemetry's, where it has one.
macro_rules! trace {
    ($level:expr, $event:expr, $last:expr, $($more:tt)+) => {
        tracing::event!(
            target: "tower_safe_retry",
            $level,
            http.request.method = $event.method().map(http::Method::as_str),
            server.address = Some($event.host_and_port().0).filter(|host| !host.is_empty()),
            server.port = $event.host_and_port().1,
            url.path = Some($event.path()).filter(|path| !path.is_empty()),
            http.response.status_code = $last.and_then(|last| last.status).map(|status| status.as_u16()),
            rpc.grpc.status_code = $last.and_then(|last| last.grpc_code),
            "error.type" = $last.and_then(|last| last.error).map(|kind| kind.as_str()),
            $($more)+
        )
    };
}

pub(crate) fn log_retry(
    event: &Event<'_>,
    last: Option<&AttemptRecord>,
    resend_count: u32,
    wait: Duration,
) {
    trace!(
        Level::INFO,
        event,
        last,
        http.request.resend_count = resend_count,
        wait_ms = u64::try_from(wait.as_millis()).unwrap_or(u64::MAX),
        "retrying"
    );
}

pub(crate) fn log_giving_up(event: &Event<'_>, report: &Report) {
    macro_rules! gave_up {
        ($level:expr) => {
            trace!(
                $level,
                event,
                report.last_result(),
                http.request.resend_count = report.attempts.saturating_sub(1),
                outcome = report.outcome.as_str(),
                may_have_applied = report.may_have_applied,
                "giving up"
            )
        };
    }
    match report.outcome {
        // A 404 is everyday traffic, and the caller's business.
        Outcome::PermanentFailure if report.attempts == 1 => gave_up!(Level::DEBUG),
        _ => gave_up!(Level::WARN),
    }
}

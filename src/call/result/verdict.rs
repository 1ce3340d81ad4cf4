//! "Is this server well?" The answer does not depend on whether the call is retried.

use http::StatusCode;

use super::Delivery;
use crate::call::Classification;
use crate::classify::grpc::code;
use crate::rt::Instant;
use crate::shared::{Feedback, Reply, Signal, TimedOut, Verdict};
use crate::types::{Class, ErrorKind};

/// What an attempt that `started` then shows of its server. `None` if it shows nothing.
pub(crate) fn feedback(
    result: &Classification,
    started: Instant,
    ended: Instant,
) -> Option<Feedback> {
    // A 503 may come from a rate limit, whose server is well.
    let verdict = if result.is_refusal {
        Verdict::Up
    } else {
        verdict(result)?
    };
    let timeout = match (result.is_callers_timeout, result.expired) {
        _ if verdict == Verdict::Down => None,
        (true, _) => Some(TimedOut::Caller),
        (_, expired) => expired.then_some(TimedOut::Attempt),
    };
    Some(Feedback {
        verdict,
        timeout,
        is_transient: result.class == Class::Transient,
        started,
        ended,
    })
}

/// What an attempt that `started` then shows of its server's limits.
pub(crate) fn reply(result: &Classification, started: Instant, ended: Instant) -> Reply<'_> {
    let status = result.status.map(|status| status.as_u16());
    let signal = match (verdict(result), status, result.grpc_code) {
        _ if result.is_refusal => Signal::Refused,
        (Some(Verdict::Down), ..) | (_, Some(429), _) => Signal::Nothing,
        _ if result.delivery == Delivery::NotSent && result.expired => Signal::Nothing,
        _ if result.expired => Signal::TimedOut,
        (_, Some(504), _) | (.., Some(code::DEADLINE_EXCEEDED)) => Signal::TimedOut,
        (_, Some(503 | 529), _) | (_, Some(200), Some(code::UNAVAILABLE)) => Signal::Shed,
        (_, None, _) if result.is_cancelled || result.is_unavailable => Signal::Lost,
        (_, None, _) if !result.may_have_applied() => Signal::Nothing,
        _ => Signal::Accepted,
    };
    Reply {
        signal,
        quotas: result.quotas.as_deref(),
        wait: result.wait_length(),
        started,
        ended,
    }
}

/// Whether it is a failure that a restart of the server explains.
pub(crate) fn is_outage(result: &Classification) -> bool {
    !result.is_refusal && verdict(result).is_some_and(Verdict::is_outage)
}

/// The verdict of a gRPC status.
pub(crate) fn of_code(code: u8) -> Verdict {
    match code {
        code::UNAVAILABLE => Verdict::Unavailable,
        code::INTERNAL | code::UNKNOWN | code::DATA_LOSS | code::DEADLINE_EXCEEDED => {
            Verdict::Error
        }
        _ => Verdict::Up,
    }
}

fn verdict(result: &Classification) -> Option<Verdict> {
    if result.is_cancelled || result.error.is_none() {
        let answer = result
            .status
            .map(|status| of_answer(status, result.grpc_code));
        // A server that enforces the call's deadline has timed out all the same.
        return result.expired.then_some(Verdict::Unavailable).or(answer);
    }
    let error = result.own_error.filter(|error| !error.guaranteed)?;
    Some(match error.kind {
        // The body of a response has broken.
        _ if result.status.is_some() => Verdict::Error,
        ErrorKind::Connect | ErrorKind::Tls => Verdict::Down,
        ErrorKind::Timeout if error.unsent => Verdict::Down,
        ErrorKind::Timeout
        | ErrorKind::ConnectionLost
        | ErrorKind::Refused
        | ErrorKind::Reset
        | ErrorKind::Protocol => Verdict::Unavailable,
        ErrorKind::Status if error.transient => Verdict::Error,
        _ => return None,
    })
}

fn of_answer(status: StatusCode, grpc_code: Option<u8>) -> Verdict {
    match status.as_u16() {
        502..=504 | 520..=524 | 529 => Verdict::Unavailable,
        // gRPC gives a 400 the code INTERNAL and a 429 UNAVAILABLE, but their server is well.
        400..=499 => Verdict::Up,
        500..=599 => Verdict::Error,
        _ => grpc_code.map_or(Verdict::Up, of_code),
    }
}

//! Why an attempt has ended, as the shared limits see it.

use http::StatusCode;

use super::Classification;
use crate::classify::grpc::code;
use crate::shared::Cause;
use crate::types::{Class, ErrorKind};

pub(crate) fn of(result: &Classification) -> Cause {
    let cause = match (result.error.filter(|_| !result.is_cancelled), result.status) {
        // A 503 may come from a rate limit, whose server is well.
        _ if result.is_refusal => return Cause::Refused,
        (Some(_), _) => of_error(result),
        // A server that enforces the call's deadline has timed out all the same.
        _ if result.expired => Cause::Lost,
        (_, Some(status)) => of_answer(status, result.grpc_code),
        _ if result.is_cancelled => Cause::Cancelled,
        _ if result.class == Class::Success => Cause::Success,
        _ => Cause::Unknown,
    };
    match cause {
        Cause::Lost | Cause::Expired if result.is_callers_timeout => Cause::DeadlinePassed,
        Cause::Lost if result.expired => Cause::TimedOut,
        Cause::Error if result.expired => Cause::Expired,
        cause => cause,
    }
}

/// That of a gRPC status.
pub(crate) fn of_code(code: u8) -> Cause {
    match code {
        code::OK => Cause::Success,
        code::UNAVAILABLE => Cause::Shed,
        code::DEADLINE_EXCEEDED => Cause::Expired,
        code::INTERNAL | code::UNKNOWN | code::DATA_LOSS => Cause::Error,
        _ => Cause::Rejected,
    }
}

fn of_error(result: &Classification) -> Cause {
    use ErrorKind::{Connect, ConnectionLost, Protocol, Refused, Reset, Status, Timeout, Tls};
    let Some(error) = result.own_error.filter(|error| !error.guaranteed) else {
        return Cause::Unknown;
    };
    match error.kind {
        // The body of a response has broken.
        _ if result.status.is_some() => Cause::Error,
        Connect | Tls => Cause::Down,
        Timeout if error.unsent => Cause::Down,
        Timeout | ConnectionLost | Refused | Reset | Protocol => Cause::Lost,
        Status if error.transient => Cause::Error,
        Status => Cause::Rejected,
        _ => Cause::Unknown,
    }
}

fn of_answer(status: StatusCode, grpc_code: Option<u8>) -> Cause {
    match status.as_u16() {
        503 | 529 => Cause::Shed,
        504 => Cause::GatewayTimeout,
        502 | 520..=524 => Cause::BadGateway,
        // gRPC gives a 400 the code INTERNAL and a 429 UNAVAILABLE, but their server is well.
        429 => Cause::Denied,
        400..=499 => Cause::Rejected,
        500..=599 => Cause::Error,
        _ => grpc_code.map_or(Cause::Success, of_code),
    }
}

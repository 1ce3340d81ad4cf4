//! A final failure as a tonic `Status`.
//!
//! tonic drops the extensions of a failed response, and left to itself it says `Unknown` for a lost
//! connection and `Cancelled` for a deadline. But it takes a `Status` from among an error's causes
//! as it is, and keeps that error as the source. So the caller has both the status and the report.

use http::{HeaderName, HeaderValue};
use tonic::metadata::MetadataMap;
use tonic::{Code, Status};

use crate::call::Failure;
use crate::classify::find_cause;
use crate::classify::grpc::code;
use crate::classify::grpc::retry_info::{DETAILS, details};
use crate::message::Incoming;
use crate::types::{ErrorKind, Outcome, Report, RequestHead};

/// Gives a failed call a `Status`, with `header` in its metadata. A response stays one unless the call `is_from_tonic`.
pub(super) fn with_status<Res: Incoming>(
    result: Result<Res, Failure>,
    report: &Report,
    is_from_tonic: bool,
    header: Option<(HeaderName, HeaderValue)>,
) -> Result<Res, Failure> {
    let last = report.last_result();
    let failure = match (result, last.and_then(|last| last.grpc_code)) {
        (Ok(response), Some(code)) if is_from_tonic => {
            return Err(Failure::new(of_response(&response, code)));
        }
        (Ok(response), _) => return Ok(response),
        (Err(failure), _) => failure,
    };
    let code = match failure.kind() {
        _ if failure.is_from_inner_layer() => None,
        Some(ErrorKind::Timeout) if report.outcome == Outcome::DeadlineExceeded => {
            Some(code::DEADLINE_EXCEEDED)
        }
        _ if !is_from_tonic => None,
        None => Some(code::UNAVAILABLE),
        kind => last
            .filter(|last| last.error == kind)
            .and_then(|last| last.grpc_code),
    };
    let Some(code) = code else {
        return Err(failure);
    };
    let kind = failure.kind().map_or("not sent", ErrorKind::as_str);
    let metadata = MetadataMap::from_headers(header.into_iter().collect());
    let message = format!("{}: {kind}", report.outcome);
    let mut status = Status::with_metadata(Code::from_i32(code.into()), message, metadata);
    Err(failure.wrap_source(|source| {
        if let Some(source) = source {
            status.set_source(source.into());
        }
        status.into()
    }))
}

fn of_response(response: &impl Incoming, code: u8) -> Status {
    let mut headers = response.headers().clone();
    // tonic panics over details that are not base64.
    if details(&headers).is_none() {
        headers.remove(DETAILS);
    }
    let (code, http) = (Code::from_i32(code.into()), response.status().as_u16());
    match Status::from_header_map(&headers) {
        Some(status) if code != Code::DeadlineExceeded || status.code() == code => status,
        Some(_) => Status::new(code, "the server cancelled the call at its deadline"),
        None => Status::new(code, format!("HTTP status {http} without a gRPC status")),
    }
}

/// Whether the request comes from a generated client, rather than through a proxy.
pub(crate) fn is_caller(head: &RequestHead<'_>) -> bool {
    head.extension::<tonic::GrpcMethod<'static>>().is_some()
}

/// The code of the first `Status` among `error` and its causes.
pub(crate) fn code_in(error: &(dyn std::error::Error + 'static)) -> Option<u8> {
    let status = find_cause::<Status>(error, &[])?;
    Some(status.code() as u8)
}

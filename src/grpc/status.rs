//! A final failure as a tonic `Status`.
//!
//! tonic drops the extensions of a failed response, and left to itself it says `Unknown` for a lost
//! connection and `Cancelled` for a deadline. But it takes a `Status` from among an error's causes
//! as it is, and keeps that error as the source. So the caller has both the status and the report.

use tonic::{Code, Status};

use super::GrpcCall;
use crate::call::Failure;
#[allow(unused)]
use crate::classify::grpc::{
    code,
    retry_info::{DETAILS, details},
};
use crate::message::Incoming;
use crate::types::{ErrorKind, Outcome, Report, RequestHead};

impl GrpcCall {
    pub(crate) fn with_status<Res: Incoming>(
        &self,
        result: Result<Res, Failure>,
        report: &Report,
    ) -> Result<Res, Failure> {
        let last = report.last_result();
        let mut fault = match (result, last.and_then(|last| last.grpc_code)) {
            (Ok(response), Some(code)) if self.is_from_tonic => {
                return Err(Failure {
                    source: Some(of_response(&response, code).into()),
                    ..Failure::default()
                });
            }
            (Ok(response), _) => return Ok(response),
            (Err(fault), _) => fault,
        };
        let code = match fault.kind {
            _ if fault.is_from_beneath() => None,
            Some(ErrorKind::Timeout) if report.outcome == Outcome::DeadlineExceeded => {
                Some(code::DEADLINE_EXCEEDED)
            }
            _ if !self.is_from_tonic => None,
            None => Some(code::UNAVAILABLE),
            kind => last
                .filter(|last| last.error == kind)
                .and_then(|last| last.grpc_code),
        };
        if let Some(code) = code {
            let kind = fault.kind.map_or("not sent", ErrorKind::as_str);
            let mut status = Status::new(
                Code::from_i32(code.into()),
                format!("{}: {kind}", report.outcome),
            );
            if let Some(source) = fault.source {
                status.set_source(source.into());
            }
            fault.source = Some(status.into());
        }
        Err(fault)
    }
}

fn of_response(response: &impl Incoming, code: u8) -> Status {
    let mut headers = response.headers().clone();
    // tonic panics over details that are not base64.
    if details(&headers).is_none() {
        headers.remove(DETAILS);
    }
    let code = Code::from_i32(code.into());
    match Status::from_header_map(&headers) {
        Some(status) if code != Code::DeadlineExceeded || status.code() == code => status,
        Some(_) => Status::new(code, "the server cancelled the call at its deadline"),
        None => Status::new(
            code,
            format!(
                "HTTP status {} without a gRPC status",
                response.status().as_u16()
            ),
        ),
    }
}

/// Whether the request comes from a generated client, rather than through a proxy.
pub(crate) fn is_caller(head: &RequestHead<'_>) -> bool {
    head.extension::<tonic::GrpcMethod<'static>>().is_some()
}

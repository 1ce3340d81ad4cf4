//! tonic's body and errors.

use std::error::Error as StdError;

use tonic::body::Body;
use tonic::{ConnectError, GrpcMethod, Status, TimeoutExpired};

use super::Link;
use crate::body::{BodySource, RetryBody};
use crate::classify::{Cause, ErrorClass};
use crate::head::RequestHead;
use crate::report::{FindReport, Report};

impl RetryBody for Body {
    fn source(&self) -> BodySource<Self> {
        BodySource::streamed(self, Self::new)
    }
}

impl FindReport for Status {
    fn find_report(&self) -> Option<&Report> {
        <dyn StdError>::find_report(self)
    }
}

impl<T> FindReport for tonic::Response<T> {
    fn find_report(&self) -> Option<&Report> {
        self.extensions().get()
    }
}

pub(super) fn cause(link: &Link) -> Option<Cause> {
    if link.is::<ConnectError>() {
        Some(Cause::Connecting)
    } else {
        link.is::<TimeoutExpired>()
            .then_some(Cause::Final(ErrorClass::EXPIRED))
    }
}

/// Whether the request comes from a generated client, rather than through a proxy.
pub(crate) fn is_caller(head: &RequestHead<'_>) -> bool {
    head.extension::<GrpcMethod<'static>>().is_some()
}

//! From a failing response to an error that keeps its report.

use super::error::sealed;
use super::reqwest::Response;
use crate::engine::Failure;
use crate::types::{Error, ErrorClass, ErrorKind, Outcome, Report};

/// Keeps the [`Report`] that reqwest's `error_for_status` drops.
pub trait ResponseExt: Sized + sealed::Sealed {
    /// Turns a status of 400 or above into an error that has the call's report.
    ///
    /// # Errors
    ///
    /// For such a status. [`ErrorExt`](super::error::ErrorExt) finds reqwest's own error in it.
    fn error_for_status_with_report(self) -> Result<Self, Error>;
}

impl sealed::Sealed for Response {}

impl ResponseExt for Response {
    fn error_for_status_with_report(mut self) -> Result<Self, Error> {
        let Err(error) = self.error_for_status_ref() else {
            return Ok(self);
        };
        let report = self.extensions_mut().remove().unwrap_or_else(|| Report {
            attempts: 1,
            may_have_applied: true,
            ..Report::unstarted(Outcome::PermanentFailure)
        });
        let class = ErrorClass::permanent(ErrorKind::Status);
        Err(Failure::new(error).classified(class).into_error(report))
    }
}

//! From a failing response to an error that keeps its report.

use super::error::sealed;
use super::reqwest::Response;
use crate::call::Failure;
use crate::types::{Error, ErrorClass, ErrorKind, Outcome, Report};

/// Keeps the [`Report`] that reqwest's `error_for_status` drops.
pub trait ResponseExt: Sized + sealed::Sealed {
    /// Turns a failure into an error that has the call's report.
    ///
    /// That is a status of 400 or above, or any response whose report is not a success, such as a
    /// 200 with an error in its body.
    ///
    /// # Errors
    ///
    /// For such a response.
    /// With a failing status, [`ErrorExt`](super::error::ErrorExt) finds reqwest's own error in it.
    fn error_for_status_with_report(self) -> Result<Self, Error>;
}

impl sealed::Sealed for Response {}

impl ResponseExt for Response {
    fn error_for_status_with_report(self) -> Result<Self, Error> {
        let failure = match self.error_for_status_ref() {
            Err(error) => Failure::new(error).classified(ErrorClass::permanent(ErrorKind::Status)),
            Ok(_) if Report::of(&self).is_some_and(|it| it.outcome != Outcome::Success) => {
                Failure::default()
            }
            Ok(_) => return Ok(self),
        };
        Err(failure.into_error(report_of(&self)))
    }
}

pub(super) fn report_of(response: &Response) -> Report {
    Report::of(response)
        .cloned()
        .unwrap_or_else(|| Report::of_one_attempt(Outcome::PermanentFailure))
}

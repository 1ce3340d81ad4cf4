//! From our errors back to reqwest's.

use std::error::Error as StdError;

use tower::BoxError;

use super::reqwest;
use crate::classify::find_cause;
use crate::types::{Error, FindReport, Report};

/// Finds reqwest's own error, whose `is_connect`, `url` and other methods ours lacks.
///
/// There is none if the layer ended the call itself, as at one of its own timeouts.
pub trait ErrorExt: Sized + sealed::Sealed {
    /// reqwest's error of the last attempt.
    fn as_reqwest(&self) -> Option<&reqwest::Error>;

    /// Consumes the error and its [`Report`], and returns reqwest's error of the last attempt.
    ///
    /// # Errors
    ///
    /// The error itself, if the last attempt did not end in one of reqwest's.
    fn into_reqwest(self) -> Result<reqwest::Error, Self>;
}

pub(super) mod sealed {
    pub trait Sealed {}
}

impl sealed::Sealed for Error {}

impl ErrorExt for Error {
    fn as_reqwest(&self) -> Option<&reqwest::Error> {
        find_cause(self, &[])
    }

    fn into_reqwest(self) -> Result<reqwest::Error, Self> {
        self.try_unwrap_source(downcast)
    }
}

impl FindReport for reqwest::Error {
    fn find_report(&self) -> Option<&Report> {
        <dyn StdError>::find_report(self)
    }
}

fn downcast(source: BoxError) -> Result<reqwest::Error, BoxError> {
    source.downcast().map(|error| *error)
}

//! tonic's body, and the report on its responses and statuses.

use std::error::Error as StdError;

use tonic::Status;
use tonic::body::Body;

use crate::body::{BodySource, RetryBody};
use crate::types::{FindReport, Report};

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

//! One running attempt, as the engine sees it.

use super::InnerCalls;
use crate::body::UploadHandle;
use crate::limit::{Permit, Receipt};
use crate::time::Instant;

/// What the engine knows of a running attempt. The service keeps it beside the attempt's future,
/// and hands it back when the attempt ends.
pub(crate) struct AttemptInfo {
    pub(crate) number: u32,
    /// Whether another attempt was running when it started.
    pub(super) is_hedge: bool,
    pub(super) started: Instant,
    pub(super) permit: Permit,
    pub(super) receipt: Receipt,
    pub(crate) inner: InnerCalls,
    /// Present if the request's body is a stream.
    pub(crate) upload: Option<UploadHandle>,
}

impl AttemptInfo {
    /// Whether this is a hedge that fell behind when the recorded body overflowed.
    pub(crate) fn is_evicted(&self) -> bool {
        self.upload.as_ref().is_some_and(UploadHandle::is_evicted)
    }
}

//! Replaying a request's body, and buffering a response's.

mod boxed;
mod buffered;
mod open;
mod request;
mod stall;

pub(crate) use self::boxed::{DynBody, Polled, box_body, consume, cut_short};
pub use self::buffered::BufferedBody;
pub(crate) use self::buffered::{
    BufferFiller, Extent, Filled, Handle as BufferHandle, OuterBuffer,
};
pub(crate) use self::open::OpenBody;
#[cfg(any(feature = "reqwest-0_12", feature = "reqwest-0_13"))]
pub(crate) use self::request::BodyCopier;
pub use self::request::{BodySource, ReplayBody, RetryBody};
pub(crate) use self::request::{Progress, SavedBody, Upload, UploadHandle, UploadStatus};
pub(crate) use self::stall::StallTimeout;

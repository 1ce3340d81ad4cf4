//! Bodies: replaying a request's, and buffering or resuming a response's.

mod buffer;
mod erased;
mod request;
mod resume;

pub(crate) use self::buffer::{BufferFiller, Filled};
pub use self::buffer::{BufferResponse, BufferResponseFuture, BufferResponseLayer, BufferedBody};
pub(crate) use self::erased::{DynBody, box_body};
pub use self::request::{BodySource, ReplayBody, RetryBody};
pub(crate) use self::request::{SavedBody, UploadHandle, UploadStatus};
pub use self::resume::{Resume, ResumeFuture, ResumeLayer, ResumedBody};

//! Bodies: replaying a request's, and buffering or resuming a response's.

mod buffer;
mod erased;
mod request;
mod resume;

pub use self::buffer::{BufferResponse, BufferResponseFuture, BufferResponseLayer, BufferedBody};
pub(crate) use self::buffer::{Filled, Filler};
pub(crate) use self::erased::{Erased, erase};
pub use self::request::{BodySource, ReplayBody, RetryBody};
pub(crate) use self::request::{Cursor, Spare, Upload};
pub use self::resume::{Resume, ResumeFuture, ResumeLayer, ResumedBody};

//! One call without I/O. Every rule of stopping, waiting and retrying is here.
//!
//! ```text
//! admit -> start_attempt -> end_attempt -+-> finish
//!   ^                                    |
//!   +------------ timer_fired <----------+
//! ```

mod attempt;
mod call;
mod classification;
mod classifier;
mod deadlines;
mod decide;
mod failure;
mod nested;
mod protocol;
mod recorder;
mod state;
mod trailers;

pub(crate) use self::attempt::AttemptInfo;
pub(crate) use self::call::{Action, Call};
pub(crate) use self::classification::Classification;
pub(crate) use self::failure::Failure;
pub(crate) use self::nested::InnerCalls;
pub(crate) use self::trailers::TrailersWatch;

//! One call without I/O.

mod decide;

pub(crate) use self::decide::{Decision, Situation, TimeLeft, decide};

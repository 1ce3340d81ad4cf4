//! The connect error of the test mock.

use std::error::Error as StdError;
use std::{fmt, io};

use super::cause::Cause;

/// Stands in for a client's connect error, none of which has a public constructor.
#[derive(Debug)]
pub(crate) struct MockRefused(pub(crate) io::Error);

impl fmt::Display for MockRefused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the mock refused the connection")
    }
}

impl StdError for MockRefused {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&self.0)
    }
}

pub(super) fn cause(link: &(dyn StdError + 'static)) -> Option<Cause> {
    link.is::<MockRefused>().then_some(Cause::Connecting)
}

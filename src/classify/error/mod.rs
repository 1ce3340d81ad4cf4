//! Classifies an error by its chain of causes, with one file for each crate that we know.
//!
//! Errors are recognised by type, never by their text.

mod cause;
#[cfg(feature = "hyper")]
mod hyper;
#[cfg(feature = "test-util")]
mod mock;
#[cfg(feature = "reqwest-0_13")]
mod reqwest;
#[cfg(feature = "rustls")]
mod rustls;
#[cfg(feature = "tonic-0_14")]
mod tonic;
mod tower;

use std::error::Error as StdError;
use std::{io, iter};

pub(crate) use self::cause::Evidence;
use self::cause::{Cause, classify_causes};
#[cfg(feature = "test-util")]
pub(crate) use self::mock::MockRefused;
use crate::types::{Error, ErrorClass, ErrorKind, FindReport, Report};

/// One error in a chain of causes.
type Link = dyn StdError + 'static;

/// A chain of causes may be a cycle.
const MAX_LINKS: usize = 64;

const READERS: &[fn(&Link) -> Option<Cause>] = &[
    own_cause,
    tower::cause,
    #[cfg(feature = "hyper")]
    hyper::cause,
    #[cfg(feature = "reqwest-0_13")]
    reqwest::cause,
    #[cfg(feature = "rustls")]
    rustls::cause,
    #[cfg(feature = "tonic-0_14")]
    tonic::cause,
    #[cfg(feature = "test-util")]
    mock::cause,
];

/// The errors whose `source` skips what they wrap, or hides it.
const UNWRAPPERS: &[fn(&Link) -> Option<&Link>] = &[
    |link| Some(link.downcast_ref::<io::Error>()?.get_ref()?),
    #[cfg(feature = "hyper")]
    hyper::unwrap,
    #[cfg(feature = "reqwest-middleware-0_5")]
    reqwest::unwrap_middleware,
];

/// The built-in class on an error, for use outside the layer.
///
/// It knows the errors of std's I/O and of tower's timeout, buffer and load-shed; and with their
/// features, those of hyper, hyper-util, h2, rustls, reqwest and tonic. Any other is permanent.
///
/// ```
/// use std::io;
/// use tower_safe_retry::{ErrorKind, classify_error};
///
/// let class = classify_error(&io::Error::from(io::ErrorKind::ConnectionReset));
/// assert_eq!(class.kind(), ErrorKind::ConnectionLost);
/// assert!(class.is_transient() && !class.is_unsent());
/// ```
pub fn classify_error(error: &(dyn StdError + 'static)) -> ErrorClass {
    classify_with(error, Evidence::default())
}

pub(crate) fn classify_with(error: &Link, evidence: Evidence) -> ErrorClass {
    let cause = |link| {
        READERS
            .iter()
            .find_map(|read| read(link))
            .unwrap_or(Cause::Unknown)
    };
    classify_causes(chain(error).map(cause), evidence)
}

pub(crate) fn chain(error: &Link) -> impl Iterator<Item = &Link> {
    let links = iter::successors(Some(error), |&link| {
        UNWRAPPERS
            .iter()
            .find_map(|unwrap| unwrap(link))
            .or_else(|| link.source())
    });
    links.take(MAX_LINKS)
}

fn own_cause(link: &Link) -> Option<Cause> {
    if let Some(gave_up) = link.downcast_ref::<Error>() {
        return Some(Cause::Final(ErrorClass::permanent(
            gave_up.kind().unwrap_or(ErrorKind::Other),
        )));
    }
    link.downcast_ref().map(io::Error::kind).map(Cause::Io)
}

impl FindReport for dyn StdError {
    fn find_report(&self) -> Option<&Report> {
        chain(self).find_map(|link| link.downcast_ref().map(Error::report))
    }
}

impl FindReport for dyn StdError + Send + Sync {
    fn find_report(&self) -> Option<&Report> {
        <dyn StdError>::find_report(self)
    }
}

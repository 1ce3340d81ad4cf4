//! Classifies an error by its chain of causes, with one file for each crate that we know.
//!
//! Errors are recognised by type. `opaque` has the few whose type cannot be reached.

mod cause;
#[cfg(all(feature = "hyper", not(target_os = "unknown")))]
mod hyper;
#[cfg(feature = "test-util")]
mod mock;
#[cfg(feature = "native-tls")]
mod native_tls;
mod opaque;
#[cfg(all(feature = "hyper", not(target_os = "unknown")))]
mod proxy;
#[cfg(any(feature = "reqwest-0_12", feature = "reqwest-0_13"))]
mod reqwest;
#[cfg(feature = "rustls")]
mod rustls;
#[cfg(feature = "tonic-0_14")]
mod tonic;
mod tower;

use std::error::Error as StdError;
use std::sync::Arc;
use std::time::Duration;
use std::{io, iter};

pub(crate) use self::cause::Evidence;
use self::cause::{Cause, Link, classify_causes, downcast};
#[cfg(feature = "test-util")]
pub(crate) use self::mock::MockRefused;
use crate::types::{
    Error, ErrorClass, ErrorKind, FindReport, Hook, NotSent, Report, RetryAfter, UriText,
};

/// A function of the user's that returns what one of their errors wraps.
pub(crate) type Unwrapper = dyn Fn(&Link) -> Option<&Link> + Send + Sync;

/// A chain of causes may be a cycle.
const MAX_LINKS: usize = 64;

const READERS: &[fn(&Link) -> Option<Cause>] = &[
    own_cause,
    opaque::tls_message,
    io_cause,
    tower::cause,
    #[cfg(all(feature = "hyper", not(target_os = "unknown")))]
    hyper::cause,
    #[cfg(all(feature = "hyper", not(target_os = "unknown")))]
    proxy::cause,
    #[cfg(any(feature = "reqwest-0_12", feature = "reqwest-0_13"))]
    reqwest::cause,
    #[cfg(feature = "native-tls")]
    native_tls::cause,
    #[cfg(feature = "rustls")]
    rustls::cause,
    #[cfg(feature = "tonic-0_14")]
    tonic::cause,
    #[cfg(feature = "test-util")]
    mock::cause,
    opaque::cause,
];

/// The errors whose `source` skips what they wrap, or hides it.
const UNWRAPPERS: &[fn(&Link) -> Option<&Link>] = &[
    |link| Some(&**link.downcast_ref::<Arc<dyn StdError + Send + Sync>>()?),
    |link| Some(downcast::<io::Error>(link)?.get_ref()?),
    #[cfg(all(feature = "hyper", not(target_os = "unknown")))]
    hyper::unwrap,
    #[cfg(all(feature = "hyper", not(target_os = "unknown")))]
    proxy::unwrap,
    #[cfg(any(feature = "reqwest-middleware-0_4", feature = "reqwest-middleware-0_5"))]
    reqwest::unwrap_middleware,
];

/// The built-in class of an error, for use outside the layer.
///
/// It knows the errors of std's I/O and of tower's timeout, buffer and load-shed; and with their
/// features, those of hyper, hyper-util, h2, rustls, native-tls, reqwest and tonic. It looks through
/// `source`, `Arc`, `Box` and `anyhow`. Any other error is permanent, unless it came while connecting.
///
/// ```
/// use std::io;
/// use tower_safe_retry::{ErrorKind, classify_error};
///
/// let class = classify_error(&io::Error::from(io::ErrorKind::ConnectionReset));
/// assert_eq!(class.kind(), ErrorKind::ConnectionLost);
/// assert!(class.is_transient() && !class.is_unsent());
/// ```
///
/// An error from another major version of hyper, reqwest or tonic is unknown. It counts as permanent,
/// unless it came while connecting. native-tls has one type for all its errors, so there the message
/// decides.
///
/// `anyhow` and `#[error(transparent)]` hide the type of the error that they wrap. An I/O error, or a
/// timeout or status of reqwest's, is then still recognised by the names in its `Debug` output, though not
/// as proof that a request was unsent. `Policy::unwrap_error` lets the layer look inside your own error
/// type.
///
/// Without the feature `rustls`, a server's `internal_error` alert counts as permanent. Without
/// `native-tls`, a bad certificate of that crate counts as transient.
pub fn classify_error(error: &(dyn StdError + 'static)) -> ErrorClass {
    classify_with(error, Evidence::default(), &[])
}

pub(crate) fn classify_with(
    error: &Link,
    evidence: Evidence,
    unwrappers: &[Hook<Unwrapper>],
) -> ErrorClass {
    let cause = |link| READERS.iter().find_map(|read| read(link));
    let causes = chain(error, unwrappers).map(cause);
    classify_causes(&mut causes.map(|it| it.unwrap_or(Cause::Unknown)), evidence)
}

/// The outermost cause of type `T`.
pub(crate) fn find_cause<'a, T: StdError + 'static>(
    error: &'a Link,
    unwrappers: &[Hook<Unwrapper>],
) -> Option<&'a T> {
    chain(error, unwrappers).find_map(downcast)
}

/// The URL that an error says it is about. Only reqwest's errors say that.
pub(crate) fn named_uri<'a>(
    error: &'a Link,
    unwrappers: &[Hook<Unwrapper>],
) -> Option<UriText<'a>> {
    const READERS: &[fn(&Link) -> Option<&str>] = &[
        #[cfg(any(feature = "reqwest-0_12", feature = "reqwest-0_13"))]
        reqwest::url,
    ];
    let url = |link| READERS.iter().find_map(|read| read(link));
    chain(error, unwrappers).find_map(url).map(UriText::split)
}

/// Removes what may be a secret from the URL that an error names, as far as that can be reached.
pub(crate) fn redact_error(error: &mut Link) {
    if let Some(NotSent { source, .. }) = error.downcast_mut() {
        redact_error(&mut **source);
    } else if let Some(RetryAfter { source, .. }) = error.downcast_mut() {
        redact_error(&mut **source);
    } else {
        #[cfg(any(feature = "reqwest-0_12", feature = "reqwest-0_13"))]
        reqwest::redact(error, redact_error);
    }
}

fn chain<'a>(error: &'a Link, unwrappers: &[Hook<Unwrapper>]) -> impl Iterator<Item = &'a Link> {
    let deeper = move |&link: &&'a Link| {
        let users = unwrappers.iter().find_map(|unwrap| unwrap(link));
        users
            .or_else(|| UNWRAPPERS.iter().find_map(|unwrap| unwrap(link)))
            .or_else(|| link.source())
    };
    iter::successors(Some(error), deeper).take(MAX_LINKS)
}

fn own_cause(link: &Link) -> Option<Cause> {
    if downcast::<NotSent>(link).is_some() {
        return Some(Cause::NotSent);
    }
    let kind = downcast::<Error>(link)?.kind().unwrap_or(ErrorKind::Other);
    Some(Cause::Final(ErrorClass::permanent(kind)))
}

fn io_cause(link: &Link) -> Option<Cause> {
    downcast(link).map(io::Error::kind).map(Cause::Io)
}

impl FindReport for dyn StdError {
    fn find_report(&self) -> Option<&Report> {
        find_cause(self, &[]).map(Error::report)
    }
}

impl FindReport for dyn StdError + Send + Sync {
    fn find_report(&self) -> Option<&Report> {
        <dyn StdError>::find_report(self)
    }
}

/// The wait that the server has asked for, if `error` or one of its causes knows it.
pub(crate) fn wait_in(error: &Link) -> Option<Duration> {
    let of_call = error.find_report().and_then(Report::retry_after);
    of_call.max(find_cause(error, &[]).map(|it: &RetryAfter| it.wait))
}

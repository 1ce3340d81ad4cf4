//! The errors of reqwest and reqwest-middleware, which are the same in each version.

use super::{Cause, Link, downcast, status_cause};
use crate::types::{ErrorClass, ErrorKind, mask_path};

pub(super) fn cause(link: &Link) -> Option<Cause> {
    macro_rules! read {
        ($reqwest:ident) => {
            // Not `is_connect`: it searches the whole chain, into the error of a request body.
            match downcast::<$reqwest::Error>(link) {
                Some(error) if error.is_builder() => {
                    return Some(Cause::Final(ErrorClass::permanent(
                        ErrorKind::InvalidRequest,
                    )));
                }
                Some(error) if error.is_timeout() => {
                    return Some(Cause::Tentative(ErrorClass::transient(ErrorKind::Timeout)));
                }
                Some(error) => return error.status().map(status_cause),
                None => {}
            }
        };
    }
    #[cfg(feature = "reqwest-0_13")]
    read!(reqwest);
    #[cfg(feature = "reqwest-0_12")]
    read!(reqwest_0_12);
    None
}

pub(super) fn url(link: &Link) -> Option<&str> {
    #[cfg(feature = "reqwest-0_13")]
    if let Some(error) = downcast::<reqwest::Error>(link) {
        return error.url().map(|url| url.as_str());
    }
    #[cfg(feature = "reqwest-0_12")]
    if let Some(error) = downcast::<reqwest_0_12::Error>(link) {
        return error.url().map(|url| url.as_str());
    }
    None
}

pub(super) fn redact(link: &mut Link) {
    macro_rules! redact {
        ($url:expr) => {
            if let Some(url) = $url {
                // Only a URL without a host refuses these, and that has no user info.
                let _ = (url.set_username(""), url.set_password(None));
                url.set_query(None);
                url.set_fragment(None);
                url.set_path(&mask_path(url.path()).into_owned());
            }
        };
    }
    #[cfg(feature = "reqwest-0_13")]
    redact!(link.downcast_mut().and_then(reqwest::Error::url_mut));
    #[cfg(feature = "reqwest-0_12")]
    redact!(link.downcast_mut().and_then(reqwest_0_12::Error::url_mut));

    #[cfg(any(feature = "reqwest-middleware-0_4", feature = "reqwest-middleware-0_5"))]
    macro_rules! redact_inside {
        ($middleware:ident) => {
            match link.downcast_mut() {
                Some($middleware::Error::Middleware(error)) => super::redact_error(&mut **error),
                Some($middleware::Error::Reqwest(error)) => redact(error),
                None => {}
            }
        };
    }
    #[cfg(feature = "reqwest-middleware-0_5")]
    redact_inside!(reqwest_middleware);
    #[cfg(feature = "reqwest-middleware-0_4")]
    redact_inside!(reqwest_middleware_0_4);
}

/// reqwest-middleware's error is transparent, so its `source` skips what it wraps.
#[cfg(any(feature = "reqwest-middleware-0_4", feature = "reqwest-middleware-0_5"))]
pub(super) fn unwrap_middleware(link: &Link) -> Option<&Link> {
    macro_rules! unwrap {
        ($middleware:ident) => {
            match downcast(link) {
                Some($middleware::Error::Middleware(error)) => return Some(&**error),
                Some($middleware::Error::Reqwest(error)) => return Some(error),
                None => {}
            }
        };
    }
    #[cfg(feature = "reqwest-middleware-0_5")]
    unwrap!(reqwest_middleware);
    #[cfg(feature = "reqwest-middleware-0_4")]
    unwrap!(reqwest_middleware_0_4);
    None
}

//! The errors of reqwest and reqwest-middleware, which are the same in each version.

use super::cause::{Cause, INVALID, Link, downcast, status_cause};
use crate::types::{ErrorClass, ErrorKind, mask_path};

/// Repeats a block for each version of a crate that is turned on, with `$name` standing for it.
macro_rules! each_version {
    (reqwest as $name:ident, $code:block) => {
        each_version!($name, $code, "reqwest-0_13" reqwest, "reqwest-0_12" reqwest_0_12)
    };
    (middleware as $name:ident, $code:block) => {
        each_version!($name, $code, "reqwest-middleware-0_5" reqwest_middleware, "reqwest-middleware-0_4" reqwest_middleware_0_4)
    };
    ($name:ident, $code:block, $($feature:literal $krate:ident),+) => {{$(
        #[cfg(feature = $feature)]
        {
            use ::$krate as $name;
            $code
        }
    )+}};
}

pub(super) fn cause(link: &Link) -> Option<Cause> {
    each_version!(reqwest as reqwest, {
        // Not `is_connect`: it searches the whole chain, into the error of a request body.
        match downcast::<reqwest::Error>(link) {
            Some(error) if error.is_builder() => {
                return Some(Cause::Final(INVALID.unsent_if(true)));
            }
            Some(error) if error.is_timeout() => {
                return Some(Cause::Tentative(ErrorClass::transient(ErrorKind::Timeout)));
            }
            // A browser gives one error for any failure of the network, and for a refusal by CORS.
            Some(error) if cfg!(target_os = "unknown") && error.is_request() => {
                return Some(Cause::Final(ErrorClass::transient(
                    ErrorKind::ConnectionLost,
                )));
            }
            Some(error) => return error.status().map(status_cause),
            None => {}
        }
    });
    None
}

pub(super) fn url(link: &Link) -> Option<&str> {
    each_version!(reqwest as reqwest, {
        if let Some(error) = downcast::<reqwest::Error>(link) {
            return error.url().map(|url| url.as_str());
        }
    });
    None
}

/// Cleans the URL in an error of reqwest's. One of reqwest-middleware's is passed to `redact_inner`.
#[allow(
    unused_variables,
    reason = "only reqwest-middleware has an inner error"
)]
pub(super) fn redact(link: &mut Link, redact_inner: fn(&mut Link)) {
    each_version!(reqwest as reqwest, {
        if let Some(url) = link.downcast_mut().and_then(reqwest::Error::url_mut) {
            // Only a URL without a host refuses these, and that has no user info.
            let _ = (url.set_username(""), url.set_password(None));
            url.set_query(None);
            url.set_fragment(None);
            let masked = mask_path(url.path()).into_owned();
            url.set_path(&masked);
        }
    });
    each_version!(middleware as middleware, {
        match link.downcast_mut() {
            Some(middleware::Error::Middleware(error)) => redact_inner(&mut **error),
            Some(middleware::Error::Reqwest(error)) => redact_inner(error),
            None => {}
        }
    });
}

/// reqwest-middleware's error is transparent, so its `source` skips what it wraps.
#[cfg(any(feature = "reqwest-middleware-0_4", feature = "reqwest-middleware-0_5"))]
pub(super) fn unwrap_middleware(link: &Link) -> Option<&Link> {
    each_version!(middleware as middleware, {
        match downcast(link) {
            Some(middleware::Error::Middleware(error)) => return Some(&**error),
            Some(middleware::Error::Reqwest(error)) => return Some(error),
            None => {}
        }
    });
    None
}

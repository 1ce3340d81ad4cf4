//! Connects the layers to other crates, with one file or folder for each.

#[cfg(feature = "axum-0_8")]
mod axum;
mod fixed_body;
#[cfg(feature = "hyper-rustls-0_27")]
pub(crate) mod hyper_rustls;
#[cfg(feature = "test-util")]
pub(crate) mod mock;
#[cfg(any(feature = "reqwest-0_12", feature = "reqwest-0_13"))]
#[macro_use]
mod request_methods;
#[cfg(feature = "tonic-0_14")]
pub(crate) mod tonic;

pub use self::fixed_body::{FixedBody, FixedBodyLayer};

#[cfg(all(feature = "reqwest-0_13", not(target_os = "unknown")))]
#[path = "reqwest"]
#[allow(
    clippy::duplicate_mod,
    reason = "each version of reqwest gets the same files"
)]
pub(crate) mod reqwest_0_13 {
    use ::reqwest;
    #[cfg(feature = "reqwest-middleware-0_5")]
    use ::reqwest_middleware;

    #[cfg(feature = "blocking")]
    pub(crate) mod blocking;
    mod buffer;
    pub(crate) mod client;
    pub(crate) mod configure;
    mod defaults;
    mod dial;
    pub(crate) mod error;
    mod extended;
    mod message;
    #[cfg(feature = "reqwest-middleware-0_5")]
    mod middleware;
    #[cfg(feature = "test-util")]
    pub(crate) mod mock;
    pub(crate) mod per_endpoint;
    mod pipeline;
    mod redirect;
    pub(crate) mod request;
    pub(crate) mod response;
    #[cfg(feature = "reqwest-middleware-0_5")]
    pub(crate) mod resume;
    #[cfg(feature = "reqwest-middleware-0_5")]
    pub(crate) mod upload;
    mod url;
}

#[cfg(all(feature = "reqwest-0_12", not(target_os = "unknown")))]
#[path = "reqwest"]
#[allow(
    clippy::duplicate_mod,
    reason = "each version of reqwest gets the same files"
)]
pub(crate) mod reqwest_0_12 {
    use ::reqwest_0_12 as reqwest;
    #[cfg(feature = "reqwest-middleware-0_4")]
    use ::reqwest_middleware_0_4 as reqwest_middleware;

    #[cfg(feature = "blocking")]
    pub(crate) mod blocking;
    mod buffer;
    pub(crate) mod client;
    pub(crate) mod configure;
    mod defaults;
    mod dial;
    pub(crate) mod error;
    mod extended;
    mod message;
    #[cfg(feature = "reqwest-middleware-0_4")]
    mod middleware;
    #[cfg(feature = "test-util")]
    pub(crate) mod mock;
    pub(crate) mod per_endpoint;
    mod pipeline;
    mod redirect;
    pub(crate) mod request;
    pub(crate) mod response;
    #[cfg(feature = "reqwest-middleware-0_4")]
    pub(crate) mod resume;
    #[cfg(feature = "reqwest-middleware-0_4")]
    pub(crate) mod upload;
    mod url;
}

#[cfg(all(feature = "reqwest-0_13", target_os = "unknown"))]
#[path = "reqwest"]
#[allow(clippy::duplicate_mod, reason = "as above")]
pub(crate) mod reqwest_0_13 {
    use ::reqwest;

    use self::browser::pipeline;
    pub(crate) use self::browser::request;

    mod browser;
    pub(crate) mod client;
    mod defaults;
    pub(crate) mod error;
    mod url;
}

#[cfg(all(feature = "reqwest-0_12", target_os = "unknown"))]
#[path = "reqwest"]
#[allow(clippy::duplicate_mod, reason = "as above")]
pub(crate) mod reqwest_0_12 {
    use ::reqwest_0_12 as reqwest;

    use self::browser::pipeline;
    pub(crate) use self::browser::request;

    mod browser;
    pub(crate) mod client;
    mod defaults;
    pub(crate) mod error;
    mod url;
}

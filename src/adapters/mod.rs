//! Connects the layers to other crates, with one file for each.

#[cfg(feature = "axum-0_8")]
mod axum;
#[cfg(feature = "test-util")]
pub(crate) mod mock;
#[cfg(feature = "reqwest-0_13")]
mod reqwest;
#[cfg(feature = "reqwest-middleware-0_5")]
mod reqwest_middleware;
#[cfg(feature = "tonic-0_14")]
mod tonic;

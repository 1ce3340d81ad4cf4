//! gRPC's service config, as gRFC A6 defines it.
//!
//! The layer recognises gRPC by its content type and needs no config for that. A config is how a
//! service's owner permits retries of methods that carry no key.

mod call;
mod code;
#[cfg(feature = "grpc-config")]
mod config;
mod retry_info;
#[cfg_attr(not(feature = "grpc-config"), allow(dead_code))]
mod rules;
#[cfg(feature = "tonic-0_14")]
mod status;
mod timeout;

pub(crate) use self::call::{GrpcCall, blame_deadline};
#[cfg(feature = "grpc-config")]
pub use self::config::{ConfigError, ServiceConfig};
pub(crate) use self::rules::{GrpcConfig, MethodPolicy, Throttle};

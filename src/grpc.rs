//! gRPC's service config, as gRFC A6 defines it.
//!
//! The layer recognises gRPC by its content type and needs no config for that. A config is how a
//! service's owner permits retries of methods that carry no key.

pub use crate::policy::{ConfigError, ServiceConfig};

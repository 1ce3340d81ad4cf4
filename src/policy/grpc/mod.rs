//! What a service config says, in the form that calls use.

#[cfg(feature = "grpc-config")]
mod field;
#[cfg(feature = "grpc-config")]
mod json;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

#[cfg(feature = "grpc-config")]
pub use self::json::{ConfigError, ServiceConfig};
use crate::classify::grpc::code::CodeSet;
use crate::limit::Throttle;
use crate::policy::Backoff;

#[derive(Debug, Default)]
pub(crate) struct GrpcConfig {
    /// By `service/method`, by `service`, and by the empty name.
    pub(crate) methods: HashMap<String, Arc<MethodConfig>>,
    pub(crate) throttle: Option<Arc<Throttle>>,
}

#[derive(Debug)]
pub(crate) struct MethodConfig {
    pub(crate) timeout: Option<Duration>,
    pub(crate) policy: Option<MethodPolicy>,
}

/// A `retryPolicy` or a `hedgingPolicy`.
#[derive(Debug)]
pub(crate) struct MethodPolicy {
    pub(crate) max_attempts: u32,
    pub(crate) backoff: Backoff,
    pub(crate) hedging_delay: Option<Duration>,
    /// The retryable or non-fatal codes.
    pub(crate) codes: CodeSet,
}

impl GrpcConfig {
    /// The most exact rule for a path, which may have a prefix before `/service/method`.
    pub(crate) fn for_path(&self, path: &str) -> Option<Arc<MethodConfig>> {
        let (before, _) = path.rsplit_once('/').unwrap_or_default();
        let start = before.rfind('/').map_or(0, |slash| slash + 1);
        [&path[start..], &before[start..], ""]
            .iter()
            .find_map(|name| self.methods.get(*name))
            .cloned()
    }
}

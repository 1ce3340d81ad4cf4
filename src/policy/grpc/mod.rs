//! What a service config or a descriptor says of gRPC methods, in the form that calls use.

#[cfg(feature = "grpc-descriptor")]
mod descriptor;
#[cfg(feature = "grpc-config")]
mod field;
#[cfg(feature = "grpc-config")]
mod json;
mod methods;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

#[cfg(feature = "grpc-descriptor")]
pub use self::descriptor::DescriptorError;
pub use self::methods::Methods;
#[cfg(feature = "grpc-config")]
pub use self::{field::ConfigError, json::ServiceConfig};
use super::Backoff;
use crate::classify::grpc::code::CodeSet;
use crate::shared::Throttle;

#[derive(Debug, Default)]
pub(crate) struct GrpcConfig {
    /// By `service/method`, by `service`, and by the empty name.
    pub(crate) methods: HashMap<String, Arc<MethodConfig>>,
    pub(crate) throttle: Option<Arc<Throttle>>,
}

#[derive(Debug)]
pub(crate) struct MethodConfig {
    pub(crate) timeout: Option<Duration>,
    pub(crate) wait_for_ready: bool,
    pub(crate) policy: Option<MethodPolicy>,
}

/// A `retryPolicy` or a `hedgingPolicy`.
#[derive(Debug)]
pub(crate) struct MethodPolicy {
    /// Absent only in a config that was read leniently. The policy's own then applies.
    pub(crate) max_attempts: Option<u32>,
    /// Absent in a `hedgingPolicy`.
    pub(crate) backoff: Option<Backoff>,
    pub(crate) hedging_delay: Option<Duration>,
    /// The retryable or non-fatal codes.
    pub(crate) codes: CodeSet,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct MethodKind {
    pub(crate) is_idempotent: bool,
    pub(crate) has_no_side_effects: bool,
    pub(crate) takes_single_message: bool,
}

impl GrpcConfig {
    /// The most exact config for a path.
    pub(crate) fn for_path(&self, path: &str) -> Option<Arc<MethodConfig>> {
        names(path)
            .iter()
            .find_map(|name| self.methods.get(*name))
            .cloned()
    }
}

/// `service/method`, `service` and the empty name, for a path that may have a prefix before them.
fn names(path: &str) -> [&str; 3] {
    let (before, _) = path.rsplit_once('/').unwrap_or_default();
    let start = before.rfind('/').map_or(0, |slash| slash + 1);
    [&path[start..], &before[start..], ""]
}

//! A service mesh, whose proxy is Envoy.

use std::time::Duration;

use super::Api;
use crate::types::Class;

const RATE_LIMITED: &str = "x-envoy-ratelimited";

pub(crate) const ENVOY: Api = Api {
    name: "mesh",
    backoff: Some([Duration::from_millis(25), Duration::from_millis(250)]),
    is_mesh: true,
    classify: |result, status, headers| {
        let has_failed = status.as_u16() >= 400 || result.grpc_code.is_some();
        let has = |name| has_failed && headers.contains_key(name);
        (has("x-envoy-overloaded") || has(RATE_LIMITED)).then_some(Class::Permanent)
    },
    is_rate_limit: |result| result.headers()?.contains_key(RATE_LIMITED).then_some(true),
    ..Api::ANY
};

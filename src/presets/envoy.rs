//! A service mesh, whose proxy is Envoy.
//!
//! A failure with `x-envoy-overloaded` or `x-envoy-ratelimited` is not retried.
//!
//! With pacing, a failure with `x-envoy-ratelimited` is a refusal.
//!
//! Checked against: Envoy's [router
//! filter](https://www.envoyproxy.io/docs/envoy/v1.25.5/_sources/configuration/http/http_filters/router_filter.rst.txt).
//! Today's Envoy does retry after `x-envoy-overloaded`; this preset does not add to an overload.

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

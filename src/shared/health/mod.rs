//! What the breaker and ejection have in common: routes, probes and health checks.
//!
//! Both must tell a failing server from one failing route, or they would hold calls that work.

pub(super) mod check;
pub(super) mod probes;
pub(super) mod route_keys;
pub(super) mod routes;

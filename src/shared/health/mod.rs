//! What the breaker and ejection have in common: routes, probes and health checks.
//!
//! Both must tell a failing server from one failing route, or they would hold calls that work.
//!
//! Two kinds of timeout are not blamed on the server:
//!
//! - The attempt seems to have waited in a local queue, because only earlier attempts were answered,
//!   until shortly before its end.
//! - The caller's deadline was too short: below 100 ms, below three times the route's latency, or below 1 s
//!   on a route that has not answered yet.
//!
//! A **route** is a method and a path. Segments that look like ids count as the same, so `/orders/17` and
//! `/orders/18` are one route. So do names such as `/files/report`, once more than 32 have been seen in
//! that place.

pub(super) mod check;
pub(super) mod probes;
pub(super) mod route_keys;
pub(super) mod routes;

//! The integration tests, in one binary because each binary costs a link.
//!
//! A test that needs a feature is compiled only with it. `--all-features` runs them all, and
//! `--features full` all but those of native-tls.

#[cfg(feature = "full")]
mod advice;
#[cfg(feature = "axum-0_8")]
mod axum_proxy;
mod bearer;
mod breaker;
mod budget;
mod buffer;
mod bystanders;
// Some of the examples need each feature.
#[cfg(feature = "full")]
mod commands;
mod composition;
#[cfg(feature = "serde")]
mod config;
mod contract;
mod cost;
mod deadlines;
mod default_timeouts;
mod endpoints;
mod event_streams;
mod fallback;
mod faults;
mod files;
mod fixed_body;
mod gate;
#[cfg(all(feature = "grpc-config", feature = "tonic-0_14"))]
mod grpc;
mod health;
mod health_checks;
mod hedging;
mod in_doubt;
#[cfg(feature = "full")]
mod kubernetes;
mod mark_exhausted;
#[cfg(feature = "metrics-0_25")]
mod metrics;
mod nested;
mod nginx;
mod overrides;
mod pacing;
mod pause;
mod presets;
mod promises;
mod proofs;
mod reconcile;
#[cfg(all(feature = "serde", feature = "grpc-config", feature = "metrics-0_25"))]
mod released;
mod reload;
mod replay;
#[path = "reqwest/mod.rs"]
mod reqwest_versions;
mod resume;
mod resume_servers;
mod run;
mod sharing;
mod shutdown;
mod side_calls;
mod spans;
#[cfg_attr(
    not(feature = "rustls"),
    allow(dead_code, reason = "some serve only gated tests")
)]
mod support;
mod timing;
mod uploads;
mod visibility;
mod wait_for_ready;
mod waiting;

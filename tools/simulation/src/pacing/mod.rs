//! Pacing against quotas and overloaded servers.

pub mod batch;
pub mod overload;
pub mod quotas;
pub mod server;

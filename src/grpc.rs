//! What the layer can be told about a gRPC service, and a layer for the end of a response.
//!
//! The retry layer recognises gRPC by its content type, and needs none of this for that. But without a key, a call
//! is retried only if its [`Methods`] or its service config permit it.

pub use crate::layers::{Trailers, TrailersBody, TrailersFuture, TrailersLayer};
#[cfg(feature = "grpc-descriptor")]
pub use crate::policy::DescriptorError;
pub use crate::policy::GrpcMethods as Methods;
#[cfg(feature = "grpc-config")]
pub use crate::policy::{ConfigError, ServiceConfig};

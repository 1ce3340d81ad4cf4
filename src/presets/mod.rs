//! What we know of some well-known APIs: the settings that suit each, and what its answers mean.
//!
//! Each file has one [`api::Api`]. The manual's page on presets names the source of each rule.

mod api;
mod envoy;
mod github;
mod kubernetes;
mod llm;
mod s3;
mod stripe;

pub(crate) use self::api::{Api, Keys, RequestTraits};
pub(crate) use self::envoy::ENVOY;
pub(crate) use self::github::GITHUB;
pub(crate) use self::kubernetes::KUBERNETES;
pub(crate) use self::llm::{ANTHROPIC, OPENAI};
pub(crate) use self::s3::S3;
pub(crate) use self::stripe::STRIPE;

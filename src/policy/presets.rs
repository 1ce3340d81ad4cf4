//! Policies for some well-known services.

use std::time::Duration;

use super::{Backoff, Policy};
use crate::presets::KnownService;
use crate::shared::Breaker;

/// A set of settings that a policy can start from.
#[derive(Clone, Copy, Debug)]
pub(super) enum Preset {
    Mesh,
    GitHub,
    Stripe,
    OpenAi,
    Anthropic,
    S3,
    Kubernetes,
}

impl Preset {
    pub(super) fn apply(self, policy: Policy) -> Policy {
        let (millis, secs) = (Duration::from_millis, Duration::from_secs);
        // For a service that ignores keys, a key on a request must not permit a retry.
        let without_keys = policy.clone().key_headers([]);
        let (service, policy) = match self {
            Self::Mesh => {
                let policy = policy.backoff(Backoff::exponential(millis(25), millis(250)));
                (
                    KnownService::Envoy,
                    policy.breaker(Breaker::new()).mark_exhausted(true),
                )
            }
            Self::GitHub => {
                let policy = without_keys
                    .shared_pause(true)
                    .default_max_retry_after(secs(120));
                (
                    KnownService::GitHub,
                    policy.default_total_timeout(secs(300)),
                )
            }
            Self::Stripe => {
                let policy = policy.backoff(Backoff::exponential(millis(500), secs(5)));
                (
                    KnownService::Stripe,
                    policy.generate_keys(true).attempt_timeout(secs(80)),
                )
            }
            Self::OpenAi | Self::Anthropic => {
                let (service, longest_wait) = match self {
                    Self::OpenAi => (KnownService::OpenAi, secs(120)),
                    _ => (KnownService::Anthropic, secs(60)),
                };
                let policy = without_keys.backoff(Backoff::exponential(millis(500), secs(8)));
                (
                    service,
                    policy
                        .attempt_timeout(secs(600))
                        .default_max_retry_after(longest_wait),
                )
            }
            // Completing a multipart upload can take minutes.
            Self::S3 => (
                KnownService::S3,
                without_keys.default_total_timeout(secs(300)),
            ),
            // The API server itself ends a request after a minute.
            Self::Kubernetes => (
                KnownService::Kubernetes,
                without_keys.read_only().default_total_timeout(secs(90)),
            ),
        };
        policy.with(|settings| settings.service = Some(service))
    }
}

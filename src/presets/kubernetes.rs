//! The Kubernetes API server.
//!
//! Any 5xx with `Retry-After` is transient. An upgrade, and a pod's `exec`, `attach` or `portforward`, is
//! sent once.
//!
//! Checked against: `checkWait` in client-go.

use std::time::Duration;

use http::header::UPGRADE;

use super::api::{Api, Keys, RequestTraits, refusal};
use crate::classify::{has_retry_after, transient_unless_refused};

pub(crate) const KUBERNETES: Api = Api {
    name: "kubernetes",
    // The API server itself ends a request after a minute.
    total_timeout: Some(Duration::from_secs(90)),
    keys: Keys::Ignored,
    repeats_only_reads: true,
    has_refusals: true,
    traits: |head| {
        // These are GETs, but they run a command or open a session in the pod.
        let mut segments = head.path().rsplit('/').filter(|it| !it.is_empty());
        let is_session = matches!(segments.next(), Some("exec" | "attach" | "portforward"))
            && segments.nth(1) == Some("pods");
        RequestTraits {
            forbids_repeating: is_session || head.headers.contains_key(UPGRADE),
            ..RequestTraits::default()
        }
    },
    classify: |_, status, headers| match status.as_u16() {
        // The server turns a request away like this before its handler runs.
        429 if has_retry_after(headers) => Some(refusal(headers)),
        500..600 if has_retry_after(headers) => Some(transient_unless_refused(headers)),
        _ => None,
    },
    ..Api::ANY
};
